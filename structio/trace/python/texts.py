"""Tensors that the model turns into text. Printing one is no read; any other use is."""

import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import torch

from structio.program import Origin

#: How many lines may lie between making a text and printing it.
_NEARBY = 5


class _Text(NamedTuple):
    text: str
    tensor: torch.Tensor
    origin: Origin


class Texts:
    def __init__(self) -> None:
        self.unprinted: list[_Text] = []
        self._printed: list[_Text] = []

    def add(self, text: str, tensor: torch.Tensor, origin: Origin) -> None:
        self.unprinted.append(_Text(text, tensor, origin))

    def printing(self, frame: FrameType) -> None:
        """Note that `frame` prints, logs or warns, for itself or for a caller."""
        lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)]
        waiting, self.unprinted = self.unprinted, []
        for text in waiting:
            _, file, made = text.origin
            near = any(name == file and abs(line - made) <= _NEARBY for name, line in lines)
            (self._printed if near else self.unprinted).append(text)

    def used(self, returned: Sequence[str]) -> Iterator[_Text]:
        yield from self.unprinted
        yield from (t for t in self._printed if any(t.text in string for string in returned))
