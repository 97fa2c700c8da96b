"""The program that runs a batch, and what has been shown of it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from structio.program import CHECKS, origin_of, spec_of
from structio.program.checks import CHECK_THAT
from structio.program.general_path import Weighted
from structio.program.layout import in_order_of
from structio.program.passes import remove_dead_code
from structio.program.requirements import split_requirements
from structio.runtime.buckets.influence.fills import return_magnitudes
from structio.runtime.builder import VariantBuilder
from structio.runtime.executables import PerShapeExecutable
from structio.runtime.merging.admission import number_outputs
from structio.runtime.merging.joining import CallForm
from structio.runtime.merging.nans import with_hidden_nans
from structio.runtime.merging.padding import PaddingProofs
from structio.runtime.merging.row_check import Unmergeable
from structio.runtime.variant import Variant, weights_of
from structio.signature.varying import fits_declaration
from structio.state.weights import WeightStore, WeightWatch
from structio.trace.result import Trace
from structio.verify import rehearsal


class BatchProgram:
    """A trace without its checks on values, which each call passes by itself and a batch need not.

    It holds the weights that the model had when it was made, and does not follow the model.
    """

    def __init__(self, variant: Variant, trace: Trace, joined: tuple[int, ...]) -> None:
        """`trace` is that of `variant`, or of another path of its signature."""
        self.joined, self.inputs = joined, trace.inputs
        self.weights = weights_of(trace)
        self.path, self.watch = Weighted(trace.program, self.weights), WeightWatch(self.weights)
        self._variant, self._trace = variant, trace
        program = trace.program.copy()
        checks = [
            n for n in program.operations if n.target in CHECKS and n.target is not CHECK_THAT
        ]
        for check in checks:
            program.graph.erase_node(check)
        remove_dead_code(program)
        parts = {*range(len(program.outputs))} - number_outputs(program)
        program = with_hidden_nans(program)
        return_magnitudes(program)
        self._specs = list(map(spec_of, program.inputs))
        self._program, self._unmet = program, split_requirements(program).unmet
        grew = len(program.outputs) > len(trace.program.outputs)
        #: Whether `_variant` runs this program. The variant's own executable may do.
        self._is_compiled = trace is variant.trace and not checks and not grew
        self.padding = PaddingProofs(program, self.weights, sorted(parts))

    def is_current(self) -> bool:
        return self.watch.holds_for(self.weights)

    def compile(
        self, example: Sequence[Tensor], builder: VariantBuilder, store: WeightStore
    ) -> None:
        if not self._is_compiled:
            example = self._laid_out(example)
            with rehearsal():
                expected = self._program.run(self.weights, *example)
            trace = dataclasses.replace(
                self._trace, program=self._program, weights=self.weights, outputs=expected
            )
            self._variant = Variant(self._variant.conditions, trace, store)
            builder.verify_on(self._variant, example)
            self._is_compiled = True
        require_any_sizes(self._variant)

    def decide_race(self, batch: Sequence[Tensor]) -> None:
        if self._variant.race:
            self._variant.race.decide_now(self._laid_out(batch))

    def objection(self, form: CallForm, inputs: Sequence[Tensor], rows: int) -> str | None:
        """Say why it does not take a batch of calls with such `inputs`, if its sizes tell."""
        shapes = form.shapes(inputs, rows)
        by_node = {
            at: shape for at, shape in zip(self.inputs, shapes, strict=True) if type(at) is int
        }
        if not fits_declaration(self._variant.conditions.structure, by_node):
            return "Options(dynamic=...) does not allow more rows"
        batch = (
            torch.empty(shapes[i], device="meta") if i in self.joined else x
            for i, x in enumerate(inputs)
        )
        check = self._unmet(*batch)
        return f"the number of rows is tested at {origin_of(check)}" if check else None

    def run(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._variant.run(*self._laid_out(batch))

    def _laid_out(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """Give the inputs the orders of dimensions that the executable was compiled for."""
        return list(map(in_order_of, self._specs, batch))


def require_any_sizes(variant: Variant) -> None:
    if isinstance(variant.executable, PerShapeExecutable):
        raise Unmergeable("each size of a batch would be compiled by itself")
