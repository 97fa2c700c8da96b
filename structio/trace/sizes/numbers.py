"""Stand-ins: the objects that the model holds in place of numbers that vary.

A stand-in is a `torch.SymInt` or `torch.SymFloat`, so that torch passes it on to the recorder.
Arithmetic gives another stand-in, and a comparison gives a plain `bool` and records a check. Use as
an index fixes the number. In any other use the stand-in *escapes*, since it may not act as its
number would. The run is then discarded, and the next gets a plain number in that place.
"""

import builtins
import inspect
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch

from structio.state.libraries import is_ours, models_frame, module_of
from structio.state.readers import CACHED_FUNCTION
from structio.torch_private.dispatch import function_mode_count, unobserved
from structio.trace.python.bytecode import caught_by
from structio.trace.python.stack import body_of
from structio.trace.record.tape import Scalar, example, is_symbol
from structio.trace.sizes.symbols import Birth, Function, SymbolTable, is_float

SYMBOLIC = (torch.SymInt, torch.SymFloat)
#: The packages that are written for torch's symbols, or that only call what is modelled here.
_KNOWS_SYMBOLS = frozenset({"torch", "copy"})
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
_BINARY = (
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.floordiv, operator.mod, operator.pow),
)
_UNARY = operator.neg, math.floor, math.ceil, torch.sym_float
_BITWISE = operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift
#: The arithmetic that torch's C++ code may ask of a `SymbolNode`.
_BY_NAME: dict[str, Function] = {
    **{f.__name__: f for f in (*_COMPARISONS, *_BINARY, *_UNARY, torch.sym_max, torch.sym_min)},
    **{"sym_and": operator.and_, "sym_or": operator.or_, "sym_not": operator.not_},
}
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
JOINS = torch.cat, torch.concat, torch.stack
_NEVER_EQUAL = (str, tuple, list, type(None), type(...))


class Abandoned(BaseException):
    """Ends a run at once, before a cache can keep an escaped stand-in beyond the trace."""


class Unhashable(TypeError):
    """Raised by a stand-in's `hash`, so that code such as einops goes on without its cache."""


class Repeated(list[torch.Tensor]):
    """`items * times`, where `times` varies. It goes straight to one of `JOINS`."""

    def __init__(self, items: Sequence[torch.Tensor], times: Any) -> None:
        self.items, self.times = list(items), times
        super().__init__(self.items * example(number_in(times)))


