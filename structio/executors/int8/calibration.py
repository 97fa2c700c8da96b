"""Ranges of values seen in sample calls, kept so that they apply to programs of other shapes."""

import collections
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from structio import progress
from structio.errors import Error, import_extra
from structio.executors.int8.grid import Grid
from structio.executors.int8.plan import Plan, plan
from structio.executors.int8.step import Kind, Step, weight_name
from structio.program import Program, origin_of

if TYPE_CHECKING:
    from structio.executors.int8.pt2e import Observed

#: The program traced for a sample call, its weights and its inputs.
Sample = tuple[Program, Sequence[Tensor], Sequence[Tensor]]


def _observe(target: Plan) -> "Observed":
    import_extra("torchao", "int8")
    from structio.executors.int8.pt2e import Observed

    return Observed(target)


def _places(target: Plan) -> Iterator[tuple[Step, fx.Node, Hashable, int, int]]:
    """Yield each step's tensors, each with a name that other traces of the model give it too.

    A step may come several times, so each also has its turn and the number of turns. Moves are
    left out, since they come and go with shapes.
    """
    turns: dict[Hashable, list[Step]] = collections.defaultdict(list)
    for step in target.steps.values():
        if step.kind is not Kind.MOVE:
            weights = [n for n in step.node.all_input_nodes if n not in step.operands]
            name = weight_name(weights[0]) if step.kind is Kind.LAYER else None
            turns[origin_of(step.node), step.node.target, name].append(step)
    for identity, steps in turns.items():
        for turn, step in enumerate(steps):
            for position, tensor in enumerate((step.result, *step.operands)):
                yield step, tensor, (identity, position), turn, len(steps)


class Calibration:
    def __init__(self, samples: Sequence[Sample]) -> None:
        #: By place: the turn, the number of turns, and the lowest and highest value.
        self._seen: dict[Hashable, list[tuple[int, int, Tensor]]] = collections.defaultdict(list)
        observed: dict[Program, tuple[Plan, Observed]] = {}
        with torch.random.fork_rng(devices=[]):
            for program, weights, inputs in progress.steps(samples, "calibrating"):
                if program not in observed:
                    sample_plan = plan(program)
                    observed[program] = sample_plan, _observe(sample_plan)
                observed[program][1].module(*weights, *inputs)
        for sample_plan, module in observed.values():
            for _, tensor, place, turn, turns in _places(sample_plan):
                observer = module.observers[tensor]
                ends = torch.stack([observer.min_val, observer.max_val])
                self._seen[place].append((turn, turns, ends))

    def grids(self, target: Plan) -> dict[fx.Node, Grid]:
        """Return the grid of every tensor that has an int8 form in `target`."""
        module = _observe(target)
        places = list(_places(target))
        reached = set()
        for step, tensor, place, turn, turns in places:
            for seen_turn, seen_turns, ends in self._seen.get(place, ()):
                # Where a loop ran another number of times, turns do not correspond.
                if seen_turn == turn or seen_turns != turns:
                    if not all(map(math.isfinite, ends.tolist())):
                        raise Error(
                            f"Int8 cannot calibrate {_describe(step)}: a sample gives it an "
                            "infinite or NaN value."
                        )
                    module.observers[tensor](ends)
                    reached.add(target.leaders[tensor])
        for step, tensor, *_ in places:
            if target.leaders[tensor] not in reached:
                raise Error(
                    f"Int8 cannot calibrate {_describe(step)}: no sample reaches it. Add a sample "
                    "that takes this call's path through the model."
                )
        return module.convert()


def _describe(step: Step) -> str:
    return f"{step.node.target} at {origin_of(step.node)}"
