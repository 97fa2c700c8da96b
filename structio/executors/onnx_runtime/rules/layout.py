"""Rules for operations that move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric
from structio.executors.onnx_runtime.values import (
    Shape,
    Site,
    Value,
    cast,
    described,
    dtype_of,
    ints,
    is_fixed,
    op,
    positions,
    replaced,
    require_shape,
    reshape,
    rule,
    shape_of,
    unsqueeze,
)

#: As the end of a slice, this lies beyond every tensor.
_END = 2**62


@rule("flatten unflatten prims::split_dim prims::collapse_view")
def _regroup(call: Site, x: Value, *_: Any) -> Value:
    return reshape(x, call.shape)


@rule("reshape view.default _unsafe_view view_copy.default prims::reshape")
def _reshape(call: Site, x: Value, shape: Shape) -> Value:
    return reshape(x, call.shape if -1 in shape else shape)


@rule("clone contiguous alias detach lift_fresh lift_fresh_copy prims::view_of prims::clone")
def _same(call: Site, x: Value, *_: Any) -> Value:
    return x


@rule("squeeze prims::squeeze")
def _squeeze(call: Site, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    shape = shape_of(x)
    if len(shape) == len(call.shape):
        return x
    named = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {dim % len(shape) for dim in named if shape[dim] == 1 or not is_fixed([shape[dim]])}
    if len(axes) != len(shape) - len(call.shape):
        return reshape(x, call.shape)
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    return described(op.Squeeze(x, ints(sorted(axes))), dtype_of(x), kept)


rule("unsqueeze")(lambda _, x, dim: unsqueeze(x, dim))


@rule("_to_copy to prims::convert_element_type")
def _convert(call: Site, x: Value, *_: Any) -> Value:
    if dtype_of(x).is_floating_point and call.dtype in (torch.uint8, torch.int8, torch.int16):
        # Eager wraps a float that is out of range, as it does an integer.
        x = cast(x, torch.int64)
    return cast(x, call.dtype)


def expand(x: Value, shape: Shape) -> Value:
    if shape_of(x) == tuple(shape):
        return x
    for size in shape:
        numbers.require_at_least(size, 0)
    # ONNX broadcasts both ways.
    for found, wanted in zip(reversed(shape_of(x)), reversed(shape), strict=False):
        if found != 1 and found != wanted and numbers.low(wanted) < 2:
            numbers.require(numbers.equal(numbers.choose(numbers.equal(wanted, 1), found, 1), 1))
    dtype = torch.float32 if dtype_of(x) is torch.bfloat16 else dtype_of(x)
    return described(op.Expand(cast(x, dtype), ints(shape)), dtype, shape)


@rule("expand expand_copy broadcast_to")
def _expand(call: Site, x: Value, shape: Shape, *_: Any) -> Value:
    own = shape_of(x)
    return expand(x, [own[i] if n == -1 else n for i, n in enumerate(shape, -len(shape))])


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(call: Site, x: Value, shape: Shape, dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, shape_of(x), strict=True))
    return expand(reshape(x, [sizes.get(dim, 1) for dim in range(len(shape))]), shape)


@rule("copy fill")
def _copy(call: Site, x: Value, source: Value, *_: Any) -> Value:
    return expand(_convert(call, source), shape_of(x))


@rule("repeat")
def _repeat(call: Site, x: Value, counts: Shape) -> Value:
    shape = [1] * (len(counts) - len(shape_of(x))) + [*shape_of(x)]
    for count in counts:
        numbers.require_at_least(count, 0)
    tiled = op.Tile(reshape(x, shape), ints(counts)) if counts else x
    return described(tiled, dtype_of(x), [a * b for a, b in zip(shape, counts, strict=True)])


@rule("repeat_interleave.self_int")
def _repeat_each(call: Site, x: Value, count: Numeric, dim: int | None, *_: Any) -> Value:
    x, dim = (flat(x), 0) if dim is None else (x, dim % len(shape_of(x)))
    shape, spread = shape_of(x), unsqueeze(x, dim + 1)
    spread = expand(spread, replaced(shape_of(spread), dim + 1, count))
    return reshape(spread, replaced(shape, dim, shape[dim] * count))


@rule("pixel_shuffle")
def _pixel_shuffle(call: Site, x: Value, factor: int) -> Value:
    *leading, channels, height, width = shape_of(x)
    channels, at = channels // factor**2, len(leading)
    parts = reshape(x, [*leading, channels, factor, factor, height, width])
    moved = permuted(parts, [*range(at + 1), at + 3, at + 1, at + 4, at + 2])
    return reshape(moved, [*leading, channels, height * factor, width * factor])


def flat(x: Value) -> Value:
    return reshape(x, [math.prod(shape_of(x))])


def permuted(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    shape = [shape_of(x)[dim] for dim in order]
    result = described(op.Transpose(x, perm=list(order)), dtype_of(x), shape)
    if len(order) == 2:
        result.meta["transposed"] = x
    return result


@rule("permute permute_copy prims::transpose")
def _permute(call: Site, x: Value, dims: Sequence[int]) -> Value:
    return permuted(x, [dim % len(dims) for dim in dims])


@rule("transpose t")
def transpose(call: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(shape_of(x))))
    if order:
        order[first], order[second] = order[second], order[first]
    return permuted(x, order)


def sliced(x: Value, dim: int, start: Numeric, end: Numeric = None, step: Numeric = 1) -> Value:
    """Slice along one dimension, as Python does."""
    length, count = shape_of(x)[dim], None
    start, end = 0 if start is None else start, _END if end is None else end
    if (start, step) == (0, 1) and (end is length or (is_fixed([end]) and end >= _END)):
        return x
    if is_fixed([length, start, end, step]):
        count = len(range(length)[start:end:step])
        if count == length:
            return x
    numbers.require_at_least(step, 1)
    result = op.Slice(x, *(ints([n]) for n in (start, end, dim, step)))
    return described(result, dtype_of(x), replaced(shape_of(x), dim, count))


rule("slice slice_copy")(lambda _, *arguments: sliced(*arguments))


@rule("narrow.default narrow_copy")
def _narrow(call: Site, x: Value, dim: int, start: Numeric, length: Numeric) -> Value:
    result = sliced(sliced(x, dim, start), dim, 0, length)
    require_shape([shape_of(result)[dim]], [length])
    return result


def gathered(x: Value, dim: int, index: Value) -> Value:
    shape = list(shape_of(x))
    dim %= len(shape)
    shape[dim : dim + 1] = shape_of(index)
    return described(op.Gather(x, index, axis=dim), dtype_of(x), shape)


@rule("select select_copy")
def _select(call: Site, x: Value, dim: int, index: Numeric) -> Value:
    return gathered(x, dim, ints(index))


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: Site, x: Value, sizes: Numeric | Shape, dim: int) -> list[Value]:
    length = shape_of(x)[dim]
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    for size in sizes:
        numbers.require_at_least(size, 0)
    require_shape([sum(sizes)], [length])
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(x, dim, start, end) for start, end in edges]


@rule("unbind")
def _unbind(call: Site, x: Value, dim: int) -> list[Value]:
    return [_select(call, x, dim, index) for index in range(shape_of(x)[dim])]


@rule("unfold unfold_copy")
def _unfold(call: Site, x: Value, dim: int, size: Numeric, step: Numeric) -> Value:
    if not shape_of(x):
        return sliced(flat(x), 0, 0, size)
    rank, length = len(shape_of(x)), shape_of(x)[dim]
    numbers.require(length >= size)
    starts = unsqueeze(sliced(positions(length - size + 1), 0, 0, None, step), 1)
    index = described(op.Add(starts, positions(size)), torch.int64, [shape_of(starts)[0], size])
    inner = dim % rank + 1
    return permuted(gathered(x, dim, index), [*range(inner), *range(inner + 1, rank + 1), inner])


@rule("cat prims::cat")
def _cat(call: Site, tensors: Sequence[Value], dim: int) -> Value:
    parts = []
    for x in tensors:
        if len(shape_of(x)) != len(call.shape):
            # An empty vector joins anything.
            require_shape(shape_of(x), [0])
        elif shape_of(x)[dim] != 0 or not is_fixed(call.shape):
            parts.append(cast(x, call.dtype))
    if len(parts) == 1:
        return parts[0]
    columns = zip(*(replaced(shape_of(x), dim, 1) for x in parts), strict=True)
    shape = [min(sizes, key=lambda size: not is_fixed([size])) for sizes in columns]
    for x in parts:
        # The runtime does not look at the shape of a part that has no elements.
        require_shape(replaced(shape_of(x), dim, 1), shape)
    shape[dim] = sum(shape_of(x)[dim] for x in parts)
    return described(op.Concat(*parts, axis=dim), call.dtype, shape)


@rule("stack")
def _stack(call: Site, tensors: Sequence[Value], dim: int) -> Value:
    return _cat(call, [unsqueeze(x, dim) for x in tensors], dim)


@rule("slice_scatter")
def _slice_scatter(call: Site, x: Value, source: Value, dim: int, *span: Numeric) -> Value:
    start, _, step = span
    shape, count = shape_of(x), shape_of(source)[dim]
    require_shape(shape_of(source), shape_of(sliced(x, dim, *span)))
    if step == 1:
        before = sliced(x, dim, 0, 0 if start is None else start)
        after = sliced(x, dim, shape_of(before)[dim] + count)
        parts = [part for part in (before, source, after) if shape_of(part)[dim] != 0]
        return described(op.Concat(*parts, axis=dim), call.dtype, shape)
    every = positions(shape[dim])
    order = op.ScatterElements(every, sliced(every, 0, *span), positions(count, shape[dim]))
    return described(op.Gather(op.Concat(x, source, axis=dim), order, axis=dim), call.dtype, shape)


@rule("select_scatter")
def _select_scatter(call: Site, x: Value, source: Value, dim: int, index: Numeric) -> Value:
    start = numbers.choose(index >= 0, index, index + shape_of(x)[dim])
    numbers.require(start >= 0)
    return _slice_scatter(call, x, unsqueeze(source, dim), dim, start, start + 1, 1)


@rule("flip prims::rev")
def _flip(call: Site, x: Value, dims: Sequence[int]) -> Value:
    shape = shape_of(x)
    for dim in dims if shape else ():
        x = op.Slice(x, ints([-1]), ints([-_END]), ints([dim]), ints([-1]))
    return described(x, call.dtype, shape)


@rule("roll")
def _roll(call: Site, x: Value, shifts: Shape, dims: Sequence[int]) -> Value:
    shape = shape_of(x)
    if not dims or not shape:
        x, shifts, dims = flat(x), shifts[:1], [0]
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % numbers.larger(shape_of(x)[dim], 1)
        if cut != 0:
            joined = op.Concat(sliced(x, dim, cut), sliced(x, dim, 0, cut), axis=dim)
            x = described(joined, call.dtype, shape_of(x))
    return reshape(x, shape)


@rule("tril")
def _triangle(call: Site, x: Value, diagonal: Numeric, upper: int = 0) -> Value:
    return described(op.Trilu(x, ints(diagonal), upper=upper), call.dtype, shape_of(x))


rule("triu")(lambda call, x, diagonal: _triangle(call, x, diagonal, 1))
