"""Programs in which padding does harm only at some lengths, or only for some values."""

import pytest
import torch
from torch.nn import functional

import structio
from structio.runtime.merging.padding import Proof
from tests.runtime.merging.together import merged_count, merging

TABLE, KERNEL = torch.randn(70, 4), torch.randn(4, 4, 3)


def masked(*lengths):
    return [(torch.randn(1, n, 4), torch.ones(1, n, 1)) for n in lengths]


HARMFUL_AT_SOME_LENGTHS = {
    "a part that a short call lacks": lambda x, m: x[:, 2:].softmax(1),
    "a part in the middle": lambda x, m: torch.cat([x[:, :2], x[:, 2:8].softmax(1)], 1),
    "a delay": lambda x, m: functional.pad(x.softmax(1), (0, 0, 3, 0))[:, : x.shape[1]] + 0,
    "a band": lambda x, m: (x @ x.mT).softmax(-1).tril(-3),
    "a band of the first few": lambda x, m: (x @ x[:, :8].mT).softmax(-1).tril(-3),
    "an end with a floor": lambda x, m: (x * m)[:, : torch.sym_max(x.shape[1] - 1, 2)].sum(1),
    "an end that falls and rises": lambda x, m: (x * m)[:, : abs(x.shape[1] - 8)].sum(1),
}


@pytest.mark.parametrize("name", HARMFUL_AT_SOME_LENGTHS)
def test_the_shortest_call_does_not_speak_for_longer_ones(name):
    model = HARMFUL_AT_SOME_LENGTHS[name]
    assert merged_count(merging(model), model, masked(5, 6, 7, 5)) == 2


def test_one_axis_that_is_cut_to_another_is_not_padded():
    def model(x, m, y):
        return (x * m)[:, : y.shape[1]].sum(1)

    calls = [(*call, torch.randn(1, n)) for call, n in zip(masked(5, 4, 6), (3, 6, 2), strict=True)]
    assert merged_count(merging(model), model, calls) == 0


def test_a_causal_convolution_that_drops_its_end_is_padded():
    def model(x, m):
        return functional.conv1d(x.mT, KERNEL, padding=2)[..., :-2].relu()

    assert merged_count(merging(model), model, masked(3, 5, 6)) == 3


def _rows(x):
    return torch.arange(len(x))


