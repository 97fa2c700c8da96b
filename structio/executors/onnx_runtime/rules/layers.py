"""Rules for the layers of networks, in the forms that the runtime fuses."""

import math
import operator
from typing import Any

import torch

from structio.executors.onnx_runtime import library, numbers
from structio.executors.onnx_runtime.graph import Unsupported, current_graph
from structio.executors.onnx_runtime.numbers import Numeric, Shape, require_at_least, require_equal
from structio.executors.onnx_runtime.rules import pooling
from structio.executors.onnx_runtime.rules.factories import full
from structio.executors.onnx_runtime.rules.layout import expand, gathered, permuted, sliced
from structio.executors.onnx_runtime.rules.padding import constant_pad, without_zeros
from structio.executors.onnx_runtime.rules.pooling import Ints, per_axis
from structio.executors.onnx_runtime.rules.reductions import image_mean, mean
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.session import runtime_release
from structio.executors.onnx_runtime.values import Value, op, positions

#: The kernel adds in order, so that rounding errors pile up. A longer norm is taken in float64.
_LONGEST_NORM, _LONGEST_RMS = 65536, 8192
_VOLUME_SAMPLING_OPSET = 20
#: ATen's numbers for two modes of `grid_sample`, and for two of its paddings.
_LINEAR, _NEAREST, _BORDER, _REFLECTION = 0, 1, 1, 2


@rule("convolution")
def _convolution(call: OpCall, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    stride, padding, dilation, transposed, output_padding, groups = rest
    kernel = weight.shape[2:]
    rank = len(kernel)
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    spans = [gap * (size - 1) for gap, size in zip(dilations, kernel, strict=True)]
    if padding == "same":
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = per_axis(0 if padding == "valid" else padding, rank) * 2
    whole = pooling.batched(x, rank)
    if transposed or set(pads) != {0} or "unpadded" in x.output.meta:
        # Some kernels multiply the weights by the added zeros and others skip those, in eager too.
        call.refuse_unless_finite(weight, "weights that are not finite")
    if not transposed and not numbers.is_fixed(pads):
        require_at_least(0, *pads)
        sides = [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)]
        whole, pads = constant_pad(call, whole, sides, 0), [0] * 2 * rank
    window = {"strides": strides, "pads": pads, "dilations": dilations}
    if numbers.is_fixed(kernel):
        window["kernel_shape"] = list(kernel)
    if not numbers.is_fixed([groups, *strides, *pads, *dilations]):
        if transposed or not call.standalone:
            raise Unsupported("its groups, strides, padding and dilation must not vary")
        return pooling.unbatched(_product_of_windows(whole, weight, bias, groups, window), x)
    if transposed:
        extras = per_axis(output_padding, rank)
        if any(map(operator.ge, extras, strides)):
            raise Unsupported("it needs an output_padding below the stride")
        require_at_least(1, *whole.shape[2:])
        sizes = [weight.shape[1] * groups] + [
            (size - 1) * strides[i] + (spans[i] + extras[i] + 1 - 2 * pads[i])
            for i, size in enumerate(whole.shape[2:])
        ]
        require_at_least(1, *sizes)
        result = op.ConvTranspose(
            whole, weight, bias, group=groups, output_padding=extras, **window
        )
    else:
        sizes = [
            weight.shape[0],
            *pooling.window_counts(whole.shape[2:], window | {"kernel_shape": kernel}),
        ]
        whole, zeros = without_zeros(whole, rank)
        window["pads"] = list(map(operator.add, pads, zeros))
        result = op.Conv(whole, weight, bias, group=groups, **window)
    return pooling.unbatched(result.with_shape([whole.shape[0], *sizes]), x)


