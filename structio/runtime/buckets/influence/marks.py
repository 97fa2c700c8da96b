"""The marks on each element of a value, and one operation as the rules for marks see it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program.dependence import name_of
from structio.torch_private.operators import Operator, named_arguments

#: The element is padding, or depends on padding.
DIRTY = 1
#: The element depends on the caller's values, so its value here says nothing of other calls.
FREE = 2
#: A number this far below zero may be a fill that masks a score. See `fills.py`.
MASKED = -1e4

#: For each size that is padded to, the size that the call has without its padding.
Limits = Mapping[int, int]
_CLEAN = torch.zeros((), dtype=torch.uint8)


@dataclasses.dataclass(slots=True, eq=False)
class Marked:
    """A tensor or a number, with a sum of `DIRTY` and `FREE` for each of its elements."""

    value: Any
    #: These broadcast to the value's shape. None means that no element has a mark.
    marks: Tensor | None = None

    @property
    def codes(self) -> Tensor:
        """The marks, in the shape of the value."""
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

    def is_padded(self, dim: int) -> bool:
        """Whether some line of a tensor along this dimension has both dirty and clean elements."""
        dirty = self.dirty
        return bool((dirty.any(dim) & ~dirty.all(dim)).any())

    def always(self, test: Callable[[Any], Tensor | bool]) -> Tensor:
        """Return which elements pass `test` whatever values the caller gives."""
        return ~self.free & test(self.value)


def marked_input(padded: Tensor, real: Sequence[int]) -> Marked:
    """Mark a tensor whose first elements, in a block of shape `real`, are the caller's."""
    if not padded.numel():
        return Marked(padded)
    marks = torch.full(padded.shape, DIRTY, dtype=torch.uint8, device=padded.device)
    marks[tuple(map(slice, real))] = FREE
    return Marked(padded, marks)


def coded(dirty: Tensor, free: Tensor) -> Tensor:
    """Make marks from two tensors of booleans."""
    return dirty.to(torch.uint8) | free.to(torch.uint8) * FREE


def uniform(code: int) -> Tensor:
    """Return marks that are the same for every element."""
    return torch.tensor(code, dtype=torch.uint8, device="cpu")


class Assumption(NamedTuple):
    """Something that a rule took for granted about a node's value, and that a call can break."""

    node: fx.Node
    #: Takes the node's value in one call. With None there is no quick test, and the padding must be
    #: followed again with each call's own values.
    is_broken: Callable[[Marked, Limits], bool] | None


@dataclasses.dataclass
class Notes:
    """What the rules are told about one run, and what they report besides marks."""

    limits: Limits
    #: Whether the marks need hold only for this call's values, so that nothing is to be assumed.
    exact: bool
    assumptions: list[Assumption] = dataclasses.field(default_factory=list)
    #: The operations that rely on a finite fill to hide the padding.
    filled: list[fx.Node] = dataclasses.field(default_factory=list)
    #: The checks, and the selections by value, whose outcome padding can decide.
    decided_by_padding: list[fx.Node] = dataclasses.field(default_factory=list)


class Operation(NamedTuple):
    """What a rule is given. It returns marks for all the results, or a list with some for each."""

    node: fx.Node
    op: Operator
    #: The node's arguments, with a `Marked` for each node among them.
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    operands: list[Marked]
    results: list[Any]
    notes: Notes

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def named(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs)

    def source(self, parameter: str) -> Any:
        """Return the node, or the list of nodes, that gives an argument."""
        return named_arguments(self.op, self.node.args, self.node.kwargs)[parameter]


def as_marked(argument: object) -> Marked:
    return argument if isinstance(argument, Marked) else Marked(argument)


def unwrap(argument: Any, value: Callable[[Marked], Any] = lambda operand: operand.value) -> Any:
    """Replace each `Marked` in an argument, or in a collection of arguments."""
    return fx.node.map_aggregate(argument, lambda x: value(x) if isinstance(x, Marked) else x)


def marked_in(argument: object) -> list[Marked]:
    """List each `Marked` in an argument, or in a collection of arguments."""
    found: list[Marked] = []
    unwrap(argument, found.append)
    return found
