"""The cost model: the time of each step of a schedule on a profile."""

import collections
import dataclasses
import math
from typing import NamedTuple

import torch
from torch import fx

from structio.executors.simulator.costs import Work, is_guessed, work_of
from structio.executors.simulator.planner import Buffer, live_bytes
from structio.executors.simulator.profile import Profile, operation_name
from structio.executors.simulator.schedule import Schedule, Step
from structio.program import Origin, origin_of

UPLOAD, DOWNLOAD = "host to device", "device to host"
#: What can limit an event, beside each of the profile's memories.
MATRIX, VECTOR, LAUNCH, LINK = "matrix unit", "vector unit", "launch", "host link"


class Event(NamedTuple):
    """A transfer or an operation. `limit` names what takes most of its time."""

    name: str
    origin: Origin
    cycles: int
    limit: str
    bytes: int
    flops: int = 0
    vector: int = 0
    #: That of the first operand, which sets the matrix unit's rate.
    dtype: torch.dtype | None = None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One run of a program. Nothing overlaps: each event starts when the one before it ends."""

    events: tuple[Event, ...]
    #: Each activation with its offset in the arena. Lives are counted in events.
    buffers: tuple[tuple[Buffer, int], ...]
    arena_bytes: int
    weight_bytes: int
    #: Operations with no registered cost.
    guessed: frozenset[str]

    @property
    def cycles(self) -> int:
        return sum(event.cycles for event in self.events)

    @property
    def live_bytes(self) -> list[int]:
        return live_bytes([buffer for buffer, _ in self.buffers], len(self.events))


def estimate(schedule: Schedule, profile: Profile) -> Estimate:
    events = (
        *(_transfer(UPLOAD, node, schedule, profile) for node in schedule.uploads),
        *(_operation(step, schedule, profile) for step in schedule.steps),
        *(_transfer(DOWNLOAD, node, schedule, profile) for node in schedule.downloads),
    )
    buffers = tuple(zip(schedule.buffers.values(), schedule.arena.offsets, strict=True))
    guessed = frozenset(operation_name(s.node.target) for s in schedule.steps if is_guessed(s.node))
    return Estimate(events, buffers, schedule.arena.size, schedule.weight_bytes, guessed)


def _transfer(name: str, node: fx.Node, schedule: Schedule, profile: Profile) -> Event:
    size = schedule.places[node].nbytes
    seconds = profile.host_latency + size / profile.host_bandwidth
    return Event(name, Origin(), math.ceil(seconds * profile.clock), LINK, size)


def _operation(step: Step, schedule: Schedule, profile: Profile) -> Event:
    """Arithmetic and each memory's traffic go on side by side, so the slowest sets the time."""
    work = work_of(step.node)
    dtype = next((schedule.places[node].dtype for node in step.node.all_input_nodes), None)
    arithmetic = _arithmetic(work, dtype, profile)
    traffic = _traffic(work, step, schedule)
    moving = _moving(traffic, schedule, profile)
    cycles = profile.launch_cycles + max(sum(arithmetic.values()), *moving.values(), 0)
    shares = {LAUNCH: profile.launch_cycles, **arithmetic, **moving}
    return Event(
        name=operation_name(step.node.target),
        origin=origin_of(step.node),
        cycles=math.ceil(cycles),
        limit=max(shares, key=shares.__getitem__),
        bytes=sum(size for _, size in traffic),
        flops=2 * sum(product.macs for product in work.products),
        vector=round(work.vector),
        dtype=dtype,
    )


def _arithmetic(work: Work, dtype: torch.dtype | None, profile: Profile) -> dict[str, float]:
    """Return the cycles of each unit."""
    if dtype is None or dtype not in profile.macs_per_cycle:
        elements = work.vector + sum(product.macs for product in work.products)
        return {VECTOR: elements / profile.vector_per_cycle}
    padded = sum(
        repeats * math.prod(-(-n // t) * t for n, t in zip(sizes, profile.tile, strict=True))
        for *sizes, repeats in work.products
    )
    return {
        MATRIX: padded / (profile.macs_per_cycle[dtype] * profile.efficiency),
        VECTOR: work.vector / profile.vector_per_cycle,
    }


def _traffic(work: Work, step: Step, schedule: Schedule) -> list[tuple[fx.Node, int]]:
    """List the buffers that a step touches, with the bytes. Each operand and result moves once."""
    written = [schedule.places[result] for _, result in step.results]
    read = [schedule.places[node] for node in step.node.all_input_nodes]
    traffic = [(place.owner, place.nbytes) for place in (*read, *written)]
    if work.gathers and read:
        traffic[0] = read[0].owner, min(read[0].nbytes, sum(place.nbytes for place in written))
    return traffic


def _moving(
    traffic: list[tuple[fx.Node, int]], schedule: Schedule, profile: Profile
) -> dict[str, float]:
    """Return the cycles of each memory."""
    cycles: dict[str, float] = collections.defaultdict(float)
    for owner, size in traffic:
        if owner in schedule.weights:
            home, overhead = profile.weights_in, 1.0
        else:
            home, overhead = _home(schedule.buffers[owner], profile), profile.activation_overhead
        cycles[home] += size * overhead / profile.memories[home].bandwidth * profile.clock
    return cycles


def _home(activation: Buffer, profile: Profile) -> str:
    """The cache serves an activation if it can hold two such, an operand and a result."""
    cache = profile.cache
    if cache is not None and 2 * activation.size <= profile.memories[cache].size:
        return cache
    return profile.activations_in
