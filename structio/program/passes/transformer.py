"""Recognise the RMS norms, rotary embeddings and repeated heads that transformers write out."""

from typing import Any

import torch
from torch import Tensor, fx

from structio.program.graph import Program, spec_of
from structio.program.passes.editing import (
    Editor,
    are_alike,
    arguments_of,
    aten,
    calls,
    is_tensor,
    only_user,
    operand_of,
    shape_of,
)
from structio.program.sizes import varies
from structio.torch_private.bindings import CAST
from structio.torch_private.operators import Operator


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


_library = torch.library.Library("structio", "FRAGMENT")
_library.define("rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor")
_library.impl("rotary", _rotary, "CompositeExplicitAutograd")
#: `cos` and `sin` are alike, with the dtype of `x` and its fixed, even last size.
ROTARY: Operator = torch.ops.structio.rotary.default
ATTENTION = aten.scaled_dot_product_attention.default
#: Without a mask, eager's fast kernel hides some NaN by rules that depend on the processor. It does
#: if it is causal, or has fewer keys than this many, which the widest vector register holds.
FEW_KEYS = 16


def private_operands(value: object, target: object) -> tuple[Any, ...]:
    """Return the arguments of a call of `target` with one user and no keywords, or else none."""
    if isinstance(value, fx.Node) and value.target is target and not value.kwargs:
        return value.args if only_user(value) else ()
    return ()


def recognise_transformer(program: Program) -> None:
    for target, rewrite in _REWRITES.items():
        for node in calls(program, {target}):
            rewrite(node)


def _rms_norm(root: fx.Node) -> None:
    """Match `x * rsqrt(x.pow(2).mean(-1, True) + epsilon)` in float32, and any weight after it."""
    total = private_operands(root.args[0], aten.add.Tensor)
    mean = private_operands(total[0], aten.mean.dim) if total else ()
    square = private_operands(mean[0], aten.pow.Tensor_Scalar) if len(mean) == 3 else ()
    if not square or square[1] != 2 or not isinstance(total[1], float):
        return
    (x, _), (_, dims, keepdim), (node, factor) = square, mean, _times(root)
    spec, width = spec_of(x), shape_of(x)[-1:]
    last = width and keepdim and list(dims or ()) in ([-1], [len(spec.shape) - 1])
    # The product may take `x` as it was before a cast, and widen it by itself.
    same = factor is x or (x.target is CAST and factor is x.args[0])
    if last and same and spec.dtype is spec_of(node).dtype is torch.float32 and not varies(width):
        scaled, weight = _times(node)
        if weight is None or spec_of(weight)[:2] != (spec.dtype, width):
            scaled, weight = node, None
        edit, arguments = Editor(scaled), (x, list(width), weight, total[1])
        edit.replace(edit.call(aten.rms_norm.default, *arguments, like=spec_of(scaled)))


def _times(node: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """If a node is only multiplied by another tensor, return the product and that tensor."""
    user = only_user(node)
    if user is None or user.target is not aten.mul.Tensor:
        return node, None
    return user, next((x for x in user.args if x is not node and is_tensor(x)), None)


def _rotation(joined: fx.Node) -> None:
    """Match `x * cos + cat((-second_half, first_half), -1) * sin`."""
    parts = arguments_of(joined)["tensors"]
    negated = private_operands(parts[0], aten.neg.default) if len(parts) == 2 else ()
    x = _halved(negated[0], second=True) if negated else None
    if x is None or x is not _halved(parts[1], second=False) or not are_alike(x, joined):
        return
    product, sin = _times(joined)
    node, spec = only_user(product), spec_of(x)
    if sin is None or node is None or node.target is not aten.add.Tensor or node.kwargs:
        return
    other = private_operands(node.args[node.args[0] is product], aten.mul.Tensor)
    cos = other[other[0] is x] if x in other else None
    fits = spec_of(sin).dtype == spec.dtype and shape_of(sin)[-1:] == spec.shape[-1:]
    if fits and spec.dtype.is_floating_point and is_tensor(cos) and are_alike(cos, sin):
        edit = Editor(node)
        edit.replace(edit.call(ROTARY, x, cos, sin, like=spec_of(node)))


def _halved(node: fx.Node, second: bool) -> fx.Node | None:
    """Return the tensor whose last dimension a node takes one half of."""
    if node.target is not aten.slice.Tensor or len(node.all_input_nodes) > 1:
        return None
    x, dim, *window = arguments_of(node).values()
    rank, width = len(shape_of(x)), shape_of(x)[-1]
    if dim % rank != rank - 1 or varies(width) or width % 2 or not width:
        return None
    wanted = (width // 2, width, 1) if second else (0, width // 2, 1)
    return operand_of(node) if slice(*window).indices(width) == wanted else None


def group_heads(node: fx.Node) -> None:
    """Give attention its keys and values as they were before each head was repeated."""
    query, *repeated = (operand_of(node, position) for position in range(3))
    key, value = map(_before_repeating, repeated)
    heads = {shape_of(x)[-3:-2] for x in (query, *repeated)}
    # On a GPU, the fast kernels that take a mask do not take groups.
    suits = len(heads) == 1 and spec_of(node).device.type == "cpu"
    if suits and key and value and shape_of(key)[1] == shape_of(value)[1]:
        edit, arguments = Editor(node), (query, key, value, *node.args[3:])
        grouped = edit.call(ATTENTION, *arguments, like=spec_of(node))
        grouped.kwargs = {**node.kwargs, "enable_gqa": True}
        edit.replace(grouped)


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """Match `x[:, :, None].expand(batch, heads, n, length, depth).reshape(batch, -1, ...)`."""
    if node.target is not aten.reshape.default:
        return None
    spread = operand_of(node)
    spread = operand_of(spread) if spread.target is aten.clone.default else spread
    if spread.target is not aten.expand.default or len(shape_of(spread)) != 5:
        return None
    single, (batch, heads, count, *rest) = operand_of(spread), shape_of(spread)
    if single.target not in (aten.unsqueeze.default, aten.reshape.default):
        return None
    shapes = [shape_of(x) for x in (operand_of(single), single, node)]
    wanted = [(batch, heads, *rest), (batch, heads, 1, *rest), (batch, heads * count, *rest)]
    fits = shapes == wanted and not varies([heads, count]) and heads * count != 0
    return operand_of(single) if fits else None


_REWRITES = {aten.rsqrt.default: _rms_norm, aten.cat.default: _rotation, ATTENTION: group_heads}
