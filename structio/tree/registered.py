"""Classes that optree or torch has been told how to take apart.

Nothing is registered with optree before it is imported, so nothing here imports it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from structio.torch_private import pytree
from structio.tree.kinds import Keys, Kind

OPTREE, PYTREE = "optree node", "pytree node"


def optree_kind(cls: type, namespace: str) -> Kind | None:
    """Return the kind that `cls` has in an optree namespace. The global one is named ""."""
    optree = sys.modules.get("optree")
    found = optree and optree.register_pytree_node.get(cls, namespace=namespace)
    return _optree_kind(found) if found and found.namespace == namespace else None


def pytree_kind(cls: type) -> Kind | None:
    found = pytree.registration(cls)
    return _pytree_kind(cls, found.flatten_fn, found.unflatten_fn) if found else None


@functools.cache
def _optree_kind(registration: Any) -> Kind:
    def split(value: Any) -> tuple[Any, Keys, Any]:
        items, meta, *entries = registration.flatten_func(value)
        # In the global namespace, paths go by position whatever the entries are.
        named = registration.namespace and entries and entries[0] is not None
        return meta, tuple(entries[0]) if named else None, items

    def create(cls: type, meta: Any, items: Sequence[Any]) -> Any:
        return registration.unflatten_func(detached(meta), tuple(items))

    def entry(key: Any) -> Any:
        return registration.path_entry_type(key, registration.type, registration.kind)

    current = functools.partial(optree_kind, registration.type, registration.namespace)
    return Kind(OPTREE, split=split, create=create, current=current, entry=entry)


@functools.cache
def _pytree_kind(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> Kind:
    def split(value: Any) -> tuple[Any, Keys, Any]:
        items, meta = flatten(value)
        return meta, None, items

    def create(cls: type, meta: Any, items: Sequence[Any]) -> Any:
        return unflatten(list(items), detached(meta))

    return Kind(PYTREE, split=split, create=create, current=functools.partial(pytree_kind, cls))


def detached(meta: Any) -> Any:
    """Copy the built-in containers in metadata, which its object may share and change later."""
    cls = type(meta)
    if cls is tuple or cls is list:
        return cls(map(detached, meta))
    if cls is dict:
        return {key: detached(value) for key, value in meta.items()}
    return meta.copy() if cls is set else meta
