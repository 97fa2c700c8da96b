"""Copy-on-write storages, and who else holds one."""

# torch has no type stubs for most of these.
# mypy: disable-error-code="attr-defined, no-any-return"

from collections.abc import Callable

import torch

#: True from `lazy_copy` until something asks the tensor's storage for a writable pointer.
is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor

#: Whether `exchange_memory` exists in this torch.
CAN_EXCHANGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def _address(tensor: torch.Tensor) -> int:
    return storage_address(tensor) + tensor.storage_offset() * tensor.element_size()  # type: ignore[return-value]


#: The address of the first element. Unlike `data_ptr`, asking does not count as a write.
address: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _address)


def storage_address(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor)


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that shares memory until either side is written.

    Raises `RuntimeError` for memory that torch did not allocate.
    """
    return torch._lazy_clone(tensor.detach())


def write_count(tensor: torch.Tensor) -> int:
    """How many writes autograd has seen. It misses those through `.data` or a pointer."""
    return 0 if tensor.is_inference() else tensor._version


def holders(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage."""
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count - 1


def held_outside_python(tensor: torch.Tensor) -> bool:
    """Whether C++ holds this very tensor: a view does, and a DLPack export."""
    return tensor._use_count() > 1


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view was made from, and keeps alive."""
    return tensor._base


def exchange_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Give each storage the other's memory. Every tensor that uses one follows."""
    a._swap_data_ptr_(b)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """Alias a tensor, for a kernel that only reads it but asks for a writable pointer.

    The alias is good until the tensor's memory is moved, as `share_memory_` moves it.
    """
    storage = torch._C._construct_storage_from_data_pointer(
        storage_address(tensor), tensor.device, tensor.untyped_storage().nbytes()
    )
    alias = tensor.new_empty(0).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    vars(alias)["lender"] = tensor
    return alias


def has_storage(tensor: torch.Tensor) -> bool:
    """False for sparse, oneDNN and `vmap` tensors, whose `untyped_storage` raises."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
