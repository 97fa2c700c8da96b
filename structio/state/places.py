"""The objects that make up a model's state, and how each is read.

A *place* is a position in the model, such as `model.layers[0]`, with the object that a trace found
there. A *form* says how to list the items and attributes of the instances of one class.
"""

import collections
import contextvars
import dataclasses
import enum
import functools
import threading
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from structio.state import readers
from structio.state.libraries import is_library, is_library_function
from structio.state.readers import CACHED_FUNCTION, Read, original_code, read_bytes
from structio.torch_private.dispatch import MODULE_BOOKKEEPING, MODULE_MEMBERS
from structio.torch_private.scripts import SCRIPT_MODULE
from structio.torch_private.versions import MISSES_ATTRIBUTES, class_dict, dict_version
from structio.tree import kinds
from structio.tree.constants import same_constant, show
from structio.tree.forms import Contents, Form, attribute_form, instance_dict, own_form

#: Some dicts, each with the version that it had.
Versions = Sequence[tuple[dict[Any, Any], int]]

#: The standard library's plain holders of data. Its other objects count by identity alone.
_DATA_MODULES = frozenset(
    {"builtins", "collections", "types", "argparse", "configparser", "weakref", "_weakrefset"}
)
_SHARED_MEMORY = ("multiprocessing.shared_memory", "multiprocessing.sharedctypes")
#: The parts of torch whose classes people patch, or that it rewrites itself.
_PATCHED = ("torch.nn.", "torch.fx.")
#: An instance of one of these cannot be replaced by another that has the same contents.
_UNIQUE = (
    *(type, types.FunctionType, CACHED_FUNCTION, enum.Enum),
    *(contextvars.ContextVar, threading.local, SCRIPT_MODULE),
)
#: Python's own caches, which it adds to classes and modules at any time.
_IGNORED = frozenset({"__slotnames__", "__annotations__", "__warningregistry__", "__builtins__"})
#: As a decorator, one `torch.autocast` serves every call. It sets these on entry, for its exit.
_AUTOCAST_SCRATCH = _IGNORED | {"prev", "prev_cache_enabled", "prev_fastdtype"}


class Namespace:
    """A module's global variables, as attributes."""

    def __init__(self, variables: dict[str, object]) -> None:
        self.__dict__ = variables


@dataclasses.dataclass(frozen=True, eq=False)
class ReaderForm(Form):
    """For an object whose state is what `read` returns."""

    read: Read = vars
    #: Whether what `read` returns can change.
    changes: bool = True

    def attributes(self, value: object) -> Mapping[str, object]:
        return dict(self.read(value))

    def set_attribute(self, value: Any, name: str, child: Any) -> None:
        if isinstance(value, contextvars.ContextVar):
            value.set(child)
        elif name == "contents":
            memoryview(value).cast("B")[:] = child
        elif self.read is not read_bytes or getattr(value, name, None) != child:
            setattr(value, name, child)

    def delete_attribute(self, value: object, name: str) -> None:
        delattr(value, name)


