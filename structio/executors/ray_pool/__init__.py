"""The Ray executor: each replica is an actor that runs another executor."""

from structio.executors.ray_pool.executor import Ray

__all__ = ["Ray"]
