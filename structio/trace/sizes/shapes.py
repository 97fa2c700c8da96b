"""Which sizes of an operation's result follow from those of its operands.

Rules are optional: without one, the program reads the result's sizes as it runs. A rule keeps fixed
sizes plain and equal sizes equal, which saves checks and lets passes work. It has to be right for
every call in which the operation does not raise.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import sym_max, sym_min

from structio.program import operators
from structio.program.operators import families, overloads
from structio.program.sizes import Size, product, varies
from structio.torch_private.dispatch import RESHAPES, to_copy
from structio.torch_private.operators import Operator
from structio.trace.record.tape import SYMBOLS, Kwargs, example, instances_in, is_symbol
from structio.trace.sizes.symbols import SymbolTable, is_float


class TensorShape(tuple[int | Size, ...]):
    """Stands for a tensor among an operation's arguments."""

    dtype: torch.dtype


#: The sizes of a result. None is a size that only a run can tell.
Sizes = Sequence[int | Size | None]
#: In what a rule gives, a size that is fixed at whatever it is in the traced call.
_AS_TRACED = -1
#: Takes the symbol table, the first argument, and all arguments by name. It may decline with None.
Rule = Callable[[SymbolTable, Any, Kwargs], Sizes | None]
_RULES: dict[object, Rule] = {}
SEQUENCE_LAYERS = overloads("gru.input lstm.input rnn_relu.input rnn_tanh.input")


@functools.cache
def rule_for(op: Operator) -> Rule | None:
    return _RULES.get(op, _pointwise if torch.Tag.pointwise in op.tags else None)


def confirmed(sizes: Sizes | None, result: torch.Tensor) -> Sizes:
    """Return what a rule gave, if the traced result agrees with it, or else unknown sizes."""
    if sizes is not None and len(sizes) == result.dim():
        pairs = list(zip(sizes, result.shape, strict=True))
        if all(size in (None, _AS_TRACED) or example(size) == actual for size, actual in pairs):
            return [actual if size == _AS_TRACED else size for size, actual in pairs]
    return [None] * result.dim()


def _rule(*groups: Iterable[object]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(itertools.chain(*groups), rule))
        return rule

    return register


def as_size(symbols: SymbolTable, number: int | Size) -> int | Size:
    """Return a number that is given as a size. A negative one has a special meaning, so fix it."""
    if symbols.holds(operator.lt, number, 0):
        symbols.fix(number)
    size: int | Size = symbols.resolve(number)
    return size


def broadcast(symbols: SymbolTable, *shapes: Sequence[int | Size]) -> list[int | Size]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [functools.reduce(symbols.broadcast, column) for column in columns][::-1]


def with_dimension(shape: Sequence[int | Size], dim: int, *sizes: int | Size) -> list[int | Size]:
    """Return a shape in which these sizes replace one dimension."""
    dim %= max(len(shape), 1)
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def _common(sizes: Sequence[int | Size]) -> int | Size:
    """Of sizes that the operation requires to be equal, pick a fixed one if there is any."""
    return min(reversed(sizes), key=is_symbol)


