"""Tensors of the ONNX graph, with torch's dtypes and shapes, and the operators that make them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.graph import Unsupported, add_constant, add_node, element_type
from structio.executors.onnx_runtime.numbers import Number, Numeric, Shape, is_fixed

_PREDICATES = "Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf".split()
#: Operators whose result has the shape to which their operands broadcast.
_POINTWISE = frozenset(
    """Add Sub Mul Div Mod Pow Max Min Clip Where And Or Xor Not BitwiseAnd BitwiseOr BitwiseXor
    BitwiseNot Abs Neg Reciprocal Sqrt Exp Log Sin Cos Atan Tanh Erf Floor Ceil Round Sign Relu
    LeakyRelu Elu Selu Sigmoid HardSigmoid HardSwish Mish Identity""".split()
).union(_PREDICATES)
#: Operators whose result has the shape of their first operand.
_SHAPE_KEEPING = frozenset(
    """Softmax LogSoftmax CumSum Trilu ScatterElements BatchNormalization LayerNormalization
    RMSNormalization RotaryEmbedding QuantizeLinear DequantizeLinear""".split()
)
#: Any other operator's result has the dtype of its first operand.
_RESULT_DTYPES = {
    **dict.fromkeys(_PREDICATES, torch.bool),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Size"), torch.int64),
    "QuantizeLinear": torch.uint8,
    "DequantizeLinear": torch.float32,
    "com.microsoft::MatMulIntegerToFloat": torch.float32,
}


def _method(name: str) -> Callable[..., "Value"]:
    return lambda *operands: apply(name, *operands)


class Value:
    """A tensor. Python's operators are ONNX's, which promote no dtypes. `==` is not among them."""

    def __init__(self, output: ir.Value, dtype: torch.dtype, shape: Shape | None = None) -> None:
        self.output, self.dtype = output, dtype
        self.known_shape = None if shape is None else tuple(shape)

    __add__, __sub__, __mul__, __truediv__ = map(_method, ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__ = map(_method, ("Less", "LessOrEqual"))
    __gt__, __ge__ = map(_method, ("Greater", "GreaterOrEqual"))
    __and__, __or__, __invert__ = map(_method, ("And", "Or", "Not"))
    __neg__, __abs__ = map(_method, ("Neg", "Abs"))

    @property
    def shape(self) -> tuple[Numeric, ...]:
        if self.known_shape is None:
            raise ValueError("the shape of a tensor has not been declared")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def operator(self) -> str | None:
        """The operator that computes it, or None if it is an input or a weight."""
        node = self.output.producer()
        return None if node is None else node.op_type

    def with_shape(self, shape: Shape) -> "Value":
        """Declare the shape. A size of None is read from the tensor when the graph runs."""
        sizes = [self.read_size(axis) if n is None else n for axis, n in enumerate(shape)]
        self.output.dtype = element_type(self.dtype)
        self.output.shape = ir.Shape([repr(n) if isinstance(n, Number) else n for n in sizes])
        return Value(self.output, self.dtype, sizes)

    def read_size(self, axis: int) -> Numeric:
        return Number.of(add_node("Shape", self.output, start=axis, end=axis + 1), int, least=0)

    def item(self) -> Numeric:
        """Return the one element as a `Number`."""
        kind = float if self.dtype.is_floating_point else bool if self.dtype is torch.bool else int
        return Number.of(self.to(numbers.DTYPES[kind]).reshape([1]).output, kind)

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype is self.dtype:
            return self
        cast = add_node("Cast", self.output, to=int(element_type(dtype)))
        return Value(cast, dtype, self.known_shape)

    def reshape(self, shape: Shape) -> "Value":
        if self.known_shape == tuple(shape):
            return self
        if (source := self.output.meta.get("reshaped")) is not None:
            return Value.reshape(source, shape)
        result = apply("Reshape", self, shape, allowzero=int(0 in shape or not is_fixed(shape)))
        if self.known_shape is not None and numbers.same_product(self.shape, shape):
            # This reshape cannot fail, so a later one may skip it and read its source.
            result.output.meta["reshaped"] = self
        return result.with_shape(shape)

    def nonempty(self) -> "Value":
        """Fail the run if there are no elements, before a kernel that would end the process."""
        if is_fixed(self.shape) and 0 not in self.shape:
            return self
        result: Any = apply("Reshape", self, [*map(numbers.nonzero, self.shape)])
        result.output.producer().name = "An operation of the model takes no empty tensor."
        return Value.with_shape(result, self.shape)

    def flatten(self) -> "Value":
        return self.reshape([math.prod(self.shape)])

    def unsqueeze(self, axis: int) -> "Value":
        shape = list(self.shape)
        shape.insert(axis % (self.rank + 1), 1)
        return apply("Unsqueeze", self, [axis]).with_shape(shape)

    def resized(self, axis: int, size: Numeric) -> list[Numeric]:
        """Return the shape with one size replaced."""
        shape = list(self.shape)
        shape[axis] = size
        return shape


def apply(name: str, *operands: Any, **attributes: Any) -> Value:
    """Apply an ONNX operator, and infer the result's dtype and, for a simple one, its shape.

    An operand that is a number becomes a scalar of the dtype of the first tensor, and a sequence
    of numbers becomes an int64 vector.
    """
    data = operands[1:] if name == "Where" else operands
    first = next(operand for operand in data if isinstance(operand, Value))

    def tensor(operand: Any) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        return ints(operand) if isinstance(operand, Sequence) else scalar(operand, first.dtype)

    tensors = [tensor(operand) for operand in operands]
    output = add_node(name, *(None if x is None else x.output for x in tensors), **attributes)
    shape = first.known_shape if name in _SHAPE_KEEPING else None
    if name in _POINTWISE and all(x and x.known_shape is not None for x in tensors):
        shape = numbers.broadcast(*(x.shape for x in tensors if x))
    return Value(output, _RESULT_DTYPES.get(name, first.dtype), shape)


class _Operators:
    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(apply, name)


#: `op.Add(a, b)` is `apply("Add", a, b)`.
op = _Operators()


def constant(tensor: torch.Tensor) -> Value:
    if tensor.dtype is torch.bfloat16:
        return constant(tensor.float()).to(torch.bfloat16)
    element_type(tensor.dtype)  # It refuses a dtype that the runtime lacks.
    return Value(add_constant(tensor.numpy(force=True)), tensor.dtype, tensor.shape)


def rounded(x: Value) -> Value:
    """Round float32 to bfloat16, and let later operations find the value from before."""
    result = x.to(torch.bfloat16).with_shape(x.shape)
    result.output.meta["unrounded"] = x
    return result


def empty(shape: Shape, dtype: torch.dtype) -> Value:
    """Return a constant of a shape that has no elements."""
    return constant(torch.empty(tuple(shape), dtype=dtype))


def scalar(number: Numeric, *dtypes: torch.dtype) -> Value:
    """Return a number as a tensor with no dimensions, converted to each of `dtypes` in turn."""
    if isinstance(number, Number):
        own = Value(add_node("Squeeze", number.vector), numbers.DTYPES[number.kind]).with_shape(())
        return functools.reduce(Value.to, dtypes, own)
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
    return constant(functools.reduce(torch.Tensor.to, dtypes, exact))


def ints(given: Sequence[Numeric] | Numeric) -> Value:
    """Return an int64 tensor: a vector for a sequence, and a scalar for one number."""
    if not isinstance(given, Sequence):
        return scalar(given, torch.int64)
    if None in given:
        raise Unsupported("it needs the sizes of its result in advance")
    if is_fixed(given):
        return constant(torch.tensor(given, dtype=torch.int64))
    parts = [numbers.vector(number) for number in given]
    joined = add_node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
    return Value(joined, torch.int64, [len(parts)])


def any_true(flags: Value) -> Value:
    """Return a scalar that says whether any element of a tensor of bools is true."""
    return op.ReduceSum(flags.to(torch.int32), keepdims=0).with_shape(()) > 0


def positions(count: Numeric, start: Numeric = 0) -> Value:
    """Return `count` consecutive integers."""
    return op.Range(ints(start), start + count, 1).with_shape([count])
