"""Decide whether a padded call gives eager's answer, and remember what has been shown.

That takes three arguments, none of which implies another:

1. The model's Python does the same with the padding and without (`paths.py`, `equivalence.py`).
2. The padding reaches no element that is kept (`influence/`).
3. The trimmed result equals eager's, for the caller's values and for random ones. This shows how
   to trim. It also finds what uses a size but no padding, if `influence/` has no rule for it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from structio.dims import ANY
from structio.errors import ArchiveError, Error, SignatureError, TraceError
from structio.interrupts import interruptible, is_interrupt
from structio.ops.hints import as_if_tracing
from structio.runtime.batching import Batching
from structio.runtime.buckets.equivalence import Difference, difference
from structio.runtime.buckets.influence.padded_call import Assumed, PaddedCall
from structio.runtime.buckets.padding import BucketedCall, pad, repeat, smallest_fit
from structio.runtime.buckets.paths import Path, Paths
from structio.runtime.buckets.trimming import Sizes, Trim, structure_difference, tensor_difference
from structio.runtime.engine import Engine
from structio.runtime.entry import Ran
from structio.runtime.subject import Args, Kwargs, LiveModel
from structio.runtime.variant import Variant, weights_of
from structio.signature.binding import Call
from structio.state.weights import WeightWatch
from structio.tree.flatten import Flat, flatten_result

_UNCHECKED = "its padding has never been checked against eager"
_MAX_COMPARISONS = 1 << 14


class _PathComparison(NamedTuple):
    """How the path that Python takes on a call relates to the one that it takes once padded."""

    difference: Difference | None = None
    #: The call's path and the padded call's, if they could be traced.
    paths: tuple[Path, ...] = ()
    #: The variant of the padded call's path, if the two are alike and it fixes no padded size.
    general: Variant | None = None


@dataclasses.dataclass
class _Findings:
    """What has been shown of the variants that serve a call."""

    #: The trims that a saved file gets.
    trims: list[Trim]
    #: False once a call has been refused that one of `trims` covers, as a file would not know to.
    saveable: bool = True
    #: The weights for which all that follows holds.
    watch: WeightWatch | None = None
    has_int8_weights: bool = False
    #: For the variants through which padding was followed, each trim with what it assumes.
    followed: dict[str, dict[Trim, Assumed]] = dataclasses.field(default_factory=dict)
    #: By a call's path, and all else of the call on which a comparison depends.
    comparisons: dict[Hashable, _PathComparison] = dataclasses.field(default_factory=dict)

    def use_weights(self, weights: list[torch.Tensor]) -> None:
        """Forget what was shown for other weights."""
        if self.watch is None or not self.watch.holds_for(weights):
            self.followed, self.comparisons = {}, {}
            self.has_int8_weights = any(weight.dtype is torch.int8 for weight in weights)
            self.watch = WeightWatch(weights)


class PaddingCheck:
    """Checks the padded calls of one wrapper."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._options, self._subject = engine, engine.options, engine.subject
        #: Whether the model comes from a file, so that there is no eager to compare with.
        self._loaded = not isinstance(self._subject, LiveModel)
        trims = {} if isinstance(self._subject, LiveModel) else self._subject.trims
        self._findings = {labels: _Findings(list(each)) for labels, each in trims.items()}
        self.paths = Paths(engine)

    def trims(self) -> dict[str, list[Trim]]:
        """Return what a saved file may rely on, by the labels of the variants."""
        return {labels: found.trims for labels, found in self._findings.items() if found.saveable}

    def trim(self, call: BucketedCall, runs: list[Ran], result: Flat) -> Trim:
        """Return how to cut `result` back to eager's, or refuse the call."""
        served = sorted({run.variant for run in runs}, key=id)
        key = _labels(served)
        findings = self._findings.get(key) or self._findings.setdefault(key, _Findings([]))
        findings.use_weights([weight for each in served for weight in weights_of(each.trace)])
        comparison = self._compare_paths(call, findings)
        # The paths of a file in int8 lack most of their weights, so they cannot be followed.
        is_int8_file = self._loaded and findings.has_int8_weights
        padded = PaddedCall(call, runs, result, None if is_int8_file else comparison.general)
        followed = findings.followed.setdefault(_labels(padded.variants), {})
        trim = _settled(self._covering(list(followed), call), call.actual)
        if trim is None:
            if self._loaded:
                trim, assumed = self._follow_loaded(padded, findings)
            else:
                trim, assumed = self._examine(padded, findings, comparison)
            followed[trim] = assumed
        elif comparison.difference and not self._loaded:
            self._compare_with_eager(padded)
        if found := comparison.difference:
            # Where the paths differ, comparing each result with eager's is all that can be done.
            traces = (each.trace for each in (*served, *(p.variant for p in comparison.paths)))
            effects = any(t.edits or t.program.writes or t.generators for t in traces)
            if found.uses_size or effects or self._loaded:
                raise call.refusal(str(found))
        if fixed := padded.broken(followed[trim]):
            padded.follow(trim, fixed)
        return trim

    def _covering(self, trims: Sequence[Trim], call: BucketedCall) -> list[Trim]:
        """A dynamic variant serves every bucket, and a trim only the one that it was learned in."""
        buckets = self._options.buckets
        covering = (trim for trim in trims if trim.covers(call.actual))
        return [t for t in covering if tuple(map(smallest_fit, buckets, t.actual)) == call.sizes]

    def _compare_paths(self, bucketed: BucketedCall, findings: _Findings) -> _PathComparison:
        paths = self.paths
        if paths.unrecorded:
            return _PathComparison()
        call = bucketed.varying(bucketed.actual)
        sizes = tuple(tensor.shape for tensor in call.flat.tensors), _varying_numbers(call)
        masks = _uniform_masks(call, paths.tested)
        compared = (path for path in paths.known if (path, sizes, masks) in findings.comparisons)
        for path in itertools.chain(paths.candidates(call, compared), [None]):
            if known := findings.comparisons.get((path, sizes, masks)):
                return known
        whole = bucketed.varying(bucketed.sizes)
        try:
            # The padded call goes first, since a trace at size 1 shows less of how sizes relate.
            padded_path, path = paths.find(whole), paths.find(call)
        except TraceError as error:
            if self._loaded:
                raise
            path, comparison = None, _PathComparison(Difference(f"what cannot be traced ({error})"))
        else:
            masks = _uniform_masks(call, paths.tested)
            found = difference((path, call), (padded_path, whole), dict(masks))
            general = found is None and (path is padded_path or padded_path.takes_sizes_of(call))
            variant = padded_path.variant if general else None
            comparison = _PathComparison(found, (path, padded_path), variant)
        if len(findings.comparisons) > _MAX_COMPARISONS:
            findings.comparisons = {}
        findings.comparisons[path, sizes, masks] = comparison
        return comparison

    @interruptible
    def _follow_loaded(self, padded: PaddedCall, findings: _Findings) -> tuple[Trim, Assumed]:
        """Take the trim from the file, but follow the padding again, since weights may be new."""
        actual, trims = padded.call.actual, self._covering(findings.trims, padded.call)
        trim = _settled(trims, actual) if findings.has_int8_weights else next(iter(trims), None)
        if trim is None:
            # A loaded model cannot be traced, so this raises the error that explains the miss.
            self.run_in_trace(*padded.call.call.with_tensors({}))
        assert trim is not None
        if findings.has_int8_weights:  # These are final, and were followed in float before saving.
            return trim, padded.assumed_before()
        try:
            assumed, regular = padded.follow(trim)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, Error) or is_interrupt(error):
                raise
            raise ArchiveError(
                f"This is not a valid archive: a path fails where its variant runs. {error}"
            ) from error
        return trim._replace(actual=actual, regular=regular or self.paths.unrecorded), assumed

    @interruptible
    def _examine(
        self, padded: PaddedCall, findings: _Findings, comparison: _PathComparison
    ) -> tuple[Trim, Assumed]:
        """Check a call of a live model that no earlier call covers."""
        try:
            trim = self._compare_with_eager(padded)
            assumed, regular = padded.follow(trim)
            if comparison.paths and not comparison.paths[0].probed:
                self._compare_on_random_values(padded, trim, assumed, comparison.paths)
                comparison.paths[0].probed = True
        except SignatureError:
            if not comparison.difference and self._covering(findings.trims, padded.call):
                findings.saveable = False
            raise
        trim = trim._replace(regular=regular)
        if trim not in findings.trims:
            findings.trims.append(trim)
            if comparison.general:
                self._trace_nearby_paths(padded.call)
        return trim, assumed

    def _trace_nearby_paths(self, call: BucketedCall) -> None:
        """Trace the usual other paths of the calls that a trim covers, which a file cannot do."""
        pairs = zip(call.actual, call.sizes, strict=True)
        corners = itertools.product(*({n, min(max(n, 2), size), size} for n, size in pairs))
        for sizes, full in itertools.product({*corners} - {call.sizes}, (True, False)):
            with contextlib.suppress(Exception):  # The model may refuse such a call.
                resized = call.replace(call.resized_tensors(sizes, repeat))
                other = resized.with_masks(self.paths.tested, full).varying(sizes)
                if not any(self.paths.candidates(other, self.paths.known)):
                    self.paths.find(other)

    def _compare_with_eager(self, padded: PaddedCall) -> Trim:
        """Return the trim that turns the padded result into eager's, or refuse the call."""
        call, result = padded.call, padded.result
        expected = self._eager(padded, call.actual)
        trim = Trim.between(result, expected, call.actual, call.sizes)

        def compare(ours: Flat) -> str | None:
            found = structure_difference(ours, expected)
            return found or tensor_difference(trim.apply(ours.tensors, call.actual), expected)

        if problem := compare(result):
            # An executor may round coarsely, which is not the fault of the padding.
            exact = self._eager(padded, call.sizes)
            if [t.shape for t in exact.tensors] == [t.shape for t in result.tensors]:
                problem = compare(exact)
        if problem:
            raise call.refusal(problem)
        return trim

    def _compare_on_random_values(
        self, padded: PaddedCall, trim: Trim, assumed: Assumed, paths: Sequence[Path]
    ) -> None:
        """Compare eager with and without padding. Equal values would hide a misplaced one."""
        actual, sizes = padded.call.actual, padded.call.sizes
        try:
            other = padded._replace(call=padded.call.with_random_values(self.paths.tested))
            calls = map(other.call.varying, (actual, sizes))
            if not all(map(Path.takes, paths, calls)) or other.broken(assumed):
                return
            ours, expected = self._eager(other, sizes), self._eager(other, actual)
        except Exception:  # The model refuses these values.
            return
        if found := tensor_difference(trim.apply(ours.tensors, actual), expected, loosely=True):
            raise padded.call.refusal(f"for other values than this call's, {found}")

    def _eager(self, padded: PaddedCall, sizes: Sizes) -> Flat:
        """Run the model on a call that is padded to `sizes`, with no effects on it."""

        def run(args: Args, kwargs: Kwargs) -> object:
            if any(variant.trace.edits for variant in padded.variants):
                return self.run_in_trace(args, kwargs)
            return self._subject.call(*args, **kwargs)

        is_padded = sizes != padded.call.actual
        tensors = padded.call.resized_tensors(sizes, pad) if is_padded else {}
        # The padded call is split as the wrapper splits it, which shows if the model mixes rows.
        is_split = is_padded and padded.step_count > 1
        answer = Batching(self._subject, self._options, run).answer if is_split else run
        with self._engine.lock, as_if_tracing():
            returned = answer(*padded.call.call.with_tensors(tensors))
        return flatten_result(returned, self._options.namespace)

    def run_in_trace(self, args: Args, kwargs: Kwargs) -> object:
        """Return what the model gives in a trace, which undoes its effects."""
        returned: list[object] = []
        with self._engine.lock, as_if_tracing():
            self._subject.trace(self._subject.bind(args, kwargs), lambda: _UNCHECKED, returned)
        return returned[-1]


def _labels(variants: Iterable[Variant]) -> str:
    return " ".join(sorted({variant.trace.label for variant in variants}))


def _settled(covering: Iterable[Trim], actual: Sizes) -> Trim | None:
    """Return a trim for which the padding need not be followed again at these sizes."""
    return next((trim for trim in covering if trim.regular or trim.actual == actual), None)


def _varying_numbers(call: Call) -> tuple[object, ...]:
    pairs = zip(call.flat.structure.nodes, call.flat.objects, strict=False)
    return tuple(value for node, value in pairs if node.meta is ANY)


def _uniform_masks(call: Call, nodes: frozenset[int]) -> tuple[tuple[int, int], ...]:
    """List those of these arguments that are 0 throughout or 1 throughout, with that value."""
    tensors = zip(call.flat.structure.leaves, call.flat.tensors, strict=True)
    chosen = ((node, tensor) for node, tensor in tensors if node in nodes)
    return tuple((node, n) for node, tensor in chosen for n in (0, 1) if (tensor == n).all())
