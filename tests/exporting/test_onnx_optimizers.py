"""Files give eager's answers under the optimizers that ONNX Runtime runs by default."""

import collections
import math

import onnx
import onnxruntime
import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F

import structio
from tests.exporting.runners import open_file
from tests.helpers import assert_same

torch.manual_seed(0)
CUBE, IMAGE, ROW = randn(5, 5, 5), randn(2, 4, 7, 6), randn(5)
CONV = nn.Conv2d(4, 4, 3).requires_grad_(False)
INFINITE, ONE, ONES = tensor([math.inf, 1, 2, 0]), torch.ones(1, 1, 1, 1), torch.ones(4)


def scaled(x, exponent=2, keepdim=True):
    return x / ((x**exponent).mean(-1, keepdim) + 1e-5).sqrt() * ROW


def rounded(x, step):
    return torch.fake_quantize_per_tensor_affine(x, step, 0, -128, 127)


def save(path, function, *inputs, dynamic=False):
    compiled = structio.inferenceModel(function, structio.Options(dynamic=dynamic))
    structio.export(compiled, *inputs).save(path / "m.onnx")
    return path / "m.onnx"


#: A function, the example to export it with, and an input of the same shape if that shows more.
#: Optimizers spare some nodes that read an input, so another operation comes first.
FIXED = {
    "a norm of fourth powers": (lambda x: scaled(x - x.mean(-1, True), 4) + ROW, CUBE),
    "a norm of the negation": (lambda x: scaled(x.mean(-1, True) - x) + ROW, CUBE),
    "a norm without keepdim": (lambda x: scaled(x, keepdim=False), CUBE),
    "relu6 after relu in float64": (lambda x: F.relu6(x.relu()), CUBE.double() * 5),
    "a reciprocal with more axes": (lambda x: ONE / x.exp() * x, CUBE),
    "a factor near one": (lambda x: (-x * (1 + 1e-9) + x) * 1e9, CUBE.double()),
    "a divisor near one": (lambda x: (-x / (1 + 1e-9) + x) * 1e9, CUBE.double()),
    "a tiny sum": (lambda x: (x.relu() + 1e-60).log(), CUBE.double().abs(), CUBE.double()),
    "a tiny difference": (lambda x: (1e50 * (x.relu() - 1e-50)).tanh(), CUBE.double()),
    "a zero that loses its sign": (
        lambda x: torch.atan2((-x + 0.0)[0], -ROW.abs()),
        CUBE,
        CUBE * 0,
    ),
    "a zero to a negative power": (lambda x: ((-x + 0.0) ** -3).tanh(), CUBE, CUBE * 0),
    "operands that are scaled down": (lambda x: (x * 1e-20) @ (-x * 1e-20), CUBE, CUBE * 1e20),
    "an infinite factor": (lambda x: (CONV(x) * INFINITE.view(4, 1, 1)).tanh(), IMAGE),
    "an infinite batch norm": (lambda x: F.batch_norm(CONV(x), ONES, ONES, INFINITE).tanh(), IMAGE),
    "a pool whose indices are dropped": (
        lambda x: F.max_pool2d(x, 3, return_indices=True)[0],
        IMAGE,
        IMAGE.index_fill(2, tensor(1), math.nan),
    ),
}
VARYING = {
    "padding around nothing": (
        lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 2),
        IMAGE,
        IMAGE[..., :0],
    ),
    "two fake quantizations": (lambda x: rounded(rounded(x, 0.3), 0.07), CUBE),
    "float weights between fake quantizations": (
        lambda x: rounded(CONV(rounded(x, 0.3)), 0.02),
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", [*FIXED, *VARYING])
def test_a_file_matches_eager(tmp_path, name):
    function, *inputs = (FIXED | VARYING)[name]
    run = open_file(save(tmp_path, function, inputs[0], dynamic=name in VARYING))
    for x in inputs:
        assert_same(run([x])[0], function(x))


def test_the_executor_leaves_weights_between_fake_quantizations_in_float():
    function, x = VARYING["float weights between fake quantizations"]
    compiled = structio.inferenceModel(function, structio.Options("onnxruntime", dynamic=True))
    # Zeros hide the rounding of weights from the check of the first result.
    compiled(x * 0)
    assert_same(compiled(x), function(x))


def test_only_useful_fusions_remain(tmp_path):
    norm, weight, bias = nn.BatchNorm2d(4).eval(), randn(20), randn(20)

    def model(x):
        x = sum([norm(CONV(x)), CONV(-x)]).relu().flatten(2)
        x = F.layer_norm(x + F.gelu(x), [20], weight, bias)
        return x @ x.mT / 8

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    session = onnxruntime.InferenceSession(save(tmp_path, model, IMAGE), options)
    assert_same(torch.from_numpy(*session.run(None, {"x": IMAGE.numpy()})), model(IMAGE).detach())
    found = collections.Counter(n.op_type for n in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert not found.keys() & {"BatchNormalization", "Relu", "Sum", "Erf", "Div"}
    assert (found["LayerNormalization"], found["FusedMatMul"]) == (1, 1)


def test_the_executor_multiplies_empty_matrices_on_older_releases():
    def function(x):
        return (x + 1) @ (x + 1).mT

    compiled = structio.inferenceModel(function, structio.Options("onnxruntime", dynamic=True))
    for depth in (5, 6, 0):
        x = randn(3, 4, depth)
        assert_same(compiled(x), function(x))
