"""Leave the thread and the model as they were, wherever a trace is cut short.

A signal handler may raise between any two instructions, even inside a `finally` block or an
`__exit__`. So no context manager is trusted: the thread's state is noted first, and written back
in a way that can be repeated.
"""

import contextlib
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any, TypeVar

from structio.errors import TraceError
from structio.ops.hints import tracing
from structio.state.libraries import is_ours
from structio.torch_private.threads import restore_thread, thread_state
from structio.trace.python.collector import is_following, set_following

T = TypeVar("T")


def run_cleanly(work: Callable[[], T], undo: Callable[[], None]) -> T:
    """Return `work()`. If it raises, restore the thread and call `undo`, perhaps twice."""
    state, handled = thread_state(), sys.exc_info()[1]
    flags = tracing.active, tracing.try_body
    profiler: Any = sys.getprofile()
    following = is_following()

    def recover(error: BaseException) -> None:
        sys.setprofile(None)
        _release_guards(error, handled)
        restore_thread(state)
        tracing.active, tracing.try_body = flags
        set_following(following)
        undo()
        sys.setprofile(profiler if callable(profiler) else None)
        if not callable(profiler) and hasattr(profiler, "enable"):
            profiler.enable()  # cProfile installs itself from C.

    try:
        try:
            result = work()
            if changed := restore_thread(state):
                raise TraceError(
                    f"The model leaves {changed[0]} changed, which a program cannot do. "
                    "Change it in a `with` block, or before the call."
                )
        except BaseException as error:
            recover(error)
            raise
    except BaseException as error:
        # The first recovery may be the very thing that was interrupted.
        recover(error)
        raise
    return result


def _release_guards(error: BaseException | None, handled: BaseException | None) -> None:
    """Finish the context managers that a traceback holds half open.

    Left alone, they would write back their stale state whenever the exception is dropped.
    """
    seen = {id(handled), id(None)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        # A hook that raises as a function returns is given its frame, which the traceback omits.
        given = frames[-1].f_locals.values() if frames else ()
        frames += [value for value in given if type(value) is types.FrameType]
        for frame in reversed(frames):
            module = str(frame.f_globals.get("__name__"))
            manages = frame.f_code.co_name in ("__enter__", "__exit__")
            if manages or module == "contextlib" or is_ours(module):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        error = error.__context__
