"""Linear layers and convolutions on oneDNN, for inputs of any size.

oneDNN generates a kernel for each shape of input, and chooses a layout of the weight for each
kernel. Rearranging a weight into that layout is called packing. Where no kernel can be trusted, or
oneDNN cannot be called directly, torch's own operator runs the layer.

A layer in sixteen bits keeps its weight in them, and takes its bias in float32.

An activation is applied inside the kernel unless the `bound` on the result leaves room for NaN.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from structio.executors.host.kernels.bounds import SAFE
from structio.executors.host.kernels.one_row import row_product
from structio.executors.host.kernels.operators import activate, allocates
from structio.executors.host.kernels.validation import SIXTEEN_BITS, checked_kernel, convolve
from structio.locks import cached_property, new_lock
from structio.torch_private import onednn
from structio.torch_private.onednn import (
    NO_ACTIVATION,
    NO_SIDES,
    Activation,
    Dtypes,
    Geometry,
    Problem,
    Shape,
)
from structio.torch_private.onednn_direct import TYPICAL_ROWS, Kernel, multiplies_natively

FLOATS = torch.float32, *SIXTEEN_BITS
#: A matrix product earns back the cost of a call to oneDNN from this many multiplications.
_SMALLEST_PRODUCT = 1_000_000
#: Where rows vary and no activation is fused, it must also earn back generating the kernels.
_SMALLEST_VARYING_PRODUCT = 32_000_000
#: From this many weights, a call to oneDNN pays for any number of rows.
_LARGE_MATRIX = 150_000
#: From this many rows, torch's own product beats oneDNN's on weights that are not packed.
_MOST_UNPACKED_ROWS = 256
#: With fewer rows, reading a sixteen-bit weight takes the time, and widening it would double that.
FEWEST_WIDENED_ROWS = 4
#: Up to this many rows, a kernel for each count saves more than it costs to generate.
_MOST_EXACT_ROWS = 64
#: How many larger counts of rows are tried before a weight is packed in a second layout.
_MOST_TRIES = 4
#: Where sizes vary, a convolution's weight from this size is not worth keeping in several layouts.
_ONE_LAYOUT_BYTES = 1 << 20

#: By the dtype of the weight.
_DTYPES = {
    **{dtype: Dtypes(dtype, dtype, dtype) for dtype in FLOATS},
    torch.int8: Dtypes(torch.uint8, torch.int8, torch.float32),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
#: A kernel, and the weight as it is packed for it. None leaves the layer to torch.
_Choice = tuple[Kernel, Tensor] | None


def is_large(rows: int, weights: int) -> bool:
    """Whether a product of this many rows with this many weights is worth a call to oneDNN."""
    return weights >= _LARGE_MATRIX or rows * weights >= _SMALLEST_PRODUCT


def round_up_rows(rows: int) -> int:
    """Round up to a multiple of four, and from 256 by less than 3%.

    oneDNN generates a kernel for each count of rows, in a fifth of a millisecond, and keeps it.
    """
    step = 4 if rows < 256 else 1 << (rows.bit_length() - 6)
    return rows + -rows % step


class PackedWeight:
    """A convolution's weight, given in `parts` that lie along its outputs.

    It is packed when it is first needed, and once for each layout. The parts are then dropped,
    unless it is told to `keep` them. With `one_layout`, it prefers one layout for all shapes to the
    fastest for each.
    """

    def __init__(
        self, parts: Sequence[Tensor], geometry: Geometry, *, keep: bool, one_layout: bool
    ) -> None:
        self._parts, self.geometry, self._keep, self._one_layout = parts, geometry, keep, one_layout
        self.shape, self.dtype = (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype
        #: The packed copies, each with the kernel that packed it.
        self.copies: list[tuple[Kernel, Tensor]] = []
        self._lock = new_lock()

    def dense(self) -> Tensor:
        with self._lock:
            if not self._parts:
                kernel, packed = self.copies[0]
                return kernel.unpack(packed).to(self.dtype)
            return torch.cat(list(self._parts)) if len(self._parts) > 1 else self._parts[0]

    def _choose(self, image: Shape, biased: bool, activation: Activation, pack: bool) -> _Choice:
        """Find the kernel for an image. Unless it may `pack`, it must read a copy that exists."""
        dtypes, fused = _DTYPES[self.dtype], Activation(*activation)
        problem = Problem(tuple(image), self.shape, self.geometry, biased, fused, dtypes)
        kernel = checked_kernel(problem, self._one_layout, torch.get_num_threads())
        if kernel is None:
            return None
        with self._lock:
            for maker, packed in self.copies:
                if kernel.has_layout_of(maker):
                    return kernel, packed
            if not pack:
                return None
            self.copies.append((kernel, kernel.pack(self.dense())))
            if not self._keep:
                self._parts = ()
            return self.copies[-1]


class LinearWeight(PackedWeight):
    """A linear layer's weight. If its parts are `stored` in the model, they cost no memory."""

    def __init__(self, parts: Sequence[Tensor], stored: bool) -> None:
        self.outputs, self.inputs = sum(map(len, parts)), parts[0].size(1)
        self.size = self.outputs * self.inputs
        # In other dtypes, torch's products are no match for oneDNN's at any size.
        is_float32 = parts[0].dtype == torch.float32
        self.is_small = is_float32 and not is_large(1, self.size)
        super().__init__(parts, NO_SIDES, keep=stored or self.is_small, one_layout=False)
        self.one_row = row_product(parts) if is_float32 and not self.is_small else None
        self._choices: dict[tuple[object, ...], _Choice] = {}

    @cached_property
    def matrix(self) -> Tensor:
        """The weight as torch's operators take it."""
        return self.dense()

    def for_rows(self, rows: int, varying: bool, biased: bool, activation: Activation) -> _Choice:
        """Return a kernel for at least this many rows."""
        if varying and rows > _MOST_EXACT_ROWS:
            rows = round_up_rows(rows)
        key = rows, biased, activation, torch.get_num_threads()
        choice = self._choices.get(key)
        if choice is None and key not in self._choices:
            choice = self._choices[key] = self._search(rows, varying, biased, activation)
            if not self._parts:
                self.one_row = None  # It would keep the parts alive.
        return choice

    def _search(self, rows: int, varying: bool, biased: bool, activation: Activation) -> _Choice:
        """Prefer a kernel for a few more rows to a second packed copy.

        One row is the exception, since a language model runs it for every token.
        """

        def choose(count: int, pack: bool) -> _Choice:
            return self._choose((count, self.inputs), biased, activation, pack)

        if rows > 1:
            if varying and not self.copies:
                choose(TYPICAL_ROWS, pack=True)
            count = rows
            for _ in range(_MOST_TRIES + 1 if self.copies else 0):
                if choice := choose(count, pack=False):
                    return choice
                count = round_up_rows(count + 1)
        return choose(rows, pack=True)


