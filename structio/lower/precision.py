"""Compute a float32 program's matrix products in sixteen bits."""

from collections.abc import Collection

import torch
from torch import fx

from structio.program.graph import Program, TensorSpec, spec_of
from structio.program.operators import PRODUCTS, REARRANGING, overloads
from structio.program.passes import simplify
from structio.program.passes.editing import Editor, aten, is_pure, tensor_operands
from structio.program.passes.exact import needed_exactly
from structio.program.passes.kept import kept_nodes
from structio.program.passes.redundancy import remove_dead_code
from structio.program.passes.weight_only import weight_only_nodes

#: `PRODUCTS` always run in sixteen bits. These operations lose nothing more by it, so they do
#: too if all of their operands have been computed so. The rest, such as sums, norms and softmax,
#: stays in float32.
_FOLLOWERS = REARRANGING | overloads("gelu hardswish max_pool2d relu silu")
#: The arguments in which a product may be given a mask to add.
_MASKS: dict[object, slice] = {
    aten.scaled_dot_product_attention.default: slice(3, None),
    aten.baddbmm.default: slice(1),
}


def with_precision(program: Program, dtype: torch.dtype, keep: Collection[str]) -> Program:
    """Return a program that multiplies in `dtype`, except in the submodules to `keep`."""
    program = simplify(program)
    kept = weight_only_nodes(program) | needed_exactly(program) | kept_nodes(program, keep)
    # For a float32 value, the same one in sixteen bits.
    low: dict[fx.Node, fx.Node] = {}
    computed_low: set[fx.Node] = set()
    for node in program.operations:
        operands = tensor_operands(node)
        if node in kept or not _is_float32(node) or not is_pure(node):
            continue
        follows = node.target in _FOLLOWERS and computed_low.issuperset(operands)
        if not (follows or node.target in PRODUCTS):
            continue
        edit = Editor(node)
        for x in operands:
            if _is_float32(x) and x not in low:
                is_mask = x in node.args[_MASKS.get(node.target, slice(0))]
                low[x] = edit.cast(_within_range(edit, x, dtype) if is_mask else x, dtype)
        result = edit.call_in(dtype, lambda x: low.get(x, x))
        restored = edit.cast(result, torch.float32)
        node.replace_all_uses_with(restored)
        program.graph.erase_node(node)
        low[restored] = result
        computed_low.add(restored)
    remove_dead_code(program)
    return program


def _is_float32(node: fx.Node) -> bool:
    spec = node.meta.get("spec")
    return isinstance(spec, TensorSpec) and spec.dtype == torch.float32


def _within_range(edit: Editor, mask: fx.Node, dtype: torch.dtype) -> fx.Node:
    """Keep a mask's large finite values finite: a row of them is not a row of infinities."""
    clamped = edit.call(aten.clamp.default, mask, torch.finfo(dtype).min, None)
    infinite = edit.call(aten.isinf.default, mask, like=spec_of(mask)._replace(dtype=torch.bool))
    return edit.call(aten.where.self, infinite, mask, clamped, like=spec_of(mask))
