"""`Weights.changed` sees a write by any route, and nothing else."""

import copy
import gc
import io
import sys
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from structio.state.weights import Weights, WeightStore
from structio.torch_private.storage import CAN_EXCHANGE

needs_moving = pytest.mark.skipif(
    sys.platform != "linux" or not CAN_EXCHANGE, reason="mapped weights are compared instead"
)


def values():
    return torch.arange(4096.0).reshape(64, 64)


def from_safetensors(folder):
    safetensors.torch.save_file({"w": values()}, folder / "w.safetensors")
    return safetensors.torch.load_file(folder / "w.safetensors")["w"]


def from_torch_load(folder):
    torch.save(values(), folder / "w.pt")
    return torch.load(folder / "w.pt", mmap=True)


SOURCES = {
    "plain": lambda _: values(),
    "slice": lambda _: torch.cat([values(), values()])[64:],
    "transposed": lambda _: values().t(),
    "shared": lambda _: values().share_memory_(),
    "from_numpy": lambda _: torch.from_numpy(values().numpy().copy()),
    "safetensors": from_safetensors,
    "torch.load": from_torch_load,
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
def test_a_write_is_seen_by_every_watcher(source, write, tmp_path):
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


@pytest.mark.parametrize("source", SOURCES)
def test_a_numpy_view_taken_earlier_still_writes_to_the_weight(source, tmp_path):
    p = nn.Parameter(SOURCES[source](tmp_path))
    view = p.detach().numpy()
    weights, _ = bound(p)
    assert not weights.watchable(0)
    assert not weights.changed()
    view[0, 0] = -1
    assert p[0, 0] == -1
    assert weights.changed()


def test_a_numpy_view_that_is_gone_is_forgotten():
    p = nn.Parameter(values())
    p.detach().numpy().sum()
    state = {"p": p.detach()}
    assert Weights([p]).watchable(0)
    assert state


def test_known_aliases_are_searched_for_once_and_hide_no_new_view(monkeypatch):
    p = nn.Parameter(values())
    p.detach().numpy().sum()
    state = {"p": p.detach()}
    weights, _ = bound(p)
    with monkeypatch.context() as patch:
        patch.delattr(gc, "get_objects")
        p.data_ptr()
        assert Weights([p]).watchable(0)
    view = state.pop("p").numpy()
    assert weights.changed()
    assert not weights.watchable(0)
    assert view.any()


def test_an_array_mapped_by_numpy_keeps_its_weight(tmp_path):
    np.save(tmp_path / "w.npy", values().numpy())
    array = np.load(tmp_path / "w.npy", mmap_mode="c")
    p = nn.Parameter(torch.from_numpy(array))
    weights, _ = bound(p)
    array[0, 0] = -1
    assert p[0, 0] == -1
    assert weights.changed()


@needs_moving
@pytest.mark.parametrize("source", [from_safetensors, from_torch_load])
def test_mapped_weights_are_cheap_to_watch_and_keep_their_aliases(source, tmp_path):
    p = nn.Parameter(source(tmp_path))
    p.data[40, 0] = -3
    expected, state = p.detach().clone(), {"p": p.detach()}
    graph = nn.functional.linear(torch.ones(1, 64, requires_grad=True), p)
    weights = Weights([p])
    live = {"p": weights.live(0)}
    assert weights.watchable(0)
    assert torch.equal(weights[0], expected)
    assert not weights.changed()
    state["p"].zero_()
    assert not p.any()
    assert not live["p"].any()
    assert weights.changed()
    assert graph.grad_fn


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
