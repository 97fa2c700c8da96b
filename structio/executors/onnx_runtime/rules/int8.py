"""Quantized operations as ONNX's integer kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir
from torch import fx

from structio.executors.onnx_runtime.form import Recipe
from structio.executors.onnx_runtime.opset import microsoft
from structio.executors.onnx_runtime.rules.pooling import batched, pool_window, pooled
from structio.executors.onnx_runtime.values import (
    Site,
    Unsupported,
    Value,
    cast,
    constant,
    described,
    ints,
    op,
    per_axis,
    reshape,
    rule,
    shape_of,
)
from structio.ops import per_row, quantized
from structio.program import TensorSpec
from structio.torch_private.operators import Operator, named_arguments

_SHIFT = -quantized.LOW


def _point(zero: int) -> Value:
    return constant(torch.tensor(zero + _SHIFT, dtype=torch.uint8))


def _scale(scale: float) -> Value:
    return constant(torch.tensor(scale, dtype=torch.float32))


def _shifted(value: Value, by: int, dtype: torch.dtype) -> Value:
    moved = op.Add(cast(value, torch.int32), constant(torch.tensor(by, dtype=torch.int32)))
    return described(cast(moved, dtype), dtype, value.shape)


def _clamped(x: Value, a: dict[str, Any]) -> Value:
    if (a["low"], a["high"]) == (quantized.LOW, quantized.HIGH):
        return x
    return op.Clip(x, _point(a["low"]), _point(a["high"]))


def _quantize(a: dict[str, Any], form: Recipe, shape: tuple[int, ...]) -> Value:
    return op.QuantizeLinear(cast(a["x"], torch.float32), _scale(a["scale"]), _point(a["zero"]))


def _dequantize(a: dict[str, Any], form: Recipe, shape: tuple[int, ...]) -> Value:
    return op.DequantizeLinear(a["x"], _scale(a["scale"]), _point(a["zero"]))


def _layer(x: Value, weight: Value, a: dict[str, Any], form: Recipe, **window: Any) -> Value:
    weight_zero = constant(torch.tensor(0, dtype=torch.int8))
    # The depthwise kernel sums in 32 bits, so it takes any weights.
    depthwise = 1 < window.get("group", 1) == shape_of(weight)[0] and shape_of(weight)[1] == 1
    if not depthwise and a["weight"].name not in {f"w{i}" for i in form.narrow}:
        weight, weight_zero = _shifted(weight, _SHIFT, torch.uint8), _point(0)
    ratio = op.Mul(cast(a["multiplier"], torch.float32), _scale(quantized.MULTIPLIER_UNIT))
    operands = (x, _scale(1), _point(a["x_zero"]), weight, ratio, weight_zero)
    return op.QLinearConv(*operands, _scale(1), _point(a["zero"]), a["bias"], **window)


def _conv2d(a: dict[str, Any], form: Recipe, shape: tuple[int, ...]) -> Value:
    window = {
        "strides": per_axis(a["stride"], 2),
        "pads": per_axis(a["padding"], 2) * 2,
        "dilations": per_axis(a["dilation"], 2),
        "group": a["groups"],
    }
    return _clamped(_layer(a["x"], a["weight"], a, form, **window), a)


def _linear(a: dict[str, Any], form: Recipe, shape: tuple[int, ...]) -> Value:
    # As a 1x1 convolution, because QLinearMatMul takes no bias. The runtime convolves with
    # channels last, so both transpositions cancel.
    (features, depth), leading = shape_of(a["weight"]), shape_of(a["x"])[:-1]
    rows = op.Transpose(reshape(a["x"], [1, math.prod(leading), 1, depth]), perm=[0, 3, 1, 2])
    result = _layer(rows, reshape(a["weight"], [features, depth, 1, 1]), a, form)
    return _clamped(reshape(op.Transpose(result, perm=[0, 2, 3, 1]), [*leading, features]), a)


def _pair(combine: Any, a: dict[str, Any], left: float, right: float) -> Value:
    # The runtime fuses these four nodes into one integer kernel.
    first = op.DequantizeLinear(a["a"], _scale(left), _point(a["a_zero"]))
    second = op.DequantizeLinear(a["b"], _scale(right), _point(a["b_zero"]))
    return _clamped(op.QuantizeLinear(combine(first, second), _scale(1), _point(a["zero"])), a)


def _mean(a: dict[str, Any], form: Recipe, shape: tuple[int, ...]) -> Value:
    centered = _shifted(a["x"], -_SHIFT - a["x_zero"], torch.int32)
    total = op.ReduceSum(centered, ints(a["dims"]), keepdims=int(a["keepdim"]))
    steps = op.Mul(cast(total, torch.float32), _scale(a["multiplier"]))
    return op.QuantizeLinear(steps, _scale(1), _point(a["zero"]))


def _max_pool2d(a: dict[str, Any], form: Recipe, shape: tuple[int, ...]) -> Value:
    x = a["x"]
    window = pool_window(2, a["kernel"], a["stride"], a["padding"], a["dilation"], a["ceil_mode"])
    return pooled(op.MaxPool(batched(x, 2), **window)[0], x, window, torch.uint8)


KERNELS: dict[object, Callable[[dict[str, Any], Recipe, tuple[int, ...]], Value]] = {
    quantized.quantize: _quantize,
    quantized.dequantize: _dequantize,
    quantized.conv2d: _conv2d,
    quantized.linear: _linear,
    quantized.add: lambda a, *_: _pair(op.Add, a, a["a_multiplier"], a["b_multiplier"]),
    quantized.mul: lambda a, *_: _pair(op.Mul, a, a["multiplier"], 1),
    quantized.mean: _mean,
    quantized.max_pool2d: _max_pool2d,
}


@rule("structio::int8_linear_per_row")
def _per_row(
    call: Site, x: Value, weight: Value, scale: Value, bias: Value | None, block: int
) -> Value:
    """Nothing here reads a size but the weight's, and the runtime folds the steps on weights."""
    last, inputs = ints([-1]), shape_of(weight)[1]
    if block > 1:
        rows = [0] * (len(shape_of(x)) - 1)
        blocks = op.Reshape(x, ints([*rows, inputs // block, block]))
        x = op.Reshape(op.MatMul(blocks, constant(per_row.hadamard(block))), ints([*rows, inputs]))
    low = op.ReduceMin(x, last)
    span, most = op.Sub(op.ReduceMax(x, last), low), _scale(per_row.LAST_LEVEL)
    density = op.Div(most, op.Add(span, _scale(per_row.LEAST_SPAN)))
    # With a scale for each row, QuantizeLinear would run on one thread.
    levels = op.QuantizeLinear(op.Mul(op.Sub(x, low), density), _scale(1), _point(-_SHIFT))
    step = _scale(1 / per_row.LAST_LEVEL)
    total = microsoft("MatMulIntegerToFloat", levels, op.Transpose(weight), step, scale)
    # The minimum and maximum pass over NaN, which a row's sum does not.
    row_sum = op.ReduceSum(x, last)
    low = op.Add(low, op.Sub(row_sum, row_sum))
    sums = op.Mul(op.ReduceSum(cast(weight, torch.float32), last, keepdims=0), scale)
    result = op.Add(op.Mul(total, span), op.Mul(low, sums))
    return result if bias is None else op.Add(result, bias)


class Unsigned:
    """Keeps a uint8 twin, 128 higher, of each int8 activation: the fast kernels take only those.

    Between two kernels nothing reads the int8 value, so its conversion is dropped from the model.
    """

    def __init__(self) -> None:
        self._twins: dict[Value, Value] = {}

    def kernel(
        self, form: Recipe, target: Operator, args: Any, kwargs: Any, spec: TensorSpec
    ) -> Any:
        if 0 in spec.shape:
            raise Unsupported
        named = named_arguments(target, args, kwargs)
        if target is not quantized.quantize:
            for name in named.keys() & {"x", "a", "b"}:
                value = named[name]
                named[name] = self._twins.get(value) or _shifted(value, _SHIFT, torch.uint8)
        result = KERNELS[target](named, form, spec.shape)
        if target is quantized.dequantize:
            return cast(described(result, torch.float32, spec.shape), spec.dtype)
        return self._signed(described(result, torch.uint8, spec.shape))

    def move(self, apply: Any, target: Operator, args: Any, kwargs: Any, spec: Any) -> Value:
        """Apply a reshape, a slice or the like to the twins, if all its operands have them."""

        def twin(item: Any) -> Any:
            if isinstance(item, ir.Value) and item not in self._twins:
                raise Unsupported
            return self._twins[item] if isinstance(item, ir.Value) else item

        if not isinstance(spec, TensorSpec) or spec.dtype is not torch.int8:
            raise Unsupported
        args, kwargs = fx.node.map_aggregate((args, kwargs), twin)
        return self._signed(apply(target, args, kwargs, spec._replace(dtype=torch.uint8)))

    def _signed(self, twin: Value) -> Value:
        value = _shifted(twin, -_SHIFT, torch.int8)
        self._twins[value] = twin
        return value
