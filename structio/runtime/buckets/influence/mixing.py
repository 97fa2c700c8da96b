"""Rules for operations that combine many elements. Padding is harmless there only if neutral."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from structio.program import spec_of
from structio.program.dependence import name_of
from structio.program.operators import DISJOINT_VIEWS
from structio.program.passes.rows import sources_of_rows
from structio.runtime.buckets.influence.fills import outweighed
from structio.runtime.buckets.influence.marks import (
    MASKED,
    Assumption,
    Marked,
    Operation,
    as_marked,
    coded,
    marked_in,
    unwrap,
)

#: For each operation, the value that leaves its result as it is.
_NEUTRAL = {
    **dict.fromkeys("sum nansum any count_nonzero cumsum norm linalg_vector_norm".split(), 0),
    **dict.fromkeys("index_add scatter_add index_put".split(), 0),
    **dict.fromkeys("prod all cumprod".split(), 1),
}
_HIGHEST = frozenset("max amax argmax cummax logsumexp logcumsumexp".split())
_LOWEST = frozenset("min amin argmin cummin".split())
_NEVER_NEGATIVE = frozenset("abs exp relu sigmoid softmax _softmax sqrt square sym_size".split())
_SORTING = frozenset("sort argsort topk".split())
#: For each operation, the dimensions of its first operand by whose sizes it finds positions.
_SIZED_DIMS = {
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), slice(2, None)),
    "max_pool2d_with_indices": slice(-1, None),
    "max_pool3d_with_indices": slice(-2, None),
    "take": slice(None),
}
_INDEX_PARAMETERS = ("index", "indices", "offsets")


def _neutral(operation: Operation, operand: Marked) -> Tensor:
    """Return the elements that this operation's result does not notice, on any call."""
    name, named, value = operation.name, operation.named, operand.value
    if name in _NEUTRAL and (named.get("ord") or named.get("p") or 0) >= 0:
        unit = _NEUTRAL[name]
        return operand.always(lambda v: v != 0 if name == "all" else v == unit)
    keeps_highest = (
        name in _HIGHEST or "max_pool" in name or named.get("descending", named.get("largest"))
    )
    if not (keeps_highest or name in _LOWEST | _SORTING) or value.is_complex():
        return torch.zeros_like(operand.free)
    if value.dtype is torch.bool:
        return operand.always(lambda v: v != bool(keeps_highest))
    source = operation.node.args[0]
    assert isinstance(source, fx.Node)
    if keeps_highest and "logsumexp" not in name and _never_negative(source):
        return operand.always(lambda v: v <= 0)
    if not value.is_floating_point():
        info = torch.iinfo(value.dtype)
        return operand.always(lambda v: v == (info.min if keeps_highest else info.max))
    sign = 1 if keeps_highest else -1
    hidden = outweighed(operation, operand, _dims(value, named.get("dim")), sign)
    return hidden | operand.always(lambda v: v == -sign * math.inf)


def _never_negative(value: object) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float) and value >= 0
    name, args = name_of(value), value.args
    if name in _NEVER_NEGATIVE or getattr(spec_of(value), "dtype", None) is torch.bool:
        return True
    if name == "arange":
        return all(map(_never_negative, args))
    if name == "mul":
        return args[0] is args[1] or all(map(_never_negative, args))
    return (name == "_to_copy" or value.target in DISJOINT_VIEWS) and _never_negative(args[0])


def _mixed(operand: Marked, neutral: Tensor, reach: Callable[[Tensor], Tensor]) -> Tensor:
    """Mark a result. `reach` takes some of the operand's elements to those that they go into."""
    dirty = operand.dirty
    only_padding = reach(dirty) & ~reach(~dirty)
    return coded(reach(dirty & ~neutral) | only_padding, reach(operand.free))


def _dims(tensor: Tensor, dims: Any) -> tuple[int, ...]:
    """List the dimensions that an operation with this `dim` argument reduces."""
    return tuple([dims] if isinstance(dims, int) else unwrap(dims) or range(tensor.dim()))


def _any(marks: Tensor, dims: Any) -> Tensor:
    return marks.any(_dims(marks, dims), keepdim=True)


def reduction(operation: Operation) -> Tensor | None:
    operand, *others = operation.operands
    if any(isinstance(other.value, Tensor) for other in others):
        return None
    named = operation.named
    marks = _mixed(operand, _neutral(operation, operand), lambda m: _any(m, named.get("dim")))
    if operation.name not in _SORTING:
        return marks.reshape(operation.results[0].shape)
    uses_order = operation.name == "argsort" or any(u.args[1] for u in operation.node.users)
    if not (uses_order and operand.is_padded(named["dim"])):
        return marks
    # Padding that ties with a real element leaves the values as they are, but not their indices.
    if not operation.notes.exact:
        operation.notes.assumptions.append(Assumption(operation.node, None))
        return marks
    return marks | operand.dirty.gather(named["dim"], operation.results[-1])


