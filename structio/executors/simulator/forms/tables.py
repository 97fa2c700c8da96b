"""What the text and the page both say, as strings."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from structio.executors.simulator.report import Report, Row
from structio.executors.simulator.units import count_text, size_text, time_text


class Table(NamedTuple):
    """The first and last columns are names, and those between them numbers."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def title(report: Report) -> str:
    steps = f"{report.steps} steps" if report.steps > 1 else "one step"
    replicas = f" on each of {report.replicas} replicas" if report.replicas > 1 else ""
    return f"Estimate for {report.profile.name}, {steps}{replicas}"


def summary(report: Report) -> list[tuple[str, str, str]]:
    """Return the headline figures, each as a label, a value and a detail."""
    inward, compute, outward = (
        time_text(mean)
        for _, _, mean in (
            report.host_to_device_latency,
            report.compute_latency,
            report.device_to_host_latency,
        )
    )
    clock = count_text(report.profile.clock, "Hz")
    rate = count_text(report.flops / report.seconds if report.cycles else 0, "FLOP/s")
    weights, arena = size_text(report.weight_bytes), size_text(report.arena_bytes)
    step = time_text(report.latency[2])
    return [
        ("Time", time_text(report.seconds), f"{report.cycles:,} cycles at {clock}"),
        ("Each step", step, f"{inward} in, {compute} computing, {outward} out"),
        ("Memory", size_text(report.peak_memory_bytes), f"{weights} weights, {arena} activations"),
        ("Products", count_text(report.flops, "FLOP"), rate),
    ]


def tables(report: Report, most: int | None) -> list[Table]:
    """Return the tables by operation and by module, cut to `most` rows and their remainder."""
    return [
        _table("Operation", report.by_operation(), report, most),
        _table("Module", report.by_module(), report, most),
    ]


def notes(report: Report) -> Iterator[str]:
    if guessed := sorted({name for part in report.parts for name in part.estimate.guessed}):
        yield (
            f"No cost is registered for {', '.join(guessed)}, so one operation for each element "
            "is counted. See register_cost."
        )
    yield "Times come from a cost model. They are not measurements."


def _table(label: str, rows: Mapping[str, Row], report: Report, most: int | None) -> Table:
    listed = list(rows.items())
    if most is not None and len(listed) > most + 1:
        rest = [row for _, row in listed[most:]]
        calls, cycles, flops, size = (sum(column) for column in list(zip(*rest, strict=True))[:4])
        listed[most:] = [(f"({len(rest)} more)", Row(calls, cycles, flops, size, ""))]
    cells: list[tuple[str, ...]] = [
        (
            name,
            f"{row.calls:,}",
            time_text(row.cycles / report.profile.clock),
            f"{row.cycles / max(report.cycles, 1):.1%}",
            count_text(row.flops),
            size_text(row.bytes),
            row.limit,
        )
        for name, row in listed
    ]
    return Table((label, "Calls", "Time", "Share", "FLOPs", "Traffic", "Limited by"), cells)
