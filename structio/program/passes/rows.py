"""Tell which operations a pass may run on a slice of their operands, or on part of a batch."""

from collections.abc import Iterable, Mapping, Sequence

from torch import fx

from structio.program.checks import CHECK_THAT
from structio.program.graph import TensorSpec
from structio.program.operators import CONVOLUTIONS, overloads
from structio.program.passes.editing import aten, is_pointwise, is_tensor, operand_of, shape_of
from structio.program.passes.row_rules import Result, sources_of
from structio.program.sizes import READ_SIZE, Size, is_number, varies

#: Beside the pointwise operations, those that are worth running on slices. Only `reshape` has an
#: argument that must change then.
_SLICEABLE = CONVOLUTIONS | overloads(
    """adaptive_avg_pool2d avg_pool2d batch_norm group_norm layer_norm linear max_pool2d mean.dim
    permute reshape rms_norm scaled_dot_product_attention"""
)


def sources_of_rows(node: fx.Node, dim: int) -> Mapping[int, int] | None:
    """For a slice of a node's result, return the dimension to slice in each argument."""
    is_sliceable = node.target in _SLICEABLE or is_pointwise(node)
    if not is_sliceable or not isinstance(node.meta.get("spec"), TensorSpec):
        return None
    return sources_of(Result(node, shape_of(node)), dim)


def first_to_mix_rows(
    nodes: Iterable[fx.Node], batch: int | Size, given: Iterable[fx.Node] = ()
) -> fx.Node | None:
    """Return the first of some operations that could not run on one part of a batch at a time.

    The batch has `batch` rows. They lie along the first dimension of the tensors `given`, and must
    do so in the result of each operation.
    """
    batched = set(given)
    for node in nodes:
        if is_number(node):
            if not _is_same_for_all_parts(node, batched):
                return node
        elif node.target is not CHECK_THAT:
            if not _keeps_rows_apart(node, batch, batched):
                return node
            batched.add(node)
    return None


def _keeps_rows_apart(node: fx.Node, batch: int | Size, batched: set[fx.Node]) -> bool:
    spec = node.meta.get("spec")
    if not isinstance(spec, TensorSpec) or spec.shape[:1] != (batch,):
        return False
    sources = {0: 0} if _expands_each_row(node) else sources_of_rows(node, 0)
    if sources is None:
        return False
    others = [x for position, x in enumerate(node.args) if sources.get(position) != 0]
    not_by_row: list[fx.Node] = []
    fx.node.map_arg((others, node.kwargs), not_by_row.append)
    return batched.isdisjoint(not_by_row)


def _expands_each_row(node: fx.Node) -> bool:
    """An `expand` to a fixed number of rows names that number, so it takes no smaller batch."""
    if node.target is not aten.expand.default:
        return False
    before, after = shape_of(operand_of(node)), shape_of(node)
    return len(before) == len(after) and before[0] == after[0] and varies(after[0])


def _is_same_for_all_parts(number: fx.Node, batched: set[fx.Node]) -> bool:
    """The count of rows differs between parts, so it may only be the first size of a shape."""
    if number.target is not READ_SIZE:
        return not any(map(is_tensor, number.args))
    tensor, dim = operand_of(number), number.args[1]
    if tensor not in batched or dim not in (0, -len(shape_of(tensor))):
        return True
    return all(_only_leads_shape(number, user) for user in number.users)


def _only_leads_shape(size: fx.Node, user: fx.Node) -> bool:
    shape = user.args[1] if user.target in (aten.reshape.default, aten.expand.default) else None
    return isinstance(shape, Sequence) and size not in shape[1:]
