"""What the text and the page both say, as strings."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from structio.report.totals import Row, Totals
from structio.report.units import count_text, size_text, time_text


class Table(NamedTuple):
    """The first column holds names, and the others numbers."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    #: Whether the last column holds names too.
    ends_in_names: bool


def title(report: Totals) -> str:
    if report.measured:
        calls = f"{report.steps} calls" if report.steps > 1 else "one call"
        return f"Measured on {report.profile.name}, {calls}"
    steps = f"{report.steps} steps" if report.steps > 1 else "one step"
    replicas = f" on each of {report.replicas} replicas" if report.replicas > 1 else ""
    return f"Estimate for {report.profile.name}, {steps}{replicas}"


def lanes(report: Totals) -> tuple[str, str]:
    """Name the lane of a timeline for what surrounds the operations, and that for them."""
    return ("overhead", "operations") if report.measured else ("host link", "compute")


def summary(report: Totals) -> list[tuple[str, str, str]]:
    """Return the headline figures, each as a label, a value and a detail."""
    return _measured_summary(report) if report.measured else _estimated_summary(report)


def _measured_summary(report: Totals) -> list[tuple[str, str, str]]:
    def part(label: str, seconds: float, what: str) -> tuple[str, str, str]:
        return label, time_text(seconds), f"{seconds / (report.seconds or 1):.1%}, {what}"

    operations = report.compute_latency[2] * report.steps
    between = max(report.seconds - operations - report.wrapper_seconds, 0)
    return [
        ("Time", time_text(report.seconds), "measured from call to result"),
        part("Operations", operations, "in the model's kernels"),
        part("Executor", between, "starting and finishing the run"),
        part("Wrapper", report.wrapper_seconds, "checking arguments, building the result"),
    ]


def _estimated_summary(report: Totals) -> list[tuple[str, str, str]]:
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


def tables(report: Totals, most: int | None) -> list[Table]:
    """Return the tables, each cut to `most` rows and their remainder."""
    views = {"Operation": report.by_operation(), "Module": report.by_module()}
    if report.measured:
        views["Source line"] = report.by_line()
    return [_table(label, rows, report, most) for label, rows in views.items()]


def notes(report: Totals) -> Iterator[str]:
    if report.measured:
        yield report.profile.description
        return
    if guessed := sorted({name for part in report.parts for name in part.timeline.guessed}):
        yield (
            f"No cost is registered for {', '.join(guessed)}, so one operation for each element "
            "is counted. See register_cost."
        )
    yield "Times come from a cost model. They are not measurements."


def _table(label: str, rows: Mapping[str, Row], report: Totals, most: int | None) -> Table:
    listed = list(rows.items())
    if most is not None and len(listed) > most + 1:
        rest = [row for _, row in listed[most:]]
        calls, cycles, flops, size = (sum(column) for column in list(zip(*rest, strict=True))[:4])
        total = Row(calls, cycles, flops, size, "", cycles / report.profile.clock)
        listed[most:] = [(f"({len(rest)} more)", total)]
    cells: list[tuple[str, ...]] = [
        (
            name,
            f"{row.calls:,}",
            time_text(row.seconds),
            f"{row.cycles / max(report.cycles, 1):.1%}",
            count_text(row.flops),
            size_text(row.bytes),
            row.limit,
        )
        for name, row in listed
    ]
    header = (label, "Calls", "Time", "Share", "FLOPs", "Traffic", "Limited by")
    if report.measured:
        return Table(header[:4], [row[:4] for row in cells], ends_in_names=False)
    return Table(header, cells, ends_in_names=True)
