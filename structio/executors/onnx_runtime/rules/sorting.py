"""Rules for sorting, searching and counting. Eager sorts NaN above infinity."""

import functools
import math
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import Numeric, require_at_least
from structio.executors.onnx_runtime.rules.layout import expand, gathered, permuted, sliced
from structio.executors.onnx_runtime.rules.reductions import Axes, any_along
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import (
    Value,
    any_true,
    empty,
    ints,
    op,
    positions,
    scalar,
)


def _order(x: Value, dim: int, descending: bool, count: Numeric) -> Value:
    """Return the first indices of a stable sort, in which NaN is above infinity."""

    def ordered(keys: Value, count: Numeric) -> Value:
        node: Any = op.TopK(keys, [count], axis=dim, largest=int(descending)).output
        return Value(node.producer().outputs[1], torch.int64, x.resized(dim, count))

    if not x.dtype.is_floating_point:
        return ordered(x, count)
    lost = op.IsNaN(x)
    if x.dtype is not torch.float64:
        return ordered(op.Where(lost, math.inf, op.Min(x.to(torch.float64), 1e300)), count)
    order = ordered(op.Where(lost, 0, x), x.shape[dim])
    keys = op.GatherElements(lost.to(torch.int32), order, axis=dim)
    return op.GatherElements(order, ordered(keys, count), axis=dim)


@rule("sort.stable")
def _sort(call: OpCall, x: Value, stable: bool, dim: int, descending: bool) -> list[Value]:
    if not x.rank:
        return [x, ints(0)]
    if not stable:
        return _top(call, x, x.shape[dim], dim, descending, True)
    order = _order(x, dim, descending, x.shape[dim])
    return [op.GatherElements(x, order, axis=dim), order]


rule("sort.default")(lambda call, x, *rest: _sort(call, x, False, *rest))
rule("argsort.stable")(lambda *arguments: _sort(*arguments)[1])
rule("argsort.default")(lambda call, x, *rest: _sort(call, x, False, *rest)[1])


@rule("topk")
def _top(
    call: OpCall, x: Value, count: Numeric, dim: int, largest: bool, ordered: bool
) -> list[Value]:
    """Eager's order of equal values is arbitrary, so the indices get a flag that says if any tie.

    A file that uses the indices fails a check on that flag. The executor leaves this to torch.
    """
    if not call.standalone or not ordered or not x.rank:
        raise Unsupported("it would order the values otherwise than eager")
    require_at_least(0, count)
    numbers.require(x.shape[dim] >= count)
    order = _order(x, dim, largest, numbers.smaller(count + 1, x.shape[dim]))
    top = op.GatherElements(x, order, axis=dim).with_shape(order.shape)
    before, after = sliced(top, dim, 0, -1), sliced(top, dim, 1)
    same = op.Equal(before, after) | ~(op.Equal(before, before) | op.Equal(after, after))
    indices = op.Identity(sliced(order, dim, 0, count))
    indices.output.meta["tied"] = any_true(same)
    return [sliced(top, dim, 0, count), indices]


def _quantile(skips_nan: bool, call: OpCall, x: Value, q: Any, *rest: Any) -> Value:
    dim, keep, method = rest
    shape = Axes.of(call, x, dim)._replace(keep=keep).result_shape(x)
    q = q if isinstance(q, Value) else call.scalar(q)
    call.refuse(~((q >= 0) & (q <= 1)), "fractions outside [0, 1]")
    x, dim = (x.flatten(), 0) if dim is None or not x.rank else (x, dim % x.rank)
    require_at_least(1, *x.shape)
    rows = permuted(x, [*range(dim), *range(dim + 1, x.rank), dim])
    ordered, _ = _sort(call, rows, True, -1, False)
    lost = op.ReduceSum(op.IsNaN(rows).to(torch.int64), [-1]).with_shape(rows.resized(-1, 1))
    wide = torch.float64 if _has_wide_ranks() else call.dtype
    last = op.Sub(rows.shape[-1] - 1, lost if skips_nan else lost * 0).to(wide)
    ranks = op.Max(q.flatten().to(wide) * last, 0)
    # NaN is sorted last, and is the answer for a row that has any, unless it is skipped.
    ranks = ranks if skips_nan else op.Where(lost > 0, last, ranks)
    if rounding := {"lower": op.Floor, "higher": op.Ceil, "nearest": op.Round}.get(method):
        result = op.GatherElements(ordered, rounding(ranks).to(torch.int64), axis=-1)
    else:
        result = _between(ordered, ranks, method == "midpoint")
    result = result.with_shape(ranks.shape)
    return permuted(result, [x.rank - 1, *range(x.rank - 1)]).reshape([*q.shape, *shape])


