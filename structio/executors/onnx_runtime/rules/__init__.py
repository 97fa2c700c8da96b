"""How operations are written in ONNX.

An operation has a rule here if common models use it, so that it takes the form that the runtime
fuses and needs no slow import. A rare one has a rule only if ONNX Script's library and torch's
decompositions lack it, or differ from eager at some edge, such as NaN or a large integer.
"""

# Importing a module enters its rules in the table.
from structio.executors.onnx_runtime.rules import (  # noqa: F401
    elementwise,
    factories,
    indexing,
    int8,
    layers,
    layout,
    losses,
    padding,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sorting,
    transformer,
)
