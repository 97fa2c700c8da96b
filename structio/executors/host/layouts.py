"""Let layouts vary, except where an operation could tell."""

import torch
from torch import Tensor

from structio.executors.host.kernels import KNOWN
from structio.program import CHECKS, Program, TensorSpec, is_random
from structio.program.passes.editing import (
    Editor,
    aten,
    calls,
    dense_strides,
    is_pointwise,
    operand_of,
)
from structio.torch_private.operators import Operator


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    if x.stride() == strides:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def pin_layouts(program: Program) -> None:
    """Give eager's strides to operations that may need them, and to those that draw in order."""
    for node in program.operations:
        op = node.target
        if not isinstance(op, Operator) or op in CHECKS or op.namespace == "structio":
            continue
        if (op in KNOWN or is_pointwise(node)) and not is_random(node):
            continue
        for x in node.all_input_nodes:
            spec = x.meta.get("spec")
            if x.op != "placeholder" and isinstance(spec, TensorSpec) and spec.numel > 1:
                pinned = Editor(node).call(with_strides, x, _without_overlap(spec))
                node.replace_input_with(x, pinned)


def _without_overlap(spec: TensorSpec) -> tuple[int, ...]:
    """Return the spec's strides, or dense ones if they make elements share memory."""
    reach = 1
    for stride, size in sorted(zip(spec.stride, spec.shape, strict=True)):
        if size > 1 and stride < reach:
            return dense_strides(spec.shape)
        reach += stride * (size - 1)
    return spec.stride


def drop_copies(program: Program) -> None:
    """Remove clones. Nothing is written, and a kernel that needs a dense operand makes one."""
    for node in calls(program, {aten.clone.default}):
        # With several readers, one dense copy serves them all.
        if len(node.users) == 1 or node.kwargs.get("memory_format") != torch.contiguous_format:
            Editor(node).replace(operand_of(node))
