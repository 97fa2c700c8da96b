"""Rules for products of matrices and other contractions."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import (
    Numeric,
    broadcast,
    choose,
    equal,
    nonzero,
    require_equal,
)
from structio.executors.onnx_runtime.rules.layout import expand, gathered, permuted
from structio.executors.onnx_runtime.rules.reductions import Axes, total
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, op, positions, scalar
from structio.program.operators import einsum_labels

#: A letter of an `einsum`, or a negative number for a dimension that an ellipsis covers.
Label = str | int


@rule("matmul mv dot mm _int_mm")
def _matmul(call: OpCall, a: Value, b: Value) -> Value:
    if b.rank == 2 and "permuted" in b.output.meta and _suits_gemm(call, a):
        return linear(call, a, permuted(b, [1, 0]), None)
    return _product(a, b)


def _suits_gemm(call: OpCall, x: Value) -> bool:
    return call.dtype is torch.float32 and 0 not in x.shape


def _product(a: Value, b: Value) -> Value:
    # The runtime's fusions ignore a transposition beside a vector, so vectors become matrices.
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    a = a.unsqueeze(0) if -2 in added else a
    b = b.unsqueeze(1) if -1 in added else b
    left, right = a.shape, b.shape
    sides = [size for axis, size in ((-2, left[-2]), (-1, right[-1])) if axis not in added]
    product = op.Squeeze(op.MatMul(a, b), added) if added else op.MatMul(a, b)
    return product.with_shape([*broadcast(left[:-2], right[:-2]), *sides])


@rule("bmm")
def _bmm(call: OpCall, a: Value, b: Value) -> Value:
    require_equal(a.shape[:-2], b.shape[:-2])
    return _matmul(call, a, b)


@rule("linear")
def linear(call: OpCall, x: Value, weight: Value, bias: Value | None) -> Value:
    (*leading, depth), features = x.shape, weight.shape[:-1]
    plain = len(features) == 1 and (bias is None or bias.shape == features)
    if plain and _suits_gemm(call, x):
        # Gemm reads the weight as it lies, which spares transposing it when the session opens.
        count = math.prod(leading)
        rows = op.Gemm(x.reshape([count, depth]), weight, bias, transB=1)
        return rows.with_shape([count, *features]).reshape([*leading, *features])
    product = _product(x, permuted(weight, range(weight.rank)[::-1]))
    return product if bias is None else product + bias


@rule("addmm.default baddbmm.default")
def _addmm(call: OpCall, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = _bmm(call, a, b)
    shape = product.shape
    expand(bias, shape)  # This refuses a bias that does not broadcast to the product.
    product = product if alpha == 1 else product * call.scalar(alpha)
    if beta:
        product = product + (bias if beta == 1 else bias * call.scalar(beta))
    return product.with_shape(shape)


@rule("addbmm.default")
def _addbmm(call: OpCall, bias: Value, a: Value, b: Value, *factors: float) -> Value:
    require_equal(a.shape[:1], b.shape[:1])
    depth = math.prod(b.shape[:2])
    a = permuted(a, [1, 0, 2]).reshape([a.shape[1], depth])
    return _addmm(call, bias, a, b.reshape([depth, b.shape[2]]), *factors)


@rule("cross linalg_cross")
def _cross(call: OpCall, a: Value, b: Value, dim: int | None) -> Value:
    def shifted(x: Value, axis: int, step: int) -> Value:
        return gathered(x, axis, op.Mod(positions(x.shape[axis], step), nonzero(x.shape[axis])))

    def along(axis: int) -> Value:
        forward = shifted(a, axis, 1) * shifted(b, axis, 2)
        return forward - shifted(a, axis, 2) * shifted(b, axis, 1)

    if dim is not None:
        require_equal([a.shape[dim], b.shape[dim]], [3, 3])
        return along(dim)
    # Eager takes the first dimension of size 3, which only a run can tell if sizes vary.
    last = a.shape.index(3) if 3 in a.shape else a.rank - 1
    result, other_size = along(last), choose(equal(a.shape[last], 3), b.shape[last], 0)
    for axis in reversed(range(last)):
        if (is_chosen := equal(a.shape[axis], 3)) is not False:
            result = op.Where(scalar(is_chosen), along(axis), result)
            other_size = choose(is_chosen, b.shape[axis], other_size)
    require_equal([other_size], [3])
    return result


@rule("linalg_det")
def _determinant(call: OpCall, x: Value) -> Value:
    if call.dtype is torch.float64:
        raise Unsupported("it has no determinant in float64")
    return op.Det(x)


@rule("linalg_slogdet slogdet")
def _signed_log_determinant(call: OpCall, x: Value) -> list[Value]:
    """`Det` multiplies its pivots in float32, which would soon overflow or underflow.

    With columns of length 1, no part of that product exceeds 1, so the first column can lift it
    to the top of the range. If a second lift gives another answer, some part has underflowed.
    """
    wide = x.to(torch.float64)
    lengths = op.Sqrt(op.ReduceSum(wide * wide, [-2]))

    def determinant(lift: float) -> Value:
        factors = op.Where(positions(x.shape[-1]) < 1, scalar(lift), 1) / lengths
        return _determinant(call, (wide * factors).to(call.dtype)).to(torch.float64) / lift

    found, again = determinant(2.0**120), determinant(2.0**116)
    trusted = abs(found - again) < abs(found) * 1e-6
    call.refuse(~trusted, "a matrix that is singular, is not finite or has a tiny determinant")
    logarithm = op.Log(abs(found)) + op.ReduceSum(op.Log(lengths), [-2, -1], keepdims=0)
    return [op.Sign(found), logarithm]


@rule("logdet")
def _log_determinant(call: OpCall, x: Value) -> Value:
    sign, logarithm = _signed_log_determinant(call, x)
    return op.Where(sign < 0, math.nan, logarithm)


rule("_linalg_slogdet")(lambda call, x: [*_signed_log_determinant(call, x), None, None])
rule("_linalg_det")(lambda call, x: [_determinant(call, x), None, None])
rule("linalg_multi_dot")(lambda _, factors: functools.reduce(_product, factors))
rule("outer ger")(lambda _, a, b: a.unsqueeze(1) * b)


@rule("kron")
def _kronecker(call: OpCall, a: Value, b: Value) -> Value:
    left, right = ([1] * (len(call.shape) - x.rank) + [*x.shape] for x in (a, b))
    a = a.reshape([size for n in left for size in (n, 1)])
    b = b.reshape([size for n in right for size in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


class _Labelled(NamedTuple):
    """An operand of `einsum`."""

    value: Value
    labels: list[Label]

    @classmethod
    def of(cls, value: Value, text: str) -> "_Labelled":
        return cls(value, _labels(text, value.rank))

    def sizes(self, labels: Sequence[Label]) -> list[Numeric]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Value:
        return permuted(self.value, [self.labels.index(label) for label in labels])

    def summed(self, kept: Collection[Label]) -> "_Labelled":
        labels = [label for label in self.labels if label in kept]
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(total(self.value, Axes(axes, keep=False)), labels)


def _labels(text: str, rank: int) -> list[Label]:
    labels = einsum_labels(text, rank)
    if len(set(labels)) < len(labels):
        raise Unsupported("it takes no diagonals")
    return labels


def _contract(a: _Labelled, b: _Labelled, kept: set[Label]) -> _Labelled:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    left, right = ([n for n in x.labels if n not in y.labels] for x, y in ((a, b), (b, a)))
    depths = broadcast(a.sizes(inner), b.sizes(inner))

    def matrices(x: _Labelled, own: list[Label], inner_last: bool) -> Value:
        rows, columns = (own, inner) if inner_last else (inner, own)
        height, width = (x.sizes(own), depths) if inner_last else (depths, x.sizes(own))
        whole = expand(x.arranged(batch + rows + columns), [*x.sizes(batch), *height, *width])
        return whole.reshape([*x.sizes(batch), math.prod(height), math.prod(width)])

    product = _product(matrices(a, left, True), matrices(b, right, False))
    shape = [*product.shape[:-2], *a.sizes(left), *b.sizes(right)]
    return _Labelled(product.reshape(shape), batch + left + right)


def _contract_all(factors: Sequence[_Labelled], labels: Sequence[Label]) -> Value:
    first, *rest = factors
    while rest:
        second, *rest = rest
        first = _contract(first, second, {*labels, *(n for x in rest for n in x.labels)})
    return first.summed(labels).arranged(labels)


@rule("tensordot")
def _tensordot(call: OpCall, a: Value, b: Value, *dims: Sequence[int]) -> Value:
    shared = {right % b.rank: left % a.rank for left, right in zip(*dims, strict=True)}
    labels: list[Label] = [shared.get(dim, a.rank + dim) for dim in range(b.rank)]
    kept = {*range(a.rank), *labels} - {*shared.values()}
    return _contract(_Labelled(a, [*range(a.rank)]), _Labelled(b, labels), kept).value


@rule("_trilinear")
def _trilinear(call: OpCall, *arguments: Any) -> Value:
    """Each of three operands lacks some dimensions of the product, and others are summed."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].rank + len(lacking[0])

    def without(dims: Sequence[int]) -> list[Label]:
        return [n for n in range(rank) if n not in dims and n - rank not in dims]

    return _contract_all([*map(_Labelled, tensors, map(without, lacking))], without(summed))


@rule("inner")
def _inner(call: OpCall, a: Value, b: Value) -> Value:
    require_equal(*([x.shape[-1]] if a.rank and b.rank else [] for x in (a, b)))
    return _tensordot(call, a, b, [-1], [-1]) if a.rank and b.rank else a * b


@rule("einsum")
def _einsum(call: OpCall, equation: str, tensors: Sequence[Value], _: object) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    factors = [*map(_Labelled.of, tensors, given.split(","))]
    return _contract_all(factors, _labels(wanted, len(call.shape)))
