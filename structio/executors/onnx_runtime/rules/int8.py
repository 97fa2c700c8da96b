"""Quantized operations as ONNX's integer kernels.

The fast kernels take only uint8 activations. So each int8 activation is computed in uint8, 128
higher, and the next kernel reads that. The conversion to int8 then goes unused, and is dropped.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime.graph import Unsupported, current_graph
from structio.executors.onnx_runtime.numbers import require_equal
from structio.executors.onnx_runtime.rules.pooling import batched, per_axis, pool_window, pooled
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, apply, constant, op, scalar
from structio.ops import per_row, quantized

_SHIFT = -quantized.LOW


def is_activation(x: Value) -> bool:
    """Whether an int8 tensor has been computed in uint8."""
    return "unsigned" in x.output.meta


def unsigned(item: Any) -> Any:
    """Return the uint8 form of an int8 tensor, and anything else as it is."""
    if not isinstance(item, Value):
        return item
    if is_activation(item):
        return Value(item.output.meta["unsigned"], torch.uint8, item.shape)
    return (item.to(torch.int32) + _SHIFT).to(torch.uint8).with_shape(item.shape)


def signed(x: Value) -> Value:
    result = (x.to(torch.int32) - _SHIFT).to(torch.int8).with_shape(x.shape)
    result.output.meta["unsigned"] = x.output
    return result


def _point(zero: int) -> Value:
    return scalar(zero + _SHIFT, torch.uint8)


def _scale(scale: float) -> Value:
    return scalar(scale, torch.float32)


def _clamped(call: OpCall, x: Value, low: int, high: int) -> Value:
    if (low, high) != (quantized.LOW, quantized.HIGH):
        x = op.Clip(x, _point(low), _point(high))
    return signed(x.with_shape(call.shape))


@rule("structio::quantize")
def _quantize(call: OpCall, x: Value, scale: float, zero: int) -> Value:
    levels = op.QuantizeLinear(x.to(torch.float32), _scale(scale), _point(zero))
    return signed(levels.with_shape(levels.known_shape or call.shape))


@rule("structio::dequantize")
def _dequantize(call: OpCall, x: Value, scale: float, zero: int, _: object = None) -> Value:
    return op.DequantizeLinear(unsigned(x), _scale(scale), _point(zero))


@rule("fake_quantize_per_tensor_affine")
def _fake_quantize(call: OpCall, x: Value, scale: Any, zero: Any, low: int, high: int) -> Value:
    """This stays in floats. Given conversions, the runtime would quantize the next layer too."""
    if isinstance(zero, Value) and zero.dtype.is_floating_point:
        raise Unsupported("its zero points must be integers")
    scale, zero = (
        n.to(torch.float32) if isinstance(n, Value) else scalar(n, torch.float32)
        for n in (scale, zero)
    )
    inverse, scale, zero = (n.to(call.dtype) for n in (op.Reciprocal(scale), scale, zero))
    x = x.to(call.dtype)
    levels = op.Round(x * inverse) + zero
    clamped = op.Min(op.Where(levels > low, levels, low), high)  # NaN becomes the lowest level.
    return op.Mul(clamped - zero, scale).reshape(x.shape)


@rule("fake_quantize_per_channel_affine")
def _fake_quantize_channels(
    call: OpCall, x: Value, scales: Value, zeros: Value, *rest: int
) -> Value:
    axis, low, high = rest
    require_equal([*scales.shape, *zeros.shape], [x.shape[axis]] * 2)
    call.refuse((zeros < low) | (zeros > high), "zero points out of range")
    scales, zeros = (n.reshape([*n.shape, *[1] * (x.rank - 1 - axis)]) for n in (scales, zeros))
    # Eager converts to int64 before it clamps, and what an overflow gives depends on the processor.
    call.refuse(~(abs(x / scales.to(x.dtype)) < 2.0**62), "NaN or huge values")
    return _fake_quantize(call, x, scales, zeros, low, high)


def _weight_zeros(weight: Value) -> Value:
    """ONNX wants as many zero points as scales."""
    zero = _SHIFT if weight.dtype is torch.uint8 else 0
    return constant(torch.full(weight.shape[:1], zero, dtype=weight.dtype))


@rule("structio_onnx::dequantize_channels")
def _dequantize_channels(call: OpCall, weight: Value, scales: Value) -> Value:
    return op.DequantizeLinear(weight, scales, _weight_zeros(weight), axis=0)


def _convolve(x: Value, weight: Value, narrow: bool, *rest: Any, **window: Any) -> Value:
    bias, multiplier, x_zero, zero = rest
    weight = weight if narrow else unsigned(weight)
    ratio = multiplier.to(torch.float32) * quantized.MULTIPLIER_UNIT
    operands = (x, _scale(1), _point(x_zero), weight, ratio, _weight_zeros(weight))
    return op.QLinearConv(*operands, _scale(1), _point(zero), bias, **window)


def _is_narrow(weight: Value) -> bool:
    return weight.output.name in {f"w{i}" for i in current_graph().options.narrow}


@rule("structio::int8_conv2d")
def _conv2d(call: OpCall, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    multiplier, stride, padding, dilation, groups, x_zero, zero, low, high = rest
    window = {
        "strides": per_axis(stride, 2),
        "pads": per_axis(padding, 2) * 2,
        "dilations": per_axis(dilation, 2),
        "group": groups,
    }
    # The depthwise kernel sums in 32 bits, so it takes any weights.
    narrow = _is_narrow(weight) or (groups > 1 and weight.shape[:2] == (groups, 1))
    result = _convolve(unsigned(x), weight, narrow, bias, multiplier, x_zero, zero, **window)
    return _clamped(call, result, low, high)


@rule("structio::int8_linear")
def _linear(call: OpCall, x: Value, weight: Value, *rest: Any) -> Value:
    # As a 1x1 convolution, because QLinearMatMul takes no bias. The runtime convolves with
    # channels last, so both transpositions cancel.
    *layer, low, high = rest
    (features, depth), leading = weight.shape, x.shape[:-1]
    rows = op.Transpose(unsigned(x).reshape([1, math.prod(leading), 1, depth]), perm=[0, 3, 1, 2])
    result = _convolve(rows, weight.reshape([features, depth, 1, 1]), _is_narrow(weight), *layer)
    result = op.Transpose(result, perm=[0, 2, 3, 1]).reshape([*leading, features])
    return _clamped(call, result, low, high)


def _pair(call: OpCall, combine: str, a: Value, b: Value, *rest: Any) -> Value:
    a_zero, b_zero, a_scale, b_scale, zero, low, high = rest
    # The runtime fuses these four nodes into one integer kernel.
    exact = apply(
        combine, _dequantize(call, a, a_scale, a_zero), _dequantize(call, b, b_scale, b_zero)
    )
    return _clamped(call, op.QuantizeLinear(exact, _scale(1), _point(zero)), low, high)


rule("structio::int8_add")(lambda call, *arguments: _pair(call, "Add", *arguments))


@rule("structio::int8_mul")
def _mul(call: OpCall, *arguments: Any) -> Value:
    *operands, multiplier, zero, low, high = arguments
    return _pair(call, "Mul", *operands, multiplier, 1, zero, low, high)


@rule("structio::int8_mean")
def _mean(call: OpCall, x: Value, dims: Sequence[int], keepdim: bool, *rest: Any) -> Value:
    x_zero, multiplier, zero = rest
    centered = unsigned(x).to(torch.int32) - (_SHIFT + x_zero)
    steps = op.ReduceSum(centered, dims, keepdims=int(keepdim)).to(torch.float32) * multiplier
    return _quantize(call, steps, 1, zero)


@rule("structio::int8_max_pool2d")
def _max_pool2d(call: OpCall, x: Value, *geometry: Any) -> Value:
    window = pool_window(2, *geometry)
    return signed(pooled(op.MaxPool(batched(unsigned(x), 2), **window), x, window))


@rule("structio::int8_lookup")
def _lookup(call: OpCall, x: Value, table: Value) -> Value:
    return signed(op.Gather(unsigned(table), unsigned(x).to(torch.int32)).with_shape(x.shape))


@rule("structio::int8_linear_per_row")
def _per_row(
    call: OpCall, x: Value, weight: Value, scale: Value, bias: Value | None, block: int
) -> Value:
    """Quantize each row by its own range. The runtime folds the steps that read only weights."""
    (outputs, inputs), shape = weight.shape, x.shape
    count = math.prod(shape[:-1])
    if block > 1:
        blocks = x.reshape([count * (inputs // block), block])
        x = op.MatMul(blocks, constant(per_row.hadamard(block))).with_shape(blocks.shape)
    matrix = op.Transpose(weight)
    sums = op.ReduceSum(weight.to(torch.float32), [-1], keepdims=0) * scale
    if count == 1 and call.fuse():
        # This kernel rounds a whole tensor by one range, which it stretches to reach zero.
        low = op.ReduceMin(x, keepdims=0).with_shape(())
        raised = x.reshape(shape) - low
        call.retry_unless_finite(raised)
        offsets = low * sums if bias is None else low * sums + bias
        kernel = "com.microsoft::DynamicQuantizeMatMul"
        return apply(kernel, raised, matrix, scale, None, offsets)
    x = x.reshape([count, inputs])
    low = op.ReduceMin(x, [1])
    raised = x - low
    step = op.ReduceMax(raised, [1]) / per_row.LAST_LEVEL
    if call.fuse():
        levels = op.QuantizeLinear(raised, step, axis=1, block_size=inputs)
    else:
        levels = op.QuantizeLinear(raised / step, _scale(1))
    total = apply("com.microsoft::MatMulIntegerToFloat", levels, matrix, step, scale)
    # One product adds the rest. The minimum and maximum pass over NaN, but a row's sum does not.
    zeros = constant(torch.zeros(outputs, dtype=torch.float32))
    columns, rows = [low, op.ReduceSum(raised, [1])], [sums, zeros]
    if bias is not None:
        columns.append(op.Expand(_scale(1), [count, 1]))
        rows.append(bias)
    terms = op.Concat(*(op.Unsqueeze(row, [0]) for row in rows), axis=0)
    result = op.Gemm(op.Concat(*columns, axis=1), terms, total).with_shape([count, outputs])
    return result.reshape([*shape[:-1], outputs])
