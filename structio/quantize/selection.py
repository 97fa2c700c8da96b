"""Decide which nodes of a program run in int8, and which tensors share a grid."""

import operator
from collections.abc import Collection
from typing import NamedTuple

from torch import fx

from structio.program import Program, TensorSpec, passes
from structio.program.passes.editing import connected_groups, operand_of
from structio.program.passes.exact import needed_exactly
from structio.program.passes.kept import kept_nodes
from structio.program.passes.weight_only import weight_only_nodes
from structio.quantize.builder import Rewrite, RuleKind
from structio.quantize.rules import RULES, bounds_of

_PASSES = (
    passes.remove_dead_code,
    passes.collapse_views,
    passes.recognise_linear,
    passes.recognise_activations,
    passes.fold_batch_norm,
)


class Selection(NamedTuple):
    program: Program
    #: In the program's order, by the node whose value each gives.
    rewrites: dict[fx.Node, Rewrite]
    #: For each tensor with an int8 form, the tensor that names the group that shares its grid.
    groups: dict[fx.Node, fx.Node]


def select(program: Program, keep: Collection[str]) -> Selection:
    """Select from a copy of `program`, in which batch norms are folded, outside `keep`."""
    program = passes.apply_passes(program, _PASSES)
    constants = weight_only_nodes(program)
    excluded = constants | needed_exactly(program) | kept_nodes(program, keep)
    rewrites = _worthwhile(program, _candidates(program, constants, excluded), constants)
    tensors = [x for node, rewrite in rewrites.items() for x in (*rewrite.operands, node)]
    moves = (rewrite for rewrite in rewrites.values() if rewrite.rule.kind is RuleKind.MOVE)
    moved = [(move.result, x) for move in moves for x in move.operands]
    return Selection(program, rewrites, connected_groups(tensors, moved))


def _is_float(node: fx.Node) -> bool:
    spec = node.meta.get("spec")
    return isinstance(spec, TensorSpec) and spec.dtype.is_floating_point and spec.numel != 0


def _rewrite_of(node: fx.Node, constants: set[fx.Node]) -> Rewrite | None:
    rules = (rule for targets, rule in RULES if node.target in targets and rule.applies(node))
    if (rule := next(rules, None)) is None:
        return None
    operands = (operand_of(node) if node.target is operator.getitem else node).all_input_nodes
    if rule.has_constants:
        operands, others = operands[:1], list[fx.Node]()
        fx.node.map_arg((node.args[1:], node.kwargs), others.append)
        if operands[0] in constants or not others or not constants.issuperset(others):
            return None
    return Rewrite(rule, node, tuple(operands), node) if all(map(_is_float, operands)) else None


def _candidates(
    program: Program, constants: set[fx.Node], excluded: set[fx.Node]
) -> dict[fx.Node, Rewrite]:
    """Find every operation that has an int8 form, with the clamp that it absorbs."""
    rewrites: dict[fx.Node, Rewrite] = {}
    for node in filter(_is_float, program.operations):
        if node in excluded or (rewrite := _rewrite_of(node, constants)) is None:
            continue
        if bounds := bounds_of(node):
            source = rewrite.operands[0]
            before = rewrites.get(source)
            absorbs = before and before.rule.kind in (RuleKind.LAYER, RuleKind.PAIR)
            if absorbs and len(source.users) == 1 and not bounds_of(source):
                rewrite = rewrites.pop(source)
            rewrite = rewrite._replace(result=node, bounds=bounds)
        rewrites[node] = rewrite
    return rewrites


def _worthwhile(
    program: Program, rewrites: dict[fx.Node, Rewrite], constants: set[fx.Node]
) -> dict[fx.Node, Rewrite]:
    """Keep the layers, and the rewrites that join them to one another, to inputs and to outputs.

    A rewrite beside a float operation would lose precision and save no conversion. So a
    transformer's residual sums stay in float, while a convolutional network is int8 throughout.
    """
    layers = {node for node, rewrite in rewrites.items() if rewrite.rule.kind is RuleKind.LAYER}
    state = {program.inputs[position] for position in program.writes.values()}
    fed = (set(program.inputs) - state) | constants | layers
    for node, rewrite in rewrites.items():
        if fed.issuperset(rewrite.operands):
            fed.add(node)

    wanted = {node for i, node in enumerate(program.outputs) if i not in program.writes} | layers
    kept = {}
    for node, rewrite in reversed(rewrites.items()):
        if node in fed and node in wanted:
            kept[node] = rewrite
            wanted.update(rewrite.operands)

    # A region is worth converting if it has a layer or, in a model with none, computes anything.
    links = [(node, x) for node, rewrite in kept.items() for x in rewrite.operands if x in kept]
    region = connected_groups(kept, links)
    anchors = layers or {n for n, rewrite in kept.items() if rewrite.rule.kind is not RuleKind.MOVE}
    anchored = {region[node] for node in anchors}
    return {node: rewrite for node, rewrite in reversed(kept.items()) if region[node] in anchored}
