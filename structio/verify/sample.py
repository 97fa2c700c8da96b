"""Judge whether rounding explains how a run's outputs differ from the reference's.

Rounding can move a result by any amount, through a tie or a cancellation. So a difference counts
only if rounding errors that are put into the program on purpose cannot move it as far.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import CHECKS, Program
from structio.program.graph import call_target
from structio.program.operators import families, overloads
from structio.verify.compare import epsilon, largest_error
from structio.verify.rehearsal import copy_written, rehearsal

#: Relative errors for each operation: as large as float32's may add up to, and as bfloat16's.
FINE, COARSE = 2.0**-17, 2.0**-9
#: A result may be this many times as far off as such errors move it.
_SLACK = 8
#: These are free to choose among equal values, or among writes to one position.
_CHOOSING = families(
    """argmax argmin argsort index_copy index_put kthvalue mode scatter sort topk
    max_pool2d_with_indices max_pool3d_with_indices"""
) | overloads("max.dim median.dim min.dim")


class Sample(NamedTuple):
    """One call of a program, with the outputs that it should give."""

    program: Program
    weights: Sequence[Tensor]
    inputs: Sequence[Tensor]
    expected: Sequence[Tensor]
    #: The random generators that the program draws from.
    generators: Sequence[torch.Generator] = ()

    @classmethod
    def of(
        cls,
        program: Program,
        weights: Sequence[Tensor],
        inputs: Sequence[Tensor],
        generators: Sequence[torch.Generator] = (),
    ) -> "Sample":
        """Get the expected outputs from a rehearsal of `Program.run`."""
        with rehearsal(generators):
            return cls(program, weights, inputs, program.run(weights, *inputs), generators)

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        return rehearsal(self.generators)

    def rehearse(self, run: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        """Return what an executor's `run` gives for the inputs, and let it have no effects."""
        with rehearsal(self.generators):
            return run(*copy_written(self.program, self.inputs))

    def agrees(self, outputs: Sequence[Tensor], error: float) -> bool:
        """Whether a relative `error` in each operation accounts for how `outputs` differ."""
        if len(outputs) != len(self.expected):
            return False
        errors = list(map(largest_error, outputs, self.expected))
        allowed = [_SLACK * max(error, epsilon(x), 4 * FINE) for x in self.expected]

        def within() -> bool:
            return all(found <= limit for found, limit in zip(errors, allowed, strict=True))

        for sign in (1, -1):
            if within():
                return True
            moved = self._moved_by(sign * error, ties=error >= COARSE)
            allowed = [max(old, _SLACK * new) for old, new in zip(allowed, moved, strict=True)]
        return within()

    def _moved_by(self, error: float, ties: bool) -> list[float]:
        """Return how far each output moves when each value in the program is off by `error`.

        With `ties`, a choice among equal values may move the outputs by any amount.
        """
        noise = torch.Generator().manual_seed(0)
        unbounded, weights = False, set(self.program.weights)

        def perturb(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return list(map(perturb, value))
            if not isinstance(value, Tensor) or not epsilon(value):
                return value
            size = math.copysign(max(abs(error), 2 * epsilon(value)), error)
            signs = torch.randint(2, value.shape, generator=noise, device="cpu") * 2 - 1
            return (value * (1 + size * signs.to(value.device))).to(value.dtype)

        def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
            nonlocal unbounded
            unbounded = unbounded or (ties and _may_choose(node, args))
            if weights.issuperset(node.all_input_nodes):  # A sum of weights alone may cancel too.
                args = [perturb(x) if isinstance(x, Tensor) else x for x in args]
            return None if node.target in CHECKS else perturb(call_target(node, args, kwargs))

        try:
            with rehearsal(self.generators):
                outputs = self.program.interpret([*self.weights, *perturb(self.inputs)], call)
        except Exception:  # Rounding took the program off its path.
            unbounded = True
        if unbounded:
            return [math.inf] * len(self.expected)
        return list(map(largest_error, outputs, self.expected))


def _may_choose(node: fx.Node, args: Sequence[object]) -> bool:
    """Whether an operation has equal values, or equal positions, to choose among."""
    if node.target not in _CHOOSING:
        return False
    parts = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    tensors = [x for x in parts if isinstance(x, Tensor) and not x.is_complex()]
    return any(x.unique().numel() < x.numel() for x in tensors)
