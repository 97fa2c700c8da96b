"""Guards: quick tests that all hold for as long as a model's state is untouched.

Every call runs them, so those of a whole model are joined into one generated function. A guard may
fail though nothing has changed that matters, since a slow comparison then decides.
"""

import collections
import contextvars
import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from structio.source import Source, tuple_text
from structio.state.places import CLASS_FORM, ClosureSlot, Namespace, Place, ReaderForm, Versions
from structio.torch_private.versions import MISSES_ATTRIBUTES, dict_version
from structio.tree import kinds
from structio.tree.constants import same_constant
from structio.tree.forms import Contents, Form, instance_dict

Test = Callable[[], bool]
_ABSENT = object()
_CONTAINERS = (dict, collections.OrderedDict, list, set)
#: One call lists the referents of many objects. This list comes after each, so that its item marks
#: where that object's referents end.
_END = [object()]
#: A model with this many guards is large enough to push their objects out of the CPU's caches.
_MANY = 150


def never() -> bool:
    return False


class Guards(NamedTuple):
    """The tests of one place, by kind. Each is a tuple of the operands that `_TESTS` names."""

    #: Containers that must stay empty.
    empty: Sequence[tuple[object]] = ()
    versions: Versions = ()
    #: An object, and what the garbage collector finds in it: its class and `__dict__`, or items.
    referents: Sequence[tuple[object, Sequence[object]]] = ()
    classes: Sequence[tuple[object, type]] = ()
    attributes: Sequence[tuple[object, str, object]] = ()
    others: Sequence[tuple[Test]] = ()


class _Template(NamedTuple):
    """The source code for one kind of guard."""

    operands: str
    #: The test of one guard, whose operands are numbered by `{0}`.
    one: str
    #: The test of all at once, where each operand is a tuple, and a line that prepares for it.
    many: str
    setup: str = ""
    #: Up to this many guards are written out. More run faster all at once.
    inline: int = 12


# Right after a model has run, each object touched is a cache miss, so these touch the fewest.
_TESTS = (
    _Template("container", "not container{0}", "not any(container)"),
    _Template(
        "table number",
        "version(table{0}) == number{0}",
        "sum(map(version, table)) == total",  # Versions only grow.
        "total = sum(number)",
    ),
    _Template(
        "whole parts",
        "all(map(is_, get_referents(whole{0}, end), parts{0}))",
        "all(map(is_, get_referents(*every_whole), every_part))",
        "every_whole, every_part = tuple(chain(*zip(whole, repeat(end)))), tuple(chain(*parts))",
        inline=1,
    ),
    _Template("obj cls", "type(obj{0}) is cls{0}", "tuple(map(type, obj)) == cls"),
    _Template(
        "holder name value",
        "getattr(holder{0}, name{0}, absent) is value{0}",
        "all(map(is_, map(getattr, holder, name, repeat(absent)), value))",
    ),
    _Template("guard", "guard{0}()", "all([test() for test in guard])"),
)


def guards_for(
    place: Place, obj: Any, versions: Versions, seen: Contents, busy: bool = False
) -> Guards:
    """Return the tests that `obj` still has the contents `seen`.

    A `busy` place changes often without that mattering, as a module's globals do on each import.
    """
    form = place.form
    if form.cls in _CONTAINERS and not seen.items and not seen.attributes:
        return Guards(empty=[(obj,)])
    if form.cls is list:  # The garbage collector goes through a list backwards.
        return Guards(referents=[(obj, (*reversed(seen.items), *_END))])
    if form.cls is set:
        return Guards(referents=[(obj, (*seen.items, *_END))])
    if type(obj) is weakref.ref and "target" in seen.attributes:
        target = seen.attributes["target"]
        return Guards(others=[(lambda: obj() is target,)])
    if type(obj) is contextvars.ContextVar and "value" in seen.attributes:
        held = seen.attributes["value"]
        return Guards(others=[(lambda: obj.get(None) is held,)])
    if form.cls is Namespace and busy and place.wanted is not None:
        names = place.wanted - place.ignored
        return Guards(attributes=[(obj, n, seen.attributes.get(n, _ABSENT)) for n in names])
    if form is CLASS_FORM and busy:
        return Guards(others=[(_entries_test(place, obj, versions, seen, trust_version=True),)])

    attributes: list[tuple[object, str, object]] = []
    referents: list[tuple[object, Sequence[object]]] = []
    classes = []
    for name, slot in form.slots.items():
        if place.wanted is None or (name in place.wanted and not place.is_function):
            value = seen.attributes.get(name, _ABSENT)
            if isinstance(slot, ClosureSlot):
                referents.append((slot.cell, _END if value is _ABSENT else (value, *_END)))
            elif value is not None or not place.is_function:  # New defaults would go unused.
                attributes.append((obj, name, value))

    others: list[tuple[Test]] = []
    is_read = isinstance(form, ReaderForm) and form.changes and not isinstance(obj, type)
    if is_read or (form.kind.base is not None and form.kind.mutable and not form.kind.keys):
        others.append((functools.partial(_same_contents, place, obj, seen),))
    if form.kind is kinds.ORDERED_DICT and len(seen.items) > 1:  # Order has no version.
        keys = collections.OrderedDict.keys(obj)
        others.append((functools.partial(_same_items, keys, seen.keys or ()),))

    # An instance may be given another class, or another `__dict__`.
    if type(form) is Form and form.cls is not Namespace and not place.is_function:
        own = versions[-1][0] if form.has_dict and versions else None
        has_own = own is not None and own is instance_dict(obj)
        parts = gc.get_referents(obj) if form.kind is kinds.OBJECT and not form.slots else ()
        if {*map(id, parts)} == {id(own), id(form.cls)}:
            referents.append((obj, (*parts, *_END)))
        else:
            if form.kind is kinds.OBJECT:
                classes.append((obj, form.cls))
            if has_own:
                attributes.append((obj, "__dict__", own))
        if has_own and MISSES_ATTRIBUTES:
            others.append((_entries_test(place, obj, versions, seen, trust_version=False),))
    empty = [(table,) for table, _ in versions if not table]
    filled = [entry for entry in versions if entry[0]]
    return Guards(empty, filled, referents, classes, attributes, others)


