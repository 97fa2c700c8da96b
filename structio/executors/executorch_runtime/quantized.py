"""Write int8 operations as ExecuTorch's back ends look for them: in floats, between conversions.

A back end wants a scale for each tensor. An int8 operation holds only the ratios of its tensors'
scales, rounded so that all kernels give the same bits, and an archive keeps no more than that. So
scales are found here that give exactly those ratios. An operation for which there are none stays
as it is, and the portable kernels run its decomposition.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from structio.executors.staging.scales import ScaleSolver
from structio.ops import quantized
from structio.program import Program, TensorSpec, spec_of
from structio.program.operators import is_view
from structio.program.passes.editing import Editor, arguments_of, aten, calls, operand_of
from structio.torch_private.operators import Operator

_RANGE = quantized.LOW, quantized.HIGH, torch.int8
_CONVERSIONS = (quantized.quantize, quantized.dequantize)
_LAYERS = (quantized.conv2d, quantized.linear)
#: The float form of each operation on one tensor, and the arguments that it takes over.
_FLOAT_FORMS: dict[object, tuple[Operator, str]] = {
    quantized.conv2d: (aten.conv2d.default, "stride padding dilation groups"),
    quantized.linear: (aten.linear.default, ""),
    quantized.mean: (aten.mean.dim, "dims keepdim"),
    quantized.avg_pool2d: (aten.avg_pool2d.default, "kernel stride padding"),
    quantized.max_pool2d: (aten.max_pool2d.default, "kernel stride padding dilation ceil_mode"),
}
#: The operations that back ends have patterns for.
PATTERNS = (*_CONVERSIONS, quantized.add, *_FLOAT_FORMS)


def _ratios(node: fx.Node, xnnpack: bool) -> list[tuple[fx.Node, float]] | None:
    """Return each int8 operand's scale over the result's, or None if back ends have no pattern."""
    spec = node.meta.get("spec")
    if not (isinstance(spec, TensorSpec) and spec.dtype is torch.int8):
        return None
    if node.target in _LAYERS:  # The scales of their weights make up for any others.
        return []
    if node.target is quantized.max_pool2d or is_view(node.target):
        return [(operand_of(node), 1.0)]
    if node.target not in PATTERNS:
        return None
    given = arguments_of(node)
    if node.target is quantized.add:
        return [(given["a"], given["a_multiplier"]), (given["b"], abs(given["b_multiplier"]))]
    if node.target is quantized.mean and not xnnpack:
        return [(given["x"], given["multiplier"])]
    if node.target in (quantized.mean, quantized.avg_pool2d) and xnnpack:
        sizes = given.get("kernel") or [spec_of(given["x"]).shape[dim] for dim in given["dims"]]
        return [(given["x"], given["multiplier"] * math.prod(sizes))]
    return None


def with_conversions(
    program: Program, weights: Sequence[Tensor], xnnpack: bool
) -> tuple[Program, list[Tensor]]:
    """Return the program in ExecuTorch's `quantized_decomposed` operations, and its weights.

    XNNPACK wants a bias stored as floats, and has means. Arm's back ends want a bias in int32, and
    have sums.
    """
    if not any(calls(program, {quantized.quantize})):
        return program, list(weights)
    program = program.copy()
    writer = _PatternWriter(program, weights, xnnpack)
    # The conversions come first, because their scales are given.
    solved = set()
    for node in calls(program, _CONVERSIONS):
        integers = node if node.target is quantized.quantize else operand_of(node)
        if writer.scales.tie(integers, arguments_of(node)["scale"], None):
            solved.add(node)
    for node in program.operations:
        ratios = _ratios(node, xnnpack)
        if ratios is not None and all(writer.scales.tie(x, ratio, node) for x, ratio in ratios):
            solved.add(node)
    for node in sorted(solved):
        writer.rewrite(node)

    used = {node: tensor for node, tensor in writer.weights.items() if node.users}
    for node in writer.weights.keys() - used.keys():
        program.graph.erase_node(node)
    program = Program(program.graph, len(used), exact=program.exact)
    return program, [used[node] for node in program.weights]


def mark_patterns(graph: fx.Graph) -> None:
    """Mark the operations between conversions as Arm's quantizer does, for Arm's partitioners."""
    inside: set[fx.Node] = set()
    for node in graph.nodes:
        if getattr(node.target, "namespace", "") == "quantized_decomposed":
            if "dequantize" in str(node.target):
                inside.add(node)
        elif node.all_input_nodes and inside.issuperset(node.all_input_nodes):
            inside.add(node)
    for node in reversed(graph.nodes):
        ends = (user in inside or ".quantize_per" in str(user.target) for user in node.users)
        if node in inside and node.users and all(ends):
            node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}
        else:
            inside.discard(node)


class _PatternWriter:
    """Rewrites an operation as: dequantize its operands, compute in floats, and quantize."""

    def __init__(self, program: Program, weights: Sequence[Tensor], xnnpack: bool) -> None:
        self.weights = dict(zip(program.weights, weights, strict=True))
        self.scales = ScaleSolver()
        self._graph, self._xnnpack = program.graph, xnnpack
        self._ops = torch.ops.quantized_decomposed
        #: The zero point of each result that has been rewritten.
        self._zeros: dict[fx.Node, int] = {}

    def rewrite(self, node: fx.Node) -> None:
        """The node itself becomes the last step of its pattern, so that it keeps its scale."""
        given, edit = arguments_of(node), Editor(node)
        # A view or a maximum has the zero point of its operand.
        zero = given.get("zero", self._zeros.get(operand_of(node)))
        if zero is None:
            return
        if node.target is quantized.dequantize:
            edit.replace(edit.cast(self._dequantized(edit, given["x"], zero), given["dtype"]))
            return
        if node.target is quantized.quantize:
            value = edit.cast(given["x"], torch.float32)
        else:
            target, args = self._float_form(edit, zero)
            value = edit.call(target, *args, like=_as_float(node))
        scale = self.scales[node]
        bounds = given.get("low", quantized.LOW), given.get("high", quantized.HIGH)
        if bounds != (quantized.LOW, quantized.HIGH):
            value = edit.call(aten.hardtanh.default, value, *((n - zero) * scale for n in bounds))
        node.target, node.kwargs = self._ops.quantize_per_tensor.default, {}
        node.args, self._zeros[node] = (value, scale, zero, *_RANGE), zero

    def _dequantized(self, edit: Editor, x: fx.Node, zero: int) -> fx.Node:
        target = self._ops.dequantize_per_tensor.default
        return edit.call(target, x, self.scales[x], zero, *_RANGE, like=_as_float(x))

    def _float_form(self, edit: Editor, zero: int) -> tuple[Callable[..., object], list[object]]:
        """Return the operation that computes a node in floats, and its arguments."""
        node, given = edit.node, arguments_of(edit.node)
        assert callable(node.target)
        if node.target is quantized.add:
            function = aten.add.Tensor if given["b_multiplier"] > 0 else aten.sub.Tensor
            return function, [self._dequantized(edit, given[x], given[f"{x}_zero"]) for x in "ab"]
        x = self._dequantized(edit, operand_of(node), given.get("x_zero", zero))
        if node.target not in _FLOAT_FORMS:  # A view.
            return node.target, [x, *node.args[1:]]
        function, names = _FLOAT_FORMS[node.target]
        if node.target is quantized.mean and not self._xnnpack:
            function = aten.sum.dim_IntList
        parameters = self._weight_and_bias(edit) if node.target in _LAYERS else []
        return function, [x, *parameters, *(given[name] for name in names.split())]

    def _weight_and_bias(self, edit: Editor) -> list[fx.Node]:
        given = arguments_of(edit.node)
        ratios = self.weights[given["multiplier"]].double() * quantized.MULTIPLIER_UNIT
        sum_scales = ratios.clamp(min=quantized.MULTIPLIER_UNIT**2) * self.scales[edit.node]

        def dequantized(stored: fx.Node, scales: Tensor) -> fx.Node:
            dtype, target = spec_of(stored).dtype, self._ops.dequantize_per_channel.default
            grid = self._weight(scales.float()), self._weight(torch.zeros_like(scales).long())
            high = torch.iinfo(dtype).max
            return edit.call(target, stored, *grid, 0, -high, high, dtype, like=_as_float(stored))

        weight = dequantized(given["weight"], sum_scales / self.scales[given["x"]])
        if self._xnnpack:
            return [weight, self._weight((self.weights[given["bias"]] * sum_scales).float())]
        return [weight, dequantized(given["bias"], sum_scales)]

    def _weight(self, tensor: Tensor) -> fx.Node:
        with self._graph.inserting_before():
            node = self._graph.placeholder("grid")
        node.meta.update(name=node.name, spec=TensorSpec.of(tensor))
        self.weights[node] = tensor
        return node


def _as_float(node: fx.Node) -> TensorSpec:
    return spec_of(node)._replace(dtype=torch.float32)
