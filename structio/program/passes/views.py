"""Collapse chains of views into one `reshape` or `permute`, and drop what changes nothing."""

from collections.abc import Callable
from typing import Any

from torch import fx

from structio.program.graph import Program, spec_of
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    operand_of,
    shape_of,
)


def _reshape(node: fx.Node) -> fx.Node | None:
    x = operand_of(node)
    # A reshape copies by itself when it has to.
    while x.target is aten.clone.default or x.target is aten.reshape.default:
        x = operand_of(x)
    if node.target is aten.reshape.default and x is node.args[0] and not _same(node, x):
        return None
    return Editor(node).reshape(x, shape_of(node))


def _permute(node: fx.Node) -> fx.Node | None:
    x = operand_of(node)
    rank = len(shape_of(x))
    order: Any = list(range(rank))
    if node.target is aten.permute.default:
        order = [dim % rank for dim in arguments_of(node)["dims"]]
        if x.target is not aten.permute.default and order != sorted(order):
            return None
    elif rank > 1:
        a, b = (arguments_of(node).get(name, dim) for dim, name in enumerate(("dim0", "dim1")))
        order[a], order[b] = order[b], order[a]
    return Editor(node).permute(x, order)


def _same(node: fx.Node, x: fx.Node) -> bool:
    a, b = spec_of(node), spec_of(x)
    return (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)


def _whole(node: fx.Node) -> fx.Node | None:
    return operand_of(node) if _same(node, operand_of(node)) else None


def _overwritten(node: fx.Node) -> fx.Node | None:
    source = node.args[1]
    same = isinstance(source, fx.Node) and _same(node, source)
    return operand_of(node, 1) if same else None


def _cat(node: fx.Node) -> fx.Node | None:
    parts = [part for part in arguments_of(node)["tensors"] if spec_of(part).numel]
    return parts[0] if len(parts) == 1 and _same(node, parts[0]) else None


_RULES: dict[object, Callable[[fx.Node], fx.Node | None]] = {
    aten.reshape.default: _reshape,
    aten.squeeze.default: _reshape,
    aten.squeeze.dim: _reshape,
    aten.squeeze.dims: _reshape,
    aten.unsqueeze.default: _reshape,
    aten.permute.default: _permute,
    aten.t.default: _permute,
    aten.transpose.int: _permute,
    aten.expand.default: _whole,
    aten.slice.Tensor: _whole,
    aten.cat.default: _cat,
    aten.copy.default: _overwritten,
    aten.slice_scatter.default: _overwritten,
}


def collapse_views(program: Program) -> None:
    for node in calls(program, _RULES):
        if (new := _RULES[node.target](node)) is not None:
            Editor(node).replace(new)
