"""Answer the call of a loaded model inside another model's trace, which takes in its program."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from structio.dims import ANY, Varying
from structio.errors import TraceError
from structio.ops.hints import tracing
from structio.program import CHECKS
from structio.program.graph import call_target
from structio.program.sizes import PLAIN_FUNCTIONS, READ_NUMBER, READ_SIZE
from structio.runtime.entry import generate_inlined
from structio.runtime.variant import Variant
from structio.signature.binding import Call
from structio.state.places import Place
from structio.torch_private.dispatch import autocast_disabled, unobserved

#: A trace follows these operations only as the Python that they came from.
_AS_PYTHON = CHECKS | {read: PLAIN_FUNCTIONS[read] for read in (READ_SIZE, READ_NUMBER)}


def run_inlined(variant: Variant, call: Call) -> Any:
    """Interpret a variant's program and build its result, or raise `CheckFailed`.

    The variant was chosen unseen, so the outer trace is shown all that the choice relied on.
    """
    trace = variant.trace
    if any(isinstance(target, Place) for target, _ in trace.edits):
        raise TraceError(
            "A loaded model that replaces tensors of its own cannot be a part of a wrapped model. "
            "Call it outside, or have the original write its state in place and save it again."
        )

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with autocast_disabled():
            outputs = trace.program.interpret([*variant.weight_tensors(), *inputs], _call)
        return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

    with unobserved():
        answer = generate_inlined(variant, call, run)
    if tracing.settings is not None:
        tracing.settings.update(trace.settings)
    _show_sizes(call)
    for index, tensor in zip(call.flat.structure.leaves, call.flat.tensors, strict=True):
        if index not in variant.any_strides:
            tensor.stride()
    return answer(call.flat.objects)


def _call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    function = _AS_PYTHON.get(node.target)
    return function(*args, **kwargs) if function else call_target(node, args, kwargs)


def _show_sizes(call: Call) -> None:
    """Test the sizes that the signature fixes or bounds. Each test becomes a check of the trace."""
    structure, named = call.flat.structure, dict[str, int]()
    for index, tensor in zip(structure.leaves, call.flat.tensors, strict=True):
        for allowed, size in zip(structure.nodes[index].meta.shape, tensor.shape, strict=True):
            if not isinstance(allowed, Varying):
                bool(size == allowed)
            elif allowed is not ANY:
                count, left = divmod(size - allowed.offset, allowed.scale)
                first = named.setdefault(allowed.name, count) if allowed.name else count
                is_below = allowed.high is None or count <= allowed.high
                all((left == 0, count == first, count >= allowed.low, is_below))
