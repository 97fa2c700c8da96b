"""ONNX values with torch's dtypes and shapes, and the table of rules that make them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from onnxscript import ir

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.form import ELEMENT_TYPES, Recipe
from structio.executors.onnx_runtime.numbers import Number, Numeric
from structio.executors.onnx_runtime.opset import Unsupported as Unsupported
from structio.executors.onnx_runtime.opset import Value as Value
from structio.executors.onnx_runtime.opset import once
from structio.executors.onnx_runtime.opset import op as op

#: Each size is an int, or a `Number` if it varies.
Shape: TypeAlias = Sequence[Numeric]
F = TypeVar("F", bound=Callable[..., Any])

_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}


@dataclass(frozen=True)
class Site:
    """What a rule knows besides the operation's arguments."""

    #: The shape of the first result. It has None for a size that only the result can tell.
    shape: tuple[Numeric, ...]
    #: The dtype of that result, and the one in which it is computed.
    result: torch.dtype
    dtype: torch.dtype
    form: Recipe
    #: Takes a scalar bool which, if true at run time, asks for the careful form.
    suspect: Callable[[Value], None]
    #: The strides of eager's result, which tell the kernel that it used.
    stride: tuple[int, ...]

    def suspect_unless_finite(self, x: Value) -> None:
        total = op.ReduceSum(x, keepdims=0)
        self.suspect(op.IsNaN(op.Sub(total, total)))

    def scalar(self, number: Numeric) -> Value:
        return scalar(number, *[torch.bool] * (self.result is torch.bool), self.dtype)


#: By overload, as "add.Tensor", or for all of an operation's overloads, as "add". A rule takes
#: a `Site` and then every argument of the schema, in order.
RULES: dict[str, Callable[..., Any]] = {}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def rule(operations: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names(operations), function))
        return function

    return register


def described(value: Value, dtype: torch.dtype, shape: Shape | None) -> Value:
    """Declare a value's dtype and shape. A size of None is read from it when the graph runs."""
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {dtype}")
    value.dtype = ir.DataType(ELEMENT_TYPES[dtype])
    if shape is None:
        value.shape = None
        return value
    sizes = (size_of(value, axis) if n is None else n for axis, n in enumerate(shape))
    value.shape = ir.Shape([n.name if isinstance(n, Number) else n for n in sizes])
    return value


def size_of(value: Value, axis: int, name: str = "") -> Number:
    return Number(int, lambda: op.Shape(value, start=axis, end=axis + 1), 0, name)


def dtype_of(value: Value) -> torch.dtype:
    return _DTYPES[value.dtype]


def shape_of(value: Value) -> tuple[Numeric, ...]:
    return tuple(n if isinstance(n, int) else numbers.by_name()[n.value] for n in value.shape)


def is_fixed(sizes: Iterable[Numeric]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def replaced(shape: Shape, axis: int, size: Numeric) -> list[Numeric]:
    sizes = list(shape)
    sizes[axis] = size
    return sizes


def require_shape(actual: Shape, wanted: Shape) -> None:
    for a, b in zip(actual, wanted, strict=True):
        numbers.require(numbers.equal(a, b))


def require_elements(sizes: Iterable[Numeric]) -> None:
    for size in sizes:
        numbers.require_at_least(size, 1)


def broadcast(*shapes: Shape) -> tuple[Numeric, ...]:
    def join(a: Numeric, b: Numeric) -> Numeric:
        if a == 1 or (isinstance(b, int) and b != 1):
            return b
        return a if isinstance(a, int) or b == 1 else numbers.choose(numbers.equal(a, 1), b, a)

    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(join, column) for column in columns)[::-1]


def cast(value: Value, dtype: torch.dtype) -> Value:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {dtype}")
    if value.dtype == ELEMENT_TYPES[dtype]:
        return value
    shape = None if value.shape is None else shape_of(value)
    return described(op.Cast(value, to=ELEMENT_TYPES[dtype]), dtype, shape)


def constant(tensor: torch.Tensor) -> Value:
    if tensor.dtype is torch.bfloat16:
        return cast(constant(tensor.float()), torch.bfloat16)
    if tensor.dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {tensor.dtype}")
    array = tensor.numpy(force=True)

    def make() -> Value:
        return described(op.Constant(value=ir.Tensor(array)), tensor.dtype, tensor.shape)

    return once((tensor.dtype, array.shape, array.tobytes()), make) if array.size < 9 else make()


def scalar(number: Numeric, *dtypes: torch.dtype) -> Value:
    """Return a number as a tensor with no dimensions, converted to each of `dtypes` in turn."""
    if not isinstance(number, Number):
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
        return constant(functools.reduce(torch.Tensor.to, dtypes, exact))

    def make() -> Value:
        own = described(op.Squeeze(number.vector), numbers.DTYPES[number.kind], ())
        return functools.reduce(cast, dtypes, own)

    return once((number, *dtypes), make)


def read_number(value: Value) -> Number:
    """Return the one element of a tensor."""
    dtype = dtype_of(value)
    kind = float if dtype.is_floating_point else bool if dtype is torch.bool else int
    return Number(kind, lambda: reshape(cast(value, numbers.DTYPES[kind]), [1]), -torch.inf)


def ints(given: Sequence[Numeric] | Numeric) -> Value:
    """Return an int64 tensor: a vector for a sequence, and a scalar for one number."""
    if not isinstance(given, Sequence):
        return scalar(given, torch.int64)
    if None in given:
        raise Unsupported("it needs the sizes of its result in advance")
    if is_fixed(given):
        return constant(torch.tensor(given, dtype=torch.int64))
    parts = [numbers.vector(number) for number in given]
    return once(tuple(parts), lambda: op.Concat(*parts, axis=0)) if len(parts) > 1 else parts[0]


def positions(count: Numeric, start: Numeric = 0) -> Value:
    """Return `count` consecutive integers."""
    return described(op.Range(ints(start), ints(start + count), ints(1)), torch.int64, [count])


def like(value: Value, number: Numeric) -> Value:
    """Return a scalar of the dtype of `value`."""
    return scalar(number, dtype_of(value))


def reshape(value: Value, shape: Shape) -> Value:
    if value.shape is not None and shape_of(value) == tuple(shape):
        return value
    if (source := value.meta.get("reshaped")) is not None:
        return reshape(source, shape)
    result = op.Reshape(value, ints(shape), allowzero=int(0 in shape or not is_fixed(shape)))
    if value.shape is not None and math.prod(shape_of(value)) == math.prod(shape):
        # This one cannot fail, so that a later one may pass over it.
        result.meta["reshaped"] = value
    return result if value.dtype is None else described(result, dtype_of(value), shape)


def unsqueeze(value: Value, axis: int) -> Value:
    shape = list(shape_of(value))
    shape.insert(axis % (len(shape) + 1), 1)
    return described(op.Unsqueeze(value, ints([axis])), dtype_of(value), shape)


def per_axis(sizes: Sequence[int] | int, count: int) -> list[int]:
    """Spell out a size, stride or padding that torch lets one give once for all axes."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed
