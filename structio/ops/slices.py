"""Slices of a fixed size at a start that a tensor holds. One trace serves every start."""

import torch
from torch import Tensor

from structio.errors import Error


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Return a copy of `tensor[start : start + size : step]` along `dim`, which must hold it."""
    return torch.index_select(
        tensor, dim, _positions("dynamic_slice", tensor, dim, start, size, step)
    )


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """Return a copy of `input` with `src` at `start : start + size` along `dim`."""
    positions = _positions("dynamic_update", input, dim, start, size, 1)
    expected = list(input.shape)
    expected[dim] = size
    if not isinstance(src, Tensor) or (src.dtype, list(src.shape)) != (input.dtype, expected):
        raise Error(
            f"dynamic_update takes src as {input.dtype} of shape {expected}, not {_describe(src)}."
        )
    return input.index_copy(dim, positions, src)


def _positions(name: str, tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Error(f"{name} takes a tensor, not {_describe(tensor)}.")
    if not isinstance(dim, int) or not -tensor.dim() <= dim < tensor.dim():
        raise Error(f"{name} cannot use dim={dim!r} on {_describe(tensor)}.")
    if not isinstance(size, int) or not 0 <= size <= tensor.shape[dim]:
        raise Error(f"{name} takes an integer size from 0 to {tensor.shape[dim]}, not {size!r}.")
    if not isinstance(step, int) or step < 1:
        raise Error(f"{name} takes a positive integer step, not {step!r}.")
    if not isinstance(start, Tensor) or start.numel() != 1 or not _is_integer(start.dtype):
        raise Error(f"{name} takes start as a tensor of one integer, not {_describe(start)}.")
    return torch.arange(0, size, step, device=tensor.device) + start.reshape(()).to(tensor.device)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return type(value).__name__
