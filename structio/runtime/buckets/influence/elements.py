"""Rules for operations whose every result comes from one element of each operand."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from structio.runtime.buckets.influence.extents import Extents
from structio.runtime.buckets.influence.marks import (
    DIRTY,
    FREE,
    MASKED,
    Assumption,
    Limits,
    Marked,
    Operation,
    as_marked,
    marked_in,
    unwrap,
)

#: For each operation, the value with which one operand decides the result, whatever the other is.
_DECIDING = {"mul": 0, "bitwise_and": 0, "logical_and": 0, "logical_or": 1, "bitwise_or": 1}
#: For a comparison of positions with lengths, whether it includes the position at the length.
_INCLUSIVE = {"lt": False, "ge": False, "le": True, "gt": True}
_INDEX_PARAMETERS = ("index", "indices")
#: The operations that read or write at the positions that a tensor names.
INDEXING = frozenset(
    """embedding gather index index_add index_copy index_fill index_put index_select scatter
    scatter_add scatter_reduce take_along_dim""".split()
)
#: The operations whose rules may assume that an index or a length stops short of the padding.
TAKING_POSITIONS = INDEXING.union(_INCLUSIVE)


def _joined(operands: list[Marked]) -> Tensor:
    return functools.reduce(operator.or_, (o.codes for o in operands if o.marks is not None))


def _without_free(marks: Tensor, where: Tensor) -> Tensor:
    """Take the `FREE` mark off some elements."""
    return torch.where(where, marks & DIRTY, marks)


def pointwise(operation: Operation) -> Tensor:
    name, result = operation.name, operation.results[0]
    marks = _joined(operation.operands)
    if not isinstance(result, Tensor):
        return marks
    marks = marks.expand(result.shape)
    pair = [as_marked(argument) for argument in operation.args[:2]]
    if name in _DECIDING and (name != "bitwise_or" or result.dtype is torch.bool):
        for operand in pair:
            decides = operand.always(lambda v: (v != 0) == bool(_DECIDING[name]))
            marks = _without_free(marks, decides)
    elif name == "div":
        marks = _without_free(marks, pair[0].always(lambda v: v == 0) & (result == 0))
    elif name in ("add", "sub") and result.is_floating_point():
        for operand in pair:
            if isinstance(operand.value, Tensor):
                marks = _filled(operation, operand, marks)
    elif name in _INCLUSIVE:
        marks = _against_lengths(operation, pair, marks)
    return marks


def _filled(operation: Operation, fill: Marked, marks: Tensor) -> Tensor:
    """Assume that padding to which a very negative fill is added stays very negative."""
    result = operation.results[0]
    hidden = fill.always(lambda v: v.abs() >= -MASKED) & (result <= MASKED / 2)
    hidden &= marks == DIRTY + FREE
    if (hidden & result.isfinite()).any():
        operation.notes.assumptions.append(Assumption(operation.node, None))
    return _without_free(marks, hidden)


def choice(operation: Operation) -> Tensor:
    """`where` and `masked_fill`: where no call changes the condition, only one side counts."""
    named = operation.named
    order = ("condition", "self", "other") if "condition" in named else ("mask", "value", "self")
    condition, *sides = (as_marked(named[parameter]) for parameter in order)
    chosen = torch.where(condition.value, sides[0].codes, sides[1].codes)
    either = sides[0].codes | sides[1].codes
    # What takes the place of padding is padding too.
    return torch.where(condition.free, either, chosen) | condition.codes | either & DIRTY


def _against_lengths(operation: Operation, pair: list[Marked], marks: Tensor) -> Tensor:
    """`arange(size) < lengths` masks the padding, so long as no length is past the call's size."""
    limits = operation.notes.limits
    for parameter, (places, lengths) in (("other", pair), ("self", pair[::-1])):
        if places.marks is not None or not isinstance(places.value, Tensor):
            continue
        size = int(places.value.max()) + 1 if places.value.numel() else 0
        if size not in limits or not lengths.free.any() or not _is_integer(lengths.value):
            continue
        inclusive = _INCLUSIVE[operation.name] == (parameter == "other")
        is_broken = functools.partial(_is_too_long, size, inclusive)
        if not is_broken(lengths, limits):
            operation.notes.assumptions.append(Assumption(operation.source(parameter), is_broken))
            return torch.where(places.value >= limits[size], DIRTY, marks)
    return marks


def _is_too_long(size: int, inclusive: bool, lengths: Marked, limits: Limits) -> bool:
    longest = limits.get(size, size) - int(inclusive)
    return bool((~lengths.dirty & (lengths.value > longest)).any())


def _is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def like(operation: Operation) -> Tensor:
    """`ones_like` and similar operations have padding where their argument does."""
    return operation.operands[0].codes & DIRTY


