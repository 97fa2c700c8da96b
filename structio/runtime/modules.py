"""The wrapper of a module is a module, so that it can be a part of another."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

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

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if inspect.ismethod(value) and value.__self__ is self.model:
            return value.__func__.__get__(_calling_through(self))
        return value

    def __getitem__(self, key: Any) -> Any:
        return self.model[key]

    def __len__(self) -> int:
        return len(self.model)

    def __bool__(self) -> bool:
        return bool(self.model)


class _Unannounced:
    """Keeps a subclass from the model's `__init_subclass__`, which may fill a registry."""

    def __init_subclass__(cls) -> None:
        pass


def _calling_through(wrapper: CompiledModule[Any, Any]) -> torch.nn.Module:
    """Return the model as its own methods should see it: `generate` must call the wrapper."""
    model = wrapper.model
    cache = vars(wrapper)
    if cache.get("class") is not type(model):

        @functools.wraps(type(model).forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(*args, **kwargs)

        members: dict[str, Any] = {
            "forward": forward,
            "__call__": forward,
            "__module__": type(model).__module__,
        }
        members |= {"__hash__": lambda _: hash(model), "__eq__": lambda _, other: model == other}
        bases = (_Unannounced, type(model))
        cls = types.new_class(type(model).__name__, bases, {}, lambda space: space.update(members))
        twin: Any = object.__new__(cls)
        object.__setattr__(twin, "__dict__", vars(model))
        cache.update({"class": type(model), "twin": twin})
    found: torch.nn.Module = cache["twin"]
    return found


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
