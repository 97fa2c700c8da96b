"""The line in which calls wait while one of them runs.

There is no thread of ours. The call at the front of the line runs, for itself and for any others,
and stays there until it is done. So a call that leaves, in whatever way, has only to wake the next.
"""

import collections
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from structio.runtime.variant import Variant


class Request:
    """One run of a variant that a caller waits for."""

    __slots__ = ("bell", "inputs", "is_done", "modes", "outputs", "thread", "ticket", "variant")

    def __init__(self, variant: Variant, inputs: Sequence[Tensor]) -> None:
        self.variant, self.inputs, self.thread = variant, inputs, threading.get_ident()
        #: What the thread that makes the run must have in common with the caller's.
        self.modes = (
            [torch.accelerator.current_stream(x.device) for x in inputs if not x.is_cpu],
            torch.is_inference_mode_enabled(),
        )
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_done = False
        self.outputs: Sequence[Tensor] | None = None
        #: What the calls at the front have found out about it.
        self.ticket: Any = None

    def finish(self, outputs: Sequence[Tensor] | None) -> None:
        """Give the caller its outputs or, with None, have it make the run itself."""
        self.outputs, self.is_done = outputs, True
        self.bell.put(None)


class Line:
    def __init__(self) -> None:
        #: By process, since a forked child has none of the threads that wait in its parent.
        self._lines = collections.defaultdict[int, list[Request]](list)

    def requests(self) -> list[Request]:
        return self._lines[os.getpid()]

    def wait(self, request: Request, lead: Callable[[list[Request]], None]) -> None:
        """Wait until a request is done. If it gets to the front first, call `lead` to finish it.

        `lead` is given all the requests that are not done, from the oldest on.
        """
        line = self.requests()
        try:
            try:
                line.append(request)
                while not request.is_done and line[0] is not request:
                    request.bell.get()
                if not request.is_done:
                    lead([each for each in line[:] if not each.is_done])
            finally:
                _leave(line, request)
        except BaseException:  # An interrupt may have cut that short.
            _leave(line, request)
            raise


def _leave(line: list[Request], request: Request) -> None:
    if request in line:
        line.remove(request)
    for first in line[:1]:
        first.bell.put(None)
