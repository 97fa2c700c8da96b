"""Whether the garbage collector is running: its finalisers and callbacks are not the model."""

import contextlib
import gc
import threading
from collections.abc import Iterator


class _Collector(threading.local):
    running = False


#: Kept up to date for each thread inside `following_the_collector`.
collector = _Collector()
_lock = threading.Lock()
#: The threads that are inside it.
_followers: set[int] = set()


def _first(phase: str, info: object) -> None:
    collector.running = True


def _last(phase: str, info: object) -> None:
    collector.running = phase == "start"


def is_following() -> bool:
    return threading.get_ident() in _followers


def set_following(following: bool) -> None:
    """All traces share one pair of callbacks, so that the list never shifts under one of them.

    A call that was interrupted is made good by the next.
    """
    with _lock:
        (_followers.add if following else _followers.discard)(threading.get_ident())
        others = [callback for callback in gc.callbacks if callback not in (_first, _last)]
        if not _followers:
            gc.callbacks[:] = others
        elif _first not in gc.callbacks:
            gc.callbacks[:] = [_first, *others, _last]
    collector.running = False


@contextlib.contextmanager
def following_the_collector() -> Iterator[None]:
    outer = is_following()
    set_following(True)
    try:
        yield
    finally:
        set_following(outer)
