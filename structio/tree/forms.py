"""A class's form: the kind of items that it holds, and where its attributes are."""

import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from structio.tree import kinds, weak
from structio.tree.constants import is_constant_type
from structio.tree.kinds import Keys, Kind
from structio.tree.registered import detached, optree_kind, pytree_kind

_HEAP_TYPE, _IMMUTABLE_TYPE, _NOT_INSTANTIABLE = 1 << 9, 1 << 8, 1 << 7
_NO_ATTRIBUTES: Mapping[str, Any] = types.MappingProxyType({})
#: Where an object keeps the wrappers of its decorated methods, which are no part of its contents.
METHOD_WRAPPERS = "_structio_methods"


class Contents(NamedTuple):
    """One level of a container, at one moment."""

    #: The constant that goes with the items, such as a deque's `maxlen`.
    meta: Any
    #: None if the items go by position.
    keys: Keys
    items: tuple[Any, ...]
    attributes: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """How to read and change the instances of one class, without running the class's own code."""

    cls: type
    kind: Kind
    has_dict: bool = False
    slots: Mapping[str, types.MemberDescriptorType] = dataclasses.field(default_factory=dict)

    @property
    def mutable(self) -> bool:
        return self.kind.mutable or self.has_dict

    def open(self, value: object) -> Contents:
        kind = self.kind
        if kind.split:
            meta, keys, items = kind.split(value)
            return Contents(detached(meta), keys, tuple(items), _NO_ATTRIBUTES)
        keys = tuple(kind.keys(value)) if kind.keys else None
        return Contents(kind.meta(value), keys, tuple(kind.items(value)), self.attributes(value))

    def attributes(self, value: object) -> Mapping[str, Any]:
        if not (self.has_dict or self.slots):
            return _NO_ATTRIBUTES
        found: dict[str, Any] = {}
        if self.has_dict:
            own = instance_dict(value)
            # A dict may serve as its own attributes, to give `d.key` for `d["key"]`.
            found = {"__dict__": None} if own is value else own.copy()
            found.pop(METHOD_WRAPPERS, None)
            if self.kind is kinds.USER_DICT:
                del found["data"]
        for name, slot in self.slots.items():
            try:
                found[name] = slot.__get__(value)
            except AttributeError:
                continue
        return found

    def set_attribute(self, value: object, name: str, child: object) -> None:
        if name in self.slots:
            self.slots[name].__set__(value, child)
        elif name == "__dict__":
            object.__setattr__(value, name, value)
        else:
            instance_dict(value)[name] = child

    def delete_attribute(self, value: object, name: str) -> None:
        if name in self.slots:
            self.slots[name].__delete__(value)
        else:
            del instance_dict(value)[name]


def instance_dict(value: object) -> dict[str, Any]:
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found


def _is_native(cls: type) -> bool:
    """Whether a class keeps state in C, where attributes do not reach."""
    if cls in kinds.BY_BASE or cls in (object, types.SimpleNamespace):
        return False
    flags = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NOT_INSTANTIABLE)
    own_new = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__module__ != "typing" and (flags != _HEAP_TYPE or own_new)


def attribute_form(cls: type, kind: Kind) -> Form:
    """Return the form that sees all of a class's Python attributes."""
    slots = {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    return Form(cls, kind, cls.__dictoffset__ != 0, slots)


@functools.lru_cache(maxsize=2048)
def own_form(cls: type) -> Form:
    """Return the form that a class has by itself, whatever is registered for it."""
    numpy = sys.modules.get("numpy")
    if issubclass(cls, torch.Tensor):
        return Form(cls, kinds.TENSOR)
    if numpy and issubclass(cls, numpy.ndarray):
        return Form(cls, kinds.ARRAY)
    native = any(map(_is_native, cls.__mro__))
    if native and issubclass(cls, tuple):
        return Form(cls, kinds.NATIVE_TUPLE)
    if is_constant_type(cls, native):
        return Form(cls, kinds.CONSTANT)
    # A copy of an object with a finaliser would release what the original still uses.
    if native or hasattr(cls, "__del__"):
        return Form(cls, kinds.SEALED)
    kind = next((kinds.BY_BASE[b] for b in cls.__mro__ if b in kinds.BY_BASE), kinds.OBJECT)
    return attribute_form(cls, kind)


@functools.lru_cache(maxsize=2048)
def registered_form(cls: type, kind: Kind) -> Form:
    """Return the form of a class that is handled as `kind`, with no regard to its attributes."""
    return Form(cls, kind)


def form_of(value: object, namespace: str = "") -> Form:
    """Return the form by which `value` is flattened, custom parsers aside."""
    cls: type = type(value)
    form = own_form(cls)
    if form.kind is kinds.TENSOR or form.kind is kinds.ARRAY:
        return form
    kind = optree_kind(cls, namespace) if namespace else None
    if not kind and form.kind in (kinds.OBJECT, kinds.SEALED) and not dataclasses.is_dataclass(cls):
        kind = optree_kind(cls, "") or pytree_kind(cls)
        if kind and _is_open_mapping(form, value):
            return form
    return registered_form(cls, kind) if kind else form


def _is_open_mapping(form: Form, value: object) -> bool:
    """Whether a registered class is a mapping that can be taken apart through its attributes.

    Models store into mappings, and a call can repeat that only by changing those attributes.
    """
    if form.kind is kinds.SEALED or not issubclass(form.cls, MutableMapping):
        return False
    classes: Iterable[type] = map(type, form.attributes(value).values())
    return all(own_form(cls).kind is not kinds.SEALED for cls in classes)


def named_form(cls: type, name: str, namespace: str = "") -> Form | None:
    """Return the form of `cls` whose kind has this name, if flattening could give it."""
    own = own_form(cls)
    if name == own.kind.name:
        return own
    possible = [optree_kind(cls, namespace), optree_kind(cls, ""), pytree_kind(cls), kinds.PARSED]
    if cls in weak.MAKERS:
        possible += [kinds.WEAK, kinds.SEALED]
    if own.kind is kinds.OBJECT or cls is list:  # A list of sealed objects is sealed whole.
        possible.append(kinds.SEALED)
    return next((registered_form(cls, k) for k in possible if k and k.name == name), None)


def readable_fields(value: object) -> dict[str, Any]:
    """Return the attributes and native properties of an object that cannot be copied."""
    cls = type(value)
    found = dict(attribute_form(cls, kinds.OBJECT).attributes(value))
    for base in filter(_is_native, cls.__mro__):
        for name, member in vars(base).items():
            if hasattr(member, "__set__") and not name.startswith("__"):
                found[name] = getattr(value, name, None)
    return found
