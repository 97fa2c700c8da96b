"""Have `torch.export` trace a program, for a compiler that needs a formula for every size."""

import inspect
import keyword
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from structio.errors import DeviceError, Error
from structio.executors.portable.checks import check_message
from structio.executors.portable.modules import compiling
from structio.ops.library import DECOMPOSITIONS
from structio.program import Program, origin_of, spec_of
from structio.program.checks import CHECK_SHAPE, CHECK_THAT, RAISE_IF
from structio.program.sizes import varies
from structio.torch_private.dispatch import autocast_disabled
from structio.torch_private.exporting import ASSERT_TENSOR, assume, attend, sizes_stay_symbolic


def identifiers(paths: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    """Spell each path as a name that Python and C accept, and that no other has."""
    names: dict[str, None] = {}
    for path in paths:
        name = re.sub(r"[^0-9A-Za-z]+", "_", path).strip("_")
        if not name[:1].isalpha() or keyword.iskeyword(name):
            name = f"tensor_{name}".rstrip("_")
        base, number = name, 1
        while name in names or name in taken:
            name, number = f"{base}_{number + 1}", number + 1
        names[name] = None
    return list(names)


def to_exported_program(
    program: Program, weights: Sequence[Tensor], examples: Sequence[Tensor]
) -> torch.export.ExportedProgram:
    """Export a program that has been through `lower_checks`. Its checks become assertions.

    The result shares the weights' memory. Whatever torch assumes of the sizes is asserted too.
    """
    # The node that is being exported, for an error to name.
    current: list[fx.Node] = []

    def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        current[:] = [node]
        return _record(node, args, kwargs)

    def forward(self: nn.Module, *inputs: Tensor) -> tuple[Tensor, ...]:
        held = [getattr(self, name) for name in weight_names]
        outputs = program.interpret([*held, *inputs], call)
        current.clear()
        # Runtimes need outputs that are contiguous and share memory with no other value.
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in outputs)

    # The exporter names its inputs after the parameters.
    names = ["self", *identifiers((node.meta["name"] for node in program.inputs), ["self"])]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    module = type("Exported", (nn.Module,), {"forward": forward})()
    weight_names = identifiers((node.meta["name"] for node in program.weights), dir(module))
    sizes = [
        {dim: torch.export.Dim.AUTO for dim, size in enumerate(spec.shape) if varies(size)}
        for spec in map(spec_of, program.inputs)
    ]
    try:
        with compiling(), autocast_disabled(), sizes_stay_symbolic():
            for name, tensor in zip(weight_names, map(plain, weights), strict=True):
                tensor = tensor.clone() if tensor.is_inference() else tensor
                module.register_buffer(name, tensor, persistent=False)
            return torch.export.export(
                module,
                tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in examples),
                dynamic_shapes=tuple(sizes) if any(sizes) else None,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    except Error:
        raise
    except Exception as error:
        where = "".join(f" {node.target} at {origin_of(node)}" for node in current)
        raise DeviceError(
            f"torch.export cannot hold{where or ' the program'}: {first_line(error)}"
        ) from error


def plain(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values, in order."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _record(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
    """Run one node on the exporter's fake tensors, which records it."""
    target: Any = node.target
    if target is CHECK_THAT:
        assume(args[0], check_message(node))
        return None
    if target is RAISE_IF:
        return ASSERT_TENSOR(args[0].logical_not(), args[2])
    if target is CHECK_SHAPE:
        for actual, expected in zip(args[0].shape, args[1], strict=True):
            assume(actual == expected, check_message(node))
        return None
    if target is torch.ops.aten.scaled_dot_product_attention.default:
        return attend(*args, **kwargs)
    if target not in DECOMPOSITIONS and getattr(target, "namespace", "") == "structio":
        raise TypeError("it runs only in Python. Take it out of the model.")
    if kwargs.get("generator") is not None:
        raise TypeError("it draws from a generator of its own. Use torch's default one.")
    # On fake tensors, a decomposition keeps the sizes that vary.
    return DECOMPOSITIONS.get(target, target)(*args, **kwargs)
