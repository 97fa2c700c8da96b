"""ONNX values with torch's dtypes and shapes, and the table of rules that make them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnxscript
import torch
from onnxscript import ir

from structio.executors.onnx_runtime.form import ELEMENT_TYPES, Form

#: ONNX's operators. While a program is translated, calling one records a node.
op: Any = onnxscript.opset18
#: An `ir.Value`. A rule's operands have a dtype and a shape; what `op` returns has neither.
Value: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])

_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}


class Unsupported(Exception):
    """A rule does not cover these arguments. The next way to translate the operation is tried."""


@dataclass(frozen=True)
class Call:
    """What a rule knows besides the operation's arguments."""

    #: The shape and dtype of the first result, and the dtype in which that is computed.
    shape: tuple[int, ...]
    result: torch.dtype
    dtype: torch.dtype
    form: Form
    #: Takes a scalar bool which, if true at run time, asks for the careful form.
    suspect: Callable[[Value], None]

    def suspect_unless_finite(self, x: Value) -> None:
        total = op.ReduceSum(x, keepdims=0)
        self.suspect(op.IsNaN(op.Sub(total, total)))

    def scalar(self, number: float) -> Value:
        exact = number_as_tensor(number)
        return constant((exact.bool() if self.result is torch.bool else exact).to(self.dtype))


#: By overload, as "add.Tensor", or for all of an operation's overloads, as "add". A rule takes
#: a `Call` and then every argument of the schema, in order.
RULES: dict[str, Callable[..., Any]] = {}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def rule(operations: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names(operations), function))
        return function

    return register


def described(value: Value, dtype: torch.dtype, shape: Sequence[int] | None) -> Value:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {dtype}")
    value.dtype = ir.DataType(ELEMENT_TYPES[dtype])
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def dtype_of(value: Value) -> torch.dtype:
    return _DTYPES[value.dtype]


def shape_of(value: Value) -> tuple[int, ...]:
    return tuple(value.shape)


def cast(value: Value, dtype: torch.dtype) -> Value:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {dtype}")
    if value.dtype == ELEMENT_TYPES[dtype]:
        return value
    return described(op.Cast(value, to=ELEMENT_TYPES[dtype]), dtype, value.shape)


def constant(tensor: torch.Tensor) -> Value:
    if tensor.dtype is torch.bfloat16:
        return cast(constant(tensor.float()), torch.bfloat16)
    if tensor.dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {tensor.dtype}")
    array = tensor.numpy(force=True)
    return described(op.Constant(value=ir.Tensor(array)), tensor.dtype, tensor.shape)


def number_as_tensor(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def ints(numbers: Sequence[int] | int) -> Value:
    return constant(torch.tensor(numbers, dtype=torch.int64))


def like(value: Value, number: float) -> Value:
    """Return a scalar of the dtype of `value`."""
    return constant(torch.tensor(number, dtype=dtype_of(value)))


def reshape(value: Value, shape: Sequence[int]) -> Value:
    if value.shape is not None and shape_of(value) == tuple(shape):
        return value
    result = op.Reshape(value, ints(shape), allowzero=int(0 in shape))
    return result if value.dtype is None else described(result, dtype_of(value), shape)


def per_axis(numbers: Sequence[int] | int, count: int) -> list[int]:
    """Spell out a size, stride or padding that torch lets one give once for all axes."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * count if len(listed) == 1 else listed
