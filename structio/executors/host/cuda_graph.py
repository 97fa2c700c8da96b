"""Replay a run's kernels as one CUDA graph, with no Python between them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from structio.executors.protocol import Run
from structio.program import Program, TensorSpec, has_side_effect, spec_of
from structio.torch_private.operators import Operator
from structio.torch_private.storage import address

#: Below this many operations, copying inputs in and outputs out costs more than replay saves.
_FEWEST_OPERATIONS = 8
#: CUDA allows one capture at a time in a process.
_CAPTURING = threading.Lock()


def suits(program: Program) -> bool:
    """Whether a program is all on one GPU, and needs the host for no check, draw or callback."""
    specs = (node.meta.get("spec") for node in program.graph.nodes if node.users)
    devices = {spec.device for spec in specs if isinstance(spec, TensorSpec)}
    if [device.type for device in devices] != ["cuda"] or not program.outputs:
        return False
    operations = program.operations
    return len(operations) >= _FEWEST_OPERATIONS and not any(
        has_side_effect(node)
        or (isinstance(node.target, Operator) and node.target.namespace != "aten")
        for node in operations
    )


@dataclass(frozen=True)
class _Recording:
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    #: Marks the end of the last replay's copies, which may be on another caller's stream.
    finished: "torch.cuda.Event"


class Replay:
    """Runs the first call as it is, records it, and replays the recording from then on.

    Inputs are copied to where the graph reads them, and outputs copied from where it writes them.
    An input that the program writes, such as a cache, is used where it is: a call that passes
    other memory for one runs without the graph.
    """

    def __init__(self, run: Run, program: Program) -> None:
        self._run = run
        self._written = sorted(set(program.writes.values()))
        self._copied = [
            index
            for index, node in enumerate(program.inputs)
            if node.users and index not in self._written
        ]
        self._device = spec_of(program.outputs[0]).device
        self._lock = threading.Lock()
        self._tried = False
        self._recording: _Recording | None = None
        self._addresses: list[int] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = [address(inputs[index]) for index in self._written]
        with self._lock, torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return self._run(*inputs)
            if not self._tried:
                outputs = self._run(*inputs)
                self._tried, self._addresses = True, addresses
                self._recording = self._record(inputs)
                return outputs
            if self._recording is not None and addresses == self._addresses:
                return self._replay(self._recording, inputs)
        return self._run(*inputs)

    def _record(self, inputs: Sequence[Tensor]) -> _Recording | None:
        """Capture a run, which launches nothing. None if a kernel waits for the host."""
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.inference_mode(False):
            fixed = [x.clone() if i in self._copied else x for i, x in enumerate(inputs)]
            stream = torch.cuda.current_stream()
            try:
                with torch.cuda.graph(
                    graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
                ):
                    outputs = self._run(*fixed)
            except RuntimeError:
                torch.cuda.set_stream(stream)
                return None
        return _Recording(graph, fixed, outputs, torch.cuda.Event())

    def _replay(self, recording: _Recording, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        recording.finished.wait()
        for index in self._copied:
            recording.inputs[index].copy_(inputs[index])
        recording.graph.replay()
        in_place = {id(recording.inputs[index]): inputs[index] for index in self._written}
        torch.autograd.graph.increment_version(list(in_place.values()))
        outputs = [in_place[id(y)] if id(y) in in_place else y.clone() for y in recording.outputs]
        recording.finished.record()
        return outputs
