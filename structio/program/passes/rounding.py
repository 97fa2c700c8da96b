"""Which sixteen-bit values must be rounded, where others may stay in float32 to spare a cast."""

import torch
from torch import fx

from structio.program.graph import Program, spec_of
from structio.program.operators import PRODUCTS, REARRANGING, overloads
from structio.program.passes.editing import is_narrow, tensor_operands
from structio.program.sizes import READ_SIZE
from structio.torch_private.bindings import CAST

#: A small error in an operand of these gives a small error in the result.
SMOOTH_OPERATIONS = overloads("""
    add.Tensor div.Tensor gelu layer_norm mul.Tensor neg relu rms_norm sigmoid silu sub.Tensor tanh
""")
#: These give the values of their operands, but for the sign.
_CARRIERS = REARRANGING | overloads("""
    copy index_copy index_put neg relu select_scatter slice_scatter
""")
#: Any other operation may pick out or compare the very values that it reads.
_INSENSITIVE = {*SMOOTH_OPERATIONS, *_CARRIERS, *PRODUCTS, READ_SIZE}


def needed_rounded(program: Program, through_casts: bool = False) -> set[fx.Node]:
    """Return the values that all of their readers must see rounded, because one of them does.

    Otherwise `y - y.amax()` would subtract a rounded maximum, and could be positive or never zero.
    With `through_casts`, those that read a value's cast to float32 count among its readers.
    """
    found: set[fx.Node] = set()
    for node in reversed(program.operations):
        widens = node.target is CAST and spec_of(node).dtype == torch.float32
        carries = node in found and (widens or node.target in _CARRIERS)
        if carries or not (widens or node.target in _INSENSITIVE):
            found.update(x for x in tensor_operands(node) if through_casts or is_narrow(x))
    return found
