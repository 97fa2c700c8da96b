"""Run a large batch a part at a time, where its size is known only as the program runs.

A very large temporary fits no cache, and the system hands out fresh pages for it on every call.
"""

import functools

import torch
from torch import Tensor

from structio.executors.protocol import Run
from structio.program import Program, TensorSpec, spec_of
from structio.program.passes.tiling import LARGEST_BYTES, samples_are_independent


def temporary_growth(program: Program) -> float:
    """Return the largest temporary's bytes for each value of the input, or 0 not to split."""
    if program.exact or not samples_are_independent(program):
        return 0
    spec = spec_of(program.inputs[0])
    specs = (node.meta.get("spec") for node in program.operations)
    batched = (s for s in specs if isinstance(s, TensorSpec) and s.shape[:1] == spec.shape[:1])
    largest = max((int(each.nbytes) for each in batched), default=0)
    return largest / int(spec.numel) if spec.device.type == "cpu" and int(spec.numel) else 0


def in_parts(run: Run, growth: float) -> Run:
    @functools.wraps(run)
    def run_parts(x: Tensor) -> tuple[Tensor, ...]:
        size = x.numel() * growth
        if size <= 2 * LARGEST_BYTES or len(x) == 1:
            return tuple(run(x))
        parts = x.split(max(1, int(len(x) * LARGEST_BYTES / size)))
        return tuple(map(torch.cat, zip(*map(run, parts), strict=True)))

    return run_parts
