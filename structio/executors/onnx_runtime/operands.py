"""Bring an operation's operands to a dtype that ONNX Runtime has kernels for.

ONNX promotes no types, and its runtime covers few besides float32, int32 and int64. Narrow floats
are computed in float32 and rounded after each operation, as eager does on a CPU. Narrow integers
are computed in int32, which wraps to the same values.
"""

import functools
from typing import Any

import torch
from onnxscript import ir
from torch import fx

from structio.executors.onnx_runtime.form import Recipe
from structio.executors.onnx_runtime.numbers import Number
from structio.executors.onnx_runtime.values import (
    Value,
    cast,
    dtype_of,
    names,
    scalar,
)
from structio.torch_private.operators import Operator, schema_of

#: Operations that only move elements, with kernels for every dtype.
ANY_DTYPE = names(
    """reshape view _unsafe_view view_copy squeeze unsqueeze flatten unflatten clone contiguous
    alias detach lift_fresh lift_fresh_copy permute transpose t slice select narrow cat stack split
    split_with_sizes unbind"""
)
#: Operations whose rules see their operands as they are.
_UNTOUCHED = ANY_DTYPE | names(
    """_to_copy to copy convert_element_type embedding index_select logical_and logical_or
    logical_xor logical_not nonzero any all _is_any_true _is_all_true
    structio::int8_linear_per_row"""
)
#: Operations, besides the pointwise ones, that first convert their operands to the result's dtype.
_IN_RESULT_DTYPE = names(
    """sum prod mean cumsum cumprod softmax log_softmax slice_scatter
    select_scatter index_put logsumexp linalg_vector_norm outer ger"""
)
#: Pointwise operations that lack the tag.
_UNTAGGED = names("floor_divide where fill masked_fill rsub lerp log_sigmoid __lshift__ __rshift__")
#: Parameters that select elements, and so take no part in promotion.
_SELECTORS = names("condition mask attn_mask index indices offsets")
#: Parameters whose numbers are operands, which a rule gets as tensors.
_NUMBERS = names("self other exponent min max value")
_WIDER = {
    torch.bool: torch.int32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}


@functools.cache
def name_of(target: Operator) -> str:
    """Return "add" for `aten::add.Tensor`. Other namespaces than ATen's stay in the name."""
    return schema_of(target).name.removeprefix("aten::")


def is_elementwise(target: Operator) -> bool:
    return (
        torch.Tag.pointwise in target.tags or name_of(target).removeprefix("prims::") in _UNTAGGED
    )


def _found(arguments: Any, kind: type) -> list[Any]:
    items: list[Any] = []
    fx.node.map_aggregate(arguments, items.append)
    return [item for item in items if isinstance(item, kind)]


def tensors_in(arguments: Any) -> list[Value]:
    return _found(arguments, ir.Value)


def numbers_in(arguments: Any) -> list[Number]:
    return _found(arguments, Number)


def as_aten(target: Operator, args: Any) -> tuple[Operator, Any]:
    """Replace a pointwise primitive, in which decompositions end, by its ATen namesake."""
    name = name_of(target).removeprefix("prims::")
    if target.namespace != "prims" or not hasattr(torch.ops.aten, name):
        return target, args
    if name == "div" and not _promoted(args).is_floating_point:
        return torch.ops.aten.div.Tensor_mode, (*args, "trunc")
    family = getattr(torch.ops.aten, name)
    for overload in ("Tensor", "Tensor_Tensor", "self", "default"):
        if overload in family.overloads():
            found = getattr(family, overload)
            return found if torch.Tag.pointwise in found.tags and name != "clone" else target, args
    return target, args


def prepare(
    target: Operator, named: dict[str, Any], result: torch.dtype, form: Recipe
) -> tuple[torch.dtype, dict[str, Any]]:
    """Return the dtype in which to compute, and the arguments converted for it."""
    name = name_of(target).removeprefix("prims::")
    if name in _UNTOUCHED:
        return result, named

    def wide(dtype: torch.dtype) -> torch.dtype:
        return dtype if form.native_half and dtype is torch.float16 else _WIDER.get(dtype, dtype)

    elementwise = is_elementwise(target)
    common = result if elementwise or name in _IN_RESULT_DTYPE else None
    if elementwise and result is torch.bool:
        common = _promoted([v for k, v in named.items() if k in _NUMBERS and v is not None])
    # Eager keeps a float's full precision for arithmetic, but rounds it to compare it.
    rounds = common is not None and not result.is_floating_point

    def convert(parameter: str, item: Any) -> Any:
        if isinstance(item, ir.Value):
            if parameter in _SELECTORS:
                return _selector(item, wide(dtype_of(item)), parameter)
            return cast(cast(item, common or dtype_of(item)), wide(common or dtype_of(item)))
        if (
            common
            and elementwise
            and parameter in _NUMBERS
            and isinstance(item, int | float | Number)
        ):
            return scalar(item, *[common] * rounds, wide(common))
        return item

    converted = {
        parameter: fx.node.map_aggregate(value, functools.partial(convert, parameter))
        for parameter, value in named.items()
    }
    return wide(common or result), converted


def _selector(value: Value, wide: torch.dtype, parameter: str) -> Value:
    dtype = dtype_of(value)
    if dtype is torch.bool or (dtype is torch.uint8 and parameter != "index"):
        return cast(value, torch.bool)
    return cast(value, wide if dtype.is_floating_point else torch.int64)


def _promoted(items: list[Any]) -> torch.dtype:
    """Return the dtype in which a predicate compares its one or two operands."""
    samples: list[Any] = [
        torch.empty((0,) if len(item.shape or ()) else (), dtype=dtype_of(item))
        if isinstance(item, ir.Value)
        else item.kind()
        if isinstance(item, Number)
        else item
        for item in items
    ]
    return torch.result_type(samples[0], samples[-1] if len(samples) < 3 else samples[1])
