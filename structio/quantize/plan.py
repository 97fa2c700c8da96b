"""Decide which nodes of a program run in int8, and which tensors share a grid."""

import dataclasses
from collections.abc import Iterable

from torch import fx

from structio.program import CHECKS, Program, TensorSpec, passes
from structio.program.passes.weight_only import weight_only_nodes
from structio.quantize import arithmetic, layers, moves
from structio.quantize.step import Kind, Step

_PASSES = (
    passes.remove_dead_code,
    passes.collapse_views,
    passes.recognise_linear,
    passes.recognise_activations,
    passes.fold_batch_norm,
)
_RULES = {**layers.RULES, **arithmetic.RULES, **moves.RULES}


@dataclasses.dataclass(frozen=True)
class Plan:
    program: Program
    #: In the program's order, by the node whose value each gives.
    steps: dict[fx.Node, Step]
    constants: set[fx.Node]
    #: Every tensor with an int8 form, and the one that stands for all that share its grid.
    leaders: dict[fx.Node, fx.Node]

    @property
    def layers(self) -> list[Step]:
        return [step for step in self.steps.values() if step.kind is Kind.LAYER]


def plan(program: Program) -> Plan:
    """Plan a copy of `program`, in which batch norms are folded."""
    program = passes.apply_passes(program, _PASSES)
    constants = weight_only_nodes(program)
    steps = _worthwhile(program, _candidates(program, constants), constants)
    tensors = [node for step in steps.values() for node in (*step.operands, step.result)]
    moved = [(s.result, n) for s in steps.values() if s.kind is Kind.MOVE for n in s.operands]
    return Plan(program, steps, constants, _leaders(tensors, moved))


def needed_exactly(program: Program) -> set[fx.Node]:
    """Return the nodes that have to round as eager does, since Python read what they led to."""
    needed: set[fx.Node] = set()
    for node in reversed(program.operations if program.exact else []):
        if node.target in CHECKS or node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _is_float(node: fx.Node) -> bool:
    spec = node.meta.get("spec")
    return isinstance(spec, TensorSpec) and spec.dtype.is_floating_point and spec.numel > 0


def _candidates(program: Program, constants: set[fx.Node]) -> dict[fx.Node, Step]:
    """Find every step that has an int8 form, with what it absorbs."""
    steps: dict[fx.Node, Step] = {}
    excluded = constants | needed_exactly(program)
    for node in program.operations:
        if node.target not in _RULES or node in excluded or not _is_float(node):
            continue
        step = _RULES[node.target](node, constants)
        if step is None or not all(map(_is_float, step.operands)):
            continue
        source = step.operands[0]
        before = steps.get(source)
        bounds = moves.bounds_of(node)
        if bounds and before and before.absorbs_clamp and len(source.users) == 1:
            step = dataclasses.replace(steps.pop(source), clamp=node, bounds=bounds)
        steps[node] = step
    return steps


def _worthwhile(
    program: Program, steps: dict[fx.Node, Step], constants: set[fx.Node]
) -> dict[fx.Node, Step]:
    """Keep the layers, and the steps that join them to one another, to inputs and to outputs.

    A step beside a float operation would lose precision and save no conversion. So a
    transformer's residual sums stay in float, while a convolutional network is int8 throughout.
    """
    state = {program.inputs[position] for position in program.writes.values()}
    fed = (set(program.inputs) - state) | constants
    for node, step in steps.items():
        if step.kind is Kind.LAYER or fed.issuperset(step.operands):
            fed.add(node)

    wanted = {node for i, node in enumerate(program.outputs) if i not in program.writes}
    kept = {}
    for node, step in reversed(steps.items()):
        if step.kind is Kind.LAYER or (node in fed and node in wanted):
            kept[node] = step
            wanted.update(step.operands)

    links = [(node, n) for node, step in kept.items() for n in step.operands if n in kept]
    region = _leaders(kept, links)
    anchors = [node for node, step in kept.items() if step.kind is Kind.LAYER]
    anchors = anchors or [node for node, step in kept.items() if step.kind is not Kind.MOVE]
    anchored = {region[node] for node in anchors}
    return {node: step for node, step in reversed(kept.items()) if region[node] in anchored}


def _leaders(
    nodes: Iterable[fx.Node], links: Iterable[tuple[fx.Node, fx.Node]]
) -> dict[fx.Node, fx.Node]:
    """Map each node to one member of its connected group."""
    parent = {node: node for node in nodes}

    def leader(node: fx.Node) -> fx.Node:
        while parent[node] is not node:
            node = parent[node]
        return node

    for a, b in links:
        parent[leader(a)] = leader(b)
    return {node: leader(node) for node in parent}
