"""Ranges of values seen in sample calls, kept so that they apply to programs of other shapes."""

import collections
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio import progress
from structio.errors import Error
from structio.program import Program, has_side_effect, is_random, origin_of
from structio.program.graph import call_target
from structio.program.passes.editing import aten, operand_of, shape_of
from structio.quantize.builder import Rewrite, RuleKind
from structio.quantize.grid import Grid
from structio.quantize.rules import layer_name
from structio.quantize.selection import Selection, select

#: The program that was traced for a call, with its weights and its inputs.
TracedCall = tuple[Program, Sequence[Tensor], Sequence[Tensor]]


def identity_of(program: Program) -> Hashable:
    """Equal for programs that do the same at the same places of the model."""
    names = (node.meta.get("name") for node in program.weights)
    return program.fingerprint, *names, *map(origin_of, program.operations)


class _RewriteKey(NamedTuple):
    """Names a rewrite in a way that other traces of the model share."""

    identity: Hashable
    #: A rewrite may come several times, in a loop or in a module that is used twice. This is its
    #: number among those, and how many there are.
    occurrence: int
    occurrences: int


def _keys(selection: Selection) -> dict[Rewrite, _RewriteKey]:
    """Name each rewrite, except the moves: which of those a trace has depends on its shapes."""
    alike: dict[Hashable, list[Rewrite]] = collections.defaultdict(list)
    for rewrite in selection.rewrites.values():
        rule, node = rewrite.rule, rewrite.node
        if rule.kind is not RuleKind.MOVE:
            name = layer_name(node) if rule.kind is RuleKind.LAYER else None
            alike[origin_of(node), node.target, rule, name].append(rewrite)
    return {
        rewrite: _RewriteKey(identity, number, len(rewrites))
        for identity, rewrites in alike.items()
        for number, rewrite in enumerate(rewrites)
    }


class _Observation(NamedTuple):
    """What one rewrite met in one sample."""

    key: _RewriteKey
    #: The lowest and highest values of its result, and of each operand.
    ends: list[list[float]]
    #: For a layer, the mean of each channel of its input.
    mean: Tensor | None


class Calibration:
    """What each rewrite's tensors held while the model ran on the samples."""

    def __init__(self, samples: Sequence[TracedCall], keep: Collection[str] = ()) -> None:
        #: The names of the submodules that stay in float.
        self.keep = keep
        self._seen: dict[Hashable, list[_Observation]] = collections.defaultdict(list)
        selections: dict[Hashable, Selection] = {}
        for program, weights, inputs in progress.steps(samples, "calibrating"):
            if (identity := identity_of(program)) not in selections:
                selections[identity] = select(program, keep)
            self._observe(selections[identity], [*weights, *inputs])

    def _observe(self, selection: Selection, tensors: Sequence[Tensor]) -> None:
        program, rewrites, groups = selection
        layers = {each.node for each in rewrites.values() if each.rule.kind is RuleKind.LAYER}
        ends: dict[fx.Node, list[float]] = collections.defaultdict(list)
        means: dict[fx.Node, Tensor] = {}

        def note_range(node: fx.Node, value: Tensor) -> Tensor:
            if node in groups:
                ends[groups[node]] += (end.item() for end in value.float().aminmax())
            return value

        def call(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
            if has_side_effect(node) and not is_random(node):
                return None
            if node in layers:
                is_norm = node.target is aten.batch_norm.default
                dim = 1 if is_norm else 1 - len(shape_of(operand_of(node, 1)))
                channels = args[0].movedim(dim, 0).reshape(args[0].shape[dim], -1)
                means[node] = channels.mean(1, dtype=torch.float64)
            return note_range(node, call_target(node, args, kwargs))

        program.interpret(list(map(note_range, program.placeholders, tensors)), call)
        for rewrite, key in _keys(selection).items():
            seen = [ends[groups[x]] for x in (rewrite.result, *rewrite.operands)]
            self._seen[key.identity].append(_Observation(key, seen, means.get(rewrite.node)))

    def measure(self, selection: Selection) -> tuple[dict[fx.Node, Grid], dict[fx.Node, Tensor]]:
        """Return the grid of each tensor that has an int8 form, and each layer's mean input."""
        groups, means = selection.groups, {}
        ends = {group: [0.0] for group in groups.values()}
        for rewrite, key in _keys(selection).items():
            observations = self._observations(rewrite.node, key)
            for position, x in enumerate((rewrite.result, *rewrite.operands)):
                ends[groups[x]] += (end for seen in observations for end in seen.ends[position])
            if each_sample := [seen.mean for seen in observations if seen.mean is not None]:
                means[rewrite.node] = torch.stack(each_sample).mean(0)
        grids = {group: Grid.covering(min(each), max(each)) for group, each in ends.items()}
        return {x: grids[group] for x, group in groups.items()}, means

    def _observations(self, node: fx.Node, key: _RewriteKey) -> list[_Observation]:
        # Where a loop ran another number of times, occurrences do not correspond, so all count.
        found = [
            seen
            for seen in self._seen.get(key.identity, ())
            if seen.key.occurrence == key.occurrence or seen.key.occurrences != key.occurrences
        ]
        failure = f"Int8 cannot calibrate {node.target} at {origin_of(node)}"
        if not found:
            raise Error(
                f"{failure}: no sample reaches it. Add a sample that takes this call's path "
                "through the model."
            )
        if not all(math.isfinite(end) for seen in found for ends in seen.ends for end in ends):
            raise Error(f"{failure}: with one of the samples it meets an infinite or NaN value.")
        return found
