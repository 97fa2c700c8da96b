"""Sizes and other numbers that the graph computes as it runs.

A rule computes with a `Number` as it would with Python's own, which adds the arithmetic to the
graph. A `Number` holds no example, so no rule can build one call's size into the model: whatever
needs its value now, such as `if` or `range`, raises `Unsupported`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from structio.executors.onnx_runtime.graph import (
    Unsupported,
    add_constant,
    add_node,
    current_graph,
    element_type,
)
from structio.program.sizes import Size, product

#: A `Number`, or one of Python's.
Numeric: TypeAlias = Any
#: Each size is an int, or a `Number` if it varies.
Shape: TypeAlias = Sequence[Numeric]

DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


class Number:
    """A bool, an int or a float. `==` tells whether two are the same on every call."""

    def __init__(self, vector: ir.Value, kind: type, least: float, size: Size) -> None:
        #: A tensor of shape [1] that holds it.
        self.vector = vector
        self.kind = kind
        #: A bound that it never falls below.
        self.least = least
        #: The number as a product of symbols, by which equal products are recognized.
        self.size = size
        current_graph().sizes[size.name] = self

    @classmethod
    def of(cls, vector: ir.Value, kind: type, least: float = -math.inf) -> Numeric:
        """Return the one `Number` that a tensor of shape [1] holds."""
        if "number" not in vector.meta:
            symbol = Size(1, (f"onnx{len(current_graph().sizes)}",))
            vector.meta["number"] = cls(vector, kind, least, symbol)
        return vector.meta["number"]

    def __repr__(self) -> str:
        return self.size.name

    def __bool__(self) -> NoReturn:
        raise Unsupported("it needs a size or a number that does not vary")

    __index__ = __float__ = __bool__

    def __add__(self, other: Numeric) -> Numeric:
        if type(other) is int and other == 0:
            return self
        return _apply("Add", self, other, least=self.least + low(other))

    def __sub__(self, other: Numeric) -> Numeric:
        return _apply("Sub", self, other) if isinstance(other, Number) else self + -other

    def __rsub__(self, other: Numeric) -> Numeric:
        return _apply("Sub", other, self)

    def __neg__(self) -> Numeric:
        return self * -1

    def __abs__(self) -> Numeric:
        return _apply("Abs", self, least=0)

    def __mul__(self, other: Numeric) -> Numeric:
        if self.kind is not int or kind_of(other) is not int:
            return _apply("Mul", self, other)
        return _product(self.size * (other.size if isinstance(other, Number) else other))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Numeric) -> Numeric:
        return _apply("Div", self, other, kind=float)

    def __rtruediv__(self, other: Numeric) -> Numeric:
        return _apply("Div", other, self, kind=float)

    def __floordiv__(self, other: Numeric) -> Numeric:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Numeric) -> Numeric:
        return _quotient(other, self)

    def __mod__(self, other: Numeric) -> Numeric:
        return _remainder(self, other)

    def __rmod__(self, other: Numeric) -> Numeric:
        return _remainder(other, self)

    def __pow__(self, other: Numeric) -> Numeric:
        return _power(self, other)

    def __rpow__(self, other: Numeric) -> Numeric:
        return _power(other, self)

    def __ge__(self, other: Numeric) -> Numeric:
        if self.kind is int and not isinstance(other, Number) and self.least >= other:
            return True
        return _apply("GreaterOrEqual", self, other)

    def __gt__(self, other: Numeric) -> Numeric:
        if self.kind is int and type(other) is int:
            return self >= other + 1
        return _apply("Greater", self, other)

    def __lt__(self, other: Numeric) -> Numeric:
        return _apply("Less", self, other)

    def __le__(self, other: Numeric) -> Numeric:
        return _apply("LessOrEqual", self, other)


def kind_of(number: Numeric) -> type:
    return number.kind if isinstance(number, Number) else type(number)


def low(number: Numeric) -> float:
    least: float = number.least if isinstance(number, Number) else number
    return least


def is_fixed(sizes: Iterable[Numeric]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def same_product(a: Shape, b: Shape) -> bool:
    """Whether two shapes have as many elements on every call. This adds nothing to the graph."""
    first, second = ([n.size if isinstance(n, Number) else n for n in shape] for shape in (a, b))
    return product(first) == product(second)


def vector(number: Numeric, kind: type = int) -> ir.Value:
    """Return any number as a tensor of shape [1]."""
    if not isinstance(number, Number):
        return add_constant(np.array([number], element_type(DTYPES[kind]).numpy()))
    if number.kind is kind:
        return number.vector
    return add_node("Cast", number.vector, to=int(element_type(DTYPES[kind])))


def converted(number: Numeric, kind: type) -> Numeric:
    if kind_of(number) is kind:
        return number
    return Number.of(vector(number, kind), kind) if isinstance(number, Number) else kind(number)


def _apply(name: str, *given: Numeric, kind: type | None = None, least: float = -math.inf) -> Any:
    """Apply an ONNX operator, by default in the kind that Python would compute in."""
    kind = kind or (float if float in map(kind_of, given) else int)
    result = add_node(name, *(vector(number, kind) for number in given))
    return Number.of(result, bool if name in _COMPARISONS else kind, least)


def _product(size: int | Size) -> Numeric:
    """Return the number for a product of symbols. It is always built in one order, and once."""
    if isinstance(size, int):
        return size
    known = current_graph().sizes
    if size.name not in known:
        *others, last = size.symbols
        if size.scale == 1:
            a, b = _product(Size(1, tuple(others))), known[last]
        else:
            a, b = _product(Size(1, size.symbols)), size.scale
        least = low(a) * low(b) if min(low(a), low(b)) >= 0 else -math.inf
        return Number(add_node("Mul", vector(a), vector(b)), int, least, size)
    return known[size.name]


def nonzero(number: Numeric) -> Numeric:
    """Replace 0 by 1, for a kernel that 0 would crash.

    `larger` would not do: it relies on requirements, which are looked at only after the run.
    """
    return choose(equal(number, 0), 1, number)


def _divisor(a: Numeric, b: Numeric) -> Numeric:
    if float in (kind_of(a), kind_of(b)):
        raise Unsupported("it rounds only quotients of integers")
    return nonzero(b) if isinstance(b, Number) else b


def _remainder(a: Numeric, b: Numeric) -> Numeric:
    return _apply("Mod", a, _divisor(a, b), least=0 if low(b) >= 0 else -math.inf)


def _quotient(a: Numeric, b: Numeric) -> Numeric:
    divisor = _divisor(a, b)
    if isinstance(a, Number) and a.kind is type(b) is int and not a.size.scale % b:
        return _product(Size(1, a.size.symbols, a.size.scale // b))
    # An optimizer would turn `1 / b * c` into `c / b`.
    if min(low(a), low(b)) < 0 or (type(a) is int and a == 1):
        return _apply("Div", a - a % b, divisor)
    return _apply("Div", a, divisor, least=0 if isinstance(b, Number) else low(a) // b)


def _power(a: Numeric, b: Numeric) -> Numeric:
    are_integers = kind_of(a) is kind_of(b) is int
    if are_integers and type(b) is int and b >= 0:
        return math.prod([a] * b)
    if not are_integers or type(b) is int:
        return _apply("Pow", a, b, kind=float)
    require(b >= 0)  # A negative exponent would give a float.
    # Runtimes round the powers of integers, so this squares and multiplies. The program checks that
    # the result fits in 64 bits, which leaves only -1, 0 and 1 for a larger exponent.
    b, power = choose(b < 64, b, 2 + b % 2), 1
    for bit in range(6):
        power, a = power * choose(equal(b // 2**bit % 2, 1), a, 1), a * a
    return power


def equal(a: Numeric, b: Numeric) -> Numeric:
    """Whether two numbers are equal in this run."""
    if not isinstance(a, Number) and not isinstance(b, Number):
        return a == b
    if a is b and a.kind is int:
        return True
    return _apply("Equal", a, b)


def unequal(a: Numeric, b: Numeric) -> Numeric:
    same = equal(a, b)
    return _apply("Not", same, kind=bool) if isinstance(same, Number) else not same


def choose(condition: Numeric, a: Numeric, b: Numeric, least: float | None = None) -> Numeric:
    if not isinstance(condition, Number) or a is b:
        return a if a is b or condition else b
    kind = kind_of(a) if kind_of(a) is kind_of(b) else float
    chosen = add_node("Where", condition.vector, vector(a, kind), vector(b, kind))
    return Number.of(chosen, kind, min(low(a), low(b)) if least is None else least)


def larger(a: Numeric, b: Numeric) -> Numeric:
    return choose(a >= b, a, b, max(low(a), low(b)))


def smaller(a: Numeric, b: Numeric) -> Numeric:
    return choose(a >= b, b, a)


def compute(function: Callable[..., Any], *operands: Numeric) -> Numeric:
    """Apply one of the functions that a program may apply to numbers."""
    if not any(isinstance(operand, Number) for operand in operands):
        return function(*operands)
    if function in _ROUNDINGS and operands[0].kind is float:
        return converted(_apply(_ROUNDINGS[function], *operands), int)
    if function in _ROUNDINGS or function is math.trunc:
        return converted(operands[0], int)
    return _FUNCTIONS.get(function, function)(*operands)


_ROUNDINGS: dict[object, str] = {math.floor: "Floor", math.ceil: "Ceil", round: "Round"}
#: The other functions that would not take a `Number`.
_FUNCTIONS: dict[object, Callable[..., Numeric]] = {
    operator.eq: equal,
    operator.ne: unequal,
    operator.and_: functools.partial(_apply, "And", kind=bool),
    operator.or_: functools.partial(_apply, "Or", kind=bool),
    torch.sym_max: larger,
    torch.sym_min: smaller,
    torch.sym_float: functools.partial(converted, kind=float),
}


def resolve(size: object) -> Numeric:
    """Return what one of the program's `Size`s is in the graph, or None if that is not known."""
    if not isinstance(size, Size):
        return size
    known = current_graph().sizes
    if size.name not in known and all(name in known for name in size.symbols):
        return math.prod((known[name] for name in size.symbols), start=size.scale)
    return known.get(size.name)


