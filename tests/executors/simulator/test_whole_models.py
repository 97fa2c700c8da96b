import pytest
import torch
import torchvision
import transformers

from tests.executors.simulator.simulating import assert_equal, simulate, torch_flops


def vision(name):
    return torchvision.models.get_model(name).eval(), torch.randn(1, 3, 224, 224)


def minilm():
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    )
    return transformers.BertModel(config).eval(), torch.randint(1000, (2, 32))


MODELS = {
    "mobilenet_v2": lambda: vision("mobilenet_v2"),
    "resnet18": lambda: vision("resnet18"),
    "minilm": minilm,
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_answer_is_exact_the_plan_tight_and_the_flops_right(name):
    model, x = MODELS[name]()
    compiled, simulator = simulate(model)
    assert_equal(compiled(x), model(x))
    report = simulator.report()
    assert report.peak_live_bytes <= report.arena_bytes <= 1.1 * report.peak_live_bytes
    assert report.flops == torch_flops(model, x)


@pytest.mark.parametrize("profile", ["ipu-gc200", "ascend-910b3"])
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
@torch.no_grad()
def test_float_devices_run_it(name, profile):
    model, x = MODELS[name]()
    torch.testing.assert_close(simulate(model, profile)[0](x), model(x), rtol=1e-4, atol=1e-4)
