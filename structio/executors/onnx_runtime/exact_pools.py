"""Let a file use the runtime's fast max pool, and still give eager's answer for NaN and infinity.

That kernel passes over NaN, and gives a finite number for a window of minus infinity. The exact
form takes several times as long. So a file runs the kernel, and if a pool has met such a value, an
`If` computes everything up to the last pool again in the exact form. It starts from the inputs,
because the runtime would otherwise copy each pool's operand out of its blocked layout on every run.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from structio.executors.onnx_runtime.common import TranslationOptions
from structio.executors.onnx_runtime.graph import add_constant, add_node, current_graph, recording
from structio.executors.onnx_runtime.values import Value, op, scalar

#: A larger input takes the exact branch. A bound on a result leaves room for sums on the way to it.
_LARGEST_INPUT, _LARGEST_RESULT = 2.0**32, 1e30
#: No result of these is larger in magnitude than their first operand.
_SHRINKING = frozenset("Relu Tanh HardSwish MaxPool Identity Reshape Transpose Unsqueeze".split())
_SELECTABLE = (ir.DataType.FLOAT, ir.DataType.INT64)
_SIZED_BY_VALUES = frozenset("NonZero Compress Unique NonMaxSuppression".split())


def add_exact_pools(graph: ir.Graph) -> None:
    """A fast pool has in `meta["exact"]` a function from its operand to its exact results."""
    needed = {node for node in graph if "exact" in node.meta}
    for node in reversed(graph):
        if node in needed:
            sources = (value.producer() for value in node.inputs if value is not None)
            needed.update(source for source in sources if source and source.op_type != "Constant")
    if not (nodes := [node for node in graph if node in needed]):
        return
    # A `Shape` may go on reading the fast result if the exact one is sure to have the same sizes.
    readers = _later_readers(nodes, ignored="Shape")
    if not (selects := _can_select(readers)):
        readers = _later_readers(nodes)
    results = [value for value, uses in readers.items() if uses or value.is_graph_output()]
    if not results:
        return
    with recording(TranslationOptions()) as added:
        if selects:
            exact = _repeat_if(~_all_finite(graph, nodes), nodes, results)
        else:
            exact = _repeat(nodes, results)
    graph.extend(added.nodes)
    for old, new in zip(results, exact, strict=True):
        new.type, new.shape = old.type, old.shape
        for reader, position in readers[old]:
            reader.replace_input_with(position, new)
        if old.is_graph_output():
            graph.outputs[graph.outputs.index(old)] = new
            old.name, new.name = new.name, old.name
    graph.sort()


def _later_readers(nodes: Sequence[ir.Node], ignored: str = "") -> dict[ir.Value, list[Any]]:
    """Return the values of `nodes` that depend on a pool's, each with its uses by other nodes."""
    inside, found = set(nodes), dict[ir.Value, list[Any]]()
    for node in nodes:
        if node.op_type != ignored and ("exact" in node.meta or found.keys() & node.inputs):
            found |= {x: [use for use in x.uses() if use.node not in inside] for x in node.outputs}
    return found


def _repeat(nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> list[ir.Value]:
    """Add copies of some nodes, with exact pools, and return their `results`."""
    copies: dict[Any, ir.Value] = {}
    for node in nodes:
        inputs: list[Any] = [copies.get(value, value) for value in node.inputs]
        if "exact" in node.meta:
            made = [x.output for x in node.meta["exact"](Value(inputs[0], torch.float32))]
        else:
            attributes, count = node.attributes.values(), len(node.outputs)
            copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=count)
            current_graph().nodes.append(copy)
            made = list(copy.outputs)
        # A pool has lost its second output if nothing reads the indices.
        copies.update(zip(node.outputs, made, strict=False))
    return [copies[value] for value in results]


