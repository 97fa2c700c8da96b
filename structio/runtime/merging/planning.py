"""Find for each variant a program that can run its calls in a batch, or the reason why none can."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from structio.interrupts import interruptible, is_interrupt, unless_it_fails
from structio.program import CHECKS, Program, origin_of
from structio.program.conditions import Unprovable
from structio.program.general_path import Weighted, conditions_for
from structio.program.serial import run_decoded
from structio.runtime.builder import VariantBuilder
from structio.runtime.entry import Counts
from structio.runtime.merging.admission import Admission, tested_inputs
from structio.runtime.merging.batch_program import BatchProgram, require_any_sizes
from structio.runtime.merging.joining import CallForm, joinable_inputs
from structio.runtime.merging.row_check import Unmergeable
from structio.runtime.subject import Subject
from structio.runtime.variant import Variant, weights_of
from structio.state.weights import WeightStore, WeightWatch
from structio.trace.result import Outside, Trace
from structio.verify import rehearsal

Inputs = Sequence[Tensor]


class Workshop(NamedTuple):
    """The parts of an engine with which a program for batches is traced and compiled."""

    subject: Subject
    builder: VariantBuilder
    store: WeightStore
    counts: Counts
    lock: threading.RLock


class BatchPlan(NamedTuple):
    """How the calls of one variant run in a batch."""

    program: BatchProgram
    admission: Admission
    #: The variant's weights, as they were when the plan was made.
    watch: WeightWatch


class Planner:
    """Holds the plans for the variants of one signature."""

    def __init__(self, engine: Workshop, variants: Sequence[Variant]) -> None:
        """`variants` is the cache's own list."""
        self._engine, self._variants = engine, variants
        self.reset()

    def reset(self) -> None:
        self._joinable: dict[Variant, list[int]] = {}
        #: By a variant and the inputs that have rows, a plan or the reason why there is none.
        self._plans: dict[tuple[Variant, tuple[int, ...]], BatchPlan | str] = {}

    def form(self, variant: Variant, inputs: Inputs) -> CallForm:
        if (joinable := self._joinable.get(variant)) is None:
            joinable = self._joinable[variant] = joinable_inputs(variant)
        return CallForm.of(inputs, joinable)

    def has_refused(self, variant: Variant, form: CallForm) -> bool:
        return type(self._plans.get((variant, form.joined))) is str

    def follow_weights(self, variants: Iterable[Variant]) -> None:
        """Forget everything if the weights of these variants have changed, or those of a batch."""
        wanted = set(variants)
        for (variant, _), plan in list(self._plans.items()):
            if variant not in self._variants:  # The cache has dropped it.
                return self.reset()
            if variant in wanted and isinstance(plan, BatchPlan):
                is_current = plan.watch.holds_for(weights_of(variant.trace))
                if not (is_current and plan.program.is_current()):
                    return self.reset()

    def plan(self, variant: Variant, form: CallForm, inputs: Inputs) -> BatchPlan | None:
        """Return the plan for a call, or raise `Unmergeable`.

        A call that the variant does not take, or that fails, shows nothing about other calls. So
        if there is no plan yet, it gets None or its own error, and nothing is remembered.
        """
        if not all(inputs[i].numel() for i in form.joined):
            raise Unmergeable("it has an empty tensor")
        if (found := self._plans.get((variant, form.joined))) is None:
            with self._engine.lock:
                try:
                    found = self._new_plan(variant, form, inputs)
                except Unmergeable as error:
                    found = str(error)
                if found is not None:
                    self._plans[variant, form.joined] = found
        if isinstance(found, str):
            raise Unmergeable(found)
        return found

    @interruptible
    def _new_plan(self, variant: Variant, form: CallForm, inputs: Inputs) -> BatchPlan | None:
        _refuse_effects(variant)
        require_any_sizes(variant)
        if not form.joined:
            raise Unmergeable("no argument has a first dimension that may vary")
        weights = weights_of(variant.trace)
        watch, own = WeightWatch(weights), Weighted(variant.trace.program, weights)
        alone = Admission(own, _checks(own.program))
        if alone.admit(form, inputs) is None:
            return None
        example, reason = _example(own.program, form, inputs), ""
        for program in self._programs(variant, form, example):
            try:
                is_own = program.path.program is own.program and program.watch.holds_for(weights)
                admission = alone if is_own else _admission(program, own)
                if reason := program.objection(form, inputs, 2) or "":
                    continue
                if admission.admit(form, inputs) is not None:
                    program.compile(example, self._engine.builder, self._engine.store)
                    return BatchPlan(program, admission, watch)
            except Exception as error:
                if is_interrupt(error):
                    raise
                is_ours = isinstance(error, Unmergeable | Unprovable)
                reason = str(error) if is_ours else f"a batch fails with {error!r}"
        raise Unmergeable(reason)

    def _programs(
        self, variant: Variant, form: CallForm, example: Inputs
    ) -> Iterator[BatchProgram]:
        """Yield the programs that there are, and then new ones. The variant's own comes last."""
        plans = (plan for plan in self._plans.values() if isinstance(plan, BatchPlan))
        for program in dict.fromkeys(plan.program for plan in plans):
            takes_inputs = (program.inputs, program.joined) == (variant.trace.inputs, form.joined)
            if takes_inputs and program.is_current():
                yield program
        if _checks(variant.trace.program) and not _takes(variant.trace, example):
            for trace in self._other_paths(variant, example):
                yield BatchProgram(variant, trace, form.joined)
        yield BatchProgram(variant, variant.trace, form.joined)

    def _other_paths(self, variant: Variant, example: Inputs) -> Iterator[Trace]:
        """Yield traces of the path that a batch takes: those of other variants, then a new one."""
        inputs, traced = variant.trace.inputs, None
        for other in list(self._variants):
            is_usable = other is not variant and other.state_change() is None
            if is_usable and (trace := _taking(inputs, other.trace)) and _takes(trace, example):
                yield trace
        with unless_it_fails():
            traced = self._trace(variant, example)
        if traced and (trace := _taking(inputs, traced)):
            yield trace

    def _trace(self, variant: Variant, example: Inputs) -> Trace | None:
        subject, template = self._engine.subject, variant.template
        if template is None:
            return None
        unused = {node: template.resized(node, shape) for node, shape in template.shapes.items()}
        given = zip(variant.trace.inputs, example, strict=True)
        values = {at: x if at in unused else x.item() for at, x in given if type(at) is int}
        call = subject.bind(*template.write(unused | values)).with_structure(template.structure)
        self._engine.counts.traces += 1
        with contextlib.ExitStack() as modes:
            for device, dtype in variant.conditions.autocast:
                modes.enter_context(torch.autocast(device, dtype))
            trace = subject.trace(call, lambda: "calls are being merged", varying=True)
        trace.outputs.clear()
        return trace


