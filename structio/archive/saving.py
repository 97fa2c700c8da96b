"""Gather what a wrapper would need in another process, and write it to an archive."""

import dataclasses
import os

import torch

from structio.archive.container import suffix_of
from structio.archive.contents import StoredWeights, stored_place
from structio.archive.other_paths import other_paths
from structio.archive.writer import write
from structio.errors import ArchiveError
from structio.options import Int8, Options
from structio.runtime.call_hooks import refuse_hooks
from structio.runtime.engine import Engine
from structio.runtime.pipeline import Pipeline
from structio.runtime.subject import StoredModel
from structio.runtime.variant import Variant, neutral_modes
from structio.state.weights import Weights
from structio.trace.conditions import Conditions
from structio.trace.result import Trace

#: The endings of files that other programs would expect to read, with how to write such a file.
_OTHER_FORMATS = {
    **dict.fromkeys((".onnx", ".pt2", ".pte"), "structio.export(compiled, *args).save(path)"),
    **dict.fromkeys((".bin", ".ckpt", ".pkl", ".pt", ".pth"), "torch.save"),
    **dict.fromkeys(
        """.engine .gguf .h5 .keras .mlmodel .mlpackage .npy .npz .ort .pb .safetensors
        .tflite""".split(),
        "that format's own library",
    ),
}


def refuse_other_format(filename: str | os.PathLike[str]) -> None:
    ending = suffix_of(filename)
    if ending in _OTHER_FORMATS:
        raise ArchiveError(
            f"save() writes a structio archive, which is no {ending} file. Give it a name that "
            f"ends in .structio, or write a {ending} file with {_OTHER_FORMATS[ending]}."
        )


def refuse_hiding(model: object, filename: str | os.PathLike[str]) -> None:
    """Refuse a call of the wrapper's `save` that may be meant for a method of the model."""
    if callable(getattr(model, "save", None)) and suffix_of(filename) != ".structio":
        raise ArchiveError(
            f"{type(model).__name__} has a save() of its own. To call that, write "
            "compiled.model.save(...). To write an archive, give a name that ends in .structio."
        )


def save(pipeline: Pipeline, filename: str | os.PathLike[str]) -> None:
    refuse_other_format(filename)
    refuse_hooks(pipeline.hooks)
    with pipeline.engine.lock, neutral_modes():
        write(filename, _contents(pipeline))


def _contents(pipeline: Pipeline) -> StoredModel:
    options, engine, buckets = pipeline.options, pipeline.engine, pipeline.buckets
    model, named = engine.subject.model, {}
    if _is_quantized(options):
        options = dataclasses.replace(options, precision=None)
    elif hasattr(model, "state_dict"):
        named = model.state_dict(keep_vars=True)
    # While these are alive, programs that quantize the same weight share one int8 tensor.
    rounded: list[Weights] = []
    engines = pipeline.current_parts()
    own = _variants(engine, rounded)
    parts = {path: found for path in engines if (found := _variants(engines[path], rounded))}
    traces = [trace for variants in (own, *parts.values()) for _, trace in variants]
    if not traces:
        raise ArchiveError(
            f"Cannot save {engine.name}: each of its parts that was compiled has been replaced "
            "since. Call them again, then save."
        )
    # Only a model that draws random numbers or changes itself can have depended on its mode.
    mode_matters = any(trace.generators or trace.changes_model for trace in traces)
    places = {name: stored_place(x) for name, x in named.items() if isinstance(x, torch.Tensor)}
    training = mode_matters and bool(getattr(model, "training", False))
    buffers = model.named_buffers(remove_duplicate=False) if hasattr(model, "named_buffers") else ()
    weights = StoredWeights(places, training, list(parts), {name for name, _ in buffers})
    return StoredModel(
        weights,
        engine.subject.parameters,
        own,
        buckets.saved_trims() if buckets else {},
        options,
        {
            path: StoredModel(weights, engines[path].subject.parameters, variants, {}, options)
            for path, variants in parts.items()
        },
        buckets.saved_paths(_is_quantized(engine.options)) if buckets else None,
    )


def _is_quantized(options: Options) -> bool:
    return isinstance(options.precision, Int8) or options.precision == "int8"


def _variants(engine: Engine, rounded: list[Weights]) -> list[tuple[Conditions, Trace]]:
    quantized, called = _is_quantized(engine.options), _current_variants(engine)
    return [
        (variant.conditions, _in_int8(variant, engine, rounded) if quantized else variant.trace)
        for variant in (*called, *other_paths(engine, called))
    ]


def _current_variants(engine: Engine) -> list[Variant]:
    """Return the variants that fit the model as it is now: a file has only one state."""
    found = []
    for family in engine.cache.families:
        changes = {variant: variant.state_change() for variant in family.variants}
        current = [variant for variant, change in changes.items() if change is None]
        if changes and not current:
            raise ArchiveError(
                f"Cannot save {engine.name}: since it was traced, "
                f"{[*changes.values()][-1]}. Call it again with each signature, then save."
            )
        found += current
    return found


def _in_int8(variant: Variant, engine: Engine, rounded: list[Weights]) -> Trace:
    """Return a variant's trace with int8 weights, which take a quarter of the space."""
    trace, calibrated = variant.trace, isinstance(engine.options.precision, Int8)
    if calibrated and trace.program.dynamic:
        raise ArchiveError(
            f"Cannot save {engine.name}: Int8(samples) quantizes each shape by "
            "itself, and here sizes or numbers vary, by Options(dynamic=...) or with a tensor's "
            'values. Use precision="int8", which is saved for every size.'
        )
    rounded.append(Weights(variant.weight_tensors(), engine.cache.store))
    executable = variant.executable if variant.is_verified else None
    lowered = engine.builder.lower(trace.program, rounded[-1], executable)
    weights = lowered.select(trace.weights)
    return dataclasses.replace(trace, program=lowered.program, weights=weights)
