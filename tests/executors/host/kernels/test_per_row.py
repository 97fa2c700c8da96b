"""The host's layers of `precision="int8"` give the reference's result for any number of rows."""

import math

import pytest
import torch
from torch import nn

from structio.executors.host.kernels import layers
from structio.executors.host.kernels.per_row import RowLayer, int8_linear_per_row
from structio.ops import per_row
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private import fbgemm, onednn_int8
from tests.program.passes.tracing import spied

pytestmark = pytest.mark.skipif(
    not (onednn_int8.available() and fbgemm.available()), reason="needs oneDNN and FBGEMM"
)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize(("inputs", "outputs", "block"), [(260, 259, 1), (1536, 70, 64)])
def test_any_rows_give_the_references_result(inputs, outputs, block, direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(layers, "checked_kernel", lambda *_: None)
    bias = torch.randn(outputs) if block == 1 else None
    arguments = *per_row.round_weight(torch.randn(outputs, inputs), block), bias, block
    layer = RowLayer(*arguments)
    for shape in ((), (1, 1), (2,), (0, 3), (3, 21), (65,), (301,)):
        x = torch.randn(*shape, inputs)
        if x.dim() == 2:
            x[0, 3], x[1, 0] = math.nan, math.inf
        got, want = int8_linear_per_row(x, layer, True), per_row.linear(x, *arguments)
        # A value may round to the next level, which moves a sum by about this much.
        torch.testing.assert_close(got, want, rtol=0, atol=0.2, equal_nan=True)
        assert not x.numel() or (got - want).abs().nanmedian().nan_to_num() < 1e-3
    with pytest.raises(RuntimeError, match="inputs was given"):
        int8_linear_per_row(torch.randn(2, inputs // 2), layer, True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_sixteen_bit_weight_is_rounded_once_and_not_in_each_call(dtype):
    model = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 1024)).to(dtype)
    compiled, spy = spied(model, precision="int8", dynamic=True)
    for rows in (3, 1, 70):
        x = torch.randn(rows, 512, dtype=dtype)
        got = compiled(x)
        assert got.dtype == dtype and got.untyped_storage().nbytes() == got.nbytes
        assert torch.cosine_similarity(got.float(), model(x).float()).min() > 0.999
    program = spy.executable.program
    known = weight_only_nodes(program)
    (layer,) = (node for node in program.operations if node.target is int8_linear_per_row)
    assert layer.args[1] in known
    assert per_row.round_weight not in {node.target for node in program.operations}
