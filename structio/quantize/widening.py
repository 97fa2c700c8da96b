"""In a sixteen-bit model, keep values in float32 from one int8 layer to the next.

Those layers take and give float32. Rounding in between would cost two casts for each of them, and
would add to their errors.
"""

from collections.abc import Collection, Sequence

import torch
from torch import fx

from structio.program import Program, spec_of
from structio.program.operators import REARRANGING
from structio.program.passes import remove_dead_code
from structio.program.passes.editing import Editor, aten, is_narrow, tensor_operands
from structio.program.passes.exact import needed_exactly
from structio.program.passes.kept import kept_nodes
from structio.program.passes.rounding import SMOOTH_OPERATIONS, needed_rounded
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private.bindings import CAST

#: `SMOOTH_OPERATIONS` run in float32 if any operand has been computed so. These do only if all
#: have, so that a cache is never widened.
_OTHERS = REARRANGING | {aten.scaled_dot_product_attention.default}


def widen_from(program: Program, layers: Sequence[fx.Node], keep: Collection[str]) -> list[fx.Node]:
    """Compute these layers in float32, and what follows them. Return the layers' new nodes."""
    if not any(map(is_narrow, layers)):
        return list(layers)
    known = weight_only_nodes(program)
    untouched = known | needed_exactly(program) | kept_nodes(program, keep)
    new_layers, after_a_layer = {layer: layer for layer in layers}, set(layers)
    #: For a value in sixteen bits, the one in float32 that it was rounded from.
    wide: dict[fx.Node, fx.Node] = {}
    stay_rounded = needed_rounded(program)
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
            or (node.target in SMOOTH_OPERATIONS and any(computed))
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
