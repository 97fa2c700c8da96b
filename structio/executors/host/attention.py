"""Run attention that was written as two products and a softmax in torch's fused kernel."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.executors.host.bounds import SAFE, magnitude
from structio.executors.host.kernels import allocates
from structio.program import Program, spec_of, varies
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    is_tensor,
    operand_of,
    shape_of,
)

_PRODUCTS = {aten.matmul.default, aten.bmm.default}
#: The fused kernel wins by never storing the scores, so only when they outgrow the caches.
_SMALLEST_SCORES_BYTES = 1 << 22
#: Added to float32's lowest number, as in many masks, such a score does not overflow.
_LARGEST_SCORE = 1e30


class _Scores(NamedTuple):
    product: fx.Node
    scale: float
    #: Added to the scores or, if it is boolean, true where they are minus infinity.
    mask: fx.Node | None


@allocates
def attend(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The fused kernel gives zeros for some rows that softmax makes NaN, so those go unfused."""
    hides = mask is not None and mask.dtype == torch.bool
    *rows, width = query.shape
    safe = math.prod(rows) * keys.size(-1) * query.itemsize >= _SMALLEST_SCORES_BYTES and (
        0 < magnitude(query) * magnitude(keys) * width * max(scale, 1) < _LARGEST_SCORE
    )
    if safe and mask is not None:
        safe = not mask.all(-1).any() if hides else bool(mask.amax(-1).isfinite().all())
    if safe:
        mask = ~mask if mask is not None and hides else mask
        fused = torch.nn.functional.scaled_dot_product_attention
        return fused(query, keys.mT, value, mask, scale=scale)
    scores = (query @ keys).mul_(scale)
    if mask is not None:
        scores = scores.masked_fill_(mask, -math.inf) if hides else scores.add_(mask)
    return scores.softmax(-1) @ value


def fuse_attention(program: Program) -> None:
    for node in calls(program, _PRODUCTS):
        weights, value = operand_of(node), operand_of(node, 1)
        if not _is_large_softmax(weights) or (scores := _scores(operand_of(weights))) is None:
            continue
        spec = spec_of(weights)
        operands = operand_of(scores.product), operand_of(scores.product, 1), value
        if shape_of(scores.product) == spec.shape and all(
            spec_of(x).dtype == spec.dtype
            and shape_of(x)[:-2] == spec.shape[:-2]
            and spec_of(x).numel != 0
            for x in operands
        ):
            edit = Editor(node)
            tensors = [
                x and edit.reshape(x, (1, 1, 1, 1, *shape_of(x))[-4:])
                for x in (*operands, scores.mask)
            ]
            shape = (1, *shape_of(node))[-4:]
            result = edit.call(attend, *tensors, scores.scale, shape=shape)
            edit.replace(edit.reshape(result, shape_of(node)))


def _is_large_softmax(node: fx.Node) -> bool:
    if node.target is not aten.softmax.int or len(node.users) > 1:
        return False
    spec = spec_of(node)
    return (
        (varies(spec) or spec.nbytes >= _SMALLEST_SCORES_BYTES)
        and (spec.dtype, spec.device.type) == (torch.float32, "cpu")
        and len(spec.shape) in (3, 4)
        and arguments_of(node)["dim"] in (-1, len(spec.shape) - 1)
    )


def _scores(node: Any) -> _Scores | None:
    """Match a product, then perhaps a scale, then perhaps a mask."""
    scale, mask = 1.0, None
    hides = node.target is aten.masked_fill.Scalar and node.args[2] == -math.inf
    if (hides or node.target is aten.add.Tensor) and len(node.users) == 1 and not node.kwargs:
        node, mask = node.args[:2]
        if not is_tensor(mask) or not is_tensor(node):
            return None
        if spec_of(mask).dtype != (torch.bool if hides else torch.float32):
            return None
    if node.target in (aten.mul.Tensor, aten.div.Tensor) and len(node.users) == 1:
        factor = node.args[1]
        if not isinstance(factor, int | float) or not 1 / SAFE < factor < SAFE:
            return None
        node, scale = node.args[0], factor if node.target is aten.mul.Tensor else 1 / factor
    if node.target not in _PRODUCTS or len(node.users) > 1:
        return None
    return _Scores(node, float(scale), mask)
