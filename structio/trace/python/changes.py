"""Find what has changed in the model's state during a trace, and undo the model's own changes.

Python does not say which thread made a change. One is put down to another thread if there is one,
and the code that the trace ran has no instruction or name by which it could have made the change.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import NamedTuple

import torch

from structio.errors import TraceError
from structio.interrupts import handler_has_run
from structio.state.places import Place, ReaderForm, same_value
from structio.state.readers import CACHED_FUNCTION, objects_near
from structio.torch_private.dispatch import MODULE_MEMBERS
from structio.trace.python import stack
from structio.trace.python.caches import rely_on_new_entries
from structio.trace.python.snapshot import Snapshot
from structio.trace.python.stack import body_of
from structio.tree import kinds
from structio.tree.edits import Edit, difference
from structio.tree.forms import attribute_form

#: A place, an edit to it, and the values that the edit stores.
Change = tuple[Place, Edit, list[object]]

_STORES_ANY_NAME = frozenset(
    {"setattr", "delattr", "__setattr__", "__delattr__", "__dict__", "vars", "globals"}
)
_CHANGES_ITEMS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard add clear sort
    reverse rotate update setdefault move_to_end __setitem__ __delitem__ setitem delitem iadd
    difference_update intersection_update symmetric_difference_update heappush heappop heapify
    heapreplace heappushpop insort insort_left insort_right getattr methodcaller""".split()
)


class ModelChanges:
    """The differences between the snapshot of one run and the model as that run has left it."""

    def __init__(self, snapshot: Snapshot, is_known: Callable[[torch.Tensor], bool]) -> None:
        """`is_known` says whether the trace has computed or used a tensor."""
        self._snapshot, self._is_known = snapshot, is_known
        #: A place that has changed in a way that calls cannot repeat. The model must run again.
        self.unrepeatable: Place | None = None
        self._by_another_thread = False
        self._had_other_threads = threading.active_count() > 1
        #: The places that the model has changed, once `find` has looked at all.
        self._changed: list[Place] | None = None

    def find(self, writes: bool) -> list[Change]:
        """List the changes that the model has made, and note any other in `unrepeatable`.

        `writes` says whether it has written to its tensors as well.
        """
        found, caches = [], []
        for place in self._snapshot.every_place():
            if place.form.cls is CACHED_FUNCTION:
                caches.append(place)
            elif change := _difference(place):
                if self._must_stay(place, *change):
                    self.unrepeatable = place
                else:
                    _refuse_unsupported(place, change[0])
                    found.append((place, *change))
        for place in caches:
            if not rely_on_new_entries(place, has_effects=writes or bool(found)):
                self.unrepeatable = self.unrepeatable or place
        self._changed = [place for place, _, _ in found]
        return found

    def expiry(self) -> Change:
        """Return a change after which the state differs, so that the trace serves only one call."""
        ticket = types.SimpleNamespace(used=False)
        place = Place(ticket, attribute_form(type(ticket), kinds.OBJECT), None, "what it read once")
        self._snapshot.places[id(ticket)] = place
        return place, Edit(place.form, (), (), (), ("used",), False), [True]

    def roll_back(self) -> None:
        for place in self._snapshot.every_place() if self._changed is None else self._changed:
            change = None if place.form.cls is CACHED_FUNCTION else _difference(place)
            is_own = change is not None and not self._must_stay(place, *change)
            if is_own and (inverse := _difference(place, backwards=True)):
                inverse[0].apply(place.obj, inverse[1])

    @property
    def interfered_with(self) -> bool:
        """Whether another thread has changed the model, or may have put a tensor in it briefly."""
        return self._by_another_thread or (self._snapshot.missed_a_tensor and self.others_ran())

    def others_ran(self) -> bool:
        """Whether any code but the model's can have run: another thread's, or a signal handler."""
        return self._had_other_threads or threading.active_count() > 1 or handler_has_run()

    def _must_stay(self, place: Place, edit: Edit, values: list[object]) -> bool:
        """Whether a change must not be undone, because the model may not have made it.

        An import may have, or another thread. Nor is an `Event` put back, since others may see it.
        """
        if place in self._snapshot.libraries:
            return True
        if isinstance(place.form, ReaderForm) and place.form.cls not in (type, threading.local):
            return issubclass(place.form.cls, threading.Event)
        if not self.others_ran() or (self._knows(values) and self._could_make(place, edit)):
            return False
        self.unrepeatable, self._by_another_thread = place, True
        return True

    def _knows(self, values: list[object]) -> bool:
        """Whether the trace has seen each new tensor among some values, and in new modules."""
        places, classes = self._snapshot.places, (torch.Tensor, torch.nn.Module)
        new = (v for v in values if issubclass(type(v), classes) and id(v) not in places)
        return all(self._is_known(t) for v in new for t in objects_near(v, torch.Tensor, places))

    def _could_make(self, place: Place, edit: Edit) -> bool:
        """Whether any code that has run has an instruction or a name by which to make an edit."""
        in_module = place.parent is not None and place.parent.is_module
        if in_module and place.step in MODULE_MEMBERS and not self._could_write(place.step):
            return False
        stores = (_stores(code) for code, usage in self._snapshot.entered if not usage.is_passive)
        names = {*edit.set_names, *edit.removed_names}
        if not names:  # Looking a key up is enough to change a defaultdict.
            return hasattr(edit.form.cls, "__missing__") or any(each.items for each in stores)
        if not stack.READABLE and inspect.isfunction(edit.form.cls.__setattr__):
            names.clear()  # A store would have run that function, so only what it does counts.
        return any(each.any_name or not each.names.isdisjoint(names) for each in stores)

    def _could_write(self, table: str) -> bool:
        """Whether any code that has run could write to a module's table, such as `_buffers`."""
        return any(
            table in usage.names and _stores(code).items
            if usage.in_library
            else table in usage.names or usage.reflects_anywhere
            for code, usage in self._snapshot.entered
        )