def running(operation: Operation) -> Tensor:
    """`cumsum` and similar operations: each result depends on the elements up to it."""
    operand, dim = operation.operands[0], operation.named["dim"]
    marks = _mixed(operand, _neutral(operation, operand), lambda m: m.cumsum(dim) > 0)
    return marks | operand.dirty


def normalisation(operation: Operation) -> Tensor | None:
    """Each result depends on all the elements along the dimensions that are not kept apart."""
    operand, *others = operation.operands
    if any(other.marks is not None for other in others):
        return None
    dims = [d for d in range(operand.value.dim()) if sources_of_rows(operation.node, d) is None]
    return coded(_any(operand.dirty, dims), _any(operand.free, dims))


def softmax(operation: Operation) -> Tensor:
    scores, dim = operation.operands[0], operation.named["dim"]
    hidden = scores.always(lambda v: v == -math.inf) | outweighed(operation, scores, dim)
    dirty = _any(scores.dirty & ~hidden, dim) | scores.dirty
    return coded(dirty, _any(scores.free, dim) & ~hidden)


def attention(operation: Operation) -> Tensor:
    named = operation.named
    query, key, value = (named[name] for name in ("query", "key", "value"))
    rows, columns = query.value.shape[-2], key.value.shape[-2]
    seen = torch.ones(rows, columns, dtype=torch.bool, device=query.value.device)
    seen = seen.tril() if named["is_causal"] else seen
    mask = as_marked(named["attn_mask"])
    if mask.value is not None and mask.value.dtype is torch.bool:
        seen = seen & ~mask.always(torch.logical_not)
    elif mask.value is not None:
        seen = seen & ~mask.always(lambda v: v == -math.inf)

    def by_head(tensor: Tensor) -> Tensor:
        if not named["enable_gqa"]:
            return tensor
        return tensor.repeat_interleave(query.value.shape[-3] // tensor.shape[-3], -3)

    def by_column(marks: Callable[[Marked], Tensor]) -> Tensor:
        keys, values = (by_head(marks(operand).any(-1).unsqueeze(-2)) for operand in (key, value))
        return marks(mask) | keys | values

    dirty = by_column(lambda operand: operand.dirty)
    if mask.value is not None and mask.value.is_floating_point():
        filled = mask.always(lambda v: (v <= MASKED / 2) & v.isfinite())
        if (filled & dirty).any():
            scale = unwrap(named["scale"]) or query.value.shape[-1] ** -0.5
            scores = query.value @ by_head(key.value).mT * scale + mask.value
            scores = scores.masked_fill(~seen, -math.inf)
            seen = seen & ~outweighed(operation, Marked(scores, coded(dirty, ~filled)), -1)
    free = by_column(lambda operand: operand.free)
    return coded(
        _any(query.dirty, -1) | _any(seen & dirty, -1), _any(query.free, -1) | _any(seen & free, -1)
    )


def product(operation: Operation) -> Tensor | None:
    """Matrix products and convolutions, in which a factor that is always zero drops its term."""
    named = operation.named
    tensors = [n for n, v in named.items() if isinstance(v, Marked) and torch.is_tensor(v.value)]
    # What is added to the product is `self` in `addmm` and the like, and elsewhere a bias.
    added = "self" if "self" in tensors and len(tensors) == 3 else "bias"
    names = [name for name in tensors if name != added]
    left, right = (named[name] for name in names)
    extra = as_marked(named.get(added))
    if added == "bias" and extra.marks is not None and operation.name != "linear":
        return None
    if operation.name == "linear" and right.marks is None and right.value.dim() == 2:
        zero = left.always(lambda v: v == 0)
        return _mixed(left, zero, lambda m: _any(m, -1)) | extra.codes
    plain = unwrap(named) | {scale: 1 for scale in ("alpha", "beta") if scale in named}
    if added in tensors:
        plain[added] = torch.zeros_like(extra.value, dtype=torch.float32)

    def terms(first: Tensor, second: Tensor) -> Tensor:
        """Return the results that have a term whose two factors are among these elements."""
        if not (first.any() and second.any()):
            return torch.zeros((), dtype=torch.bool, device=first.device)
        # Counts of terms are whole numbers, whatever rounding the kernel adds.
        counts: Tensor = operation.op(**plain | {names[0]: first.float(), names[1]: second.float()})
        return counts > 0.5

    nonzero = [~operand.always(lambda v: v == 0) for operand in (left, right)]
    dirty = terms(left.dirty & nonzero[0], nonzero[1]) | terms(nonzero[0], right.dirty & nonzero[1])
    if left.dirty.any() or right.dirty.any():
        every = terms(torch.ones_like(nonzero[0]), torch.ones_like(nonzero[1]))
        dirty = dirty | (every & ~terms(~left.dirty, ~right.dirty))
    marks = coded(dirty, terms(left.free, nonzero[1]) | terms(nonzero[0], right.free))
    return marks | extra.codes if extra.marks is not None else marks


def counting(operation: Operation) -> Tensor:
    """`nonzero` and `masked_select` give more results for any padding that they do not skip."""
    selector = operation.operands[-1]
    selectable = ~selector.always(lambda v: v == 0)
    if (selector.dirty & selectable).any():
        operation.notes.decided_by_padding.append(operation.node)
    return coded((operation.operands[0].dirty & selectable).any(), torch.tensor(True))


def uses_padded_size(operation: Operation) -> bool:
    """Whether an operation counts positions, or places windows, by a size that padding changes."""
    name, operand = operation.name, operation.operands[0]
    if name in _SIZED_DIMS:
        dims = list(range(operand.value.dim()))[_SIZED_DIMS[name]]
    elif name in ("argmax", "argmin") and operation.named["dim"] is None:
        dims = [d for d in range(operand.value.dim()) if math.prod(operand.value.shape[:d]) > 1]
    elif "upsample" in name or "adaptive" in name:  # Only whole scale factors leave windows be.
        stretched = "adaptive" in name or operation.named.get("align_corners")
        sizes = enumerate(zip(operand.value.shape, operation.results[0].shape, strict=True))
        dims = [d for d, (old, new) in sizes if old != new and (stretched or new % old)]
    else:
        return False
    return any(map(operand.is_padded, dims))


def by_trial(operation: Operation) -> list[Tensor]:
    """Any other operation: give the marked elements other values, and see which results move."""
    trials = _Trials(operation)
    indices = marked_in([operation.named.get(name) for name in _INDEX_PARAMETERS])
    tensors = (x for x in operation.operands if isinstance(x.value, Tensor))
    data = [x for x in tensors if all(x is not index for index in indices)]
    neutral = {id(x): _neutral(operation, x) for x in data}

    def reach(chosen: Callable[[Marked], Tensor]) -> list[Tensor]:
        return trials.reach([(x, chosen(x)) for x in data])

    dirty = reach(lambda x: x.dirty & ~neutral[id(x)])
    if any((x.dirty & neutral[id(x)]).any() for x in data):
        # A result that comes from padding alone is padding, even if all of that is neutral.
        parts = zip(dirty, reach(lambda x: x.dirty), reach(lambda x: ~x.dirty), strict=True)
        dirty = [found | (from_padding & ~from_real) for found, from_padding, from_real in parts]
    # A few trials cannot stand for every value of an integer.
    if any(x.free.any() for x in operation.operands if not _is_float(x.value)):
        free = [torch.tensor(True)] * len(dirty)
    else:
        free = reach(lambda x: x.free)
    return list(map(coded, dirty, free))


class _Trials:
    """Runs one operation again, with other values in some elements of its operands."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        # A NaN or an infinity among this call's values would hide what else moves a result.
        self.finite = {
            id(x): x.value.masked_fill(x.free & ~x.value.isfinite(), 0)
            for x in operation.operands
            if _is_float(x.value) and (x.free & ~x.value.isfinite()).any()
        }
        self.results = self._run({}) if self.finite else operation.results

    def _run(self, changed: Mapping[int, Tensor]) -> list[object]:
        values = {**self.finite, **changed}
        given = self.operation.args, self.operation.kwargs
        args, kwargs = unwrap(given, lambda x: values.get(id(x), x.value))
        result = self.operation.op(*args, **kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    def reach(self, chosen: list[tuple[Marked, Tensor]]) -> list[Tensor]:
        """Return the elements of each result that move when the chosen elements do."""
        chosen = [(x, where) for x, where in chosen if where.any()]
        if not chosen:
            return [torch.tensor(False)] * len(self.results)
        moved = []
        for turn in range(3):
            changed = {
                id(x): torch.where(where, _other(x.value, turn), self.finite.get(id(x), x.value))
                for x, where in chosen
            }
            with contextlib.suppress(RuntimeError, IndexError, ValueError):  # It refuses these.
                moved.append(list(map(_differing, self.results, self._run(changed))))
        if not moved:
            return [torch.tensor(True)] * len(self.results)
        return [torch.stack(each).any(0) for each in zip(*moved, strict=True)]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _other(value: Tensor, turn: int) -> Tensor:
    if _is_float(value):
        return torch.full_like(value, (math.nan, 3e4, -3e4)[turn])
    return ~value if value.dtype is torch.bool else (value + 1, value - 1, value * 0)[turn]


def _differing(before: object, after: object) -> Tensor:
    old, new = (torch.as_tensor(0 if part is None else part) for part in (before, after))
    if old.shape != new.shape:
        return torch.ones_like(old, dtype=torch.bool)
    return (old != new) & ~(old.isnan() & new.isnan())