@_rule(families("__and__ __or__ __xor__ isclose floor_divide rsub"))
def _pointwise(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return broadcast(symbols, *(value for value in named.values() if type(value) is TensorShape))


@_rule(
    families(
        """alias argsort batch_norm bernoulli clone copy cummax cummin cumprod cumsum detach
        empty_like fill flip full_like gelu group_norm hardsigmoid hardswish hardtanh index_add
        index_copy index_fill index_put index_reduce instance_norm leaky_relu log_softmax
        masked_fill masked_scatter ones_like prelu rand_like randn_like roll scatter scatter_add
        scatter_reduce select_scatter silu slice_scatter softmax sort tril triu zeros_like
        _softmax _log_softmax"""
    ),
    [to_copy],
)
def _same(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return x


@_rule(overloads("layer_norm rms_norm"))
def _norm(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return [*x[: len(x) - len(named["normalized_shape"])], *named["normalized_shape"]]


@_rule(
    families("empty full ones rand randint randn zeros new_empty new_full new_ones new_zeros"),
    overloads("empty_strided new_empty_strided empty_permuted"),
)
def _given(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return [as_size(symbols, size) for size in named["size"]]


@_rule(families("arange"))
def _range(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    start, end = named.get("start", 0), named["end"]
    if named.get("step", 1) != 1 or is_float(start) or is_float(end):
        return None
    return [as_size(symbols, symbols.apply(operator.sub, end, start))]


@_rule(RESHAPES)
def _view(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return whole_shape(symbols, x, named["size"])


def whole_shape(
    symbols: SymbolTable, old: Sequence[int | Size], new: Sequence[int | Size]
) -> list[int | Size]:
    """Work out the -1 in the target of a reshape."""
    sizes = [as_size(symbols, size) for size in new]
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = symbols.apply(operator.floordiv, product(old), rest)
    return sizes


@_rule(overloads("expand"))
def _expand(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    sizes = [as_size(symbols, size) for size in named["size"]]
    return [x[dim - len(sizes)] if size == -1 else size for dim, size in enumerate(sizes)]


@_rule(overloads("repeat"))
def _repeat(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    padded = [1] * (len(named["repeats"]) - len(x)) + [*x]
    return [n * as_size(symbols, count) for n, count in zip(padded, named["repeats"], strict=True)]


@_rule(overloads("repeat_interleave.self_int"))
def _interleave(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    shape, dim = ([product(x)], 0) if named["dim"] is None else (x, named["dim"])
    count = as_size(symbols, named["repeats"])
    return with_dimension(shape, dim, shape[dim] * count) if shape else None


@_rule(overloads("permute"))
def _permute(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return [x[dim] for dim in named["dims"]]


@_rule(overloads("t transpose.int"))
def _transpose(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    shape, i, j = list(x), named.get("dim0", 0), named.get("dim1", -1)
    if shape:
        shape[i], shape[j] = shape[j], shape[i]
    return shape


@_rule(overloads("unsqueeze"))
def _unsqueeze(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    dim = named["dim"] % (len(x) + 1)
    return [*x[:dim], 1, *x[dim:]]


def _dims(x: TensorShape, dims: int | Sequence[int] | None) -> set[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return set(range(len(x))) if dims is None else {dim % max(len(x), 1) for dim in dims}


@_rule(families("squeeze_copy"), overloads("squeeze squeeze.dim squeeze.dims"))
def _squeeze(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    dims = _dims(x, named.get("dim"))
    return [n for dim, n in enumerate(x) if not (dim in dims and symbols.holds(operator.eq, n, 1))]


@_rule(overloads("select.int"))
def _select(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return with_dimension(x, named["dim"])


@_rule(overloads("slice.Tensor"))
def _slice(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    size, step = x[named["dim"]], symbols.fix(named["step"])

    def bound(position: int | Size | None, default: int | Size) -> Any:
        if position is None:
            return default
        if not varies(position) and abs(position) >= 2**62:
            return size if position > 0 else 0
        if symbols.holds(operator.lt, position, 0):
            return symbols.apply(sym_max, symbols.apply(operator.add, size, position), 0)
        return symbols.apply(sym_min, position, size)

    length = symbols.apply(operator.sub, bound(named["end"], size), bound(named["start"], 0))
    length = symbols.apply(operator.add, symbols.apply(sym_max, length, 0), step - 1)
    return with_dimension(x, named["dim"], symbols.apply(operator.floordiv, length, step))


@_rule(overloads("cat"))
def _cat(symbols: SymbolTable, parts: list[TensorShape], named: Kwargs) -> Sizes | None:
    rank = max(map(len, parts))  # An empty vector is passed over.
    columns = list(zip(*(part for part in parts if len(part) == rank), strict=True))
    add, dim = functools.partial(symbols.apply, operator.add), named["dim"] % rank
    return with_dimension([*map(_common, columns)], dim, functools.reduce(add, columns[dim]))


@_rule(overloads("stack"))
def _stack(symbols: SymbolTable, parts: list[TensorShape], named: Kwargs) -> Sizes | None:
    shape = [_common(column) for column in zip(*parts, strict=True)]
    shape.insert(named["dim"] % (len(shape) + 1), len(parts))
    return shape


@_rule(overloads("pad constant_pad_nd"))
def _pad(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    shape = list(x)
    for position, amount in enumerate(named["pad"]):
        shape[-1 - position // 2] = symbols.apply(operator.add, shape[-1 - position // 2], amount)
    return shape


@_rule(
    overloads(
        """all.dim all.dims amax amin any.dim any.dims argmax argmin linalg_vector_norm logsumexp
        max.dim mean.dim min.dim prod.dim_int std.correction sum.dim_IntList var.correction
        var_mean.correction std.dim var.dim"""
    )
)
def _reduce(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    if named["dim"] == []:
        return None
    dims, keep = _dims(x, named["dim"]), named["keepdim"]
    return [1 if dim in dims else n for dim, n in enumerate(x) if keep or dim not in dims]


@_rule(overloads("topk"))
def _top(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return with_dimension(x, named["dim"], as_size(symbols, named["k"])) if x else None


@_rule(overloads("gather"))
def _gather(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return list(named["index"])


@_rule(overloads("index_select"))
def _index_select(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return with_dimension(x, named["dim"], product(named["index"])) if x else None


@_rule(overloads("index.Tensor"))
def _index(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    used: list[int] = []
    dim, masked = 0, False
    for index in named["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        width = len(index) if is_mask else 1
        if index is not None:
            used += range(dim, dim + width)
        dim += width
        masked |= is_mask
    given = [index for index in named["indices"] if index is not None]
    if not used or (masked and len(given) > 1):
        return None
    rest = [size for dim, size in enumerate(x) if dim not in used]
    # The indices' dimensions replace the indexed ones if those are adjacent, or else come first.
    at = used[0] if used[-1] - used[0] < len(used) else 0
    return [*rest[:at], *([None] if masked else broadcast(symbols, *given)), *rest[at:]]


@_rule(overloads("nonzero"))
def _nonzero(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return None, len(x)


@_rule(overloads("embedding"))
def _embedding(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    return *named["indices"], *x[1:]


@_rule(overloads("one_hot"))
def _one_hot(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    classes = as_size(symbols, named["num_classes"])
    return *x, None if classes == -1 else classes


@_rule(overloads("linear"))
def _linear(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    if named["bias"] is not None and len(named["bias"]) > 1:
        return None
    return *x[:-1], *named["weight"][:-1]


@_rule(overloads("matmul mm bmm addmm baddbmm"))
def _product(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    left, right = [value for value in named.values() if type(value) is TensorShape][-2:]
    columns = right[-1:] if len(right) > 1 else ()
    return *broadcast(symbols, left[:-2], right[:-2]), *left[-2:-1], *columns


@_rule(overloads("scaled_dot_product_attention"))
def _attention(symbols: SymbolTable, query: TensorShape, named: Kwargs) -> Sizes | None:
    own = 3 if named["enable_gqa"] else 2
    batch = broadcast(symbols, query[:-own], named["key"][:-own], named["value"][:-own])
    return *batch, *query[-own:-1], named["value"][-1]


def final_states(symbols: SymbolTable, named: Kwargs) -> list[Sizes]:
    """Return the sizes of each result but the first, for one of `SEQUENCE_LAYERS`."""
    rows, given = named["input"][0 if named["batch_first"] else 1], named["hx"]
    states = [given] if type(given) is TensorShape else given
    return [[count, symbols.broadcast(rows, own), width] for count, own, width in states]


def _sides(x: TensorShape, named: Kwargs, count: int) -> Sizes:
    """Return the last sizes of a result. Each is fixed if the input's is and no argument varies."""
    others = instances_in([value for value in named.values() if value is not x], SYMBOLS)
    return [None if others or is_symbol(size) else _AS_TRACED for size in x[-count:]]


@_rule(operators.ALL_CONVOLUTIONS)
def _convolution(symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    outer, inner, *kernel = named["weight"]
    is_transposed = "output_padding" in named
    channels = inner * named["groups"] if is_transposed else outer
    return *x[: -len(kernel) - 1], channels, *_sides(x, named, len(kernel))


def _resampled(sides: int, symbols: SymbolTable, x: TensorShape, named: Kwargs) -> Sizes | None:
    given = named.get("output_size") or ()
    return *x[:-sides], *(given if len(given) == sides else _sides(x, named, sides))


#: By their number of spatial dimensions.
_RESAMPLING = {
    1: "avg_pool1d max_pool1d adaptive_avg_pool1d upsample_nearest1d upsample_linear1d",
    2: """avg_pool2d max_pool2d adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d
        upsample_bicubic2d""",
    3: "avg_pool3d max_pool3d adaptive_avg_pool3d upsample_nearest3d upsample_trilinear3d",
}
for _count, _names in _RESAMPLING.items():
    _rule(families(_names))(functools.partial(_resampled, _count))
