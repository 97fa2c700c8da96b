"""Folded and packed weights follow their sources, and are made no more often than needed."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from structio.executors.host.kernels.layers import LinearWeight, PackedWeight
from tests.executors.host.helpers import needs_kernels
from tests.program.passes.tracing import Fn, spied, trained
from tests.torch_private.test_tripwire import needs_hook

pytestmark = needs_kernels


@pytest.fixture
def packs(monkeypatch):
    """The shapes of the weights packed so far."""
    shapes, dense = [], PackedWeight.dense

    def counted(weight):
        shapes.append(weight.shape)
        return dense(weight)

    monkeypatch.setattr(PackedWeight, "dense", counted)
    return shapes


def network():
    layers = nn.Conv2d(8, 8, 3), trained(nn.BatchNorm2d(8)), nn.ReLU(), nn.Conv2d(8, 2, 1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1800, 120)).eval()


def agree(compiled, model, *inputs):
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_write_to_any_tensor_of_the_model_is_picked_up(batch, packs):
    model, x = network(), torch.randn(batch, 8, 32, 32)
    compiled, _ = spied(model)
    for tensor in model.state_dict(keep_vars=True).values():
        agree(compiled, model, x)
        tensor.data.mul_(2)
        agree(compiled, model, x)
        tensor.data = tensor.data // 2 if tensor.dtype == torch.int64 else tensor.data / 3
    agree(compiled, model, x)
    assert compiled.cache_info().traces == 1


def test_only_the_written_layer_is_packed_again_and_eager_runs_cost_nothing(packs):
    model, x = network(), torch.randn(2, 8, 32, 32)
    compiled, spy = spied(model)
    for _ in range(3):
        agree(compiled, model, x)
    assert (len(packs), spy.binds) == (3, 1)
    model[1].running_var.add_(1)
    agree(compiled, model, x)
    assert packs[3:] == [(8, 8, 3, 3)]


def matrices(run):
    return [
        value
        for value in inspect.unwrap(run).__globals__.values()
        if isinstance(value, LinearWeight)
    ]


def test_signatures_share_packed_weights_and_do_not_disturb_each_other(packs):
    model = nn.Linear(500, 400)
    compiled, spy = spied(model, max_signatures=None)
    held = set()
    for rows in (64, 65, 1):
        agree(compiled, model, torch.randn(rows, 500))
        held.update(matrices(spy.run))
    assert len(held) == 1
    packs.clear()
    for rows in (64, 1, 65, 1, 64):
        agree(compiled, model, torch.randn(rows, 500))
    assert (spy.binds, packs) == (3, [])


def test_a_layer_called_at_several_sizes_is_kept_once(packs):
    model = Fn(lambda m, x: [m.layer(x[:n]) for n in range(60, 66)], layer=nn.Linear(500, 400))
    compiled, spy = spied(model)
    agree(compiled, model, torch.randn(66, 500))
    assert len(matrices(spy.run)) == 1


def test_a_weight_that_cannot_be_watched_is_compared_or_read_in_place(packs):
    model, x = network(), torch.randn(2, 8, 32, 32)
    view = model[1].running_mean.numpy()
    model[5].share_memory()
    compiled, _ = spied(model)
    agree(compiled, model, x)
    view += 1
    model[5].weight.data.neg_()
    agree(compiled, model, x)
    assert sorted(packs) == [(2, 8, 1, 1), (8, 8, 3, 3), (8, 8, 3, 3)]


@needs_hook
def test_a_state_dict_that_is_kept_stops_the_packing_of_linear_layers_until_it_goes(packs):
    model, x = network(), torch.randn(2, 8, 32, 32)
    state = model.state_dict()
    compiled, _ = spied(model)
    agree(compiled, model, x)
    assert sorted(packs) == [(2, 8, 1, 1), (8, 8, 3, 3)]
    del state
    agree(compiled, model, x)
    assert packs[2:] == [(120, 1800)]


def test_work_on_weights_waits_for_the_check_that_guards_it():
    def forward(m, x):
        return x + m.table[m.at] if (m.at < 3).all() else x - 1

    model = Fn(forward, table=torch.randn(3))
    model.register_buffer("at", torch.tensor([1]))
    compiled, _ = spied(model)
    agree(compiled, model, torch.ones(1))
    model.at.fill_(7)
    agree(compiled, model, torch.ones(1))


@needs_hook
def test_weights_from_pretrained_are_packed_and_followed(packs, tmp_path):
    config = transformers.BertConfig(
        vocab_size=9,
        hidden_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=8,
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    bert = transformers.BertModel.from_pretrained(tmp_path)
    model, ids = Fn(lambda m, ids: m.bert(ids)[0], bert=bert), torch.arange(8)[None]
    earlier = model(ids).detach()
    compiled, _ = spied(model)
    torch.testing.assert_close(compiled(ids), earlier, rtol=1e-4, atol=1e-4)
    assert packs == [(768, 256)]
    bert.encoder.layer[0].attention.self.value.weight.data.mul_(30)
    agree(compiled, model, ids)
    assert len(packs) == 2


def test_threads_share_one_run(packs):
    model, inputs = network(), torch.randn(12, 2, 8, 32, 32).unbind()
    compiled, _ = spied(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    torch.testing.assert_close(results, list(map(model, inputs)), rtol=1e-4, atol=1e-4)
