"""Tensors and programs as plain data, which Ray sends without going through `torch.save`."""

import importlib
import operator
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.errors import DeviceError
from structio.program import Program
from structio.torch_private.storage import borrowed

_GETITEM = "getitem"


class PackedTensor(NamedTuple):
    #: A NumPy array of bytes, which Ray copies into shared memory if it is large.
    data: Any
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device


def pack(tensor: torch.Tensor) -> PackedTensor:
    # A copy, because NumPy would stop the caller from ever resizing the original.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return PackedTensor(
        flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape), tensor.device
    )


def unpack(packed: PackedTensor) -> torch.Tensor:
    """Return a tensor with memory of its own: Ray's is read-only and shared."""
    tensor = torch.empty(packed.shape, dtype=packed.dtype, device="cpu")
    if tensor.numel():
        borrowed(tensor).view(-1).view(torch.uint8).numpy()[:] = packed.data
    return tensor.to(packed.device)


@dataclass(frozen=True)
class _Reference:
    position: int


class _Node(NamedTuple):
    op: str
    target: str
    arguments: Any
    meta: dict[str, Any]


class PackedProgram(NamedTuple):
    nodes: list[_Node]
    weight_count: int
    exact: bool
    #: Modules named as the namespaces of its operations, such as torchvision.
    modules: list[str]


def pack_program(program: Program) -> PackedProgram:
    references: dict[fx.Node, Any] = {
        node: _Reference(i) for i, node in enumerate(program.graph.nodes)
    }
    nodes = [
        _Node(
            node.op,
            _GETITEM if node.target is operator.getitem else str(node.target),
            fx.node.map_arg((node.args, node.kwargs), references.__getitem__),
            dict(node.meta),
        )
        for node in program.graph.nodes
    ]
    spaces = {getattr(node.target, "namespace", "aten") for node in program.operations}
    modules = sorted(spaces & sys.modules.keys())
    return PackedProgram(nodes, program.weight_count, program.exact, modules)


def unpack_program(packed: PackedProgram) -> Program:
    for module in ("structio.ops", *packed.modules):
        importlib.import_module(module)
    graph, made = fx.Graph(), list[fx.Node]()

    def resolve(item: Any) -> Any:
        return made[item.position] if isinstance(item, _Reference) else item

    for node in packed.nodes:
        args, kwargs = fx.node.map_aggregate(node.arguments, resolve)
        target = _operation(node) if node.op == "call_function" else node.target
        made.append(graph.create_node(node.op, target, tuple(args), dict(kwargs)))
        made[-1].meta = node.meta
    return Program(graph, packed.weight_count, exact=packed.exact)


def _operation(node: _Node) -> Any:
    if node.target == _GETITEM:
        return operator.getitem
    try:
        return pkgutil.resolve_name(f"torch:ops.{node.target}")
    except AttributeError:
        raise DeviceError(
            f"Ray's workers do not have {node.target}, used at {node.meta.get('origin')}. "
            "Name the module that defines it in Ray(imports=[...])."
        ) from None
