"""The private methods through which a module reaches the tensors of its children."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from typing_extensions import Self


class FlatModule(torch.nn.Module):
    """A module without children, whose tensors have names with dots and cannot be replaced."""

    _tensors: Mapping[str, torch.Tensor]

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        parameters: Mapping[str, torch.Tensor],
        buffers: Mapping[str, torch.Tensor],
    ) -> None:
        """`tensors` holds both of the others, in the order of the `state_dict`."""
        own = {"_tensors": tensors, "_parameters": parameters, "_buffers": buffers}
        vars(self).update(vars(torch.nn.Module()), **own)

    def refuse_conversion(self, name: str, converted: torch.Tensor) -> None:
        """Raise, since `to` or the like would replace the tensor of this name."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for name, tensor in self._tensors.items():
            if (converted := fn(tensor)) is not tensor:
                self.refuse_conversion(name, converted)
        return self

    def _save_to_state_dict(
        self, destination: MutableMapping[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update((prefix + name, tensor) for name, tensor in self._tensors.items())

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, metadata: Any, strict: bool, *lists: Any
    ) -> None:
        missing, unexpected, errors = lists
        # torch would report every name with a dot, for which it expects a child.
        load: Any = super()._load_from_state_dict
        load(state_dict, prefix, metadata, strict, missing, [], errors)
        given = (key for key in state_dict if key.startswith(prefix))
        unexpected += [key for key in given if key.removeprefix(prefix) not in self._tensors]
