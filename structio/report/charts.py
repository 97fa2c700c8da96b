"""The page's three charts, as SVG. Each mark has a title, which shows under the pointer."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from html import escape

from structio.report.events import (
    LAUNCH,
    LINK,
    MATRIX,
    VECTOR,
    Event,
    Hardware,
    Stopwatch,
    Timeline,
)
from structio.report.tables import lanes
from structio.report.totals import Totals
from structio.report.units import count_text, dtype_text, size_text, time_text

_WIDTH, _LEFT, _RIGHT, _TOP = 960, 92, 930, 12
#: Okabe and Ito's palette, which readers with any colour vision can tell apart.
_COLOURS = {MATRIX: "#0072b2", VECTOR: "#009e73", LAUNCH: "#999999", LINK: "#cc79a7"}
_MEMORY_COLOURS = ("#e69f00", "#d55e00", "#f0e442")
_OPERATION_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")

Scale = Callable[[float], float]


def colours(report: Totals, run: Timeline) -> dict[str, str]:
    """Give a colour to each thing that limits an event, or else to the slowest operations."""
    if isinstance(report.profile, Stopwatch):
        names = {event.name for event in run.events if event.in_model}
        slowest = [name for name in report.by_operation() if name in names]
        chosen = dict(zip(slowest, _OPERATION_COLOURS, strict=False))
        return chosen | ({"others": _COLOURS[LAUNCH]} if len(chosen) < len(slowest) else {})
    limits = {event.limit for event in run.events}
    return {name: colour for name, colour in _palette(report.profile).items() if name in limits}


def _palette(profile: Hardware) -> dict[str, str]:
    return _COLOURS | dict(zip(profile.memories, itertools.cycle(_MEMORY_COLOURS)))


def timeline(run: Timeline, report: Totals) -> str:
    x, edges = _time_scale(run)
    palette, profile = colours(report, run), report.profile
    around, within = lanes(report)
    rows = {"modules": _TOP, within: _TOP + 32, around: _TOP + 64}
    marks = [_text(_LEFT - 8, y + 17, name, "end") for name, y in rows.items()]
    spans = list(zip(run.events, edges, edges[1:], strict=False))
    for event, start, end in spans:
        y = rows[within if event.in_model else around]
        colour = palette.get(event.name if report.measured else event.limit, _COLOURS[LAUNCH])
        paint = f'class="event" fill="{colour}"'
        if report.measured and not event.in_model:
            paint = 'class="module"'
        marks.append(_box(start, y, end - start, 26, paint, _about(event, profile)))
        if report.measured and not event.in_model and _fits(event.name, end - start):
            marks.append(_text((start + end) / 2, y + 17, event.name, "middle"))
    depth = _telling_depth(run)
    inside = (span for span in spans if span[0].in_model)
    for module, group in itertools.groupby(inside, lambda span: span[0].module(depth)):
        members = list(group)
        start, width = members[0][1], members[-1][2] - members[0][1]
        marks.append(_box(start, _TOP, width, 26, 'class="module"', module))
        for label in (module, f"…{module.rpartition('.')[2]}"):
            if _fits(label, width):
                marks.append(_text(start + width / 2, _TOP + 17, label, "middle"))
                break
    bottom = _TOP + 94
    return _svg(bottom + 24, "Timeline", [*_time_axis(run, profile.clock, x, bottom), *marks])


def memory(run: Timeline, profile: Hardware) -> str:
    x, edges = _time_scale(run)
    bottom = _TOP + 220
    y = _linear(0, max(run.arena_bytes, 1), bottom, _TOP)
    marks = list(_time_axis(run, profile.clock, x, bottom))
    step = 2 ** math.ceil(math.log2(max(run.arena_bytes / 6, 1)))
    marks += _rows((y(n), size_text(n)) for n in range(0, run.arena_bytes + 1, step))
    for size, first, last, offset in run.activations:
        maker = run.events[first]
        about = f"{size_text(size)} at offset {offset:,}\n{maker.name}, {maker.module()}"
        start, top = edges[first], y(offset + size)
        width = edges[last + 1] - start
        marks.append(_box(start, top, width, y(offset) - top, 'class="buffer"', about))
    levels = zip(run.live_bytes, edges[1:], strict=True)
    path = "".join(f"V{y(live):.1f}H{end:.1f}" for live, end in levels)
    marks.append(f'<path class="line" d="M{_LEFT} {bottom}{path}"/>')
    return _svg(bottom + 24, "Memory over time", marks)


def roofline(run: Timeline, profile: Hardware) -> str:
    events = [e for e in run.events if e.flops + e.vector and e.bytes and e.cycles]
    if not events:
        return "<p>No operation does arithmetic.</p>"
    points = [
        ((e.flops + e.vector) / e.bytes, (e.flops + e.vector) / e.cycles * profile.clock)
        for e in events
    ]
    roofs = {profile.vector_per_cycle * profile.clock: VECTOR}
    for dtype, macs in profile.macs_per_cycle.items():
        if any(event.flops and event.dtype == dtype for event in events):
            roofs[2 * macs * profile.clock] = f"{MATRIX}, {dtype_text(dtype)}"
    highest = max(*roofs, *(rate for _, rate in points))
    ridges = [highest / bandwidth for _, bandwidth in profile.memories.values()]
    across = _decades([*(intensity for intensity, _ in points), *ridges, 2 * max(ridges)])
    up = _decades([*(rate for _, rate in points), *roofs, 2 * highest])
    bottom = _TOP + 300
    x, y = _logarithmic(across, _LEFT, _RIGHT), _logarithmic(up, bottom, _TOP)

    marks = [
        *_columns(((x(n), f"{n:g}") for n in across), bottom),
        *_rows((y(n), count_text(n, "OP/s")) for n in up),
        _text((_LEFT + _RIGHT) / 2, bottom + 36, "operations for each byte of traffic", "middle"),
    ]
    palette = _palette(profile)
    fastest = max(bandwidth for _, bandwidth in profile.memories.values())
    for rate, label in roofs.items():
        start = x(max(rate / fastest, across[0]))
        colour = palette[label.partition(",")[0]]
        marks.append(_line(start, y(rate), _RIGHT, y(rate), f'class="roof" stroke="{colour}"'))
        marks.append(_text(_RIGHT - 4, y(rate) - 5, f"{label}: {count_text(rate, 'OP/s')}", "end"))
    for name, (_, bandwidth) in profile.memories.items():
        low, high = max(across[0], up[0] / bandwidth), highest / bandwidth
        paint = f'class="roof" stroke="{palette[name]}"'
        marks.append(_line(x(low), y(low * bandwidth), x(high), y(highest), paint))
        label = f"{name}: {count_text(bandwidth, 'B/s')}"
        marks.append(_text(x(low) + 36, min(y(low * bandwidth) + 12, bottom - 3), label, "start"))
    longest = max(event.cycles for event in events)
    for event, (intensity, rate) in zip(events, points, strict=True):
        radius = 2.5 + 6 * math.sqrt(event.cycles / longest)
        about = escape(_about(event, profile))
        marks.append(
            f'<circle cx="{x(intensity):.1f}" cy="{y(rate):.1f}" r="{radius:.1f}" '
            f'fill="{palette[event.limit]}"><title>{about}</title></circle>'
        )
    return _svg(bottom + 44, "Roofline", marks)


def _about(event: Event, profile: Hardware | Stopwatch) -> str:
    time = time_text(event.cycles / profile.clock)
    lines = [f"{event.name}: {time}, limited by {event.limit}", f"{size_text(event.bytes)} moved"]
    if isinstance(profile, Stopwatch):
        lines = [f"{event.name}: {time} measured"]
    if event.flops:
        lines.append(count_text(event.flops, "FLOP"))
    return "\n".join([*lines, str(event.origin)] if event.in_model else lines)


def _fits(label: str, width: float) -> bool:
    return 6.5 * len(label) + 4 < width


def _telling_depth(run: Timeline) -> int:
    """Find the depth at which no module takes most of the time, or give up at four."""
    events = [event for event in run.events if event.in_model]
    for depth in range(1, 4):
        cycles: dict[str, int] = {}
        for event in events:
            module = event.module(depth)
            cycles[module] = cycles.get(module, 0) + event.cycles
        if 2 * max(cycles.values(), default=0) <= sum(cycles.values()):
            return depth
    return 4


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _logarithmic(decades: list[float], start: float, end: float) -> Scale:
    scale = _linear(math.log(decades[0]), math.log(decades[-1]), start, end)
    return lambda value: scale(math.log(value))


def _decades(values: list[float]) -> list[float]:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    return [10.0**power for power in range(low, high + 1)]


def _time_scale(run: Timeline) -> tuple[Scale, list[float]]:
    """Return the position of any cycle, and those of the edges between events."""
    x = _linear(0, max(run.cycles, 1), _LEFT, _RIGHT)
    starts = itertools.accumulate((event.cycles for event in run.events), initial=0)
    return x, [x(cycle) for cycle in starts]


def _time_axis(run: Timeline, clock: float, x: Scale, bottom: float) -> Iterator[str]:
    total = max(run.cycles, 1) / clock
    decade = 10.0 ** math.floor(math.log10(total / 8))
    step = next(n * decade for n in (1, 2, 5, 10) if total / (n * decade) <= 8)
    times = (n * step for n in range(int(total / step) + 1))
    return _columns(((x(time * clock), time_text(time)) for time in times), bottom)


def _columns(ticks: Iterable[tuple[float, str]], bottom: float) -> Iterator[str]:
    for x, label in ticks:
        yield _line(x, _TOP, x, bottom, 'class="grid"') + _text(x, bottom + 16, label, "middle")


def _rows(ticks: Iterable[tuple[float, str]]) -> Iterator[str]:
    for y, label in ticks:
        yield _line(_LEFT, y, _RIGHT, y, 'class="grid"') + _text(_LEFT - 8, y + 4, label, "end")


def _line(x1: float, y1: float, x2: float, y2: float, paint: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {paint}/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, paint: str, about: str) -> str:
    # The smallest marks stay visible.
    size = f'width="{max(width, 0.6):.2f}" height="{max(height, 0.6):.2f}"'
    return f'<rect x="{x:.2f}" y="{y:.2f}" {size} {paint}><title>{escape(about)}</title></rect>'


def _svg(height: int, label: str, marks: Iterable[str]) -> str:
    size = f'viewBox="0 0 {_WIDTH} {height}"'
    return f'<svg {size} role="img" aria-label="{label}">{"".join(marks)}</svg>'
