"""The ExecuTorch executor. Each lowering takes a second or more, so most of these are slow."""

import itertools
import math

import pytest
import torch
from torch import nn, randn

import structio
from structio.testing import Tester, check_executor
from structio.testing.conformance import CONFORMANCE_CASES
from tests.exporting.runners import open_file
from tests.helpers import Fn, assert_matches_eager, assert_same, seeded_slice
from tests.models import with_statistics

pytest.importorskip("executorch.runtime", exc_type=ImportError)

from structio.executors.executorch_runtime import executor, lowering

SLOW = pytest.mark.slow


def wrap(model, chosen="executorch", **options):
    return structio.inferenceModel(model, structio.Options(chosen, **options))


@pytest.fixture
def files(monkeypatch):
    """The files that the executor lowers."""
    made = []

    def lower(*args):
        made.append(lowering.lower(*args))
        return made[-1]

    monkeypatch.setattr(executor, "lower", lower)
    return made


def portable_operations(file):
    from executorch.exir._serialize._program import deserialize_pte_binary

    plan = deserialize_pte_binary(file.data).program.execution_plan[0]
    return {operator.name for operator in plan.operators}


def test_runs_on_xnnpack_keeps_nan_and_uses_the_disk_cache(files, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), randn(2, 3)
    for _ in range(2):
        assert_matches_eager(compiled := wrap(model, cache_dir=tmp_path), model, x)
    assert [file.backends for file in files] == [("XnnpackBackend",)]
    x[0, 0] = math.nan
    assert_matches_eager(compiled, model, x)
    assert files[1].backends == ()


def test_nan_from_an_overflow_inside_a_chain_of_layers_is_kept(files):
    model = nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(8, 8), nn.ReLU())))
    for layer in model[::2]:
        layer.weight.data.normal_(std=1e5)
    compiled, x = wrap(model), randn(4, 8)
    assert_matches_eager(compiled, model, x * 1e-6, tolerance=1e-3)
    assert len(files) == 1 and model(x * 1e20).isnan().any()
    assert torch.equal(compiled(x * 1e20).isfinite(), model(x * 1e20).isfinite())


def test_nan_that_causal_attention_may_hide_in_eager_is_an_error(tmp_path):
    def model(x):
        return nn.functional.scaled_dot_product_attention(x + 1, x * 2, x * 3, is_causal=True)

    compiled, x = wrap(model), randn(1, 2, 5, 4)
    assert_matches_eager(compiled, model, x)
    structio.export(compiled, x).save(tmp_path / "m.pte")
    x[0, 0, -1, 0] = math.nan
    with pytest.raises(
        structio.DeviceError, match=r"Attention at .*test_executor.py:\d+ is not finite"
    ):
        compiled(x)
    with pytest.raises(RuntimeError, match="failed"):
        open_file(tmp_path / "m.pte")([x])


def test_a_file_keeps_its_checks(tmp_path):
    def function(x, y):
        return (x.relu() if x.sum() > 0 else -x) + y.sum()

    rows = {0: torch.export.Dim("rows", min=2, max=6)}
    compiled = wrap(function, dynamic={"x": rows, "y": rows})
    structio.export(compiled, torch.rand(3), randn(3)).save(tmp_path / "model.pte")
    run, x, y = open_file(tmp_path / "model.pte"), torch.rand(6), randn(6)
    assert_same(run([x, y]), [function(x, y)])
    for inputs in ((-x, y), (x, y[:5]), (x[:1], y[:1])):
        with pytest.raises(RuntimeError, match="failed"):
            run(inputs)


def test_settings_are_checked(tmp_path):
    with pytest.raises(structio.Error, match="partitioners takes a list"):
        structio.ExecuTorch(["xnnpack"])
    with pytest.raises(structio.ArchiveError, match="dimension 0 of x has no upper bound"):
        structio.export(wrap(lambda x: x * 2, dynamic=True), randn(3)).save(tmp_path / "m.pte")


@SLOW
def test_an_operation_without_a_kernel_is_named_and_can_go_to_torch():
    def function(x):
        return torch.special.zeta(x, x) + 1

    with pytest.raises(structio.DeviceError, match=r"special_zeta.* at .*test_executor.py:\d+"):
        wrap(function)(torch.rand(2) + 2)
    chosen = structio.ExecuTorch(host_operations=["aten::special_zeta"])
    assert_matches_eager(wrap(function, chosen), function, torch.rand(2) + 2)


