"""Sizes that `Options.dynamic` declares."""

import pytest
import torch
from torch import randn
from torch.export import Dim

from structio import Error, Options, SignatureError, inferenceModel
from tests.helpers import assert_matches_eager

ROWS, TOKENS = Dim("rows", max=8), Dim("tokens", min=2)
BOTH = {0: ROWS, 1: TOKENS}


def pool(ids, mask, extra=None):
    return (ids * mask[..., None]).sum(1) / ids.shape[1]


@pytest.fixture
def compiled(wrap):
    compiled = wrap(pool, dynamic={"ids": BOTH, "mask": BOTH, "extra": {0: ROWS}})
    compiled(randn(1, 3, 4), randn(1, 3))
    return compiled


def test_declared_sizes_vary(compiled):
    for rows, tokens in [(2, 5), (8, 2), (0, 30)]:
        assert_matches_eager(compiled, pool, randn(rows, tokens, 4), randn(rows, tokens))
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ((9, 3, 4), (9, 3), "rows must be at most 8, but dimension 0 of ids is 9"),
        ((2, 1, 4), (2, 1), "tokens must be at least 2, but dimension 1 of mask is 1"),
        ((2, 3, 4), (1, 3), "rows must be the same .* of ids is 2 and dimension 0 of mask is 1"),
        ((2, 3, 5), (2, 3), r"ids: expected \(rows, tokens, 4\) but got \(rows, tokens, 5\)"),
    ],
)
def test_size_that_does_not_fit_is_named(compiled, ids, mask, message):
    with pytest.raises(SignatureError, match=message) as caught:
        compiled(randn(ids), randn(mask))
    assert caught.value.mismatches


def test_unknown_path_or_dimension_is_named():
    with pytest.raises(SignatureError, match=r"names masks, .* Did you mean 'mask'"):
        inferenceModel(pool, Options(dynamic={"masks": BOTH}))(randn(2, 3, 4), randn(2, 3))
    with pytest.raises(SignatureError, match=r"dimension 2 of mask, which has shape \[2, 3\]"):
        inferenceModel(pool, Options(dynamic={"mask": {2: ROWS}}))(randn(2, 3, 4), randn(2, 3))


def test_containers_lists_hints_and_derived_sizes():
    def model(batch, pairs):
        return batch["a"] + batch["b"] + pairs.view(-1, 2).sum(1, keepdim=True)

    dynamic = {"batch": [ROWS, Dim.STATIC], 'batch["b"]': {-1: Dim.AUTO}, "pairs": [2 * ROWS]}
    compiled = inferenceModel(model, Options(dynamic=dynamic))
    for rows, width in [(2, 3), (5, 1), (1, 3)]:
        batch = {"a": randn(rows, 3), "b": randn(rows, width)}
        assert_matches_eager(compiled, model, batch, randn(2 * rows))
    assert compiled.cache_info().traces == 1
    with pytest.raises(SignatureError, match="cannot be whole"):
        compiled(batch, randn(3))


@pytest.mark.parametrize("dynamic", [1, "x", {"x": 0}, {"x": {0: 4}}, {0: {0: ROWS}}])
def test_bad_declaration_is_refused(dynamic):
    with pytest.raises(Error, match="dynamic takes"):
        Options(dynamic=dynamic)


def test_default_refusal_names_the_option_and_dynamic_takes_any_number_of_signatures():
    compiled = inferenceModel(torch.relu)
    compiled(randn(2))
    with pytest.raises(SignatureError, match=r"Options\(dynamic=True\)"):
        compiled(randn(3))
    limits = [Options(**given).max_signatures for given in ({}, {"dynamic": True})]
    assert [*limits, Options(dynamic=True, max_signatures=1).max_signatures] == [1, None, 1]
