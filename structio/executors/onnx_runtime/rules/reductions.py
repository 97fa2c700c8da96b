"""Rules for reductions and sorting. The runtime's comparisons skip NaN, where eager's keep it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import Numeric, is_fixed, require_at_least
from structio.executors.onnx_runtime.rules.layout import (
    diagonal,
    expand,
    gathered,
    permuted,
    sliced,
    transpose,
)
from structio.executors.onnx_runtime.rules.table import RULES, OpCall, rule
from structio.executors.onnx_runtime.values import (
    Value,
    any_true,
    empty,
    ints,
    op,
    positions,
    scalar,
)

Dims = Sequence[int] | int | None
#: The runtime adds in order, so that rounding errors pile up. A sum of more terms than this is
#: taken in float64. The limits are for the last axes, for other axes, and for the mean of an image.
_LONGEST_ROW, _LONGEST_COLUMN, _LARGEST_IMAGE = 8192, 1024, 65536


class Axes(NamedTuple):
    """The axes that a reduction runs over, in order, and whether they stay with size 1."""

    dims: list[int]
    keep: bool

    @classmethod
    def of(cls, call: OpCall, x: Value, dims: Any = None, *_: Any) -> "Axes":
        """Read the arguments of a reduction. An overload that names no dimensions reduces all."""
        if isinstance(dims, int):
            dims = [dims]
        elif isinstance(dims, torch.dtype) or not dims:
            dims = range(x.rank)
        return cls(sorted(dim % x.rank for dim in dims if x.rank), len(call.shape) == x.rank)

    def sizes(self, x: Value) -> list[Numeric]:
        return [x.shape[dim] for dim in self.dims]

    def result_shape(self, x: Value) -> list[Numeric]:
        kept = ((dim, n) for dim, n in enumerate(x.shape) if self.keep or dim not in self.dims)
        return [1 if dim in self.dims else n for dim, n in kept]

    def reduce(self, operator: Callable[..., Value], x: Value) -> Value:
        if not self.dims:
            return x
        return operator(x, self.dims, keepdims=int(self.keep)).with_shape(self.result_shape(x))


def _add_up(operator: Callable[..., Value], x: Value, axes: Axes) -> Value:
    """Take a sum or a mean."""
    count = math.prod(axes.sizes(x))
    last = min(axes.dims, default=0) + len(axes.dims) == x.rank
    short = is_fixed([count]) and count <= (_LONGEST_ROW if last else _LONGEST_COLUMN)
    return axes.reduce(operator, x if short else x.to(torch.float64)).to(x.dtype)


def total(x: Value, axes: Axes) -> Value:
    if x.dtype.is_floating_point:
        return _add_up(op.ReduceSum, x, axes)
    # The runtime's integer reductions saturate, or go through float64.
    require_at_least(1, *axes.sizes(x))
    for dim in axes.dims:
        x = sliced(op.CumSum(x, ints(dim)), dim, -1)
    return x.reshape(axes.result_shape(x))


rule("sum prims::sum")(lambda call, x, *rest: total(x, Axes.of(call, x, *rest)))


@rule("prod prims::prod")
def _prod(call: OpCall, x: Value, *rest: Any) -> Value:
    axes = Axes.of(call, x, *rest)
    if call.dtype.is_floating_point:
        return axes.reduce(op.ReduceProd, x)
    for dim in axes.dims:
        while (length := x.shape[dim]) > 1:
            half = length // 2
            merged = sliced(x, dim, 0, half) * sliced(x, dim, half, 2 * half)
            if length % 2:
                merged = op.Concat(merged, sliced(x, dim, -1), axis=dim)
            x = merged.with_shape(x.resized(dim, length - half))
    return x.reshape(axes.result_shape(x))


def image_mean(x: Value) -> Value:
    """Average the last two of four axes in turn. That keeps the sums short, without float64."""
    # A small image is one row, since many short rows are slow.
    area = x.shape[2] * x.shape[3]
    sides = (
        numbers.choose(area > _LONGEST_ROW, *each)
        for each in zip(x.shape[2:], (1, area), strict=True)
    )
    rows = x.reshape([*x.shape[:2], *sides])
    return op.ReduceMean(op.ReduceMean(rows, [3]), [2, 3]).with_shape([*x.shape[:2], 1, 1])


@rule("mean")
def mean(call: OpCall, x: Value, *rest: Any) -> Value:
    axes = Axes.of(call, x, *rest)
    count = math.prod(axes.sizes(x))
    is_image = x.rank == 4 and axes.dims == [2, 3] and call.dtype is torch.float32
    if call.standalone and not is_image and numbers.low(count) < 1:
        return op.Div(total(x, axes), count)  # The runtime's mean of nothing is 0, and not NaN.
    require_at_least(1, *axes.sizes(x))
    if is_image:
        large = x.shape[2] * x.shape[3] > _LARGEST_IMAGE
        unsure = isinstance(large, numbers.Number) and not call.careful
        if unsure:
            call.retry_if(scalar(large))
        if unsure or large is False:
            # This kernel takes the blocked layout in which the runtime convolves.
            pooled = op.GlobalAveragePool(x).with_shape([*x.shape[:2], 1, 1])
            return pooled.reshape(axes.result_shape(x))
        if call.standalone:
            return image_mean(x).reshape(axes.result_shape(x))
    return _add_up(op.ReduceMean, x, axes)


rule("trace")(lambda call, x: total(diagonal(call, x, 0, 0, 1).to(call.dtype), Axes([0], False)))


@rule("diff")
def _diff(call: OpCall, x: Value, times: int, dim: int, *ends: Value | None) -> Value:
    if call.result is torch.bool or any(end and end.dtype is not x.dtype for end in ends):
        raise Unsupported
    if times and any(ends):
        parts = filter(None, (ends[0], x, ends[1]))
        x = op.Concat(*parts, axis=dim).with_shape(x.resized(dim, None))
    for _ in range(times):
        later = sliced(x, dim, 1)
        x = (later - sliced(x, dim, 0, -1)).with_shape(later.shape)
    return x


@rule("cumsum")
def _cumsum(call: OpCall, x: Value, dim: int, _: object) -> Value:
    # Eager keeps the running total in float64.
    wide = x.to(torch.float64) if call.dtype.is_floating_point else x
    return op.CumSum(wide, ints(dim)).to(call.dtype) if x.rank else x


@rule("logcumsumexp")
def _logcumsumexp(call: OpCall, x: Value, dim: int) -> Value:
    if not x.rank:
        return x
    require_at_least(1, x.shape[dim])
    x = x.to(torch.float64)
    peak = op.ReduceMax(op.Where(abs(x) < math.inf, x, -1e308), [dim % x.rank])
    sums = op.CumSum(op.Exp(x - peak), ints(dim))
    call.refuse((sums < 1e-305) & (x > -math.inf), "first values over 700 below the largest")
    return op.Log(sums) + peak


def _any(x: Value, axes: Axes) -> Value:
    return axes.reduce(op.ReduceMax, x.to(torch.int32)) > 0


@rule("any _is_any_true")
def _any_true(call: OpCall, x: Value, dims: Dims = None, *_: Any) -> Value:
    # For `any` and `all` alone, an empty list reduces nothing.
    return _any(x.to(torch.bool), Axes([], True) if dims in ([], ()) else Axes.of(call, x, dims))


rule("all _is_all_true")(lambda call, x, *rest: ~_any_true(call, ~x.to(torch.bool), *rest))


def extreme(reduce: Callable[..., Value], x: Value, axes: Axes) -> Value:
    """Take the maximum or the minimum of floats. A sum of magnitudes is NaN only if one is."""
    return op.Where(op.IsNaN(axes.reduce(op.ReduceSum, abs(x))), math.nan, axes.reduce(reduce, x))


def _register_extreme(name: str, reduce: Callable[..., Value], find: Callable[..., Value]) -> None:
    @rule(f"a{name} {name}.default prims::a{name}")
    def value(call: OpCall, x: Value, *rest: Any) -> Value:
        axes = Axes.of(call, x, *rest)
        require_at_least(1, *axes.sizes(x))
        if x.dtype.is_floating_point:
            return extreme(reduce, x, axes)
        if x.dtype is not torch.int64:
            return axes.reduce(reduce, x)
        # Some releases' ReduceMax and ReduceMin misjudge values that need more than 31 bits.
        shape = axes.result_shape(x)
        for dim in axes.dims:
            x = op.GatherElements(x, find(x, axis=dim), axis=dim)
        return x.reshape(shape)

    @rule(f"arg{name}")
    def position(call: OpCall, x: Value, dim: int | None, _: bool) -> Value:
        shape = Axes.of(call, x, dim).result_shape(x)
        if dim is None or not x.rank:
            x, dim = x.flatten(), 0
        require_at_least(1, x.shape[dim])
        found = find(x, axis=dim)
        if x.dtype.is_floating_point:
            lost = op.IsNaN(x).to(torch.int32)
            any_lost = op.ReduceMax(lost, [dim]).to(torch.bool)
            found = op.Where(any_lost, op.ArgMax(lost, axis=dim), found)
        return found.reshape(shape)

    rule(f"{name}.dim")(lambda *arguments: [value(*arguments), position(*arguments)])


_register_extreme("max", op.ReduceMax, op.ArgMax)
_register_extreme("min", op.ReduceMin, op.ArgMin)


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
    if method != "linear":  # The others would depend on how eager rounds a rank.
        raise Unsupported("at sizes that vary, it interpolates quantiles only linearly")
    shape = Axes.of(call, x, dim)._replace(keep=keep).result_shape(x)
    q = q if isinstance(q, Value) else call.scalar(q)
    call.refuse(~((q >= 0) & (q <= 1)), "fractions outside [0, 1]")
    x, dim = (x.flatten(), 0) if dim is None or not x.rank else (x, dim % x.rank)
    require_at_least(1, *x.shape)
    rows = permuted(x, [*range(dim), *range(dim + 1, x.rank), dim])
    ordered, _ = _sort(call, rows, True, -1, False)
    lost = op.ReduceSum(op.IsNaN(rows).to(torch.int64), [-1]).with_shape(rows.resized(-1, 1))
    last = op.Sub(rows.shape[-1] - 1, lost if skips_nan else lost * 0).to(torch.float64)
    ranks = op.Max(q.flatten().to(torch.float64) * last, 0)
    # NaN is sorted last, and is the answer for a row that has any, unless it is skipped.
    ranks = ranks if skips_nan else op.Where(lost > 0, last, ranks)
    below, above = op.Floor(ranks), op.Ceil(ranks)
    low, high = (op.GatherElements(ordered, n.to(torch.int64), axis=-1) for n in (below, above))
    # Eager starts from the nearer end, which decides the sign of an overflow.
    share, span = (ranks - below).to(call.dtype), high - low
    result = op.Where(share < 0.5, low + span * share, high + span * (share - 1))
    result = result.with_shape(ranks.shape)
    return permuted(result, [x.rank - 1, *range(x.rank - 1)]).reshape([*q.shape, *shape])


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


@rule("prims::var var.correction")
def _variance(call: OpCall, x: Value, dims: Dims, correction: float | None, *_: Any) -> Value:
    axes = Axes.of(call, x, dims)
    centered = x - _add_up(op.ReduceMean, x, axes._replace(keep=True))
    freedom = math.prod(axes.sizes(x)) - (1 if correction is None else correction)
    return op.Div(_add_up(op.ReduceSum, centered * centered, axes), numbers.larger(freedom, 0))


rule("var.dim")(lambda call, x, dims, unbiased, _: _variance(call, x, dims, int(unbiased)))
rule("var.default")(lambda call, x, unbiased: _variance(call, x, None, int(unbiased)))
for _overload in ("correction", "dim", "default"):
    rule(f"std.{_overload}")(lambda *given, of=RULES[f"var.{_overload}"]: op.Sqrt(of(*given)))


@rule("linalg_vector_norm norm.ScalarOpt_dim")
def _vector_norm(call: OpCall, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    if order not in (1, 2):
        raise Unsupported
    axes = Axes.of(call, x, dims)
    return total(abs(x), axes) if order == 1 else op.Sqrt(total(x * x, axes))


@rule("linalg_norm linalg_matrix_norm")
def _any_norm(call: OpCall, x: Value, order: float | str | None, dims: Any, *_: Any) -> Value:
    axes = Axes.of(call, x, dims)
    if order in (None, "fro") or len(axes.dims) == 1:
        return _vector_norm(call, x, 2 if order is None or isinstance(order, str) else order, dims)
    if isinstance(order, str) or order is None or abs(order) not in (1, math.inf):
        raise Unsupported
    # These are the largest or the smallest sum of a column, or of a row.
    summed, compared = [dim % x.rank for dim in dims or (0, 1)][:: 1 if abs(order) == 1 else -1]
    require_at_least(1, x.shape[compared])
    sums = total(abs(x), Axes([summed], keep=True))
    found = extreme(op.ReduceMax if order > 0 else op.ReduceMin, sums, Axes([compared], keep=True))
    return found.reshape(axes.result_shape(x))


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
    found = _any(same, Axes([x.rank], keep=False))
    return ~found if invert else found


@rule("_cdist_forward")
def _distances(_: OpCall, a: Value, b: Value, order: float, mode: object) -> Value:
    if order not in (1, 2):
        raise Unsupported("it has only the distances with p of 1 and 2")
    numbers.require_equal(a.shape[-1:], b.shape[-1:])
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    sums = op.ReduceSum(abs(gaps) if order == 1 else gaps * gaps, [-1], keepdims=0)
    return sums if order == 1 else op.Sqrt(sums)


@rule("cdist")
def _many_distances(call: OpCall, a: Value, b: Value, order: float, mode: object) -> Value:
    """A product needs less memory than all the differences, and in float64 it hardly cancels."""
    if not call.standalone:
        raise Unsupported("torch's kernel needs less memory")
    if order != 2 or call.dtype is torch.float64:
        return _distances(call, a, b, order, mode)
    a, b = a.to(torch.float64), transpose(call, b.to(torch.float64), -2, -1)
    squares = op.ReduceSum(a * a, [-1]) + op.ReduceSum(b * b, [-2]) - op.MatMul(a, b) * 2
    return op.Sqrt(op.Max(squares, 0))
