"""A call may be spelled in any way that the model cannot tell, live or from a file."""

import contextlib
import functools

import pytest
import torch
from torch import nn, randn

from structio import Options, TraceError, inferenceModel
from tests.helpers import assert_matches_eager, assert_same, saved_and_loaded
from tests.models import MODELS

X, Y = torch.tensor([1.0, 2.0]), torch.tensor([5.0, 3.0])
SPELLINGS = [
    ((), {"x": X, "y": Y}),
    ((), {"y": Y, "x": X}),
    ((X,), {"y": Y}),
    ((X, Y), {}),
    ((X, Y), {"mode": None}),
    ((X, Y, None, 2), {}),
    ((X,), {"scale": 2, "y": Y}),
]


def inner(x, y, mode=None, scale=2):
    return (x - y) * scale + (mode or 0)


def passes_on(*args, **kwargs):
    return inner(*args, **kwargs)


def pops_its_own(*args, **kwargs):
    gain = kwargs.pop("gain", 3)
    found = [kwargs.get(f"with_{name}") for name in "ab"]
    return inner(*args, **kwargs) * gain, found, "old" in kwargs


def counts(*args, **kwargs):
    return inner(*args, **kwargs) + len(args)


def lists_keywords(*args, **kwargs):
    return inner(*args, **kwargs), list(kwargs)


def loops(*args, **kwargs):
    return inner(*args, **kwargs), [key.upper() for key in kwargs]


def asks_for_presence(*args, **kwargs):
    return inner(*args, **kwargs), "mode" in kwargs


def has_another_default(*args, **kwargs):
    return inner(*args, **kwargs), kwargs.get("mode", "absent")


def doubles_a_keyword(*args, **kwargs):
    if kwargs.get("y") is not None:
        kwargs["y"] = kwargs["y"] * 2
    return inner(*args, **kwargs)


def sets_a_default(*args, **kwargs):
    if len(args) < 4:
        kwargs.setdefault("scale", 7)
    return inner(*args, **kwargs)


def takes_the_first(*args, **kwargs):
    return inner(*args, **kwargs) + (args[0] if args else 0)


def returns_them(*args, **kwargs):
    return inner(*args, **kwargs), args, kwargs


def unpacks_elsewhere(*args, **kwargs):
    return inner(*args, **kwargs), list(dict(**kwargs))


def reads_its_variables(*args, **kwargs):
    return inner(*args, **kwargs), len(locals()["args"])


def asks_a_closure(*args, **kwargs):
    return inner(*args, **kwargs), (lambda: len(kwargs))()


def drops_keywords(*args, **kwargs):
    return inner(*args) if len(args) > 1 else inner(*args, **kwargs) + 1


def decorated(decorator):
    return functools.wraps(inner)(decorator)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [0, 3, 5])
@pytest.mark.parametrize(
    "model", [decorated(passes_on), decorated(pops_its_own), torch.no_grad()(inner)]
)
def test_a_decorator_that_cannot_tell_costs_no_trace(model, first, dynamic):
    compiled = inferenceModel(model, Options(dynamic=dynamic))
    compiled(*SPELLINGS[first][0], **SPELLINGS[first][1])
    for run in (saved_and_loaded(compiled), compiled):
        for args, kwargs in SPELLINGS:
            assert_matches_eager(run, model, *args, **kwargs)
    assert compiled.cache_info().traces == 1


TELLING = [
    *(counts, lists_keywords, loops, asks_for_presence, has_another_default, doubles_a_keyword),
    *(sets_a_default, takes_the_first, returns_them, unpacks_elsewhere, reads_its_variables),
    *(asks_a_closure, drops_keywords),
]


