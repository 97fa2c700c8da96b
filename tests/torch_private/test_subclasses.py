"""Weights that are subclasses of Tensor."""

import pytest
import torch
from torch import nn, randn

import structio
from structio import TraceError, inferenceModel
from tests.helpers import Fn, assert_matches_eager


class Scaled(torch.Tensor):
    """`scale * inner`, which knows only the operations that a linear layer is made of."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        tensor.inner, tensor.scale = inner, scale
        return tensor

    def __tensor_flatten__(self):
        return ["inner", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.t.default:
            return Scaled(args[0].inner.t(), args[0].scale)
        assert func in (torch.ops.aten.mm.default, torch.ops.aten.linear.default)
        return func(args[0], args[1].inner) * args[1].scale.tolist()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inner_tensors_are_watched_weights(mode, wrap):
    weight = Scaled(randn(4, 3), torch.tensor(2.0))
    model = Fn(lambda m, x: nn.functional.linear(x, m.weight), weight=weight)
    compiled = wrap(model)
    for change, traces in [
        (lambda: None, 1),
        (lambda: weight.inner.add_(1), 1),
        (lambda: setattr(weight, "inner", randn(4, 3)), 1),
        (lambda: setattr(model, "weight", Scaled(randn(4, 3), torch.tensor(2.0))), 1),
        (lambda: model.weight.scale.add_(1), 2),
    ]:
        change()
        with mode():
            assert_matches_eager(compiled, model, randn(2, 3))
        assert compiled.cache_info().traces == traces


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.matmul:
            return args[0] * 2
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("use", [torch.matmul, torch.add])
def test_other_subclass_is_refused_by_name(use):
    model = Fn(lambda m, x: use(x, m.weight), weight=randn(3).as_subclass(Doubling))
    with pytest.raises(TraceError, match="uses weight, which is a Doubling, a subclass of Tensor"):
        inferenceModel(model)(randn(3))


@pytest.mark.parametrize(
    "name",
    [
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
        "IntxWeightOnlyConfig",
        "Int8DynamicActivationIntxWeightConfig",
    ],
)
@pytest.mark.parametrize("executor", ["host", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def test_weights_quantized_by_torchao(name, executor, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")

    def quantized():
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
        quantization.quantize_(model, getattr(quantization, name)())
        return model

    model = quantized()
    compiled = inferenceModel(model, structio.Options(executor))
    for step in range(4):
        assert_matches_eager(compiled, model, randn(2, 5, 64), tolerance=5e-3)
        model.load_state_dict(quantized().state_dict(), assign=step % 2 == 1)
    assert compiled.cache_info().traces == 1
    compiled.save(tmp_path / "model")
    assert_matches_eager(structio.load(tmp_path / "model"), model, randn(2, 5, 64), tolerance=5e-3)
