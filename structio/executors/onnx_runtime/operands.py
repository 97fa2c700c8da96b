"""Bring an operation's operands to a dtype that ONNX Runtime has kernels for.

ONNX promotes no types, and its runtime covers few besides float32, int32 and int64. Narrow floats
are computed in float32 and rounded after each operation, as eager does on a CPU. Narrow integers
are computed in int32, which wraps to the same values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from structio.executors.onnx_runtime.graph import current_graph
from structio.executors.onnx_runtime.numbers import Number, is_fixed
from structio.executors.onnx_runtime.values import Value, scalar
from structio.program import TensorSpec
from structio.program.passes.transformer import ROTARY
from structio.torch_private.operators import Operator, schema_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Operations that only move elements, with kernels for every dtype.
ANY_DTYPE = _names(
    """reshape view _unsafe_view view_copy squeeze unsqueeze flatten unflatten clone contiguous
    alias detach lift_fresh lift_fresh_copy permute transpose t slice select narrow cat stack split
    split_with_sizes unbind"""
)
#: Operations whose results move little if their operands are not rounded first.
SMOOTH = _names(
    """add mul neg silu gelu linear addmm matmul layer_norm rms_norm scaled_dot_product_attention
    structio::rotary"""
)
#: These take such operands through a cast to float32 too, since none gives their values back.
SCALING = _names("div layer_norm rms_norm structio::int8_linear_per_row")
#: Operations whose rules see their operands as they are.
_UNTOUCHED = ANY_DTYPE | _names(
    """_to_copy to copy convert_element_type embedding index_select logical_and logical_or
    logical_xor logical_not nonzero any all _is_any_true _is_all_true
    structio_onnx::dequantize_channels"""
)
#: Operations, besides the pointwise ones, that first convert their operands to the result's dtype.
_IN_RESULT_DTYPE = _names(
    """sum prod mean cumsum cumprod softmax log_softmax slice_scatter
    select_scatter index_put logsumexp linalg_vector_norm linalg_norm linalg_matrix_norm norm outer
    ger kron"""
)
#: Pointwise operations that lack torch's `pointwise` tag.
_UNTAGGED = _names(
    "floor_divide where fill masked_fill rsub lerp log_sigmoid __lshift__ __rshift__"
)
#: Parameters that select elements, and so take no part in promotion.
_SELECTORS = _names("condition mask attn_mask index indices offsets")
#: Parameters whose numbers are operands, which a rule gets as tensors.
_NUMBERS = _names("self other exponent min max value")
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


def leaves(arguments: object) -> list[object]:
    items: list[object] = []
    fx.node.map_aggregate(arguments, items.append)  # type: ignore[type-var]
    return items


def tensors_in(arguments: object) -> list[Value]:
    return [item for item in leaves(arguments) if isinstance(item, Value)]


def all_fixed(args: object, kwargs: object, specs: Sequence[TensorSpec | None]) -> bool:
    """Whether no size or number varies, among an operation's arguments and results."""
    items = [*leaves((args, kwargs)), *specs]
    if any(isinstance(item, Number) for item in items):
        return False
    return all(is_fixed(item.shape) for item in items if isinstance(item, Value | TensorSpec))


def as_aten(target: Operator, args: Any) -> tuple[Operator, Any]:
    """Replace a pointwise `prims` operation of a decomposition by ATen's of the same name."""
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
    target: Operator, named: dict[str, Any], result: torch.dtype
) -> tuple[torch.dtype, dict[str, Any]]:
    """Return the dtype in which to compute, and the arguments converted for it."""
    name = name_of(target).removeprefix("prims::")
    if name in _UNTOUCHED or (target.namespace == "structio" and target is not ROTARY):
        return result, named
    elementwise = is_elementwise(target)
    common = result if elementwise or name in _IN_RESULT_DTYPE else None
    if elementwise and result is torch.bool:
        common = _promoted([v for k, v in named.items() if k in _NUMBERS and v is not None])

    def convert(parameter: str, item: Any) -> Any:
        if isinstance(item, Value) and parameter in _SELECTORS:
            return _selector(item, parameter)
        if isinstance(item, Value):
            return item.to(common or item.dtype).to(_wide(common or item.dtype))
        is_operand = elementwise and parameter in _NUMBERS
        if not (common and is_operand and isinstance(item, int | float | Number)):
            return item
        # Eager keeps a float's full precision for arithmetic, but rounds it to compare it.
        if result.is_floating_point:
            return scalar(item, _wide(common))
        return scalar(item, common, _wide(common))

    converted = {
        parameter: fx.node.map_aggregate(value, functools.partial(convert, parameter))
        for parameter, value in named.items()
    }
    return _wide(common or result), converted


def _wide(dtype: torch.dtype) -> torch.dtype:
    if dtype is torch.float16 and current_graph().options.native_half:
        return dtype
    return _WIDER.get(dtype, dtype)


def _selector(value: Value, parameter: str) -> Value:
    if value.dtype is torch.bool or (value.dtype is torch.uint8 and parameter != "index"):
        return value.to(torch.bool)
    return value.to(_wide(value.dtype) if value.dtype.is_floating_point else torch.int64)


def _promoted(items: Sequence[object]) -> torch.dtype:
    """Return the dtype in which a predicate compares its one or two operands."""

    def sample(item: object) -> Any:
        if isinstance(item, Value):
            return torch.empty((0,) if item.rank else (), dtype=item.dtype)
        return item.kind() if isinstance(item, Number) else item

    return torch.result_type(sample(items[0]), sample(items[1] if len(items) > 1 else items[0]))
