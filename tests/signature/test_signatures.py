import contextlib
import inspect
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn

import structio
from structio import SignatureError, inferenceModel
from structio.signature.binding import Parameters
from structio.signature.compare import Signature
from structio.signature.fast_check import MISS, emit_check
from structio.source import Source
from tests.helpers import assert_matches_eager
from tests.tree.trees import edited, grow, plans


@settings(max_examples=400)
@given(st.data())
def test_fast_check_accepts_exactly_when_the_comparison_finds_nothing(data):
    plan = data.draw(plans)
    parameters = Parameters.of("f", lambda x: None)
    first, tree = parameters.bind([grow(plan)], {}), grow(data.draw(edited(plan)))
    second = parameters.bind([tree], {})
    source = Source()
    emit_check(source, first, torch.empty(0), distinct=True)
    accepted = source.define("check", "args, kwargs")((tree,), {}) is not MISS
    mismatches = Signature(first.flat.structure, 1).mismatches(Signature(second.flat.structure, 1))
    assert accepted == (not list(mismatches)) == (first.flat.structure == second.flat.structure)


class Classifier(nn.Module):
    def forward(self, batch, scale=1):
        return batch["ids"] * scale


def test_error_tells_apart_objects_that_print_alike():
    compiled = inferenceModel(lambda x, layer: layer(x))
    compiled(randn(2), nn.ReLU())
    with pytest.raises(SignatureError, match=r"ReLU\(\) but got another object that prints alike"):
        compiled(randn(2), nn.ReLU())


def test_error_lists_every_mismatch_by_path():
    compiled = inferenceModel(Classifier())
    compiled({"ids": randn(8, 4), "extra": {"mask": randn(1), "n": [1, 2]}, "t": randn(1)})
    with pytest.raises(SignatureError) as caught:
        compiled({"ids": randn(8, 3).double(), "extra": {"n": [1], "new": 0}, "t": None}, 2)
    assert str(caught.value).splitlines() == [
        "Classifier.forward was compiled for other arguments.",
        "  Data type mismatch for batch['ids']: expected torch.float32 but got torch.float64.",
        "  Shape mismatch for batch['ids']: "
        "expected torch.Size([8, 4]) but got torch.Size([8, 3]).",
        "  Keys mismatch for batch['extra']: Missing arguments: mask. Unexpected arguments: new.",
        "  Length mismatch for batch['extra']['n']: expected 2 but got 1.",
        "  Type mismatch for batch['t']: expected torch.Tensor but got NoneType.",
        "  Value mismatch for scale: expected 1 but got 2.",
        "Call destroy() to compile for the new arguments, "
        "or allow more with Options(max_signatures=...).",
    ]
    last = caught.value.mismatches[-1]
    assert (last.path, last.expected, last.actual) == ("scale", 1, 2)
    assert len(caught.traceback) == 3


def test_other_device_is_a_mismatch():
    compiled = inferenceModel(torch.neg)
    compiled(randn(2))
    with pytest.raises(SignatureError, match="expected cpu but got meta"):
        compiled(randn(2, device="meta"))


@pytest.mark.parametrize(("first", "second"), [(1, True), (1, 1.0), (0.0, -0.0), ((1,), [1])])
def test_equal_constants_that_a_model_can_tell_apart_differ(first, second):
    compiled = inferenceModel(lambda k: k)
    compiled(first)
    with pytest.raises(SignatureError, match="mismatch for k"):
        compiled(second)


def test_equivalent_spellings_share_one_trace(wrap):
    def model(a, b=torch.ones(2), /, c=3, *, d=None):  # noqa: B008
        return (a - b) * c

    compiled = wrap(model)
    for _ in range(2):
        assert_matches_eager(compiled, model, randn(2))
        assert_matches_eager(compiled, model, randn(2), randn(2), 3)
        assert_matches_eager(compiled, model, randn(2), d=None, c=3)
    assert compiled.cache_info()[:3] == (5, 1, 1)


def test_hook_that_sees_the_spelling_gets_the_callers_and_shares_the_executable():
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda _m, args, out: (out, len(args)))
    compiled = inferenceModel(model)
    seen += [compiled(randn(2))[1], compiled(input=randn(2))[1], compiled(randn(2))[1]]
    assert seen == [1, 0, 1]
    assert compiled.cache_info().compiles == 1


