"""The checks that a call's sizes and numbers decide by themselves, before anything runs."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.program.graph import Program
from structio.program.sizes import PLAIN_FUNCTIONS, READ_NUMBER, READ_SIZE, is_number
from structio.source import Source

CHECK_THAT = torch.ops.structio.check_that.default


class Requirements(NamedTuple):
    #: The checks, as nodes of the program that they were taken from.
    checks: list[fx.Node]
    #: Takes the program's inputs, and returns the first check that fails, or None.
    unmet: Callable[..., fx.Node | None]
    #: The program without the checks.
    rest: Program


def fixes_number(check: fx.Node) -> bool:
    """Whether a check holds a size or a number to one value."""
    test: Any = check.args[0]
    return test.target is operator.eq and type(test.args[1]) in (int, float)


def split_requirements(program: Program) -> Requirements:
    if not program.graph.find_nodes(op="call_function", target=CHECK_THAT):
        return Requirements([], lambda *inputs: None, program)
    inputs = set(program.inputs)
    early: dict[fx.Node, None] = {}
    for node in program.operations:
        sources = inputs if node.target in (READ_SIZE, READ_NUMBER) else early
        wanted = is_number(node) or node.target is CHECK_THAT
        if wanted and all(source in sources for source in node.all_input_nodes):
            early[node] = None
    checks = [node for node in early if node.target is CHECK_THAT]
    needed = set(checks)
    for node in reversed(early):
        needed.update(node.all_input_nodes if node in needed else ())

    rest = program.copy()
    for node, copy in reversed(list(zip(program.operations, rest.operations, strict=True))):
        if node in needed and not copy.users:
            rest.graph.erase_node(copy)
    return Requirements(checks, _evaluator(program, [n for n in early if n in needed]), rest)


def _evaluator(program: Program, nodes: list[fx.Node]) -> Callable[..., Any]:
    source = Source()
    names = {node: f"v{number}" for number, node in enumerate([*program.inputs, *nodes])}
    for node in nodes:
        operands = [names[x] if isinstance(x, fx.Node) else source.bind(x) for x in node.args]
        if node.target is CHECK_THAT:
            source.add(f"if not {operands[0]}: return {source.bind(node, 'check')}")
        else:
            function: Any = PLAIN_FUNCTIONS.get(node.target, node.target)
            name = source.bind(function, function.__name__)
            source.add(f"{names[node]} = {name}({', '.join(operands)})")
    if nodes:  # Arithmetic can fail only off the traced path, which a later check would have seen.
        source.lines[:] = ["try:", *(f"    {line}" for line in source.lines)]
        source.add(
            f"except (ArithmeticError, ValueError): return {source.bind(nodes[-1], 'check')}"
        )
    source.add("return None")
    return source.define("unmet", ", ".join(names[node] for node in program.inputs))
