"""Reading nodes, and writing new ones in their place."""

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import fx

from structio.program.graph import Program, TensorSpec, has_side_effect, origin_of, spec_of
from structio.program.operators import call_may_raise
from structio.program.sizes import (
    ARITHMETIC,
    READ_NUMBER,
    READ_SIZE,
    Shape,
    Size,
    fixed,
    is_number,
    varies,
)
from structio.torch_private.bindings import CAST
from structio.torch_private.operators import Operator, named_arguments

aten = torch.ops.aten


def packet_of(node: fx.Node) -> object:
    """The node's operation regardless of overload: `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", None)


def is_pure(node: fx.Node) -> bool:
    """Whether a node's only effect is its result. Other libraries' operations may keep state."""
    target = node.target
    if not isinstance(target, Operator):
        return node.op == "call_function"
    return target.namespace in ("aten", "structio") and not has_side_effect(node)


def may_raise(node: fx.Node) -> bool:
    return call_may_raise(node.target, node.args, node.meta.get("spec"))


def is_pointwise(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and torch.Tag.pointwise in node.target.tags


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return all of a node's arguments by name, defaults included."""
    assert isinstance(node.target, Operator)
    return named_arguments(node.target, node.args, node.kwargs)


def operand_of(node: fx.Node, position: int = 0) -> fx.Node:
    operand = node.args[position]
    assert isinstance(operand, fx.Node)
    return operand


def shape_of(node: fx.Node) -> Shape:
    return spec_of(node).shape


def fixed_shape(node: fx.Node) -> tuple[int, ...]:
    """Return a shape that cannot vary, such as a weight's. Raise if it does."""
    return fixed(spec_of(node).shape)


