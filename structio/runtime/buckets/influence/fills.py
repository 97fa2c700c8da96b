"""Masks that hide padding under a finite *fill*, such as -1e9, in place of an infinity.

That works only while the real scores stay far from the fill. So the program also returns the
largest magnitude among the scores, from which each call can tell that they did.
"""

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import Program, TensorSpec, origin_of, spec_of
from structio.program.dependence import cached_by_program, costly, name_of
from structio.program.operators import RESHAPING
from structio.program.passes.editing import Editor, arguments_of, aten, operand_of, shape_of
from structio.runtime.buckets.influence.marks import MASKED, Marked, Operation

#: A score this far below another has no weight in a softmax.
_GAP = 100.0
SOFTMAXES = frozenset("_log_softmax _safe_softmax _softmax log_softmax softmax".split())
_ATTENTION = "scaled_dot_product_attention"
#: For each operation that lets the best scores outweigh the rest, the sign of the best.
_SIGNS = {
    **dict.fromkeys((*SOFTMAXES, _ATTENTION, "logsumexp", "max", "amax", "argmax"), 1),
    **dict.fromkeys(("min", "amin", "argmin"), -1),
}
#: Operations whose result never falls as one operand rises, with that operand's possible positions.
_MASKING = {"add": (0, 1), "sub": (0,), "masked_fill": (0,), "where": (1, 2)}

#: An operator and its arguments, with `...` for the scores.
_MaskingStep = tuple[Callable[..., Tensor], tuple[Any, ...]]


class Masking(NamedTuple):
    """The steps that mask and scale scores on their way into a softmax or an extreme.

    Layers that share a mask have equal maskings, so they are tested together.
    """

    steps: tuple[_MaskingStep, ...]
    #: The dimensions along which the scores compete, counted from the end.
    dims: tuple[int, ...]
    #: 1 if the highest score wins, and -1 if the lowest does.
    sign: int

    @property
    def masks(self) -> list[fx.Node]:
        return [x for _, args in self.steps for x in args if isinstance(x, fx.Node)]

    def holds(self, masks: Mapping[fx.Node, Marked], bound: float) -> bool:
        """Whether, for all scores within `bound`, each real row has one far ahead of the filled."""
        dirty = functools.reduce(operator.or_, (masks[node].dirty for node in self.masks))

        def masked(score: float) -> Tensor:
            shape = [1] * -min(self.dims)
            value = torch.full(shape, self.sign * score, dtype=torch.float64, device=dirty.device)
            for op, args in self.steps:
                given = fx.node.map_arg(args, lambda node: masks[node].value)
                value = op(*(value if x is ... else x for x in given))
            return value * self.sign

        filled = masked(0) <= MASKED / 2
        if not (filled & dirty).any() and not bound < -MASKED / 4:
            return False  # The scores may have had a fill in them before these steps.
        best = masked(-bound).amax(self.dims)
        hidden = masked(bound).masked_fill(~filled, -math.inf).amax(self.dims)
        return bool(((best - _GAP > hidden) | dirty.expand(filled.shape).all(self.dims)).all())


class MaskedScores(NamedTuple):
    masking: Masking
    #: No score's magnitude exceeds `factor` times the product of the largest magnitudes in these.
    sources: tuple[fx.Node, ...]
    factor: float = 1.0
    #: The nodes of the masking's steps.
    nodes: tuple[fx.Node, ...] = ()


@cached_by_program
def masked_scores(program: Program) -> dict[fx.Node, MaskedScores]:
    """Describe each softmax, extreme or attention whose masks are quick to compute.

    Those that only ever fill with an infinity are left out.
    """
    found = {}
    for node in program.operations:
        scores = _scores_of(node, costly(program)) if name_of(node) in _SIGNS else None
        if scores and not _fills_with_infinity(scores.masking):
            found[node] = scores
    return found


def _scores_of(node: fx.Node, costly_nodes: Container[fx.Node]) -> MaskedScores | None:
    named, sign = arguments_of(node), _SIGNS[name_of(node)]
    if name_of(node) == _ATTENTION:
        query, mask = named["query"], named["attn_mask"]
        width, scale = shape_of(query)[-1], named["scale"]
        if mask is None or spec_of(mask).dtype is torch.bool or not isinstance(width, int):
            return None
        factor = width * abs(scale if type(scale) is float else width**-0.5)
        masking = Masking(((aten.add.Tensor, (..., mask)),), (-1,), sign)
        return MaskedScores(masking, (query, named["key"]), factor)
    scores = named["self"]
    rank = len(shape_of(scores))
    if "other" in named or not rank or not _is_float(scores):
        return None
    given = [named["dim"]] if type(named.get("dim")) is int else named.get("dim") or range(rank)
    dims = tuple(dim % rank - rank for dim in given)
    # Go back through the steps, as far as the earliest one that applies a mask.
    steps: list[_MaskingStep] = []
    nodes: list[fx.Node] = []
    found = None
    while True:
        if _keeps_scores(scores, may_reshape=dims == (-1,) and not steps):
            scores = scores.args[0]
            continue
        position = _position_of_scores(scores, costly_nodes)
        if position is None:
            return found
        step, scores = scores, scores.args[position]
        steps.insert(0, (step.target, (*step.args[:position], ..., *step.args[position + 1 :])))
        nodes.append(step)
        if len(step.all_input_nodes) > 1:
            found = MaskedScores(Masking(tuple(steps), dims, sign), (scores,), nodes=tuple(nodes))


