"""Write a program as an ExecuTorch file."""

from collections.abc import Mapping
from pathlib import Path

from structio.archive.container import replacing
from structio.errors import ArchiveError
from structio.executors.executorch_runtime import ExecuTorch
from structio.executors.executorch_runtime.lowering import lower
from structio.executors.executorch_runtime.method import can_run, load_method
from structio.executors.executorch_runtime.nans import with_attention_checks, with_nan_checks
from structio.executors.portable.checks import lower_checks, refuse_effects
from structio.executors.protocol import Executor
from structio.exporting.interface import Interface
from structio.verify.first_run import VerifyFile


def write_pte(
    path: Path,
    executor: Executor,
    interface: Interface,
    notes: Mapping[str, str],
    verify: VerifyFile,
) -> None:
    """If `executor` is ExecuTorch, its partitioners are used."""
    chosen = executor if isinstance(executor, ExecuTorch) else ExecuTorch()
    program = with_attention_checks(lower_checks(interface.program))
    refuse_effects(program, ".pte")
    if chosen.partitioners != ():
        # The executor would repeat a run that may lose a NaN on other kernels. A file cannot.
        if (checked := with_nan_checks(program, interface.weights)) is None:
            raise ArchiveError(
                "A weight is not finite, or is so large that a layer may overflow, and "
                "ExecuTorch's back ends would lose the NaN that it gives. "
                "Correct it, or export with Options(executor=ExecuTorch(partitioners=[]))."
            )
        program = checked
    file = lower(program, interface.weights, interface.examples, chosen.partitioners, notes=notes)
    if can_run(file.backends):
        verify("ExecuTorch", lambda *inputs: load_method(file.data)(*inputs))
    with replacing(path) as target:
        target.write(file.data)
