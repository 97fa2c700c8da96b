"""Follow the padding of one call through its programs, to the tensors of its result."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import CheckFailed, Program, origin_of
from structio.program.dependence import name_of
from structio.program.graph import ancestors
from structio.runtime.batching import unsplit
from structio.runtime.buckets.influence.elements import TAKING_POSITIONS
from structio.runtime.buckets.influence.extents import Extents
from structio.runtime.buckets.influence.fills import Masking, largest_score, masked_scores
from structio.runtime.buckets.influence.marks import DIRTY, Assumption, Marked, Notes, marked_input
from structio.runtime.buckets.influence.walk import MarkedRun, tests_a_mask
from structio.runtime.buckets.padding import BucketedCall, is_mask
from structio.runtime.buckets.trimming import Trim
from structio.runtime.entry import Ran
from structio.runtime.variant import Variant, inputs_of, neutral_modes, weights_of
from structio.signature.varying import number_tensor
from structio.state.places import Place
from structio.trace.result import Leaf, Outside, Returned
from structio.tree import kinds
from structio.tree.flatten import Flat, flatten_result
from structio.tree.structure import DATA

#: What following the padding took for granted, by the label of each variant.
Assumed = dict[str, set[Assumption | Masking]]


class PaddedCall(NamedTuple):
    """A call whose padded form `runs` have answered with `result`."""

    call: BucketedCall
    runs: Sequence[Ran]
    result: Flat
    #: A variant with varying sizes, which takes the whole call with its padding and without. If
    #: there is one, the padding is followed through it, and not through the variants that ran.
    general: Variant | None

    @property
    def variants(self) -> list[Variant]:
        """The variants through which the padding is followed."""
        return [self.general] if self.general else [*dict.fromkeys(r.variant for r in self.runs)]

    @property
    def step_count(self) -> int:
        options = self.call.engine.options
        return options.device_iterations * options.replication_factor

    def follow(self, trim: Trim, fixed: Collection[fx.Node] = ()) -> tuple[Assumed, bool]:
        """Refuse the call if its padding can reach what `trim` keeps.

        That is decided for all values of the inputs, but only for the call's own of those in
        `fixed`. Return what was assumed, and whether it all holds for calls with less padding too.
        """
        assumed: Assumed = {}
        steps = []
        with neutral_modes():
            for step in self._steps(fixed):
                run = step.new_run()
                outputs = run.outputs(self._extents())
                if branch := next(step.branches_on_padding(run, outputs), None):
                    line = origin_of(branch)
                    raise self.call.refusal(f"the padding can decide what is read at {line}.")
                assumed.setdefault(step.variant.trace.label, set()).update(run.assumptions())
                steps.append([(dirty, run, node) for dirty, node in step.dirty_leaves(outputs)])
        leaves = list(zip(*steps, strict=True))
        joined = [_joined([dirty for dirty, _, _ in parts]) for parts in leaves]
        kept = trim.apply(joined, self.call.actual)
        for path, dirty, parts in zip(self.result.structure.paths, kept, leaves, strict=True):
            if dirty.any():
                _, run, node = parts[0]
                where = origin_of(run.culprit(node)) if node else "a view of an argument"
                raise self.call.refusal(f"{path} can depend on the padding, through {where}.")
        return assumed, run.regular

    def assumed_before(self) -> Assumed:
        """Return what each call must test, for programs whose padding was followed in float."""
        assumed: Assumed = {}
        with neutral_modes():
            for step in self._steps():
                run, program = step.new_run(), step.program
                run.values([n for n in program.operations if name_of(n) in TAKING_POSITIONS])
                own = assumed.setdefault(step.variant.trace.label, set())
                own.update(each for each in run.notes.assumptions if each.is_broken)
                own.update(scores.masking for scores in masked_scores(program).values())
        return assumed

    def broken(self, assumed: Assumed) -> set[fx.Node]:
        """Test what was assumed. Return the nodes on whose values the broken assumptions depend."""
        if not any(assumed.values()):
            return set()
        broken = []
        with neutral_modes():
            for step in self._steps():
                own, run = assumed.get(step.variant.trace.label, ()), step.new_run()
                tests = [each for each in own if isinstance(each, Assumption)]
                maskings = [each for each in own if isinstance(each, Masking)]
                if untestable := [node for node, is_broken in tests if is_broken is None]:
                    return ancestors(untestable)
                needed = [*(t.node for t in tests), *(n for m in maskings for n in m.masks)]
                values, limits = run.values(needed), run.notes.limits
                broken += [node for node, test in tests if test and test(values[node], limits)]
                bound = self._largest_score(step.program) if maskings else 0.0
                broken += [n for m in maskings if not m.holds(values, bound) for n in m.masks]
        return ancestors(broken)

    def _steps(self, fixed: Collection[fx.Node] = ()) -> Iterator["_Iteration"]:
        """Yield each device iteration of each replica, on the variant that takes it."""
        count = 1 if self.general else self.step_count
        for number in range(count):
            first, *others = (_Iteration(self.call, v, number, count, fixed) for v in self.variants)
            yield next(filter(_Iteration.passes_checks, others), first)

    def _extents(self) -> Extents | None:
        if self.general is None:
            return None
        trace, call = self.general.trace, self.call
        tensors = [*weights_of(trace), *inputs_of(trace, call.call)]
        try:
            return Extents(trace.program, tensors, [*zip(call.actual, call.sizes, strict=True)])
        except (RuntimeError, IndexError):  # The model takes another path without the padding.
            return None

    def _largest_score(self, followed: Program) -> float:
        """Bound the masked scores of the followed program, by what the programs that ran gave."""

        def outline(program: Program) -> list[list[object]]:
            return [[op for op, _ in s.masking.steps] for s in masked_scores(program).values()]

        ran = [(run.variant.trace.program, run.outputs) for run in self.runs]
        if any(outline(program) != outline(followed) for program, _ in ran):
            return math.inf
        return max(largest_score(program, outputs) for program, outputs in ran)


class _Iteration:
    """Part `number` of the `count` parts into which batching splits a padded call, on a variant."""

    def __init__(
        self,
        call: BucketedCall,
        variant: Variant,
        number: int,
        count: int,
        fixed: Collection[fx.Node],
    ) -> None:
        self.call, self.variant, self.program = call, variant, variant.trace.program
        self._number, self._count, self._fixed = number, count, fixed
        sources = (*variant.trace.weights, *variant.trace.inputs)
        self._sources = dict(zip(self.program.placeholders, sources, strict=True))

    def new_run(self) -> MarkedRun:
        # Where two buckets are padded to one size, the smaller of their own sizes counts.
        pairs = sorted(zip(self.call.actual, self.call.sizes, strict=True), reverse=True)
        limits = {size: actual for actual, size in pairs if actual < size}
        return MarkedRun(self.program, self._placeholder, Notes(limits, exact=bool(self._fixed)))

    def _placeholder(self, node: fx.Node) -> Marked:
        """Return a weight or an input. One whose value is fixed loses the mark `FREE`."""
        marked = self._marked(self._sources[node])
        if marked.marks is not None and node in self._fixed:
            return Marked(marked.value, marked.marks & DIRTY)
        return marked

    def _marked(self, source: Outside | Tensor) -> Marked:
        if not isinstance(source, int):
            return Marked((source.obj if isinstance(source, Place) else source).detach())
        call, flat = self.call, self.call.call.flat
        if source not in call.tensors:
            return marked_input(number_tensor(flat.objects[source]), ())
        node = flat.structure.same.get(source, source)
        real = call.tensors[node]
        whole = marked_input(call.padded_tensors.get(node, real).detach(), real.shape)
        if self._count == 1 or node in unsplit(call.call):
            return whole
        parts = whole.value, whole.codes
        return Marked(*(part.tensor_split(self._count)[self._number] for part in parts))

    def passes_checks(self) -> bool:
        with contextlib.suppress(CheckFailed):
            self.program.interpret([self._placeholder(node).value for node in self._sources])
            return True
        return False

    def branches_on_padding(self, run: MarkedRun, outputs: Sequence[Marked]) -> Iterator[fx.Node]:
        """Yield where Python reads what padding can decide, other than whether a mask is full."""
        program = self.program
        masks = {node for node in program.inputs if is_mask(self._placeholder(node).value)}
        masks.update(program.weights)
        yield from (node for node in run.notes.decided_by_padding if not tests_a_mask(node, masks))
        for node in self.variant.trace.result.nodes:
            if type(node.meta) is Returned and outputs[node.meta.output].dirty:
                yield program.outputs[node.meta.output]

    def dirty_leaves(self, outputs: Sequence[Marked]) -> Iterator[tuple[Tensor, fx.Node | None]]:
        """Yield the dirty elements of each tensor in the result, and the output that it lies in."""
        trace, result = self.variant.trace, self.variant.trace.result
        for index in range(1, result.ends[1]):
            node, before = result.nodes[index], result.nodes[index - 1]
            if node.kind in DATA:
                leaf = trace.leaves[result.same.get(index, index)]
                output = None if leaf.output is None else self.program.outputs[leaf.output]
                yield self._dirty_elements(leaf, outputs), output
            elif node.kind is not kinds.REFERENCE or (before.kind is kinds.WEAK and before.size):
                continue  # The target of a weak reference adds no tensors to the result.
            elif isinstance(node.meta, Place):  # The model returns a container of its own.
                held = flatten_result(node.meta.obj, self.call.engine.options.namespace)
                yield from ((Marked(tensor).dirty, None) for tensor in held.tensors)
            elif isinstance(node.meta, int):  # It returns a container that it was given.
                inside = range(node.meta, self.variant.conditions.structure.ends[node.meta])
                yield from ((self._marked(i).dirty, None) for i in inside if i in self.call.tensors)

    def _dirty_elements(self, leaf: Leaf, outputs: Sequence[Marked]) -> Tensor:
        """Take the same views of the marks that a call takes of the values."""

        def with_numbers(argument: Any) -> Any:
            return outputs[argument.output].value.item() if type(argument) is Returned else argument

        if leaf.outside is None:
            assert leaf.output is not None
            marked = outputs[leaf.output]
        else:
            marked = self._marked(leaf.outside)
        # A view may read its tensor as another dtype, so the marks need that of the values.
        dirty = marked.dirty.to(marked.value.dtype).contiguous()
        if leaf.view is not None:
            # A tensor that is not padded may have any strides, which its marks do not share.
            dirty = leaf.view.of(dirty) if dirty.any() else dirty.new_zeros(leaf.view.shape)
        for op, args in leaf.viewings:
            dirty = op(dirty, *fx.node.map_aggregate(args, with_numbers))
        return dirty != 0


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(torch.atleast_1d(parts))