@allocates
def packed_linear(
    x: Tensor,
    weight: LinearWeight,
    bias: Tensor | None,
    activation: Activation,
    bound: float,
    varying: bool,
) -> Tensor:
    """Run a linear layer. The result's storage may have room for a few more rows."""
    *leading, inputs = x.shape
    if inputs != weight.inputs:
        raise RuntimeError(f"A layer of {weight.inputs} inputs was given {inputs}.")
    rows, shape = math.prod(leading), (*leading, weight.outputs)
    if rows == 1 and (one_row := weight.one_row):
        result = one_row(x.contiguous()).view(shape)
        return activate(result if bias is None else result.add_(bias), *activation)
    if weight.is_small:
        bare = varying and activation[0] == "none"
        if rows * weight.size < (_SMALLEST_VARYING_PRODUCT if bare else _SMALLEST_PRODUCT):
            return activate(torch.nn.functional.linear(x, weight.matrix, bias), *activation)
    if not rows:
        return x.new_empty(shape)
    fused = activation if bound < SAFE else NO_ACTIVATION
    choice = weight.for_rows(rows, varying, bias is not None, fused)
    if choice is None:
        return unpacked_linear(x, weight.matrix, bias, activation)
    kernel, packed = choice
    problem = kernel.problem
    if widens := problem.dtypes.image != weight.dtype:
        x = x.float()
    result = kernel(with_room(x, rows, problem.image[0]), packed, bias).resize_(shape)
    if widens:
        result = result.to(weight.dtype)
    return result if problem.activation == activation else activate(result, *activation)


