"""Make the `Trace` from a finished run: the program, and how it connects to the call and model."""

from collections.abc import Collection

import torch

from structio.errors import TraceError
from structio.program import Program
from structio.program.layout import overlaps
from structio.state.places import Place
from structio.state.readers import objects_near
from structio.torch_private.dispatch import default_device
from structio.torch_private.subclasses import can_flatten
from structio.torch_private.tensors import unsupported_tensor
from structio.trace.attempt import Attempt, Outcome
from structio.trace.python import narrowing
from structio.trace.record import aliasing, scripted
from structio.trace.record.memory import External, TracedMemory
from structio.trace.record.tape import Step
from structio.trace.result import Leaf, Outside, Trace
from structio.trace.sizes import leaks
from structio.trace.sizes.unused import keep_unused
from structio.tree import kinds
from structio.tree.constants import EXACT, type_name
from structio.tree.flatten import Flat


def assemble(attempt: Attempt, outcome: Outcome) -> Trace:
    snapshot, memory, mode = attempt.snapshot, attempt.memory, attempt.function_mode
    _refuse_hidden_values(attempt, outcome)
    _refuse_opaque_tensors(attempt)
    mode.check_unfollowed()
    for pair in attempt.recorder.layout_use.told_apart():
        if pair.depends_on_sizes:
            raise leaks.NeedsNumbers(pair.origin)
    leaves = _leaves(attempt, outcome.result)
    keep_unused(memory, attempt.outputs.steps)

    model_edits = [(target, edit) for target, edit in outcome.edits if isinstance(target, Place)]
    replaced = narrowing.replaced_places(model_edits)
    program, weights, inputs, constants = _program(memory, attempt.outputs.steps, replaced)
    tensors = [external.tensor for external in (*inputs, *weights)] if program.writes else []
    seen = mode.seen | {id(external.tensor) for external in memory.externals.values()}
    settings = attempt.observer.settings
    if attempt.recorder.uses_defaults:
        settings |= {torch.get_default_dtype, default_device}
    # Which element gets which random number depends on the layout, and a script reads it unseen.
    uses_layout = bool(attempt.recorder.generators or scripted.first_script(snapshot))
    uses_layout = uses_layout or attempt.recorder.layout_use.matters(outcome.result.tensors)
    return Trace(
        program=program,
        weights=[*(external.source for external in weights), *constants],
        inputs=[external.source for external in inputs],
        result=outcome.result.structure,
        leaves=leaves,
        edits=outcome.edits,
        pinned=_pinned(attempt, {target for target, _ in outcome.edits}),
        state=narrowing.relied_state(
            snapshot, model_edits, seen, mode.asked_for_gradients, memory.growing
        ),
        settings={setting: setting() for setting in settings},
        distinct=snapshot.compares_identity or len(outcome.edits) > len(model_edits),
        overlap=overlaps(tensors, set(program.writes.values())),
        generators=narrowing.lasting_generators(snapshot, attempt.recorder.generators),
        traits=attempt.arguments.traits(),
        any_strides=not uses_layout,
        asks_layout=attempt.recorder.layout_use.is_asked or bool(attempt.recorder.generators),
        compares_tensors=snapshot.compares_identity
        and (attempt.monitor.compared_tensors or not memory.symbols.enabled),
        overwritten=narrowing.overwritten(snapshot, model_edits),
        outputs=[*attempt.outputs.values, *(memory.current(e.tensor) for e in memory.written())],
    )


def _leaves(attempt: Attempt, result: Flat) -> dict[int, Leaf]:
    """Say how a call gets each tensor of the result: from the model, or from the program."""
    own, computed = {}, {}
    for index, tensor in zip(result.structure.leaves, result.tensors, strict=True):
        if place := attempt.snapshot.places.get(id(result.objects[index])):
            own[index] = Leaf(None, place)
        else:
            computed[index] = tensor
    return own | attempt.recorder.aside(attempt.outputs.plan, computed)


