"""Find the paths that a model's tests of sizes and masks lead to, and trace each.

The search changes one axis or one mask at a time in the call of each known path, and traces every
call that no known path takes. All paths keep their checks, so one that the search misses costs an
error, and never a wrong answer.
"""

import collections
import contextlib
import math
import warnings
from collections.abc import Callable, Container, Iterator

import torch
from torch import fx

from structio.errors import ArchiveError, Error
from structio.interrupts import is_interrupt
from structio.locks import cached_property
from structio.paths.axes import Axis, find_axes
from structio.paths.probes import Probe, Shapes, masks_of
from structio.paths.traced import TracedPath
from structio.program import origin_of
from structio.program.checks import CHECK_THAT
from structio.program.guards import made_up_call
from structio.program.requirements import fixes_number
from structio.runtime.engine import Engine
from structio.runtime.variant import inputs_of, size_cause
from structio.signature.binding import Call
from structio.signature.template import CallTemplate
from structio.signature.varying import number_tensor
from structio.trace.result import Trace
from structio.verify import rewinding

#: How many paths a search may add.
MAX_PATHS = 16
#: After this many calls, only sizes that were declared by name are tried. A language model's step
#: takes under 200, and a detector with a dozen free sizes would take over 10,000.
MAX_CALLS = 1024
_ADVICE = " To say which sizes have to vary, name them in Options(dynamic={...})."
#: The largest size, and the most elements in one tensor, of a call that is made to find a path.
_TO_TRACE = 2**14 + 1, 2**29
#: The same for a call that is made only as a test.
_TO_TEST = 2**10 + 1, 2**24
#: A check against a number above this rules out an overflow, and is no threshold of the model's.
_LARGEST_THRESHOLD = 2**24
#: Once the model has raised for this many sizes that fail the same checks, it is taken to refuse
#: all such sizes.
_MAX_REFUSALS = 6


