import pytest
import torch

from structio.ops import per_row
from structio.torch_private import fbgemm

pytestmark = pytest.mark.skipif(not fbgemm.available(), reason="needs FBGEMM")


def test_rows_are_rounded_as_the_reference_rounds_them():
    x = torch.randn(4, 36) * torch.tensor([1, 1e-7, 1e9, 0])[:, None]
    expected = per_row.linear(x, torch.eye(36, dtype=torch.int8), torch.ones(36), None, 1)
    table = fbgemm.row_rounder()(x)
    step, low = fbgemm.steps_and_lows(table)
    assert fbgemm.last_step_and_low(table[:1]) == (step[0].item(), low[0].item())
    torch.testing.assert_close(table[:, :36] * step + low, expected, rtol=1e-4, atol=1e-12)
