"""Stand between the entries of one signature and their executables, and merge runs that wait.

Each caller still goes through its own entry, which checks its call and rebuilds its result. A
batch gives that entry the outputs that its variant would have given, which rests on three things:

1. The batch's program computes for this call what the call's own path does (`admission.py`).
2. That program keeps rows apart (`row_check.py`).
3. If the call is padded, the padding reaches none of its outputs (`padding.py`).
"""

import contextvars
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from structio import openmp
from structio.interrupts import unless_it_fails
from structio.runtime.merging.admission import Numbers, Outline
from structio.runtime.merging.grouping import companions
from structio.runtime.merging.joining import CallForm, shared_values
from structio.runtime.merging.padding import Proof
from structio.runtime.merging.planning import BatchPlan, Planner, Workshop
from structio.runtime.merging.row_check import Unmergeable
from structio.runtime.merging.waiting import Line, Request
from structio.runtime.variant import Variant


class Ticket(NamedTuple):
    """What has been shown of a call that may run in a batch."""

    plan: BatchPlan
    form: CallForm
    rows: int
    outline: Outline
    numbers: Numbers
    #: What must be equal in all the calls of a batch.
    key: object


class Batch(NamedTuple):
    requests: Sequence[Request]
    form: CallForm
    #: None if no call is padded.
    proof: Proof | None = None


class Merger:
    def __init__(self, engine: Workshop, variants: Sequence[Variant], limit: int) -> None:
        """`variants` is the cache's own list, and a batch has up to `limit` calls."""
        self._counts, self._limit = engine.counts, limit
        self._holds_lock = engine.lock._is_owned  # type: ignore[attr-defined]
        self.planner, self._line = Planner(engine, variants), Line()

    def run(self, variant: Variant, *inputs: Tensor) -> Sequence[Tensor]:
        """Return what the variant's own `run` would."""
        request = Request(variant, inputs)
        if self._may_wait(request):
            self._line.wait(request, self._lead)
        return variant.run(*inputs) if request.outputs is None else request.outputs

    def _may_wait(self, request: Request) -> bool:
        """The front of the line may need the engine's lock, and a signal handler may call again."""
        if self._holds_lock():
            return False
        if not (waiting := self._line.requests()[:]):
            return True
        form = self.planner.form(request.variant, request.inputs)
        is_again = any(other.thread == request.thread for other in waiting)
        return not (is_again or self.planner.has_refused(request.variant, form))

    def _lead(self, waiting: Sequence[Request]) -> None:
        """Finish the first of these requests, with as many others as suit it."""
        if len(waiting) == 1:
            _run_alone(waiting[0])
        else:
            contextvars.copy_context().run(self._lead_several, waiting)

    def _lead_several(self, waiting: Sequence[Request]) -> None:
        # Each batch has another caller at its front, but kernels are fastest on one thread.
        openmp.taking_turns.set(True)
        first = waiting[0]
        # Calls may each have a number of their own, and a ticket for a new one costs a run.
        shared = [self.planner.form(r.variant, r.inputs).shared for r in waiting]
        waiting = [r for r, each in zip(waiting, shared, strict=True) if each == shared[0]]
        if len(waiting) == 1:
            first.finish(None)
            return
        self.planner.follow_weights(request.variant for request in waiting)
        for request in waiting:
            request.ticket = self._ticket(request)
            if request.ticket is None:
                request.finish(None)
        if first.is_done:
            return
        batch = self._batch([r for r in waiting if r.ticket and r.ticket.key == first.ticket.key])
        if len(batch.requests) > 1:
            self._run_or_halve(batch)
        else:
            _run_alone(first)

    def _ticket(self, request: Request) -> Ticket | None:
        """Return None for a call that has to run by itself, where a bad one gets its own error."""
        variant, inputs = request.variant, request.inputs
        known: Ticket | None = request.ticket
        with unless_it_fails():
            form = known.form if known else self.planner.form(variant, inputs)
            plan = self.planner.plan(variant, form, inputs)
            if known and known.plan is plan:
                return known
            if plan and (numbers := plan.admission.admit(form, inputs)) is not None:
                key = plan.program, form.shared, shared_values(inputs, form), request.modes
                outline = plan.admission.outline(form, inputs)
                return Ticket(plan, form, form.rows(inputs), outline, numbers, key)
        return None

    def _batch(self, requests: list[Request]) -> Batch:
        """Choose the calls that run with the first, from some that may."""
        first, limit = requests[0], self._limit
        while True:
            sizes, rows = zip(
                *((r.ticket.form.sizes, r.ticket.rows) for r in requests), strict=True
            )
            chosen = [requests[i] for i in companions(sizes, rows, limit)]
            batch = _padded(chosen)
            if batch is None:
                requests = [r for r in requests if r.ticket.form == first.ticket.form]
            elif len(batch.requests) < len(chosen):
                requests = [r for r in requests if r in batch.requests or r not in chosen]
            elif len(chosen) == 1 or _objection(batch) is None:
                return batch
            else:
                limit = len(chosen) - 1

    def _run_or_halve(self, batch: Batch) -> None:
        """If a batch fails, try each half, until the calls that are to blame stand alone."""
        requests, half = batch.requests, len(batch.requests) // 2
        if not half:
            requests[0].finish(None)
            return
        with unless_it_fails():
            answers = _answers(batch)
            self._counts.merged += sum(outputs is not None for outputs in answers)
            for request, outputs in zip(requests, answers, strict=True):
                request.finish(outputs)
            return
        for part in (requests[half:], requests[:half]):
            self._run_or_halve(batch._replace(requests=part))


