"""Packed layers give what eager gives at every size, from one copy of their weights."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from structio.executors.host.kernels import layers, validation
from structio.executors.host.kernels.one_row import row_product
from structio.executors.host.passes import layers as lowering
from structio.torch_private import onednn, onednn_direct
from tests.executors.host.helpers import ACTIVATIONS, needs_kernels
from tests.executors.host.test_constants import matrices
from tests.program.passes.tracing import Fn, agree, count, spied

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="needs oneDNN")


@pytest.fixture(params=["direct", "torch"])
def either_route(request, monkeypatch):
    """Run a test on oneDNN's own interface, where there is one, and on torch's operations."""
    if request.param == "torch":
        monkeypatch.setattr(onednn_direct, "is_available", lambda: False)
        monkeypatch.setattr(layers, "checked_kernel", validation.checked_kernel.__wrapped__)


@pytest.mark.parametrize("first", [0, 1, 1000])
def test_linear_layers_take_any_rows_whatever_came_first(first, either_route):
    model = nn.Sequential(nn.Linear(384, 600), nn.GELU(), nn.Linear(600, 384), nn.Linear(384, 64))
    compiled, spy = spied(model, dynamic=True)
    for rows in (first, *range(10), 63, 129, 300, 1):
        got = agree(compiled, model, torch.randn(rows, 384))
        assert got.untyped_storage().nbytes() == got.nbytes
    assert compiled.cache_info().traces == 1
    assert count(spy.executable.program)["packed_linear"] == 3
    agree(compiled, model, torch.randn(8, 383))


def test_weights_that_others_can_write_are_read_in_place_at_any_rows():
    model = nn.Sequential(nn.Linear(384, 600), nn.GELU())
    memory = model[0].weight.detach().numpy()
    compiled, spy = spied(model, dynamic=True)
    for shape in ((2, 1, 384), (1, 1, 384), (0, 3, 384), (2, 150, 384), (384, 1, 1), (1, 2, 192)):
        memory *= -1
        agree(compiled, model, torch.randn(shape))
    assert count(spy.executable.program)["unpacked_linear"] == 1


def test_variants_share_one_matrix_whatever_their_traced_sizes():
    def forward(m, x):
        y = m.a(x) + m.b(x)
        return y if x.shape[0] > 1 else -y

    model = Fn(forward, a=nn.Linear(400, 500), b=nn.Linear(400, 500))
    compiled, spy = spied(model, dynamic=True)
    held = set()
    for rows in (1, 2000):
        agree(compiled, model, torch.randn(rows, 400))
        held.update(matrices(spy.run))
    assert (compiled.cache_info().traces, len(held)) == (2, 1)


def test_a_huge_matrix_that_only_meets_single_rows_is_never_packed():
    model = nn.Linear(500, 5000)
    compiled, spy = spied(model, dynamic=True)
    agree(compiled, model, torch.randn(1, 1, 500))
    assert not matrices(spy.run)[0].copies


@needs_kernels
def test_rows_are_added_rather_than_a_second_layout(monkeypatch):
    class Choosy(onednn_direct.Kernel):
        def has_layout_of(self, other):
            return (self.problem.image[0] % 8 == 0) == (other.problem.image[0] % 8 == 0)

    monkeypatch.setattr(layers, "checked_kernel", lambda problem, *_: Choosy(problem))
    matrix = layers.LinearWeight([torch.randn(500, 400)], stored=False)
    choices = [matrix.for_rows(rows, True, False, onednn.NO_ACTIVATION) for rows in (2, 8, 9, 20)]
    assert [kernel.problem.image[0] for kernel, _ in choices] == [8, 8, 16, 24]
    assert len(matrix.copies) == 1


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_close_to_exact(compiled, model, x):
    """Eager's own sixteen-bit kernels are slow, and round more than ours."""
    got, want = compiled(x), copy.deepcopy(model).float()(x.float())
    tolerance = max(1e-4, 4 * torch.finfo(x.dtype).eps)
    assert got.dtype == x.dtype
    torch.testing.assert_close(got.float(), want, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_linear_layers_of_any_size_and_dtype(seed, dtype, either_route):
    draw = random.Random(seed)
    inputs = draw.choice([draw.randint(300, 2500), 64 * draw.randint(5, 40)])
    layer = nn.Linear(inputs, draw.randint(200_000, 400_000) // inputs, bias=seed % 3 > 0)
    model = nn.Sequential(layer, draw.choice(ACTIVATIONS)).to(dtype)
    compiled, spy = spied(model, dynamic=True)
    for rows in (5, 1, 0, 2, 37, 130):
        x = torch.randn(rows, inputs, dtype=dtype)
        assert_close_to_exact(compiled, model, x)
        x[:1, 0] = math.nan
        assert_close_to_exact(compiled, model, x)
    assert count(spy.executable.program)["packed_linear"] == 1 and not spy.executable.program.exact


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_sixteen_bit_convolutions(seed, dtype, either_route):
    draw = random.Random(seed)
    width = draw.choice([3, 16, 40, 130])
    model = nn.Sequential(
        nn.Conv2d(width, width, 3, draw.randint(1, 2), 1, bias=seed % 2 > 0),
        draw.choice(ACTIVATIONS),
        nn.Conv2d(width, width, 3, padding=2, dilation=2, groups=width),
        nn.ConvTranspose2d(width, 5, 2, 2),
    ).to(dtype)
    compiled, spy = spied(model, dynamic=True)
    for side in (9, 1, 20):
        assert_close_to_exact(compiled, model, torch.randn(2, width, side, 7, dtype=dtype))
    assert count(spy.executable.program)["packed_convolution"] == 3


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("inputs", "groups"), [(1, 1), (3, 1), (18, 1), (6, 2), (32, 32)])
def test_a_nan_stays_in_its_own_pixel_and_image(inputs, groups, dtype):
    weight = torch.ones(32, inputs // groups, 1, 1, dtype=dtype)
    packed = layers.ConvolutionWeight(weight, onednn.Geometry(groups=groups), varying=False)
    x = torch.ones(2, inputs, 9, 9, dtype=dtype)
    x[1, 0, 0, 0] = x[0, 0, 4, 4] = math.nan
    result = layers.packed_convolution(x, packed, None, onednn.NO_ACTIVATION, 0.0)
    assert result.isnan().equal(F.conv2d(x.double(), weight.double(), groups=groups).isnan())


@pytest.mark.parametrize("first", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_a_weight_that_is_joined_from_several_dtypes(first):
    model = Fn(lambda m, x: F.linear(x, torch.cat([m.first, m.second])), second=torch.ones(9, 400))
    model.register_buffer("first", torch.randn(400, 400).to(first))
    compiled, _ = spied(model, dynamic=True)
    for rows in (8, 1, 100):
        agree(compiled, model, torch.randn(rows, 400))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_sees_an_overflow_in_float16(activation):
    model = nn.Sequential(nn.Linear(400, 400), activation).half()
    model[0].weight.data.fill_(1)
    compiled, _ = spied(model)
    compiled(x := torch.zeros(8, 400).half())
    agree(compiled, model, x.fill_(-200))


def test_an_overflow_in_float16_is_not_lost_in_a_fused_clamp():
    layers = nn.Conv2d(1, 64, 1), nn.ReLU(), nn.Conv2d(64, 256, 1), nn.ReLU()
    model = nn.Sequential(*layers).half()
    model[0].weight.data.fill_(4)
    compiled, _ = spied(model, dynamic=True)
    compiled(x := torch.randn(1, 1, 32, 32).half())
    assert compiled(x.fill_(60_000)).isnan().all() and model(x).isnan().all()


@needs_kernels
@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8], ids=str)
def test_a_weight_is_read_as_it_is_packed_by_a_fast_kernel_for_any_rows(dtype):
    weight = layers.LinearWeight([torch.ones(384, 1536, dtype=dtype)], stored=False)
    for rows in (*range(1, 70), 128, 500):
        kernel, packed = weight.for_rows(rows, True, False, onednn.NO_ACTIVATION)
        assert kernel.name.startswith(("brg", "jit"))
        assert packed.nbytes < 1.1 * weight.size * dtype.itemsize
        assert any(held is packed and kernel.has_layout_of(maker) for maker, held in weight.copies)
    assert len(weight.copies) <= 2


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_sixteen_bit_weights_that_others_can_write(dtype):
    model = nn.Linear(384, 600).to(dtype).share_memory()
    compiled, spy = spied(model, dynamic=True)
    for rows in (9, 1, 0, 300):
        model.weight.data.neg_()
        assert_close_to_exact(compiled, model, torch.randn(rows, 384, dtype=dtype))
    assert count(spy.executable.program)["unpacked_linear"] == 1


def test_rows_fall_into_few_classes_that_waste_little():
    classes = {rows: layers.round_up_rows(rows) for rows in range(1, 10_000)}
    assert all(rows <= count < max(rows + 4, rows * 33 / 32) for rows, count in classes.items())
    assert len(set(classes.values())) < 250


def test_what_lies_beyond_the_rows_has_no_effect():
    model, x = nn.Linear(500, 400), torch.full((8, 500), math.nan)
    x[:5] = torch.randn(5, 500)
    agree(spied(model, dynamic=True)[0], model, x[:5])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_applied_on_every_path(activation, either_route):
    model = nn.Sequential(nn.Linear(64, 256), activation, nn.Linear(256, 800), activation)
    compiled, _ = spied(model, dynamic=True)
    for rows, odd in ((400, 1.0), (1, 1.0), (3, 1.0), (400, math.nan), (1, math.nan)):
        x = torch.randn(rows, 64)
        x[0, 0] = odd
        agree(compiled, model, x)


@pytest.mark.parametrize("outputs", [1, 3, 8, 403])
@pytest.mark.parametrize("inputs", [1, 7, 500])
def test_one_row_meets_weights_in_any_layout(outputs, inputs):
    wide = torch.randn(outputs + 1, inputs, 2)
    parts = [wide[1:, :, 0].contiguous(), torch.randn(inputs, outputs).T, wide[..., 1]]
    x = torch.randn(2, 1, inputs)[1:]
    for chosen in (parts, *([part] for part in parts)):
        want = F.linear(x, torch.cat(chosen)).flatten()
        torch.testing.assert_close(row_product(chosen)(x), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "seed", [*range(25), *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 600))]
)
def test_convolutions_take_any_size(seed, monkeypatch, either_route):
    monkeypatch.setattr(layers, "_ONE_LAYOUT_BYTES", seed % 2 << 30)
    monkeypatch.setattr(lowering, "lone_convolutions", lambda program: set())
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 4])
    inputs, outputs = (groups * draw.choice([1, 3, 16, 20]) for _ in range(2))
    kernel, stride, padding, dilation = (
        [draw.choice(options) for _ in range(rank)]
        for options in ([1, 2, 3], [1, 1, 2, 3], [0, 0, 1, 2], [1, 1, 2])
    )
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
    model = nn.Sequential(
        kind(inputs, outputs, kernel, stride, padding, dilation, groups), nn.ReLU()
    )
    compiled, _ = spied(model, dynamic=True)
    agree(compiled, model, torch.randn(2, inputs, *[6] * rank))
    for _ in range(8):
        sides = [draw.choice([0, 1, 1, 2, 3, 5, 12]) for _ in range(rank)]
        channels = inputs + (draw.random() < 0.1)
        agree(compiled, model, torch.randn(draw.choice([0, 1, 1, 1, 3]), channels, *sides))


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 300))]
)
def test_transposed_convolutions_take_any_size(seed, monkeypatch, either_route):
    monkeypatch.setattr(lowering, "lone_convolutions", lambda program: set())
    draw = random.Random(seed)
    rank, inputs, outputs = draw.randint(1, 3), draw.choice([1, 3, 20]), draw.choice([1, 3, 32])
    stride = [draw.randint(1, 3) for _ in range(rank)]
    kernel = [step + draw.randint(0, 2) for step in stride]
    padding = [draw.randrange(taps) for taps in kernel]
    extra = [draw.randint(0, min(pad, step - 1)) for pad, step in zip(padding, stride, strict=True)]
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[rank - 1]
    layer = kind(inputs, outputs, kernel, stride, padding, extra, bias=seed % 3 > 0)
    model = nn.Sequential(layer, draw.choice(ACTIVATIONS))
    compiled, spy = spied(model, dynamic=True)
    agree(compiled, model, torch.randn(2, inputs, *[6] * rank))
    assert count(spy.executable.program)["packed_convolution"] == 1
    for _ in range(6):
        sides = [draw.choice([1, 1, 2, 3, 9]) for _ in range(rank)]
        agree(compiled, model, torch.randn(draw.choice([0, 1, 1, 1, 3]), inputs, *sides))


