import pytest
import timm
import torch
import torchvision

from structio import Options, Simulator
from structio.testing import Tester


@pytest.fixture(scope="module")
def mobilenet():
    """Untrained, but with the statistics of its own activations, or else they would vanish."""
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v2()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    return model


def on(profile, model):
    x = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return Tester(
        model,
        (x,),
        options=Options(profile if profile in ("host", "onnxruntime") else Simulator(profile)),
    )


def test_float_on_the_generic_profile(mobilenet):
    tester = on("generic", mobilenet).export().check_count({"conv2d": 52, "batch_norm": 52})
    tester.lower().serialize().run_method_and_compare_outputs()
    assert tester.comparisons[0].lowering.snr > 60


def run_in_int8(tester):
    tester.quantize().check_count({"int8_conv2d": 52, "int8_add": 10, "quantize": 2})
    tester.export().lower().check_not(["batch_norm", "hardtanh"]).serialize()
    return tester.run_method_and_compare_outputs(atol=0, rtol=0).comparisons[0]


@pytest.mark.parametrize("profile", ["ethos-u55", "ethos-u85"])
def test_int8_on_ethos(mobilenet, profile):
    assert run_in_int8(on(profile, mobilenet)).step > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["ethos-u55", "ethos-u85", "host", "onnxruntime"])
def test_pretrained_int8_is_exact_and_stays_near_float(profile):
    model = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True)
    assert run_in_int8(on(profile, model)).quantization.snr > 15
