"""Split off what depends on weights alone, so that it is computed once."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from structio.errors import DeviceError
from structio.locks import cached_property
from structio.program.graph import Program, TensorSpec, call_target, digest, evaluate, origin_of
from structio.program.passes.editing import connected_groups, is_pure
from structio.program.sizes import is_number, varies

#: A value is worth keeping if it is no larger than this, or than what it is computed from.
ALWAYS_KEPT_BYTES = 1 << 20


def keep_live(program: Program, indices: Iterable[int]) -> None:
    """Have passes treat these weights like inputs, whose values may differ on every run."""
    weights = program.weights
    for index in indices:
        weights[index].meta["live"] = True


def always_fold(node: fx.Node) -> None:
    """Have a weight-only step computed in advance however large it is."""
    node.meta["folded"] = True


def keep_finite(product: fx.Node) -> None:
    """Have `Fold.make` raise if this product of a weight and a scale makes a finite value infinite.

    Infinite weights of both signs would add up to NaN, where scaling the sum gives an infinity.
    """
    product.meta["finite"] = True


def _fold_step(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
    result = call_target(node, args, kwargs)
    suspect = node.meta.get("finite") and not result.sum().isfinite()
    if suspect and not result.isfinite().equal(args[0].isfinite()):
        raise DeviceError(
            f"The scale at {origin_of(node)} is infinite, NaN or too large to fold into the "
            "weights of the layer before it. Make it finite, or use the host executor."
        )
    return result


def _nbytes(node: fx.Node) -> int:
    spec = node.meta.get("spec")
    parts: Any = [spec] if isinstance(spec, TensorSpec) else spec or ()
    return sum(int(part.nbytes) for part in parts if isinstance(part, TensorSpec))


def weight_only_nodes(program: Program) -> set[fx.Node]:
    """Return the nodes whose values can be computed before any input is known."""
    # For each such node, the bytes of the largest value on the way to it.
    known = {weight: _nbytes(weight) for weight in program.weights if not weight.meta.get("live")}
    for node in program.operations:
        sources = node.all_input_nodes
        if not (all(source in known for source in sources) and is_pure(node)):
            continue
        if is_number(node) or varies(node.meta.get("spec")):
            continue
        size = _nbytes(node)
        largest = max(map(known.__getitem__, sources), default=0)
        limit = max(ALWAYS_KEPT_BYTES, largest, sum(map(_nbytes, sources)))
        if size <= limit or "folded" in node.meta:
            known[node] = max(size, largest)
    return set(known)


def weight_name(node: fx.Node) -> str:
    """Name a weight-only node after the first weight that it comes from."""
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
    return str(node.meta.get("name", "constant"))


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """Values computed from weights. `weights.derive(key, indices, make)` gives their list."""

    #: Which of the original program's weights are read, and their placeholders.
    indices: tuple[int, ...]
    sources: tuple[fx.Node, ...]
    #: The steps. A weight that is used as it is has none.
    operations: tuple[fx.Node, ...]
    results: tuple[fx.Node, ...]

    @cached_property
    def key(self) -> str:
        """Equal for folds, of any program, that do the same to their weights."""
        nodes = [*self.sources, *self.operations]
        return digest(nodes, [(nodes.index(node), node.meta.get("spec")) for node in self.results])

    def make(self, *weights: torch.Tensor) -> list[Any]:
        values = dict(zip(self.sources, weights, strict=True))
        evaluate(self.operations, values, _fold_step, keep=self.results)
        return [values[node] for node in self.results]


def find_folds(program: Program) -> list[Fold]:
    """Return every weight and weight-only value that a run needs, in independent groups."""
    known = weight_only_nodes(program)
    index_of = {weight: index for index, weight in enumerate(program.weights)}
    folds = [
        Fold((index,), (weight,), (), (weight,))
        for weight, index in index_of.items()
        if not known.issuperset(weight.users)
    ]
    steps = dict.fromkeys(node for node in program.operations if node in known)
    links = [(step, x) for step in steps for x in step.all_input_nodes if x in steps]
    groups: dict[fx.Node, list[fx.Node]] = {}
    for step, member in connected_groups(steps, links).items():
        groups.setdefault(member, []).append(step)
    for group in groups.values():
        sources = dict.fromkeys(s for node in group for s in node.all_input_nodes if s in index_of)
        results = tuple(node for node in group if not known.issuperset(node.users))
        indices = tuple(index_of[source] for source in sources)
        folds.append(Fold(indices, tuple(sources), tuple(group), results))
    return folds


def split_weight_only(
    program: Program, folds: list[Fold] | None = None
) -> tuple[Program, list[Fold]]:
    """Return a program without weight-only work, whose weights are the folds' results, in order."""
    folds = find_folds(program) if folds is None else folds
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in (result for fold in folds for result in fold.results):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"name": node.name} | node.meta
    weight_count = len(copies)
    done = {*program.weights, *(node for fold in folds for node in fold.operations)}
    for node in program.graph.nodes:
        if node not in done:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return dataclasses.replace(program, graph=graph, weight_count=weight_count), folds
