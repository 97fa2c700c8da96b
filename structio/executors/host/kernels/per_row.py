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
    with torch.inference_mode(False):
        return LinearWeight([per_row.hadamard(block)], stored=True)


class RowLayer:
    """One layer, from the arguments of `per_row.linear` that follow its input."""

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None, block: int) -> None:
        self.outputs, self.inputs = weight.shape
        # FBGEMM puts each row's step and offset after it. Those bytes get weights of zero.
        self.weight = LinearWeight([torch.constant_pad_nd(weight, [0, fbgemm.TAIL])], stored=False)
        self.scale, self.sums = scale.contiguous(), weight.sum(1) * scale
        self.bias = torch.zeros_like(scale) if bias is None else bias.clone()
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
        blocks = x.reshape(-1, rotation.inputs)
        x = packed_linear(blocks, rotation, None, NO_ACTIVATION, 0.0, varying)
    x, shape = x.reshape(rows, inputs).contiguous(), (*leading, layer.outputs)
    levels = layer.round_rows(x)
    if choice := layer.weight.for_rows(rows, varying, False, NO_ACTIVATION):
        kernel, packed = choice
        count = kernel.problem.image[0]
        if count == rows:
            total = kernel(levels, packed, layer.scale)
        else:
            total = kernel(with_room(levels, rows, count), packed, layer.scale)[:rows]
    else:
        total = layer.by_torch(levels)
    # A row is `levels * step + low`. Zero times its sum is NaN if any of its values is.
    if rows == 1:
        step, low = fbgemm.last_step_and_low(levels)
        rest = torch.add(layer.bias, layer.sums, alpha=low + 0 * x.sum().item())
        return torch.add(rest, total, alpha=step, out=total).view(shape)
    steps, lows = fbgemm.steps_and_lows(levels)
    torch.addcmul(layer.bias, total, steps, out=total)
    return total.addcmul_(lows.add(x.sum(1, True), alpha=0), layer.sums).view(shape)
