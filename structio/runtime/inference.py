"""The entry point: wrap a model."""

import inspect
from collections.abc import Callable
from typing import cast

import torch

from structio.errors import Error
from structio.options import Options
from structio.runtime.modules import CompiledModule
from structio.runtime.pipeline.stages import Pipeline
from structio.runtime.subject import LiveModel
from structio.runtime.wrapper import CompiledModel, P, R


def inferenceModel(model: Callable[P, R], options: Options | None = None) -> CompiledModel[P, R]:
    """Wrap a module, or any callable, so that its calls are traced once and then run compiled."""
    if options is not None and not isinstance(options, Options):
        raise Error(f"The second argument must be a structio.Options, not {options!r}.")
    options = options.clone() if options else Options()
    if isinstance(model, CompiledModel):
        subject = model._engine.subject
        if not isinstance(subject, LiveModel):
            from structio.runtime.loading import StoredModel, wrap_stored

            assert isinstance(subject, StoredModel)
            return cast("CompiledModel[P, R]", wrap_stored(subject, options))
        subject = LiveModel(subject.model, options)
    elif inspect.isclass(model) and issubclass(model, torch.nn.Module):
        raise Error(f"inferenceModel takes an instance: write {model.__name__}(...).")
    elif callable(model):
        subject = LiveModel(model, options)
    else:
        raise Error(f"inferenceModel takes a module or a callable, not a {type(model).__name__}.")
    cls = CompiledModule if isinstance(subject.model, torch.nn.Module) else CompiledModel
    return cls(Pipeline(subject, options))
