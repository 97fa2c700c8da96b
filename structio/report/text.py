"""A report for a terminal."""

from collections.abc import Iterator

from structio.report.tables import Table, notes, summary, tables, title
from structio.report.totals import Totals

_ROWS = 8
_NAME_WIDTH = 36


def render(report: Totals) -> str:
    lines = [title(report)]
    lines += [f"  {label:<10}{value:>11}  ({detail})" for label, value, detail in summary(report)]
    for table in tables(report, _ROWS):
        lines += ["", *_aligned(table)]
    return "\n".join([*lines, "", *notes(report)])


def _aligned(table: Table) -> Iterator[str]:
    rows = [(_shortened(name), *cells) for name, *cells in (table.header, *table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    if table.ends_in_names:
        widths[-1] = 0
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()


def _shortened(name: str) -> str:
    """Keep the end of a long path, which is the part that tells modules apart."""
    name = name if name.isprintable() else ascii(name)
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]
