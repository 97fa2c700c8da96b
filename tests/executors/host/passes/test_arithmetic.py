"""Norms, rotations and grouped attention in fewer steps give what eager gives."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.executors.host.helpers import check
from tests.program.passes.test_transformer import llama_norm, repeated, rotated, written_norm
from tests.program.passes.tracing import agree, count, spied

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
in_each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@in_each_dtype
@pytest.mark.parametrize(("rows", "dynamic"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("odd", [0.0, 1e-30, 1e-4, 6e4, 1e30, math.inf, math.nan])
def test_a_norm_is_one_step(odd, rows, dynamic, dtype):
    def model(x, weight):
        x, weight = x.reshape(-1, 8), weight.reshape(8)
        return llama_norm(x, weight), F.rms_norm(x, [8], weight), F.rms_norm(-x, [8], eps=1.0)

    for place in (slice(None), 2):
        x = randn(rows, 8)
        x[0, place] = odd
        inputs = x.to(dtype), randn(8).to(dtype)
        found = check(model, *inputs, dynamic=dynamic, tolerance=TOLERANCES[dtype])
        assert (found["rms_norm"], found["_to_copy"]) == (3, 0)


def test_a_norm_keeps_the_casts_that_round():
    def model(x):
        return F.rms_norm(x.bfloat16(), [8]).float(), written_norm(x).half().float()

    assert check(model, randn(3, 8), tolerance=1e-6)["_to_copy"] == 4


def test_a_norm_without_epsilon_gives_nan_for_zeros():
    check(lambda x: F.rms_norm(x, [8], eps=0.0), torch.zeros(1, 8))


@in_each_dtype
def test_rotations_share_their_signed_sines(dtype):
    def model(q, k, cos, sin):
        return rotated(q, cos, sin), rotated(k.mT, cos, sin)

    inputs = (x.to(dtype) for x in (randn(2, 3, 8), randn(8, 1), randn(3, 8), randn(3, 8)))
    found = check(model, *inputs, tolerance=TOLERANCES[dtype])
    assert (found["roll"], found["neg"], found["cat"]) == (2, 1, 1)
    assert found["addcmul"] == (0 if dtype is torch.float16 else 2)


def test_a_product_overflows_float16_as_in_eager():
    inputs = (torch.full((2,), value).half() for value in (-300, 200, 300, 250))
    check(lambda a, b, c, d: a * b + c * d, *inputs)


@pytest.mark.parametrize("masking", ["none", "causal", "keys", "queries", "heads"])
def test_a_step_of_decoding_reads_shared_keys_once(masking):
    def model(query, key, value, mask):
        query = query.unflatten(2, (6, 4)).transpose(1, 2)
        key, value = (repeated(x.unflatten(2, (2, 4)).transpose(1, 2), 3) for x in (key, value))
        masks = {"keys": mask[:, None, None, 0, 0], "queries": mask[:, None, 0], "heads": mask}
        options = {"attn_mask": masks.get(masking), "is_causal": masking == "causal"}
        return F.scaled_dot_product_attention(query, key, value, **options)

    compiled, spy = spied(model, dynamic=True)
    for batch, length, sources in ((2, 1, 5), (3, 1, 9), (2, 4, 7), (0, 1, 3), (2, 0, 3)):
        mask = randn(batch, 6, length or 1, sources) > 0
        mask[:1] = False
        agree(compiled, model, randn(batch, length, 24), *randn(2, batch, sources, 8), mask)
        if sources == 5:
            program = spy.executable.program
            (node,) = (n for n in program.operations if "attention" in str(n.target))
            assert ("enable_gqa" in node.kwargs) == (masking in ("causal", "heads"))
            assert count(program)["expand"] == (masking == "queries")


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 6), (3, 2000)], ids=str)
def test_gelu_overwrites_few_values_or_many(shape):
    check(lambda x: (F.gelu(x + 1), F.gelu(x * 2, approximate="tanh")), torch.randn(shape))
