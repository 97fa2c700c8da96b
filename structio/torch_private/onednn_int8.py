"""oneDNN's 8-bit kernels, which take uint8 activations and int8 weights.

All scales but the per-channel one are passed as 1, so the kernels work in steps of the result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from structio.torch_private.onednn import Geometry

_onednn: Any = torch.ops.onednn


class Convolution:
    """`conv2d(x - x_zero, weight) * scale`, packed for images of about this `shape`.

    The result is float32. With `requantize` given as `(bias, (zero, low, high))`, it is
    `clamp(round(that + bias + zero), low, high)` in uint8.
    """

    def __init__(
        self,
        weight: Tensor,
        scale: Tensor,
        shape: Sequence[int],
        geometry: Geometry = Geometry(),  # noqa: B008
        x_zero: int = 0,
        requantize: tuple[Tensor, Sequence[int]] | None = None,
    ) -> None:
        window = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
        packed = _onednn.qconv_prepack(weight.contiguous(), scale, 1.0, x_zero, *window, shape)
        weight_zero = scale.new_zeros(len(scale), dtype=torch.int64)
        bias, (zero, low, high) = requantize or (None, (0, 0, 255))
        clamp = ("none", []) if (low, high) == (0, 255) else ("hardtanh", [low, high])
        # The kernel is a tenth quicker with the result's zero point in the bias.
        layer = (packed, scale, weight_zero, None if bias is None else bias + zero, *window)
        dtype = None if requantize else torch.float32
        self._arguments = (1.0, x_zero, *layer, 1.0, 0, dtype, *clamp, "")

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = _onednn.qconv_pointwise.default(x, *self._arguments)
        return result


class Linear:
    """`linear(x, weight) * scale` in float32, for a matrix of any number of rows."""

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        packed = _onednn.qlinear_prepack(weight.contiguous(), None)
        weight_zero = scale.new_zeros(len(scale), dtype=torch.int64)
        result = 1.0, 0, torch.float32, "none", (), ""
        self._arguments = 1.0, 0, packed, scale, weight_zero, None, *result

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = _onednn.qlinear_pointwise.default(x, *self._arguments)
        return result


def int8_max_pool2d(x: Tensor, *window: object) -> Tensor:
    """Pool a uint8 image."""
    result: Tensor = torch.ops.quantized.max_pool2d.default(
        x.contiguous(memory_format=torch.channels_last), *window
    )
    return result


def available() -> bool:
    capability = torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkldnn.is_available() and capability in ("AVX2", "AVX512")


@functools.cache
def saturates() -> bool:
    """Whether pairs of products are added in 16 bits, as on processors without VNNI."""
    x = torch.full((1, 16, 4, 4), 255, dtype=torch.uint8, device="cpu")
    weight = x.new_full((16, 16, 1, 1), 127, dtype=torch.int8)
    scale = x.new_full((16,), 1 / (255 * 16), dtype=torch.float32)
    convolve = Convolution(weight, scale, x.shape)
    return bool((convolve(x).round() != 127).any())
