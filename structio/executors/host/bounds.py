"""Prove, on each run, that a layer's result holds no NaN.

oneDNN's fused ReLU and clamp turn NaN into a number, where eager passes it on. So one small tensor
is measured, and a bound on magnitudes is carried from layer to layer as a Python float. While it
stays far from overflow there can be no NaN; otherwise the clamp runs as a step of its own.
"""

import math
from collections.abc import Container
from typing import Any

from torch import Tensor, fx

from structio.program import Program, spec_of, varies
from structio.program.operators import TRANSPOSED_CONVOLUTIONS
from structio.program.passes.editing import Editor, arguments_of, aten, only_user

#: Far enough below float32's largest number for any rounding.
SAFE = 1e36

CLAMPS = {aten.relu.default, aten.hardtanh.default}
_JOINS = {aten.add.Tensor, aten.cat.default}
_NO_LARGER = {
    aten.expand.default,
    aten.max_pool2d.default,
    aten.permute.default,
    aten.reshape.default,
    aten.relu.default,
    aten.slice.Tensor,
}


def magnitude(x: Tensor) -> float:
    """A bound on the absolute values. It is NaN if any of them is."""
    return abs(x.amax().item()) + abs(x.amin().item()) if x.numel() else 0.0


def gain(weight: Tensor, bias: Tensor | None, dim: int) -> tuple[float, float]:
    """`dim` is the weight's dimension of outputs."""
    return weight.numel() // weight.size(dim) * magnitude(
        weight
    ), 0.0 if bias is None else magnitude(bias)


def after_layer(bound: float, gain: tuple[float, float]) -> float:
    bound = bound * gain[0] + gain[1]
    return bound if bound < SAFE else math.nan


def after_clamp(bound: float, limit: float) -> float:
    return limit if bound < SAFE else math.nan


def bound_layers(
    program: Program, layers: Container[fx.Node], known: Container[fx.Node]
) -> dict[fx.Node, fx.Node]:
    """Add nodes that bound results, where that is cheap. Those left unused are dead code."""
    bounds: dict[fx.Node, fx.Node] = {}
    operations = program.operations
    if not any(node.target in CLAMPS for node in operations):
        return bounds
    for node in operations:
        x: Any = node.args[0] if node.args else None
        edit = Editor(node)
        if node.target in _JOINS and not node.kwargs:
            parts: Any = x if node.target is aten.cat.default else node.args
            if all(part in bounds for part in parts):
                bounds[node] = edit.compute(sum, [bounds[part] for part in parts])
        elif not isinstance(x, fx.Node):
            continue
        elif node in layers:
            weight, bias = arguments_of(node)["weight"], arguments_of(node)["bias"]
            if weight not in known or (bias is not None and bias not in known):
                continue
            if x not in bounds and _is_worth_measuring(x, node):
                bounds[x] = edit.compute(magnitude, x)
            if x in bounds:
                dim = int(node.target in TRANSPOSED_CONVOLUTIONS)
                growth = edit.compute(gain, weight, bias, dim)
                bounds[node] = edit.compute(after_layer, bounds[x], growth)
        elif x not in bounds:
            continue
        elif node.target in _NO_LARGER:
            bounds[node] = bounds[x]
        elif node.target is aten.hardtanh.default:
            limit = abs(arguments_of(node)["min_val"]) + abs(arguments_of(node)["max_val"])
            bounds[node] = edit.compute(after_clamp, bounds[x], limit)
    return bounds


def _is_worth_measuring(x: fx.Node, layer: fx.Node) -> bool:
    """Whether reading the input twice costs less than a pass over the result."""
    user = only_user(layer)
    clamped = user is not None and user.target in CLAMPS
    size = spec_of(layer).numel
    return clamped and 2 * spec_of(x).numel <= size and (varies(size) or size >= 1 << 16)
