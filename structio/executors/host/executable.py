"""Compile a program for the host, and bind weights to it."""

from structio.executors.host import cuda_graph
from structio.executors.host.constants import Unfoldable, load_constants
from structio.executors.host.heap import keep_heap_for, release_free_memory
from structio.executors.host.plan import Plan, make_plan
from structio.executors.protocol import Context, Run
from structio.program import Program, spec_of
from structio.state.weights import Weights

#: From this size of weights, tracing and packing leave holes in the heap that are worth closing.
_LARGE_BYTES = 1 << 22


class Host:
    """Runs a program as generated Python that calls torch's kernels."""

    @property
    def int8_weight_limit(self) -> int:
        """The largest int8 weight that this processor multiplies at full speed."""
        from structio.executors.host.int8 import weight_limit

        return weight_limit()

    def compile(self, program: Program, context: Context) -> "HostExecutable":
        return HostExecutable(program)


class HostExecutable:
    def __init__(self, program: Program) -> None:
        self._source = program
        self._plan = make_plan(program)
        #: By the weights that they leave unfolded.
        self._plans: dict[frozenset[int], Plan] = {frozenset(): self._plan}

    @property
    def program(self) -> Program:
        """The program after the passes, as it was last bound."""
        return self._plan.program

    def bind(self, weights: Weights) -> Run:
        large = sum(spec_of(weight).nbytes for weight in self._source.weights) > _LARGE_BYTES
        if large:
            release_free_memory()
        live = frozenset[int]()
        while True:
            if live not in self._plans:
                self._plans[live] = make_plan(self._source, live)
            plan = self._plan = self._plans[live]
            try:
                constants = load_constants(plan.folds, weights)
                break
            except Unfoldable as error:
                live |= error.indices
        if large:
            release_free_memory()
        keep_heap_for(plan.program)
        run = plan.code.with_constants(constants)
        return cuda_graph.Replay(run, plan.program) if cuda_graph.suits(plan.program) else run
