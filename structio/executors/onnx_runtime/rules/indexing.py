"""Rules for operations that take indices. `add_guards` has already held those to their range."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime.rules import library
from structio.executors.onnx_runtime.rules.layout import expand, sliced
from structio.executors.onnx_runtime.values import (
    Call,
    Unsupported,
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


@rule("embedding")
def _embedding(call: Call, weight: Value, indices: Value, *_: Any) -> Value:
    return op.Gather(weight, indices)


def _at_least_1d(x: Value) -> Value:
    return reshape(x, shape_of(x) or [1])


@rule("index_select")
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    return reshape(op.Gather(_at_least_1d(x), _at_least_1d(index), axis=dim), call.shape)


@rule("gather")
def _gather(call: Call, x: Value, dim: int, index: Value, _: bool) -> Value:
    return reshape(op.GatherElements(_at_least_1d(x), _at_least_1d(index), axis=dim), call.shape)


def _scatter(call: Call, x: Value, dim: int, index: Value, source: Any, reduction: str) -> Value:
    if 0 in shape_of(index):
        return x
    index = _at_least_1d(index)
    if isinstance(source, int | float):
        source = expand(call.scalar(source), shape_of(index))
    source = _at_least_1d(source)
    for axis, size in enumerate(shape_of(index)):
        source = sliced(source, axis, range(size))
    result = op.ScatterElements(_at_least_1d(x), index, source, axis=dim, reduction=reduction)
    return reshape(result, call.shape)


@rule("scatter")
def _scatter_values(
    call: Call, x: Value, dim: int, index: Value, source: Any, reduce: str = "none"
) -> Value:
    return _scatter(call, x, dim, index, source, reduce.replace("multiply", "mul"))


@rule("scatter_add")
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(call, x, dim, index, source, "add")


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    floating = call.dtype.is_floating_point
    if floating:
        low, high = -math.inf, math.inf
    elif call.result is torch.bool:
        low, high = 0, 1
    else:
        low, high = torch.iinfo(call.result).min, torch.iinfo(call.result).max
    kinds = {
        "sum": ("add", 0),
        "mean": ("add", 0),
        "prod": ("mul", 1),
        "amax": ("max", low),
        "amin": ("min", high),
    }
    reduction, neutral = kinds[reduce]

    def scatter(into: Value, values: Any, how: str) -> Value:
        return described(_scatter(call, into, dim, index, values, how), call.dtype, call.shape)

    if not include_self:
        x = scatter(x, neutral, "none")
    result = scatter(x, source, reduction)
    if reduce == "mean":
        if not floating:
            raise Unsupported("it has no scattered mean of integers")
        count = scatter(expand(call.scalar(int(include_self)), call.shape), 1, "add")
        return op.Div(result, op.Max(count, call.scalar(1)))
    if reduction in ("max", "min") and floating:
        lost = described(
            op.Where(op.IsNaN(source), source, call.scalar(0)), call.dtype, shape_of(source)
        )
        return op.Where(
            op.IsNaN(x), x, op.Add(result, scatter(expand(call.scalar(0), call.shape), lost, "add"))
        )
    return result


@rule("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    """Scatter single elements, whose positions the library's `index` picks from a numbering."""
    masks = [i for i in indices if i is not None and dtype_of(i) is torch.bool]
    given = [i for i in indices if i is not None]
    if len(masks) == len(given) == 1 and math.prod(shape_of(values)) == 1:
        before = next(dim for dim, index in enumerate(indices) if index is not None)
        after = len(call.shape) - before - len(shape_of(masks[0]))
        value = reshape(values, [])
        mask = reshape(masks[0], [*shape_of(masks[0]), *[1] * after])
        return op.Where(mask, op.Add(x, value) if accumulate else value, x)
    if any(0 in shape_of(index) for index in given):
        return x
    size = math.prod(call.shape)
    numbering = described(op.Range(ints(0), ints(size), ints(1)), torch.int64, [size])
    named = {"self": reshape(numbering, call.shape), "indices": _positions(indices)}
    places = library.call(call, torch.ops.aten.index.Tensor, named)
    flat = ints([-1])
    updates = op.Reshape(op.Expand(values, op.Shape(places)), flat)
    reduction = "add" if accumulate else "none"
    result = op.ScatterElements(
        reshape(x, [size]), op.Reshape(places, flat), updates, reduction=reduction
    )
    return reshape(result, call.shape)


def _positions(indices: Sequence[Value | None]) -> list[Value | None]:
    """Replace each mask by the coordinates of its true elements."""
    positions: list[Value | None] = []
    for index in indices:
        if index is None or dtype_of(index) is not torch.bool:
            positions.append(index)
            continue
        found = op.NonZero(index)
        rows = (op.Gather(found, ints(dim)) for dim in range(len(shape_of(index))))
        positions += [described(row, torch.int64, [None]) for row in rows]  # type: ignore[list-item]
    return positions


@rule("one_hot")
def _one_hot(call: Call, x: Value, _: int) -> Value:
    return op.Equal(reshape(x, [*shape_of(x), 1]), constant(torch.arange(call.shape[-1])))


@rule("take")
def _take(call: Call, x: Value, index: Value) -> Value:
    return op.Gather(reshape(x, [math.prod(shape_of(x))]), index)


def _along(call: Call, x: Value, dim: int, index: Value, source: Value, accumulate: bool) -> Value:
    indices = [None] * (dim % max(len(call.shape), 1)) + [_at_least_1d(index)]
    whole = dataclasses.replace(call, shape=call.shape or (1,))
    return reshape(_index_put(whole, _at_least_1d(x), indices, source, accumulate), call.shape)


@rule("index_copy")
def _index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _along(call, x, dim, index, source, False)


@rule("index_fill")
def _index_fill(call: Call, x: Value, dim: int, index: Value, value: Any) -> Value:
    source = call.scalar(value) if isinstance(value, int | float) else cast(value, call.dtype)
    return _along(call, x, dim, index, source, False)


@rule("index_add")
def _index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: float) -> Value:
    scaled = described(op.Mul(source, call.scalar(alpha)), call.dtype, shape_of(source))
    return _along(call, x, dim, index, scaled, True)
