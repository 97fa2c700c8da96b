"""The cheapest function for each of torch's operators, and what is known about its result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from structio.program import CHECKS, spec_of
from structio.program.graph import dense_strides
from structio.program.operators import is_view, may_alias, overloads
from structio.program.passes.editing import arguments_of, aten, is_tensor, operand_of, shape_of
from structio.program.passes.views import SCATTERS
from structio.program.sizes import PLAIN_FUNCTIONS
from structio.torch_private import bindings
from structio.torch_private.operators import Operator

F = TypeVar("F", bound=Callable[..., Any])

#: A function, with its positional and keyword arguments.
KernelCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


#: Pointwise operations that have an in-place form, whose name ends in an underscore.
POINTWISE = overloads("""
    abs add.Tensor addcmul clamp clamp_max clamp_min cos div.Tensor elu erf exp gelu hardsigmoid
    hardswish hardtanh leaky_relu log masked_fill.Scalar mish mul.Tensor neg pow.Tensor_Scalar
    reciprocal relu rsqrt sigmoid silu sin sqrt sub.Tensor tanh
""")
#: Other operations that have an in-place form.
UPDATES = overloads("""
    index_add index_copy scatter.src scatter.value scatter_add
""")
#: Operations whose Python binding takes the schema's arguments, at half the cost of `torch.ops`.
#: All of them work on any layout, and return either a view or memory of their own.
DIRECT = (
    POINTWISE
    | UPDATES
    | overloads("""
        adaptive_avg_pool2d addmm all amax any argmax avg_pool2d baddbmm bitwise_and.Tensor
        bitwise_not bitwise_or.Tensor bmm cat clone conv1d conv2d conv3d cumsum embedding eq.Scalar
        eq.Tensor expand flip gather ge.Scalar ge.Tensor group_norm gt.Scalar gt.Tensor index_select
        layer_norm le.Scalar le.Tensor linear log_softmax.int lt.Scalar lt.Tensor matmul max_pool2d
        maximum mean mean.dim minimum mm ne.Scalar ne.Tensor permute reshape rms_norm roll
        scaled_dot_product_attention select.int softmax.int
        squeeze.dim stack sum sum.dim_IntList t topk transpose.int unsqueeze where.self
    """)
)
#: torch runs each of these as many small operations.
RECURRENT = overloads("gru.input gru_cell lstm.input lstm_cell rnn_relu_cell rnn_tanh_cell")
#: These also work on any layout and return a view or their own memory, but have no such binding.
BOXED = bindings.CAST, *RECURRENT, *overloads("""
    batch_norm constant_pad_nd conv1d.padding conv2d.padding conv3d.padding conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input copy index.Tensor index_put native_layer_norm pad
    prelu select_scatter slice.Tensor slice_scatter squeeze squeeze.dims upsample_bicubic2d.vec
    upsample_bilinear2d.vec upsample_nearest2d.vec
""")  # fmt: skip
#: The operations that are known to work on any layout.
ANY_LAYOUT = DIRECT.union(BOXED)

_ARITHMETIC = overloads("add.Tensor sub.Tensor mul.Tensor div.Tensor")

#: These methods take less than half the time of `aten._to_copy`, but do not copy in vain.
CASTS = {torch.float32: Tensor.float, torch.bfloat16: Tensor.bfloat16, torch.float16: Tensor.half}

#: Up to this many values, GELU is quicker without oneDNN.
_FEW_VALUES = 1024

_allocating: set[object] = set()


def allocates(kernel: F) -> F:
    """Declare that a function returns tensors which nothing else uses, and keeps no argument."""
    _allocating.add(kernel)
    return kernel


def returns_own_memory(node: fx.Node) -> bool:
    op = node.target
    if op in _allocating or not isinstance(op, Operator):
        return op in _allocating
    if op in ANY_LAYOUT:
        return not is_view(op)
    return op.namespace in ("aten", "structio", "mkldnn") and not may_alias(op)


@functools.cache
def _binding(op: Operator, suffix: str = "") -> Callable[..., Any]:
    if op in DIRECT:
        return bindings.generated_binding(op.overloadpacket.__name__ + suffix)
    return CHECKS.get(op) or bindings.boxed_binding(op)


def _filled(like: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Do what `aten.copy` does, without first cloning all of the storage that `like` views."""
    return torch.empty_like(like).copy_(source, non_blocking)


