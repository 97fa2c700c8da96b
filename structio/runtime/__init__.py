"""The wrapper, and its cache of variants."""

from structio.executors.registry import SHIPPED

# It chooses between executors by watching a wrapper's calls, so it cannot be one of them.
SHIPPED["auto"] = "structio.runtime.auto.executor:Auto"