@pytest.mark.parametrize("case", seeded_slice(CONFORMANCE_CASES, 1))
def test_conforms(case):
    check_executor("executorch", case)


def _normed(*layers):
    return with_statistics(nn.Sequential(nn.Conv2d(3, 2, 1), *layers), 8)[1:]


def _twice_used(self, x):
    y = self.first(x)
    return y + self.second(y.relu())


def _window(**given):
    return nn.Conv2d(2, given.pop("out", 1), 3, **{"stride": 2, "padding": 1, **given})


def _sparse():
    return nn.Conv2d(2, 2, 2, stride=4, padding=1, bias=False)


#: Each gives a model of images with two channels.
CONVOLUTIONS = {
    "plain": _window,
    "no bias": lambda: _window(bias=False),
    "valid": lambda: _window(padding="valid"),
    "depthwise": lambda: _window(out=6, groups=2),
    "two": lambda: nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 2, 3, padding=1)),
    "norm": lambda: _normed(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)),
    "norm and hardtanh, twice": lambda: _normed(
        _sparse(), norm := nn.BatchNorm2d(2), nn.Hardtanh(), _sparse(), norm, nn.Hardtanh()
    ),
    "norm, hardtanh and mean": lambda: _normed(
        _window(), nn.BatchNorm2d(1), nn.Hardtanh(0, 6), Fn(lambda _, x: x.mean((-1, -2), True))
    ),
    "relu": lambda: nn.Sequential(_sparse(), nn.ReLU()),
    "depthwise and relu": lambda: nn.Sequential(_window(out=6, groups=2), nn.ReLU()),
    "relu, twice": lambda: nn.Sequential(
        nn.Conv2d(2, 1, 1), nn.ReLU(), nn.Conv2d(1, 64, 1), nn.ReLU()
    ),
    "twice used": lambda: Fn(_twice_used, first=nn.Conv2d(2, 1, 1), second=nn.Conv2d(1, 64, 1)),
}
KINDS = [
    *itertools.product(CONVOLUTIONS, ["float32", "int8"]),
    *itertools.product(["plain", "no bias"], ["float16"]),
    *itertools.product(["plain", "depthwise and relu"], ["int8 per tensor"]),
]
FLOAT_KINDS = [case for case in KINDS if "float" in case[1]]


@pytest.mark.parametrize("case", seeded_slice(KINDS, 1, costly=FLOAT_KINDS), ids="-".join)
def test_convolutions_go_to_xnnpack(files, case):
    name, kind = case
    dtype = torch.float16 if kind == "float16" else torch.float32
    model, x = CONVOLUTIONS[name]().to(dtype), randn(2, 2, 8, 8, dtype=dtype)
    tester = Tester(model, (x,), options=structio.Options("executorch"))
    if kind.startswith("int8"):
        tester.quantize(per_channel=kind == "int8").check(["int8_conv2d"])
    slack = 1e-2 if kind == "float16" else 1e-4
    tester.export().lower().run_method_and_compare_outputs(atol=slack, rtol=slack, qtol=1)
    assert files[0].backends == ("XnnpackBackend",)
    assert not [n for n in portable_operations(files[0]) if "conv" in n or "batch_norm" in n]


@SLOW
def test_a_convolution_is_permuted_in_every_order():
    def body(self, x):
        y = self.conv(x)
        return [y.permute(order) * 2 for order in itertools.permutations(range(4))]

    model = Fn(body, conv=nn.Conv2d(2, 3, 2, stride=2, padding=2, bias=False))
    tester = Tester(model, (randn(2, 2, 4, 6),), options=structio.Options("executorch"))
    tester.export().lower().serialize().run_method_and_compare_outputs()


@SLOW
@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_int8_mobilenet_v2_goes_whole_to_ethos_u(tmp_path, target):
    pytest.importorskip("tosa_serializer")
    import torchvision
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner

    model, x = with_statistics(torchvision.models.mobilenet_v2(), 64).eval(), randn(1, 3, 224, 224)
    chosen = structio.ExecuTorch([EthosUPartitioner(EthosUCompileSpec(target))])
    exported = structio.export(wrap(model, chosen, precision=structio.Int8([x])), x)
    exported.save(path := tmp_path / "model.pte")
    data = path.read_bytes()
    assert b"EthosUBackend" in data and len(data) < 5e6
    assert portable_operations(lowering.PteFile((), data)) == {
        "quantized_decomposed::quantize_per_tensor",
        "quantized_decomposed::dequantize_per_tensor",
        "dim_order_ops::_clone_dim_order",
    }
