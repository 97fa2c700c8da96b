"""Optimise a program, and write what is left of it after folding as one Python function."""

import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Collection, Sequence

import torch
from torch import fx

from structio.executors.host.buffers import BufferPlanner
from structio.executors.host.kernels.operators import RECURRENT
from structio.executors.host.passes import optimise
from structio.executors.protocol import Run
from structio.executors.timing import Inputs, Timing, clock_for
from structio.program import Program
from structio.program.code import CodeWriter
from structio.program.graph import last_reads
from structio.program.passes.weight_only import find_folds, keep_live
from structio.source import tuple_text
from structio.torch_private.bindings import below_autograd

#: From this many steps, leaving autograd out saves more than entering the context costs.
_STEPS_TO_SKIP_AUTOGRAD = 3

#: The results of each fold, such as packed weights.
Constants = Sequence[Sequence[object]]


class Plan:
    """A program after the host's passes. The weights listed in `live` are not folded."""

    def __init__(self, program: Program, live: Collection[int] = ()) -> None:
        if live:
            program = program.copy()
            keep_live(program, live)
        self.program = optimise(program)
        self.folds = find_folds(self.program)
        self._template = self._write()

    def bind(self, constants: Constants) -> Run:
        return _with_constants(self._template, constants)

    def time(self, constants: Constants, calls: Inputs) -> list[list[Timing]]:
        """Time each operation, by writing the code again with a look at the clock after each."""
        clock, nodes, ticks = clock_for(self.program), list[fx.Node](), list[int]()

        def tick(node: fx.Node) -> None:
            ticks.append(clock())
            nodes.append(node)

        run = _with_constants(self._write(tick), constants)
        runs = []
        for inputs in calls:
            nodes.clear()
            ticks.clear()
            called = clock()
            run(*inputs)
            timings = [Timing.overhead(clock() - called - (ticks[-1] - ticks[0]))]
            for node, (start, end) in zip(nodes[1:], itertools.pairwise(ticks), strict=True):
                if node.target is not operator.getitem:
                    timings.append(Timing.of(node, end - start))
            runs.append(timings)
        return runs

    def _write(self, tick: Callable[[fx.Node], None] | None = None) -> Run:
        """Return a function that reads the folds' results from the globals `w0`, `w1` and so on.

        It calls `tick` once as it starts, and then with each node that it has computed.
        """
        program, inputs = self.program, self.program.inputs
        folded = {node for fold in self.folds for node in fold.operations}
        steps = [node for node in program.operations if node not in folded]
        constants = [node for fold in self.folds for node in fold.results]
        buffers = BufferPlanner(program, steps)
        dead = last_reads(steps, keep=[*constants, *inputs, *program.outputs])
        writer = CodeWriter(inputs)
        writer.names |= {node: f"w{number}" for number, node in enumerate(constants)}
        with contextlib.ExitStack() as blocks:
            if len(steps) >= _STEPS_TO_SKIP_AUTOGRAD or any(n.target in RECURRENT for n in steps):
                if written := [node for node in inputs if node in buffers.written]:
                    writer.add(writer.call(torch.autograd.graph.increment_version, written))
                blocks.enter_context(writer.block(f"with {writer.call(below_autograd)}:"))
            if tick:
                writer.add(writer.call(tick, None))
            for node in steps:
                if node in buffers.skipped:
                    writer.assign(node, writer.text(node.args[0]), dead[node])
                    continue
                function, args, kwargs = buffers.call_for(node)
                writer.assign(node, writer.call(function, *args, **kwargs), dead[node])
                if tick:
                    writer.add(f"{writer.bind(tick)}({writer.bind(node)})")
            results = [writer.call(f, *args, **kwargs) for f, args, kwargs in buffers.results()]
            writer.add(f"return {tuple_text(results)}")
        return writer.function("run")


def _with_constants(template: Run, constants: Constants) -> Run:
    names = {f"w{number}": value for number, value in enumerate(itertools.chain(*constants))}
    # The template keeps the source text for tracebacks, and the folds' lists keep their sharing.
    scope = template.__globals__ | names | {"kept": (template, constants)}
    return types.FunctionType(template.__code__, scope)
