"""Each rule for rows, along a dimension where it holds and one where it does not."""

import pytest
import torch
from torch.nn import functional

from structio.runtime.merging.row_check import RowCheck
from tests.runtime.merging.together import merged_count, merging

W = torch.randn(24, 4)


def _zeroed(x, mask):
    x = x.clone()
    x[mask] = 0.0
    return x


# x is [rows, 3, 4].
APART = """
F.cosine_similarity(x, W[0], -1); F.cosine_similarity(x, x[:, :1], 1); F.pairwise_distance(x, W[:3])
x.take_along_dim(x.argmax(1, True), 1); x.unfold(1, 2, 1) * 2; x.diff(dim=1, prepend=x[:, :1])
x.aminmax(dim=-1); torch.bucketize(x, W[0].sort()[0]); torch.einsum('...d,ed->e...', x, W)
torch.einsum('b...,b...->b', x, x); torch.gru_cell(x[:, 0], x[:, 1], W[:12], W[12:])
torch.lstm_cell(x[:, 0], [x[:, 1], x[:, 2]], W[:16], W[8:]); F.pad(x, [0, 0, 0, 1, 0, 0])
torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (2, 2))) * 1j) * 2
zeroed(x, x[..., 0] > 0)
F.interpolate(x[:, None], scale_factor=2, mode='nearest-exact'); zeroed(x, x > 0)
F.interpolate(x[:, None], (2, 2), mode='bilinear', antialias=True)
"""
MIXED = """
F.cosine_similarity(x, x + 1, 0); F.cosine_similarity(x[:, None], x, -1); x.aminmax(dim=0)
F.pairwise_distance(x.transpose(0, 2), x.transpose(0, 2) * 2); x.take_along_dim((x > 0).long())
x.unfold(0, 1, 1).sum(0); x.diff(dim=0, prepend=x); torch.einsum('a...,b...->ab', x, x)
torch.einsum('...d,...d->d', x, x); F.pad(x, [0, 0, 0, 0, 1, -1])
zeroed(x, x.amax((1, 2)).flip(0) > 0); torch.bucketize(x, x[:, 0, 0].sort()[0])
"""


def choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
@pytest.mark.parametrize("source", choices(APART) + choices(MIXED))
def test_an_operation_is_merged_only_if_it_keeps_rows_apart(source):
    scope = {"torch": torch, "F": functional, "W": W, "zeroed": _zeroed}
    model = eval(f"lambda x: {source}", scope)
    calls = [(torch.randn(rows, 3, 4),) for rows in (2, 3, 4, 1)]
    merged = merged_count(merging(model), model, calls)
    assert merged >= 3 if source in choices(APART) else merged == 0


@pytest.mark.parametrize("model", [lambda x: x.repeat(1, 2, 1), lambda x: (x @ W.T).flatten(0, 1)])
@pytest.mark.parametrize("empty", [(0, 3, 4), (1, 0, 4)])
def test_an_empty_call_runs_by_itself_and_changes_nothing_for_others(model, empty):
    compiled, calls = merging(model), [(torch.randn(rows, 3, 4),) for rows in (2, 1)]
    compiled(*calls[0])
    assert merged_count(compiled, model, [(torch.randn(empty),), *calls]) == 2
    assert merged_count(compiled, model, calls) == 2


def test_calls_that_each_have_a_number_of_their_own_cost_no_analysis(monkeypatch):
    def model(x, temperature):
        return x @ W.T / temperature

    runs, run = [], RowCheck.run
    monkeypatch.setattr(RowCheck, "run", lambda *args: runs.append(1) or run(*args))
    calls = [(torch.randn(1, 4), 1 + n / 7) for n in range(6)]
    assert (merged_count(merging(model), model, calls), runs) == (0, [])