#: Each has an index that is past the end of a call of 4 tokens, or counts from it.
INDEXED = {
    "a slice": (lambda x, at: x[:, 1:][_rows(x), at].exp(), 3),
    "a longer tensor": (lambda x, at: torch.cat([x[:, :1], x], 1)[_rows(x), at].exp(), 5),
    "a table": (lambda x, at: x + TABLE[: x.shape[1]][at][:, None], -1),
    "an embedding": (lambda x, at: x + functional.embedding(at[:, None], TABLE[: x.shape[1]]), 4),
    "scatter": (lambda x, at: x[..., 0].scatter(1, at[:, None], 1.0), 4),
    "scatter_add": (lambda x, at: x[..., 0].scatter_add(1, at[:, None], x[:, :1, 0]), 4),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_is_held_to_the_calls_own_length(name):
    model, bad = INDEXED[name]
    compiled = merging(model)
    for index, count in ((2, 3), (bad, 2)):
        given = zip(masked(6, 4, 7), (1, index, 2), strict=True)
        calls = [(x, torch.tensor([at])) for (x, _), at in given]
        assert merged_count(compiled, model, calls) == count


@pytest.mark.parametrize(
    "model",
    [
        lambda ids: torch.zeros(len(ids), 9).scatter(1, ids, 1.0),
        lambda ids: torch.zeros(len(ids), 9).scatter_add(1, ids, torch.ones(ids.shape)) > 0,
    ],
)
def test_padded_indices_do_not_write(model):
    compiled = merging(model)
    for rows in (([0, 3], [0, 4, 5]), ([2, 3], [1, 4, 5])):
        assert merged_count(compiled, model, [(torch.tensor([ids]),) for ids in rows]) == 0


@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
@pytest.mark.parametrize(
    "end", [lambda y: y > 0, lambda y: y.argmax(-1), lambda y: y.nan_to_num(), lambda y: y.max(-1)]
)
def test_a_nan_from_the_padding_is_not_turned_into_an_answer(end, executor):
    def model(x, m, shift):
        return end((m / (x + shift)).sum(1))

    compiled = merging(model, executor=executor)
    for last, count in ((3.0, 3), (0.0, 0)):
        given = zip(masked(3, 5, 4), (1.0, 2.0, last), strict=True)
        calls = [(x.abs() + 1, m, torch.full((1, 1, 1), shift)) for (x, m), shift in given]
        assert merged_count(compiled, model, calls) >= count


def test_padding_that_always_leaves_a_nan_is_refused():
    def model(x, m):
        x = x / x.norm(dim=-1, keepdim=True)
        return functional.scaled_dot_product_attention(x, x, x, m.mT.bool())[:, 0, 0].abs() > 2

    compiled, calls = merging(model), masked(5, 6, 5)
    assert merged_count(compiled, model, calls) == 2
    assert "it leaves a NaN at" in compiled.explain(*calls[0])


def test_a_bad_call_does_not_stop_later_ones_from_being_padded():
    def model(ids, scale):
        return functional.embedding(ids, TABLE) * scale[..., None] > 0

    def calls(*lengths):
        return [(torch.randint(70, (1, n)), torch.ones(1, n)) for n in lengths]

    for position, poison in ((0, 70), (1, torch.nan)):
        compiled, bad = merging(model), calls(5, 3)
        assert merged_count(compiled, model, calls(3, 3)) == 2
        bad[1][position][0, 0] = poison
        assert merged_count(compiled, model, bad) == 0
        assert merged_count(compiled, model, calls(5, 3)) == 2


def test_a_call_of_one_token_does_not_stop_later_ones_from_being_padded():
    def model(x, m):
        return (x * m)[:, 1:].sum(1)

    compiled = merging(model)
    compiled(*masked(3)[0])
    merged_count(compiled, model, masked(1, 4))
    assert merged_count(compiled, model, masked(3, 4)) == 2


def test_large_images_are_refused_once_and_on_a_small_input(monkeypatch):
    model, calls = (
        torch.nn.Conv2d(1, 1, 3, padding=1),
        [(torch.randn(1, 1, n, n),) for n in (400, 300)],
    )
    model = torch.nn.Sequential(model, torch.nn.ReLU(), model)
    sizes, marked_run = [], Proof.marked_run

    def note_and_run(proof, form, *args):
        sizes.append(form.sizes)
        return marked_run(proof, form, *args)

    monkeypatch.setattr(Proof, "marked_run", note_and_run)
    compiled = merging(model)
    compiled.compile(*calls[0])
    assert "cannot be padded" in compiled.explain(*calls[0])
    assert merged_count(compiled, model, calls) == 0
    assert [each for each in sizes if each[0] == 1] == [(1, 50, 50)]


def test_long_calls_that_give_their_lengths_are_padded():
    def model(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).sum(1)

    calls = [(torch.randn(1, n, 4), torch.tensor([n])) for n in (200, 203, 201)]
    assert merged_count(merging(model), model, calls) == 3


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (lambda x, at: functional.pad(x.softmax(0), (3, 0))[: len(x)] + at, (2, 0), (6, 0)),
        (lambda x, at: x[1:][at], (4, 1), (4, 3)),
    ],
)
def test_buckets_refuse_what_their_first_call_did_not_show(model, good, bad):
    options = structio.Options(buckets=[structio.Bucket({"x": 0}, [8])])
    compiled = structio.inferenceModel(model, options)
    good, bad = ((torch.randn(length), torch.tensor([at])) for length, at in (good, bad))
    torch.testing.assert_close(compiled(*good), model(*good))
    with pytest.raises(structio.SignatureError, match="changes the model's answer"):
        compiled(*bad)