def _rows_at(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Do what `aten.index` does with one vector of positions, several times as fast."""
    if x.is_contiguous():
        try:
            return x.index_select(0, indices[0])
        except (IndexError, RuntimeError):
            pass  # It refuses negative positions.
    return x[indices[0]]


def _takes_rows(node: fx.Node) -> bool:
    x, (first, *others) = arguments_of(node).values()
    if others or first is None or not spec_of(x).device.type == spec_of(first).device.type == "cpu":
        return False
    return len(shape_of(first)) == 1 and spec_of(first).dtype in (torch.int64, torch.int32)


def _with_wrapped_number(node: fx.Node) -> KernelCall | None:
    """Wrap a Python number in advance, which torch would otherwise do, and cast, on every call."""
    x, number = node.args[:2]
    if not is_tensor(x) or type(number) not in (int, float):
        return None
    spec = spec_of(node)
    wide = spec.dtype in (torch.float32, torch.float64, torch.int64)
    if not wide or spec.dtype != spec_of(x).dtype or spec.device.type != "cpu":
        return None
    if type(number) is int and abs(number) >= 1 << 63:
        return None
    exact = torch.int64 if type(number) is int else torch.float64
    with torch.inference_mode(False):
        wrapped = torch.tensor(number, dtype=exact, device="cpu").to(spec.dtype)
    assert isinstance(node.target, Operator)
    return _binding(node.target), (x, wrapped), dict(node.kwargs)


def call_for(node: fx.Node) -> KernelCall:
    """Return the cheapest call that computes a node."""
    assert callable(node.target)
    target = PLAIN_FUNCTIONS.get(node.target, node.target)
    if target is aten.copy.default:
        return _filled, node.args, {}
    if target is aten.index.Tensor and _takes_rows(node):
        return _rows_at, node.args, {}
    if target is bindings.CAST and node.kwargs.keys() == {"dtype"}:
        dtype = spec_of(node).dtype
        if dtype in CASTS and dtype != spec_of(operand_of(node)).dtype:
            return CASTS[dtype], node.args, {}
    if target in _ARITHMETIC and (call := _with_wrapped_number(node)):
        return call
    if not isinstance(target, Operator):
        return target, node.args, dict(node.kwargs)
    # A method cannot be called on a number, which ATen takes in place of a tensor.
    direct = (
        target in CHECKS
        or not node.args
        or is_tensor(node.args[0])
        or isinstance(node.args[0], list | tuple)
    )
    function = _binding(target) if direct else bindings.boxed_binding(target)
    return function, node.args, dict(node.kwargs)


def _scatter_into(view: Operator) -> Callable[..., Tensor]:
    def scatter(base: Tensor, source: Tensor, *window: object) -> Tensor:
        view(base, *window).copy_(source)
        return base

    return scatter


_gelu_ = _binding(aten.gelu.default, "_")


def _gelu_in_place(x: Tensor, approximate: str = "none") -> Tensor:
    """Apply GELU, to a few values through a view that is not contiguous.

    torch hands a contiguous tensor to oneDNN, whose fixed cost a few values do not earn back.
    """
    count = x.numel()
    few = count <= _FEW_VALUES and count % 2 == 0 and x.is_contiguous()
    _gelu_(x.as_strided((2, count // 2), (1, 2)) if few else x, approximate=approximate)
    return x


#: For each operation that has one, a function that gives the same result in its first argument.
IN_PLACE: dict[object, Callable[..., Any]] = {
    **{op: _binding(op, "_") for op in POINTWISE | UPDATES},
    **{op: _scatter_into(view) for op, view in SCATTERS.items()},
    aten.gelu.default: _gelu_in_place,
    aten.copy.default: Tensor.copy_,
    aten.index_put.default: bindings.boxed_binding(aten.index_put_.default),
}

#: The activations that oneDNN can fuse into a layer, with their names.
ACTIVATIONS: dict[object, str] = {
    op: op.overloadpacket.__name__
    for op in overloads("gelu hardswish hardtanh leaky_relu relu sigmoid silu tanh")
}
_ACTIVATE = {name: IN_PLACE[op] for op, name in ACTIVATIONS.items()}
_ACTIVATE["gelu_tanh"] = functools.partial(_gelu_in_place, approximate="tanh")


def activate(x: Tensor, name: str, scalars: tuple[float, ...]) -> Tensor:
    """Apply an `Activation` as a step of its own, in place."""
    return x if name == "none" else _ACTIVATE[name](x, *scalars)


def with_strides(x: Tensor, strides: tuple[int, ...], aligned: bool, varying: bool) -> Tensor:
    """Return `x`, or a copy of it, with these strides. If asked, its start is `aligned` too.

    If the sizes are `varying`, the strides give only the order of the dimensions.
    """
    if varying:
        order = sorted(range(x.dim()), key=lambda dim: -strides[dim])
        dense = dense_strides([x.size(dim) for dim in order])
        strides = tuple(dense[order.index(dim)] for dim in range(x.dim()))
    if x.stride() == strides and not (aligned and x.storage_offset() % 16):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def trimmed(x: Tensor) -> Tensor:
    """Return a contiguous tensor whose storage holds nothing else."""
    if x.untyped_storage().nbytes() == x.nbytes:
        return x.contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def written_input(value: Tensor, target: Tensor) -> Tensor:
    """Return the input that a value was computed in, or a copy if it is another view of it."""
    if value is target or value.is_set_to(target):
        return target
    return value.clone(memory_format=torch.contiguous_format)
