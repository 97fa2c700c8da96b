import torch
from torch import fx
from torch._inductor import config

from structio.torch_private import inductor


def test_a_mode_stands_for_settings():
    assert inductor.mode_settings(None) == {}
    assert not inductor.uses_cuda_graphs({})
    assert inductor.uses_cuda_graphs(inductor.mode_settings("reduce-overhead"))


def test_the_description_of_the_configuration_follows_it():
    before = inductor.global_settings()
    with config.patch(emulate_precision_casts=True):
        assert inductor.global_settings() != before
    assert inductor.global_settings() == before


def test_a_packed_graph_loads_and_runs():
    a, b = torch.randn(2, 3), torch.randn(3, 4)
    module = fx.symbolic_trace(lambda a, b: (torch.mm(a, b),))
    compiled, pack = inductor.compile_graph(module, [a, b], {})
    for function in (compiled, inductor.load_graph(pack(), {})):
        torch.testing.assert_close(function(a, b)[0], a @ b)
