"""What a function's bytecode says about the state that it can reach, and about how it uses that."""

import collections
import functools
import inspect
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType

from structio.state.libraries import is_library
from structio.trace.python import stack
from structio.trace.python.stack import Opcode, body_of

#: Built-in functions that reach attributes without naming them in the code. This is *reflection*.
REFLECTION = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "globals"})
#: Other means of reflection, whose use the profile function is not told of.
REFLECTIVE_NAMES = frozenset(
    {"__dict__", "__getattribute__", "attrgetter", "methodcaller", "__reduce_ex__"}
)
#: These get their attribute's name from a caller whose code spells it.
_FORWARDERS = frozenset({"__getattr__", "__getattribute__", "__setattr__", "__delattr__"})
_FORWARDING_MODULES = ("torch.nn.modules.module", "torch.overrides")
_TORCH_INTERNALS = ("torch._", "torch.overrides", "torch.utils", "torch.autograd")
_MEMBER_USES = ("LOAD_ATTR", "STORE_ATTR", "IMPORT_FROM", "LOAD_CONST")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
#: A longer string is taken for a message, and not for the names of attributes.
_LONGEST_NAMES = 200


@dataclass(frozen=True)
class Usage:
    """The facts about one code object. For a library's, only its names are looked at."""

    #: Every attribute name that the code could spell.
    names: frozenset[str]
    #: Whether it may use reflection: in a call of one of `REFLECTION`, or at any point.
    reflects_by_call: bool = False
    reflects_anywhere: bool = False
    #: The global variables that it uses, and the modules that it imports.
    globals: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()
    #: The variables and attributes that it loads for something other than `.append`.
    reads: frozenset[str] = frozenset()
    #: Those of `reads` that may give an earlier call's value. The others are only local variables,
    #: words of a message, or `self.name` after it has stored that.
    reads_old: frozenset[str] = frozenset()
    #: Each pair of names that it spells as `a.b`, `getattr(a, "b")` or `from a import b`.
    members: frozenset[tuple[str, str]] = frozenset()
    compares_identity: bool = False
    #: Whether it can find an attribute absent, and carry on.
    tolerates_absence: bool = False
    #: Whether it takes items out of containers, by `[...]`.
    subscripts: bool = False
    #: Whether it deletes attributes.
    deletes: bool = False
    in_library: bool = False
    #: Whether it is one of torch's public functions, whose globals people patch and switch.
    in_torch: bool = False
    #: Whether it is library code that only calls a module, dispatches an operation or waits.
    is_passive: bool = False


def _texts_in(constant: object) -> list[str]:
    if isinstance(constant, tuple | frozenset):
        return [text for item in constant for text in _texts_in(item)]
    return [constant] if isinstance(constant, str) and len(constant) < _LONGEST_NAMES else []


def _words_in(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", " ".join(texts)))


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType, module: str) -> Usage:
    texts = _texts_in(code.co_consts)
    words = _words_in(texts)
    # Text with spaces reads an attribute unobserved only through a field of `format`.
    spelled = _words_in(text for text in texts if " " not in text or re.search(r"{[^}]*\.", text))
    names = words.union(code.co_names)
    reflects = code.co_name not in _FORWARDERS and module not in _FORWARDING_MODULES
    anywhere = reflects and not REFLECTIVE_NAMES.isdisjoint(names)
    by_call = reflects and not REFLECTION.isdisjoint(names)
    if is_library(module):
        calls_module = code.co_name in ("_call_impl", "inner", "__getattr__") and "torch" in module
        return Usage(
            names,
            by_call,
            anywhere,
            reads=names,
            reads_old=spelled.union(code.co_names),
            in_library=True,
            in_torch=f"{module}.".startswith("torch.") and not module.startswith(_TORCH_INTERNALS),
            is_passive=calls_module or module.startswith(("threading", "contextlib", "torch._")),
        )
    if not stack.READABLE:
        return _worst_usage(code, names, reflects)

    steps = [step for step in body_of(code).steps if step.op != "EXTENDED_ARG"]
    ops = {step.op for step in steps}
    reads, members, compares_identity = set[str](), set(), "id" in code.co_names
    for at, (step, following) in enumerate(itertools.pairwise(steps)):
        if type(step.value) is str:
            loads = step.op.startswith(("LOAD_", "IMPORT_FROM"))
            if loads and not _only_appends(steps[at + 1 : at + 4]):
                reads.add(step.value)
            if following.op in _MEMBER_USES and type(following.value) is str:
                members.add((step.value, following.value))
        if following.op == "IS_OP":  # A comparison with a constant, such as None, does not count.
            compares_identity |= step.op != "LOAD_CONST" or following.instruction.is_jump_target
    return Usage(
        names,
        by_call,
        anywhere or "MATCH_CLASS" in ops or (by_call and _passes_on_reflection(code)),
        frozenset(s.value for s in steps if s.op.endswith(("_GLOBAL", "LOAD_NAME"))),
        frozenset(s.value for s in steps if s.op == "IMPORT_NAME"),
        words | reads,
        spelled | (reads - _reloaded(code)),
        frozenset(members),
        compares_identity,
        tolerates_absence=not names.isdisjoint(REFLECTION | REFLECTIVE_NAMES)
        or not ops.isdisjoint(("POP_EXCEPT", "MATCH_CLASS")),
        subscripts=any(step.is_subscript for step in steps),
        deletes="DELETE_ATTR" in ops or "delattr" in names,
    )


