"""Follow where the elements of the unpadded call lie in each tensor of the padded one.

They usually come first along each dimension. Flattening, joining and flipping put them elsewhere.
Every other element is padding, even if no padding went into it, as at the end of `x[:-1]`.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.program import CHECKS, Program
from structio.program.dependence import name_of
from structio.program.graph import call_target
from structio.program.operators import RESHAPING, SLICING, overloads

#: The positions of the unpadded call's elements, for each dimension where they do not come first.
Positions = dict[int, Tensor]
#: A size without the padding, and with it.
SizePair = tuple[int, int]

#: Operations that put elements in other positions, and use each at most once.
_MOVING = RESHAPING | SLICING | overloads("cat flip roll")


class PositionsLost(Exception):
    """A result lacks some of the unpadded call's elements, or their positions cannot be told."""


class Extents:
    """The shapes in one program with a call's padding and without, and the positions in them."""

    def __init__(
        self, program: Program, unpadded: Sequence[Tensor], buckets: Sequence[SizePair]
    ) -> None:
        """`unpadded` has the weights and the unpadded inputs, on which the program is run."""
        self.buckets = buckets
        #: The shape or the number that each node gives, without the padding and with it.
        self._small: dict[fx.Node, Any] = {}
        self._large: dict[fx.Node, Any] = {}
        #: The positions, for each tensor that has any.
        self.moved: dict[fx.Node, Positions] = {}

        def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
            result = call_unchecked(node, args, kwargs)
            if isinstance(result, Tensor | int | float):
                self._small[node] = _shape_or_number(result)
            return result

        self._small.update(zip(program.placeholders, map(_shape_or_number, unpadded), strict=True))
        program.interpret(unpadded, call)

    def note(self, node: fx.Node, value: object) -> None:
        """Record what a node gives in the padded call."""
        self._large[node] = _shape_or_number(value)

    def pairs(self, node: fx.Node) -> list[SizePair]:
        return list(zip(self._small[node], self._large[node], strict=True))

    def operands(self, node: fx.Node) -> list[fx.Node]:
        """Return the tensors that a node takes. For one of several results, those of its source."""
        given = node.all_input_nodes
        if given and given[0] not in self._small:
            given = given[0].all_input_nodes
        return [x for x in given if isinstance(self._small.get(x), torch.Size)]

    def follow(self, node: fx.Node, order_free: bool) -> Tensor | None:
        """Return which elements of a noted result are padding, or None if it is not padded.

        An `order_free` operation gives the same values wherever its operands' elements lie.
        """
        operands = self.operands(node)
        shapes = [(self._small[x], self._large[x]) for x in (node, *operands)]
        if all(small == large for small, large in shapes):
            return None
        if any(len(a) != len(b) or any(map(operator.gt, a, b)) for a, b in shapes):
            raise PositionsLost
        small, large = shapes[0]
        if not math.prod(small):
            positions = {}
        elif node.target in _MOVING:
            positions = self._after_moving(node)
        else:
            positions = self._inherited(node, operands, order_free)
        if positions:
            self.moved[node] = positions
        padding = torch.zeros([1] * len(large), dtype=torch.bool, device="cpu")
        for dim, (real, size) in enumerate(self.pairs(node)):
            if real < size:
                line = torch.ones(size, dtype=torch.bool, device="cpu")
                line[positions.get(dim, slice(real))] = False
                padding = padding | line.reshape(-1, *[1] * (len(large) - dim - 1))
        return padding

    def _after_moving(self, node: fx.Node) -> Positions:
        """Number the operands' elements, and move the numbers with the padding and without it."""
        count, unpadded = 0, []

        def padded_argument(x: fx.Node) -> Any:
            nonlocal count
            if not isinstance(self._large[x], torch.Size):
                unpadded.append(self._small[x])
                return self._large[x]
            start, count = count, count + math.prod(self._large[x])
            numbers = torch.arange(start, count, device="cpu").view(self._large[x])
            unpadded.append(_part(numbers, self._small[x], self.moved.get(x, {})))
            return numbers

        arguments = node.args, node.kwargs
        padded = call_target(node, *fx.node.map_arg(arguments, padded_argument))
        wanted = call_target(node, *fx.node.map_arg(arguments, lambda _: unpadded.pop(0)))
        if torch.equal(_part(padded, wanted.shape, {}), wanted):
            return {}
        index_of = torch.zeros(count, dtype=torch.long, device="cpu")
        index_of[padded.reshape(-1)] = torch.arange(padded.numel(), device="cpu")
        positions = {}
        for dim, size in enumerate(padded.shape):
            line = wanted[tuple(slice(None) if d == dim else 0 for d in range(wanted.dim()))]
            found = index_of[line] // math.prod(padded.shape[dim + 1 :]) % size
            if (found.diff() <= 0).any():  # A running sum, for one, needs them in their order.
                raise PositionsLost
            if found[-1] >= len(found):
                positions[dim] = found
        if not torch.equal(_part(padded, wanted.shape, positions), wanted):
            raise PositionsLost
        return positions

    def _inherited(self, node: fx.Node, operands: list[fx.Node], order_free: bool) -> Positions:
        """Give each dimension the positions of the operands' dimensions that have its two sizes."""
        pairs = self.pairs(node)
        moved: dict[SizePair, Tensor] = {}
        for operand in operands:
            for dim, real in self.moved.get(operand, {}).items():
                pair = self.pairs(operand)[dim]
                is_batch = dim == 0 and pairs[:1] == [pair] and not _uses_positions(node)
                if not (order_free or is_batch):
                    raise PositionsLost
                moved[pair] = real
        for operand in operands:
            own = self.moved.get(operand, {})
            for dim, pair in enumerate(self.pairs(operand)):
                if pair in moved and not (dim in own and torch.equal(own[dim], moved[pair])):
                    raise PositionsLost
        return {dim: moved[pair] for dim, pair in enumerate(pairs) if pair in moved}


def call_unchecked(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return None if node.target in CHECKS else call_target(node, args, kwargs)


def _shape_or_number(value: object) -> object:
    return value.shape if isinstance(value, Tensor) else value


def _part(tensor: Tensor, shape: Sequence[int], positions: Positions) -> Tensor:
    """Take the unpadded call's elements out of a padded tensor."""
    for dim, size in enumerate(shape):
        if dim in positions:
            tensor = tensor.index_select(dim, positions[dim])
        elif size < tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, size)
    return tensor


def _uses_positions(node: fx.Node) -> bool:
    """Whether an operation may take or give the numbers of rows, so that moving one matters."""
    return any(word in name_of(node) for word in ("index", "gather", "scatter", "tri", "sort"))
