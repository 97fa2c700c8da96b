"""What an executable needs to offer `Extras.time_operations`, which `structio.measure` calls."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from structio.program import Origin, Program, origin_of, spec_of
from structio.report.events import EXECUTOR
from structio.state.weights import Weights
from structio.torch_private.operators import Operator, schema_of


class Timing(NamedTuple):
    """How long one operation took in one run."""

    name: str
    origin: Origin
    nanoseconds: int

    @classmethod
    def of(cls, node: fx.Node, nanoseconds: int) -> "Timing":
        target = node.target
        if isinstance(target, Operator):
            name = schema_of(target).name.replace("::", ".")
        else:
            name = getattr(target, "__name__", type(target).__name__).lstrip("_")
        return cls(name, origin_of(node), nanoseconds)

    @classmethod
    def overhead(cls, nanoseconds: int) -> "Timing":
        """The part of a run that belongs to no operation, such as binding its inputs."""
        return cls(EXECUTOR, Origin(), max(nanoseconds, 0))


#: The inputs of each run. They must be taken one at a time, each just before its run.
Inputs = Iterable[Sequence[torch.Tensor]]
#: Runs on each of the inputs, and returns the operations of each run in the order that they ran.
TimeOperations = Callable[[Weights, Inputs], Sequence[Sequence[Timing]]]


def clock_for(program: Program) -> Callable[[], int]:
    """Return a clock in nanoseconds, which first waits for any GPU that the program uses."""
    devices = {spec_of(node).device for node in (*program.inputs, *program.outputs)}
    gpus = [device for device in devices if device.type == "cuda"]

    def after_waiting() -> int:
        for device in gpus:
            torch.cuda.synchronize(device)
        return time.perf_counter_ns()

    return after_waiting if gpus else time.perf_counter_ns