@allocates
def unpacked_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation
) -> Tensor:
    """Run a linear layer on a weight as it is stored, which may differ on every call."""
    outputs, inputs = weight.shape
    rows, dtype = x.numel() // inputs if x.size(-1) == inputs else 0, x.dtype
    if dtype != torch.float32:
        if rows >= FEWEST_WIDENED_ROWS and not multiplies_natively(dtype):
            return unpacked_linear(x.float(), weight.float(), bias, activation).to(dtype)
        bias = None if bias is None else bias.to(dtype)
    elif rows == 1:
        result = row_product([weight])(x.contiguous()).view(*x.shape[:-1], outputs)
        return activate(result if bias is None else result.add_(bias), *activation)
    elif 0 < rows < _MOST_UNPACKED_ROWS and weight.is_contiguous():
        result = onednn.linear(x.reshape(rows, inputs), weight, bias)
        return activate(result.view(*x.shape[:-1], outputs), *activation)
    return activate(torch.nn.functional.linear(x, weight, bias), *activation)


def with_room(x: Tensor, rows: int, count: int) -> Tensor:
    """Return the rows in memory that holds `count` of them. What the others hold has no effect."""
    x = x.resolve_neg() if x.is_neg() else x
    if rows == count:
        return x.contiguous()
    inputs = x.size(-1)
    end = (x.storage_offset() + count * inputs) * x.itemsize
    if x.is_contiguous() and end <= x.untyped_storage().nbytes():
        return x
    return torch.constant_pad_nd(x.flatten(), (0, (count - rows) * inputs))


class ConvolutionWeight(PackedWeight):
    """A convolution's weight. One along a single dimension runs on an image of one row."""

    def __init__(self, weight: Tensor, geometry: Geometry, varying: bool) -> None:
        padding, stride, dilation, groups, extras = geometry
        if weight.dim() == 3:
            weight, extras = weight.unsqueeze(2), None if extras is None else (0, *extras)
            geometry = Geometry((0, *padding), (1, *stride), (1, *dilation), groups, extras)
        if extras is not None:
            weight = weight.transpose(0, 1)
        one_layout = varying and weight.nbytes >= _ONE_LAYOUT_BYTES
        super().__init__([weight], geometry, keep=False, one_layout=one_layout)
        self._latest: tuple[object, _Choice] = None, None

    def for_image(self, image: Shape, biased: bool, activation: Activation) -> _Choice:
        """Return a kernel for this shape. There is none if the result is empty or an error."""
        key = image, biased, activation, torch.get_num_threads()
        latest, choice = self._latest
        if key != latest:
            result = Problem(image, self.shape, self.geometry, biased, activation).result
            fits = min(*image, *result) > 0 and image[1] == self.shape[1] * self.geometry.groups
            choice = self._choose(image, biased, activation, pack=True) if fits else None
            self._latest = key, choice
        return choice


@allocates
def packed_convolution(
    x: Tensor, weight: ConvolutionWeight, bias: Tensor | None, activation: Activation, bound: float
) -> Tensor:
    shape = x.shape
    if len(shape) == 3:
        return packed_convolution(x.unsqueeze(2), weight, bias, activation, bound).squeeze(2)
    fused = activation if bound < SAFE else NO_ACTIVATION
    choice = weight.for_image(shape, bias is not None, fused)
    if choice is None:
        result = convolve(x.float(), weight.dense().float(), bias, weight.geometry)
        return activate(result.to(weight.dtype), *activation)
    kernel, packed = choice
    x = x.resolve_neg() if x.is_neg() else x
    if widens := kernel.problem.dtypes.image != weight.dtype:
        x = x.float()
    result = kernel(x.contiguous(memory_format=_CHANNELS_LAST[len(shape)]), packed, bias)
    if widens:
        result = result.to(weight.dtype)
    return result if kernel.problem.activation == activation else activate(result, *activation)


def plain_bias(x: Tensor) -> Tensor:
    """Return a bias as oneDNN's kernels read it: in float32, with just its values, in order."""
    return x.resolve_neg().contiguous().float()