class PathSearch:
    """The paths of one signature."""

    def __init__(
        self,
        engine: Engine,
        template: CallTemplate,
        trace: Callable[[Call], Trace],
        vet: Callable[[TracedPath], None],
    ) -> None:
        """`vet` raises an `ArchiveError` for a new path that the file cannot hold."""
        self._engine, self._template, self._trace, self._vet = engine, template, trace, vet
        self._masks = masks_of(template)
        #: Those that were given come first.
        self.paths: list[TracedPath] = []
        self._given = self._calls = 0
        #: The axes that were given up, and None if the masks were.
        self._closed: set[Axis | None] = set()
        #: For sizes that fail the same checks, how often the model has raised. It is infinite once
        #: such a call has been served.
        self._tries: dict[object, float] = collections.defaultdict(float)

    def add(self, trace: Trace, template: CallTemplate, call: Call | None = None) -> None:
        """Start from a path that is known. `call` is the traced one, if that has been kept."""
        probe = Probe.of(template)
        if call := call or self._call(probe):
            self.paths.append(TracedPath(trace, call, probe, self._masks, frozenset()))
            self._given += 1

    @property
    def added(self) -> list[TracedPath]:
        return self.paths[self._given :]

    def _call(self, probe: Probe, hollow: Container[int] = ()) -> Call | None:
        """Return None if the user's code that builds an argument raises, or changes its form."""
        with _unless_refused():
            call = self._engine.bind(*probe.write(self._template, hollow))
            if call.flat.structure.node_paths == self._template.structure.node_paths:
                return call
        return None

    def explore(self) -> None:
        """Add the paths that the known ones lead to, and `report` any that a file will lack."""
        done: set[TracedPath] = set()
        is_cut_short = False
        while path := next((each for each in self.paths if each not in done), None):
            done.add(path)
            self._vary_masks(path, path.probe, None)
            if path.tests_late or path.thresholds:
                for axis in self.axes:
                    if self._calls < MAX_CALLS or any(each.declared.name for each in axis):
                        self._vary(path, axis)
                    else:
                        is_cut_short = True
        if is_cut_short:
            why = f"{self._engine.name} has too many sizes and paths to try them all together."
            warnings.warn(f"The file may refuse some sizes: {why}{_ADVICE}", RuntimeWarning, 2)

    @cached_property
    def axes(self) -> list[Axis]:
        return find_axes(self._template, self._masks, self._can_move)

    def _can_move(self, axis: Axis) -> bool:
        first = self.paths[0]
        shapes, size = first.probe.shapes, axis.size(first.probe.shapes)
        # That the model takes a size of 1 says little, since such a size broadcasts.
        least = 2 if size and axis.moved(shapes, size + 1) else 1
        for other in dict.fromkeys((size + 1, 2 * size, size - 1)):
            moved = axis.moved(shapes, other) if other >= least else None
            if moved and (call := self._call(Probe(moved))):
                if (known := self._taking(call)) is None:
                    works = self._follow(first, Probe(moved), call, axis)
                else:
                    works = known.runs(call, checked=False)
                if works:
                    return True
        return False

    def _taking(self, call: Call) -> TracedPath | None:
        return next((path for path in self.paths if path.failure(call) is None), None)

    def _vary_masks(self, path: TracedPath, probe: Probe, axis: Axis | None) -> None:
        for mask in sorted(self.tested_masks):
            for other in probe.with_masks(mask):
                if axis not in self._closed:
                    self._visit(path, other, axis)

    def _vary(self, path: TracedPath, axis: Axis) -> None:
        """Try a path's call at other sizes of an axis, from the smallest up."""
        full = None
        for size in self._sizes(path, axis):
            if axis in self._closed or path not in self.paths:
                return
            if (shapes := axis.moved(path.probe.shapes, size)) is None:
                continue
            # An empty cache is a call worth serving, and an empty batch is none.
            rest = (shapes[node] for node in self._template.shapes if node not in axis.nodes)
            if size == 0 and not any(shape and all(shape) for shape in rest):
                continue
            if size == 0 and any(each.trusted & axis.nodes for each in self.paths):
                continue
            if self._try(path, axis, shapes):
                full = shapes
            elif full and (counted := axis.counted_on(full, shapes, self._masks)):
                self._try(path, axis, counted)

    def _sizes(self, path: TracedPath, axis: Axis) -> list[int]:
        """List the sizes at which a test is likely to have another outcome."""
        size = axis.size(path.probe.shapes)
        numbers = [n for each in self.paths for found in each.thresholds.values() for n in found]
        numbers += (n for shape in path.probe.shapes.values() for n in shape)
        near = {int(abs(n)) for n in numbers if abs(n) <= _LARGEST_THRESHOLD}
        usual = {*range(9), *(2**n for n in range(15)), 2 * size, *filter(None, axis.bounds)}
        return sorted(usual | {n + step for n in near for step in (-1, 0, 1) if n})

    def _try(self, path: TracedPath, axis: Axis, shapes: Shapes) -> bool:
        """Visit some shapes, unless the like have been. Return False if the model refuses them."""
        failed = self._failed_requirements(shapes)
        tries = self._tries[failed]
        late = any(each.tests_late for each in self.paths) and _fits(_TO_TEST, path, axis, shapes)
        if tries >= _MAX_REFUSALS and not (late and tries == math.inf):
            return tries == math.inf
        if _fits(_TO_TRACE, path, axis, shapes):
            probe = path.probe._replace(shapes=shapes)
            served = self._visit(path, probe, axis)
            self._tries[failed] += math.inf if served else 1
            if served and tries < math.inf and _fits(_TO_TEST, path, axis, shapes):
                self._vary_masks(path, probe, axis)
            return served
        if (check := failed[self.paths.index(path)]) and all(failed) and not tries:
            self.report(
                axis,
                f"{origin_of(check)} takes another path at size {axis.size(shapes)}, which is too "
                "large to try. Declare a smaller max, or start from a call that is so large.",
            )
        return False

    def _failed_requirements(self, shapes: Shapes) -> tuple[fx.Node | None, ...]:
        """For each path, return the first check of the inputs' sizes that these shapes fail."""
        samples = self._template.samples
        empty: dict[object, object] = {
            at: samples[at].new_zeros(()).expand(shape) if at in samples else number_tensor(*shape)
            for at, shape in shapes.items()
        }
        return tuple(
            path.requirements.unmet(
                *map(empty.get, path.trace.inputs, inputs_of(path.trace, path.call))
            )
            for path in self.paths
        )

    def _visit(self, source: TracedPath, probe: Probe, axis: Axis | None) -> bool:
        self._calls += 1
        # The tests read no floats but those of masks, and a large image takes seconds to fill.
        floats = {node for node, x in self._template.samples.items() if x.is_floating_point()}
        hollow = floats - self._masks
        if hollow and (call := self._call(probe, hollow)) and self._taking(call):
            return True
        if (call := self._call(probe)) is None:
            return False
        return bool(self._taking(call)) or self._follow(source, probe, call, axis)

    def _follow(self, source: TracedPath, probe: Probe, call: Call, axis: Axis | None) -> bool:
        """Trace a call that no known path takes. Return False if the model refuses it."""
        check, via = source.failure(call), source.via | {axis} if axis else source.via
        assert check is not None
        problem = ""
        try:
            path = self._traced(call, probe, via)
        except Error as error:
            path, problem = None, f"leads to a path that the file cannot hold. {error}"
        if path:
            if not self._keeps_branching(path):
                self.paths.append(path)
                return True
            fixes = check.target is CHECK_THAT and fixes_number(check)
            problem = "fixes it" if fixes else "is among tests that lead to too many paths"
            problem += f". {size_cause(check).remedy}"
            self.paths[:] = [each for each in self.paths if axis not in each.via]
        if problem:
            self.report(axis, f"{origin_of(check)} {problem}")
        return bool(problem)

    def _traced(self, call: Call, probe: Probe, via: frozenset[Axis]) -> TracedPath | None:
        """Return None if the model refuses a call, and raise if the file cannot hold its path."""
        trace, refusal = None, None
        with _unless_refused():
            try:
                trace = made_up_call()(self._trace)(call)
            except Error as error:
                refusal = error
        # A loaded model refuses the paths that it was not saved with.
        if refusal and not self._engine.subject.stored:
            raise refusal
        if trace is None:
            return None
        path = TracedPath(trace, call, probe, self._masks, via)
        self._vet(path)
        return path

    def _keeps_branching(self, path: TracedPath) -> bool:
        """Whether there are too many paths, or one line compares with ever new numbers."""
        for line, numbers in path.thresholds.items():
            earlier = {frozenset(n) for each in self.paths if (n := each.thresholds.get(line))}
            if len(earlier) > 1 and numbers and numbers not in earlier:
                return True
        return len(self.paths) >= self._given + MAX_PATHS

    def report(self, axis: Axis | None, why: str) -> None:
        """Warn that a file will refuse some sizes of an axis or, without one, some masks.

        If a size of the axis was declared by name, raise an `ArchiveError` instead.
        """
        which, advice = "some masks", ""
        if axis is not None:
            node, dim, declared = next((each for each in axis if each.declared.name), axis[0])
            path = self._template.structure.node_paths[node]
            if declared.name:
                raise ArchiveError(f"Dimension {dim} of {path} was declared to vary, but {why}")
            which = f"some sizes in dimension {dim} of {path}"
            advice = _ADVICE
        if axis not in self._closed:
            self._closed.add(axis)
            warnings.warn(f"The file will refuse {which}: {why}{advice}", RuntimeWarning, 2)

    @property
    def tested_masks(self) -> set[int]:
        return {mask for path in self.paths for mask in path.masks}

    def neighbours(self, path: TracedPath, to_bound: bool = False) -> Iterator[Call]:
        """Yield calls that pass a path's tests, and differ from its own in one size or mask.

        `to_bound` adds each declared maximum, or as large a part of it as is quick to run.
        """
        shapes = path.probe.shapes
        probes = [each for mask in self.tested_masks for each in path.probe.with_masks(mask)]
        for axis in self.axes:
            size, (low, high) = axis.size(shapes), axis.bounds
            found = [axis.moved(shapes, n) for n in (max(low, 1), size + 3) if n != size]
            if to_bound and high:
                halved = (axis.moved(shapes, high >> n) for n in range(high.bit_length()))
                quick = (each for each in halved if each and _fits(_TO_TEST, path, axis, each))
                found.append(next(quick, None))
            probes += (path.probe._replace(shapes=moved) for moved in found if moved)
        return (call for call in map(self._call, probes) if call and path.failure(call) is None)


def _fits(limits: tuple[int, int], path: TracedPath, axis: Axis, shapes: Shapes) -> bool:
    """Whether a call is within some limits, or not much larger than one that has been made."""
    growth = axis.size(shapes) / max(axis.size(path.probe.shapes), 1)
    size, elements = limits
    return growth <= 2 or (axis.size(shapes) <= size and path.largest(axis, growth) <= elements)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Leave the block if the model raises or exits, as it may for any call that was made up.

    A model that reseeds torch is refused, but only once it has done so.
    """
    try:
        with rewinding([torch.default_generator, *torch.cuda.default_generators]):
            yield
    except (Exception, SystemExit) as error:
        if is_interrupt(error):
            raise
