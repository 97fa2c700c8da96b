"""Each translation against eager, at the edges where ONNX's semantics differ."""

import math

import pytest
import torch
import torchvision
from torch import nn, randn, tensor
from torch.nn import functional as F

import structio

inf, nan = math.inf, math.nan
EDGES = tensor([nan, inf, -inf, 0.0, -0.0, 1e-9, -1e-9, 1.0, -1.0, 0.1, 2.5, -3.5, 40.0, -40.0])
LARGE = tensor([2**62 + 1, -(2**53) - 1, 2**31 + 5, 2**32 + 1, 0, -1, 7, -7])
torch.manual_seed(0)
CUBE, IMAGE = randn(3, 4, 5), randn(2, 4, 7, 6)
HOLES = IMAGE.clone().index_fill_(3, tensor([0, 1, 2]), -inf).index_fill_(2, tensor([5]), nan)
INDEX = tensor([2, 0, 2])


def assign(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


CASES = {
    "unary": (
        lambda x: [
            f(x) for f in (torch.sign, torch.erf, torch.trunc, torch.round, torch.signbit, F.silu)
        ],
        EDGES,
    ),
    "roots": (lambda x: (x**0.5, x**-0.5, x**2, x**-3, 2**x, x.rsqrt()), EDGES),
    "small values keep their precision": (
        lambda x: (x.log1p() / x, x.expm1() / x, x.sigmoid().log()),
        EDGES,
    ),
    "activations": (
        lambda x: (F.softplus(x), F.hardswish(x), F.elu(x), F.gelu(x[3:], approximate="tanh")),
        EDGES,
    ),
    "exponential units": (
        lambda x: (
            *(F.celu(y, alpha) for y in (x, x.double()) for alpha in (0.5, -2.0, 1e4)),
            *(torch.ops.aten.elu(x, 0.5, 3.0, input_scale) for input_scale in (1.0, 2.0, -1.0)),
        ),
        EDGES,
    ),
    "binary": (
        lambda a, b: [f(a, b) for f in (torch.atan2, torch.hypot, torch.fmax, torch.minimum)],
        EDGES[:, None],
        EDGES,
    ),
    "float division": (
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
        EDGES[7:, None],
        tensor([0.1, -0.1, 3.0, -2.0, 0.0, inf]),
    ),
    "clamps": (lambda x: (x.clamp(1, -1), x.clamp(nan, 1), x.clamp(x.flip(0), None)), EDGES),
    "large integers": (
        lambda x: (x.prod(), x.cumsum(0), x.amin(), x.argmax(), x.relu(), x >> 3, x << 2, ~x),
        LARGE,
    ),
    "integer powers": (torch.pow, tensor([[3], [-1], [1], [0], [-2]]), tensor([0, 39, -1, -2])),
    "promotion": (
        lambda u, h: (u + 300, u == 200.5, u * h, u - tensor(1.5), h == 0.1, h * 1e5 * 1e-5),
        tensor([200, 3], dtype=torch.uint8),
        tensor([0.1, 7], dtype=torch.half),
    ),
    "booleans": (
        lambda a, b: (a + b, a * b, a ^ b, ~a, a.sum(), a.all(), a.where(b, ~b), a > b),
        tensor([True, False, True]),
        tensor([True, False, False]),
    ),
    "casts that lose bits": (
        lambda x: (x.half().float() == x, x.bfloat16().float() == x, x.bool().float()),
        EDGES,
    ),
    "reductions": (
        lambda x: (*x.max(1), x.var(0), x.norm(dim=-1), x.norm(1), x.logsumexp(1), x.any((0, 2))),
        CUBE,
    ),
    "ties": (
        lambda x: (*x.topk(3), *x.kthvalue(2), *x.sort(), *x.sort(stable=True, descending=True)),
        torch.randint(2, (6, 40)).float(),
    ),
    "searching": (
        lambda x, edges: (torch.bucketize(x, edges, right=True), torch.isin(x, edges)),
        EDGES,
        tensor([-1.0, 0, 0, 2.5]),
    ),
    "moves": (
        lambda x: (x.roll((1, -7), (0, 2)), x.flip(0, 2), x.diagonal(1), x.unfold(2, 3, 2) * 1),
        CUBE.index_fill(0, tensor(1), nan),
    ),
    "pads": (
        lambda x: [F.pad(x, (2, -1, 0, 1), m) for m in ("constant", "reflect", "circular")],
        IMAGE,
    ),
    "writes": (
        lambda x, i: (
            assign(x, (slice(None), slice(1, None, 2)), 3.0),
            assign(x, x > 0, 0.5),
            assign(x, (slice(None), i[:2], i[1:]), tensor([1.0, 2.0])),
            x.index_add(1, i, x[:, :3], alpha=2),
            x.scatter_reduce(0, i.view(3, 1, 1), x, "amax", include_self=False),
        ),
        CUBE,
        INDEX,
    ),
    "one tensor indexes two dimensions": (lambda x, i: x[i, :, i], CUBE, INDEX),
    "losses": (lambda x, t: F.cross_entropy(x, t), CUBE[0], tensor([1, -100, 4, 0])),
    "margin losses skip NaN": (
        lambda x, t: (
            F.multi_margin_loss(x, t[:, 0], p=2, reduction="none"),
            F.multilabel_margin_loss(x, t, reduction="none"),
        ),
        tensor([[1, nan, 3], [nan, 1, 2], [-inf, -inf, 0]]),
        tensor([[0, -1, 0]] * 3),
    ),
    "complex numbers that are not finite": (
        lambda a, b: [
            torch.view_as_real(each).nan_to_num(7, 7, 7)
            for z in [torch.complex(a, b)]
            for each in (z.exp(), z.T + z, z.T - z, z.T + a, z[:, :1].mean(1), z[3:].mean(0))
        ],
        EDGES[:9, None],
        EDGES[:9],
    ),
    "max pools": (
        lambda x: (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            *F.max_pool2d(x, 2, 1, dilation=2, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 4)),
        ),
        HOLES,
    ),
    "average pools": (
        lambda x: (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ),
        IMAGE,
    ),
    "resizes": (
        lambda x: [
            F.interpolate(x, scale_factor=factor, mode=mode, antialias=smooth)
            for factor in (2.0, 1.7, 0.6)
            for mode, smooth in (("nearest", False), ("bilinear", False), ("bicubic", True))
        ],
        IMAGE,
    ),
    "convolutions": (
        lambda x, w: (
            F.conv2d(x, w, padding="same", groups=2),
            F.conv_transpose2d(x[0], w, stride=2, output_padding=1),
        ),
        IMAGE,
        randn(4, 2, 2, 3),
    ),
    "norms": (lambda x: (F.group_norm(x, 2), F.rms_norm(x, [6]), F.instance_norm(x)), IMAGE),
    "a later NaN stays hidden": (
        lambda q, k: F.scaled_dot_product_attention(q, k, q, is_causal=True)[:, :, :6],
        IMAGE,
        IMAGE.index_fill(2, tensor(6), nan),
    ),
    "grouped heads": (
        lambda q: F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], enable_gqa=True),
        IMAGE,
    ),
    "lstm": (nn.LSTM(5, 3, 2, batch_first=True, bidirectional=True).eval(), CUBE),
    "lstm without bias": (nn.LSTM(5, 3, bias=False).eval(), CUBE),
    "lstm with projection": (nn.LSTM(5, 3, proj_size=2).eval(), CUBE),
    "gru": (nn.GRU(5, 3, 2, bidirectional=True).eval(), CUBE),
    "gru without bias": (nn.GRU(5, 3, bias=False, batch_first=True).eval(), CUBE),
    "rnn": (nn.RNN(5, 3, nonlinearity="relu").eval(), CUBE),
    "transformer": (nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), IMAGE[0]),
    "a transposed matrix beside a vector": (
        lambda m, v: (m.T @ v, v @ m.T, torch.mv(m.T, v), F.linear(v, m.T), F.linear(m.T, v)),
        randn(4, 4),
        randn(4),
    ),
    "an integer reciprocal": (
        lambda y, x: torch.div(1, y, rounding_mode="trunc") * x,
        tensor([2, 3, 1]),
        tensor([10, 9, 4]),
    ),
    "float64 beside fusions": (
        lambda x: (
            x.relu().clamp(-2, 1),
            x * (x * 1.702).sigmoid(),
            F.silu(x),
            F.gelu(x, approximate="tanh"),
            (x @ x.mT * 0.1 - (x @ x.mT) / 10) * 1e9,
            (x * (1 + 1e-12) - x) * 1e12,
            F.linear(x[0], x[1]).tanh(),
        ),
        CUBE.double(),
    ),
    "long sums": (
        lambda x: (
            x.sum(0),
            x.mean(0),
            x.mean(),
            x.cumsum(0)[-1],
            (x + torch.arange(len(x))[:, None] % 2).var(0),
            F.adaptive_avg_pool2d(x.view(1, 2, 1024, -1), 1),
            F.layer_norm(x + torch.arange(len(x))[:, None] % 2 * 0.6, x.shape)[0],
            F.rms_norm(x, x.shape)[0],
        ),
        torch.full((1 << 20, 2), 0.1),
    ),
    "norms of values that are far from zero": (
        lambda x, w: (F.layer_norm(x + x, [32], w, w), F.group_norm(x, 1), F.instance_norm(x)),
        torch.randint(-4, 5, (2, 4, 32)) + 256.0,
        randn(32),
    ),
    "patterns that only look like a norm": (
        lambda x, w: (
            x / ((x.abs() ** 3).mean(-1, True) + 1).sqrt() * w,
            x / ((x**2).mean(1, True) + 1).sqrt() * w,
        ),
        CUBE,
        randn(5),
    ),
    "zero padding before a pool": (
        lambda x: [f(F.pad(x - 9, (1, 1, 1, 1)), 3) for f in (F.max_pool2d, F.avg_pool2d)],
        IMAGE,
    ),
    "nearest neighbours of a side that hardly grows": (
        lambda x: [
            F.interpolate(y, scale_factor=(1.2, 2.1), mode=mode)
            for y in (x, x.double(), x.repeat(1, 1, 1, 20), channels_last(x.repeat(1, 5, 1, 20)))
            for mode in ("nearest", "nearest-exact")
        ],
        randn(1, 1, 4, 4),
    ),
    "distributions": (
        lambda x: (
            torch.distributions.Normal(x, x.exp()).log_prob(x * 2),
            torch.distributions.Categorical(logits=x).entropy(),
            torch.distributions.Bernoulli(x.sigmoid()).log_prob((x > 0).float()),
            torch.distributions.Laplace(x, 2.0).cdf(x * 2),
        ),
        CUBE,
    ),
    "nms": (
        lambda corners, s: torchvision.ops.nms(torch.cat([corners, corners + 1], 1), s, 0.3) + 1,
        torch.rand(9, 2),
        randn(9),
    ),
}


