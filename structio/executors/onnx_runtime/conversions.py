"""Write int8 operations for a file: in floats, between `DequantizeLinear` and `QuantizeLinear`.

Runtimes fuse that form into their integer kernels. Some take for granted that a tensor is converted
back with the scale that it was made with, so each tensor gets one scale.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.executors.onnx_runtime.common import narrow_weights
from structio.executors.staging.scales import ScaleSolver
from structio.ops import quantized
from structio.program import Program, TensorSpec, spec_of
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    fixed_shape,
    operand_of,
)

# This operation has no kernel, only a rule. It takes int8, or uint8 with a zero point of 128.
_library = torch.library.Library("structio_onnx", "FRAGMENT")
_library.define("dequantize_channels(Tensor weight, Tensor scales) -> Tensor")
_DEQUANTIZE_CHANNELS = torch.ops.structio_onnx.dequantize_channels.default

_CONVERSIONS = (quantized.quantize, quantized.dequantize)
_LAYERS = (quantized.conv2d, quantized.linear)
#: The operations that become the float operation with these arguments, besides their operands.
_FLOAT_FORMS: dict[object, tuple[Any, str]] = {
    quantized.add: (aten.add.Tensor, ""),
    quantized.mul: (aten.mul.Tensor, ""),
    quantized.mean: (aten.mean.dim, "dims keepdim"),
    quantized.avg_pool2d: (aten.avg_pool2d.default, "kernel stride padding"),
}


def with_conversions(program: Program, weights: Sequence[Tensor]) -> tuple[Program, list[Tensor]]:
    if not any(calls(program, {quantized.quantize})):
        return program, list(weights)
    program = program.copy()
    writer = _ConversionWriter(program, weights)
    for node in list(calls(program, {*_CONVERSIONS, *_LAYERS, *_FLOAT_FORMS})):
        writer.rewrite(node)
    for node in [node for node in writer.weights if not node.users]:
        program.graph.erase_node(node)
        del writer.weights[node]
    program = dataclasses.replace(program, weight_count=len(writer.weights))
    return program, [writer.weights[node] for node in program.weights]


def _ratios(node: fx.Node, scales: ScaleSolver) -> dict[str, float]:
    """Return the scale that each operand of one of `_FLOAT_FORMS` needs, over the result's."""
    given = arguments_of(node)
    if node.target is quantized.add:
        return {"a": given["a_multiplier"], "b": given["b_multiplier"]}
    if node.target is quantized.mul:
        first = scales[given["a"]]
        return {"a": first / scales[node], "b": given["multiplier"] / first}
    sizes = given.get("kernel") or [fixed_shape(given["x"])[dim] for dim in given["dims"]]
    return {"x": given["multiplier"] * math.prod(sizes)}


def _solve(program: Program) -> ScaleSolver:
    """Choose each tensor's scale. Layers leave it free, since their weights' scales can adapt."""

    def is_int8(node: fx.Node) -> bool:
        return getattr(node.meta.get("spec"), "dtype", None) is torch.int8

    scales, rescaling = ScaleSolver(), {*_LAYERS, *_FLOAT_FORMS, quantized.lookup}
    for node in filter(is_int8, program.operations):
        if node.target not in rescaling:
            for operand in filter(is_int8, node.all_input_nodes):
                scales.tie(operand, 1, node)
    for node in calls(program, _CONVERSIONS):
        integers = node if node.target is quantized.quantize else operand_of(node)
        scales.tie(integers, arguments_of(node)["scale"], None)
    for node in calls(program, _FLOAT_FORMS.keys() - {quantized.mul}):
        for name, ratio in _ratios(node, scales).items():
            scales.tie(arguments_of(node)[name], ratio, node)
    for node in calls(program, {quantized.mul}):
        given = arguments_of(node)
        scales.tie(given["a"], scales[given["a"]], None)
        scales.tie(node, scales[given["a"]] / given["multiplier"], given["b"])
    return scales


