"""Gather what a wrapper would need in another process, and write it to an archive."""

import dataclasses
import os
from typing import Any

import torch

from structio.archive.contents import Saved, tensor_place
from structio.archive.saving import write
from structio.errors import ArchiveError
from structio.options import Int8
from structio.runtime.engine import Engine
from structio.runtime.pipeline.stages import Pipeline
from structio.runtime.variant import Variant, neutral_modes
from structio.state.weights import Weights
from structio.trace.result import Trace


def save(pipeline: Pipeline, filename: str | os.PathLike[str]) -> None:
    with pipeline.engine.lock, neutral_modes():
        write(filename, _contents(pipeline))


def _contents(pipeline: Pipeline) -> Saved:
    options, subject, buckets = pipeline.options, pipeline.engine.subject, pipeline.buckets
    model, variants = subject.model, _current_variants(pipeline.engine)
    named: dict[str, Any] = {}
    if quantized := isinstance(options.precision, Int8) or options.precision == "int8":
        options = dataclasses.replace(options, precision=None)
    elif hasattr(model, "state_dict"):
        named = model.state_dict(keep_vars=True)
    trims = buckets.voucher.trims() if buckets else {}
    unsteady = any(v.trace.generators or v.trace.changes_model for v in variants)
    return Saved(
        parameters=subject.parameters,
        options=options,
        variants=[
            (v.conditions, _in_int8(v, pipeline.engine) if quantized else v.trace) for v in variants
        ],
        trims=trims,
        weights={name: tensor_place(t) for name, t in named.items() if isinstance(t, torch.Tensor)},
        in_training=unsteady and bool(getattr(model, "training", False)),
    )


def _current_variants(engine: Engine) -> list[Variant]:
    """Return the variants that fit the model as it is now: a file has only one state."""
    found = []
    for family in engine.cache.families:
        changes = {variant: variant.state_change() for variant in family.variants}
        current = [variant for variant, change in changes.items() if change is None]
        if changes and not current:
            raise ArchiveError(
                f"Cannot save {engine.subject.parameters.name}: since it was traced, "
                f"{[*changes.values()][-1]}. Call it again with each signature, then save."
            )
        found += current
    return found


def _in_int8(variant: Variant, engine: Engine) -> Trace:
    from structio.runtime.quantized import Rounding

    trace, calibrated = variant.trace, isinstance(engine.options.precision, Int8)
    source: Any = variant.executable if calibrated else Rounding(trace.program)
    program, parts = source.lowered(Weights(variant.weight_tensors(), engine.cache.store))
    weights = [trace.weights[part] if isinstance(part, int) else part for part in parts]
    return dataclasses.replace(trace, program=program, weights=weights)
