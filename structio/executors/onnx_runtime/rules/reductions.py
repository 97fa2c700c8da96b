"""Rules for reductions and sorting. The runtime's comparisons skip NaN, where eager's keep it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime.rules.elementwise import larger, smaller
from structio.executors.onnx_runtime.rules.layout import sliced
from structio.executors.onnx_runtime.values import (
    Call,
    Unsupported,
    Value,
    cast,
    described,
    dtype_of,
    ints,
    like,
    op,
    reshape,
    rule,
    shape_of,
)

Dims = Sequence[int] | int | None
#: Longer sums are taken in float64. Up to here, the relative error stays near 1e-5.
_LONGEST_SUM = 1024


def _axes(x: Value, dims: Dims) -> list[int]:
    rank = len(shape_of(x))
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in listed) if rank else []


def _reduce(operator: Any, x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    if not axes:
        return x
    return reshape(operator(x, ints(axes), keepdims=1), shape)


def _is_long(x: Value, axes: Sequence[int]) -> bool:
    return math.prod(shape_of(x)[axis] for axis in axes) > _LONGEST_SUM


def _add_up(operator: Any, x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    """Take a sum or a mean. The runtime adds in order, so that rounding errors pile up."""
    wide = cast(x, torch.float64) if _is_long(x, axes) else x
    return cast(_reduce(operator, wide, axes, shape), dtype_of(x))


def _square(x: Value) -> Value:
    return described(op.Mul(x, x), dtype_of(x), shape_of(x))


def _dims(arguments: Sequence[Any]) -> Dims:
    """Pick the dimensions from what follows the tensor. Overloads without them reduce all."""
    return arguments[0] if arguments and not isinstance(arguments[0], torch.dtype) else None


def _pairwise(combine: Any, x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    """Reduce by halves. The runtime's integer reductions saturate, or go through float64."""
    for axis in axes:
        while (length := shape_of(x)[axis]) > 1:
            half = length // 2
            left, right = sliced(x, axis, range(half)), sliced(x, axis, range(half, 2 * half))
            merged = combine(left, right)
            if length % 2:
                merged = op.Concat(merged, sliced(x, axis, range(length - 1, length)), axis=axis)
            sizes = [length - half if i == axis else n for i, n in enumerate(shape_of(x))]
            x = described(merged, dtype_of(x), sizes)
    return reshape(x, shape)


@rule("sum prims::sum")
def _sum(call: Call, x: Value, *rest: Any) -> Value:
    axes = _axes(x, _dims(rest))
    if call.dtype.is_floating_point:
        return _add_up(op.ReduceSum, x, axes, call.shape)
    for axis in axes:
        x = op.Slice(op.CumSum(x, ints(axis)), ints([-1]), ints([2**62]), ints([axis]))
    return reshape(x, call.shape)


@rule("prod prims::prod")
def _prod(call: Call, x: Value, *rest: Any) -> Value:
    return _pairwise(op.Mul, x, _axes(x, _dims(rest)), call.shape)


@rule("mean")
def mean(call: Call, x: Value, *rest: Any) -> Value:
    axes, shape = _axes(x, _dims(rest)), shape_of(x)
    if len(shape) == 4 and axes == [2, 3] and call.dtype is torch.float32 and not _is_long(x, axes):
        # This kernel takes the blocked layout in which the runtime convolves.
        return reshape(
            described(op.GlobalAveragePool(x), call.dtype, [*shape[:2], 1, 1]), call.shape
        )
    return _add_up(op.ReduceMean, x, axes, call.shape)


@rule("cumsum")
def _cumsum(call: Call, x: Value, dim: int, _: Any) -> Value:
    # Eager keeps the running total in float64.
    wide = cast(x, torch.float64) if call.dtype.is_floating_point else x
    return cast(op.CumSum(wide, ints(dim)), call.dtype) if call.shape else x


