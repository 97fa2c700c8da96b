"""Each element gets eager's random number, however its tensor lies in memory."""

import pytest
import torch
import torch.nn.functional as F

import structio
from structio import Options, TraceError, inferenceModel
from tests.helpers import assert_same, with_gaps


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


LAYOUTS = [
    torch.clone,
    channels_last,
    lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    lambda x: channels_last(torch.cat([x, x], 1))[:, :3],
]
DRAWS = {
    "dropout": F.dropout,
    "dropout in place": lambda x: F.dropout(x, inplace=True),
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "probabilities": lambda x: x.bernoulli_(torch.linspace(0, 1, 5)),
    "rand_like": torch.rand_like,
    "blank": lambda x: torch.empty_like(x).normal_(),
    "overwritten": lambda x: torch.randn_like(x.copy_(x.mT.contiguous().mT * 2)),
    "overwritten by it": lambda x: torch.rand_like(torch.zeros(x.shape).copy_(x)),
}


def assert_draws_alike(compiled, model, x, layout):
    def draw(function):
        torch.manual_seed(0)
        return function(given := layout(x.clone())), given, torch.rand(1)

    assert_same(draw(compiled), draw(model))


@pytest.mark.parametrize("executor", ["host", "simulator"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("model", DRAWS.values(), ids=DRAWS)
def test_a_draw_follows_the_layout(model, dynamic, executor):
    for layout in LAYOUTS:
        compiled = inferenceModel(model, Options(executor, dynamic=dynamic))
        for rows, width in ((1, 1), (2, 4), (3, 1), (1, 6)) if dynamic else ((2, 4),):
            assert_draws_alike(compiled, model, torch.rand(rows, 3, width, 5), layout)


def test_an_exported_program_draws_alike():
    def model(x):
        return F.dropout(y := channels_last(x)) + torch.empty_like(y).normal_()

    x = torch.rand(2, 3, 4, 5)
    exported = structio.export(inferenceModel(model), x)
    run = exported.program.module()
    assert_draws_alike(lambda x: exported.rebuild_outputs(run(x)), model, x, torch.clone)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (lambda x: x.normal_(), with_gaps),
        (lambda x: torch.rand(x.shape, out=x), channels_last),
        (lambda x: torch.bernoulli(x / 2, out=x), channels_last),
    ],
)
def test_a_draw_that_no_functional_operation_repeats_is_refused(wrap, model, layout):
    x = torch.rand(2, 3, 4, 5)
    assert_draws_alike(wrap(model), model, x, torch.clone)
    with pytest.raises(TraceError, match="into a tensor that is not contiguous"):
        wrap(model)(layout(x))