class Trusted(structio.OnnxRuntime):
    """Its first result is not held to eager's, so a wrong one is not mended by compiling again."""

    approximate = True


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    function, *inputs = CASES[name]
    compiled = structio.inferenceModel(function, structio.Options(Trusted()))
    with torch.no_grad():
        expected = function(*inputs)
    for _ in range(2):
        torch.testing.assert_close(
            compiled(*inputs), expected, equal_nan=True, rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize("shape", [(), (6,), (5, 1), (5, 6)])
def test_zeros_keep_their_signs(shape):
    def function(mask, x, zeros):
        return [
            *(torch.where(each, x, zeros) for each in (mask, ~mask, x.signbit())),
            *(torch.where(mask, *pair) for pair in ((x, 2.0), (2.0, x), (x, -0.0), (zeros, x))),
            *(x.masked_fill(each, value) for each in (mask, ~mask) for value in (0.0, -0.0)),
            assign(x, x.signbit(), -0.0),
            *(x.log1p(), x.expm1(), x.nan_to_num(), x // 3, (x - 1) // -3),
        ]

    inputs = randn(shape) > 0, randn(5, 6) * 0, randn(shape) * 0
    actual = structio.inferenceModel(function, structio.Options(Trusted()))(*inputs)
    for ours, theirs in zip(actual, function(*inputs), strict=True):
        assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32))
