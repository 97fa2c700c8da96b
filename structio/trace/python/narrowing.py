"""Narrow a snapshot down to the state that the finished trace relied on."""

import collections
import inspect
from collections.abc import Collection, Iterable, Sequence

import torch

from structio.errors import TraceError
from structio.program import TensorSpec
from structio.state.objects import State
from structio.state.places import Place
from structio.torch_private.generators import default_generator
from structio.torch_private.tensors import generator_id
from structio.trace.python.snapshot import Snapshot
from structio.tree.edits import Edit

Edits = Sequence[tuple[Place, Edit]]


def relied_state(
    snapshot: Snapshot,
    edits: Edits,
    seen: Collection[int],
    gradients: bool,
    growing: Collection[int],
) -> State:
    """Leave out the lists that the model only appends to, and the attributes that it only sets.

    `seen` holds the identities of the tensors that the model looked at, and `growing` of those
    whose sizes may vary. `gradients` says whether it asked any for `requires_grad`.
    """
    logs = [place for place, edit in edits if _is_log(snapshot, place, edit)]
    for place in logs:
        for child in place.links.values():
            child.referrers -= 1
        place.links, place.before = {}, place.before._replace(items=())
    for place, edit in edits:
        if place.wanted is not None:
            place.write_only = frozenset(edit.set_names).difference(snapshot.reads, place.links)
    places = _reachable(place for place in snapshot.every_place() if place.parent is None)
    specs = {p: TensorSpec.of(p.obj) for p in places if p.is_tensor and id(p.obj) in seen}
    grown = [place for place in specs if id(place.obj) in growing]
    moving = replaced_places(edits).union(place for place, _ in edits)
    return State(places, specs, logs, gradients, growing=grown, moving=moving)


def overwritten(snapshot: Snapshot, edits: Edits) -> frozenset[Place]:
    """Return the modules on which the call only sets attributes whose old values it never reads."""
    return frozenset(
        place
        for place, edit in edits
        if inspect.getattr_static(place.form.cls, "__setattr__") is torch.nn.Module.__setattr__
        and place.wanted is not None
        and edit.only_sets_attributes
        and snapshot.reads_old.isdisjoint(edit.set_names)
    )


def _is_log(snapshot: Snapshot, place: Place, edit: Edit) -> bool:
    """Whether the model appends to a list and never looks at it."""
    return place.form.cls is list and not edit.cleared and _is_unread(snapshot, place)


def _is_unread(snapshot: Snapshot, place: Place) -> bool:
    """Whether no code loads a name that leads to a place, or to the one dict that holds it."""
    parent = place.parent
    if parent is not None and place.held_as == {None} and place.referrers == 1:
        return parent.form.kind.keys is not None and _is_unread(snapshot, parent)
    reflected = parent is None or (parent.wanted is None and not parent.is_function)
    hidden = None not in place.held_as and place.held_as.isdisjoint(snapshot.reads)
    return hidden and not reflected


def _reachable(roots: Iterable[Place]) -> list[Place]:
    reached = dict.fromkeys(roots)
    pending = list(reached)
    while pending:
        fresh = [child for child in pending.pop().links.values() if child not in reached]
        reached.update(dict.fromkeys(fresh))
        pending += fresh
    return list(reached)


def replaced_places(edits: Edits) -> set[Place]:
    """Return the parts of the model that its own edits put something else in place of."""
    return set(_reachable(_cut_links(edits)))


def still_held(edits: Edits) -> list[Place]:
    """Return the replaced parts that the model also holds somewhere else."""
    replaced = replaced_places(edits)
    cut = collections.Counter(_cut_links(edits))
    cut.update(child for place in replaced for child in place.links.values())
    return _reachable(place for place in replaced if cut[place] < place.referrers)


def _cut_links(edits: Edits) -> list[Place]:
    return [
        link
        for target, edit in edits
        for step, link in target.links.items()
        if edit.replaces(step, target.before.keys)
    ]


def lasting_generators(
    snapshot: Snapshot, drawn: Iterable[tuple[int, torch.device]]
) -> list[torch.Generator]:
    """Return the generators with these identities, each of which must outlive the call."""
    held = (place.obj for place in snapshot.places.values() if type(place.obj) is torch.Generator)
    known = {generator_id(generator): generator for generator in held}
    found = []
    for identity, device in drawn:
        default = default_generator(device)
        if identity != generator_id(default) and identity not in known:
            raise TraceError(
                "The model draws from a generator that it makes during the call. "
                "Keep the generator in an attribute, or use torch's default one."
            )
        found.append(known.get(identity, default))
    return found
