"""Arithmetic on where tensors' elements lie in memory."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from structio.program.graph import TensorSpec
from structio.torch_private.tensors import address, with_lazy_signs


class View(NamedTuple):
    """How a tensor lies over another's memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    #: How many elements after the other tensor's first one it starts.
    offset: int
    #: Set for a view that reads the memory in another way: the name of its dtype, and whether it
    #: is conjugate and negative. Its offset then counts bytes.
    reading: tuple[str, bool, bool] | None = None

    def of(self, base: torch.Tensor) -> torch.Tensor:
        if self.reading is not None:
            name, *signs = self.reading
            view = base.new_empty(0, dtype=getattr(torch, name))
            first = int(base.storage_offset()) * base.element_size() + self.offset
            if first % view.element_size():
                raise RuntimeError(f"The storage offset does not allow a view as torch.{name}.")
            view.set_(base.untyped_storage(), first // view.element_size(), self.shape, self.stride)
            return with_lazy_signs(view, *signs)
        start = int(base.storage_offset()) + self.offset
        return base.as_strided(self.shape, self.stride, start)


def real_strides(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """Return the strides with those that cannot matter, of dimensions below size 2, set to 0."""
    return tuple(step if size > 1 else 0 for size, step in zip(shape, stride, strict=True))


def same_layout(a: TensorSpec, b: TensorSpec) -> bool:
    """Whether two specs differ at most in strides that do not matter in the traced call."""
    if a == b:
        return True
    if (a.dtype, a.shape, a.device) != (b.dtype, b.shape, b.device):
        return False
    return real_strides(a.example_shape, a.stride) == real_strides(b.example_shape, b.stride)


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def memory_order(spec: TensorSpec) -> list[int] | None:
    """Return the permutation that makes a tensor contiguous, or None if it has gaps or repeats.

    Sizes that vary count at their traced values, here and in the functions below.
    """
    shape, stride = spec.example_shape, spec.stride
    order = list(range(len(shape)))
    for candidate in (order, sorted(order, key=lambda dim: -stride[dim])):
        expected = 1
        for dim in reversed(candidate):
            if shape[dim] > 1 and stride[dim] != expected:
                break
            expected *= shape[dim]
        else:
            return candidate
    return order if 0 in shape else None


def inverse_order(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes another."""
    return sorted(range(len(order)), key=order.__getitem__)


def _offsets(shape: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    """List where a tensor's elements lie after its first one, in row-major order."""
    every = torch.arange(span(shape, stride), device="cpu")
    return every.as_strided(shape, stride).reshape(-1)


def repeats_elements(spec: TensorSpec) -> bool:
    """Whether two of a tensor's elements are the same memory."""
    shape, reach = spec.example_shape, 0
    for step, size in sorted(zip(spec.stride, shape, strict=True)):
        if size > 1 and step <= reach:
            break
        reach += step * (size - 1)
    else:
        return False
    count = int(spec.numel)
    return count > span(shape, spec.stride) or len(_offsets(shape, spec.stride).unique()) < count


def positions(base: TensorSpec, view: View) -> torch.Tensor:
    """For each element of `view`, its row-major position in `base`, or -1 if it lies outside."""
    size = span(base.example_shape, base.stride)
    table = torch.full((size + 1,), -1, device="cpu")
    table[_offsets(base.example_shape, base.stride)] = torch.arange(int(base.numel), device="cpu")
    wanted = _offsets(view.shape, view.stride) + view.offset
    return table[wanted.masked_fill((wanted < 0) | (wanted > size), size)].to(base.device)


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the addresses at which a tensor's memory starts and ends."""
    start = address(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    return start, start + span(tensor.shape, tensor.stride()) * tensor.element_size()


def extents_meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = extent(a), extent(b)
    return max(start, other_start) < min(end, other_end)


def overlaps(
    tensors: Sequence[torch.Tensor], written: Collection[int]
) -> frozenset[tuple[int, int, int]]:
    """List the pairs of tensors that share memory where one is written, with their distance."""
    found = set()
    reaching: list[tuple[int, int, int]] = []  # The earlier tensors that may reach the next one.
    for start, end, index in sorted((*extent(x), index) for index, x in enumerate(tensors)):
        if start == end or tensors[index].is_meta:
            continue
        reaching = [other for other in reaching if other[1] > start]
        for other_start, _, other in reaching:
            if index in written or other in written:
                found.add((other, index, start - other_start))
        reaching.append((start, end, index))
    return frozenset(found)


def spanned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of the memory from a tensor's first element to its last."""
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor, and keep its strides even if they leave gaps."""
    return spanned(tensor).clone().as_strided(tensor.shape, tensor.stride())


def laid_out_as(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Give a tensor a spec's strides or, at other sizes, the spec's order of dimensions."""
    if tensor.shape == spec.example_shape:
        return tensor.new_empty_strided(tensor.shape, spec.stride).copy_(tensor)
    return in_order_of(spec, tensor)


def in_order_of(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor whose dimensions lie in memory in the same order as a spec's."""
    order = memory_order(spec) or sorted(range(tensor.dim()), key=lambda dim: -spec.stride[dim])
    return tensor.permute(order).contiguous().permute(inverse_order(order))


def arrangement(tensor: torch.Tensor) -> tuple[int, ...]:
    """Describe a layout whatever the sizes: the order of the dimensions, and the gaps between them.

    From the innermost dimension on, it lists each one and then 1, 0 or -1: whether its stride
    leaves a gap, is dense, or overlaps. It is empty for a contiguous tensor.
    """
    if tensor.is_contiguous():
        return ()
    sides = zip(tensor.stride(), tensor.shape, range(tensor.dim()), strict=True)
    found, reach = [], 1
    for step, size, dim in sorted(side for side in sides if side[1] > 1):
        found += [dim, (step > reach) - (step < reach)]
        if step:
            reach = step * size
    return tuple(found)
