"""Weak references, by which a part of an object points back at its owner."""

import weakref
from collections.abc import Callable
from typing import Any

#: What makes each class of weak reference. Each returns the same object for the same target.
MAKERS: dict[type, Callable[[Any], Any]] = {
    weakref.ref: weakref.ref,
    weakref.ProxyType: weakref.proxy,
    weakref.CallableProxyType: weakref.proxy,
}
CLASSES = tuple(MAKERS)


def target_of(reference: Any) -> Any:
    """Return what a weak reference or a proxy points at, or None if that is gone."""
    if issubclass(type(reference), weakref.ref):
        return weakref.ref.__call__(reference)
    try:
        # A proxy has no way to ask, but the methods that it hands on are bound to the target.
        method = reference.__sizeof__
    except ReferenceError:
        return None
    return method.__self__ if hasattr(method, "__self__") else reference.mro()[0]


def is_plain(reference: Any, target: Any) -> bool:
    """Whether `refer` makes this very reference: it has no callback, and is of no subclass."""
    cls = type(reference)
    return cls in MAKERS and (target is None or MAKERS[cls](target) is reference)


def refer(cls: type, target: Any) -> Any:
    """Return a weak reference to `target`, or a dead one for None."""
    if target is None:
        target = (lambda: None) if cls is weakref.CallableProxyType else set()
    return MAKERS[cls](target)