def checked_guards(
    place: Place, obj: object, versions: Versions, seen: Contents, busy: bool
) -> Guards:
    """Return `guards_for`, or slower guards if those fail at once and so would on every call.

    That happens to an object whose `getattr` makes its values anew.
    """
    guards = guards_for(place, obj, versions, seen, busy)
    if not any(map(any, _failure_finder()(*guards))):
        return guards
    same_contents = functools.partial(_same_contents, place, obj, seen)
    return Guards(classes=[(obj, type(obj))], others=[(same_contents,)])


def _entries_test(
    place: Place, obj: object, versions: Versions, seen: Contents, trust_version: bool
) -> Test:
    """Return a test that compares the contents only when the attribute dict has other entries.

    A class that is changed and put back has a new version, but the same entries as before.
    """
    table, accepted_version = versions[-1]
    accepted_entries: tuple[object, ...] | None = None

    def test() -> bool:
        nonlocal accepted_version, accepted_entries
        version = dict_version(table)
        if trust_version and version == accepted_version:
            return True
        entries = _entries(table)
        if accepted_entries is None or not _same_items(entries, accepted_entries):
            if not _same_contents(place, obj, seen):
                return False
            # Another thread may have changed the dict during that comparison.
            if dict_version(table) == version and _same_items(entries, _entries(table)):
                accepted_entries = entries
        accepted_version = version
        return True

    return test


def _entries(table: dict[object, object]) -> tuple[object, ...]:
    copied = table.copy()
    return (*copied, *copied.values())


def _same_items(now: Collection[object], items: tuple[object, ...]) -> bool:
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _same_contents(place: Place, obj: object, seen: Contents) -> bool:
    now, links = place.relied_on(place.form.open(obj)), place.links
    if len(now.items) != len(seen.items) or now.attributes.keys() != seen.attributes.keys():
        return False
    steps = itertools.chain(
        zip(itertools.count(), seen.items, now.items),
        ((name, old, now.attributes[name]) for name, old in seen.attributes.items()),
    )
    return same_constant(seen[:2], now[:2]) and all(
        old is new or (step not in links and same_constant(old, new)) for step, old, new in steps
    )


class GuardTable:
    """The guards of all places, by kind."""

    def __init__(self, guards: Mapping[Place, Guards]) -> None:
        self._owners: list[list[Place]] = [[] for _ in _TESTS]
        self._guards: list[list[Any]] = [[] for _ in _TESTS]
        for place, groups in guards.items():
            for owners, every, group in zip(self._owners, self._guards, groups, strict=True):
                if group:
                    owners += [place] * len(group)
                    every += group

    def failing(self) -> list[Place]:
        """List the places that have a guard which fails."""
        failures = _failure_finder()(*self._guards)
        owners = itertools.chain(*map(itertools.compress, self._owners, failures))
        return list(dict.fromkeys(owners))

    def test(self, extra: Sequence[Test]) -> Test:
        """Return one function that runs every guard, and `extra`."""
        groups = [*self._guards[:-1], [*self._guards[-1], *((test,) for test in extra)]]
        sizes = list(map(len, groups))
        counts = (n if n <= kind.inline else None for n, kind in zip(sizes, _TESTS, strict=True))
        return _test_maker(sum(sizes) >= _MANY, *counts)(*groups)


def _source() -> Source:
    return Source(
        {
            "version": dict_version,
            "absent": _ABSENT,
            "end": _END,
            "is_": operator.is_,
            "repeat": itertools.repeat,
            "chain": itertools.chain,
            "get_referents": gc.get_referents,
        }
    )


@functools.cache
def _failure_finder() -> Callable[..., Sequence[list[bool]]]:
    """Generate a function that says, for each guard of each kind, whether it fails."""
    source = _source()
    lists = (
        f"[not ({kind.one.format('')}) for {tuple_text(kind.operands.split())} in {field}]"
        for field, kind in zip(Guards._fields, _TESTS, strict=True)
    )
    source.add(f"return {', '.join(lists)}")
    return source.define("find_failures", ", ".join(Guards._fields))


@functools.lru_cache(maxsize=256)
def _test_maker(prefetch: bool, *counts: int | None) -> Callable[..., Test]:
    """Generate a function that joins guards into one test, given how many there are of each kind.

    A count of None has the guards of that kind run all at once.
    """
    source, tests = _source(), []
    for field, kind, count in zip(Guards._fields, _TESTS, counts, strict=True):
        names = kind.operands.split()
        if count is None:
            source.add(f"{tuple_text(names)} = zip(*{field})")
            source.add(kind.setup)
            tests.append(kind.many)
        for i in range(count or 0):
            source.add(f"{tuple_text([f'{name}{i}' for name in names])} = {field}[{i}]")
            tests.append(kind.one.format(i))
    if prefetch:
        # Copying a list touches its objects in so tight a loop that their cache misses overlap.
        source.add("touched = [each[0] for each in chain(empty, versions, referents, attributes)]")
        tests.insert(0, "touched.copy() is not None")
    source.add(f"return lambda: {' and '.join(tests) or True}")
    return source.define("make_state_test", ", ".join(Guards._fields))
