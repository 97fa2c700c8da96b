"""What the host executor assumes of oneDNN's kernels and of torch's bindings."""

import pytest
import torch
import torch.nn.functional as F

from structio.torch_private import bindings, onednn, storage

needs_onednn = pytest.mark.skipif(not onednn.is_available(), reason="needs oneDNN")
GEOMETRY = (1, 1), (2, 2), (1, 1), 1


@needs_onednn
def test_a_packed_convolution_is_channels_last():
    x, weight, bias = torch.randn(2, 8, 9, 9), torch.randn(16, 8, 3, 3), torch.randn(16)
    packed = onednn.pack_convolution(weight, *GEOMETRY, x.shape)
    result = onednn.convolution()(x, packed, bias, *GEOMETRY, "tanh", (), "")
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result, F.conv2d(x, weight, bias, 2, 1).tanh(), rtol=1e-4, atol=1e-4)


@needs_onednn
def test_a_layout_depends_on_shapes_and_not_on_values():
    a, b, c = (
        onednn.layout_of(onednn.pack_convolution(torch.randn(n, 8, 3, 3), *GEOMETRY, (1, 8, 9, 9)))
        for n in (16, 16, 32)
    )
    assert a == b != c


@needs_onednn
def test_linear_takes_a_weight_that_is_not_packed():
    x, weight = torch.randn(1, 8), torch.randn(4, 8)
    torch.testing.assert_close(onednn.linear()(x, weight, None, "none", (), ""), x @ weight.T)


@needs_onednn
def test_the_processor_says_whether_it_multiplies_sixteen_bit_types():
    assert {type(onednn.multiplies_natively(t)) for t in (torch.bfloat16, torch.float16)} == {bool}


def test_below_autograd_results_are_ordinary_and_writes_go_uncounted():
    x = torch.ones(2)
    with bindings.below_autograd():
        result = x.add_(1) * 2
    assert not result.is_inference()
    assert storage.write_count(x) == 0


def test_bindings():
    aten, x = torch.ops.aten, torch.arange(4.0)
    assert bindings.generated_binding("add") is torch.add
    assert bindings.boxed_binding(aten.slice.Tensor)(x, 0, 3).tolist() == [3]
    assert bindings.CAST(x, dtype=torch.int8).dtype == torch.int8
