import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import structio
from structio import DeviceError
from structio.executors.simulator import Simulator, executor, schedule
from structio.executors.simulator.planner import Arena
from tests.executors.simulator.simulating import assert_equal, report_of, simulate


def branches(x):
    a, b = x.sin(), x.cos()
    return (a * b).exp() - a


def test_the_answer_comes_from_the_planned_memory(monkeypatch):
    x = torch.randn(64)
    assert_equal(simulate(branches)[0](x), branches(x))
    monkeypatch.setattr(schedule, "plan", lambda buffers: Arena((0,) * len(buffers), 256))
    with pytest.raises(DeviceError, match="another result than eager"):
        simulate(branches)[0](x)


MOVES = [
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: a.t().reshape(-1).reshape(4, 4),
    lambda a, b: a[1:2].expand(4, 4),
    lambda a, b: torch.cat([a, b])[::2],
    lambda a, b: torch.cat([a, b], 1).split(4, 1)[1],
    lambda a, b: a.sort(0).values,
    lambda a, b: b.gather(1, a.sort(1).indices),
    lambda a, b: a.diagonal()[:, None] - b.unbind(1)[2],
    lambda a, b: (a > b).half().float(),
]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 99), st.integers(0, 99)), min_size=1),
    st.lists(st.integers(0, 99), max_size=3),
)
def test_views_keep_their_buffers_alive(moves, kept):
    def model(*inputs):
        values = list(inputs)
        for move, a, b in moves:
            values.append(move(values[a % len(values)], values[b % len(values)]))
        return [values[index % len(values)] for index in (-1, *kept)]

    compiled, _ = simulate(model)
    for seed in range(2):
        inputs = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(seed))
        inputs = [each.clone() for each in inputs]
        assert_equal(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.view(torch.int32) + 1,
        lambda x: (x * 2)[1:].view(torch.uint8) // 2,
        lambda x: torch.view_as_complex(x * 2).conj() * 1j,
        lambda x: torch.complex(x, x).conj().imag + 1,
        lambda x: x[:0].sum(1) + 1,
        lambda x: x.sum(),
        lambda x: x.unfold(0, 2, 1).mean(-1),
        lambda x: x.max(1).indices,
        lambda x: torch.arange(3),
        lambda x: (x.bfloat16() * 3, x.double() / 3, x > 0, x.to(torch.float8_e4m3fn).float()),
    ],
)
def test_the_generic_profile_is_exact(model):
    compiled, _ = simulate(model)
    for x in torch.randn(2, 5, 2):
        assert_equal(compiled(x), model(x))


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[..., ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x.transpose(2, 3),
    ],
)
def test_inputs_in_any_layout(lay_out):
    model, x = nn.Conv2d(3, 4, 3), lay_out(torch.randn(2, 3, 8, 8))
    torch.testing.assert_close(simulate(model)[0](x), model(x))


@pytest.mark.parametrize("lay_out", [lambda x: x[::3, 1::2], lambda x: x[:1].expand(77, -1)])
def test_python_reads_the_very_value_that_eager_gave(lay_out):
    def model(x):
        return x * x.sum().item()

    x = lay_out(torch.randn(300, 500))
    torch.testing.assert_close(simulate(model)[0](x), model(x))


def test_a_shape_that_depends_on_values_is_not_broadcast_into_its_buffer():
    def model(x):
        return x[x > 0].sum(), x.unique(return_counts=True)[1]

    compiled, _ = simulate(model)
    for values in ([1.0, 2, 3], [1.0, -2, -2], [-1.0, -1, -1], [4.0, 5, 6]):
        assert_equal(compiled(torch.tensor(values)), model(torch.tensor(values)))


def test_a_view_takes_no_memory_and_no_time():
    report = report_of(lambda x: x.view(8, 8).t()[2:].split(3)[1].neg(), torch.randn(64))
    assert set(report.by_operation()) == {"aten.neg", "host to device", "device to host"}
    assert report.peak_live_bytes == (64 + 24) * 4


