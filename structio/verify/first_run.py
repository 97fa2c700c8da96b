"""Hold the first result of an executable or a file against eager's, before it is trusted."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, fx

from structio.errors import ArchiveError, DeviceError, Error
from structio.ops import per_row, quantized
from structio.program import CHECKS, CheckFailed, Program, has_side_effect, origin_of
from structio.verify.compare import norm_error
from structio.verify.culprit import find_culprit
from structio.verify.sample import COARSE, FINE, Sample

VALUE_REMEDY = (
    "Keep the value in a tensor: use torch.where or structio.cond for a branch, and "
    "structio.dynamic_slice for a slice."
)
_NARROW = "Use another format, or declare narrower sizes in Options(dynamic=...)."
#: The share of an output's norm by which roundings to int8 that fall the other way may move it.
_INT8_SLACK = 0.25

#: Compiles a program, binds the sample's weights, and returns the function that runs it.
Load = Callable[[Program], Callable[..., Sequence[Tensor]]]
#: Takes the name of a runtime and a function that runs a file on it, and raises if that is wrong.
VerifyFile = Callable[[str, Callable[..., Sequence[Tensor]]], None]


def verify_first_run(
    sample: Sample, name: str, load: Load, load_prefix: Load
) -> Sequence[Tensor] | None:
    """Load the sample's program, and load it again as `exact` if its result is not eager's.

    What `load` gave last is right, or else a `DeviceError` blames the executor called `name`, and
    `load_prefix` serves to find the operation at fault. The outputs are returned if they can serve
    as the call's own, which they cannot if the rehearsal has left out an effect.
    """
    program = sample.program
    candidates = [program] if program.exact else [program, dataclasses.replace(program, exact=True)]
    for candidate in candidates:
        outputs = _attempt(sample, name, load(candidate))
        if outputs is not None and sample.agrees(outputs, FINE):
            break
    else:
        if outputs is None:
            raise rounding_error(name, program)
        if not sample.agrees(outputs, COARSE):
            raise _wrong_result(sample, name, load_prefix)
    effects = (node for node in program.operations if node.target not in CHECKS)
    return None if any(map(has_side_effect, effects)) else outputs


def _attempt(
    sample: Sample, name: str, run: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor] | None:
    """Return the outputs of a rehearsal, or None if one of the program's checks fails."""
    try:
        return sample.rehearse(run)
    except CheckFailed:
        return None
    except Error:
        raise
    except Exception as error:
        raise DeviceError(f"{name} failed on a call that eager runs: {error!r}") from error


def _wrong_result(sample: Sample, name: str, load: Load) -> DeviceError:
    def differs(prefix: Program) -> bool | None:
        with contextlib.suppress(Exception):  # The executor may refuse a prefix.
            part = Sample.of(prefix, sample.weights, sample.inputs, sample.generators)
            if not part.agrees(part.rehearse(load(prefix)), COARSE):
                return True
        return None

    where = "No single operation could be found at fault."
    # A dynamic program that fails is tried again at fixed shapes, and the search is made there.
    if not sample.program.dynamic and (found := find_culprit(sample.program, differs)):
        where = f"The first operation that differs is {found[0].target}, at {origin_of(found[0])}."
    return DeviceError(
        f"{name} gives another result than eager, by more than rounding can explain. {where}\n"
        "Use another executor, or write that step with other operations."
    )


def verify_file(
    runtime: str, sample: Sample, names: Sequence[str], run: Callable[..., Sequence[Tensor]]
) -> None:
    """Raise unless `run`, which runs an exported file, is right on a sample's named inputs."""
    shapes = [f"{name} {list(x.shape)}" for name, x in zip(names, sample.inputs, strict=True)]
    call = f"a call with {', '.join(shapes[:4]) or 'no inputs'}"
    try:
        outputs = sample.rehearse(run)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ArchiveError(
            f"{runtime} cannot run the file on {call}, so it was not written: {reason}\n{_NARROW}"
        ) from error
    if not (sample.agrees(outputs, COARSE) or _agrees_in_int8(sample, outputs)):
        raise ArchiveError(
            f"{runtime} gives another result than eager on {call}, by more than rounding can "
            f"explain, so the file was not written. {_NARROW}"
        )


def rounds_to_int8(program: Program) -> bool:
    return any(node.target in (quantized.quantize, per_row.linear) for node in program.operations)


def _agrees_in_int8(sample: Sample, outputs: Sequence[Tensor]) -> bool:
    """A value that rounds to the other integer can move floats a little, and integers at will."""
    return rounds_to_int8(sample.program) and all(
        norm_error(got, wanted) <= _INT8_SLACK
        if wanted.is_floating_point()
        else got.shape == wanted.shape
        for got, wanted in zip(outputs, sample.expected, strict=True)
    )


def rounding_error(name: str, program: Program) -> DeviceError:
    """Report that a check fails on the executor called `name`, though eager passes it."""
    checks = (node for node in program.operations if node.target in CHECKS)
    return DeviceError(
        f"{name} computes a value that Python reads with other rounding than eager, so its check "
        f"cannot pass. The model reads values at {source_lines(checks)}.\n{VALUE_REMEDY}"
    )


def source_lines(nodes: Iterable[fx.Node]) -> str:
    """List the first few lines of the model that some nodes come from."""
    lines = dict.fromkeys(f"{at.file}:{at.line}" for at in map(origin_of, nodes))
    return ", ".join(list(lines)[:8])
