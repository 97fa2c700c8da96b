import pytest
import torch

from structio.ops import per_row
from structio.torch_private import fbgemm

pytestmark = pytest.mark.skipif(not fbgemm.available(), reason="needs FBGEMM")


def test_rows_are_rounded_as_the_reference_rounds_them():
    x = torch.randn(4, 36) * torch.tensor([1, 1e-7, 1e9, 0])[:, None]
    expected = per_row.linear(x, torch.eye(36, dtype=torch.int8), torch.ones(36), None, 1)
    table = fbgemm.row_rounder()(x)
    step, low = table[:, -fbgemm.TAIL :].clone().view(torch.float32).t()[..., None]
    torch.testing.assert_close(table[:, :36] * step + low, expected, rtol=1e-4, atol=1e-12)
