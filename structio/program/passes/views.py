"""Collapse chains of views into one `reshape` or `permute`, and drop what changes nothing."""

from collections.abc import Callable

from torch import fx

from structio.program.graph import Program, spec_of
from structio.program.operators import PERMUTING, RESHAPING, SLICING, is_view
from structio.program.passes.editing import (
    Editor,
    are_alike,
    arguments_of,
    aten,
    calls,
    erase_unused,
    operand_of,
    shape_of,
)
from structio.program.passes.transformer import ATTENTION
from structio.program.sizes import varies
from structio.torch_private.operators import Operator

#: Each operation that writes a view back into its base, with that view.
SCATTERS: dict[object, Operator] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_WINDOW = "dim", "index", "start", "end", "step"


def is_needless_copy(node: fx.Node) -> bool:
    """Whether a node is a clone, other than one that lets attention take its fast kernel.

    That kernel wants a last stride of 1. The slow one stores every score, and spreads NaN further.
    """
    if node.target is not aten.clone.default:
        return False
    before, after = ([step == 1 for step in spec_of(x).stride] for x in (operand_of(node), node))
    return before == after or not _reaches_attention(node)


def _reaches_attention(node: fx.Node) -> bool:
    return any(
        user.target is ATTENTION or (is_view(user.target) and _reaches_attention(user))
        for user in node.users
    )


def _reshape(node: fx.Node) -> fx.Node | None:
    x = operand_of(node)
    # A reshape copies by itself when it has to.
    while is_needless_copy(x) or x.target is aten.reshape.default:
        x = operand_of(x)
    simple = node.target is aten.reshape.default or varies(shape_of(node))
    if simple and x is node.args[0] and not are_alike(node, x):
        return None
    return Editor(node).reshape(x, shape_of(node))


def _permute(node: fx.Node) -> fx.Node | None:
    x = operand_of(node)
    rank = len(shape_of(x))
    order = list(range(rank))
    if node.target is aten.permute.default:
        order = [dim % rank for dim in arguments_of(node)["dims"]]
        if x.target is not aten.permute.default and order != sorted(order):
            return None
    elif rank > 1:
        a, b = arguments_of(node).get("dim0", 0), arguments_of(node).get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return Editor(node).permute(x, order)


def _whole(node: fx.Node) -> fx.Node | None:
    """Drop a slice or an expansion that keeps its operand's shape."""
    return operand_of(node) if are_alike(node, operand_of(node)) else None


def _overwritten(node: fx.Node) -> fx.Node | None:
    """Replace a write that covers all of its base by what is written."""
    source = node.args[1]
    same = isinstance(source, fx.Node) and are_alike(node, source)
    return operand_of(node, 1) if same else None


def window_of(node: fx.Node) -> tuple[object, ...]:
    """Say which part of its base a slice, a select or their scatter is."""
    named = arguments_of(node)
    return SCATTERS.get(node.target, node.target), *map(named.get, _WINDOW)


def _part(node: fx.Node) -> fx.Node | None:
    """Replace a read of the part that was just written by the value that was written."""
    base = operand_of(node)
    if base.target in SCATTERS and window_of(base) == window_of(node):
        return operand_of(base, 1) if are_alike(node, operand_of(base, 1)) else None
    return _whole(node)


def _scatter(node: fx.Node) -> fx.Node | None:
    """Of two writes to one part, as `x[i] += y` makes, keep the second."""
    base = operand_of(node)
    if base.target in SCATTERS and window_of(base) == window_of(node):
        node.update_arg(0, operand_of(base))
        if not base.users:
            erase_unused(base)
    return _overwritten(node)


def _cat(node: fx.Node) -> fx.Node | None:
    parts = [part for part in arguments_of(node)["tensors"] if spec_of(part).numel != 0]
    return parts[0] if len(parts) == 1 and are_alike(node, parts[0]) else None


_RULES: dict[object, Callable[[fx.Node], fx.Node | None]] = {
    **dict.fromkeys(RESHAPING, _reshape),
    **dict.fromkeys(PERMUTING, _permute),
    **dict.fromkeys(SLICING, _part),
    aten.expand.default: _whole,
    aten.cat.default: _cat,
    aten.copy.default: _overwritten,
    **dict.fromkeys(SCATTERS, _scatter),
}


def collapse_views(program: Program) -> None:
    for node in calls(program, _RULES):
        if (new := _RULES[node.target](node)) is not None:
            Editor(node).replace(new)
