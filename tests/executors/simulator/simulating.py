"""What the simulator's tests share."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import structio
from structio.executors.simulator import Simulator


def simulate(model, profile="generic", **options):
    """Return the wrapped model and its simulator."""
    simulator = Simulator(profile)
    return structio.inferenceModel(model, structio.Options(simulator, **options)), simulator


def report_of(model, *args, profile="generic", **options):
    compiled, simulator = simulate(model, profile, **options)
    compiled(*args)
    return simulator.report()


def torch_flops(model, *args):
    # torch's counter does not see into its fused attention for the CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*args)
    return counter.get_total_flops()


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
