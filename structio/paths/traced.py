"""One path through a model, and the tests of sizes and masks that lead to it."""

import collections
import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.interrupts import is_interrupt
from structio.paths.axes import Axis
from structio.paths.probes import Probe
from structio.program import CHECKS, Program, Shape, TensorSpec, origin_of, spec_of, varies
from structio.program.checks import CHECK_THAT, CHECK_VALUE
from structio.program.dependence import costly, input_dependent
from structio.program.graph import NodeFunction, ancestors, call_target, evaluate
from structio.program.guards import made_up_call
from structio.program.requirements import split_requirements
from structio.runtime.variant import inputs_of, weights_of
from structio.signature.binding import Call
from structio.trace.result import Trace
from structio.verify import rehearsal

#: From this many elements on, finding a result's shape is quicker than computing it.
_LARGE = 2**14


class TracedPath:
    """A trace, with a call that leads to it."""

    def __init__(
        self, trace: Trace, call: Call, probe: Probe, masks: Collection[int], via: frozenset[Axis]
    ) -> None:
        """`via` has the axes that were moved on the way from a path that was given."""
        self.trace, self.call, self.probe, self.via = trace, call, probe, via
        program, tensors = trace.program, set(call.flat.structure.leaves)
        self.requirements = split_requirements(program)
        sources = dict(zip(program.inputs, trace.inputs, strict=True))
        numbers = frozenset(n for n, at in sources.items() if type(at) is int and at not in tensors)
        binary = frozenset(node for node, at in sources.items() if at in masks)
        on_values = input_dependent(program, numbers)
        on_others = input_dependent(program, numbers | binary)
        #: The nodes whose values no test reads.
        self._untested = on_others
        checks = [node for node in program.operations if node.target in CHECKS]
        on_masks = [n for n in on_values - on_others if _is_branch(n, program)]
        #: The checks that the sizes, the numbers and the masks decide.
        self.tests = [check for check in checks if check not in on_values or check in on_masks]
        #: The masks that the tests read.
        self.masks = {at for n in binary & ancestors(on_masks) if type(at := sources[n]) is int}
        foreign = ancestors(node for node in program.operations if _is_foreign(node))
        #: The arguments that reach an operation of another library, whose kernel may trust them.
        self.trusted = {at for node, at in sources.items() if node in foreign}
        #: Whether it tests sizes that only a run can tell.
        self.tests_late = bool({*self.tests} - {*on_masks, *self.requirements.checks})
        #: By their nodes in the arguments, the shapes of its inputs.
        self._given = {at: spec_of(node).shape for node, at in sources.items() if at in tensors}
        #: The shapes of its inputs, and of the tensors that are computed from one.
        self._shapes = {spec_of(node).shape for node in on_values if _is_tensor(node)}
        #: Results without values, by operation and operands. Layers repeat, and so do calls.
        self._results: dict[object, Tensor] = {}
        #: By the model's line, the constants in its tests of sizes.
        self.thresholds: dict[object, set[float]] = collections.defaultdict(set)
        for check in self.tests:
            if check.target is CHECK_THAT and (origin := origin_of(check)).line:
                self.thresholds[origin.file, origin.line].update(_constants(check.args[0]))

    def largest(self, axis: Axis, growth: float) -> float:
        """Estimate the most elements in any tensor, once an axis has grown by a factor.

        An axis may be several dimensions of a tensor, as in a square image or attention's scores.
        """
        sizes = (self._given[node][dim] for node, dim, _ in axis if node in self._given)
        names = {name for size in sizes if varies(size) for name in size.symbols}
        least = max(collections.Counter(each.node for each in axis).values())

        def grown(shape: Shape) -> float:
            count = sum(name in names for size in shape if varies(size) for name in size.symbols)
            return math.prod(map(int, shape)) * growth ** max(count, least)

        return max(map(grown, self._shapes), default=0)

    def _tensors(self, call: Call) -> list[Tensor]:
        return [*weights_of(self.trace), *inputs_of(self.trace, call)]

    def failure(self, call: Call) -> fx.Node | None:
        """Return the first test that a call fails."""
        return failed_check(self.trace.program, self._tensors(call), self.tests, self._compute)

    def _compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Compute a node for the tests, which need only the shape of a large layer's result."""
        large = any(isinstance(x, Tensor) and x.numel() > _LARGE for x in args)
        if large and node in self._untested and _is_tensor(node) and "device" not in kwargs:
            with contextlib.suppress(NotImplementedError):
                key = node.target, repr(fx.node.map_aggregate((args, kwargs), _layout))
                if (like := self._results.get(key)) is None:
                    operands = fx.node.map_aggregate((args, kwargs), _without_values)
                    like = self._results[key] = call_target(node, *operands)
                zero = torch.zeros((), dtype=like.dtype, device=spec_of(node).device)
                return zero.expand_as(like)
        return call_target(node, args, kwargs)

    def runs(self, call: Call, checked: bool = True) -> bool:
        """Whether the whole program gives a result, with its checks or without."""
        program = self.trace.program
        ends = [*program.outputs, *(node for node in program.operations if not node.users)]
        ends = [node for node in ends if checked or node.target not in CHECKS]
        with rehearsal(self.trace.generators):
            return failed_check(program, self._tensors(call), ends) is None


def failed_check(
    program: Program,
    tensors: Sequence[Tensor],
    checks: Sequence[fx.Node],
    call: NodeFunction = call_target,
) -> fx.Node | None:
    """Compute some nodes from a program's weights and inputs. Return the first that cannot be."""
    values: dict[fx.Node, Any] = dict(zip(program.placeholders, tensors, strict=True))
    steps = sorted(ancestors(checks, values))
    try:
        with rehearsal([torch.default_generator]), made_up_call():
            evaluate(steps, values, call, keep=checks)
    except Exception as error:
        if is_interrupt(error):
            raise
        return min(check for check in checks if check not in values)
    return None


def _layout(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _without_values(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value


def _is_foreign(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "structio")


def _is_branch(check: fx.Node, program: Program) -> bool:
    if check.target is not CHECK_VALUE or check in costly(program):
        return False
    tested = spec_of(check.all_input_nodes[0])
    return tested.dtype is torch.bool and tested.numel == 1


def _constants(number: Any) -> Iterator[float]:
    """Yield the constants that a number is computed from."""
    pending, seen = [number], set()
    while pending:
        if isinstance(each := pending.pop(), int | float):
            yield each
        elif each not in seen and not any(map(_is_tensor, each.all_input_nodes)):
            seen.add(each)
            pending += each.args


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("spec"), TensorSpec)
