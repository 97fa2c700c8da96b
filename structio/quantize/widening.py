"""In a sixteen-bit model, keep values in float32 from one int8 layer to the next.

Those layers take and give float32. Rounding in between would cost two casts for each of them, and
would add to their errors.
"""

from collections.abc import Collection, Sequence

import torch
from torch import fx

from structio.program import Program, spec_of
from structio.program.operators import PRODUCTS, REARRANGING, overloads
from structio.program.passes import remove_dead_code
from structio.program.passes.editing import Editor, aten, is_narrow, tensor_operands
from structio.program.passes.exact import needed_exactly
from structio.program.passes.kept import kept_nodes
from structio.program.passes.weight_only import weight_only_nodes
from structio.program.sizes import READ_SIZE
from structio.torch_private.bindings import CAST

#: These run in float32 if any operand has been computed so.
_ARITHMETIC = overloads("""
    add.Tensor div.Tensor gelu layer_norm mul.Tensor neg relu rms_norm sigmoid silu sub.Tensor tanh
""")
#: These do only if all have, so that a cache is never widened.
_OTHERS = REARRANGING | {aten.scaled_dot_product_attention.default}
#: These give the values of their operands, but for the sign.
_CARRIERS = REARRANGING | overloads("""
    copy index_copy index_put neg relu select_scatter slice_scatter
""")
#: Any other operation may pick out or compare the very values that it reads.
_INSENSITIVE = {*_ARITHMETIC, *_CARRIERS, *PRODUCTS, READ_SIZE}


def widen_from(program: Program, layers: Sequence[fx.Node], keep: Collection[str]) -> list[fx.Node]:
    """Compute these layers in float32, and what follows them. Return the layers' new nodes."""
    if not any(map(is_narrow, layers)):
        return list(layers)
    known = weight_only_nodes(program)
    untouched = known | needed_exactly(program) | kept_nodes(program, keep)
    new_layers, after_a_layer = {layer: layer for layer in layers}, set(layers)
    #: For a value in sixteen bits, the one in float32 that it was rounded from.
    wide: dict[fx.Node, fx.Node] = {}
    stay_rounded = _needed_rounded(program)
    for node in program.operations:
        operands = tensor_operands(node)
        if node in untouched or after_a_layer.isdisjoint([node, *operands]):
            continue
        after_a_layer.add(node)
        computed = [x in wide for x in operands if is_narrow(x) and x not in known]
        if node.target is CAST and spec_of(node).device == spec_of(operands[0]).device:
            if spec_of(node).dtype == torch.float32 and operands[0] in wide:
                node.replace_all_uses_with(wide[operands[0]])
            elif spec_of(operands[0]).dtype == torch.float32 and is_narrow(node):
                wide |= {} if node in stay_rounded else {node: operands[0]}
        elif is_narrow(node) and (
            node in new_layers
            or (node.target in _ARITHMETIC and any(computed))
            or (node.target in _OTHERS and any(computed) and all(computed))
        ):
            result = Editor(node).widen(wide)
            after_a_layer |= {result, *result.users}
            if node in stay_rounded:
                del wide[next(iter(result.users))]
            if node in new_layers:
                new_layers[node] = result
    remove_dead_code(program)
    return list(new_layers.values())


def _needed_rounded(program: Program) -> set[fx.Node]:
    """Return the values that all of their readers must see rounded, because one of them does.

    Otherwise `y - y.amax()` would subtract a rounded maximum, and could be positive or never zero.
    """
    found: set[fx.Node] = set()
    for node in reversed(program.operations):
        widens = node.target is CAST and spec_of(node).dtype == torch.float32
        carries = node in found and node.target in _CARRIERS
        if carries or not (widens or node.target in _INSENSITIVE):
            found.update(filter(is_narrow, tensor_operands(node)))
    return found
