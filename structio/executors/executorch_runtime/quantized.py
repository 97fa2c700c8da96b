"""Spell int8 operations as ExecuTorch's back ends look for them: in floats, between conversions.

An operation here knows only the ratios of its tensors' scales, and a back end wants one scale for
each tensor. So scales are found that give exactly those ratios. An operation for which there are
none stays as it is, and the portable kernels run its decomposition.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.ops import quantized
from structio.program import Program, TensorSpec, spec_of
from structio.program.operators import is_view
from structio.program.passes.editing import Editor, arguments_of, operand_of

aten = torch.ops.aten

_RANGE = quantized.LOW, quantized.HIGH, torch.int8
#: The scale of a tensor that nothing ties to a float.
_FREE_SCALE = 2.0**-4
_LAYERS = (quantized.conv2d, quantized.linear)
#: The operations that back ends have patterns for.
PATTERNS = (
    *(quantized.quantize, quantized.dequantize, *_LAYERS, quantized.add),
    *(quantized.mean, quantized.avg_pool2d, quantized.max_pool2d),
)


class _Scales:
    """Groups of tensors within which the ratios of scales are known. `None` has the scale 1."""

    def __init__(self) -> None:
        self._links: dict[fx.Node, tuple[fx.Node | None, float]] = {}

    def _find(self, node: fx.Node | None) -> tuple[fx.Node | None, float]:
        ratio = 1.0
        while node is not None and node in self._links:
            node, step = self._links[node]
            ratio *= step
        return node, ratio

    def tie(self, node: fx.Node, ratio: float, other: fx.Node | None) -> bool:
        """Have `node`'s scale be `ratio` times `other`'s. Return whether that is possible."""
        (first, a), (second, b) = self._find(node), self._find(other)
        if first is second or not ratio > 0:
            return math.isclose(a, ratio * b, rel_tol=1e-7)
        if first is not None:
            self._links[first] = second, ratio * b / a
        elif second is not None:
            self._links[second] = first, a / (ratio * b)
        return True

    def __getitem__(self, node: fx.Node) -> float:
        root, ratio = self._find(node)
        return ratio if root is None else ratio * _FREE_SCALE


def _ratios(node: fx.Node, xnnpack: bool) -> list[tuple[fx.Node, float]] | None:
    """Return each int8 operand's scale over the result's, or None if back ends have no pattern."""
    if node.target in _LAYERS:
        return []
    if node.target is quantized.add:
        a = arguments_of(node)
        return [(a["a"], a["a_multiplier"]), (a["b"], abs(a["b_multiplier"]))]
    if node.target is quantized.mean and not xnnpack:
        return [(operand_of(node), arguments_of(node)["multiplier"])]
    if node.target in (quantized.mean, quantized.avg_pool2d) and xnnpack:
        a = arguments_of(node)
        sizes = a.get("kernel") or [spec_of(a["x"]).shape[dim] for dim in a["dims"]]
        return [(a["x"], a["multiplier"] * math.prod(sizes))]
    spec = node.meta.get("spec")
    moves = isinstance(spec, TensorSpec) and spec.dtype is torch.int8 and is_view(node.target)
    return [(operand_of(node), 1.0)] if moves or node.target is quantized.max_pool2d else None


def with_conversions(
    program: Program, weights: Sequence[Tensor], xnnpack: bool
) -> tuple[Program, list[Tensor]]:
    """Return the program in ExecuTorch's `quantized_decomposed` operations, and its weights.

    XNNPACK wants a bias stored as floats, and has means. Arm's back ends want a bias in int32, and
    have sums.
    """
    if not any(node.target is quantized.quantize for node in program.operations):
        return program, list(weights)
    program = program.copy()
    speller = _Speller(program, weights, xnnpack)
    for node in program.operations:
        speller.spell(node)
    used = {node: tensor for node, tensor in speller.weights.items() if node.users}
    for node in speller.weights.keys() - used.keys():
        program.graph.erase_node(node)
    program = Program(program.graph, len(used), exact=program.exact)
    return program, [used[node] for node in program.weights]


def mark_patterns(graph: fx.Graph) -> None:
    """Arm's partitioners take only the operations that carry the mark of Arm's own quantizer."""
    inside: set[fx.Node] = set()
    for node in graph.nodes:
        if getattr(node.target, "namespace", "") == "quantized_decomposed":
            inside.update([node] * ("dequantize" in str(node.target)))
        elif node.all_input_nodes and inside.issuperset(node.all_input_nodes):
            inside.add(node)
    for node in reversed(graph.nodes):
        ends = (user in inside or ".quantize_per" in str(user.target) for user in node.users)
        if node in inside and node.users and all(ends):
            node.meta["custom"] = {"_arm_annotation_info": {"quantized": True}}
        else:
            inside.discard(node)


class _Speller:
    def __init__(self, program: Program, weights: Sequence[Tensor], xnnpack: bool) -> None:
        self.xnnpack = xnnpack
        self.graph, self.ops = program.graph, torch.ops.quantized_decomposed
        self.weights = dict(zip(program.weights, weights, strict=True))
        self.scales, self.zeros = _Scales(), dict[fx.Node, int]()
        self.tied: set[fx.Node] = set()
        for node in program.operations:
            if node.target in (quantized.quantize, quantized.dequantize):
                held = node if node.target is quantized.quantize else operand_of(node)
                self.tied.update([node] * self.scales.tie(held, arguments_of(node)["scale"], None))
        for node in program.operations:
            ratios = _ratios(node, xnnpack)
            if ratios is not None and all(self.scales.tie(x, r, node) for x, r in ratios):
                self.tied.add(node)

    def spell(self, node: fx.Node) -> None:
        """Turn a node into the last step of its pattern, so that it keeps its scale."""
        if node not in self.tied:
            return
        a, editor = arguments_of(node), Editor(node)
        like = spec_of(node)._replace(dtype=torch.float32)

        def call(target: Any, *args: Any) -> fx.Node:
            return editor.call(target, *args, like=like)

        def real(x: fx.Node, zero: int) -> fx.Node:
            spec, target = spec_of(x)._replace(dtype=like.dtype), self.ops.dequantize_per_tensor
            return editor.call(target.default, x, self.scales[x], zero, *_RANGE, like=spec)

        if node.target is quantized.dequantize:
            editor.replace(editor.cast(real(a["x"], a["zero"]), a["dtype"]))
            return
        zero = a.get("zero") if "zero" in a else self.zeros.get(operand_of(node))
        if zero is None:
            return
        if node.target is quantized.quantize:
            value = editor.cast(a["x"], torch.float32)
        else:
            value = self._in_floats(node, a, zero, call, real)
        scale, bounds = self.scales[node], (a.get("low", _RANGE[0]), a.get("high", _RANGE[1]))
        if bounds != _RANGE[:2]:
            value = call(aten.hardtanh.default, value, *((n - zero) * scale for n in bounds))
        node.target, node.kwargs = self.ops.quantize_per_tensor.default, {}
        node.args, self.zeros[node] = (value, scale, zero, *_RANGE), zero

    def _in_floats(
        self,
        node: fx.Node,
        a: dict[str, Any],
        zero: int,
        call: Callable[..., fx.Node],
        real: Callable[[fx.Node, int], fx.Node],
    ) -> fx.Node:
        def named(names: str) -> list[Any]:
            return [a[name] for name in names.split()]

        target = node.target
        if target is quantized.add:
            function = aten.add.Tensor if a["b_multiplier"] > 0 else aten.sub.Tensor
            return call(function, real(a["a"], a["a_zero"]), real(a["b"], a["b_zero"]))
        x = real(operand_of(node), a.get("x_zero", zero))
        if target is quantized.conv2d:
            window = named("stride padding dilation groups")
            return call(aten.conv2d.default, x, *self._layer(node, a), *window)
        if target is quantized.linear:
            return call(aten.linear.default, x, *self._layer(node, a))
        if target is quantized.mean:
            return call(
                aten.mean.dim if self.xnnpack else aten.sum.dim_IntList, x, *named("dims keepdim")
            )
        if target is quantized.avg_pool2d:
            return call(aten.avg_pool2d.default, x, *named("kernel stride padding"))
        if target is quantized.max_pool2d:
            window = named("kernel stride padding dilation ceil_mode")
            return call(aten.max_pool2d.default, x, *window)
        return call(target, x, *node.args[1:])

    def _layer(self, node: fx.Node, a: dict[str, Any]) -> list[fx.Node]:
        """Return a layer's weight and bias as floats."""
        ratios = self.weights[a["multiplier"]].double() * quantized.MULTIPLIER_UNIT
        sums = ratios.clamp(min=quantized.MULTIPLIER_UNIT**2) * self.scales[node]

        def real(stored: fx.Node, scales: Tensor) -> fx.Node:
            spec, target = spec_of(stored), self.ops.dequantize_per_channel.default
            grid = self._weight(scales.float()), self._weight(torch.zeros_like(scales).long())
            high = torch.iinfo(spec.dtype).max
            like = spec._replace(dtype=torch.float32)
            return Editor(node).call(target, stored, *grid, 0, -high, high, spec.dtype, like=like)

        weight = real(a["weight"], sums / self.scales[a["x"]])
        if self.xnnpack:
            return [weight, self._weight((self.weights[a["bias"]] * sums).float())]
        return [weight, real(a["bias"], sums)]

    def _weight(self, tensor: Tensor) -> fx.Node:
        with self.graph.inserting_before():
            node = self.graph.placeholder("grid")
        node.meta.update(name=node.name, spec=TensorSpec.of(tensor))
        self.weights[node] = tensor
        return node