def _reloaded(code: CodeType) -> frozenset[str]:
    """Name the local variables, and the first argument's attributes that are stored first."""
    body = body_of(code)
    steps, owner = body.steps, code.co_varnames[0] if code.co_argcount else None
    if code.co_flags & _SUSPENDS or any(step[:2] == ("STORE_FAST", owner) for step in steps):
        return frozenset()
    # The steps that follow a load of the argument, and cannot be reached in another way.
    own = {at + 1 for at in body.loads(owner or "") if not steps[at + 1].instruction.is_jump_target}
    # `self.name += x` copies the argument before it loads the attribute.
    own |= {
        at + 1 for at in own if steps[at][:2] == ("COPY", 1) and steps[at + 1].op == "LOAD_ATTR"
    }

    loads: dict[str, set[int]] = {name: set() for name in code.co_varnames}
    stores: dict[str, set[int]] = collections.defaultdict(set)
    for at, (op, name, _) in enumerate(steps):
        if type(name) is str and op not in ("LOAD_FAST", "STORE_FAST"):
            (stores if op == "STORE_ATTR" else loads).setdefault(name, set()).add(at)
    return frozenset(
        name
        for name, found in loads.items()
        if found <= own and (not found or stores[name])
        if not found or found.isdisjoint(body.reached_before(stores[name] & own))
    )


def _passes_on_reflection(code: CodeType) -> bool:
    """Whether code hands `getattr` or the like to C, as `reduce(getattr, ...)` does, unobserved."""
    body = body_of(code)
    chains = (chain for chain in body.chains if body.steps[chain.first].op == "LOAD_GLOBAL")
    return any(body.steps[c.first].value in REFLECTION and body.is_passed(c) for c in chains)


def _only_appends(following: list[Opcode]) -> bool:
    """Whether what was just loaded goes on as `.append`, `.extend` or `[key].append`."""
    step = following[2] if len(following) == 3 and following[1].is_subscript else following[0]
    return step.op == "LOAD_ATTR" and step.value in ("append", "extend")


def _worst_usage(code: CodeType, names: frozenset[str], reflects: bool) -> Usage:
    """Without its instructions, code is taken to use each of its names in every way."""
    variables = names.union(code.co_varnames, code.co_freevars, code.co_cellvars)
    return Usage(
        names,
        reflects_by_call=reflects,
        reflects_anywhere=reflects,  # A `match` reads attributes that no name shows.
        globals=frozenset(code.co_names),
        imports=frozenset(code.co_names),
        reads=variables,
        reads_old=variables,
        members=frozenset(itertools.product(variables, names)),
        compares_identity=True,
        tolerates_absence=True,
        subscripts=True,
    )


def caught_by(code: CodeType) -> set[str]:
    """Name the exceptions that a function catches anywhere."""
    steps = body_of(code).steps
    found = set(code.co_names if "suppress" in code.co_names else ())
    handlers = {step.value for step in steps if step.op == "SETUP_FINALLY"}
    for at, step in enumerate(steps):
        if step.op.endswith("EXC_MATCH"):
            before = reversed(steps[:at])
            classes = itertools.takewhile(lambda s: s.op.startswith(("LOAD", "BUILD")), before)
            found.update(str(each.value) for each in classes)
        elif step.op == "POP_TOP" and (
            step.instruction.offset in handlers or steps[at - 1].op == "PUSH_EXC_INFO"
        ):
            found.add("BaseException")  # It has a bare `except`.
    return found
