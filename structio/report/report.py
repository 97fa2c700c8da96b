"""The report that users hold."""

import collections
import os
from pathlib import Path

from structio.errors import Error
from structio.report import page, perfetto, text
from structio.report.events import Part, Timeline
from structio.report.totals import Totals

_FORMS = {".html": page.render, ".htm": page.render, ".json": perfetto.render}


class Report(Totals):
    """The time of one call, as the simulator estimates it or as `measure` found it.

    Replicas run side by side, so figures are those of one. Adding two reports gives that of one
    call after the other.
    """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page (.html), or a trace that Perfetto opens (.json)."""
        target = Path(os.path.expanduser(path))
        if (render := _FORMS.get(target.suffix.lower())) is None:
            raise Error(f"A report is saved as .html or .json, but the path is {str(target)!r}.")
        content = render(self).encode(errors="backslashreplace")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        except (OSError, ValueError) as error:
            raise Error(f"The report cannot be written to {str(target)!r}: {error}") from error

    def __add__(self, other: "Report") -> "Report":
        if not isinstance(other, Report):
            return NotImplemented
        if other.profile != self.profile:
            names = f"{self.profile.name} and {other.profile.name}"
            raise Error(f"Reports of different profiles cannot be added: {names}.")
        steps: dict[tuple[Timeline, int], int] = collections.Counter()
        for part in (*self.parts, *other.parts):
            steps[part.timeline, part.replicas] += part.steps
        parts = (Part(timeline, n, replicas) for (timeline, replicas), n in steps.items())
        return Report(self.profile, tuple(parts))

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)
