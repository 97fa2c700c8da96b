"""`export`, and what it returns."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from structio.archive.container import resolve
from structio.errors import ArchiveError, DeviceError, Error, SignatureError
from structio.exporting.boundary import InputFlattener, ResultBuilder
from structio.exporting.description import DESCRIPTION, describe
from structio.exporting.interface import interface_of
from structio.exporting.pt2_file import exported_program, write_pt2
from structio.exporting.tracing import general_trace
from structio.locks import cached_property
from structio.runtime.call_hooks import refuse_hooks
from structio.runtime.engine import Engine
from structio.runtime.variant import neutral_modes
from structio.signature.binding import Call
from structio.state.weights import Weights
from structio.trace.result import Trace
from structio.verify import Sample
from structio.wrapper.compiled_model import CompiledModel

_SUFFIXES = (".pt2", ".onnx", ".pte")


def export(compiled: CompiledModel[..., Any], /, *args: Any, **kwargs: Any) -> "Exported":
    """Trace one call of a wrapped model, for a runtime that has neither Python nor structio.

    The wrapper's `dynamic` and `precision` options apply. Neither it nor the model changes.
    """
    if not isinstance(compiled, CompiledModel):
        raise Error(
            f"export() takes what inferenceModel() returns, not a {type(compiled).__name__}."
        )
    refuse_hooks(compiled._hooks)
    engine = compiled._pipeline.engine
    if engine.options.device_iterations * engine.options.replication_factor > 1:
        raise ArchiveError(
            "A file runs a call in one step. Export from a wrapper without deviceIterations or "
            "replicationFactor."
        )
    with engine.lock:
        call = engine.bind(args, kwargs)
        trace = general_trace(engine, call, args, kwargs)
        with neutral_modes():
            return Exported(engine, call, trace)


class Exported:
    """A call as a function from flat tensors to flat tensors. `structio.export` makes it."""

    __module__ = "structio"

    def __init__(self, engine: Engine, call: Call, trace: Trace) -> None:
        interface = interface_of(trace, call, engine.options.namespace)
        #: One name for each tensor that the program takes, and for each that it gives.
        self.input_names, self.output_names = interface.input_names, interface.output_names
        #: For each output that is the next value of an input, the name of that input.
        self.updates = interface.updates
        self._flatten = InputFlattener(engine, call, trace, interface.sources)
        self._rebuild = ResultBuilder(call.flat.structure, trace)
        self._executor, self._generators = engine.executor, trace.generators
        program, weights = interface.program, interface.weights
        if engine.options.precision is not None:
            originals = Weights(weights)
            lowered = engine.builder.lower(program, originals)
            program, weights = lowered.program, list(originals.inner(lowered.weights))
        examples = [example.clone() for example in interface.examples]
        self._interface = dataclasses.replace(
            interface, program=program, weights=weights, examples=examples
        )
        model = getattr(engine.subject.model, "__self__", engine.subject.model)
        self._state = model.state_dict(keep_vars=True) if hasattr(model, "state_dict") else {}

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        """The program in ATen operations. It shares its weights' memory with the model."""
        return exported_program(self._interface, self._state)

    def flatten_inputs(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Check a call against the exported one, and return a tensor for each of `input_names`."""
        return self._flatten(args, kwargs)

    def rebuild_outputs(self, tensors: Sequence[Any]) -> Any:
        """Return the model's result, from a tensor or an array for each of `output_names`.

        The last output of an ONNX file that has checks may follow. If it is false, this raises.
        It changes nothing. An argument that the model returns, such as a cache, is built anew.
        """
        count = len(self.output_names)
        values = [] if isinstance(tensors, Tensor) else [*map(torch.as_tensor, tensors)]
        flags = [(x.dtype, x.numel()) for x in values[count:]]
        if len(values) < count or flags not in ([], [(torch.bool, 1)]):
            raise SignatureError(
                f"rebuild_outputs takes a list of {count} tensors: {', '.join(self.output_names)}."
            )
        if not all(values[count:]):
            raise SignatureError(
                "The file's last output says that these inputs fail one of its checks, so its "
                "other outputs are not the model's. Run it in ONNX Runtime to learn which check."
            )
        positions = self._interface.positions
        return self._rebuild(lambda slot: values[positions[slot]] if slot in positions else None)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pt2`, `.onnx` or `.pte` file, which replaces any other in one step."""
        target = resolve(path, "write")
        suffix = Path(os.fsdecode(path)).suffix.lower()
        if suffix not in _SUFFIXES or os.path.isdir(path):
            known = ", ".join(_SUFFIXES)
            raise ArchiveError(
                f"Cannot write {os.fsdecode(path)}: name a file that ends in {known}."
            )
        try:
            with neutral_modes():
                self._write(target, suffix)
        except DeviceError as error:
            raise ArchiveError(str(error)) from error.__cause__

    def _write(self, path: Path, suffix: str) -> None:
        interface, notes = self._interface, {DESCRIPTION: describe(self._interface)}
        if suffix == ".pt2":
            write_pt2(path, self.program, notes)
            return
        tensors = interface.weights, interface.examples
        sample = Sample.of(interface.program, *tensors, self._generators)
        if suffix == ".onnx":
            from structio.exporting.onnx_file import write_onnx

            write_onnx(path, interface, sample, notes)
        else:
            from structio.exporting.pte_file import write_pte

            write_pte(path, self._executor, sample, notes)

    def __repr__(self) -> str:
        return f"<Exported ({', '.join(self.input_names)}) -> ({', '.join(self.output_names)})>"
