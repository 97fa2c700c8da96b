"""Hand a program to a tool chain that knows nothing of structio."""

from structio.executors.portable.alarms import Alarmed, with_alarms
from structio.executors.portable.torch_export import identifiers, to_exported_program

__all__ = ["Alarmed", "identifiers", "to_exported_program", "with_alarms"]
