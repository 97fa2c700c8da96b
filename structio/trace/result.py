"""What a trace yields: a program, and how it connects to the call and the model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from structio.program import Program
from structio.program.layout import View
from structio.signature.binding import Leeway
from structio.state.objects import State
from structio.state.places import Place
from structio.torch_private.operators import Operator
from structio.trace.traits import ArgumentTraits
from structio.tree.edits import Edit
from structio.tree.structure import Structure

#: An object from outside the program: a node of the arguments, or a place in the model.
Outside = int | Place


@dataclass(frozen=True)
class Returned:
    """A number that varies, which the program returns as a tensor of no dimensions."""

    output: int


class Viewing(NamedTuple):
    """A view operation, and its arguments after the tensor. Those may hold `Returned`s."""

    op: Operator
    args: tuple[Any, ...]


class Leaf(NamedTuple):
    """How to get one tensor of the result: from a program's output, or else from outside."""

    output: int | None
    outside: Outside | None = None
    view: View | None = None
    parameter: bool = False
    #: These are applied in order, after `view`. Unlike `view`, they hold for any sizes.
    viewings: tuple[Viewing, ...] = ()
    #: Whether it is a parameter that requires a gradient.
    trainable: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    """A program, and all that a call needs in order to run it in the model's place."""

    program: Program
    #: One for each of the program's weights. A tensor is a constant of the trace.
    weights: Sequence[Place | torch.Tensor]
    #: One for each of the program's inputs.
    inputs: Sequence[Outside]
    #: A list of the model's result, then the values stored by each of `edits`.
    result: Structure
    #: By its node in `result`, how to get each tensor.
    leaves: Mapping[int, Leaf]
    edits: Sequence[tuple[Outside, Edit]]
    state: State
    #: Settings that the model asked for, with their values.
    settings: Mapping[Callable[[], object], object]
    #: Arguments that are also parts of the model, by node.
    pinned: Mapping[int, object]
    #: Whether it matters that separate containers in the arguments stay separate.
    distinct: bool
    #: Which inputs and weights share memory, as `overlaps` reports it.
    overlap: frozenset[tuple[int, int, int]]
    #: The generators that the program draws random numbers from.
    generators: Sequence[torch.Generator]
    traits: ArgumentTraits = field(default_factory=ArgumentTraits)
    #: The other spellings of its call that it holds for, if any.
    leeway: Leeway | None = None
    #: Whether the model computes the same values whatever the strides of its arguments. None in
    #: a file that is too old to tell, which then has no `leeway` either.
    any_strides: bool | None = False
    #: Whether it asks for any tensor's layout or draws numbers, which go by the order in memory.
    asks_layout: bool = False
    #: False if it is known not to test whether two of its tensors are the same object.
    compares_tensors: bool = True
    #: The modules whose edits no later call can see, such as `self.attention = scores`.
    overwritten: frozenset[Place] = frozenset()

    #: The program's outputs in the traced call, until they have been compared with an executable's.
    outputs: list[torch.Tensor] = field(default_factory=list)

    #: It tells this trace from any other, also after saving and loading.
    label: str = field(default_factory=lambda: os.urandom(8).hex())

    def changed(self, arguments: Structure) -> str:
        """Name something that a call changes, in the model if it changes anything there."""
        target = next((t for t in self._targets() if isinstance(t, Place)), self._targets()[0])
        return target.path if isinstance(target, Place) else arguments.node_paths[target]

    def _targets(self) -> list[Outside]:
        written = (self.inputs[index] for index in self.program.writes.values())
        return [*written, *(target for target, _ in self.edits)]

    @property
    def reads_strides(self) -> bool:
        """Whether the model asks for a layout that an argument's may decide."""
        return self.asks_layout and not self.any_strides

    @property
    def changes_model(self) -> bool:
        return any(isinstance(target, Place) for target in self._targets())
