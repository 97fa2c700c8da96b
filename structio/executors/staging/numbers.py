"""What a staged runtime needs to know about the nodes of a program whose sizes vary."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from structio import ops
from structio.program import Program
from structio.program.sizes import READ_NUMBER, is_number, varies

#: These are one ATen operation each, at any size.
_RENAMED: dict[object, Any] = {
    torch.ops.structio.batch_matmul.default: torch.ops.aten.matmul.default,
    torch.ops.structio.nop.default: torch.ops.aten.clone.default,
}


def involves_sizes(node: fx.Node) -> bool:
    """Whether a node takes or gives a number, or a tensor whose shape varies."""
    return any(is_number(n) or varies(n.meta.get("spec")) for n in (node, *node.all_input_nodes))


def reads_values(node: fx.Node) -> bool:
    """Whether any number that a node takes comes from a tensor's values."""
    numbers = [node]
    for number in numbers:
        numbers += (n for n in number.all_input_nodes if is_number(n) and n not in numbers)
    return any(number.target is READ_NUMBER for number in numbers)


def decomposed(program: Program, keep: Collection[object] = ()) -> Program:
    """Expand structio's operations, except where that would fix a size."""
    if any(node.target in _RENAMED for node in program.operations):
        program = program.copy()
        for node in program.operations:
            node.target = _RENAMED.get(node.target, node.target)
    varying = (node.target for node in program.operations if involves_sizes(node))
    return ops.decompose(program, keep={*keep, *varying})
