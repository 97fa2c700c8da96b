"""The default executor: torch's own kernels, where the model's tensors are."""

from structio.executors.host.executable import Host
from structio.executors.host.kernels import allocates

__all__ = ["Host", "allocates"]
