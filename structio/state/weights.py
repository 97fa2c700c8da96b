"""Weights as executors see them, and the values derived from them."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from structio.state.watching import LOCK, Mark, Survey, Watch, mark
from structio.torch_private.storage import address, is_copy_on_write

T = TypeVar("T")


class _Place:
    """The memory that a tensor uses. Assigning to `.data` gives it another."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.storage = tensor.untyped_storage()
        self.window = self._window()
        self.address = address(tensor)

    def _window(self) -> tuple[object, ...]:
        tensor = self.tensor
        return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    def holds(self) -> bool:
        return self.tensor.untyped_storage() is self.storage and self._window() == self.window


@dataclass(frozen=True, eq=False)
class _Derived:
    places: list[_Place]
    marks: list[Mark]
    value: Any

    def holds(self, survey: Survey) -> bool:
        return all(p.holds() for p in self.places) and all(m.holds(survey) for m in self.marks)


class WeightStore:
    """What one wrapper's executables derived from weights. It lives while one of them uses it."""

    def __init__(self) -> None:
        self.derived: weakref.WeakValueDictionary[Hashable, _Derived] = (
            weakref.WeakValueDictionary()
        )


class Weights:
    """A program's weights, in the order of `Program.weights`.

    Whatever is read by index, by iteration or through `derive` is watched: when its values
    change, by any route, the executable is bound again before it next runs. Such a read gives a
    copy, which takes no memory until one side is written or asked for a pointer.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], store: WeightStore | None = None) -> None:
        self._tensors = tensors
        self._store = store or WeightStore()
        self._survey = Survey()
        self._live: dict[int, _Place] = {}
        self._derived: dict[Hashable, _Derived] = {}
        self._watches: dict[int, Watch] = {}
        #: While these stand, nothing has changed: the tensors in use, their addresses, those that
        #: are copy-on-write, and `Watch.armings`.
        self._quick: tuple[list[torch.Tensor], list[int], list[torch.Tensor], int] = [], [], [], -1

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.derive("itself", [index], torch.Tensor.detach)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    def live(self, index: int) -> torch.Tensor:
        """Return a weight that will be read in place on every run, so its values go unwatched."""
        tensor = self._tensors[index]
        self._live[index] = _Place(tensor)
        self._quick = [], [], [], -1
        with LOCK:
            self._watches[index] = Watch.on(tensor)
            return self._watches[index].alias(tensor)

    def watchable(self, index: int) -> bool:
        """Whether watching this weight is cheap. If not, every call has to read all of it."""
        tensor = self._tensors[index]
        with LOCK:
            self._watches[index] = Watch.on(tensor)
            armed = self._watches[index].arm(tensor, self._survey)
        if index in self._live:  # Arming moves a weight that was mapped from a file.
            self._live[index].address = address(tensor)
        return armed

    def derive(self, key: Hashable, indices: Sequence[int], make: Callable[..., T]) -> T:
        """Return `make(*weights)`, shared by all of the wrapper's executables that use `key`."""
        sources = [self._tensors[index] for index in indices]
        key = (key, *map(id, sources))
        with torch.inference_mode(False), torch.no_grad():
            with LOCK:
                for index in indices:
                    self.watchable(index)
                derived = self._store.derived.get(key)
                if derived is None or not derived.holds(self._survey):
                    derived = None
                    places = [_Place(source) for source in sources]
                    marks = [mark(source, self._survey) for source in sources]
                    values = [each.values() for each in marks]
            if derived is None:
                derived = self._store.derived[key] = _Derived(places, marks, make(*values))
        self._derived[key] = derived
        self._quick = [], [], [], -1
        result: T = derived.value
        return result

    def changed(self) -> bool:
        """Whether to bind again: a watched weight was written, or any one's `.data` was set."""
        tensors, addresses, watched, armings = self._quick
        if (
            list(map(address, tensors)) == addresses
            and all(map(is_copy_on_write, watched))
            and Watch.armings == armings
        ):
            return False
        with LOCK:
            return not self._examine()

    def _examine(self) -> bool:
        """Return whether every weight is as it was, and if so renew the quick test."""
        # What was found while binding is out of date.
        self._survey, survey = Survey(), Survey()
        live, derived = self._live.values(), self._derived.values()
        if not all(place.holds() and place.address == address(place.tensor) for place in live):
            return False
        if not all(each.holds(survey) for each in derived):
            return False
        if all(m.cheap for each in derived for m in each.marks):
            watched = {id(place.tensor): place.tensor for each in derived for place in each.places}
            tensors = list((watched | {id(place.tensor): place.tensor for place in live}).values())
            addresses = list(map(address, tensors))
            self._quick = tensors, addresses, list(watched.values()), Watch.armings
        return True
