"""Turn a program's checks into plain tensor arithmetic, which any format can hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.executors.staging import add_guards
from structio.program import Program, origin_of, spec_of
from structio.program.passes.editing import Editor, operand_of
from structio.torch_private.exporting import ASSERTIONS

aten = torch.ops.aten


class Alarmed(NamedTuple):
    """A program whose last outputs are alarms: one bool each, true if the others are not valid."""

    program: Program
    #: What each alarm means.
    messages: list[str]


def check_message(check: fx.Node) -> str:
    """Say what the failure of one of `CHECKS` means to the user of a file."""
    origin = origin_of(check)
    if not origin.line:
        return "The sizes of the inputs are not as Options(dynamic=...) declared them."
    return f"These inputs take another path than the exported one, at {origin}."


def with_alarms(program: Program) -> Alarmed:
    """Return a copy with alarms for checks of values, assertions, indices and divisors.

    Checks of sizes stay, since each format has its own way with those.
    """
    program = add_guards(program.copy(), lambda _: False)
    alarms = {
        node: str(node.meta["alarm"]()) for node in program.operations if "alarm" in node.meta
    }
    for node in program.operations:
        if node.target is torch.ops.structio.check_value.default:
            alarms[_differs(node)] = check_message(node)
        elif node.target in ASSERTIONS:
            zero = _tester(node)(aten.eq.Scalar, node.args[0], 0)
            alarms[any_of(node, zero)] = f"The assertion at {origin_of(node)} fails."
        else:
            continue
        program.graph.erase_node(node)
    add_outputs(program, [*alarms])
    return Alarmed(program, [*alarms.values()])


def add_outputs(program: Program, nodes: list[fx.Node]) -> None:
    program.graph.output_node().args = ([*program.outputs, *nodes],)


def any_of(before: fx.Node, flags: fx.Node) -> fx.Node:
    return Editor(before).call(aten.any.default, flags, shape=())


def _tester(check: fx.Node) -> Callable[..., fx.Node]:
    like = spec_of(operand_of(check)).dense()._replace(dtype=torch.bool)
    return functools.partial(Editor(check).call, like=like)


def _differs(check: fx.Node) -> fx.Node:
    editor, test = Editor(check), _tester(check)
    pair: Any = check.args
    if not spec_of(pair[0]).dtype.is_floating_point:
        return any_of(check, test(aten.ne.Tensor, *pair))
    # Reciprocals tell the two zeros apart, and any NaN stands for any other.
    inverses = (editor.call(aten.reciprocal.default, x) for x in pair)
    unequal = test(
        aten.logical_or.default, test(aten.ne.Tensor, *pair), test(aten.ne.Tensor, *inverses)
    )
    numbers = test(aten.logical_or.default, *(test(aten.eq.Tensor, x, x) for x in pair))
    return any_of(check, test(aten.logical_and.default, unequal, numbers))
