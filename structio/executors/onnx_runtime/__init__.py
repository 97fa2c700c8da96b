"""The ONNX Runtime executor."""

from structio.executors.onnx_runtime.executor import OnnxRuntime

__all__ = ["OnnxRuntime"]
