"""Write a program as a file for `torch.export.load`."""

import contextlib
import functools
import io
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from structio.archive.container import replacing
from structio.errors import ArchiveError, DeviceError
from structio.executors.portable.checks import lower_checks
from structio.executors.portable.torch_export import larger_examples, to_exported_program
from structio.exporting.interface import Interface
from structio.verify.first_run import VerifyFile


def exported_program(
    interface: Interface, state: Mapping[str, Tensor]
) -> torch.export.ExportedProgram:
    """Have `torch.export` record a program. `state` is the model's `state_dict`."""
    program, examples = interface.program, interface.examples
    export = functools.partial(
        to_exported_program, lower_checks(program), interface.weights, state=state
    )
    if larger := larger_examples(program, examples):
        with contextlib.suppress(DeviceError):  # The program's checks may rule those sizes out.
            return export(larger)
    try:
        return export(examples)
    except DeviceError as error:
        raise ArchiveError(str(error)) from error.__cause__


def write_pt2(
    path: Path, program: torch.export.ExportedProgram, notes: Mapping[str, str], verify: VerifyFile
) -> None:
    extra = {f"{name}.json": text for name, text in notes.items()}

    def check(written: Path) -> None:
        module = functools.cache(
            lambda: torch.export.load(io.BytesIO(written.read_bytes())).module()
        )
        verify("torch.export", lambda *inputs: module()(*inputs))

    with replacing(path, check) as file:
        try:
            torch.export.save(program, file, extra_files=extra)
        except RuntimeError as error:
            raise ArchiveError(f"torch.export cannot save the program: {error}") from error