def _any(x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    return cast(_reduce(op.ReduceMax, cast(x, torch.int32), axes, shape), torch.bool)


def _truth_axes(x: Value, rest: Sequence[Any]) -> list[int]:
    # For these two alone, an empty list reduces nothing.
    return [] if rest and rest[0] in ([], ()) else _axes(x, _dims(rest))


@rule("any _is_any_true")
def _any_rule(call: Call, x: Value, *rest: Any) -> Value:
    return _any(cast(x, torch.bool), _truth_axes(x, rest), call.shape)


@rule("all _is_all_true")
def _all(call: Call, x: Value, *rest: Any) -> Value:
    return op.Not(_any(op.Not(cast(x, torch.bool)), _truth_axes(x, rest), call.shape))


def _extreme(largest: bool, x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    found = _reduce(op.ReduceMax if largest else op.ReduceMin, x, axes, shape)
    if not dtype_of(x).is_floating_point:
        return found
    return op.Where(_any(op.IsNaN(x), axes, shape), like(x, math.nan), found)


def _position(largest: bool, x: Value, dim: int | None, shape: Sequence[int]) -> Value:
    if dim is None or not shape_of(x):
        x, dim = reshape(x, [math.prod(shape_of(x))]), 0
    found = (op.ArgMax if largest else op.ArgMin)(x, axis=dim)
    if dtype_of(x).is_floating_point:
        lost = cast(op.IsNaN(x), torch.int32)
        any_lost = cast(op.ReduceMax(lost, ints([dim])), torch.bool)
        found = op.Where(any_lost, op.ArgMax(lost, axis=dim), found)
    return reshape(found, shape)


def _extremes(name: str, largest: bool) -> None:
    @rule(f"a{name} {name}.default prims::a{name}")
    def values(call: Call, x: Value, *rest: Any) -> Value:
        if call.dtype is torch.int64:
            pick = functools.partial(larger if largest else smaller, call)
            return _pairwise(pick, x, _axes(x, _dims(rest)), call.shape)
        return _extreme(largest, x, _axes(x, _dims(rest)), call.shape)

    @rule(f"arg{name}")
    def positions(call: Call, x: Value, dim: int | None, _: bool) -> Value:
        return _position(largest, x, dim, call.shape)

    @rule(f"{name}.dim")
    def both(call: Call, x: Value, dim: int, keepdim: bool) -> list[Value]:
        return [values(call, x, dim), positions(call, x, dim, keepdim)]


_extremes("max", True)
_extremes("min", False)


@rule("sort.stable")
def _sort(call: Call, x: Value, _: bool, dim: int, descending: bool) -> list[Value]:
    if not call.shape:
        return [x, ints(0)]

    def ordered(keys: Value) -> Value:
        return op.TopK(keys, ints([call.shape[dim]]), axis=dim, largest=int(descending))[1]

    if not call.dtype.is_floating_point:
        order = ordered(x)
    else:
        lost = op.IsNaN(x)
        order = ordered(op.Where(lost, like(x, 0), x))
        if call.form.careful:
            # NaN sorts above infinity: a second stable sort puts it there.
            keys = op.GatherElements(cast(lost, torch.int32), order, axis=dim)
            order = op.GatherElements(order, ordered(keys), axis=dim)
        else:
            call.suspect(_any(lost, _axes(x, None), ()))
    return [op.GatherElements(x, order, axis=dim), order]


@rule("prims::var")
def _variance(call: Call, x: Value, dims: Dims, correction: float | None, *_: Any) -> Value:
    axes = _axes(x, dims)
    count = math.prod(shape_of(x)[axis] for axis in axes)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
    centered = described(op.Sub(x, _add_up(op.ReduceMean, x, axes, kept)), call.dtype, shape_of(x))
    total = _add_up(op.ReduceSum, _square(centered), axes, call.shape)
    return op.Div(total, call.scalar(max(count - (1 if correction is None else correction), 0)))


@rule("linalg_vector_norm")
def _vector_norm(call: Call, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    if order != 2:
        raise Unsupported
    return op.Sqrt(_add_up(op.ReduceSum, _square(x), _axes(x, dims), call.shape))


def _count_below(call: Call, edges: Value, x: Value, right: bool) -> Value:
    """Count the sorted `edges` that come before each element. NaN comes after them all."""
    if math.prod(call.shape) * shape_of(edges)[-1] > 2**26:
        raise Unsupported("it would compare each value with each boundary, and they are too many")
    common = torch.promote_types(dtype_of(edges), dtype_of(x))
    rows = reshape(cast(edges, common), [*shape_of(edges)[:-1], 1, shape_of(edges)[-1]])
    points = reshape(cast(x, common), [*(call.shape or [1]), 1])
    before = op.Not((op.Greater if right else op.GreaterOrEqual)(rows, points))
    return reshape(op.ReduceSum(cast(before, torch.int32), ints([-1])), call.shape)


@rule("bucketize.Tensor")
def _bucketize(call: Call, x: Value, edges: Value, _: bool, right: bool) -> Value:
    return _count_below(call, edges, x, right)


@rule("searchsorted.Tensor")
def _searchsorted(call: Call, edges: Value, x: Value, *options: Any) -> Value:
    _, right, side, sorter = options
    if sorter is not None:
        raise Unsupported("it takes no sorter")
    return _count_below(call, edges, x, right or side == "right")


@rule("isin.Tensor_Tensor")
def _isin(call: Call, x: Value, pool: Value, _: bool, invert: bool) -> Value:
    common = torch.promote_types(dtype_of(pool), dtype_of(x))
    candidates = reshape(cast(pool, common), [math.prod(shape_of(pool))])
    same = op.Equal(reshape(cast(x, common), [*call.shape, 1]), candidates)
    found = _any(same, [len(call.shape)], call.shape)
    return op.Not(found) if invert else found


@rule("_cdist_forward")
def _distances(call: Call, a: Value, b: Value, order: float, _: Any) -> Value:
    if order not in (1, 2):
        raise Unsupported("it has only the distances with p of 1 and 2")
    gaps = op.Sub(op.Unsqueeze(a, ints([-2])), op.Unsqueeze(b, ints([-3])))
    total = op.ReduceSum(op.Abs(gaps) if order == 1 else op.Mul(gaps, gaps), ints([-1]), keepdims=0)
    return total if order == 1 else op.Sqrt(total)
