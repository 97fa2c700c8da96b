"""Which nodes of a program depend on the caller's values, and which are costly to compute."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import fx

from structio.program.graph import Program, spec_of
from structio.program.operators import PRODUCTS
from structio.program.sizes import READ_SIZE, is_number

_P = ParamSpec("_P")
_T = TypeVar("_T")


def cached_by_program(
    function: Callable[Concatenate[Program, _P], _T],
) -> Callable[Concatenate[Program, _P], _T]:
    """Remember a function's results for as long as the program that it is given lives."""
    results = weakref.WeakKeyDictionary[Program, dict[Hashable, _T]]()

    @functools.wraps(function)
    def cached(program: Program, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        known = results.setdefault(program, {})
        if args not in known:
            known[args] = function(program, *args, **kwargs)
        return known[args]

    return cached


def name_of(node: fx.Node) -> str:
    """Return the name of a node's operator, without that of its overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


@cached_by_program
def input_dependent(program: Program, known: frozenset[fx.Node] = frozenset(), /) -> set[fx.Node]:
    """Return the nodes that depend on the values of the inputs, other than those `known`.

    A node that reads only an input's sizes is not among them.
    """
    found = set(program.inputs) - known
    sized_by_values: set[fx.Node] = set()
    for node in program.operations:
        operands = [x for x in node.all_input_nodes if x in found]
        if not operands:
            continue
        if any(x in sized_by_values or is_number(x) for x in operands) or selects(node, operands):
            sized_by_values.add(node)
        name = name_of(node)
        reads_shape = node.target is READ_SIZE or name.startswith("new_") or name.endswith("_like")
        if node in sized_by_values or not reads_shape:
            found.add(node)
    return found


def selects(node: fx.Node, operands: list[fx.Node]) -> bool:
    """Whether the values of these operands decide the size of a node's result."""
    if name_of(node) == "index":
        return any(spec_of(x).dtype is torch.bool for x in operands if x is not node.args[0])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


@cached_by_program
def computed_from(program: Program, targets: frozenset[object]) -> set[fx.Node]:
    """Return the nodes that call one of `targets`, and all that is computed from them."""
    found: set[fx.Node] = set()
    for node in program.operations:
        if node.target in targets or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def costly(program: Program) -> set[fx.Node]:
    """Return the nodes that cannot be computed without a matrix product or a convolution."""
    return computed_from(program, PRODUCTS)
