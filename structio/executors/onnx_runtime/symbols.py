"""From a program's sizes and number nodes to the translation's `Number`s."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Number, Numeric
from structio.executors.onnx_runtime.values import Shape, read_number, shape_of
from structio.program.sizes import READ_NUMBER, READ_SIZE, Size

#: The number nodes whose own function would not do with a `Number`.
_FUNCTIONS: dict[object, Callable[..., Numeric]] = {
    READ_SIZE: lambda x, dim: shape_of(x)[dim],
    READ_NUMBER: read_number,
    operator.eq: numbers.equal,
    operator.ne: lambda a, b: numbers.negation(numbers.equal(a, b)),
    torch.sym_max: numbers.larger,
    torch.sym_min: numbers.smaller,
    torch.sym_float: lambda number: numbers.converted(number, float),
}


class Symbols:
    """What each of the program's `Size`s is in the graph, as far as that is known."""

    def __init__(self) -> None:
        self._known: dict[str, Numeric] = {}

    def find(self, size: Any) -> Numeric | None:
        if not isinstance(size, Size):
            return size
        if size.name not in self._known and all(name in self._known for name in size.symbols):
            return math.prod((self._known[name] for name in size.symbols), start=size.scale)
        return self._known.get(size.name)

    def resolve(self, shape: Sequence[Any]) -> tuple[Numeric, ...]:
        return tuple(map(self.find, shape))

    def learn(self, shape: Sequence[Any], found: Shape) -> None:
        for size, number in zip(shape, found, strict=True):
            if isinstance(size, Size) and self.find(size) is None:
                self._known[size.name] = number

    def compute(self, target: Any, args: Sequence[Any], example: object) -> Numeric:
        """Translate a number node. One that is a size already known takes no arithmetic."""
        number = _FUNCTIONS.get(target, target)(*args)
        self.learn([example], [number])
        return self.find(example) if isinstance(example, Size) else number


def best_of(wanted: Numeric | None, found: Numeric) -> Numeric:
    """Of two accounts of one size, return the one that says more."""
    if isinstance(wanted, Number) and isinstance(found, Number):
        wanted.least = max(wanted.least, found.least)
        return wanted
    return wanted if isinstance(wanted, int) else found
