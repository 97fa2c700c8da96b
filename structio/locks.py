"""Locks that a forked child can use.

A child has only the thread that forked, so work that another thread had begun would stay half done
there, with the mutexes of C libraries held. A fork therefore waits until no call is in flight and
it holds every lock, as it does for those of `logging`. It gives up after `FORK_WAIT` seconds, since
another thread may be waiting for the very one that forks. The child then finds those locks free,
and undoes what `undone_in_a_child` was told of.
"""

import contextlib
import functools
import gc
import os
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

FORK_WAIT = 10.0
#: After so many seconds of waiting for one lock, a fork releases the others, since the thread that
#: holds that one may need them.
_LOCK_TIMEOUT = 0.05
_POLL_SECONDS = 0.001

_registry_lock = threading.RLock()
_registry = weakref.WeakSet([_registry_lock])
#: The threads that are about to fork, each with the locks that it has taken for that.
forks: dict[int, list[threading.RLock]] = {}
#: The code of the functions that a fork waits for.
_awaited_code: set[types.CodeType] = set()
#: For each piece of work in progress, its thread and what undoes it.
_undos: dict[object, tuple[int, Callable[[], object]]] = {}


def new_lock() -> threading.RLock:
    """Return a re-entrant lock that a fork waits for, and that a child finds free."""
    lock = threading.RLock()
    with _registry_lock:
        _registry.add(lock)
    return lock


class cached_property(functools.cached_property[T]):
    """A `functools.cached_property` whose lock, used before Python 3.12, is safe in a fork."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = new_lock()


def finished_before_forks(function: Callable[P, T]) -> Callable[P, T]:
    """Make a fork wait until no other thread is inside a function, without the cost of a lock.

    The fork looks for the function on the threads' stacks. So that new calls do not keep it waiting
    for ever, the function must begin with `while forks and wait_for_fork(): pass`.
    """
    _awaited_code.add(function.__code__)
    return function


def wait_for_fork() -> bool:
    """Sleep for a moment. Return False instead if it is this thread that forks."""
    if threading.get_ident() in forks:
        return False
    time.sleep(_POLL_SECONDS)
    return True


@contextlib.contextmanager
def undone_in_a_child(undo: Callable[[], object]) -> Iterator[None]:
    """If another thread forks during the block, have its child call `undo`."""
    key = object()
    try:
        _undos[key] = threading.get_ident(), undo
        yield
    finally:
        _undos.pop(key, None)


def _take_all() -> None:
    """Before a fork, wait for the calls in flight, and then take every lock."""
    # A child of `subprocess` never calls a wrapper. Nor does one that an executor starts while this
    # thread holds a lock. Waiting would only hold up the threads that need those children.
    caller = sys._getframe().f_back
    if (caller and caller.f_globals.get("__name__") == "subprocess") or _holds_a_lock():
        return
    taken = forks[threading.get_ident()] = []
    deadline = time.monotonic() + FORK_WAIT
    while _is_call_in_flight() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    while (busy := _take_until_busy(taken)) is not None:
        _release(taken)
        left = deadline - time.monotonic()
        if left <= 0 or not busy.acquire(timeout=left):
            break
        taken.append(busy)


def _holds_a_lock() -> bool:
    with _registry_lock:
        others = [lock for lock in _registry if lock is not _registry_lock]
    return any(lock._is_owned() for lock in others)  # type: ignore[attr-defined]


def thread_frames() -> dict[int, types.FrameType]:
    """Return each thread's innermost frame."""
    if not gc.isenabled():
        return sys._current_frames()
    try:
        gc.disable()  # In Python 3.11, a collection inside this call can deadlock.
        return sys._current_frames()
    finally:
        gc.enable()


def _is_call_in_flight() -> bool:
    return any(
        frame.f_code in _awaited_code
        for thread, top in thread_frames().items()
        if thread not in forks and top.f_code is not wait_for_fork.__code__
        for frame, _ in traceback.walk_stack(top)
    )


def _take_until_busy(taken: list[threading.RLock]) -> "threading.RLock | None":
    """Take the locks one by one. Return the first that another thread keeps holding."""
    # This one comes first, so that no lock is made meanwhile.
    _registry_lock.acquire()
    taken.append(_registry_lock)
    for lock in list(_registry):
        if not lock.acquire(timeout=_LOCK_TIMEOUT):
            return lock
        taken.append(lock)
    return None


def _release(taken: list[threading.RLock]) -> None:
    while taken:
        taken.pop().release()


def _resume_parent() -> None:
    _release(forks.pop(threading.get_ident(), []))


def _resume_child() -> None:
    _resume_parent()
    forks.clear()
    for lock in list(_registry):
        if not lock._is_owned():  # type: ignore[attr-defined]
            lock._at_fork_reinit()  # type: ignore[attr-defined]
    for key, (thread, undo) in reversed(list(_undos.items())):
        if thread != threading.get_ident():
            del _undos[key]
            undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_all, after_in_parent=_resume_parent, after_in_child=_resume_child
    )
