"""Telling what an archive or an exported file holds, without loading or running it."""

from structio.inspecting.formats import summary
from structio.inspecting.text import printable

__all__ = ["printable", "summary"]
