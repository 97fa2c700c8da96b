"""What saving and loading share: the saved options and settings, and a loaded model's weights."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from typing_extensions import Self

from structio.errors import Error
from structio.state.places import Place
from structio.torch_private.dispatch import default_device
from structio.torch_private.modules import FlatModule
from structio.trace.python.settings import SETTINGS as _ASKED
from structio.tree import kinds
from structio.tree.forms import Form

#: The options that decide what a call means, and so travel with the file.
SAVED_OPTIONS = (
    "device_iterations",
    "replication_factor",
    "output_mode",
    "output_return_period",
    "random_seed",
)
#: The settings of the process that a stored trace can depend on, by name.
SETTINGS: dict[str, Callable[[], object]] = {s.__name__: s for s in (*_ASKED, default_device)}


def stored_place(value: object, kind: kinds.Kind = kinds.TENSOR, name: str = "") -> Place:
    """Return a place for a value that no live model holds."""
    return Place(value, Form(type(value), kind), None, f"model.{name}" if name else "model")


class LoadedKeys(NamedTuple):
    """What `load_state_dict` returns, with the fields of torch's own result."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _TensorsAt(Mapping[str, torch.Tensor]):
    """The tensors that stand at some places now. A call of the model may replace them."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self._places = places

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._places[name].obj
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class StoredWeights(FlatModule):
    """The `model` of a loaded wrapper: its tensors, under their names in the original."""

    _all: Mapping[str, torch.Tensor]
    _parts: Sequence[str]

    def __init__(
        self,
        places: Mapping[str, Place],
        training: bool,
        parts: Sequence[str],
        buffers: Collection[str],
        others: Sequence[Place] = (),
    ) -> None:
        """`training` is whether it was saved in training mode, where that may have mattered.

        `buffers` names the places that are no parameters. `others` may hold tensors with no name.
        """
        super().__init__(
            _TensorsAt(places),
            _TensorsAt({name: place for name, place in places.items() if name not in buffers}),
            _TensorsAt({name: place for name, place in places.items() if name in buffers}),
        )
        unnamed = {f"tensor_{number}": place for number, place in enumerate(others)}
        vars(self).update(_all=_TensorsAt({**places, **unnamed}), _parts=parts, training=training)

    def _structio_parts(self) -> dict[str, object]:
        """Say what the trace of a model that holds the loaded one relies on."""
        return dict(self._all)

    def train(self, mode: bool = True) -> Self:
        if self.training and not mode:
            raise Error("This model was saved in training mode. Call eval() before saving it.")
        if mode and not self.training:
            raise Error("Cannot call train() on a loaded model, whose programs are for inference.")
        return self

    def refuse_conversion(self, name: str, converted: torch.Tensor) -> NoReturn:
        raise Error(
            f"Cannot convert {name} to {converted.dtype} on {converted.device} on a loaded model, "
            "whose programs are fixed. Convert the original model and save it again."
        )

    def register_forward_hook(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error("Register the hook on what load() returned, since no call passes its `model`.")

    register_forward_pre_hook = register_forward_hook

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A loaded model has no {name!r}: of the original it keeps only the state_dict(), "
            "and the methods and submodules that had run compiled when it "
            f"was saved ({', '.join(self._parts) or 'there were none'})."
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Error(
            f"Cannot change {name!r} on a loaded model, whose programs are fixed. Replace weights "
            "with load_state_dict(), or change the original model and save it again."
        )

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, torch.Tensor], strict: bool = True
    ) -> LoadedKeys:
        """Unlike torch's method, this changes nothing unless every weight fits."""
        own = self.state_dict()
        if state_dict and not own:
            raise Error("This file has no weights by name. If it is quantized, quantize again.")
        shared = [name for name in state_dict if name in own]
        keys = LoadedKeys(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )
        problems = [
            f"{name} is not a tensor of shape {list(own[name].shape)}"
            for name in shared
            if not torch.is_tensor(state_dict[name]) or state_dict[name].shape != own[name].shape
        ]
        if strict:
            problems += [f"{name} is unexpected" for name in keys.unexpected_keys]
            problems += [f"{name} is missing" for name in keys.missing_keys]
        if problems:
            raise Error(f"Cannot load these weights: {'; '.join(problems)}.")
        for name in shared:
            own[name].detach().copy_(state_dict[name].detach())
        return keys
