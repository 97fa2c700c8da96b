"""A `.pt2` file loads, and takes every size and number that the program does."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones, randn
from torch.export import Dim

import structio
from structio import ArchiveError, ops
from structio.program.sizes import ARITHMETIC
from tests.helpers import Fn, assert_same


@pytest.fixture
def check(tmp_path):
    """Export the first call, and compare the loaded file with eager on all of them."""

    def check(model, *calls, dynamic=True, tolerance=1e-4, **options):
        calls = [call if type(call) is list else [randn(call)] for call in calls]
        compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic, **options))
        with torch.no_grad():
            exported = structio.export(compiled, *calls[0])
            exported.save(tmp_path / "model.pt2")
            program = torch.export.load(tmp_path / "model.pt2")
            run = program.module()
            for call in calls:
                result = exported.rebuild_outputs(run(*exported.flatten_inputs(*call)))
                assert_same(result, model(*call), tolerance)
        return program

    return check


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_takes_every_length(check, layer):
    dynamic = {"input": {0: Dim("steps", min=1, max=64)}}
    model = layer(3, 4, num_layers=2, bidirectional=True)
    check(model, (5, 2, 3), (64, 2, 3), (1, 2, 3), dynamic=dynamic)


def test_an_encoder_layer_is_exported_at_one_row(check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    check(layer, (1, 6, 8), (4, 3, 8), (1, 1, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:3, -2:].flatten(1) * x[:3].shape[0],
        lambda x: x.transpose(0, 1).reshape(-1, x.shape[2]) + 1,
        lambda x: F.max_pool2d(x, 2, ceil_mode=True).flatten(),
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: x[:1] + x[:, :1],
        lambda x: torch.histogramdd(x.reshape(-1, 1), [2]).bin_edges[0],
        lambda x: x.permute(2, 0, 1) @ x[0].t()[:, :, None],
    ],
)
def test_what_torch_would_assume_of_a_size_is_no_condition(check, function):
    check(function, (4, 4, 4), (2, 1, 1), (1, 5, 3), (2, 7, 9))


def test_sizes_that_were_equal_may_broadcast(check):
    shapes = [((3, 3), (3, 3)), ((1, 4), (5, 4)), ((2, 1), (1, 6))]
    check(lambda x, y: (x + y).flatten(), *([randn(a), randn(b)] for a, b in shapes))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_all_arithmetic_on_sizes(check, name):
    function = ARITHMETIC[name]
    unary = function in (operator.neg, operator.abs, torch.sym_float)
    unary |= function in (math.floor, math.ceil, math.trunc, round)
    tests = function in (
        operator.eq,
        operator.ne,
        operator.lt,
        operator.le,
        operator.gt,
        operator.ge,
    )

    def model(x):
        numbers = x.shape[0] - 5, (x.shape[0] - 5) * 0.25
        results = [function(n) if unary else function(n, 100 if tests else 2) for n in numbers]
        return [x * result for result in results], results

    check(model, (8,), *((n,) for n in range(1, 16)), tolerance=0)


@pytest.mark.parametrize("base", [-1, -3, -0.5, -0.0])
def test_a_negative_number_is_raised_to_a_power(check, base):
    check(lambda x, n: 1 / (x * base**n), *([randn(2), n] for n in (3, 2, 0, 5)), tolerance=0)


def test_a_size_is_scaled_and_rounded(check):
    def model(x):
        return x[: int(x.shape[0] * 0.5)] * 2, x[: math.ceil(x.shape[0] / 3)], x[abs(4 - len(x)) :]

    check(model, (6, 4), (9, 4), (1, 4))


def test_rounding_a_float_is_exact(check):
    numbers = [0.3, 0.49999999999999994, -0.49999999999999994, 2.5, -3.5, 2.0**52 + 1, -1e-30]
    check(lambda x: (round(x), math.floor(x), math.ceil(x)), *([x] for x in numbers))


def test_a_float_argument_scales_attention(check):
    def model(x, scale):
        return F.scaled_dot_product_attention(x, x, x, scale=scale)

    check(model, [randn(2, 3, 4), 0.5], [randn(2, 5, 4), 0.25])


def test_structios_operations_take_other_sizes(check):
    program = check(lambda x: ops.moe_gating_top_k_softmax(x, k=2), (3, 4), (1, 6), (5, 2))
    with pytest.raises(RuntimeError, match="another path"):
        program.module()(randn(4, 1))
    layer = nn.Linear(256, 256)
    check(layer, (2, 3, 256), (1, 1, 256), (4, 9, 256), precision="int8", tolerance=0.05)


def test_weights_that_share_a_storage_keep_their_values(check):
    whole = randn(12)
    parts = {
        "none": whole[:0],
        "first": whole[:4],
        "last": whole[8:],
        "bits": whole[4:8].view(torch.int32),
    }
    check(Fn(lambda m, x: torch.cat([m.none, m.first, m.last, m.bits % 7, x]), **parts), (2,), (3,))


@pytest.mark.parametrize(
    "name", ["graph", "code", "meta", "in", "a-b", '"', "range_constraints", "_in_spec", "x"]
)
def test_a_submodule_may_have_any_name(check, name):
    check(Fn(lambda m, x: getattr(m, name)(x), **{name: nn.Linear(2, 2)}), (3, 2), (1, 2))


def test_an_input_may_have_any_name(check):
    def model(input, torch, inf, device, max, input_1):
        return (input + torch + inf + device + max - input_1).clamp(max=math.inf).cpu()

    program = check(model, [randn(2) for _ in range(6)])
    assert program.graph_signature.user_inputs[::5] == ("input_", "input_1")


def test_a_size_that_the_model_fixes_at_one_keeps_its_example(check):
    program = check(nn.Conv1d(1, 2, 1), (1, 1, 4), (3, 1, 2))
    assert program.example_inputs[0][0].shape[1] == 1


def test_torch_can_trace_the_program_again(check):
    def model(x, count):
        y = F.avg_pool2d(x, 2)
        return y.reshape(len(y), -1)[:, : int(y.shape[2] * 0.5)], x[x > 0].sum() * count

    program = check(model, [randn(3, 6, 8), 2]).run_decompositions()
    x = randn(4, 8, 12)
    assert_same(tuple(program.module()(x, torch.tensor(5))), model(x, 5))


@torch.library.custom_op("test_pt2_file::bump", mutates_args=["x"])
def _bump(x: torch.Tensor) -> None:
    x += 1


def _draw(x, generator=torch.Generator()):  # noqa: B008
    return x + torch.rand(2, generator=generator)


@pytest.mark.parametrize(
    ("model", "remedy"),
    [(lambda x: _bump(x), "return a new tensor"), (_draw, "Use torch's default one")],
)
def test_what_could_not_be_loaded_is_refused(tmp_path, model, remedy):
    with pytest.raises(ArchiveError, match=rf"at .*test_pt2_file.py:\d+.*{remedy}"):
        structio.export(structio.inferenceModel(model), ones(2)).save(tmp_path / "m.pt2")
    assert not list(tmp_path.iterdir())


def test_a_result_that_the_model_only_keeps_is_left_out():
    def body(self, x):
        self.scores = x.softmax(0)
        return self.scores * 2

    exported = structio.export(structio.inferenceModel(Fn(body, scores=None)), ones(4))
    assert (exported.output_names, exported.updates) == (["output"], {})
    assert_same(exported.program.module()(x := randn(4))[0], x.softmax(0) * 2)
