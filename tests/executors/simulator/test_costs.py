import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

import structio
from structio import ops
from structio.executors.simulator import Product, Profile, Work, costs, register_cost
from tests.executors.simulator.simulating import report_of, torch_flops

#: One cycle is one second, so that every figure can be worked out by hand.
SLOW = Profile(
    name="slow",
    clock=1,
    memories={"rom": {"size": "1 MB", "bandwidth": 2}, "ram": {"size": "1 MB", "bandwidth": 64}},
    weights_in="rom",
    activations_in="ram",
    host_bandwidth=4,
    host_latency=100,
    macs_per_cycle={"float32": 16},
    tile=(1, 4, 4),
    efficiency=0.5,
    vector_per_cycle=2,
    launch_cycles=10,
)


COUNTED = {
    "linear": (nn.Linear(5, 7), (2, 3, 5)),
    "conv1d, unbatched": (nn.Conv1d(4, 6, 3, stride=2), (4, 11)),
    "conv2d, grouped": (nn.Conv2d(4, 6, (3, 2), groups=2, dilation=2), (2, 4, 9, 9)),
    "conv2d, depthwise": (nn.Conv2d(4, 8, 3, groups=4, padding="same"), (2, 4, 9, 9)),
    "conv3d": (nn.Conv3d(2, 3, 2), (1, 2, 4, 5, 6)),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 5)),
    "matmul, broadcast": (torch.matmul, (2, 1, 3, 4), (5, 4, 6)),
    "matmul, one right": (torch.matmul, (2, 3, 4), (4, 6)),
    "matmul, one left": (torch.matmul, (3, 4), (2, 4, 6)),
    "addmm": (torch.addmm, (6,), (3, 4), (4, 6)),
    "baddbmm": (torch.baddbmm, (6,), (2, 3, 4), (2, 4, 6)),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), (2, 3, 4), (2, 5, 4)),
    "attention": (F.scaled_dot_product_attention, (2, 3, 4, 8), (2, 3, 6, 8), (2, 3, 6, 5)),
    "gru": (nn.GRU(4, 6, 2, batch_first=True, bidirectional=True), (3, 5, 4)),
    "encoder": (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).eval(), (2, 5, 8)),
}


@pytest.mark.parametrize("name", COUNTED)
def test_flops_are_those_that_torch_counts(name):
    model, *shapes = COUNTED[name]
    args = [randn(shape) for shape in shapes]
    with torch.no_grad():
        flops = report_of(model, *args).flops
    assert flops == torch_flops(model, *args) > 0


def test_a_packed_sequence_costs_only_its_tokens():
    lstm = nn.LSTM(4, 6)

    def model(x):
        return lstm(nn.utils.rnn.pack_padded_sequence(x, [5, 2, 1]))[0].data

    assert report_of(model, randn(5, 3, 4)).flops == 2 * 8 * 24 * (4 + 6)


def test_every_name_in_the_table_is_an_operation():
    for name in costs._SHIPPED:
        namespace, operation = name.split(".")
        assert hasattr(getattr(torch.ops, namespace), operation), name


def test_every_operation_of_structio_has_a_cost():
    assert {str(op.overloadpacket) for op in ops.DECOMPOSITIONS} <= costs._SHIPPED.keys()


def row(model, *args, name, profile=SLOW):
    found = report_of(model, *args, profile=profile).by_operation()[name]
    return found.cycles, found.limit


def test_a_product_is_padded_to_whole_tiles():
    padded = 32 * 8 * 4
    assert row(torch.mm, randn(32, 3), randn(3, 5), name="aten.mm") == (
        10 + padded / 8,
        "matrix unit",
    )


def test_a_dtype_without_a_matrix_rate_uses_the_vector_unit():
    a, b = randn(32, 3).double(), randn(3, 4).double()
    assert row(torch.mm, a, b, name="aten.mm") == (10 + 32 * 3 * 4 / 2, "vector unit")


def test_slow_weights_set_the_time():
    assert row(nn.Linear(8, 8), randn(1, 8), name="aten.linear") == (10 + 72 * 4 / 2, "rom")


def test_a_lookup_reads_only_its_rows():
    ids = torch.tensor([1, 2])
    assert row(nn.Embedding(1000, 8), ids, name="aten.embedding") == (10 + 16 * 4 / 2, "rom")


def test_a_transfer_takes_its_latency_and_its_bytes():
    report = report_of(torch.sum, randn(50), profile=SLOW)
    assert report.host_to_device_latency == (150, 150, 150)
    assert report.compute_latency == (35, 35, 35)
    assert report.device_to_host_latency == (101, 101, 101)
    assert report.cycles == report.seconds == report.latency[2] == 286


def test_the_cache_serves_what_fits():
    profile = Profile.load("generic", vector_per_cycle=1e6, launch_cycles=0)
    assert row(torch.neg, randn(1 << 21), name="aten.neg", profile=profile)[1] == "sram"
    assert row(torch.neg, randn(1 + (1 << 21)), name="aten.neg", profile=profile)[1] == "dram"


def test_the_device_operations_have_costs():
    a, b = randn(2, 1, 3, 4, 5), randn(1, 6, 3, 5, 7)
    product = report_of(ops.batch_matmul, a, b).by_operation()["structio.batch_matmul"]
    assert product.flops == torch_flops(torch.matmul, a, b)
    gating = row(
        lambda x: ops.moe_gating_top_k_softmax(x, k=3),
        randn(10, 16),
        name="structio.moe_gating_top_k_softmax",
    )
    assert gating == (10 + (5 + 3) * 160 / 2, "vector unit")


@torch.library.custom_op("simulated::power", mutates_args=())
def power(x: torch.Tensor, exponent: int = 3) -> torch.Tensor:
    return torch.linalg.matrix_power(x, exponent).clone()


@pytest.fixture(autouse=True)
def forget_costs():
    yield
    register_cost("simulated::power", None)


@pytest.mark.parametrize("spelling", ["simulated::power", power, torch.ops.simulated.power.default])
def test_a_user_gives_an_operation_a_cost(spelling):
    def model(x):
        return power(x)

    assert "No cost is registered for simulated.power" in str(report_of(model, randn(8, 8)))
    register_cost(
        spelling, lambda result, x, exponent: Work([Product(*result.shape, 8, exponent - 1)], 6)
    )
    report = report_of(model, randn(8, 8), profile=SLOW)
    assert report.by_operation()["simulated.power"][:3] == (1, 10 + 2 * 512 / 8 + 3, 2048)
    assert "No cost" not in str(report)


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (lambda result, x, exponent: 5, "it returned 5 in place of Work"),
        (lambda x: Work(), "takes 1 positional argument but 3 were given"),
        (lambda *_: Work(vector=-1), "Work takes counts of 0 or more"),
    ],
)
def test_a_broken_cost_is_named(cost, message):
    register_cost("simulated::power", cost)
    with pytest.raises(
        structio.DeviceError, match=f"cost of simulated.power failed at .*{message}"
    ):
        report_of(lambda x: power(x), randn(2, 2))


def test_register_cost_checks_its_arguments():
    with pytest.raises(structio.Error, match="takes an operation or its name"):
        register_cost("power", lambda *_: Work())
    with pytest.raises(structio.Error, match="takes a function that returns Work"):
        register_cost("simulated::power", Work())
