"""Watch for the uses of a stand-in that call none of its methods.

`type(n)`, `id(n)`, `n is m` and compiled extensions look at the object itself, and code written in
C may refuse it with an exception that the model catches. A trace function, as a debugger sets, sees
all of these. A stand-in for a number then escapes, and one for any other object is refused.

Where the monitor cannot tell what some code did with a stand-in, it notes a *doubt*. The tracer
then runs the model on plain numbers too, and compares the two runs.
"""

import contextlib
import functools
import inspect
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, TracebackType
from typing import Any, NamedTuple

import torch

from structio.program import Origin
from structio.state.libraries import is_library, is_ours, module_of
from structio.state.readers import CACHED_FUNCTION
from structio.trace.python import printing, stack
from structio.trace.python.stack import UNKNOWN, Body, Chain, body_of
from structio.trace.record.aliasing import TracedValue
from structio.trace.record.memory import TracedMemory
from structio.trace.record.tape import Tape
from structio.trace.sizes.leaks import items_in
from structio.trace.sizes.numbers import (
    Abandoned,
    SymbolNode,
    Unhashable,
    is_varying,
    knows_symbols,
    node_of,
    stand_in,
)

Hook = Callable[[FrameType, str, Any], Any]

#: The functions that look at an object itself.
_INSPECTORS = frozenset({"type", "id", "is_", "is_not"})
_INSPECTOR_IDS = frozenset(map(id, (type, id, operator.is_, operator.is_not)))
_SYMBOLIC = frozenset({"SymInt", "SymFloat"})
#: Code that spells one of these names may be able to tell a stand-in from a number.
_TELLING = _SYMBOLIC | {"weakref"}
#: A library is *transparent* if it only passes numbers on, or uses them through their methods.
_TRANSPARENT = frozenset(
    """abc builtins collections contextlib contextvars copy copyreg dataclasses enum functools
    inspect itertools logging math operator os posix re sre sys thread threading torch types typing
    typing_extensions warnings collections_abc""".split()
)
#: Callables of these classes only call a Python function, whose own frame is watched.
_PASSING_ON = (FunctionType, MethodType, staticmethod, functools.partial, CACHED_FUNCTION)
#: A stand-in raises these only where its number would, so they are no cause for doubt.
_FAITHFUL_ERRORS = (
    *(ArithmeticError, AttributeError, ImportError, LookupError),
    *(GeneratorExit, StopAsyncIteration, StopIteration),
)


class _Inspection(NamedTuple):
    """An instruction that looks at its operands themselves."""

    #: The operands that are plain names, such as `self.size`.
    operands: list[Chain]
    #: Whether those are all its operands.
    complete: bool
    #: Whether it is an `is` test.
    identity: bool
    #: Whether it may look inside containers too, as an extension may.
    deep: bool


class _CodeFacts(NamedTuple):
    """What the monitor has to watch in one code object."""

    #: By the offset of the instruction.
    inspections: dict[int, _Inspection]
    #: Whether it might tell a stand-in from a number in a way that cannot be watched.
    doubtful: bool = False
    #: Whether it may look at any object that it holds, so that all its stand-ins escape. Code that
    #: passes `type` to `map` may, and so may a library that is not known to be transparent.
    opaque: bool = False
    #: Whether it belongs to NumPy or the standard library.
    library: bool = False


