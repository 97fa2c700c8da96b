"""`len`, `int`, `float`, `math.sqrt`, products and repeated lists, of what varies."""

import math
import sys
import types
from math import sqrt

import numpy as np
import pytest
import torch
from torch import randn

from structio import Options, inferenceModel
from tests.helpers import assert_matches_eager


def padded(x):
    rows = int(math.ceil(float(len(x)) / 4.0) * 4.0)
    return torch.cat([x, x.new_zeros(rows - len(x))]), rows


FOLLOWED = {
    "len": lambda x: (x.sum() / len(x), len([x]), len(x)),
    "padded": padded,
    "root": lambda x: (x / math.sqrt(x.size(0)), sqrt(len(x) / 2), math.sqrt(4), (x * x).sqrt()),
    "side": lambda x: x.repeat(len(x)).view(int(math.sqrt(len(x) * len(x))), -1) + 1,
    "product": lambda x: (
        x / float(np.prod(x.shape)),
        int(np.prod([len(x), 2])),
        int(np.prod([2])),
    ),
    "power": lambda x: (x * math.pow(len(x), -0.5), math.pow(2, len(x)), math.pow(-2, 3)),
    "signed power": lambda x: (math.pow(-len(x), 3), math.pow(-1, len(x)), math.pow(len(x) - 5, 2)),
    "copies of a list that grows": lambda x: torch.cat((xs := [x]) * len(x), xs.append(-x) or 0),
    "exact type": lambda x: x * len(x) if type(len(x)) is int else -x,
    "joined copies": lambda x: (
        torch.cat([x, x[:1] + 1] * len(x)),
        torch.stack(len(x) * (x,), dim=-1),
        torch.concat(tensors=[x[None].double(), x[None]] * (x.size(0) - 1), dim=1),
    ),
    "nested": lambda x: [y * len(y) for y in (x, x[1:])],
    "values": lambda x: (x * int(x.sum() * 9), float(x[0]), int("7", 8), int(len(x) / -2)),
}
FIXED = {
    "text": lambda x: x * float(f"{len(x)}.5") * len(str(10 ** len(x))),
    "product in NumPy's type": lambda x: x * (1 + isinstance(np.prod(x.shape), np.int64)),
    "product that wraps": lambda x: x * (int(np.prod([len(x), 2**62 + 1])) % 7),
    "product of floats": lambda x: x * float(np.prod([len(x), 0.1])),
    "copies that are kept": lambda x: torch.cat(copies := [x] * len(x)) * len(copies),
    "copies among others": lambda x: torch.cat([x] * len(x) + [x + 1]),
    "no copies": lambda x: torch.cat([x, *[x] * -len(x)]),
    "copies along an axis": lambda x: torch.cat([x] * len(x), axis=0),
    "copies with channels last": lambda x: torch.cat(
        [x.new_ones(2, 2, 2, 2).permute(0, 3, 1, 2)] * len(x)
    ).is_contiguous(),
    "range": lambda x: sum(x * i for i in range(len(x))),
    "float power of a negative number": lambda x: x * math.pow(-len(x), 3.0),
    "count by a method that is kept": lambda x: x * [x.shape.numel][0](),
}
(FOLLOWED if sys.version_info >= (3, 11) else FIXED)["count"] = lambda x: (
    x.expand(2, -1).reshape(x.expand(2, -1).shape.numel()) / x.size()[1:].numel(),
    [each.numel() for each in (x, x.shape, types.SimpleNamespace(numel=lambda: 7))],
)


@pytest.mark.parametrize("name", FOLLOWED | FIXED)
def test_conversion_matches_eager(name, wrap):
    model = (FOLLOWED | FIXED)[name]
    code, compiled = model.__code__, wrap(model, dynamic=True)
    for rows in (3, 5, 9, 3):
        assert_matches_eager(compiled, model, randn(rows))
    assert compiled.cache_info().traces == (1 if name in FOLLOWED else 3)
    assert model.__code__ is code


@pytest.mark.parametrize(("value", "error"), [(math.nan, ValueError), (math.inf, OverflowError)])
def test_int_raises_as_in_eager(value, error):
    compiled = inferenceModel(lambda x: x * int(x), Options(dynamic=True))
    compiled(torch.tensor(2.5))
    with pytest.raises(error):
        compiled(torch.tensor(value))


@pytest.mark.parametrize(("base", "error"), [(0, ValueError), (1e-200, OverflowError)])
def test_a_power_raises_as_in_eager(base, error):
    compiled = inferenceModel(lambda x, base: x * math.pow(base, -2), Options(dynamic=True))
    compiled(randn(3), type(base)(2))
    with pytest.raises(error, match="math"):
        compiled(randn(3), base)


def test_a_root_raises_as_in_eager_and_follows_its_name():
    space = {"math": math}
    exec("def model(x): return x * math.sqrt(len(x) - 2)", space)
    compiled = inferenceModel(space["model"], Options(dynamic=True))
    assert_matches_eager(compiled, space["model"], randn(6))
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        compiled(randn(1))
    space["math"] = types.SimpleNamespace(sqrt=lambda n: 7)
    assert_matches_eager(compiled, space["model"], randn(6))


def test_closure_and_a_name_of_the_users_own_are_respected():
    space = {"float": lambda x: 2}
    exec("def make(scale): return lambda x: x * len(x) * float(x) * scale[0]", space)
    scale = [1]
    model = space["make"](scale)
    compiled = inferenceModel(model, Options(dynamic=True))
    for rows, scale[0] in ((2, 1), (3, 1), (3, 5)):
        assert_matches_eager(compiled, model, randn(rows))
    assert compiled.cache_info().traces == 2


def test_a_test_of_a_tensors_count_takes_no_other_run(capsys):
    def model(x):
        print("run")
        return x if x.numel() == 0 else x + 1

    inferenceModel(model, Options(dynamic=True))(randn(3))
    assert capsys.readouterr().out == "run\n"
