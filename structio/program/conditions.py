"""Add conditions to a program, and check that one of several sets of them holds."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from structio.program import CHECKS, Origin, Program, Shape, Size, TensorSpec, is_number, spec_of
from structio.program.checks import CHECK_THAT, CHECK_VALUE
from structio.program.graph import ancestors
from structio.program.operators import PRODUCTS
from structio.program.passes.editing import Editor, aten, is_pure, shape_of

_CPU = torch.device("cpu")
_BOOL = TensorSpec(torch.bool, (), (), _CPU)
_ON_TENSORS = {
    getattr(operator, name): getattr(aten, name).Tensor for name in "eq ne lt le gt ge".split()
}


class Unprovable(Exception):
    """No condition that a program can check would make two paths equal."""


class ConditionWriter:
    """Adds nodes at the end of a program, and never one that it has already.

    A *condition* is a node that gives a Python bool, or a tensor of one bool.
    """

    def __init__(self, program: Program, weights: Sequence[Tensor]) -> None:
        self._program, self.graph, self.inputs = program, program.graph, program.inputs
        self.ends = self.ends_of(program)
        self._editor = Editor(program.graph.output_node())
        self._weights = dict(zip(program.weights, weights, strict=True))
        self._nodes = {_key(n.target, n.args, n.kwargs): n for n in reversed(program.operations)}
        #: A number for each graph that nodes are copied from, to keep their sizes' names apart.
        self._sources: dict[fx.Graph, int] = {}

    @staticmethod
    def ends_of(program: Program) -> list[fx.Node]:
        """Return the outputs, and what must run for its effect or its error, except the checks."""
        ends = (node for node in program.operations if not node.users or not is_pure(node))
        return [*program.outputs, *(node for node in ends if node.target not in CHECKS)]

    @property
    def weights(self) -> list[Tensor]:
        return list(self._weights.values())

    def program(self) -> Program:
        """Return the program as it is now, which takes `weights`."""
        return dataclasses.replace(self._program, weight_count=len(self._weights))

    def _add(self, spec: object, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        key = _key(target, args, kwargs)
        if key not in self._nodes:
            self._nodes[key] = self._editor.compute(target, *args, **kwargs)
            self._nodes[key].meta["spec"] = spec
        return self._nodes[key]

    def weight(self, tensor: Tensor, name: str = "a constant") -> fx.Node:
        """Return the first placeholder for a tensor, or for a constant with the same values."""
        for node, held in self._weights.items():
            if held is tensor or _same_constant(held, tensor):
                return node
        with self.graph.inserting_before(self.inputs[0]):
            node = self.graph.placeholder("added")
        node.meta.update(name=name, spec=TensorSpec.of(tensor))
        self._weights[node] = tensor
        return node

    def first_of(self, node: fx.Node) -> fx.Node:
        return self.weight(self._weights[node]) if node in self._weights else node

    def copy(
        self, value: Any, known: dict[fx.Node, fx.Node], weights: Mapping[fx.Node, Tensor]
    ) -> Any:
        """Compute here an argument of another program. `known` has its nodes that are here."""
        if not isinstance(value, fx.Node):
            return value
        suffix = f"_{self._sources.setdefault(value.graph, len(self._sources))}"

        def renamed(spec: Any) -> Any:
            if isinstance(spec, Size):
                return Size(spec.example, tuple(name + suffix for name in spec.symbols), spec.scale)
            if isinstance(spec, TensorSpec):
                return spec._replace(shape=renamed(spec.shape))
            return type(spec)(map(renamed, spec)) if isinstance(spec, list | tuple) else spec

        for node in sorted(ancestors([value], known)):
            if node in weights:
                known[node] = self.weight(weights[node], node.meta["name"])
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            key = _key(node.target, args, kwargs)
            is_new = key not in self._nodes
            if not is_pure(node) or (is_new and node.target in PRODUCTS):
                raise Unprovable
            known[node] = self._add(renamed(node.meta["spec"]), node.target, *args, **kwargs)
            if is_new and not is_number(node):
                del self._nodes[key]  # Its spec holds on its own path only, so no other may use it.
        return known[value]

    def condition(self, check: fx.Node, copy: Callable[[Any], Any] | None = None) -> fx.Node:
        """Return the condition that a check tests. One of another program comes with `copy`.

        A check of floats or of a shape stands for itself, so only that very check implies it.
        """
        args: Any = fx.node.map_arg(check.args, copy or self.first_of)
        if check.target is CHECK_THAT:
            test: fx.Node = args[0]
            return test
        if check.target is CHECK_VALUE:
            dtype = spec_of(args[0]).dtype
            if not (dtype.is_floating_point or dtype.is_complex):
                return self._all(aten.eq.Tensor, *args, shape=shape_of(args[0]))
        key = _key(check.target, args, {})
        if copy and key not in self._nodes:
            raise Unprovable
        return self._nodes.setdefault(key, check)

    def size(self, node: fx.Node, dim: int) -> Any:
        return self._editor.argument(shape_of(node)[dim]) if dim >= -len(shape_of(node)) else 1

    def compare(self, test: Callable[..., Any], a: Any, b: Any) -> fx.Node:
        return self._add(True, test, a, b)

    def equality(self, a: Any, b: Any) -> fx.Node | None:
        """Return the condition that two numbers are equal, or None if they always are."""
        if a is b or repr(a) == repr(b):
            return None
        if not isinstance(a, fx.Node) and not isinstance(b, fx.Node):
            raise Unprovable
        return self.compare(operator.eq, *((a, b) if isinstance(a, fx.Node) else (b, a)))

    def same_size(self, a: fx.Node, b: fx.Node, dim: int) -> fx.Node | None:
        if shape_of(a)[dim] == shape_of(b)[dim]:
            return None
        return self.equality(self.size(a, dim), self.size(b, dim))

    def _all(self, test: Any, *operands: Any, shape: Shape) -> fx.Node:
        spec = spec_of(operands[0])._replace(dtype=torch.bool)
        flags = self._add(spec.dense(shape), test, *operands)
        return self._add(spec.dense(()), aten.all.default, flags)

    def is_all(self, tensor: fx.Node, value: int) -> fx.Node:
        return self._all(aten.eq.Scalar, tensor, value, shape=shape_of(tensor))

    def is_causal(self, mask: fx.Node, query: fx.Node, key: fx.Node) -> fx.Node | None:
        """Return the condition that query `i` sees just the keys up to `i`."""
        rows, columns = shape_of(query)[-2], shape_of(key)[-2]
        spec = spec_of(mask)._replace(dtype=torch.int64)

        def positions(x: fx.Node) -> fx.Node:
            like = spec.dense(shape_of(x)[-2:-1])
            return self._add(like, aten.arange.default, self.size(x, -2), device=spec.device)

        column = self._add(spec.dense([rows, 1]), aten.unsqueeze.default, positions(query), 1)
        like = spec_of(mask).dense([rows, columns])
        causal = self._add(like, aten.ge.Tensor, column, positions(key))
        return self.are_equal(mask, causal)

    def are_equal(self, a: fx.Node, b: fx.Node) -> fx.Node | None:
        """Return the condition that two tensors are equal once they are broadcast."""
        columns = itertools.zip_longest(shape_of(a)[::-1], shape_of(b)[::-1], fillvalue=1)
        shape = [*itertools.starmap(_broadcast, columns)][::-1]
        return None if a is b else self._all(aten.eq.Tensor, a, b, shape=tuple(shape))

    def require_any(self, alternatives: Iterable[Sequence[fx.Node]], origin: Origin) -> None:
        """Add a check that all the conditions of at least one alternative hold."""
        true = self.weight(torch.tensor(True, device=_CPU))
        flags = [self.all_of(conditions) for conditions in alternatives]
        either = functools.reduce(
            functools.partial(self._add, _BOOL, aten.logical_or.default), flags
        )
        self._add(None, CHECK_VALUE, either, true).meta["origin"] = origin

    def all_of(self, conditions: Sequence[fx.Node]) -> fx.Node:
        """Return a tensor of one bool, which says whether all these conditions hold."""
        flags = [*map(self._as_tensor, dict.fromkeys(conditions))] or [self._as_tensor(True)]
        return functools.reduce(
            functools.partial(self._add, _BOOL, aten.logical_and.default), flags
        )

    def _as_tensor(self, value: Any) -> fx.Node:
        if isinstance(value, fx.Node) and value.target in CHECKS:
            raise Unprovable
        if isinstance(value, fx.Node) and not is_number(value):
            return value
        if isinstance(value, fx.Node) and value.target in _ON_TENSORS:
            return self._add(_BOOL, _ON_TENSORS[value.target], *map(self._as_tensor, value.args))
        example = value.meta["spec"] if isinstance(value, fx.Node) else value
        dtype = {bool: torch.bool, float: torch.float64}.get(type(example), torch.int64)
        spec = _BOOL._replace(dtype=dtype)
        return self._add(spec, aten.scalar_tensor.default, value, dtype=dtype, device=_CPU)


def _broadcast(a: int | Size, b: int | Size) -> int | Size:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    return Size(max(int(a), int(b)), (f"broadcast_{a}_{b}",))


def _key(target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Arguments are compared as text, which tells 1 from 1.0 and True."""
    return target, f"{[*args]}{kwargs}"


def _same_constant(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, nn.Parameter) or isinstance(b, nn.Parameter):
        return False
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(*(x.resolve_conj().flatten().contiguous().view(torch.uint8) for x in (a, b)))
