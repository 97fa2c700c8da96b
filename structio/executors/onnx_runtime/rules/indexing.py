"""Rules for operations that take indices. `add_guards` has already held those to their range."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import (
    Numeric,
    broadcast,
    nonzero,
    require_at_least,
    require_equal,
)
from structio.executors.onnx_runtime.rules.elementwise import where
from structio.executors.onnx_runtime.rules.layout import (
    diagonal,
    expand,
    gathered,
    permuted,
    sliced,
)
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, ints, op, positions

Indices = Sequence[Value | None]

rule("embedding")(lambda call, weight, indices, *_: gathered(weight, 0, indices))


def _at_least_1d(x: Value) -> Value:
    return x.reshape(x.shape or [1])


@rule("index_select")
def _index_select(call: OpCall, x: Value, dim: int, index: Value) -> Value:
    result = gathered(_at_least_1d(x), dim, _at_least_1d(index))
    return result if call.shape else result.reshape([])


@rule("gather")
def _gather(call: OpCall, x: Value, dim: int, index: Value, _: bool) -> Value:
    result = op.GatherElements(_at_least_1d(x), _at_least_1d(index), axis=dim)
    return result.with_shape(index.shape or [1]).reshape(index.shape)


@rule("take_along_dim")
def _take_along(call: OpCall, x: Value, index: Value, dim: int | None) -> Value:
    if dim is None:
        x, index, dim = x.flatten(), index.flatten(), 0
    elif _wraps_indices():
        index = op.Mod(index, nonzero(x.shape[dim]))
    call.refuse((index < 0) | (index >= x.shape[dim]), "an index out of range")
    x = expand(x, broadcast(x.shape, index.resized(dim, 1)))
    index = expand(index, broadcast(index.shape, x.resized(dim, 1)))
    return _gather(call, x, dim, index, False)


def _wraps_indices() -> bool:
    """Whether this release of torch takes the indices of `take_along_dim` modulo the size."""
    try:
        torch.zeros(1).take_along_dim(torch.tensor([-2, 1]), 0)
    except (RuntimeError, IndexError):
        return False
    return True


@rule("one_hot")
def _one_hot(call: OpCall, x: Value, classes: Numeric) -> Value:
    require_at_least(1, classes)
    return op.Equal(x.unsqueeze(-1), positions(classes))


def _runs(ends: Value, length: Numeric) -> Value:
    """Return the number of the run that each position lies in, given where the runs end."""
    zeros, ones = expand(ints(0), [length + 1]), expand(ints(1), ends.shape)
    marks = op.ScatterElements(zeros, ends, ones, reduction="add")
    return sliced(op.CumSum(marks, ints(0)), 0, 0, length).with_shape([length])


@rule("repeat_interleave.Tensor")
def _repeated_positions(call: OpCall, counts: Value, size: Numeric) -> Value:
    counts = counts.to(torch.int64)
    call.refuse(counts < 0, "a negative count")
    ends = op.CumSum(op.Max(counts, 0), ints(0))
    length = op.ReduceMax(op.Concat(ends, [0], axis=0)).item()
    require_at_least(0, length)
    if size is not None:
        require_equal([length], [size])
    return _runs(ends, length)


@rule("repeat_interleave.self_Tensor")
def _repeat_by(call: OpCall, x: Value, counts: Value, dim: int | None, size: Numeric) -> Value:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    return gathered(x, dim, _repeated_positions(call, expand(counts, [x.shape[dim]]), size))


@rule("scatter")
def _scatter(
    call: OpCall, x: Value, dim: int, index: Value, source: Any, reduce: str = "none"
) -> Value:
    if 0 in index.shape:
        return x
    index = _at_least_1d(index)
    if not isinstance(source, Value):
        source = expand(call.scalar(source), index.shape)
    source = _at_least_1d(source)
    for axis, size in enumerate(index.shape):
        source = sliced(source, axis, 0, size)
    reduction = reduce.replace("multiply", "mul")
    result = op.ScatterElements(_at_least_1d(x), index, source, axis=dim, reduction=reduction)
    return result.reshape(x.shape)


rule("scatter_add")(functools.partial(_scatter, reduce="add"))


@rule("scatter_reduce")
def _scatter_reduce(
    call: OpCall, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool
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

    def scatter(into: Value, values: Value | float, how: str) -> Value:
        return _scatter(call, into, dim, index, values, how)

    if not include_self:
        x = scatter(x, neutral, "none")
    result = scatter(x, source, reduction)
    if reduce == "mean":
        if not floating:
            raise Unsupported("it has no scattered mean of integers")
        count = scatter(expand(call.scalar(int(include_self)), x.shape), 1, "add")
        return result / op.Max(count, 1)
    if reduction in ("max", "min") and floating:
        # The kernel passes over NaN, which a sum keeps.
        zeros = expand(call.scalar(0), x.shape)
        lost = scatter(zeros, op.Where(op.IsNaN(source), source, 0), "add")
        return op.Where(op.IsNaN(x), x, result + lost)
    return result


@rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _bags(call: OpCall, table: Value, index: Value, starts: Value, *rest: Any) -> list[Any]:
    """Only the first result is translated. The others serve for gradients."""
    _, mode, _, weights, has_end, *padding = rest
    if padding not in ([], [None], [-1]):
        raise Unsupported("it takes no padding_idx")
    (count,), (bags,) = index.shape, starts.shape
    ends = op.Concat(sliced(starts, 0, 1), [count], axis=0).with_shape([bags])
    require_at_least(1, bags)
    call.refuse(~op.Equal(sliced(starts, 0, 0, 1), 0) | (ends < starts), "offsets out of order")
    rows = gathered(table, 0, index)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    places, reduce = _runs(op.Min(op.Max(ends, 0), count), count), ("sum", "mean", "amax")[mode]
    if reduce == "amax":
        # Eager passes over NaN, except in the first row of a bag.
        later = positions(count) > gathered(starts, 0, op.Min(places, bags - 1))
        rows = op.Where(op.IsNaN(rows) & later.unsqueeze(1), -math.inf, rows)
    places = expand(places.unsqueeze(1), rows.shape)
    zeros = expand(call.scalar(0), [bags, table.shape[1]])
    result = _scatter_reduce(call, zeros, 0, places, rows, reduce, False)
    if has_end:
        call.refuse(sliced(starts, 0, -1) < count, "indices after the last offset")
        result = sliced(result, 0, 0, -1)
    return [result, None, None, None]


@rule("embedding_renorm")
def _renormalize(call: OpCall, table: Value, index: Value, limit: float, order: float) -> Value:
    if not 0 < order < math.inf:
        raise Unsupported("its norm must have a finite, positive order")
    index = index.flatten()
    rows = gathered(table, 0, index)
    norms = op.Pow(op.ReduceSum(op.Pow(abs(rows), order), [1]), 1 / order)
    rows = op.Where(norms > limit, rows * op.Div(limit, norms + 1e-7), rows).with_shape(rows.shape)
    return _along(call, table, 0, index, rows)


@rule("bincount")
def _bincount(call: OpCall, x: Value, weights: Value | None, least: Numeric) -> Value:
    x = x.to(torch.int64)
    call.refuse(x < 0, "a negative number")
    length = op.ReduceMax(op.Concat(x + 1, [least], axis=0)).item()
    require_at_least(0, length, least)
    require_equal((weights or x).shape, x.shape)
    if weights is not None:  # Eager's result for no numbers has another dtype.
        require_at_least(1, *x.shape)
    amounts = 1 if weights is None else weights.to(call.dtype)
    return _scatter(call, expand(call.scalar(0), [length]), 0, op.Max(x, 0), amounts, "add")


@rule("nonzero")
def _nonzero(call: OpCall, x: Value) -> Value:
    if not x.rank:
        raise Unsupported("it searches only tensors that have dimensions")
    return permuted(_coordinates(x), [1, 0])


def _coordinates(x: Value) -> Value:
    return op.NonZero(x.to(torch.bool)).with_shape([x.rank, None])


@rule("masked_select")
def _masked_select(call: OpCall, x: Value, mask: Value) -> Value:
    shape = broadcast(x.shape, mask.shape)
    return op.Compress(expand(x, shape).flatten(), expand(mask, shape).flatten())


def _by_dimension(x: Value, indices: Indices) -> dict[int, Value]:
    """Return the positions to take in each dimension. A mask stands for its true elements'."""
    found: dict[int, Value] = {}
    dim = 0
    for index in indices:
        if index is not None and index.dtype is torch.bool:
            require_equal(index.shape, x.shape[dim : dim + index.rank])
            places = _coordinates(index)
            found |= {dim + row: gathered(places, 0, ints(row)) for row in range(index.rank)}
            dim += index.rank
            continue
        if index is not None:
            found[dim] = index
        dim += 1
    return found


