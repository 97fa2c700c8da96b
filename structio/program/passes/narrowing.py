"""Move slices earlier, so that rows which would be thrown away are never computed.

A classifier reads one token of its last layer, and a language model the last row of its logits.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import fx

from structio.program.graph import Program, TensorSpec, spec_of
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    is_pointwise,
    is_pure,
    operand_of,
    shape_of,
)
from structio.program.passes.layers import is_plain_linear

#: A slice that keeps more than this share saves less than the strided reads cost.
_LARGEST_SHARE = 0.5


class _Rows(NamedTuple):
    dim: int
    start: int
    end: int


#: For rows along a dimension of a node's result: the dimension of each argument, by position, that
#: they come from. The other arguments are read whole. None if rows are not independent.
_Sources = Mapping[int, int] | None


def _broadcast(node: fx.Node, dim: int, positions: range) -> dict[int, int]:
    back = dim - len(shape_of(node))
    operands = {i: x for i, x in enumerate(node.args) if i in positions and isinstance(x, fx.Node)}
    return {
        i: len(shape_of(x)) + back
        for i, x in operands.items()
        if len(shape_of(x)) >= -back and shape_of(x)[back] > 1
    }


def _pointwise(node: fx.Node, dim: int) -> _Sources:
    if any(isinstance(value, fx.Node) for value in node.kwargs.values()):
        return None
    return _broadcast(node, dim, range(len(node.args)))


def _linear(node: fx.Node, dim: int) -> _Sources:
    return {0: dim} if is_plain_linear(node) and dim < len(shape_of(node)) - 1 else None


def _norm(node: fx.Node, dim: int) -> _Sources:
    normalized = arguments_of(node)["normalized_shape"]
    return {0: dim} if dim < len(shape_of(node)) - len(normalized) else None


def _permute(node: fx.Node, dim: int) -> _Sources:
    return {0: arguments_of(node)["dims"][dim] % len(shape_of(node))}


def _reshape(node: fx.Node, dim: int) -> _Sources:
    shape, before = shape_of(node), shape_of(operand_of(node))
    for other, size in enumerate(before):
        if size == shape[dim] and math.prod(before[:other]) == math.prod(shape[:dim]):
            return {0: other}
    return None


def _attention(node: fx.Node, dim: int) -> _Sources:
    if dim != len(shape_of(node)) - 2 or arguments_of(node)["is_causal"]:
        return None
    return _broadcast(node, dim, range(0, 4, 3))  # The query and the mask.


_RULES: dict[object, Callable[[fx.Node, int], _Sources]] = {
    aten.linear.default: _linear,
    aten.layer_norm.default: _norm,
    aten.rms_norm.default: _norm,
    aten.permute.default: _permute,
    aten.reshape.default: _reshape,
    aten.scaled_dot_product_attention.default: _attention,
}


def _rows_taken(user: fx.Node) -> _Rows | None:
    if user.target not in (aten.slice.Tensor, aten.select.int):
        return None
    named, shape = arguments_of(user), shape_of(operand_of(user))
    dim = named["dim"] % len(shape)
    if user.target is aten.select.int:
        start = named["index"] % shape[dim]
        return _Rows(dim, start, start + 1)
    start, end, step = slice(named["start"], named["end"], named["step"]).indices(shape[dim])
    return _Rows(dim, start, end) if step == 1 and start < end else None


def compute_only_used_rows(program: Program) -> None:
    # First, from the outputs back: which nodes are needed in part, and which parts they need.
    narrowed: dict[fx.Node, tuple[_Rows, Mapping[int, int]]] = {}
    useful = False
    for node in reversed(program.operations):
        rule = _RULES.get(node.target, _pointwise if is_pointwise(node) else None)
        if rule is None or not isinstance(node.meta.get("spec"), TensorSpec):
            continue
        rows = _rows_needed(node, narrowed)
        if rows and is_pure(node) and (sources := rule(node, rows.dim)) is not None:
            narrowed[node] = rows, sources
            useful = useful or node.target is aten.linear.default
    if useful:
        for node, (rows, sources) in reversed(narrowed.items()):
            _narrow(node, rows, sources, narrowed)


def _rows_needed(
    node: fx.Node, narrowed: Mapping[fx.Node, tuple[_Rows, Mapping[int, int]]]
) -> _Rows | None:
    """Return the rows that all of a node's users read, if they agree."""
    needs: set[_Rows | None] = set()
    for user in node.users:
        if user in narrowed:
            rows, sources = narrowed[user]
            positions = (i for i, x in enumerate(user.args) if x is node)
            needs |= {rows._replace(dim=sources[i]) if i in sources else None for i in positions}
        else:
            needs.add(_rows_taken(user))
        if None in needs:
            return None
    if len(needs) != 1 or (need := needs.pop()) is None:
        return None
    return need if need.end - need.start <= _LARGEST_SHARE * shape_of(node)[need.dim] else None


def _narrow(
    node: fx.Node, rows: _Rows, sources: Mapping[int, int], narrowed: Mapping[fx.Node, Any]
) -> None:
    spec = spec_of(node)
    shape = (*spec.shape[: rows.dim], rows.end - rows.start, *spec.shape[rows.dim + 1 :])
    node.meta["spec"] = spec._replace(shape=shape)
    for position, dim in sources.items():
        if (x := operand_of(node, position)) not in narrowed:
            node.update_arg(position, Editor(node).slice(x, dim, rows.start, rows.end))
    if node.target is aten.reshape.default:
        node.update_arg(1, list(shape))
    for user in [user for user in node.users if user not in narrowed]:
        edit = Editor(user)
        edit.replace(
            edit.call(aten.reshape.default, node, list(shape_of(user)), like=spec_of(user))
        )
