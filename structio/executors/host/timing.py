"""Time a plan's operations, by writing its code again with a look at the clock after each."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from structio.executors.host.plan import Plan, write_code
from structio.executors.timing import Inputs, Timing, clock_for


def time_plan(plan: Plan, constants: Sequence[Sequence[Any]], calls: Inputs) -> list[list[Timing]]:
    clock, nodes, ticks = clock_for(plan.program), list[Any](), list[int]()

    def tick(node: Any) -> None:
        ticks.append(clock())
        nodes.append(node)

    run = write_code(plan.program, plan.folds, tick).with_constants(constants)
    runs = []
    for inputs in calls:
        nodes.clear()
        ticks.clear()
        called = clock()
        run(*inputs)
        around = Timing.overhead(clock() - called - (ticks[-1] - ticks[0]))
        spans = zip(nodes[1:], itertools.pairwise(ticks), strict=True)
        steps = ((node, span) for node, span in spans if node.target is not operator.getitem)
        runs.append([around, *(Timing.of(node, end - start) for node, (start, end) in steps)])
    return runs
