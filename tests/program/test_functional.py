"""Custom operations that write to their arguments."""

import subprocess
import sys

import pytest
import torch
from torch import Tensor, randn

import structio
from tests.helpers import assert_matches_eager

DEFINE = """
import torch
library = torch.library.Library("writing", "FRAGMENT")
library.define("scale_.by(Tensor(a!) x, *, Tensor(b!)? old=None, float k=2) -> (Tensor(a!), int)")
def scale(x, *, old=None, k=2):
    if old is not None:
        old.copy_(x)
    return x.mul_(k), x.dim()
library.impl("scale_.by", scale, "CompositeExplicitAutograd")
"""
exec(DEFINE, _defined := {})
scale_ = torch.ops.writing.scale_.by


@torch.library.custom_op("writing::double_", mutates_args=["x"])
def double_(x: Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("writing::double", mutates_args=())
def unrelated(x: Tensor) -> Tensor:
    return x - 100


@torch.library.custom_op("writing::spread", mutates_args=["many", "maybe"])
def spread(x: Tensor, many: list[Tensor], maybe: Tensor | None) -> Tensor:
    for tensor in (*many, *([] if maybe is None else [maybe])):
        tensor.add_(x)
    return x.sum()


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: (double_(x), x + 1),
        lambda x, y: (double_(x[:, 1]), double_(z := x + y), z),
        lambda x, y: spread(y[0], [x[0], x[1]], y[1]),
        lambda x, y: spread(y[:, 0], [x[:, 0], x[:, 1]], None),
        lambda x, y: (spread(x, [], None), spread(x, [], y)),
        lambda x, y: scale_(x)[0].add_(1),
        lambda x, y: scale_(x, old=y, k=3.0),
    ],
)
def test_writes_have_their_effect(body, wrap):
    compiled = wrap(body)
    for _ in range(2):
        assert_matches_eager(compiled, body, randn(2, 2), randn(2, 2))


def test_arguments_that_share_memory_are_refused():
    with pytest.raises(structio.TraceError, match="shares memory with another"):
        structio.inferenceModel(lambda x: spread(x[0], [x], None))(randn(2, 2))


@pytest.mark.slow
def test_archive_loads_in_a_process_that_has_only_the_operation(tmp_path):
    compiled = structio.inferenceModel(lambda x: scale_(x)[0] + 1)
    compiled(torch.ones(2))
    compiled.save(tmp_path / "model")
    check = "import structio, sys; assert structio.load(sys.argv[1])(torch.ones(2)).sum() == 6"
    subprocess.run([sys.executable, "-c", DEFINE + check, tmp_path / "model"], check=True)


def test_archive_keeps_the_write(tmp_path):
    def body(x):
        double_(x)
        return x + 1

    compiled = structio.inferenceModel(body)
    compiled(randn(2))
    compiled.save(tmp_path / "model")
    assert_matches_eager(structio.load(tmp_path / "model"), body, randn(2))
