"""Rules for attention and rotary embeddings.

Their fused kernels broadcast less than torch does, and take no empty tensors. They raise for such
sizes, and the run is then repeated on the careful translation.
"""

import math
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric, is_fixed, require_at_least
from structio.executors.onnx_runtime.rules import layout
from structio.executors.onnx_runtime.rules.layout import expand, gathered, permuted, sliced
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, ints, op, positions, scalar
from structio.program.passes.transformer import FEW_KEYS

#: Swaps the heads and the positions of a tensor with four dimensions.
_SWAP = [0, 2, 1, 3]
_LOWEST = torch.finfo(torch.float32).min


def _with_rank(x: Value, rank: int) -> Value:
    return x.reshape([*[1] * (rank - x.rank), *x.shape])


def _shared_heads(x: Value, count: Numeric) -> Value:
    own = x.shape[-3]
    numbers.require_equal([count % own], [0])
    return gathered(x, -3, positions(count) / numbers.nonzero(count // own))


@rule("scaled_dot_product_attention")
def _attention(call: OpCall, query: Value, key: Value, value: Value, *options: Any) -> Value:
    mask, _, causal, scale, grouped = options
    (length, depth), sources = query.shape[-2:], key.shape[-2]
    require_at_least(1, sources)
    scale = depth**-0.5 if scale is None else scale
    hidden = call.scalar(-math.inf)
    bias = sees = None
    if mask is not None:
        # The runtime would broadcast the scores to the mask too, which eager refuses.
        keys = (*key.shape[:-3], 1) if grouped else key.shape[:-2]
        scores_shape = (*numbers.broadcast(query.shape[:-2], keys), length, sources)
        for size, wanted in zip(mask.shape[::-1], scores_shape[::-1], strict=False):
            if size is not wanted and not (is_fixed([size]) and size == 1):
                numbers.require(size <= numbers.compute(torch.sym_max, wanted, 1))
        bias = op.Where(mask, 0, hidden) if mask.dtype is torch.bool else mask
        # For a query whose keys are all masked, eager gives zeros and a softmax gives NaN. Finding
        # such queries in the mask costs little, since it is small and layers share it.
        sees = op.ReduceMax((~op.Equal(bias, hidden)).to(call.dtype), [-1])
        sees = sees.with_shape(mask.resized(-1, 1))
        bias = op.Where(sees.to(torch.bool), bias, 0).with_shape(mask.shape)
    if causal:
        future = op.Trilu(expand(hidden, [length, sources]), ints(1))
        bias = future if bias is None else bias + future
    if _suits_the_kernel([query, key, value], scale, grouped) and call.fuse():
        return _fused_attention(call, [query, key, value], bias, sees, float(scale))
    if grouped:
        key, value = (_shared_heads(x, query.shape[-3]) for x in (key, value))
    scores = op.MatMul(query, layout.transpose(call, key, -2, -1)) * scale
    scores = scores if bias is None else scores + bias
    if call.careful:
        # Eager also gives zeros if the operands make a whole row minus infinity. `Max` keeps NaN.
        blind = op.Equal(op.ReduceMax(scores, [-1]), hidden)
        scores = op.Max(scores, op.Where(blind, 0, hidden))
        sees = op.Where(blind, 0, sees or call.scalar(1))
    result = op.MatMul(op.Softmax(scores, axis=-1), value)
    if not call.careful:
        call.retry_unless_finite(result)
    elif causal or (mask is None and not (is_fixed([sources]) and sources >= FEW_KEYS)):
        few = scalar(causal or sources < FEW_KEYS, torch.bool)
        call.refuse_unless_finite(op.Where(few, op.ReduceSum(result, keepdims=0), 0))
    return result if sees is None else result * sees


def _suits_the_kernel(operands: list[Value], scale: Numeric, grouped: bool) -> bool:
    if any(x.rank != 4 or not is_fixed(x.shape[1::2]) or 0 in x.shape for x in operands):
        return False
    batches, (queries, keys, values), _, depths = zip(*(x.shape for x in operands), strict=True)
    return (
        (1 not in batches or len(set(batches)) == 1)
        and keys == values
        and (queries % keys == 0 if grouped else keys in (1, queries))
        and depths[0] == depths[1]
        and isinstance(scale, int | float)
        and 1e-30 < scale < 1e30
    )


def _fused_attention(
    call: OpCall, operands: list[Value], bias: Value | None, sees: Value | None, scale: float
) -> Value:
    query, key, value = operands
    (batch, heads, length, _), (_, groups, sources, _) = query.shape, key.shape
    depth = value.shape[3]
    if bias is not None:
        # The kernel takes float32's lowest number for minus infinity, so it gets the next one.
        bias = _with_rank(op.Where(op.Equal(bias, _LOWEST), _LOWEST * (1 - 2**-24), bias), 4)
        width = sources if bias.shape[3] == 1 else bias.shape[3]
        bias = expand(bias, [*bias.shape[:2], length, width])
    swapped = [permuted(x, _SWAP) for x in operands]
    if any(x.operator == "Transpose" for x in swapped):
        result = op.Attention(*operands, bias, scale=scale).with_shape(query.resized(3, depth))
        call.retry_unless_finite(result)
        return result if sees is None else result * sees
    # The kernel also reads heads that lie side by side, which spares four transpositions. It then
    # does not check that there is a value for each key, so the reshape does.
    lengths = zip(swapped, (length, sources, sources), strict=True)
    rows = (x.reshape([x.shape[0], count, math.prod(x.shape[2:])]) for x, count in lengths)
    result = op.Attention(*rows, bias, scale=scale, q_num_heads=heads, kv_num_heads=groups)
    result = result.with_shape([batch, length, heads * depth])
    call.retry_unless_finite(result)
    result = result.reshape([batch, length, heads, depth])
    if sees is not None:
        result = result * permuted(_with_rank(sees, 4), _SWAP)
    return permuted(result, _SWAP)


@rule("structio::rotary")
def _rotary(call: OpCall, x: Value, *tables: Value) -> Value:
    rank, half = len(call.shape), x.shape[-1] // 2
    x, cos, sin = (_with_rank(each, rank) for each in (x, *tables))
    shared = [axis for axis in range(rank - 1) if cos.shape[axis] == 1]
    spreads = any(n == 1 != m and is_fixed([m]) for n, m in zip(x.shape, cos.shape, strict=True))
    # In float16 either product may overflow, which the kernel would not show.
    if call.result is torch.float16 or not shared or spreads or not call.fuse():
        turned = op.Concat(-sliced(x, -1, half), sliced(x, -1, 0, half), axis=-1)
        products = x * cos, turned.with_shape(x.shape) * sin
        return op.Add(*(product.to(call.result).to(call.dtype) for product in products))
    axis = max(shared, key=lambda axis: (x.shape[axis] != 1, axis))
    batch, length = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 : -1])

    def halved(table: Value) -> Value:
        """The kernel has one factor for both halves of a row, as any true rotation has."""
        first = sliced(table, -1, 0, half)
        unequal = ~op.Equal(first, sliced(table, -1, half))
        call.retry_if(op.ReduceMax(unequal.to(torch.int32), keepdims=0) > 0)
        return expand(first, [*x.resized(axis, 1)[:-1], half]).reshape([batch, length, half])

    heads = x.reshape([batch, x.shape[axis], length, 2 * half])
    return op.RotaryEmbedding(heads, halved(cos), halved(sin)).reshape(x.shape)
