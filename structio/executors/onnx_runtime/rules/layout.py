"""Rules for operations that move elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric, Shape, is_fixed, require_equal
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, ints, op, positions

#: As the end of a slice, this lies beyond every tensor.
_END = 2**62


@rule("reshape view.default _unsafe_view view_copy.default prims::reshape")
def _reshape(call: OpCall, x: Value, shape: Shape) -> Value:
    return x.reshape(call.shape if -1 in shape else shape)


@rule("flatten unflatten prims::split_dim prims::collapse_view")
def _regroup(call: OpCall, x: Value, *_: Any) -> Value:
    return x.reshape(call.shape)


@rule("clone contiguous alias detach lift_fresh lift_fresh_copy prims::view_of prims::clone")
def _same(call: OpCall, x: Value, *_: Any) -> Value:
    return x


@rule("squeeze prims::squeeze")
def _squeeze(call: OpCall, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    if x.rank == len(call.shape):
        return x
    if dims is None:
        dims = range(x.rank)
    named = [dims] if isinstance(dims, int) else dims
    axes = {dim % x.rank for dim in named if x.shape[dim] == 1}
    if len(axes) != x.rank - len(call.shape):
        axes |= {dim % x.rank for dim in named if not is_fixed([x.shape[dim]])}
    if len(axes) != x.rank - len(call.shape):
        return x.reshape(call.shape)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return op.Squeeze(x, sorted(axes)).with_shape(kept)


rule("unsqueeze")(lambda _, x, dim: x.unsqueeze(dim))


@rule("_to_copy to prims::convert_element_type")
def _convert(call: OpCall, x: Value, *_: Any) -> Value:
    if x.dtype.is_floating_point and call.dtype in (torch.uint8, torch.int8, torch.int16):
        # Eager wraps a float that is out of range, as it does an integer.
        x = x.to(torch.int64)
    result = x.to(call.dtype)
    if call.dtype is torch.float32 and "unrounded" in x.output.meta:
        result.output.meta["unrounded"] = x.output.meta["unrounded"]
    return result


def expand(x: Value, shape: Shape) -> Value:
    """Broadcast to a shape. The runtime cannot expand bfloat16, which comes back as float32."""
    if x.shape == tuple(shape):
        return x
    numbers.require_at_least(0, *shape)
    # Asked for a size of 1, ONNX keeps a larger one, where torch raises.
    for found, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        if found != 1 and found != wanted and numbers.low(wanted) < 2:
            require_equal([numbers.choose(numbers.equal(wanted, 1), found, 1)], [1])
    wide = x.to(torch.float32) if x.dtype is torch.bfloat16 else x
    return op.Expand(wide, shape).with_shape(shape)


@rule("expand expand_copy broadcast_to")
def _expand(call: OpCall, x: Value, shape: Shape, *_: Any) -> Value:
    sizes = list(shape)
    for axis in range(-x.rank, 0):
        if numbers.low(size := sizes[axis]) < 0:
            sizes[axis] = numbers.choose(numbers.equal(size, -1), x.shape[axis], size)
    return expand(x, sizes)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(call: OpCall, x: Value, shape: Shape, dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return expand(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


rule("copy fill")(lambda call, x, source, *_: expand(_convert(call, source), x.shape))


@rule("repeat")
def _repeat(call: OpCall, x: Value, counts: Shape) -> Value:
    shape = [1] * (len(counts) - x.rank) + [*x.shape]
    numbers.require_at_least(0, *counts)
    tiled = op.Tile(x.reshape(shape), counts) if counts else x
    return tiled.with_shape([size * count for size, count in zip(shape, counts, strict=True)])


@rule("repeat_interleave.self_int")
def _repeat_each(call: OpCall, x: Value, count: Numeric, dim: int | None, *_: Any) -> Value:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.rank)
    spread = x.unsqueeze(dim + 1)
    spread = expand(spread, spread.resized(dim + 1, count))
    return spread.reshape(x.resized(dim, x.shape[dim] * count))


def permuted(x: Value, order: Sequence[int]) -> Value:
    if (earlier := x.output.meta.get("permuted")) is not None:
        return permuted(earlier[0], [earlier[1][dim] for dim in order])
    shape, moved = [x.shape[dim] for dim in order], [dim for dim in order if x.shape[dim] != 1]
    if moved == sorted(moved):
        return x.reshape(shape)
    result = op.Transpose(x, perm=list(order)).with_shape(shape)
    result.output.meta["permuted"] = x, order
    return result


@rule("permute permute_copy prims::transpose")
def _permute(call: OpCall, x: Value, dims: Sequence[int]) -> Value:
    return permuted(x, [dim % len(dims) for dim in dims])


@rule("transpose t")
def transpose(call: OpCall, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return permuted(x, order)


def sliced(x: Value, dim: int, start: Numeric, end: Numeric = None, step: Numeric = 1) -> Value:
    """Slice along one dimension, as Python does."""
    length, count = x.shape[dim], None
    start, end = 0 if start is None else start, _END if end is None else end
    if (start, step) == (0, 1) and (end is length or (is_fixed([end]) and end >= _END)):
        return x
    if is_fixed([length, start, end, step]):
        count = len(range(length)[start:end:step])
        if count == length:
            return x
    numbers.require_at_least(1, step)
    return op.Slice(x, [start], [end], [dim], [step]).with_shape(x.resized(dim, count))


rule("slice slice_copy")(lambda _, *arguments: sliced(*arguments))


@rule("narrow.default narrow_copy")
def _narrow(call: OpCall, x: Value, dim: int, start: Numeric, length: Numeric) -> Value:
    result = sliced(sliced(x, dim, start), dim, 0, length)
    require_equal([result.shape[dim]], [length])
    return result


def gathered(x: Value, dim: int, index: Value) -> Value:
    dim %= x.rank
    shape = [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]]
    return op.Gather(x, index, axis=dim).with_shape(shape)


rule("select select_copy")(lambda _, x, dim, index: gathered(x, dim, ints(index)))
rule("unbind")(lambda _, x, dim: [gathered(x, dim, ints(i)) for i in range(x.shape[dim])])


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: OpCall, x: Value, sizes: Numeric | Shape, dim: int) -> list[Value]:
    length = x.shape[dim]
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    numbers.require_at_least(0, *sizes)
    require_equal([sum(sizes)], [length])
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(x, dim, start, end) for start, end in edges]


@rule("unfold unfold_copy")
def unfold(call: OpCall, x: Value, dim: int, size: Numeric, step: Numeric) -> Value:
    if not x.rank:
        return sliced(x.flatten(), 0, 0, size)
    numbers.require(x.shape[dim] >= size)
    starts = sliced(positions(x.shape[dim] - size + 1), 0, 0, None, step)
    windows = gathered(x, dim, starts.unsqueeze(1) + positions(size))
    inner = dim % x.rank + 1
    return permuted(windows, [*range(inner), *range(inner + 1, x.rank + 1), inner])


@rule("diagonal diagonal_copy")
def diagonal(call: OpCall, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [first % x.rank, second % x.rank]
    x = permuted(x, [*(dim for dim in range(x.rank) if dim not in pair), *pair])
    rows, columns = x.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    count = numbers.larger(numbers.smaller(rows - top, columns - left), 0)
    places = positions(count) * (columns + 1) + (columns * top + left)
    return gathered(x.reshape([*x.shape[:-2], rows * columns]), -1, places)


@rule("diag")
def _diag(call: OpCall, x: Value, offset: int) -> Value:
    if x.rank == 2:
        return diagonal(call, x, offset, 0, 1)
    row = op.Pad(x, [max(offset, 0), max(-offset, 0)]).with_shape([x.shape[0] + abs(offset)])
    index = positions(row.shape[0])
    return op.Where(op.Equal(index.unsqueeze(1) + offset, index), row, 0)


@rule("cat prims::cat")
def concatenated(call: OpCall, tensors: Sequence[Value], dim: int) -> Value:
    parts = []
    for x in tensors:
        if x.rank != len(call.shape):
            # torch lets an empty vector be concatenated with a tensor of any rank.
            require_equal(x.shape, [0])
        elif x.shape[dim] != 0 or not is_fixed(call.shape):
            parts.append(x.to(call.dtype))
    if len(parts) == 1:
        return parts[0]
    columns = zip(*(x.resized(dim, 1) for x in parts), strict=True)
    shape = [min(sizes, key=lambda size: not is_fixed([size])) for sizes in columns]
    for x in parts:
        # The runtime does not look at the shape of a part that has no elements.
        require_equal(x.resized(dim, 1), shape)
    shape[dim] = sum(x.shape[dim] for x in parts)
    return op.Concat(*parts, axis=dim).with_shape(shape)


rule("stack")(lambda call, parts, dim: concatenated(call, [x.unsqueeze(dim) for x in parts], dim))


@rule("slice_scatter")
def _slice_scatter(call: OpCall, x: Value, source: Value, dim: int, *span: Numeric) -> Value:
    start, _, step = span
    count = source.shape[dim]
    require_equal(source.shape, sliced(x, dim, *span).shape)
    if step == 1:
        before = sliced(x, dim, 0, 0 if start is None else start)
        after = sliced(x, dim, before.shape[dim] + count)
        parts = [part for part in (before, source, after) if part.shape[dim] != 0]
        return op.Concat(*parts, axis=dim).with_shape(x.shape)
    every = positions(x.shape[dim])
    order = op.ScatterElements(every, sliced(every, 0, *span), positions(count, x.shape[dim]))
    return op.Gather(op.Concat(x, source, axis=dim), order, axis=dim).with_shape(x.shape)


@rule("select_scatter")
def _select_scatter(call: OpCall, x: Value, source: Value, dim: int, index: Numeric) -> Value:
    start = numbers.choose(index >= 0, index, index + x.shape[dim])
    numbers.require(start >= 0)
    return _slice_scatter(call, x, source.unsqueeze(dim), dim, start, start + 1, 1)


@rule("flip prims::rev")
def _flip(call: OpCall, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = op.Slice(x, [-1], [-_END], [dim], [-1]).with_shape(x.shape)
    return x


@rule("roll")
def _roll(call: OpCall, x: Value, shifts: Shape, dims: Sequence[int]) -> Value:
    shape = x.shape
    if not dims or not shape:
        x, shifts, dims = x.flatten(), shifts[:1], [0]
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % numbers.larger(x.shape[dim], 1)
        if cut != 0:
            x = op.Concat(sliced(x, dim, cut), sliced(x, dim, 0, cut), axis=dim).with_shape(x.shape)
    return x.reshape(shape)


rule("tril")(lambda _, x, offset: op.Trilu(x, ints(offset), upper=0))
rule("triu")(lambda _, x, offset: op.Trilu(x, ints(offset), upper=1))
