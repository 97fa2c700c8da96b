"""Quick tests that all hold while a model's state is untouched."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from structio.source import Source
from structio.torch_private.tensors import dict_version
from structio.trace.places import Cell, Namespace, Place, ReaderForm, Versions
from structio.tree import kinds
from structio.tree.constants import same_constant
from structio.tree.forms import Contents

Test = Callable[[], bool]
_ABSENT = object()
#: Up to this many probes of a kind are written out. More run faster through `map`.
_INLINE = 12


def never() -> bool:
    return False


class Probes(NamedTuple):
    """The tests of one place."""

    versions: Versions = ()
    #: An object, the name of an attribute, and what that must still be.
    attributes: Sequence[tuple[Any, str, Any]] = ()
    others: Sequence[Test] = ()


def probes_for(place: Place, obj: Any, versions: Versions, seen: Contents) -> Probes:
    """Return the tests that `obj` still has the contents `seen`."""
    form = place.form
    attributes: list[tuple[Any, str, Any]] = []
    if form.cls is Namespace:
        names = seen.attributes if place.wanted is None else place.wanted - place.ignored
        attributes += [(obj, name, seen.attributes.get(name, _ABSENT)) for name in names]
    elif place.is_module:
        attributes.append((obj, "__class__", form.cls))
    unversioned = (
        (isinstance(form, ReaderForm) and form.changes and not isinstance(obj, type))
        or (form.kind.base is not None and form.kind.mutable and not form.kind.keys)
        or (form.kind is kinds.ORDERED_DICT and len(seen.items) > 1)
    )
    for name, slot in form.slots.items():
        if place.wanted is None or name in place.wanted:
            value = seen.attributes.get(name, _ABSENT)
            if isinstance(slot, Cell) and value is _ABSENT:
                unversioned = True
            elif isinstance(slot, Cell):
                attributes.append((slot.cell, "cell_contents", value))
            elif value is not None or not place.is_function:
                attributes.append((obj, name, value))
    if form.cls is list:
        return Probes(others=[functools.partial(_same_items, obj, seen.items)])
    others = [functools.partial(_same_contents, place, obj, seen)] if unversioned else []
    return Probes(versions, attributes, others)


def _same_items(now: list[Any], items: tuple[Any, ...]) -> bool:
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _same_contents(place: Place, obj: Any, seen: Contents) -> bool:
    now = place.relied_on(place.form.open(obj))
    old, new = ((*c.items, *c.attributes, *c.attributes.values()) for c in (seen, now))
    return len(old) == len(new) and all(
        a is b or (type(a) in (bytes, tuple) and same_constant(a, b))
        for a, b in zip(old, new, strict=True)
    )


class ProbeTable:
    """The probes of all places, by kind."""

    def __init__(self, probes: Mapping[Place, Probes]) -> None:
        self._owners: list[list[Place]] = [[], [], []]
        self._probes: list[list[Any]] = [[], [], []]
        for place, groups in probes.items():
            for owners, every, group in zip(self._owners, self._probes, groups, strict=True):
                if group:
                    owners += [place] * len(group)
                    every += group

    def suspects(self) -> Iterator[Place]:
        versions, attributes, others = self._probes
        failures = (
            [dict_version(holder) != version for holder, version in versions],
            [getattr(holder, name, _ABSENT) is not value for holder, name, value in attributes],
            [not test() for test in others],
        )
        return itertools.chain(*map(itertools.compress, self._owners, failures))

    def test(self, extra: Sequence[Test]) -> Test:
        """Return one function that runs every probe, and `extra`."""
        groups = (*self._probes[:2], [*self._probes[2], *extra])
        counts = (len(group) if len(group) <= _INLINE else None for group in groups)
        test: Test = _test_maker(*counts)(*groups)
        return test


@functools.cache
def _test_maker(versions: int | None, attributes: int | None, others: int | None) -> Any:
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
