"""From a traced program to an executable, at the precision asked for."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from structio.errors import SignatureError
from structio.executors.protocol import Context, Executable, Executor
from structio.options import Int8
from structio.program import Program
from structio.runtime.subject import Subject
from structio.runtime.variant import executor_work, inputs_of, weights_of
from structio.signature.binding import Call

Traced = tuple[Program, list[torch.Tensor], list[torch.Tensor]]


def traced_program(subject: Subject, call: Call, varying: bool = False) -> Traced:
    """Trace a call afresh, and return its program, weights and inputs."""
    trace = subject.trace(call, lambda: "its program was asked for", varying=varying)
    return trace.program, weights_of(trace), inputs_of(trace, call)


def _calibration(subject: Subject, samples: Any) -> list[Traced]:
    def bind(sample: Any) -> Call:
        if isinstance(sample, Mapping):
            return subject.bind((), sample)
        return subject.bind(sample if type(sample) is tuple else (sample,), {})

    traced = []
    for number, sample in enumerate(samples):
        try:
            traced.append(traced_program(subject, bind(sample)))
        except Exception as error:
            raise SignatureError(
                f"Number {number} of Int8's samples does not fit the model. {error}\nA tuple holds "
                "positional arguments and a mapping keywords. To pass either whole, write "
                "(sample,)."
            ) from error
    return traced


def compile_program(
    executor: Executor, program: Program, context: Context, subject: Subject
) -> Executable:
    precision = context.options.precision
    with executor_work("compile the program"):
        if isinstance(precision, Int8):
            from structio.runtime.quantized import Quantized

            calibration = functools.partial(_calibration, subject, precision.samples)
            return Quantized(executor, program, context, calibration)
        if precision == "int8":
            from structio.runtime.quantized import Rounded

            return Rounded(executor, program, context)
        return executor.compile(at_precision(program, precision), context)


def at_precision(program: Program, precision: str | None) -> Program:
    if precision is None:
        return program
    if precision == "int8":
        from structio.quantize import with_int8_rows

        return with_int8_rows(program)
    from structio.program.passes.precision import with_precision

    return with_precision(program, getattr(torch, precision))
