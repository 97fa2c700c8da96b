import itertools
import math

import pytest
import torch
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

import structio
from tests.helpers import Fn, assert_matches_eager, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:Support for mismatched")


def _padding(rows, length):
    """The first row hides every position."""
    return torch.arange(length) >= torch.arange(rows)[:, None]


def _future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


MASKS = {
    "none": lambda rows, length: (None, None),
    "padding": lambda rows, length: (None, _padding(rows, length)),
    "future": lambda rows, length: (_future(length), None),
    "first query sees nothing": lambda rows, length: (
        _future(length) | (torch.arange(length) == 0),
        None,
    ),
    "both": lambda rows, length: (_future(length), _padding(rows, length)),
    "each head": lambda rows, length: (randn(rows * 2, length, length) > 0, None),
    "floats": lambda rows, length: (randn(length, length).relu(), None),
}
SIZES = [(3, 5), (2, 4), (1, 3), (4, 1), (0, 5), (2, 0)]


def _attention(**options):
    def body(m, x, mask=None, padding=None):
        return m.layer(x, x, x, key_padding_mask=padding, attn_mask=mask, **options)

    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    nn.init.normal_(layer.in_proj_bias), nn.init.normal_(layer.out_proj.bias)
    return Fn(body, layer=layer).eval()


def _layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()


MODELS = {
    "attention": lambda: _attention(need_weights=False),
    "mean weights": _attention,
    "each head's weights": lambda: _attention(average_attn_weights=False),
    "layer": _layer,
    "norm first": lambda: _layer(norm_first=True, activation=nn.GELU("tanh")),
}


def _assert_alike(compiled, model, *args):
    try:
        expected = model(*args)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            compiled(*args)
        return
    actual = compiled(*args)
    assert_same(actual, expected)
    ours, theirs = (x[0] if isinstance(x, tuple) else x for x in (actual, expected))
    assert ours.is_contiguous() == theirs.is_contiguous()


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("name", MODELS)
def test_fast_path_is_followed_at_every_size(name, masks):
    model = MODELS[name]()
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    with torch.no_grad():
        for rows, length in SIZES:
            _assert_alike(compiled, model, randn(rows, length, 8), *MASKS[masks](rows, length))
    assert compiled.cache_info().traces <= 1 + ("weights" in name)


@pytest.mark.parametrize("rows", [3, 0])
@pytest.mark.parametrize("name", MODELS)
def test_fast_path_is_followed_at_fixed_sizes(wrap, name, rows):
    model, x = MODELS[name](), randn(rows, 8, 5).mT
    with torch.no_grad():
        _assert_alike(wrap(model), model, x, *MASKS["both"](rows, 5))


@pytest.mark.parametrize("name", ["attention", "layer"])
def test_path_follows_grad_mode_and_frozen_weights(name):
    model = MODELS[name]()
    compiled = structio.inferenceModel(model)
    for gradients, trainable in [(True, True), (False, True), (True, False), (True, True)]:
        model.requires_grad_(trainable)
        with torch.set_grad_enabled(gradients):
            _assert_alike(compiled, model, randn(3, 5, 8), *MASKS["padding"](3, 5))


@pytest.mark.parametrize("trainable", [True, False])
def test_archive_serves_either_grad_mode(tmp_path, trainable):
    model, x = _layer().requires_grad_(trainable), randn(3, 5, 8)
    chain = nn.Sequential(nn.Tanh(), model)
    structio.inferenceModel(chain).compileAndExport(tmp_path / "layer", x)
    assert_matches_eager(structio.load(tmp_path / "layer"), chain, x)


@pytest.mark.parametrize("name", MODELS)
def test_fast_path_under_autocast(name):
    model = MODELS[name]()
    with torch.autocast("cpu"):
        assert_matches_eager(structio.inferenceModel(model), model, randn(3, 5, 8), tolerance=0.05)


@pytest.mark.parametrize("dynamic", [False, True])
def test_mask_that_only_the_general_path_takes_raises_as_in_eager(dynamic):
    model = MODELS["attention"]()
    compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic))
    with torch.no_grad(), pytest.raises(RuntimeError, match="mask shape should match"):
        compiled(randn(3, 5, 8), randn(3, 5, 5) > 0)


@pytest.mark.parametrize("hooked", [False, True])
def test_encoder_ignores_what_its_padding_holds(hooked):
    model = nn.TransformerEncoder(_layer(), 2).eval()
    if hooked:
        model.layers[1].linear1.register_forward_hook(lambda *_: None)
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    for rows, length in SIZES[:2]:
        padding = _padding(rows, length)
        x = randn(rows, length, 8).masked_fill(padding[..., None], math.nan)
        assert_matches_eager(compiled, model, x, src_key_padding_mask=padding)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0)])
def test_encoder_raises_as_eager_does_if_all_is_padding(shape):
    model = nn.TransformerEncoder(_layer(), 2).eval()
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    assert_matches_eager(compiled, model, randn(3, 5, 8), None, _padding(3, 5))
    for run in (model, compiled):
        with torch.no_grad(), pytest.raises((RuntimeError, IndexError), match=r"Tensor|tensor"):
            run(randn(*shape, 8), None, torch.ones(shape, dtype=torch.bool))


def test_encoder_zeroes_padding_exactly_when_eager_does(wrap):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    compiled, x = wrap(model), randn(2, 4, 8)
    for rows in (
        [[0, 0, 0, 0], [0, 0, 1, 1]],
        [[0, 1, 1, 1], [0, 0, 0, 1]],
        [[1, 0, 0, 0], [0] * 4],
    ):
        mask = torch.tensor(rows).bool()
        for gradients in (False, True):
            with torch.set_grad_enabled(gradients):
                expected = model(x, src_key_padding_mask=mask).detach()
                assert_same(compiled(x, src_key_padding_mask=mask), expected)


def _transposed(x):
    return x.mT.contiguous().mT


def _with_the_slow_kernel(*operands, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(*operands, **options)


KERNEL_CHOICES = {
    "fast": attend,
    "switched off": _with_the_slow_kernel,
    "strided": lambda q, k, v, **o: attend(_transposed(q), k, v, **o),
    "one query for all rows": lambda q, k, v, **o: attend(q[:1], k, v, **o),
    "copied": lambda q, k, v, **o: attend((_transposed(q) * 2).contiguous(), k, v, **o),
    "copied and viewed": lambda q, k, v, **o: attend(
        (_transposed(q.flatten(0, 1)) * 2).contiguous().view(q.shape), k, v, **o
    ),
}


@pytest.mark.parametrize("executor", ["host", "simulator", "onnxruntime"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("choice", KERNEL_CHOICES)
def test_nan_spreads_as_in_the_kernel_that_eager_chooses(choice, causal, dynamic, executor):
    def model(*operands):
        return KERNEL_CHOICES[choice](*operands, is_causal=causal)

    options = structio.Options(executor, dynamic=dynamic, max_signatures=2)
    compiled = structio.inferenceModel(model, options)
    for length, faulty in itertools.product((20, 3), (None, 0, 1, 2)):
        operands = [randn(2, 2, length, 4) for _ in range(3)]
        if faulty is not None:
            operands[faulty][0, 0, -1, 0] = math.nan
        torch.testing.assert_close(compiled(*operands), model(*operands), equal_nan=True)
