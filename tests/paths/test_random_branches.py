"""Random branches on sizes and masks, whose sides are equal or nearly so, through each file."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import structio
from tests.exporting.runners import open_file
from tests.helpers import assert_same

TESTS = [
    lambda x, m: m.all(),
    lambda x, m: not m.any(),
    lambda x, m: x.shape[1] == 1,
    lambda x, m: x.shape[1] > 5,
    lambda x, m: x.shape[1] % 2,
    lambda x, m: x.shape[0] == x.shape[1],
    lambda x, m: len(x) < 3,
]


def _attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x, x, x, mask, **options)


def _earlier(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


#: The two sides of a branch come from one of these groups.
STEPS = [
    [
        lambda x, m: x,
        lambda x, m: x * m[..., None],
        lambda x, m: x + (1 - m[..., None]),
        lambda x, m: x.masked_fill(m[..., None] == 0, 3),
        lambda x, m: x.where(m[..., None] == 1, x.cos()),
        lambda x, m: x * torch.arange(1, x.shape[1] + 1)[:, None],
        lambda x, m: x * len(x),
        lambda x, m: x[:, -1:].expand(-1, x.shape[1], -1),
        lambda x, m: x.reshape(x.shape[1], len(x), 4).reshape(x.shape),
        lambda x, m: x.transpose(0, 1).reshape(x.shape),
    ],
    [
        lambda x, m: _attend(x),
        lambda x, m: _attend(x, is_causal=True),
        lambda x, m: _attend(x, _earlier(x)),
        lambda x, m: _attend(x, _earlier(x).t()),
        lambda x, m: _attend(x, m[:, None] - 1.0),
        lambda x, m: _attend(x, _earlier(x) & m.bool()[:, None] | torch.eye(x.shape[1]).bool()),
    ],
    [
        lambda x, m: x - x.mean(1, True),
        lambda x, m: x - x[:, :5].mean(1, True),
        lambda x, m: x - x[:, x.shape[1] - 3 :].mean(1, True),
        lambda x, m: x - torch.cat([x[:, 1:], x], 1).mean(1, True),
    ],
]


def check(seed, path):
    draw = random.Random(seed)
    branches = [(draw.choice(TESTS), *draw.sample(draw.choice(STEPS), 2)) for _ in range(2)]

    def model(x, m):
        for test, then, otherwise in branches:
            x = (then if test(x, m) else otherwise)(x, m).tanh()
        return x

    def call(rows, length, share):
        return torch.randn(rows, length, 4), (torch.rand(rows, length) < share).long()

    torch.manual_seed(seed)
    sizes = {0: Dim("rows", min=1, max=9), 1: Dim("length", min=1, max=9)}
    compiled = structio.inferenceModel(model, structio.Options(dynamic={"x": sizes, "m": sizes}))
    example = call(draw.randint(1, 4), draw.randint(1, 7), draw.choice([0.5, 1]))
    if path.suffix == ".structio":
        compiled.compileAndExport(path, *example)
        run = structio.load(path)
    else:
        structio.export(compiled, *example).save(path)
        file = open_file(path)
        run = lambda *inputs: file(inputs)[0]  # noqa: E731
    for _ in range(30):
        inputs = call(draw.randint(1, 9), draw.randint(1, 9), draw.choice([0, 0.7, 1, 1]))
        assert_same(run(*inputs), model(*inputs), 1e-4)


@pytest.mark.filterwarnings("error:The file will refuse")
@pytest.mark.parametrize(
    "seed", [*range(9), *(pytest.param(n, marks=pytest.mark.slow) for n in range(9, 150))]
)
def test_a_file_gives_eagers_answer_at_every_size(seed, tmp_path):
    check(seed, tmp_path / f"model{('.onnx', '.pt2', '.structio')[seed % 3]}")
