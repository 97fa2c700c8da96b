"""Operations that few models use, in ONNX files with fixed sizes and with sizes that vary."""

import onnx
import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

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


#: A function of an input and of weights, the shapes of those, and what a file does not take.
WEIGHTED = {
    "prelu": (lambda x, w: (x * 0).prelu(w), (3, 2, 4), (2,), "slopes"),
    "padding": (lambda x, w: F.conv2d(x, w, padding=1), (2, 2, 5, 5), (2, 2, 3, 3), "weights"),
    "same size": (lambda x, w: F.conv1d(x, w, padding="same"), (2, 2, 5), (2, 2, 3), "weights"),
    "padded first": (lambda x, w: F.conv1d(F.pad(x, [1, 1]), w), (2, 2, 5), (2, 2, 3), "weights"),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, None, 2), (2, 2, 5), (2, 2, 3), "weights"),
    "margins": (
        lambda x, w: F.multi_margin_loss(x * 0 + torch.eye(3) * 5, torch.arange(3), weight=w),
        (3, 3),
        (3,),
        "class weights",
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WEIGHTED)
def test_an_infinite_weight_gives_eagers_answer_or_an_error(tmp_path, name, dynamic):
    model, *shapes, words = WEIGHTED[name]
    x, usual = map(randn, shapes)
    odd = usual.clone()
    odd.view(-1)[0] = torch.inf
    options, message = Options("onnxruntime", dynamic=dynamic), f"take {words} that are not finite"
    compiled = inferenceModel(model, options)
    for weights in (usual, odd):
        assert_close(compiled(x, weights), model(x, weights))
    assert_close(inferenceModel(lambda x: model(x, odd), options)(x), model(x, odd))
    run = as_file(tmp_path, model, x, usual, dynamic=dynamic)
    assert_close(run(x, usual), model(x, usual))
    with pytest.raises(Exception, match=message):
        run(x, odd)
    with pytest.raises(structio.ArchiveError, match=message):
        as_file(tmp_path, lambda x: model(x, odd), x, dynamic=dynamic)


def test_a_weight_that_becomes_infinite_gives_eagers_answer():
    layer, x = nn.Conv2d(2, 2, 3, padding=1).requires_grad_(False), randn(2, 2, 5, 5)
    compiled = inferenceModel(layer, Options("onnxruntime"))
    for value in (1, torch.inf, 2):
        layer.weight[0, 0, 0, 0] = value
        assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_finite_weights_that_a_file_stores_need_no_check(tmp_path, dtype):
    layers = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.PReLU(2)).to(dtype)
    as_file(tmp_path, layers, randn(2, 2, 5, 5, dtype=dtype), dynamic=False)
    assert [output.name for output in onnx.load(tmp_path / "m.onnx").graph.output] == ["output"]


