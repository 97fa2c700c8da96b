"""Weights as executors see them, and the values derived from them."""

import collections
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from structio.state.mappings import MappedFile
from structio.state.watching import LOCK, StorageGuards, Watch
from structio.torch_private.storage import address, borrowed, write_count

T = TypeVar("T")

#: Comparing this much with a copy costs about what handing a tensor to a runtime does.
_SMALL_BYTES = 1 << 15


class _Location:
    """The memory that a tensor uses. `resize_`, or assigning to `.data`, gives it another."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._storage = tensor.untyped_storage()
        self.address = address(tensor)
        self._window = self._measure()

    def _measure(self) -> tuple[object, ...]:
        tensor = self.tensor
        return address(tensor), tensor.shape, tensor.stride(), tensor.dtype

    def holds(self) -> bool:
        return self.tensor.untyped_storage() is self._storage and self._measure() == self._window


class _Reading(_Location):
    """A tensor's memory, and the generation of the values that were read from it."""

    def __init__(self, tensor: torch.Tensor, known: Sequence[torch.Tensor]) -> None:
        super().__init__(tensor)
        self._known = known
        # The tripwire misses a write that another thread has already begun. This count does not.
        self.write_count = write_count(tensor)
        self.watch = Watch.on(tensor)
        self._generation = self.watch.record(tensor, known)

    def holds(self) -> bool:
        return (
            super().holds()
            and write_count(self.tensor) == self.write_count
            and self.watch.is_current(self.tensor, self._known)
            and self.watch.generation == self._generation
        )


class _Derived:
    """A value that was made from weights, which is good while all of its `readings` hold."""

    def __init__(self, readings: list[_Reading], value: Any) -> None:
        self.readings, self.value = readings, value


class WeightStore:
    """What one wrapper's executables derived from weights. It lives while one of them uses it."""

    def __init__(self) -> None:
        self.derived: weakref.WeakValueDictionary[Hashable, _Derived] = (
            weakref.WeakValueDictionary()
        )


