"""Find an operation's relatives by their schemas."""

import functools
from typing import Any

import torch

from structio.program.functional import functional_form
from structio.torch_private.operators import Operator, schema_of


@functools.cache
def written_parameters(op: Operator) -> tuple[str, ...]:
    arguments = schema_of(op).arguments
    return tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)


def _parameters(op: Operator, without: str = "") -> list[tuple[str, str]]:
    arguments = schema_of(op).arguments
    return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name != without]


def _overloads(op: Operator, name: str) -> list[Any]:
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [other for other in found if not written_parameters(other)]


@functools.cache
def functional_twin(op: Operator) -> Operator | None:
    """Return the overload that returns what `op` writes, after any other results of `op`."""
    if op.namespace != "aten":
        # Only torch's own names say which operations are relatives.
        views = any(r.alias_info and not r.alias_info.is_write for r in schema_of(op).returns)
        return None if views else functional_form(op)
    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [kind for _, kind in _parameters(op)]
    takes_out = any(argument.is_out for argument in schema_of(op).arguments)
    for twin in (*_overloads(op, f"{stem}_functional"), *_overloads(op, stem)):
        found = _parameters(twin)
        if takes_out:  # A factory's twin takes from its options what `op` takes from `out`.
            own = dict(_parameters(op))
            found = [(n, kind) for n, kind in found if n in own or n not in _TENSOR_OPTIONS]
        if [kind for _, kind in found] == wanted:
            return twin  # type: ignore[no-any-return]
    return None


_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def with_generator(op: Operator) -> Operator | None:
    """Return the overload of a random operation that takes a generator."""
    wanted = _parameters(op, without="generator")
    for other in (op, *_overloads(op, op.overloadpacket.__name__)):
        if "generator" in dict(_parameters(other)) and _parameters(other, "generator") == wanted:
            return other
    return None


@functools.cache
def parameter_names(op: Operator) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema_of(op).arguments)
