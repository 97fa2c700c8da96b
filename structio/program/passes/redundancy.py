"""Remove work whose result is not needed, or is already there."""

from torch import fx

from structio.program.graph import Program
from structio.program.passes.editing import is_pure, is_removable


def remove_dead_code(program: Program) -> None:
    for node in reversed(program.operations):
        if is_removable(node):
            program.graph.erase_node(node)


def share_common_subexpressions(program: Program) -> None:
    seen: dict[tuple[object, str], fx.Node] = {}
    for node in filter(is_pure, program.operations):
        # By text, which tells 1 from 1.0 and True, and 0.0 from -0.0. Nodes' names are unique.
        first = seen.setdefault((node.target, f"{node.args}{node.kwargs}"), node)
        # Sizes that a program asks a result for have their own symbols, which others may name.
        shapes = [getattr(each.meta.get("spec"), "shape", None) for each in (first, node)]
        if first is not node and shapes[0] == shapes[1]:
            node.replace_all_uses_with(first)
            program.graph.erase_node(node)