def _is_float(argument: object) -> bool:
    spec = argument.meta.get("spec") if isinstance(argument, fx.Node) else None
    return isinstance(spec, TensorSpec) and spec.dtype.is_floating_point


def _keeps_scores(node: fx.Node, may_reshape: bool) -> bool:
    """Whether a node only copies scores, or reshapes them and leaves their last dimension."""
    if node.target in RESHAPING:
        return may_reshape and shape_of(node)[-1:] == shape_of(operand_of(node))[-1:]
    return name_of(node) in ("_to_copy", "clone") and _is_float(node.args[0])


def _position_of_scores(node: fx.Node, costly_nodes: Container[fx.Node]) -> int | None:
    """Return which argument holds the scores, if a node masks them or scales them."""
    name, args = name_of(node), node.args
    if node.op != "call_function" or node.kwargs:
        return None
    if name in ("mul", "div"):
        return 0 if isinstance(args[1], int | float) and args[1] > 0 else None
    floats = [position for position in _MASKING.get(name, ()) if _is_float(args[position])]
    slow = [i for i, x in enumerate(args) if isinstance(x, fx.Node) and x in costly_nodes]
    if not floats or len(slow) > 1 or not set(slow) <= set(floats):
        return None
    return max(slow or floats, key=lambda position: int(spec_of(operand_of(node, position)).numel))


def _fills_with_infinity(masking: Masking) -> bool:
    return all(
        op is aten.masked_fill.Scalar and args[2] in (math.inf, -math.inf)
        for op, args in masking.steps
        if any(isinstance(x, fx.Node) for x in args)
    )


def return_magnitudes(program: Program) -> None:
    """Add an output for the largest magnitude in each tensor that masked scores come from."""
    outputs = program.outputs
    for node in dict.fromkeys(x for each in masked_scores(program).values() for x in each.sources):
        if int(spec_of(node).numel):
            edit = Editor((program.placeholders[-1] if node.op == "placeholder" else node).next)
            sizes = edit.call(aten.abs.default, node, shape=shape_of(node))
            outputs.append(edit.call(aten.amax.default, sizes, shape=()))
            sizes.meta["origin"] = outputs[-1].meta["origin"] = origin_of(node)
    program.graph.output_node().args = (outputs,)


def largest_score(program: Program, outputs: Sequence[Tensor]) -> float:
    """Bound all of a program's masked scores, by the magnitudes that one run of it returned."""
    largest = {}
    for node, value in zip(program.outputs, outputs, strict=True):
        of_all = node.target is aten.amax.default and len(node.args) == 1 and not node.kwargs
        if of_all and operand_of(node).target is aten.abs.default:
            largest[operand_of(node).args[0]] = float(value)
    bounds = [
        scores.factor * math.prod(largest.get(x, math.inf) for x in scores.sources)
        for scores in masked_scores(program).values()
    ]
    return math.inf if any(map(math.isnan, bounds)) else max(bounds, default=math.inf)


def outweighed(
    operation: Operation, scores: Marked, dims: int | tuple[int, ...], sign: int = 1
) -> Tensor:
    """Return the padding that a finite fill hides, and note that each call must test that it does.

    `dims` are those along which the scores compete.
    """
    filled = scores.dirty & scores.always(lambda v: (v * sign <= MASKED / 2) & v.isfinite())
    filled &= ~scores.dirty.all(dims, keepdim=True)
    if not filled.any():
        return filled
    if operation.notes.exact:
        return filled & _losing(scores, dims, sign, operation.name)
    operation.notes.filled.append(operation.node)
    return filled


def _losing(scores: Marked, dims: int | tuple[int, ...], sign: int, name: str) -> Tensor:
    """Return the scores that lose to the best real one. In a sort or a pool, to every real one."""
    values = scores.value * sign
    if name in _SIGNS:
        rival = values.masked_fill(scores.dirty, -math.inf).amax(dims, keepdim=True)
    else:
        rival = values.masked_fill(scores.dirty, math.inf).amin()
    exponentiates = name in SOFTMAXES or name == _ATTENTION or "sumexp" in name
    losing: Tensor = ~(values.double() > rival.double() - (_GAP if exponentiates else 0))
    # Next to a huge score, the gap itself is lost in rounding.
    return losing & (values != rival) if exponentiates else losing
