"""Remember a call well enough to make others like it, at other sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from structio.dims import ANY
from structio.signature.binding import Call
from structio.tree import kinds
from structio.tree.flatten import Flat

_INDICES = torch.int32, torch.int64
_ORDERED = *_INDICES, torch.float16, torch.bfloat16, torch.float32, torch.float64


class CallTemplate:
    """A call's structure, numbers and shapes, with a copy of the start of each tensor."""

    def __init__(self, call: Call, side: int | None = None) -> None:
        """`side` is how many elements are kept along each dimension, or None for all."""
        self.structure = structure = call.flat.structure
        given = dict(zip(structure.leaves, call.flat.tensors, strict=True))
        tensors = {index: x for index, x in given.items() if index not in structure.same}
        #: By node, as all that follows.
        self.shapes = {index: tuple(x.shape) for index, x in tensors.items()}
        self.samples = {i: x.detach()[(slice(side),) * x.dim()].clone() for i, x in tensors.items()}
        self._orders = {i: _memory_order(x) for i, x in tensors.items()}
        lengths = {len(x): index for index, x in reversed(tensors.items()) if x.dim()}
        ends = {index: int(x[-1]) for index, x in tensors.items() if _could_be_offsets(x)}
        #: For offsets that run from 0 to the length of another tensor, that tensor.
        self.spans = {index: lengths[n] for index, n in ends.items() if n > 1 and n in lengths}
        nodes = enumerate(structure.nodes)
        self.numbers = {index: call.flat.objects[index] for index, n in nodes if n.meta is ANY}
        self._call = call._replace(flat=Flat(structure, [], []))

    def resized(self, index: int, shape: Sequence[int]) -> Tensor:
        """Return a new tensor that is like one of the call's, also in its order of dimensions."""
        x, order = self._repeated(index, shape), self._orders[index]
        return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).copy_(x)

    def _repeated(self, index: int, shape: Sequence[int]) -> Tensor:
        """Repeat the start of a tensor. Positions go on counting, and sorted rows stay sorted."""
        x = self.samples[index]
        if not x.numel():
            return x.new_zeros(shape)
        has_rows = x.dim() > 0 and x.shape[-1] > 1
        is_sorted = has_rows and x.dtype in _ORDERED and _is_sorted(x)
        counts = has_rows and x.dtype in _INDICES
        counts = counts and bool((x.diff() == 1).all() and (x[..., 0] == 0).all())
        if counts:
            return torch.arange(shape[-1], dtype=x.dtype, device=x.device).expand(*shape)
        for dim in reversed(range(x.dim())):  # Outer dimensions then copy whole rows.
            x = x.index_select(dim, torch.arange(shape[dim], device=x.device) % x.shape[dim])
        if x.is_floating_point() and x.numel() > self.samples[index].numel() and (x % 1 > 0).any():
            # Equal values would be ties, on which runtimes may differ.
            noise = torch.rand(shape, generator=torch.Generator().manual_seed(index), device="cpu")
            x = x * (1 - noise / 64).to(x)
        return x.sort().values if is_sorted else x

    def write(self, values: Mapping[int, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Write the call in new containers. `values` has all its tensors, and may have numbers."""

        def given(index: int, build: object) -> object:
            if self.structure.nodes[index].kind is kinds.ARRAY:
                return values[index].numpy()
            return values[index] if index in values else self.numbers.get(index, build)

        return self._call.respell(list(self.structure.rebuild(given)[0].values()))


def _is_sorted(x: Tensor) -> bool:
    return bool((x[..., :-1] <= x[..., 1:]).all())


def _could_be_offsets(x: Tensor) -> bool:
    is_vector = x.dtype in _INDICES and x.dim() == 1 and len(x) > 1 and not x.is_meta
    return is_vector and bool(x[0] == 0) and _is_sorted(x)


def _memory_order(x: Tensor) -> list[int]:
    """List a dense tensor's dimensions from the outermost in. Any other counts as contiguous."""
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    is_permuted = not x.is_contiguous() and x.detach().permute(order).is_contiguous()
    return order if is_permuted else sorted(order)
