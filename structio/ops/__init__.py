"""Device operations, control flow, and what each operation is in plain ATen."""

from structio.ops import per_row, quantized
from structio.ops.control import cond, for_loop, nop
from structio.ops.decompose import decompose
from structio.ops.gating import moe_gating_top_k_softmax
from structio.ops.library import DECOMPOSITIONS
from structio.ops.matmul import batch_matmul
from structio.ops.slices import dynamic_slice, dynamic_update

__all__ = [
    "DECOMPOSITIONS",
    "batch_matmul",
    "cond",
    "decompose",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "moe_gating_top_k_softmax",
    "nop",
    "per_row",
    "quantized",
]
