"""Find the paths that a model's tests of sizes and masks lead to, and trace each.

The search makes calls like a given one, with one axis or one mask changed at a time, and traces
each call that no known path takes. Every path keeps its checks, so one that the search misses costs
an error, and never a wrong answer.
"""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.errors import ArchiveError, Error
from structio.interrupts import is_interrupt
from structio.locks import cached_property
from structio.paths.axes import Axis, Shapes, find_axes
from structio.program import CHECKS, Program, TensorSpec, origin_of, spec_of
from structio.program.checks import CHECK_THAT, CHECK_VALUE
from structio.program.graph import ancestors, evaluate
from structio.program.requirements import fixes_number, split_requirements
from structio.runtime.buckets.influence.dependence import costly, input_dependent
from structio.runtime.engine import Engine
from structio.runtime.variant import inputs_of, size_cause, weights_of
from structio.signature.binding import Call
from structio.signature.template import CallTemplate
from structio.trace.result import Trace
from structio.verify import rehearsal

#: How many paths a search may add.
MAX_PATHS = 16
#: The largest size, and the most elements in one value, of a call that is made to find a path.
_TO_TRACE = 2**14 + 1, 2**29
#: The same for a call that is made only as a test.
_TO_TEST = 2**10 + 1, 2**24
#: A check against a number above this rules out an overflow, and is no threshold of the model's.
_LARGEST_THRESHOLD = 2**24
#: After the model has raised for this many sizes that fail the same checks, it is taken to refuse
#: them all.
_MAX_REFUSALS = 6


class Probe(NamedTuple):
    """A call like the template's."""

    shapes: Shapes
    #: For each mask that is not the template's, the value of its last element and of the others.
    masks: frozenset[tuple[int, bool, bool]] = frozenset()


class TracedPath:
    """A trace, with a call that leads to it."""

    def __init__(
        self, trace: Trace, call: Call, probe: Probe, masks: Collection[int], via: frozenset[Axis]
    ) -> None:
        """`via` has the axes that were moved on the way from a path that was given."""
        self.trace, self.call, self.probe, self.via = trace, call, probe, via
        program = trace.program
        self.requirements = split_requirements(program)
        sources = dict(zip(program.inputs, trace.inputs, strict=True))
        nodes = frozenset(node for node, source in sources.items() if source in masks)
        on_values, on_others = input_dependent(program), input_dependent(program, nodes)
        checks = [n for n in program.operations if n.target in CHECKS and n not in on_others]
        on_masks = [n for n in checks if n in on_values and _is_branch(n, program)]
        #: The checks that the sizes and the masks decide.
        self.tests = [check for check in checks if check not in on_values or check in on_masks]
        #: The masks that they read.
        self.masks = {sources[node] for node in nodes & ancestors(on_masks)}
        #: Whether it tests sizes that only a run can tell.
        self.tests_late = bool({*self.tests} - {*on_masks, *self.requirements.checks})
        #: The most elements in any of its inputs, or in a tensor that is computed from one.
        self.largest = max((int(spec_of(n).numel) for n in on_values if _is_tensor(n)), default=0)
        #: By the model's line, the numbers that it compares sizes with.
        self.thresholds: dict[object, set[float]] = collections.defaultdict(set)
        for check in self.tests:
            if check.target is CHECK_THAT and (origin := origin_of(check)).line:
                self.thresholds[origin.file, origin.line].update(_constants(check.args[0]))

    def failures(self, call: Call) -> Iterator[fx.Node]:
        """Yield the tests that a call fails. Those after the first may mean nothing."""
        tensors = [*weights_of(self.trace), *inputs_of(self.trace, call)]
        return failed_checks(self.trace.program, tensors, self.tests)

    def takes(self, call: Call) -> bool:
        return next(self.failures(call), None) is None

    def runs(self, call: Call) -> bool:
        """Whether the whole program gives a result, as eager then would."""
        try:
            with rehearsal(self.trace.generators):
                self.trace.program.interpret(
                    [*weights_of(self.trace), *inputs_of(self.trace, call)]
                )
        except Exception as error:
            if is_interrupt(error):
                raise
            return False
        return True


def failed_checks(
    program: Program, tensors: Sequence[Tensor], checks: Iterable[fx.Node]
) -> Iterator[fx.Node]:
    """Yield the checks that fail or cannot be computed, given a program's weights and inputs."""
    values: dict[fx.Node, Any] = dict(zip(program.placeholders, tensors, strict=True))
    for check in checks:
        try:
            with rehearsal([torch.default_generator]):
                evaluate(sorted(ancestors([check], values)), values)
        except Exception as error:
            if is_interrupt(error):
                raise
            yield check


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


