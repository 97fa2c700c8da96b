"""Post-training quantization, in front of any executor.

`plan` picks the nodes that run in int8, `calibration` finds their tensors' ranges, and `convert`
writes the program of `structio.ops.quantized` operations that the executor then compiles.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from structio.executors.protocol import Context, Executable, Executor, Run, trait
from structio.ops.quantized import HIGH
from structio.options import Int8
from structio.program import Program
from structio.quantize.calibration import Calibration, Sample, identity_of
from structio.quantize.convert import convert
from structio.quantize.grid import WeightFormat
from structio.state.weights import Weights

__all__ = ["Quantized", "quantize_program", "quantized"]


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Samples may draw random numbers, and PT2E's conversion does."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        yield


def quantize_program(
    program: Program,
    weights: Sequence[Tensor],
    samples: Sequence[Sample],
    per_channel: bool = True,
    weight_limit: int = HIGH,
) -> tuple[Program, list[Tensor]]:
    """Return `program` in int8, calibrated on `samples`, and its weights."""
    with _isolated():
        form = WeightFormat(per_channel, weight_limit)
        return convert(program, weights, Calibration(samples), form)


class Quantized:
    """An executable that quantizes when it is bound, as scales depend on the weights' values."""

    def __init__(
        self,
        executor: Executor,
        program: Program,
        context: Context,
        calibration: Callable[[], Sequence[Sample]],
    ) -> None:
        precision = context.options.precision
        assert isinstance(precision, Int8)
        self._executor, self._program, self._context = executor, program, context
        self._samples = calibration
        limit = trait(executor, "int8_weight_limit")
        self._form = WeightFormat(precision.per_channel, limit)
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
            calibration = weights.derive(key, every, lambda *_: Calibration(samples))
            return convert(self._program, tensors, calibration, self._form)

        with _isolated():
            return weights.derive(self._key, every, quantize)

    def bind(self, weights: Weights) -> Run:
        program, tensors = self.lowered(weights)
        if self._inner is None or program.fingerprint != self._fingerprint:
            self._inner = self._executor.compile(program, self._context)
            self._fingerprint = program.fingerprint
        # Kept, since what an executable derives lives only as long as its `Weights`.
        self._weights = Weights(tensors)
        return self._inner.bind(self._weights)

    def __getattr__(self, name: str) -> Any:
        """Offer what the executor's own executable does, such as `report`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)


def quantized(
    executor: Executor,
    program: Program,
    context: Context,
    calibration: Callable[[], Sequence[Sample]],
) -> Quantized:
    """Stand in for `executor.compile(program, context)` when the precision is an `Int8`."""
    return Quantized(executor, program, context, calibration)