class Monitor:
    """The trace function of one run of the model."""

    def __init__(self, memory: TracedMemory, is_observing: Callable[[], bool]) -> None:
        """`is_observing` is false while the model only prints, or the garbage collector runs."""
        self.memory, self.symbols, self._is_observing = memory, memory.symbols, is_observing
        #: Where a stand-in may have acted unlike its number. Only a run on numbers can tell.
        self.doubt: Origin | None = None
        #: The exceptions that a stand-in may have caused.
        self.errors: list[tuple[object, ...]] = []
        #: Whether it may have tested if two tensors from outside are one, by `is` or `id`.
        self.compared_tensors = False
        #: Whether the model has set a trace function of its own.
        self.displaced = False
        #: By the code of a cached function, the tensors of this call that were in its keys.
        self.missed: dict[CodeType, set[TracedValue]] = defaultdict(set)
        #: By identity, each code object that has run, with its facts, or None if it is not watched.
        self._codes: dict[int, tuple[CodeType, _CodeFacts | None]] = {}
        #: While an instruction with unknown operands runs: each stand-in, what to call if it is an
        #: operand, and its count of references before the instruction.
        self._counts: list[tuple[weakref.ref[object], Callable[[], object], int]] = []
        #: By identity, the stand-ins for other objects than numbers, with what refuses their use.
        self._others: dict[int, tuple[object, Callable[[], object]]] = {}

    def watch(self, other: object, refuse: Callable[[], object]) -> None:
        """Call `refuse` if the model looks at this stand-in, which is not for a number."""
        self._others[id(other)] = other, refuse

    def _use(self, values: Iterable[object]) -> None:
        """Note that the model looks at these objects themselves."""
        for value in values:
            if is_varying(value):
                node_of(value).escape()
            elif id(value) in self._others:
                self._others[id(value)][1]()

    def _may_be_stood_for(self, value: object) -> bool:
        """Whether `value` is a stand-in, or may in some call be the object that one stands for."""
        others = (other for other, _ in self._others.values())
        return _is_number(value) or any(type(value) in (type(o), o.__class__) for o in others)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        previous, hook = sys.gettrace(), self._enter
        sys._getframe().f_trace_opcodes = True  # Or else Python 3.12 reports no instructions.
        try:
            sys.settrace(hook)
            yield
            self.displaced = sys.gettrace() is not hook
        finally:
            sys.settrace(previous)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Hook | None:
        if self.symbols.lookups and frame.f_code in self.symbols.lookups:
            self._judge_miss(frame)
        known = self._codes.get(id(frame.f_code))
        if known is None:
            known = self._codes[id(frame.f_code)] = frame.f_code, _describe(frame)
        if (code := known[1]) is None or not self._is_observing():
            return None
        if code.library and not (frame.f_back and frame.f_back.f_trace):
            return None  # structio has called it, and not the model.
        if code.doubtful or code.opaque:
            self._doubt()
        if code.opaque:
            self._use_variables(frame)
        frame.f_trace, frame.f_trace_lines = self._step, False
        if code.inspections and (self.symbols.enabled or self._others):
            frame.f_trace_opcodes = True
        return self._step

    def _use_variables(self, frame: FrameType) -> None:
        if self.symbols.stand_ins or self._others:
            self._use(items_in([*frame.f_locals.values()]))

    def _judge_miss(self, frame: FrameType) -> None:
        """End the run if an `lru_cache` has missed on a stand-in, where eager might have hit.

        Eager misses too if the key also holds a tensor that this call has just computed.
        """
        nodes, earlier = self.symbols.lookups.pop(frame.f_code), self.missed[frame.f_code]
        given = [v for name, v in frame.f_locals.items() if name not in frame.f_code.co_freevars]
        tensors = (x for x in items_in(given) if isinstance(x, torch.Tensor))
        values = set(filter(None, map(self.memory.known, tensors)))
        if new := values.difference(earlier, self.memory.externals):
            earlier.update(new)
            return
        for node in nodes:
            node.escape()
        raise Abandoned

    def _step(self, frame: FrameType, event: str, argument: Any) -> Hook:
        if self._counts:
            self._find_operands()
        code = self._codes[id(frame.f_code)][1]
        assert code is not None
        if event == "opcode":
            if inspection := code.inspections.get(frame.f_lasti):
                self._inspect(frame, inspection)
        elif event == "return" and code.opaque:
            self._use_variables(frame)
            # The stand-ins that it has made may no longer be in any variable.
            here = frame.f_code.co_filename, frame.f_code.co_firstlineno
            for _, node in self.symbols.stand_ins:
                if node.site and (node.site.file, node.site.function) == here:
                    node.escape()
        elif event == "exception":
            self._raised(frame, *argument[1:])
        return self._step

    def _raised(self, frame: FrameType, error: BaseException, below: TracebackType) -> None:
        # Some of torch's functions ask for a method that `SymbolNode` lacks.
        lacking = isinstance(error, AttributeError) and type(error.obj) is SymbolNode
        if type(error) is Unhashable:
            self._doubt()
        elif lacking or not isinstance(error, _FAITHFUL_ERRORS):
            self.errors.append((type(error), *(text for text in error.args if type(text) is str)))
            # An exception from a frame that is watched has been judged there.
            from_watched = below.tb_next and below.tb_next.tb_frame.f_trace
            if not from_watched and _may_involve_stand_in(frame):
                self._doubt()

    def _doubt(self) -> None:
        self.doubt = self.doubt or self.symbols.origin()

    def _inspect(self, frame: FrameType, inspection: _Inspection) -> None:
        body = body_of(frame.f_code)
        values = [body.values(frame, chain)[-1] for chain in inspection.operands]
        known = [value for value in values if value is not UNKNOWN]
        if inspection.identity or "id" in frame.f_code.co_names:
            outside = self.memory.externals
            self.compared_tensors |= all(self.memory.known(value) in outside for value in known)
        if inspection.identity and not all(map(self._may_be_stood_for, known)):
            return  # The test is false in every call.
        self._use(items_in(known) if inspection.deep else known)
        if len(known) < len(values) or not inspection.complete:
            watched = [(held, node.escape) for held, node in self.symbols.stand_ins]
            others = [(weakref.ref(other), refuse) for other, refuse in self._others.values()]
            counts = ((held, used, _references(held)) for held, used in (*watched, *others))
            self._counts = [(held, used, count) for held, used, count in counts if count]

    def _find_operands(self) -> None:
        """Find the last instruction's operands: it has dropped a reference to each of them."""
        counts, self._counts = self._counts, []
        for held, used, before in counts:
            if _references(held) < before:
                used()


