"""Have what a signal handler raises, such as `KeyboardInterrupt` or a timeout, reach the caller.

A handler runs between any two instructions of the main thread. Its exception is lost if that is in
a finaliser, in C code that clears errors, or under an `except` that was meant for something else.
So while structio traces or compiles, each handler is wrapped to note what it raises. If that
is lost, or is put off until an import has ended, `raise_if_interrupted` raises it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 30 times as long to list handlers.
import contextlib
import ctypes
import functools
import itertools
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from structio.torch_private.dispatch import unobserved
from structio.torch_private.threads import restore_thread, thread_state

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, types.FrameType | None], object]

_SIGNALS = sorted(map(int, signal.valid_signals()))
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None
#: A buffer that is larger than the `struct sigaction` of any system.
_Action = ctypes.c_uint64 * 64


class _Interrupted(BaseException):
    """Stands for a handler's `Exception` on the way out, so that no `except Exception` takes it."""


class _InterruptState(threading.local):
    #: The outermost call of an `interruptible` function, while this thread is inside one.
    guard: types.FrameType | None = None
    #: Whether a handler has run there, and what the latest one to raise has raised.
    handled = False
    error: BaseException | None = None


_state = _InterruptState()


class _NotingHandler:
    """Wraps a signal handler, and notes that it has run and what it has raised."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: types.FrameType | None) -> object:
        if not _state.guard:
            return self.handler(number, frame)
        _state.handled = True
        # A trace must not take what the handler does for the model's work.
        observer = sys.getprofile()
        try:
            if callable(observer):
                sys.setprofile(None)
            with unobserved():
                return self.handler(number, frame)
        except BaseException as error:
            is_first, _state.error = _state.error is None, error
            if is_first and _is_importing(frame):
                return None  # A package that is half imported could never be imported again.
            raise_if_interrupted()
            raise
        finally:
            if callable(observer):
                sys.setprofile(observer)


def _is_importing(frame: types.FrameType | None) -> bool:
    """Whether an import that began inside the `interruptible` function is in progress."""
    while frame is not None and frame is not _state.guard:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _handlers() -> dict[int, Handler]:
    """Return the handlers that are written in Python. This avoids a loop in Python, for speed."""
    installed = list(map(_signal.getsignal, _SIGNALS))
    pairs = zip(_SIGNALS, installed, strict=True)
    return dict(itertools.compress(pairs, map(callable, installed)))


def _install(number: int, handler: Handler) -> None:
    """Set Python's handler, and keep the system's, which a library in C may have changed."""
    action = _Action()
    if _sigaction:
        _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        if _sigaction:
            _sigaction(number, action, None)


def _wrap_handlers() -> None:
    for number, handler in _handlers().items():
        if not isinstance(handler, _NotingHandler):
            _install(number, _NotingHandler(handler))


def _unwrap_handlers() -> None:
    for number, handler in _handlers().items():
        if isinstance(handler, _NotingHandler):
            _install(number, handler.handler)


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function raise what a handler raised inside it, even if something swallowed that.

    The thread's settings in torch are then put back, since the handler may have cut short the code
    that would have done so.
    """

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        if _state.guard or threading.current_thread() is not threading.main_thread():
            result = function(*args, **kwargs)
            raise_if_interrupted()
            return result
        before, earlier = thread_state(), sys.exc_info()[1]
        _state.handled, _state.error = False, None
        try:
            try:
                _state.guard = sys._getframe()
                _wrap_handlers()
                result = function(*args, **kwargs)
            finally:
                _state.guard = None
                _unwrap_handlers()
        except BaseException as caught:
            # The first attempt at this may be the very thing that was interrupted.
            _state.guard = None
            _unwrap_handlers()
            if _state.error is None:
                raise
            finish_contexts(caught, earlier)
        if _state.error is None:
            return result
        try:
            restore_thread(before)
            raise _state.error
        finally:
            _state.error = None

    return guarded


def raise_if_interrupted() -> None:
    """Raise again if a handler's exception has been swallowed, so that long work stops soon."""
    if _state.guard and (error := _state.error) is not None:
        if isinstance(error, Exception):
            raise _Interrupted(repr(error))
        raise error


def handler_has_run() -> bool:
    """Whether a handler has run since the outermost `interruptible` function began."""
    return _state.guard is not None and _state.handled


def is_interrupt(error: BaseException) -> bool:
    """Tell from its traceback whether a handler raised this, where `interruptible` is too slow."""
    codes = [getattr(handler, "__code__", None) for handler in _handlers().values()]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code in codes or _is_given_a_signal(frame) for frame in frames)


@contextlib.contextmanager
def unless_it_fails() -> Iterator[None]:
    """Leave the block quietly if it raises an `Exception`, unless a signal handler raised that."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error):
            raise


def _is_given_a_signal(frame: types.FrameType) -> bool:
    """Whether a frame holds an integer and then a frame, which are the arguments of a handler.

    This finds a handler that is no plain function, or that removed itself before it raised.
    """
    values: list[object] = []
    for held in frame.f_locals.values():
        values += held if type(held) is tuple else [held]
    return (int, types.FrameType) in itertools.pairwise(map(type, values))


def finish_contexts(error: BaseException | None, earlier: BaseException | None) -> None:
    """Finish the context managers that a traceback holds half open, back to an `earlier` error.

    Left alone, they would write back their stale state whenever the exception is dropped.
    """
    seen = {id(earlier), id(None)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        # A hook that raises as a function returns is given its frame, which the traceback omits.
        given = frames[-1].f_locals.values() if frames else ()
        frames += [value for value in given if type(value) is types.FrameType]
        for frame in reversed(frames):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            manages = frame.f_code.co_name in ("__enter__", "__exit__")
            if manages or package in ("contextlib", "structio"):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        error = error.__context__
