"""Rules for the layers of networks, in the forms that the runtime fuses."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime.rules import library
from structio.executors.onnx_runtime.rules.layout import permuted
from structio.executors.onnx_runtime.values import (
    Call,
    Unsupported,
    Value,
    cast,
    constant,
    dtype_of,
    ints,
    op,
    per_axis,
    reshape,
    rule,
    shape_of,
)

Ints = Sequence[int]


@rule("matmul mm bmm mv dot")
def _matmul(call: Call, a: Value, b: Value) -> Value:
    # The runtime's fusions ignore a transposition beside a vector, so vectors become matrices.
    added = [axis for axis, x in ((-2, a), (-1, b)) if len(shape_of(x)) == 1]
    a = op.Unsqueeze(a, ints([0])) if -2 in added else a
    b = op.Unsqueeze(b, ints([1])) if -1 in added else b
    return op.Squeeze(op.MatMul(a, b), ints(added)) if added else op.MatMul(a, b)


@rule("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    if call.dtype is torch.float32 and len(shape_of(weight)) == 2 and 0 not in shape_of(x):
        # Gemm reads the weight as it lies, which spares transposing it when the session opens.
        rows = reshape(x, [math.prod(call.shape[:-1]), shape_of(x)[-1]])
        if bias is None or shape_of(bias) == call.shape[-1:]:
            return reshape(op.Gemm(rows, weight, bias, transB=1), call.shape)
    product = _matmul(call, x, permuted(weight, range(len(shape_of(weight)))[::-1]))
    return product if bias is None else op.Add(product, bias)


@rule("addmm.default baddbmm.default")
def _addmm(call: Call, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = op.MatMul(a, b) if alpha == 1 else op.Mul(op.MatMul(a, b), call.scalar(alpha))
    if beta == 0:
        return product
    return op.Add(product, bias if beta == 1 else op.Mul(bias, call.scalar(beta)))


@rule("convolution")
def _convolution(
    call: Call,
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
    window = {"strides": per_axis(stride, rank), "pads": pads, "dilations": dilations}
    batched = len(call.shape) == rank + 2
    x = x if batched else reshape(x, [1, *shape_of(x)])
    if transposed:
        window["output_padding"] = per_axis(output_padding, rank)
        if any(map(operator.ge, window["output_padding"], window["strides"])):
            raise Unsupported("it needs an output_padding below the stride")
    result = (op.ConvTranspose if transposed else op.Conv)(x, weight, bias, group=groups, **window)
    return result if batched else reshape(result, call.shape)


@rule("conv1d conv2d conv3d")
def _conv(call: Call, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, False, [0], groups)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(call: Call, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _or_filled(call: Call, value: Value | None, number: int, shape: Ints) -> Value:
    return constant(torch.full(shape, number, dtype=call.dtype)) if value is None else value


@rule("batch_norm")
def _batch_norm(call: Call, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    mean, variance, training, _, epsilon, _ = rest
    if training:
        raise Unsupported
    channels = call.shape[1:2]
    affine = _or_filled(call, weight, 1, channels), _or_filled(call, bias, 0, channels)
    return op.BatchNormalization(x, *affine, mean, variance, epsilon=epsilon)


@rule("layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Ints, weight: Value, bias: Value, epsilon: float, _: bool
) -> Value:
    weight = _or_filled(call, weight, 1, shape)
    return op.LayerNormalization(x, weight, bias, axis=-len(shape), epsilon=epsilon)[0]


@rule("group_norm")
def _group_norm(
    call: Call, x: Value, groups: int, weight: Value, bias: Value, epsilon: float, _: bool
) -> Value:
    size = math.prod(call.shape[1:]) // groups
    rows = reshape(x, [call.shape[0], groups, size])
    result = reshape(_layer_norm(call, rows, [size], None, None, epsilon, False), call.shape)
    channels = [call.shape[1], *[1] * (len(call.shape) - 2)]
    result = result if weight is None else op.Mul(result, reshape(weight, channels))
    return result if bias is None else op.Add(result, reshape(bias, channels))


@rule("rms_norm")
def _rms_norm(call: Call, x: Value, shape: Ints, weight: Value, epsilon: float | None) -> Value:
    offset = call.scalar(torch.finfo(call.dtype).eps if epsilon is None else epsilon)
    power = op.ReduceMean(op.Pow(x, call.scalar(2)), ints(range(-len(shape), 0)))
    result = op.Div(x, op.Sqrt(op.Add(power, offset)))
    return result if weight is None else op.Mul(result, weight)


@rule("softmax _softmax")
def _softmax(call: Call, x: Value, dim: int, _: Any) -> Value:
    return op.Softmax(x, axis=dim) if call.shape else op.Exp(op.Sub(x, x))


@rule("log_softmax _log_softmax")
def _log_softmax(call: Call, x: Value, dim: int, _: Any) -> Value:
    if not call.shape:
        return op.Sub(x, x)
    if call.dtype is not torch.float64:
        return op.LogSoftmax(x, axis=dim)
    # The float64 kernel loses NaN.
    shifted = op.Sub(x, op.ReduceMax(x, ints([dim])))
    return op.Sub(shifted, op.Log(op.ReduceSum(op.Exp(shifted), ints([dim]))))


@rule("scaled_dot_product_attention")
def _attention(call: Call, query: Value, key: Value, value: Value, *options: Any) -> Value:
    mask, _, causal, scale, grouped = options
    (length, depth), sources = shape_of(query)[-2:], shape_of(key)[-2]
    order = list(range(len(shape_of(key))))
    if grouped:
        heads = shape_of(query)[-3]
        key, value = (
            op.Gather(x, constant(torch.arange(heads) * shape_of(x)[-3] // heads), axis=-3)
            for x in (key, value)
        )
    scores = op.MatMul(query, op.Transpose(key, perm=[*order[:-2], *order[:-3:-1]]))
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


@rule("lstm.input")
def _lstm(call: Call, x: Value, state: Sequence[Value], *rest: Any) -> Any:
    if shape_of(state[0]) != shape_of(state[1]):
        raise Unsupported("its LSTM has no projection")
    numbered = {str(i): value for i, value in enumerate((x, state, *rest))}
    return library.call(call, torch.ops.aten.lstm.input, numbered)