def test_smooth_cubic_resizing_gives_no_infinity_of_the_wrong_sign(tmp_path):
    def model(x):
        return F.interpolate(x, (15, 9), mode="bicubic", antialias=True)

    compiled = inferenceModel(model, Options("onnxruntime", dynamic=True))
    run = as_file(tmp_path, model, randn(1, 2, 6, 5))
    for height in range(2, 23):
        x = randn(1, 2, height, 3)
        x[0, 0, height // 2, 1] = torch.nan
        assert_close(run(x), model(x))
        x = x.nan_to_num(torch.inf)
        assert_close(compiled(x), model(x))
    with pytest.raises(Exception, match="does not take infinity"):
        run(x)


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


def masked_indexing(x):
    # The mask hides the indices that are out of range.
    index, aten = torch.arange(-1, x.shape[1] + 2), torch.ops.aten
    mask, values = (index < x.shape[1])[:, None], x[:, :1].expand(-1, len(index), -1)
    return (
        aten._unsafe_masked_index(x, mask, [None, index], 7),
        aten._unsafe_masked_index_put_accumulate(x, mask, [None, index], values),
    )


BILINEAR = nn.Bilinear(3, 3, 2).requires_grad_(False)
#: Functions of an input of shape (a, b, 3).
RARE = {
    "quantiles": quantiles,
    "shifts": shifts,
    "bincount": counts,
    "bilinear": lambda x: BILINEAR(x, -x),
    "logdet": lambda x: (x[:, :1].mT * x[:, -1:].tanh() / 9 + torch.eye(3)).logdet(),
    "masked indexing": masked_indexing,
    "_chunk_cat": lambda x: (torch._chunk_cat([x, x[0]], 0, 3), torch._chunk_cat([x, -x], -2, 2)),
    "area resizing": lambda x: F.interpolate(x[None, None], scale_factor=0.5, mode="area"),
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


@pytest.mark.parametrize("method", ["lower", "higher", "nearest", "midpoint"])
def test_a_quantile_rounds_its_rank_as_eager_does(tmp_path, method):
    def model(x):
        functions, fractions = (torch.quantile, torch.nanquantile), (torch.arange(21) / 20, 0.1)
        return [f(x, q, 1, interpolation=method) for f in functions for q in fractions]

    run = as_file(tmp_path, model, randn(3, 5))
    for length in (1, 2, 11, 21, 101):
        x = randn(3, length)
        x[0, 0] = x[1] = torch.nan
        assert_close(run(x), model(x))


def test_a_log_determinant_is_right_beyond_the_range_of_float32_or_fails_a_check(tmp_path):
    def model(x):
        return x.logdet(), *torch.linalg.slogdet(x)

    compiled = inferenceModel(model, Options("onnxruntime", dynamic=True))
    run = as_file(tmp_path, model, randn(4, 4))
    for x in (torch.eye(100) / 10, -torch.eye(3), randn(100, 100), randn(5, 5) * 1e30):
        assert_close(run(x), model(x))
    for x in (torch.zeros(3, 3), torch.ones(3, 3), torch.eye(100) / 10 + 1, randn(3, 3) / 0):
        assert_close(compiled(x), model(x))
        with pytest.raises(Exception, match="does not take a matrix that is singular"):
            run(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bilinear_layer_is_written_under_autocast(tmp_path, dynamic):
    def model(x):
        with torch.autocast("cpu"):
            return BILINEAR(x, -x)

    run = as_file(tmp_path, model, randn(4, 3), dynamic=dynamic)
    for rows in (1, 7) if dynamic else (4,):
        x = randn(rows, 3)
        torch.testing.assert_close(run(x), model(x), rtol=0.03, atol=0.05)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_reads_packed_sequences_to_their_lengths(tmp_path, kind, dynamic):
    layer = kind(4, 3, 2, bidirectional=True).requires_grad_(False).eval()

    def model(x, lengths):
        rows, state = layer(pack_padded_sequence(x, lengths, batch_first=True))
        return (
            pad_packed_sequence(rows, True, -1.0),
            pad_packed_sequence(rows, total_length=9),
            state,
        )

    run = as_file(tmp_path, model, randn(3, 5, 4), tensor([5, 3, 2]), dynamic=dynamic)
    calls = [(5, [4, 4, 1]), (5, [1, 1, 1]), (5, [5, 5, 5])]
    calls += [(9, [9, 2, 1]), (1, [1, 1, 1])] if dynamic else []
    calls += [(8, [7, 7, 3, 2]), (2, [2])] if dynamic else []
    for length, lengths in calls:
        args = randn(len(lengths), length, 4), tensor(lengths)
        assert_close(run(*args), model(*args))
    for lengths in ([1, 2, 3], [3, 2, 0], [6, 2, 1]):
        with pytest.raises(Exception, match="does not take lengths out of"):
            run(randn(3, 5, 4), tensor(lengths))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_nan_does_not_vanish_in_a_recurrent_layer(tmp_path, kind):
    layer, x, state = kind(4, 3).requires_grad_(False).eval(), randn(5, 2, 4), randn(1, 2, 3)

    def model(x, state):
        return layer(x, (state, state * 2) if kind is nn.LSTM else state)

    file = as_file(tmp_path, model, x, state)
    executor = structio.inferenceModel(model, structio.Options("onnxruntime"))
    assert_close(executor(x, state), model(x, state))
    for faulty in range(2):
        args = [x.clone(), state.clone()]
        args[faulty][0, 1, 0] = torch.nan
        assert_close(executor(*args), model(*args))
        with pytest.raises(Exception, match="does not take NaN"):
            file(*args)
    layer.bias_hh_l0[0] = torch.nan
    assert_close(executor(x, state), model(x, state))