def learn(sizes: Sequence[object], found: Shape) -> None:
    """Note what the program's `sizes` are in the graph, where that was not known."""
    for size, number in zip(sizes, found, strict=True):
        if isinstance(size, Size) and resolve(size) is None:
            current_graph().sizes[size.name] = number


def best_of(wanted: Numeric | None, found: Numeric) -> Numeric:
    """Of two descriptions of one size, return the more useful: an int, or else `wanted`."""
    if isinstance(wanted, Number) and isinstance(found, Number):
        wanted.least = max(wanted.least, found.least)
        return wanted
    return wanted if isinstance(wanted, int) else found


def broadcast(*shapes: Shape) -> tuple[Numeric, ...]:
    def join(a: Numeric, b: Numeric) -> Numeric:
        if a == 1 or (isinstance(b, int) and b != 1):
            return b
        return a if isinstance(a, int) or b in (1, a) else choose(equal(a, 1), b, a)

    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(join, column) for column in columns)[::-1]


def require(condition: Numeric) -> None:
    """Discard the run unless this holds: eager refuses such sizes, or the runtime mistakes them."""
    if isinstance(condition, Number):
        current_graph().requirements.append(condition.vector)
    elif not condition:
        raise Unsupported("it does not take these sizes")


def require_at_least(least: int, *numbers: Numeric) -> None:
    for number in numbers:
        require(number >= least)
        if isinstance(number, Number):
            number.least = max(number.least, least)


def require_equal(actual: Shape, wanted: Shape) -> None:
    for a, b in zip(actual, wanted, strict=True):
        require(equal(a, b))
