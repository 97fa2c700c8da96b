"""Apply `Options.precision` and `keep_float` to a program and its weights.

Calls, `save`, `export`, `executor="auto"` and the `Tester` all get their programs from here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from structio.lower.precision import with_precision
from structio.options import Int8, Options
from structio.program import Program
from structio.program.operators import is_view
from structio.program.passes import Fold
from structio.state.weights import Weights

T = TypeVar("T")


class Lowered(NamedTuple):
    """A program at its precision. It has the inputs and the outputs of the original."""

    program: Program
    #: For each of its weights, the index of one of the original's, or else a new tensor.
    weights: Sequence[int | Tensor]

    def select(self, originals: Sequence[T]) -> list[T | Tensor]:
        """Return the weights, with each index replaced by that item of `originals`."""
        return [originals[each] if isinstance(each, int) else each for each in self.weights]


class Lowering:
    """One program's rewrite. What needs no weights is done once, when this is made."""

    #: The rewritten program, or None for `Int8(samples)`, where it depends on the weights' values.
    program: Program | None

    def __init__(
        self,
        source: Program,
        options: Options,
        weight_limit: Callable[[], int],
        trace_sample: Callable[[int, object], tuple[Program, Sequence[Tensor], Sequence[Tensor]]],
    ) -> None:
        """Only `Int8(samples)` uses the last two arguments.

        `weight_limit` gives the largest magnitude of an int8 weight, and `trace_sample` traces the
        model on one of the samples, given its number.
        """
        precision, kept = options.precision, options.keep_float
        self.source, self._precision, self._kept = source, precision, kept
        self._weight_limit, self._trace_sample = weight_limit, trace_sample
        self._folds: list[Fold] | None = None
        #: Names this rewrite's result among the values that are derived from weights.
        self._key = object()
        if precision is None:
            self.program = source
        elif isinstance(precision, Int8):
            self.program = None
        elif precision == "int8":
            from structio import quantize  # Only here, to keep it out of `import structio`.

            rounding = quantize.with_int8_rows(source, kept)
            self.program, self._folds = quantize.split_rounding(rounding)
        else:
            self.program = with_precision(source, getattr(torch, precision), kept)

    @property
    def keeps_weights(self) -> bool:
        """Whether `program` takes the original's weights as they are."""
        return self.program is not None and self._folds is None

    def lower(self, weights: Weights) -> Lowered:
        """Return the program for these weights, which then watch what it was derived from."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if self.program is None:
                return self._calibrated(weights)
            if self._folds is None:
                return Lowered(self.program, range(len(weights)))
            return Lowered(self.program, _rounded(self._folds, weights))

    def _calibrated(self, weights: Weights) -> Lowered:
        from structio import quantize

        precision, every = self._precision, range(len(weights))
        assert isinstance(precision, Int8)

        def convert(*tensors: Tensor) -> Lowered:
            samples = [self._trace_sample(*numbered) for numbered in enumerate(precision.samples)]
            # Signatures that use the same weights calibrate once.
            key = ("int8", *(quantize.identity_of(program) for program, _, _ in samples))
            calibration = weights.derive(
                key, every, lambda *_: quantize.Calibration(samples, self._kept), copy=False
            )
            form = quantize.WeightFormat(precision.per_channel, self._weight_limit())
            return Lowered(*quantize.convert(self.source, tensors, calibration, form))

        with torch.random.fork_rng([]):  # The model may draw random numbers.
            return weights.derive(self._key, every, convert)


def _rounded(folds: Sequence[Fold], weights: Weights) -> list[int | Tensor]:
    """Round the weights to int8. Programs that round a weight alike share the result."""
    parts: list[int | Tensor] = []
    for fold in folds:
        if fold.operations:
            compute = functools.partial(_compute, fold)
            parts += weights.derive(("int8", fold.key), fold.indices, compute, copy=False)
        else:
            parts += fold.indices
    return parts


def _compute(fold: Fold, *weights: Tensor) -> list[Tensor]:
    """The weights are the model's own memory, so no view of them may be kept."""
    results = zip(fold.results, fold.make(*weights), strict=True)
    return [value.clone() if is_view(node.target) else value for node, value in results]