def _product_of_windows(
    x: Value, weight: Value, bias: Value | None, groups: Numeric, window: pooling.Window
) -> Value:
    """Convolve with groups or steps that vary, which the operator takes only as attributes."""
    (batch, channels, *sides), (features, depth, *kernel) = x.shape, weight.shape
    rank, steps, gaps, pads = len(kernel), window["strides"], window["dilations"], window["pads"]
    require_at_least(1, groups, features, depth, *kernel, *steps, *gaps)
    require_equal([channels, features % groups], [depth * groups, 0])
    counts = pooling.window_counts(sides, window | {"kernel_shape": kernel})
    padded = (n + sum(pads[axis::rank]) for axis, n in enumerate(sides))
    x = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]).with_shape([batch, channels, *padded])
    for axis, size in enumerate(kernel):
        taps = positions(size).unsqueeze(1) * gaps[axis] + positions(counts[axis]) * steps[axis]
        x = gathered(x, 2 + 2 * axis, taps)
    x = permuted(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])
    terms = math.prod(kernel, start=depth)
    columns = x.reshape([batch, groups, terms, math.prod(counts)])
    result = op.MatMul(weight.reshape([groups, features // groups, terms]), columns)
    result = result.reshape([batch, features, *counts])
    return result if bias is None else result + bias.reshape([features, *[1] * rank])


@rule("conv1d conv2d conv3d")
def _conv(call: OpCall, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, False, [0], groups)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(call: OpCall, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("im2col")
def _patches(
    call: OpCall, image: Value, kernel: Ints, gaps: Ints, pads: Ints, steps: Ints
) -> Value:
    x, window = pooling.batched(image, 2), pooling.pool_window(2, kernel, steps, pads, gaps, False)
    count = math.prod(pooling.window_counts(x.shape[2:], window))
    geometry = (per_axis(each, 2) for each in (kernel, gaps, pads, steps))
    (result,) = library.translate_call(torch.ops.aten.im2col.default, call.dtype, x, *geometry)
    depth = math.prod(window["kernel_shape"], start=x.shape[1])
    return result.reshape([*image.shape[:-3], depth, count])


@rule("col2im")
def _fold(call: OpCall, *arguments: Any) -> list[Value]:
    if call.dtype not in (torch.float16, torch.float32):
        raise Unsupported(f"it cannot fold {call.result}")
    return library.translate_call(torch.ops.aten.col2im.default, call.dtype, *arguments)


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    call: OpCall, x: Value, grid: Value, mode: int, padding: int, corners: bool
) -> list[Value]:
    if call.dtype is torch.float64:
        raise Unsupported("it does not sample in float64")
    if x.rank == 5:
        current_graph().opset = max(current_graph().opset, _VOLUME_SAMPLING_OPSET)
    # The kernel takes a position that does not fit into int64 for the middle of the image.
    squares = op.ReduceSumSquare(grid.to(torch.float32), keepdims=0)
    call.refuse(~(squares < 1e26), "a grid with NaN or huge values")
    if mode == _LINEAR and padding:
        call.refuse_unless_finite(x, "an image with NaN or huge values")
    if (mode, padding) == (_NEAREST, _REFLECTION):
        # The kernel rounds before it reflects, and so picks the other one of two equally near.
        grid, padding = op.Sub(1, abs(op.Mod(abs(grid + 1), 4, fmod=1) - 2)), _BORDER
    target = torch.ops.aten.grid_sampler.default
    return library.translate_call(target, call.dtype, x, grid, mode, padding, corners)


@rule("prelu")
def _prelu(call: OpCall, x: Value, slopes: Value) -> Value:
    expand(slopes, x.shape[1:2] or [1])  # This refuses several slopes for one channel.
    shape = [math.prod(slopes.shape), *[1] * (x.rank - 2)] if x.rank else []
    return _sloped(call, x, slopes.reshape(shape))


@rule("_prelu_kernel")
def _sloped(call: OpCall, x: Value, slopes: Value) -> Value:
    if call.dtype is torch.float64:
        return op.Where(x > 0, x, x * slopes)
    # Eager multiplies a zero by its slope too, and the kernel does not.
    call.refuse_unless_finite(slopes, "slopes that are not finite")
    return op.PRelu(x, slopes).with_shape(x.shape)


@rule("bilinear")
def _bilinear(call: OpCall, a: Value, b: Value, weight: Value, bias: Value | None) -> list[Value]:
    require_equal([*a.shape, b.shape[-1]], [*b.shape[:-1], *weight.shape[1:]])
    return library.translate_call(torch.ops.aten.bilinear.default, call.dtype, a, b, weight, bias)


@rule("torchvision::nms")
def _suppress(call: OpCall, boxes: Value, scores: Value, threshold: float) -> list[Value]:
    for x in (boxes, scores):
        call.refuse(op.IsNaN(x), "NaN")
    # A box that ends before it starts overlaps no other. The kernel would swap its corners.
    starts, ends = sliced(boxes, 1, 0, 2), sliced(boxes, 1, 2)
    boxes = op.Concat(starts, op.Max(starts, ends), axis=1).with_shape(boxes.shape)
    target = torch.ops.torchvision.nms.default
    return library.translate_call(target, call.dtype, boxes, scores, threshold)


@rule("batch_norm")
def _batch_norm(call: OpCall, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    mean, variance, training, _, epsilon, _ = rest
    if training:
        raise Unsupported
    weight, bias = weight or full(call, mean.shape, 1), bias or full(call, mean.shape, 0)
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=float(epsilon))


def _variance_cancels() -> bool:
    """Whether the kernel subtracts squares, which loses the variance of values far from zero."""
    return runtime_release() < (1, 27)


@rule("layer_norm")
def _layer_norm(call: OpCall, x: Value, shape: Shape, *rest: Any) -> Value:
    weight, bias, epsilon, _ = rest
    require_equal(x.shape[-len(shape) :], shape)
    short = numbers.is_fixed(shape) and math.prod(shape) <= _LONGEST_NORM
    wide = call.dtype if short else torch.float64
    if wide is not torch.float64 and _variance_cancels():
        x = (x - op.ReduceMean(x, range(-len(shape), 0))).with_shape(x.shape)
    given = (x, weight or full(call, shape, 1), bias)
    operands = (None if each is None else each.to(wide) for each in given)
    result = op.LayerNormalization(*operands, axis=-len(shape), epsilon=float(epsilon))
    return result.to(call.dtype)


@rule("group_norm")
def _group_norm(call: OpCall, x: Value, groups: Numeric, *rest: Any) -> Value:
    weight, bias, epsilon, _ = rest
    batch, channels, *others = x.shape
    require_equal([channels % groups], [0])
    require_at_least(1, *others)
    size = math.prod(others, start=channels // groups)
    short = numbers.is_fixed([size]) and size <= _LONGEST_NORM
    if call.standalone and len(others) > 1 and not short:
        height = math.prod(others[:-1], start=channels // groups)
        rows = x.reshape([batch, groups, height, others[-1]])
        rows = rows - image_mean(rows)
        rows = rows * op.Reciprocal(op.Sqrt(image_mean(rows * rows) + epsilon))
    else:
        rows = x.reshape([batch, groups, size])
        rows = _layer_norm(call, rows, [size], None, None, epsilon, False)
    result = rows.reshape(x.shape)
    for combine, factor in ((op.Mul, weight), (op.Add, bias)):
        if factor is not None:
            result = combine(result, factor.reshape([channels, *[1] * len(others)]))
    return result


@rule("instance_norm")
def _instance_norm(call: OpCall, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    mean, _, from_input, _, epsilon, _ = rest
    if mean is not None or not from_input:
        raise Unsupported
    return _group_norm(call, x, x.shape[1], weight, bias, epsilon, False)


@rule("rms_norm")
def _rms_norm(call: OpCall, x: Value, shape: Ints, weight: Value, epsilon: float | None) -> Value:
    require_equal(x.shape[-len(shape) :], shape)
    if weight is not None:
        require_equal(weight.shape, shape)
    offset = torch.finfo(call.dtype).eps if epsilon is None else epsilon
    if numbers.is_fixed(shape) and 0 < math.prod(shape) <= _LONGEST_RMS and call.fuse():
        weight = weight or full(call, shape, 1)
        return op.RMSNormalization(x, weight, axis=-len(shape), epsilon=float(offset))
    result = x / op.Sqrt(mean(call, x * x, range(-len(shape), 0)) + offset)
    return (result if weight is None else result * weight).with_shape(x.shape)


@rule("glu")
def _glu(call: OpCall, x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    require_equal([x.shape[dim]], [2 * half])
    kept = sliced(x, dim, 0, half)
    return (kept * op.Sigmoid(sliced(x, dim, half))).with_shape(kept.shape)


@rule("softmax _softmax")
def _softmax(call: OpCall, x: Value, dim: int, _: object) -> Value:
    return op.Softmax(x, axis=dim) if x.rank else op.Exp(x - x)


@rule("log_softmax _log_softmax")
def log_softmax(call: OpCall, x: Value, dim: int, _: object) -> Value:
    if not x.rank:
        return x - x
    if call.dtype is not torch.float64:
        return op.LogSoftmax(x, axis=dim)
    # The float64 kernel loses NaN.
    shifted = x - op.ReduceMax(x, [dim])
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), [dim]))