class Weights:
    """A program's weights, in the order of `Program.weights`.

    Whatever is read by index, iteration, `borrow` or `derive` is watched: when its values
    change, by any route, the executable is bound again before it next runs.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], store: WeightStore | None = None) -> None:
        self._tensors = tensors
        self._store = store or WeightStore()
        self._by_storage = collections.defaultdict[int, list[torch.Tensor]](list)
        for tensor in tensors:
            self._by_storage[id(tensor.untyped_storage())].append(tensor)
        self._live: dict[int, _Location] = {}
        self._derived: dict[Hashable, _Derived] = {}
        self._watches: dict[int, Watch] = {}
        self._unwatchable: set[int] = set()
        self._inner: list[Weights] = []
        self._guards: StorageGuards | None = None

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.derive("itself", [index], torch.Tensor.detach)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    def followed_by(self, constants: Sequence[torch.Tensor]) -> "Weights":
        """Return the weights of another program, which are these and then some more."""
        return Weights([*self._tensors, *constants], self._store)

    def _sharing(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self._by_storage.get(id(tensor.untyped_storage()), [tensor])

    def borrow(self, index: int) -> torch.Tensor:
        """Return a watched weight without copying it. It may be read, but never written."""
        return self.derive("itself", [index], torch.Tensor.detach, copy=False)

    def live(self, index: int) -> torch.Tensor:
        """Return a weight that will be read in place on every run, so its values go unwatched."""
        self._live[index] = _Location(self._tensors[index])
        self._guards = None
        return borrowed(self._tensors[index])

    def watchable(self, index: int) -> bool:
        """Whether watching this weight costs less than reading it in place would."""
        tensor = self._tensors[index]
        # A convolution uses each of its weights many times, and gains the most from packing.
        worth_comparing = tensor.dim() > 2 or tensor.untyped_storage().nbytes() <= _SMALL_BYTES
        with LOCK:
            watch = self._watches[index] = Watch.on(tensor)
            armed = watch.arm(tensor, self._sharing(tensor), self._tensors)
            if armed or (tensor.is_cpu and worth_comparing):
                return True
        self._unwatchable.add(index)
        return False

    def derive(
        self, key: Hashable, indices: Sequence[int], make: Callable[..., T], *, copy: bool = True
    ) -> T:
        """Return `make(*weights)`, shared by all of the wrapper's executables that use `key`.

        `make` is given copies. With `copy=False` it is given the model's own memory, which it and
        the run may read but never write.
        """
        sources = [self._tensors[index] for index in indices]
        key = (key, copy, *map(id, sources))
        with torch.inference_mode(False), torch.no_grad():
            with LOCK:
                derived = self._store.derived.get(key)
                if derived is not None and not all(each.holds() for each in derived.readings):
                    derived = None
                if derived is None:
                    readings = [_Reading(source, self._sharing(source)) for source in sources]
            if derived is None:
                value = make(*map(_copied if copy else borrowed, sources))
                derived = self._store.derived[key] = _Derived(readings, value)
        self._derived[key] = derived
        self._guards = None
        result: T = derived.value
        return result

    def inner(self, parts: Sequence[int | torch.Tensor]) -> "Weights":
        """Return the weights of a rewritten program: some of these, by index, and new tensors.

        They last as long as these do, and a change to them is a change to these.
        """
        tensors = [self._tensors[part] if isinstance(part, int) else part for part in parts]
        self._inner.append(Weights(tensors, self._store))
        return self._inner[-1]

    def changed(self) -> bool:
        """Whether to bind again: a watched weight was written, or any weight's memory has moved."""
        if self._inner and any(map(Weights.changed, self._inner)):
            return True
        guards = self._guards
        if guards is not None and guards.hold():
            return False
        with LOCK:
            return not self._is_current()

    def _is_current(self) -> bool:
        """Look closely at whether the binding is still the right one. If so, renew the guards."""
        self._guards = None
        readings = [each for derived in self._derived.values() for each in derived.readings]
        locations = [*self._live.values(), *readings]
        watches = {reading.watch: reading.tensor for reading in readings}
        # These are taken first, so that a change to a file during this look shows next time.
        files = {watch.file for watch in (*self._watches.values(), *watches)}
        statuses = {file: file.expected_status() for file in files if file}
        if not all(location.holds() for location in locations):
            return False
        # A weight whose other holders have gone can be packed after all.
        unwatchable = self._unwatchable & self._live.keys()
        if any(map(self.watchable, unwatchable)):
            return False
        guards = StorageGuards()
        for location in {id(each.tensor): each for each in locations}.values():
            guards.expect(address, location.tensor, location.address)
        for index in unwatchable:
            self._watches[index].guard_holders(guards, self._tensors[index])
        for reading in readings:
            if reading.watch.generation > 1:  # It has been written before, so it may be just now.
                guards.expect(write_count, reading.tensor, reading.write_count)
        for file, status in statuses.items():
            guards.expect(MappedFile.status, file, status)
        if all(watch.guard_values(guards, tensor) for watch, tensor in watches.items()):
            self._guards = guards
        return True


class WeightWatch:
    """Tells whether what was shown for some weights still holds. An executor need not notice."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self._weights = tensors, Weights(tensors)
        for index in range(len(tensors)):
            self._weights.borrow(index)

    def holds_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are the very tensors, with the values that they had."""
        same = len(tensors) == len(self._tensors) and all(map(operator.is_, tensors, self._tensors))
        return same and not self._weights.changed()


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor with its very strides, which `clone` keeps only for a dense one."""
    shape, stride = tensor.shape, tensor.stride()
    span = 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
    flat = tensor.detach().as_strided([span if tensor.numel() else 0], [1])
    return flat.clone().as_strided(shape, stride)
