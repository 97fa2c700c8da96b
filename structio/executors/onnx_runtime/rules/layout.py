"""Rules for operations that move elements. Shapes are fixed, so every bound is a constant."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime.values import (
    Call,
    Value,
    cast,
    constant,
    described,
    dtype_of,
    ints,
    op,
    reshape,
    rule,
    shape_of,
)


@rule(
    """reshape view.default _unsafe_view view_copy.default squeeze unsqueeze flatten unflatten clone
    contiguous alias detach lift_fresh lift_fresh_copy prims::squeeze prims::split_dim
    prims::collapse_view prims::view_of prims::reshape prims::clone"""
)
def _reshape(call: Call, x: Value, *_: Any) -> Value:
    return reshape(x, call.shape)


@rule("_to_copy to prims::convert_element_type")
def _convert(call: Call, x: Value, *_: Any) -> Value:
    if dtype_of(x).is_floating_point and call.dtype in (torch.uint8, torch.int8, torch.int16):
        # Eager wraps a float that is out of range, as it does an integer.
        x = cast(x, torch.int64)
    return cast(x, call.dtype)


def expand(x: Value, shape: Sequence[int]) -> Value:
    if shape_of(x) == tuple(shape):
        return x
    dtype = torch.float32 if dtype_of(x) is torch.bfloat16 else dtype_of(x)
    return described(op.Expand(cast(x, dtype), ints(shape)), dtype, shape)


@rule("expand expand_copy broadcast_to")
def _expand(call: Call, x: Value, *_: Any) -> Value:
    return expand(x, call.shape)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(call: Call, x: Value, _: Any, dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, shape_of(x), strict=True))
    return expand(reshape(x, [sizes.get(dim, 1) for dim in range(len(call.shape))]), call.shape)


@rule("copy fill")
def _copy(call: Call, _: Value, source: Value, *__: Any) -> Value:
    return expand(_convert(call, source), call.shape)


@rule("permute permute_copy prims::transpose")
def _permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return permuted(x, [dim % len(dims) for dim in dims])


def permuted(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    shape = [shape_of(x)[dim] for dim in order]
    return described(op.Transpose(x, perm=list(order)), dtype_of(x), shape)


@rule("transpose t")
def _transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(call.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(call, x, order)


def sliced(x: Value, dim: int, span: range) -> Value:
    shape = list(shape_of(x))
    if span == range(shape[dim]):
        return x
    shape[dim] = len(span)
    bounds = (ints([n]) for n in (span.start, span.stop, dim, span.step))
    return described(op.Slice(x, *bounds), dtype_of(x), shape)


@rule("slice slice_copy")
def _slice(call: Call, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return sliced(x, dim, range(shape_of(x)[dim])[start:end:step])


@rule("narrow.default narrow_copy")
def _narrow(call: Call, x: Value, dim: int, start: int, length: int) -> Value:
    return sliced(x, dim, range(shape_of(x)[dim])[start:][:length])


@rule("select select_copy")
def _select(call: Call, x: Value, dim: int, index: int) -> Value:
    return op.Gather(x, ints(index % shape_of(x)[dim]), axis=dim)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: Call, x: Value, sizes: int | Sequence[int], dim: int) -> list[Value]:
    length = shape_of(x)[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(x, dim, range(start, end)) for start, end in edges]


@rule("unbind")
def _unbind(call: Call, x: Value, dim: int) -> list[Value]:
    return [_select(call, x, dim, index) for index in range(shape_of(x)[dim])]


@rule("cat prims::cat")
def _cat(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    parts = [cast(x, call.dtype) for x in tensors if 0 not in shape_of(x)]
    return op.Concat(*parts, axis=dim) if len(parts) > 1 else parts[0]


@rule("stack")
def _stack(call: Call, tensors: Sequence[Value], dim: int) -> Value:
    shape = list(call.shape)
    shape[dim] = 1
    return _cat(call, [reshape(x, shape) for x in tensors], dim)


@rule("slice_scatter")
def _slice_scatter(
    call: Call, x: Value, source: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    length = call.shape[dim]
    span = range(length)[start:end:step]
    if not span:
        return x
    if step == 1:
        before, after = sliced(x, dim, range(span.start)), sliced(x, dim, range(span.stop, length))
        return _cat(call, [before, source, after], dim)
    order = torch.arange(length)
    order[list(span)] = length + torch.arange(len(span))
    return op.Gather(op.Concat(x, source, axis=dim), constant(order), axis=dim)


@rule("select_scatter")
def _select_scatter(call: Call, x: Value, source: Value, dim: int, index: int) -> Value:
    shape, index = list(call.shape), index % call.shape[dim]
    shape[dim] = 1
    return _slice_scatter(call, x, reshape(source, shape), dim, index, index + 1, 1)


@rule("flip prims::rev")
def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if call.shape else ():
        x = op.Slice(x, ints([-1]), ints([-call.shape[dim] - 1]), ints([dim]), ints([-1]))
    return x


@rule("roll")
def _roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    if not dims or not call.shape:
        x, shifts, dims = reshape(x, [math.prod(call.shape)]), shifts[:1], [0]
    for shift, dim in zip(shifts, dims, strict=True):
        length = shape_of(x)[dim]
        parts = [
            sliced(x, dim, range(-shift % length, length)),
            sliced(x, dim, range(-shift % length)),
        ]
        x = described(_cat(call, parts, dim), call.dtype, shape_of(x))
    return reshape(x, call.shape)


@rule("constant_pad_nd")
def _constant_pad(call: Call, x: Value, pad: Sequence[int], value: float | None) -> Value:
    fill = call.scalar(value or 0)
    if 0 in shape_of(x) or not pad:
        return expand(fill if pad else x, call.shape)
    rest = [0] * (len(call.shape) - len(pad) // 2)
    padded = op.Pad(x, ints([max(n, 0) for n in (*rest, *pad[-2::-2], *rest, *pad[::-2])]), fill)
    if min(pad) >= 0:
        return padded
    starts = [max(-n, 0) for n in (*rest, *pad[-2::-2])]
    ends = [start + size for start, size in zip(starts, call.shape, strict=True)]
    return op.Slice(padded, ints(starts), ints(ends))


@rule("pad")
def _pad(call: Call, x: Value, pad: Sequence[int], mode: str, value: float | None) -> Value:
    if mode == "constant":
        return _constant_pad(call, x, pad, value)
    shape = shape_of(x)
    for axis in range(len(pad) // 2):
        sides = list(pad[2 * axis : 2 * axis + 2])
        if any(sides):
            positions = torch.arange(shape[-1 - axis], dtype=torch.float64).view(1, 1, -1)
            order = torch.nn.functional.pad(positions, sides, mode).view(-1).long()
            x = op.Gather(x, constant(order), axis=-1 - axis)
    return x


for _rank in "123":
    rule(f"reflection_pad{_rank}d")(lambda call, x, pad: _pad(call, x, pad, "reflect", None))
    rule(f"replication_pad{_rank}d")(lambda call, x, pad: _pad(call, x, pad, "replicate", None))
