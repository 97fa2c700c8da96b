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
_followers = 0


def _first(phase: str, info: object) -> None:
    collector.running = True


def _last(phase: str, info: object) -> None:
    collector.running = phase == "start"


@contextlib.contextmanager
def following_the_collector() -> Iterator[None]:
    """All traces share one pair of callbacks, so that the list never shifts under one of them."""
    global _followers
    with _lock:
        if not _followers:
            gc.callbacks[:] = [_first, *gc.callbacks, _last]
        _followers += 1
    collector.running = False
    try:
        yield
    finally:
        with _lock:
            _followers -= 1
            if not _followers:
                gc.callbacks.remove(_first)
                gc.callbacks.remove(_last)
