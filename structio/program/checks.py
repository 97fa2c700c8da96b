"""The operations that hold a program to the values that Python read while it was traced."""

from collections.abc import Callable, Sequence

import torch


class CheckFailed(Exception):
    """These inputs take another path through the model. The wrapper finds or traces that one."""


def check_value(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if actual.is_floating_point() or actual.is_complex():
        # By bits, so that NaN equals itself and the two zeros differ.
        actual, expected = (
            t.resolve_conj().reshape(-1, 1).clone(memory_format=torch.contiguous_format)
            for t in (actual, expected)
        )
        actual, expected = actual.view(-1).view(torch.uint8), expected.view(-1).view(torch.uint8)
    if not torch.equal(actual, expected):
        raise CheckFailed


def check_shape(actual: torch.Tensor, expected: Sequence[int]) -> None:
    if actual.shape != tuple(expected):
        raise CheckFailed


def check_that(holds: bool) -> None:
    if not holds:
        raise CheckFailed


_library = torch.library.Library("structio", "FRAGMENT")
_library.define("check_value(Tensor actual, Tensor expected) -> ()")
_library.define("check_shape(Tensor actual, int[] expected) -> ()")
_library.define("check_that(bool holds) -> ()")
_library.impl("check_that", check_that, "CompositeExplicitAutograd")
_library.impl("check_value", check_value, "CompositeExplicitAutograd")
_library.impl("check_shape", check_shape, "CompositeExplicitAutograd")

#: Each check operation, with the function that performs it.
CHECKS: dict[object, Callable[..., None]] = {
    torch.ops.structio.check_value.default: check_value,
    torch.ops.structio.check_shape.default: check_shape,
    torch.ops.structio.check_that.default: check_that,
}