class _ConversionWriter:
    def __init__(self, program: Program, weights: Sequence[Tensor]) -> None:
        self.weights = dict(zip(program.weights, weights, strict=True))
        self._graph, self._scales = program.graph, _solve(program)

    def rewrite(self, node: fx.Node) -> None:
        edit, given, scale = Editor(node), arguments_of(node), self._scales[node]
        if node.target is quantized.dequantize:
            floats = self._floats(edit, given["x"], given["zero"], given["scale"])
            result = edit.cast(floats, given["dtype"])
        elif node.target is quantized.quantize:
            result = self._integers(edit, _times(edit, given["x"], scale / given["scale"]))
        elif node.target is quantized.conv2d:
            window = (given[name] for name in ("stride", "padding", "dilation", "groups"))
            result = self._layer(edit, given["x"], fixed_shape(node), *window)
        elif node.target is quantized.linear:
            # OpenCV fails on a `Gemm` in this form, so this is a convolution over one column.
            *leading, depth = fixed_shape(given["x"])
            rows, features = math.prod(leading), fixed_shape(node)[-1]
            image = edit.permute(edit.reshape(given["x"], [1, rows, 1, depth]), [0, 3, 1, 2])
            result = self._layer(edit, image, (1, features, rows, 1))
            result = edit.reshape(edit.permute(result, [0, 2, 3, 1]), fixed_shape(node))
        else:
            target, names = _FLOAT_FORMS[node.target]
            operands = [
                self._floats(edit, given[x], given[f"{x}_zero"], ratio * scale)
                for x, ratio in _ratios(node, self._scales).items()
            ]
            rest = (given[name] for name in names.split())
            floats = edit.call(target, *operands, *rest, shape=fixed_shape(node))
            result = self._integers(edit, floats)
        self._scales.tie(result, 1, node)
        node.replace_all_uses_with(result)
        self._graph.erase_node(node)

    def _floats(self, edit: Editor, x: fx.Node, zero: int, wanted: float) -> fx.Node:
        """Return `(x - zero) * wanted`. That takes a product only if the scales conflict."""
        return _times(edit, _dequantized(edit, x, self._scales[x], zero), wanted / self._scales[x])

    def _integers(self, edit: Editor, floats: fx.Node) -> fx.Node:
        """Quantize the result of the node that is being edited."""
        given, scale = arguments_of(edit.node), self._scales[edit.node]
        zero, like = given["zero"], spec_of(floats).dense()._replace(dtype=torch.int8)
        result = edit.call(quantized.quantize, floats, scale, zero, like=like)
        bounds = given.get("low", quantized.LOW), given.get("high", quantized.HIGH)
        if bounds == (quantized.LOW, quantized.HIGH):
            return result
        # ONNX Runtime would not fuse a layer with a clamp before its conversion.
        floats = _dequantized(edit, result, scale, zero)
        clamped = edit.call(aten.hardtanh.default, floats, *((n - zero) * scale for n in bounds))
        return edit.call(quantized.quantize, clamped, scale, zero, like=like)

    def _layer(self, edit: Editor, x: fx.Node, shape: Sequence[int], *window: Any) -> fx.Node:
        given = arguments_of(edit.node)
        weight, bias, multiplier = (
            self.weights[given[n]] for n in ("weight", "bias", "multiplier")
        )
        weight = weight.reshape(*weight.shape, *[1] * (4 - weight.dim()))
        # The depthwise kernel sums in 32 bits. Other wide weights need the slower one for uint8.
        depthwise = len(weight) > 1 and weight.shape[:2] == (given.get("groups"), 1)
        if not depthwise and not narrow_weights([weight]):
            weight = (weight.int() - quantized.LOW).to(torch.uint8)
        scale = self._scales[given["x"]]
        sum_scales = multiplier.double() * quantized.MULTIPLIER_UNIT * self._scales[edit.node]
        operands = [_dequantized(edit, x, scale, given["x_zero"])]
        for part, tensor, scales in (
            ("weight", weight, sum_scales / scale),
            ("bias", bias, sum_scales),
        ):
            name = given[part].meta["name"]
            stored = self._weight(name, tensor), self._weight(f"{name}.scale", scales.float())
            like = TensorSpec.of(tensor)._replace(dtype=torch.float32)
            operands.append(edit.call(_DEQUANTIZE_CHANNELS, *stored, like=like))
        return self._integers(edit, edit.call(aten.conv2d.default, *operands, *window, shape=shape))

    def _weight(self, name: str, tensor: Tensor) -> fx.Node:
        with self._graph.inserting_before():
            node = self._graph.placeholder("stored")
        node.meta.update(name=name, spec=TensorSpec.of(tensor))
        self.weights[node] = tensor
        return node


def _dequantized(edit: Editor, x: fx.Node, scale: float, zero: int) -> fx.Node:
    like = spec_of(x).dense()._replace(dtype=torch.float32)
    return edit.call(quantized.dequantize, x, scale, zero, torch.float32, like=like)


def _times(edit: Editor, x: fx.Node, factor: float) -> fx.Node:
    return x if math.isclose(factor, 1, rel_tol=1e-6) else edit.call(aten.mul.Tensor, x, factor)
