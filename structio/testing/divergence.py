"""Find the operation at which an executor parts from the reference."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from structio import progress
from structio.executors.protocol import Context, Executor
from structio.options import Options
from structio.program import Origin, Program, TensorSpec, has_side_effect, is_random, origin_of
from structio.state.weights import Weights
from structio.testing.comparison import Deviation, Tolerance
from structio.testing.probes import step_of


@dataclasses.dataclass(frozen=True)
class Divergence:
    operation: str
    origin: Origin
    deviation: Deviation

    def __str__(self) -> str:
        return f"{self.operation} at {self.origin}: error {self.deviation}"


def find_divergence(
    executor: Executor,
    options: Options,
    call: tuple[Program, Sequence[Tensor], Sequence[Tensor]],
    tolerance: Tolerance,
) -> Divergence | None:
    """Bisect over the program's beginnings, comparing the values that are in use at each cut.

    Only those become outputs, so the executor fuses and plans the rest as it did for the whole.
    """
    program, weights, inputs = call
    cuts = [node for node in program.operations if _is_tensor(node)]

    @functools.cache
    def divergence(position: int) -> Divergence | None:
        start = _cut_after(program, cuts[position])
        bound = Weights(weights)
        run = executor.compile(start, Context(options)).bind(bound)
        with torch.random.fork_rng(devices=[]):
            actual = run(*(x.clone() for x in inputs))
        with torch.random.fork_rng(devices=[]):
            expected = start.run(weights, *inputs)
        for node, a, b in reversed(list(zip(start.outputs, actual, expected, strict=True))):
            if b.dtype == torch.int8:
                failed = Tolerance(tolerance.qtol, 0).count_beyond(a.float(), b.float())
            else:
                failed = tolerance.count_beyond(a, b, step_of(node))
            if failed:
                return Divergence(str(node.target), origin_of(node), Deviation.of(a, b))
        return None

    with progress.waiting("looking for the first divergence"), torch.no_grad():
        position = bisect.bisect(range(len(cuts)), False, key=lambda i: divergence(i) is not None)
        return divergence(position) if position < len(cuts) else None


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("spec"), TensorSpec)


def _cut_after(program: Program, last: fx.Node) -> Program:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in program.graph.nodes:
        if not has_side_effect(node) or is_random(node):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if node is last:
            break
    computed = [node for node in copies if node.op == "call_function" and _is_tensor(node)]
    live = [n for n in computed if n is last or any(user not in copies for user in n.users)]
    graph.output(tuple(copies[node] for node in live))
    return dataclasses.replace(program, graph=graph, writes={})
