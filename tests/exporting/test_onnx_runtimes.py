"""ONNX files on OpenVINO, and the form of int8 that it and other runtimes expect."""

import collections
import math
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn, randn, tensor
from torch.export import Dim
from torch.nn import functional as F

import structio
from tests.exporting.runners import open_file
from tests.helpers import assert_same


@pytest.fixture
def in_openvino(tmp_path, monkeypatch):
    # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino = pytest.importorskip("openvino")

    def load(exported):
        exported.save(tmp_path / "m.onnx")
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        model = openvino.Core().compile_model(tmp_path / "m.onnx", "CPU", settings)
        return lambda *inputs: exported.rebuild_outputs(
            model([x.numpy() for x in inputs]).to_tuple()
        )

    return load


def export(model, *args, **options):
    return structio.export(structio.inferenceModel(model, structio.Options(**options)), *args)


def test_openvino_reports_a_failed_check(in_openvino):
    def model(x, y, index):
        return (x.relu() if x.sum() > 0 else -x)[index] + (x + y).sum()

    rows = [Dim("rows", max=6)]
    x, index = torch.ones(3) * 2, tensor([0, 2])
    run = in_openvino(export(model, x, randn(3), index, dynamic={"x": rows, "y": rows}))
    good = torch.rand(5), randn(5), tensor([4, -1])
    assert_same(run(*good), model(*good))
    for bad in [(-x, x, index), (x, x, index + 1), (x, x[:1], index), (*torch.ones(2, 7), index)]:
        with pytest.raises(structio.SignatureError, match="fail one of its checks"):
            run(*bad)


def test_small_and_large_images_are_averaged(in_openvino, tmp_path):
    gate = nn.Conv2d(4, 4, 1)

    @torch.no_grad()
    def model(x):
        halves = x.reshape(len(x), 2, 2 * x.shape[2], x.shape[3])
        return gate(x.mean((2, 3), keepdim=True)) * x, halves.mean((2, 3)), F.group_norm(x, 2)

    sizes = {dim: Dim(name, min=1) for dim, name in {0: "n", 2: "h", 3: "w"}.items()}
    exported = export(model, randn(2, 4, 5, 6), dynamic={"x": sizes})
    openvino, session = in_openvino(exported), open_file(tmp_path / "m.onnx")
    for shape in ((1, 4, 1, 1), (3, 4, 7, 2), (1, 4, 64, 128), (2, 4, 3, 2731), (1, 4, 500, 600)):
        x = torch.rand(shape)
        for actual in (openvino(x), exported.rebuild_outputs(session([x]))):
            assert_same(actual, model(x), 1e-4)


def test_openvino_takes_each_path(in_openvino):
    layer = nn.Linear(3, 3)

    def model(x):
        return layer(x).relu() if len(x) > 2 else layer(-x)

    run = in_openvino(export(model, randn(4, 3), dynamic={"x": [Dim("rows", max=6)]}))
    for x in (randn(1, 3), randn(5, 3)):
        assert_same(run(x), model(x).detach())
    with pytest.raises(structio.SignatureError, match="fail one of its checks"):
        run(randn(7, 3))


def test_openvino_runs_max_pools(in_openvino):
    layers = nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.PReLU(8), nn.AdaptiveAvgPool2d(3)
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    run = in_openvino(export(model, randn(2, 3, 12, 12), dynamic=True))
    x = randn(1, 3, 19, 14)
    assert_same(run(x), model(x))
    x[0, 0, 0, 0] = math.nan
    assert_same(run(x), model(x))


class Blocks(nn.Module):
    """It has each operation that runs in int8, and a sum whose scales conflict."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(32, 8)
        self.depthwise, self.mix = nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        x = self.depthwise(x) + x
        gated = F.hardswish(x) * x.mean((2, 3), keepdim=True) - x
        joined = torch.cat([self.mix(gated).relu(), gated], 1)
        return self.head(F.avg_pool2d(joined, 2).flatten(2).mT)


class FullRange(structio.OnnxRuntime):
    int8_weight_limit = 127


@pytest.fixture(params=[structio.OnnxRuntime(), FullRange()], ids=["7 bits", "8 bits"])
def int8(request):
    """An exported model, an input, and a test that a result is the wrapper's but for a few ties."""
    torch.manual_seed(0)
    model, samples = Blocks().eval(), [randn(2, 3, 16, 16) for _ in range(3)]
    options = structio.Options(request.param, precision=structio.Int8(samples))
    compiled, x = structio.inferenceModel(model, options), samples[0]
    error = (compiled(x) - model(x)).norm()
    return structio.export(compiled, x), x, lambda y: (y - compiled(x)).norm() < error / 2


def test_openvino_runs_int8(in_openvino, int8):
    exported, x, is_close = int8
    assert is_close(in_openvino(exported)(x))


def test_int8_is_written_between_conversions_that_onnx_runtime_fuses(tmp_path, int8):
    exported, x, is_close = int8
    exported.save(tmp_path / "m.onnx")
    assert is_close(*open_file(tmp_path / "m.onnx")([x]))

    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    makers = {node.output[0]: node for node in nodes}
    assert not [node for node in nodes if node.domain or node.op_type.startswith("QLinear")]
    for node in nodes:
        maker = makers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if maker and maker.op_type == "QuantizeLinear":
            assert maker.input[1:] == node.input[1:]

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    found = collections.Counter(n.op_type for n in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QLinearMul"]) == (4, 1, 1)
