"""The program and the weights that a wrapper's executor would get at its `precision`."""

from collections.abc import Sequence

from torch import Tensor

from structio.executors.protocol import Context, Executable, Run, trait
from structio.program import Program
from structio.runtime.compiler import compile_program
from structio.runtime.engine import Engine
from structio.state.weights import Weights


class _Collector:
    """An executor, and its executable, that keep what they are given."""

    def __init__(self, int8_weight_limit: int) -> None:
        self.int8_weight_limit = int8_weight_limit

    def compile(self, program: Program, context: Context) -> Executable:
        self.program = program
        return self

    def bind(self, weights: Weights) -> Run:
        self.weights = list(weights)
        return lambda *inputs: self.program.run(self.weights, *inputs)


def at_precision(
    engine: Engine, program: Program, weights: Sequence[Tensor]
) -> tuple[Program, list[Tensor]]:
    if engine.options.precision is None:
        return program, list(weights)
    collector = _Collector(trait(engine.executor, "int8_weight_limit"))
    executable = compile_program(collector, program, Context(engine.options), engine.subject)
    executable.bind(Weights(weights))
    return collector.program, collector.weights
