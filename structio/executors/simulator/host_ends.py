"""The work at a program's two ends that a device leaves to its host, such as quantizing."""

import operator

import torch
from torch import fx

from structio.executors.simulator.profile import Profile
from structio.program import Program, TensorSpec
from structio.program.operators import is_view


def host_ends(program: Program, profile: Profile) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return what the host runs before the device, and after it, with the views around that."""
    if not profile.host_operations:
        return [], []

    def rearranges_what_device_lacks(node: fx.Node) -> bool:
        target, spec = node.target, node.meta.get("spec")
        if target is not operator.getitem and not _rearranges(target):
            return False
        specs = [spec] if isinstance(spec, TensorSpec) else spec or ()
        return not all(profile.holds(each.dtype) for each in specs)

    candidates = [
        node
        for node in program.operations
        if profile.leaves_to_host(node.target) or rearranges_what_device_lacks(node)
    ]
    before = dict.fromkeys(program.inputs)
    for node in candidates:
        if all(source in before for source in node.all_input_nodes):
            before[node] = None
    after = {program.graph.output_node()}
    for node in reversed(candidates):
        if node not in before and all(user in after for user in node.users):
            after.add(node)
    return [n for n in candidates if n in before], [n for n in candidates if n in after]


def _rearranges(target: object) -> bool:
    return is_view(target) or target is _CLONE


_CLONE = torch.ops.aten.clone.default
