"""Notice the runs in which a back end might lose a NaN.

XNNPACK clamps and compares with instructions that give the other operand where one is NaN. To test
what each ReLU takes would keep it from being fused with its layer. But a layer gives NaN only if it
is given something that is not finite, so the test moves back through layers to where that starts.
"""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from structio.executors.portable.alarms import add_outputs, any_of
from structio.program import Program, spec_of
from structio.program.operators import families, is_view
from structio.program.passes.editing import Editor, operand_of, tensor_operands

aten = torch.ops.aten

_LOSING = families(
    """relu relu6 hardtanh clamp clamp_min clamp_max maximum minimum amax amin max_pool1d max_pool2d
    max_pool2d_with_indices"""
)
_LAYERS = families("conv1d conv2d convolution linear addmm mm batch_norm native_batch_norm")
#: Of finite operands, these give a finite result, short of an overflow.
_TAME = families("add mean cat clone dropout avg_pool2d adaptive_avg_pool2d") | _LOSING


def _maker(node: fx.Node) -> fx.Node:
    return operand_of(node) if node.target is operator.getitem else node


def _floats(node: fx.Node) -> list[fx.Node]:
    return [x for x in tensor_operands(node) if spec_of(x).dtype.is_floating_point]


def _sources(program: Program) -> dict[fx.Node, bool]:
    """Return the values to watch, each with whether an infinity there can become a lost NaN."""
    found: dict[fx.Node, bool] = {}
    pending = [(x, False) for n in program.operations if n.target in _LOSING for x in _floats(n)]
    seen = set(pending)
    while pending:
        node, strict = pending.pop()
        target, operands = _maker(node).target, _floats(_maker(node))
        layered = target in _LAYERS or any(_maker(x).target in _LAYERS for x in operands)
        if is_view(target) or target in _LAYERS or (target in _TAME and (strict or layered)):
            fresh = [(x, strict or layered) for x in operands if (x, strict or layered) not in seen]
            seen.update(fresh)
            pending += fresh
        elif strict or target not in _LOSING:
            found[node] = strict or found.get(node, False)
    return found


def are_finite(program: Program, weights: Sequence[Tensor]) -> bool:
    """Whether the weights can bring no NaN to an operation that would lose it."""
    sources = _sources(program)
    return all(
        weight.isfinite().all() if sources[node] else not weight.isnan().any()
        for node, weight in zip(program.weights, weights, strict=True)
        if node in sources
    )


def with_watch(program: Program) -> tuple[Program, bool]:
    """Return a copy, and whether it has a last output more, which is true if a NaN may be lost."""
    program = program.copy()
    end, weights, flags = program.graph.output_node(), set(program.weights), []
    editor = Editor(end)
    for node, strict in _sources(program).items():
        if node not in weights:
            value = editor.call(aten.sub.Tensor, node, node) if strict else node
            like = spec_of(node).dense()._replace(dtype=torch.bool)
            flags.append(any_of(end, editor.call(aten.ne.Tensor, value, value, like=like)))
    if flags:
        either = functools.partial(editor.call, aten.logical_or.default)
        add_outputs(program, [functools.reduce(either, flags)])
    return program, bool(flags)
