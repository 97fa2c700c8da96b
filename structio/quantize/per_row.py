"""`precision="int8"`: round the weights of linear layers now, and their inputs as the call runs.

No values are read, so the rewrite is valid for any weights and any number of rows. What can be
told about outliers is told from the program's form: see `_quantize`.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.ops import per_row
from structio.program import Program, fixed, passes, spec_of
from structio.program.operators import RESHAPING, SLICING
from structio.program.passes import Fold
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    fixed_shape,
    is_tensor,
    operand_of,
    shape_of,
)
from structio.program.passes.exact import needed_exactly
from structio.program.passes.kept import kept_nodes
from structio.program.passes.layers import is_plain_linear
from structio.program.passes.projections import merge_layers, siblings
from structio.program.passes.weight_only import (
    always_fold,
    find_folds,
    weight_name,
    weight_only_nodes,
)
from structio.quantize.diagnostics import diagnose
from structio.quantize.widening import widen_from
from structio.torch_private.bindings import CAST

_PASSES = (
    passes.remove_dead_code,
    passes.collapse_views,
    passes.share_common_subexpressions,
    passes.recognise_linear,
    passes.recognise_activations,
    passes.fold_batch_norm,
    passes.compute_only_used_rows,
    passes.share_common_subexpressions,
)
#: A smaller layer does not earn back the work of rounding its input. A narrow one is often a
#: classifier's last, whose errors would go straight into the answer.
_FEWEST_WEIGHTS = 256 * 256
_FEWEST_CHANNELS = 64
#: A layer with this many outputs for each input scores a vocabulary.
_VOCABULARY = 16
#: Rotating blocks of this size takes as long as 128 more outputs would.
_LARGEST_BLOCK = 64


def with_int8_rows(program: Program, keep: Collection[str] = ()) -> Program:
    """Return a program whose large linear layers run in int8, outside the submodules to `keep`."""
    program = passes.apply_passes(program, _PASSES)
    _merge_siblings(program, keep)
    layers = _layers(program, weight_only_nodes(program), keep)
    layers = widen_from(program, [layer for layer in layers if _is_large([layer])], keep)
    known = weight_only_nodes(program)
    # A program from an int8 file has no more to give, an empty batch has no rows, and the user
    # may have kept every layer of one part of the model.
    empty = any(0 in shape_of(x) for x in program.inputs)
    if layers or not (empty or keep or any(calls(program, {per_row.linear}))):
        diagnose(program, layers, 'precision="int8"', "linear layer with 65,536 weights or more")
    for node in layers:
        _quantize(node, known)
    return passes.apply_passes(program, passes.EXACT_PASSES)


def split_rounding(program: Program) -> tuple[Program, list[Fold]]:
    """Return a program that takes its int8 weights ready made, and how to compute each weight."""
    folds = [
        fold
        for fold in find_folds(program)
        if any(node.target is per_row.round_weight for node in fold.operations)
    ]
    done = {node for fold in folds for node in fold.operations}
    kept = [
        Fold((index,), (weight,), (), (weight,))
        for index, weight in enumerate(program.weights)
        if not done.issuperset(weight.users)
    ]
    program, folds = passes.split_weight_only(program, [*kept, *folds])
    for new, old in zip(program.weights, (n for fold in folds for n in fold.results), strict=True):
        new.meta["name"] = f"{weight_name(old)}.int8" if old in done else weight_name(old)
    return program, folds


def _layers(program: Program, known: set[fx.Node], keep: Collection[str]) -> list[fx.Node]:
    excluded = known | needed_exactly(program) | kept_nodes(program, keep)
    return [
        node
        for node in filter(is_plain_linear, calls(program, {aten.linear.default}))
        if node not in excluded and node.args[1] in known and spec_of(node).dtype.is_floating_point
    ]


def _is_large(layers: Sequence[fx.Node]) -> bool:
    """Whether some layers that read one input are, taken together, worth running in int8."""
    shapes = [fixed_shape(operand_of(layer, 1)) for layer in layers]
    outputs, inputs = sum(shape[0] for shape in shapes), shapes[0][1]
    # Kernels take four inputs at a time.
    wide = min(outputs, inputs) >= _FEWEST_CHANNELS and inputs % 4 == 0
    return wide and outputs * inputs >= _FEWEST_WEIGHTS


def _merge_siblings(program: Program, keep: Collection[str]) -> None:
    """Make one layer of those that read the same input, which is then rounded once."""
    known = weight_only_nodes(program)
    layers = _layers(program, known, keep)
    wide = (x for x in layers if fixed(shape_of(x)[-1]) >= _FEWEST_CHANNELS)
    for group in filter(_is_large, siblings(wide, known)):
        merge_layers(group)


class _Norm(NamedTuple):
    """The last step of a norm, which scales and shifts each channel."""

    node: fx.Node
    gain: fx.Node
    shift: fx.Node | None
    #: Whether the layer alone reads its result, as in a pre-norm transformer.
    private: bool
    #: Whether all is float32 from there to the layer, so that a factor may move along the way.
    wide: bool


def _norm_before(x: fx.Node, known: set[fx.Node]) -> _Norm | None:
    way = _views_back_to_source(x)
    x, channels = way[-1], shape_of(x)[-1:]
    if x.target in (aten.layer_norm.default, aten.rms_norm.default):
        gain, shift = arguments_of(x)["weight"], arguments_of(x).get("bias")
    elif x.target is aten.mul.Tensor and all(map(is_tensor, x.args)):
        gain, shift = next(filter(known.__contains__, x.all_input_nodes), None), None
    else:
        return None
    if not all(t in known and shape_of(t) == channels for t in (gain, shift or gain)):
        return None
    private = all(len(node.users) == 1 for node in way)
    wide = all(spec_of(node).dtype == torch.float32 for node in (*way, gain, shift or gain))
    return _Norm(x, gain, shift, private, wide)


def _views_back_to_source(x: fx.Node) -> list[fx.Node]:
    """Follow views and casts back to the node that computed the channels of `x`."""
    way = [x]
    while _keeps_channels(way[-1]):
        way.append(operand_of(way[-1]))
    return way


def _keeps_channels(node: fx.Node) -> bool:
    if node.target not in RESHAPING | SLICING and node.target is not CAST:
        return False
    shape = shape_of(operand_of(node))
    cuts = node.target in SLICING and arguments_of(node)["dim"] % len(shape) == len(shape) - 1
    return not cuts and shape[-1:] == shape_of(node)[-1:]


def _is_gated(x: fx.Node, known: set[fx.Node]) -> bool:
    """Whether `x` is a product of two activations, of which a few are far larger than the rest."""
    x = _views_back_to_source(x)[-1]
    product = x.target is aten.mul.Tensor and all(map(is_tensor, x.args))
    return product and known.isdisjoint(x.all_input_nodes)


def _quantize(node: fx.Node, known: set[fx.Node]) -> None:
    """Rewrite one layer.

    Outliers come after a gate, and after the norms of a pre-norm transformer. There the input is
    rotated, and after a norm it is also balanced against the weights. A layer that scores a
    vocabulary gets both, and what all of its words have in common is computed in float.
    """
    edit, spec = Editor(node), spec_of(node)
    source = operand_of(node)
    norm, gated = _norm_before(source, known), _is_gated(source, known)
    x, weight, bias = _as_float32(edit, *arguments_of(node).values())
    always_fold(weight)
    outputs, inputs = fixed_shape(weight)
    common = None
    vocabulary = outputs >= _VOCABULARY * inputs
    if vocabulary:
        mean = edit.call(aten.mean.dim, weight, [0], True, shape=(1, inputs))
        mean = edit.call(aten.nan_to_num.default, mean, 0, 0, 0)
        weight = edit.call(aten.sub.Tensor, weight, mean)
        common = edit.call(aten.linear.default, x, mean, shape=(*spec.shape[:-1], 1))
    balanced = vocabulary or (norm is not None and norm.private)
    if balanced:
        terms = _as_float32(edit, norm.gain, norm.shift) if norm else (None, None)
        factors = edit.call(per_row.balance, weight, *terms, shape=(inputs,))
        weight = edit.call(aten.mul.Tensor, weight, factors)
        if norm and norm.wide and not vocabulary and bias is not x:
            _divide_norm(norm, factors)
        else:
            x = edit.call(aten.div.Tensor, x, factors)
    block = math.gcd(inputs, _LARGEST_BLOCK) if balanced or gated else 1

    matrix = spec_of(weight).dense()
    parts = matrix._replace(dtype=torch.int8), matrix.dense([outputs])
    both = edit.compute(per_row.round_weight, weight, block)
    both.meta["spec"] = parts
    rounded = (edit.call(operator.getitem, both, i, like=part) for i, part in enumerate(parts))
    result = edit.call(per_row.linear, x, *rounded, bias, block, shape=spec.shape)
    if common is not None:
        result = edit.call(aten.add.Tensor, result, common)
    edit.replace(edit.cast(result, spec.dtype))


def _as_float32(edit: Editor, *nodes: fx.Node | None) -> list[Any]:
    return [None if node is None else edit.cast(node, torch.float32) for node in nodes]


def _divide_norm(norm: _Norm, factors: fx.Node) -> None:
    """Divide a norm's result by way of its weights, which costs a call nothing."""
    _hoist(factors, norm.node)
    for term in dict.fromkeys([norm.gain, norm.shift or norm.gain]):
        divided = Editor(norm.node).call(aten.div.Tensor, term, factors)
        norm.node.replace_input_with(term, divided)


def _hoist(node: fx.Node, before: fx.Node) -> None:
    """Move a weight-only node, and those that it needs, ahead of another."""
    if node > before:
        for source in node.all_input_nodes:
            _hoist(source, before)
        before.prepend(node)
