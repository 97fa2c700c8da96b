"""Device operations, control flow, and what each operation is in plain ATen."""

from structio.ops import quantized
from structio.ops.decompose import decompose
from structio.ops.library import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS", "decompose", "quantized"]
