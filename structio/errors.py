"""The exceptions that structio raises."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optree import PyTreeAccessor


class Error(Exception):
    """Base of every error that structio raises."""

    __module__ = "structio"


@dataclass(frozen=True)
class Mismatch:
    """One difference between a call and a compiled signature."""

    path: str
    expected: object
    actual: object
    message: str
    #: Takes the value at `path` out of a dict of the arguments by name.
    accessor: "PyTreeAccessor | None" = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.message


class SignatureError(Error):
    """The arguments cannot be taken, or differ from those compiled for."""

    __module__ = "structio"

    def __init__(self, message: str, mismatches: Sequence[Mismatch] = ()) -> None:
        super().__init__(message)
        self.mismatches = list(mismatches)


class TraceError(Error):
    """The model does something that a program cannot reproduce."""

    __module__ = "structio"


class DeviceError(Error):
    """An executor cannot compile or run a program."""

    __module__ = "structio"


class ArchiveError(Error):
    """A model cannot be saved, or a file cannot be loaded."""

    __module__ = "structio"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or nothing."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(
            f"{error.name} is not installed. It comes with structio's {extra!r} extra: "
            f'run `pip install ".[{extra}]"` in your clone of structio.'
        ) from error
