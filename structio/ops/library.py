"""Defining an operation, and the one table of what each is in plain ATen."""

from collections.abc import Callable
from typing import Any

import torch

from structio.torch_private.operators import Operator

#: Each operation that has one, with a function of the same arguments that computes it. These
#: functions call ATen overloads (`torch.ops.aten.add.Tensor`) and read nothing but shapes, dtypes
#: and devices, so `decompose` can write them into a program.
DECOMPOSITIONS: dict[object, Callable[..., Any]] = {}

_library = torch.library.Library("structio", "FRAGMENT")


def define(
    schema: str, decomposition: Callable[..., Any], kernel: Callable[..., Any] | None = None
) -> Operator:
    """Define `structio::<schema>`. It runs `kernel`, or else its decomposition."""
    name = _library.define(schema)
    _library.impl(name, kernel or decomposition, "CompositeExplicitAutograd")
    # The decomposition reads no values, so it also tells the result's shape.
    _library.impl(name, decomposition, "Meta")
    operation: Operator = getattr(torch.ops.structio, name).default
    DECOMPOSITIONS[operation] = decomposition
    return operation
