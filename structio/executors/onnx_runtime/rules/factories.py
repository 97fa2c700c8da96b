"""Rules for operations that make a tensor from sizes and numbers."""

import math
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.numbers import Numeric
from structio.executors.onnx_runtime.rules.layout import expand
from structio.executors.onnx_runtime.values import (
    Shape,
    Site,
    Value,
    cast,
    described,
    op,
    positions,
    rule,
    scalar,
    shape_of,
    unsqueeze,
)


def full(call: Site, shape: Shape, number: Numeric, *_: Any) -> Value:
    return expand(call.scalar(number), shape)


def _register_fills(name: str, fixed: int | None) -> None:
    """Register `name`, `new_name` and `name_like`. Without a `fixed` value, they are given one."""

    def fill(call: Site, shape: Shape, first: Any = None, *_: Any) -> Value:
        return full(call, shape, first if fixed is None else fixed)

    rule(name)(fill)
    rule(f"new_{name}")(lambda call, _, *rest: fill(call, *rest))
    rule(f"{name}_like")(lambda call, x, *rest: fill(call, shape_of(x), *rest))


for _name, _fixed in {"full": None, "zeros": 0, "ones": 1, "empty": 0}.items():
    _register_fills(_name, _fixed)
rule("zero")(lambda call, x: full(call, shape_of(x), 0))
rule("new_empty_strided")(lambda call, _, shape, *rest: full(call, shape, 0))
rule("scalar_tensor")(lambda call, number, *_: call.scalar(number))


@rule("arange.start_step")
def _arange(call: Site, start: Numeric, end: Numeric, step: Numeric, *_: Any) -> Value:
    whole = float not in map(numbers.kind_of, (start, end, step))
    if whole and step == 1:
        numbers.require_at_least(end - start, 0)
        return positions(end - start, start)
    numbers.require(numbers.negation(numbers.equal(step, 0)))
    numbers.require((end - start) * step >= 0)
    if not whole and not call.result.is_floating_point:
        # Eager rounds the bounds first.
        raise NotImplementedError("it counts in integers only between integers")
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    dtype = torch.int64 if whole else torch.float64
    steps = op.Mul(cast(positions(count), dtype), scalar(step, dtype))
    return described(op.Add(steps, scalar(start, dtype)), dtype, [count])


rule("arange.start")(lambda call, start, end, *_: _arange(call, start, end, 1))
rule("arange.default")(lambda call, end, *_: _arange(call, 0, end, 1))


@rule("eye.m")
def _eye(call: Site, rows: Numeric, columns: Numeric, *_: Any) -> Value:
    for count in (rows, columns):
        numbers.require_at_least(count, 0)
    same = op.Equal(unsqueeze(positions(rows), 1), positions(columns))
    return described(same, torch.bool, [rows, columns])


rule("eye.default")(lambda call, rows, *_: _eye(call, rows, rows))
