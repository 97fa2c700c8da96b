"""Notice the runs in which a back end might lose a NaN.

XNNPACK clamps and compares with instructions that give the other operand where one is NaN. Testing
the input of each ReLU would keep it from being fused with its layer. But a layer gives NaN only if
it is given values so large that it overflows. So the test moves back through the layers, as a limit
on magnitudes that each layer's weights make tighter.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from structio.executors.staging.guards import add_test, raise_if_any
from structio.program import Program, origin_of, spec_of, varies
from structio.program.checks import RAISE_IF
from structio.program.operators import families, is_view
from structio.program.passes.editing import Editor, arguments_of, calls, operand_of, tensor_operands
from structio.program.passes.transformer import ATTENTION, FEW_KEYS

aten = torch.ops.aten

#: A back end may give a number where one of these should give NaN.
_LOSES_NAN = families(
    """relu relu6 hardtanh clamp clamp_min clamp_max maximum minimum amax amin max_pool1d max_pool2d
    max_pool2d_with_indices"""
)
_PRODUCTS = families("conv1d conv2d linear")
_LAYERS = _PRODUCTS | {aten.batch_norm.default}
#: How many times as large as an operand's values the result, or a sum on the way to it, can be.
_GROWTH: dict[object, float] = {
    **dict.fromkeys(families("cat clone") | _LOSES_NAN, 1.0),
    **dict.fromkeys(families("add"), 2.0),
    **dict.fromkeys(families("mean avg_pool2d adaptive_avg_pool2d"), 2.0**31),
}
#: A limit below this is tested after a ReLU or the like, where the test breaks no fusion.
_MIN_LIMIT_AT_CLAMP = 1e15
#: Ordinary values might exceed a limit below this, so the test moves back no further.
_MIN_LIMIT = 1e10


def _producer(node: fx.Node) -> fx.Node:
    return operand_of(node) if node.target is operator.getitem else node


def _floats(node: fx.Node) -> list[fx.Node]:
    return [x for x in tensor_operands(node) if spec_of(x).dtype.is_floating_point]


def _gain(layer: fx.Node, weights: Mapping[fx.Node, Tensor]) -> float:
    """Bound the factor by which a layer multiplies its input. It is infinite if that is unknown."""
    if not all(x in weights for x in tensor_operands(layer)[1:]):
        return math.inf
    named = arguments_of(layer)
    weight = weights[named["weight"]].abs() if named["weight"] else torch.ones(1)
    if layer.target in _PRODUCTS:
        factors = torch.atleast_2d(weight).flatten(1).sum(1)
    elif named["training"]:
        return math.inf
    else:
        factors = weight.clamp(min=1) * (weights[named["running_var"]] + named["eps"]).rsqrt()
    return max(float(factors.max().nan_to_num(math.inf, math.inf)), 1) if len(factors) else 1


def _operand_limit(node: fx.Node, limit: float, weights: Mapping[fx.Node, Tensor]) -> float | None:
    """Return a limit for the operands that keeps a node within its own, or None to test it."""
    producer = _producer(node)
    target, operands = producer.target, _floats(producer)
    if is_view(target):
        return limit
    if target is aten.hardtanh.default:
        bounds = (abs(arguments_of(producer)[name]) for name in ("min_val", "max_val"))
        limit = math.inf if max(bounds) <= limit else limit
    if limit < math.inf and any(
        isinstance(x, float) and abs(x) > _MIN_LIMIT for x in producer.args
    ):
        return None
    if target in _LOSES_NAN:
        return limit if limit >= _MIN_LIMIT_AT_CLAMP else None
    if target in _LAYERS:
        growth = 2 * _gain(producer, weights)
    elif limit < math.inf or any(_producer(x).target in _LAYERS for x in operands):
        growth = math.inf if "alpha" in producer.kwargs else _GROWTH.get(target, math.inf)
    else:
        return None
    limit = min(limit, torch.finfo(spec_of(node).dtype).max / 2) / growth
    return limit if limit >= _MIN_LIMIT else None


def _limits(program: Program, weights: Sequence[Tensor]) -> dict[fx.Node, float]:
    """Return the values to test, each with the magnitude that it may have. NaN is within none."""
    values = dict(zip(program.weights, weights, strict=True))
    limits = {x: math.inf for n in program.operations if n.target in _LOSES_NAN for x in _floats(n)}
    for node in reversed(program.operations):
        if node in limits and (limit := _operand_limit(node, limits[node], values)) is not None:
            del limits[node]
            for operand in _floats(_producer(node)):
                limits[operand] = min(limit, limits.get(operand, math.inf))
    return limits


def _exceeds(editor: Editor, node: fx.Node, limit: float) -> fx.Node:
    """Add a tensor of bools, of which some are true if any value is NaN or above the limit."""
    spec = spec_of(node).dense()
    if limit == math.inf:
        return add_test(editor, aten.ne.Tensor, node, node)
    if node.target is not aten.relu.default:
        node = editor.call(aten.abs.default, node, like=spec)
    area = math.prod(spec.shape[2:]) if len(spec.shape) == 4 and not varies(spec) else 0
    if area and limit / area >= _MIN_LIMIT / 100:
        # XNNPACK takes this mean, which leaves little for the slow portable kernels to test.
        spec, limit = spec.dense((*spec.shape[:2], 1, 1)), limit / area
        node = editor.call(aten.mean.dim, node, [-1, -2], True, like=spec)
    return editor.call(aten.logical_not.default, add_test(editor, aten.le.Scalar, node, limit))


def with_attention_checks(program: Program) -> Program:
    """Return a copy that raises if attention is not finite, where eager may hide some of that."""
    program = program.copy()
    for node in calls(program, {ATTENTION}):
        named = arguments_of(node)
        keys = spec_of(named["key"]).shape[-2]
        if named["attn_mask"] is None and (named["is_causal"] or varies(keys) or keys < FEW_KEYS):
            editor = Editor(node.next)
            text = f"Attention at {origin_of(node)} is not finite, where eager's may be."
            flags = _exceeds(editor, node, torch.finfo(spec_of(node).dtype).max)
            raise_if_any(editor, flags, RuntimeError(text))
    return program


def with_nan_checks(program: Program, weights: Sequence[Tensor]) -> Program | None:
    """Return a copy with a `RAISE_IF` that fails if a value may lead to a NaN that is lost.

    Return None if the weights themselves may bring a NaN to an operation that would lose it.
    """
    program = program.copy()
    limits = _limits(program, weights)
    for node, weight in zip(program.weights, weights, strict=True):
        if node in limits and not (weight.abs() <= limits.pop(node)).all():
            return None
    editor = Editor(program.graph.output_node())
    flags = [
        editor.call(aten.any.default, _exceeds(editor, node, limit), shape=())
        for node, limit in limits.items()
    ]
    if flags:
        either = functools.reduce(functools.partial(editor.call, aten.logical_or.default), flags)
        editor.compute(RAISE_IF, either, "RuntimeError", "A value is NaN or too large.")
    return program
