"""torch's registry of container types."""

from typing import Any

from torch.utils import _pytree


def registration(cls: type) -> Any:
    """Return the entry, with `flatten_fn` and `unflatten_fn`, or None if there is none."""
    return _pytree.SUPPORTED_NODES.get(cls)
