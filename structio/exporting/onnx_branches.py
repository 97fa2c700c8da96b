"""Join the paths of an ONNX file under `If`."""

import itertools
from collections.abc import Hashable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from structio.executors.onnx_runtime.translate import follow_opset
from structio.exporting.branches import Body, Branch, leaves_of
from structio.exporting.onnx_model import standalone_model


def branching_model(root: Body) -> ir.Model:
    """Return a model that takes each weight once, however many of its paths use it."""
    if not isinstance(root, Branch):
        return standalone_model(root)
    models = {id(leaf): standalone_model(leaf) for leaf in leaves_of(root)}
    first, *_ = graphs = [model.graph for model in models.values()]
    inputs = [*map(_common, *(graph.inputs for graph in graphs))]
    outputs = [*map(_common, *(graph.outputs for graph in graphs))]
    first_shapes = [value.shape for value in first.outputs]
    weights: dict[Hashable, ir.Value] = {}
    opsets: dict[str, int] = {}
    names = (f"path value {number}" for number in itertools.count())

    def inlined(model: ir.Model) -> tuple[list[ir.Node], list[ir.Value]]:
        """Take the nodes out of a model, and have them read the file's inputs and weights."""
        graph = model.graph
        opsets.update({k: max(n, opsets.get(k, n)) for k, n in graph.opset_imports.items()})
        # A branch must not use a name that any graph around it has.
        for node in ir.traversal.RecursiveGraphIterator(graph):
            for value in node.outputs:
                value.name = next(names)
        for own, shared in zip(graph.inputs, inputs, strict=True):
            own.replace_all_uses_with(shared)
        for own in map(graph.initializers.pop, list(graph.initializers)):
            if (shared := weights.setdefault(_identity(own), own)) is not own:
                own.replace_all_uses_with(shared)
        nodes, results = list(graph), list(graph.outputs)
        graph.outputs.clear()
        graph.remove(nodes)
        return nodes, results

    def side(body: Body) -> ir.Graph:
        if isinstance(body, Branch):
            nodes, results = branch(body)
        else:
            nodes, results = inlined(models[id(body)])
        return ir.Graph([], results[: len(outputs)], nodes=nodes, name="path")

    def branch(body: Branch) -> tuple[list[ir.Node], list[ir.Value]]:
        nodes, (holds, *_) = inlined(standalone_model(body.test))
        sides = {"then_branch": side(body.then), "else_branch": side(body.otherwise)}
        choice = ir.node("If", [holds], sides, outputs=[*map(_common, outputs)])
        for value in choice.outputs if body is not root else ():
            value.name = next(names)
        choice.name = f"the test at {body.origin}"
        return [*nodes, choice], list(choice.outputs)

    nodes, results = branch(root)
    for result, shape in zip(results, first_shapes, strict=True):
        if result.shape is None and shape is not None:
            # The specification wants a rank, even where a path gives another.
            result.shape = ir.Shape(f"{result.name}_{dim}" for dim in range(len(shape)))
    taken = {value.name for value in (*inputs, *results)}
    for number, weight in enumerate(weights.values()):
        weight.name = f"{weight.name}_{number}" if weight.name in taken else weight.name
        taken.add(weight.name)
    graph = ir.Graph(
        inputs, results, nodes=nodes, initializers=[*weights.values()], opset_imports=opsets
    )
    follow_opset(graph)
    model = next(iter(models.values()))
    graph.name, model.graph = first.name, graph
    return NameFixPass()(model).model


def _common(first: ir.Value, *others: ir.Value) -> ir.Value:
    """Return a new value with the name, the type and the sizes that these have in common."""
    shapes = [list(value.shape) for value in (first, *others) if value.shape is not None]
    shape = None
    if len(shapes) > len(others) and len(set(map(len, shapes))) == 1:
        columns = enumerate(zip(*shapes, strict=True))
        shape = ir.Shape(n[0] if len(set(n)) == 1 else f"{first.name}_{dim}" for dim, n in columns)
    return ir.Value(name=first.name, type=first.type, shape=shape)


def _identity(weight: ir.Value) -> Hashable:
    tensor: Any = weight.const_value
    memory = getattr(tensor.raw, "data_ptr", None)
    return (memory(), tensor.dtype, tuple(tensor.shape)) if memory else id(weight)
