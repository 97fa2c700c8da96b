"""The wrapper of a module is a module, so that it can be a part of another."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from structio.runtime.twins import real
from structio.runtime.wrapper import CompiledModel, P, R


class CompiledModule(CompiledModel[P, R], torch.nn.Module):
    """It has no state of its own: `nn.Module`'s methods act on the model."""

    @property
    def forward(self) -> Callable[P, R]:  # type: ignore[override]
        """The wrapper as a plain callable, which can be assigned to `model.forward`."""
        plain: CompiledModel[P, R] = object.__new__(CompiledModel)
        for name in ("__call__", "_engine", "_pipeline"):
            object.__setattr__(plain, name, getattr(self, name))
        return plain

    def __getattribute__(self, name: str) -> Any:
        # Libraries choose how to call and save a model by its class.
        if name in ("__class__", "__module__") and hasattr(self, "_engine"):
            return getattr(self.model, name)
        return object.__getattribute__(self, name)

    def _member(self, name: str, value: Any) -> Any:
        parts, twins = self._pipeline.parts, self._pipeline.twins
        if name in parts.named or not inspect.ismethod(value):
            return twins.member(name, value, automatic=False)
        # A model may hand on the method of a submodule, as wrappers of models do.
        if value.__self__ is not self.model and not (parts.automatic or parts.named):
            return value
        method = getattr(twins.of("", self.model), name)

        @functools.wraps(method)
        def through_twin(*args: Any, **kwargs: Any) -> Any:
            result = real(method(*args, **kwargs))
            return self if result is self.model else result

        return through_twin

    def __getitem__(self, key: Any) -> Any:
        return self.model[key]

    def __len__(self) -> int:
        return len(self.model)

    def __bool__(self) -> bool:
        return bool(self.model)


def _forwarding(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(torch.nn.Module, name))
    def method(self: CompiledModule[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._chaining(getattr(self.model, name))(*args, **kwargs)

    return method


for _name, _member in vars(torch.nn.Module).items():
    if (
        inspect.isfunction(_member)
        and not _name.startswith("__")
        and _name not in ("compile", "forward")
    ):
        setattr(CompiledModule, _name, _forwarding(_name))
