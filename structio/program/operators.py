"""The one table of facts about operators.

A fact comes from torch's schemas and tags where they tell it, and is listed where they do not.
Sets hold overloads, so `node.target in CONVOLUTIONS` works for any node.
"""

import functools
from collections.abc import Sequence

import torch

from structio.program.graph import TensorSpec
from structio.torch_private.decompositions import SOLVERS
from structio.torch_private.dispatch import RESHAPES, is_composite
from structio.torch_private.operators import Operator, declares_view, schema_of

aten = torch.ops.aten


def overloads(names: str) -> frozenset[Operator]:
    """Look up ATen overloads, such as "add.Tensor". A bare name means the default one."""
    pairs = (f"{name}.default".split(".")[:2] for name in names.split())
    return frozenset(getattr(getattr(aten, packet), overload) for packet, overload in pairs)


def families(names: str) -> frozenset[Operator]:
    """Look up every overload of these ATen operators, except those that write to an `out`."""
    packets = (getattr(aten, name) for name in names.split())
    found = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return frozenset(op for op in found if not any(a.is_out for a in schema_of(op).arguments))


CONVOLUTIONS = families("conv1d conv2d conv3d")
TRANSPOSED_CONVOLUTIONS = families("conv_transpose1d conv_transpose2d conv_transpose3d")
ALL_CONVOLUTIONS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS
MATRIX_PRODUCTS = families("linear matmul") | overloads("mm bmm mv addmm baddbmm addbmm addmv")
#: Operations whose time goes into sums of products.
PRODUCTS = (
    ALL_CONVOLUTIONS | MATRIX_PRODUCTS | overloads("convolution scaled_dot_product_attention")
)

#: Views that keep every element in its order, that reorder dimensions, and that take a part.
RESHAPING = overloads("reshape squeeze squeeze.dim squeeze.dims unsqueeze")
PERMUTING = overloads("permute t transpose.int")
SLICING = overloads("select.int slice.Tensor")
#: Views in which no two elements share memory.
DISJOINT_VIEWS = RESHAPING | PERMUTING | SLICING
#: Operations that only select, repeat or join elements, whatever their dtype.
REARRANGING = DISJOINT_VIEWS | overloads("cat clone expand flip repeat stack")

#: These raise if they divide an integer by zero.
DIVISIONS = families("div floor_divide fmod remainder")

_UNDECLARED_VIEWS = families("unsafe_split unsafe_split_with_sizes") | {*RESHAPES}
#: These may hand back their argument, although torch has a kernel for them on the CPU.
_MAY_PASS_THROUGH = overloads("lift dequantize.self native_channel_shuffle")
#: Tensor parameters that hold positions or counts.
_POSITIONS = frozenset(
    "index indices lengths LU_pivots offsets pivots repeats sorter target_lengths".split()
)
#: Operations that refuse some values of other parameters. Composite ones are among them, since a
#: program whose sizes vary keeps those whole.
_PARTIAL = SOLVERS | families(
    """binary_cross_entropy bincount cholesky_inverse cross_entropy_loss
    fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask histc inverse
    linalg_cholesky linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv
    linalg_ldl_factor linalg_lstsq linalg_lu_factor linalg_matrix_norm linalg_matrix_power
    linalg_matrix_rank linalg_pinv linalg_solve linalg_svd linalg_svdvals linalg_tensorinv
    linalg_tensorsolve masked_scatter multi_margin_loss multilabel_margin_loss_forward nanquantile
    nll_loss2d_forward nll_loss_forward nll_loss_nd one_hot pinverse quantile"""
)


@functools.cache
def is_view(op: object) -> bool:
    """Whether `op` gives views of its first argument, where the strides allow."""
    return isinstance(op, Operator) and (declares_view(op) or op in _UNDECLARED_VIEWS)


@functools.cache
def may_alias(op: Operator) -> bool:
    """Whether a result may share memory with an argument. Any composite operation's may."""
    return is_view(op) or op in _MAY_PASS_THROUGH or is_composite(op)


@functools.cache
def validates(op: Operator) -> bool:
    """Whether `op` raises for some values of its tensors, as it does for an index out of range."""
    tensors = (a.name for a in schema_of(op).arguments if "Tensor" in str(a.type))
    return op in _PARTIAL or not _POSITIONS.isdisjoint(tensors)


def call_may_raise(op: object, args: Sequence[object], result: object) -> bool:
    """Whether a call raises for some values, so that it has to run even if nothing uses it."""
    if op in DIVISIONS and isinstance(result, TensorSpec):
        integers = not (result.dtype.is_floating_point or result.dtype.is_complex)
        return integers and not (isinstance(args[1], int) and args[1])
    return isinstance(op, Operator) and validates(op)


def einsum_labels(term: str, rank: int) -> list[str | int]:
    """Name each dimension of one term of an `einsum`. Those of an ellipsis count from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]