def _may_involve_stand_in(frame: FrameType) -> bool:
    """Whether a stand-in may be the cause of the exception that `frame` has just got or raised."""
    body = body_of(frame.f_code)
    step = body.steps[body.position(frame)]
    takes_nothing = step.op.startswith("RAISE") or (step.is_call and not step.arguments)
    return not takes_nothing or any(map(is_varying, items_in([*frame.f_locals.values()])))


def _references(held: weakref.ref[object]) -> int:
    return 0 if held() is None else sys.getrefcount(held())


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or is_varying(value)


def is_transparent(module: str) -> bool:
    return module.lstrip("_").partition(".")[0] in _TRANSPARENT


def _is_extension(callee: Any) -> bool:
    """Whether calling something runs compiled code that is not known to be transparent."""
    cls = type(callee)
    if issubclass(cls, type):
        owners = (getattr(callee.__new__, "__self__", None), _owner(callee.__init__))
        return any(owner and not is_transparent(owner.__module__) for owner in owners)
    if not callable(callee) or cls in _PASSING_ON or inspect.isfunction(cls.__call__):
        return False
    owner = _owner(callee) or type(getattr(callee, "__self__", callee))
    return not is_transparent(getattr(callee, "__module__", None) or owner.__module__)


def _owner(method: object) -> type | None:
    """Return the class that defines a method which is written in C."""
    return getattr(method, "__objclass__", None)