def movement(operation: Operation) -> Tensor | None:
    """Elements are only moved, so the same operation moves their marks."""
    named = operation.named
    if named.get("accumulate") or "reduce" in named or isinstance(named.get("dtype"), torch.dtype):
        return None
    indices = marked_in([named.get(name) for name in _INDEX_PARAMETERS])

    def codes(operand: Marked) -> object:
        return operand.codes if isinstance(operand.value, Tensor) else operand.value

    def argument(name: str, value: object) -> object:
        if name == "value" and not isinstance(value, Marked):
            return 0
        return unwrap(value) if name in _INDEX_PARAMETERS else unwrap(value, codes)

    marks: Tensor = operation.op(**{name: argument(name, value) for name, value in named.items()})
    if operation.name in ("index", "index_put") and _counts_from_padded_end(named):
        return marks | DIRTY + FREE
    if all(index.marks is None for index in indices):
        return marks
    if operation.name not in ("embedding", "gather", "index", "index_select"):
        # A write through the caller's indices may land anywhere.
        anywhere = any((index.codes == DIRTY + FREE).any() for index in indices)
        return marks | (DIRTY + FREE if anywhere else FREE)
    if any(index.value.dtype is torch.bool for index in indices):
        picks = (index.dirty & ~index.always(torch.logical_not) for index in indices)
        if any(picked.any() for picked in picks):
            operation.notes.decided_by_padding.append(operation.node)
        return marks | FREE
    return marks | _spread_over_result(operation, indices)


def _counts_from_padded_end(named: dict[str, Any]) -> bool:
    indices = ((dim, index) for dim, index in enumerate(named["indices"]) if index is not None)
    return any(
        (~index.dirty & (index.value < 0)).any() and named["self"].is_padded(dim)
        for dim, index in indices
    )


def _spread_over_result(operation: Operation, indices: list[Marked]) -> Tensor:
    """Give each element that was looked up the marks of the indices that chose it."""
    named = operation.named
    codes = functools.reduce(operator.or_, (index.codes for index in indices))
    if operation.name == "embedding":
        return codes.unsqueeze(-1)
    source: Marked = named["self"]
    if operation.name != "index":
        dim = named["dim"] % max(source.value.dim(), 1)
        after = source.value.dim() - dim - 1
        return codes if operation.name == "gather" else codes.reshape(-1, *[1] * max(after, 0))
    dims = [dim for dim, index in enumerate(named["indices"]) if index is not None]
    # torch decides where the indexed dimensions go, so have it look the marks up in a table.
    shape = [-1 if dim == dims[0] else 1 for dim in range(source.value.dim())]
    places = torch.arange(codes.numel(), device=codes.device).view(codes.shape)
    lookup = [None if index is None else torch.zeros_like(places) for index in named["indices"]]
    lookup[dims[0]] = places
    spread: Tensor = operation.op(codes.reshape(shape), lookup)
    return spread


def scattered_to_by_padding(operation: Operation) -> Tensor:
    """Mark where padded indices send a value that has no marks of its own to take along."""
    named = operation.named
    index, source = named["index"], as_marked(named.get("src"))
    hits = torch.zeros_like(named["self"].value, dtype=torch.long)
    if source.marks is None:
        hits.scatter_add_(named["dim"], index.value, index.dirty.long())
    return (hits > 0).to(torch.uint8) * DIRTY


def range_assumptions(operation: Operation, extents: Extents | None) -> Iterator[Assumption]:
    """A negative index counts from the padded end, and one that is too large finds padding."""
    named, limits = operation.named, operation.notes.limits
    parameter = "weight" if operation.name == "embedding" else "self"
    source, name = named[parameter], "index" if "index" in named else "indices"
    found = [(named.get("dim") or 0, named[name], operation.source(name))]
    if isinstance(named[name], Sequence):
        found = list(zip(range(len(named[name])), named[name], operation.source(name), strict=True))
    for dim, index, node in found if source.value.dim() else ():
        if index is None or index.value.dtype is torch.bool or not index.free.any():
            continue
        size = real = source.value.shape[dim]
        if extents:  # They also know of a table that is cut to the length, which has no marks.
            real = extents.pairs(operation.source(parameter))[dim][0]
        elif source.is_padded(dim):
            clean = (~source.dirty).sum(dim)
            real = int(clean[clean > 0].min())
        if real < size:
            # A dimension that was cut or joined to another still has the padding of its bucket.
            buckets = [b for b, own in limits.items() if b == size or b - own == size - real]
            is_broken = functools.partial(_is_out_of_range, size, buckets)
            yield Assumption(node, is_broken if buckets else None)


def _is_out_of_range(size: int, buckets: Sequence[int], index: Marked, limits: Limits) -> bool:
    end = size - max(bucket - limits.get(bucket, bucket) for bucket in buckets)
    return bool((~index.dirty & ((index.value < 0) | (index.value >= end))).any())
