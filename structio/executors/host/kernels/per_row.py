"""Run the layers of `precision="int8"`: FBGEMM rounds the rows, and oneDNN multiplies them."""

import functools
import math

import torch
from torch import Tensor

from structio.executors.host.kernels.layers import LinearWeight, packed_linear, with_room
from structio.executors.host.kernels.operators import allocates
from structio.locks import cached_property
from structio.ops import per_row
from structio.torch_private import fbgemm, onednn_int8
from structio.torch_private.onednn import NO_ACTIVATION


@functools.cache
def _rotation(block: int) -> LinearWeight:
    return LinearWeight([per_row.hadamard(block)], stored=True)


class RowLayer:
    """One layer, from the arguments of `per_row.linear` that follow its input."""

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None, block: int) -> None:
        self.outputs, self.inputs = weight.shape
        # FBGEMM puts each row's step and offset after it. Those bytes get weights of zero.
        self.weight = LinearWeight([torch.constant_pad_nd(weight, [0, fbgemm.TAIL])], stored=False)
        self.scale, self.sums = scale.contiguous(), weight.sum(1) * scale
        self.bias = None if bias is None else bias.clone()
        self.rotation = _rotation(block) if block > 1 else None
        self.round_rows = fbgemm.row_rounder()

    @cached_property
    def by_torch(self) -> onednn_int8.Linear:
        """The product for where oneDNN cannot be called directly."""
        return onednn_int8.Linear(self.weight.dense(), self.scale)


@allocates
def int8_linear_per_row(x: Tensor, layer: RowLayer, varying: bool) -> Tensor:
    """The result's storage may have room for a few more rows."""
    *leading, inputs = x.shape
    if inputs != layer.inputs:
        raise RuntimeError(f"A layer of {layer.inputs} inputs was given {inputs}.")
    if not (rows := math.prod(leading)):
        return x.new_empty(*leading, layer.outputs)
    if rotation := layer.rotation:
        x = packed_linear(x.reshape(-1, rotation.inputs), rotation, None, NO_ACTIVATION, 0, False)
    x = x.reshape(rows, inputs).contiguous()
    levels = layer.round_rows(x)
    if choice := layer.weight.for_rows(rows, varying, False, NO_ACTIVATION):
        kernel, packed = choice
        count = kernel.problem.image[0]
        total = kernel(with_room(levels, rows, count), packed, layer.scale)
        total = total if count == rows else total[:rows]
    else:
        total = layer.by_torch(levels)
    words = (inputs + fbgemm.TAIL) // 4
    numbers, column = levels.view(torch.float32), ((rows, 1), (words, 1))
    step = numbers.as_strided(*column, words - 2)
    # Zero times a row's sum is NaN if any of its values is.
    low = torch.add(numbers.as_strided(*column, words - 1), x.sum(1, True), alpha=0)
    if layer.bias is None:
        total.mul_(step)
    else:
        torch.addcmul(layer.bias, total, step, out=total)
    return total.addcmul_(low, layer.sums).view(*leading, layer.outputs)
