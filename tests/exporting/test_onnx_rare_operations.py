"""Operations that few models use, in ONNX files with fixed sizes and with sizes that vary."""

import pytest
import torch
from torch import nn, randn

import structio
from structio import Options, inferenceModel
from tests.exporting.test_onnx_layers import as_file, assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_fake_quantization_rounds_as_eager_does(tmp_path, dtype, dynamic):
    scales, zeros = torch.tensor([0.1, 0.3, 0.07]), torch.tensor([0, 3, -2], dtype=torch.int32)

    def model(x, y):
        return (
            torch.fake_quantize_per_tensor_affine(y, 0.1, 2, 0, 15),
            torch.fake_quantize_per_tensor_affine(y, scales[1], zeros[1], -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
        )

    halves = ((torch.arange(-40, 40) + 0.5) * scales[:, None]).to(dtype)
    run = as_file(tmp_path, model, halves * 0, halves * 0, dynamic=dynamic)
    odd = halves.clone()
    odd[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    torch.testing.assert_close(run(halves, odd), model(halves, odd))


def test_a_sum_of_weights_that_cancels_is_no_reason_to_refuse_a_file(tmp_path):
    logs = randn(1000, generator=torch.Generator().manual_seed(0))
    logs -= logs.mean()

    def model(x):
        return x + 1, logs.sum()

    x = randn(3)
    assert_close(as_file(tmp_path, model, x)(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_infinite_slope_gives_eagers_answer_or_an_error(tmp_path, dynamic):
    def model(x, slopes):
        return x.prelu(slopes)

    usual = randn(3, 2, 4), randn(2)
    odd = torch.zeros(3, 2, 4), torch.tensor([torch.inf, 0.5])
    compiled = structio.inferenceModel(model, structio.Options("onnxruntime", dynamic=dynamic))
    for args in (usual, odd):
        assert_close(compiled(*args), model(*args))
    with pytest.raises(Exception, match="slopes that are not finite"):
        as_file(tmp_path, model, *usual, dynamic=dynamic)(*odd)


def quantiles(x):
    holed = x.masked_fill(x > 1.5, torch.nan)
    fractions = torch.tensor([0, 0.3, 0.5, 1])
    return [
        function(holed, q, dim, keep)
        for function in (torch.quantile, torch.nanquantile)
        for q in (fractions, 0.4)
        for dim, keep in [(1, False), (None, False), (0, True), (None, True)]
    ]


def shifts(x):
    numbers, counts = (x * 1000).int(), (x.abs() * 9).int().clamp(max=30)
    return numbers >> counts, numbers << counts, numbers.long() << counts[:1], 1 << counts


def counts(x):
    numbers = (x.abs() * 3).long().flatten()
    return numbers.bincount(), numbers.bincount(x.flatten(), 40), numbers[:0].bincount(minlength=2)


BILINEAR = nn.Bilinear(3, 3, 2).requires_grad_(False)
#: Functions of an input of shape (a, b, 3), all of which `torch.onnx.export` translates.
RARE = {
    "quantiles": quantiles,
    "shifts": shifts,
    "bincount": counts,
    "bilinear": lambda x: BILINEAR(x, -x),
    "inner": lambda x: (x.inner(x[0]), x.inner(x[0, 0, 0]), x[0, 0].inner(x)),
    "multi_dot": lambda x: torch.linalg.multi_dot([x[0, 0], x[0].T, x[0], x[:, 0].T]),
    "hfft": lambda x: (torch.fft.hfft(x, 7, 1), torch.fft.hfft2(x.to(torch.cfloat), norm="ortho")),
    "hfft of a spectrum": lambda x: torch.fft.hfftn(torch.complex(x, x.flip(0)), norm="forward"),
    "matrix norms": lambda x: [
        norm
        for order in (1, -1, torch.inf, -torch.inf)
        for norm in (
            torch.linalg.norm(x[0], order),
            torch.linalg.matrix_norm(x, order, (2, 0), True),
        )
    ],
    "max_norm": lambda x: nn.functional.embedding(x.argmax(0) * 0, x[0] * 1, max_norm=0.7),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RARE)
def test_a_rare_operation_is_written_at_fixed_sizes_and_at_sizes_that_vary(tmp_path, name, dynamic):
    model = RARE[name]
    run = as_file(tmp_path, model, randn(4, 5, 3), dynamic=dynamic)
    for shape in [(1, 1, 3), (6, 2, 3)] if dynamic else [(4, 5, 3)]:
        x = randn(shape)
        assert_close(run(x), model(x))


def test_a_zero_point_that_is_a_float_is_refused(tmp_path):
    def model(x, zero):
        return torch.fake_quantize_per_tensor_affine(x, torch.tensor(0.1), zero, 0, 15)

    with pytest.raises(Exception, match="its zero points must be integers"):
        as_file(tmp_path, model, randn(9), torch.tensor(2.0))


def test_weighted_counts_of_nothing_keep_eagers_dtype(tmp_path):
    def model(x, weights):
        return x.bincount(weights, 3)

    full, empty = (torch.tensor([1, 2, 2]), randn(3)), (torch.zeros(0).long(), randn(0))
    compiled = inferenceModel(model, Options("onnxruntime", dynamic=True))
    for args in (full, empty):
        torch.testing.assert_close(compiled(*args), model(*args))
    with pytest.raises(Exception, match="does not take these sizes"):
        as_file(tmp_path, model, *full)(*empty)


def test_a_quantile_overflows_with_eagers_sign(tmp_path):
    def model(x):
        return x.quantile(torch.tensor([0.2, 0.5, 0.9]))

    for x in (torch.tensor([3e38, -3e38]), torch.tensor([1, torch.inf])):
        assert_close(as_file(tmp_path, model, randn(4))(x), model(x))