@rule("index _unsafe_index")
def _index(call: OpCall, x: Value, indices: Indices) -> Value:
    chosen = _by_dimension(x, indices)
    first = min(chosen)
    if len(chosen) == 1:
        return gathered(x, first, chosen[first])
    # Merge the indexed dimensions into one, which stays in place only if they are neighbours.
    others = [dim for dim in range(x.rank) if dim not in chosen]
    at = first if max(chosen) - first < len(chosen) else 0
    sizes = [x.shape[dim] for dim in others]
    sizes.insert(at, math.prod(x.shape[dim] for dim in chosen))
    merged = permuted(x, [*others[:at], *chosen, *others[at:]]).reshape(sizes)
    wrapped = {dim: op.Where(i < 0, i + x.shape[dim], i) for dim, i in chosen.items()}
    places = wrapped.pop(first)
    for dim, index in wrapped.items():
        places = places * x.shape[dim] + index
    return gathered(merged, at, places)


def _numbering(x: Value) -> Value:
    """Return each element's position in the flattened tensor."""
    return positions(math.prod(x.shape)).reshape(x.shape)


def _put(call: OpCall, x: Value, places: Value, values: Value, reduction: str) -> Value:
    """Write single elements, whose `places` have been picked from the tensor's `_numbering`."""
    extra = max(values.rank - places.rank, 0)
    updates = expand(values.reshape(values.shape[extra:]), places.shape).flatten()
    return _scatter(call, x.flatten(), 0, places.flatten(), updates, reduction).reshape(x.shape)


