"""Tell, on each call, whether the model's state is still as a trace relied on."""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from structio.program import TensorSpec
from structio.source import Source
from structio.torch_private.tensors import dict_version, tensor_guard, unsupported_tensor
from structio.trace.layout import same_layout
from structio.trace.places import Cell, Namespace, Place, ReaderForm
from structio.tree import kinds
from structio.tree.constants import same_constant, show, type_name
from structio.tree.forms import Contents

_ABSENT = object()


class Changed(NamedTuple):
    """A part of the state that differs from the trace's."""

    path: str
    detail: str

    def __str__(self) -> str:
        return f"{self.path} {self.detail}"


class _Probes(NamedTuple):
    """Quick tests that all hold while one place is untouched."""

    versions: Sequence[tuple[dict[Any, Any], int]] = ()
    attributes: Sequence[tuple[Any, str, Any]] = ()
    others: Sequence[Callable[[], bool]] = ()


class _Differs(Exception):
    pass


class State:
    """The places that one trace relied on.

    `unchanged()` is the quick test, and may be false for harmless reasons: a weight replaced by one
    of the same shape, say. `rematch()` then looks closely, and follows such replacements.
    """

    def __init__(
        self,
        places: Sequence[Place],
        specs: dict[Place, TensorSpec],
        appended: Collection[Place] = (),
        gradients: bool = False,
        volatile: bool = False,
    ) -> None:
        """`specs` has the tensors that the model looked at. It only added to the lists `appended`.

        With `gradients`, `requires_grad` matters. A `volatile` state has no quick test.
        """
        self._volatile = volatile
        self._specs = specs
        self._appended = frozenset(appended)
        self._gradients = {p: p.obj.requires_grad for p in specs} if gradients else {}
        self._expected: dict[Place, Contents] = {}
        self._probes: dict[Place, _Probes] = {}
        self._by_id = {id(place.obj): place for place in places}
        for place in places:
            if not place.is_tensor and place not in self._appended:
                relied = place.relied_on(place.before)
                if place.untouched():
                    probes = _Probes(place.versions, *_identity_probes(place, place.obj, relied))
                else:  # It is suspect until `rematch` has looked.
                    probes = _Probes(others=[bool])
                self._probes[place] = probes
                self._expected[place] = place.before = _without_objects(place, relied)
                place.versions = []
        self.unchanged: Callable[[], bool] = bool
        self._tensors_unchanged: Callable[[], bool] = bool
        self._versions = self._attributes = self._others = self._flatten("others")
        self._flatten_all()

    def only_appends_to(self, place: Place) -> bool:
        return place in self._appended

    def _flatten(self, field: str) -> tuple[list[Place], list[Any]]:
        pairs = [
            (p, probe) for p, probes in self._probes.items() for probe in getattr(probes, field)
        ]
        return [place for place, _ in pairs], [probe for _, probe in pairs]

    def _flatten_all(self) -> None:
        self._versions, self._attributes, self._others = map(self._flatten, _Probes._fields)

    def _suspects(self) -> Iterable[Place]:
        owners, versions = self._versions
        yield from itertools.compress(owners, [dict_version(d) != v for d, v in versions])
        owners, attributes = self._attributes
        yield from itertools.compress(owners, itertools.starmap(_moved, attributes))
        owners, others = self._others
        yield from itertools.compress(owners, [not probe() for probe in others])

    def rematch(self) -> Changed | None:
        """Compare the state with the trace's. If they agree, point each place at its object."""
        moves: dict[Place, Any] = {}
        votes: collections.Counter[Place] = collections.Counter()
        probes: dict[Place, _Probes] = {}
        pending = list(dict.fromkeys(self._suspects()))
        try:
            while pending:
                place = pending.pop()
                for child, value in self._compare(place, moves.get(place, place.obj), probes):
                    if value is not child.obj and child not in moves:
                        self._admit(child, value)
                        moves[child] = value
                        pending += [child] * (child in self._expected)
                    votes[child] += value is moves.get(child, _ABSENT)
            self._check_sharing(moves, votes)
            if not self._tensors_unchanged() or not moves.keys().isdisjoint(self._specs):
                for place, spec in self._specs.items():
                    self._check_tensor(place, moves.get(place, place.obj), spec)
        except _Differs as differs:
            return Changed(*differs.args)
        if moves:
            self.unchanged = self._tensors_unchanged = bool
        for place in moves:
            self._by_id.pop(id(place.obj), None)
        for place, value in moves.items():
            place.obj = value
            self._by_id[id(value)] = place
        if probes:
            self._probes.update(probes)
            self._flatten_all()
        return None

    def arm(self) -> None:
        """Make `unchanged` hold for the state that `rematch` last accepted."""
        tensors = list({id(place.obj): place.obj for place in self._specs}.values())
        others = [bool] if self._volatile else self._others[1]
        if tensors:
            self._tensors_unchanged = functools.partial(tensor_guard(tensors), *tensors)
            others = [*others, self._tensors_unchanged]
        groups = self._versions[1], self._attributes[1], others
        counts = (len(group) if len(group) <= _INLINE else None for group in groups)
        self.unchanged = _quick_test(*counts)(*groups)

    def _compare(
        self, place: Place, obj: Any, probes: dict[Place, _Probes]
    ) -> list[tuple[Place, Any]]:
        """Compare one level, and return the objects that now stand at the linked places."""
        if type(obj) is not place.form.cls and not isinstance(obj, type):
            raise _Differs(place.path, f"is now a {type_name(type(obj))}")
        # Versions are read first, so that a change during the comparison shows next time.
        versions = place.versions_of(obj)
        old, new = self._expected[place], place.relied_on(place.form.open(obj))
        probes[place] = _Probes(versions, *_identity_probes(place, obj, new))
        if len(old.items) != len(new.items) or not same_constant(old[:2], new[:2]):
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
            if not same_constant(was, value):
                raise _Differs(place.path_to(step), f"changed from {show(was)} to {show(value)}")
        return children

    @staticmethod
    def _admit(place: Place, value: Any) -> None:
        if type(value) is not place.form.cls:
            raise _Differs(place.path, f"is now a {type_name(type(value))}")
        featureless = place.form.kind is kinds.OBJECT and not place.before.attributes
        if place.rigid or featureless:
            raise _Differs(place.path, "is another object")

    def _check_sharing(self, moves: dict[Place, Any], votes: collections.Counter[Place]) -> None:
        taken: set[int] = set()
        for place, value in moves.items():
            if votes[place] < place.referrers:
                raise _Differs(place.path, "is no longer shared as it was")
            other = self._by_id.get(id(value))
            if id(value) in taken or (other is not None and other not in moves):
                raise _Differs(place.path, "is now shared with another part of the model")
            taken.add(id(value))

    def _check_tensor(self, place: Place, tensor: torch.Tensor, spec: TensorSpec) -> None:
        if problem := unsupported_tensor(tensor):
            raise _Differs(place.path, f"is now {problem}")
        if not same_layout(spec, now := TensorSpec.of(tensor)):
            a, b = next(pair for pair in zip(spec, now, strict=True) if pair[0] != pair[1])
            raise _Differs(place.path, f"changed from {a} to {b}")
        if self._gradients.get(place, tensor.requires_grad) != tensor.requires_grad:
            raise _Differs(place.path, "changed its requires_grad")


