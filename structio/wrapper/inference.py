"""The entry points: wrap a model, or load a wrapper from a file."""

import inspect
import os
import types
from collections.abc import Callable, Iterable
from typing import Any, overload

import torch

from structio.errors import Error
from structio.options import Options
from structio.runtime.pipeline import Pipeline
from structio.runtime.subject import LiveModel, Subject
from structio.wrapper.compiled_model import CompiledModel, P, R
from structio.wrapper.functions import CompiledFunction, CompiledMethod, class_name_of
from structio.wrapper.modules import CompiledModule


@overload
def inferenceModel(
    model: torch.nn.Module, options: Options | None = None
) -> CompiledModule[..., Any]: ...
@overload
def inferenceModel(
    model: Callable[P, R], options: Options | None = None
) -> CompiledModel[P, R]: ...
def inferenceModel(
    model: Callable[..., Any], options: Options | None = None
) -> CompiledModel[..., Any]:
    """Wrap a module, or any callable, so that its calls are traced once and then run compiled.

    The wrapper of a module is itself a module.
    """
    if options is not None and not isinstance(options, Options):
        raise Error(f"The second argument must be a structio.Options, not {options!r}.")
    options = options.clone() if options else Options()
    if isinstance(model, CompiledModel):
        wrapper = _wrap_again(model._pipeline.subject, options)
        wrapper._hooks.update(model._hooks)
        return wrapper
    if inspect.isclass(model) and issubclass(model, torch.nn.Module):
        raise Error(f"inferenceModel takes an instance: write {model.__name__}(...).")
    if not callable(model) and not isinstance(model, classmethod):
        raise Error(f"inferenceModel takes a module or a callable, not a {type(model).__name__}.")
    pipeline = Pipeline(LiveModel(model, options), options)
    if isinstance(model, torch.nn.Module):
        return CompiledModule(pipeline)
    if isinstance(model, types.FunctionType) and class_name_of(model):
        return CompiledMethod(pipeline)
    if isinstance(model, types.FunctionType | staticmethod | classmethod):
        return CompiledFunction(pipeline)
    return CompiledModel(pipeline)


def _wrap_again(subject: Subject, options: Options) -> CompiledModel[..., Any]:
    if isinstance(subject, LiveModel):
        model: Callable[..., Any] = subject.model
        return inferenceModel(model, options)
    from structio.archive.loading import stored_pipeline

    return CompiledModule(stored_pipeline(subject, options))


def load(
    filename: str | os.PathLike[str],
    options: Options | Callable[[Options], object] | None = None,
    *,
    edit_opts_fn: Callable[[Options], object] | None = None,
    classes: Iterable[type] = (),
) -> CompiledModule[..., Any]:
    """Return what `save` wrote, as a module. The model's source is not needed, and no code is run.

    `options` chooses the executor. PopTorch's `edit_opts_fn`, which may also stand in its place,
    is a function that edits the saved options. `classes` supplies containers' classes that are
    not loaded under the names that they had.
    """
    from structio.archive.loading import load_pipeline

    return CompiledModule(load_pipeline(filename, options, edit_opts_fn, classes))
