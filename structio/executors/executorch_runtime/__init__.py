"""ExecuTorch, PyTorch's runtime for phones and microcontrollers, as an executor."""

from structio.executors.executorch_runtime.executor import ExecuTorch

__all__ = ["ExecuTorch"]
