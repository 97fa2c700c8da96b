"""Pretrained models, called with their own argument types, against eager."""

import copy

import pytest
import timm
import torch
import transformers

import structio

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("executor", ["onnxruntime", "inductor"])]


def check(model, executor, calls):
    """Compare outputs, and the arguments after the call, which a cache object is among."""
    compiled = structio.inferenceModel(model.eval(), structio.Options(executor))
    for call in calls:
        twin = copy.deepcopy(call)
        with torch.no_grad():
            expected = model(**twin)
        actual = compiled(**call)
        assert type(actual) is type(expected)
        got, wanted = structio.flatten((actual, call))[0], structio.flatten((expected, twin))[0]
        for a, b in zip(got, wanted, strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * float(b.abs().max()))
    assert compiled.cache_info().traces == 1


def text(*lengths):
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape), "attention_mask": mask}


def test_mobilenet_v2(executor):
    model = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True)
    check(model, executor, [{"x": torch.randn(1, 3, 224, 224)} for _ in range(2)])


def test_minilm(executor):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    check(model, executor, [text(12, 7), text(3, 12)])


def test_t5_small(executor):
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    calls = [text(12, n) | {"decoder_input_ids": torch.randint(9000, (2, 4))} for n in (7, 3)]
    check(model, executor, calls)


def test_distilgpt2_with_its_cache_object(executor):
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
    with torch.no_grad():
        caches = [model(**text(12)).past_key_values for _ in range(2)]
    calls = [{"input_ids": torch.randint(9000, (1, 1)), "past_key_values": c} for c in caches]
    check(model, executor, calls)
