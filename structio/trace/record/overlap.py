"""Writes whose result depends on the order in which a kernel visits shared memory."""

import itertools
from collections.abc import Sequence

import torch

from structio.errors import TraceError
from structio.program import TensorSpec
from structio.program.layout import View, extent, positions, repeats_elements, span
from structio.torch_private.tensors import address


def share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = extent(a), extent(b)
    if a.is_meta or a.device != b.device or max(start, other_start) >= min(end, other_end):
        return False
    shift, misaligned = divmod(address(b) - address(a), a.element_size())
    if misaligned or a.element_size() != b.element_size():
        return True
    return bool((positions(TensorSpec.of(a), View(b.shape, b.stride(), shift)) >= 0).any())


def refuse_repeats(op: object, target: torch.Tensor) -> None:
    if repeats_elements(TensorSpec.of(target)):
        raise TraceError(
            f"writes with {op} to a tensor whose elements share memory, as those of expand() and "
            "unfold() do. Write to its clone()"
        )


def refuse_aliases(
    op: object, written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]
) -> None:
    """A custom operation will run on copies, which would not share what these tensors do."""
    pairs = (*itertools.combinations(written, 2), *itertools.product(written, others))
    if any(itertools.starmap(share_elements, pairs)):
        raise TraceError(
            f"calls {op}, which writes to an argument that shares memory with another. "
            "Pass a clone() of one of them"
        )


def refuse_feedback(op: object, target: torch.Tensor, source: torch.Tensor, copies: bool) -> None:
    """Refuse an elementwise write that, in eager, reads elements which it has already written."""
    layouts = [(address(t), t.shape, t.stride()) for t in (target, source)]
    if layouts[0] == layouts[1] or source.dtype != target.dtype:
        return
    if not share_elements(target, source):
        return
    # The order belongs to torch's kernel, so try that on stand-ins which are laid out alike.
    first = min(address(target), address(source))
    views = [View(size, step, (at - first) // target.element_size()) for at, size, step in layouts]
    count = max(view.offset + span(view.shape, view.stride) for view in views)
    dtype = torch.uint8 if target.dtype is torch.bool else target.dtype
    scratch = (torch.arange(count, device=target.device) % 59 + 1).to(dtype)
    into, values = (view.of(scratch) for view in views)
    write = torch.Tensor.copy_ if copies else torch.Tensor.add_
    expected = write(into.clone(), values.clone())
    if not torch.equal(write(into, values), expected):
        raise TraceError(
            f"calls {op} with an argument that overlaps the tensor which it writes, so the result "
            "depends on the order of the writes. Pass a clone() of that argument"
        )
