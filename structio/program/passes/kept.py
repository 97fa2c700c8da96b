"""The submodules that `Options.keep_float` names, and the operations that belong to them."""

from collections.abc import Collection

from torch import fx

from structio.program import Program, origin_of
from structio.program.passes.weight_only import weight_name, weight_only_nodes


def is_within(path: str, names: Collection[str]) -> bool:
    """Whether a dotted path is one of the names, or lies below one."""
    return any(f"{path}.".startswith(f"{name}.") for name in names)


def kept_nodes(program: Program, names: Collection[str]) -> set[fx.Node]:
    """Return the operations that run inside these submodules, or that read their weights.

    A submodule's weights may be used without a call of it, as attention uses its `out_proj`.
    """
    if not names:
        return set()
    known, kept = weight_only_nodes(program), set[fx.Node]()
    # Their weights, and what is computed from those in advance.
    weights = {node for node in program.weights if is_within(weight_name(node), names)}
    for node in program.operations:
        reads = not weights.isdisjoint(node.all_input_nodes)
        if reads and node in known:
            weights.add(node)
        if reads or is_within(origin_of(node).module, names):
            kept.add(node)
    return kept
