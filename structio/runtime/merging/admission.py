"""Decide whether a program for batches gives one call what the call's own variant would."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import CHECKS, CheckFailed, Program, Size, origin_of
from structio.program.dependence import costly, input_dependent
from structio.program.general_path import Weighted
from structio.program.graph import ancestors, call_target, evaluate
from structio.program.guards import made_up_call
from structio.program.operators import PRODUCTS
from structio.program.passes.editing import aten, is_pure, may_raise, operand_of
from structio.program.sizes import READ_SIZE
from structio.runtime.merging.joining import CallForm, OutputPart
from structio.runtime.merging.row_check import RowCheck, Unmergeable

#: How many results are remembered, of those that depend on a call's sizes.
MAX_REMEMBERED = 4096
#: By their positions, the outputs that stand for Python's numbers.
Numbers = dict[int, Tensor]


class Outline(NamedTuple):
    """What a program that keeps rows apart gives for calls of one form."""

    #: Where each output lies in a batch's, except for the numbers.
    parts: dict[int, OutputPart]
    #: The sizes that the conditions read.
    sizes: dict[fx.Node, int | Size]

    @property
    def dims(self) -> list[int | None]:
        return [part.dim for part in self.parts.values()]


class Admission:
    """The conditions on which a program stands for a variant. Each is a check, or gives a bool."""

    def __init__(self, general: Weighted, conditions: Sequence[fx.Node]) -> None:
        (program, self._weights), self._conditions = general, conditions
        self._placeholders, self._outputs = program.placeholders, program.outputs
        #: A returned number may depend on the rows, so each call computes its own.
        self._numbers = number_outputs(program)
        ends = [*conditions, *(self._outputs[i] for i in self._numbers)]
        self._reads = [n for n in ancestors(ends) if n.target is READ_SIZE and n in costly(program)]
        self._steps = sorted(ancestors(ends, {*self._reads, *self._placeholders}))
        self._results = {i: n for i, n in enumerate(self._outputs) if i not in self._numbers}
        acting = (n for n in program.operations if may_raise(n) or not is_pure(n))
        others = (n for n in acting if n.target not in CHECKS and (not n.users or not is_pure(n)))
        checked = {*self._results.values(), *others, *map(operand_of, self._reads)}
        self._rows = RowCheck(program, checked)
        for end in ends if any(node.target in PRODUCTS for node in self._steps) else ():
            if any(node.target in PRODUCTS for node in ancestors([end], self._reads)):
                raise Unmergeable(f"Python reads a computed value at {origin_of(end)}")
        self._tested = tested_inputs(program, ends)
        self._outlines: dict[CallForm, Outline | str] = {}
        self._verdicts: dict[object, Numbers | None] = {}

    def outline(self, form: CallForm, inputs: Sequence[Tensor]) -> Outline:
        """Raise `Unmergeable` if rows mix in this form. `inputs` may have other sizes."""
        if form not in self._outlines:
            try:
                remember(self._outlines, form, self._outline(form, inputs))
            except Unmergeable as error:
                remember(self._outlines, form, str(error))
        if isinstance(found := self._outlines[form], str):
            raise Unmergeable(found)
        return found

    @torch.no_grad()
    @made_up_call()
    def _outline(self, form: CallForm, inputs: Sequence[Tensor]) -> Outline:
        values = self._rows.run([*self._weights, *form.first_row(inputs)], form.joined)
        parts = {}
        for position, node in self._results.items():
            rows = values[node].rows
            if rows and (rows.repeats > 1 or rows.numbered):
                raise Unmergeable(f"the result of {origin_of(node)} depends on the order of rows")
            parts[position] = OutputPart(
                rows.dim if rows else None, tuple(values[node].value.shape)
            )
        dims: Any = [read.args[1] for read in self._reads]
        shapes = (values[operand_of(read)].shape for read in self._reads)
        return Outline(
            parts, dict(zip(self._reads, map(operator.getitem, shapes, dims), strict=True))
        )

    def admit(self, form: CallForm, inputs: Sequence[Tensor]) -> Numbers | None:
        """Return a call's numbers, or None if it does not meet the conditions."""
        fills = [_only_value(inputs[i]) for i in self._tested if inputs[i].dim()]
        if None in fills:
            return self._evaluate(form, inputs)
        key = form, form.rows(inputs), *fills
        if key not in self._verdicts:
            remember(self._verdicts, key, self._evaluate(form, inputs))
        return self._verdicts[key]

    @torch.no_grad()
    def _evaluate(self, form: CallForm, inputs: Sequence[Tensor]) -> Numbers | None:
        values: dict[fx.Node, Any] = dict(
            zip(self._placeholders, (*self._weights, *inputs), strict=True)
        )
        for read, size in self.outline(form, inputs).sizes.items():
            values[read] = size if isinstance(size, int) else size.scale * form.rows(inputs)
        try:
            evaluate(self._steps, values, call_target)
        except CheckFailed:
            return None
        if not all(node.target in CHECKS or values[node] for node in self._conditions):
            return None
        return {position: values[self._outputs[position]] for position in self._numbers}


def number_outputs(program: Program) -> set[int]:
    return {
        i for i, node in enumerate(program.outputs) if node.target is aten.scalar_tensor.default
    }


def tested_inputs(program: Program, nodes: Sequence[fx.Node]) -> list[int]:
    """Return the positions of the inputs on whose values some nodes depend."""
    inputs = program.inputs
    alone = (input_dependent(program, frozenset(inputs) - {node}) for node in inputs)
    return [i for i, dependent in enumerate(alone) if not dependent.isdisjoint(nodes)]


def _only_value(x: Tensor) -> int | None:
    """Return the value that a tensor of integers or bools is full of, as a mask may be."""
    if x.is_floating_point() or x.is_complex() or not x.numel():
        return None
    low, high = map(int, x.aminmax())
    return low if low == high else None


def remember(table: dict[Any, Any], key: object, value: object) -> None:
    """Add to a table that forgets its oldest entry once it is full."""
    table[key] = value
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]