def _difference(place: Place, backwards: bool = False) -> tuple[Edit, list[object]] | None:
    if not place.has_contents or place.untouched():
        return None
    form = place.form
    old, new = place.relied_on(place.before), place.relied_on(form.open(place.obj))
    if isinstance(form, ReaderForm):  # A reader may make its values anew each time.
        a, b = old.attributes, new.attributes
        if not form.changes or (a.keys() == b.keys() and all(same_value(a[n], b[n]) for n in a)):
            return None
    return difference(form, new, old) if backwards else difference(form, old, new)


def _refuse_unsupported(place: Place, edit: Edit) -> None:
    if not stack.READABLE and threading.active_count() > 1:
        raise TraceError(
            f"{place.path} changed during the call, and has been put back. {stack.UNREADABLE}, so "
            "it cannot tell whether the model or another thread changed it."
        )
    if "contents" in edit.set_names and isinstance(place.form, ReaderForm):
        raise TraceError(f"The model writes to the array {place.path}. Make it a tensor.")


class _Stores(NamedTuple):
    """What some code can change: attributes with these names or with any, and containers' items."""

    names: frozenset[str]
    any_name: bool
    items: bool


@functools.lru_cache(maxsize=4096)
def _stores(code: types.CodeType) -> _Stores:
    any_name = not _STORES_ANY_NAME.isdisjoint(code.co_names)
    if not stack.READABLE:
        return _Stores(
            frozenset(code.co_names + code.co_freevars + code.co_cellvars), any_name, True
        )
    names, items = set(), not _CHANGES_ITEMS.isdisjoint(code.co_names)
    for step in body_of(code).steps:
        verb, _, target = step.op.partition("_")
        if verb in ("STORE", "DELETE") and target in ("ATTR", "GLOBAL", "DEREF", "NAME"):
            names.add(step.value)
        by_item = verb in ("STORE", "DELETE") and target in ("SUBSCR", "SLICE")
        items |= by_item or verb == "INPLACE" or (step.op == "BINARY_OP" and "=" in step.value)
    return _Stores(frozenset(names), any_name, items)
