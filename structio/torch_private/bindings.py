"""The cheapest ways to call torch's operations from Python."""

# torch has no type stubs for most of these.
# mypy: disable-error-code="attr-defined, no-any-return"

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from structio.torch_private.operators import Operator

aten = torch.ops.aten

#: A copy with another dtype, as a trace records it.
CAST: Operator = aten._to_copy.default

#: Views that only flip a flag, which later operations honour.
LAZY_VIEWS = aten._conj.default, aten._neg_view.default

#: Inside this context, operations skip autograd's bookkeeping. Unlike in inference mode, their
#: results are ordinary tensors.
below_autograd: Callable[[], contextlib.AbstractContextManager[None]] = (
    torch._C._AutoDispatchBelowADInplaceOrView
)


def generated_binding(name: str) -> Callable[..., Any]:
    """Return the C function behind `torch.<name>`, `F.<name>` or the method of that name."""
    homes = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def boxed_binding(op: Operator) -> Callable[..., Any]:
    """Return the C function that calling `op` forwards to."""
    return op._op
