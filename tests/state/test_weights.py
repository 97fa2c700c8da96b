"""`Weights.changed` sees a write by any route, and nothing else."""

import copy
import ctypes
import gc
import io
import mmap
import sys
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from structio import Error
from structio.state import mappings
from structio.state.weights import Weights, WeightStore
from structio.torch_private import tripwire
from tests.torch_private.test_tripwire import needs_hook

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a mapped file")


@pytest.fixture(params=["as found", "with no hook"])
def each_way(request, monkeypatch):
    if request.param == "with no hook":
        monkeypatch.setattr(tripwire, "LAYOUT", None)


def values():
    """Too many to be worth comparing."""
    return torch.arange(128.0 * 128).reshape(128, 128).clone()


def from_safetensors(folder):
    safetensors.torch.save_file({"w": values()}, folder / "w.safetensors")
    return safetensors.torch.load_file(folder / "w.safetensors")["w"]


def from_torch_load(folder, mmap=True):
    torch.save(values(), folder / "w.pt")
    return torch.load(folder / "w.pt", mmap=mmap)


def from_file(folder):
    values().numpy().tofile(folder / "w.bin")
    return torch.from_file(str(folder / "w.bin"), size=128 * 128).view(128, 128)


SOURCES = {
    "plain": lambda _: values(),
    "slice": lambda _: torch.cat([values(), values()])[128:],
    "transposed": lambda _: values().t(),
    "shared": lambda _: values().share_memory_(),
    "from_numpy": lambda _: torch.from_numpy(values().numpy().copy()),
    "frombuffer": lambda _: torch.frombuffer(values().numpy(), dtype=torch.float32).view(128, -1),
    "from_dlpack": lambda _: torch.from_dlpack(values().numpy().copy()),
    "from_file": from_file,
    "safetensors": from_safetensors,
    "mapped by torch.load": from_torch_load,
    "read by torch.load": lambda folder: from_torch_load(folder, mmap=False),
    "small and shared": lambda _: torch.ones(8, 8).share_memory_(),
}


def step(p):
    p.grad = torch.ones_like(p)
    torch.optim.SGD([p], lr=1.0).step()


def load(p):
    module = nn.Module()
    module.p = p
    module.load_state_dict({"p": p.detach() + 1})


def watched_other(p):
    other = p.detach() + 1
    Weights([other])[0]
    p.data = other


WRITES = {
    "optimizer": step,
    "load_state_dict": load,
    "data": lambda p: p.data.mul_(2),
    "one element": lambda p: p.data[3, 5].neg_(),
    "out": lambda p: torch.add(p.data, 1, out=p.data),
    "foreach": lambda p: torch._foreach_add_([p.data], 1),
    "assignment": lambda p: setattr(p, "data", p.detach() + 1),
    "assignment of a watched tensor": watched_other,
    "numpy": lambda p: p.detach().numpy().fill(7),
    "dlpack": lambda p: torch.from_dlpack(p.detach().__dlpack__()).fill_(7),
    "storage": lambda p: p.untyped_storage().fill_(1),
}


def bound(*tensors, store=None):
    weights = Weights(tensors, store)
    return weights, [weights.derive("double", [i], lambda w: w * 2) for i in range(len(tensors))]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_write_is_seen_by_every_watcher(source, write, tmp_path, each_way):
    p = nn.Parameter(SOURCES[source](tmp_path))
    store = WeightStore()
    (first, _), (second, _) = bound(p, store=store), bound(p)
    assert [first.changed(), second.changed(), first.changed()] == [False] * 3
    WRITES[write](p)
    assert first.changed()
    again, [doubled] = bound(p, store=store)
    assert torch.equal(doubled, p * 2)
    assert not again.changed()
    assert second.changed()
    assert first.changed()


