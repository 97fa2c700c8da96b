"""Facts about tensors that the public API gives slowly or not at all."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

_C: Any = torch._C
_guards: Any = _C._dynamo.guards

#: The identity of a tensor's storage.
storage_id: Callable[[torch.Tensor], int] = _C._storage_address


def address(tensor: torch.Tensor) -> int:
    """Return `data_ptr()`, without the write access that ends copy-on-write."""
    start: int = _C._data_address(tensor)
    return start + int(tensor.storage_offset()) * tensor.element_size()


def version(tensor: torch.Tensor) -> int:
    """Count the writes to a tensor that torch has seen. It counts none in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def with_lazy_signs(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    """Mark a tensor as a conjugate or negative view of its memory, and return it."""
    _C._set_conj(tensor, conjugate)
    _C._set_neg(tensor, negative)
    return tensor


def generator_id(generator: Any) -> int:
    """Identify a generator, for which the dispatcher makes a new Python object each time."""
    identity: int = generator._cdata
    return identity


def unsupported_tensor(tensor: torch.Tensor) -> str | None:
    """Say what sets a tensor apart from a plain, strided one."""
    cls = type(tensor)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(tensor):
            return "not initialised yet (call a lazy module once before wrapping it)"
        plain = cls.__torch_function__ is _C._disabled_torch_function_impl
        if not plain or cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl:
            return f"a {cls.__qualname__}, a subclass of Tensor with its own behaviour"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout is not torch.strided:
        return f"a tensor with layout {tensor.layout} (use its to_dense())"
    if tensor.is_quantized:
        return "a quantized tensor"
    if not _C._has_storage(tensor):
        return "a tensor inside vmap or grad"
    return None


def tensor_guard(
    tensors: Sequence[torch.Tensor], varying: Sequence[Collection[int]] = ()
) -> Callable[..., bool]:
    """Return a check that its arguments are distinct tensors just like these.

    It compares class, dtype, shape, strides, device and `requires_grad`, and the thread's
    autocast, inference mode and dispatch mode with what they are now. Of a tensor with `varying`
    dimensions, it leaves out those sizes and every stride.
    """
    sizes = strides = None
    if any(varying):
        pairs = list(zip(tensors, varying, strict=True))
        sizes = [[None if d in dims else n for d, n in enumerate(t.shape)] for t, dims in pairs]
        strides = [[None if dims else step for step in t.stride()] for t, dims in pairs]
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check
