"""What is known of each element of a value, and one operation as the rules see it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.torch_private.operators import named_arguments

#: The element is padding, or depends on padding.
DIRTY = 1
#: The element depends on the caller's values, so its value here says nothing of other calls.
FREE = 2
#: A score this far down counts as masked out: its exponential is 0 beside any ordinary score's.
MASKED = -1e4

#: For each size that is padded to, the size of the call.
Limits = Mapping[int, int]
_CLEAN = torch.zeros((), dtype=torch.uint8)


class Marked(NamedTuple):
    """A value, with a sum of `DIRTY` and `FREE` for each element. None stands for all zeros."""

    value: Any
    marks: Tensor | None = None

    @property
    def codes(self) -> Tensor:
        if not isinstance(self.value, Tensor):
            return _CLEAN if self.marks is None else self.marks
        marks = _CLEAN.to(self.value.device) if self.marks is None else self.marks
        return marks.expand(self.value.shape)

    @property
    def dirty(self) -> Tensor:
        return (self.codes & DIRTY).bool()

    @property
    def free(self) -> Tensor:
        return self.codes >= FREE

    def always(self, test: Callable[[Any], Any]) -> Tensor:
        """Return the elements that pass `test` whatever values the caller gives."""
        passed: Tensor = ~self.free & test(self.value)
        return passed


def coded(dirty: Tensor, free: Tensor) -> Tensor:
    return dirty.to(torch.uint8) | free.to(torch.uint8) * FREE


class Guard(NamedTuple):
    """Something that the rules took for granted about a value, and that a call can break."""

    node: fx.Node
    #: Takes the node's value in one call.
    broken: Callable[[Marked, Limits], Any]


@dataclasses.dataclass
class Operation:
    node: fx.Node
    #: The node's arguments, with a `Marked` for each node among them.
    args: Any
    kwargs: Any
    operands: list[Marked]
    result: Any
    limits: Limits
    guard: Callable[[Guard], None]
    #: Set by a rule if padding can decide how many results there are.
    counts_padding: bool = False

    @property
    def op(self) -> Any:
        return self.node.target

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs)

    def source(self, parameter: str) -> Any:
        """Return the node that gives an argument."""
        return named_arguments(self.op, self.node.args, self.node.kwargs)[parameter]

    def each(self, marks: Callable[[Any], Tensor]) -> Any:
        """Mark each of the operation's results."""
        many = isinstance(self.result, tuple | list)
        return [marks(part) for part in self.result] if many else marks(self.result)


def name_of(node: fx.Node) -> str:
    """Return an operator's name without its overload's."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def as_marked(argument: Any) -> Marked:
    return argument if isinstance(argument, Marked) else Marked(argument)


def unwrap(argument: Any, value: Callable[[Marked], Any] = lambda operand: operand.value) -> Any:
    """Replace each `Marked` in an argument."""
    if isinstance(argument, Marked):
        return value(argument)
    if isinstance(argument, dict):
        return {key: unwrap(item, value) for key, item in argument.items()}
    if isinstance(argument, tuple | list):
        return [unwrap(item, value) for item in argument]
    return argument
