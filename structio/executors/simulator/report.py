"""What a call costs on a device, and where."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from structio.errors import Error
from structio.executors.simulator.profile import Profile
from structio.executors.simulator.timing import DOWNLOAD, LINK, UPLOAD, Estimate, Event

#: The least, greatest and mean time of a step, in seconds.
Latency = tuple[float, float, float]


class Part(NamedTuple):
    """Steps of one program that run one after another, on each of the replicas."""

    estimate: Estimate
    steps: int
    replicas: int


class Row(NamedTuple):
    """The total of some events on one replica. `limit` is what bounds most of their cycles."""

    calls: int
    cycles: int
    flops: int
    bytes: int
    limit: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The estimated cost of one call. Replicas run side by side, so figures are those of one.

    Adding two reports gives that of one call after the other.
    """

    profile: Profile
    parts: tuple[Part, ...]

    @property
    def steps(self) -> int:
        return sum(part.steps for part in self.parts)

    @property
    def replicas(self) -> int:
        return max(part.replicas for part in self.parts)

    @property
    def cycles(self) -> int:
        """From the first input's transfer to the last output's."""
        return sum(part.estimate.cycles * part.steps for part in self.parts)

    @property
    def seconds(self) -> float:
        return self.cycles / self.profile.clock

    @property
    def flops(self) -> int:
        """Those of matrix products and convolutions, at two for each multiply-accumulate."""
        return sum(event.flops * steps for event, steps in self._events())

    @property
    def weight_bytes(self) -> int:
        return max(part.estimate.weight_bytes for part in self.parts)

    @property
    def arena_bytes(self) -> int:
        """The memory that the planner set aside for activations."""
        return max(part.estimate.arena_bytes for part in self.parts)

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes of activations that are live at once, which no arena could go below."""
        return max(max(part.estimate.live_bytes, default=0) for part in self.parts)

    @property
    def peak_memory_bytes(self) -> int:
        """Weights and arena together."""
        return max(part.estimate.weight_bytes + part.estimate.arena_bytes for part in self.parts)

    @property
    def latency(self) -> Latency:
        return self._latency(lambda event: True)

    @property
    def host_to_device_latency(self) -> Latency:
        return self._latency(lambda event: event.name == UPLOAD)

    @property
    def compute_latency(self) -> Latency:
        return self._latency(lambda event: event.limit != LINK)

    @property
    def device_to_host_latency(self) -> Latency:
        return self._latency(lambda event: event.name == DOWNLOAD)

    def by_operation(self) -> dict[str, Row]:
        """Total each kind of operation and transfer, the slowest first."""
        return self._table(lambda event: event.name)

    def by_module(self, depth: int | None = None) -> dict[str, Row]:
        """Total each module, the slowest first. Those deeper than `depth` count in their parent."""
        return self._table(lambda event: module_of(event, depth))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page (.html), or a trace that Perfetto opens (.json)."""
        from structio.executors.simulator.forms import page, perfetto

        target = Path(path).expanduser()
        forms = {".html": page.render, ".htm": page.render, ".json": perfetto.render}
        if (render := forms.get(target.suffix.lower())) is None:
            raise Error(f"A report is saved as .html or .json, but the path is {str(target)!r}.")
        content = render(self).encode(errors="backslashreplace")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        except OSError as error:
            raise Error(f"The report cannot be written to {str(target)!r}: {error}") from error

    def __add__(self, other: "Report") -> "Report":
        if not isinstance(other, Report):
            return NotImplemented
        if other.profile != self.profile:
            names = f"{self.profile.name} and {other.profile.name}"
            raise Error(f"Reports of different profiles cannot be added: {names}.")
        steps: dict[tuple[Estimate, int], int] = collections.Counter()
        for part in (*self.parts, *other.parts):
            steps[part.estimate, part.replicas] += part.steps
        parts = (Part(estimate, n, replicas) for (estimate, replicas), n in steps.items())
        return Report(self.profile, tuple(parts))

    def __repr__(self) -> str:
        from structio.executors.simulator.forms import text

        return text.render(self)

    def _repr_html_(self) -> str:
        from structio.executors.simulator.forms import page

        return page.fragment(self)

    def _events(self) -> Iterator[tuple[Event, int]]:
        return ((event, part.steps) for part in self.parts for event in part.estimate.events)

    def _latency(self, counts: Callable[[Event], bool]) -> Latency:
        cycles = [sum(e.cycles for e in part.estimate.events if counts(e)) for part in self.parts]
        total = sum(n * part.steps for n, part in zip(cycles, self.parts, strict=True))
        clock = self.profile.clock
        return min(cycles) / clock, max(cycles) / clock, total / self.steps / clock

    def _table(self, key: Callable[[Event], str]) -> dict[str, Row]:
        groups: dict[str, list[tuple[Event, int]]] = {}
        for event, steps in self._events():
            groups.setdefault(key(event), []).append((event, steps))
        rows = {name: _total(events) for name, events in groups.items()}
        return dict(sorted(rows.items(), key=lambda item: -item[1].cycles))


def module_of(event: Event, depth: int | None = None) -> str:
    if event.limit == LINK:
        return "(transfers)"
    return ".".join(event.origin.module.split(".")[:depth]) or "(top level)"


def _total(events: list[tuple[Event, int]]) -> Row:
    cycles: dict[str, int] = collections.Counter()
    for event, steps in events:
        cycles[event.limit] += event.cycles * steps
    return Row(
        calls=sum(steps for _, steps in events),
        cycles=sum(cycles.values()),
        flops=sum(event.flops * steps for event, steps in events),
        bytes=sum(event.bytes * steps for event, steps in events),
        limit=max(cycles, key=cycles.__getitem__),
    )
