"""How each operation is written in ONNX.

Most come from ONNX Script's library or from torch's decompositions. An operation has a rule here
where those differ from eager at some edge, or where a simpler graph is faster.
"""

from structio.executors.onnx_runtime.rules import (
    elementwise,
    factories,
    indexing,
    layers,
    layout,
    padding,
    pooling,
    products,
    reductions,
    resizing,
)
from structio.executors.onnx_runtime.values import RULES

__all__ = [
    "RULES",
    "elementwise",
    "factories",
    "indexing",
    "layers",
    "layout",
    "padding",
    "pooling",
    "products",
    "reductions",
    "resizing",
]
