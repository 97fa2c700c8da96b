"""Find and read profile files: what they extend, and where each figure came from."""

import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from structio.errors import Error

_SHIPPED = Path(__file__).with_name("profiles")
_BASES = ("published", "derived", "assumed")
#: The fields that only name things, and so have no source.
_LABELS = ("name", "description")


class Figure(NamedTuple):
    """One value of a profile as it was written. `basis` is published, derived or assumed."""

    name: str
    value: Any
    basis: str
    source: str


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read_profile(
    source: str | os.PathLike[str], changes: Mapping[str, Any]
) -> tuple[dict[str, Any], tuple[Figure, ...]]:
    """Return a profile's plain values, and its figures with their sources."""
    if not isinstance(source, str | os.PathLike):
        raise Error(f"A profile is a name, a Profile or the path of a JSON file, not {source!r}.")
    figures: list[Figure] = []
    values = _plain(_merged(_read(_find(source, Path()), ()), changes), "", figures)
    return values, tuple(figure for figure in figures if figure.name not in _LABELS)


def _find(source: str | os.PathLike[str], folder: Path) -> Path:
    names = shipped_profiles()
    if source in names:
        return _SHIPPED / f"{source}.json"
    path = folder / os.path.expanduser(source)
    if not path.is_file():
        close = difflib.get_close_matches(os.fspath(source).lower(), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise Error(
            f"{os.fspath(path)!r} is neither a shipped profile nor a file.{hint} "
            f"The shipped profiles are {', '.join(names)}."
        )
    return path.resolve()


def _read(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    if path in extending:
        raise Error(f"The profile {path} extends itself.")
    try:
        # Given bytes, json finds the encoding, so a byte-order mark or UTF-16 is read too.
        values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise Error(f"The profile {path} cannot be read as JSON: {error}.") from None
    if not isinstance(values, dict):
        raise Error(f"The profile {path} must hold one JSON object, in braces.")
    base = values.pop("extends", None)
    if not isinstance(base, str | None):
        raise Error(f"The profile {path} must extend one name or path, not {base!r}.")
    inherited = {} if base is None else _read(_find(base, path.parent), (*extending, path))
    return _merged(inherited, {"name": path.stem, "description": ""} | values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)


def _is_group(value: object) -> bool:
    return isinstance(value, Mapping) and "value" not in value


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Overlay `changes`, group by group. `None` removes an entry."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(value.get("value"), Mapping):
            # One source for a whole group is that of each entry.
            value = {name: {**value, "value": item} for name, item in value["value"].items()}
        if value is None:
            merged.pop(key, None)
        elif _is_group(value):
            merged[key] = _merged(merged[key] if _is_group(merged.get(key)) else {}, value)
        else:
            merged[key] = value
    return merged


def _plain(value: Any, name: str, figures: list[Figure]) -> Any:
    """Replace each `{"value": 3, "published": "source"}` by its value, and list the figure."""
    if _is_group(value):
        prefix = f"{name}." if name else ""
        return {key: _plain(item, f"{prefix}{key}", figures) for key, item in value.items()}
    notes = dict(value) if isinstance(value, Mapping) else {"value": value}
    value = notes.pop("value")
    if len(notes) > 1 or not notes.keys() <= set(_BASES):
        raise Error(
            f"In a profile, {name or 'a figure'} may have one of {', '.join(_BASES)} beside its "
            f"value, but has {', '.join(notes)}."
        )
    basis, source = next(iter(notes.items()), ("assumed", ""))
    figures.append(Figure(name, value, basis, str(source)))
    return value
