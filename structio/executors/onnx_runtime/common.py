"""What the executor and the translator share. A start from a warm cache imports only this."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import fx

from structio.errors import DeviceError
from structio.ops import per_row, quantized
from structio.program import origin_of

#: ONNX's `TensorProto.DataType` for each dtype that ONNX Runtime computes with.
ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint32: 12,
    torch.uint64: 13,
    torch.bfloat16: 16,
}
#: The quantized operations that have kernels. The others are decomposed.
INT8_KERNELS = (
    quantized.quantize,
    quantized.dequantize,
    quantized.conv2d,
    quantized.linear,
    quantized.add,
    quantized.mul,
    quantized.mean,
    quantized.max_pool2d,
    quantized.lookup,
    per_row.linear,
)
#: The fast AVX2 kernel adds two products in 16 bits, which larger weights can overflow.
INT8_WEIGHT_LIMIT = 64
#: The name of the output that asks for the run to be repeated on the careful translation.
RETRY = "retry"
#: The name of the output that says that the translation does not hold for the sizes of this run.
INVALID = "invalid"
#: The nodes and values that translate an operation have names that start with this, filled in with
#: the operation's position. The profiler finds source lines by it.
MARK = "op{}_"


class TranslationOptions(NamedTuple):
    """What a translation depends on, besides the program."""

    #: Weights that are fed to each run, because changes to them cannot be watched cheaply.
    live: tuple[int, ...] = ()
    #: The int8 weights that are within `INT8_WEIGHT_LIMIT`.
    narrow: tuple[int, ...] = ()
    #: Whether the provider computes in float16.
    native_half: bool = False
    #: A few fast kernels lose NaN or infinity. The usual translation uses them, and sets `RETRY`
    #: if it meets such a value. The careful one is slower, and always gives eager's answer.
    careful: bool = False
    #: Whether the runtime's kernels for whole norms, rotations and attention can be trusted.
    fused: bool = False
    #: The kernels of convolutions for which `fits_any_float` holds, so that no run need test them.
    finite: tuple[int, ...] = ()
    #: Sizes that vary, by name, with the one value of each that the translation is for.
    sizes: tuple[tuple[str, int], ...] = ()
    #: Whether the model is for a file, which can leave nothing to torch or to another session.
    standalone: bool = False


class Translation(NamedTuple):
    #: The names of the weights that the model expects to be given when it is opened.
    weights: tuple[str, ...]
    model: bytes

    def to_bytes(self) -> bytes:
        return " ".join(self.weights).encode() + b"\n" + self.model

    @classmethod
    def from_bytes(cls, data: bytes) -> "Translation":
        names, _, model = data.partition(b"\n")
        return cls(tuple(names.decode().split()), model)


def cannot_run(node: fx.Node, reason: Exception) -> DeviceError:
    name = "::".join(str(node.target).split(".")[:2])
    return DeviceError(
        f"ONNX Runtime cannot run {node.target} at {origin_of(node)}: {str(reason).rstrip('.')}.\n"
        f"To have torch run it, list it as in OnnxRuntime(host_operations=[{name!r}])."
    )


def fits_any_float(weight: torch.Tensor) -> bool:
    """Whether a tensor holds floats that stay finite in each dtype that they may be cast to."""
    if not weight.is_floating_point() or weight.itemsize < 2 or not weight.numel():
        return False
    return all(abs(end) <= torch.finfo(torch.float16).max for end in weight.aminmax())


def narrow_weights(weights: Sequence[torch.Tensor], live: Container[int] = ()) -> tuple[int, ...]:
    """Return the positions of the int8 weights that stay within `INT8_WEIGHT_LIMIT`."""
    fixed = ((i, w) for i, w in enumerate(weights) if w.dtype is torch.int8 and i not in live)
    limit = INT8_WEIGHT_LIMIT
    return tuple(i for i, w in fixed if not ((w > limit) | (w < -limit)).any())
