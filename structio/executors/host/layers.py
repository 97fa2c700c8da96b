"""Linear layers and convolutions on oneDNN, for inputs of any size.

A linear layer runs as a 1x1 convolution, whose kernel is the faster of the two.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from structio.executors.host.epilogue import Activation, activate, convolve
from structio.executors.host.kernels import allocates
from structio.executors.host.one_row import row_product
from structio.executors.host.packed import Geometry, Packed, Shape

#: A call to oneDNN costs 45 µs, which a matrix product earns back from this many multiplications.
_SMALLEST_PRODUCT = 6_000_000
#: With fewer rows than this, reading the weights takes the time.
_FEWEST_ROWS = 32
#: Where the rows vary, the weight is packed for this many.
_TYPICAL_ROWS = 128
#: How many larger counts of rows are tried before a weight is packed in a second layout.
_MOST_TRIES = 4

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
_POINTWISE = Geometry()


def is_large(rows: int, weights: int) -> bool:
    return max(rows, _FEWEST_ROWS) * weights >= _SMALLEST_PRODUCT


def rounded(rows: int) -> int:
    """Round up to a multiple of four, and by less than a sixteenth beyond that.

    oneDNN writes a kernel for each count of rows, in half a millisecond, and keeps it.
    """
    step = 4 if rows < 128 else 1 << rows.bit_length() - 5
    return rows + -rows % step


class Matrix:
    """A linear layer's weight. If its parts are `stored` in the model, they cost no memory."""

    def __init__(self, parts: Sequence[Tensor], stored: bool) -> None:
        self.outputs, self.inputs = sum(map(len, parts)), parts[0].size(1)
        self.size = self.outputs * self.inputs
        self._keep = stored or not is_large(1, self.size)
        self.packed = Packed([part[:, :, None, None] for part in parts], _POINTWISE, self._keep)
        self.one_row = row_product(parts) if is_large(1, self.size) else None
        #: For the rows that do not pay for a call to oneDNN.
        self.plain = None if self.one_row else self.packed.dense().flatten(1)
        self._choices: dict[tuple[int, int], tuple[int, Tensor]] = {}

    def for_rows(self, rows: int, varying: bool) -> tuple[int, Tensor]:
        """Return at least as many rows, and the weight in the layout for that many."""
        key = rounded(rows) if varying else rows, torch.get_num_threads()
        choice = self._choices.get(key)
        if choice is None:
            choice = self._choices[key] = self._choose(key[0], varying)
            self.one_row = self.one_row if self._keep else None
        return choice

    def _choose(self, rows: int, varying: bool) -> tuple[int, Tensor]:
        if varying and not self.packed.copies:
            self.packed.made_for((1, self.inputs, _TYPICAL_ROWS, 1))
        count = rows
        for _ in range(_MOST_TRIES + 1):
            if (packed := self.packed.held_for((1, self.inputs, count, 1))) is not None:
                return count, packed
            count = rounded(count + 1)
        return rows, self.packed.made_for((1, self.inputs, rows, 1))


@allocates
def packed_linear(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    activation: Activation,
    bound: float | None,
    varying: bool,
) -> Tensor:
    """The result's storage may have room for a few more rows."""
    *leading, inputs = x.shape
    outputs = matrix.outputs
    if inputs != matrix.inputs:
        raise RuntimeError(f"A layer of {matrix.inputs} inputs was given {inputs}.")
    rows = x.numel() // inputs
    if rows == 1 and (one_row := matrix.one_row):
        result = one_row(x.contiguous()).view(*leading, outputs)
        return activate(result if bias is None else result.add_(bias), *activation)
    if matrix.plain is not None and not is_large(rows, matrix.size):
        return activate(torch.nn.functional.linear(x, matrix.plain, bias), *activation)
    if not rows:
        return x.new_empty((*leading, outputs))
    count, packed = matrix.for_rows(rows, varying)
    x = x.contiguous() if count == rows else _with_room(x, rows, count)
    image = x.as_strided((1, inputs, count, 1), (count * inputs, 1, inputs, inputs))
    result = convolve(image, packed, bias, _POINTWISE, activation, bound)
    return result.as_strided((rows, outputs), (outputs, 1)).view(*leading, outputs)


def _with_room(x: Tensor, rows: int, count: int) -> Tensor:
    """Return the rows in memory that holds `count` of them. What the others hold has no effect."""
    inputs = x.size(-1)
    end = (x.storage_offset() + count * inputs) * x.itemsize
    if x.is_contiguous() and end <= x.untyped_storage().nbytes():
        return x
    return torch.cat((x.reshape(rows, inputs), x.new_zeros((count - rows, inputs))))


def pack_filter(weight: Tensor, geometry: Geometry) -> Packed:
    """A convolution along one dimension runs on an image of one row."""
    padding, stride, dilation, groups = geometry
    if weight.dim() == 3:
        weight = weight.unsqueeze(2)
        padding, stride, dilation = (0, *padding), (1, *stride), (1, *dilation)
    return Packed([weight], Geometry(padding, stride, dilation, groups))


@allocates
def packed_convolution(
    x: Tensor, weight: Packed, bias: Tensor | None, activation: Activation, bound: float | None
) -> Tensor:
    shape = x.shape
    if len(shape) == 3:
        return packed_convolution(x.unsqueeze(2), weight, bias, activation, bound).squeeze(2)
    packed = weight.ready_for(shape)
    if packed is None:
        if not _fits(shape, weight):
            padding, stride, dilation, groups = weight.geometry
            plain = _CONVOLUTIONS[len(shape) - 3]
            return plain(x, weight.dense(), bias, stride, padding, dilation, groups)
        packed = weight.made_for(shape)
    return convolve(x, packed, bias, weight.geometry, activation, bound)


def _fits(image: Shape, weight: Packed) -> bool:
    """Whether the result has any values. If not, torch gives an empty one or raises."""
    padding, _, dilation, groups = weight.geometry
    sides = zip(image[2:], weight.shape[2:], padding, dilation, strict=True)
    return (
        0 not in image
        and image[1] == weight.shape[1] * groups
        and all(size + 2 * pad > step * (taps - 1) for size, taps, pad, step in sides)
    )
