"""Make sure that a NaN which padding leaves can be seen in a batch's outputs.

Padding that is multiplied by zero is harmless unless it is not finite, and then leaves a NaN. Most
operations pass that on to a result. A comparison or an `argmax` would turn it into a wrong answer.
"""

import torch
from torch import fx

from structio.program import Program, TensorSpec, origin_of, spec_of
from structio.program.dependence import cached_by_program, input_dependent, name_of
from structio.program.passes.editing import Editor, aten

#: These give floats, and yet may give no NaN for one.
_HIDING = frozenset(
    """fmax fmin hardshrink heaviside kthvalue nan_to_num nanmean nanmedian nansum sgn sign
    softshrink sort threshold topk""".split()
)
_MARK = "shows_nan"


def with_hidden_nans(program: Program) -> Program:
    """For each tensor whose NaN the next operation could hide, return whether it has one.

    The result is a copy, of which no analysis has been remembered.
    """
    outputs, dependent = program.outputs, input_dependent(program)
    for node in program.operations:
        users = (user for user in node.users if user in dependent and _hides_nan(user))
        if node in dependent and _is_float(node) and (user := next(users, None)):
            edit, spec = Editor(node.next), spec_of(node)._replace(dtype=torch.bool)
            found = edit.call(aten.isnan.default, node, like=spec.dense(spec.shape))
            outputs.append(edit.call(aten.any.default, found, shape=()))
            outputs[-1].meta.update({"origin": origin_of(user), _MARK: True})
    program.graph.output_node().args = (outputs,)
    return program.copy()


@cached_by_program
def hidden_nans(program: Program) -> list[int]:
    """Return the positions of those outputs."""
    return [i for i, node in enumerate(program.outputs) if _MARK in node.meta]


def _hides_nan(node: fx.Node) -> bool:
    if name_of(node) in _HIDING:
        return True
    if isinstance(node.meta.get("spec"), TensorSpec):
        return not _is_float(node)
    return not all(map(_is_float, node.users))  # It has several results.


def _is_float(node: fx.Node) -> bool:
    spec = node.meta.get("spec")
    return isinstance(spec, TensorSpec) and (spec.dtype.is_floating_point or spec.dtype.is_complex)
