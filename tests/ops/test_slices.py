import pytest
import torch

import structio
from structio import dynamic_slice, dynamic_update

X = torch.arange(24.0).view(3, 8)


@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.parametrize("as_start", [torch.tensor, lambda n: torch.tensor([n], dtype=torch.int32)])
def test_one_trace_slices_at_every_start(step, as_start):
    def model(x, start):
        return dynamic_slice(x, -1, start, 4, step)

    compiled = structio.inferenceModel(model)
    for start in range(5):
        for run in (model, compiled):
            assert torch.equal(run(X, as_start(start)), X[:, start : start + 4 : step])
    assert compiled.cache_info().traces == 1


def test_one_trace_updates_at_every_start_and_leaves_the_input():
    def model(x, src, start):
        return dynamic_update(x, src, 1, start, 2)

    compiled, x, src = structio.inferenceModel(model), X.clone(), -torch.ones(3, 2)
    for start in range(7):
        expected = X.clone()
        expected[:, start : start + 2] = src
        for run in (model, compiled):
            assert torch.equal(run(x, src, torch.tensor(start)), expected)
    assert torch.equal(x, X)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("start", [-1, 7])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, start: dynamic_slice(x, 1, start, 2, 1),
        lambda x, start: dynamic_update(x, x[:, :2], 1, start, 2),
    ],
)
def test_a_slice_that_does_not_fit_raises(model, start):
    compiled = structio.inferenceModel(model)
    compiled(X, torch.tensor(0))
    for run in (model, compiled):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            run(X, torch.tensor(start))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dynamic_slice(X, 2, torch.tensor(0), 1, 1), "cannot use dim=2"),
        (lambda: dynamic_slice(X, 0, 1, 1, 1), "start as a tensor of one integer, not int"),
        (lambda: dynamic_slice(X, 0, torch.tensor(0.5), 1, 1), "not torch.float32"),
        (lambda: dynamic_slice(X, 0, torch.tensor([0, 1]), 1, 1), r"of shape \[2\]"),
        (lambda: dynamic_slice(X, 0, torch.tensor(0), 4, 1), "size from 0 to 3, not 4"),
        (lambda: dynamic_slice(X, 0, torch.tensor(0), 1, 0), "positive integer step"),
        (lambda: dynamic_slice([1], 0, torch.tensor(0), 1, 1), "takes a tensor, not list"),
        (lambda: dynamic_update(X, X, 0, torch.tensor(0), 1), r"src as .* shape \[1, 8\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(structio.Error, match=message):
        call()
