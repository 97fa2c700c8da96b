"""Translations that eager itself works out, when the program is compiled."""

import math
from typing import Any

import torch
from onnxscript import ir
from torch import fx

from structio.executors.onnx_runtime.operands import name_of, numbers_in, tensors_in
from structio.executors.onnx_runtime.values import (
    Unsupported,
    Value,
    cast,
    constant,
    described,
    dtype_of,
    ints,
    is_fixed,
    names,
    op,
    reshape,
    shape_of,
)
from structio.program import TensorSpec
from structio.torch_private.operators import Operator, named_arguments

#: Operations each of whose results is an element of an operand, or zero, whatever the values.
MOVES = names(
    """diagonal diagonal_copy diagonal_scatter diag_embed im2col
    channel_shuffle native_channel_shuffle rot90 block_diag"""
)


def all_fixed(args: Any, kwargs: Any, spec: Any) -> bool:
    """Whether no size or number varies, among an operation's arguments and results."""
    shapes = [s.shape for s in ([spec] if isinstance(spec, TensorSpec) else spec) if s is not None]
    shapes += map(shape_of, tensors_in((args, kwargs)))
    return all(map(is_fixed, shapes)) and not numbers_in((args, kwargs))


def _eagerly(target: Operator, args: Any, kwargs: Any, stand_in: Any) -> Any:
    def replace(item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        return stand_in(item) if isinstance(item, ir.Value) else item

    args, kwargs = fx.node.map_aggregate((args, kwargs), replace)
    return target(*args, **kwargs)


def fold(target: Operator, args: Any, kwargs: Any, spec: Any) -> Any:
    """Translate an operation whose results depend on no tensor's values."""
    specs = [spec] if isinstance(spec, TensorSpec) else spec
    if not all_fixed(args, kwargs, spec):
        raise Unsupported
    if all(s is not None and not s.numel for s in specs):
        results = [torch.empty(s.shape, dtype=s.dtype) for s in specs]
    elif (
        # Another library's operation may keep state of its own.
        target.namespace in ("aten", "prims")
        and all(0 in shape_of(value) for value in tensors_in((args, kwargs)))
    ):
        found = _eagerly(
            target, args, kwargs, lambda v: torch.zeros(shape_of(v), dtype=dtype_of(v))
        )
        results = [found] if isinstance(found, torch.Tensor) else found
        if "empty" in name_of(target):
            results = [torch.zeros_like(found)]
    else:
        raise Unsupported
    values = [_compact(result.to(s.dtype)) for result, s in zip(results, specs, strict=True)]
    return values[0] if isinstance(spec, TensorSpec) else values


def _compact(tensor: torch.Tensor) -> Value:
    """Return a constant, of which only one element is stored if all are the same."""
    if tensor.numel() < 2:
        return constant(tensor)
    flat = tensor.reshape(-1).contiguous()
    bits = flat.view(torch.uint8).view(len(flat), -1)
    if not (bits == bits[0]).all():
        return constant(tensor.contiguous())
    first = flat[0].float() if flat.dtype is torch.bfloat16 else flat[0]
    filled = described(op.Expand(constant(first), ints(tensor.shape)), first.dtype, tensor.shape)
    return cast(filled, tensor.dtype)


def gather(target: Operator, args: Any, kwargs: Any, spec: TensorSpec) -> Value:
    """Move the elements' numbers as eager would move the elements, then gather by them."""
    if not all_fixed(args, kwargs, spec):
        raise Unsupported
    parts, count = [constant(torch.zeros(1, dtype=spec.dtype))], 1

    def numbered(value: Value) -> torch.Tensor:
        nonlocal count
        size = math.prod(shape_of(value))
        parts.append(reshape(cast(value, spec.dtype), [size]))
        count += size
        return torch.arange(count - size, count, dtype=torch.float64).view(shape_of(value))

    numbers = _eagerly(target, (), named_arguments(target, args, kwargs), numbered)
    index = constant(numbers.to(torch.int32 if count < 2**31 else torch.int64).contiguous())
    return described(op.Gather(op.Concat(*parts, axis=0), index), spec.dtype, spec.shape)
