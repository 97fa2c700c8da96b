"""Rules for reductions and sorting. The runtime's comparisons skip NaN, where eager's keep it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric
from structio.executors.onnx_runtime.rules.layout import flat, sliced
from structio.executors.onnx_runtime.values import (
    Shape,
    Site,
    Unsupported,
    Value,
    cast,
    described,
    dtype_of,
    ints,
    is_fixed,
    like,
    op,
    replaced,
    require_elements,
    reshape,
    rule,
    scalar,
    shape_of,
    unsqueeze,
)

Dims = Sequence[int] | int | None
#: The runtime adds in order, so that rounding errors pile up. Longer sums than these are taken in
#: float64: along the last axes, where it keeps several totals, along others, and over an image.
_LONGEST_ROW, _LONGEST_COLUMN, _LARGEST_IMAGE = 8192, 1024, 65536


def _axes(x: Value, dims: Dims) -> list[int]:
    rank = len(shape_of(x))
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in listed) if rank else []


def _reduced(x: Value, axes: Sequence[int], like: Shape) -> list[Numeric]:
    """Return the shape of a reduction, which keeps the dimensions if a result `like` this does."""
    shape, keep = shape_of(x), len(like) == len(shape_of(x))
    return [1 if axis in axes else n for axis, n in enumerate(shape) if keep or axis not in axes]


def _reduce(operator: Any, x: Value, axes: Sequence[int], like: Shape) -> Value:
    if not axes:
        return x
    result = operator(x, ints(axes), keepdims=int(len(like) == len(shape_of(x))))
    return described(result, dtype_of(x), _reduced(x, axes, like))


def _sizes(x: Value, axes: Sequence[int]) -> list[Numeric]:
    return [shape_of(x)[axis] for axis in axes]


def _add_up(operator: Any, x: Value, axes: Sequence[int], like: Shape) -> Value:
    """Take a sum or a mean."""
    count = math.prod(_sizes(x, axes))
    last = min(axes, default=0) + len(axes) == len(shape_of(x))
    short = is_fixed([count]) and count <= (_LONGEST_ROW if last else _LONGEST_COLUMN)
    return cast(_reduce(operator, x if short else cast(x, torch.float64), axes, like), dtype_of(x))


def _square(x: Value) -> Value:
    return described(op.Mul(x, x), dtype_of(x), shape_of(x))


def _dims(arguments: Sequence[Any]) -> Dims:
    """Pick the dimensions from what follows the tensor. Overloads without them reduce all."""
    return arguments[0] if arguments and not isinstance(arguments[0], torch.dtype) else None


@rule("sum prims::sum")
def _sum(call: Site, x: Value, *rest: Any) -> Value:
    return total(x, _axes(x, _dims(rest)), call.shape)


def total(x: Value, axes: Sequence[int], like: Shape) -> Value:
    if dtype_of(x).is_floating_point:
        return _add_up(op.ReduceSum, x, axes, like)
    # The runtime's integer reductions saturate, or go through float64.
    require_elements(_sizes(x, axes))
    for axis in axes:
        x = sliced(described(op.CumSum(x, ints(axis)), dtype_of(x), shape_of(x)), axis, -1)
    return reshape(x, _reduced(x, axes, like))


@rule("count_nonzero")
def _count_nonzero(call: Site, x: Value, dims: Dims) -> Value:
    return total(cast(cast(x, torch.bool), torch.int64), _axes(x, dims), call.shape)


@rule("prod prims::prod")
def _prod(call: Site, x: Value, *rest: Any) -> Value:
    axes = _axes(x, _dims(rest))
    if call.dtype.is_floating_point:
        return _reduce(op.ReduceProd, x, axes, call.shape)
    shape = _reduced(x, axes, call.shape)
    for axis in axes:
        while (length := shape_of(x)[axis]) > 1:
            half = length // 2
            merged = op.Mul(sliced(x, axis, 0, half), sliced(x, axis, half, 2 * half))
            if length % 2:
                merged = op.Concat(merged, sliced(x, axis, -1), axis=axis)
            x = described(merged, dtype_of(x), replaced(shape_of(x), axis, length - half))
    return reshape(x, shape)


@rule("mean")
def mean(call: Site, x: Value, *rest: Any) -> Value:
    axes, shape = _axes(x, _dims(rest)), shape_of(x)
    require_elements(_sizes(x, axes))
    if len(shape) == 4 and axes == [2, 3] and call.dtype is torch.float32:
        large = shape[2] * shape[3] > _LARGEST_IMAGE
        unsure = isinstance(large, numbers.Number) and not call.form.careful
        if unsure:
            call.suspect(scalar(large))
        if unsure or large is False:
            # This kernel takes the blocked layout in which the runtime convolves.
            pooled = described(op.GlobalAveragePool(x), call.dtype, [*shape[:2], 1, 1])
            return reshape(pooled, _reduced(x, axes, call.shape))
    return _add_up(op.ReduceMean, x, axes, call.shape)


@rule("cumsum")
def _cumsum(call: Site, x: Value, dim: int, _: Any) -> Value:
    # Eager keeps the running total in float64.
    wide = cast(x, torch.float64) if call.dtype.is_floating_point else x
    return cast(op.CumSum(wide, ints(dim)), call.dtype) if call.shape else x


def _any(x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    found = _reduce(op.ReduceMax, cast(x, torch.int32), axes, shape)
    return described(op.Greater(found, like(found, 0)), torch.bool, shape_of(found))


def _test(operator: Any, x: Value) -> Value:
    return described(operator(x), torch.bool, shape_of(x))


def _truth_axes(x: Value, rest: Sequence[Any]) -> list[int]:
    # For these two alone, an empty list reduces nothing.
    return [] if rest and rest[0] in ([], ()) else _axes(x, _dims(rest))


@rule("any _is_any_true")
def _any_rule(call: Site, x: Value, *rest: Any) -> Value:
    return _any(cast(x, torch.bool), _truth_axes(x, rest), call.shape)


@rule("all _is_all_true")
def _all(call: Site, x: Value, *rest: Any) -> Value:
    return _test(op.Not, _any(_test(op.Not, cast(x, torch.bool)), _truth_axes(x, rest), call.shape))


def _extreme(largest: bool, x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    require_elements(_sizes(x, axes))
    if dtype_of(x) is torch.int64:
        # Some releases' ReduceMax and ReduceMin misjudge values that need more than 31 bits.
        sizes = _reduced(x, axes, shape)
        for axis in axes:
            x = op.GatherElements(x, (op.ArgMax if largest else op.ArgMin)(x, axis=axis), axis=axis)
        return reshape(x, sizes)
    found = _reduce(op.ReduceMax if largest else op.ReduceMin, x, axes, shape)
    if not dtype_of(x).is_floating_point:
        return found
    return op.Where(_any(_test(op.IsNaN, x), axes, shape), like(x, math.nan), found)


def _position(largest: bool, x: Value, dim: int | None, shape: Sequence[int]) -> Value:
    if dim is None or not shape_of(x):
        x, dim, sizes = flat(x), 0, [1] * len(shape)
    else:
        sizes = _reduced(x, _axes(x, dim), shape)
    require_elements([shape_of(x)[dim]])
    found = (op.ArgMax if largest else op.ArgMin)(x, axis=dim)
    if dtype_of(x).is_floating_point:
        lost = cast(op.IsNaN(x), torch.int32)
        any_lost = cast(op.ReduceMax(lost, ints([dim])), torch.bool)
        found = op.Where(any_lost, op.ArgMax(lost, axis=dim), found)
    return reshape(found, sizes)


def _extremes(name: str, largest: bool) -> None:
    @rule(f"a{name} {name}.default prims::a{name}")
    def values(call: Site, x: Value, *rest: Any) -> Value:
        return _extreme(largest, x, _axes(x, _dims(rest)), call.shape)

    @rule(f"arg{name}")
    def positions(call: Site, x: Value, dim: int | None, _: bool) -> Value:
        return _position(largest, x, dim, call.shape)

    @rule(f"{name}.dim")
    def both(call: Site, x: Value, dim: int, keepdim: bool) -> list[Value]:
        return [values(call, x, dim), positions(call, x, dim, keepdim)]


_extremes("max", True)
_extremes("min", False)


@rule("sort.stable")
def _sort(call: Site, x: Value, _: bool, dim: int, descending: bool) -> list[Value]:
    if not call.shape:
        return [x, ints(0)]

    def ordered(keys: Value) -> Value:
        return op.TopK(keys, ints([shape_of(x)[dim]]), axis=dim, largest=int(descending))[1]

    if not dtype_of(x).is_floating_point:
        order = ordered(x)
    else:
        lost = _test(op.IsNaN, x)
        order = ordered(op.Where(lost, like(x, 0), x))
        if call.form.careful:
            # NaN sorts above infinity: a second stable sort puts it there.
            keys = op.GatherElements(cast(lost, torch.int32), order, axis=dim)
            order = op.GatherElements(order, ordered(keys), axis=dim)
        else:
            call.suspect(_any(lost, _axes(x, None), ()))
    return [op.GatherElements(x, order, axis=dim), order]


rule("argsort.stable")(lambda *arguments: _sort(*arguments)[1])


@rule("prims::var")
def _variance(call: Site, x: Value, dims: Dims, correction: float | None, *_: Any) -> Value:
    axes = _axes(x, dims)
    count, kept = math.prod(_sizes(x, axes)), shape_of(x)
    centered = described(op.Sub(x, _add_up(op.ReduceMean, x, axes, kept)), call.dtype, shape_of(x))
    squares = _add_up(op.ReduceSum, _square(centered), axes, call.shape)
    return op.Div(
        squares, call.scalar(numbers.larger(count - (1 if correction is None else correction), 0))
    )


def _spreads(overload: str, arguments: Callable[..., Any]) -> None:
    """Register `var` and `std`, whose `arguments` give the dimensions and the correction."""

    @rule(f"var.{overload}")
    def variance(call: Site, x: Value, *rest: Any) -> Value:
        return _variance(call, x, *arguments(*rest))

    rule(f"std.{overload}")(lambda *given: op.Sqrt(variance(*given)))


_spreads("correction", lambda dims, correction, _: (dims, correction))
_spreads("dim", lambda dims, unbiased, _: (dims, int(unbiased)))
_spreads("default", lambda unbiased: (None, int(unbiased)))


@rule("logsumexp")
def _log_sum_exp(call: Site, x: Value, dims: Dims, _: bool) -> Value:
    axes = _axes(x, dims)
    require_elements(_sizes(x, axes))
    top = _reduce(op.ReduceMax, x, axes, shape_of(x))
    top = op.Where(op.Less(op.Abs(top), like(x, math.inf)), top, like(x, 0))
    powers = described(op.Exp(op.Sub(x, top)), call.dtype, shape_of(x))
    result = op.Add(op.Log(_add_up(op.ReduceSum, powers, axes, shape_of(x))), top)
    return reshape(result, _reduced(x, axes, call.shape))


@rule("linalg_vector_norm norm.ScalarOpt_dim")
def _vector_norm(call: Site, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    if order == 1:
        return total(described(op.Abs(x), call.dtype, shape_of(x)), _axes(x, dims), call.shape)
    if order != 2:
        raise Unsupported
    return op.Sqrt(_add_up(op.ReduceSum, _square(x), _axes(x, dims), call.shape))


def _count_below(call: Site, edges: Value, x: Value, right: bool) -> Value:
    """Count the sorted `edges` that come before each element. NaN comes after them all."""
    if math.prod(shape_of(x)) * shape_of(edges)[-1] > 2**26:
        raise Unsupported("it would compare each value with each boundary, and they are too many")
    common = torch.promote_types(dtype_of(edges), dtype_of(x))
    rows = reshape(cast(edges, common), [*shape_of(edges)[:-1], 1, shape_of(edges)[-1]])
    points = reshape(cast(x, common), [*(call.shape or [1]), 1])
    before = op.Not((op.Greater if right else op.GreaterOrEqual)(rows, points))
    return reshape(op.ReduceSum(cast(before, torch.int32), ints([-1])), call.shape)


@rule("bucketize.Tensor")
def _bucketize(call: Site, x: Value, edges: Value, _: bool, right: bool) -> Value:
    return _count_below(call, edges, x, right)


@rule("searchsorted.Tensor")
def _searchsorted(call: Site, edges: Value, x: Value, *options: Any) -> Value:
    _, right, side, sorter = options
    if sorter is not None:
        raise Unsupported("it takes no sorter")
    return _count_below(call, edges, x, right or side == "right")


@rule("isin.Tensor_Tensor")
def _isin(call: Site, x: Value, pool: Value, _: bool, invert: bool) -> Value:
    common = torch.promote_types(dtype_of(pool), dtype_of(x))
    candidates = flat(cast(pool, common))
    same = op.Equal(unsqueeze(cast(x, common), -1), candidates)
    same = described(same, torch.bool, [*shape_of(x), *shape_of(candidates)])
    found = _any(same, [len(call.shape)], call.shape)
    return op.Not(found) if invert else found


@rule("_cdist_forward")
def _distances(call: Site, a: Value, b: Value, order: float, _: Any) -> Value:
    if order not in (1, 2):
        raise Unsupported("it has only the distances with p of 1 and 2")
    gaps = op.Sub(op.Unsqueeze(a, ints([-2])), op.Unsqueeze(b, ints([-3])))
    sums = op.ReduceSum(op.Abs(gaps) if order == 1 else op.Mul(gaps, gaps), ints([-1]), keepdims=0)
    return sums if order == 1 else op.Sqrt(sums)
