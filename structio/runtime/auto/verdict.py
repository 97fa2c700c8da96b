"""The outcome of a race, in words and as bytes."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from structio.errors import Error
from structio.report.units import time_text

HOST = "host"


class Verdict(NamedTuple):
    winner: str = HOST
    #: The time of one run, on each executor that finished.
    seconds: Mapping[str, float] = {}
    #: Why each of the others did not.
    excuses: Mapping[str, str] = {}
    #: Whether it was read from `cache_dir`.
    remembered: bool = False

    def to_bytes(self) -> bytes:
        return json.dumps([self.winner, self.seconds, self.excuses]).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Verdict":
        return cls(*json.loads(data))._replace(remembered=True)

    def __str__(self) -> str:
        where = " in an earlier race, which cache_dir remembers" * self.remembered
        best = self.seconds.get(self.winner)
        margins = [
            f"{seconds / best:.2f}x as fast as {name} ({time_text(seconds)})"
            for name, seconds in self.seconds.items()
            if best and name != self.winner
        ]
        how = f": {time_text(best)} a run, {' and '.join(margins)}" if best and margins else ""
        excuses = "".join(f" {name} lost: {why}." for name, why in self.excuses.items())
        return f"{self.winner} won{where}{how}.{excuses}"


def excuse(error: Exception) -> str:
    """Say in one line why an executor that raised has lost."""
    text = str(error) if isinstance(error, Error) else repr(error)
    return text.strip().partition("\n")[0].rstrip(".")
