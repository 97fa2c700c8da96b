"""Copy a program's graph, node for node, into the form that `torch.export` keeps.

`torch.export.export` would trace the program again, and whatever its fake kernels asked of a size,
such as whether it is 1 or how many steps a GRU takes, would become a condition of the file. A copy
has only the program's own checks, so it takes the same sizes.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from structio.dims import ANY, Varying
from structio.errors import ArchiveError
from structio.executors.portable.checks import check_message
from structio.ops.library import DECOMPOSITIONS
from structio.program import Program, TensorSpec, origin_of, spec_of
from structio.program.checks import CHECK_SHAPE, CHECK_THAT, RAISE_IF
from structio.program.functional import is_functional_form
from structio.program.sizes import READ_SIZE, Size, is_number, varies
from structio.torch_private.exporting import ASSERT_NUMBER, ASSERT_TENSOR, COND, FakeValues
from structio.torch_private.operators import Operator

aten = torch.ops.aten


class ExportedGraph:
    """The graph of a file, or of one side of a `cond` in it."""

    def __init__(self, fakes: FakeValues) -> None:
        self.graph, self.fakes = fx.Graph(), fakes
        #: It holds the sides of this graph's `cond`.
        self.sides = nn.Module()
        self._copies: dict[fx.Node, fx.Node] = {}
        #: torch's symbol for each of ours.
        self._symbols: dict[str, Any] = {}
        #: For each new node that gives a number, its value in the traced call.
        self._examples: dict[fx.Node, float] = {}

    def declare_sizes(self, node: fx.Node, example: Tensor, dims: Mapping[int, Varying]) -> None:
        """Give the sizes of an input their bounds, for the tools that plan by those."""
        for dim, size in enumerate(spec_of(node).shape):
            if varies(size) and size.symbols == (size.name,) and size.name not in self._symbols:
                declared = dims.get(dim, ANY)
                low, high = (
                    None if n is None else max(declared.scale * n + declared.offset, 0)
                    for n in (declared.low, declared.high)
                )
                self._symbols[size.name] = self.fakes.size(example.shape[dim], low or 0, high)

    def add_placeholder(self, node: fx.Node, name: str) -> fx.Node:
        return self._placeholder(name, self._value(spec_of(node)))

    def _placeholder(self, name: str, value: object) -> fx.Node:
        node = self.graph.create_node("placeholder", name, name=name)
        node.meta["val"] = value
        return node

    def add_program(self, program: Program, operands: Sequence[fx.Node]) -> list[fx.Node]:
        """Add a program that has been through `lower_checks`, and return its results."""
        self._copies = dict(zip(program.placeholders, operands, strict=True))
        self._symbols = {
            size.name: symbol
            for node, operand in self._copies.items()
            for size, symbol in zip(spec_of(node).shape, operand.meta["val"].shape, strict=True)
            if varies(size)
        }
        for node in program.operations:
            self._add_operation(node)
        return [self._copies[node] for node in program.outputs]

    def add_cond(
        self,
        holds: fx.Node,
        sides: Sequence[Callable[["ExportedGraph", list[fx.Node]], list[fx.Node]]],
        operands: list[fx.Node],
    ) -> list[fx.Node]:
        """Each of `sides` adds to a graph, given its placeholders, and returns the results."""
        names, results = ("true_graph", "false_graph"), []
        for name, add in zip(names, sides, strict=True):
            inner = ExportedGraph(self.fakes)
            given = [inner._placeholder(node.name, node.meta["val"]) for node in operands]
            results.append([node.meta["val"] for node in inner.add_outputs(add(inner, given))])
            self.sides.add_module(name, fx.GraphModule(inner.sides, inner.graph))
        values, graphs = tuple(map(self.fakes.either, *results)), map(self.graph.get_attr, names)
        chosen = self._call(COND, values, holds, *graphs, tuple(operands))
        return [self._call(operator.getitem, x, chosen, n) for n, x in enumerate(values)]

    def _add_operation(self, node: fx.Node) -> None:
        target: Any = node.target
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), self._copies.__getitem__)
        args, kwargs = arguments
        if target is CHECK_THAT:
            self._call(ASSERT_NUMBER, None, args[0], check_message(node))
        elif target is CHECK_SHAPE:
            for dim, expected in enumerate(args[1]):
                actual = self._number(0, READ_SIZE, args[0], dim)
                holds = self._compute(operator.eq, actual, expected)
                self._call(ASSERT_NUMBER, None, holds, check_message(node))
        elif target is RAISE_IF:
            holds = self._call(aten.logical_not.default, self._like(node.args[0]), args[0])
            self._call(ASSERT_TENSOR, None, holds, args[2])
        elif target in _MISSING_ARITHMETIC:
            self._copies[node] = _MISSING_ARITHMETIC[target](self._compute, *args)
        elif is_number(node):
            spec = node.meta["spec"]
            if target is operator.pow and str(args[0]).startswith("-"):
                # torch generates the code `-1 ** n`, which Python reads as `-(1 ** n)`.
                args = self._compute(operator.neg, -args[0]), args[1]
            self._copies[node] = self._number(int(spec) if varies(spec) else spec, target, *args)
        elif target in DECOMPOSITIONS:
            self._copies[node] = self._decompose(node)
        elif target is operator.getitem and isinstance(args[0], tuple | list):
            self._copies[node] = args[0][args[1]]  # One result of a decomposition.
        else:
            self._copies[node] = self._call(target, self._like(node), *args, **kwargs)

    def add_outputs(self, outputs: list[fx.Node]) -> list[fx.Node]:
        """Runtimes need outputs that are contiguous and share memory with no other value."""
        layout = {"memory_format": torch.contiguous_format}
        clone = aten.clone.default
        copies = [
            self._call(clone, self.fakes.either(x.meta["val"], x.meta["val"]), x, **layout)
            for x in outputs
        ]
        self.graph.output(tuple(copies))
        return copies

    def _like(self, node: Any) -> Any:
        return self._value(node.meta["spec"])

    def _value(self, spec: object) -> Any:
        if isinstance(spec, TensorSpec):
            return self.fakes.tensor([*map(self._size, spec.shape)], spec.dtype, spec.device)
        return [*map(self._value, spec)] if isinstance(spec, tuple) else spec

    def _size(self, size: int | Size) -> Any:
        if not varies(size):
            return size
        for name in size.symbols:
            if name not in self._symbols:
                self._symbols[name] = self.fakes.size(int(size))
        return math.prod(map(self._symbols.__getitem__, size.symbols), start=size.scale)

    def _call(self, target: Any, value: object, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = value
        return node

    def _number(self, example: float, target: Any, *args: Any) -> fx.Node:
        node = self._call(target, self.fakes.number(example), *args)
        self._examples[node] = example
        return node

    def _compute(self, function: Callable[..., float], *args: Any) -> fx.Node:
        examples: Any = fx.node.map_arg(args, self._examples.__getitem__)
        return self._number(function(*examples), function, *args)

    def _decompose(self, node: fx.Node) -> Any:
        """Add the ATen operations that one of structio's stands for, at sizes that vary."""
        operands = node.all_input_nodes

        def decomposition(*values: object) -> object:
            given: Any = dict(zip(operands, values, strict=True))
            arguments: Any = fx.node.map_arg((node.args, node.kwargs), given.get)
            return DECOMPOSITIONS[node.target](*arguments[0], **arguments[1])

        copies = [self._copies[operand] for operand in operands]
        parts = self.fakes.trace(decomposition, [copy.meta["val"] for copy in copies])
        placeholders = parts.find_nodes(op="placeholder")
        return self.graph.graph_copy(parts, dict(zip(placeholders, copies, strict=True)))


