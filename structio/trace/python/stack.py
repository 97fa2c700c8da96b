"""Read bytecode: which instruction uses each value on the stack, and what each call calls.

A *step* is an instruction in a form that is the same on each release of Python. A *chain* is a
variable followed by attributes, such as `self.log.debug`.

Bytecode changes with each release of Python, so it is read only on those that are known. On any
other, `READABLE` is false and asking for a function's steps raises. Callers then assume the worst.
"""

import bisect
import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Container, Iterator
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from structio.errors import TraceError
from structio.locks import cached_property

#: Add a release once `tests/trace` passes on it. Its bytecode is settled from its first candidate.
READABLE = (
    sys.implementation.name == "cpython"
    and (3, 10) <= sys.version_info[:2] <= (3, 15)
    and sys.version_info[3] in ("candidate", "final")
)
UNREADABLE = "structio cannot read the bytecode of Python {}.{}".format(*sys.version_info)
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
#: Instructions that only some releases have, each with the step that stands for it.
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
}
#: These become a step BINARY_OP with the operator as its value, as all are from Python 3.14.
_OPERATORS = {
    "BINARY_ADD": "+",
    "BINARY_SUBTRACT": "-",
    "BINARY_MULTIPLY": "*",
    "BINARY_TRUE_DIVIDE": "/",
    "BINARY_MODULO": "%",
    "BINARY_SUBSCR": "[]",
}
#: Steps that only test a value, drop it, or go on to one of its attributes.
_INSPECTIONS = ("POP_TOP", "POP_JUMP", "TO_BOOL", "UNARY_NOT", "IS_OP", "LOAD_ATTR")
_IDLE = ("EXTENDED_ARG", "PRECALL", "KW_NAMES", "NOP", "NOT_TAKEN", "RESUME")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
#: Steps that change nothing.
_READS = (*_INSPECTIONS, *_IDLE, "LOAD_", "JUMP_", "PUSH_NULL", "RETURN_", "COMPARE_", "CONTAINS_")
#: How many values an instruction takes, by the start of its name. With None it leaves one
#: value, so that the count follows from its effect on the stack.
_TAKES = {
    (*_VARIABLE_LOADS, "LOAD_CONST", "LOAD_CLOSURE", "PUSH_NULL", *_IDLE, *_GOTOS): 0,
    (
        *("LOAD_ATTR", "POP_TOP", "STORE_FAST", "STORE_DEREF", "POP_JUMP", "JUMP_IF_"),
        *("RETURN_VALUE", "YIELD_VALUE", "UNPACK_"),
        *("GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER", "LIST_APPEND", "SET_ADD"),
    ): 1,
    ("ROT_TWO", "MAP_ADD"): 2,
    ("ROT_THREE", "LOAD_SUPER_ATTR"): 3,
    (
        *("BINARY_", "BUILD_", "FORMAT_", "CONVERT_VALUE", "CALL", "COMPARE_OP", "IS_OP"),
        *("CONTAINS_OP", "UNARY_", "TO_BOOL", "LIST_TO_TUPLE", "LIST_EXTEND", "DICT_MERGE"),
        *("DICT_UPDATE", "SET_UPDATE", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
    ): None,
}
#: Stands for a value that cannot be found without running code.
UNKNOWN: Any = object()


class Opcode(NamedTuple):
    """One step: the name of its operation, and its argument."""

    op: str
    value: Any
    #: The instruction that the step is, or is one half of.
    instruction: dis.Instruction

    @property
    def effect(self) -> int:
        """By how much the stack grows, if the step does not jump."""
        if self.op in _IDLE:
            return 0
        if self.op in ("LOAD_FAST", "STORE_FAST"):
            return 1 if self.op == "LOAD_FAST" else -1
        if self.op == "CALL" and sys.version_info < (3, 12):
            return -1 - int(self.value)  # Python 3.11 charges the arguments to PRECALL.
        return dis.stack_effect(self.instruction.opcode, self.instruction.arg, jump=False)

    @property
    def takes(self) -> int | None:
        """How many values it takes off the stack, if that is known."""
        if self.op in ("COPY", "SWAP"):
            return self.instruction.arg
        if self.op == "DUP_TOP":  # Not DUP_TOP_TWO.
            return 1
        for starts, count in _TAKES.items():
            if self.op.startswith(starts):
                return 1 - self.effect if count is None else count
        return None

    @property
    def is_call(self) -> bool:
        return self.op.startswith("CALL") and "INTRINSIC" not in self.op

    @property
    def is_subscript(self) -> bool:
        return self.op == "BINARY_OP" and self.value == "[]"

    @property
    def arguments(self) -> int:
        """How many values lie above the function that this call calls."""
        count = self.instruction.arg or 0
        if self.op.endswith("_EX"):
            return 2 if count & 1 or self.instruction.arg is None else 1
        return count + 1 if self.op.endswith("_KW") else count


class Chain(NamedTuple):
    """The positions of the first and last steps of a chain."""

    first: int
    last: int


class Mention(NamedTuple):
    """What a chain holds in one call of a function."""

    #: The last name in the chain.
    name: str | None
    #: The value of the variable, and of each attribute after it.
    values: list[Any]
    chain: Chain | None = None


class Body:
    """The steps of one function."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    @cached_property
    def steps(self) -> list[Opcode]:
        if not READABLE:
            raise TraceError(f"{UNREADABLE}, as it must for {self.code.co_name}.")
        return [step for each in dis.get_instructions(self.code) for step in _steps_of(each)]

    @cached_property
    def _offsets(self) -> list[int]:
        return [step.instruction.offset for step in self.steps]

    def position(self, frame: FrameType) -> int:
        """Return the position of the step that `frame` is at."""
        at = bisect.bisect_right(self._offsets, frame.f_lasti) - 1
        while self.steps[at].op in ("PRECALL", "EXTENDED_ARG"):
            at += 1
        return at

    def line(self, at: int) -> int:
        lines = self.code.co_lines()
        found = next((line for _, end, line in lines if self._offsets[at] < end), None)
        return found or self.code.co_firstlineno

    def users(self, at: int) -> Iterator[tuple[int | None, int]]:
        """Yield each step that may take the result of step `at`, and how deep that then lies.

        None stands for a step whose use of the stack is not known.
        """
        pending, seen = [(at + 1, 0)], set()
        while pending:
            at, depth = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            step = self.steps[at]
            if (takes := step.takes) is None or takes > depth:
                yield (None if takes is None else at), depth
            elif step.op != "RETURN_VALUE":
                if "JUMP" in step.op or step.op == "FOR_ITER":
                    effect = dis.stack_effect(
                        step.instruction.opcode, step.instruction.arg, jump=True
                    )
                    pending.append((self.target(at), depth + effect))
                if step.op not in _GOTOS:
                    pending.append((at + 1, depth + step.effect))

    def reached_before(self, stops: Container[int]) -> set[int]:
        """Return the steps that may run before any of `stops` has. A handler may at any time."""
        steps, reached = self.steps, set[int]()
        pending = [0, *(at for at, step in enumerate(steps) if step.op == "PUSH_EXC_INFO")]
        while pending:
            at = pending.pop()
            if at < len(steps) and at not in reached and at not in stops:
                reached.add(at)
                if steps[at].instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
                    pending.append(self.target(at))
                if steps[at].op not in _GOTOS:
                    pending.append(at + 1)
        return reached

    def target(self, at: int) -> int:
        """Return the position that the jump at step `at` goes to."""
        return bisect.bisect_left(self._offsets, self.steps[at].value)

    @cached_property
    def chains(self) -> list[Chain]:
        found = []
        for first, step in enumerate(self.steps):
            if step.op.startswith((*_VARIABLE_LOADS, "LOAD_CONST", "IMPORT_FROM")):
                last = first
                while self._continues(last + 1):
                    last += 1
                found.append(Chain(first, last))
        return found

    def _continues(self, at: int) -> bool:
        """Whether step `at` loads an attribute of what the step before it has loaded."""
        step = self.steps[at + 1 if self.steps[at].op == "EXTENDED_ARG" else at]
        return step.op == "LOAD_ATTR" and not self.steps[at].instruction.is_jump_target

    @cached_property
    def callees(self) -> dict[int, Chain]:
        """For each call of a plain chain, that chain."""
        found = {}
        for chain in self.chains:
            following = self.steps[chain.last + 1]
            if "JUMP" not in following.op and not following.instruction.is_jump_target:
                for at, depth in self.users(chain.last):
                    if at and self._calls(at, depth, chain.last):
                        found[at] = chain
        return found

    def _calls(self, at: int, depth: int, source: int) -> bool:
        """Whether step `at` calls the result of step `source`, which then lies at `depth`."""
        call, load = self.steps[at], self.steps[source]
        # From Python 3.13 a slot for `self` lies above the function, and may hold an argument.
        fills_slot = (load.op, load.effect) in (("LOAD_GLOBAL", 2), ("LOAD_ATTR", 1))
        slots = 1 if sys.version_info >= (3, 13) and not fills_slot else 0
        return call.is_call and depth >= call.arguments + slots

    def is_passed(self, chain: Chain) -> bool:
        """Whether a chain's value may come to be used otherwise than by calling or testing it."""
        sources = [chain.last]
        for source in sources:
            for at, depth in self.users(source):
                if at is None:
                    return True
                step = self.steps[at]
                if step.op == "STORE_FAST":
                    sources += [load for load in self.loads(step.value) if load not in sources]
                elif not step.op.startswith(_INSPECTIONS) and not self._calls(at, depth, source):
                    return True
        return False

    def idle_loops(self) -> Iterator[range]:
        """Yield the steps of each loop that changes nothing, which only another thread can end."""
        for end, step in enumerate(self.steps):
            start = self.target(end) if "JUMP" in step.op else end + 1
            if start <= end and all(map(self._changes_nothing, range(start, end))):
                yield range(start, end)

    def _changes_nothing(self, at: int) -> bool:
        step, callee = self.steps[at], self.callees.get(at)
        if step.is_call:
            return callee is not None and self.steps[callee.last].value in ("len", "sleep")
        return step.op.startswith(_READS) or step.is_subscript

    def loads(self, variable: str) -> list[int]:
        """List the steps that load a local variable."""
        wanted = ("LOAD_FAST", variable)
        return [at for at, step in enumerate(self.steps) if (step.op, step.value) == wanted]

    def mentions(self, frame: FrameType) -> Iterator[Mention]:
        """Yield what each chain holds, or without bytecode, each chain that the names can form."""
        if READABLE:
            for chain in self.chains:
                last = self.steps[chain.last]
                name = None if last.op == "LOAD_CONST" else last.value
                yield Mention(name, self.values(frame, chain), chain)
            return
        names = self.code.co_names
        scopes = (frame.f_globals, frame.f_builtins, sys.modules)
        found = [Mention(n, [scope[n]]) for n in names for scope in scopes if n in scope]
        found += [Mention(name, [value]) for name, value in frame.f_locals.items()]
        found += [Mention(None, [value]) for value in self.code.co_consts if type(value) is str]
        seen = set()
        for mention in found:
            yield mention
            if id(holder := mention.values[-1]) not in seen:
                seen.add(id(holder))
                members = ((name, static_attribute(holder, name)) for name in names)
                found += [
                    Mention(n, [holder, value]) for n, value in members if value is not UNKNOWN
                ]

    def values(self, frame: FrameType, chain: Chain) -> list[Any]:
        """Look up each link of a chain in `frame`, without running any of the model's code."""
        root, *links = self.steps[chain.first : chain.last + 1]
        if root.op == "IMPORT_FROM":
            before = reversed(self.steps[: chain.first])
            module = next(step.value for step in before if step.op == "IMPORT_NAME")
            found = [static_attribute(sys.modules.get(module), root.value)]
        else:
            found = [loaded_by(root, frame)]
        for link in links:
            if link.op == "LOAD_ATTR":
                found.append(static_attribute(found[-1], link.value))
        return found

    def callee(self, frame: FrameType, at: int) -> Any:
        """Return what the call at step `at` calls, or `UNKNOWN`."""
        chain = self.callees.get(at)
        return UNKNOWN if chain is None else self.values(frame, chain)[-1]

    def operands(self, frame: FrameType, at: int) -> list[object]:
        """Return what the chains anywhere in the arguments of the call at step `at` hold."""
        start = self.callees[at].last if at in self.callees else 0
        return [self.values(frame, c)[-1] for c in self.chains if start < c.first < at]


def loaded_by(step: Opcode, frame: FrameType) -> object:
    """Return the constant or the variable that a step loads."""
    if step.op == "LOAD_CONST":
        return step.value
    # A local variable with no value yet may be a module that the function imports.
    is_global = step.op == "LOAD_GLOBAL"
    scopes = (frame.f_globals, frame.f_builtins) if is_global else (frame.f_locals, sys.modules)
    return next((scope[step.value] for scope in scopes if step.value in scope), UNKNOWN)


def static_attribute(holder: object, name: str) -> object:
    """Look an attribute up without running any code. A property is returned as it is."""
    found = inspect.getattr_static(holder, name, UNKNOWN)
    if type(found) is MemberDescriptorType and not issubclass(type(holder), type):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            return found.__get__(holder)
    return found


def _steps_of(instruction: dis.Instruction) -> list[Opcode]:
    op, value = instruction.opname, instruction.argval
    if op == "BINARY_OP" or op in _OPERATORS:
        return [Opcode("BINARY_OP", _OPERATORS.get(op, instruction.argrepr), instruction)]
    if "_FAST" not in op or op == "DELETE_FAST":
        return [Opcode(_SYNONYMS.get(op, op), value, instruction)]
    # From Python 3.13, one instruction may load or store two variables.
    verbs = [word for word in op.split("_") if word in ("LOAD", "STORE")]
    names = value if len(verbs) > 1 else [value]
    return [Opcode(f"{v}_FAST", name, instruction) for v, name in zip(verbs, names, strict=True)]


@functools.lru_cache(maxsize=1024)
def body_of(code: CodeType) -> Body:
    return Body(code)