@needs_kernels
@pytest.mark.parametrize("gap", [2, 16, 128])
def test_a_dilated_depthwise_convolution_has_a_kernel(gap):
    layer = nn.Conv1d(48, 48, 3, padding=gap, dilation=gap, groups=48)
    weight = layers.ConvolutionWeight(
        layer.weight.data, onednn.Geometry((gap,), (1,), (gap,), 48), True
    )
    for x in (torch.randn(2, 48, 300), torch.randn(1, 48, 5)):
        got = layers.packed_convolution(x, weight, layer.bias.data, onednn.NO_ACTIVATION, 0.0)
        torch.testing.assert_close(got, layer(x), rtol=1e-4, atol=1e-4)
    assert weight.copies


def test_convolutions_are_packed_where_sizes_vary():
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU(), nn.Conv2d(32, 48, 3, padding=1))
    compiled, spy = spied(model, dynamic=True)
    for height, width in ((1, 1), (40, 33), (7, 64)):
        agree(compiled, model, torch.randn(1, 3, height, width))
    assert count(spy.executable.program)["packed_convolution"] == 2


@needs_kernels
def test_a_large_convolution_is_kept_once_for_images_of_every_size():
    weight = layers.ConvolutionWeight(
        torch.randn(256, 128, 3, 3), onednn.Geometry((1, 1)), varying=True
    )
    for side in range(5, 17):
        weight.for_image((1, 128, 9, side), False, onednn.NO_ACTIVATION)
    assert len(weight.copies) == 1


@pytest.mark.parametrize("layer", [nn.Linear(500, 400), nn.Conv2d(32, 64, 3)], ids=str)
def test_a_lazy_negation_is_honoured(layer, monkeypatch):
    monkeypatch.setattr(lowering, "lone_convolutions", lambda program: set())
    x = torch.randn(1, 6, 500, 32).permute(0, 3, 1, 2)
    for negated in (x, x.contiguous()):
        agree(spied(layer)[0], layer, torch._neg_view(negated))


def test_threads_bring_new_sizes_at_once():
    layers = nn.Conv2d(8, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.Linear(400, 400)
    model = nn.Sequential(*layers)
    compiled, _ = spied(model, dynamic=True)
    inputs = [torch.randn(1, 8, 2 + n % 5, 400) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    torch.testing.assert_close(results, list(map(model, inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_torchs_own_tracer_sees_the_model():
    model = nn.Linear(500, 400).requires_grad_(False)
    compiled, _ = spied(model)
    agree(compiled, model, torch.randn(8, 500))
    agree(torch.jit.trace(lambda x: compiled(x), torch.randn(8, 500)), model, torch.randn(8, 500))
