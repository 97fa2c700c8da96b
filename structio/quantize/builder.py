"""A quantized program under construction."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import Origin, Program, TensorSpec, spec_of
from structio.program.passes.editing import is_removable
from structio.quantize.grid import Grid, WeightFormat


class Value(NamedTuple):
    """An int8 node and what its integers stand for."""

    node: fx.Node
    grid: Grid


class _Constants(dict[fx.Node, Any]):
    """The value of each node that depends on weights alone, computed when it is first asked for."""

    def __init__(self, program: Program, weights: Sequence[Tensor]) -> None:
        super().__init__(zip(program.weights, weights, strict=True))

    def __missing__(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.__getitem__)
        target: Any = node.target
        value = self[node] = target(*args, **kwargs)
        return value


class Builder:
    def __init__(
        self,
        program: Program,
        weights: Sequence[Tensor],
        means: Mapping[fx.Node, Tensor],
        form: WeightFormat,
    ) -> None:
        self.graph = fx.Graph()
        self.constants = _Constants(program, weights)
        #: For each layer, the mean of each channel of its input.
        self.means = means
        self.form = form
        #: The source of the nodes that are added next.
        self.origin = Origin()
        self._program = program
        self.placeholders = {
            node: self.graph.node_copy(node) for node in (*program.weights, *program.inputs)
        }
        self._weights = {self.placeholders[node]: self.constants[node] for node in program.weights}

    def call(
        self, target: Any, *args: Any, shape: Sequence[int], dtype: torch.dtype = torch.int8
    ) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta.update(spec=TensorSpec.of(torch.empty(shape, dtype=dtype)), origin=self.origin)
        return node

    def reshape(self, node: fx.Node, shape: Sequence[int]) -> fx.Node:
        if spec_of(node).shape == tuple(shape):
            return node
        return self.call(torch.ops.aten.reshape.default, node, list(shape), shape=shape)

    def weight(self, name: str, tensor: Tensor) -> fx.Node:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(f"int8_weight_{len(self._weights)}")
        node.meta.update(name=name, spec=TensorSpec.of(tensor))
        self._weights[node] = tensor
        return node

    def finish(self, outputs: list[fx.Node]) -> tuple[Program, list[Tensor]]:
        """Return the program and its weights, without the float ones that it no longer needs."""
        self.graph.output(tuple(outputs))
        for node in reversed(self.graph.nodes):
            if is_removable(node) or (node in self._weights and not node.users):
                self.graph.erase_node(node)
        tensors = [self._weights[node] for node in self.graph.nodes if node in self._weights]
        program = dataclasses.replace(self._program, graph=self.graph, weight_count=len(tensors))
        return program, tensors
