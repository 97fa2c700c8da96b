"""Weights as executors see them, and the values derived from them."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class _Derived:
    def __init__(self, sources: Sequence[torch.Tensor], value: Any) -> None:
        self.sources = sources
        self.copies = [source.detach().clone() for source in sources]
        self.value = value

    def changed(self) -> bool:
        return not all(map(torch.equal, self.sources, self.copies))


class WeightStore:
    """What one wrapper's executables derived from weights. It lives while one of them uses it."""

    def __init__(self) -> None:
        self.derived: weakref.WeakValueDictionary[Hashable, _Derived] = (
            weakref.WeakValueDictionary()
        )


class Weights:
    """A program's weights, in the order of `Program.weights`.

    Whatever is read by index, by iteration or through `derive` is watched: when its values
    change, by any route, the executable is bound again before it next runs.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], store: WeightStore | None = None) -> None:
        self._tensors = tensors
        self._store = store or WeightStore()
        self._used: list[_Derived] = []

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.derive("itself", [index], lambda tensor: tensor)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    def live(self, index: int) -> torch.Tensor:
        """Return a weight that will be read in place on every run, so its values go unwatched."""
        self._used.append(_Derived([], None))
        return self._tensors[index].detach()

    def watchable(self, index: int) -> bool:
        """Whether watching this weight is cheap. If not, every call has to read all of it."""
        return False

    def derive(self, key: Hashable, indices: Sequence[int], make: Callable[..., T]) -> T:
        """Return `make(*weights)`, shared by all of the wrapper's executables that use `key`."""
        sources = [self._tensors[index] for index in indices]
        full_key = (key, *map(id, sources))
        derived = self._store.derived.get(full_key)
        if derived is None or derived.changed():
            value = make(*(source.detach() for source in sources))
            derived = self._store.derived[full_key] = _Derived(sources, value)
        self._used.append(derived)
        result: T = derived.value
        return result

    def changed(self) -> bool:
        """Whether to bind again: a watched weight was written, or any one's `.data` was set."""
        return bool(self._used)
