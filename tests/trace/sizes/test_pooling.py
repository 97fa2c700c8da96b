"""A pool whose window is a size of its input takes one trace, and a scale of attention does too."""

import pytest
import torch
from torch import randn
from torch.nn import functional as F

from structio import Options, inferenceModel
from tests.helpers import assert_matches_eager

SHAPES = [(2, 3, 4, 4), (1, 2, 5, 7), (3, 1, 6, 9)]


def traces(function, calls):
    compiled = inferenceModel(function, Options(dynamic=True))
    for call in calls:
        assert_matches_eager(compiled, function, *call)
    return compiled.cache_info().traces


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: F.avg_pool2d(x, x.size(2)),
        lambda x: F.avg_pool3d(input=x, kernel_size=x.shape[1:], stride=1),
        lambda x: F.avg_pool1d(x[0], kernel_size=x.size(3)),
        lambda x: F.max_pool1d(x[0].transpose(1, 2), x.size(2)).squeeze(2),
        lambda x: F.max_pool2d(x, (x.size(-2), x.size(-1))).view(len(x), -1),
    ],
)
def test_a_global_pool_takes_one_trace(function):
    assert traces(function, [[randn(shape)] for shape in SHAPES]) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x, x.size(2)),
        lambda x: F.avg_pool2d(x, x.size(2), ceil_mode=True),
        lambda x: F.avg_pool2d(x, x.shape[2:], divisor_override=3),
        lambda x: F.avg_pool2d((x * 9).long(), x.shape[2:]),
        lambda x: F.max_pool2d(x, x.shape[2:], padding=1),
        lambda x: F.max_pool2d(x, x.size(2), 1),
        lambda x: F.max_pool2d(x, x.shape[2:], return_indices=True),
    ],
)
def test_any_other_pool_gives_eagers_answer(function):
    traces(function, [[randn(shape)] for shape in (*SHAPES, (2, 3, 4, 9))])


def test_a_window_that_is_too_large_raises_as_in_eager():
    compiled = inferenceModel(lambda x: F.avg_pool2d(x, x.size(3)), Options(dynamic=True))
    compiled(randn(1, 1, 4, 4))
    with pytest.raises(RuntimeError, match="too small"):
        compiled(randn(1, 1, 4, 5))


def test_attention_takes_any_positive_scale_in_one_trace():
    def attend(x, scale):
        return F.scaled_dot_product_attention(query=x, key=x, value=x, is_causal=True, scale=scale)

    x = randn(1, 2, 3, 4, dtype=torch.float64)
    assert traces(attend, [(x, scale) for scale in (0.5, 0.25, 3.0)]) == 1
    assert traces(attend, [(x, scale) for scale in (0.5, 0.0, -1.0)]) == 3