@dataclasses.dataclass
class PathSearch:
    """The paths of one signature."""

    engine: Engine
    template: CallTemplate
    trace: Callable[[Call], Trace]
    #: Raises an `ArchiveError` for a new path that the file cannot hold.
    vet: Callable[[TracedPath], None]
    paths: list[TracedPath] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.start = Probe(self.template.shapes)
        #: The tensors that hold only zeros and ones.
        self.masks = {
            node
            for node, x in self.template.samples.items()
            if x.dim() and x.numel() and ((x == 0) | (x == 1)).all()
        }
        self._given = 0
        #: The axes that were given up, and None if the masks were.
        self._closed: set[Axis | None] = set()
        #: How often the model has raised, or infinity once a call was served, by `_outcomes`.
        self._tries: dict[object, float] = collections.defaultdict(float)

    def add(self, trace: Trace, shapes: Shapes, call: Call | None = None) -> None:
        """Start from a path that was traced with these shapes, and with `call` if that is kept."""
        probe = Probe(shapes)
        call = call or self.call_for(probe)
        self.paths.append(TracedPath(trace, call, probe, self.masks, frozenset()))
        self._given += 1

    def call_for(self, probe: Probe) -> Call:
        tensors = {node: self.template.resized(node, shape) for node, shape in probe.shapes.items()}
        for node, last, others in probe.masks:
            tensors[node].fill_(others).view(-1)[-1:].fill_(last)
        return self.engine.bind(*self.template.write(tensors))

    def explore(self) -> None:
        """Add the paths that the known ones lead to. Warn of any that a file will lack.

        If a size with a declared name leads to such a path, raise an `ArchiveError` instead.
        """
        done: set[TracedPath] = set()
        while path := next((each for each in self.paths if each not in done), None):
            done.add(path)
            if any(origin_of(check).line for check in path.tests):
                self._vary_masks(path)
                for axis in self.axes if any(map(self._tests_sizes, self.paths)) else ():
                    self._vary_size(path, axis)

    @staticmethod
    def _tests_sizes(path: TracedPath) -> bool:
        return path.tests_late or bool(path.thresholds)

    @cached_property
    def axes(self) -> list[Axis]:
        return find_axes(self.template, self.masks, self._works)

    def _works(self, axis: Axis) -> bool:
        size, first = axis.size(self.start.shapes), self.paths[0]
        # A size of 1 says little, since it broadcasts.
        least = 2 if axis.moved(self.start.shapes, size + 1) else 1
        for other in dict.fromkeys((size + 1, 2 * size, size - 1)):
            if other >= min(least, size + 1) and (shapes := axis.moved(self.start.shapes, other)):
                call = self.call_for(Probe(shapes))
                known = next((path for path in self.paths if path.takes(call)), None)
                if known.runs(call) if known else self._follow(first, Probe(shapes), call, axis):
                    return True
        return False

    def _vary_masks(self, path: TracedPath) -> None:
        for node in sorted(path.masks):
            rest = {state for state in path.probe.masks if state[0] != node}
            for last, others in ((True, True), (False, True), (True, False), (False, False)):
                self._visit(
                    path, Probe(path.probe.shapes, frozenset({*rest, (node, last, others)}))
                )

    def _vary_size(self, path: TracedPath, axis: Axis) -> None:
        for size in self._sizes(path, axis):
            shapes = axis.moved(path.probe.shapes, size)
            if axis in self._closed or path not in self.paths:
                return
            # An empty cache is a call worth serving, and an empty batch is none.
            if shapes is None or (size == 0 and not self._has_rest(shapes, axis)):
                continue
            outcomes = self._outcomes(shapes)
            key = outcomes, path.probe.masks
            tries, small = self._tries[key], self._within(_TO_TEST, path, shapes, axis)
            late = small and any(each.tests_late for each in self.paths)
            if tries >= _MAX_REFUSALS and not (late and tries == math.inf):
                continue
            if self._within(_TO_TRACE, path, shapes, axis):
                served = self._visit(path, path.probe._replace(shapes=shapes), axis)
                self._tries[key] += math.inf if served else 1
            elif all(outcomes) and not tries:
                check = outcomes[self.paths.index(path)]
                self._give_up(
                    axis,
                    f"{origin_of(check)} takes another path at size {size}, which is too large to "
                    "try. Declare a smaller max, or start from a call that is so large.",
                    keep=True,
                )

    def _has_rest(self, shapes: Shapes, axis: Axis) -> bool:
        """Whether a tensor that the axis leaves alone still has elements."""
        moved = {each.node for each in axis}
        return any(shape and all(shape) for node, shape in shapes.items() if node not in moved)

    def _sizes(self, path: TracedPath, axis: Axis) -> list[int]:
        """List the sizes at which a test is likely to have another outcome."""
        size, declared = axis.size(path.probe.shapes), axis[0].declared
        numbers = (n for each in self.paths for found in each.thresholds.values() for n in found)
        near = [size, *(int(abs(n)) for n in numbers if abs(n) <= _LARGEST_THRESHOLD)]
        bounds = (n * declared.scale + declared.offset for n in (declared.low, declared.high or 0))
        others = (n for shape in path.probe.shapes.values() for n in shape)
        return sorted(
            {*range(9), *(2**n for n in range(15)), 2 * size, *bounds, *others}
            | {n + step for n in near for step in (-1, 0, 1) if n}
        )

    def _outcomes(self, shapes: Shapes) -> tuple[fx.Node | None, ...]:
        """For each path, return the first check of the inputs' sizes that these shapes fail."""
        samples = self.template.samples
        tensors = {node: samples[node].new_zeros(()).expand(shapes[node]) for node in shapes}

        def unmet(path: TracedPath) -> fx.Node | None:
            own = zip(path.trace.inputs, inputs_of(path.trace, path.call), strict=True)
            return path.requirements.unmet(*(tensors.get(source, x) for source, x in own))  # type: ignore[arg-type]

        return tuple(map(unmet, self.paths))

    def _within(
        self, limits: tuple[int, int], path: TracedPath, shapes: Shapes, axis: Axis
    ) -> bool:
        growth = axis.size(shapes) / max(axis.size(path.probe.shapes), 1)
        fits = axis.size(shapes) <= limits[0] and path.largest * growth <= limits[1]
        return fits or growth <= 2

    def _visit(self, source: TracedPath, probe: Probe, axis: Axis | None = None) -> bool:
        """Trace a call unless a known path takes it. Return False if the model refuses it."""
        call = self.call_for(probe)
        return any(path.takes(call) for path in self.paths) or self._follow(
            source, probe, call, axis
        )

    def _follow(self, source: TracedPath, probe: Probe, call: Call, axis: Axis | None) -> bool:
        """Trace a call that no known path takes. Return False if the model refuses it."""
        check = next(source.failures(call))
        try:
            trace = self.trace(call)
            via = source.via | {axis} if axis else source.via
            path = TracedPath(trace, call, probe, self.masks, via)
            self.vet(path)
        except Error as error:
            if self.engine.subject.stored and not isinstance(error, ArchiveError):
                return False  # A loaded model takes only the paths that were saved.
            self._give_up(
                axis, f"{origin_of(check)} leads to a path that a file cannot hold. {error}"
            )
            return True
        except Exception as error:
            if is_interrupt(error):
                raise
            return False
        self.paths.append(path)
        if self._keeps_branching(path):
            what = "fixes it" if check.target is CHECK_THAT and fixes_number(check) else _BRANCHES
            self._give_up(axis, f"{origin_of(check)} {what}. {size_cause(check).remedy}")
            if path in self.paths:
                self.paths.remove(path)
        return True

    def _keeps_branching(self, path: TracedPath) -> bool:
        """Whether there are too many paths, or one line compares with ever new numbers."""
        for line, numbers in path.thresholds.items():
            others = (each.thresholds.get(line) for each in self.paths if each is not path)
            earlier = {frozenset(found) for found in others if found}
            if len(earlier) > 1 and numbers not in earlier:
                return True
        return len(self.paths) > self._given + MAX_PATHS

    def _give_up(self, axis: Axis | None, why: str, keep: bool = False) -> None:
        """Report a gap. Unless `keep` is set, drop the paths that the axis has led to."""
        if axis in self._closed:
            return
        self._closed.add(axis)
        if not keep:
            self.paths[:] = [path for path in self.paths if axis not in path.via]
        report_gap(self.template, axis, why)

    def neighbours(self, path: TracedPath, bounds: bool = False) -> Iterator[Call]:
        """Yield calls that a path takes, each with one other size than the path's own call."""
        shapes = path.probe.shapes
        for axis in self.axes:
            size, declared = axis.size(shapes), axis[0].declared
            sizes = [max(declared.low * declared.scale + declared.offset, 1), size + 3]
            if bounds and declared.high is not None:
                high = declared.high * declared.scale + declared.offset
                sizes.append(
                    next(filter(functools.partial(self._is_cheap, path, axis), _halves(high)))
                )
            for moved in (axis.moved(shapes, n) for n in dict.fromkeys(sizes) if n != size):
                if moved and path.takes(call := self.call_for(path.probe._replace(shapes=moved))):
                    yield call

    def _is_cheap(self, path: TracedPath, axis: Axis, size: int) -> bool:
        shapes = axis.moved(path.probe.shapes, size)
        return size <= 1 or (shapes is not None and self._within(_TO_TEST, path, shapes, axis))


_BRANCHES = f"is one of the tests that lead to more than {MAX_PATHS} paths"


def _halves(size: int) -> Iterator[int]:
    return (size >> step for step in range(size.bit_length() + 1))


def report_gap(template: CallTemplate, axis: Axis | None, why: str) -> None:
    """Say that a file will refuse some sizes of an axis or, without one, some masks."""
    if axis is None:
        warnings.warn(f"The file will refuse some masks: {why}", RuntimeWarning, stacklevel=2)
        return
    node, dim, declared = next((each for each in axis if each.declared.name), axis[0])
    which = f"dimension {dim} of {template.structure.node_paths[node]}"
    if declared.name:
        raise ArchiveError(f"D{which[1:]} was declared to vary, but {why}")
    warnings.warn(
        f"The file will refuse other sizes for {which}: {why} To say which sizes have to vary, "
        "name them in Options(dynamic={...}).",
        RuntimeWarning,
        stacklevel=2,
    )
