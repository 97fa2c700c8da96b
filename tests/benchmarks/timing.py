"""Time rivals side by side, and print tables."""

import statistics
import time


def side_by_side(calls, seconds=1.0, rounds=9):
    """Return each call's median seconds per call, by name.

    `calls` maps names to functions without arguments. They take turns, so that a machine whose
    speed drifts treats them alike. Each gets about `seconds` in all, split into `rounds` turns.
    """
    repeats = {name: _repeats(call, seconds / rounds) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_time(call, repeats[name]) / repeats[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def _repeats(call, seconds):
    """Warm a call up, and return how many of it take about `seconds`."""
    call()
    count = 1
    while (taken := _time(call, count)) < seconds / 4:
        count *= 4
    return max(1, round(count * seconds / taken))


def _time(call, count):
    start = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - start


def once(call, *arguments):
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def duration(seconds):
    """Spell a time with three digits and a unit."""
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            value = seconds / size
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def print_table(header, rows):
    """Print a Markdown table whose columns line up. All but the first are right-aligned."""
    table = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    for first, *rest in table:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)
