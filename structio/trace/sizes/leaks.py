"""Find out whether a stand-in for a number has misled the model, or would outlive its trace.

In either case the model is traced again on plain numbers, and the trace has fixed sizes.
"""

import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from structio.program import Origin
from structio.state.libraries import is_library
from structio.state.places import Place
from structio.state.readers import CACHED_FUNCTION, objects_near
from structio.trace.python.spelling import WatchedDict, WatchedTuple
from structio.trace.record.tape import example
from structio.trace.sizes.numbers import SYMBOLIC, is_varying, node_of
from structio.tree.constants import EXACT, same_constant


class NeedsNumbers(Exception):
    """The model has to be traced on plain numbers, because of the code at `origin`."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin


def origin_of_failure(error: Exception) -> Origin:
    """Return the last line of the user's code through which an exception passed."""
    if isinstance(error, NeedsNumbers):
        return error.origin
    lines = [
        Origin("", frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__"))
    ]
    return lines[-1] if lines else Origin()


def switches_modes_off(codes: Iterable[CodeType]) -> Origin | None:
    """Find code that turns function modes off, and so may read sizes unseen."""
    found = (code for code in codes if "DisableTorchFunction" in code.co_names)
    return next((Origin("", code.co_filename, code.co_firstlineno) for code in found), None)


def items_in(values: Iterable[Any]) -> list[object]:
    """List what some arguments hold, looking inside the built-in containers."""
    found: list[object] = []
    for value in values:
        cls = type(value)
        if cls is tuple or cls is list or cls is torch.Size or cls is WatchedTuple:
            found += items_in(value)
        elif cls is dict or cls is WatchedDict:
            found += items_in(value.values())
        elif cls is slice:
            found += items_in((value.start, value.stop, value.step))
        else:
            found.append(value)
    return found


def numbers_in(values: Iterable[object]) -> Iterator[object]:
    """Yield the numbers and texts among some arguments, as they are in the traced call."""
    for item in items_in(values):
        if type(item) in (int, float, bool, str):
            yield item
        elif is_varying(item):
            yield example(node_of(item).number)


def same_values(a: Sequence[object], b: Sequence[object]) -> bool:
    """Whether two runs of a model made the same calls and gave the same values."""

    def same(x: object, y: object) -> bool:
        if type(x) is tuple and type(y) is tuple:
            # A call of torch. Its function may be a new object each time, so `==` compares it.
            return x[0] == y[0] and same_constant(x[1:], y[1:])
        if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
            return same_constant(x, y)
        alike = (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
        return alike and (x.is_meta or bool(((x == y) | ((x != x) & (y != y))).all()))

    return len(a) == len(b) and all(map(same, a, b))


def hides_symbol(holders: Iterable[object], skipped: Collection[int]) -> bool:
    """Whether a key, a slice, a closure or the like holds a stand-in, which cannot be replaced."""
    unusual = (holder for holder in holders if type(holder) not in EXACT)
    return any([*objects_near(holder, SYMBOLIC, skipped)] for holder in unusual)


def purge_caches(places: Iterable[Place], spared: Collection[CodeType]) -> bool:
    """Empty each `lru_cache` that has kept a stand-in. Return whether there was one.

    A function whose code is in `spared` keeps its entries. Their keys also hold a tensor of this
    trace, so no later call can find them.
    """
    tainted = [
        place.obj
        for place in places
        if place.form.cls is CACHED_FUNCTION
        and getattr(place.obj.__wrapped__, "__code__", None) not in spared
        and hides_symbol(place.form.open(place.obj).attributes.values(), ())
    ]
    for cache in tainted:
        cache.cache_clear()
    return bool(tainted)
