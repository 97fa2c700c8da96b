"""Write a program as one straight-line Python function."""

import keyword
import math
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from structio.executors.host.buffers import Buffers, Delivery
from structio.executors.host.kernels import IN_PLACE, call_for
from structio.executors.protocol import Run
from structio.program import Program
from structio.source import Source, tuple_text
from structio.torch_private.bindings import below_autograd

#: From this many steps, leaving autograd out saves more than entering the context costs.
_STEPS_TO_SKIP_AUTOGRAD = 3
#: Code that is being timed calls this with None as it starts, and with each node after its step.
Tick = Callable[[fx.Node | None], None]


@dataclass(frozen=True)
class Code:
    """A function that reads its weights from the globals `w0`, `w1` and so on."""

    template: Callable[..., Any]

    def with_constants(self, groups: Sequence[Sequence[Any]]) -> Run:
        values = (value for group in groups for value in group)
        names = {f"w{number}": value for number, value in enumerate(values)}
        # The template keeps the source text for tracebacks, and the groups keep their sharing.
        scope = self.template.__globals__ | names | {"kept": (self.template, groups)}
        return types.FunctionType(self.template.__code__, scope)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _trimmed(x: Tensor) -> Tensor:
    return x.contiguous() if x.untyped_storage().nbytes() == x.nbytes else _copy(x)


def _applied(value: Tensor, target: Tensor) -> Tensor:
    """Return the input that a write went to, or a copy of a value that is only near it."""
    return target if value is target or value.is_set_to(target) else _copy(value)


class _Writer:
    def __init__(self, program: Program, constants: Sequence[fx.Node], buffers: Buffers) -> None:
        self.source = Source()
        self.buffers = buffers
        self.names = {node: f"w{number}" for number, node in enumerate(constants)}
        self.names |= {node: f"x{number}" for number, node in enumerate(program.inputs)}
        #: Variables whose values are dead. Using them again keeps the function's frame small.
        self.free: list[str] = []
        self.variables = 0

    def text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self.names[value]
        if isinstance(value, list | tuple):
            return tuple_text([self.text(item) for item in value])
        if value is None or type(value) in (bool, int):
            return repr(value)
        if type(value) is float and math.isfinite(value):
            return repr(value)
        return self.source.bind(value)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
        parts = [self.text(value) for value in args]
        for key, value in kwargs.items():
            if key.isidentifier() and not keyword.iskeyword(key):
                parts.append(f"{key}={self.text(value)}")
            else:
                parts.append(f"**{{{self.text(key)}: {self.text(value)}}}")
        name = getattr(function, "__name__", "")
        hint = name if name.isidentifier() and name.isascii() else "kernel"
        return f"{self.source.bind(function, hint)}({', '.join(parts)})"

    def expression(self, node: fx.Node) -> str:
        if node in self.buffers.skipped:
            return self.text(node.args[0])
        if node.target is operator.getitem:
            return f"{self.text(node.args[0])}[{self.text(node.args[1])}]"
        function, args, kwargs = call_for(node)
        if node in self.buffers.in_place:
            function = IN_PLACE[node.target]
            args = args[::-1] if self.buffers.in_place[node] else args
        return self.call(function, *args, **kwargs)

    def statements(self, node: fx.Node, dying: Sequence[fx.Node]) -> list[str]:
        """Compute a node, and release the values that it was the last to read."""
        line = self.expression(node)
        dead = [self.names[x] for x in dying]
        if node.users:
            self.names[node] = dead.pop() if dead else self.variable()
            line = f"{self.names[node]} = {line}"
        self.free += dead
        return [line, f"del {', '.join(dead)}"] if dead else [line]

    def variable(self) -> str:
        if self.free:
            return self.free.pop()
        self.variables += 1
        return f"v{self.variables}"

    def output(self, program: Program, inputs: Sequence[fx.Node], index: int, node: fx.Node) -> str:
        delivery = self.buffers.deliveries[index]
        if delivery is Delivery.APPLIED:
            return self.call(_applied, node, inputs[program.writes[index]])
        if delivery is Delivery.TRIMMED:
            return self.call(_trimmed, node)
        if delivery is Delivery.OWNED:
            return f"{self.text(node)}.contiguous()"
        return self.call(torch.clone, node, memory_format=torch.contiguous_format)


def generate(
    program: Program,
    constants: Sequence[fx.Node],
    steps: Sequence[fx.Node],
    buffers: Buffers,
    tick: Tick | None = None,
) -> Code:
    writer, inputs, outputs = _Writer(program, constants, buffers), program.inputs, program.outputs
    last_use = {x: node for node in steps for x in node.all_input_nodes}
    for node in (*constants, *inputs, *outputs):
        last_use.pop(node, None)
    lines = [writer.call(tick, None)] if tick else []
    for node in steps:
        dying = [x for x in node.all_input_nodes if last_use.get(x) is node]
        lines += writer.statements(node, dying)
        if tick and node not in buffers.skipped:
            lines.append(f"{writer.source.bind(tick)}({writer.source.bind(node)})")
    results = [writer.output(program, inputs, i, node) for i, node in enumerate(outputs)]
    lines.append(f"return {tuple_text(results)}")
    if len(steps) >= _STEPS_TO_SKIP_AUTOGRAD:
        written = [node for node in inputs if node in buffers.written]
        counted = [writer.call(torch.autograd.graph.increment_version, written)] if written else []
        lines = [*counted, f"with {writer.call(below_autograd)}:", *(f"    {x}" for x in lines)]
    writer.source.lines += lines
    return Code(writer.source.define("run", ", ".join(map(writer.text, inputs))))
