"""Rules for the layers of networks, in the forms that the runtime fuses."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric
from structio.executors.onnx_runtime.rules import library
from structio.executors.onnx_runtime.rules.factories import full
from structio.executors.onnx_runtime.rules.layout import gathered, sliced, transpose
from structio.executors.onnx_runtime.rules.padding import without_zeros
from structio.executors.onnx_runtime.rules.pooling import batched, slid, unbatched
from structio.executors.onnx_runtime.rules.reductions import mean
from structio.executors.onnx_runtime.session import load_runtime
from structio.executors.onnx_runtime.values import (
    Shape,
    Site,
    Unsupported,
    Value,
    cast,
    described,
    dtype_of,
    ints,
    is_fixed,
    op,
    per_axis,
    positions,
    require_elements,
    require_shape,
    reshape,
    rule,
    shape_of,
)

Ints = Sequence[int]
_LONGEST_NORM = 65536


@rule("convolution")
def _convolution(
    call: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    kernel = shape_of(weight)[2:]
    rank = len(kernel)
    dilations = per_axis(dilation, rank)
    if isinstance(padding, str):
        totals = [d * (k - 1) * (padding == "same") for d, k in zip(dilations, kernel, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(padding, rank) * 2
    strides, whole = per_axis(stride, rank), batched(x, rank)
    window = {"strides": strides, "pads": pads, "dilations": dilations, "kernel_shape": kernel}
    if not transposed:
        sizes = [shape_of(weight)[0], *slid(shape_of(whole)[2:], window)]
        whole, zeros = without_zeros(whole, rank)
        window["pads"] = list(map(operator.add, pads, zeros))
    else:
        extras = window["output_padding"] = per_axis(output_padding, rank)
        if any(map(operator.ge, extras, strides)):
            raise Unsupported("it needs an output_padding below the stride")
        require_elements(shape_of(whole)[2:])
        sizes = [shape_of(weight)[1] * groups] + [
            (size - 1) * strides[i] + (dilations[i] * (kernel[i] - 1) + extras[i] + 1 - 2 * pads[i])
            for i, size in enumerate(shape_of(whole)[2:])
        ]
        require_elements(sizes)
    result = (op.ConvTranspose if transposed else op.Conv)(
        whole, weight, bias, group=groups, **window
    )
    return unbatched(described(result, call.dtype, [shape_of(whole)[0], *sizes]), x)


@rule("conv1d conv2d conv3d")
def _conv(call: Site, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, False, [0], groups)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(call: Site, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _or_filled(call: Site, value: Value | None, number: int, shape: Shape) -> Value:
    return full(call, shape, number) if value is None else value


@rule("batch_norm")
def _batch_norm(call: Site, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    mean, variance, training, _, epsilon, _ = rest
    if training:
        raise Unsupported
    channels = shape_of(mean)
    affine = _or_filled(call, weight, 1, channels), _or_filled(call, bias, 0, channels)
    result = op.BatchNormalization(x, *affine, mean, variance, epsilon=epsilon)
    return described(result, call.dtype, shape_of(x))


def _variance_cancels() -> bool:
    """Whether the kernel subtracts squares, which loses the variance of values far from zero."""
    return tuple(map(int, load_runtime().__version__.split(".")[:2])) < (1, 27)


@rule("layer_norm")
def _layer_norm(
    call: Site, x: Value, shape: Ints, weight: Value, bias: Value, epsilon: float, _: bool
) -> Value:
    require_shape(shape_of(x)[-len(shape) :], shape)
    weight = _or_filled(call, weight, 1, shape)
    # The kernel adds in order, so that rounding errors pile up.
    wide = call.dtype if is_fixed(shape) and math.prod(shape) <= _LONGEST_NORM else torch.float64
    if wide is not torch.float64 and _variance_cancels():
        middle = op.ReduceMean(x, ints([*range(-len(shape), 0)]))
        x = described(op.Sub(x, middle), dtype_of(x), shape_of(x))
    operands = (None if each is None else cast(each, wide) for each in (x, weight, bias))
    result = op.LayerNormalization(*operands, axis=-len(shape), epsilon=epsilon)[0]
    return cast(described(result, wide, shape_of(x)), call.dtype)


@rule("group_norm")
def _group_norm(
    call: Site, x: Value, groups: int, weight: Value, bias: Value, epsilon: float, _: bool
) -> Value:
    shape = shape_of(x)
    numbers.require(numbers.equal(shape[1] % groups, 0))
    size = math.prod(shape[2:], start=shape[1] // groups)
    rows = reshape(x, [shape[0], groups, size])
    result = reshape(_layer_norm(call, rows, [size], None, None, epsilon, False), shape)
    for combine, factor in ((op.Mul, weight), (op.Add, bias)):
        if factor is not None:
            result = combine(result, reshape(factor, [shape[1], *[1] * (len(shape) - 2)]))
    return described(result, call.dtype, shape)


@rule("instance_norm")
def _instance_norm(call: Site, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    mean, _, from_input, _, epsilon, _ = rest
    if mean is not None or not from_input:
        raise Unsupported
    return _group_norm(call, x, shape_of(x)[1], weight, bias, epsilon, False)


@rule("rms_norm")
def _rms_norm(call: Site, x: Value, shape: Ints, weight: Value, epsilon: float | None) -> Value:
    require_shape(shape_of(x)[-len(shape) :], shape)
    offset = call.scalar(torch.finfo(call.dtype).eps if epsilon is None else epsilon)
    squares = described(op.Mul(x, x), call.dtype, shape_of(x))
    power = mean(call, squares, range(-len(shape), 0), True)
    result = op.Div(x, op.Sqrt(op.Add(power, offset)))
    return described(result if weight is None else op.Mul(result, weight), call.dtype, shape_of(x))


@rule("glu")
def _glu(call: Site, x: Value, dim: int) -> Value:
    half = shape_of(x)[dim] // 2
    require_shape([shape_of(x)[dim]], [2 * half])
    kept = sliced(x, dim, 0, half)
    return described(op.Mul(kept, op.Sigmoid(sliced(x, dim, half))), call.dtype, shape_of(kept))


@rule("softmax _softmax")
def _softmax(call: Site, x: Value, dim: int, _: Any) -> Value:
    return op.Softmax(x, axis=dim) if call.shape else op.Exp(op.Sub(x, x))


@rule("log_softmax _log_softmax")
def _log_softmax(call: Site, x: Value, dim: int, _: Any) -> Value:
    if not call.shape:
        return op.Sub(x, x)
    if call.dtype is not torch.float64:
        return op.LogSoftmax(x, axis=dim)
    # The float64 kernel loses NaN.
    shifted = op.Sub(x, op.ReduceMax(x, ints([dim])))
    return op.Sub(shifted, op.Log(op.ReduceSum(op.Exp(shifted), ints([dim]))))


def _shared_heads(x: Value, count: Numeric) -> Value:
    own = shape_of(x)[-3]
    numbers.require(numbers.equal(count % own, 0))
    order = op.Div(positions(count), ints(numbers.larger(count // own, 1)))
    return gathered(x, -3, described(order, torch.int64, [count]))


@rule("scaled_dot_product_attention")
def _attention(call: Site, query: Value, key: Value, value: Value, *options: Any) -> Value:
    mask, _, causal, scale, grouped = options
    (length, depth), sources = shape_of(query)[-2:], shape_of(key)[-2]
    require_elements([sources])
    if grouped:
        key, value = (_shared_heads(x, shape_of(query)[-3]) for x in (key, value))
    scores = op.MatMul(query, transpose(call, key, -2, -1))
    scores = op.Mul(scores, call.scalar(depth**-0.5 if scale is None else scale))
    hidden, zero = call.scalar(-math.inf), call.scalar(0)
    if causal:
        future = op.Trilu(op.Expand(hidden, ints([length, sources])), ints(1))
        if call.form.careful:
            scores = op.Where(op.IsInf(future), hidden, scores)
        else:
            # Adding is faster than selecting, but would let a later NaN reach earlier positions.
            call.suspect_unless_finite(key)
            scores = op.Add(scores, future)
    if mask is None:
        return op.MatMul(op.Softmax(scores), value)
    bias = op.Where(mask, zero, hidden) if dtype_of(mask) is torch.bool else mask
    # A query that may see nothing gives zeros, where a softmax gives NaN. Finding those in the
    # mask costs little: it is small, and layers share it.
    sees = op.ReduceMax(cast(op.Not(op.Equal(bias, hidden)), call.dtype), ints([-1]))
    weights = op.Softmax(op.Add(scores, op.Where(cast(sees, torch.bool), bias, zero)))
    return op.Mul(op.MatMul(weights, value), sees)


def _recurrent(call: Site, target: Any, x: Value, *rest: Any) -> Any:
    # The kernels end the process if `x` has no elements. This reshape fails first.
    x = reshape(x, [numbers.larger(size, 1) for size in shape_of(x)])
    return library.call(call, target, {str(i): value for i, value in enumerate((x, *rest))})


@rule("lstm.input")
def _lstm(call: Site, x: Value, state: Sequence[Value], *rest: Any) -> Any:
    if shape_of(state[0])[-1] != shape_of(state[1])[-1]:
        raise Unsupported("its LSTM has no projection")
    return _recurrent(call, torch.ops.aten.lstm.input, x, state, *rest)


rule("gru.input")(lambda call, *rest: _recurrent(call, torch.ops.aten.gru.input, *rest))
