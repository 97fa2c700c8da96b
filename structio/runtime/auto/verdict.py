"""The outcome of a race: in words, and as `cache_dir` keeps it."""

import contextlib
import json
import os
import platform
from collections.abc import Mapping
from importlib import util
from pathlib import Path
from typing import NamedTuple

import torch

from structio.executors.disk_cache import DiskCache
from structio.executors.protocol import Context
from structio.options import Int8
from structio.program import Program
from structio.report.units import time_text
from structio.runtime.auto.candidates import HOST, SHIPPED, candidate_names


class RaceVerdict(NamedTuple):
    winner: str = HOST
    #: The time of one run, on each executor that finished.
    seconds: Mapping[str, float] = {}
    #: Why each of the others did not.
    failures: Mapping[str, str] = {}
    #: Whether it was read from `cache_dir`.
    remembered: bool = False

    def __str__(self) -> str:
        text = f"{self.winner} won"
        if self.remembered:
            text += " in an earlier race, which cache_dir remembers"
        if (best := self.seconds.get(self.winner)) and len(self.seconds) > 1:
            margins = (
                f"{seconds / best:.2f}x as fast as {name} ({time_text(seconds)})"
                for name, seconds in self.seconds.items()
                if name != self.winner
            )
            text += f": {time_text(best)} a run, {' and '.join(margins)}"
        return text + "." + "".join(f" {name} lost: {why}." for name, why in self.failures.items())


def recall(program: Program, context: Context) -> RaceVerdict | None:
    cache = DiskCache.of(context)
    data = cache.get(_key(program, context)) if cache.folder else None
    return RaceVerdict(*json.loads(data))._replace(remembered=True) if data else None


def remember(program: Program, context: Context, verdict: RaceVerdict) -> None:
    if (cache := DiskCache.of(context)).folder:
        cache.put(_key(program, context), json.dumps(verdict).encode())


def _key(program: Program, context: Context) -> tuple[object, ...]:
    """It covers structio's installation, so what another release has stored is never read."""
    precision = context.options.precision
    named = f"Int8({precision.per_channel})" if isinstance(precision, Int8) else precision
    libraries = str(torch.__version__), *map(_installed_at, ("structio", SHIPPED, "onnxscript"))
    machine = _processor(), os.cpu_count(), torch.get_num_threads()
    return "auto", program, named, context.options.keep_float, candidate_names(), libraries, machine


def _installed_at(package: str) -> int | None:
    """Tell one release of a package from another, without importing it."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        if (spec := util.find_spec(package)) and spec.origin:
            return os.stat(spec.origin).st_mtime_ns
    return None


def _processor() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line
    return platform.machine()
