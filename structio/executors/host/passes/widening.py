"""Multiply sixteen-bit tensors in float32 on processors that have no instructions for them.

torch's own kernels for that case add up in float32 too, and are 3 to 25 times slower. This is for
the products that are left once the layers have been given to oneDNN.
"""

from torch import fx

from structio.executors.host.kernels.layers import FEWEST_WIDENED_ROWS, is_large
from structio.lower.precision import LOWERED
from structio.program import Program, fixed, spec_of
from structio.program.operators import MATRIX_PRODUCTS, PRODUCTS
from structio.program.passes.editing import (
    Editor,
    erase_unused,
    is_narrow,
    is_pure,
    tensor_operands,
)
from structio.program.passes.redundancy import remove_dead_code
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private import onednn, onednn_direct
from structio.torch_private.bindings import CAST


def widen_products(program: Program) -> None:
    for node in program.operations:
        if node.target in PRODUCTS and is_pure(node) and _is_emulated(node):
            Editor(node).widen({})
            erase_unused(node)


def _is_emulated(node: fx.Node) -> bool:
    spec = spec_of(node)
    if not is_narrow(node) or spec.device.type != "cpu":
        return False
    few_rows = not spec.shape or int(spec.numel) < FEWEST_WIDENED_ROWS * int(spec.shape[-1])
    if few_rows and node.target in MATRIX_PRODUCTS:
        return False
    return onednn.is_available() and not onednn_direct.multiplies_natively(spec.dtype)


def undo_needless_precision(program: Program) -> None:
    """Where `Options.precision` would only add casts on this processor, compute in float32.

    The weights stay rounded, so the results are those of that precision or closer to float32's.
    """
    lowered = [node for node in program.operations if LOWERED in node.meta]
    known = weight_only_nodes(program) if lowered else set()
    #: For a value in sixteen bits, the one in float32 that it was rounded from.
    wide: dict[fx.Node, fx.Node] = {}
    for node in lowered:
        if node in known or spec_of(node).device.type != "cpu":
            continue
        operands = tensor_operands(node)
        if node.target is CAST:
            if is_narrow(node):
                wide[node] = operands[0]
            elif operands[0] in wide:
                node.replace_all_uses_with(wide[operands[0]])
        elif not _gains(node, known) if node.target in PRODUCTS else wide.keys() >= {*operands}:
            Editor(node).widen(wide)
    if wide:
        remove_dead_code(program)


def _gains(product: fx.Node, known: set[fx.Node]) -> bool:
    """Whether sixteen bits halve the reading of a large weight, or speed up much arithmetic."""
    if any(x in known and is_large(1, fixed(spec_of(x).numel)) for x in tensor_operands(product)):
        return True
    native = onednn_direct.multiplies_natively(spec_of(product).dtype)
    return native and product.target not in MATRIX_PRODUCTS
