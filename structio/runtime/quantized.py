"""Executables that stand in front of the executor's own, and give it int8 weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from structio.executors.protocol import Context, Executable, Executor, Extras, Run, extras_of, trait
from structio.executors.timing import TimeOperations
from structio.options import Int8
from structio.program import Program
from structio.program.operators import is_view
from structio.program.passes import Fold
from structio.quantize import (
    Calibration,
    Sample,
    WeightFormat,
    convert,
    identity_of,
    split_rounding,
    with_int8_rows,
)
from structio.state.weights import Weights

#: A program in int8, and each of its weights: the index of a float one, or a new tensor.
Lowered = tuple[Program, Sequence[int | Tensor]]


class _InFront:
    _inner: Executable | None = None
    lowered: Callable[[Weights], Lowered]

    @property
    def time_operations(self) -> TimeOperations | None:
        inner = extras_of(self._inner).time_operations if self._inner else None
        return inner and (lambda outer, calls: inner(outer.inner(self.lowered(outer)[1]), calls))

    def __getattr__(self, name: str) -> Any:
        if name not in Extras._fields or self._inner is None:
            raise AttributeError(name)
        return getattr(extras_of(self._inner), name)


class Rounding:
    """A program at `precision="int8"`, with the steps that round its weights taken out."""

    def __init__(self, program: Program) -> None:
        self.program, self._folds = split_rounding(with_int8_rows(program))

    def lowered(self, weights: Weights) -> Lowered:
        parts: list[int | Tensor] = []
        for fold in self._folds:
            if fold.operations:
                make = functools.partial(_make, fold)
                parts += weights.derive(("int8", fold.key), fold.indices, make, copy=False)
            else:
                parts += fold.indices
        return self.program, parts


def _make(fold: Fold, *weights: Tensor) -> list[Tensor]:
    with torch.autocast("cpu", enabled=False):
        results = zip(fold.results, fold.make(*weights), strict=True)
        return [value.clone() if is_view(node.target) else value for node, value in results]


class Rounded(_InFront):
    """For `precision="int8"`. It rounds a weight when it is bound, once for all signatures."""

    _inner: Executable

    def __init__(self, executor: Executor, program: Program, context: Context) -> None:
        rounding = Rounding(program)
        self.lowered, self._inner = rounding.lowered, executor.compile(rounding.program, context)

    def bind(self, weights: Weights) -> Run:
        return self._inner.bind(weights.inner(self.lowered(weights)[1]))


class Quantized(_InFront):
    """For `Int8(samples)`. It compiles when it is bound, as scales depend on weights' values."""

    def __init__(
        self,
        executor: Executor,
        program: Program,
        context: Context,
        samples: Callable[[], Sequence[Sample]],
    ) -> None:
        precision = context.options.precision
        assert isinstance(precision, Int8)
        self._executor, self._program, self._context = executor, program, context
        self._samples = samples
        self._form = WeightFormat(precision.per_channel, trait(executor, "int8_weight_limit"))
        self._key = object()
        self._fingerprint = ""

    def lowered(self, weights: Weights) -> Lowered:
        every = range(len(weights))

        def quantize(*tensors: Tensor) -> tuple[Program, list[Tensor]]:
            samples = self._samples()
            # Signatures that use the same weights calibrate once.
            key = ("int8", *(identity_of(program) for program, _, _ in samples))
            calibration = weights.derive(key, every, lambda *_: Calibration(samples), copy=False)
            return convert(self._program, tensors, calibration, self._form)

        # Samples may draw random numbers.
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            return weights.derive(self._key, every, quantize)

    def bind(self, weights: Weights) -> Run:
        program, tensors = self.lowered(weights)
        if self._inner is None or program.fingerprint != self._fingerprint:
            self._inner = self._executor.compile(program, self._context)
            self._fingerprint = program.fingerprint
        return self._inner.bind(weights.inner(tensors))
