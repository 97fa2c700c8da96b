"""The oneDNN kernels that ship inside torch, which take weights packed in advance."""

import functools
import hashlib
from collections.abc import Callable, Sequence

import torch

from structio.torch_private.bindings import boxed_binding
from structio.torch_private.operators import Operator

#: The part of a memory descriptor that gives sizes, strides and blocks.
_DESCRIPTOR_BYTES = 616


def is_available() -> bool:
    """Whether this is an x86 build with oneDNN, and the user has left it on."""
    vectors = torch.backends.cpu.get_cpu_capability()
    return bool(
        torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and vectors.startswith("AVX")
    )


@functools.cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for products of this sixteen-bit type."""
    ops = torch.ops.mkldnn
    test = (
        ops._is_mkldnn_bf16_supported if dtype == torch.bfloat16 else ops._is_mkldnn_fp16_supported
    )
    return bool(test())


@functools.cache
def convolution() -> Callable[..., torch.Tensor]:
    """`(x, weight, bias, padding, stride, dilation, groups, activation, scalars, algorithm)`.

    With a packed weight, the result is channels-last.
    """
    return boxed_binding(torch.ops.mkldnn._convolution_pointwise.default)


def linear() -> Operator:
    """`(x, weight, bias, activation, scalars, algorithm)`. The weight need not be packed."""
    op: Operator = torch.ops.mkldnn._linear_pointwise.default
    return op


def pack_convolution(
    weight: torch.Tensor,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_shape: Sequence[int],
) -> torch.Tensor:
    """Return `weight` in the layout that the kernel for this problem reads."""
    # With groups, it misreads some channels-last weights that have a size of one.
    dense = weight.contiguous().view(-1).view(weight.shape)
    packed: torch.Tensor = torch.ops.mkldnn._reorder_convolution_weight(
        dense, padding, stride, dilation, groups, input_shape
    )
    return packed


def layout_of(packed: torch.Tensor) -> bytes:
    """Return a value that is equal for packed weights of one shape and layout."""
    descriptor = torch.ops.mkldnn._get_mkldnn_serialized_md(packed)
    # It is a C struct of 8-byte fields. The upper half of those that hold an int is not initialised.
    halves = descriptor[:_DESCRIPTOR_BYTES].view(-1, 8)[:, :4]
    return hashlib.sha256(bytes(halves.flatten().tolist())).digest()
