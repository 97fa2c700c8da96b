"""Ranges of values seen in sample calls, kept so that they apply to programs of other shapes."""

import collections
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, fx

from structio import progress
from structio.errors import Error, import_extra
from structio.program import Program, origin_of
from structio.quantize.grid import Grid
from structio.quantize.layers import layer_name
from structio.quantize.plan import Plan, plan
from structio.quantize.step import Kind, Step

if TYPE_CHECKING:
    from structio.quantize.pt2e import Observed

#: The program traced for a sample call, its weights and its inputs.
Sample = tuple[Program, Sequence[Tensor], Sequence[Tensor]]


def _observe(target: Plan) -> "Observed":
    import_extra("torchao", "int8")
    from structio.quantize.pt2e import Observed

    return Observed(target)


def identity_of(program: Program) -> Hashable:
    """Equal for programs that do the same at the same places of the model."""
    names = (node.meta.get("name") for node in program.weights)
    return program.fingerprint, *names, *map(origin_of, program.operations)


class _Place(NamedTuple):
    """Names a step in a way that other traces of the model share."""

    identity: Hashable
    #: A step may come several times: in a loop, or in a module that is used twice.
    turn: int
    turns: int


def _places(target: Plan) -> dict[Step, _Place]:
    """Moves are left out, since they come and go with shapes."""
    alike: dict[Hashable, list[Step]] = collections.defaultdict(list)
    for step in target.steps.values():
        if step.kind is not Kind.MOVE:
            name = layer_name(step) if step.kind is Kind.LAYER else None
            alike[origin_of(step.node), step.node.target, step.emit, name].append(step)
    return {
        step: _Place(identity, turn, len(steps))
        for identity, steps in alike.items()
        for turn, step in enumerate(steps)
    }


class _Sighting(NamedTuple):
    """A step in the samples that share one program."""

    place: _Place
    #: The lowest and highest value of its result, and of each operand.
    ranges: list[Tensor]
    #: For a layer, each sample's mean input.
    means: list[Tensor]


class Calibration:
    def __init__(self, samples: Sequence[Sample]) -> None:
        observed: dict[Hashable, tuple[Plan, Observed]] = {}
        means: dict[Step, list[Tensor]] = collections.defaultdict(list)
        for program, weights, inputs in progress.steps(samples, "calibrating"):
            if (key := identity_of(program)) not in observed:
                sample_plan = plan(program)
                observed[key] = sample_plan, _observe(sample_plan)
            sample_plan, watched = observed[key]
            results = watched.module(*weights, *inputs)
            for step, mean in zip(sample_plan.layers, results, strict=True):
                means[step].append(mean)

        self._seen: dict[Hashable, list[_Sighting]] = collections.defaultdict(list)
        for sample_plan, watched in observed.values():
            for step, place in _places(sample_plan).items():
                observers = [watched.observers[t] for t in (step.result, *step.operands)]
                ranges = [torch.stack([each.min_val, each.max_val]) for each in observers]
                self._seen[place.identity].append(_Sighting(place, ranges, means[step]))

    def measure(self, target: Plan) -> tuple[dict[fx.Node, Grid], dict[fx.Node, Tensor]]:
        """Return the grid of each tensor that has an int8 form, and each layer's mean input."""
        watched = _observe(target)
        means = {}
        for step, place in _places(target).items():
            sightings = self._sightings(step, place)
            for sighting in sightings:
                for tensor, ends in zip(
                    (step.result, *step.operands), sighting.ranges, strict=True
                ):
                    watched.observers[tensor](ends)
            if step.kind is Kind.LAYER:
                means[step.node] = torch.stack([m for s in sightings for m in s.means]).mean(0)
        return watched.convert(), means

    def _sightings(self, step: Step, place: _Place) -> list[_Sighting]:
        # Where a loop ran another number of times, turns do not correspond, and all count.
        found = [
            seen
            for seen in self._seen.get(place.identity, ())
            if seen.place.turn == place.turn or seen.place.turns != place.turns
        ]
        failure = f"Int8 cannot calibrate {step.node.target} at {origin_of(step.node)}"
        if not found:
            raise Error(
                f"{failure}: no sample reaches it. Add a sample that takes this call's path "
                "through the model."
            )
        if not all(ends.isfinite().all() for seen in found for ends in seen.ranges):
            raise Error(f"{failure}: with one of the samples it meets an infinite or NaN value.")
        return found
