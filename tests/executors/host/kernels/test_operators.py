"""The cheap bindings of operators give what the operators give."""

import math

import pytest
import torch
import torch.nn.functional as F

from structio.executors.host.kernels import operators
from tests.executors.host.helpers import check
from tests.program.passes.tracing import spied


def every_binding(x, image, index):
    mask, row, cube = x > 0, x[0], x.view(2, 2, 4)
    unary = "abs cos erf exp neg reciprocal relu sigmoid sin tanh"
    yield from (getattr(torch, name)(x) for name in unary.split())
    yield from (getattr(torch, name)(x.abs()) for name in ("log", "rsqrt", "sqrt"))
    names = "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish silu"
    yield from (getattr(F, name)(x) for name in names.split())
    for name in ("add", "sub", "mul", "div", "eq", "ne", "ge", "gt", "le", "lt"):
        yield from (getattr(torch, name)(x, other) for other in (row, 0.3, 2))
    yield from (
        x.clamp(-0.5, 0.5),
        x.clamp(max=0),
        x.clamp_min(0.1),
        x.addcmul(x, row, value=2),
        x.clamp_max(0.1),
        x**2,
    )
    yield from (F.elu(x, 0.5), F.gelu(x, approximate="tanh"), x.add(row, alpha=3), index / 2)
    yield from (x.masked_fill(mask, -math.inf), x.where(mask, row), x.maximum(row), x.minimum(row))
    yield from (x.index_add(0, index, x[:2], alpha=2), x.index_copy(0, index, x[2:]))
    yield from (x.scatter(0, index[None], x), x.scatter(0, index[None], 2.0), x[index])
    yield from (
        x.scatter_add(0, index[None], x),
        x.gather(0, index[None]),
        x.index_select(1, index),
    )
    yield from (
        ~mask,
        mask & mask.T,
        mask | mask.t(),
        mask.all(),
        mask.any(),
        F.embedding(index, x),
    )
    yield from (x.amax(0), x.argmax(), x.argmax(1, True), x.cumsum(1), *x.topk(2), x.flip(0))
    yield from (x.sum(), x.sum(0, dtype=torch.float64), x.mean(), x.mean((0, 1), True), x.roll(1))
    yield from (
        x.softmax(0),
        x.log_softmax(1, torch.float64),
        F.layer_norm(x, [4]),
        F.rms_norm(x, [4]),
    )
    yield from (x.mm(x), x @ row, torch.addmm(row, x, x, beta=2), F.linear(x, x), cube.bmm(cube.mT))
    yield from (torch.baddbmm(row[:2], cube, cube.mT), torch.cat([x, x], 1), torch.stack([x, x], 1))
    yield from (
        row.expand(2, -1) + 1,
        cube.permute(2, 0, 1) + 1,
        x[None].squeeze(0) + 1,
        x.double(),
    )
    yield from (x[1:3] + 1, x[::2] + 1, x[3:1] + 1, x[:, -3:9] + 1, x.clone().mT.contiguous())
    yield from (
        F.max_pool2d(image, 2),
        F.avg_pool2d(image, 3, 1, 1),
        F.adaptive_avg_pool2d(image, 3),
    )
    yield from (
        F.group_norm(image, 2),
        F.scaled_dot_product_attention(image, image, image, scale=2),
    )
    yield from (F.conv1d(cube, cube), F.conv2d(image, image), F.conv3d(image[None], image[None]))


def test_every_cheap_binding_is_its_operation():
    inputs = torch.randn(4, 4), torch.randn(1, 2, 4, 4), torch.tensor([3, 0])
    compiled, spy = spied(lambda *xs: list(every_binding(*xs)))
    torch.testing.assert_close(compiled(*inputs), list(every_binding(*inputs)))
    weights = list(spy.weights)
    values = dict(
        zip([*spy.given.weights, *spy.given.inputs], [*weights, *spy.inputs], strict=True)
    )
    for node in spy.given.operations:
        function, *arguments = operators.call_for(node)
        args, kwargs = torch.fx.node.map_arg(arguments, values.get)
        plain = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
        want = values[node] = node.target(*plain[0], **plain[1])
        torch.testing.assert_close(function(*args, **kwargs), want, rtol=0, atol=0)
        if node.target in operators.IN_PLACE and args[0].dtype == want.dtype:
            target = args[0].clone()
            assert operators.IN_PLACE[node.target](target, *args[1:], **kwargs) is target
            torch.testing.assert_close(target, want)
    assert {node.target for node in values} >= operators.DIRECT


@pytest.mark.parametrize("number", [3, -0.0, 0.1, 1e300, 2**40 + 1, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bfloat16])
def test_numbers_wrapped_in_advance_round_as_in_eager(dtype, number):
    x = (torch.randn(40) * 9).to(dtype)
    check(lambda x: (x + number, x - number, x * number, x / number, x[0] * number), x, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("x", [torch.randn(5), torch.randn(5, 3), torch.randn(3, 5).T])
def test_rows_are_taken_at_any_valid_positions(x, dtype):
    compiled, _ = spied(lambda x, positions: x[positions] + 1, dynamic=True)
    for positions in ([4, 0, 4], [-1, 2, -5], []):
        positions = torch.tensor(positions, dtype=dtype)
        assert torch.equal(compiled(x, positions), x[positions] + 1)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        compiled(x, torch.tensor([0, 5, 1], dtype=dtype))
