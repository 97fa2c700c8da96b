"""Layers in an ONNX file, at sizes that it was not exported at."""

import itertools
import math

import onnx
import pytest
import torch
import torchvision
from torch import nn, randn, tensor
from torch.nn import functional as F

import structio
from tests.exporting.runners import open_file

pytestmark = pytest.mark.filterwarnings("ignore")

inf, nan = math.inf, math.nan
torch.manual_seed(0)
SLOPES, WINDOW, CLASS_WEIGHTS = randn(4), torch.hann_window(6), torch.rand(4)
CELLS = nn.ModuleList([nn.GRUCell(4, 4), nn.LSTMCell(4, 4, bias=False)]).requires_grad_(False)
RNNS = nn.ModuleList(
    [nn.RNN(4, 3, 2, batch_first=True, bidirectional=True), nn.RNN(4, 3, bias=False)]
).eval()
ZEROS = torch.zeros(4, dtype=torch.int32)
SPECTRUM = randn(4, 3, dtype=torch.complex64)


def as_file(tmp_path, model, *args, dynamic=True):
    compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic))
    exported = structio.export(compiled, *args)
    exported.save(tmp_path / "m.onnx")
    run = open_file(tmp_path / "m.onnx")
    return lambda *args: exported.rebuild_outputs(run(exported.flatten_inputs(*args)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def with_holes(x):
    """Round an image so that it has ties, and give it NaN and windows of minus infinity."""
    return x.round().masked_fill(x > 2, nan).masked_fill(x < 0.3, -inf)


def losses(x):
    classes = x.argmin(1).masked_fill(x[:, 0] > 1, -100)
    return [
        F.cross_entropy(x, classes),
        F.cross_entropy(x, classes, CLASS_WEIGHTS, label_smoothing=0.2),
        F.cross_entropy(x, x.flip(1).softmax(1), CLASS_WEIGHTS, label_smoothing=0.1),
        F.nll_loss(x[..., 0], classes[..., 0], reduction="none"),
    ]


def spectra(x):
    sound, spectrum = x.flatten(1), torch.fft.rfft2(x, norm="ortho")
    mixed = torch.einsum("bchw,co->bohw", spectrum, SPECTRUM)
    return [
        torch.stft(sound, 8, 3, 6, WINDOW, return_complex=True).abs(),
        torch.stft(sound[0], 5, center=False, normalized=True, return_complex=False),
        torch.fft.irfft2(mixed * mixed.conj() + 1, x.shape[2:]),
        torch.fft.ifft(torch.fft.fft(x, 5, 2) / 2, dim=0).real,
        torch.view_as_real(torch.polar(x.abs(), x) * spectrum[..., :1]),
    ]


def detections(x):
    corners = x[0, :, 0].abs() * 2
    boxes = torch.cat([corners[:2], corners[:2] + corners[2:]]).T
    regions = F.pad(boxes, (1, 0))
    image = F.conv2d(x, torch.eye(4)[..., None, None])
    return [
        torchvision.ops.nms(boxes, x[0, 0, 1], 0.2),
        torchvision.ops.nms(torch.cat([boxes, boxes.roll(2, 1)]), x[0, :2, 1].flatten(), 0.2),
        *(torchvision.ops.roi_align(x, regions, 2, 0.7, n, n < 0) for n in (-1, 2)),
        torchvision.ops.roi_pool(x, regions, 2, 0.7),
        torchvision.ops.deform_conv2d(image, image[:, :2] * 2, SLOPES.view(1, 4, 1, 1)),
    ]


#: Functions of an input of shape (a, 4, b, c).
CASES = {
    "prelu": lambda x: F.prelu(x, SLOPES),
    "grid_sample": lambda x: [
        F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), mode, edge, align_corners=False)
        for mode, edge in [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "zeros")]
    ],
    "reflected samples halfway between two pixels": lambda x: F.grid_sample(
        x, (x[:, :2] * 8).round().movedim(1, -1) / 4, "nearest", "reflection", False
    ),
    "adaptive max pools": lambda x: [
        F.adaptive_max_pool2d(with_holes(x), counts, return_indices=True) for counts in (1, (3, 4))
    ],
    "max pools with indices": lambda x: [
        F.max_pool2d(with_holes(x), 2, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(with_holes(x)[0], 3, 1, 1, dilation=2, return_indices=True),
    ],
    "max pools with indices, of finite values": lambda x: [
        F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(x.round()[0, 0], 3, 1, 1, dilation=2, return_indices=True),
    ],
    "norms": lambda x: [F.group_norm(x + 9, 2, SLOPES, SLOPES), F.instance_norm(x), x.mean((2, 3))],
    "pyramid pooling": lambda x: [F.adaptive_avg_pool2d(x, n) for n in (2, 3, 6, (None, 1))],
    "interpolation": lambda x: [
        F.interpolate(x, **how, mode=mode, antialias=smooth)
        for how in ({"size": (5, 7)}, {"scale_factor": 0.5}, {"scale_factor": (1.1, 1.7)})
        for mode in ("bilinear", "bicubic")
        for smooth in (False, True)
    ],
    "interpolation spreads NaN from taps with no weight": lambda x: [
        F.interpolate(x.masked_fill(x > 2, nan), scale_factor=scale, mode=mode)
        for scale in (1.05, 1.7)
        for mode in ("bilinear", "bicubic")
    ],
    "interpolation keeps NaN within a row": lambda x: F.interpolate(
        x[..., 0].index_fill(1, tensor(1), nan), 64, mode="linear"
    ),
    "antialiasing spreads NaN from taps with no weight": lambda x: [
        F.interpolate(x.masked_fill(x > 2, nan), **how, mode=mode, antialias=True)
        for how in ({"size": (3, 12)}, {"scale_factor": 2, "align_corners": True})
        for mode in ("bilinear", "bicubic")
    ],
    "nearest neighbours": lambda x: [
        F.interpolate(x, **how, mode=mode)
        for how in ({"size": (5, 7)}, {"scale_factor": 0.5}, {"scale_factor": (1.5, 3.3)})
        for mode in ("nearest", "nearest-exact")
    ],
    "repeat_interleave": lambda x: [
        x.repeat_interleave(torch.arange(x.shape[2]) % 3, 2),
        x.repeat_interleave(tensor([2])),
        torch.repeat_interleave((x[0, 0, 0] > 0) * 2),
    ],
    "sorting": lambda x: [
        *with_holes(x).flatten(1).sort(descending=True, stable=True),
        with_holes(x).double().argsort(dim=2, stable=True),
        with_holes(x).sort(2).values,
        x.argsort(),
        with_holes(x).topk(2, 2, largest=False).values,
        *x.topk(3),
    ],
    "losses": losses,
    "plain recurrent layers": lambda x: [
        layer(x[..., 0].mT.masked_fill(x[..., 1].mT > 2, nan)) for layer in RNNS
    ],
    "recurrent cells": lambda x: [
        CELLS[0](x[..., 0, 0], x[..., 1, 1]),
        CELLS[1](x[..., 0, 0], (x[..., 1, 1], x[..., 0, 1])),
    ],
    "definitions that compare sizes or write in place": lambda x: [
        F.cosine_similarity(x, x[:1].flip(1)),
        F.binary_cross_entropy_with_logits(x, x.sigmoid()),
        F.margin_ranking_loss(x, x.flip(2), x.sign(), reduction="sum"),
        torch.cross(x[:, :3], x[:1, 1:], dim=1),
        with_holes(x).exp().nanmean(2),
        x.cumprod(2),
    ],
    "convolutions that follow sizes": lambda x: [
        F.conv2d(x, x[:1, :, :2]),
        F.conv2d(x, SLOPES.view(1, 4, 1, 1), stride=2, padding=(x.shape[2] % 2, x.shape[3] // 3)),
        F.unfold(x, 2, padding=1, stride=2),
        F.unfold(x[0], (1, 2), dilation=2),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    ],
    "algebra": lambda x: [
        torch.cdist(x, x.flip(2)[:1]),
        torch.tensordot(x, x, ([1, 3], [1, -1])),
        torch.linalg.norm(x, dim=(2, 3)),
        F.bilinear(x.movedim(1, -1), x.movedim(1, -1), SLOPES.expand(2, 4, 4)),
        x[0, 0].diag(1).diag(-1).T.diff(dim=0),
        torch.linalg.norm(x * 1e25, dim=(2, 3), dtype=torch.float64),
        torch.kron(x[0, 0], x[:, 1, :2]),
        torch.kron(x[0, 0, 0] > 0, x[0, 1]),
        x.take_along_dim(x[:1].argmax(2, keepdim=True), 2),
        (x * 2).clamp(max=8).erfc().log(),
    ],
    "bags": lambda x: [
        F.embedding_bag(x.argmax(1).flatten(), table, tensor([0, 2, 2, 5]), mode=mode)
        for table in (x[0, :, 0], x[0, :, 0].masked_fill(x[0, :, 1] > 0.5, nan))
        for mode in ("sum", "mean", "max")
    ],
    "unique": lambda x: [
        y.unique(return_inverse=True, return_counts=True, dim=dim)
        for y in (x[0, :2, :2].sign(), x[0, :2, :2].int(), x[0, 0] > 1)
        for dim in (None, 0, -1)
    ],
    "histograms": lambda x: [
        y.histc(30, -1.1, 1.9) for y in ((x * 10).round() / 10, with_holes(x).double())
    ],
    "logcumsumexp": lambda x: [(x * 50).logcumsumexp(-1), with_holes(x).logcumsumexp(2)],
    "volumes": lambda x: F.grid_sample(x[None], x[:1, :3].movedim(1, -1)[None], align_corners=True),
    "fake quantization": lambda x: [
        torch.fake_quantize_per_channel_affine(x, CLASS_WEIGHTS, ZEROS, 1, -128, 127),
    ],
    "detection": detections,
    "spectra": spectra,
    "complex numbers that are not finite": lambda x: [
        torch.view_as_real(z)
        for holed in [torch.complex(x.masked_fill(x > 1, nan), x)]
        for z in (holed * x, holed / 2, torch.complex(x.sign() * 100, x * 0).exp())
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_takes_other_sizes(tmp_path, name):
    run = as_file(tmp_path, CASES[name], randn(2, 4, 6, 8))
    for a, b, c in [(2, 6, 8), (1, 9, 4), (3, 2, 21), (2, 13, 7)]:
        x = randn(a, 4, b, c)
        assert_close(run(x), CASES[name](x))


def resize(size, mode, corners=False, dtype=torch.float32):
    return lambda x: F.interpolate(x.view(1, 1, 2, 2).to(dtype), size, None, mode, corners)


def sample(padding):
    grid = tensor([[[[-1.5, -1.5]]]])
    return lambda x: F.grid_sample(x.view(1, 1, 2, 2), grid, "bilinear", padding, False)


def suppress_equal_boxes(scores):
    return torchvision.ops.nms(tensor([0.0, 0, 1, 1]).expand(len(scores), 4), scores, 0.5)


ONE_NAN = tensor([1, 2, 3, nan])
#: A function, an input whose values the runtime's kernel would mistake, and the file's words.
MISTAKEN = {
    "a grid with NaN": (
        lambda x: F.grid_sample(SLOPES.view(1, 1, 2, 2), x.view(1, 1, -1, 2), align_corners=True),
        tensor([0.5, nan, 0, 0]),
        "a grid with NaN or huge values",
    ),
    "a huge grid": (
        lambda x: F.grid_sample(SLOPES.view(1, 1, 2, 2), x.view(1, 1, -1, 2), align_corners=True),
        tensor([0.5, 1e20, 0, 0]),
        "a grid with NaN or huge values",
    ),
    "an image with a border": (sample("border"), ONE_NAN, "an image with NaN"),
    "a reflected image": (sample("reflection"), ONE_NAN, "an image with NaN"),
    "cubic resizing to the same size": (resize(2, "bicubic"), ONE_NAN, "NaN or huge values at"),
    "a side that keeps its size": (resize((2, 5), "bilinear"), ONE_NAN, "NaN or huge values at"),
    "an odd ratio": (resize(50, "bilinear"), ONE_NAN, "NaN or huge values at"),
    "an odd ratio in float64": (resize(6, "bicubic", dtype=torch.float64), ONE_NAN, "NaN or huge"),
    "a corner that is missed": (resize(42, "bilinear", True), ONE_NAN, "NaN or huge values at"),
    "a transform": (lambda x: torch.fft.irfft(x), tensor([1, inf, 3, 2]), "NaN or huge values"),
    "fake quantization": (
        lambda x: torch.fake_quantize_per_channel_affine(x, CLASS_WEIGHTS, ZEROS, 0, -128, 127),
        tensor([1, inf, 3, 2]),
        "NaN or huge values",
    ),
    "a boundary that is NaN": (
        lambda x: torch.bucketize(SLOPES, x * 0 + torch.arange(4)),
        ONE_NAN,
        "boundaries out of order",
    ),
    "nms": (suppress_equal_boxes, tensor([1, nan, 3, 2]), "NaN"),
    "unique": (lambda x: x.unique(), tensor([1, nan, 3, nan]), "NaN"),
    "bucketize": (
        lambda x: torch.bucketize(SLOPES, x.abs().clamp(max=9).cumsum(0) - x * (x > 50)),
        tensor([1.0, 99, 3, 2]),
        "boundaries out of order",
    ),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), tensor([-900.0, 1, 3, 2]), "first values over"),
}


@pytest.mark.parametrize("name", MISTAKEN)
def test_a_file_names_values_that_it_cannot_take(tmp_path, name):
    function, x, words = MISTAKEN[name]
    dynamic = name in ("nms", "unique", "fake quantization")
    run = as_file(tmp_path, function, SLOPES.clone(), dynamic=dynamic)
    assert_close(run(-SLOPES), function(-SLOPES))
    with pytest.raises(Exception, match=rf"\.py:\d+ does not take {words}"):
        run(x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["a grid with NaN", "a huge grid", "bucketize", "logcumsumexp"])
def test_the_executor_leaves_those_values_to_torch(name, dynamic):
    function, x, _ = MISTAKEN[name]
    compiled = structio.inferenceModel(function, structio.Options("onnxruntime", dynamic=dynamic))
    for given in (SLOPES, x):
        assert_close(compiled(given), function(given))


def test_resizing_refuses_nan_only_at_sizes_where_it_would_stray(tmp_path):
    def model(x):
        return F.interpolate(x, (4, 12), mode="bilinear")

    run = as_file(tmp_path, model, randn(1, 2, 3, 5))
    for sizes in [(3, 5), (4, 12), (8, 6)]:
        x = randn(1, 2, *sizes).index_fill(3, tensor(2), nan)
        assert_close(run(x), model(x))
    with pytest.raises(Exception, match="does not take NaN or huge values at these sizes"):
        run(torch.full((1, 2, 3, 4), nan))


def test_a_scale_that_reaches_past_the_image_is_refused(tmp_path):
    def model(x):
        return torch.ops.aten._upsample_bilinear2d_aa(x, [4, 4], False, 0.5, 0.5)

    x = randn(1, 2, 8, 8)
    assert_close(as_file(tmp_path, model, x, dynamic=False)(x), model(x))
    with pytest.raises(structio.ArchiveError, match="does not take these sizes"):
        as_file(tmp_path, model, randn(1, 2, 5, 8), dynamic=False)


@pytest.mark.parametrize("depth", [4, 2], ids=["fast kernel", "plain kernel"])
@pytest.mark.parametrize("masking", ["none", "mask"])
def test_attention_is_finite_where_eager_is(tmp_path, masking, depth):
    def model(query, key, value):
        mask = torch.ones(3, 40, dtype=torch.bool).tril(-1) if masking == "mask" else None
        return F.scaled_dot_product_attention(query, key, value, mask)

    # With positive operands, minus infinity in a query fills its row of scores. Eager's fast
    # kernel loses NaN in a row that is shorter than a vector register.
    inputs = torch.rand(1, 2, 3, 4), torch.rand(1, 2, 40, 4), randn(1, 2, 40, depth)
    file = as_file(tmp_path, model, *inputs, dynamic=False)
    executor = structio.inferenceModel(model, structio.Options("onnxruntime"))
    assert_close(executor(*inputs), model(*inputs))
    assert len(onnx.load(tmp_path / "m.onnx").graph.output) == 1
    for operand, row, value in itertools.product((0, 1), (0, -1), (nan, inf, -inf)):
        given = [x.clone() for x in inputs]
        given[operand][0, 0, row, 1] = value
        for run in (file, executor):
            assert_close(run(*given), model(*given))


@pytest.mark.parametrize("layer", [nn.LSTM(4, 3), nn.GRU(4, 3), lambda x: [x.unique(dim=0)]])
def test_an_empty_tensor_reaches_no_kernel_that_would_end_the_process(tmp_path, layer):
    def model(x):
        # The mean requires that no size is 0, which is looked at only after the run.
        return layer(x - x.mean((0, 1)))[0]

    x, none = randn(3, 2, 4), randn(3, 0, 4)
    with pytest.raises(Exception, match=r"takes no empty tensor|does not take these sizes"):
        as_file(tmp_path, model, x)(none)
    if isinstance(layer, nn.Module):
        compiled = structio.inferenceModel(model, structio.Options("onnxruntime", dynamic=True))
        for given in (x, none):
            assert_close(compiled(given), model(given))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_quotient_of_one_is_rounded_before_it_is_multiplied(tmp_path, dynamic):
    def model(x, y):
        one = torch.ones(1, dtype=torch.int64)
        quotients = [torch.div(n, y, rounding_mode="trunc") * x for n in (1, one)]
        return *quotients, 1 % y, one // y * x, x * (1 // y.shape[0] * x.shape[0])

    ones, x, y = tensor([1, 1, 1]), tensor([7, 8, 9]), tensor([2, -1, -3])
    assert_close(as_file(tmp_path, model, ones, ones + 0, dynamic=dynamic)(x, y), model(x, y))


@pytest.mark.parametrize("dynamic", [False, True])
def test_binary_cross_entropy_takes_only_probabilities(tmp_path, dynamic):
    def model(x, y):
        ways = ("none", CLASS_WEIGHTS), ("mean", CLASS_WEIGHTS), ("sum", None)
        return [F.binary_cross_entropy(x, y, weight, reduction=way) for way, weight in ways]

    x, y = tensor([[0, 1, 1e-9, 0.3], [0, 1, 0.5, 0.9]]), tensor([[1, 0, 0, 0.2], [0, 1, 1, 0.5]])
    run = as_file(tmp_path, model, *torch.rand(2, 2, 4), dynamic=dynamic)
    assert_close(run(x, y), model(x, y))
    for value in (nan, -0.1, 1.1):
        bad = x.masked_fill(x == 0.5, value)
        for call in ((bad, y), (x, bad)):
            with pytest.raises(RuntimeError, match="between 0 and 1"):
                model(*call)
            with pytest.raises(Exception, match=r"does not take values outside \[0, 1\]"):
                run(*call)


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_unique_consecutive(tmp_path, dim):
    def model(x):
        return x.unique_consecutive(True, True, dim), (x > 0).unique_consecutive(dim=dim)

    run = as_file(tmp_path, model, randn(3, 4).round())
    repeated = tensor([[1, 1, 2, 2, 1], [1, 1, 2, 2, 1], [0, -0.0, nan, nan, 0]])
    for x in (repeated, randn(1, 1), torch.ones(4, 2), *[randn(0, 2)] * (dim is None)):
        assert_close(run(x), model(x))


def test_take_along_dim_treats_an_index_out_of_range_as_eager_does(tmp_path):
    def model(x, index):
        return x.take_along_dim(index, 1)

    x, index = randn(2, 3), tensor([[-1, 0], [4, 2]])
    run = as_file(tmp_path, model, x, index % 3)
    try:
        expected = model(x, index)
    except RuntimeError:
        with pytest.raises(Exception, match="out of range"):
            run(x, index)
    else:
        assert_close(run(x, index), expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.cdist(x, SLOPES[None], 1),
        lambda x: F.avg_pool3d(x[None, None], (1, 1, 2), padding=(0, 0, 1)),
        lambda x: F.prelu(x, SLOPES),
        lambda x: F.bilinear(x.T[:, :2], SLOPES.expand(4, 4), torch.ones(3, 2, 4)),
    ],
    ids=["cdist", "avg_pool3d", "prelu", "bilinear"],
)
def test_a_file_refuses_one_column_where_eager_does(tmp_path, model):
    run, x, column = as_file(tmp_path, model, randn(2, 4)), randn(3, 4), randn(3, 1)
    assert_close(run(x), model(x))
    with pytest.raises(RuntimeError):
        model(column)
    with pytest.raises(Exception, match=r"does not take these sizes|Shape mismatch"):
        run(column)


def test_paths_may_need_different_opsets(tmp_path):
    grid = randn(1, 2, 2, 2, 3)

    def model(x):
        if x.shape[2] > 4:
            return F.grid_sample(x[:, :, None], grid, align_corners=True).flatten()
        return F.grid_sample(x, grid[:, 0, ..., :2], align_corners=True).flatten()

    run = as_file(tmp_path, model, randn(1, 2, 3, 4))
    for x in (randn(1, 2, 3, 4), randn(1, 2, 6, 4)):
        assert_close(run(x), model(x))


def test_indices_of_equal_top_values_fail_a_check(tmp_path):
    run = as_file(tmp_path, lambda x: x.topk(2).indices, randn(5))
    assert run(tensor([1.0, 3, 1, nan, 2])).tolist() == [3, 1]
    with pytest.raises(Exception, match=r"Equal values .*test_onnx_layers.py:\d+"):
        run(tensor([1.0, 3, 1, 0]))


def test_sizes_that_a_definition_takes_to_be_equal_are_checked(tmp_path):
    def loss(a, b):
        return F.margin_ranking_loss(a, b, a.sign())

    run, (a, b) = as_file(tmp_path, loss, randn(3), randn(3)), randn(2, 5)
    assert_close(run(a, b), loss(a, b))
    with pytest.raises(Exception, match=r"does not take these sizes|Shape mismatch"):
        run(a, b[:1])


def test_a_class_out_of_range_fails_a_check(tmp_path):
    run = as_file(tmp_path, lambda x, y: F.cross_entropy(x, y), randn(2, 3), tensor([0, 2]))
    with pytest.raises(Exception, match="out of range"):
        run(randn(2, 3), tensor([0, -1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fast_max_pools_keep_nan_and_infinity(tmp_path, dynamic):
    first, second = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=1)

    def model(x, mask):
        early = F.max_pool2d(first(x).masked_fill(mask, -inf), 2)
        late = F.max_pool2d(second(early.clamp(min=-1)).relu(), 3, 1, 1)
        return early, late + early.exp()

    x, mask = randn(2, 16, 12, 12), torch.zeros(12, 12, dtype=torch.bool)
    run = as_file(tmp_path, model, x, mask, dynamic=dynamic)
    holed = x.clone()
    holed[0, 3, 0, 0] = nan
    for inputs in [(x, mask), (holed, mask), (x, ~mask.logical_not().triu())]:
        with torch.no_grad():
            assert_close(run(*inputs), model(*inputs))


def test_max_pools_are_exact_where_a_size_depends_on_their_values(tmp_path):
    def model(x):
        pooled = F.max_pool1d(x, 2)
        kept = pooled[pooled > -inf]
        return F.max_pool1d(kept[None], 2, ceil_mode=True), kept.shape[0]

    run = as_file(tmp_path, model, randn(1, 8))
    for x in (randn(2, 6), tensor([[1, nan, -inf, -inf, 2, 3, 4, 5, 0, -inf]])):
        assert_close(run(x), model(x))


def test_max_pools_take_the_fast_kernel_when_sizes_are_read_between_them(tmp_path):
    def model(x):
        early = F.max_pool2d(x, 2)[..., 1::2]
        return F.max_pool2d(early * early.shape[-1], 2), early.flatten()

    run, x = as_file(tmp_path, model, randn(1, 2, 8, 8)), randn(2, 2, 9, 20)
    assert_close(run(x), model(x))
    operators = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert (operators.count("MaxPool"), operators.count("If")) == (2, 1)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_fails_a_check_for_nan_that_eagers_kernels_spread_differently(tmp_path, causal):
    def model(x):
        return F.scaled_dot_product_attention(x[:1], x, x, is_causal=causal)

    run = as_file(tmp_path, model, torch.randn(2, 2, 5, 4))
    for length in (3, 40):
        x = torch.randn(2, 2, length, 4)
        assert_close(run(x), model(x))
        x[0, 0, -1, 0] = nan
        if causal or length == 3:
            with pytest.raises(Exception, match="NaN or huge values"):
                run(x)
        else:
            assert_close(run(x), model(x))
