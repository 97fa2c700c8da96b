"""Decide which values a program returns, so that the result has eager's layout and aliasing."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from structio.errors import TraceError
from structio.program.layout import View, memory_order
from structio.trace.record import aliasing
from structio.trace.record.aliasing import Value
from structio.trace.record.memory import Memory
from structio.trace.record.tape import Step
from structio.trace.result import Leaf


def plan_outputs(
    memory: Memory, tensors: Mapping[int, torch.Tensor]
) -> tuple[list[Step], dict[int, Leaf]]:
    """Return the steps to output, and for each key of `tensors` how to get it from them."""
    tape = memory.tape
    outputs: list[Step] = []
    numbers: dict[Value, int] = {}
    sharing: dict[Value, set[Value]] = defaultdict(set)
    values = {key: memory.value_of(tensor) for key, tensor in tensors.items()}
    for value in values.values():
        sharing[value.root].add(value)

    def output(value: Value) -> int:
        """Programs return contiguous tensors, so a permuted one goes in the order of its memory."""
        if value not in numbers:
            numbers[value] = len(outputs)
            step = aliasing.read(tape, value)
            outputs.append(aliasing.permute(tape, step, memory_order(value.spec) or ()))
        return numbers[value]

    leaves = {}
    for key, value in values.items():
        tensor, root = tensors[key], value.root
        memory.step_of(tensor)
        if root not in memory.externals and (names := [n for n in vars(tensor) if n[0] != "_"]):
            raise TraceError(
                f"returns a tensor with the attribute {names[0]}. Return that beside it"
            )
        viewable = not any(value.selections())
        order, view = memory_order(value.spec), value.view
        signs = tensor.is_conj(), tensor.is_neg()
        if value.spec.dtype != root.spec.dtype or any(signs) or value.changes_signs():
            name = str(value.spec.dtype).removeprefix("torch.")
            view = view._replace(offset=value.offset, reading=(name, *signs))
        if root in memory.externals and viewable:
            leaf = Leaf(None, memory.externals[root].source, None if value is root else view)
        elif len(sharing[root]) > 1 and viewable and memory_order(root.spec) is not None:
            whole = value is root and order == sorted(order or ())
            leaf = Leaf(output(root), view=None if whole else view)
        elif order is None or order == sorted(order):
            leaf = Leaf(output(value))
        else:
            leaf = Leaf(output(value), view=View(value.spec.shape, value.spec.stride, 0))
        fresh_parameter = leaf.outside is None and type(tensor) is torch.nn.Parameter
        leaves[key] = leaf._replace(parameter=fresh_parameter)
    return outputs, leaves