def _without_objects(place: Place, contents: Contents) -> Contents:
    """Drop the objects that links will follow, so that replaced ones can be freed."""
    meta, keys, items, attributes = contents
    links = place.links
    if links:
        items = tuple(None if i in links else item for i, item in enumerate(items))
        attributes = {name: None if name in links else value for name, value in attributes.items()}
    return Contents(meta, keys, items, attributes)


def _identity_probes(place: Place, obj: Any, seen: Contents) -> tuple[list[Any], list[Any]]:
    form = place.form
    attributes: list[tuple[Any, str, Any]] = []
    if form.cls is Namespace:
        names = seen.attributes if place.wanted is None else place.wanted - place.ignored
        attributes += [(obj, name, seen.attributes.get(name, _ABSENT)) for name in names]
    elif isinstance(obj, torch.nn.Module):
        attributes.append((obj, "__class__", form.cls))
    plain = True
    for name, slot in form.slots.items():
        if place.wanted is None or name in place.wanted:
            value = seen.attributes.get(name, _ABSENT)
            if isinstance(slot, Cell):
                plain = plain and value is not _ABSENT
                attributes += [(slot.cell, "cell_contents", value)] * (value is not _ABSENT)
            elif value is not None or form.cls is not types.FunctionType:
                attributes.append((obj, name, value))
    if form.kind is kinds.LIST and form.cls is list:
        items = seen.items
        return attributes, [lambda: len(obj) == len(items) and all(map(operator.is_, obj, items))]
    unversioned = (
        (isinstance(form, ReaderForm) and form.changes and not isinstance(obj, type))
        or (form.kind.base is not None and form.kind.mutable and not form.kind.keys)
        or (form.kind is kinds.ORDERED_DICT and len(seen.items) > 1)
    )
    if plain and not unversioned:
        return attributes, []
    return attributes, [functools.partial(_holds_the_same, place, obj, seen)]


def _holds_the_same(place: Place, obj: Any, seen: Contents) -> bool:
    now = place.relied_on(place.form.open(obj))
    old, new = ((*c.items, *c.attributes, *c.attributes.values()) for c in (seen, now))
    return len(old) == len(new) and all(
        a is b or (type(a) in (bytes, tuple) and same_constant(a, b))
        for a, b in zip(old, new, strict=True)
    )


def _moved(holder: Any, name: str, value: Any) -> bool:
    return getattr(holder, name, _ABSENT) is not value


#: Up to this many probes of a kind are written out. More run faster through `map`.
_INLINE = 12


@functools.cache
def _quick_test(versions: int | None, attributes: int | None, others: int | None) -> Any:
    """Generate the maker of a test for so many probes of each kind; None is many."""
    source = Source(
        {
            "version": dict_version,
            "absent": _ABSENT,
            "is_": operator.is_,
            "repeat": itertools.repeat,
        }
    )
    tests = []
    if versions is None:
        source.add("dicts, numbers = map(list, zip(*versions))")
        tests.append("[*map(version, dicts)] == numbers")
    for i in range(versions or 0):
        source.add(f"dict{i}, number{i} = versions[{i}]")
        tests.append(f"version(dict{i}) == number{i}")
    if attributes is None:
        source.add("holders, names, values = zip(*attributes)")
        tests.append("all(map(is_, map(getattr, holders, names, repeat(absent)), values))")
    for i in range(attributes or 0):
        source.add(f"holder{i}, name{i}, value{i} = attributes[{i}]")
        tests.append(f"getattr(holder{i}, name{i}, absent) is value{i}")
    if others is None:
        tests.append("all([probe() for probe in others])")
    for i in range(others or 0):
        source.add(f"probe{i} = others[{i}]")
        tests.append(f"probe{i}()")
    source.add(f"return lambda: {' and '.join(tests) or True}")
    return source.define("make_state_test", "versions, attributes, others")
