"""The default executor: torch's own kernels, where the model's tensors are."""

import functools

from structio.executors.protocol import Context, Run
from structio.executors.weights import Weights
from structio.program import Program


class Host:
    def compile(self, program: Program, context: Context) -> "_Executable":
        return _Executable(program)


class _Executable:
    def __init__(self, program: Program) -> None:
        self.program = program

    def bind(self, weights: Weights) -> Run:
        return functools.partial(self.program.run, [weights.live(i) for i in range(len(weights))])
