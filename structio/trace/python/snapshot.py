"""Find the state that a model's code can reach, just before that code runs.

Most attributes of a model matter to no call. So an attribute is *wanted*, and its value becomes a
place, only once a function that is entered *spells* its name, as an attribute or in a string, or
uses reflection such as `vars` on its owner. Of a library's module only functions, submodules and
torch's switches are wanted in that way. Its other data is wanted where the model writes `a.b`.
"""

import builtins
import dataclasses
import functools
import operator
import os
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from structio.state.libraries import (
    is_library,
    is_library_function,
    is_ours,
    is_patch,
    outer_frames,
)
from structio.state.places import CLASS_FORM, Namespace, Place, ReaderForm, state_form
from structio.state.readers import (
    CACHED_FUNCTION,
    FULL,
    may_evict,
    objects_near,
    original_code,
    require_readers,
)
from structio.torch_private.dispatch import MODULE_MEMBERS
from structio.torch_private.tensors import storage_id
from structio.trace.python.bytecode import Usage
from structio.trace.python.printing import is_console
from structio.tree import kinds
from structio.tree.forms import attribute_form

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
#: Python looks these up without any code spelling them.
_IMPLICIT = frozenset(
    f"__{name}__"
    for name in """call getattr getattribute setattr delattr getitem setitem delitem iter next len
    bool contains reversed enter exit get set delete init new post_init hash missing wrapped
    eq ne lt le gt ge neg pos abs invert index int float complex round trunc floor ceil
    str repr format bytes array instancecheck subclasscheck class_getitem""".split()
) | {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")}
#: All the state of an object that has a reader matters, except for objects of these classes.
_BY_NAME = (threading.Event, CACHED_FUNCTION)
#: Values with nothing inside that can change.
_ATOMS = frozenset({type(None), bool, int, float, dataclasses.Field, types.GetSetDescriptorType})
#: Objects in C that call a function which they hold.
_CALLERS = frozenset(
    {functools.partial, staticmethod, types.MethodType, types.BuiltinMethodType}
    | {defaultdict, operator.methodcaller}
)
_NAMESPACE = attribute_form(Namespace, kinds.OBJECT)
#: Reflection is taken to reach this many attributes deep from what a frame holds.
_REFLECTION_DEPTH = 3


class Reached(NamedTuple):
    """A value in the model's reach that has no contents to compare, such as a file."""

    value: Any
    #: The last attribute or variable on the way to it.
    name: str
    #: Whether the value lies inside what that name holds, as in a list or a partial.
    inside: bool


class Snapshot:
    """The places that the model has reached so far, each as it was when it was found."""

    def __init__(self) -> None:
        require_readers()
        self.places: dict[int, Place] = {}
        #: The code that has been entered, except our own.
        self.entered: list[tuple[types.CodeType, Usage]] = []
        #: The names that it spells, and those that it loads for more than `.append`.
        self.names = set(_IMPLICIT)
        self.reads: set[str] = set()
        #: Those of `reads` that may give what an earlier call has stored.
        self.reads_old: set[str] = set()
        #: Whether it uses `is` or `id` on anything but a constant.
        self.compares_identity = False
        #: Whether the model's own code can find an attribute absent, and carry on.
        self.tolerates_absence = False
        #: Whether it has used reflection while it had a tensor in hand.
        self.reflects_on_tensors = False
        #: Whether the model has used a tensor that `locate` could not find.
        self.missed_a_tensor = False
        #: `ExternalIO` looks at each of these, and takes it off the list.
        self.reached: list[Reached] = []
        #: The iterators whose position cannot be seen, other than files.
        self.iterators: list[Place] = []
        #: The place of each `lru_cache`, by the code of its function.
        self.caches: dict[types.CodeType | None, Place] = {}
        #: The modules and classes of libraries. Of these only functions and switches matter.
        self.libraries: set[Place] = set()
        #: The attributes and items whose values have yet to become places.
        self._pending: list[tuple[Place, int | str]] = []
        #: By a name that no code has spelled yet, the places that have such an attribute.
        self._waiting: dict[str, list[Place]] = defaultdict(list)
        #: By their code, the functions that have not run yet.
        self._functions: dict[types.CodeType, list[Place]] = defaultdict(list)
        self._codes_run: set[types.CodeType] = set()
        #: The global variables of modules, by the identity of their dict.
        self._namespaces: dict[int, Place] = {}
        #: Those of the user's modules that the model holds as objects.
        self._modules: set[Place] = set()
        #: While only torch spells one of these, it means an `nn.Module`'s table and no global.
        self._torchs_names = set(MODULE_MEMBERS)
        #: The identities of the classes that have been looked at.
        self._classes: set[int] = set()
        #: The modules of libraries, by the names that hold them, and those not yet spelled.
        self._library_names: dict[object, set[types.ModuleType]] = defaultdict(set)
        self._unopened: dict[str, list[types.ModuleType]] = defaultdict(list)
        for cls in (torch.Tensor, torch.nn.Module):
            place = self.places[id(cls)] = Place(cls, CLASS_FORM, None, f"torch's {cls.__name__}")
            self.libraries.add(place)
            self._pending += ((place, n) for n, v in vars(cls).items() if is_patch(v))

    def add_root(self, value: object, name: str) -> None:
        self._place(value, None, name)
        self._add_pending()

    def enter(self, code: types.CodeType, variables: dict[str, object], usage: Usage) -> None:
        """Take in what a function can reach, as it is about to run for the first time."""
        self.entered.append((code, usage))
        self._codes_run.add(original_code(code))
        self.reads |= usage.reads
        self.reads_old |= usage.reads_old
        self.compares_identity |= usage.compares_identity
        self.tolerates_absence |= usage.tolerates_absence
        for place in self._functions.pop(original_code(code), ()):
            self._want_all(place)
        if usage.globals:
            self._want(self._namespace(variables), usage.globals)
        if not usage.in_library and not usage.names.isdisjoint(("environ", "getenv")):
            self._place(vars(os.environ)["_data"], None, "os.environ")
        for name in usage.imports:
            if name in sys.modules:
                self._place(sys.modules[name], None, name)
        if usage.in_torch:
            self._open_library(variables)
        self._spell(usage.names, by_torch=usage.in_torch)
        self._want_library_data(code, variables, usage)

    def look_up(self, name: str) -> None:
        """Take in an attribute that running code asks for by `getattr` or the like."""
        self.reads.add(name)
        self.reads_old.add(name)
        self._spell(frozenset({name}))
        for place in self._modules:  # A module is watched only for the names that it has.
            self._want(place, (name,))
        self._add_pending()

    def _spell(self, names: frozenset[str], by_torch: bool = False) -> None:
        """Take in the attributes with these names, and the libraries that they lead to."""
        self._learn(names, by_torch)
        self._add_pending()
        while spelled := names.intersection(self._unopened):
            for module in [module for name in spelled for module in self._unopened.pop(name)]:
                self._open_library(vars(module))
            self._add_pending()

    def _want_library_data(
        self, code: types.CodeType, variables: dict[str, object], usage: Usage
    ) -> None:
        """Take in the data that the model's code names in a library, such as `sys.argv`."""
        held = self._library_names
        named = [
            (module, name) for holder, name in usage.members for module in held.get(holder, ())
        ]
        named += [(builtins, name) for name in usage.globals if name not in variables]
        for module, name in named:
            if name in vars(module):
                matters = _is_data(vars(module)[name])
            else:  # A module may make it on demand, so only `getattr` relies on its absence.
                matters = name not in code.co_names
            if matters:
                place = self._open_library(vars(module))
                assert place.wanted is not None
                place.wanted.add(name)
                if name in place.before.attributes:
                    self._pending.append((place, name))
        self._add_pending()

    def reflect(self, frame: types.FrameType, usage: Usage) -> None:
        """Take in every attribute of the objects that a frame has in hand."""
        variables = frame.f_globals
        values = [*frame.f_locals.values(), *map(variables.get, usage.globals)]
        if usage.in_library:  # A library such as `inspect` may hold a function's globals.
            values = [v for v in values if id(v) not in self._namespaces]
        values = [vars(v) if type(v) is types.ModuleType else v for v in values]
        if usage.tolerates_absence and any(issubclass(type(v), torch.Tensor) for v in values):
            self.reflects_on_tensors = True
        if "globals" in usage.globals:
            values.append(variables)
        found = [self.places.get(id(v)) or self._namespaces.get(id(v)) for v in values]
        level = [place for place in found if place is not None]
        for _ in range(_REFLECTION_DEPTH):
            for place in level:
                self._reflect_on(place)
            self._add_pending()
            level = list(dict.fromkeys(inner for place in level for inner in _within(place, usage)))

    def locate(self, tensor: torch.Tensor, thorough: bool) -> Place | None:
        """Find a tensor's place. `thorough` also looks at its storage, and inside caches."""
        if not thorough:
            return self.places.get(id(tensor))
        for place in list(self.places.values()):
            if place.is_tensor and storage_id(place.obj) == storage_id(tensor):
                return place
            if place.form.kind is kinds.SEALED and any(
                t is tensor for t in objects_near(place.obj, torch.Tensor)
            ):
                return self._place(tensor, None, f"a tensor kept by {place.path}")
        self.missed_a_tensor = True
        return None

    def running_cache(self, frame: types.FrameType) -> Place | None:
        """Return the innermost `lru_cache` whose function a frame is running under."""
        codes = (each.f_code for each in outer_frames(frame))
        return next((self.caches[code] for code in codes if code in self.caches), None)

    def _has_run(self, function: types.FunctionType) -> bool:
        return original_code(function.__code__) in self._codes_run

    def users_functions(self) -> list[types.FunctionType]:
        """List the functions in reach that have run, except those of libraries."""
        found = (place.obj for place in self.places.values() if place.is_function)
        return [each for each in found if self._has_run(each) and not is_library_function(each)]

    def every_place(self) -> list[Place]:
        """List the places of objects, and the namespaces in which any variable matters."""
        return [*self.places.values(), *(p for p in self._namespaces.values() if p.wanted != set())]

    def _learn(self, names: Iterable[str], by_torch: bool = False) -> None:
        """Note that some names are spelled, and want the attributes that waited for that."""
        for name in names:
            if name in self._torchs_names and not by_torch:
                self._torchs_names.remove(name)
                for place in self._modules:
                    self._want(place, {name} & place.before.attributes.keys())
            if name not in self.names:
                self.names.add(name)
                for place in self._waiting.pop(name, ()):
                    self._want(place, (name,))

    def _want(self, place: Place, names: Iterable[str]) -> None:
        """Note that some attributes of a place matter, whether it has them or not."""
        if place in self.libraries:
            for name in names:
                self._want_of_library(place, name)
            return
        for name in names:
            if place.wanted is not None and place.wanted is not self.names:
                place.wanted.add(name)
            if name in place.before.attributes:
                self._pending.append((place, name))

    def _want_of_library(self, place: Place, name: str) -> None:
        assert place.wanted is not None
        value = place.before.attributes.get(name)
        is_module = issubclass(type(value), types.ModuleType)
        is_switch = type(value) in (bool, str, float) and place.path.startswith("torch")
        if is_module or is_switch or callable(value):
            place.wanted.add(name)
        if is_module or is_patch(value):
            self._pending.append((place, name))
        else:
            self._reach(value, place, name)

    def _reach(self, value: object, parent: Place | None, step: int | str) -> None:
        """Add a value to `reached`, under the nearest name by which code can get at it."""
        inside = False
        while parent is not None and (type(step) is not str or parent.form.cls in _CALLERS):
            step, inside = parent.step, True
            parent = parent.parent
        self.reached.append(Reached(value, str(step), inside))

    def _open_library(self, variables: dict[str, object]) -> Place:
        place = self._namespace(variables)
        if place not in self.libraries:
            self.libraries.add(place)
            self._watch_names(place)
        return place

    def _want_all(self, place: Place) -> None:
        place.wanted = None
        self._want(place, place.before.attributes)

    def _reflect_on(self, place: Place) -> None:
        by_name = place.is_function or place.form.cls in _BY_NAME or place in self.libraries
        if place.wanted is not None and not by_name:
            self._want_all(place)
            if (cls := self.places.get(id(type(place.obj)))) is not None:
                self._reflect_on(cls)

    def _namespace(self, variables: dict[str, object]) -> Place:
        if id(variables) not in self._namespaces:
            place = Place(Namespace(variables), _NAMESPACE, None, str(variables.get("__name__")))
            place.wanted = set()
            self._namespaces[id(variables)] = place
        return self._namespaces[id(variables)]

    def _watch_names(self, place: Place) -> None:
        """Want each attribute of a place as soon as its name has been spelled."""
        spelled, known, waiting = [], self.names, self._waiting
        ignored = () if place.is_function else place.ignored
        for name in place.before.attributes:
            if name in ignored or (name in self._torchs_names and place in self._modules):
                continue
            if name in known:
                spelled.append(name)
            else:
                waiting[name].append(place)
        self._want(place, spelled)

    def _add_pending(self) -> None:
        """Make places of the pending values, and of all that is wanted inside them."""
        while self._pending:
            place, step = self._pending.pop()
            if step in place.links:
                continue
            before = place.before
            if isinstance(step, int):
                value = before.items[step]
            elif step not in place.ignored:
                value = before.attributes[step]
            else:
                continue
            if (child := self._place(value, place, step)) is not None:
                place.links[step] = child
                child.referrers += 1
                child.held_as.add(step if isinstance(step, str) else None)

    def _place(self, value: Any, parent: Place | None, step: int | str) -> Place | None:
        """Find or make the place of a value. Constants and modules have none."""
        if type(value) in _ATOMS:
            return None
        if type(value) is str:
            # A name may come from data, as in `getattr(self, self.choice)`.
            self._learn((value,))
            return None
        if issubclass(type(value), types.ModuleType):
            self._add_module(value, parent, step)
            return None
        place = self.places.get(id(value))
        form = state_form(value) if place is None else place.form
        if form is None or form.kind is kinds.SEALED or form.cls in _CALLERS:
            self._reach(value, parent, step)
        if form is None or place is not None:
            return place
        place = self.places[id(value)] = Place(value, form, parent, step)
        self._pending += ((place, i) for i in reversed(range(len(place.before.items))))
        advances = form.kind is kinds.SEALED and issubclass(form.cls, Iterator)
        if advances and not hasattr(form.cls, "fileno"):
            self.iterators.append(place)
        self._choose_attributes(place)
        # A key counts by identity, however alike another object is.
        keys = place.before.items if form.kind is kinds.SET else place.before.keys or ()
        for key in keys:
            if type(key) is not str and (found := self._place(key, None, f"a key of {place.path}")):
                found.is_unique = True
        for cls in value.__bases__ if issubclass(type(value), type) else (type(value),):
            if id(cls) not in self._classes:
                self._classes.add(id(cls))
                self._place(cls, None, cls.__qualname__)
        return place

    def _add_module(self, module: types.ModuleType, parent: Place | None, step: int | str) -> None:
        name = str(vars(module).get("__name__"))
        if not is_library(name):
            place = self._namespace(vars(module))
            if place not in self._modules:
                self._modules.add(place)
                self._watch_names(place)
        elif not is_ours(name):
            self._reach(module, parent, step)
            self._library_names[step].add(module)
            if isinstance(step, str) and parent is not None:
                self._unopened[step].append(module)
            else:
                self._open_library(vars(module))

    def _choose_attributes(self, place: Place) -> None:
        """Decide which attributes of a new place matter: all, or those whose names are spelled."""
        value, form = place.obj, place.form
        if form.cls is CACHED_FUNCTION:
            self._add_cache(place)
            return
        if place.is_function:
            whole = self._has_run(value)
            if not whole:
                self._functions[original_code(value.__code__)].append(place)
        elif isinstance(form, ReaderForm):
            whole = form.cls not in (type, *_BY_NAME)
        else:  # The `==` and `repr` of this class read every attribute, in C.
            whole = isinstance(value, types.SimpleNamespace)
        if whole:
            self._want_all(place)
        else:
            place.wanted = self.names
            self._watch_names(place)

    def _add_cache(self, place: Place) -> None:
        self.caches.setdefault(getattr(place.obj.__wrapped__, "__code__", None), place)
        place.wanted = set()  # Entries that are added later do not matter to this trace.
        self.reads.update(place.before.attributes)  # Any call of it may read any entry.
        for name, entry in place.before.attributes.items():
            if may_evict(place.obj) and name not in ("__wrapped__", FULL):
                self._place(entry, None, f"an entry of {place.path}")
            else:
                self._want(place, (name,))


def _is_data(value: object) -> bool:
    """Whether a library's attribute can be compared, and is not its own function or module."""
    if callable(value) or issubclass(type(value), types.ModuleType):
        return is_patch(value)
    if value is sys.modules or is_console(value):
        return False
    form = state_form(value)
    return form is None or form.kind is not kinds.SEALED


def _within(place: Place, usage: Usage) -> Iterator[Place]:
    """Yield what a function's code could get from an object in one step."""
    any_item = usage.subscripts and hasattr(place.form.cls, "__getitem__")
    for step, child in place.links.items():
        if step in MODULE_MEMBERS:
            keys = child.before.keys or ()
            for position, member in child.links.items():
                if any_item or (type(position) is int and keys[position] in usage.names):
                    yield member
        elif step in usage.names or (any_item and isinstance(step, int)):
            yield child
