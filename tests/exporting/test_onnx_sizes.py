"""ONNX files at sizes that their layers take only just, or that come in as arguments."""

import pytest
import torch
from torch import nn, randn

from tests.exporting.test_onnx_layers import as_file, assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_the_mean_of_nothing_is_nan(tmp_path, dtype):
    def model(x):
        return x[:, 1:].mean(), x[:, : x.shape[1] // 4].mean(1), x[1:].mean((0, 1), keepdim=True)

    run = as_file(tmp_path, model, randn(3, 8).to(dtype))
    for shape in ((2, 1), (1, 3), (4, 9), (3, 70_000)):
        x = torch.rand(shape).to(dtype)
        torch.testing.assert_close(run(x), model(x), equal_nan=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_takes_its_state_as_an_argument(tmp_path, kind):
    layer = kind(4, 3, 2, batch_first=True, bidirectional=True).eval().requires_grad_(False)

    def call(rows, steps):
        state = randn(4, rows, 3)
        return randn(rows, steps, 4), (state, randn(4, rows, 3)) if kind is nn.LSTM else state

    def model(x, state):
        return layer(x.flip(1), layer(x, state)[1])

    run = as_file(tmp_path, model, *call(2, 5))
    for args in (call(1, 1), call(5, 7)):
        assert_close(run(*args), model(*args))


def test_a_cross_product_takes_the_first_dimension_of_size_three(tmp_path):
    def model(x, y):
        return torch.cross(x, y), torch.cross(x[..., :3] @ torch.eye(3), y[..., :3])

    run = as_file(tmp_path, model, randn(4, 5, 3), randn(4, 5, 3))
    for shape in ((3, 3, 3), (2, 3, 3), (3, 1, 4), (1, 2, 3)):
        x, y = randn(shape), randn(shape)
        assert_close(run(x, y), model(x, y))
    with pytest.raises(Exception, match="does not take these sizes"):
        run(randn(2, 2, 4), randn(2, 2, 4))


def test_a_convolution_takes_a_group_for_each_row(tmp_path):
    def model(x, filters):
        rows, joined = len(x), x.flatten(0, 1)
        bias = filters.sum((2, 3, 4)).flatten()
        return (
            torch.conv2d(joined[None], filters.flatten(0, 1), bias, (2, 1), (1, 2), (1, 2), rows),
            torch.conv2d(joined, filters.flatten(0, 1), padding="same", groups=rows),
            torch.conv1d(x[..., 0], filters[0, ..., 0], stride=rows, dilation=rows % 2 + 1),
        )

    run = as_file(tmp_path, model, randn(2, 3, 8, 9), randn(2, 4, 3, 3, 2))
    for args in [
        (randn(1, 3, 7, 7), randn(1, 2, 3, 2, 3)),
        (randn(5, 2, 9, 6), randn(5, 1, 2, 3, 3)),
    ]:
        assert_close(run(*args), model(*args))


def test_a_refusal_gives_the_reason_of_the_operations_own_rule(tmp_path):
    def model(x):
        return torch.conv_transpose1d(x, x.new_ones(x.shape[1], 1, 1), groups=x.shape[1])

    with pytest.raises(Exception, match="its groups, strides, padding and dilation must not vary"):
        as_file(tmp_path, model, randn(2, 3, 4))


def test_a_dilated_window_that_holds_only_padding_gives_minus_infinity(tmp_path):
    def model(x):
        return torch.max_pool2d(x, 2, 1, 1, 2)

    run = as_file(tmp_path, model, randn(2, 2, 5, 5))
    for x in (randn(1, 2, 4, 1), randn(3, 2, 6, 7)):
        assert_close(run(x), model(x))
