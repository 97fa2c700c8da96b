"""Convolutions as back-end teams bring them up: lowered, saved, loaded and compared."""

import itertools

import pytest
import torch
from torch import nn

from structio import Options, Simulator
from structio.testing import Tester

#: The generic profile keeps its batch norms, so as to round as eager does.
EXECUTORS = ["host", "ipu-gc200", "onnxruntime"]


def options(name):
    return Options(Simulator(name) if "-" in name else name)


def norm(channels):
    """A batch norm whose statistics are not those of an identity."""
    module = nn.BatchNorm2d(channels, momentum=1)
    nn.init.normal_(module.weight)
    nn.init.normal_(module.bias)
    module(torch.randn(4, channels, 3, 3) * 2 + 1)
    return module


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class SeveralUsers(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(1, 1, 1), nn.Conv2d(1, 64, 1)

    def forward(self, x):
        y = self.narrow(x)
        return y + self.wide(y.relu())


def strided(channels=1, **settings):
    return nn.Conv2d(2, channels, 3, **{"stride": 2, "padding": 1, **settings})


def sparse():
    return nn.Conv2d(2, 2, 2, stride=4, padding=1, bias=False)


def shared_norm():
    tail = norm(2), nn.Hardtanh()
    return [sparse(), *tail, sparse(), *tail]


def pooled():
    mean = Then(lambda x: x.mean((-1, -2), keepdim=True))
    return [nn.Conv2d(2, 1, 2, 2, 1), norm(1), nn.Hardtanh(0, 6), mean]


def padded(*channels):
    return nn.Conv2d(*channels, 3, padding=1, bias=False)


#: The layers, the shape of the input, and the number of convolutions.
MODELS = {
    "bias": (lambda: [strided()], (1, 2, 8, 8), 1),
    "no bias": (lambda: [strided(bias=False)], (1, 2, 8, 8), 1),
    "valid": (lambda: [strided(padding="valid")], (1, 2, 8, 8), 1),
    "depthwise": (lambda: [strided(6, groups=2)], (1, 2, 8, 8), 1),
    "depthwise relu": (
        lambda: [Then(lambda x: x * 11), strided(6, groups=2), nn.ReLU()],
        (1, 2, 8, 8),
        1,
    ),
    "sequence": (lambda: [padded(1, 3), padded(3, 2)], (1, 1, 3, 3), 2),
    "norm": (lambda: [nn.Conv2d(2, 2, 2), norm(2)], (2, 2, 4, 4), 1),
    "shared norm hardtanh": (shared_norm, (2, 2, 4, 4), 2),
    "norm hardtanh mean": (pooled, (2, 2, 8, 8), 1),
    "relu": (lambda: [sparse(), nn.ReLU()], (2, 2, 4, 4), 1),
    "relu sequence": (
        lambda: [nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Conv2d(1, 64, 1), nn.ReLU()],
        (1, 1, 1, 1),
        2,
    ),
    "several users": (lambda: [SeveralUsers()], (1, 1, 1, 1), 2),
}


def bring_up(tester, convolutions):
    tester.export().check_count({"conv2d": convolutions}).lower().check_not(["batch_norm"])
    return tester.serialize().run_method_and_compare_outputs(qtol=1).comparisons


def make_tester(name, executor, dtype=torch.float32):
    make, shape, convolutions = MODELS[name]
    torch.manual_seed(0)
    model, x = nn.Sequential(*make()).to(dtype), torch.randn(shape, dtype=dtype)
    return Tester(model, (x,), options=options(executor)), convolutions


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", MODELS)
def test_float32(name, executor):
    (output,) = bring_up(*make_tester(name, executor))
    assert output.lowering.largest < 1e-5


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", ["bias", "no bias"])
def test_float16(name, executor):
    (output,) = bring_up(*make_tester(name, executor, torch.float16))
    assert output.lowering.snr > 60


@pytest.mark.parametrize(
    ("executor", "per_channel"),
    [*itertools.product(["host", "ethos-u55"], [False, True]), ("onnxruntime", True)],
)
@pytest.mark.parametrize("name", MODELS)
def test_int8(name, per_channel, executor):
    tester, convolutions = make_tester(name, executor)
    tester.quantize(per_channel=per_channel).check(["int8_conv2d"]).check_not(["relu", "hardtanh"])
    (output,) = bring_up(tester, convolutions)
    assert output.lowering.largest == 0
    assert output.quantization.snr > 30


@pytest.mark.parametrize("executor", EXECUTORS[:2])
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_permuted_output(order, executor):
    model = nn.Sequential(nn.Conv2d(2, 2, 2, 2, 2, bias=False), Then(lambda x: x.permute(order)))
    (output,) = bring_up(Tester(model, (torch.randn(2, 2, 4, 4),), options=options(executor)), 1)
    assert output.lowering.largest < 1e-5
