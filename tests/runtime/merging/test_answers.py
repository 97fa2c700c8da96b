"""Which calls run as one, and what each caller gets."""

import asyncio
import dataclasses
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import structio
from tests.helpers import Fn, assert_same, saved_and_loaded
from tests.libraries import JOBS, SENTENCES, tokenizer
from tests.models import MODELS, SMALL, hugging_face
from tests.runtime.merging.together import (
    busy,
    calling,
    merged_count,
    merging,
    noting_batches,
    together,
    until,
)

TEXT = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **SMALL}


def tokens(*lengths, rows=1):
    ids = [torch.randint(3, 99, (rows, length)) for length in lengths]
    return [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]


def sequences(*lengths, rows=1):
    return [(torch.randn(rows, length, 4),) for length in lengths]


def bert(**config):
    return hugging_face("BertModel", None, **TEXT | config).eval()


@pytest.mark.parametrize(
    ("cls", "config"),
    [
        ("BertForSequenceClassification", {}),
        ("BertModel", {"attn_implementation": "eager"}),
        ("RobertaModel", {}),
        ("MPNetModel", {}),
        ("DebertaV2Model", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
        ("LlamaForCausalLM", {"num_key_value_heads": 1, "use_cache": False}),
    ],
)
def test_text_models_take_calls_of_different_lengths_together(cls, config):
    model = hugging_face(cls, None, **TEXT, **config).eval()
    calls = tokens(5, 3, 8, 4) + tokens(6, rows=2)
    assert merged_count(merging(model), model, calls) == 5


def test_calls_with_and_without_padding_of_their_own_share_a_batch():
    model, calls = bert(), tokens(5, 7, 4, 6, rows=2)
    calls[1]["attention_mask"][1, 3:] = calls[3]["attention_mask"][0, :2] = 0
    compiled = merging(model)
    compiled(**calls[1])
    assert merged_count(compiled, model, calls) >= 2
    assert merged_count(compiled, model, calls[1::2]) == 2


def test_paths_that_use_the_arguments_in_different_orders_are_merged():
    def model(mask, x, y):
        if mask.all():
            return x.exp() - y.sin()
        right = y.sin()
        return (x.exp() - right) * mask

    calls = [(torch.ones(1, n), torch.randn(1, n), torch.randn(1, n)) for n in (3, 5, 4)]
    assert merged_count(merging(model), model, calls) == 3


@pytest.mark.parametrize("name", ["mobilenet_v2", "vit"])
def test_images_of_one_size_run_together(name):
    model, ((args, kwargs), *_) = MODELS[name](False)
    (image,) = *args, *kwargs.values()
    calls = [(torch.randn_like(image).to(memory_format=torch.channels_last),) for _ in range(3)]
    assert merged_count(merging(model.eval()), model, calls) == 3


def test_torchs_own_layers_are_padded_with_a_mask_that_hides_by_true():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    calls = [
        {"src": x, "src_key_padding_mask": torch.zeros(x.shape[:2], dtype=torch.bool)}
        for (x,) in sequences(3, 6, 5)
    ]
    assert merged_count(merging(layer), layer, calls) == 3


def test_a_recurrent_layer_merges_equal_lengths_since_its_state_would_see_padding():
    layer = nn.LSTM(4, 3, batch_first=True).eval()
    with noting_batches() as batches:
        assert merged_count(merging(layer), layer, sequences(3, 5, 3, 5, 4)) == 4
    assert batches == [(2, 3, 4), (2, 5, 4)]


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    parts: dict
    count: int


def test_each_caller_gets_the_models_types_in_memory_of_its_own():
    def score(m, x):
        y = m.layer(x)
        return Scores(y[:, -1], {"all": y, "bias": m.layer.bias * 2}, len(x) * x.shape[1])

    model = Fn(score, layer=nn.Linear(4, 3))
    compiled, calls = merging(model), sequences(3, 5) + sequences(4, rows=2)
    assert merged_count(compiled, model, calls) == 3
    results = together(compiled, [calling(compiled, call) for call in calls])
    tensors = [x for result in results for x in result.parts.values()]
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == 6
    assert [x.untyped_storage().nbytes() for x in tensors] == [x.nbytes for x in tensors]


def test_waiting_calls_hold_the_callers_own_tensors():
    model, calls = nn.Linear(4, 2), sequences(3, 5)
    compiled = merging(model)
    compiled(*calls[0])

    def look():
        ((_, *waiting),) = (
            f.merger._line.requests() for f in compiled._pipeline.engine.cache.families
        )
        assert [id(request.inputs[0]) for request in waiting] == [id(x) for (x,) in calls]

    together(compiled, [lambda call=call: compiled(*call) for call in calls], look)


def test_a_lone_call_runs_at_once_and_costs_no_further_trace():
    model = bert()
    compiled = merging(model)
    for call in tokens(5, 7, 3):
        compiled(**call)
    assert (*compiled.cache_info()[1:3], compiled.cache_info().merged) == (1, 1, 0)


def test_a_batch_has_at_most_the_limit_and_starts_with_the_oldest():
    model = nn.Linear(4, 2)
    calls = [(torch.randn(rows, 4),) for rows in range(1, 8)]
    with noting_batches() as batches:
        assert merged_count(merging(model, 3), model, calls) == 6
    assert batches == [(1 + 2 + 3, 4), (4 + 5 + 6, 4)]


@pytest.mark.parametrize("place", [0, 7, 15])
def test_one_long_call_is_not_merged_with_short_ones(place):
    model, lengths = nn.Linear(4, 2), [5, 6, 7] * 5
    lengths.insert(place, 200)
    with noting_batches() as batches:
        assert merged_count(merging(model), model, sequences(*lengths)) == 15
    assert batches == [(15, 7, 4)]


def test_only_calls_with_equal_numbers_and_equal_shared_tensors_run_together():
    def scale(x, factor, shift):
        return x * factor + shift

    shift = torch.randn(4)
    given = [(2.0, shift), (3.0, shift), (2.0, shift.clone()), (2.0, shift + 1), (3.0, shift)]
    calls = [(torch.randn(1, 4), *rest) for rest in given]
    with noting_batches() as batches:
        assert merged_count(merging(scale), scale, calls) == 4
    assert batches == [(2, 4), (2, 4)]


def test_a_batch_stays_within_the_declared_rows():
    model, rows = nn.Linear(4, 2), torch.export.Dim("rows", max=4)
    compiled = merging(model, dynamic={"input": {0: rows}})
    with noting_batches() as batches:
        assert merged_count(compiled, model, [(torch.randn(2, 4),) for _ in range(5)]) == 4
    assert batches == [(4, 4), (4, 4)]


def test_callers_keep_their_own_modes():
    model = nn.Linear(4, 2)
    loaded = saved_and_loaded(_called(merging(model), torch.randn(1, 4)), merge_calls=4)
    loaded(torch.randn(1, 4))
    modes = [True, False, True, False]
    jobs = [torch.inference_mode(mode)(calling(loaded, (torch.randn(1, 4),))) for mode in modes]
    assert [result.is_inference() for result in together(loaded, jobs)] == modes
    assert loaded.cache_info().merged == 4


def test_calls_under_autocast_are_merged():
    model = Fn(
        lambda m, x, mask: m.layer(x) if mask.all() else m.layer(x) * mask[..., None],
        layer=nn.Linear(4, 2),
    )
    calls = [{"x": x, "mask": torch.ones(x.shape[:2]).bool()} for (x,) in sequences(5, 3, 4)]
    compiled = merging(model)

    def under_autocast(function, call):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            return function(**call)

    under_autocast(compiled, calls[0])
    results = together(compiled, [lambda c=c: under_autocast(compiled, c) for c in calls])
    assert_same(results, [under_autocast(model, call) for call in calls], 5e-2)
    assert compiled.cache_info().merged == 3


def _called(compiled, *args, **kwargs):
    compiled(*args, **kwargs)
    return compiled


def _counting(m, x):
    m.seen.add_(1)
    return x + 1


UNMERGED = {
    "mean at .* may mix rows": lambda m, x: x - x.mean(0),
    "_?embedding_bag.* at .* may mix rows": lambda m, x: functional.embedding_bag(
        (x[:, 0, 0] > 0).long(), torch.eye(2), torch.arange(len(x)), mode="max"
    ),
    "mul at .* uses the number of rows": lambda m, x: x * len(x),
    "add at .* a row's position": lambda m, x: x + torch.arange(len(x))[:, None, None],
    "the number of rows is tested at": lambda m, x: x if len(x) == 1 else -x,
    "rand_like at .* draws random numbers": lambda m, x: x + torch.rand_like(x) * 0,
    "values decide a size or a number at": lambda m, x: x[x > 0],
    "Python reads a computed value at": lambda m, x: x if (x @ x.mT).sum() >= 0 else -x,
    "it changes model.seen at": _counting,
}


@pytest.mark.parametrize("reason", UNMERGED)
def test_a_model_that_could_tell_runs_its_calls_one_by_one_and_explain_gives_the_line(reason):
    model = Fn(UNMERGED[reason], seen=torch.zeros(()))
    compiled, calls = merging(model), sequences(3, 3, 3)
    assert merged_count(compiled, model, calls) == 0
    text = compiled.explain(*calls[0])
    assert re.search(f"It would not be merged with other calls, because {reason}", text), text
    assert re.search(r"test_answers\.py:\d+", text.partition("It would not")[2]), text


UNPADDED = {
    "it can reach a result through": lambda x: x - x.mean(1, keepdim=True),
    "the size is used at": lambda x: x / x.shape[1],
}


@pytest.mark.parametrize("reason", UNPADDED)
def test_if_only_padding_is_unsafe_calls_of_equal_sizes_are_merged(reason):
    compiled, calls = merging(UNPADDED[reason]), sequences(3, 4, 3, 5, 4)
    assert merged_count(compiled, UNPADDED[reason], calls) == 4
    text = f"equal in dimension 1 of x, which cannot be padded because {reason} .*test_answers"
    assert re.search(text, compiled.explain(*calls[0]))


def test_explain_says_which_sizes_may_differ():
    (call,) = tokens(5)
    text = _called(merging(bert()), **call).explain(**call)
    assert text.endswith("merged with other calls. They may differ in dimension 1 of input_ids.")


def test_after_compile_a_batch_needs_no_trace_and_no_compile():
    model, calls = bert(), tokens(9, 3, 5)
    compiled = merging(model)
    compiled.compile(**calls[0])
    before = compiled.cache_info()
    assert merged_count(compiled, model, calls) == 3
    assert compiled.cache_info()[1:] == before[1:]


@pytest.mark.parametrize("options", [{"executor": "simulator"}, {"precision": "samples"}])
def test_calls_are_not_merged_where_each_size_would_be_compiled(options):
    model, calls = nn.Linear(4, 2).eval(), sequences(3, 3)
    if "precision" in options:
        options = {"precision": structio.Int8(calls)}
    compiled = merging(model, **options)
    assert merged_count(compiled, model, calls, 0.1) == 0
    assert "would be compiled by itself" in compiled.explain(*calls[0])


def test_calls_that_share_a_random_seed_say_that_they_are_not_merged():
    compiled = _called(merging(nn.ReLU(), random_seed=0), torch.ones(1, 2))
    assert compiled.explain(torch.ones(1, 2)).endswith("because they share a random_seed.")


def test_the_option_needs_sizes_that_vary():
    with pytest.raises(structio.Error, match=r"Use Options\(dynamic=True, merge_calls"):
        structio.inferenceModel(nn.ReLU(), structio.Options(merge_calls=4))
    with pytest.raises(structio.Error, match="merge_calls must be a positive integer, not 0"):
        structio.Options(dynamic=True, merge_calls=0)


EXECUTORS = ["host", "onnxruntime", "auto"]
EXECUTORS += [pytest.param(name, marks=pytest.mark.slow) for name in ("inductor", "ray")]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_bad_call_gets_its_own_error_and_the_others_their_answers(executor):
    model, calls = bert(max_position_embeddings=16), tokens(5, 3, 8, 4, 6, 17, 7, 5)
    calls[2]["input_ids"][0, 1] = 99
    calls[6]["token_type_ids"] = torch.zeros(1, 9, dtype=torch.long)
    compiled = merging(model, executor=executor)
    assert merged_count(compiled, model, calls) >= 4
    # Now the bad token's length has been seen, so only the batch's run can find it.
    assert merged_count(compiled, model, tokens(8, 8)) == 2
    assert merged_count(compiled, model, calls) >= 3


def test_a_bad_call_at_the_front_does_not_stop_later_ones_from_being_merged():
    model, calls = bert(), tokens(5, 3, 4)
    compiled = _called(merging(model), **calls[1])
    calls[0]["input_ids"][0, 0] = -1
    assert merged_count(compiled, model, calls) == 2


def _attend(m, x, mask):
    x = m.layer(x)
    hidden = functional.scaled_dot_product_attention(x, x, x, mask[:, None])
    return (m.layer(hidden) * mask[..., None]).sum(1)


@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
def test_one_calls_values_do_not_change_anothers_answer(executor, precision, poison):
    model = Fn(_attend, layer=nn.Linear(256, 256))
    compiled = merging(model, executor=executor, precision=precision)
    calls = [(torch.randn(1, n, 256), torch.ones(1, n, dtype=torch.bool)) for n in (5, 3, 6, 4)]
    compiled(*calls[0])
    clean = together(compiled, [calling(compiled, call) for call in calls])
    assert compiled.cache_info().merged == 4
    assert_same(clean, [model(*call).detach() for call in calls], 0.15 if precision else 1e-4)
    calls[1][0][0, 1] = poison
    results = together(compiled, [calling(compiled, call) for call in calls])
    assert compiled.cache_info().merged >= 7
    assert not results[1].isfinite().all()
    assert_same(results[::2], clean[::2], 0.15 if precision else 1e-4)


def test_an_index_past_a_calls_own_end_does_not_read_the_padding():
    def pick(x, at):
        return x[torch.arange(len(x)), at].exp()

    given = zip(sequences(3, 6, 4, 5, 4), (2, 5, 4, -1, 0), strict=True)
    calls = [(x, torch.tensor([at])) for (x,), at in given]
    assert merged_count(merging(pick), pick, calls) == 3


def test_padding_that_becomes_infinite_for_some_values_sends_only_that_call_back():
    def pooled(x, mask, shift):
        return (mask / (x + shift)).sum(1)

    given = zip((3, 5, 4), (1.0, 2.0, 0.0), strict=True)
    calls = [(torch.rand(1, n) + 1, torch.ones(1, n), torch.tensor([[s]])) for n, s in given]
    merged_count(merging(pooled), pooled, calls)


def test_scores_that_reach_a_finite_fill_are_not_left_to_it():
    def attend(x, mask):
        return (x @ x.mT - (1 - mask[:, None]) * 1e4).softmax(-1) @ x

    def weigh(x, mask):
        return ((x.sum(-1) - (1 - mask) * 1e4).softmax(-1) * mask).sum(-1)

    calls = [(x, torch.ones(x.shape[:2])) for (x,) in sequences(3, 5, 4)]
    assert merged_count(merging(attend), attend, calls) == 3
    compiled = merging(weigh)
    assert merged_count(compiled, weigh, calls) == 3
    calls[0][0].fill_(-1e4)
    assert merged_count(compiled, weigh, calls) == 2


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_loaded_model_merges_padded_calls_after_one_call_before_saving(precision):
    model, calls = bert(hidden_size=256), tokens(5, 3, 8)
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True, precision=precision))
    loaded = saved_and_loaded(_called(compiled, **calls[0]), merge_calls=8)
    assert merged_count(loaded, model, calls, 0.1 if precision else 1e-4) == 3


