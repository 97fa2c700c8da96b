"""The calls that a search makes up reach no kernel that would crash for them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones, randn, tensor, zeros
from torchvision import ops

import structio
from tests.exporting.runners import open_file
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE, LSTM = randn(10, 3), nn.LSTM(4, 3)
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def bags(mode, closed=False):
    def model(words, offsets):
        return F.embedding_bag(words, TABLE, offsets, mode=mode, include_last_offset=closed)

    def call(n):
        return torch.randint(10, (3 * n,)), torch.arange(n + closed) * 3

    return model, call


def regions(pool):
    def call(n):
        return randn(n, 4, 8, 8), tensor([[image, 0.5, 1, 6, 7] for image in range(n)])

    return (lambda x, boxes: pool(x, boxes, 2)), call


def recurrent(x, h, c):
    return torch.lstm(x, (h, c), LSTM.all_weights[0], True, 1, 0.0, False, False, False)[0]


#: A model, and a function that gives its arguments for a size.
IN_ONNX = {
    **{f"{mode} bags": bags(mode) for mode in ("sum", "mean", "max")},
    **{f"closed {mode} bags": bags(mode, closed=True) for mode in ("sum", "max")},
    "roi_pool": regions(ops.roi_pool),
    "roi_align": regions(ops.roi_align),
    "bucketize": (lambda x, y: torch.bucketize(x, y), lambda n: (randn(9), randn(n).sort()[0])),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        lambda n: (randn(2, 2, 4, 8), randn(2, 2, n, 8), randn(2, 2, n, 8)),
    ),
}
CASES = IN_ONNX | {
    "ps_roi_align": regions(ops.ps_roi_align),
    "batch_norm": (
        lambda x, mean, var: F.batch_norm(x, mean, var, training=True),
        lambda n: (randn(n, 4, 5), zeros(4), ones(4)),
    ),
    "instance_norm": (
        lambda x, mean, var: F.instance_norm(x, mean, var),
        lambda n: (randn(3, 4, n + 2), zeros(4), ones(4)),
    ),
    "flash attention": (
        lambda q, k, v, mask: FLASH(q, k, v, attn_mask=mask)[0],
        lambda n: (randn(2, 4, 4, 8), randn(2, 2, n, 8), randn(2, 2, n, 8), randn(4, n)),
    ),
    "shared heads": (
        lambda q, k, v: F.scaled_dot_product_attention(
            q, k[:, :1].mT.contiguous().mT, v[:, :1], is_causal=True, enable_gqa=True
        ),
        lambda n: (randn(2, 4, 5, 8), randn(2, 4, n + 1, 8), randn(2, 4, n + 1, 8)),
    ),
    "lstm": (recurrent, lambda n: (randn(5, n, 4), randn(1, n, 3), randn(1, n, 3))),
    "segment_reduce": (
        lambda x, offsets: torch.segment_reduce(x, "max", offsets=offsets, axis=1),
        lambda n: (randn(2, 2 * n), torch.arange(n + 1).repeat(2, 1) * 2),
    ),
}


def wrapped(model):
    return structio.inferenceModel(model, structio.Options(dynamic=True))


@pytest.mark.parametrize("name", CASES)
def test_an_archive_is_written(tmp_path, name):
    layer, call = CASES[name]

    def model(*args):
        return layer(*args) * (2 if sum(x.numel() for x in args) > 1 + len(args[0]) else 3)

    compiled, args = wrapped(model), call(3)
    compiled(*copy.deepcopy(args))
    compiled.save(tmp_path / "m.structio")
    assert_same(structio.load(tmp_path / "m.structio")(*copy.deepcopy(args)), model(*args))


@pytest.mark.parametrize("name", CASES)
def test_an_exported_program_takes_other_sizes(tmp_path, name):
    model, call = CASES[name]
    exported = structio.export(wrapped(model), *call(3))
    assert [*exported._paths.trials()]
    if name in IN_ONNX:
        exported.save(tmp_path / "m.onnx")
        run = open_file(tmp_path / "m.onnx")
        for args in map(call, (1, 3, 6)):
            result = exported.rebuild_outputs(run(exported.flatten_inputs(*args)))
            torch.testing.assert_close(result, model(*args), rtol=1e-4, atol=1e-4)


def test_offsets_end_at_the_length_that_is_tried(tmp_path):
    layer, call = CASES["closed max bags"]

    def model(words, offsets):
        return layer(words, offsets) * (2 if len(words) > 20 else 3)

    wrapped(model).compileAndExport(tmp_path / "m.structio", *call(12))
    args = call(2)
    assert_same(structio.load(tmp_path / "m.structio")(*args), model(*args))


def test_a_guard_that_the_model_catches_leads_to_no_path(tmp_path):
    layer, _ = CASES["sum bags"]

    def model(words, offsets, x):
        try:
            return layer(words, offsets[: len(x) - 1]).sum() + (1 if len(x) > 1 else 2)
        except RuntimeError:
            return -x.sum()

    args = tensor([1, 2, 3]), tensor([0, 2])
    wrapped(model).compileAndExport(tmp_path / "m.structio", *args, ones(3))
    with pytest.raises(structio.TraceError, match="loaded from a file"):
        structio.load(tmp_path / "m.structio")(*args, ones(1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_real_call_with_other_channels_raises_as_eager_does(dynamic):
    norm, options = nn.BatchNorm1d(4), structio.Options(dynamic=dynamic, max_signatures=2)
    compiled = structio.inferenceModel(copy.deepcopy(norm), options)
    x = randn(3, 4)
    assert_same(compiled(x), norm(x).detach())
    for run in (norm, compiled):
        with pytest.raises(RuntimeError, match="running_mean should contain 4000 elements"):
            run(randn(3, 4000))
