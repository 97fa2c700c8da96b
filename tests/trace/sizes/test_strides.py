"""Views, shared memory and the strides of results are eager's, whatever the first call's sizes."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from structio import Options, TraceError, inferenceModel
from structio.program.layout import real_strides
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*has been traced")

#: Each makes the next `y` of the last. Eager refuses many of them at some sizes.
STEPS = """y.transpose(0, -1); y.transpose(0, 1); y.mT; y.movedim(0, -1); y[:, :2]; y[..., :3]
y[:2]; y[..., ::2]; y[1:]; y[:, 0]; y[None]; y[..., None]; y.unsqueeze(1).squeeze(1); y.flatten()
y.flatten(0, 1); y.flatten(-2); y.view(-1); y.view(y.shape[0], -1); y.view(-1, y.shape[-1])
y.view(y.shape[::-1]); y.reshape(y.shape[::-1]); y.reshape(-1, y.shape[-1]); y.reshape(x.shape)
y.reshape(y.shape[0], -1); y.contiguous(); y.clone(); y + 1; y * y.sum(-1, True); y.sum(0, True) + y
y.double(); y.flip(0); y.cumsum(0); y.softmax(-1); torch.cat([y, y], -1)
torch.empty_like(y).zero_()
y.sort(-1)[0]; y @ y.mT; F.pad(y, (1, 0)); y[None].expand(2, *y.shape); y.unflatten(-1, (1, -1))
y.diagonal(); y.add_(1); y.roll(1, 0); y.tril(); y.masked_fill(y > 0, 1)
torch.where(y > 0, y.contiguous(), y); torch.ones(y.shape) * y; y * y.is_contiguous()
y[y.new_zeros(2).long()]; (y.amax(0), y)[1]; (y[2], y)[1]; (y + torch.ones(3), y)[1]
(y.view(-1, 2), y)[1]"""
SIZES = (0, 1, 1, 1, 2, 2, 3, 3, 4)


def random_model(seed):
    draw = random.Random(seed)
    steps = draw.choices(STEPS.replace("\n", "; ").split("; "), k=draw.randint(2, 5))
    lines = ["y = first = x * 2", *(f"y = {step}" for step in steps)]
    lines.append(draw.choice(["return y", "return y", "return y, first", "first += 1; return y"]))
    source = "def model(x):\n    " + "\n    ".join(lines)
    exec(source, space := {"torch": torch, "F": F, "__name__": __name__})
    return space["model"], source


def shares_memory(a, b):
    return a.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def compare(compiled, model, x):
    try:
        expected = model(x)
    except (RuntimeError, IndexError) as error:
        with pytest.raises((type(error), TraceError)):
            compiled(x)
        return
    actual = compiled(x)
    assert_same(actual, expected)
    if isinstance(expected, tuple):
        assert shares_memory(*actual) == shares_memory(*expected)
    elif expected.is_contiguous():
        assert actual.is_contiguous()


def check(seed, executor):
    (model, source), draw = random_model(seed), random.Random(seed)
    compiled = inferenceModel(model, Options(executor, dynamic=True))
    for _ in range(8):
        x = torch.randn(draw.choices(SIZES, k=2 + seed % 3))
        try:
            compare(compiled, model, x)
        except BaseException as error:
            raise AssertionError(f"At {tuple(x.shape)}:\n{source}\n{error!r}") from error


@pytest.mark.parametrize("seed", range(80))
def test_random_views_match_eager(seed):
    check(seed, "host")


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["host", "simulator", "onnxruntime"])
@pytest.mark.parametrize("seed", range(80, 1000))
def test_many_more_random_views(seed, executor):
    check(seed, executor)


LSTM = nn.LSTM(3, 3, batch_first=True)
PERMUTED = {
    "sum": lambda x: x.transpose(0, 1) + 1,
    "view of a sum": lambda x: (x + 1).permute(2, 0, 1),
    "mixed": lambda x: F.normalize(x.mT + torch.ones(x.mT.shape), dim=1),
    "blank": lambda x: torch.zeros_like(x.transpose(0, 1)),
    "recurrent": lambda x: LSTM(x[..., :1].expand(-1, -1, 3))[0],
    "inverse": lambda x: torch.linalg.inv(x @ x.mT + 9 * torch.eye(x.shape[1])),
}


@pytest.mark.parametrize("first", [(1, 1, 1), (1, 4, 3), (2, 1, 3), (0, 2, 3)])
@pytest.mark.parametrize("name", PERMUTED)
def test_result_has_eagers_strides_after_a_first_call_with_a_size_of_one(name, first, wrap):
    compiled = wrap(PERMUTED[name], dynamic=True)
    with torch.no_grad():
        for shape in [first, (2, 5, 3), (4, 1, 2)]:
            actual, expected = compiled(x := torch.randn(shape)), PERMUTED[name](x)
            assert_same(actual, expected)
            strides = (real_strides(y.shape, y.stride()) for y in (actual, expected))
            assert next(strides) == next(strides)


def attention(x):
    rows, length, width = x.shape
    heads = (x * 2).view(rows, length, 2, width // 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
    return mixed.contiguous().view(rows * length, width) + 1


@pytest.mark.parametrize("first", [(1, 1, 4), (1, 5, 4), (3, 5, 4)])
def test_views_that_always_hold_take_one_trace(first):
    compiled = inferenceModel(attention, Options(dynamic=True))
    for shape in [first, (2, 3, 6), (1, 1, 2), (4, 1, 4)]:
        assert_same(compiled(x := torch.randn(shape)), attention(x))
    assert compiled.cache_info().traces == 1


CONVOLUTION = nn.Conv1d(3, 3, 1)
ONE_TRACE = {
    "recurrent": LSTM,
    "convolution": lambda x: CONVOLUTION(x.mT).mT,
    "elementwise": lambda x: x.transpose(0, 1).sin() * 2,
}


@pytest.mark.parametrize("first", [(1, 1, 3), (1, 4, 3), (2, 1, 3)])
@pytest.mark.parametrize("name", ONE_TRACE)
def test_common_layouts_fix_no_size_of_one(name, first):
    compiled = inferenceModel(ONE_TRACE[name], Options(dynamic=True))
    with torch.no_grad():
        for shape in [first, (2, 5, 3)]:
            assert_same(compiled(x := torch.randn(shape)), ONE_TRACE[name](x))
    assert compiled.cache_info().traces == 1


def test_a_check_on_whether_a_result_is_a_view_names_its_line():
    compiled = inferenceModel(lambda x: x.t().contiguous(), Options(dynamic=True))
    compiled(torch.randn(3, 4))
    assert "test_strides.py:" in compiled.explain(torch.randn(1, 4))
