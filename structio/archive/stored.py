"""What stands in for the model once it has been loaded from a file."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from typing_extensions import Self

from structio.errors import Error, TraceError
from structio.runtime.pipeline.trimming import Trim
from structio.signature.binding import Call, Parameters
from structio.state.places import Place
from structio.torch_private.dispatch import default_device
from structio.trace.conditions import Conditions
from structio.trace.python.observer import SETTINGS as _ASKED
from structio.trace.result import Trace
from structio.tree.flatten import flatten

#: The options that decide what a call means, and so travel with the file.
SAVED_OPTIONS = (
    "device_iterations",
    "replication_factor",
    "output_mode",
    "output_return_period",
    "random_seed",
)
SETTINGS: dict[str, Callable[[], Any]] = {s.__name__: s for s in (*_ASKED, default_device)}


@dataclasses.dataclass(frozen=True)
class Rebinding:
    """An edit by which the model replaces some of its own tensors."""

    places: Sequence[Place]
    namespace: str

    def apply(self, target: object, values: Sequence[Any]) -> None:
        if self.places:
            tensors, _ = flatten(values, namespace=self.namespace)
            for place, tensor in zip(self.places, tensors, strict=True):
                place.obj = tensor


class StoredWeights:
    """The `model` of a loaded wrapper: its tensors, under their names in the original."""

    def __init__(self, places: Mapping[str, Place], training: bool) -> None:
        """`training` is whether it was saved in training mode, where that may have mattered."""
        self._places, self.training = places, training

    def eval(self) -> Self:
        if self.training:
            raise Error("This model was saved in training mode. Call eval() before saving it.")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A loaded model has no {name!r}: of the original it keeps only eval(), state_dict() "
            "and load_state_dict()."
        )

    def state_dict(self, keep_vars: bool = False) -> dict[str, torch.Tensor]:
        return {name: place.obj for name, place in self._places.items()}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor], strict: bool = True) -> None:
        own = self.state_dict()
        if state_dict and not own:
            raise Error("This file has no weights by name. If it is quantized, quantize again.")
        shared = [name for name in state_dict if name in own]
        problems = [f"{n} has another shape" for n in shared if state_dict[n].shape != own[n].shape]
        if strict:
            problems += [f"{name} is unexpected" for name in state_dict if name not in own]
            problems += [f"{name} is missing" for name in own if name not in state_dict]
        if problems:
            raise Error(f"Cannot load these weights: {'; '.join(problems)}.")
        for name in shared:
            own[name].copy_(state_dict[name].detach())


@dataclasses.dataclass(frozen=True)
class StoredModel:
    model: StoredWeights
    parameters: Parameters
    stored: Sequence[tuple[Conditions, Trace]]
    trims: Mapping[str, list[Trim]]
    namespace: str

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return self.parameters.bind(args, kwargs, self.sees_spelling(), self.namespace)

    def sees_spelling(self) -> bool:
        return any(conditions.spelling for conditions, _ in self.stored)

    def trace(self, call: Call, why: Callable[[], str], keep: list[Any] | None = None) -> NoReturn:
        raise TraceError(
            f"{self.parameters.name} was loaded from a file and cannot be traced, but this call "
            f"needs that, because {why()}.\nMake such a call on the original model, and save again."
        )

    def call(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            "was loaded from a file, and cannot be called inside another wrapped model"
        )

    def __reduce__(self) -> NoReturn:
        raise Error("A loaded model cannot be copied or pickled. Load its file again.")
