"""Facts about tensors that the public API gives slowly or not at all."""

from collections.abc import Callable

import torch

from structio.torch_private.names import fallback, find, private
from structio.torch_private.storage import storage_address

_C = private(torch._C)

#: The identity of a tensor's storage.
storage_id: Callable[[torch.Tensor], int] = fallback(
    _C._storage_address, lambda tensor: int(find(tensor.untyped_storage(), "_cdata"))
)


def address(tensor: torch.Tensor) -> int:
    """Return `data_ptr()`, without the write access that ends copy-on-write."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def with_lazy_signs(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    """Mark a tensor as a conjugate or negative view of its memory, and return it."""
    _C._set_conj(tensor, conjugate)
    _C._set_neg(tensor, negative)
    return tensor


def generator_id(generator: torch.Generator) -> int:
    """Identify a generator, for which the dispatcher makes a new Python object each time."""
    return int(find(generator, "_cdata"))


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
