"""A report in the Chrome trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from structio.executors.simulator.forms.tables import notes, title
from structio.executors.simulator.report import Report, module_of
from structio.executors.simulator.timing import LINK

_TRACKS = {1: "host link", 2: "compute"}


def render(report: Report) -> str:
    events = [event for replica in range(report.replicas) for event in _replica(report, replica)]
    about = {"title": title(report), "notes": " ".join(notes(report))}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about})


def _replica(report: Report, replica: int) -> Iterator[dict[str, Any]]:
    process = {"pid": replica + 1}
    name = f"{report.profile.name}, replica {replica} (estimated)"
    yield {**process, "ph": "M", "name": "process_name", "args": {"name": name}}
    for track, name in _TRACKS.items():
        yield {**process, "ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}

    def nanoseconds(cycles: int) -> int:
        # Perfetto counts in these, and drops a slice that rounding makes overlap its neighbour.
        return round(cycles / report.profile.clock * 1e9)

    cycle = 0
    for estimate, steps, replicas in report.parts:
        events = list(zip(estimate.events, estimate.live_bytes, strict=True))
        for event, live in events * (steps if replica < replicas else 0):
            start, end = nanoseconds(cycle), nanoseconds(cycle + event.cycles)
            cycle += event.cycles
            at = {**process, "ts": start / 1000}
            details: dict[str, Any] = {"cycles": event.cycles, "bytes": event.bytes}
            if event.limit != LINK:
                source = f"{event.origin.file}:{event.origin.line}"
                details |= {"flops": event.flops, "module": module_of(event), "source": source}
            yield {
                **at,
                "ph": "X",
                "tid": 1 if event.limit == LINK else 2,
                "name": event.name,
                "cat": event.limit,
                "dur": (end - start) / 1000,
                "args": details,
            }
            yield {**at, "ph": "C", "name": "live activations", "args": {"bytes": live}}
