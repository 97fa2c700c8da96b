"""Do for one call what merging it would need, and say what came of that."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from structio.interrupts import unless_it_fails
from structio.program import spec_of, varies
from structio.runtime.merging.batch_program import BatchProgram
from structio.runtime.merging.joining import CallForm
from structio.runtime.merging.padding import SizeRefused
from structio.runtime.merging.planning import Planner
from structio.runtime.merging.row_check import Unmergeable
from structio.runtime.variant import Variant, inputs_of
from structio.signature.binding import Call

#: With `executor="auto"`, the executors race on a batch of this many rows.
_RACED_ROWS = 8
#: A call of up to this length is compared with a longer one, since a shorter may be a special case.
_SHORT = 16


def rehearse(planner: Planner, variants: Sequence[Variant], call: Call, races: bool) -> str:
    """Plan for the first of these variants that takes the call. With `races`, decide a batch's."""
    planner.follow_weights(variants)
    for variant in variants:
        inputs = inputs_of(variant.trace, variant.laid_out(call))
        form = planner.form(variant, inputs)
        with unless_it_fails():
            try:
                plan = planner.plan(variant, form, inputs)
                if plan is None or plan.admission.admit(form, inputs) is None:
                    continue
            except Unmergeable as error:
                return f"It would not be merged with other calls, because {error}."
            if races:
                plan.program.decide_race(form.join([form.first_row(inputs)] * _RACED_ROWS))
            sentences = (
                _padding(plan.program, form, inputs, axis, name)
                for axis, name in _axes(variant, form)
            )
            return " ".join(["It can be merged with other calls.", *filter(None, sentences)])
    return "It would not be merged with other calls, because it fails or takes a new path."


def _axes(variant: Variant, form: CallForm) -> Iterator[tuple[list[int], str]]:
    """Yield the positions of the sizes that may vary and are equal, with a name for them."""
    paths, trace = variant.conditions.structure.node_paths, variant.trace
    dims = [
        (varies(size), f"dimension {dim} of {paths[at]}")
        for i, (at, node) in enumerate(zip(trace.inputs, trace.program.inputs, strict=True))
        if i in form.joined and isinstance(at, int)
        for dim, size in enumerate(spec_of(node).shape[1:], 1)
    ]
    groups = collections.defaultdict[int, list[int]](list)
    for position, size in enumerate(form.sizes):
        if dims[position][0]:
            groups[size].append(position)
    return ((axis, dims[axis[0]][1]) for axis in groups.values())


def _padding(
    program: BatchProgram, form: CallForm, inputs: Sequence[Tensor], axis: list[int], name: str
) -> str | None:
    """Say whether calls may differ along an axis, unless the model takes only one size there."""
    # One more than a power of two would double the sizes that the proof has to cover.
    for step in (-1, 1) if form.sizes[axis[0]] > _SHORT else (1, -1):
        sizes = tuple(size + step * (i in axis) for i, size in enumerate(form.sizes))
        if program.objection(other := form._replace(sizes=sizes), inputs, 2):
            continue
        try:
            with contextlib.suppress(SizeRefused):
                proof = program.padding.find([form, other], inputs, is_real=False)
                for each in (form, other):
                    proof.require_tables(each, inputs)
                return f"They may differ in {name}."
        except Unmergeable as error:
            return f"They must be equal in {name}, which cannot be padded because {error}."
    return None
