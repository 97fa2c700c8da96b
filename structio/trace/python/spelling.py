"""Find out how much of a call's spelling the model can tell.

A function with named parameters cannot tell whether an argument came by position, by keyword or by
default. A decorator that takes `*args` and `**kwargs` can, and any `**kwargs` shows the order of
its keywords. So as such a function begins, those two variables are replaced by a tuple and a dict
that note what is asked of them. The bytecode must show that neither can leave the function, except
unpacked into a call, which is then followed. Any other use counts as seeing the whole spelling.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from structio.dims import ANY
from structio.signature.binding import Call, Leeway, Parameters
from structio.state.libraries import is_ours, module_of
from structio.torch_private import dispatch
from structio.trace.python import stack
from structio.trace.python.stack import Body, body_of
from structio.tree import kinds
from structio.tree.constants import EXACT

#: The watch over the trace that is being made, which the observer tells of each Python call.
current: contextvars.ContextVar["SpellingWatch | None"]
current = contextvars.ContextVar("spelling", default=None)

#: Code that spells one of these can reach its variables without loading them.
_INTROSPECTION = frozenset({"locals", "vars", "eval", "exec", "f_locals", "getargvalues"})
_LOADS = ("LOAD_FAST", "LOAD_DEREF")
#: Steps that use the value on top of the stack only through its methods.
_THROUGH_METHODS = ("CONTAINS_OP", "DICT_MERGE", "LIST_EXTEND", "POP_JUMP", "TO_BOOL", "UNARY_NOT")
#: The steps from the load of `args` to the call in `f(*args, **kwargs)`, other than loads.
_UNPACKING = ("LIST_EXTEND", "LIST_TO_TUPLE", "CALL_INTRINSIC_1", "BUILD_MAP", "DICT_MERGE")
_NO_FALLBACK = object()


class SpellingWatch:
    """Watches every run of the model in one trace."""

    def __init__(self, function: Callable[..., Any], parameters: Parameters, call: Call) -> None:
        """`function` is what gets the call, and `parameters` are those that it declares."""
        self._call, self._parameters = call, parameters
        #: How many arguments Python puts before the caller's: 1 for a method.
        self._bound = int(inspect.ismethod(function))
        #: The decorators that pass the call on, and then the function that names its arguments.
        self._chain: list[Any] = [getattr(function, "__func__", function)]
        while self._passes_on(self._chain[-1]) and self._chain[-1].__wrapped__ not in self._chain:
            self._chain.append(self._chain[-1].__wrapped__)
        #: The keywords that have reached the last function's `**kwargs`.
        self._extras: set[str] = set()
        self._fewest, self._most = 0, call.positional
        self._keywords: set[str] = set()
        self._sees_order = False
        self._sees_all = not stack.READABLE or not self._fits_innermost()
        #: The caller of the function that is about to get the arguments, the step of its call, and
        #: that function's place in the chain. A place past the end is that of any later function.
        self.awaited: tuple[FrameType | None, int, int] | None = None
        self._has_arrived = False

    def _passes_on(self, function: Any) -> bool:
        if type(function) is not FunctionType or not hasattr(function, "__wrapped__"):
            return False
        code = function.__code__
        return all(_star_names(code)) and code.co_argcount + code.co_kwonlyargcount <= self._bound

    def _fits_innermost(self) -> bool:
        """Whether the last function binds a call as the declared parameters do."""
        innermost, call, declared = self._chain[-1], self._call, self._parameters
        if type(innermost) is not FunctionType:
            return False
        # A copy has no `__signature__` or `__wrapped__` to hide its real parameters.
        bare = FunctionType(innermost.__code__, {}, closure=innermost.__closure__)
        bare.__defaults__, bare.__kwdefaults__ = innermost.__defaults__, innermost.__kwdefaults__
        own = Parameters.of("", bare.__get__(self) if self._bound else bare)
        real, shown = ([(p.name, p.kind) for p in each.positional] for each in (own, declared))
        # A call that does not fit the parameters has been bound without them.
        fits = declared.named.keys() <= {*call.names} and call.positional >= len(own.positional)
        if real != shown or not fits:
            return False
        for name, parameter in declared.named.items():
            if name not in own.named or own.named[name].default is not parameter.default:
                self.ask_for(name)
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Have the traces in the block report to this watch."""
        token = current.set(self)
        try:
            yield
        finally:
            self.awaited = None
            current.reset(token)

    def run(self, callee: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make the call, in a trace."""
        self.awaited, self._has_arrived = None if self._sees_all else (None, 0, 0), False
        result = callee(*args, **kwargs)
        self._give_up_waiting()
        self._sees_all |= not self._has_arrived
        return result

    def _give_up_waiting(self) -> None:
        """The arguments have gone to code that is not Python's, and may have looked at anything."""
        if self.awaited is not None:
            self.see_all(self.awaited[2] - 1)
            self.awaited = None

    def is_decorator(self, level: int) -> bool:
        return level < len(self._chain) - 1

    def holds_self(self, level: int) -> bool:
        """Whether a decorator's `args` start with the object whose method it is."""
        return bool(self._chain[level].__code__.co_argcount < self._bound)

    def see_all(self, level: int) -> None:
        """Note that a function has seen all that it was given. It is at `level` in the chain."""
        self._sees_order = True
        self._sees_all |= self.is_decorator(level)

    def enter(self, frame: FrameType) -> None:
        """Follow the arguments into a function that begins, if it is the one that gets them."""
        assert self.awaited is not None
        caller, at, level = self.awaited
        code, last = frame.f_code, len(self._chain) - 1
        if caller is None and code is not self._chain[0].__code__:
            return
        if caller and (frame.f_back is not caller or body_of(caller.f_code).position(caller) != at):
            self._give_up_waiting()
            return
        if code.co_name == "__new__":  # Python gives the same arguments to `__init__` as well.
            self._give_up_waiting()
            return
        self.awaited = None
        variables, (args, kwargs) = frame.f_locals, _star_names(code)
        keywords = variables[kwargs].keys() if kwargs else set()
        if level == last:
            self._has_arrived = True
            self._extras |= keywords & {*self._call.spelling.keywords}
            # A declared parameter that the function lacks has a place among the other keywords.
            self._sees_all |= not self._extras.issubset(self._call.extras)
        if level >= last and len(keywords & self._extras) < 2:
            return
        names = (args, kwargs) if level < last else (kwargs,)
        if code is dispatch.MODULE_CALL:
            is_confined = not dispatch.hooks_take_kwargs(variables["self"])
        else:
            is_confined = all(_stays_inside(code, name) for name in names)
        if not is_confined:
            self.see_all(level)
            return
        # Python writes these back to the frame, since they are set by a profile function.
        for name, cls in zip(names[::-1], (WatchedDict, WatchedTuple), strict=False):
            watched = variables[name] = cls(variables[name])
            watched.watch, watched.level = self, level

    def is_unpacking(self, frame: FrameType, level: int) -> bool:
        """Whether a function is passing its arguments on in a call that can be followed."""
        body = body_of(frame.f_code)
        at = start = body.position(frame)
        while body.steps[at].op.startswith((*_UNPACKING, *_LOADS)):
            at += 1
        if not self.is_decorator(level):
            is_followed = body.steps[start].op == "DICT_MERGE" and body.steps[at].op.endswith("_EX")
        else:
            own = frame.f_code is self._chain[level].__code__ and _passes_all(body, at)
            is_followed = own and body.callee(frame, at) is self._chain[level + 1]
            given = (frame.f_locals[name] for name in _star_names(body.code) if is_followed)
            is_followed &= all(type(each) in (WatchedTuple, WatchedDict) for each in given)
        if is_followed and self.awaited != (frame, at, level + 1):
            self._give_up_waiting()
            self.awaited = frame, at, level + 1
        return is_followed

    def ask_for(self, name: object, fallback: object = _NO_FALLBACK) -> None:
        """Note that a decorator looks for a keyword, and takes `fallback` if it is absent."""
        if type(name) is not str:
            self._sees_all = True
        elif parameter := self._parameters.named.get(name):
            self.note_position(name)
            if fallback is not parameter.default or type(fallback) not in EXACT:
                self._keywords.add(name)

    def note_position(self, name: object) -> None:
        """Note that it matters whether an argument is given by position."""
        for position, parameter in enumerate(self._parameters.positional):
            if parameter.name == name and position < self._call.spelling.positional:
                self._fewest = max(self._fewest, position + 1)
            elif parameter.name == name:
                self._most = min(self._most, position)

    def count_positions(self) -> None:
        self._fewest = self._most = self._call.spelling.positional

    def leeway(self, as_written: bool) -> Leeway | None:
        """Return the spellings that the trace holds for, or None if only its own.

        With `as_written`, the model has used its own defaults, and not the trace's stand-ins.
        """
        call, structure, numbers = self._call, self._call.flat.structure, {}
        for name, source, top in zip(call.names, call.sources, structure.children(0), strict=True):
            for index in range(top, structure.ends[top]) if as_written and source is None else ():
                if structure.nodes[index].meta is ANY:
                    numbers[index] = call.flat.objects[index]
                elif structure.nodes[index].kind not in (kinds.CONSTANT, kinds.TUPLE):
                    self.ask_for(name)
        if self._sees_all:
            return None
        ordered = frozenset(self._extras if self._sees_order else ())
        return Leeway(self._fewest, self._most, frozenset(self._keywords), numbers, ordered)


class _Watched:
    watch: SpellingWatch
    #: The place in the watch's chain of the function that has it.
    level: int

    def note(self, use: Callable[[], object] | None) -> None:
        """Note that the model has called a method. `use` says what a decorator learns from it.

        With None, the method shows everything, the order included.
        """
        frame, observer = sys._getframe(2), sys.getprofile()
        if is_ours(module_of(frame)) or current.get() is not self.watch:
            return
        try:
            sys.setprofile(None)  # It would take the reading of bytecode for the model's work.
            if self.watch.is_unpacking(frame, self.level):
                return
        finally:
            sys.setprofile(observer)
        if use is None:
            self.watch.see_all(self.level)
        elif self.watch.is_decorator(self.level):
            use()


class WatchedTuple(_Watched, tuple[Any, ...]):
    def __len__(self) -> int:
        self.note(self.watch.count_positions)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self.note(self.watch.count_positions)
        return super().__iter__()

    def __contains__(self, value: object) -> bool:
        self.note(self.watch.count_positions)
        return super().__contains__(value)

    def __getitem__(self, index: Any) -> Any:
        is_self = type(index) is int and index == 0 and self.watch.holds_self(self.level)
        if not is_self:
            self.note(self.watch.count_positions)
        return super().__getitem__(index)


class WatchedDict(_Watched, dict[str, Any]):
    def __len__(self) -> int:
        self.note(lambda: self.watch.see_all(self.level))
        return super().__len__()

    def __setitem__(self, name: str, value: object) -> None:
        self.note(lambda: self.watch.note_position(name))
        super().__setitem__(name, value)

    def get(self, name: str, fallback: Any = None, /) -> Any:
        self.note(lambda: self.watch.ask_for(name, fallback))
        return super().get(name, fallback)

    def pop(self, name: str, /, *fallback: Any) -> Any:
        self.note(lambda: self.watch.ask_for(name, *fallback))
        return super().pop(name, *fallback)


def _noting(name: str, takes_key: bool) -> Callable[..., Any]:
    def method(self: WatchedDict, /, *args: Any, **kwargs: Any) -> Any:
        self.note(functools.partial(self.watch.ask_for, args[0]) if takes_key else None)
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in "__contains__ __delitem__ __getitem__ setdefault".split():
    setattr(WatchedDict, _name, _noting(_name, takes_key=True))
for _name in "__iter__ clear copy items keys popitem update values".split():
    setattr(WatchedDict, _name, _noting(_name, takes_key=False))


def _star_names(code: CodeType) -> tuple[str, str]:
    """Return the names of a function's `*args` and `**kwargs`, with "" for one that it lacks."""
    arguments = inspect.getargs(code)
    return arguments.varargs or "", arguments.varkw or ""


@functools.lru_cache(maxsize=1024)
def _stays_inside(code: CodeType, name: str) -> bool:
    """Whether a function, with those inside it, uses a variable only through watched methods."""
    if not _INTROSPECTION.isdisjoint(code.co_names):
        return False
    body = body_of(code)
    load = "LOAD_DEREF" if name in (*code.co_cellvars, *code.co_freevars) else "LOAD_FAST"
    loads = (at for at, step in enumerate(body.steps) if (step.op, step.value) == (load, name))
    inner = (each for each in code.co_consts if type(each) is CodeType and name in each.co_freevars)
    return all(_is_watched(body, at) for at in loads) and all(_stays_inside(c, name) for c in inner)


def _is_watched(body: Body, load: int) -> bool:
    """Whether every use of the value that a step loads goes through a watched method."""
    following = [step.op for step in body.steps[load + 1 : load + 3]]
    if following[0] in (*_LOADS, "LOAD_CONST") and following[1] in (
        "STORE_SUBSCR",
        "DELETE_SUBSCR",
    ):
        return True

    def is_watched(at: int | None, depth: int) -> bool:
        if at is None:
            return False
        step = body.steps[at]
        if step.op == "LOAD_ATTR":
            return step.value in vars(WatchedDict) and not step.value.startswith("_")
        if step.is_call and not step.op.endswith("_EX"):
            callee = body.steps[body.callees[at].last] if at in body.callees else step
            return callee.op == "LOAD_GLOBAL" and callee.value in ("len", "list", "tuple")
        if step.is_subscript:
            return depth == 1
        return step.is_call or (step.op.startswith(_THROUGH_METHODS) and depth == 0)

    return all(is_watched(*user) for user in body.users(load))


def _passes_all(body: Body, at: int) -> bool:
    """Whether step `at` is `f(*args, **kwargs)`, or `f(self, *args, **kwargs)` in a method."""
    if not body.steps[at].op.endswith("_EX") or at not in body.callees:
        return False
    code, steps = body.code, body.steps[body.callees[at].last + 1 : at]
    loaded = [step.value for step in steps if step.op in _LOADS]
    others = {step.op for step in steps} - {*_LOADS, *_UNPACKING, "BUILD_LIST", "PUSH_NULL"}
    return not others and loaded == [*code.co_varnames[: code.co_argcount], *_star_names(code)]


def ignores_arguments(hook: Callable[..., Any]) -> bool:
    """Whether a module's forward hook never looks at the arguments that it is given."""
    function = getattr(hook, "__func__", hook)
    if type(function) is not FunctionType or not stack.READABLE:
        return False
    code, bound = function.__code__, int(inspect.ismethod(hook))
    if code.co_argcount != bound + 3 or any(_star_names(code)):
        return False
    name = code.co_varnames[bound + 1]
    unused = name not in code.co_cellvars and not body_of(code).loads(name)
    return unused and _INTROSPECTION.isdisjoint(code.co_names)
