import itertools

import pytest
import torch
from torch import nn, randn

from structio import Bucket, Options, SignatureError, inferenceModel
from tests.helpers import Fn, assert_matches_eager, saved_and_loaded
from tests.models import MODELS, text_calls

TEXT = [
    Bucket({"input_ids": 0, "attention_mask": 0}, [1, 4]),
    Bucket({"input_ids": 1, "attention_mask": 1}, [4, 8]),
]


def test_text_model_takes_every_size_with_few_compiles(wrap):
    model, _ = MODELS["minilm"]()
    compiled = wrap(model, buckets=TEXT)
    for batch, length in itertools.product((1, 3, 4), (3, 4, 7, 8)):
        mask = torch.ones(batch, length, dtype=torch.long)
        ids = torch.randint(3, 90, mask.shape)
        result = assert_matches_eager(compiled, model, input_ids=ids, attention_mask=mask)
        assert result.last_hidden_state.is_contiguous()
    assert compiled.cache_info().signatures == 4


def test_one_call_warms_up_every_bucket():
    model, _ = MODELS["minilm"]()
    compiled = inferenceModel(model, Options(buckets=TEXT))
    compiled.compile(**text_calls()[0][1])
    warm = compiled.cache_info()
    for batch, length in itertools.product((1, 2, 4), (4, 5, 8)):
        for _, kwargs in text_calls(batch, length):
            assert_matches_eager(compiled, model, **kwargs)
    assert compiled.cache_info()[1:] == warm[1:]


def test_nested_paths_padding_values_and_derived_sizes(wrap):
    def model(batch):
        return batch["scores"].amax(1), batch["scores"][:, ::2] * 2, batch["pair"][0].t() + 1

    paths = {"batch['scores']": -1, 'batch["pair"][0]': 0}
    compiled = wrap(model, buckets=[Bucket(paths, [8], pad={"batch['scores']": -torch.inf})])
    for size in (3, 5, 8, 6, 3):
        assert_matches_eager(
            compiled, model, {"scores": randn(2, size) - 9, "pair": [randn(size, 8)]}
        )
    assert compiled.cache_info().compiles == 1


def test_tensor_given_twice_is_padded_for_each_path():
    def model(a, b):
        return a * 2, b.mean()

    compiled, x = inferenceModel(model, Options(buckets=[Bucket({"a": 0}, [4])])), randn(3)
    assert_matches_eager(compiled, model, x, x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x - x.mean(0), r"(?s)from \[3\] to \[4\].*output differs.*mix rows"),
        (lambda x: (x, len(x)), r"output\[1\]: expected 3 but got 4"),
        (lambda x: x + torch.rand(1), "draws random numbers"),
        (lambda x: x.add_(1), "changes x: the padding"),
    ],
)
def test_padding_that_changes_the_answer_is_refused_every_time(body, message):
    compiled = inferenceModel(body, Options(buckets=[Bucket({"x": 0}, [4])]))
    for _ in range(2):
        with pytest.raises(SignatureError, match=message):
            compiled(randn(3, 2))


def test_each_dimension_is_checked_when_it_is_first_padded():
    buckets = [Bucket({"input": 0}, [4]), Bucket({"input": 1}, [4])]
    model = nn.Softmax(1)
    compiled = inferenceModel(model, Options(buckets=buckets))
    assert_matches_eager(compiled, model, randn(3, 4))
    with pytest.raises(SignatureError, match="changes the model's answer"):
        compiled(randn(3, 2))


@pytest.mark.parametrize(
    ("dims", "shapes", "message"),
    [
        ({"x": 0}, (9, 9), "size 9, which fits none of its buckets: 2, 8"),
        ({"z": 0}, (1, 1), r"dimension 0 of z.*x \[1\], y \[1\]"),
        ({"x": 1}, (1, 1), "dimension 1 of x"),
        ({"x": 0, "y": 0}, (1, 2), "x has 1, y has 2"),
    ],
)
def test_call_that_fits_no_bucket(dims, shapes, message):
    compiled = inferenceModel(lambda x, y: x, Options(buckets=[Bucket(dims, [8, 2])]))
    with pytest.raises(SignatureError, match=message):
        compiled(*map(randn, shapes))


def test_buckets_with_device_iterations():
    model = Fn(lambda m, x: m.layer(x), layer=nn.Linear(2, 2))
    options = Options(buckets=[Bucket({"args[0]": 0}, [4, 8])]).deviceIterations(2)
    compiled = inferenceModel(model, options)
    for rows in range(1, 9):
        assert_matches_eager(compiled, model, randn(rows, 2))
    assert compiled.cache_info().compiles == 2


@pytest.mark.parametrize("first", [randn(6, 2), torch.zeros(6, 2)])
def test_padded_rows_may_not_be_mixed_within_a_device_iteration(first):
    options = Options(buckets=[Bucket({"x": 0}, [8])], device_iterations=2)
    with pytest.raises(SignatureError, match="changes the model's answer"):
        inferenceModel(lambda x: x.cumsum(0), options)(first)


def test_strided_output_is_trimmed_for_every_size():
    model = nn.Conv1d(2, 2, 3, stride=2, padding=1, bias=False)
    compiled = inferenceModel(model, Options(buckets=[Bucket({"input": 2}, [16])]))
    for length in (15, 9, 4, 13, 9):
        assert_matches_eager(compiled, model, randn(1, 2, length))


def test_each_variant_is_checked():
    def model(x):
        return x * 2 if x.sum() > 0 else x - x.mean(0)

    compiled, x = inferenceModel(model, Options(buckets=[Bucket({"x": 0}, [8])])), torch.rand(3, 2)
    assert_matches_eager(compiled, model, x)
    with pytest.raises(SignatureError, match="changes the model's answer"):
        compiled(-x)


def test_coarse_precision_neither_hides_nor_causes_a_refusal():
    options = Options(precision="bfloat16", buckets=[Bucket({"x": 0}, [32])])
    layer, x = nn.Linear(8, 8), torch.rand(31, 8) + 1
    assert_matches_eager(inferenceModel(lambda x: layer(x), options), layer, x, tolerance=0.05)
    with pytest.raises(SignatureError, match="changes the model's answer"):
        inferenceModel(lambda x: layer(x).mean(0), options)(x)


def test_forgotten_argument_and_forgotten_eval_are_explained():
    options = Options(buckets=[Bucket({"input": 0}, [8])])
    with pytest.raises(SignatureError, match=r"(?s)fails once \[5\] is padded.*every argument"):
        inferenceModel(lambda input, mask: input * mask, options)(randn(5), randn(5))
    with pytest.raises(SignatureError, match=r"changes model\.\w+.*eval\(\)"):
        inferenceModel(nn.BatchNorm1d(2), options)(randn(5, 2))


@pytest.mark.parametrize("length", [8, 12])
@pytest.mark.parametrize(
    "model", [lambda x: x + x.stride(0), lambda x: x + x.as_strided((2,), (1,)).sum()]
)
def test_a_model_that_reads_strides_is_not_given_those_of_a_copy(model, length):
    compiled, x = inferenceModel(model, Options(buckets=[Bucket({"x": 0}, [12])])), randn(24)
    assert_matches_eager(compiled, model, x[:length].clone())
    for each in (compiled, saved_and_loaded(compiled)):
        with pytest.raises(SignatureError, match="may depend on the strides of x"):
            each(x[: 2 * length : 2])
