"""Decide whether a padded call gives eager's answer, and remember what has been shown."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from structio.errors import SignatureError, TraceError
from structio.ops.hints import as_if_tracing
from structio.program import CheckFailed
from structio.runtime.engine import Engine
from structio.runtime.pipeline.influence.marks import Guard
from structio.runtime.pipeline.padded import Padded, Reach
from structio.runtime.pipeline.padding import Resizable, repeat, smallest_fit
from structio.runtime.pipeline.probes import PROBES, redrawn, size_in_arithmetic
from structio.runtime.pipeline.rewriting import flatten_result, with_tensors
from structio.runtime.pipeline.trimming import Sizes, Trim, compare, learn_trim, refusal
from structio.runtime.variant import Variant
from structio.state.weights import Weights
from structio.trace.result import Trace
from structio.tree.flatten import Flat

_UNCHECKED = "its padding has never been checked against eager"


@dataclasses.dataclass
class _Record:
    """What has been shown of the variants that serve a call."""

    trims: list[Trim]
    #: The weights for which the rest holds.
    weights: Sequence[torch.Tensor] = ()
    watch: Weights | None = None
    #: For each trim whose padding has been followed, what that took for granted.
    guards: dict[Trim, dict[str, list[Guard]]] = dataclasses.field(default_factory=dict)
    #: The pairs of a bucket and a size that have been compared with eager.
    sizes: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    #: The choices of padded buckets for which the program's numbers have been compared.
    compared: set[tuple[bool, ...]] = dataclasses.field(default_factory=set)
    #: Cleared if a size fails that others spoke for. A file cannot try each size.
    saveable: bool = True

    def follow(self, weights: list[torch.Tensor]) -> None:
        """Forget what was shown for other weights. An executor need not notice such a change."""
        same = len(weights) == len(self.weights) and all(map(operator.is_, weights, self.weights))
        if not same or self.watch is None or self.watch.changed():
            self.guards, self.sizes = {}, set()
            watch = Weights(weights)
            for index in range(len(weights)):
                watch.borrow(index)
            self.weights, self.watch = weights, watch


class Voucher:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.subject = engine, engine.subject
        self.steps = engine.options.device_iterations * engine.options.replication_factor
        self.namespace = engine.options.namespace
        self._records = {key: _Record([*trims]) for key, trims in self.subject.trims.items()}

    def trims(self) -> dict[str, list[Trim]]:
        """Return what a saved file may rely on, by the labels of the variants."""
        return {key: r.trims for key, r in self._records.items() if r.saveable}

    def trim(self, call: Resizable, sizes: Sizes, variants: list[Variant], result: Flat) -> Trim:
        """Return how to cut `result` back to eager's, or refuse the call."""
        key = " ".join(sorted({variant.trace.label for variant in variants}))
        record = self._records.get(key) or self._records.setdefault(key, _Record([]))
        padded = Padded(call, sizes, variants, self.steps, self.namespace)
        record.follow([w for v in sorted(padded.variants, key=id) for w in v.weight_tensors()])
        # A dynamic variant serves every bucket, and a trim only the one that it was learned in.
        buckets = self.engine.options.buckets
        covering = [t for t in record.trims if t.covers(call.actual)]
        covering = [t for t in covering if tuple(map(smallest_fit, buckets, t.actual)) == sizes]
        trim = next((trim for trim in covering if trim in record.guards), None)
        try:
            if trim is None and covering and self.subject.stored:
                trim = covering[0]
                record.guards[trim] = self._follow_stored(padded, result, trim)
            elif trim is None:
                trim = self._examine(padded, result, record)
            guards = record.guards.get(trim, {})
            fixed = padded.breaches(guards)
            if not (fixed or self.subject.stored or record.sizes >= {*enumerate(call.actual)}):
                if not self._probe(padded, trim, guards, PROBES[0]):
                    self._compare(padded, result)
                record.sizes.update(enumerate(call.actual))
        except SignatureError:
            record.saveable &= not covering
            raise
        if fixed:
            _judge(padded, padded.reach(fixed), result, trim)
        return trim

    def _follow_stored(self, padded: Padded, result: Flat, trim: Trim) -> dict[str, list[Guard]]:
        """A loaded model has no eager, but has its programs, and may have other weights."""
        tensors = (tensor for v in padded.variants for tensor in v.weight_tensors())
        if any(tensor.dtype is torch.int8 for tensor in tensors):
            return {}  # Its float program was followed before saving, and its weights are final.
        return _judge(padded, padded.reach(), result, trim).guards

    def _examine(self, padded: Padded, result: Flat, record: _Record) -> Trim:
        call, sizes = padded.call, padded.sizes
        trim = self._compare(padded, result)
        guards = _judge(padded, padded.reach(), result, trim).guards
        which = tuple(actual < size for actual, size in zip(call.actual, sizes, strict=True))
        if which not in record.compared:
            self._compare_numbers(padded)
            record.compared.add(which)
        for probe in PROBES:
            self._probe(padded, trim, guards, probe)
        for nearby in _neighbours(call.actual, sizes):
            if trim.covers(nearby) and all(call.actual):
                other = self._like(padded, *call.resized(nearby, repeat))
                self._probe(other, trim, guards, PROBES[0])
        record.guards[trim] = guards
        record.sizes.update(enumerate(call.actual))
        if trim not in record.trims:
            record.trims.append(trim)
        return trim

    def _compare(self, padded: Padded, result: Flat) -> Trim:
        """Hold the caller's own values against eager. The executor may only round coarsely."""
        expected = self._eager(padded.call, padded.variants)
        try:
            return learn_trim(result, expected, padded.call.actual, padded.sizes)
        except SignatureError:
            with contextlib.suppress(CheckFailed):
                exact = padded.result()
                if [t.shape for t in exact] == [t.shape for t in result.tensors]:
                    result = result._replace(tensors=exact)
            return learn_trim(result, expected, padded.call.actual, padded.sizes)

    def _compare_numbers(self, padded: Padded) -> None:
        try:
            unpadded = self.trace(padded.call, [])
        except TraceError:  # Eager takes a path at this size that cannot be traced.
            return
        for variant in padded.variants:
            if line := size_in_arithmetic(variant.trace.program, unpadded.program):
                difference = f"at {line}, it computes with a number that follows from the size."
                raise refusal(padded.call.actual, padded.sizes, difference)

    def _like(self, padded: Padded, args: Any, kwargs: Any) -> Padded:
        call = Resizable(self.subject.bind(args, kwargs), self.engine.options.buckets)
        return Padded(call, padded.sizes, padded.variants, self.steps, self.namespace)

    def _probe(self, padded: Padded, trim: Trim, guards: Any, probe: tuple[str, str]) -> bool:
        """Compare with eager on other values. Return False if they are no call of this kind."""
        try:
            tensors = redrawn(padded.call, *probe)
            other = self._like(padded, *with_tensors(padded.call.call, tensors))
            ours = other.result()
            if other.breaches(guards):
                return False
            expected = self._eager(other.call, other.variants)
        except Exception:  # They take another path, or the model refuses them.
            return False
        actual = other.call.actual
        if difference := compare(trim.apply(ours, actual), expected, loosely=True):
            raise refusal(actual, other.sizes, f"for other values than this call's, {difference}")
        return True

    def trace(self, call: Resizable, returned: list[Any]) -> Trace:
        """Run eager on the unpadded call by a trace, which undoes the model's effects."""
        args, kwargs = with_tensors(call.call, {})
        with self.engine.lock, as_if_tracing():
            return self.subject.trace(self.subject.bind(args, kwargs), lambda: _UNCHECKED, returned)

    def _eager(self, call: Resizable, variants: list[Variant]) -> Flat:
        returned: list[Any] = []
        if self.subject.stored or any(variant.trace.edits for variant in variants):
            self.trace(call, returned)
        else:
            args, kwargs = with_tensors(call.call, {})
            with self.engine.lock, as_if_tracing():
                returned.append(self.subject.call(*args, **kwargs))
        return flatten_result(returned[-1], self.namespace)


def _judge(padded: Padded, reach: Reach, result: Flat, trim: Trim) -> Reach:
    actual, sizes = padded.call.actual, padded.sizes
    if reach.branch:
        raise refusal(actual, sizes, f"the padding can decide what is read at {reach.branch}.")
    kept = zip(result.structure.paths, trim.apply(reach.dirty, actual), strict=True)
    for position, (path, dirty) in enumerate(kept):
        if dirty.any():
            where = reach.blame(position)
            raise refusal(actual, sizes, f"{path} can depend on the padding, through {where}.")
    return reach


def _neighbours(actual: Sizes, sizes: Sizes) -> Iterator[Sizes]:
    """Yield the next sizes up and the last ones that are padded, for which a check also speaks."""
    pairs = list(zip(actual, sizes, strict=True))
    nearby = tuple(max(n, min(n + 1, size - 1)) for n, size in pairs)
    last = tuple(max(n, size - 1) for n, size in pairs)
    yield from (other for other in dict.fromkeys((nearby, last)) if other != actual)
