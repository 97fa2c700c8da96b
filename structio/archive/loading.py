"""Make a wrapper's pipeline from an archive, which holds no Python model."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator

import torch

from structio.archive.contents import SAVED_OPTIONS
from structio.archive.reader import read
from structio.dims import ANY, declared_sizes
from structio.errors import ArchiveError, DeviceError, Error
from structio.interrupts import is_interrupt
from structio.options import Int8, Options
from structio.program import spec_of
from structio.program.serial import is_custom, run_decoded
from structio.runtime.pipeline import Pipeline
from structio.runtime.subject import StoredModel, Subject
from structio.runtime.variant import neutral_modes, weights_of
from structio.signature.binding import Leeway
from structio.trace.conditions import Conditions
from structio.trace.result import Trace
from structio.tree import kinds
from structio.verify import rehearsal
from structio.verify.first_run import rounds_to_int8

EditOptions = Callable[[Options], object]
#: The options that a file's programs were traced for.
_FIXED = ("device_iterations", "replication_factor", "buckets", "namespace", "dynamic")


def load_pipeline(
    filename: str | os.PathLike[str],
    options: Options | EditOptions | None,
    edit_opts_fn: EditOptions | None,
    classes: Iterable[object],
) -> Pipeline:
    """Do the work of `structio.load`, which describes the arguments."""
    if isinstance(classes, type) or not isinstance(classes, Iterable):
        raise Error(f"load takes a list of classes, as classes=[...], not {classes!r}.")
    if options is not None and edit_opts_fn is not None:
        raise Error("load takes either options or edit_opts_fn, but was given both.")
    with neutral_modes():
        subject = read(filename, classes)
    with blaming_invalid_file(subject):
        return stored_pipeline(subject, edit_opts_fn or options)


@contextlib.contextmanager
def blaming_invalid_file(subject: Subject) -> Iterator[None]:
    """Turn an executor's refusal into an `ArchiveError`, if a loaded program proves invalid.

    This is for work that comes before the first call, which would have checked the program.
    """
    try:
        yield
    except DeviceError:
        if isinstance(subject, StoredModel):
            try:
                stored_pipeline(subject, None)  # The default executor compiles every valid program.
            except DeviceError as error:
                raise ArchiveError(f"This is not a valid archive. {error}") from error
            for part in (subject, *subject.parts.values()):
                for _, trace in part.stored:
                    _check_on_ones(trace)
        raise


def _check_on_ones(trace: Trace) -> None:
    """Check a program's operations as a first call would, as far as inputs of ones get."""
    program = trace.program
    if any(map(is_custom, program.operations)):  # It may have effects of its own.
        return
    try:
        with neutral_modes(), rehearsal(trace.generators):
            specs = map(spec_of, program.inputs)
            inputs = [torch.ones(s.example_shape, dtype=s.dtype, device=s.device) for s in specs]
            run_decoded(program, weights_of(trace), inputs)
    except Exception as error:
        if isinstance(error, ArchiveError) or is_interrupt(error):
            raise


def stored_pipeline(subject: StoredModel, options: Options | EditOptions | None) -> Pipeline:
    """Compile the programs of a loaded model."""
    merged = _merged(subject, options)
    return Pipeline(_for_any_call(subject) if merged.assume_constant else subject, merged)


def _for_any_call(subject: StoredModel) -> StoredModel:
    """Assume that a model ignores strides and spelling, where its file is too old to tell."""

    def loosened(conditions: Conditions, trace: Trace) -> tuple[Conditions, Trace]:
        if trace.any_strides is None:
            trace = dataclasses.replace(trace, any_strides=True, leeway=_any_spelling(conditions))
        return conditions, trace

    return dataclasses.replace(
        subject,
        stored=[loosened(*variant) for variant in subject.stored],
        paths=subject.paths and [loosened(*path) for path in subject.paths],
        parts={path: _for_any_call(part) for path, part in subject.parts.items()},
    )


def _any_spelling(conditions: Conditions) -> Leeway:
    """Allow all but passing a tensor or a number for which the model filled in its own default."""
    structure, most, keywords = conditions.structure, conditions.signature.positional, set()
    arguments = zip(structure.nodes[0].keys or (), structure.children(0), strict=True)
    for position, (name, top) in enumerate(arguments):
        spelling, nodes = conditions.spelling, structure.nodes[top : structure.ends[top]]
        is_default = spelling and position >= spelling.positional and name not in spelling.keywords
        is_fixed = all(n.kind in (kinds.CONSTANT, kinds.TUPLE) and n.meta is not ANY for n in nodes)
        if is_default and not is_fixed:
            most = min(most, position)
            keywords.add(name)
    return Leeway(0, most, frozenset(keywords), {}, frozenset())


def _merged(subject: StoredModel, given: Options | EditOptions | None) -> Options:
    """Return the options that the user gave, with the saved ones in place of the defaults."""
    saved = subject.options
    if given is None:
        return saved.clone()
    if isinstance(given, Options):
        options = given.clone()
    elif callable(given):
        options = saved.clone()
        given(options)
        options = options.clone()
    else:
        raise Error(f"load's second argument must be a structio.Options, not {given!r}.")
    if isinstance(options.precision, Int8):
        raise Error("Int8 needs the model to calibrate. Quantize before saving, not when loading.")
    is_rounded = any(rounds_to_int8(trace.program) for _, trace in subject.stored)
    if is_rounded and options.keep_float and options.keep_float != saved.keep_float:
        raise Error("This file's weights are in int8 already. Pass keep_float before saving.")
    if options.fallback:
        raise Error("A loaded model has no source to run eagerly, so it takes no fallback.")
    if not isinstance(options.dynamic, bool):
        options.dynamic = declared_sizes(options.dynamic)
    default, options.methods = Options(), saved.methods
    for name in (*SAVED_OPTIONS, "buckets", "precision", "keep_float", "namespace", "dynamic"):
        stored, wanted = getattr(saved, name), getattr(options, name)
        if wanted == getattr(default, name):
            setattr(options, name, stored)
        elif wanted != stored and name in _FIXED:
            raise Error(
                f"The file was compiled with {name}={stored!r}, which load() cannot change."
            )
    return options
