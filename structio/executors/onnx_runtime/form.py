"""What a translation depends on, besides the program."""

from typing import NamedTuple

import torch

from structio.ops import quantized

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
    quantized.max_pool2d,
)
#: The fast AVX2 kernel adds two products in 16 bits, which larger weights can overflow.
INT8_WEIGHT_LIMIT = 64
#: The name of the output that asks for the careful form.
SUSPECT = "suspect"


class Form(NamedTuple):
    #: Weights that are fed to each run, because changes to them cannot be watched cheaply.
    live: tuple[int, ...] = ()
    #: The int8 weights that are within `INT8_WEIGHT_LIMIT`.
    narrow: tuple[int, ...] = ()
    #: Whether the provider computes in float16.
    native_half: bool = False
    #: A few fast kernels lose NaN or infinity. The usual form only reports that it met one, and
    #: the careful form, which is built when that first happens, then gives eager's answer.
    careful: bool = False
