"""Tell whether operations keep rows apart, at fixed sizes and at sizes that vary.

An operation does so if it computes each row of its result from the same row of its operands. Each
rule answers for one operation and one dimension. An operation that has none counts as mixing rows.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.program.dependence import name_of
from structio.program.graph import spec_of
from structio.program.operators import ALL_CONVOLUTIONS, einsum_labels
from structio.program.passes.editing import (
    arguments_of,
    is_pointwise,
    is_pure,
    is_tensor,
    operand_of,
    shape_of,
)
from structio.program.sizes import Shape

#: For rows along a dimension of a result: the dimension of each argument, by position, that they
#: come from. A list of tensors has one for each, or None. All else is read whole.
Sources = Mapping[int, Any]


class Result(NamedTuple):
    """One result of a node."""

    node: fx.Node
    shape: Shape
    #: Gives the shape of an operand.
    shape_of: Callable[[fx.Node], Shape] = shape_of
    #: Which it is, of several.
    number: int = 0

    @property
    def named(self) -> dict[str, Any]:
        return arguments_of(self.node)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def given(self, position: int = 0) -> Shape:
        return self.shape_of(operand_of(self.node, position))

    def dims(self, rank: int) -> list[int]:
        """List the dimensions that the operation works along. Naming none means all."""
        named = self.named
        dims = named.get("dim", named.get("dims"))
        given = [dims] if type(dims) is int else dims or range(rank)
        return [dim % max(rank, 1) for dim in given]


def _spanning(shape: Shape, back: int) -> int | None:
    """Return the dimension that lies `back` from the end, unless it is broadcast."""
    return len(shape) + back if len(shape) >= -back and shape[back] != 1 else None


def _broadcast(result: Result, dim: int, positions: Collection[int]) -> Sources | None:
    back, args = dim - result.rank, result.node.args
    shapes = {i: result.given(i) for i, x in enumerate(args) if i in positions and is_tensor(x)}
    spanning = {i: d for i, shape in shapes.items() if (d := _spanning(shape, back)) is not None}
    if any(shapes[i][back] != result.shape[dim] for i in spanning):
        return None  # It may be broadcast on some calls.
    return spanning


def _pointwise(result: Result, dim: int) -> Sources | None:
    if any(isinstance(value, fx.Node) for value in result.node.kwargs.values()):
        return None
    return _broadcast(result, dim, range(len(result.node.args)))


def _before_last(count: int, result: Result, dim: int) -> Sources | None:
    """For an operation on the last `count` dimensions of its first argument."""
    return {0: dim} if dim < len(result.given()) - count else None


def _linear(result: Result, dim: int) -> Sources | None:
    bias = result.named["bias"]
    is_plain = len(result.given(1)) == 2 and (bias is None or len(result.shape_of(bias)) == 1)
    return _before_last(1, result, dim) if is_plain else None


def _norm(result: Result, dim: int) -> Sources | None:
    return _before_last(len(result.named["normalized_shape"]), result, dim)


def _pad(result: Result, dim: int) -> Sources | None:
    start = 2 * (result.rank - 1 - dim)
    amounts = result.named.get("pad") or result.named["padding"]
    return {0: dim} if all(amount == 0 for amount in amounts[start : start + 2]) else None


def _embedding(result: Result, dim: int) -> Sources | None:
    return {1: dim} if dim < result.rank - 1 else None


def _along(result: Result, dim: int, positions: Sequence[int] = (0,)) -> Sources | None:
    """For an operation along some dimensions, which its result keeps or else lacks."""
    rank = len(result.given())
    dims = result.dims(rank)
    if result.rank < rank:
        kept = [each for each in range(rank) if each not in dims or _stays(result, each)]
        dim = kept[dim] if kept else 0
    tensors = (i for i, x in enumerate(result.node.args) if i in positions and is_tensor(x))
    return None if dim in dims else dict.fromkeys(tensors, dim)


def _along_both(result: Result, dim: int) -> Sources | None:
    """For an operation along one dimension of two operands, which broadcast in the others."""
    rank, shape = max(len(result.given(i)) for i in (0, 1)), list(result.shape)
    along = result.dims(rank) if "dim" in result.named else [rank - 1]
    if len(along) != 1:
        return None
    if result.rank < rank:
        shape.insert(along[0], 1)
        dim += dim >= along[0]
    return None if dim in along else _broadcast(result._replace(shape=tuple(shape)), dim, (0, 1))


def _unfold(result: Result, dim: int) -> Sources | None:
    along = result.named["dimension"] % max(result.rank - 1, 1)
    return None if dim == along else _before_last(0, result, dim)


def _cell(result: Result, dim: int) -> Sources | None:
    state = [0, 0] if isinstance(result.named["hx"], list | tuple) else 0
    return None if dim else {0: 0, 1: state}


def _stays(result: Result, dim: int) -> bool:
    """`squeeze` leaves a dimension that it is given, if that is not of size 1."""
    return name_of(result.node) == "squeeze" and result.given()[dim] != 1


def _select_scatter(result: Result, dim: int) -> Sources | None:
    (along,) = result.dims(result.rank)
    return None if dim == along else {0: dim, 1: dim - (dim > along)}


def _unsqueeze(result: Result, dim: int) -> Sources | None:
    (new,) = result.dims(result.rank)
    return None if dim == new else {0: dim - (dim > new)}


def _join(result: Result, dim: int) -> Sources | None:
    (along,), parts = result.dims(result.rank), result.named["tensors"]
    ranks = [len(result.shape_of(part)) for part in parts]
    if dim == along:
        return None
    if name_of(result.node) == "stack":
        return {0: [dim - (dim > along)] * len(parts)}
    # `cat` passes over an empty tensor of one dimension.
    return {0: [dim if rank == result.rank else None for rank in ranks]}


def _permute(result: Result, dim: int) -> Sources | None:
    named, rank = result.named, result.rank
    if "dims" in named:
        return {0: named["dims"][dim] % rank}
    first, second = named.get("dim0", 0) % rank, named.get("dim1", -1) % rank
    return {0: {first: second, second: first}.get(dim, dim)}


def _reshape(result: Result, dim: int) -> Sources | None:
    shape, before = result.shape, result.given()
    for other, size in enumerate(before):
        if size == shape[dim] and math.prod(before[:other]) == math.prod(shape[:dim]):
            return {0: other}
    return None


def _index_select(result: Result, dim: int) -> Sources | None:
    return _along(result, dim) or ({2: 0} if result.given(2) else None)


def _index(result: Result, dim: int) -> Sources | None:
    indices, before = result.named["indices"], result.given()
    dims = [d for d, index in enumerate(indices) if index is not None]
    if any(spec_of(indices[d]).dtype in (torch.bool, torch.uint8) for d in dims):
        return None
    # What the indices select stands in their place if they are adjacent, and otherwise first.
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    count = result.rank - len(before) + len(dims)
    if start <= dim < start + count:
        back = dim - start - count
        return {1: [index and _spanning(result.shape_of(index), back) for index in indices]}
    return {0: [d for d in range(len(before)) if d not in dims][dim - count * (dim >= start)]}


def _index_put(result: Result, dim: int) -> Sources | None:
    """Only for `x[mask] = number`."""
    mask, *others = result.named["indices"]
    if others or spec_of(mask).dtype is not torch.bool or result.given(2):
        return None
    return {0: dim, 1: [dim if dim < len(result.shape_of(mask)) else None]}


def _matmul(result: Result, dim: int) -> Sources | None:
    """Matrix products. In `addmm` and the like, the first argument is added."""
    left = int("add" in name_of(result.node))
    right, back = left + 1, dim - result.rank
    ranks = len(result.given(left)), len(result.given(right))
    if min(ranks) == 1:
        return {left: dim} if ranks[1] == 1 and not left else None
    if back < -2:
        return _broadcast(result, dim, range(3))
    return _broadcast(result, dim, {*range(left), left if back == -2 else right})


def _einsum(result: Result, dim: int) -> Sources | None:
    given, arrow, wanted = result.named["equation"].replace(" ", "").partition("->")
    if not arrow:
        return None
    letter, dims = einsum_labels(wanted, result.rank)[dim], []
    for term, operand in zip(given.split(","), result.named["tensors"], strict=True):
        shape = result.shape_of(operand)
        found = [d for d, each in enumerate(einsum_labels(term, len(shape))) if each == letter]
        if len(found) > 1:
            return None
        dims.append(found[0] if found and shape[found[0]] != 1 else None)
    return {1: dims}


def _attention(result: Result, dim: int) -> Sources | None:
    named = result.named
    if dim < result.rank - 2 - named["enable_gqa"]:
        return _broadcast(result, dim, range(4))
    if dim != result.rank - 2 or named["is_causal"]:
        return None
    return _broadcast(result, dim, (0, 3))  # The query and the mask.


def _by_sample(result: Result, dim: int) -> Sources | None:
    # Without a batch, the first dimension is the channels.
    rank = len(result.given(1)) if result.node.target in ALL_CONVOLUTIONS else 2
    if dim != 0 or result.rank < rank or result.named.get("running_mean") is not None:
        return None
    return {0: 0, 1: 0} if "grid" in result.named else {0: 0}


def _by_channel(result: Result, dim: int) -> Sources | None:
    return {0: dim} if dim != 1 and not result.named.get("training") else None


def _recurrent(result: Result, dim: int) -> Sources | None:
    named = result.named
    if "batch_first" not in named:  # It takes packed sequences.
        return None
    batch = 0 if named["batch_first"] else 1
    state = [1, 1] if isinstance(named["hx"], list | tuple) else 1
    return {0: batch, 1: state} if dim == (1 if result.number else batch) else None


_Rule = Callable[[Result, int], Sources | None]
_NAMES: dict[_Rule, str] = {
    _pointwise: """_to_copy copy empty_like fill floor_divide full_like hardswish isclose
        log_sigmoid masked_fill nop ones_like rsub where zeros_like""",
    _linear: "linear int8_linear_per_row",
    _norm: "layer_norm rms_norm",
    _pad: """constant_pad_nd pad reflection_pad1d reflection_pad2d replication_pad1d
        replication_pad2d""",
    _embedding: "embedding",
    functools.partial(_before_last, 0): "bucketize one_hot view_as_complex view_as_real",
    functools.partial(_before_last, 1): """_upsample_nearest_exact1d adaptive_avg_pool1d
        adaptive_max_pool1d avg_pool1d max_pool1d upsample_linear1d upsample_nearest1d""",
    functools.partial(_before_last, 2): """_upsample_bicubic2d_aa _upsample_bilinear2d_aa
        _upsample_nearest_exact2d adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d
        max_pool2d_with_indices tril triu upsample_bicubic2d upsample_bilinear2d
        upsample_nearest2d""",
    functools.partial(_before_last, 3): """adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d im2col
        max_pool3d pixel_shuffle pixel_unshuffle""",
    _along: """_log_softmax _safe_softmax _softmax all amax amin aminmax any argmax argmin argsort
        chunk count_nonzero cummax cummin cumprod cumsum flip glu kthvalue linalg_vector_norm
        log_softmax logcumsumexp logsumexp max mean median min nanmean nansum narrow norm prod
        repeat_interleave roll select slice softmax sort split split_with_sizes squeeze std std_mean
        sum topk unbind var var_mean""",
    _along_both: "cosine_similarity pairwise_distance take_along_dim",
    _unfold: "unfold",
    _cell: "gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell",
    functools.partial(_along, positions=(0, 1)): "slice_scatter",
    functools.partial(_along, positions=(0, 3, 4)): "diff",
    functools.partial(_along, positions=(0, 2, 3)): "gather scatter scatter_add",
    _select_scatter: "select_scatter",
    _unsqueeze: "unsqueeze",
    _join: "cat stack",
    _permute: "permute t transpose",
    _reshape: "reshape",
    _index_select: "index_select",
    _index: "index",
    _index_put: "index_put",
    _matmul: "addmm baddbmm bmm matmul mm mv",
    _einsum: "einsum",
    _attention: "scaled_dot_product_attention",
    _by_sample: """channel_shuffle conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d grid_sampler grid_sampler_2d group_norm instance_norm""",
    _by_channel: "batch_norm prelu",
    _recurrent: "gru lstm rnn_relu rnn_tanh",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def rule_for(node: fx.Node) -> _Rule | None:
    return _pointwise if is_pointwise(node) else _RULES.get(name_of(node))


def sources_of(result: Result, dim: int) -> Sources | None:
    """Return where the rows along one dimension come from, or None if they are not independent."""
    rule = rule_for(result.node)
    return rule(result, dim) if rule and is_pure(result.node) else None