def tensor_operands(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that a node reads, except those that give numbers."""
    return [x for x in node.all_input_nodes if not is_number(x)]


def is_tensor(value: object) -> TypeGuard[fx.Node]:
    """Whether an argument is a tensor, and not a constant or a computed number."""
    return isinstance(value, fx.Node) and not is_number(value)


def is_cpu_float32(node: fx.Node) -> bool:
    return spec_of(node).dtype == torch.float32 and spec_of(node).device.type == "cpu"


def is_narrow(node: fx.Node) -> bool:
    """Whether a node gives a tensor of sixteen-bit floats."""
    spec = node.meta.get("spec")
    return isinstance(spec, TensorSpec) and spec.dtype in (torch.bfloat16, torch.float16)


def are_alike(a: fx.Node, b: fx.Node) -> bool:
    """Whether two results have the same dtype, shape and device."""
    x, y = spec_of(a), spec_of(b)
    return (x.dtype, x.shape, x.device) == (y.dtype, y.shape, y.device)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def calls(program: Program, targets: Container[object]) -> Iterator[fx.Node]:
    """Yield the nodes that call one of `targets`, in order, skipping those erased meanwhile."""
    return (node for node in program.graph.nodes if node.target in targets)


def connected_groups(
    nodes: Iterable[fx.Node], links: Iterable[tuple[fx.Node, fx.Node]]
) -> dict[fx.Node, fx.Node]:
    """Map each node, in order, to one member of the group that `links` connect it to."""
    parent = {node: node for node in nodes}

    def root(node: fx.Node) -> fx.Node:
        while parent[node] is not node:
            parent[node] = parent[parent[node]]  # This keeps long chains from being walked again.
            node = parent[node]
        return node

    for a, b in links:
        parent[root(a)] = root(b)
    return {node: root(node) for node in parent}


def erase_unused(node: fx.Node) -> None:
    """Erase a node that nothing uses, and whatever only it needed."""
    graph, pending = node.graph, [node]
    while pending:
        node = pending.pop()
        sources = node.all_input_nodes
        graph.erase_node(node)
        pending += (source for source in sources if is_removable(source))


def is_removable(node: fx.Node) -> bool:
    return not node.users and is_pure(node) and not may_raise(node)


class Editor:
    """Adds nodes just before `node`, with its origin."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node

    def call(
        self,
        target: Callable[..., Any],
        *args: Any,
        shape: Sequence[int | Size] | None = None,
        like: TensorSpec | None = None,
        **kwargs: Any,
    ) -> fx.Node:
        """Add a call whose result is `like` its first argument, or that with another `shape`."""
        spec = like or spec_of(args[0])
        if shape is not None:
            spec = spec.dense(shape)
        new = self.compute(target, *args, **kwargs)
        new.meta["spec"] = spec
        return new

    def compute(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call whose result is not a tensor."""
        args = tuple(map(self.argument, args))
        with self.node.graph.inserting_before(self.node):
            new = self.node.graph.create_node("call_function", target, args, kwargs, name="t")
        new.meta.update(spec=None, origin=origin_of(self.node))
        return new

    def argument(self, value: Any) -> Any:
        """Replace each `Size` in an argument by a node that gives it."""
        if type(value) is Size:
            found = self._size(value)
            assert found is not None, f"No tensor before {self.node} has the size {value}."
            return found
        has_size = isinstance(value, list | tuple) and any(map(varies, value))
        return list(map(self.argument, value)) if has_size else value

    def _size(self, size: int | Size) -> fx.Node | int | None:
        """Find or add a node that gives a size.

        Reading it from a computed tensor keeps that tensor alive and unfused, so that comes last.
        """
        if not varies(size):
            return size
        graph = self.node.graph
        for target in (READ_SIZE, READ_NUMBER, *ARITHMETIC.values()):
            nodes: list[fx.Node] = graph.find_nodes(op="call_function", target=target, sort=False)
            for node in nodes:
                if size == node.meta["spec"] and node < self.node:
                    return node
        found = self._read(size, reversed(graph.find_nodes(op="placeholder", sort=False)))
        if found is None and size.parts:
            factors = [self._size(part) for part in size.parts]
            found = None if None in factors else self.compute(operator.mul, *factors)
        found = found or self._read(size, self._earlier())
        if found is not None:
            found.meta["spec"] = size
        return found

    def _read(self, size: Size, nodes: Iterable[fx.Node]) -> fx.Node | None:
        for node in nodes:
            if isinstance(spec := node.meta.get("spec"), TensorSpec) and size in spec.shape:
                return self.compute(READ_SIZE, node, spec.shape.index(size))
        return None

    def _earlier(self) -> Iterator[fx.Node]:
        node = self.node
        while (node := node.prev).op == "call_function":
            yield node

    def reshape(self, x: fx.Node, shape: Sequence[int | Size]) -> fx.Node:
        if x.target is aten.reshape.default:
            x = operand_of(x)
        if shape_of(x) == tuple(shape):
            return x
        return self.call(aten.reshape.default, x, list(shape), shape=shape)

    def permute(self, x: fx.Node, order: Sequence[int]) -> fx.Node:
        if x.target is aten.permute.default:
            inner: Any = x.args[1]
            x, order = operand_of(x), [inner[dim] % len(inner) for dim in order]
        if list(order) == sorted(order):
            return x
        spec = spec_of(x)
        shape = tuple(spec.shape[dim] for dim in order)
        like = spec._replace(shape=shape, stride=tuple(spec.stride[dim] for dim in order))
        return self.call(aten.permute.default, x, list(order), like=like)

    def slice(self, x: fx.Node, dim: int, start: int, end: int) -> fx.Node:
        spec = spec_of(x)
        shape = (*spec.shape[:dim], end - start, *spec.shape[dim + 1 :])
        return self.call(aten.slice.Tensor, x, dim, start, end, like=spec._replace(shape=shape))

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if spec_of(x).dtype == dtype:
            return x
        return self.call(CAST, x, like=spec_of(x)._replace(dtype=dtype), dtype=dtype)

    def call_in(self, dtype: torch.dtype, operand: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """Add the node's own operation in another `dtype`, on `operand(x)` for each `x`."""
        arguments: Any = fx.node.map_arg((self.node.args, self.node.kwargs), operand)
        assert callable(self.node.target)
        like = spec_of(self.node)._replace(dtype=dtype)
        return self.call(self.node.target, *arguments[0], like=like, **arguments[1])

    def widen(self, wide: dict[fx.Node, fx.Node]) -> fx.Node:
        """Compute the node in float32, give its users that result rounded, and return it.

        For values in sixteen bits, `wide` has those that they were rounded from. It gains this one.
        """
        narrow = filter(is_narrow, self.node.all_input_nodes)
        given = {x: wide.get(x) or self.cast(x, torch.float32) for x in narrow}
        result = self.call_in(torch.float32, lambda x: given.get(x, x))
        rounded = self.cast(result, spec_of(self.node).dtype)
        wide[rounded] = result
        self.node.replace_all_uses_with(rounded)
        return result

    def replace(self, new: fx.Node) -> None:
        """Give the node's users `new` instead."""
        self.node.replace_all_uses_with(new)
        erase_unused(self.node)
