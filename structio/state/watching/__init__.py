"""Notice that a tensor's values have changed, whatever the route of the write."""

from structio.state.watching.marks import LOCK, Mark, Watch, mark
from structio.state.watching.survey import Survey

__all__ = ["LOCK", "Mark", "Survey", "Watch", "mark"]
