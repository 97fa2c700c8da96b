"""Tensors and programs as plain data, which Ray sends without going through `torch.save`."""

import importlib
import sys
from typing import Any, NamedTuple

import torch

from structio.errors import DeviceError
from structio.program import Program, TensorSpec
from structio.program.serial import (
    UnencodableArgument,
    UnknownOperation,
    decode_program,
    encode_program,
)
from structio.torch_private.operators import Operator, schema_of
from structio.torch_private.storage import borrowed


class PackedTensor(NamedTuple):
    #: A NumPy array of bytes, which Ray copies into shared memory if it is large.
    data: Any
    dtype: torch.dtype
    shape: tuple[int, ...]


def pack(tensor: torch.Tensor) -> PackedTensor:
    # A copy, because NumPy would stop the caller from ever resizing the original.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return PackedTensor(flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))


def unpack(packed: PackedTensor, device: torch.device) -> torch.Tensor:
    """Return a tensor with memory of its own: Ray's is read-only and shared."""
    tensor = torch.empty(packed.shape, dtype=packed.dtype, device="cpu")
    if tensor.numel():
        borrowed(tensor).view(-1).view(torch.uint8).numpy()[:] = packed.data
    return tensor.to(device)


class PackedProgram(NamedTuple):
    data: dict[str, Any]
    #: Modules named as the namespaces of its operations, such as torchvision.
    modules: list[str]


def pack_program(program: Program) -> PackedProgram:
    spaces = {getattr(node.target, "namespace", "aten") for node in program.operations}
    try:
        return PackedProgram(encode_program(program), sorted(spaces & sys.modules.keys()))
    except UnencodableArgument as problem:
        raise DeviceError(f"Ray's workers cannot be sent {problem}.") from None


def unpack_program(packed: PackedProgram) -> Program:
    for module in ("structio.ops", *packed.modules):
        importlib.import_module(module)
    try:
        return decode_program(packed.data)
    except UnknownOperation as operation:
        raise DeviceError(
            f"Ray's workers do not have {operation}. "
            "Name the module that defines it in Ray(imports=[...])."
        ) from None


def move_program(program: Program, device: torch.device) -> None:
    """Edit a program so that every tensor that it takes or makes is on `device`."""

    def moved(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return value._replace(device=device)
        if type(value) is tuple:
            return tuple(map(moved, value))
        return device if isinstance(value, torch.device) else value

    for node in program.graph.nodes:
        node.meta["spec"] = moved(node.meta.get("spec"))
        if isinstance(node.target, Operator):
            node.args = moved(node.args)
            if any(a.name == "device" and a.kwarg_only for a in schema_of(node.target).arguments):
                node.update_kwarg("device", device)
