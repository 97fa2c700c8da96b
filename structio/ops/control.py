"""PopTorch's loop, conditional and identity."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from structio.errors import Error
from structio.ops.library import define

Body = Callable[..., Tensor | Sequence[Tensor]]


class ArgumentError(Error, ValueError):
    """PopTorch raises `ValueError` for these, so code that catches either keeps working."""


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Call `body` `count` times, first on copies of `inputs` and then on its own results."""
    if not isinstance(count, int) or count < 0:
        raise ArgumentError(f"for_loop takes a count of 0 or more as an int, not {count!r}.")
    values = _copies(_tensors("for_loop", "inputs", inputs))
    for _ in range(count):
        values = _results("for_loop", body(*values))
        if len(values) != len(inputs):
            raise ArgumentError(
                f"for_loop's body must return as many tensors as it takes: it took {len(inputs)} "
                f"and returned {len(values)}."
            )
    return values


def cond(
    condition: Tensor,
    then_body: Body,
    then_inps: list[Tensor],
    else_body: Body,
    else_inps: list[Tensor],
) -> list[Tensor]:
    """Return what one of the bodies gives for copies of its inputs. The other has no effect."""
    branches = {
        True: (then_body, _tensors("cond", "then_inps", then_inps)),
        False: (else_body, _tensors("cond", "else_inps", else_inps)),
    }
    if isinstance(condition, Tensor) and condition.numel() != 1:
        raise ArgumentError(
            f"cond takes a condition of one element, not of shape {list(condition.shape)}."
        )
    body, inputs = branches[bool(condition)]
    return _results("cond", body(*_copies(inputs)))


def nop(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` through a node of its own, across which nothing is fused."""
    if not isinstance(tensor, Tensor):
        raise Error(f"nop takes a tensor, not {type(tensor).__name__}.")
    result: Tensor = _nop(tensor)
    return result


def _tensors(name: str, parameter: str, values: object) -> list[Tensor]:
    if not isinstance(values, list):
        raise ArgumentError(
            f"{name} takes {parameter} as a list of tensors, not {type(values).__name__}."
        )
    for position, value in enumerate(values):
        if not isinstance(value, Tensor):
            raise ArgumentError(
                f"{name} takes a list of tensors, but {parameter}[{position}] is "
                f"{type(value).__name__}."
            )
    return values


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _results(name: str, value: object) -> list[Tensor]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, Tensor) for item in values):
        kinds = ", ".join(type(item).__name__ for item in values)
        raise ArgumentError(f"A body of {name} must return tensors, but returned {kinds}.")
    return values


_nop = define(
    "nop(Tensor tensor) -> Tensor",
    lambda tensor: torch.ops.aten.clone.default(tensor),
    gradients=lambda gradient, _: (gradient,),
)
