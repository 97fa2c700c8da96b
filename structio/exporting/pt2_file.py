"""Write a program as a file for `torch.export.load`."""

import builtins
import functools
import io
import keyword
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from structio.archive.container import replacing
from structio.errors import ArchiveError
from structio.executors.portable.checks import lower_checks
from structio.executors.portable.modules import compiling
from structio.executors.portable.torch_export import identifiers, plain
from structio.executors.staging.numbers import decomposed
from structio.exporting.branches import Body, leaves_of, programs_of
from structio.exporting.interface import Interface
from structio.exporting.pt2_graph import ExportedGraph, refuse_operations
from structio.interrupts import is_interrupt
from structio.program import spec_of, varies
from structio.program.checks import CHECK_VALUE
from structio.program.graph import call_target
from structio.torch_private.dispatch import autocast_disabled
from structio.torch_private.exporting import FakeValues, flat_call
from structio.verify import rehearsal
from structio.verify.first_run import VerifyFile

#: The code that torch generates for a graph may use these names, so no input may hide them.
_GLOBALS = {*dir(builtins), "self", "torch", "math", "inf", "nan", "device", "pytree", "fx_pytree"}
#: torch hangs the weights on a module that has these attributes, so none may be named alike.
_ATTRIBUTES = {
    *dir(fx.GraphModule(nn.Module(), fx.Graph())),
    *"range_constraints constants validate_inputs _guards_fn _in_spec _out_spec".split(),
}


def exported_program(body: Body, state: Mapping[str, Tensor]) -> torch.export.ExportedProgram:
    """Return a program in `torch.export`'s form. It shares the weights' memory.

    Weights that the model's `state` names go in its `state_dict`, and the rest in its constants.
    """
    interface = leaves_of(body)[0]
    pairs = (zip(x.program.weights, x.weights, strict=True) for x in programs_of(body))
    weights = {id(weight): (node, weight) for each in pairs for node, weight in each}
    names = [
        f"{name}_" if name in _GLOBALS else name for name in identifiers(interface.input_names)
    ]
    specs = _weight_specs([node.meta["name"] for node, _ in weights.values()], state, names)
    with compiling(), autocast_disabled():
        examples = tuple(x.clone() for x in _larger_examples(interface) or interface.examples)
        stored, constants = dict[str, Any](), dict[str, Any]()
        copy, held = ExportedGraph(FakeValues()), {}
        for (node, weight), spec in zip(weights.values(), specs, strict=True):
            held[id(weight)] = copy.add_placeholder(node, spec.arg.name)
            holder = constants if spec.persistent is False else stored
            holder[str(spec.target)] = _storable(weight, spec.kind is InputKind.PARAMETER)
        for declared in zip(interface.program.inputs, examples, interface.dims, strict=True):
            copy.declare_sizes(*declared)
        inputs = [*map(copy.add_placeholder, interface.program.inputs, names)]
        specs += (InputSpec(InputKind.USER_INPUT, TensorArgument(name), None) for name in names)
        outputs = [
            OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None)
            for node in copy.add_outputs(_add_body(copy, body, held, inputs))
        ]
        return torch.export.ExportedProgram(
            root=copy.sides,
            graph=copy.graph,
            graph_signature=ExportGraphSignature(specs, outputs),
            state_dict=stored,
            range_constraints=copy.fakes.ranges,
            module_call_graph=flat_call(names, len(outputs)),
            example_inputs=(examples, {}),
            constants=constants,
        )


def _add_body(
    copy: ExportedGraph, body: Body, weights: Mapping[int, fx.Node], inputs: list[fx.Node]
) -> list[fx.Node]:
    """Add what a body computes, and return its results. `weights` go by their tensors' `id`."""
    if isinstance(body, Interface):
        program = decomposed(lower_checks(body.program))
        refuse_operations(program)
        return copy.add_program(program, [*(weights[id(x)] for x in body.weights), *inputs])

    def add_side(side: Body, inner: ExportedGraph, operands: list[fx.Node]) -> list[fx.Node]:
        held = dict(zip(weights, operands, strict=False))
        return _add_body(inner, side, held, operands[len(weights) :])

    (holds,) = _add_body(copy, body.test, weights, inputs)
    sides = [functools.partial(add_side, side) for side in (body.then, body.otherwise)]
    return copy.add_cond(holds, sides, [*weights.values(), *inputs])


