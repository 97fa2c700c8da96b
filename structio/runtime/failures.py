"""Work out, from a new trace, why the runs of earlier variants failed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from structio.errors import DeviceError
from structio.program import CHECKS, CheckFailed, Origin, check_value, origin_of
from structio.runtime.variant import Rejected
from structio.trace.conditions import Cause, Hurdle
from structio.trace.result import Trace

_VALUE_REMEDY = (
    "Keep the value in a tensor: use torch.where or structio.cond for a branch, tensor arithmetic "
    "for .item(), and structio.dynamic_slice for a slice."
)
_SHAPE_REMEDY = "Keep the shape fixed: mask with torch.where, or select after the wrapped call."


def _checks(trace: Trace) -> list[tuple[Origin, Any]]:
    """List where the model read each value or shape, and what it found."""
    values: dict[fx.Node, Any] = dict(zip(trace.program.weights, trace.weights, strict=True))
    return [
        (origin_of(node), fx.node.map_arg(node.args[1], values.__getitem__))
        for node in trace.program.operations
        if node.target in CHECKS
    ]


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return type(a) is type(b) and bool(a == b)
    try:
        check_value(a, b)
    except CheckFailed:
        return False
    return a.shape == b.shape


def diagnose(trace: Trace, failures: Sequence[Rejected]) -> Cause | Rejected:
    """Return where `trace` parts from the nearest failed variant, or else that failure."""
    new = _checks(trace)
    reached = -1
    for failure in reversed(failures):
        old = _checks(failure.variant.trace)
        parted = (
            i for i, (a, b) in enumerate(zip(old, new, strict=False)) if not _same(a[1], b[1])
        )
        position = next(parted, None)
        if position is None:
            if len(old) == len(new):
                return failure
            position = min(len(old), len(new))
        if position > reached:
            reached = position
            origin, expected = max(old, new, key=len)[position]
    where = f"{origin.file}:{origin.line}"
    if isinstance(expected, torch.Tensor):
        return Cause(
            Hurdle.VALUES, f"the value that Python reads at {where}", "differs", _VALUE_REMEDY
        )
    return Cause(Hurdle.VALUES, f"the data-dependent shape at {where}", "differs", _SHAPE_REMEDY)


def _lines(failure: Rejected) -> str:
    lines = dict.fromkeys(f"{at.file}:{at.line}" for at, _ in _checks(failure.variant.trace))
    return ", ".join(list(lines)[:8])


def describe(failure: Rejected) -> str:
    if isinstance(failure.error, CheckFailed):
        return f"a value or shape that the model reads differs (at {_lines(failure)})"
    return f"its run failed with {failure.error!r}"


def device_error(name: str, failure: Rejected) -> DeviceError:
    """Report a run that failed though eager takes the same path without failing."""
    if not isinstance(failure.error, CheckFailed):
        return DeviceError(f"{name} failed on a call that eager runs: {failure.error!r}")
    return DeviceError(
        f"{name} computes a value that Python reads with other rounding than eager, so its check "
        f"cannot pass. The model reads values at {_lines(failure)}.\n{_VALUE_REMEDY}"
    )