def _encode(model, text):
    return model.encode([text])


def _predict(model, text):
    return model.predict([(SENTENCES[5], text)])


def _classify(model, text):
    from transformers import pipeline

    (found,) = pipeline("text-classification", model=model, tokenizer=tokenizer(None))(text)
    return found["label"], torch.tensor(found["score"])


@pytest.mark.parametrize(
    ("job", "request_"),
    [
        ("sentence_transformer", _encode),
        ("cross_encoder", _predict),
        ("classification_pipeline", _classify),
    ],
)
def test_calls_through_a_library_are_merged(job, request_):
    model, texts = JOBS[job](False).model.eval(), ["The kettle is on.", "Tea?", "Rain is expected."]
    compiled = merging(model)
    expected = [request_(model, text) for text in texts]
    request_(compiled, texts[0])
    results = together(compiled, [lambda t=text: request_(compiled, t) for text in texts])
    assert_same(results, expected)
    assert compiled.cache_info().merged == 3


def test_calls_from_asyncio_are_merged():
    model, calls = nn.Linear(4, 2), sequences(3, 5, 4)
    compiled = _called(merging(model), *calls[0])

    async def serve():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4))
        with busy(compiled) as waiting:
            tasks = [asyncio.create_task(asyncio.to_thread(compiled, *call)) for call in calls]
            await asyncio.to_thread(until, lambda: waiting() == 3)
        return await asyncio.gather(*tasks)

    assert_same(asyncio.run(serve()), [model(*call).detach() for call in calls])
    assert compiled.cache_info().merged == 3
