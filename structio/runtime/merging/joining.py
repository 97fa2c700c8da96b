"""Join the inputs of several calls along their rows, and take one call's part of an output."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from structio.program.passes.editing import shape_of
from structio.program.sizes import varies
from structio.runtime.variant import Variant

#: All the sizes of the joined inputs but their rows, one input after another.
Sizes = tuple[int, ...]
#: By an input's position, what it is padded with, if not with zeros.
Fills = Mapping[int, int]

#: Shared inputs of up to this many elements are compared by value, and larger ones by address.
_SMALL = 256


class CallForm(NamedTuple):
    """All that the sizes in a call's program depend on, apart from its number of rows."""

    #: The positions of the inputs that have rows. Every other input is *shared* by a batch.
    joined: tuple[int, ...]
    sizes: Sizes
    #: The shape of each shared input, or its value if it is a single number.
    shared: tuple[object, ...]

    @classmethod
    def of(cls, inputs: Sequence[Tensor], joinable: Sequence[int]) -> "CallForm":
        """The first of the `joinable` inputs says how many rows the call has."""
        rows = [inputs[i].shape[0] for i in joinable]
        joined = tuple(
            sorted(i for i, count in zip(joinable, rows, strict=True) if count == rows[0])
        )
        sizes = tuple(size for i in joined for size in inputs[i].shape[1:])
        others = (x for i, x in enumerate(inputs) if i not in joined)
        return cls(joined, sizes, tuple(x.shape if x.dim() else repr(x.item()) for x in others))

    def rows(self, inputs: Sequence[Tensor]) -> int:
        return inputs[self.joined[0]].shape[0]

    def shapes(self, inputs: Sequence[Tensor], rows: int) -> list[tuple[int, ...]]:
        """Return the shapes of a batch of this form, which has calls with such `inputs`."""
        sizes = iter(self.sizes)
        return [
            (rows, *itertools.islice(sizes, x.dim() - 1)) if i in self.joined else tuple(x.shape)
            for i, x in enumerate(inputs)
        ]

    def first_row(self, inputs: Sequence[Tensor], fills: Fills | None = None) -> list[Tensor]:
        """Return the first row of a call, cut or padded to this form."""
        return self.join([[x[:1] if i in self.joined else x for i, x in enumerate(inputs)]], fills)

    def join(self, calls: Sequence[Sequence[Tensor]], fills: Fills | None = None) -> list[Tensor]:
        """Return the inputs of a batch of this form."""
        batch = list(calls[0])
        shapes = self.shapes(batch, sum(map(self.rows, calls)))
        for i in self.joined:
            batch[i] = _joined([call[i] for call in calls], shapes[i], (fills or {}).get(i, 0))
        return batch


def _joined(parts: Sequence[Tensor], shape: tuple[int, ...], fill: int) -> Tensor:
    if all(part.shape[1:] == shape[1:] for part in parts):
        return torch.cat(list(parts))
    whole, start = parts[0].new_full(shape, fill), 0
    for part in parts:
        common = tuple(map(slice, map(min, part.shape, shape)))
        whole.narrow(0, start, part.shape[0])[common] = part[common]
        start += part.shape[0]
    return whole


def joinable_inputs(variant: Variant) -> list[int]:
    """Return the positions of the arguments whose first size may vary, the highest rank first."""
    sources, shapes = variant.trace.inputs, [*map(shape_of, variant.trace.program.inputs)]
    found = {i: at for i, at in enumerate(sources) if type(at) is int and varies(shapes[i][:1])}
    return sorted(found, key=lambda i: (-len(shapes[i]), found[i]))


def shared_values(inputs: Sequence[Tensor], form: CallForm) -> list[object]:
    """Describe the values of the shared tensors, well enough to compare two calls that wait."""
    others = (x for i, x in enumerate(inputs) if i not in form.joined and x.dim())
    return [repr(x.tolist()) if x.numel() <= _SMALL else _location(x) for x in others]


def _location(x: Tensor) -> tuple[object, ...]:
    return id(x.untyped_storage()), x.storage_offset(), x.stride(), x.is_conj(), x.is_neg()


class OutputPart(NamedTuple):
    """Where one call's output lies in that of a batch."""

    #: The dimension that has the rows, or None if all calls get the same.
    dim: int | None
    #: The output's shape for a call of one row.
    shape: tuple[int, ...]

    def of(self, whole: Tensor, start: int, rows: int, total: int) -> Tensor:
        """Copy out some of the `total` rows of a batch's output, without their padding."""
        dim, index = self.dim, [*map(slice, self.shape)]
        if dim is None:
            return whole[tuple(index)].clone(memory_format=torch.contiguous_format)
        index.insert(dim, slice(start, start + rows))
        part = whole.unflatten(dim, (total, whole.shape[dim] // total))[tuple(index)]
        own = whole.new_empty((*self.shape[:dim], rows * self.shape[dim], *self.shape[dim + 1 :]))
        own.view(part.shape).copy_(part)
        return own