def refuse_operations(program: Program) -> None:
    """Raise at the first operation that a file could not hold, or that only structio defines."""
    for node in program.operations:
        if problem := _problem(node):
            raise ArchiveError(
                f"A .pt2 file cannot hold {node.target} at {origin_of(node)}. {problem}"
            )


def _problem(node: fx.Node) -> str | None:
    target = node.target
    if not isinstance(target, Operator) or target in (CHECK_THAT, CHECK_SHAPE, RAISE_IF):
        return None
    if target.namespace == "structio" and target not in DECOMPOSITIONS:
        return "It runs only in Python. Take it out of the model."
    if is_functional_form(target):
        return "It writes to an argument. Have the operation return a new tensor."
    if any(isinstance(value, torch.Generator) for value in (*node.args, *node.kwargs.values())):
        return "It draws from a generator of its own. Use torch's default one."
    return None


_Compute = Callable[..., fx.Node]


def _abs(compute: _Compute, x: fx.Node) -> fx.Node:
    larger = compute(torch.sym_max, x, compute(operator.neg, x))
    return compute(operator.add, larger, 0)  # This turns -0.0 into 0.0.


def _floor(compute: _Compute, x: fx.Node) -> fx.Node:
    return compute(torch.sym_int, compute(operator.floordiv, x, 1.0))


def _ceil(compute: _Compute, x: fx.Node) -> fx.Node:
    return compute(operator.neg, _floor(compute, compute(operator.neg, x)))


def _round(compute: _Compute, x: fx.Node) -> fx.Node:
    """Round half to even. Doubling a float is exact, where adding 0.5 to it would not be."""
    twice = compute(operator.mul, x, 2.0)
    half_up = compute(operator.floordiv, compute(operator.add, _floor(compute, twice), 1), 2)
    half_down = compute(operator.floordiv, _ceil(compute, twice), 2)
    # The two differ only for a tie, and then by one.
    tie = compute(operator.sub, half_up, half_down)
    odd = compute(operator.mod, half_up, 2)
    return compute(operator.sub, half_up, compute(operator.mul, tie, odd))


#: The functions of `ARITHMETIC` that the format lacks, written with those that it has.
_MISSING_ARITHMETIC: dict[object, Callable[[_Compute, fx.Node], fx.Node]] = {
    operator.abs: _abs,
    math.floor: _floor,
    math.ceil: _ceil,
    math.trunc: lambda compute, x: compute(torch.sym_int, x),
    round: _round,
}
