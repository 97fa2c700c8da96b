"""Rules for losses. Where one picks a class, `add_guards` has already checked its range."""

import math
from typing import Any, NoReturn

import torch

from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import require_equal
from structio.executors.onnx_runtime.rules.layers import log_softmax
from structio.executors.onnx_runtime.rules.layout import expand, gathered
from structio.executors.onnx_runtime.rules.reductions import Axes, total
from structio.executors.onnx_runtime.rules.table import RULES, OpCall, rule
from structio.executors.onnx_runtime.values import Value, op

_NONE, _MEAN = 0, 1


@rule("nll_loss_nd")
def _likelihood(
    call: OpCall,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    smoothing: float = 0,
) -> Value:
    """`target` holds a class for each sample, or a probability for each of its classes."""
    dim = min(1, x.rank - 1)
    classes, shape = x.shape[dim], [*x.shape[:dim], *x.shape[dim + 1 :]]
    if weight is not None:
        require_equal(weight.shape, [classes])
        x = x * weight.reshape([classes, *[1] * (x.rank - dim - 1)])
    shares = expand(call.scalar(1), shape)
    counted = expand(op.Equal(call.scalar(0), 0), shape)
    if target.dtype.is_floating_point:
        require_equal(target.shape, x.shape)
        losses = total(x * target.to(call.dtype), Axes([dim], keep=False))
    else:
        require_equal(target.shape, shape)
        counted = ~op.Equal(target.to(torch.int64), ignored)
        picked = op.Where(counted, target.to(torch.int64), 0)
        losses = op.GatherElements(x, picked.unsqueeze(dim), axis=dim).reshape(shape)
        shares = shares if weight is None else gathered(weight, 0, picked)
    if smoothing:
        spread = total(x, Axes([dim], keep=False)) / classes
        losses = losses * (1 - smoothing) + spread * smoothing
    losses, shares = (op.Where(counted, each, 0).with_shape(shape) for each in (-losses, shares))
    if reduction == _NONE:
        return losses
    every = Axes([*range(len(shape))], keep=False)
    return total(losses, every) / (total(shares, every) if reduction == _MEAN else 1)


@rule("cross_entropy_loss")
def _cross_entropy(call: OpCall, x: Value, *rest: Any) -> Value:
    return _likelihood(call, log_softmax(call, x, min(1, x.rank - 1), None), *rest)


@rule("multi_margin_loss")
def _margins(call: OpCall, *arguments: Any) -> NoReturn:
    """Add a check, and leave the rest to the decomposition, which weights a margin of zero too."""
    if (weight := arguments[4]) is not None:
        call.refuse_unless_finite(weight, "class weights that are not finite")
    raise Unsupported


@rule("binary_cross_entropy")
def _binary(call: OpCall, x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    require_equal(target.shape, x.shape)
    call.refuse(~((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)), "values outside [0, 1]")
    miss, hit = (op.Max(log, -100) for log in (RULES["log1p"](call, -x), op.Log(x)))
    losses = (target - 1) * miss - target * hit
    if weight is not None:
        losses = losses * weight.to(call.dtype)
        require_equal(losses.shape, x.shape)
    if reduction == _NONE:
        return losses
    return total(losses, Axes.of(call, x)) / (math.prod(x.shape) if reduction == _MEAN else 1)
