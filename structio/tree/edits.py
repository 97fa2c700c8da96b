"""The change between two moments of a container, in a form that can be made again."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from structio.tree import kinds
from structio.tree.forms import Contents, Form


@dataclass(frozen=True)
class Edit:
    """A change to one container. The values that it stores are kept apart from it."""

    form: Form
    removed_keys: tuple[Any, ...]
    set_keys: tuple[Any, ...]
    removed_names: tuple[str, ...]
    set_names: tuple[str, ...]
    #: Whether a sequence or set is emptied before the remaining values are added to it.
    cleared: bool

    @property
    def only_sets_attributes(self) -> bool:
        """Whether it does nothing but store values in an instance's `__dict__`."""
        form = self.form
        is_plain = type(form) is Form and form.kind is kinds.OBJECT and not form.slots
        return is_plain and not self.removed_names and "__dict__" not in self.set_names

    def replaces(self, step: int | str, keys: Sequence[Any] | None) -> bool:
        """Whether the attribute of this name, or the item at this position, goes or changes."""
        if isinstance(step, str):
            return step in self.set_names or step in self.removed_names
        return self.cleared if keys is None else keys[step] in self.set_keys + self.removed_keys

    def apply(self, target: object, values: Sequence[object]) -> None:
        """Store `values`: one for each set key, one for each set name, then any added items."""
        form, base = self.form, self.form.kind.base
        holder, remaining = form.kind.holder(target), iter(values)
        for key in self.removed_keys:
            base.__delitem__(holder, key)
        for key in self.set_keys:
            base.__setitem__(holder, key, next(remaining))
        for name in self.removed_names:
            form.delete_attribute(target, name)
        for name in self.set_names:
            form.set_attribute(target, name, next(remaining))
        if self.cleared:
            base.clear(holder)
        if added := list(remaining):
            (base.update if base is set else base.extend)(holder, added)


def difference(form: Form, before: Contents, after: Contents) -> tuple[Edit, list[Any]] | None:
    """Return the edit from `before` to `after` and the values it stores, or None if none."""
    removed_names, names = _changes(before.attributes, after.attributes)
    removed_keys: tuple[Any, ...] = ()
    keys: dict[Any, Any] = {}
    cleared, added = False, after.items[:0]
    if before.keys or after.keys:
        old, new = (dict(zip(c.keys or (), c.items, strict=True)) for c in (before, after))
        removed_keys, keys = _changes(old, new)
        order = [*(key for key in old if key in new), *(key for key in new if key not in old)]
        if not all(map(operator.is_, order, new)):
            removed_keys, keys = tuple(old), new  # The order has changed, so set every key again.
    else:
        kept = len(before.items)
        cleared = kept > len(after.items) or not all(map(operator.is_, before.items, after.items))
        added = after.items if cleared else after.items[kept:]
    if not (removed_names or names or removed_keys or keys or cleared or added):
        return None
    edit = Edit(form, removed_keys, tuple(keys), removed_names, tuple(names), cleared)
    return edit, [*keys.values(), *names.values(), *added]


def undo(form: Form, value: object, before: Contents) -> None:
    """Give a container the contents that it had before."""
    if change := difference(form, form.open(value), before):
        change[0].apply(value, change[1])


def _changes(
    old: Mapping[Any, Any], new: Mapping[Any, Any]
) -> tuple[tuple[Any, ...], dict[Any, Any]]:
    removed = tuple(key for key in old if key not in new)
    return removed, {k: v for k, v in new.items() if k not in old or old[k] is not v}
