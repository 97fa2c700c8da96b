"""Trace the paths that no call has taken yet, since a loaded model cannot."""

import dataclasses
from collections.abc import Iterator, Sequence

from structio.archive.contents import StoredWeights
from structio.archive.writer import encoded
from structio.paths.search import PathSearch
from structio.paths.traced import TracedPath
from structio.runtime.engine import Engine
from structio.runtime.subject import StoredModel
from structio.runtime.variant import Variant, weights_of
from structio.signature.binding import Call
from structio.signature.template import CallTemplate
from structio.trace.conditions import Conditions
from structio.trace.result import Trace


def other_paths(engine: Engine, variants: Sequence[Variant]) -> Iterator[Variant]:
    """Yield a variant for each further path that other sizes and masks lead to.

    They are for a file alone: the engine does not keep them.
    """
    options = engine.options
    # Buckets keep paths of their own, and batching vets each trace against the step's call.
    if options.buckets or options.device_iterations * options.replication_factor > 1:
        return
    for family in engine.cache.families:
        groups: list[dict[Variant, CallTemplate]] = []
        for variant in family.variants if not family.run_split else ():
            if variant in variants and variant.template and not variant.conditions.autocast:
                alike = (g for g in groups if _are_alike(next(iter(g)), variant))
                if (group := next(alike, None)) is None:
                    groups.append(group := {})
                group[variant] = variant.template
        for group in groups:
            yield from _search(engine, group, engine.dynamic or family.varying)


def _are_alike(first: Variant, other: Variant) -> bool:
    """Whether a loaded model would send the calls of one variant to the other too."""
    saved = dataclasses.replace(first.conditions, inference_mode=None)
    free = saved.structure.leaves if first.trace.any_strides else ()
    return saved.differ(other.conditions, first.trace.leeway, free) is None


def _search(engine: Engine, known: dict[Variant, CallTemplate], varying: bool) -> Iterator[Variant]:
    subject = engine.subject

    def trace(call: Call) -> Trace:
        found = subject.trace(call, lambda: "it is being saved", varying=varying)
        found.outputs.clear()
        return found

    def conditions(path: TracedPath) -> Conditions:
        return Conditions.of(path.call, subject.sees_spelling())

    def vet(path: TracedPath) -> None:
        stored = [(conditions(path), path.trace)]
        weights = StoredWeights({}, False, [], ())
        encoded(StoredModel(weights, subject.parameters, stored, {}, engine.options))
        engine.builder.require_calibration(path.trace.program, weights_of(path.trace))

    search = PathSearch(engine, next(iter(known.values())), trace, vet)
    for variant, template in known.items():
        search.add(variant.trace, template)
    search.explore()
    return (Variant(conditions(path), path.trace) for path in search.added)
