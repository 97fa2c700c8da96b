import pytest
import torch

from structio.ops import per_row
from structio.torch_private import fbgemm

pytestmark = pytest.mark.skipif(not fbgemm.available(), reason="needs FBGEMM")


def test_rows_are_rounded_as_the_reference_rounds_them():
    pack, unpack, _ = fbgemm.kernels()
    x = torch.randn(4, 36) * torch.tensor([1, 1e-7, 1e9, 0])[:, None]
    expected = per_row.linear(x, torch.eye(36, dtype=torch.int8), torch.ones(36), None, 1)
    table = pack(x)
    torch.testing.assert_close(unpack(table), expected, rtol=1e-4, atol=1e-12)
    step, low = table[:, -fbgemm.TAIL :].clone().view(torch.float32).t()[..., None]
    torch.testing.assert_close(table[:, :36] * step + low, expected, rtol=1e-4, atol=1e-12)


def test_the_sum_of_rows_takes_a_factor_for_each():
    pack, unpack, add_up = fbgemm.kernels()
    table, factors = pack(torch.randn(6, 8)), torch.randn(6)
    indices = torch.arange(6, dtype=torch.int32)
    total = add_up(table, indices, indices[::3].clone(), False, 0, False, factors)
    torch.testing.assert_close(total, (unpack(table) * factors[:, None]).view(2, 3, 8).sum(1))
