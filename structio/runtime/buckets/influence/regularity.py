"""Tell whether a program treats all positions of a padded dimension alike.

If it does, padding that cannot reach the result of one call cannot reach that of a longer one. If
it works in blocks or strides, the padding may reach only a last block that is partly filled.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from structio.program import Program
from structio.program.dependence import input_dependent, name_of
from structio.program.graph import ancestors
from structio.program.operators import CONVOLUTIONS, MATRIX_PRODUCTS, RESHAPING
from structio.program.passes.editing import arguments_of, is_pointwise
from structio.runtime.buckets.influence.extents import Extents, SizePair
from structio.runtime.buckets.influence.marks import MASKED, Marked

#: These may give a dimension a new size, and still treat its positions alike.
_RESIZING = frozenset(
    """cat constant_pad_nd embedding expand gather index index_select masked_fill pad
    scaled_dot_product_attention slice stack""".split()
)


def is_regular(program: Program, node: fx.Node, value: Tensor, extents: Extents) -> bool:
    """Whether a node, which gave `value` in the padded call, treats all positions alike."""
    dependent = input_dependent(program)
    if node in dependent:
        return _makes_no_blocks(node, extents)
    return dependent.isdisjoint(node.users) or _is_shift_invariant(value, extents.pairs(node))


def stands_for_longer_calls(node: fx.Node, marked: Marked, padding: Tensor | None) -> bool:
    """Whether a node has elements besides its `padding`, and the padding reaches none of those.

    Otherwise a short call may only be too short to show the harm, as in `x[:, 3:].softmax(1)`. A
    slice may still drop what was reached, as at the end of a causal convolution.
    """
    if padding is not None and padding.all() and marked.value.numel():
        return False
    if marked.marks is None or all(name_of(user) in ("output", "slice") for user in node.users):
        return True
    return not (
        marked.dirty if padding is None else marked.dirty & ~padding.to(marked.marks.device)
    ).any()


def _makes_no_blocks(node: fx.Node, extents: Extents) -> bool:
    """Whether no padded dimension is divided into groups, as a stride or a reshape may do."""
    if node.target in MATRIX_PRODUCTS or is_pointwise(node):
        return True
    given = Counter[SizePair]()
    for operand in extents.operands(node)[:1]:
        given.update(extents.pairs(operand))
    new = [pair for pair in Counter(extents.pairs(node)) - given if pair[0] != pair[1]]
    if not new:
        return True
    if node.target in RESHAPING:
        return all(pair not in given and _is_multiple(pair, extents.buckets) for pair in new)
    if node.target not in CONVOLUTIONS and name_of(node) not in _RESIZING:
        return False
    named = arguments_of(node)
    ends = (named[name] for name in ("start", "end") if isinstance(named.get(name), fx.Node))
    divided = any(n.target in (operator.floordiv, operator.mod) for n in ancestors(ends))
    steps = (*named.get("stride", ()), named.get("step", 1))
    return all(step == 1 for step in steps) and not divided


def _is_multiple(pair: SizePair, buckets: Sequence[SizePair]) -> bool:
    """Whether a size is a whole multiple of a product of the buckets' sizes."""
    for chosen in itertools.product(*((bucket, (1, 1)) for bucket in buckets)):
        small, large = map(math.prod, zip(*chosen, strict=True))
        factor = pair[1] // large
        if pair == (factor * small, factor * large):
            return True
    return False


def _is_shift_invariant(table: Tensor, pairs: Sequence[SizePair]) -> bool:
    """Whether a table of indices, or a mask, looks the same from each position but the first.

    A causal mask and a sliding window do. A mask of blocks does not.
    """
    if all(small == large for small, large in pairs):
        return True
    is_index = not (table.is_floating_point() or table.is_complex() or table.dtype is torch.bool)
    pattern = table.long() if is_index else (table == 0) | ((table * 1.0).abs() >= -MASKED)
    later, earlier = (
        pattern[tuple(slice(None) if small == large else part for small, large in pairs)]
        for part in (slice(2, None), slice(1, -1))
    )
    return len((later - earlier).unique()) < 2 if is_index else torch.equal(later, earlier)
