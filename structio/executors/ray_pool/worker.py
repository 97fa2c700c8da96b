"""What runs in each actor."""

import importlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from structio.executors.protocol import Context, Executable, Run
from structio.executors.ray_pool.wire import (
    PackedProgram,
    PackedTensor,
    pack,
    unpack,
    unpack_program,
)
from structio.options import Options
from structio.state.weights import Weights, WeightStore


@dataclass(frozen=True)
class _Bound:
    run: Run
    #: Keeps alive what the run reads.
    weights: Weights


class Worker:
    """Holds executables and their bindings by number. A restarted one holds none."""

    def __init__(self, options: Options, threads: int, imports: Sequence[str]) -> None:
        torch.set_num_threads(threads)
        for module in imports:
            importlib.import_module(module)
        self._context, self._store = Context(options), WeightStore()
        self._held: dict[int, Any] = {}
        self._tensors: weakref.WeakValueDictionary[object, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def ready(self) -> None:
        """Return once the actor has started."""

    def load(
        self, program: int, packed: PackedProgram, binding: int, references: Sequence[Any]
    ) -> None:
        """Compile and bind, fetching only the weights that this worker lacks."""
        import ray

        if program not in self._held:
            executor = self._context.options.executor
            self._held[program] = executor.compile(unpack_program(packed), self._context)
        tensors = []
        for reference in references:
            tensor = self._tensors.get(reference.hex())
            if tensor is None:
                tensor = self._tensors[reference.hex()] = unpack(ray.get(reference))
            tensors.append(tensor)
        executable: Executable = self._held[program]
        weights = Weights(tensors, self._store)
        self._held[binding] = _Bound(executable.bind(weights), weights)

    def run(self, binding: int, inputs: Sequence[PackedTensor]) -> list[PackedTensor] | None:
        """Return the outputs, or None if `binding` has to be loaded first."""
        if binding not in self._held:
            return None
        return list(map(pack, self._held[binding].run(*map(unpack, inputs))))

    def forget(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)