@rule("index_put _unsafe_index_put")
def _index_put(call: OpCall, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype is torch.bool and math.prod(values.shape) == 1:
        before, covered = indices.index(given[0]), given[0].shape
        require_equal(covered, x.shape[before : before + len(covered)])
        value = values.reshape([])
        mask = given[0].reshape([*covered, *[1] * (x.rank - before - len(covered))])
        return where(call, mask, x + value if accumulate else value, x).with_shape(x.shape)
    if any(0 in index.shape for index in given):
        return x
    places = _index(call, _numbering(x), indices)
    return _put(call, x, places, values, "add" if accumulate else "none")


def _clamped(x: Value, indices: Indices) -> Indices:
    """Keep negative indices, as eager's kernels do. torch's decomposition would make them 0."""
    require_at_least(1, *x.shape)
    pairs = zip(indices, x.shape, strict=False)
    return [index and op.Clip(index, -size, size - 1) for index, size in pairs]


@rule("_unsafe_masked_index")
def _masked_index(call: OpCall, x: Value, mask: Value, indices: Indices, fill: Numeric) -> Value:
    return where(call, mask, _index(call, x, _clamped(x, indices)), call.scalar(fill))


@rule("_unsafe_masked_index_put_accumulate")
def _masked_add(call: OpCall, x: Value, mask: Value, indices: Indices, values: Value) -> Value:
    return _index_put(call, x, _clamped(x, indices), op.Where(mask, values, 0), True)


@rule("diagonal_scatter")
def _diagonal_scatter(call: OpCall, x: Value, source: Value, *which: int) -> Value:
    places = diagonal(call, _numbering(x), *which)
    require_equal(source.shape, places.shape)
    return _put(call, x, places, source.to(call.dtype), "none")


@rule("index_copy")
def _along(
    call: OpCall, x: Value, dim: int, index: Value, source: Value, reduction: str = "none"
) -> Value:
    """Scatter whole slices of `source`, or its one value, along a dimension."""
    whole, (count,) = _at_least_1d(x), _at_least_1d(index).shape
    shape = whole.resized(dim, count)
    if source.rank:
        require_equal(source.shape, shape)
    line = [count if axis == dim % whole.rank else 1 for axis in range(whole.rank)]
    spread = expand(index.reshape(line), shape)
    return _scatter(call, whole, dim, spread, expand(source, shape), reduction).reshape(x.shape)


@rule("index_add")
def _index_add(call: OpCall, x: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    return _along(call, x, dim, index, source if alpha == 1 else source * call.scalar(alpha), "add")
