"""The reference kernels against Python's own integers."""

from fractions import Fraction

import numpy as np
import torch

from structio.ops import quantized


def integers(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, dtype=dtype)


def rescaled(total, multiplier, zero, low, high):
    """`round` of a Fraction is exact, and goes to even."""
    return min(max(round(Fraction(int(total) * int(multiplier), 65536)) + zero, low), high)


def test_a_layer_is_exact_integer_arithmetic():
    torch.manual_seed(0)
    x, weight = integers(1, 600, 5, 4), integers(6, 300, 3, 2, low=-127)
    bias = integers(6, low=-9999, high=9999, dtype=torch.int32)
    multiplier = torch.tensor([1, 7, 16, 33, 64, 1000], dtype=torch.int32)
    window = ([2, 1], [1, 0], [1, 1], 2)
    result = quantized.conv2d(x, weight, bias, multiplier, *window, -6, 10, -100, 120)

    padded = np.pad(x[0].numpy().astype(np.int64) + 6, [(0, 0), (1, 1), (0, 0)])
    assert result.shape == (1, 6, 3, 3)
    for channel, row, column in np.ndindex(6, 3, 3):
        group = channel // 3 * 300
        patch = padded[group : group + 300, 2 * row : 2 * row + 3, column : column + 2]
        total = (patch * weight[channel].numpy()).sum() + int(bias[channel])
        expected = rescaled(total, multiplier[channel], 10, -100, 120)
        assert result[0, channel, row, column] == expected


def test_halves_round_to_even():
    x, one = torch.arange(-3, 4, dtype=torch.int8)[:, None], torch.ones(1, dtype=torch.int32)
    result = quantized.linear(x, one.to(torch.int8)[None], one * 0, one << 15, 0, 0, -128, 127)
    assert result.view(-1).tolist() == [-2, -1, 0, 0, 0, 1, 2]


def test_quantize_saturates_and_dequantize_undoes_it():
    x = torch.tensor([-torch.inf, -1.0, 0.0, 0.26, 1e9])
    q = quantized.quantize(x, 0.25, -2)
    assert q.tolist() == [-128, -6, -2, -1, 127]
    assert quantized.dequantize(q, 0.25, -2, torch.half).tolist() == [-31.5, -1, 0, 0.25, 32.25]
