"""What weight watching assumes of torch's storages."""

import pytest
import torch

from structio.torch_private import storage as private


def test_a_dropped_lazy_copy_leaves_a_flag_that_a_write_clears_without_moving_memory():
    tensor = torch.ones(8)[2:]
    before = tensor.data_ptr()
    private.lazy_copy(tensor)
    assert private.address(tensor) == private._address(tensor) == before
    assert tensor.sum() == 6
    assert private.is_copy_on_write(tensor)
    tensor.data.add_(1)
    assert not private.is_copy_on_write(tensor)
    assert private.write_count(tensor) == 0
    assert tensor.data_ptr() == before


def test_foreign_memory_cannot_be_copied_lazily():
    for tensor in (torch.ones(8).share_memory_(), torch.frombuffer(bytearray(8), dtype=torch.int8)):
        with pytest.raises(RuntimeError):
            private.lazy_copy(tensor)


def test_numpy_pins_and_holds_a_storage():
    tensor = torch.ones(8)
    storage = tensor.untyped_storage()
    assert storage is tensor.untyped_storage()
    assert (private.holders(storage), storage.resizable()) == (1, True)
    array = tensor.numpy()
    assert (private.holders(storage), storage.resizable()) == (2, False)
    assert array.base is not tensor


@pytest.mark.skipif(not private.CAN_EXCHANGE, reason="not in this torch")
def test_views_follow_an_exchange_of_memory():
    a, b = torch.zeros(4), torch.ones(4)
    view = a[1:]
    private.exchange_memory(a.untyped_storage(), b.untyped_storage())
    assert view.all()
    assert not b.any()


def test_a_borrowed_alias_leaves_the_flag_alone():
    tensor = torch.arange(12.0).view(3, 4).t()[1:]
    private.lazy_copy(tensor)
    alias = private.borrowed(tensor)
    assert alias.data_ptr() == private.address(tensor)
    assert torch.equal(alias, tensor)
    assert private.is_copy_on_write(tensor)


def test_tensors_without_storage_are_recognised():
    assert private.has_storage(torch.ones(2))
    assert not private.has_storage(torch.ones(2).to_sparse())


def test_views_and_exports_hold_the_tensor_itself():
    tensor = torch.ones(2)
    assert not private.held_outside_python(tensor)
    view = tensor[1:]
    assert private.base_of(view) is tensor
    del view
    exported = torch.from_dlpack(tensor)
    assert private.held_outside_python(tensor)
    assert exported.data_ptr() == tensor.data_ptr()
