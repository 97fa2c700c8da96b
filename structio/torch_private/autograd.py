"""Calling an operator without passing through its autograd kernel."""

from typing import Any

import torch

from structio.torch_private.operators import Operator

_below_autograd = torch._C._AutoDispatchBelowAutograd
_any_requires_grad: Any = torch._C._any_requires_grad


def call_lean(op: Operator, *args: Any) -> Any:
    """Return `op(*args)`. A Python autograd kernel costs 10 µs even with no gradient to record."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and _any_requires_grad(*args)):
        return op(*args)
    with _below_autograd():
        return op(*args)
