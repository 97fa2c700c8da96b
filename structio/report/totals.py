"""The figures of a report: events added up, whole and by operation, module and line."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from structio.report.events import DOWNLOAD, UPLOAD, WRAPPER, Event, Hardware, Part, Stopwatch

#: The least, greatest and mean time of a step, in seconds.
Latency = tuple[float, float, float]


class Row(NamedTuple):
    """The total of some events on one replica. `limit` is what bounds most of their cycles."""

    calls: int
    cycles: int
    flops: int
    bytes: int
    limit: str
    seconds: float


@dataclasses.dataclass(frozen=True, repr=False)
class Totals:
    profile: Hardware | Stopwatch
    parts: tuple[Part, ...]

    @property
    def measured(self) -> bool:
        """Whether the times were measured. Otherwise they are the simulator's estimates."""
        return isinstance(self.profile, Stopwatch)

    @property
    def steps(self) -> int:
        return sum(part.steps for part in self.parts)

    @property
    def replicas(self) -> int:
        return max(part.replicas for part in self.parts)

    @property
    def cycles(self) -> int:
        """The whole call, transfers included. A measured report counts nanoseconds."""
        return sum(part.timeline.cycles * part.steps for part in self.parts)

    @property
    def seconds(self) -> float:
        return self.cycles / self.profile.clock

    @property
    def wrapper_seconds(self) -> float:
        """The part of a measured call that structio's wrapper took, outside the executor."""
        return self._latency(lambda event: event.name == WRAPPER)[2] * self.steps

    @property
    def flops(self) -> int:
        """Those of matrix products and convolutions, at two for each multiply-accumulate."""
        return sum(event.flops * steps for event, steps in self._events())

    @property
    def weight_bytes(self) -> int:
        return max(part.timeline.weight_bytes for part in self.parts)

    @property
    def arena_bytes(self) -> int:
        """The memory that the planner set aside for activations."""
        return max(part.timeline.arena_bytes for part in self.parts)

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes of activations that are live at once, which no arena could go below."""
        return max(max(part.timeline.live_bytes, default=0) for part in self.parts)

    @property
    def peak_memory_bytes(self) -> int:
        """Weights and arena together."""
        return max(part.timeline.weight_bytes + part.timeline.arena_bytes for part in self.parts)

    @property
    def latency(self) -> Latency:
        return self._latency(lambda event: True)

    @property
    def host_to_device_latency(self) -> Latency:
        return self._latency(lambda event: event.name == UPLOAD)

    @property
    def compute_latency(self) -> Latency:
        return self._latency(lambda event: event.in_model)

    @property
    def device_to_host_latency(self) -> Latency:
        return self._latency(lambda event: event.name == DOWNLOAD)

    def by_operation(self) -> dict[str, Row]:
        """Total each kind of operation and transfer, the slowest first."""
        return self._table(lambda event: event.name)

    def by_module(self, depth: int | None = None) -> dict[str, Row]:
        """Total each module, the slowest first. Those deeper than `depth` count in their parent."""
        return self._table(lambda event: event.module(depth))

    def by_line(self) -> dict[str, Row]:
        """Total each line of source, as "file:line", the slowest first."""
        return self._table(Event.line)

    def _events(self) -> Iterator[tuple[Event, int]]:
        return ((event, part.steps) for part in self.parts for event in part.timeline.events)

    def _latency(self, counts: Callable[[Event], bool]) -> Latency:
        cycles = [sum(e.cycles for e in part.timeline.events if counts(e)) for part in self.parts]
        total = sum(n * part.steps for n, part in zip(cycles, self.parts, strict=True))
        clock = self.profile.clock
        return min(cycles) / clock, max(cycles) / clock, total / self.steps / clock

    def _table(self, key: Callable[[Event], str]) -> dict[str, Row]:
        groups: dict[str, list[tuple[Event, int]]] = {}
        for event, steps in self._events():
            groups.setdefault(key(event), []).append((event, steps))
        rows = {name: _total(events, self.profile.clock) for name, events in groups.items()}
        return dict(sorted(rows.items(), key=lambda item: -item[1].cycles))


def _total(events: list[tuple[Event, int]], clock: float) -> Row:
    cycles: dict[str, int] = collections.Counter()
    for event, steps in events:
        cycles[event.limit] += event.cycles * steps
    return Row(
        calls=sum(steps for _, steps in events),
        cycles=sum(cycles.values()),
        flops=sum(event.flops * steps for event, steps in events),
        bytes=sum(event.bytes * steps for event, steps in events),
        limit=max(cycles, key=cycles.__getitem__),
        seconds=sum(cycles.values()) / clock,
    )
