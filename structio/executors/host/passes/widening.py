"""Multiply sixteen-bit tensors in float32 on processors that have no instructions for them.

torch's own kernels for that case add up in float32 too, and are 3 to 25 times slower. This is for
the products that are left once the layers have been given to oneDNN.
"""

import torch
from torch import fx

from structio.executors.host.kernels.layers import FEWEST_WIDENED_ROWS
from structio.executors.host.kernels.validation import SIXTEEN_BITS
from structio.program import Program, spec_of
from structio.program.operators import MATRIX_PRODUCTS, PRODUCTS
from structio.program.passes.editing import Editor, is_pure, is_tensor
from structio.torch_private import onednn, onednn_direct


def widen_products(program: Program) -> None:
    for node in program.operations:
        if node.target in PRODUCTS and is_pure(node) and _is_emulated(node):
            _widen(node)


def _is_emulated(node: fx.Node) -> bool:
    spec = spec_of(node)
    if spec.dtype not in SIXTEEN_BITS or spec.device.type != "cpu":
        return False
    few_rows = not spec.shape or int(spec.numel) < FEWEST_WIDENED_ROWS * int(spec.shape[-1])
    if few_rows and node.target in MATRIX_PRODUCTS:
        return False
    return onednn.is_available() and not onednn_direct.multiplies_natively(spec.dtype)


def _widen(node: fx.Node) -> None:
    edit, spec = Editor(node), spec_of(node)

    def wide(x: fx.Node) -> fx.Node:
        return edit.cast(x, torch.float32) if is_tensor(x) and spec_of(x).dtype == spec.dtype else x

    edit.replace(edit.cast(edit.call_in(torch.float32, wide), spec.dtype))