@pytest.mark.parametrize("first", [0, 3, 4])
@pytest.mark.parametrize("decorator", TELLING)
def test_a_decorator_that_can_tell_gets_eagers_answer_or_an_error(decorator, first):
    model = decorated(decorator)
    compiled = inferenceModel(model)
    compiled(*SPELLINGS[first][0], **SPELLINGS[first][1])
    loaded, refusals = saved_and_loaded(compiled), []
    for args, kwargs in SPELLINGS:
        assert_matches_eager(compiled, model, *args, **kwargs)
        try:
            assert_matches_eager(loaded, model, *args, **kwargs)
        except TraceError as error:
            refusals.append(str(error))
    assert refusals and all("the order and naming of the arguments" in text for text in refusals)


def test_a_default_that_the_model_filled_in_is_not_taken_for_any_number_or_tensor():
    @torch.no_grad()
    def model(x, scale=2, bias=X):
        return x * scale + bias

    compiled = inferenceModel(model, Options(dynamic=True))
    compiled(Y)
    loaded = saved_and_loaded(compiled)
    for _ in range(2):
        for kwargs in ({"scale": 2}, {"scale": 3}, {"bias": Y * 2}):
            assert_matches_eager(compiled, model, Y, **kwargs)
    assert_matches_eager(loaded, model, x=Y, scale=2)
    with pytest.raises(TraceError, match="scale no longer has its default"):
        loaded(x=Y, scale=3)


class Layer(nn.Module):
    def forward(self, x, a=None, **kwargs):
        return x * a - kwargs["b"]


class Joining(nn.Module):
    def forward(self, x, **kwargs):
        return torch.cat([x, *kwargs.values()])


class Outer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, **kwargs):
        return self.layer(x, **kwargs)


def hooked():
    model = Outer(Layer())
    model.layer.register_forward_hook(lambda m, a, k, out: (out, list(k)), with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("model", "traces"),
    [
        (Outer(Layer()), 1),
        (Outer(Joining()), 2),
        (Outer(lambda x, **kwargs: list(dict(**kwargs))), 2),
        (Outer(lambda x, **kwargs: {**kwargs}), 2),
        (hooked(), 2),
    ],
)
def test_the_order_of_further_keywords_counts_only_if_something_reads_it(model, traces):
    compiled = inferenceModel(model)
    compiled(randn(2), a=X, b=Y)
    first = saved_and_loaded(compiled)
    with pytest.raises(TraceError, match="order") if traces > 1 else contextlib.nullcontext():
        assert_matches_eager(first, model, b=Y, x=randn(2), a=X)
    assert_matches_eager(compiled, model, randn(2), b=Y, a=X)
    for run in (compiled, saved_and_loaded(compiled)):
        assert_matches_eager(run, model, randn(2), a=X, b=Y)
        assert_matches_eager(run, model, x=randn(2), b=Y, a=X)
    assert compiled.cache_info().traces == traces


def test_a_hook_that_ignores_the_arguments_costs_no_trace():
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, args, result: result * 2)
    compiled = inferenceModel(model)
    assert_matches_eager(compiled, model, X)
    assert_matches_eager(compiled, model, input=X)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("name", ["minilm", "distilgpt2"])
def test_transformers_takes_any_spelling_with_one_trace(name):
    model, calls = MODELS[name]()
    ids, mask = calls[-1][1].values()
    compiled = inferenceModel(model, Options(dynamic=True))
    extras = {"return_dict": True, "output_hidden_states": False}
    with torch.no_grad():
        expected = compiled(input_ids=ids, attention_mask=mask, **extras)
        for run in (compiled, saved_and_loaded(compiled)):
            reverse = dict(reversed(extras.items()))
            assert_same(run(**reverse, attention_mask=mask, input_ids=ids), expected)
            assert_same(run(ids, position_ids=None, attention_mask=mask, **extras), expected)
    assert compiled.cache_info().traces == 1


def test_a_class_with_its_own_new_may_read_the_order_as_it_is_initialised():
    class Holder:
        def __new__(cls, **named):
            return super().__new__(cls)

        def __init__(self, **named):
            self.first = next(iter(named.values()))

    def model(**named):
        return Holder(**named).first * 2

    compiled = inferenceModel(model)
    assert_same(compiled(a=X, b=Y), X * 2)
    assert_same(compiled(b=Y, a=X), Y * 2)
