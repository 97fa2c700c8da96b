"""Find where each output of a file stands, in the model's result or in its changed arguments.

An argument shows its paths only once it has been edited. So a result is built with a *marker*,
which is a new tensor, for each value.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from structio.dims import ANY
from structio.executors.portable.modules import example_of
from structio.exporting.boundary import ARGUMENT, NUMBER, RESULT, ResultBuilder, Slot
from structio.program import spec_of
from structio.trace.result import Returned, Trace
from structio.tree import kinds
from structio.tree.flatten import Flat, take_apart
from structio.tree.structure import DATA, Arguments, Structure


class OutputPaths(NamedTuple):
    #: The values that the result needs, and those that the arguments get.
    returned: dict[Slot, str]
    replacing: dict[Slot, str]
    #: An argument whose change is lost if only `replacing` is fed back into the inputs.
    lost: str | None


def find_paths(
    arguments: Structure, trace: Trace, node_of: Callable[[Slot], fx.Node]
) -> OutputPaths:
    markers: dict[Slot, Tensor] = {}

    def marker(slot: Slot) -> Tensor:
        return markers.setdefault(slot, example_of(spec_of(node_of(slot)).dense()))

    def lasting(slot: Slot) -> Tensor:
        """Return a marker that stays one where a number or an array is built."""
        found: Any = marker(slot)
        found.item = found.numpy = lambda **_: found
        return markers[slot]

    def slots_in(flat: Flat) -> dict[str, Slot]:
        slots = {id(tensor): slot for slot, tensor in markers.items()}
        pairs = zip(flat.structure.paths, flat.tensors, strict=True)
        return {path: slots[id(tensor)] for path, tensor in pairs if id(tensor) in slots}

    build = ResultBuilder(arguments, trace)
    result, edited = build(marker)
    # A parser needs real numbers, and may keep something else in a marker's place.
    parsed = any(node.kind.foreign for node in arguments.nodes)
    if is_plain := not parsed and not any(node.kind.foreign for node in trace.result.nodes):
        edited = build(lasting)[1]
    after = _flat(edited)
    held = slots_in(after)
    returned, stored = _first_paths(slots_in(_flat({"output": result}))), _first_paths(held)
    written = {(ARGUMENT, trace.inputs[index]) for index in trace.program.writes.values()}
    replacing = {s: path for s, path in stored.items() if s[0] != ARGUMENT or s in written}
    # The other values are named after their nodes.
    for slot in [slot for slot in markers if slot not in returned]:
        kind, index = slot
        if kind == NUMBER:
            nodes = enumerate(trace.result.nodes)
            index = next(i for i, n in nodes if type(n.meta) is Returned and n.meta.output == index)
        structure = arguments if kind == ARGUMENT else trace.result
        is_tensor = structure.nodes[index].kind is kinds.TENSOR
        if slot in replacing and (is_tensor or (kind != ARGUMENT and index >= structure.ends[1])):
            continue
        if kind != ARGUMENT or parsed or not is_tensor:
            returned[slot] = structure.node_paths[index]
    lost = None
    if is_plain:
        lost = _lost_change(arguments, build.needed, after.structure, held, replacing)
    for slot, path in replacing.items():
        leaf = trace.leaves.get(slot[1]) if slot[0] == RESULT else None
        if leaf and (ARGUMENT, leaf.outside) in written & stored.keys():
            lost = lost or path  # It now shares memory that the next call writes.
    return OutputPaths({slot: _short(path) for slot, path in returned.items()}, replacing, lost)


def _flat(tree: Mapping[str, object]) -> Flat:
    return take_apart(Arguments(tree), lenient=lambda _: True)


def _first_paths(slots: Mapping[str, Slot]) -> dict[Slot, str]:
    found: dict[Slot, str] = {}
    for path, slot in slots.items():
        found.setdefault(slot, path)
    return found


def _lost_change(
    before: Structure,
    built: Sequence[bool],
    after: Structure,
    held: Mapping[str, Slot],
    replacing: Mapping[Slot, str],
) -> str | None:
    """Name a part of the edited arguments that is not what the inputs would next stand for."""
    keys = dict(zip(after.node_paths, after.node_keys, strict=True))
    fed = {path: slot for slot, path in replacing.items()}
    # Without state to carry, a container of inputs that gains an item only holds a result.
    carries = not fed.keys().isdisjoint(before.node_paths)
    for index, path in [*enumerate(before.node_paths)][1:]:
        node, first = before.nodes[index], before.same.get(index, index)
        if node.kind in DATA or node.meta is ANY:
            unchanged = ARGUMENT, first
            now = held.get(path) if built[index] else unchanged
            if now != fed.get(before.node_paths[first], unchanged):
                return path
        elif built[index] and keys.get(path) != before.node_keys[index]:
            is_leaf = before.ends[index] == index + 1
            if carries or is_leaf:
                return path
    return None


def _short(path: str) -> str:
    """Spell `output.logits` and `output['logits']` as `logits`, and leave `output[0]`."""
    match = re.fullmatch(r"output(?:\.|\['([A-Za-z]\w*)'\])(.*)", path)
    return "".join(match.groups("")) if match else path
