"""Compile a program for the host, and bind weights to it."""

from structio.errors import Error
from structio.executors.host.constants import Unfoldable, load_constants
from structio.executors.host.cuda_graph import Graphs
from structio.executors.host.heap import keep_heap_for, release_free_memory
from structio.executors.host.kernels.int8 import int8_conv2d, int8_linear, weight_limit
from structio.executors.host.kernels.layers import (
    packed_convolution,
    packed_linear,
    unpacked_linear,
)
from structio.executors.host.kernels.operators import RECURRENT
from structio.executors.host.kernels.per_row import int8_linear_per_row
from structio.executors.host.kernels.recurrent import recurrent_network
from structio.executors.host.plan import Constants, Plan
from structio.executors.host.threads import on_any_thread
from structio.executors.protocol import Context, Run
from structio.executors.timing import Inputs, Timing
from structio.program import CHECKS, Program, TensorSpec, spec_of
from structio.program.operators import PRODUCTS
from structio.program.passes.editing import aten, is_pure
from structio.program.passes.tiling import in_parts, temporary_growth
from structio.state.weights import Weights

#: From this size of weights, tracing and packing leave holes in the heap that are worth closing.
_LARGE_BYTES = 1 << 22
#: The kernels that use all of torch's threads.
_PARALLEL = {
    packed_convolution,
    packed_linear,
    unpacked_linear,
    int8_conv2d,
    int8_linear,
    int8_linear_per_row,
    recurrent_network,
    aten.lstm.input,
}
#: torch gives a pointwise operation on more values than this to several threads.
_SERIAL_VALUES = 1 << 15


class Host:
    """Runs a program as generated Python that calls torch's kernels.

    With `cuda_graphs`, a program that is all on one GPU is recorded as a CUDA graph and replayed.
    """

    takes_sizes = True
    #: For subclasses that do not call `__init__`.
    cuda_graphs = False

    def __init__(self, *, cuda_graphs: bool = False) -> None:
        if type(cuda_graphs) is not bool:
            raise Error(f"cuda_graphs must be True or False, not {cuda_graphs!r}.")
        self.cuda_graphs = cuda_graphs

    def __repr__(self) -> str:
        return "Host(cuda_graphs=True)" if self.cuda_graphs else "Host()"

    @property
    def int8_weight_limit(self) -> int:
        """The largest int8 weight that this processor multiplies at full speed."""
        return weight_limit()

    def compile(self, program: Program, context: Context) -> "HostExecutable":
        recorded = self.cuda_graphs and not program.dynamic
        return HostExecutable(program, Graphs(context) if recorded else None)


class HostExecutable:
    def __init__(self, program: Program, graphs: Graphs | None = None) -> None:
        self._source, self._graphs = program, graphs
        self._plan, self._growth = Plan(program), temporary_growth(program)
        #: Each plan, by the indices of the weights that it leaves unfolded.
        self._plans: dict[frozenset[int], Plan] = {frozenset(): self._plan}

    @property
    def program(self) -> Program:
        """The program after the passes, as it was last bound."""
        return self._plan.program

    def bind(self, weights: Weights) -> Run:
        large = sum(int(spec_of(weight).nbytes) for weight in self._source.weights) > _LARGE_BYTES
        if large:
            release_free_memory()
        plan, constants = self._load(weights)
        if large:
            release_free_memory()
        keep_heap_for(plan.program)
        run = plan.bind(constants)
        run = in_parts(run, self._growth) if self._growth else run
        run = _for_threads(run, plan.program)
        return self._graphs.wrap(run, plan.program, constants) if self._graphs else run

    def time_operations(self, weights: Weights, calls: Inputs) -> list[list[Timing]]:
        plan, constants = self._load(weights)
        return plan.time(constants, calls)

    def _load(self, weights: Weights) -> tuple[Plan, Constants]:
        """Compute a plan's folds. If some weights cannot be folded, plan again without them."""
        live = frozenset[int]()
        while True:
            if live not in self._plans:
                self._plans[live] = Plan(self._source, live)
            plan = self._plan = self._plans[live]
            try:
                return plan, load_constants(plan.folds, weights)
            except Unfoldable as error:
                live |= error.indices


def _for_threads(run: Run, program: Program) -> Run:
    """Keep a run on the CPU as fast from other threads, unless it is too small to use all cores."""
    operations, given = program.operations, (node.meta.get("spec") for node in program.graph.nodes)
    specs = [spec for spec in given if isinstance(spec, TensorSpec)]
    targets = {node.target for node in operations}
    has_layers = not targets.isdisjoint([*_PARALLEL, *PRODUCTS, *RECURRENT])
    is_large = has_layers or any(int(spec.numel) > _SERIAL_VALUES for spec in specs)
    if not is_large or any(spec.device.type != "cpu" for spec in specs):
        return run
    has_no_effects = all(is_pure(node) or node.target in CHECKS for node in operations)
    return on_any_thread(run, hand_over=has_no_effects and not targets.isdisjoint(_PARALLEL))
