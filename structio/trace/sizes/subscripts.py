"""`tensor[index]` as separate operations, for a trace in which sizes vary.

torch's own indexing leaves out a slice that covers a whole dimension, and reshapes the value of an
assignment, by the sizes of the one call.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from structio.torch_private.dispatch import aten

#: Takes a tensor, a dimension and a 0-d index.
Select = Callable[[Tensor, int, Tensor], Tensor]


def parts_of(index: Any) -> list[Any] | None:
    """Return an index as plain parts, or None if it has one of a rarer kind."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list | tuple | range):
            nested = not all(map(_is_integer, part))
            if nested and part is index:  # torch may take it for a tuple.
                return None
            part = torch.tensor(list(part), dtype=None if nested else torch.int64, device="cpu")
        elif type(part).__module__ == "numpy" and part.dtype.kind in "iub":
            part = torch.as_tensor(part) if part.ndim else part.item()
        if isinstance(part, Tensor):
            if part.is_floating_point() or (_is_mask(part) and not part.dim()):
                return None
        elif not (part is None or part is Ellipsis or type(part) is slice or _is_integer(part)):
            return None
        parts.append(part)
    return parts if sum(part is Ellipsis for part in parts) < 2 else None


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _width(part: Any) -> int:
    """Count the dimensions that a part of an index uses up."""
    if isinstance(part, Tensor) and _is_mask(part):
        return part.dim()
    return int(part is not None and part is not Ellipsis)


def _bound(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_floating_point():
        value = value.item()
    return value if value is None or _is_integer(value) else operator.index(value)


def _view(x: Tensor, parts: list[Any], select: Select) -> tuple[Tensor, list[Tensor | None]]:
    """Apply the parts that make a view, and return those that are left, by dimension."""
    left = x.dim() - sum(map(_width, parts))
    if left < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    dim, indices = 0, list[Tensor | None]()
    for part in parts:
        kept: list[Tensor | None] = [None]
        if part is None:
            x = x.unsqueeze(dim)
        elif part is Ellipsis:
            kept *= left
        elif type(part) is slice:
            start, end, step = map(_bound, (part.start, part.stop, part.step))
            if not (start is None and end is None and step is None):
                x = aten.slice.Tensor(x, dim, start, end, 1 if step is None else step)
        elif isinstance(part, Tensor) and part.dim():
            kept, dim = [part], dim + _width(part) - 1
        else:
            x = select(x, dim, part) if isinstance(part, Tensor) else x.select(dim, part)
            kept = []
        indices += kept
        dim += len(kept)
    while indices and indices[-1] is None:
        indices.pop()
    return x, indices


def get(tensor: Tensor, parts: list[Any], select: Select) -> Tensor:
    view, indices = _view(tensor, parts, select)
    if indices:
        return aten.index.Tensor(view, indices)  # type: ignore[no-any-return]
    return aten.alias.default(view) if view is tensor else view


def put(tensor: Tensor, parts: list[Any], select: Select, value: Any) -> None:
    view, indices = _view(tensor, parts, select)
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=view.dtype, device=view.device)
    given = [index for index in indices if index is not None]
    added = max((1 if _is_mask(index) else index.dim() for index in given), default=0)
    while value.dim() > view.dim() - sum(map(_width, given)) + added and value.size(0) == 1:
        value = value.select(0, 0)
    if indices:
        aten.index_put_.default(view, indices, value)
    else:
        view.copy_(value)
