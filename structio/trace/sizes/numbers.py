"""What the model holds in place of a number that varies.

Arithmetic gives another such number, and a comparison gives a plain `bool` and records a check.
Whatever needs a real `int` or `float` gets one, which the program is then held to.
"""

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from structio.state.readers import CACHED_FUNCTION, may_evict
from structio.torch_private.dispatch import unobserved
from structio.trace.python.bytecode import caught_by
from structio.trace.python.stack import body_of
from structio.trace.sizes.symbols import Function, Symbols, example, is_symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat)
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
_BINARY = (
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.floordiv, operator.mod, operator.pow),
)


class SymbolNode:
    """The object inside a `torch.SymInt`, as torch's C++ calls it. It may hold a plain number."""

    def __init__(self, symbols: Symbols, number: Any) -> None:
        self.symbols, self.number = symbols, number

    def fixed(self, *where: object) -> Any:
        with unobserved():
            return self.symbols.fix(self.number)

    guard_int = guard_float = guard_bool = int_ = bool_ = fixed
    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = fixed
    statically_known_true = fixed

    def wrap_int(self, number: Any) -> "SymbolNode":
        return SymbolNode(self.symbols, number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> "SymbolNode":
        return self

    def is_int(self) -> bool:
        return isinstance(self.number, int) and not self.is_bool()

    def is_float(self) -> bool:
        return isinstance(self.number, float)

    def is_bool(self) -> bool:
        return isinstance(self.number, bool)

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        number = self.symbols.resolve(self.number)
        return None if is_symbol(number) else number

    def str(self) -> Any:
        return repr(example(self.number))

    _graph_repr = str

    def __getattr__(self, name: Any) -> Callable[..., "SymbolNode"]:
        """Arithmetic, under names such as `add`, `int_floordiv` and `sym_max`."""
        stem = name.removeprefix("int_").removeprefix("float_").removesuffix("_by_natural")
        if stem not in _BY_NAME:
            raise AttributeError(name)
        return lambda *others: self.wrap_int(
            _compute(self.symbols, _BY_NAME[stem], self.number, *(node.number for node in others))
        )


_BY_NAME: dict[str, Function] = {
    **{f.__name__: f for f in (*_COMPARISONS, *_BINARY, operator.neg, math.floor, math.ceil)},
    **{f.__name__: f for f in (torch.sym_max, torch.sym_min, torch.sym_float)},
    **{"sym_and": operator.and_, "sym_or": operator.or_, "sym_not": operator.not_},
}


def _compute(symbols: Symbols, function: Function, *operands: Any) -> Any:
    if function in _COMPARISONS:
        return symbols.holds(function, *operands)
    return symbols.apply(function, *operands)


def number_in(value: Any) -> Any:
    """Return the `Size`, `Real` or plain number behind a `torch.SymInt` or `torch.SymFloat`."""
    return value.node.symbols.resolve(value.node.number)


def stand_in(symbols: Symbols, number: Any) -> Any:
    """Return what the model gets for a number."""
    number = symbols.resolve(number)
    if not is_symbol(number):
        return number
    cls: Any = VaryingFloat if isinstance(number, float) else VaryingInt
    return cls(SymbolNode(symbols, number))


def is_varying(value: object) -> bool:
    return issubclass(type(value), SYMBOLIC) and type(vars(value).get("node")) is SymbolNode


def _is_key_of_small_cache(frame: FrameType) -> bool:
    """Whether `frame` is calling an `lru_cache` whose entries no trace relies on."""
    body = body_of(frame.f_code)
    callee = body.callee(frame, body.position(frame))
    return type(callee) is CACHED_FUNCTION and may_evict(callee)


class _Varying:
    node: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds, as it does in an eager call."""
        return type(example(self.node.number))

    def __getattr__(self, name: str) -> Any:
        if name == "node" or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.node.fixed(), name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __repr__(self) -> str:
        return self.__format__("")

    def __str__(self) -> str:
        return self.__format__("")

    def __format__(self, spec: str) -> str:
        """The number is fixed in the end, unless this text turns out only to be printed."""
        if self.node.symbols.enabled:
            self.node.symbols.on_text(self.node.number)
        return format(example(self.node.number), spec)

    def __hash__(self) -> int:
        """Code that is ready for torch's own symbols, as einops is, skips its cache on an error."""
        symbols, caller = self.node.symbols, sys._getframe(1).f_code
        if is_symbol(number_in(self)) and "TypeError" in caught_by(caller):
            symbols.doubt = symbols.origin()
            raise TypeError("a size that varies cannot be hashed")
        if self.node.symbols.enabled and _is_key_of_small_cache(sys._getframe(1)):
            return id(self)  # The lookup misses, so the function runs and nothing is fixed.
        return hash(self.node.fixed())

    def __pos__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__

    def __round__(self, digits: int | None = None) -> Any:
        return _unary(round)(self) if digits is None else round(self.node.fixed(), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return sys.modules["numpy"].asarray(self.node.fixed(), dtype)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__class__, (self.node.fixed(),)


def _unary(function: Function) -> Callable[..., Any]:
    def method(self: Any) -> Any:
        return stand_in(self.node.symbols, self.node.symbols.apply(function, self.node.number))

    return method


def _binary(function: Function, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        symbols, order = self.node.symbols, -1 if reflected else 1
        if is_varying(other):
            # One that an earlier trace left behind is a plain number by now.
            symbols, other = max(symbols, other.node.symbols, key=_is_live), number_in(other)
        elif type(other) not in (int, float, bool):
            if function in (operator.eq, operator.ne) and isinstance(other, str | tuple | None):
                return NotImplemented
            return function(*(self.node.fixed(), other)[::order])
        other = int(other) if type(other) is bool else other
        with unobserved():
            result = _compute(symbols, function, *(number_in(self), other)[::order])
        return stand_in(symbols, result)

    return method


def _is_live(symbols: Symbols) -> bool:
    return symbols.enabled


def _fixing(function: Function, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        return function(*(self.node.fixed(), *others)[:: -1 if reflected else 1])

    return method


_function: Any
for _function in (*_COMPARISONS, *_BINARY, torch.sym_max, torch.sym_min):
    setattr(_Varying, f"__{_function.__name__}__", _binary(_function))
for _function in _BINARY:
    setattr(_Varying, f"__r{_function.__name__}__", _binary(_function, reflected=True))
for _function in (operator.neg, operator.abs, math.floor, math.ceil, math.trunc, torch.sym_float):
    setattr(_Varying, f"__{_function.__name__}__", _unary(_function))
for _function in (int, float, complex, operator.invert):
    setattr(_Varying, f"__{_function.__name__}__", _fixing(_function))
for _function in (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift):
    setattr(_Varying, f"__{_function.__name__.strip('_')}__", _fixing(_function))
    setattr(_Varying, f"__r{_function.__name__.strip('_')}__", _fixing(_function, reflected=True))
for _name in ("as_integer_ratio", "bit_length", "conjugate", "hex", "is_integer"):
    setattr(_Varying, _name, property(operator.methodcaller("__getattr__", _name)))


class VaryingInt(_Varying, torch.SymInt):
    __index__ = _fixing(operator.index)


class VaryingFloat(_Varying, torch.SymFloat):  # type: ignore[misc]
    pass
