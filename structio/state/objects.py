"""Tell, on each call, whether the model's state is still as a trace relied on."""

import collections
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from structio.program import TensorSpec
from structio.program.layout import arrangement, same_layout
from structio.state.guards import Guards, GuardTable, Test, checked_guards, guards_for, never
from structio.state.moving import generate_follower
from structio.state.places import Place, state_form
from structio.torch_private.dispatch import HOOK_TABLES
from structio.torch_private.guards import tensor_guard
from structio.torch_private.subclasses import can_flatten
from structio.torch_private.tensors import unsupported_tensor
from structio.tree import kinds
from structio.tree.constants import same_constant, show, type_name
from structio.tree.forms import Contents

#: A module's globals or a class may fail its guard this often, as imports make it do. After that
#: it gets guards that are slower, but pass over changes that do not matter.
_FAILURES_UNTIL_BUSY = 3


class Changed(NamedTuple):
    """A part of the state that differs from the trace's."""

    path: str
    detail: str

    def __str__(self) -> str:
        return f"{self.path} {self.detail}"


class _Differs(Exception):
    """Has the fields of a `Changed` as its arguments."""


class State:
    """The places that one trace relied on.

    `unchanged()` runs the guards, and may be false for a harmless reason, such as a weight that was
    replaced by one of the same shape. `rematch()` then compares, and follows such replacements.
    """

    def __init__(
        self,
        places: Sequence[Place],
        specs: dict[Place, TensorSpec],
        appended: Collection[Place] = (),
        gradients: bool = False,
        volatile: bool = False,
        growing: Collection[Place] = (),
        moving: Collection[Place] = (),
    ) -> None:
        """`specs` has the tensors that the model looked at. It only added to the lists `appended`.

        With `gradients`, `requires_grad` matters. A `volatile` state is never `unchanged`. The
        tensors that are `growing` may have any sizes. Each call changes or replaces the places
        that are `moving`, so they are compared each time, and have no guards.
        """
        self._specs = specs
        self._growing = {place: _all_but_sizes(place.obj) for place in growing}
        self._appended = frozenset(appended)
        self._gradients = {p: p.obj.requires_grad for p in specs} if gradients else {}
        self._expected: dict[Place, Contents] = {}
        self._guards: dict[Place, Guards] = {}
        #: How often the guards of each place have failed.
        self._failures: collections.Counter[Place] = collections.Counter()
        self._by_id = {id(place.obj): place for place in places}
        #: Each comes after the place that holds it.
        self._moving: list[Place] = []
        self._moving_tensors = specs.keys() & moving
        for place in places:
            if place.has_contents and place not in self._appended:
                relied = place.relied_on(place.before)
                if place in moving:
                    self._moving.append(place)
                elif place.untouched():
                    self._guards[place] = guards_for(place, place.obj, place.versions, relied)
                else:  # It fails until `rematch` has compared it.
                    self._guards[place] = Guards(others=[(never,)])
                self._expected[place] = place.before = _without_objects(place, relied)
                place.versions = []
        self._table = GuardTable(self._guards)
        self._volatile = volatile or bool(self._moving or self._moving_tensors)
        self.unchanged: Test = never
        #: These two leave out what is moving. The first is a part of the second.
        self._tensors_unchanged: Test = never
        self._guards_hold: Test = never
        contents = {place: self._expected[place] for place in self._moving}
        self._follower = generate_follower(contents, moving, self._moving_tensors, self._by_id)

    def follow(self) -> bool:
        """Do quickly what `rematch` does, if only the places that are moving have changed."""
        follower = self._follower
        try:
            return follower is not None and self._guards_hold() and follower(self._check_tensor)
        except _Differs:
            return False

    @property
    def tensors(self) -> Collection[Place]:
        """The tensors that the model looked at."""
        return self._specs.keys()

    def forget(self, path: str) -> None:
        """Stop comparing the contents of one place. This must come before `arm`."""
        self._guards = {place: each for place, each in self._guards.items() if place.path != path}
        self._table = GuardTable(self._guards)

    def only_appends_to(self, place: Place) -> bool:
        return place in self._appended

    def rematch(self) -> Changed | None:
        """Compare the state with the trace's. If they agree, point each place at its object."""
        guards_hold = self._guards_hold()
        renewed: dict[Place, Guards] = {}
        try:
            moves = self._find_moves([] if guards_hold else self._table.failing(), renewed)
            replaced = any(p in self._specs and p not in self._moving_tensors for p in moves)
            tensors_hold = not replaced and (guards_hold or self._tensors_unchanged())
            for place in self._moving_tensors if tensors_hold else self._specs:
                self._check_tensor(place, moves.get(place, place.obj))
        except _Differs as differs:
            return Changed(*differs.args)
        if renewed or not (guards_hold and tensors_hold):
            self.unchanged = self._guards_hold = never
        if replaced:
            self._tensors_unchanged = never
        for place in moves:
            self._by_id.pop(id(place.obj), None)
        for place, value in moves.items():
            place.obj = value
            self._by_id[id(value)] = place
        if renewed:
            self._guards.update(renewed)
            self._table = GuardTable(self._guards)
        return None

    def arm(self) -> None:
        """Make `unchanged` hold for the state that `rematch` last accepted."""
        if self._guards_hold is never:
            tensors = [place.obj for place in self._specs if place not in self._moving_tensors]
            if tensors:
                self._tensors_unchanged = functools.partial(tensor_guard(tensors), *tensors)
            self._guards_hold = self._table.test([self._tensors_unchanged] if tensors else [])
        self.unchanged = never if self._volatile else self._guards_hold

    def _find_moves(self, pending: list[Place], renewed: dict[Place, Guards]) -> dict[Place, Any]:
        """Compare the `pending` and the moving places, and return the new objects below them."""
        moves: dict[Place, Any] = {}
        #: How many links lead to each new object. It must be as many as led to the old one.
        links: dict[Place, int] = collections.defaultdict(int)
        later = dict.fromkeys(self._moving)
        while pending or later:
            place = pending.pop() if pending else next(iter(later))
            later.pop(place, None)
            for child, value in self._compare(place, moves.get(place, place.obj), renewed):
                if value is not child.obj and child not in moves:
                    _check_replaceable(child, value)
                    moves[child] = value
                    if child in self._expected:
                        pending.append(child)
                if child in moves and value is moves[child]:
                    links[child] += 1
        taken: set[int] = set()
        for place, value in moves.items():
            if links[place] < place.referrers:
                raise _Differs(place.path, "is no longer shared as it was")
            other = self._by_id.get(id(value))
            if id(value) in taken or (other is not None and other not in moves):
                raise _Differs(place.path, "is now shared with another part of the model")
            taken.add(id(value))
        return moves

    def _compare(
        self, place: Place, obj: object, renewed: dict[Place, Guards]
    ) -> list[tuple[Place, object]]:
        """Compare one level, and return the objects that now stand at the linked places."""
        if type(obj) is not place.form.cls and not isinstance(obj, type):
            raise _Differs(place.path, f"is now a {type_name(type(obj))}")
        # Versions are read first, so that a change during the comparison shows next time.
        versions = place.versions_of(obj) if place in self._guards else ()
        old, new = self._expected[place], place.relied_on(place.form.open(obj))
        if place in self._guards:
            self._failures[place] += 1
            busy = self._failures[place] > _FAILURES_UNTIL_BUSY
            renewed[place] = checked_guards(place, obj, versions, new, busy)
        identical = old.meta is new.meta and old.keys is new.keys
        # The keys of a table of hooks are serial numbers, which no result depends on.
        same_keys = identical or place.step in HOOK_TABLES or same_constant(old[:2], new[:2])
        if len(old.items) != len(new.items) or not same_keys:
            raise _Differs(place.path, "holds other items")
        if old.attributes.keys() != new.attributes.keys():
            name = min(old.attributes.keys() ^ new.attributes.keys())
            raise _Differs(place.path_to(name), "is new" if name in new.attributes else "is gone")
        children = []
        steps: Any = itertools.chain(enumerate(new.items), new.attributes.items())
        for step, value in steps:
            if step in place.links:
                children.append((place.links[step], value))
                continue
            was = old.items[step] if isinstance(step, int) else old.attributes[step]
            if was is not value and not same_constant(was, value):
                # Every call may come here, and spelling a tensor takes milliseconds.
                now = f"a {type_name(type(value))}" if state_form(value) else show(value)
                raise _Differs(place.path_to(step), f"changed from {show(was)} to {now}")
        return children

    def _check_tensor(self, place: Place, tensor: torch.Tensor) -> None:
        if (problem := unsupported_tensor(tensor)) and not can_flatten(type(tensor)):
            raise _Differs(place.path, f"is now {problem}")
        if place in self._growing:
            if _all_but_sizes(tensor) != self._growing[place]:
                raise _Differs(place.path, "changed its dtype, device, rank or layout")
        elif not same_layout(spec := self._specs[place], now := TensorSpec.of(tensor)):
            a, b = next(pair for pair in zip(spec, now, strict=True) if pair[0] != pair[1])
            raise _Differs(place.path, f"changed from {a} to {b}")
        if self._gradients.get(place, tensor.requires_grad) != tensor.requires_grad:
            raise _Differs(place.path, "changed its requires_grad")


def _check_replaceable(place: Place, value: object) -> None:
    if type(value) is not place.form.cls:
        raise _Differs(place.path, f"is now a {type_name(type(value))}")
    is_sentinel = place.form.kind is kinds.OBJECT and not place.before.attributes
    if place.is_unique or is_sentinel:
        raise _Differs(place.path, "is another object")


def _all_but_sizes(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.dim(), arrangement(tensor)


def _without_objects(place: Place, contents: Contents) -> Contents:
    """Drop the objects that links will follow, so that replaced ones can be freed."""
    meta, keys, items, attributes = contents
    links = place.links
    if links:
        items = tuple(None if i in links else item for i, item in enumerate(items))
        attributes = {name: None if name in links else value for name, value in attributes.items()}
    return Contents(meta, keys, items, attributes)
