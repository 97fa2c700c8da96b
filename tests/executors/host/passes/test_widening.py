"""Sixteen-bit products give what eager gives."""

import pytest
import torch
from torch import nn

from structio.torch_private import onednn, onednn_direct
from tests.executors.host.helpers import check
from tests.program.passes.tracing import Fn, spied, trained


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_models_agree_with_eager_when_widened(dtype, monkeypatch):
    monkeypatch.setattr(onednn_direct, "multiplies_natively", lambda dtype: False)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Linear(6, 5)).to(dtype)
    found = check(model, torch.randn(2, 4, 8, 8, dtype=dtype), tolerance=4 * torch.finfo(dtype).eps)
    assert bool(found["_to_copy"]) == onednn.is_available()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_precision_keeps_the_callers_dtypes(precision):
    layers = nn.Conv2d(8, 8, 3), trained(nn.BatchNorm2d(8)), nn.ReLU(), nn.Flatten(2)
    model, x = nn.Sequential(*layers, nn.Linear(900, 300)).eval(), torch.randn(2, 8, 32, 32)
    check(model, x, tolerance=0.03, precision=precision)
    assert (spied(model, precision=precision)[0](x) - model(x)).abs().max() > 1e-4


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_value_that_python_reads_has_eagers_rounding(precision):
    layers = nn.Sequential(nn.Conv2d(8, 8, 3), trained(nn.BatchNorm2d(8)))
    model = Fn(lambda m, x: x * m.layers(x).sum().item(), layers=layers)
    check(model, torch.randn(1, 8, 32, 32), tolerance=0, precision=precision)