def _weight_specs(
    names: Sequence[str], state: Mapping[str, Tensor], input_names: Sequence[str]
) -> list[InputSpec]:
    """Say where each weight is kept: under its name in `state` if it can be, or else a new one."""
    unclaimed = {name: x for name, x in state.items() if _can_name_weight(name)}
    taken = {*input_names, *(name.split(".")[0] for name in unclaimed)}
    specs = []
    for name, new in zip(names, identifiers((f"w_{name}" for name in names), taken), strict=True):
        original, argument = unclaimed.pop(name, None), TensorArgument(new)
        if isinstance(original, nn.Parameter):
            specs.append(InputSpec(InputKind.PARAMETER, argument, name))
        else:
            known = original is not None
            specs.append(InputSpec(InputKind.BUFFER, argument, name if known else new, known))
    return specs


def _can_name_weight(name: str) -> bool:
    """Whether the code that torch generates for a graph could reach a weight by this path."""
    steps = name.split(".")
    spellable = all(
        re.fullmatch(r"[\w -]+", step) and not keyword.iskeyword(step) for step in steps
    )
    return spellable and steps[0] not in _ATTRIBUTES


def _storable(weight: Tensor, is_parameter: bool) -> Tensor:
    tensor = plain(weight)
    # torch writes whole storages, and can lose the values of weights that each use part of one.
    if tensor.is_inference() or tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone()
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _larger_examples(interface: Interface) -> list[Tensor] | None:
    """Return other examples, in which each size that varies is 2 or more, if the program runs.

    AOTInductor takes a size to be fixed if its example is 0 or 1, and does not check it afterwards.
    """
    varying = [
        [dim for dim, size in enumerate(spec_of(node).shape) if varies(size)]
        for node in interface.program.inputs
    ]
    pairs = list(zip(interface.examples, varying, strict=True))
    least = min((x.shape[dim] for x, dims in pairs for dim in dims), default=2)
    if least >= 2:
        return None

    def grown(x: Tensor, dims: list[int], step: int) -> Tensor:
        shape = tuple(max(n + step, 2) if dim in dims else n for dim, n in enumerate(x.shape))
        return x if x.shape == shape else x.new_zeros(shape)

    # The second try grows all sizes alike. That keeps a difference between two of them, such as
    # the lengths of a cache and of its mask.
    for step in (0, 2 - least):
        larger = [grown(x, dims, step) for x, dims in pairs]
        if _takes_shapes(interface, larger):
            return larger
    return None


def _takes_shapes(interface: Interface, inputs: Sequence[Tensor]) -> bool:
    """Whether the program runs on these inputs, if their values are not checked."""

    def call(node: fx.Node, args: Any, kwargs: Any) -> object:
        return None if node.target is CHECK_VALUE else call_target(node, args, kwargs)

    tensors = [*interface.weights, *inputs]
    try:
        with rehearsal(), torch.random.fork_rng({x.device for x in tensors if x.is_cuda}):
            interface.program.interpret(tensors, call)
    except Exception as error:
        if is_interrupt(error):
            raise
        return False
    return True


def write_pt2(
    path: Path, program: torch.export.ExportedProgram, notes: Mapping[str, str], verify: VerifyFile
) -> None:
    extra = {f"{name}.json": text for name, text in notes.items()}

    def check(written: Path) -> None:
        module = functools.cache(
            lambda: torch.export.load(io.BytesIO(written.read_bytes())).module()
        )
        verify("torch.export", lambda *inputs: module()(*inputs))

    with replacing(path, check) as file:
        try:
            torch.export.save(program, file, extra_files=extra)
        except RuntimeError as error:
            raise ArchiveError(f"torch.export cannot save the program: {error}") from error
