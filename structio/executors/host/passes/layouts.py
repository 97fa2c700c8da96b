"""Let tensors take any layout in memory, except where an operation could tell the difference."""

import torch
from torch import fx

from structio.executors.host.kernels.operators import ANY_LAYOUT, with_strides
from structio.program import CHECKS, Program, TensorSpec, is_number, is_random, spec_of, varies
from structio.program.layout import repeats_elements
from structio.program.operators import ALL_CONVOLUTIONS
from structio.program.passes.editing import Editor, aten, calls, is_pointwise, operand_of
from structio.program.passes.views import is_needless_copy
from structio.torch_private.operators import Operator

#: These also need their operand to start at a multiple of the new element's size.
_REINTERPRETING = {aten.view.dtype, aten.view_as_complex.default}


def pin_layouts(program: Program) -> None:
    """Give eager's strides to the operands of operations that may depend on them.

    Random operations do: they hand out their numbers in the order of memory.
    """
    for node in program.operations:
        op = node.target
        if not isinstance(op, Operator) or op in CHECKS or op.namespace == "structio":
            continue
        if is_random(node) or not (op in ANY_LAYOUT or is_pointwise(node) or is_number(node)):
            _pin(node, node.all_input_nodes)


def pin_convolutions(program: Program) -> None:
    """Give eager's strides to the convolutions that are left to torch.

    For a channels-last image it would choose oneDNN kernels that nothing here has checked.
    """
    for node in calls(program, ALL_CONVOLUTIONS):
        _pin(node, [operand_of(node)])


def _pin(node: fx.Node, operands: list[fx.Node]) -> None:
    for x in operands:
        spec = x.meta.get("spec")
        if x.op != "placeholder" and isinstance(spec, TensorSpec) and spec.numel != 0:
            strides = spec.dense().stride if repeats_elements(spec) else spec.stride
            layout = strides, node.target in _REINTERPRETING, varies(spec)
            node.replace_input_with(x, Editor(node).call(with_strides, x, *layout))


def lone_convolutions(program: Program) -> set[fx.Node]:
    """Return the convolutions that would spend more on changing layout than packing saves.

    They have no other convolution before or after them to share the change with.
    """
    # For each node that is channels-last if they are, the nearest convolutions before it.
    sources: dict[fx.Node, set[fx.Node]] = {}
    lone: set[fx.Node] = set()
    for node in program.operations:
        if node.target in ALL_CONVOLUTIONS:
            x, weight = operand_of(node), operand_of(node, 1)
            moved = int(spec_of(x).numel) + int(spec_of(node).numel)
            if sources.get(x):
                lone -= sources[x]
            elif spec_of(x).stride[1] != 1 and moved > int(spec_of(weight).numel):
                lone.add(node)
            sources[node] = {node}
        elif _keeps_layout(node):
            sources[node] = {each for x in node.all_input_nodes for each in sources.get(x, ())}
    return lone


def _keeps_layout(node: fx.Node) -> bool:
    reshapes = node.target is aten.reshape.default
    return is_pointwise(node) or (node.target in ANY_LAYOUT and not reshapes)


def drop_copies(program: Program) -> None:
    """Remove clones. A program writes to nothing, and a kernel copies an operand if it must."""
    for node in filter(is_needless_copy, program.operations):
        # With several readers, one dense copy serves them all.
        if len(node.users) == 1 or node.kwargs.get("memory_format") != torch.contiguous_format:
            Editor(node).replace(operand_of(node))
