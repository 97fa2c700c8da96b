import itertools

import numpy as np
import pytest
import torch

import structio
from structio.ops import DECOMPOSITIONS, moe_gating_top_k_softmax
from structio.testing import Tester

OPERATION = torch.ops.structio.moe_gating_top_k_softmax.default


def route(probabilities, finished, k):
    """Pick the first largest probability, `k` times over."""
    left, rows = probabilities.astype(np.float64), np.arange(len(probabilities))
    picks = []
    for _ in range(k):
        picks.append(left.argmax(1))
        left[rows, picks[-1]] = -1
    experts = np.stack(picks, 1)
    y = probabilities[rows[:, None], experts]
    if finished is not None:
        experts[finished] = probabilities.shape[1]
    numbers = rows[:, None] + np.arange(k) * len(rows)
    return y, experts.astype(np.int32), numbers.astype(np.int32)


@pytest.mark.parametrize(
    ("rows", "experts", "dtype"),
    list(itertools.product([10, 430, 520], [200, 1256, 5120], [np.float16, np.float32])),
)
def test_matches_numpy(rows, experts, dtype):
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (rows, experts)).astype(dtype)
    finished = generator.random(rows) < 0.3
    powers = np.exp(x.astype(np.float64))
    probabilities = (powers / powers.sum(1, keepdims=True)).astype(dtype)
    nine = route(probabilities, finished, 9)
    # In float16 a probability that torch rounds the other way makes or breaks a tie.
    contenders = probabilities >= nine[0][:, -1:] * 0.998
    rounded_apart = contenders & (torch.tensor(x).softmax(1).numpy() != probabilities)
    alike = ~rounded_apart.any(1) | (dtype is np.float32)
    assert alike.mean() > 0.98

    tester = Tester(moe_gating_top_k_softmax, (torch.tensor(x), torch.tensor(finished), 9))
    tester.export().lower().run_method_and_compare_outputs(atol=0, rtol=0)
    for k in (2, 4, 5, 9):
        result = moe_gating_top_k_softmax(torch.tensor(x), torch.tensor(finished), k)
        y, chosen, numbers = (part.numpy() for part in result)
        expected_y, expected_chosen, expected_numbers = (part[:, :k] for part in nine)
        np.testing.assert_allclose(y, expected_y, rtol=1e-3 if dtype is np.float16 else 1e-5)
        np.testing.assert_array_equal(numbers, expected_numbers, strict=True)
        assert (y.dtype, chosen.dtype) == (dtype, np.int32)
        np.testing.assert_array_equal(chosen[alike], expected_chosen[alike])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("function", [moe_gating_top_k_softmax, DECOMPOSITIONS[OPERATION]])
@pytest.mark.parametrize("k", [1, 3, 40])
def test_ties_go_to_the_lowest_expert(dtype, function, k):
    torch.manual_seed(0)
    x = torch.randint(0, 12, (2, 25, 40)).to(dtype)
    x[0, 0], x[0, 1, 2:], x[0, 2] = 0, -torch.inf, torch.arange(40) / 8
    expected = route(x.softmax(-1).view(50, 40).double().numpy(), None, k)
    for actual, wanted in zip(function(x, None, k), expected, strict=True):
        assert actual.shape == (2, 25, k)
        assert actual.is_contiguous()
        assert actual.view(50, k).tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_row_of_nan_takes_the_first_experts(dtype):
    y, experts, _ = moe_gating_top_k_softmax(torch.full((1, 300), torch.nan, dtype=dtype), k=3)
    assert y.isnan().all()
    assert experts.tolist() == [[0, 1, 2]]


def test_no_rows():
    assert [part.shape for part in moe_gating_top_k_softmax(torch.ones(0, 4), k=2)] == [(0, 2)] * 3


def test_gradient_flows_through_y():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    finished = torch.tensor([True, False, False])
    assert torch.autograd.gradcheck(lambda x: moe_gating_top_k_softmax(x, finished, 2)[0], (x,))


@pytest.mark.parametrize(
    "args",
    [
        (torch.randn(5, 7, requires_grad=True), torch.arange(5) > 2, 3),
        (torch.randn(7, 2, 5).half().permute(1, 2, 0), None, 1),
    ],
)
def test_opcheck(args):
    assert set(torch.library.opcheck(OPERATION, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(4),), r"shape \[rows..., experts\]"),
        ((torch.ones(2, 4).long(),), "floating-point x"),
        ((torch.ones(2, 4), None, 5), "k from 1 to 4, but got 5"),
        ((torch.ones(2, 4), None, 2.0), "integer k"),
        ((torch.ones(2, 4), 2), "tensor or None as finished"),
        ((torch.ones(2, 4), torch.ones(2)), r"torch.bool of shape \[2\], but got torch.float32"),
        ((torch.ones(2, 4), torch.ones(1).bool()), r"of shape \[1\]"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises(structio.Error, match=message):
        moe_gating_top_k_softmax(*args)
