"""Rules for padding."""

import math
from collections.abc import Iterator, Sequence

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric, Shape, is_fixed
from structio.executors.onnx_runtime.rules.layout import concatenated, expand, gathered, sliced
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, op, positions


def _sides(pad: Shape) -> Iterator[tuple[int, Numeric, Numeric]]:
    """Yield each axis that is padded, with the amounts before and after."""
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if (before, after) != (0, 0):
            yield -1 - number, before, after


def _cropped(x: Value, pad: Shape) -> tuple[Value, Shape]:
    """Apply the negative amounts, and return the others."""
    for axis, before, after in _sides(pad):
        if min(numbers.low(before), numbers.low(after)) < 0:
            start, end = -numbers.smaller(before, 0), x.shape[axis] + numbers.smaller(after, 0)
            numbers.require(end >= start)
            x = sliced(x, axis, start, end)
    return x, [numbers.larger(amount, 0) for amount in pad]


@rule("constant_pad_nd")
def constant_pad(call: OpCall, x: Value, pad: Shape, value: Numeric) -> Value:
    x, pad = _cropped(x, pad)
    shape, fill = list(x.shape), call.scalar(0 if value is None else value)
    for axis, before, after in _sides(pad):
        shape[axis] += before + after
    if 0 in x.shape:
        return expand(fill, shape)
    if tuple(shape) == x.shape:
        return x
    rest = [0] * (x.rank - len(pad) // 2)
    before, after = [*rest, *pad[-2::-2]], [*rest, *pad[::-2]]
    padded = op.Pad(x, before + after, fill).with_shape(shape)
    if value in (0, None) and is_fixed(pad):
        padded.output.meta["unpadded"] = x, before, after
    return padded


@rule("_chunk_cat")
def _joined_chunks(call: OpCall, tensors: Sequence[Value], dim: int, count: int) -> Value:
    """Pad each tensor so that it splits evenly, and join the chunks that have the same number."""
    parts, dim = [], dim % tensors[0].rank
    for x in tensors:
        numbers.require_at_least(1, *x.shape)
        each, rest = (x.shape[dim] + count - 1) // count, x.shape[dim + 1 :]
        padded = constant_pad(call, x, [0, 0] * len(rest) + [0, -x.shape[dim] % count], 0)
        parts.append(padded.reshape([*x.shape[:dim], count, math.prod(rest, start=each)]))
    return concatenated(call, parts, -1)


def without_zeros(x: Value, rank: int) -> tuple[Value, list[int]]:
    """Undo a padding of the last axes with zeros, so that a convolution can pad for itself.

    Return the unpadded tensor, and ONNX's `pads`.
    """
    inner, before, after = x.output.meta.get("unpadded", (None, [], []))
    if inner is None or any(before[:-rank] + after[:-rank]) or not is_fixed(inner.shape):
        return x, [0] * 2 * rank
    return inner, before[-rank:] + after[-rank:]


@rule("pad")
def _pad(call: OpCall, x: Value, pad: Shape, mode: str, value: Numeric = None) -> Value:
    if mode == "constant":
        return constant_pad(call, x, pad, value)
    if mode == "circular":
        x, pad = _cropped(x, pad)
    else:
        numbers.require_at_least(1, *x.shape[1:])
    for axis, before, after in _sides(pad):
        length = x.shape[axis]
        count, last = length + before + after, length - 1
        numbers.require_at_least(1, length, count)
        order = positions(count, -before)
        if mode == "replicate":
            order = op.Clip(order, 0, last)
        elif mode == "reflect":
            numbers.require(length > numbers.larger(before, after))
            order = op.Sub(last, abs(op.Sub(last, abs(order))))
        else:
            numbers.require(length >= numbers.larger(before, after))
            order = op.Where(order > last, order - length, order)
        x = gathered(x, axis, order)
    return x


for _rank in "123":
    rule(f"reflection_pad{_rank}d")(lambda call, x, pad: _pad(call, x, pad, "reflect"))
    rule(f"replication_pad{_rank}d")(lambda call, x, pad: _pad(call, x, pad, "replicate"))
