"""Tensors that the model turns into text. Printing one is no read; any other use is."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch

from structio.program import Origin
from structio.state.libraries import is_library
from structio.trace.python.flow import Flow, Value

_SPELLINGS = ("__repr__", "__format__")


class Texts:
    def __init__(self, flow: Flow) -> None:
        #: While the model prints or logs, the values that it has handed over for that.
        self.printing: list[Value] | None = None
        self._flow = flow
        self._made: list[tuple[Value, torch.Tensor, Origin]] = []

    def add(self, tensor: torch.Tensor, origin: Origin) -> None:
        """From inside a tensor's `__repr__` or `__format__`, follow the text that it returns."""
        value = self._flow.new()
        self._made.append((value, tensor, origin))
        if self.printing is not None:
            self.printing.append(value)
        elif (frame := _speller()) is None:
            value.read = True
        else:
            self._flow.returned(value, frame)

    def used(self) -> Iterator[tuple[torch.Tensor, Origin]]:
        return ((tensor, origin) for value, tensor, origin in self._made if value.read)


def _speller() -> FrameType | None:
    """Return the outermost of torch's frames that are spelling the tensor."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(module := str(frame.f_globals.get("__name__"))):
        if frame.f_code.co_name in _SPELLINGS and module.startswith("torch."):
            found = frame
        elif found is not None and not module.startswith(("torch.", "structio.")):
            break
        frame = frame.f_back
    return found
