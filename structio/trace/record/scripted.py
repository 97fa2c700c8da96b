"""The TorchScript that a model can reach. A trace sees its operations, but not its statements."""

from collections.abc import Callable, Iterator

import torch

from structio.errors import TraceError
from structio.program import Origin
from structio.state.libraries import models_frame
from structio.state.places import Place
from structio.torch_private import scripts
from structio.torch_private.tensors import storage_id
from structio.trace.python.snapshot import Snapshot
from structio.trace.python.stack import READABLE, body_of


def _graphs(snapshot: Snapshot) -> Iterator[tuple[Place, object]]:
    for place in list(snapshot.places.values()):
        for graph in scripts.graphs_of(place.obj, snapshot.names):
            yield place, graph


def locate(snapshot: Snapshot, tensor: torch.Tensor, thorough: bool) -> Place | None:
    """Find a tensor's place, as the snapshot does, or else among the constants of a script."""
    if (found := snapshot.locate(tensor, thorough)) or not thorough:
        return found
    for place, graph in _graphs(snapshot):
        constants = [t for t in scripts.constant_tensors(graph) if t.layout is torch.strided]
        if any(storage_id(constant) == storage_id(tensor) for constant in constants):
            for number, constant in enumerate(constants):
                snapshot.add_root(constant, f"{place.path}.constant_{number}")
    return snapshot.locate(tensor, False) or snapshot.locate(tensor, True)


def first_script(snapshot: Snapshot, test: Callable[[object], bool] = bool) -> Origin | None:
    """Name some TorchScript that the model can reach, and whose graph passes a test."""
    places = (place for place, graph in _graphs(snapshot) if test(graph))
    return next((Origin(file=f"the TorchScript in {place.path}") for place in places), None)


class ScriptCalls:
    """Tells whether the operation that is running comes from a script that reads no size."""

    def __init__(self) -> None:
        self._verdicts: dict[int, tuple[object, bool]] = {}

    def hides_sizes(self) -> bool:
        frame = models_frame()
        body = body_of(frame.f_code)
        callee = body.callee(frame, body.position(frame)) if READABLE else None
        if id(callee) not in self._verdicts:
            self._verdicts[id(callee)] = callee, scripts.is_function_without_sizes(callee)
        return self._verdicts[id(callee)][1]


def refuse_unseen_work(snapshot: Snapshot) -> None:
    for place, graph in _graphs(snapshot):
        if problem := scripts.unseen_work(graph):
            raise TraceError(f"The TorchScript in {place.path} {problem}.")