def _describe(frame: FrameType) -> _CodeFacts | None:
    """Return what to watch in a frame's code, or None if the code is ours or only prints."""
    module, code = module_of(frame), frame.f_code
    if is_ours(module) or printing.code_prints(code, module):
        return None
    if knows_symbols(frame):
        return _CodeFacts({})
    body = body_of(code)
    callees = {at: body.callee(frame, at) for at in body.callees}
    found = _read(
        code,
        frozenset(at for at, callee in callees.items() if id(callee) in _INSPECTOR_IDS),
        frozenset(at for at, callee in callees.items() if _is_extension(callee)),
    )
    if is_library(module):
        return _CodeFacts(found.inspections, library=True, opaque=not is_transparent(module))
    return found


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, inspectors: frozenset[int], extensions: frozenset[int]) -> _CodeFacts:
    """Read bytecode, given where it calls `type` and its like, and where it calls extensions."""
    body = body_of(code)
    found = {at for at, step in enumerate(body.steps) if step.op == "IS_OP"}
    found |= inspectors | extensions
    opaque = False
    names_any = not (_INSPECTORS | _SYMBOLIC).isdisjoint(code.co_names)
    for chain in body.chains if names_any else ():
        name, uses = body.steps[chain.last], [at for at, _ in body.users(chain.last) if at]
        # `tensor.type(...)` and `request.id` are other things.
        if name.op == "LOAD_CONST" or (name.op != "LOAD_GLOBAL" and name.value in ("type", "id")):
            continue
        if name.value in _SYMBOLIC:
            found.update(at for at in uses if _called(body, at) == "isinstance")
        elif name.value in _INSPECTORS:
            opaque |= any(_hands_on(body, chain, at) for at in uses)
    inspections = {}
    for at in found:
        operands, identity = _operands(body, at), body.steps[at].op == "IS_OP"
        constants = (body.steps[c.first] for c in operands if c.first == c.last)
        if identity and any(s.op == "LOAD_CONST" and not _is_number(s.value) for s in constants):
            continue  # Such as `n is None`.
        complete = len(operands) == (2 if identity else body.steps[at].arguments)
        # Python 3.11 may make a call in the instruction before the one that is named for it.
        first = at - 1 if body.steps[at - 1].op == "PRECALL" else at
        inspection = _Inspection(operands, complete, identity, deep=at in extensions)
        for step in body.steps[first : at + 1]:
            inspections[step.instruction.offset] = inspection
    return _CodeFacts(inspections, not _TELLING.isdisjoint(code.co_names), opaque)


def _called(body: Body, at: int) -> object:
    """Return the name of the function that step `at` calls, if it has one."""
    return body.steps[body.callees[at].last].value if at in body.callees else None


def _hands_on(body: Body, chain: Chain, at: int) -> bool:
    """Whether step `at` keeps a function or passes it on, as `map(type, sizes)` does."""
    passes = body.steps[at].is_call and body.callees.get(at) != chain
    kept = body.steps[at].op.startswith("STORE_")
    return kept or (passes and _called(body, at) not in ("isinstance", "issubclass"))


def _operands(body: Body, at: int) -> list[Chain]:
    """List the chains that are operands of step `at`, whichever way the code has come there."""
    start = at
    while start and not body.steps[start].instruction.is_jump_target:
        start -= 1
    near = (c for c in body.chains if start <= c.first < at and c != body.callees.get(at))
    return [chain for chain in near if [use for use, _ in body.users(chain.last)] == [at]]


def works() -> bool:
    """Whether the monitor can be relied on in this release of Python."""
    return stack.READABLE and _passes_probe()


@functools.cache
def _passes_probe() -> bool:
    """Whether this Python reports single instructions, and counts references, as assumed here."""
    space: dict[str, Any] = {"__name__": "probe"}
    exec("def probe(a, b, c):\n    return type(a), type([b][0]), c is None", space)
    memory = TracedMemory(Tape(), lambda tensor, thorough: None)
    symbols = memory.symbols
    symbols.enable(Origin)
    numbers = [stand_in(symbols, symbols.new(n, int), n) for n in range(3)]
    with Monitor(memory, lambda: True).active():
        space["probe"](*numbers)
    return [site.position for site in symbols.escaped] == [0, 1]
