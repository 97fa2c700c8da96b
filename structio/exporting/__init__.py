"""Files in the standard formats, for runtimes that have neither Python nor structio."""

from structio.exporting.exported import Exported, export

__all__ = ["Exported", "export"]