def _refuse_effects(variant: Variant) -> None:
    trace = variant.trace
    if trace.program.writes or trace.changes_model:
        lines = (f" at {origin_of(trace.program.outputs[i])}" for i in trace.program.writes)
        changed = trace.changed(variant.conditions.structure)
        raise Unmergeable(f"it changes {changed}{next(lines, '')}")


def _checks(program: Program) -> list[fx.Node]:
    return [node for node in program.operations if node.target in CHECKS]


def _example(program: Program, form: CallForm, inputs: Inputs) -> list[Tensor]:
    """Return a batch of two rows, in which each mask that the model tests hides something.

    Models skip a mask that hides nothing, and the path on which they do not serves either kind.
    """
    batch = form.join([form.first_row(inputs)] * 2)
    for position in set(tested_inputs(program, _checks(program))).intersection(form.joined):
        mask = batch[position]
        if mask.numel() and ((mask == 0).all() or (mask == 1).all()):
            mask[(-1,) * mask.dim()] = mask[(0,) * mask.dim()] == 0
    return batch


def _taking(inputs: Sequence[Outside], trace: Trace) -> Trace | None:
    """Return a trace with its inputs in this order, if it has the same ones and writes to none."""
    if len(inputs) != len(trace.inputs) or trace.program.writes:
        return None
    if not all(source in trace.inputs for source in inputs):
        return None
    program = trace.program.copy()
    nodes = program.inputs
    after = nodes[-1].next
    for source in inputs:
        after.prepend(nodes[trace.inputs.index(source)])
    return dataclasses.replace(trace, program=program.copy(), inputs=inputs)


def _takes(trace: Trace, inputs: Inputs) -> bool:
    with unless_it_fails(), rehearsal(trace.generators):
        run_decoded(trace.program, weights_of(trace), inputs)
        return True
    return False


def _admission(general: BatchProgram, own: Weighted) -> Admission:
    paths = general.path.program, own.program
    known = {position for path in paths for position in tested_inputs(path, _checks(path))}
    return Admission(*conditions_for(general.path, own, known))
