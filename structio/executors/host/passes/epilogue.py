"""Find the activation that oneDNN can apply to a layer's result as it writes it.

ReLU and hardtanh lose NaN there, so they are fused only where a bound on the result is cheap to
compute. `kernels/bounds.py` has the functions that compute it on each run.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.executors.host.kernels.bounds import SAFE, after_clamp, after_layer, gain, magnitude
from structio.executors.host.kernels.layers import is_large
from structio.executors.host.kernels.operators import ACTIVATIONS
from structio.program import Program, spec_of, varies
from structio.program.operators import TRANSPOSED_CONVOLUTIONS, overloads
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    only_user,
    operand_of,
    shape_of,
)
from structio.torch_private.onednn import NO_ACTIVATION, Activation

_CLAMPS = overloads("relu hardtanh")
#: A bound on the operand of these is a bound on their result too.
_NO_LARGER = overloads("expand max_pool2d permute relu reshape slice.Tensor")
#: The sum of the bounds on their operands is a bound on their result.
_JOINS = overloads("add.Tensor cat")
#: A clamp of fewer values takes less time than measuring the layer's input.
_FEWEST_CLAMPED = 1 << 16


class Epilogue(NamedTuple):
    #: The last node that the fused layer stands for.
    last: fx.Node
    activation: Activation = NO_ACTIVATION
    #: For a clamp, the node that bounds the layer's result. Other activations pass NaN on.
    bound: fx.Node | float = 0.0


def epilogue_of(layer: fx.Node, bound: fx.Node | None) -> Epilogue:
    user = only_user(layer)
    if user is not None and user.target is aten.reshape.default:
        user = only_user(user)
    # A fused activation would not see that the layer's result overflows float16.
    overflows = spec_of(layer).dtype == torch.float16
    if user is None or overflows or (activation := _activation(user)) is None:
        return Epilogue(layer)
    if user.target not in _CLAMPS:
        return Epilogue(user, activation)
    return Epilogue(layer) if bound is None else Epilogue(user, activation, bound)


def _activation(node: fx.Node) -> Activation | None:
    """Describe a node that is an activation whose parameters are constants that oneDNN takes."""
    if node.target not in ACTIVATIONS or len(node.all_input_nodes) > 1:
        return None
    name, (_, *scalars) = ACTIVATIONS[node.target], arguments_of(node).values()
    if name == "gelu":
        return Activation("gelu_tanh" if scalars == ["tanh"] else name)
    if name == "hardtanh" and not -SAFE < scalars[0] < scalars[1] < SAFE:
        return None
    # With a slope of zero it is ReLU, which loses NaN.
    if name == "leaky_relu" and not 1 / SAFE < scalars[0] < SAFE:
        return None
    return Activation(name, tuple(scalars))


def bound_layers(
    program: Program, layers: Container[fx.Node], known: Container[fx.Node]
) -> dict[fx.Node, fx.Node]:
    """Add a node that bounds each result, where that is cheap. Those left unused are dead code.

    `known` holds the nodes that depend on weights alone.
    """
    bounds: dict[fx.Node, fx.Node] = {}
    operations = program.operations
    if not any(node.target in _CLAMPS for node in operations):
        return bounds
    for node in operations:
        x: Any = node.args[0] if node.args else None
        edit = Editor(node)
        if node.target in _JOINS and not node.kwargs:
            parts: Any = x if node.target is aten.cat.default else node.args
            if all(part in bounds for part in parts):
                bounds[node] = edit.compute(sum, [bounds[part] for part in parts])
        elif node in layers:
            weight, bias = arguments_of(node)["weight"], arguments_of(node)["bias"]
            if weight not in known or (bias is not None and bias not in known):
                continue
            if x not in bounds and _is_worth_measuring(x, node):
                bounds[x] = edit.compute(magnitude, x)
            if x in bounds:
                output_dim = 1 if node.target in TRANSPOSED_CONVOLUTIONS else 0
                growth = edit.compute(gain, weight, bias, output_dim)
                bounds[node] = edit.compute(after_layer, bounds[x], growth)
        elif node.target in _NO_LARGER and x in bounds:
            bounds[node] = bounds[x]
        elif node.target is aten.hardtanh.default and x in bounds and (clamp := _activation(node)):
            bounds[node] = edit.compute(after_clamp, bounds[x], sum(map(abs, clamp.scalars)))
    return bounds


def _is_worth_measuring(x: fx.Node, layer: fx.Node) -> bool:
    """Whether reading a layer's input twice costs less than a clamp's pass over its result."""
    user = only_user(layer)
    if user is None or user.target not in _CLAMPS:
        return False
    size, weights = int(spec_of(layer).numel), int(spec_of(operand_of(layer, 1)).numel)
    # A small linear layer mostly runs on torch's kernel, which has no use for a bound.
    is_small = layer.target is aten.linear.default and not is_large(1, weights)
    large = size >= _FEWEST_CLAMPED or (varies(shape_of(layer)) and not is_small)
    return large and 2 * int(spec_of(x).numel) <= size
