"""Decide which operations overwrite their argument, and which outputs need a copy."""

import bisect
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from structio.executors.host.kernels.layers import packed_linear
from structio.executors.host.kernels.operators import (
    IN_PLACE,
    POINTWISE,
    KernelCall,
    call_for,
    returns_own_memory,
    trimmed,
    with_strides,
    written_input,
)
from structio.executors.host.kernels.per_row import int8_linear_per_row
from structio.program import CHECKS, Program, TensorSpec, is_number, spec_of, varies
from structio.program.operators import DISJOINT_VIEWS, is_view
from structio.program.passes.editing import (
    are_alike,
    arguments_of,
    aten,
    is_pure,
    is_tensor,
    may_raise,
    operand_of,
)
from structio.program.passes.views import SCATTERS, window_of

#: Views in which no two elements share memory.
_WRITABLE_VIEWS = {*DISJOINT_VIEWS, with_strides}
_COMMUTATIVE = {aten.add.Tensor, aten.mul.Tensor}
#: Updates that give the same when they are made twice, unless they are told to accumulate.
_REPEATABLE = {
    *SCATTERS,
    aten.copy.default,
    aten.index_copy.default,
    aten.index_put.default,
    aten.scatter.src,
    aten.scatter.value,
}


@dataclass(eq=False)
class _TensorMemory:
    """The memory of one node's result, which its views may share."""

    root: fx.Node
    #: Whether nothing but this run's nodes can see it. Inputs that the program writes count.
    private: bool
    #: The nodes that read its present contents, in order.
    readers: list[fx.Node] = field(default_factory=list)


