"""The recorder through which torch's exporter turns ONNX Script calls into nodes."""

from typing import Any

from torch.onnx._internal.exporter import _building, _tensors


def onnx_recorder(opset: Any) -> Any:
    """Return an ONNX Script evaluator that gathers `nodes`, and the `functions` that they call."""
    return _building.OpRecorder(opset, {})  # type: ignore[abstract]


def onnx_input(opset: Any, name: str) -> Any:
    """Return an ONNX value on which Python's operators work, as ONNX Script's library expects."""
    return _tensors.SymbolicTensor(opset, name=name)
