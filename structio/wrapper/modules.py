"""The wrapper of a module is a module, so that it can be a part of another."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from structio.errors import Error
from structio.runtime.call_hooks import Hooks
from structio.runtime.pipeline import Pipeline
from structio.torch_private.dynamo import is_looking_up_attribute
from structio.wrapper.compiled_model import CompiledModel, P, R
from structio.wrapper.views import StoredPart, item_view

_ASSIGNING = torch.nn.Module.__setattr__.__code__


class CompiledModule(CompiledModel[P, R], torch.nn.Module):
    """The wrapper of a module. `nn.Module`'s methods, such as `state_dict`, act on the model."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        # `forward` is a second wrapper, without the hooks. It is no module, so that a user can
        # assign it to `model.forward`.
        forward: CompiledModel[P, R] = CompiledModel(pipeline)
        object.__setattr__(forward, "_hooks", Hooks())
        vars(self).update(forward=forward, __module__=self.model.__module__)
        if pipeline.subject.stored and "forward" in pipeline.parts.named:
            vars(self).update(forward=StoredPart(pipeline.parts, "forward"))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Give the model's class, by which libraries choose how to call and save a model."""
        # A module that is assigned something first asks whether that is a `Parameter`.
        asker = sys._getframe().f_back
        if asker and (caller := asker.f_back) and caller.f_code is _ASSIGNING:
            _refuse_as_method(self, caller)
        as_model = hasattr(self, "_pipeline") and not is_looking_up_attribute()
        return self.model.__class__ if as_model else type(self)

    def __getitem__(self, key: Any) -> Any:
        return item_view(self._pipeline.router, "", self.model, self.model[key])

    def __len__(self) -> int:
        return len(self.model)

    def __bool__(self) -> bool:
        return bool(self.model)


def _refuse_as_method(wrapper: object, assignment: FrameType) -> None:
    """Refuse `model.forward = wrapper`, since a submodule never takes the place of a method."""
    owner, name, value = map(assignment.f_locals.get, ("self", "name", "value"))
    if value is wrapper and callable(getattr(type(owner), str(name), None)):
        raise Error(
            f"Cannot assign this to {type(owner).__name__}.{name}: it is a module, so torch would "
            f"keep it as a submodule and go on calling the old {name}. Assign its .forward."
        )


def _forwarding(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(torch.nn.Module, name))
    def method(self: CompiledModule[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.model, name)(*args, **kwargs)
        return self if result is self.model else result

    return method


for _name, _member in vars(torch.nn.Module).items():
    if (
        inspect.isfunction(_member)
        and not _name.startswith("__")
        and _name not in (*vars(CompiledModel), "forward")
    ):
        setattr(CompiledModule, _name, _forwarding(_name))
