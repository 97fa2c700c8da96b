"""The changes to a model's own state that a file can hold.

A file runs one program again and again. So a call must leave the model as it found it, except that
it may replace a tensor by another of the same shape.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from structio.errors import ArchiveError, SignatureError
from structio.program import spec_of, varies
from structio.signature.varying import varying_dimensions
from structio.state.places import Place
from structio.trace.python.narrowing import still_held
from structio.trace.result import Leaf, Outside, Trace
from structio.tree.edits import Edit
from structio.tree.flatten import take_apart
from structio.tree.structure import DATA, Arguments, Structure

_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Rebinding:
    """The form that an edit of the model takes in a loaded one: it replaces these tensors."""

    places: Sequence[Place]
    namespace: str

    def apply(self, target: object, values: Sequence[object]) -> None:
        if self.places:
            tensors = take_apart(values, namespace=self.namespace).tensors
            for place, tensor in zip(self.places, tensors, strict=True):
                place.obj = tensor


class Replacement(NamedTuple):
    #: The node of the trace's result that holds the new tensor.
    node: int
    old: torch.Tensor
    name: str


class OtherChange(Exception):
    """An edit does more than replace tensors. The exception's text is the path that it changes."""


def edits_of(trace: Trace) -> Iterator[tuple[Outside, Edit | Rebinding, int]]:
    """Yield each edit's target, the edit, and the node of the result that lists its values."""
    for (target, edit), values in zip(trace.edits, [*trace.result.children(0)][1:], strict=True):
        yield target, edit, values


def replacements(
    result: Structure, target: Place, edit: Edit | Rebinding, values: int, namespace: str
) -> Iterator[Replacement]:
    """Yield the tensors of the model that one edit replaces, or raise `OtherChange`."""
    if isinstance(edit, Rebinding):
        new = (i for i in range(values, result.ends[values]) if result.nodes[i].kind in DATA)
        # A log that the model only appends to has no places.
        yield from (Replacement(i, p.obj, p.name) for i, p in zip(new, edit.places, strict=False))
        return
    nodes = list(result.children(values))
    for (path, old), node in zip(_old_values(target, edit, len(nodes)), nodes, strict=True):
        name = path.removeprefix("model").removeprefix(".")
        try:
            before = take_apart(Arguments({name: old}), namespace=namespace)
        except SignatureError:
            raise OtherChange(path) from None
        structure = before.structure
        if structure.node_keys[1:] != result.node_keys[node : result.ends[node]]:
            raise OtherChange(path)
        for leaf, tensor in zip(structure.leaves, before.tensors, strict=True):
            yield Replacement(node + leaf - 1, tensor, structure.node_paths[leaf])


def _old_values(place: Place, edit: Edit, count: int) -> list[tuple[str, object]]:
    """Return the path at which an edit stores each of `count` values, and what is there now."""
    if edit.removed_names:
        raise OtherChange(place.path_to(edit.removed_names[0]))
    now = place.form.open(place.obj)
    positions = {key: position for position, key in enumerate(now.keys or ())}
    if edit.removed_keys or not positions.keys() >= set(edit.set_keys):
        raise OtherChange(place.path)
    steps: list[int | str] = [*(positions[key] for key in edit.set_keys), *edit.set_names]
    if edit.cleared:
        steps += range(len(now.items))
    if len(steps) != count:
        raise OtherChange(place.path)
    held: dict[int | str, object] = dict([*enumerate(now.items), *now.attributes.items()])
    return [(place.path_to(step), held.get(step, _ABSENT)) for step in steps]


def require_plain_state(trace: Trace, replaced: Sequence[Replacement]) -> None:
    """Refuse a call that changes where the model's tensors lie in memory, if that could matter.

    A file has one value for each tensor of the traced call, and gives that one next value.
    """
    edits = [(at, e) for at, e in trace.edits if isinstance(at, Place) and isinstance(e, Edit)]
    held = {id(place.obj) for place in still_held(edits)}
    new = {each.name: trace.result.same.get(each.node, each.node) for each in replaced}
    successors = {id(each.old): new[each.name] for each in replaced}
    for _, old, name in replaced:
        if id(old) in held or successors[id(old)] != new[name]:
            raise ArchiveError(
                f"The call replaces model.{name}, whose tensor the model holds twice. A file "
                "cannot part the two, so start that state from a clone()."
            )
        leaf = trace.leaves[new[name]]
        is_dense = leaf.output is not None and not (leaf.view or leaf.viewings)
        if trace.asks_layout and not (is_dense and old.is_contiguous()):
            raise ArchiveError(
                f"The call may give model.{name} other strides, which the model could tell and a "
                "file could not. Keep a contiguous clone() there."
            )
    if not any(isinstance(trace.inputs[i], Place) for i in trace.program.writes.values()):
        return
    owners: dict[object, int] = {}
    for _, old, name in replaced:
        output, outside = trace.leaves[new[name]][:2]
        stays = isinstance(outside, Place) and id(outside.obj) not in successors
        if stays or owners.setdefault((output, outside), id(old)) != id(old):
            raise ArchiveError(
                f"The call writes to the model's tensors, and makes model.{name} share memory "
                "with another, which a file's state cannot. Store a clone() there."
            )


def changes_shape(trace: Trace, arguments: Structure, top: int) -> bool:
    """Whether any tensor below a node of the result may have another shape in another call."""
    outputs, result = trace.program.outputs, trace.result

    def may_change(leaf: Leaf) -> bool:
        if leaf.viewings or leaf.view is not None:
            return bool(leaf.viewings)
        if leaf.output is not None:
            return varies(spec_of(outputs[leaf.output]))
        return isinstance(leaf.outside, int) and bool(varying_dimensions(arguments)[leaf.outside])

    below = (result.same.get(index, index) for index in range(top, result.ends[top]))
    return any(may_change(trace.leaves[index]) for index in below if index in trace.leaves)
