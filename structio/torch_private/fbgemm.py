"""FBGEMM's kernel for making 8-bit embedding tables, which rounds the rows of any matrix.

A row of such a table is its uint8 levels, followed by two float32 numbers: the size of a step, and
the value of level 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from structio.torch_private.bindings import boxed_binding

#: The bytes after the levels of each row.
TAIL = 8

_quantized: Any = torch.ops.quantized


def available() -> bool:
    engines = torch.backends.quantized.supported_engines
    return "fbgemm" in engines and hasattr(_quantized, "embedding_bag_byte_prepack")


def row_rounder() -> Callable[[Tensor], Tensor]:
    """Return what rounds each row between its lowest and highest value. It passes over NaN."""
    return boxed_binding(_quantized.embedding_bag_byte_prepack.default)
