"""Operator overloads and their schemas."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from structio.torch_private.names import exists, find, private

if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
else:
    Operator = private(torch)._ops.OpOverload

__all__ = ["Operator"]

_C = private(torch._C)


def schema_of(op: Operator) -> torch.FunctionSchema:
    found = find(op, "_schema")
    schema: torch.FunctionSchema = (
        found if exists(found) else _C._get_schema(*op.name().partition(".")[::2])
    )
    return schema


def is_dispatched(op: Operator) -> bool:
    """Whether `op` has kernels, unlike TorchScript's built-ins for lists, text and files."""
    return bool(_C._dispatch_has_kernel(op.name()))


@functools.cache
def returns_nothing(op: Operator) -> bool:
    return not schema_of(op).returns


@functools.cache
def parameters_of(op: Operator) -> dict[str, tuple[int, Any]]:
    """Return the position and the default of each parameter, by its name."""
    return {a.name: (i, a.default_value) for i, a in enumerate(schema_of(op).arguments)}


def argument_named(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    """Return a call's argument or its default, or None if `op` has no such parameter."""
    if name not in parameters_of(op):
        return None
    position, default = parameters_of(op)[name]
    return args[position] if position < len(args) else kwargs.get(name, default)


def named_arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by name, defaults included."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for name, (position, default) in parameters_of(op).items()
    }


@functools.cache
def declares_view(op: Operator) -> bool:
    """Whether the schema says that the result may share memory with the first argument."""
    return any(
        r.alias_info is not None and not r.alias_info.is_write for r in schema_of(op).returns
    )