def _is_view(node: fx.Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return not returns_own_memory(operand_of(node))
    return target is with_strides or is_view(target)


def _may_refuse_sizes(node: fx.Node) -> bool:
    """Whether a call's sizes could be ones that the operation refuses."""
    return any(is_number(x) or varies(x.meta.get("spec")) for x in node.all_input_nodes)


class BufferPlanner:
    """Plans the memory of `steps`, the operations that are left once weights are folded."""

    def __init__(self, program: Program, steps: Sequence[fx.Node]) -> None:
        self.program = program
        #: Scatters whose source was computed where it belongs. Their result is their base.
        self.skipped: set[fx.Node] = set()
        #: The inputs that are overwritten.
        self.written: set[fx.Node] = set()
        #: For each node that overwrites an operand, that operand's position.
        self.in_place: dict[fx.Node, int] = {}
        self.position = {node: i for i, node in enumerate((*steps, program.graph.output_node()))}
        inputs, outputs = program.inputs, program.outputs
        #: For each input that the program writes, the node that gives its new value.
        self.targets = {inputs[j]: outputs[i] for i, j in program.writes.items()}
        #: For each update or view that leads to an input's new value, that input.
        self.lineage = {n: x for x, output in self.targets.items() for n in _lineage(output)}
        self.last_check = max((self.position[n] for n in steps if n.target in CHECKS), default=-1)
        fallible = (n for n in steps if may_raise(n) or not is_pure(n) or _may_refuse_sizes(n))
        self.last_failure = max(map(self.position.__getitem__, fallible), default=-1)
        #: Each node's nearest ancestor that is not a view, and the views that may overlap.
        self.base: dict[fx.Node, fx.Node] = {}
        self.overlapping: set[fx.Node] = set()
        self.buffers: dict[fx.Node, _TensorMemory] = {}
        #: For each result that is computed in place, the earliest node that had the same memory.
        self.first: dict[fx.Node, fx.Node] = {}
        for node in self.position:
            if node.op != "output" and _is_view(node):
                source = operand_of(node)
                self.base[node] = self.base.get(source, source)
                if node.target not in _WRITABLE_VIEWS or source in self.overlapping:
                    self.overlapping.add(node)
                continue
            own = node.target is operator.getitem or is_number(node) or returns_own_memory(node)
            self.buffers[node] = _TensorMemory(node, own)
            for buffer in dict.fromkeys(map(self.buffer_of, node.all_input_nodes)):
                buffer.readers.append(node)
        for node in steps:
            self.place(node)

    def buffer_of(self, node: fx.Node) -> _TensorMemory:
        base = self.base.get(node, node)
        if base not in self.buffers:
            self.buffers[base] = _TensorMemory(base, base in self.targets)
        return self.buffers[base]

    def place(self, node: fx.Node) -> None:
        """Decide where a node's result goes."""
        if node.target in SCATTERS and self.is_already_there(node):
            self.skipped.add(node)
            self.take_over(node, operand_of(node))
        elif node.target in IN_PLACE:
            if not self.overwrite(node, 0) and node.target in _COMMUTATIVE and not node.kwargs:
                self.overwrite(node, 1)
        elif node not in self.base and not self.buffers[node].private and node.meta.get("spec"):
            # An unknown function may have handed back an argument, or kept one.
            for source in node.all_input_nodes:
                self.buffer_of(source).private = False

    def overwrite(self, node: fx.Node, position: int) -> bool:
        """Have a node compute in one of its operands, if nothing will read that again."""
        x = node.args[position]
        if not is_tensor(x) or x in self.overlapping:
            return False
        buffer = self.buffer_of(x)
        if not (buffer.private and are_alike(x, node) and self.may_write(node, buffer)):
            return False
        operands: list[fx.Node] = []
        fx.node.map_arg(node.args, operands.append)
        twice = operands.count(x) > 1 and node.target not in POINTWISE
        if twice or any(n is not x and self.buffer_of(n) is buffer for n in node.all_input_nodes):
            return False
        if not all(self.discards(reader, x) for reader in self.readers_after(node, buffer)):
            return False
        # Overwriting a small part would keep the rest alive.
        if node.target not in _REPEATABLE and buffer.readers[-1] is node and not _covers(x, buffer):
            return False
        self.take_over(node, x)
        self.in_place[node] = position
        if buffer.root in self.targets:
            self.written.add(buffer.root)
        return True

    def readers_after(self, node: fx.Node, buffer: _TensorMemory) -> Iterator[fx.Node]:
        start = bisect.bisect(buffer.readers, self.position[node], key=self.position.__getitem__)
        return map(buffer.readers.__getitem__, range(start, len(buffer.readers)))

    def take_over(self, node: fx.Node, x: fx.Node) -> None:
        """Record that a node's result lies in the memory of `x`."""
        buffer = self.buffer_of(x)
        readers = {*self.readers_after(node, buffer), *self.buffers[node].readers}
        buffer.readers = sorted(readers, key=self.position.__getitem__)
        self.buffers[node], self.first[node] = buffer, self.first.get(x, x)

    def writes_to(self, scatter: fx.Node, view: fx.Node) -> bool:
        """Whether `view` is the very memory that a scatter replaces."""
        if view.target is not SCATTERS[scatter.target] or window_of(scatter) != window_of(view):
            return False
        a, b = operand_of(scatter), operand_of(view)
        return self.first.get(a, a) is self.first.get(b, b)

    def is_already_there(self, scatter: fx.Node) -> bool:
        """Whether a scatter's source was computed in the very part of the base that it goes to."""
        source = operand_of(scatter, 1)
        return source in self.first and self.writes_to(scatter, self.first[source])

    def discards(self, reader: fx.Node, x: fx.Node) -> bool:
        """Whether a reader of the memory around `x` replaces all of `x` without looking at it."""
        if reader.target not in SCATTERS:
            return False
        if self.buffer_of(operand_of(reader, 1)) is self.buffer_of(x):
            return False
        while (x := self.first.get(x, x)) in self.base:
            if self.writes_to(reader, x):
                return True
            x = operand_of(x)
        return False

    def may_write(self, node: fx.Node, buffer: _TensorMemory) -> bool:
        """Whether a node may write to this memory. An input waits until the run cannot fail."""
        if buffer.root not in self.targets:
            # A result takes its operand's layout, which could change a later sum's rounding.
            return not self.program.exact
        # After an error the model is run again, which must not add to the input a second time.
        repeatable = node.target in _REPEATABLE and not arguments_of(node).get("accumulate")
        barrier = self.last_check if repeatable else self.last_failure
        return self.lineage.get(node) is buffer.root and self.position[node] >= barrier

    def call_for(self, node: fx.Node) -> KernelCall:
        """Return the call that computes a step, in place if that is possible."""
        function, args, kwargs = call_for(node)
        if node not in self.in_place:
            return function, args, kwargs
        return IN_PLACE[node.target], args[::-1] if self.in_place[node] == 1 else args, kwargs

    def results(self) -> Iterator[KernelCall]:
        """For each output, yield the call that makes it contiguous and the caller's own."""
        inputs, taken = self.program.inputs, set()
        for index, node in enumerate(self.program.outputs):
            buffer, target = self.buffer_of(node), self.program.writes.get(index)
            temporary = buffer.private and buffer.root not in self.targets
            if target is not None and inputs[target] is buffer.root:
                yield written_input, (node, buffer.root), {}
            elif temporary and buffer not in taken and _covers(node, buffer):
                taken.add(buffer)
                # A packed layer's storage may have spare rows, which the caller must not see.
                has_spare_rows = buffer.root.target in (packed_linear, int8_linear_per_row)
                yield trimmed if has_spare_rows else torch.Tensor.contiguous, (node,), {}
            else:
                yield torch.clone, (node,), {"memory_format": torch.contiguous_format}


def _covers(node: fx.Node, buffer: _TensorMemory) -> bool:
    """Whether a node is as large as all of the memory that it lies in."""
    whole = buffer.root.meta.get("spec")
    return isinstance(whole, TensorSpec) and whole.nbytes == spec_of(node).nbytes


def _lineage(output: fx.Node) -> set[fx.Node]:
    """Return the updates that lead to an output, and the views between them."""
    found: set[fx.Node] = set()
    pending = [output]
    while pending:
        node = pending.pop()
        if node not in found and (node.target in IN_PLACE or node.target in _WRITABLE_VIEWS):
            found.add(node)
            sources = node.args[:2] if node.target in SCATTERS else node.args[:1]
            pending += (source for source in sources if isinstance(source, fx.Node))
    return found
