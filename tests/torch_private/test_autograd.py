import torch

from structio.torch_private.autograd import call_lean


def test_gradients_are_recorded_only_when_wanted():
    x = torch.ones(2, requires_grad=True)
    assert call_lean(torch.ops.aten.sin.default, x).requires_grad
    with torch.no_grad():
        assert not call_lean(torch.ops.aten.sin.default, x).requires_grad


def test_the_autograd_kernel_is_skipped():
    library = torch.library.Library("structio_test_lean", "DEF")
    library.define("which(Tensor x) -> int")
    library.impl("which", lambda x: 1, "Autograd")
    library.impl("which", lambda x: 2, "CPU")
    which = torch.ops.structio_test_lean.which.default
    assert (which(torch.ones(1)), call_lean(which, torch.ones(1))) == (1, 2)
