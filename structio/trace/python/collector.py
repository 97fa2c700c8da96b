"""Tell when the garbage collector runs, since its finalisers are not the model's code.

That takes callbacks, which belong to the whole process, so they are installed while any thread
traces. `enter_for_all_traces` makes other changes to the process for the same span.
"""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator

from structio.locks import new_lock, undone_in_a_child

#: While a call is compiled, the collector waits for this many new objects. Python's own is 700 to
#: 2,000, at which it goes through every object of the process several times for a large model.
_RARE_THRESHOLD = 100_003


class _CollectorState(threading.local):
    running = False


#: Kept up to date for each thread inside `following_the_collector`.
collector = _CollectorState()
_lock = new_lock()
#: The threads that are inside it.
_followers: set[int] = set()
#: What is undone when the last of them leaves.
_kept = contextlib.ExitStack()


def _callback(phase: str, running: bool) -> Callable[[str, object], object]:
    """Return a callback that sets `collector.running` in one phase, and runs no Python code.

    A signal that comes during a collection is handled in the next Python code to run. If that were
    a callback, the collector would swallow the `KeyboardInterrupt`.
    """
    # `getattr(flag, phase, info)` finds the property, which stores the flag: an int, 0 or 1.
    store = property(functools.partial(setattr, collector, "running"))
    return functools.partial(getattr, type("Flag", (int,), {phase: store})(running))


_first, _last = _callback("start", True), _callback("stop", False)


def is_following() -> bool:
    return threading.get_ident() in _followers


def set_following(following: bool) -> None:
    """Start or stop following the collector in this thread. An interrupted call can be repeated.

    All threads share one pair of callbacks, so that the list does not shift during a collection.
    """
    with _lock:
        if following:
            _followers.add(threading.get_ident())
        else:
            _followers.discard(threading.get_ident())
        others = [callback for callback in gc.callbacks if callback not in (_first, _last)]
        if not _followers:
            gc.callbacks[:] = others
            _kept.close()
        elif _first not in gc.callbacks:
            gc.callbacks[:] = [_first, *others, _last]
    collector.running = False


def enter_for_all_traces(enter: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Enter a context that changes the whole process, and leave it when the last trace ends.

    If each thread left its own, the later of two would write back what the earlier had set.
    """
    with _lock:
        _kept.enter_context(enter())


def _forget_other_threads() -> None:
    following = is_following()
    _followers.clear()
    set_following(following)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


@contextlib.contextmanager
def following_the_collector() -> Iterator[None]:
    outer = is_following()
    set_following(True)
    try:
        yield
    finally:
        set_following(outer)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the collector's threshold during the block. One that is set meanwhile stays."""
    before = gc.get_threshold()[0]

    def restore() -> None:
        if gc.get_threshold()[0] == _RARE_THRESHOLD and before != _RARE_THRESHOLD:
            gc.set_threshold(before)

    try:
        with undone_in_a_child(restore):
            if 0 < before < _RARE_THRESHOLD:
                gc.set_threshold(_RARE_THRESHOLD)
            yield
            restore()
    finally:  # The first may be the very thing that was interrupted.
        restore()
