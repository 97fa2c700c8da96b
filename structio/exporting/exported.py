"""`export`, and what it returns."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from structio.archive.container import resolve
from structio.errors import ArchiveError, DeviceError, Error, SignatureError
from structio.exporting.boundary import InputFlattener, ResultBuilder
from structio.exporting.branches import Body, ExportedPaths, leaf_for, leaves_of, mapped
from structio.exporting.description import DESCRIPTION, describe
from structio.exporting.interface import Interface
from structio.exporting.pt2_file import exported_program, write_pt2
from structio.locks import cached_property
from structio.runtime.call_hooks import refuse_hooks
from structio.runtime.engine import Engine
from structio.runtime.variant import neutral_modes
from structio.state.weights import Weights
from structio.verify import Sample
from structio.verify.first_run import verify_file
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
        paths = ExportedPaths(engine, args, kwargs)
        with neutral_modes():
            return Exported(engine, paths)


class Exported:
    """A call as a function from flat tensors to flat tensors. `structio.export` makes it."""

    __module__ = "structio"

    def __init__(self, engine: Engine, paths: ExportedPaths) -> None:
        self._paths, self._executor, interface = paths, engine.executor, paths.interface
        #: One name for each tensor that the program takes, and for each that it gives.
        self.input_names, self.output_names = interface.input_names, interface.output_names
        #: For each output that is the next value of an input, the name of that input.
        self.updates = interface.updates
        if not interface.positions and not self.updates:
            text = "The call returns no tensor and changes none, so a file only makes its checks."
            warnings.warn(text, RuntimeWarning, 3)
        if interface.lost:
            text = (
                f"The call changes {interface.lost} in a way that `updates` cannot carry into "
                "another call, so feeding those outputs back does not continue the model. Export "
                "a call that changes only its tensors, or with dynamic=True its numbers too, and "
                "in which no tensor stands twice."
            )
            warnings.warn(text, RuntimeWarning, 3)
        traces = [path.trace for path in paths.search.paths]
        self._flatten = InputFlattener(engine, paths.call, traces, interface.sources)
        self._rebuild = ResultBuilder(paths.call.flat.structure, paths.trace)
        # While these are alive, programs that quantize the same weight share one int8 tensor.
        rounded: list[Weights] = []

        def lower(leaf: Interface) -> Interface:
            rounded.append(Weights(leaf.weights, engine.cache.store))
            lowered = engine.builder.lower(leaf.program, rounded[-1])
            weights = list(rounded[-1].inner(lowered.weights))
            return dataclasses.replace(leaf, program=lowered.program, weights=weights)

        self._body = paths.body()
        if engine.options.precision is not None:
            self._body = mapped(self._body, lower)
        model = getattr(engine.subject.model, "__self__", engine.subject.model)
        self._state = model.state_dict(keep_vars=True) if hasattr(model, "state_dict") else {}

    @cached_property
    def program(self) -> torch.export.ExportedProgram:
        """The program in ATen operations. It shares its weights' memory with the model."""
        return exported_program(self._body, self._state)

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
        positions = self._paths.interface.positions
        return self._rebuild(lambda slot: values[positions[slot]] if slot in positions else None)[0]

    def save(self, path: str | os.PathLike[str], *, names: Mapping[str, str] | None = None) -> None:
        """Write a `.pt2`, `.onnx` or `.pte` file, which replaces any other in one step.

        `names` gives some of `input_names` and `output_names` other names in the file.
        """
        target = resolve(path, "write")
        suffix = Path(os.fsdecode(path)).suffix.lower()
        if suffix not in _SUFFIXES or os.path.isdir(path):
            known = ", ".join(_SUFFIXES)
            raise ArchiveError(
                f"Cannot write {os.fsdecode(path)}: name a file that ends in {known}."
            )
        body = self._body if names is None else mapped(self._body, lambda x: x.renamed(names))
        try:
            with neutral_modes():
                self._write(target, suffix, body)
        except DeviceError as error:
            raise ArchiveError(str(error)) from error.__cause__

    def _write(self, path: Path, suffix: str, body: Body) -> None:
        paths = self._paths
        held = leaves_of(body) if suffix != ".pte" else [paths.only_leaf(body, suffix)]
        notes = {DESCRIPTION: describe(held)}

        def verify(runtime: str, run: Callable[..., Sequence[Tensor]]) -> None:
            for inputs in paths.trials():
                if any((leaf := leaf_for(body, inputs)) is each for each in held):
                    sample = Sample.of(leaf.program, leaf.weights, inputs, paths.generators)
                    leaf.require_feedback(sample.expected)
                    verify_file(runtime, sample, leaf.input_names, run)

        if suffix == ".pt2":
            program = self.program if body is self._body else exported_program(body, self._state)
            write_pt2(path, program, notes, verify)
        elif suffix == ".onnx":
            from structio.exporting.onnx_file import write_onnx

            write_onnx(path, body, notes, verify)
        else:
            from structio.exporting.pte_file import write_pte

            write_pte(path, self._executor, held[0], notes, verify)

    def __repr__(self) -> str:
        return f"<Exported ({', '.join(self.input_names)}) -> ({', '.join(self.output_names)})>"
