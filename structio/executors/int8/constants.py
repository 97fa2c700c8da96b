"""The nodes of a program that depend on weights alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from structio.program import Program, has_side_effect


def constant_nodes(program: Program) -> set[fx.Node]:
    constants = set(program.weights)
    for node in program.operations:
        if not has_side_effect(node) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


class ConstantValues(dict[fx.Node, Any]):
    """The value of each constant node, computed when it is first asked for."""

    def __init__(self, program: Program, weights: Sequence[torch.Tensor]) -> None:
        super().__init__(zip(program.weights, weights, strict=True))

    def __missing__(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.__getitem__)
        target: Any = node.target
        value = self[node] = target(*args, **kwargs)
        return value
