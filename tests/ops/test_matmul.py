import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import structio
from structio.ops import batch_matmul
from structio.testing import Tester

#: Camera matrices against points, as in a driving model's projection.
PROJECTIONS = [
    ((6, 6, 1, 1, 4, 4), (6, 1, 1220, 13, 4, 1)),
    ((6, 1, 4, 4), (6, 1220, 4, 1)),
    ((6, 1220, 4, 4), (6, 1220, 4, 1)),
    ((1, 1, 4, 4), (6, 1220, 4, 1)),
    ((6, 6, 1, 1, 3, 3), (6, 1, 1220, 13, 3, 1)),
    ((6, 1, 3, 3), (6, 1220, 3, 1)),
]


@pytest.mark.parametrize(("left", "right"), PROJECTIONS)
def test_values_and_gradients_match_numpy(left, right):
    torch.manual_seed(0)
    a, b = torch.randn(left, requires_grad=True), torch.randn(right, requires_grad=True)
    result = batch_matmul(a, b)
    upstream = torch.randn_like(result)
    result.backward(upstream)

    x, y, g = (t.detach().double().numpy() for t in (a, b, upstream))
    np.testing.assert_allclose(result.detach(), x @ y, atol=1e-5)
    for tensor, full in ((a, g * y.swapaxes(-1, -2)), (b, x.swapaxes(-1, -2) @ g)):
        spread = tuple(d for d, size in enumerate(tensor.shape) if size == 1)
        expected = full.sum(spread, keepdims=True)
        np.testing.assert_allclose(tensor.grad, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("executor", ["host", "simulator"])
@pytest.mark.parametrize("shapes", PROJECTIONS)
def test_compiled_matches_eager(shapes, executor):
    tester = Tester(batch_matmul, tuple(map(torch.randn, shapes)), {}, structio.Options(executor))
    tester.export().lower().check_count({"batch_matmul": 1}).run_method_and_compare_outputs(0, 0)


@st.composite
def operands(draw):
    sizes = draw(st.lists(st.sampled_from([0, 1, 2, 2, 3, 3, 3, 5]), min_size=4, max_size=4))
    m, k, n = (draw(st.sampled_from([0, 1, 1, 1, 2, 3, 4])) for _ in range(3))
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.float64, torch.int64]))

    def operand(matrix):
        batch = [draw(st.sampled_from([size, 1])) for size in sizes][draw(st.integers(0, 2)) :]
        tensor = torch.randint(-5, 5, (*batch, *matrix)).to(dtype)
        return tensor.mT.contiguous().mT if draw(st.booleans()) else tensor

    return operand((m, k)), operand((k, n))


@settings(max_examples=150)
@given(operands())
def test_any_broadcast_equals_matmul(pair):
    result = batch_matmul(*pair)
    torch.testing.assert_close(result, torch.matmul(*pair), rtol=0, atol=0)
    assert result.is_contiguous()


def test_an_infinity_stays_in_its_own_product():
    a, b = torch.ones(1, 1, 4, 4), torch.ones(2, 8, 4, 1)
    b[0, 3, 0] = torch.inf
    torch.testing.assert_close(batch_matmul(a, b), a @ b)


def test_second_derivatives():
    a = torch.randn(2, 1, 3, 2, dtype=torch.float64, requires_grad=True)
    b = torch.randn(2, 1, 3, 2, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(batch_matmul, (a, b))


def test_autocast_leaves_it_alone():
    a, b = torch.randn(2, 1, 4, 4), torch.randn(2, 3, 4, 1)
    with torch.autocast("cpu"):
        result = batch_matmul(a, b)
    torch.testing.assert_close(result, a @ b)


@pytest.mark.parametrize("right", [(2, 5, 4, 1), (3, 1, 1, 4, 2)])
def test_opcheck(right):
    a, b = torch.randn(2, 1, 4, 4, requires_grad=True), torch.randn(right, requires_grad=True)
    report = torch.library.opcheck(torch.ops.structio.batch_matmul.default, (a, b))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.ones(2, 4, 4), torch.ones(1, 2, 4, 1), r"4 to 6 dimensions.*\[2, 4, 4\]"),
        (torch.ones(1, 2, 4, 4), torch.ones(1, 2, 3, 1), "as many columns in a as rows in b"),
        (torch.ones(1, 2, 4, 4), torch.ones(1, 3, 4, 1), "batch dimensions that broadcast"),
        (torch.ones(1, 2, 4, 4), torch.ones(1, 2, 4, 1).half(), "float32 and torch.float16"),
        (torch.ones(1, 2, 4, 4), [1.0], "not Tensor and list"),
    ],
)
def test_bad_operands_are_named(a, b, message):
    with pytest.raises(structio.Error, match=message):
        batch_matmul(a, b)