class ClosureSlot:
    """A function's free variable, as a slot."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __get__(self, function: object) -> object:
        try:
            return self.cell.cell_contents
        except ValueError:
            raise AttributeError from None

    def __set__(self, function: object, value: object) -> None:
        self.cell.cell_contents = value

    def __delete__(self, function: object) -> None:
        del self.cell.cell_contents


class _CodeSlot:
    """A function's code, as a slot that does not show a trace's rewriting."""

    def __get__(self, function: types.FunctionType) -> types.CodeType:
        return original_code(function.__code__)

    def __set__(self, function: types.FunctionType, value: types.CodeType) -> None:
        function.__code__ = value


class Overlay:
    """An attribute that structio puts on a class for a while. It is no part of the state."""

    #: What the class itself had under this name: one value, or none.
    covered: tuple[object, ...]


def _class_attributes(cls: type) -> dict[str, object]:
    found = dict(vars(cls))
    for name, value in list(found.items()):
        if issubclass(type(value), Overlay):
            if value.covered:
                found[name] = value.covered[0]
            else:
                del found[name]
    return found


CLASS_FORM = ReaderForm(type, kinds.OBJECT, read=_class_attributes)
#: What a built-in function has for `__self__` if it is not the method of an instance.
_NO_INSTANCE = (types.ModuleType, type, type(None))
_FUNCTION_SLOTS = {
    "__code__": _CodeSlot(),
    **{name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")},
}


def state_form(value: Any) -> Form | None:
    """Return how to read a part of the model, or None for a constant."""
    cls: Any = type(value)
    if cls is tuple or cls is torch.Size:
        return own_form(cls) if any(map(state_form, value)) else None
    if cls is types.FunctionType:
        if not value.__closure__ and is_library_function(value):
            return None
        cells = map(ClosureSlot, value.__closure__ or ())
        closure: dict[str, Any] = dict(zip(value.__code__.co_freevars, cells, strict=True))
        return Form(cls, kinds.OBJECT, True, {**_FUNCTION_SLOTS, **closure})
    if cls is types.BuiltinMethodType and isinstance(value.__self__, _NO_INSTANCE):
        return None
    if issubclass(cls, type):
        patchable = str(value.__module__).startswith(_PATCHED) and value is not torch.nn.Module
        return CLASS_FORM if patchable or not is_library(value.__module__) else None
    if cls is CACHED_FUNCTION and is_library(value.__module__):
        return None
    if issubclass(cls, enum.Enum) and state_form(value.value) is None:
        return None
    if issubclass(cls, torch.Tensor) and vars(value):
        return _tensor_form(cls)
    return _form_by_class(cls)


def same_value(old: object, new: object) -> bool:
    """Whether two values are one object, or equal constants."""
    return old is new or (state_form(old) is None and same_constant(old, new))


@functools.lru_cache(maxsize=64)
def _tensor_form(cls: type) -> Form:
    return attribute_form(cls, kinds.TENSOR)


@functools.lru_cache(maxsize=2048)
def _form_by_class(cls: type) -> Form | None:
    form = own_form(cls)
    if form.kind is kinds.ARRAY:
        return ReaderForm(cls, kinds.OBJECT, read=read_bytes)
    for base in cls.__mro__:
        if read := readers.READERS.get(base):
            return ReaderForm(cls, kinds.OBJECT, read=read)
        # One of structio's own classes names the user's objects inside it with this method.
        if read := readers.FIXED_READERS.get(base, vars(base).get("_structio_parts")):
            return ReaderForm(cls, kinds.OBJECT, read=read, changes=False)
    if form.kind is kinds.CONSTANT and cls is not torch.Generator:
        return None
    if cls is torch.Generator or cls.__module__ in _SHARED_MEMORY:
        return attribute_form(cls, kinds.SEALED)
    package = str(cls.__module__).partition(".")[0]
    if form.kind is not kinds.TENSOR and package != "torch" and is_library(cls.__module__):
        is_data = package in _DATA_MODULES and form.kind is not kinds.SEALED
        return form if is_data else Form(cls, kinds.SEALED)
    return attribute_form(cls, kinds.SEALED) if form.kind is kinds.SEALED else form


class Place:
    """One object of a model's state, as the trace found it."""

    __slots__ = (
        *("before", "form", "held_as", "is_unique", "links", "obj", "parent", "referrers"),
        *("step", "versions", "wanted", "write_only"),
    )

    def __init__(self, obj: Any, form: Form, parent: "Place | None", step: int | str) -> None:
        """`step` is its position or its attribute's name in `parent`, or with none its own name."""
        #: The object that stands here now. `State` moves it on when an equal one replaces it.
        self.obj = obj
        self.form, self.parent, self.step = form, parent, step
        #: Taken before the contents, so that no change can slip between the two.
        self.versions = self.versions_of(obj)
        self.before: Contents = form.open(obj)
        #: The places of its items, by position, and of its attributes, by name.
        self.links: dict[int | str, Place] = {}
        #: The names of the attributes that matter, present or not. None stands for all.
        self.wanted: set[str] | None = None
        #: The names of the variables and attributes that hold it. None stands for an item.
        self.held_as: set[str | None] = set()
        #: How many links lead to it.
        self.referrers = 0
        #: The attributes that the model sets and never reads.
        self.write_only: Collection[str] = ()
        #: Whether only this very object will do.
        self.is_unique = (
            parent is None or form.kind is kinds.SEALED or issubclass(type(obj), _UNIQUE)
        )

    @property
    def is_tensor(self) -> bool:
        return self.form.kind is kinds.TENSOR

    @property
    def has_contents(self) -> bool:
        """Whether there is anything to compare. A tensor seldom has attributes that matter."""
        return self.form.kind is not kinds.TENSOR or bool(self.relied_on(self.before).attributes)

    @property
    def is_module(self) -> bool:
        return issubclass(self.form.cls, torch.nn.Module)

    @property
    def is_function(self) -> bool:
        return self.form.cls is types.FunctionType

    def versions_of(self, obj: Any) -> Versions:
        """Return the dicts that hold the items and attributes of `obj`, with their versions."""
        form = self.form
        if form is CLASS_FORM:
            return [(holder := class_dict(obj), dict_version(holder))]
        found = [form.kind.holder(obj)] if form.kind.keys else []
        # An OrderedDict can take attributes, but hardly ever does, and a module has many of them.
        if form.has_dict and (form.cls is not collections.OrderedDict or vars(obj)):
            found.append(instance_dict(obj))
        return [(holder, _version(holder)) for holder in found]

    def untouched(self) -> bool:
        """Whether dict versions alone prove that the place is as it was found."""
        form = self.form
        has_slots = form.slots and not self._is_unused_function
        is_sequence = form.kind.base and not form.kind.keys
        # Reordering an OrderedDict leaves its version as it is.
        has_order = form.kind is kinds.ORDERED_DICT and len(self.before.items) > 1
        if has_slots or is_sequence or has_order or not self.versions:
            return False
        has_dict = form.has_dict and form.cls is not collections.OrderedDict
        if has_dict and (MISSES_ATTRIBUTES or instance_dict(self.obj) is not self.versions[-1][0]):
            return False
        return all(_version(holder) == version for holder, version in self.versions)

    @property
    def _is_unused_function(self) -> bool:
        """Whether this is a function that has not run, so that its code and closure are unused."""
        return self.is_function and self.wanted is not None

    @property
    def ignored(self) -> frozenset[str]:
        """The attributes that do not matter, even if they are `wanted`."""
        if self._is_unused_function:
            return _IGNORED.union(self.form.slots, ["__wrapped__"])
        if issubclass(self.form.cls, torch.autocast):
            return _AUTOCAST_SCRATCH
        ignored = MODULE_BOOKKEEPING if self.is_module else _IGNORED
        return ignored.union(self.write_only) if self.write_only else ignored

    def relied_on(self, contents: Contents) -> Contents:
        """Narrow `contents` to the attributes that matter."""
        if not contents.attributes:
            return contents
        wanted, ignored = self.wanted, self.ignored
        kept = {
            name: value
            for name, value in contents.attributes.items()
            if (wanted is None or name in wanted) and name not in ignored
        }
        return Contents(*contents[:3], kept)

    def path_to(self, step: int | str) -> str:
        if isinstance(step, str):
            return f"{self.path}.{step}"
        key = step if self.before.keys is None else self.before.keys[step]
        if self.parent is not None and self.step in MODULE_MEMBERS:
            return f"{self.parent.path}.{key}"
        return f"{self.path}[{show(key)}]"

    @property
    def path(self) -> str:
        return str(self.step) if self.parent is None else self.parent.path_to(self.step)

    @property
    def name(self) -> str:
        """The path as `state_dict` would spell it."""
        return self.path.removeprefix("model").removeprefix(".")


def _version(holder: dict[Any, Any]) -> int:
    """From Python 3.12, filling an empty dict with `update` leaves its version as it is."""
    return dict_version(holder) if holder else 0
