"""`Options(fallback="eager")`, and the warning about traces that do not pay."""

import random
import warnings

import pytest
import torch
from torch import nn, randn

from structio import Error, Options, inferenceModel
from tests.helpers import Fn, assert_matches_eager


def test_refused_signature_runs_eagerly_and_is_logged_once(caplog):
    model = nn.Linear(3, 2)
    compiled = inferenceModel(model, Options(fallback="eager"))
    for rows in (1, 2, 3, 1, 4):
        assert_matches_eager(compiled, model, randn(rows, 3))
    info = compiled.cache_info()
    assert (info.hits, info.traces, info.fallbacks) == (1, 1, 3)
    assert "fallbacks=3" in repr(info)
    assert len(caplog.records) == 1 and "Shape mismatch" in caplog.text


def test_refused_model_has_its_effects_once_and_is_traced_once(capsys):
    def body(module, x, log):
        print("ran")
        module.total += 1
        log.append(x.add_(1).sum())
        return x + random.random()

    model = Fn(body, total=torch.zeros(()))
    compiled, x, printed = inferenceModel(model, Options(fallback="eager")), torch.zeros(2), []
    for step in range(1, 5):
        random.seed(step)
        result = compiled(x, log := [])
        assert result[0] == step + torch.tensor(random.Random(step).random())
        assert model.total == x[0] == step and len(log) == 1
        printed.append(capsys.readouterr().out.count("ran"))
    assert printed[1:] == [1, 1, 1] and compiled.cache_info().fallbacks == 4


def test_compiled_variants_are_still_used_after_a_refusal():
    compiled = inferenceModel(lambda x: x * range(99)[x], Options(fallback="eager"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for value in [*range(20), 3]:
            assert compiled(torch.tensor(value)) == value**2
    assert (compiled.cache_info().hits, compiled.cache_info().fallbacks) == (1, 4)


def test_the_models_own_exception_is_no_fallback():
    compiled = inferenceModel(nn.Linear(3, 2), Options(fallback="eager"))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(randn(2, 4))
    assert compiled.cache_info().fallbacks == 0


@pytest.mark.parametrize(
    "given", [{"fallback": True}, {"fallback": "eager", "device_iterations": 2}]
)
def test_bad_fallback_is_refused(given):
    with pytest.raises(Error, match="fallback"):
        Options(**given)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"max_signatures": None}, r"dynamic=True"),
        ({"dynamic": True}, r"test_fallback.py.*range\(\)"),
    ],
)
def test_tracing_that_does_not_pay_warns_once(options, remedy):
    compiled = inferenceModel(lambda x: x * range(99)[len(x)], Options(**options))
    with pytest.warns(RuntimeWarning, match=remedy) as caught:
        for rows in range(25):
            compiled(randn(rows))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_tracing_that_pays_is_quiet():
    compiled = inferenceModel(torch.relu, Options(max_signatures=None))
    for call in range(300):
        compiled(randn(call // 20))
    assert compiled.cache_info().traces == 15
