"""Tools for testing models on executors, and executors themselves."""

from structio.testing.comparison import Deviation, OutputComparison
from structio.testing.conformance import CONFORMANCE_CASES, check_executor
from structio.testing.divergence import Divergence
from structio.testing.tester import Tester

__all__ = [
    "CONFORMANCE_CASES",
    "Deviation",
    "Divergence",
    "OutputComparison",
    "Tester",
    "check_executor",
]
