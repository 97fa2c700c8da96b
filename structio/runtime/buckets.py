"""Serve calls of many sizes with a few executables: pad, run, and trim."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from structio import progress
from structio.errors import SignatureError
from structio.ops.hints import tracing
from structio.options import Int8
from structio.runtime.engine import Engine
from structio.runtime.padding import Resizable, pad, repeat, smallest_fit
from structio.runtime.rewriting import flatten_result
from structio.runtime.trimming import Sizes, Trim, learn_trim
from structio.trace.places import Place
from structio.trace.result import Trace
from structio.tree.flatten import Flat
from structio.tree.structure import Structure

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Trims = dict[str, list[Trim]]


class Buckets:
    def __init__(self, engine: Engine, run: Callable[..., Any]) -> None:
        self.engine, self.run = engine, run
        self.buckets = engine.options.buckets
        self.reset()
        engine.vetters.append(_vet)

    def reset(self) -> None:
        #: By bucket, how outputs are trimmed. Each was checked against eager on a real call.
        self.checked: Trims = dict(self.engine.subject.trims)
        #: The same from `warm_up`, whose made-up calls vouch only for a saved file.
        self.rehearsed: Trims = {}

    def _fit(self, args: Args, kwargs: Kwargs) -> tuple[Resizable, Sizes]:
        call = Resizable(self.engine.subject.bind(args, kwargs), self.buckets)
        return call, tuple(map(smallest_fit, self.buckets, call.actual))

    def padded(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        call, sizes = self._fit(args, kwargs)
        return call.resized(sizes, pad)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.active:
            return self.run(*args, **kwargs)
        return self._call(args, kwargs, self.checked)

    def _call(self, args: Args, kwargs: Kwargs, trims: Trims) -> Any:
        call, sizes = self._fit(args, kwargs)
        padded_args, padded_kwargs = call.resized(sizes, pad)
        result = self.run(*padded_args, **padded_kwargs)
        if call.actual == sizes:
            return result
        flat, known = flatten_result(result), trims.setdefault(call.key(sizes), [])
        trim = next((trim for trim in known if trim.covers(flat, call.actual, sizes)), None)
        if trim is None:
            precision = self.engine.options.precision
            tolerance = 0.25 if isinstance(precision, Int8) else 0.05 if precision else None
            trim = learn_trim(flat, self._eager(args, kwargs), call.actual, sizes, tolerance)
            known.append(trim)
        return flat.structure.unflatten(trim.apply(flat.tensors, call.actual))["output"]

    def _eager(self, args: Args, kwargs: Kwargs) -> Flat:
        """Return eager's result. A trace gives it without the model's effects happening again."""
        subject, why = self.engine.subject, "its padding has never been checked against eager"
        returned: list[Any] = []
        with self.engine.lock:
            subject.trace(subject.bind(args, kwargs), lambda: why, returned)
        return flatten_result(returned[-1])

    def warm_up(self, args: Args, kwargs: Kwargs) -> None:
        """Compile every bucket, on calls made by repeating or cutting an example."""
        example = Resizable(self.engine.subject.bind(args, kwargs), self.buckets)
        every = list(itertools.product(*(bucket.sizes for bucket in self.buckets)))
        for sizes in progress.steps(every, "warming up buckets"):
            # With padding and without, since a model may take another path when its mask is full.
            for actual in dict.fromkeys((self._inside(sizes), sizes)):
                self._call(*example.resized(actual, repeat), self.rehearsed)

    def _inside(self, sizes: Sizes) -> Sizes:
        """Choose sizes that a bucket pads, unlike each other so that outputs tell them apart."""
        chosen: list[int] = []
        for bucket, size in zip(self.buckets, sizes, strict=True):
            inside = range(size - 1, max((s for s in bucket.sizes if s < size), default=0), -1)
            chosen.append(next((s for s in inside if s not in chosen), max(inside, default=size)))
        return tuple(chosen)


def _vet(trace: Trace, arguments: Structure) -> None:
    stores_tensors = max(trace.leaves, default=0) >= trace.result.ends[1]
    edits_arguments = any(not isinstance(target, Place) for target, _ in trace.edits)
    if trace.program.writes or edits_arguments or stores_tensors:
        raise SignatureError(
            "Buckets cannot be used with a model that changes its arguments or stores tensors: "
            "the padding would end up in them."
        )
    if trace.generators:
        raise SignatureError(
            "Buckets cannot be used with a model that draws random numbers, since its padding "
            "cannot be checked. If that is dropout, call eval() on the model."
        )
