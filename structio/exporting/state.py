"""Match what a call stores in its model with what was there before."""

from collections.abc import Iterator
from typing import Any

import torch

from structio.errors import ArchiveError, SignatureError
from structio.state.places import Place
from structio.trace.result import Trace
from structio.tree.edits import Edit
from structio.tree.flatten import take_apart
from structio.tree.structure import Arguments

_ABSENT = object()


def replaced_tensors(trace: Trace) -> Iterator[tuple[int, torch.Tensor, str]]:
    """Yield each node of the result that replaces a tensor of the model, that, and its name.

    A file runs one program again and again, so a call must leave the model as it found it, but for
    the values in its tensors.
    """
    result = trace.result
    for (place, edit), stored in zip(trace.edits, [*result.children(0)][1:], strict=True):
        if not isinstance(place, Place):
            continue
        values = list(result.children(stored))
        for (path, old), index in zip(_slots(place, edit, len(values)), values, strict=True):
            name = path.removeprefix("model").removeprefix(".")
            try:
                before = take_apart(Arguments({name: old}))
            except SignatureError:
                raise _unsettled(path) from None
            if before.structure.node_keys[1:] != result.node_keys[index : result.ends[index]]:
                raise _unsettled(path)
            for leaf, tensor in zip(before.structure.leaves, before.tensors, strict=True):
                yield index + leaf - 1, tensor, before.structure.node_paths[leaf]


def _slots(place: Place, edit: Edit, count: int) -> list[tuple[str, Any]]:
    """Return the path at which an edit stores each value, and what is there now."""
    now = place.form.open(place.obj)
    positions = {key: position for position, key in enumerate(now.keys or ())}
    steps: list[Any] = [*(positions.get(key) for key in edit.set_keys), *edit.set_names]
    steps += range(len(now.items)) if edit.cleared else ()
    if edit.removed_keys or edit.removed_names or None in steps or len(steps) != count:
        raise _unsettled(place.path)
    held: dict[Any, Any] = dict([*enumerate(now.items), *now.attributes.items()])
    return [(place.path_to(step), held.get(step, _ABSENT)) for step in steps]


def _unsettled(path: str) -> ArchiveError:
    return ArchiveError(
        f"The call changes {path} in more than the values of its tensors, which a file cannot do. "
        "If only the first call does, call the model once before you export it. Otherwise keep "
        "that state in tensors of a fixed shape, or pass it as an argument."
    )