def _can_select(readers: Mapping[Any, list[Any]]) -> bool:
    """Whether `Where` takes the fast results, which must have the shapes of the exact ones."""
    if any(x.producer().op_type in _SIZED_BY_VALUES or "number" in x.meta for x in readers):
        return False
    results = (x for x, uses in readers.items() if uses or x.is_graph_output())
    return all(x.dtype in _SELECTABLE and x.shape is not None for x in results)


def _repeat_if(wanted: Value, nodes: Sequence[ir.Node], results: Sequence[Any]) -> list[ir.Value]:
    """As `_repeat` if a scalar is true. Otherwise the results stay as they are.

    They do not pass through the `If`, since OpenVINO loses such operands if their sizes vary.
    """

    def branch(name: str, build: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        with recording(TranslationOptions()) as inner:
            ends = [ir.node("Identity", [value]) for value in build()]
        # A branch must not use a name that the graph around it has.
        for number, value in enumerate(x for node in inner.nodes + ends for x in node.outputs):
            value.name = f"{name}_{number}"
        return ir.Graph([], [end.outputs[0] for end in ends], nodes=inner.nodes + ends, name=name)

    def blanks() -> list[ir.Value]:
        return [add_constant(np.zeros([1] * len(x.shape), x.dtype.numpy())) for x in results]

    branches = {
        "then_branch": branch("exact_pools", lambda: _repeat(nodes, results)),
        "else_branch": branch("blanks", blanks),
    }
    choice = ir.node("If", [wanted.output], branches, num_outputs=len(results))
    current_graph().nodes.append(choice)
    pairs = zip(choice.outputs, results, strict=True)
    return [add_node("Where", wanted.output, *pair) for pair in pairs]


def _all_finite(graph: ir.Graph, nodes: Sequence[ir.Node]) -> Value:
    """Return a scalar that is true only if the operands of all fast pools are finite.

    Reading an operand takes as long as pooling it. The first ones are the largest, and they need
    not be read, since the weights show that they are finite if the inputs are not huge.
    """
    read = {value for node in nodes for value in node.inputs}
    bounds = {x: _LARGEST_INPUT for x in graph.inputs if x in read and x.dtype == ir.DataType.FLOAT}
    squares = (op.ReduceSumSquare(Value(x, torch.float32), keepdims=0) for x in bounds)
    tests = [total < _LARGEST_INPUT**2 for total in squares]
    for node in nodes:
        if "exact" in node.meta and (operand := node.inputs[0]) and operand not in bounds:
            # A mean is the only reduction that takes the blocked layout.
            means = op.GlobalAveragePool(Value(operand, torch.float32))
            tests.append(abs(op.ReduceSum(means, keepdims=0)) < _LARGEST_INPUT**2)
        if (bound := _bound(node, bounds)) < _LARGEST_RESULT:
            bounds[node.outputs[0]] = bound
    return functools.reduce(operator.and_, tests or [scalar(True)])


def _bound(node: ir.Node, bounds: Mapping[ir.Value, float]) -> float:
    """Bound the magnitudes of a node's result, given such bounds for other values."""
    given = [value for value in node.inputs if value is not None]
    x, *others = (bounds.get(value, math.inf) for value in given)
    if node.op_type in _SHRINKING or x == math.inf:
        return x
    if node.op_type == "Concat":
        return max([x, *others])
    if node.op_type == "Sigmoid":
        return 1
    tensors = map(ir.convenience.get_const_tensor, given[1:])
    stored = [torch.tensor(tensor.numpy()) for tensor in tensors if tensor is not None]
    if len(stored) < len(others):
        return {"Add": x + others[0], "Mul": x * others[0]}.get(node.op_type, math.inf)
    if node.op_type == "Conv":
        weight, *bias = map(torch.abs, stored)
        return float((x * weight.flatten(1).sum(1) + sum(bias)).max())
    if node.op_type == "BatchNormalization":
        weight, shift, mean, variance = stored
        deviation = (variance + node.attributes.get_float("epsilon")).sqrt()
        return float(((x + mean.abs()) * weight.abs() / deviation + shift.abs()).max())
    return math.inf