def test_an_elementwise_result_overwrites_an_operand_only_when_that_is_safe():
    x = torch.randn(8, 8)
    assert report_of(lambda x: x.sin().cos() * 2, x).arena_bytes == x.nbytes
    assert report_of(lambda x: x.sin() * x, x).arena_bytes == 2 * x.nbytes
    assert report_of(lambda x: x + x.t(), x).arena_bytes == 2 * x.nbytes
    assert report_of(lambda x: x.cumsum(0), x).arena_bytes == 2 * x.nbytes


def test_transfers_are_counted_and_weights_cross_once():
    model = nn.Linear(8, 4)
    compiled, simulator = simulate(model)
    for _ in range(3):
        compiled(torch.randn(2, 8))
    assert simulator.transfers == (2 + 3, 36 * 4 + 3 * 64, 3, 3 * 32)
    rows = simulator.report().by_operation()
    assert (rows["host to device"].bytes, rows["device to host"].bytes) == (64, 32)


def test_signatures_share_weights_and_only_a_changed_one_crosses_again():
    model = nn.Linear(8, 4)
    compiled, simulator = simulate(model, max_signatures=2)
    inputs = torch.randn(1, 8), torch.randn(2, 8)
    for x in inputs:
        compiled(x)
    assert simulator.transfers.to_device == 2 + 2
    model.bias.data.add_(1)
    for x in inputs:
        assert_equal(compiled(x), model(x))
    assert simulator.transfers.to_device == 4 + 1 + 2


def test_destroy_releases_the_devices_memory(monkeypatch):
    windows = []

    def watched(*args):
        memory = map_memory(*args)
        windows.extend(weakref.ref(tensor.untyped_storage()) for tensor in memory.values())
        return memory

    map_memory = executor.map_memory
    monkeypatch.setattr(executor, "map_memory", watched)
    compiled, simulator = simulate(nn.Linear(8, 4))
    compiled(torch.randn(2, 8))
    compiled.destroy()
    gc.collect()
    assert windows and not any(window() is not None for window in windows)
    assert simulator.cycleCount() > 0


def test_threads_that_are_inside_one_run_together_have_an_arena_each():
    barriers = []

    @torch.library.custom_op("simulated::meet", mutates_args=())
    def meet(x: torch.Tensor) -> torch.Tensor:
        for barrier in barriers:
            barrier.wait(20)
        return x.clone()

    compiled, _ = simulate(lambda x: meet(x + 1) * x)
    inputs = [torch.randn(16) for _ in range(4)]
    compiled(inputs[0])
    barriers.append(Barrier(4))
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(compiled, inputs)), [(x + 1) * x for x in inputs])


def test_a_first_call_in_inference_mode_does_not_spoil_later_ones():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled, _ = simulate(model)
    with torch.inference_mode():
        compiled(x)
    assert_equal(compiled(x), model(x))
    assert not compiled(x).is_inference()


def test_a_simulator_that_has_not_run_says_so():
    with pytest.raises(structio.Error, match="has run nothing yet"):
        Simulator().cycleCount()


def test_importing_loads_no_form_and_no_heavy_library():
    code = (
        "import sys, torch; before = set(sys.modules); import structio.executors.simulator; "
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "structio.executors.simulator" in loaded
    assert not [
        name for name in loaded if name.startswith(("sympy", "torch.")) or "forms.p" in name
    ]


def test_a_shape_that_depends_on_a_weight_follows_it():
    gate = nn.Parameter(torch.tensor([1.0, 2, 3]))

    def model(x):
        return x + gate[gate > 0].sum(), x[gate.nonzero()[:, 0]]

    compiled, _ = simulate(model)
    for values in ([1.0, 2, 3], [0.0, 0, 5], [1.0, 0, 5]):
        gate.data.copy_(torch.tensor(values))
        assert_equal(compiled(torch.arange(3.0)), model(torch.arange(3.0)))
