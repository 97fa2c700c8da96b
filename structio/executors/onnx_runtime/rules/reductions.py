"""Rules for reductions. The runtime's comparisons skip NaN, where eager's keep it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import Numeric, is_fixed, require_at_least
from structio.executors.onnx_runtime.rules.layout import diagonal, sliced, transpose
from structio.executors.onnx_runtime.rules.table import RULES, OpCall, rule
from structio.executors.onnx_runtime.values import Value, ints, op, scalar

Dims = Sequence[int] | int | None
#: The runtime adds in order, so that rounding errors pile up. A sum of more terms than this is
#: taken in float64. The limits are for the last axes, for other axes, and for the mean of an image.
_LONGEST_ROW, _LONGEST_COLUMN, _LARGEST_IMAGE = 8192, 1024, 65536


class Axes(NamedTuple):
    """The axes that a reduction runs over, in order, and whether they stay with size 1."""

    dims: list[int]
    keep: bool

    @classmethod
    def of(cls, call: OpCall, x: Value, dims: Any = None, *_: Any) -> "Axes":
        """Read the arguments of a reduction. An overload that names no dimensions reduces all."""
        if isinstance(dims, int):
            dims = [dims]
        elif isinstance(dims, torch.dtype) or not dims:
            dims = range(x.rank)
        return cls(sorted(dim % x.rank for dim in dims if x.rank), len(call.shape) == x.rank)

    def sizes(self, x: Value) -> list[Numeric]:
        return [x.shape[dim] for dim in self.dims]

    def result_shape(self, x: Value) -> list[Numeric]:
        kept = ((dim, n) for dim, n in enumerate(x.shape) if self.keep or dim not in self.dims)
        return [1 if dim in self.dims else n for dim, n in kept]

    def reduce(self, operator: Callable[..., Value], x: Value) -> Value:
        if not self.dims:
            return x
        return operator(x, self.dims, keepdims=int(self.keep)).with_shape(self.result_shape(x))


def _add_up(operator: Callable[..., Value], x: Value, axes: Axes) -> Value:
    """Take a sum or a mean."""
    count = math.prod(axes.sizes(x))
    last = min(axes.dims, default=0) + len(axes.dims) == x.rank
    short = is_fixed([count]) and count <= (_LONGEST_ROW if last else _LONGEST_COLUMN)
    return axes.reduce(operator, x if short else x.to(torch.float64)).to(x.dtype)


def total(x: Value, axes: Axes) -> Value:
    if x.dtype.is_floating_point:
        return _add_up(op.ReduceSum, x, axes)
    # The runtime's integer reductions saturate, or go through float64.
    require_at_least(1, *axes.sizes(x))
    for dim in axes.dims:
        x = sliced(op.CumSum(x, ints(dim)), dim, -1)
    return x.reshape(axes.result_shape(x))


rule("sum prims::sum")(lambda call, x, *rest: total(x, Axes.of(call, x, *rest)))


@rule("prod prims::prod")
def _prod(call: OpCall, x: Value, *rest: Any) -> Value:
    axes = Axes.of(call, x, *rest)
    if call.dtype.is_floating_point:
        return axes.reduce(op.ReduceProd, x)
    for dim in axes.dims:
        while (length := x.shape[dim]) > 1:
            half = length // 2
            merged = sliced(x, dim, 0, half) * sliced(x, dim, half, 2 * half)
            if length % 2:
                merged = op.Concat(merged, sliced(x, dim, -1), axis=dim)
            x = merged.with_shape(x.resized(dim, length - half))
    return x.reshape(axes.result_shape(x))


def image_mean(x: Value) -> Value:
    """Average the last two of four axes in turn. That keeps the sums short, without float64."""
    # A small image is one row, since many short rows are slow.
    area = x.shape[2] * x.shape[3]
    pairs = zip(x.shape[2:], (1, area), strict=True)
    sides = [numbers.choose(area > _LONGEST_ROW, *each) for each in pairs]
    # A 0 keeps the operand's size, so that all images of one area share the nodes of this shape.
    rows = x.reshape([*x.shape[:2], *sides]) if is_fixed(sides) else op.Reshape(x, [0, 0, *sides])
    return op.ReduceMean(op.ReduceMean(rows, [3]), [2, 3]).with_shape([*x.shape[:2], 1, 1])


@rule("mean")
def mean(call: OpCall, x: Value, *rest: Any) -> Value:
    axes = Axes.of(call, x, *rest)
    count = math.prod(axes.sizes(x))
    is_image = x.rank == 4 and axes.dims == [2, 3] and call.dtype is torch.float32
    if call.standalone and not is_image and numbers.low(count) < 1:
        return op.Div(total(x, axes), count)  # The runtime's mean of nothing is 0, and not NaN.
    require_at_least(1, *axes.sizes(x))
    if is_image:
        large = x.shape[2] * x.shape[3] > _LARGEST_IMAGE
        unsure = isinstance(large, numbers.Number) and not call.careful
        if unsure:
            call.retry_if(scalar(large))
        if unsure or large is False:
            # This kernel takes the blocked layout in which the runtime convolves.
            pooled = op.GlobalAveragePool(x).with_shape([*x.shape[:2], 1, 1])
            return pooled.reshape(axes.result_shape(x))
        if call.standalone:
            return image_mean(x).reshape(axes.result_shape(x))
    return _add_up(op.ReduceMean, x, axes)


rule("trace")(lambda call, x: total(diagonal(call, x, 0, 0, 1).to(call.dtype), Axes([0], False)))


@rule("diff")
def _diff(call: OpCall, x: Value, times: int, dim: int, *ends: Value | None) -> Value:
    if call.result is torch.bool or any(end and end.dtype is not x.dtype for end in ends):
        raise Unsupported
    if times and any(ends):
        parts = filter(None, (ends[0], x, ends[1]))
        x = op.Concat(*parts, axis=dim).with_shape(x.resized(dim, None))
    for _ in range(times):
        later = sliced(x, dim, 1)
        x = (later - sliced(x, dim, 0, -1)).with_shape(later.shape)
    return x


@rule("cumsum")
def _cumsum(call: OpCall, x: Value, dim: int, _: object) -> Value:
    # Eager keeps the running total in float64.
    wide = x.to(torch.float64) if call.dtype.is_floating_point else x
    return op.CumSum(wide, ints(dim)).to(call.dtype) if x.rank else x


@rule("logcumsumexp")
def _logcumsumexp(call: OpCall, x: Value, dim: int) -> Value:
    if not x.rank:
        return x
    require_at_least(1, x.shape[dim])
    x = x.to(torch.float64)
    peak = op.ReduceMax(op.Where(abs(x) < math.inf, x, -1e308), [dim % x.rank])
    sums = op.CumSum(op.Exp(x - peak), ints(dim))
    call.refuse((sums < 1e-305) & (x > -math.inf), "first values over 700 below the largest")
    return op.Log(sums) + peak


def any_along(x: Value, axes: Axes) -> Value:
    return axes.reduce(op.ReduceMax, x.to(torch.int32)) > 0


@rule("any _is_any_true")
def _any_true(call: OpCall, x: Value, dims: Dims = None, *_: Any) -> Value:
    # For `any` and `all` alone, an empty list reduces nothing.
    return any_along(
        x.to(torch.bool), Axes([], True) if dims in ([], ()) else Axes.of(call, x, dims)
    )


rule("all _is_all_true")(lambda call, x, *rest: ~_any_true(call, ~x.to(torch.bool), *rest))


def extreme(reduce: Callable[..., Value], x: Value, axes: Axes) -> Value:
    """Take the maximum or the minimum of floats. A sum of magnitudes is NaN only if one is."""
    return op.Where(op.IsNaN(axes.reduce(op.ReduceSum, abs(x))), math.nan, axes.reduce(reduce, x))


def _register_extreme(name: str, reduce: Callable[..., Value], find: Callable[..., Value]) -> None:
    @rule(f"a{name} {name}.default prims::a{name}")
    def value(call: OpCall, x: Value, *rest: Any) -> Value:
        axes = Axes.of(call, x, *rest)
        require_at_least(1, *axes.sizes(x))
        if x.dtype.is_floating_point:
            return extreme(reduce, x, axes)
        if x.dtype is not torch.int64:
            return axes.reduce(reduce, x)
        # Some releases' ReduceMax and ReduceMin misjudge values that need more than 31 bits.
        shape = axes.result_shape(x)
        for dim in axes.dims:
            x = op.GatherElements(x, find(x, axis=dim), axis=dim)
        return x.reshape(shape)

    @rule(f"arg{name}")
    def position(call: OpCall, x: Value, dim: int | None, _: bool) -> Value:
        shape = Axes.of(call, x, dim).result_shape(x)
        if dim is None or not x.rank:
            x, dim = x.flatten(), 0
        require_at_least(1, x.shape[dim])
        found = find(x, axis=dim)
        if x.dtype.is_floating_point:
            lost = op.IsNaN(x).to(torch.int32)
            any_lost = op.ReduceMax(lost, [dim]).to(torch.bool)
            found = op.Where(any_lost, op.ArgMax(lost, axis=dim), found)
        return found.reshape(shape)

    rule(f"{name}.dim")(lambda *arguments: [value(*arguments), position(*arguments)])


_register_extreme("max", op.ReduceMax, op.ArgMax)
_register_extreme("min", op.ReduceMin, op.ArgMin)


@rule("prims::var var.correction")
def _variance(call: OpCall, x: Value, dims: Dims, correction: float | None, *_: Any) -> Value:
    axes = Axes.of(call, x, dims)
    centered = x - _add_up(op.ReduceMean, x, axes._replace(keep=True))
    freedom = math.prod(axes.sizes(x)) - (1 if correction is None else correction)
    return op.Div(_add_up(op.ReduceSum, centered * centered, axes), numbers.larger(freedom, 0))


rule("var.dim")(lambda call, x, dims, unbiased, _: _variance(call, x, dims, int(unbiased)))
rule("var.default")(lambda call, x, unbiased: _variance(call, x, None, int(unbiased)))
for _overload in ("correction", "dim", "default"):
    rule(f"std.{_overload}")(lambda *given, of=RULES[f"var.{_overload}"]: op.Sqrt(of(*given)))


@rule("linalg_vector_norm norm.ScalarOpt_dim")
def _vector_norm(call: OpCall, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    if order not in (1, 2):
        raise Unsupported
    axes = Axes.of(call, x, dims)
    return total(abs(x), axes) if order == 1 else op.Sqrt(total(x * x, axes))


@rule("linalg_norm linalg_matrix_norm")
def _any_norm(call: OpCall, x: Value, order: float | str | None, dims: Any, *_: Any) -> Value:
    axes = Axes.of(call, x, dims)
    if order in (None, "fro") or len(axes.dims) == 1:
        return _vector_norm(call, x, 2 if order is None or isinstance(order, str) else order, dims)
    if isinstance(order, str) or order is None or abs(order) not in (1, math.inf):
        raise Unsupported
    # These are the largest or the smallest sum of a column, or of a row.
    summed, compared = [dim % x.rank for dim in dims or (0, 1)][:: 1 if abs(order) == 1 else -1]
    require_at_least(1, x.shape[compared])
    sums = total(abs(x), Axes([summed], keep=True))
    found = extreme(op.ReduceMax if order > 0 else op.ReduceMin, sums, Axes([compared], keep=True))
    return found.reshape(axes.result_shape(x))


@rule("_cdist_forward")
def _distances(_: OpCall, a: Value, b: Value, order: float, mode: object) -> Value:
    if order not in (1, 2):
        raise Unsupported("it has only the distances with p of 1 and 2")
    numbers.require_equal(a.shape[-1:], b.shape[-1:])
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    sums = op.ReduceSum(abs(gaps) if order == 1 else gaps * gaps, [-1], keepdims=0)
    return sums if order == 1 else op.Sqrt(sums)


@rule("cdist")
def _many_distances(call: OpCall, a: Value, b: Value, order: float, mode: object) -> Value:
    """A product needs less memory than all the differences, and in float64 it hardly cancels."""
    if not call.standalone:
        raise Unsupported("torch's kernel needs less memory")
    if order != 2 or call.dtype is torch.float64:
        return _distances(call, a, b, order, mode)
    a, b = a.to(torch.float64), transpose(call, b.to(torch.float64), -2, -1)
    squares = op.ReduceSum(a * a, [-1]) + op.ReduceSum(b * b, [-2]) - op.MatMul(a, b) * 2
    return op.Sqrt(op.Max(squares, 0))
