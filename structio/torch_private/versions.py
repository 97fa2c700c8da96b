"""A number that grows whenever a dict changes, which is the quick test of a model's state."""

import gc
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version


def class_dict(cls: type) -> dict[str, Any]:
    """Return the dict behind a class's read-only `__dict__`."""
    found: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return found


def _misses_attribute_stores() -> bool:
    """Python 3.13.0 stores attributes inside the object, and does not tell the dict's watchers."""
    probe: Any = type("Probe", (), {})()
    before = dict_version(vars(probe))
    probe.attribute = 1
    return dict_version(vars(probe)) == before


_MISSES_STORES = _misses_attribute_stores()


def watchable(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """Return an object's `__dict__`, in a form whose version follows its attributes."""
    # A key that is no string moves the values out of the object for good. The collector then
    # finds the keys as well as the values, which shows that it has been done.
    if _MISSES_STORES and len(gc.get_referents(attributes)) < max(2 * len(attributes), 1):
        attributes[None] = None
        del attributes[None]
    return attributes
