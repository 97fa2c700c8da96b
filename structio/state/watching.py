"""Notice that a storage's values have changed, whatever the route of the write.

A tripwire (see `torch_private/tripwire.py`) reports each write for which torch is asked. That is
every write only for memory that the model alone holds, and that torch has allocated or has mapped
from a checkpoint. All other memory is compared with a copy.
"""

import hashlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from structio.locks import new_lock
from structio.state.mappings import MappedFile
from structio.torch_private.storage import (
    Bytes,
    has_other_holders,
    storage_bytes,
    use_count,
    write_count,
)
from structio.torch_private.tripwire import tripwire_on

#: Held while a watch is used.
LOCK = new_lock()


class StorageGuards:
    """Tests that all hold while some storages are untouched. They take a few calls to C in all."""

    def __init__(self) -> None:
        # A tripwire that another wrapper has set again looks as if it had never been cleared.
        self._armings = Watch.armings
        #: For each function, some objects and what it gave for them.
        self._readings: dict[Callable[[Any], object], tuple[list[object], list[object]]] = {}
        #: Fields of torch's structures in C++, and the bytes that they held.
        self._fields: list[Bytes] = []
        self._bytes = bytearray()
        #: Whole storages, and the copy that each must equal.
        self._memories: list[object] = []
        self._copies: list[object] = []

    def expect(self, read: Callable[[Any], object], subject: object, value: object) -> None:
        subjects, values = self._readings.setdefault(read, ([], []))
        subjects.append(subject)
        values.append(value)

    def expect_unchanged(self, fields: Bytes) -> None:
        self._fields.append(fields)
        self._bytes += memoryview(fields)

    def expect_equal(self, memory: Bytes, copy: bytearray | None) -> None:
        self._memories.append(memory)
        self._copies.append(copy)

    def hold(self) -> bool:
        # The readings come first, since they show that the memories are still there to be read.
        for read, (subjects, values) in self._readings.items():
            if list(map(read, subjects)) != values:
                return False
        return (
            self._bytes == b"".join(self._fields)
            and self._copies == self._memories
            and self._armings == Watch.armings
        )


class Watch:
    """The process's one watch on a storage. With two, arming one again would blind the other."""

    #: How often any tripwire has been set.
    armings: ClassVar[int] = 0
    _by_storage: ClassVar["weakref.WeakValueDictionary[int, Watch]"] = weakref.WeakValueDictionary()

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._wire = storage, tripwire_on(storage)
        #: The checkpoint that the memory is a part of, and its `changes` when the wire was set.
        self.file: MappedFile | None = None
        self._file_changes = 0
        #: Goes up when the values may have changed.
        self.generation = 0
        self._write_count: int | None = None
        #: The values of this generation, or their digest, if either was needed.
        self._copy: bytearray | None = None
        self._digest: bytes | None = None

    @classmethod
    def on(cls, tensor: torch.Tensor) -> "Watch":
        storage = tensor.untyped_storage()
        watch = cls._by_storage.get(id(storage))
        if watch is None:
            watch = cls._by_storage[id(storage)] = cls(storage)
        return watch

    def arm(
        self,
        tensor: torch.Tensor,
        known: Iterable[torch.Tensor],
        others: Iterable[torch.Tensor] = (),
    ) -> bool:
        """Set the tripwire if it would see the next write, and return whether it is set.

        `known` are the model's tensors on this storage. `others` are the model's other tensors,
        among which the other slices of a checkpoint are looked for first.
        """
        wire = self._wire
        if wire is None:
            return False
        file = self.file = MappedFile.behind(wire)
        if file:
            file.follow()
        is_safe = file.is_exclusive(self._storage, others) if file else wire.owns_memory()
        file_changes = file.changes if file else 0
        if not is_safe:
            return False
        if self._write_count is not None and wire.is_set() and file_changes == self._file_changes:
            return True
        if not wire.can_be_set() or has_other_holders(self._storage, known):
            return False
        # In this order, so that neither another thread nor an interrupt finds the wire set beside
        # the old count or generation.
        Watch.armings += 1
        earlier_count, self._write_count = self._write_count, None
        wire.set()
        self._file_changes = file_changes
        count = write_count(tensor)
        # Some kernels, and torch.save, ask for a writable pointer and only read. Once that may have
        # happened, a digest tells such readers from writers.
        digest = hashlib.sha256(storage_bytes(tensor)).digest() if count == earlier_count else None
        if not (self._matches_copy(tensor) or (digest is not None and digest == self._digest)):
            self.generation += 1
        self._copy, self._digest, self._write_count = None, digest, count
        return True

    def _matches_copy(self, tensor: torch.Tensor) -> bool:
        return self._copy is not None and self._copy == memoryview(storage_bytes(tensor))

    def is_current(self, tensor: torch.Tensor, known: Iterable[torch.Tensor]) -> bool:
        """Bring `generation` up to date if that takes no new copy, and return whether it did."""
        return self.arm(tensor, known) or self._matches_copy(tensor)

    def record(self, tensor: torch.Tensor, known: Iterable[torch.Tensor]) -> int:
        """Bring `generation` up to date, by copying the values if need be, and return it."""
        if not self.is_current(tensor, known):
            self.generation += 1
            self._digest = self._write_count = None
            self._copy = bytearray(storage_bytes(tensor))
        return self.generation

    def guard_holders(self, guards: StorageGuards, tensor: torch.Tensor) -> None:
        """Add guards that fail when the memory gains or loses a holder."""
        if self._wire:
            guards.expect_unchanged(self._wire.holders)
            guards.expect(use_count, tensor, use_count(tensor))

    def guard_values(self, guards: StorageGuards, tensor: torch.Tensor) -> bool:
        """Add guards that fail when the values change. Return False if there are none such.

        The caller must also guard the tensor's address and the status of `file`.
        """
        if self._wire and self._copy is None:
            guards.expect_unchanged(self._wire.state)
            return self._wire.is_set()
        self.guard_holders(guards, tensor)
        if tensor.is_cpu:
            guards.expect(torch.UntypedStorage.nbytes, self._storage, self._storage.nbytes())
            guards.expect_equal(storage_bytes(tensor), self._copy)
        return tensor.is_cpu
