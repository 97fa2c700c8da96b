"""Show that padding a call to the sizes of a batch leaves its outputs as they are.

`influence/` follows the padding of one row to large sizes, from small ones and from nearly the
largest. If the program treats all positions alike, that holds for each call between the two. Such a
call and the same call with some padding then have one fully padded form, so they give the same too.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.interrupts import interruptible, unless_it_fails
from structio.program import Program, origin_of, spec_of
from structio.program.dependence import costly
from structio.program.graph import ancestors, evaluate
from structio.program.guards import made_up_call
from structio.runtime.buckets.influence.extents import Extents, call_unchecked
from structio.runtime.buckets.influence.fills import Masking, largest_score
from structio.runtime.buckets.influence.marks import DIRTY, FREE, Assumption, Marked, Notes
from structio.runtime.buckets.influence.tables import starts, tables_of
from structio.runtime.buckets.influence.walk import MarkedRun
from structio.runtime.merging.admission import remember
from structio.runtime.merging.joining import CallForm, Fills, Sizes
from structio.runtime.merging.nans import hidden_nans
from structio.runtime.merging.row_check import Unmergeable
from structio.verify.compare import epsilon, largest_error
from structio.verify.first_run import rounds_to_int8

#: Groups of positions in `Sizes`. The sizes in a group are equal, and are padded together.
Axes = frozenset[tuple[int, ...]]
Inputs = Sequence[Tensor]

#: A proof is first tried from this size on, and up to a power of two that is at least this one.
_SMALLEST, _LEAST_LARGEST = 2, 32
#: Large sizes are first tried at this fraction, if that is at least this size.
_SCALE, _LEAST_SCALED = 8, 16
_MAX_PROOFS = 32
#: A finite fill that has failed to hide the padding so often in a row is given up.
_MAX_FAILURES = 3


class SizeRefused(Unmergeable):
    """The model does not run at the sizes that a proof needs."""


@dataclasses.dataclass(eq=False)
class Proof:
    """Padding along some axes reaches no output, for the sizes from `low` to those of `high`."""

    program: Program
    weights: Sequence[Tensor]
    axes: Axes
    low: Sizes
    high: CallForm
    fills: Fills
    #: What `tables_of` finds, with its users, and its values at the highest sizes.
    users: dict[fx.Node, fx.Node]
    tables: dict[fx.Node, Any] = dataclasses.field(default_factory=dict)
    #: What each call has to be tested for, and each batch.
    assumptions: Sequence[Assumption] = ()
    maskings: Sequence[Masking] = ()
    failures: int = 0
    #: For some sizes, a node whose table is not the start of the highest one, or None.
    _differing: dict[Sizes, fx.Node | None] = dataclasses.field(default_factory=dict)

    def spans(self, form: CallForm) -> bool:
        sizes = form.sizes
        if form._replace(sizes=self.high.sizes) != self.high:
            return False
        inside = all(a <= n <= b for a, n, b in zip(self.low, sizes, self.high.sizes, strict=True))
        return inside and all(len({sizes[i] for i in axis}) == 1 for axis in self.axes)

    @torch.no_grad()
    def tables_at(self, form: CallForm, inputs: Inputs) -> dict[fx.Node, Any]:
        tensors = *self.weights, *form.first_row(inputs, self.fills)
        values = dict(zip(self.program.placeholders, tensors, strict=True))
        evaluate(sorted(ancestors(self.users, values)), values, keep=self.users)
        # A view that outlived this would count as another holder of a weight, which is not packed.
        return {n: x.clone() if isinstance(x := values[n], Tensor) else x for n in self.users}

    def differing(self, form: CallForm, inputs: Inputs) -> fx.Node | None:
        """Return a node that computes with a size, so that padding this form would change it."""
        if form.sizes not in self._differing:
            tables = self.tables_at(form, inputs).items()
            found = (self.users[node] for node, x in tables if not _starts(x, self.tables[node]))
            remember(self._differing, form.sizes, next(found, None))
        return self._differing[form.sizes]

    def require_tables(self, form: CallForm, inputs: Inputs) -> None:
        if user := self.differing(form, inputs):
            raise Unmergeable(f"the size is used at {origin_of(user)}")

    def marked_run(self, form: CallForm, calls: Sequence[Inputs], own: Sizes = ()) -> MarkedRun:
        """Prepare to run calls as a batch of some form. `own` has the sizes of a single call."""
        marks = [[torch.full_like(x, FREE, dtype=torch.uint8) for x in call] for call in calls]
        codes = form.join(marks, dict.fromkeys(form.joined, DIRTY))
        inputs = map(Marked, form.join(calls, self.fills), codes)
        values = *map(Marked, self.weights), *inputs
        given = dict(zip(self.program.placeholders, values, strict=True))
        # Where two axes are padded to one size, the smaller of their own sizes counts.
        pairs = sorted(zip(own, form.sizes, strict=False), reverse=True)
        limits = {size: actual for actual, size in pairs if actual < size}
        return MarkedRun(self.program, given.__getitem__, Notes(limits, exact=False))

    @torch.no_grad()
    def holds_for(self, form: CallForm, inputs: Inputs) -> bool:
        """Whether a call within the sizes may be padded. An index past its own end may not."""
        if self.differing(form, inputs):
            return False
        if not self.assumptions:
            return True
        run = self.marked_run(self.high, [inputs], form.sizes)
        values = run.values([node for node, _ in self.assumptions])
        return not any(test and test(values[n], run.notes.limits) for n, test in self.assumptions)

    @torch.no_grad()
    def hid_padding(self, form: CallForm, calls: Sequence[Inputs], outputs: Inputs) -> bool:
        """Whether a batch that has run lost no NaN, and its scores stayed far from their fills."""
        if any(outputs[i] for i in hidden_nans(self.program)):
            return False
        if not self.maskings:
            return True
        bound = largest_score(self.program, outputs)
        values = self.marked_run(form, calls).values([n for m in self.maskings for n in m.masks])
        holds = all(masking.holds(values, bound) for masking in self.maskings)
        self.failures = 0 if holds else self.failures + math.isfinite(bound)
        return holds


class PaddingProofs:
    """What has been shown of one program, whose `outputs` are those that calls get a part of."""

    def __init__(self, program: Program, weights: Inputs, outputs: Collection[int]) -> None:
        self._program, self._weights, self._outputs = program, weights, outputs
        self._proofs: list[Proof] = []
        self._refused: dict[object, str] = {}

    def find(self, forms: Sequence[CallForm], inputs: Inputs, is_real: bool = True) -> Proof:
        """Return a proof that spans these forms, or raise. `inputs` are those of the smallest.

        `is_real` says that the model takes calls of all these forms.
        """
        for proof in self._proofs:
            if all(map(proof.spans, forms)):
                if proof.failures >= _MAX_FAILURES:
                    line = origin_of(proof.maskings[0].masks[0])
                    raise Unmergeable(f"the mask from {line} has too small a fill to hide it")
                return proof
        columns = collections.defaultdict[Sizes, list[int]](list)
        for position, column in enumerate(zip(*(form.sizes for form in forms), strict=True)):
            if min(column) < max(column):
                columns[column].append(position)
        axes = frozenset(map(tuple, columns.values()))
        # A single position is often a special case, which says nothing of longer calls.
        key = axes, forms[0].shared, any(1 in column for column in columns)
        if key in self._refused or len(self._proofs) >= _MAX_PROOFS:
            raise Unmergeable(self._refused.get(key, "calls have differed in too many ways"))
        try:
            self._proofs.insert(0, self._prove(axes, forms, inputs))
        except Unmergeable as error:
            if is_real or not isinstance(error, SizeRefused):
                remember(self._refused, key, str(error))
            raise
        return self._proofs[0]

    @interruptible
    def _prove(self, axes: Axes, forms: Sequence[CallForm], inputs: Inputs) -> Proof:
        """Try a wide range of sizes first, which later calls are likely to lie in."""
        padded = {position for axis in axes for position in axis}
        columns = list(zip(*(form.sizes for form in forms), strict=True))
        low, high = tuple(map(min, columns)), tuple(map(max, columns))
        lowest = tuple(min(n, _SMALLEST) if i in padded else n for i, n in enumerate(low))
        highest = tuple(_rounded_up(n) if i in padded else n for i, n in enumerate(high))
        # What one call brings must not be held against all the later ones.
        row = [x.nan_to_num(1, 1, 1) if x.is_floating_point() else x for x in inputs]
        row = [x[:1] if i in forms[0].joined else x for i, x in enumerate(row)]
        if min(high[i] for i in padded) >= _SCALE * _LEAST_SCALED:
            # Most models of images and sound are refused, which a small input shows much sooner.
            large = tuple(n // _SCALE if i in padded else n for i, n in enumerate(high))
            small = tuple(n - (i in padded) for i, n in enumerate(large))
            inside = [_within(x, _LEAST_SCALED // 2) for x in row]
            self._attempt(axes, [small], forms[0]._replace(sizes=large), inside)
        for large in dict.fromkeys((highest, high)):
            if proof := self._attempt(axes, [lowest, low], forms[0]._replace(sizes=large), row):
                return proof
        self._program.interpret([*self._weights, *row], call_unchecked)  # A bad call raises here.
        raise SizeRefused("the model fails on other sizes there")

    def _attempt(
        self, axes: Axes, lows: Sequence[Sizes], high: CallForm, row: Inputs
    ) -> Proof | None:
        """Return a proof from one of `lows`, or raise. If the model fails there, return None."""
        users = tables_of(self._program, [self._program.outputs[i] for i in self._outputs])
        reasons = {}
        for low, fills in itertools.product(dict.fromkeys(lows), self._fills(high)):
            proof = Proof(self._program, self._weights, axes, low, high, fills, users)
            with unless_it_fails():
                try:
                    self._complete(proof, row)
                    return proof
                except Unmergeable as error:
                    reasons[len(fills)] = str(error)
        if reasons:
            raise Unmergeable(reasons[min(reasons)])
        return None

    def _fills(self, form: CallForm) -> Iterator[Fills]:
        """A mask of bools hides with False in most models, and with True in torch's own layers."""
        yield {}
        specs = map(spec_of, self._program.inputs)
        if masks := [i for i, x in enumerate(specs) if i in form.joined and x.dtype is torch.bool]:
            yield dict.fromkeys(masks, 1)

    @torch.no_grad()
    @made_up_call()
    def _complete(self, proof: Proof, inputs: Inputs) -> None:
        """Follow the padding from the lowest sizes, and with each axis nearly full, or raise."""
        low, high = proof.low, proof.high.sizes
        ends = (
            tuple(high[i] - 1 if i in axis else size for i, size in enumerate(low))
            for axis in proof.axes
        )
        assumed: set[Assumption | Masking] = set()
        row = proof.high._replace(sizes=low).first_row(inputs, proof.fills)
        for sizes in dict.fromkeys((low, *ends)):
            form = proof.high._replace(sizes=sizes)
            assumed |= self._follow(proof, form, [*map(_repeated, row, form.shapes(row, 1))])
        proof.maskings = [each for each in assumed if isinstance(each, Masking)]
        proof.assumptions = [each for each in assumed if isinstance(each, Assumption)]

    def _follow(self, proof: Proof, form: CallForm, row: Inputs) -> set[Assumption | Masking]:
        """Follow the padding of one row of some form. Return what each call must be tested for."""
        program, tensors = self._program, [*self._weights, *row]
        expected = program.interpret(tensors, call_unchecked)
        run = proof.marked_run(proof.high, [row], form.sizes)
        pairs = [(form.sizes[first], proof.high.sizes[first]) for first, *_ in proof.axes]
        outputs = run.outputs(Extents(program, tensors, pairs))
        proof.tables = proof.tables or proof.tables_at(proof.high, row)
        # Rounding to int8 magnifies the differences between kernels for two sizes.
        least = 0.25 if rounds_to_int8(program) else 1e-3
        for i in self._outputs:
            kept, node = tuple(map(slice, expected[i].shape)), program.outputs[i]
            if outputs[i].dirty[kept].any():
                raise Unmergeable(f"it can reach a result through {origin_of(run.culprit(node))}")
            proof.require_tables(form, row)
            error = largest_error(outputs[i].value[kept], expected[i])
            if error > max(least, 32 * epsilon(expected[i])):
                raise Unmergeable(f"it changes the result of {origin_of(node)}")
        for i in hidden_nans(program):
            if outputs[i].value:
                raise Unmergeable(f"it leaves a NaN at {origin_of(program.outputs[i])}")
        if not run.regular:
            raise Unmergeable("the model does not treat all positions alike")
        assumed = run.assumptions()
        tests = (each for each in assumed if isinstance(each, Assumption))
        slow = (node for node, test in tests if not test or node in costly(program))
        if unknown := next(itertools.chain(slow, run.notes.decided_by_padding), None):
            raise Unmergeable(f"only some values keep it from {origin_of(unknown)}")
        return assumed


def _within(x: Tensor, size: int) -> Tensor:
    """Make integers fit a size, since they may be lengths or positions."""
    return x.clamp(max=size) if x.dim() and x.dtype in (torch.int32, torch.int64) else x


def _repeated(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Lengthen a tensor with its own values, so that a mask hides no more of it than before."""
    times = [-(-new // max(old, 1)) for old, new in zip(x.shape, shape, strict=True)]
    return x.repeat(times)[tuple(map(slice, shape))]


def _rounded_up(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _LEAST_LARGEST)


def _starts(small: object, large: object) -> bool:
    if isinstance(small, Tensor) and isinstance(large, Tensor):
        return starts(small, large)
    return small == large
