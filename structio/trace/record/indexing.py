"""Indexing by tensors that torch would read in C: unseen, or for one value only."""

from typing import Any

import torch
from torch import Tensor

from structio.trace.record.tape import tensors_in

#: torch takes a shorter list of tensors as a tuple of indices, which it reads in the open.
_LONGEST_TUPLE = 32


def stacked(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `torch.tensor(data)`, flattened, by operations on the tensors inside `data`."""
    if isinstance(data, list | tuple) and data:
        return torch.cat([stacked(item, dtype, device) for item in data])
    return torch.as_tensor(data, dtype=dtype, device=device).reshape(-1)


def holds_tensors(index: Any) -> bool:
    return isinstance(index, list | tuple) and bool(tensors_in(index))


def is_one_index(index: Any) -> bool:
    """Whether `index` is a list that torch would turn into a single tensor."""
    return isinstance(index, list) and len(index) >= _LONGEST_TUPLE


def scalar_position(parts: tuple[Any, ...]) -> int | None:
    """Find the one 0-d integer tensor in an index that otherwise makes a plain view."""
    found = [i for i, part in enumerate(parts) if not _is_plain(part)]
    if len(found) == 1 and isinstance(part := parts[found[0]], Tensor):
        return found[0] if not part.dim() and part.dtype in (torch.int64, torch.int32) else None
    return None


def _is_plain(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) in (int, slice)


def leaving_dimension(tensor: Tensor, parts: tuple[Any, ...], position: int) -> tuple[Tensor, int]:
    """Apply every part of an index but one. Return the view, and the dimension that is left."""
    before, after = parts[:position], parts[position + 1 :]
    view = tensor[(*before, slice(None), *after)]
    if any(part is Ellipsis for part in before):
        return view, view.dim() - 1 - sum(type(part) is not int for part in after)
    return view, sum(type(part) is not int for part in before)
