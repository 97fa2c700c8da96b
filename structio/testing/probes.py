"""The two executors through which a `Tester` sees what a wrapper compiles and runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.executors.protocol import Context, Executable, Executor, Run, Traits, extras_of, trait
from structio.ops import quantized
from structio.program import Program
from structio.state.weights import Weights


class _StandIn:
    """Is quantized for as `executor` is, so that both get one and the same program."""

    #: The Tester compares results itself, within the tolerances that it is given.
    approximate = True

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._compiled: list[tuple[Program, Executable]] = []

    @property
    def program(self) -> Program:
        """The program last compiled, after the executable's own passes if it shows them."""
        program, executable = self._compiled[-1]
        return extras_of(executable).program or program

    def __getattr__(self, name: str) -> Any:
        if name not in Traits._fields:
            raise AttributeError(name)
        return trait(self.executor, name)


class Spy(_StandIn):
    """Compiles with `executor`."""

    def compile(self, program: Program, context: Context) -> Executable:
        executable = self.executor.compile(program, context)
        self._compiled.append((program, executable))
        return executable


class Reference(_StandIn):
    """Interprets a program node by node, which defines what it should give."""

    #: The program, weights and inputs of the last run.
    last: tuple[Program, Sequence[Tensor], Sequence[Tensor]]
    #: When set, a run fills each output with this multiple of its quantization step instead. The
    #: wrapper then carries the steps to wherever in its result those outputs belong.
    steps: float | None = None

    def compile(self, program: Program, context: Context) -> Executable:
        self._compiled.append((program, _Interpreted(self, program)))
        return self._compiled[-1][1]


@dataclasses.dataclass(frozen=True)
class _Interpreted:
    reference: Reference
    program: Program

    def bind(self, weights: Weights) -> Run:
        tensors = list(weights)

        def run(*inputs: Tensor) -> list[Tensor]:
            with torch.no_grad():
                outputs = self.program.run(tensors, *inputs)
            self.reference.last = self.program, tensors, [x.detach().clone() for x in inputs]
            if (multiple := self.reference.steps) is not None:
                for position, node in enumerate(self.program.outputs):
                    if step_of(node) and position not in self.program.writes:
                        outputs[position].fill_(multiple * step_of(node))
            return outputs

        return run


def step_of(node: fx.Node) -> float:
    """Return the distance between the values that a node can give, or 0 if it is not quantized."""
    scale: Any = node.args[1] if node.target is quantized.dequantize else 0
    return float(scale)
