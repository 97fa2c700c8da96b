"""One int8 operation, as found in a float program."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

from torch import fx

from structio.program import spec_of
from structio.quantize.builder import Builder, Value
from structio.quantize.grid import Grid

#: Adds a step's int8 nodes, given its operands and its result's grid.
Emit = Callable[[Builder, "Rewrite", list[Value], Grid], fx.Node]


class Kind(enum.Enum):
    #: A convolution or a linear layer. It absorbs a clamp that follows it.
    LAYER = enum.auto()
    #: A sum or product of two tensors. It absorbs a clamp.
    PAIR = enum.auto()
    #: Any other whose result has a grid of its own.
    RESCALE = enum.auto()
    #: It picks or moves values, so its operands and its result share a grid.
    MOVE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    kind: Kind
    node: fx.Node
    #: The tensors that it takes as int8.
    operands: tuple[fx.Node, ...]
    emit: Emit
    #: The dimension that holds the channels of a layer's input.
    channels: int = -1
    #: The clamp that it absorbed.
    clamp: fx.Node | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def result(self) -> fx.Node:
        return self.clamp or self.node

    @property
    def absorbs_clamp(self) -> bool:
        return self.clamp is None and self.kind in (Kind.LAYER, Kind.PAIR)

    @property
    def shape(self) -> tuple[int, ...]:
        return spec_of(self.node).shape

    def ending(self, grid: Grid) -> tuple[int, int, int]:
        """Return the arguments `zero`, `low` and `high` of the int8 operation."""
        return grid.zero, grid.nearest(self.bounds[0]), grid.nearest(self.bounds[1])


#: Returns the rewrite for a node, or None if these arguments have no int8 form. It also gets the
#: program's constant nodes.
Rule = Callable[[fx.Node, set[fx.Node]], Rewrite | None]


def pair(value: Any) -> list[int]:
    """Spell out an argument that may give one size for both dimensions of an image."""
    sizes = [value] if isinstance(value, int) else list(value)
    return sizes * 2 if len(sizes) == 1 else sizes


def weight_name(node: fx.Node) -> str:
    """Name a constant after the first weight that it comes from."""
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
    return str(node.meta.get("name", "constant"))
