"""A program and the facts attached to its nodes."""

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.locks import cached_property
from structio.program.guards import require_safe
from structio.program.sizes import Shape, Size, is_number, product, varies
from structio.torch_private.operators import Operator, argument_named, returns_nothing


class TensorSpec(NamedTuple):
    """A tensor without its values. `stride` is what eager had, and for a result is only a hint.

    In a dynamic program, every `stride` is a hint, and `shape` may hold `Size`s. `numel` and
    `nbytes` are then `Size`s too.
    """

    dtype: torch.dtype
    shape: Shape
    stride: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device)

    @property
    def numel(self) -> int | Size:
        return product(self.shape)

    @property
    def nbytes(self) -> int | Size:
        return self.numel * self.dtype.itemsize

    @property
    def example_shape(self) -> tuple[int, ...]:
        """The shape in the traced call."""
        return tuple(map(int, self.shape))

    def example(self) -> "TensorSpec":
        """Return the spec with the sizes of the traced call."""
        return self._replace(shape=self.example_shape)

    def dense(self, shape: Sequence[int | Size] | None = None) -> "TensorSpec":
        """Describe a contiguous tensor like this one, or like this one in another shape."""
        shape = self.shape if shape is None else tuple(shape)
        return self._replace(shape=shape, stride=dense_strides(shape))


def dense_strides(shape: Sequence[int | Size]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor. Sizes that vary count at their traced values."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(int(size), 1)
    return tuple(reversed(strides))


class Origin(NamedTuple):
    """Where in the model an operation came from."""

    module: str = ""
    file: str = "<unknown>"
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" (module {self.module})" if self.module else "")


#: Computes a node's result from the node and the values of its positional and keyword arguments.
NodeFunction = Callable[[fx.Node, Any, Any], Any]


def call_target(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Compute a node as torch does, but raise where its kernel would crash."""
    target: Any = node.target
    require_safe(target, args, kwargs)
    return target(*args, **kwargs)


def ancestors(nodes: Iterable[fx.Node], known: Container[fx.Node] = ()) -> set[fx.Node]:
    """Return these nodes and all that they are computed from, stopping short of any in `known`.

    `sorted` puts nodes in the order of their graph.
    """
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and node not in known:
            found.add(node)
            pending += node.all_input_nodes
    return found


def last_reads(steps: Sequence[fx.Node], keep: Iterable[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """For each step, list the operands that no later step reads, except those in `keep`."""
    dead, needed = {}, set(keep)
    for node in reversed(steps):
        dead[node] = [operand for operand in node.all_input_nodes if operand not in needed]
        needed.update(dead[node])
    return dead


def evaluate(
    steps: Sequence[fx.Node],
    values: dict[fx.Node, Any],
    call: NodeFunction = call_target,
    keep: Collection[fx.Node] | None = None,
) -> None:
    """Compute `steps` in order, reading their operands from `values` and adding their results.

    If `keep` is given, every other value is dropped after the last step that reads it.
    """
    dead = {} if keep is None else last_reads(steps, keep)
    for node in steps:
        values[node] = call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        for operand in dead.get(node, ()):
            del values[operand]


def digest(nodes: Sequence[fx.Node], *details: object) -> str:
    """Hash what these nodes compute, whatever their names, and the text of some `details`."""
    references: dict[fx.Node, Any] = {node: {"%": number} for number, node in enumerate(nodes)}
    lines = [repr(details)]
    for node in nodes:
        target = node.target if node.op == "call_function" else node.op
        if isinstance(target, FunctionType) and is_number(node):
            target = target.__name__  # Its text has an address, which differs between processes.
        lines.append(f"{target}{fx.node.map_arg((node.args, node.kwargs), references.get)}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A flat, functional graph.

    The graph's placeholders are the weights, then the inputs; `meta["name"]` names each. Every
    other node calls an operator overload, or `operator.getitem` on one with several results.
    `meta["spec"]` describes a node's result and `meta["origin"]` gives its source. No node writes
    to a tensor or depends on strides, so passes may choose layouts. Nodes for which
    `has_side_effect` holds must run, in order.

    Weights are the model's tensors and the trace's constants. A tensor of the model that a call
    changes is an input instead.

    Shapes are fixed, unless the executor `takes_sizes`. Then the program may be `dynamic`: it reads
    sizes from its tensors and computes with them as it runs, in nodes for which `is_number` holds.
    """

    graph: fx.Graph
    #: How many of the placeholders are weights.
    weight_count: int
    #: Output `i` is the new value of input `writes[i]`. The wrapper copies it there.
    writes: Mapping[int, int] = dataclasses.field(default_factory=dict)
    #: Set when a check depends on eager's very rounding: skip rewrites that would change it.
    exact: bool = False

    @property
    def placeholders(self) -> list[fx.Node]:
        """The weights, and then the inputs."""
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def weights(self) -> list[fx.Node]:
        return self.placeholders[: self.weight_count]

    @property
    def inputs(self) -> list[fx.Node]:
        return self.placeholders[self.weight_count :]

    @property
    def operations(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    @property
    def outputs(self) -> list[fx.Node]:
        outputs: Any = self.graph.output_node().args[0]
        return list(outputs)

    @property
    def dynamic(self) -> bool:
        """Whether any size or number in it varies between calls."""
        return any(is_number(n) or varies(n.meta.get("spec")) for n in self.graph.nodes)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that is computed. Names, origins and weights' values are left out."""
        nodes = list(self.graph.nodes)
        specs = [node.meta.get("spec") for node in nodes]
        return digest(nodes, specs, self.weight_count, sorted(self.writes.items()), self.exact)

    def copy(self) -> "Program":
        """Return a program that passes may edit. Executors must leave the one they get as it is."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return dataclasses.replace(self, graph=graph)

    def run(self, weights: Sequence[torch.Tensor], *inputs: torch.Tensor) -> list[torch.Tensor]:
        """Interpret the graph, node by node. This defines what an executor has to compute."""
        outputs = self.interpret([*weights, *inputs])
        return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

    def interpret(self, tensors: Sequence[Any], call: NodeFunction = call_target) -> list[Any]:
        """Run on the weights and inputs, getting each result from `call(node, args, kwargs)`."""
        values = dict(zip(self.placeholders, tensors, strict=True))
        outputs = self.outputs
        evaluate(self.operations, values, call, keep=outputs)
        return [values[node] for node in outputs]

    def __str__(self) -> str:
        return str(self.graph)


def spec_of(node: fx.Node) -> TensorSpec:
    """Describe the result of a node that gives one tensor."""
    spec: TensorSpec = node.meta["spec"]
    return spec


def origin_of(node: fx.Node) -> Origin:
    origin: Origin = node.meta.get("origin", Origin())
    return origin


def draws(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call consumes random numbers. Attention and RNNs do so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    switches = (argument_named(op, args, kwargs, n) for n in ("dropout_p", "dropout", "train"))
    return all(switch is None or switch for switch in switches)


def is_random(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and draws(node.target, node.args, node.kwargs)


def has_side_effect(node: fx.Node) -> bool:
    """Whether a node must run though nothing uses it: checks, assertions, prints and draws."""
    return isinstance(node.target, Operator) and (returns_nothing(node.target) or is_random(node))
