"""Quantities as people write and read them: "2 MiB", "4 GB/s", "1.5 ms"."""

import math
import re

import torch

_DECIMAL: dict[str, float] = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY: dict[str, float] = {"": 1, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_FRACTIONS: dict[str, float] = {"n": 1e-9, "µ": 1e-6, "m": 1e-3, "": 1}
_PREFIXES: dict[str, dict[str, float]] = {
    "B": _DECIMAL | _BINARY,
    "B/s": _DECIMAL | _BINARY,
    "Hz": _DECIMAL,
    "s": _FRACTIONS | {"u": 1e-6, "\N{GREEK SMALL LETTER MU}": 1e-6},
    "": {"": 1},
}
_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:[eE][-+]?\d+)?)\s*(\S*)\s*")


def parse(value: object, unit: str) -> float:
    """Read a number, or text with a multiple of `unit`. Raises ValueError."""
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return value
    scales = {prefix + unit: scale for prefix, scale in _PREFIXES[unit].items()}
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if not match or match[2] not in {"", *scales}:
        units = f", or text with a unit ({', '.join(scales)})" if unit else ""
        raise ValueError(f"takes a number{units}, not {value!r}")
    return parse(float(match[1]) * scales.get(match[2], 1), unit)


def _scaled(value: float, prefixes: dict[str, float], unit: str) -> str:
    fitting = [prefix for prefix, scale in prefixes.items() if scale <= value]
    prefix = fitting[-1] if fitting else ""
    number = value / prefixes[prefix]
    return f"{number:{'.3g' if number < 100 else '.0f'}} {prefix}{unit}".rstrip()


def size_text(size: float) -> str:
    return _scaled(size, _BINARY, "B")


def time_text(seconds: float) -> str:
    return _scaled(seconds, _FRACTIONS, "s")


def count_text(count: float, unit: str = "") -> str:
    return _scaled(count, _DECIMAL, unit)


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
