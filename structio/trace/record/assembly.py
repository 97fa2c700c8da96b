"""Make the `Program` from a finished tape: which tensors are weights, inputs and effects."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from structio.program import Program
from structio.program.layout import overlaps
from structio.state.places import Place
from structio.trace.record import aliasing
from structio.trace.record.memory import External, Memory
from structio.trace.record.outputs import Outputs
from structio.trace.result import Outside


class Assembly(NamedTuple):
    """The fields of a `Trace` that have these names."""

    program: Program
    weights: list[Place | torch.Tensor]
    inputs: list[Outside]
    overlap: frozenset[tuple[int, int, int]]
    outputs: list[torch.Tensor]


def assemble(memory: Memory, planned: Outputs, replaced: Collection[Place]) -> Assembly:
    """`replaced` are the model's tensors that each call swaps for others: they are inputs."""
    tape, results = memory.tape, planned.steps
    written = [external for external in memory.externals.values() if external.shadow is not None]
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
    position = {external: index for index, external in enumerate(inputs)}
    writes = {len(results) + i: position[external] for i, external in enumerate(written)}
    weight_names = {external.placeholder: external.name for external in weights}
    weight_names |= {step: f"constant {i}" for i, step in enumerate(constants)}
    input_names = {external.placeholder: external.name for external in inputs}
    tensors = [external.tensor for external in (*inputs, *weights)] if writes else []
    return Assembly(
        tape.program(first_use, weight_names, input_names, outputs, writes),
        [*(external.source for external in weights), *constants.values()],
        [external.source for external in inputs],
        overlaps(tensors, set(writes.values())),
        [*planned.values, *(memory.current(external.tensor) for external in written)],
    )
