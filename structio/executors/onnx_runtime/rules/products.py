"""Rules for products of matrices and other contractions."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from structio.executors.onnx_runtime.rules.layout import expand, permuted
from structio.executors.onnx_runtime.rules.reductions import total
from structio.executors.onnx_runtime.values import (
    Site,
    Unsupported,
    Value,
    broadcast,
    described,
    dtype_of,
    ints,
    op,
    require_shape,
    reshape,
    rule,
    shape_of,
    unsqueeze,
)


@rule("matmul mv dot mm _int_mm")
def _matmul(call: Site, a: Value, b: Value) -> Value:
    if (weight := b.meta.get("transposed")) is not None and _suits_gemm(call, a):
        return _linear(call, a, weight, None)
    return _product(a, b)


def _suits_gemm(call: Site, x: Value) -> bool:
    return call.dtype is torch.float32 and 0 not in shape_of(x)


def _product(a: Value, b: Value) -> Value:
    # The runtime's fusions ignore a transposition beside a vector, so vectors become matrices.
    added = [axis for axis, x in ((-2, a), (-1, b)) if len(shape_of(x)) == 1]
    a = unsqueeze(a, 0) if -2 in added else a
    b = unsqueeze(b, 1) if -1 in added else b
    left, right = shape_of(a), shape_of(b)
    sides = [size for axis, size in ((-2, left[-2]), (-1, right[-1])) if axis not in added]
    product = op.Squeeze(op.MatMul(a, b), ints(added)) if added else op.MatMul(a, b)
    return described(product, dtype_of(a), [*broadcast(left[:-2], right[:-2]), *sides])


@rule("bmm")
def _bmm(call: Site, a: Value, b: Value) -> Value:
    require_shape(shape_of(a)[:-2], shape_of(b)[:-2])
    return _matmul(call, a, b)


@rule("linear")
def _linear(call: Site, x: Value, weight: Value, bias: Value | None) -> Value:
    (*leading, depth), features = shape_of(x), shape_of(weight)[:-1]
    plain = len(features) == 1 and (bias is None or shape_of(bias) == features)
    if plain and _suits_gemm(call, x):
        # Gemm reads the weight as it lies, which spares transposing it when the session opens.
        count = math.prod(leading)
        rows = op.Gemm(reshape(x, [count, depth]), weight, bias, transB=1)
        return reshape(described(rows, call.dtype, [count, *features]), [*leading, *features])
    product = _product(x, permuted(weight, range(len(shape_of(weight)))[::-1]))
    return product if bias is None else op.Add(product, bias)


@rule("addmm.default baddbmm.default")
def _addmm(call: Site, bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = _bmm(call, a, b)
    shape = shape_of(product)
    expand(bias, shape)  # For its requirements.
    product = product if alpha == 1 else op.Mul(product, call.scalar(alpha))
    if beta:
        product = op.Add(product, bias if beta == 1 else op.Mul(bias, call.scalar(beta)))
    return described(product, call.dtype, shape)


@rule("outer ger")
def _outer(call: Site, a: Value, b: Value) -> Value:
    return op.Mul(unsqueeze(a, 1), b)


class _Labelled(NamedTuple):
    """An operand of `einsum`. The dimensions that an ellipsis covers count back from -1."""

    value: Value
    labels: list[Any]

    @classmethod
    def of(cls, value: Value, text: str) -> "_Labelled":
        return cls(value, _labels(text, len(shape_of(value))))

    def sizes(self, labels: Sequence[Any]) -> list[Any]:
        return [shape_of(self.value)[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Any]) -> Value:
        return permuted(self.value, [self.labels.index(label) for label in labels])

    def summed(self, kept: Collection[Any]) -> "_Labelled":
        labels = [label for label in self.labels if label in kept]
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(total(self.value, axes, labels), labels)


def _labels(text: str, rank: int) -> list[Any]:
    before, _, after = text.partition("...")
    labels = [*before, *range(len(before + after) - rank, 0), *after]
    if len(set(labels)) < len(labels):
        raise Unsupported("it takes no diagonals")
    return labels


def _contract(a: _Labelled, b: _Labelled, kept: set[Any]) -> _Labelled:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    left, right = ([n for n in x.labels if n not in y.labels] for x, y in ((a, b), (b, a)))
    depths = broadcast(a.sizes(inner), b.sizes(inner))

    def matrices(x: _Labelled, own: list[Any], last: bool) -> Value:
        parts = [(own, x.sizes(own)), (inner, depths)][:: 1 if last else -1]
        (rows, height), (columns, width) = parts
        whole = expand(x.arranged(batch + rows + columns), [*x.sizes(batch), *height, *width])
        return reshape(whole, [*x.sizes(batch), math.prod(height), math.prod(width)])

    product = _product(matrices(a, left, True), matrices(b, right, False))
    shape = [*shape_of(product)[:-2], *a.sizes(left), *b.sizes(right)]
    return _Labelled(reshape(product, shape), batch + left + right)


@rule("einsum")
def _einsum(call: Site, equation: str, tensors: Sequence[Value], _: Any) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    first, *rest = map(_Labelled.of, tensors, given.split(","))
    labels = _labels(wanted, len(call.shape))
    while rest:
        second, *rest = rest
        first = _contract(first, second, {*labels, *(n for x in rest for n in x.labels)})
    return first.summed(labels).arranged(labels)
