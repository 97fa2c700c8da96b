"""Norms, rotations and repeated heads are recognised, and what only resembles them is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from structio.program import passes
from tests.program.passes.tracing import after, count


def written_norm(x, dim=-1, power=2, keepdim=True, scaled=None):
    return (x if scaled is None else scaled) * torch.rsqrt(x.pow(power).mean(dim, keepdim) + 1e-6)


def llama_norm(x, weight):
    return weight * written_norm(x.float()).to(x.dtype)


def rotated(x, cos, sin, cut=None):
    cut = cut or x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., cut:], x[..., :cut]), -1) * sin


def repeated(x, count, axis=2):
    shape = list(x.shape)
    shape.insert(axis, count)
    return x.unsqueeze(axis).expand(shape).reshape(x.shape[0], x.shape[1] * count, *x.shape[2:])


def found(model, *inputs, **tolerance):
    return count(after([passes.recognise_transformer], model, *inputs, **tolerance))


@pytest.mark.parametrize(
    ("weight", "products"),
    [(randn(8), 0), (randn(3, 8), 1), (randn(()), 1), (randn(8).double(), 1)],
)
def test_a_norm_takes_in_a_weight_for_each_channel(weight, products):
    counts = found(llama_norm, randn(3, 8), weight)
    assert (counts["rms_norm"], counts["mul"]) == (1, products)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_norm_keeps_the_models_casts(dtype):
    x, weight = randn(3, 8).to(dtype), randn(8).to(dtype)
    assert found(llama_norm, x, weight) == {"_to_copy": 2, "rms_norm": 1, "mul": 1}
    assert found(lambda x: written_norm(x.float(), scaled=x), x) == {"_to_copy": 1, "rms_norm": 1}


OTHER_NORMS = {
    "another axis": lambda x: written_norm(x, dim=0),
    "two axes": lambda x: written_norm(x, dim=(0, 1)),
    "another power": lambda x: written_norm(x, power=4),
    "a dropped axis": lambda x: written_norm(x, keepdim=False),
    "another tensor": lambda x: written_norm(x, scaled=x + 1),
    "a rounded tensor": lambda x: written_norm(x.half().float(), scaled=x),
    "float16": lambda x: written_norm(x.half()),
    "a scalar": lambda x: written_norm(x[0, 0]),
    "a tensor for epsilon": lambda x: x * (x.pow(2).mean(-1, True) + x.abs()).rsqrt(),
    "a scaled epsilon": lambda x: x * x.pow(2).mean(-1, True).add(0.5, alpha=2).rsqrt(),
    "a shared root": lambda x: (root := (x.pow(2).mean(-1, True) + 0.5).rsqrt(), x * root),
}


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_other_norms_are_left(name):
    assert "rms_norm" not in found(OTHER_NORMS[name], randn(8, 8))


def turned(x):
    return torch.cat((-x[..., 4:], x[..., :4]), -1)


@pytest.mark.parametrize("model", [rotated, lambda x, cos, sin: sin * turned(x) + cos * x])
def test_a_rotation_is_one_operation(model):
    assert found(model, randn(2, 3, 8), randn(3, 8), randn(3, 8)) == {"rotary": 1}


OTHER_ROTATIONS = {
    "another cut": lambda x, cos, sin: rotated(x, cos, sin, 3),
    "the other sign": lambda x, cos, sin: x * cos + torch.cat((x[:, 4:], -x[:, :4]), 1) * sin,
    "the same order": lambda x, cos, sin: x * cos + torch.cat((-x[:, :4], x[:, 4:]), 1) * sin,
    "another axis": lambda x, cos, sin: x * cos + torch.cat((-x[4:], x[:4])) * sin,
    "another tensor": lambda x, cos, sin: (x + 1) * cos + turned(x) * sin,
    "a difference": lambda x, cos, sin: x * cos - turned(x) * sin,
    "a scaled sum": lambda x, cos, sin: torch.add(x * cos, turned(x) * sin, alpha=2),
    "a number": lambda x, cos, sin: x * 0.5 + turned(x) * sin,
    "one factor for a row": lambda x, cos, sin: rotated(x, cos[:, :1], sin[:, :1]),
    "unlike tables": lambda x, cos, sin: rotated(x, cos[0], sin),
    "wider tables": lambda x, cos, sin: rotated(x, cos.double(), sin.double()),
    "integers": lambda x, cos, sin: rotated(x.long(), cos.long(), sin.long()),
    "one product twice": lambda x, cos, sin: (product := turned(x) * sin) + product,
}


@pytest.mark.parametrize("name", OTHER_ROTATIONS)
def test_other_rearrangements_are_left(name):
    assert "rotary" not in found(OTHER_ROTATIONS[name], randn(8, 8), randn(8, 8), randn(8, 8))


@pytest.mark.parametrize(
    ("keys", "values", "expansions"),
    [
        ((2, 3), (2, 3), 0),
        ((1, 6), (1, 6), 0),
        ((2, 3), (3, 2), 2),
        ((2, 3, 1), (2, 3, 1), 2),
        ((2, 3), (2, 3, 1), 2),
    ],
    ids=["groups", "one head", "unequal groups", "tiled heads", "tiled values"],
)
def test_attention_reads_heads_before_they_are_repeated(keys, values, expansions):
    def model(query, key, value, mask):
        key, value = repeated(key, *keys[1:]), repeated(value, *values[1:])
        return F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)

    inputs = randn(2, 6, 3, 4), randn(2, keys[0], 5, 4), randn(2, values[0], 5, 4), randn(3, 5)
    assert found(model, *inputs)["expand"] == expansions