def _between(ordered: Value, ranks: Value, halfway: bool) -> Value:
    below, above = op.Floor(ranks), op.Ceil(ranks)
    low, high = (op.GatherElements(ordered, n.to(torch.int64), axis=-1) for n in (below, above))
    # Eager starts from the nearer end, which decides the sign of an overflow.
    share, span = (scalar(0.5) if halfway else ranks - below).to(ordered.dtype), high - low
    return op.Where(share < 0.5, low + span * share, high + span * (share - 1))


def _has_wide_ranks() -> bool:
    """Whether this release of torch computes a quantile's rank in float64."""
    return bool(torch.arange(11, dtype=torch.float32).quantile(0.1, interpolation="higher") == 2)


rule("quantile")(functools.partial(_quantile, False))
rule("nanquantile")(functools.partial(_quantile, True))


@rule("unique_dim")
def _unique_slices(call: OpCall, x: Value, dim: int | None, *_: bool) -> list[Value]:
    call.refuse(~op.Equal(x, x), "NaN")
    x = x if x.dtype.is_floating_point else x.to(torch.int64)
    values: Any = op.Unique(x.flatten()) if dim is None else op.Unique(x.nonempty(), axis=dim)
    return [values, *(Value(each, torch.int64) for each in values.output.producer().outputs[2:])]


@rule("_unique2")
def _unique(call: OpCall, x: Value, ordered: bool, *wanted: bool) -> list[Value]:
    values, inverse, counts = _unique_slices(call, x, None)
    extras = zip((inverse.reshape(x.shape), counts), wanted, strict=True)
    return [values, *(extra if asked else empty([0], torch.int64) for extra, asked in extras)]


@rule("unique_consecutive")
def _runs(call: OpCall, x: Value, inverse: bool, counts: bool, dim: int | None) -> list[Value]:
    rows, axis = (x.flatten(), 0) if dim is None else (x.nonempty(), dim % x.rank)
    length = rows.shape[axis]
    at = positions(length)
    differs = ~op.Equal(rows, gathered(rows, axis, op.Max(at - 1, 0)))
    others = Axes([each for each in range(rows.rank) if each != axis], keep=False)
    is_first = others.reduce(op.ReduceMax, differs.to(torch.int32)).to(torch.bool) | (at < 1)
    starts = op.Compress(at, is_first).with_shape([None])
    ends = sliced(op.Concat(starts, [length], axis=0).with_shape([None]), 0, 1)
    places = op.CumSum(is_first.to(torch.int64), ints(0)) - 1
    extras = [places, op.Sub(ends, starts)]
    if dim is None:
        none = empty([0], torch.int64)
        extras = [places.reshape(x.shape) if inverse else none, extras[1] if counts else none]
    return [gathered(rows, axis, starts), *extras]


@rule("histc")
def _histogram(call: OpCall, x: Value, bins: Numeric, low: float, high: float) -> Value:
    if low >= high or call.result not in (torch.float32, torch.float64):
        raise Unsupported("it needs float32 or float64, and a min that is below the max")
    x, start, end = x.flatten(), call.scalar(low), call.scalar(high)
    inside = (x >= start) & (x <= end)
    places = op.Where(inside, (x - start) * bins / (end - start), 0).to(torch.int64)
    zeros = expand(ints(0), [bins])
    return op.ScatterElements(
        zeros, op.Min(places, bins - 1), inside.to(torch.int64), reduction="add"
    )


@rule("searchsorted.Tensor")
def _searchsorted(call: OpCall, edges: Value, x: Value, *options: Any) -> Value:
    """Count the sorted `edges` that come before each element. NaN comes after them all."""
    _, right, side, sorter = options
    if sorter is not None:
        raise Unsupported("it takes no sorter")
    pairs = math.prod(x.shape) * edges.shape[-1]
    if (numbers.low(pairs) if call.standalone else pairs) > 2**26:
        raise Unsupported("it would compare each value with each boundary, and they are too many")
    common = torch.promote_types(edges.dtype, x.dtype)
    edges = edges.to(common)
    call.refuse(~(sliced(edges, -1, 1) >= sliced(edges, -1, 0, -1)), "boundaries out of order")
    rows, points = edges.unsqueeze(-2), x.to(common).reshape([*(x.shape or [1]), 1])
    after = rows > points if right or side == "right" else rows >= points
    return op.ReduceSum((~after).to(torch.int32), [-1]).reshape(x.shape)


@rule("bucketize.Tensor")
def _bucketize(call: OpCall, x: Value, edges: Value, narrow: bool, right: bool) -> Value:
    return _searchsorted(call, edges, x, narrow, right, None, None)


@rule("isin.Tensor_Tensor")
def _isin(_: OpCall, x: Value, pool: Value, unique: bool, invert: bool) -> Value:
    common = torch.promote_types(pool.dtype, x.dtype)
    same = op.Equal(x.to(common).unsqueeze(-1), pool.to(common).flatten())
    found = any_along(same, Axes([x.rank], keep=False))
    return ~found if invert else found