def _program(
    memory: TracedMemory, results: list[Step], replaced: Collection[Place]
) -> tuple[Program, list[External], list[External], list[torch.Tensor]]:
    """Return the program, its weights, its inputs, and the constants that follow its weights.

    `replaced` are the model's tensors that each call swaps for others, so they are inputs.
    """
    tape, written = memory.tape, memory.written()
    outputs = [*results, *(aliasing.read(tape, external.value) for external in written)]
    first_use = {e.placeholder: float(len(tape.steps)) for e in written} | tape.needed(outputs)
    used = [external for external in memory.externals.values() if external.placeholder in first_use]
    inputs: list[External] = []
    weights: list[External] = []
    # In the order of use, so that calls whose keys come in another order give one program.
    for external in sorted(used, key=lambda external: first_use[external.placeholder]):
        varies = isinstance(external.source, int) or external.source in replaced
        (inputs if varies or external.shadow is not None else weights).append(external)
    constants = {step: value for step, value in tape.constants.items() if step in first_use}
    writes = {len(results) + i: inputs.index(external) for i, external in enumerate(written)}
    weight_names = {external.placeholder: external.name for external in weights}
    weight_names |= {step: f"constant {i}" for i, step in enumerate(constants)}
    input_names = {external.placeholder: external.name for external in inputs}
    program = tape.program(first_use, weight_names, input_names, outputs, writes)
    return program, weights, inputs, list(constants.values())


def _pinned(attempt: Attempt, changed: Collection[Outside]) -> dict[int, object]:
    """Return the containers among the arguments that are parts of the model too."""
    structure, found = attempt.flat.structure, {}
    for index, value in enumerate(attempt.flat.objects):
        place = attempt.snapshot.places.get(id(value))
        if place is None or not structure.nodes[index].kind.mutable:
            continue
        if index not in attempt.arguments.lent and (index in changed or place in changed):
            raise TraceError(
                f"The model changes {structure.node_paths[index]}, which it also holds as "
                f"{place.path}. Let it reach that object in one way only."
            )
        found[index] = value
    return found


def _refuse_hidden_values(attempt: Attempt, outcome: Outcome) -> None:
    """Refuse a closure, key or the like that would give every call this call's tensor or size."""
    memory, places, result = attempt.memory, attempt.snapshot.places, outcome.result.structure
    keys = [key for _, edit in outcome.edits for key in (*edit.set_keys, *edit.removed_keys)]
    if memory.symbols.enabled and (attempt.purge_caches() or leaks.hides_symbol(keys, places)):
        raise leaks.NeedsNumbers(memory.tape.origin)
    for index, node in enumerate(result.nodes):
        whole = node.kind in (kinds.CONSTANT, kinds.SEALED) or node.kind.split
        fixed = [node.meta] if whole else node.keys or ()
        if memory.symbols.enabled and leaks.hides_symbol(fixed, places):
            raise leaks.NeedsNumbers(memory.tape.origin)
        holders = (v for v in fixed if type(v) not in EXACT and id(v) not in places)
        for holder in holders:
            tensors = objects_near(holder, torch.Tensor, places)
            if any(memory.known(tensor) and id(tensor) not in places for tensor in tensors):
                raise TraceError(
                    f"The model's {result.node_paths[index]} keeps a tensor of the call "
                    f"inside a {type_name(type(holder))}, where it cannot be replaced. "
                    "Return the tensor in a container."
                )


def _refuse_opaque_tensors(attempt: Attempt) -> None:
    """Refuse an unsupported tensor that the model looked at, even if no operation took it."""
    for place in attempt.snapshot.places.values():
        used = place.is_tensor and id(place.obj) in attempt.function_mode.seen
        if used and not can_flatten(place.form.cls) and (why := unsupported_tensor(place.obj)):
            raise TraceError(
                f"The model uses {place.name}, which is {why}. Make it a plain tensor, or a "
                "subclass that lists the tensors inside it with __tensor_flatten__."
            )