def test_star_arguments(wrap):
    def model(a, /, *rest, scale=2, **named):
        return torch.cat([a * scale, *rest, *named.values()]), list(named)

    compiled = wrap(model)
    assert_matches_eager(compiled, model, randn(1), randn(2), z=randn(1), a=randn(3))
    assert_matches_eager(compiled, model, randn(1), randn(2), a=randn(3), z=randn(1))
    with pytest.raises(
        SignatureError, match="positional arguments mismatch: expected 2 arguments but got 1"
    ):
        compiled(randn(1), z=randn(1), a=randn(3))
    with pytest.raises(SignatureError, match=r"Missing arguments: z\."):
        compiled(randn(1), randn(2), a=randn(3))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "Mandatory parameter batch missing"),
        ((1, 2, 3), {}, "Too many positional arguments"),
        ((1,), {"batch": 1}, "batch was passed twice"),
        ((1,), {"size": 1}, "Unexpected arguments: size"),
    ],
)
def test_call_that_python_would_refuse(args, kwargs, message):
    with pytest.raises(structio.Error, match=message) as caught:
        inferenceModel(Classifier())(*args, **kwargs)
    assert isinstance(caught.value, TypeError)


def test_keywords_that_look_like_code_or_our_names_stay_data():
    names = ["self", "args", "v1", "a'\n)", "__import__('os')._exit(1)"]
    compiled = inferenceModel(lambda **named: {name: value + 1 for name, value in named.items()})
    for _ in range(2):
        assert compiled(**{name: torch.zeros(()) for name in names}) == dict.fromkeys(names, 1)


def test_wrapper_shows_the_models_parameters():
    assert list(inspect.signature(inferenceModel(Classifier())).parameters) == ["batch", "scale"]


class Tokenizer:
    def __init__(self):
        self.size, self.native = 3, threading.Lock()


def test_opaque_keyword_may_be_handed_down_and_ignored(wrap):
    def inner(x, **kwargs):
        return x * len(kwargs), kwargs.get("tokenizer")

    compiled = wrap(lambda x, **kwargs: inner(x, **kwargs))
    for tokenizer in (Tokenizer(), Tokenizer()):
        result = compiled(x := randn(2), tokenizer=tokenizer, lock=threading.Lock())
        assert torch.equal(result[0], x * 2) and result[1] is tokenizer
    assert compiled.cache_info().traces == 1


def test_call_with_an_opaque_keyword_is_saved_and_loaded(tmp_path):
    compiled, x = inferenceModel(lambda x, **kwargs: x * 2), randn(2)
    compiled.compileAndExport(tmp_path / "m", x, tokenizer=Tokenizer())
    assert torch.equal(structio.load(tmp_path / "m")(x, tokenizer=Tokenizer()), x * 2)


SHARED = Tokenizer()


@pytest.mark.parametrize(
    "use",
    [
        lambda value: value.size,
        lambda value: value + 1,
        lambda value: value > 1,
        lambda value: -value,
        lambda value: int(value),
        lambda value: len(repr(value)),
        lambda value: setattr(value, "size", 4),
        lambda value: value is SHARED,
        lambda value: type(value) is Tokenizer,
        lambda value: id(value) % 7,
    ],
)
def test_opaque_keyword_that_is_used_is_refused(use):
    def model(x, **kwargs):
        with contextlib.suppress(Exception):
            return x, use(kwargs["tokenizer"])

    with pytest.raises(structio.TraceError, match="uses tokenizer, a Tokenizer"):
        inferenceModel(model)(torch.ones(2), tokenizer=SHARED)
    assert SHARED.size == 3


def is_shared(value):
    return value is SHARED


@pytest.mark.parametrize(
    "model",
    [
        lambda x, **extra: x * sum(value is SHARED for value in dict(extra).values()),
        lambda x, **extra: x * sum(is_shared(value) for value in extra.values()),
        lambda x, **extra: x * sum(map(lambda v, test=is_shared: test(v), (*extra.values(),))),
        lambda x, **extra: x * sum(extra[key] is SHARED for key in extra),
        lambda x, **extra: x * sum(type(value) is Tokenizer for value in extra.values()),
        lambda x, **extra: x * len([key for key, value in extra.items() if value is SHARED]),
        lambda x, **extra: x * (id(SHARED) in map(id, extra.values())),
        lambda x, **extra: x * sum([extra[key] is SHARED for key in extra]),
    ],
)
def test_opaque_keyword_that_a_loop_may_recognise_is_refused(model):
    with pytest.raises(structio.TraceError, match="uses tokenizer, a Tokenizer"):
        inferenceModel(model)(torch.ones(2), tokenizer=SHARED)


def test_loop_may_pass_over_an_opaque_keyword():
    def model(x, **extra):
        return x * sum(isinstance(value, Tokenizer) for value in extra.values())

    assert torch.equal(inferenceModel(model)(x := randn(2), tokenizer=SHARED, other=1), x)
