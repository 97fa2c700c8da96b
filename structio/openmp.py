"""End the workers that OpenMP keeps for a thread. They start again when it next needs them.

Each thread that has run a parallel kernel keeps a *team* of workers until it exits, and only that
thread can end them sooner.
"""

import contextvars
import ctypes
import functools
import operator
import os
import signal
import sys
import threading
import time
from typing import Any

from structio.locks import thread_frames

#: Set where callers take turns already, so that a long run holds up nobody who would not wait.
taking_turns = contextvars.ContextVar("taking_turns", default=False)
#: `omp_pause_soft`, which keeps OpenMP's settings.
_PAUSE = 1
#: The main thread may start a team again at any time, so it is asked to end it this often.
_REQUEST_SECONDS = 0.1
#: Holds a request to the main thread, which carries it out by clearing the set.
_asked: set["_Request"] = set()
_next_request = 0.0


@functools.cache
def _pause() -> Any:
    posix = os.name == "posix"
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if posix else None


def can_end_teams() -> bool:
    return _pause() is not None


def end_team() -> None:
    """End this thread's team, if it has one."""
    _pause()(_PAUSE)


@functools.cache
def end_team_at_forks() -> None:
    """From now on, have a thread end its team before it forks.

    With GNU OpenMP a child waits for ever for its parent's workers. A wrapper may have started
    those for a model so small that eager would not have.
    """
    if can_end_teams():
        os.register_at_fork(before=functools.partial(_pause(), _PAUSE))


class _Request:
    """Ends the team of the thread that drops it, with no Python code and whatever OpenMP answers.

    OpenMP refuses inside a parallel region, and LLVM's also if it is paused already. From a pending
    call, Python would raise such an answer in the main thread as a `SystemError`.
    """

    __del__ = property(operator.attrgetter("_end"))

    def __init__(self) -> None:
        self._end = functools.partial(_pause(), _PAUSE)


def end_main_threads_team() -> None:
    """Have the main thread end its team before it runs more Python. This is for Linux.

    Only C functions run there, so no debugger, trace or interrupt meets code of ours.
    """
    global _next_request
    if (now := time.monotonic()) < _next_request:
        return
    _next_request, python = now + _REQUEST_SECONDS, ctypes.pythonapi
    if not _asked:
        _asked.add(_Request())
        if python.Py_AddPendingCall(python.PySet_Clear, ctypes.py_object(_asked)):
            _asked.clear()  # The queue is full.
    frame = thread_frames().get(main := threading.main_thread().ident or 0)
    if frame is not None and frame.f_globals is vars(threading):
        _wake(main)


def _wake(main: int) -> None:
    """Interrupt the main thread's wait for a lock. Python makes the pending calls, and waits on.

    The signal is one that is ignored by default. It gets a handler that does nothing, unless the
    process has a use for it.
    """
    python, address = ctypes.pythonapi, ctypes.c_void_p
    nothing = ctypes.cast(ctypes.CDLL(None).getpid, address)
    handler_of = ctypes.PYFUNCTYPE(address, ctypes.c_int)(("PyOS_getsig", python))
    if sys.platform == "linux" and handler_of(signal.SIGURG) in (None, nothing.value):
        python.PyOS_setsig(signal.SIGURG.value, nothing)
        signal.pthread_kill(main, signal.SIGURG)
