"""Lay out a description, in the form that `exporting/description.py` gives, as lines of text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from structio.program.serial import integers, torch_symbol

#: Longer names do not widen their column.
_WIDEST = 56


def printable(text: str) -> str:
    """Spell out control characters, on which a terminal would act."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(title: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield a title and its rows of two cells, or nothing if there are no rows."""
    cells = [(printable(str(name)), text) for name, text in rows]
    if cells:
        width = max((len(name) for name, _ in cells if len(name) <= _WIDEST), default=0)
        yield from ("", title)
        yield from (f"  {name:{width}}  {text}".rstrip() for name, text in cells)


def description_lines(description: Mapping[str, Any]) -> Iterator[str]:
    """An input or an output that is no tensor has a "value" in place of a dtype and a shape."""
    updates, sizes = description["updates"], description["sizes"]

    def output(entry: Mapping[str, Any]) -> tuple[str, str]:
        name, text = _row(entry)
        return name, f"{text}, the next {updates[name]}" if name in updates else text

    def bounds(size: Mapping[str, int | None]) -> str:
        return f"{size['min']} or more" if size["max"] is None else "{min} to {max}".format(**size)

    yield from table("Takes", map(_row, description["inputs"]))
    yield from table("Returns", map(output, description["outputs"]))
    yield from table("Changes", map(_row, description.get("changes", ())))
    yield from table("Sizes", ((name, bounds(size)) for name, size in sizes.items()))
    paths = description.get("paths", ())
    for number, path in enumerate(paths, 1):
        title = f"Path {number} of {len(paths)}"
        rows = [(c["test"], f"at {c['line']}" if c["line"] else "declared") for c in path["checks"]]
        yield from table(f"{title} checks", rows) if rows else ("", f"{title} has no checks")


def weight_lines(weights: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    counts = [math.prod(integers(weight["shape"])) for weight in weights]
    widths = [torch_symbol(weight["dtype"], torch.dtype).itemsize for weight in weights]
    total = sum(count * width for count, width in zip(counts, widths, strict=True))
    title = f"Weights: {sum(counts):,} values in {total:,} bytes"
    yield from table(title, map(_row, weights)) if weights else ("", "No weights")


def _row(entry: Mapping[str, Any]) -> tuple[str, str]:
    if "value" in entry:
        return entry["name"], entry["value"]
    sizes = ["..."] if entry["shape"] is None else entry["shape"]
    shape = ", ".join("?" if size is None else str(size) for size in sizes)
    device = entry.get("device", "cpu")
    return entry["name"], f"{entry['dtype']}[{shape}]" + (
        "" if device == "cpu" else f" on {device}"
    )
