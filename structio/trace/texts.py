"""Tensors that the model turns into text. Printing one is no read; any other use is."""

from collections.abc import Iterator, Sequence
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

    def printing(self, origin: Origin) -> None:
        """Note that the model prints, logs or warns at `origin`."""
        waiting, self.unprinted = self.unprinted, []
        for text in waiting:
            near = (
                text.origin.file == origin.file and abs(text.origin.line - origin.line) <= _NEARBY
            )
            (self._printed if near else self.unprinted).append(text)

    def used(self, returned: Sequence[str]) -> Iterator[_Text]:
        yield from self.unprinted
        yield from (t for t in self._printed if any(t.text in string for string in returned))
