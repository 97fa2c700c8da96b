"""Rules for padding."""

from collections.abc import Iterator

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric
from structio.executors.onnx_runtime.rules.layout import expand, gathered, sliced
from structio.executors.onnx_runtime.values import (
    Shape,
    Site,
    Value,
    described,
    ints,
    is_fixed,
    op,
    positions,
    require_elements,
    rule,
    shape_of,
)


def _sides(pad: Shape) -> Iterator[tuple[int, Numeric, Numeric]]:
    """Yield each axis that is padded, with the amounts before and after."""
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if (before, after) != (0, 0):
            yield -1 - number, before, after


def _cropped(x: Value, pad: Shape) -> tuple[Value, Shape]:
    """Apply the negative amounts, and return the others."""
    for axis, before, after in _sides(pad):
        if min(numbers.low(before), numbers.low(after)) < 0:
            start, end = -numbers.smaller(before, 0), shape_of(x)[axis] + numbers.smaller(after, 0)
            numbers.require(end >= start)
            x = sliced(x, axis, start, end)
    return x, [numbers.larger(amount, 0) for amount in pad]


@rule("constant_pad_nd")
def _constant_pad(call: Site, x: Value, pad: Shape, value: Numeric) -> Value:
    x, pad = _cropped(x, pad)
    shape, fill = list(shape_of(x)), call.scalar(0 if value is None else value)
    for axis, before, after in _sides(pad):
        shape[axis] += before + after
    if 0 in shape_of(x):
        return expand(fill, shape)
    if tuple(shape) == shape_of(x):
        return x
    rest = [0] * (len(shape) - len(pad) // 2)
    before, after = [*rest, *pad[-2::-2]], [*rest, *pad[::-2]]
    padded = described(op.Pad(x, ints(before + after), fill), call.dtype, shape)
    if value in (0, None) and is_fixed(pad):
        padded.meta["unpadded"] = x, before, after
    return padded


def without_zeros(x: Value, rank: int) -> tuple[Value, list[int]]:
    """Return what `x` was before its last axes got zeros, and ONNX's `pads` for those."""
    inner, before, after = x.meta.get("unpadded", (None, [], []))
    if inner is None or any(before[:-rank] + after[:-rank]) or not is_fixed(shape_of(inner)):
        return x, [0] * 2 * rank
    return inner, before[-rank:] + after[-rank:]


@rule("pad")
def _pad(call: Site, x: Value, pad: Shape, mode: str, value: Numeric = None) -> Value:
    if mode == "constant":
        return _constant_pad(call, x, pad, value)
    if mode == "circular":
        x, pad = _cropped(x, pad)
    else:
        require_elements(shape_of(x)[1:])
    for axis, before, after in _sides(pad):
        length = shape_of(x)[axis]
        count, last = length + before + after, ints(length - 1)
        for size in (length, count):
            numbers.require_at_least(size, 1)
        order = positions(count, -before)
        if mode == "replicate":
            order = op.Clip(order, ints(0), last)
        elif mode == "reflect":
            numbers.require(length > numbers.larger(before, after))
            order = op.Sub(last, op.Abs(op.Sub(last, op.Abs(order))))
        else:
            numbers.require(length >= numbers.larger(before, after))
            order = op.Where(op.Greater(order, last), op.Sub(order, ints(length)), order)
        x = gathered(x, axis, described(order, torch.int64, [count]))
    return x


for _rank in "123":
    rule(f"reflection_pad{_rank}d")(lambda call, x, pad: _pad(call, x, pad, "reflect"))
    rule(f"replication_pad{_rank}d")(lambda call, x, pad: _pad(call, x, pad, "replicate"))
