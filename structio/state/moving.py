"""Follow, in generated code, the places that each call of a model changes or replaces."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from structio.source import Source
from structio.state.places import Place
from structio.tree import kinds
from structio.tree.forms import Contents, Form, instance_dict

_CONTAINERS = (tuple, list, dict)


def generate_follower(
    expected: Mapping[Place, Contents],
    moving: Collection[Place],
    tensors: Collection[Place],
    by_id: dict[int, Place],
) -> Callable[[Callable[[Place, Any], None]], bool] | None:
    """Return a function that points `moving` places at their new objects, if it can.

    The function changes nothing and returns False unless each place has its `expected` contents,
    apart from new tensors and built-in containers that no other place holds. It takes a check for
    each of `tensors`, which may raise. In `expected`, each place comes after the one that holds it.
    """
    source, new = Source({"by_id": by_id, "absent": object()}), dict[Place, str]()
    add, bind = source.add, source.bind

    def object_at(place: Place) -> str:
        return new.get(place, f"{bind(place, 'place')}.obj")

    for place, (_, keys, items, attributes) in expected.items():
        form, obj, keys = place.form, object_at(place), keys or ()
        add(f"if type({obj}) is not {bind(form.cls)}: return False")
        steps: list[tuple[int | str | None, str, object]]
        if form.cls in _CONTAINERS:
            add(f"held = [*{obj}, *{obj}.values()]" if form.cls is dict else f"held = [*{obj}]")
            add(f"if len(held) != {len(keys) + len(items)}: return False")
            steps = [(None, f"held[{i}]", key) for i, key in enumerate(keys)]
            steps += [(i, f"held[{len(keys) + i}]", item) for i, item in enumerate(items)]
        elif type(form) is Form and form.kind is kinds.OBJECT and form.has_dict and not form.slots:
            add(f"held = {bind(instance_dict)}({obj})")
            known = place.ignored.union(attributes)
            test = known.issuperset if place.wanted is None else (place.wanted - known).isdisjoint
            add(f"if not {bind(test, 'no_new_names')}(held): return False")
            steps = [(n, f"held.get({bind(n)}, absent)", value) for n, value in attributes.items()]
        else:
            return None
        for step, text, value in steps:
            child = None if step is None else place.links.get(step)
            if child and child in moving and _may_be_new(child):
                name = new[child] = f"new{len(new)}"
                add(f"if type({name} := {text}) is not {bind(child.form.cls)}: return False")
                add(f"if by_id.get(id({name}), {bind(child)}) is not {bind(child)}: return False")
            else:
                add(f"if {text} is not {object_at(child) if child else bind(value)}: return False")
    if len(new) > 1:
        add(f"if len({{*map(id, [{', '.join(new.values())}])}}) != {len(new)}: return False")
    for place in tensors:
        add(f"check({bind(place)}, {object_at(place)})")
    for place, name in new.items():
        add(f"by_id.pop(id({bind(place)}.obj), None)")
        add(f"{bind(place)}.obj, by_id[id({name})] = {name}, {bind(place)}")
    add("return True")
    return source.define("follow", "check") if expected else None


def _may_be_new(place: Place) -> bool:
    """A tensor with attributes may be a weight, which has to be loaded again once it is new."""
    is_plain = place.form.cls in _CONTAINERS or (place.is_tensor and not place.form.has_dict)
    return is_plain and place.referrers == 1 and not place.is_unique
