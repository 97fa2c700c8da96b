"""Give the int8 operations to the host's kernels. What is declined runs as its reference does.

The kernels of calibrated operations take and give uint8. Each is wrapped in conversions, which go
away between two kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from structio.executors.host.kernels import int8
from structio.executors.host.kernels.int8 import shifted
from structio.executors.host.kernels.per_row import RowLayer, int8_linear_per_row
from structio.ops import per_row, quantized
from structio.program import Program, spec_of, varies
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    fixed_shape,
    operand_of,
    shape_of,
)
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private import fbgemm, onednn_int8
from structio.torch_private.onednn import NO_ACTIVATION, Geometry, Problem


def lower_int8(program: Program) -> None:
    nodes = list(calls(program, _LOWERINGS))
    if not nodes or not onednn_int8.available():
        return
    known = weight_only_nodes(program)
    for node in nodes:
        spec, given = spec_of(node), arguments_of(node)
        if node in known or spec.device.type != "cpu" or spec.numel == 0:
            continue
        edit, late_bias = Editor(node), None
        if node.target is per_row.linear and given["bias"] not in known:
            late_bias, given["bias"] = given["bias"], None
        # A layer's tensors are packed in advance.
        tensors = [x for x in given.values() if isinstance(x, fx.Node)]
        if "weight" in given and not known.issuperset(tensors[1:]):
            continue
        if new := _LOWERINGS[node.target](edit, *given.values()):
            edit.replace(new if late_bias is None else edit.call(aten.add.Tensor, new, late_bias))


def _unsigned(edit: Editor, x: fx.Node) -> fx.Node:
    if x.target is int8.to_signed:
        return operand_of(x)
    return edit.call(int8.to_unsigned, x, like=spec_of(x)._replace(dtype=torch.uint8))


def _signed(edit: Editor, kernel: Callable[..., Tensor], *args: object) -> fx.Node:
    """Call a kernel, and convert its result to int8."""
    spec = spec_of(edit.node)
    result = edit.call(kernel, *args, like=spec._replace(dtype=torch.uint8))
    return edit.call(int8.to_signed, result, like=spec)


def _conv2d(edit: Editor, x: fx.Node, *rest: Any) -> fx.Node | None:
    tensors, (stride, padding, dilation, groups), zeros = rest[:3], rest[3:7], rest[7:]
    if varies(shape_of(x)):
        return None
    image, geometry = fixed_shape(x), Geometry.of(2, padding, stride, dilation, groups)
    if not int8.is_exact(Problem(image, fixed_shape(tensors[0]), geometry, True, NO_ACTIVATION)):
        return None
    layer = edit.compute(int8.pack_layer, *tensors, geometry, image, shifted(zeros))
    return _signed(edit, int8.int8_conv2d, _unsigned(edit, x), layer)


def _linear(edit: Editor, x: fx.Node, *rest: Any) -> fx.Node | None:
    tensors, zeros = rest[:3], rest[3:]
    if varies(shape_of(x)):
        return None
    *rows, width = fixed_shape(x)
    image = (1, width, 1, math.prod(rows))
    layer = edit.compute(int8.pack_layer, *tensors, Geometry(), image, shifted(zeros))
    return _signed(edit, int8.int8_linear, _unsigned(edit, x), layer)


def _add(edit: Editor, a: fx.Node, b: fx.Node, *rest: Any) -> fx.Node | None:
    if shape_of(a) != shape_of(edit.node):
        return None
    (a_zero, b_zero), (a_factor, b_factor) = shifted(rest[:2]), rest[2:4]
    zero, low, high = shifted(rest[4:])
    offset = zero - a_zero * a_factor - b_zero * b_factor
    operands = _unsigned(edit, a), _unsigned(edit, b)
    return _signed(edit, int8.int8_add, *operands, a_factor, b_factor, offset, low, high)


def _max_pool2d(edit: Editor, x: fx.Node, *window: object) -> fx.Node:
    return _signed(edit, onednn_int8.int8_max_pool2d, _unsigned(edit, x), *window)


def _lookup(edit: Editor, x: fx.Node, table: fx.Node) -> fx.Node:
    return _signed(edit, int8.int8_lookup, _unsigned(edit, x), _unsigned(edit, table))


def _quantize(edit: Editor, x: fx.Node, scale: float, zero: int) -> fx.Node:
    return _signed(edit, int8.quantize, x, scale, zero + int8.SHIFT)


def _dequantize(edit: Editor, x: fx.Node, scale: float, zero: int, dtype: torch.dtype) -> fx.Node:
    args = (_unsigned(edit, x), scale, zero + int8.SHIFT, dtype)
    return edit.call(int8.dequantize, *args, like=spec_of(edit.node))


def _linear_per_row(edit: Editor, x: fx.Node, *layer: object) -> fx.Node | None:
    if not fbgemm.available():
        return None
    packed = edit.compute(RowLayer, *layer)
    return edit.call(int8_linear_per_row, x, packed, varies(shape_of(x)), like=spec_of(edit.node))


_LOWERINGS: dict[object, Callable[..., fx.Node | None]] = {
    quantized.conv2d: _conv2d,
    quantized.linear: _linear,
    quantized.add: _add,
    quantized.max_pool2d: _max_pool2d,
    quantized.lookup: _lookup,
    quantized.quantize: _quantize,
    quantized.dequantize: _dequantize,
    per_row.linear: _linear_per_row,
}