def _run_alone(request: Request) -> None:
    request.finish(request.variant.run(*request.inputs))


def _objection(batch: Batch) -> str | None:
    first, rows = batch.requests[0], sum(request.ticket.rows for request in batch.requests)
    plan: BatchPlan = first.ticket.plan
    return plan.program.objection(batch.form, first.inputs, rows)


def _padded(requests: Sequence[Request]) -> Batch | None:
    """Return a batch of those calls that may be padded, or None if the first may not."""
    first: Ticket = requests[0].ticket
    forms = {request.ticket.form: request.inputs for request in requests}
    if len(forms) == 1:
        return Batch(requests, first.form)
    whole = first.form._replace(sizes=tuple(map(max, *(form.sizes for form in forms))))
    smallest = forms[min(forms, key=lambda form: form.sizes)]
    with unless_it_fails():
        proof = first.plan.program.padding.find([*forms, whole], smallest)
        dims = first.plan.admission.outline(whole, requests[0].inputs).dims
        fit = [
            r
            for r in requests
            if r.ticket.outline.dims == dims and proof.holds_for(r.ticket.form, r.inputs)
        ]
        if requests[0] in fit and not proof.differing(whole, smallest):
            return Batch(fit, whole, proof)
    return None


def _answers(batch: Batch) -> list[list[Tensor] | None]:
    """Run a batch, and return each call's outputs, or None for one that must run again alone."""
    requests, form, proof = batch
    tickets: list[Ticket] = [request.ticket for request in requests]
    calls, total = [request.inputs for request in requests], sum(t.rows for t in tickets)
    outputs = tickets[0].plan.program.run(form.join(calls, proof.fills if proof else None))
    if proof and not proof.hid_padding(form, calls, outputs):
        raise Unmergeable("a mask did not hide the padding")
    # A NaN may come from the padding, or from a kernel that the call alone would not have used.
    parts = tickets[0].outline.parts
    suspect = [i for i in parts if outputs[i].is_floating_point() and outputs[i].sum().isnan()]
    answers: list[list[Tensor] | None] = []
    start = 0
    for ticket in tickets:
        own = {i: number.clone() for i, number in ticket.numbers.items()}
        for i, part in ticket.outline.parts.items():
            own[i] = part.of(outputs[i], start, ticket.rows, total)
        has_nan = any(own[i].isnan().any() for i in suspect)
        answers.append(None if has_nan else [own[i] for i in range(len(own))])
        start += ticket.rows
    return answers
