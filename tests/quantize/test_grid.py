import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from structio.ops import quantized
from structio.quantize.grid import Grid, WeightFormat, quantize_layer

ENDS = st.one_of(st.just(0.0), st.floats(1e-12, 1e12))


@settings(max_examples=200)
@given(ENDS, ENDS)
def test_a_grid_holds_its_range_and_wastes_little(below, above):
    scale, zero = Grid.covering(-below, above)
    assert zero % 2 == 0
    assert (zero + 128) * scale >= below * (1 - 1e-6)
    assert (127 - zero) * scale >= above * (1 - 1e-6)
    assert 0 < scale <= max((below + above) / 252, 1e-19)


def layer(weight, bias, form, means=None, source=0.02, result=0.1):
    means = torch.zeros(weight.shape[1]) if means is None else means
    grids = Grid(source, 0), Grid(result, 0)
    return quantize_layer(weight.double(), bias.double(), *grids, means.double(), form)


@pytest.mark.parametrize("limit", [64, 127])
def test_each_channel_or_only_the_largest_fills_the_range(limit):
    weight = torch.linspace(-1, 1, 32).repeat(3, 1) * torch.tensor([[1], [10], [100]])
    each, _, multipliers = layer(weight, torch.zeros(3), WeightFormat(True, limit))
    assert all(limit - 1 <= peak <= limit for peak in each.amax(1).tolist())
    assert torch.equal(each, -each.flip(1))
    assert multipliers.unique().numel() == 3

    whole, _, multipliers = layer(weight, torch.zeros(3), WeightFormat(False, limit))
    assert whole.amax(1).tolist() == [1, round(limit / 10), limit]
    assert multipliers.unique().numel() == 1


def test_a_dead_channel_keeps_its_bias():
    tensors = layer(torch.tensor([[0.0, 0.0], [1e-20, 0]]), torch.tensor([3, -5]), WeightFormat())
    x = torch.tensor([100, -100], dtype=torch.int8)
    assert quantized.linear(x, *tensors, 0, 0, -128, 127).tolist() == [30, -50]


def test_a_wide_layer_does_not_overflow():
    tensors = layer(torch.ones(1, 200_000), torch.zeros(1), WeightFormat(), source=1, result=1)
    x = torch.full((200_000,), 127, dtype=torch.int8)
    assert quantized.linear(x, *tensors, -128, 0, -128, 127).item() == 127


def test_the_bias_cancels_rounding_for_the_mean_input():
    weight = torch.tensor([[1.0] + [0.003] * 500])
    x = torch.full((501,), 100, dtype=torch.int8)
    tensors = layer(weight, torch.zeros(1), WeightFormat(), means=x * 0.02)
    assert tensors[0][0, 1:].count_nonzero() == 0
    assert quantized.linear(x, *tensors, 0, 0, -128, 127).item() == 50
