"""Real architectures match eager, with no adapter code and no registration."""

import copy
import inspect

import pytest
import torch

import structio
from tests.helpers import (
    assert_archive_matches_eager,
    assert_matches_eager,
    assert_same,
    saved_and_loaded,
)
from tests.models import MODELS, PRETRAINED

SIZES = [False, pytest.param(True, marks=pytest.mark.slow)]
CASES = [
    *(pytest.param(name, False, id=name) for name in MODELS),
    *(pytest.param(n, True, id=f"{n}-pretrained", marks=pytest.mark.slow) for n in PRETRAINED),
]


@pytest.mark.parametrize(("name", "pretrained"), CASES)
def test_model_matches_eager_on_calls_that_were_not_traced(wrap, name, pretrained):
    model, calls = MODELS[name](pretrained)
    compiled = wrap(model)
    for args, kwargs in calls:
        assert_matches_eager(compiled, model, *args, tolerance=1e-3, **kwargs)
    traces = compiled.cache_info().traces
    assert_matches_eager(compiled, model, *args, tolerance=1e-3, **kwargs)
    assert compiled.cache_info().traces == traces
    if compiled.options.executor == "host":
        with torch.no_grad():  # The first call may have filled a cache that its trace relied on.
            compiled(*calls[0][0], **calls[0][1])
        assert_archive_matches_eager(compiled, model, calls, 1e-3)


@pytest.mark.parametrize("pretrained", SIZES)
@torch.no_grad()
def test_returned_cache_object_can_be_fed_back(wrap, pretrained):
    model, _ = MODELS["distilgpt2"](pretrained)
    compiled = wrap(model, max_signatures=None)
    name = "cache" if "cache" in inspect.signature(compiled).parameters else "past_key_values"
    for _ in range(2):
        ids = torch.randint(3, 90, (1, 4))
        ours, theirs = compiled(ids), model(ids)
        for _ in range(2):
            cache, token = ours.past_key_values, theirs.logits[:, -1:].argmax(-1)
            ours = compiled(token, **{name: cache})
            theirs = model(token, **{name: theirs.past_key_values})
            assert ours.past_key_values is cache
            assert_same(ours, theirs, 1e-3)
    assert compiled.cache_info().traces == 3


@pytest.mark.slow
def test_minilm_takes_its_tokenizers_output_and_returns_its_own_class():
    import transformers

    model, _ = MODELS["minilm"](True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    compiled = structio.inferenceModel(model)
    whole = structio.inferenceModel(lambda batch: model(**batch))
    for texts in (["a red cat", "two old dogs"], ["one blue bird", "rain"]):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        output = assert_matches_eager(compiled, model, **batch)
        assert type(output).__name__ == "BaseModelOutputWithPoolingAndCrossAttentions"
        assert_same(whole(batch), output)


@pytest.mark.parametrize("pretrained", SIZES)
@pytest.mark.parametrize("through", ["wrapper", "forward", "model"])
def test_generation_with_a_static_cache_takes_two_signatures(through, pretrained):
    model, _ = MODELS["distilgpt2"](pretrained)
    eager = copy.deepcopy(model)
    compiled = structio.inferenceModel(
        model.forward if through == "forward" else model, structio.Options(max_signatures=2)
    )
    if through != "wrapper":
        model.forward = compiled if through == "forward" else compiled.forward
    generate = (compiled if through == "wrapper" else model).generate
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "cache_implementation": "static"}
    for _ in range(3):
        ids = torch.randint(3, 90, (1, 5))
        assert torch.equal(generate(ids, **settings), eager.generate(ids, **settings))
        # Early releases of transformers 5 keep the cache, and a used one is a third signature.
        vars(model).pop("_cache", None)
    info = compiled.cache_info()
    assert (info.signatures, info.traces, info.hits) == (2, 2, 70)
    if through == "wrapper":
        model.forward = saved_and_loaded(compiled).forward
        assert torch.equal(model.generate(ids, **settings), eager.generate(ids, **settings))
