"""Ways to find a model's use of the padded size, which its program holds only as a number."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from structio.program import Program, origin_of, spec_of
from structio.program.sizes import READ_NUMBER, READ_SIZE, is_number
from structio.runtime.pipeline.influence.marks import name_of
from structio.runtime.pipeline.padded import is_mask
from structio.runtime.pipeline.padding import Resizable

#: How each probe draws floats, and how it sets a mask: all kept, some kept, or none.
PROBES = (("mixed", "some"), ("positive", "all"), ("negative", "some"), ("mixed", "none"))


def redrawn(call: Resizable, signs: str, kept: str) -> dict[int, Tensor]:
    """Return other values for a call's tensors. Indices stay within the range that they had."""
    generator = torch.Generator().manual_seed(0)
    dimensions = {d.node: d for group in call.groups for d in sorted(group, key=lambda d: d.dim)}
    found = {}
    for node, tensor in call.tensors.items():
        real = tensor.is_floating_point() or tensor.is_complex()
        if not tensor.numel() or not (real or node in dimensions):
            continue
        draw = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)
        if node in dimensions and is_mask(tensor) and not (real and (signs, kept) == PROBES[0]):
            keep = draw < {"all": 2, "some": 0.7, "none": -1}[kept]
            if kept == "some":
                keep[..., 0] = True
            other = keep != (dimensions[node].pad == 1)
        elif real:
            scale = float(tensor.detach().abs().nan_to_num(0, 0).float().mean()) or 1.0
            spread = {"mixed": draw * 4 - 2, "positive": draw + 0.5, "negative": -draw - 0.5}
            other = spread[signs] * scale
        else:
            low, high = int(tensor.min()), int(tensor.max())
            other = (draw.double() * (high - low + 1)).long().clamp(max=high - low) + low
        found[node] = other.to(tensor.dtype)
    return found


def size_in_arithmetic(padded: Program, unpadded: Program) -> str | None:
    """Return a line at which the caller's values meet a number that changes with the size."""
    ours, theirs = _numbers(padded), _numbers(unpadded)
    for key, numbers in ours.items():
        if key in theirs and numbers - theirs[key] and theirs[key] - numbers:
            return str(key[0])
    return None


def _numbers(program: Program) -> dict[tuple[Any, Any], set[str]]:
    found = collections.defaultdict(set)
    for node in _arithmetic(program):
        given = (_size_of(argument) for argument in (*node.args, *node.kwargs.values()))
        numbers = [float(number) for number in given if isinstance(number, int | float)]
        if numbers:
            found[origin_of(node), name_of(node)].add(repr(numbers))
    return found


def _size_of(argument: Any) -> Any:
    """Return what a number that a dynamic program computes from sizes was when it was traced."""
    pending = [argument] if isinstance(argument, fx.Node) else []
    for node in pending:
        if not is_number(node) or node.target is READ_NUMBER:
            return None
        pending += [] if node.target is READ_SIZE else node.all_input_nodes
    return spec_of(argument) if pending else argument


def _arithmetic(program: Program) -> Iterator[fx.Node]:
    """Yield pointwise operations on the caller's values. Indices and counts may use a size."""
    varying = set(program.inputs)
    for node in program.operations:
        operands = [operand for operand in node.all_input_nodes if operand in varying]
        if not operands:
            continue
        varying.add(node)
        name = name_of(node)
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and name not in ("eq", "ne"):
            dtypes = (getattr(spec_of(n), "dtype", torch.int64) for n in (node, *operands))
            if name == "mul" or any(dtype.is_floating_point for dtype in dtypes):
                yield node