VIEWS = {
    "numpy": lambda p: p.detach().numpy(),
    "dlpack": lambda p: torch.from_dlpack(p.detach()),
    "dlpack of the tensor itself": lambda p: torch.from_dlpack(p.requires_grad_(False)),
    "capsule": lambda p: torch.from_dlpack(torch.utils.dlpack.to_dlpack(p)),
    "slice of the storage": lambda p: torch.empty(0).set_(
        p.untyped_storage()[:], p.storage_offset(), p.shape, p.stride()
    ),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("source", SOURCES)
def test_writes_through_a_view_that_is_kept_are_seen(source, kind, when, tmp_path, each_way):
    p = nn.Parameter(SOURCES[source](tmp_path))
    earlier = bound(p) if when == "after" else None
    view = VIEWS[kind](p)
    for value in (-1, -2):
        weights, _ = bound(p)
        assert not weights.changed()
        view[0, 0] = value
        assert p[0, 0] == value
        assert weights.changed()
    assert earlier is None or earlier[0].changed()


@needs_hook
@pytest.mark.parametrize("kind", ["numpy", "capsule"])
def test_a_weight_is_watchable_again_once_its_other_holders_have_gone(kind):
    p = nn.Parameter(values())
    view = VIEWS[kind](p)
    weights = Weights([p])
    assert not weights.watchable(0)
    weights.live(0)
    assert not weights.changed()
    del view
    assert weights.changed()
    assert Weights([p]).watchable(0)


@needs_hook
def test_aliases_made_later_cost_nothing_and_hide_no_view():
    p = nn.Parameter(values())
    weights, _ = bound(p)
    state = {"p": p.detach()}
    assert not weights.changed()
    assert Weights([p]).watchable(0)
    view = state.pop("p").numpy()
    assert weights.changed()
    assert not Weights([p]).watchable(0)
    assert view.any()


@needs_hook
def test_weights_that_are_parts_of_one_storage_are_watched():
    whole = values()
    assert Weights([whole[1:]]).watchable(0)
    parts = [nn.Parameter(part) for part in values().chunk(2)]
    weights, _ = bound(*parts)
    assert weights.watchable(0)
    parts[1].data[0, 0] = -1
    assert weights.changed()


@needs_hook
def test_a_write_that_was_under_way_while_binding_is_seen_when_it_ends():
    p = values()
    first, _ = bound(p)
    # Another thread's kernel: it takes its pointer, writes, and then counts the write.
    kernel = ctypes.c_float.from_address(p.data_ptr())
    weights, _ = bound(p)
    assert not weights.changed()
    kernel.value = -1
    torch.autograd.graph.increment_version(p)
    assert weights.changed()
    assert first.changed()


def test_a_file_that_is_mapped_for_sharing_is_not_trusted(tmp_path):
    torch.save(values(), tmp_path / "w.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        ours, theirs = (torch.load(tmp_path / "w.pt", mmap=True) for _ in range(2))
    weights, _ = bound(ours)
    theirs[0, 0] = -1
    assert weights.changed()


def test_an_array_mapped_by_numpy_keeps_its_weight(tmp_path):
    np.save(tmp_path / "w.npy", values().numpy())
    array = np.load(tmp_path / "w.npy", mmap_mode="c")
    p = nn.Parameter(torch.from_numpy(array))
    weights, _ = bound(p)
    array[0, 0] = -1
    assert p[0, 0] == -1
    assert weights.changed()


@needs_hook
@on_linux
@pytest.mark.parametrize("source", [from_safetensors, from_torch_load])
def test_mapped_weights_are_cheap_to_watch_and_stay_where_they_are(source, tmp_path):
    p = nn.Parameter(source(tmp_path))
    p.data[40, 0] = -3
    expected, address = p.detach().clone(), p.data_ptr()
    weights = Weights([p])
    live = {"p": weights.live(0)}
    assert weights.watchable(0)
    assert torch.equal(weights[0], expected)
    assert not weights.changed()
    p.data.zero_()
    assert not p.any()
    assert not live["p"].any()
    assert weights.changed()
    assert p.data_ptr() == address


@pytest.fixture
def checkpoint(tmp_path):
    """An open file of two tensors."""
    safetensors.torch.save_file({"a": values(), "b": values()}, tmp_path / "w.safetensors")
    return safetensors.safe_open(tmp_path / "w.safetensors", "pt")


@pytest.mark.parametrize("when", ["before", "after", "just for the write"])
@pytest.mark.parametrize("found", [True, False])
def test_a_write_through_a_second_tensor_of_a_file_is_seen(checkpoint, when, found):
    def second():
        rows = checkpoint.get_slice("a")[3:5]
        # No tensor that Python can see uses the storage of the latter.
        return rows if found else np.from_dlpack(rows)

    p = nn.Parameter(checkpoint.get_tensor("a"))
    kept = second() if when == "before" else None
    weights, _ = bound(p)
    kept = second() if when == "after" else kept
    for value in (-1, -2):
        weights, _ = bound(p) if weights.changed() else (weights, None)
        assert not weights.changed()
        (second() if kept is None else kept)[0, 0] = value
        assert p[3, 0] == value
        assert weights.changed()


@needs_hook
@on_linux
def test_only_the_weight_that_a_second_tensor_overlaps_costs_more_to_watch(checkpoint):
    a, b, second = map(checkpoint.get_tensor, "aba")
    weights = Weights([a, b])
    assert [weights.watchable(0), weights.watchable(1)] == [False, True]
    weights.live(0)
    weights.borrow(1)
    assert [weights.changed(), weights.changed()] == [False, False]
    del second
    assert weights.changed()
    assert Weights([a]).watchable(0)


@on_linux
@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("source", [from_safetensors, from_torch_load, from_file])
def test_writing_over_a_mapped_file_is_seen(source, renamed, tmp_path, each_way):
    p = nn.Parameter(source(tmp_path))
    [path] = tmp_path.iterdir()
    position = path.read_bytes().index(values()[5].numpy().tobytes())
    weights, _ = bound(p)
    path = path.rename(tmp_path / "other") if renamed else path
    for value in (-1, -2, -3):
        weights, _ = bound(p) if weights.changed() else (weights, None)
        assert not weights.changed()
        with path.open("r+b") as file:
            file.seek(position)
            file.write(np.float32(value).tobytes())
        assert p[5, 0] == value
        assert weights.changed()


@needs_hook
@on_linux
def test_a_mapped_file_may_be_deleted_but_not_cut_short(tmp_path):
    p = from_safetensors(tmp_path)
    (tmp_path / "w.safetensors").unlink()
    assert Weights([p]).watchable(0)
    weights, _ = bound(from_torch_load(tmp_path))
    (tmp_path / "w.pt").write_bytes(b"")
    with pytest.raises(Error, match=r"w\.pt, which has since been cut short"):
        weights.changed()


def test_a_mapping_whose_file_cannot_be_named_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "_path_at", lambda address: "")
    assert not Weights([from_safetensors(tmp_path)]).watchable(0)


@needs_hook
def test_inference_tensors_are_watched():
    with torch.inference_mode():
        tensor = values()
    weights, [doubled] = bound(tensor)
    assert weights.watchable(0)
    assert not doubled.is_inference()
    assert not weights.changed()
    with torch.inference_mode():
        tensor.add_(1)
    assert weights.changed()


def test_moving_to_shared_memory_is_seen():
    p = nn.Parameter(values())
    weights, _ = bound(p)
    p.share_memory_()
    assert weights.changed()
    assert not Weights([p]).watchable(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
def test_compared_weights_are_compared_by_bits(dtype):
    tensor = torch.tensor([torch.nan, 0.0], dtype=dtype).share_memory_()
    weights, _ = bound(tensor)
    assert not weights.changed()
    tensor[1] = -0.0
    assert weights.changed()


def test_empty_and_scalar_weights():
    weights, _ = bound(torch.empty(0, 3), torch.tensor(True), torch.empty(0).share_memory_())
    assert not weights.changed()


def test_running_or_copying_the_model_changes_nothing():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Linear(30, 4)).eval()
    weights, _ = bound(*model.parameters(), *model.buffers())
    model(torch.ones(4, 8, 32, 32)).sum().backward()
    copy.deepcopy(model)
    assert not weights.changed()


@needs_hook
def test_a_reader_that_takes_a_writable_pointer_costs_one_more_bind_at_most():
    p = nn.Parameter(values())
    first, _ = bound(p)
    torch.save(p, io.BytesIO())
    weights = bound(p)[0] if first.changed() else first
    for _ in range(3):
        torch.save(p, io.BytesIO())
        assert not weights.changed()
    p.data[0, 0] = 5
    assert weights.changed()


def test_an_executor_may_do_anything_with_what_it_reads():
    p = nn.Parameter(values())
    weights = Weights([p])
    weights[0].numpy().fill(0)
    assert torch.equal(p, values())
    assert not weights.changed()


@pytest.mark.parametrize("read", [Weights.__getitem__, Weights.borrow, Weights.live])
def test_a_read_has_the_strides_and_values_of_the_weight(read):
    x = torch.randn(4, 6, dtype=torch.complex64)
    tensors = [x.t(), x[1:, ::2], x[1].expand(3, 6), x.conj(), x.conj().imag, x[0, 0], x[:0]]
    for index, tensor in enumerate(tensors):
        got = read(Weights(tensors), index)
        torch.testing.assert_close(got, tensor, check_stride=True)


def test_live_weights_follow_writes_and_report_only_assignment():
    p = nn.Parameter(values())
    weights = Weights([p])
    live = weights.live(0)
    p.data.zero_()
    assert not weights.changed()
    assert not live.any()
    assert not live.requires_grad
    p.data = values()
    assert weights.changed()


def test_only_what_depends_on_a_written_weight_is_made_again():
    store, tensors = WeightStore(), (values(), values())
    weights, before = bound(*tensors, store=store)
    tensors[0].add_(1)
    _, after = bound(*tensors, store=store)
    assert weights.changed()
    assert after[0] is not before[0]
    assert after[1] is before[1]


def test_derived_values_go_with_their_last_user():
    store, p = WeightStore(), values()
    weights, [doubled] = bound(p, store=store)
    reference = weakref.ref(doubled)
    del weights, doubled
    gc.collect()
    assert reference() is None
