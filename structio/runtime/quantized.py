"""The executable for `Int8(samples)`, which stands in front of the executor's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from structio.executors.protocol import Context, Executable, Executor, Extras, Run, extras_of, trait
from structio.executors.timing import TimeOperations
from structio.options import Int8
from structio.program import Program
from structio.quantize import Calibration, Sample, WeightFormat, convert, identity_of
from structio.state.weights import Weights


class Quantized:
    """Quantizes when it is bound, as scales depend on the weights' values."""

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
        self._inner: Executable | None = None
        self._fingerprint = ""

    def lowered(self, weights: Weights) -> tuple[Program, list[Tensor]]:
        """Return the quantized program and its weights."""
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
        # Kept, since what an executable derives lives only as long as its `Weights`.
        self._weights = Weights(tensors)
        return self._inner.bind(self._weights)

    @property
    def time_operations(self) -> TimeOperations | None:
        inner = extras_of(self._inner).time_operations if self._inner else None
        return inner and (lambda _, calls: inner(self._weights, calls))

    def __getattr__(self, name: str) -> Any:
        if name not in Extras._fields or self._inner is None:
            raise AttributeError(name)
        return getattr(extras_of(self._inner), name)
