"""Each shared pass does its rewrite, leaves near misses alone, and agrees with eager."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from structio.program import origin_of, passes
from structio.program.passes import tiling
from structio.state.weights import Weights
from tests.program.passes.tracing import Fn, after, count, traced, trained

VIEWS = passes.collapse_views


def test_dead_code_goes_but_draws_and_index_checks_stay():
    program, _, _ = traced(
        lambda x, i: (x + 1, x.sin().cos(), x[i], torch.rand(2)), *[torch.arange(3)] * 2
    )
    program = program.copy()
    output = program.graph.output_node()
    output.args = (output.args[0][:1],)
    passes.remove_dead_code(program)
    assert set(count(program)) == {"add", "index", "rand"}


def test_equal_work_is_shared_but_not_draws_or_lookalike_numbers():
    def model(x):
        return x.sin() + x.sin(), x + 1, x + 1.0, 1 / (x * 0.0), 1 / (x * -0.0)

    found = count(after([passes.share_common_subexpressions], model, torch.arange(1, 4)))
    assert (found["sin"], found["add"], found["reciprocal"]) == (1, 3, 2)
    program, _, _ = traced(lambda x: torch.rand_like(x) - torch.rand_like(x), torch.ones(2))
    assert count(passes.simplify(program))["rand_like"] == 2


@pytest.mark.parametrize(
    ("views", "left"),
    [
        (lambda x: x.view(6, 4).unsqueeze(0).squeeze().reshape(2, 3, 4), {}),
        (lambda x: x.transpose(0, 2).permute(1, 2, 0).transpose(-1, 0), {"permute": 1}),
        (lambda x: x.mT.contiguous().view(2, 12), {"permute": 1, "reshape": 1}),
        (lambda x: x[0].t().t()[:9].expand(3, 4), {"select": 1}),
        (lambda x: torch.cat([torch.empty(0), x], -2), {}),
        (lambda x: x[:, ::2], {"slice": 1}),
    ],
)
def test_chains_of_views_collapse(views, left):
    program = after([VIEWS], lambda x: views(x.sin()).cumsum(0), torch.randn(2, 3, 4))
    assert count(program) == {"sin": 1, "cumsum": 1} | left


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "left"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), (2, 4, 5, 5), 0),
        (
            nn.Conv1d(4, 6, 3, padding="same", bias=False),
            nn.BatchNorm1d(6, affine=False),
            (2, 4, 5),
            0,
        ),
        (nn.Conv3d(2, 1, 1), nn.BatchNorm3d(1), (1, 2, 2, 2, 2), 0),
        (nn.ConvTranspose2d(6, 6, 2), nn.BatchNorm2d(6), (2, 6, 3, 3), 0),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4), 0),
        (nn.ConvTranspose2d(6, 6, 2, groups=2), nn.BatchNorm2d(6), (2, 6, 3, 3), 1),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 6, 4), 1),
        (nn.Conv2d(4, 6, 1), nn.BatchNorm1d(6), (4, 6, 6), 1),
    ],
)
def test_batch_norm_folds_only_along_the_layers_channels(layer, norm, shape, left):
    model = nn.Sequential(layer, trained(norm)).eval()
    program = after([passes.fold_batch_norm], model, torch.randn(shape))
    assert count(program)["batch_norm"] == left
    assert left or origin_of(program.outputs[0]).module == "0"


def test_a_batch_norm_stays_if_the_layers_own_result_is_used():
    model = Fn(
        lambda m, x: m.norm(y := m.conv(x)) + y, conv=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2)
    )
    assert count(after([passes.fold_batch_norm], model, torch.randn(1, 2, 3, 3)))["batch_norm"]


@pytest.mark.parametrize(("shape", "left"), [((1, 3, 1, 1), 1), ((3, 1, 1), 1), ((3,), 3)])
def test_a_scale_and_shift_per_channel_fold_too(shape, left):
    model = Fn(
        lambda m, x: m.conv(x) * m.scale - m.shift,
        conv=nn.Conv2d(2, 3, 1, bias=False),
        scale=torch.randn(shape),
        shift=torch.randn(shape),
    )
    program = after([passes.fold_batch_norm], model, torch.randn(1, 2, 3, 3))
    assert len(passes.split_weight_only(program)[0].operations) == left


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3, 3)])
def test_a_lone_batch_norm_becomes_one_multiply_add(shape):
    norm = trained(nn.BatchNorm1d(3) if len(shape) == 2 else nn.BatchNorm2d(3)).eval()
    program = after([passes.expand_batch_norm], norm, torch.randn(shape))
    assert count(passes.split_weight_only(program)[0]) == {"addcmul": 1}


def test_a_mask_made_like_an_input_depends_on_no_input():
    def model(x):
        mask = x.new_zeros(3, 3)
        mask[1:] = torch.full_like(x[1:], 2.5) + torch.ones_like(x[0], dtype=torch.int8)
        return x + mask

    program = after([passes.detach_factories], model, torch.randn(3, 3))
    assert count(passes.split_weight_only(program)[0]) == {"add": 1}


def test_products_with_weights_become_linear_layers():
    def forward(m, x):
        return torch.addmm(m.b, x, m.w), x[None] @ m.w, torch.addmm(m.b, x, m.w, alpha=2), x @ x.T

    model = Fn(forward, w=torch.randn(4, 3), b=torch.randn(3))
    found = count(after([passes.recognise_linear], model, torch.randn(2, 4)))
    assert (found["linear"], found["addmm"], found["matmul"]) == (2, 1, 1)


def test_projections_of_one_input_merge():
    layers = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 5), nn.Linear(4, 2, bias=False)])
    model = Fn(lambda m, x: [layer(x) for layer in m.layers], layers=layers)
    assert count(after([passes.merge_projections], model, torch.randn(2, 3, 4)))["linear"] == 1


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x * torch.sigmoid(x), "silu"),
        (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), "gelu"),
        (
            lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
            "gelu",
        ),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.79 * (x + 0.044715 * x**3))), None),
        (lambda x: x * torch.sigmoid(1.702 * x), None),
        (lambda x: 2 * x * torch.sigmoid(x), None),
        (lambda x: x * 0.5 * torch.add(torch.erf(x / math.sqrt(2.0)), 1.0, alpha=2), None),
    ],
)
def test_activations_in_arithmetic_are_recognised(function, name):
    found = count(after([passes.recognise_activations], function, torch.randn(50) * 3))
    assert found == {name: 1} if name else not {"gelu", "silu"} & set(found)


def block(causal=False):
    def forward(m, x, mask):
        q, k, v = (layer(x).view(2, 8, 2, 3).transpose(1, 2) for layer in m.layers[:3])
        y = F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal)
        x = x + m.layers[3](y.transpose(1, 2).reshape(2, 8, 6))
        return F.layer_norm(x + m.layers[4](x).relu() * m.position, [6])

    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))
    return Fn(forward, layers=layers, position=torch.randn(8, 1))


@pytest.mark.parametrize(
    ("causal", "take", "rows"),
    [
        (False, lambda y: y[:, 0], [2, 16, 16, 2, 2]),
        (False, lambda y: y[:, -2:], [4, 16, 16, 4, 4]),
        (True, lambda y: y[:, -1], [16, 16, 16, 2, 2]),
        (False, lambda y: y[..., 0], [16] * 5),
        (False, lambda y: y[:, :4:2], [16] * 5),
        (False, lambda y: y[:, 0] + y[:, 1], [16] * 5),
    ],
)
def test_only_the_rows_that_are_used_are_computed(causal, take, rows):
    model = Fn(lambda m, *xs: take(m.block(*xs)), block=block(causal))
    inputs = torch.randn(2, 8, 6), torch.randn(8, 8)
    program = after([VIEWS, passes.compute_only_used_rows], model, *inputs)
    layers = [node for node in program.operations if node.target is torch.ops.aten.linear.default]
    assert [node.meta["spec"].numel // 6 for node in layers] == rows


@pytest.mark.parametrize(("middle", "parts"), [(torch.relu, 4), (lambda y: y - y.mean(0), 1)])
def test_large_batches_are_split_where_samples_are_independent(middle, parts, monkeypatch):
    monkeypatch.setattr(tiling, "LARGEST_BYTES", 8192)
    model = Fn(
        lambda m, x: F.max_pool2d(middle(m.conv(x) + x[:, :1]), 2).sum(0), conv=nn.Conv2d(2, 16, 1)
    )
    program = after([passes.split_large_batches], model, torch.randn(4, 2, 8, 8))
    assert count(program)["conv2d"] == parts


def test_work_on_weights_alone_is_split_off_unless_it_grows_or_draws():
    def forward(m, x):
        scale = m.w.exp()
        large = m.w[:1].repeat(1 << 19)
        return x * scale + scale.sum() + m.w + torch.arange(3), large + x[0], torch.rand(1) * 0

    model, x = Fn(forward, w=torch.randn(3)), torch.randn(3)
    program, tensors, inputs = traced(model, x)
    rest, folds = passes.split_weight_only(program)
    assert not {"exp", "sum", "arange"} & set(count(rest))
    assert {"repeat", "rand"} <= set(count(rest))
    weights = Weights(tensors)
    values = [value for f in folds for value in weights.derive(f.key, f.indices, f.make)]
    torch.testing.assert_close(rest.run(values, *inputs), list(model(x)))


def test_an_exact_program_keeps_its_arithmetic():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    program = dataclasses.replace(traced(model, torch.ones(2, 2))[0], exact=True)
    assert count(passes.simplify(program))["batch_norm"] == 1