class SymbolNode:
    """The object inside a `torch.SymInt`, as torch's C++ calls it. It may hold a plain number."""

    def __init__(self, symbols: SymbolTable, number: Scalar, site: Birth | None = None) -> None:
        self.symbols, self.number, self.site = symbols, number, site

    def escape(self) -> Any:
        """Return the plain number, and have the next run get that in place of this stand-in."""
        if self.symbols.enabled and self.site:
            self.symbols.escaped.setdefault(self.site, self.symbols.origin())
        return self.fixed()

    def fixed(self, *where: object) -> Any:
        """Fix the number and return it. torch passes the file and line that ask."""
        with unobserved():
            return self.symbols.fix(self.number)

    guard_int = guard_float = guard_bool = int_ = bool_ = fixed
    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = fixed
    statically_known_true = fixed

    def wrap_int(self, number: Scalar) -> "SymbolNode":
        return SymbolNode(self.symbols, number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> "SymbolNode":
        return self

    def is_int(self) -> bool:
        return isinstance(example(self.number), int) and not self.is_bool()

    def is_float(self) -> bool:
        return is_float(self.number)

    def is_bool(self) -> bool:
        return isinstance(self.number, bool)

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        number = self.symbols.resolve(self.number)
        return None if is_symbol(number) else number

    def str(self) -> builtins.str:
        return repr(example(self.number))

    _graph_repr = str

    def __getattr__(self, name: builtins.str) -> Callable[..., "SymbolNode"]:
        """Arithmetic, under names such as `add`, `int_floordiv` and `sym_max`."""
        stem = name.removeprefix("int_").removeprefix("float_").removesuffix("_by_natural")
        if stem not in _BY_NAME:
            raise AttributeError(name)
        return lambda *others: self.wrap_int(
            _compute(self.symbols, _BY_NAME[stem], self.number, *(node.number for node in others))
        )


def _compute(symbols: SymbolTable, function: Function, *operands: Scalar) -> Any:
    if function in _COMPARISONS:
        return symbols.holds(function, *operands)
    return symbols.apply(function, *operands)


def node_of(value: object) -> SymbolNode:
    node: SymbolNode = object.__getattribute__(value, "node")
    return node


def number_in(value: object) -> Any:
    """Return the symbol or plain number behind a `torch.SymInt` or `torch.SymFloat`."""
    node = node_of(value)
    return node.symbols.resolve(node.number)


def stand_in(symbols: SymbolTable, number: Any, position: int = 0) -> Any:
    """Return what the model gets for a number. `position` tells apart those of one shape."""
    number = symbols.resolve(number)
    if not is_symbol(number):
        # A new object, as eager would give, in case the model compares it by identity.
        return number if type(number) is bool else number * 1
    frame = models_frame()
    place = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
    site = Birth(*place, position, repr(example(number)))
    if site in symbols.escaped:
        with unobserved(), symbols.at(symbols.escaped[site]):
            return symbols.fix(number)
    cls: Any = VaryingFloat if is_float(number) else VaryingInt
    node = SymbolNode(symbols, number, site)
    value = cls(node)
    symbols.stand_ins.append((weakref.ref(value), node))
    return value


def is_varying(value: object) -> bool:
    """Whether a value is a stand-in."""
    return issubclass(type(value), SYMBOLIC) and type(node_of(value)) is SymbolNode


def knows_symbols(frame: FrameType) -> bool:
    """Whether a frame's code treats a stand-in just as it would treat the number."""
    module = module_of(frame)
    return is_ours(module) or module.partition(".")[0] in _KNOWS_SYMBOLS


def _reads_attribute(frame: FrameType) -> bool:
    """Whether `frame` itself is asking for an attribute, and not C++ code that it has called."""
    if {"node", "getattr", "hasattr"}.isdisjoint(frame.f_code.co_names):
        return False
    body = body_of(frame.f_code)
    at = body.position(frame)
    callee = body.callee(frame, at)
    return body.steps[at].op.startswith("LOAD_") or callee is getattr or callee is hasattr


def _has_uncached_call(frame: FrameType, function: object) -> bool:
    """Whether `frame` calls the function inside an `lru_cache`, if the cache raises a `TypeError`.

    Code that is ready for torch's own symbols does this, since those cannot be hashed.
    """
    code = frame.f_code
    if "TypeError" not in caught_by(code):
        return False
    named = (frame.f_globals.get(name) for name in code.co_names)
    return "__wrapped__" in code.co_names or any(each is function for each in named)


def _repeats_to_join(frame: FrameType, items: Any) -> bool:
    """Whether `frame` is multiplying some tensors only for a call such as `cat([x] * n)`."""
    if type(items) not in (list, tuple) or function_mode_count() != 1:
        return False
    body = body_of(frame.f_code)
    at = body.position(frame)
    callees = (user and body.callee(frame, user) for user, _ in body.users(at))
    return (
        body.steps[at][:2] == ("BINARY_OP", "*")
        and all(type(item) in (torch.Tensor, torch.nn.Parameter) for item in items)
        and all(id(callee) in map(id, JOINS) for callee in callees)
    )


def _is_plain_function(function: object) -> bool:
    """Whether a function's body starts as soon as it is called, unlike a generator's."""
    return inspect.isfunction(function) and not function.__code__.co_flags & _SUSPENDING


class _NumberStandIn:
    """What the stand-ins for an `int` and a `float` share. The operators are added below."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds, as it does in an eager call."""
        return type(example(node_of(self).number))

    def __getattribute__(self, name: str) -> Any:
        node = node_of(self)
        if hasattr(example(node.number), name):
            if name in vars(_NumberStandIn):
                return object.__getattribute__(self, name)
            return getattr(node.escape(), name)
        # A number lacks this attribute, so only torch may see it. Its C++ code asks for `node`.
        found, caller = object.__getattribute__(self, name), sys._getframe(1)
        if not knows_symbols(caller) and (name != "node" or _reads_attribute(caller)):
            node.escape()
        return found

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __format__(self, spec: str = "") -> str:
        """The stand-in escapes at the end of the run, unless the text was only printed."""
        node = node_of(self)
        if node.symbols.enabled:
            node.symbols.on_text(node)
        return format(example(node.number), spec)

    __repr__ = __str__ = __format__

    def __hash__(self) -> int:
        node, caller = node_of(self), sys._getframe(1)
        if not node.symbols.enabled:
            return hash(node.fixed())
        body = body_of(caller.f_code)
        at = body.position(caller)
        if type(cache := body.callee(caller, at)) is CACHED_FUNCTION:
            if _has_uncached_call(caller, cache.__wrapped__):
                raise Unhashable("a size that varies cannot be hashed")
            if _is_plain_function(cache.__wrapped__):
                # This hash makes the lookup miss. The monitor then sees the function start, and
                # decides whether it would have missed in an eager call too.
                node.symbols.lookups.setdefault(cache.__wrapped__.__code__, []).append(node)
                return id(self)
        number = node.escape()
        if body.steps[at].is_call:  # The callee may be a cache, which cannot be rolled back.
            raise Abandoned
        return hash(number)

    def __pos__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__

    def __round__(self, digits: int | None = None) -> Any:
        return _unary(round)(self) if digits is None else round(node_of(self).escape(), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return sys.modules["numpy"].asarray(node_of(self).escape(), dtype)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__class__, (node_of(self).escape(),)


def _unary(function: Function) -> Callable[..., Any]:
    def method(self: Any) -> Any:
        node = node_of(self)
        with unobserved():
            result = node.symbols.apply(function, node.number)
        return stand_in(node.symbols, result)

    return method


def _binary(function: Function, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        symbols = node_of(self).symbols
        if is_varying(other):
            if not symbols.enabled:  # An earlier trace has left this stand-in behind.
                symbols = node_of(other).symbols
            other = number_in(other)
        elif type(other) is bool:
            other = int(other)
        elif type(other) not in (int, float):
            if function in (operator.eq, operator.ne) and type(other) in _NEVER_EQUAL:
                return NotImplemented
            if symbols.enabled and _repeats_to_join(sys._getframe(1), other) and self > 0:
                return Repeated(other, self)
            return _escaping(function, reflected)(self, other)
        operands = (other, number_in(self)) if reflected else (number_in(self), other)
        with unobserved():
            result = _compute(symbols, function, *operands)
        return stand_in(symbols, result)

    return method


def _escaping(function: Function, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        number = node_of(self).escape()
        return function(*others, number) if reflected else function(number, *others)

    return method


def _define(functions: Iterable[Function], make: Callable[..., object], reflect: bool) -> None:
    """Give the stand-ins the special method for each function, and its reflection if asked."""
    for function in functions:
        name = function.__name__.strip("_")
        setattr(_NumberStandIn, f"__{name}__", make(function))
        if reflect:
            setattr(_NumberStandIn, f"__r{name}__", make(function, reflected=True))


_define(_BINARY, _binary, reflect=True)
_define([*_COMPARISONS, torch.sym_max, torch.sym_min], _binary, reflect=False)
_define([*_UNARY, operator.abs, math.trunc], _unary, reflect=False)
_define(_BITWISE, _escaping, reflect=True)
_define([int, float, dir, operator.invert], _escaping, reflect=False)
_NumberStandIn.__sizeof__ = _escaping(sys.getsizeof)  # type: ignore[method-assign]


class VaryingInt(_NumberStandIn, torch.SymInt):
    def __index__(self) -> int:
        return operator.index(node_of(self).fixed())


class VaryingFloat(_NumberStandIn, torch.SymFloat):  # type: ignore[misc]
    pass
