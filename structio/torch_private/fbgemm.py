"""Two of FBGEMM's kernels for 8-bit embedding tables, which also serve linear layers.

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
_NAMES = [f"embedding_bag_byte_{name}" for name in ("prepack", "unpack", "rowwise_offsets")]


def available() -> bool:
    engines = torch.backends.quantized.supported_engines
    return "fbgemm" in engines and all(hasattr(_quantized, name) for name in _NAMES)


def kernels() -> list[Callable[..., Tensor]]:
    """Return `pack(matrix)`, `unpack(table)` and the weighted sum of a table's rows.

    `pack` rounds each row between its lowest and highest value, and passes over NaN. The sum takes
    `(table, indices, offsets, False, 0, False, factors)`, and gives a row for each offset.
    """
    return [boxed_binding(getattr(_quantized, name).default) for name in _NAMES]
