"""What weight watching assumes of torch's storages."""

import gc
import weakref

import pytest
import torch

from structio.torch_private import storage as private
from structio.torch_private import tripwire
from structio.torch_private.tripwire import Tripwire


@pytest.fixture(params=["as found", "copy-on-write"])
def wired(request, monkeypatch):
    """A tensor and its tripwire, which is set. Also as on a torch whose storages have no hook."""
    if request.param == "copy-on-write":
        monkeypatch.setattr(tripwire, "_LAYOUT", tripwire._LAYOUT._replace(hook=None))
    tensor = torch.arange(12.0).view(3, 4).t()[1:]
    wire = Tripwire(tensor.untyped_storage())
    assert wire.can_be_set()
    assert not wire.is_set()
    wire.set(tensor)
    return tensor, wire


def test_reads_leave_the_flag_and_a_write_clears_it_without_moving_memory(wired):
    tensor, wire = wired
    before, state = private.address(tensor), bytearray(wire.state)
    assert private._address(tensor) == before
    assert tensor.sum() == 54
    assert wire.is_set()
    assert state == wire.state
    tensor.data.add_(1)
    assert not wire.is_set()
    assert state != wire.state
    assert private.write_count(tensor) == 0
    assert tensor.data_ptr() == before


def test_a_borrowed_alias_leaves_the_flag_alone_and_is_no_holder(wired):
    tensor, wire = wired
    alias = private.borrowed(tensor)
    assert alias.data_ptr() == private.address(tensor)
    assert torch.equal(alias, tensor)
    assert wire.is_set()
    assert not private.has_other_holders(tensor.untyped_storage(), [tensor])


def test_a_view_of_a_borrowed_alias_keeps_the_memory_alive():
    tensor = torch.ones(4)
    storage, view = weakref.ref(tensor.untyped_storage()), private.borrowed(tensor).detach()
    del tensor
    gc.collect()
    assert storage() is not None
    del view
    assert storage() is None


def test_dropping_a_tripwire_leaves_the_storage_as_it_was():
    tensor = torch.ones(8)
    wire = Tripwire(tensor.untyped_storage())
    state, before = wire.state, bytearray(wire.state)
    wire.set(tensor)
    assert before != state
    del wire
    assert before == state


def test_foreign_memory_takes_no_flag():
    shared = torch.ones(8).share_memory_().untyped_storage()
    buffer = torch.frombuffer(bytearray(8), dtype=torch.int8).untyped_storage()
    lazy = torch._lazy_clone(torch.ones(8)).untyped_storage()
    for storage in (shared, shared[4:], buffer, buffer[4:], lazy):
        assert not Tripwire(storage).can_be_set()


def test_storages_of_an_unknown_layout_take_no_flag(monkeypatch):
    monkeypatch.setattr(tripwire, "_LAYOUT", None)
    assert not Tripwire(torch.ones(8).untyped_storage()).can_be_set()


@pytest.mark.parametrize("export", [torch.Tensor.numpy, torch.from_dlpack])
def test_an_export_is_a_holder(export):
    tensor = torch.ones(8)
    storage = tensor.untyped_storage()
    exported = export(tensor)
    assert private.has_other_holders(storage, [tensor])
    del exported
    assert not private.has_other_holders(storage, [tensor])
