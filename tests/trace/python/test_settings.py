"""Settings of torch, and patches to its functions."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn, randn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from structio import inferenceModel
from tests.helpers import Fn, assert_matches_eager

backends = torch.backends


@contextlib.contextmanager
def switched(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def attribute(holder, name, value):
    return lambda: getattr(holder, name), functools.partial(setattr, holder, name), value


SWITCHES = {
    "threads": (torch.get_num_threads, torch.set_num_threads, 3),
    "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
        True,
    ),
    "fast path": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, False),
    "flash": (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp, False),
    "mkldnn": attribute(backends.mkldnn, "enabled", False),
    "benchmark": attribute(backends.cudnn, "benchmark", True),
    "float32": attribute(backends.mkldnn.conv, "fp32_precision", "ieee"),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_setting_that_the_model_reads_is_followed(name):
    read, write, value = SWITCHES[name]
    compiled = inferenceModel(lambda x: (x + 1, read()))
    for _ in range(2):
        assert compiled(randn(1))[1] == read() != value
        with switched(read, write, value):
            assert compiled(randn(1))[1] == value
    assert compiled.cache_info().traces == 2


@pytest.mark.parametrize("name", ["threads", "benchmark", "fast path"])
def test_setting_that_the_model_makes_is_made_again(name):
    read, write, value = SWITCHES[name]
    compiled = inferenceModel(lambda x: write(value) or x + 1)
    for _ in range(2):
        with switched(read, write, read()):
            compiled(randn(1))
            assert read() == value


def test_setting_that_the_model_does_not_read_needs_no_trace():
    compiled = inferenceModel(nn.Linear(2, 2))
    compiled(randn(2))
    with switched(*SWITCHES["fast path"]), sdpa_kernel(SDPBackend.MATH):
        compiled(randn(2))
    assert compiled.cache_info().traces == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_encoder_zeroes_padding_only_on_its_fast_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    compiled, mask = inferenceModel(model), torch.tensor([[False, False, True]])
    for enabled in (True, False, True):
        with switched(*SWITCHES["fast path"][:2], enabled):
            assert_matches_eager(compiled, model, randn(1, 3, 4), src_key_padding_mask=mask)


PATCHES = {
    "python function": (functional, "relu", nn.ReLU()),
    "function beneath it": (torch, "relu", nn.ReLU()),
    "native function": (functional, "gelu", nn.GELU()),
    "layer": (functional, "linear", nn.Linear(2, 2)),
    "with defaults": (functional, "layer_norm", nn.LayerNorm(2)),
    "called directly": (torch, "sin", lambda x: torch.sin(x)),
    "in a submodule": (torch.linalg, "norm", lambda x: torch.linalg.norm(x)),
    "by a computed name": (
        functional,
        "silu",
        Fn(lambda m, x: getattr(functional, m.name)(x), name="silu"),
    ),
    "native method": (torch.Tensor, "cos", lambda x: x.cos()),
    "python method": (torch.Tensor, "norm", lambda x: x.norm()),
    "operator": (torch.Tensor, "__sub__", lambda x: x - 1),
    "standard library": (math, "tan", lambda x: x * math.tan(1)),
}


@pytest.mark.parametrize("at_first", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_patched_function_is_followed(name, at_first, wrap, monkeypatch):
    holder, attribute, model = PATCHES[name]
    original, compiled, gain = getattr(holder, attribute), wrap(model), 2

    @functools.wraps(original)
    def patch(*args, **kwargs):
        return original(*args, **kwargs) * gain

    if not at_first:
        assert_matches_eager(compiled, model, torch.rand(2))
    with monkeypatch.context() as patching:
        patching.setattr(holder, attribute, patch)
        for gain in (2, 2, 3):  # noqa: B007
            assert_matches_eager(compiled, model, torch.rand(2))
    assert_matches_eager(compiled, model, torch.rand(2))
