"""Tensors and sizes that the model turns into text. Printing one is no read; any other use is."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from structio.program import Origin
from structio.state.libraries import is_library
from structio.trace.python.flow import Flow, Value

_SPELLINGS = ("__repr__", "__str__", "__format__")


class Texts:
    def __init__(self, flow: Flow) -> None:
        #: While the model prints or logs, the values that it has handed over for that.
        self.printing: list[Value] | None = None
        self._flow = flow
        self._made: list[tuple[Value, Any, Origin]] = []

    def add(self, subject: Any, origin: Origin) -> None:
        """From inside a subject's `__repr__` or `__format__`, follow the text that it returns."""
        value = self._flow.new()
        self._made.append((value, subject, origin))
        if self.printing is not None:
            self.printing.append(value)
        elif (frame := _speller()) is None:
            value.read = True
        else:
            self._flow.returned(value, frame)

    def used(self) -> Iterator[tuple[Any, Origin]]:
        return ((subject, origin) for value, subject, origin in self._made if value.read)


def _speller() -> FrameType | None:
    """Return the outermost of the frames that are spelling the subject."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(module := str(frame.f_globals.get("__name__"))):
        if frame.f_code.co_name in _SPELLINGS and module.startswith(("torch.", "structio.")):
            found = frame
        elif found is not None and not module.startswith(("torch.", "structio.")):
            break
        frame = frame.f_back
    return found
