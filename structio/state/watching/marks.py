"""Marks: a record of a tensor's values that can later say whether they are still the same.

A storage made copy-on-write stays so until anything asks it for a writable pointer, and asking
whether it still is costs 100 ns. Memory that can be written without asking (shared between
processes, or with NumPy) is compared with a copy instead.
"""

import ctypes
import hashlib
import threading
import weakref
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from structio.state.watching.survey import Survey
from structio.torch_private import storage as private

#: Held while marks are made or examined.
LOCK = threading.RLock()

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mark(Protocol):
    @property
    def cheap(self) -> bool:
        """Whether the mark holds while its tensor is copy-on-write and `Watch.armings` stands."""

    def holds(self, survey: Survey) -> bool:
        """Whether the memory has the values that it had."""

    def values(self) -> torch.Tensor:
        """Return those values, in a tensor that shares no write with any other."""


class Watch:
    """The process's one watch on a storage. With two, rearming one would blind the other."""

    #: How often any storage has been made copy-on-write.
    armings: ClassVar[int] = 0
    _by_storage: ClassVar["weakref.WeakValueDictionary[int, Watch]"] = weakref.WeakValueDictionary()

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        #: Goes up when the contents may have changed.
        self.generation = 0
        self._write_count: int | None = None
        self._digest: bytes | None = None
        self._aliases: list[weakref.ref[torch.Tensor]] = []

    @classmethod
    def on(cls, tensor: torch.Tensor) -> "Watch":
        storage = tensor.untyped_storage()
        return cls._by_storage.setdefault(id(storage), Watch(storage))

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an alias that is known not to be an export's, so that none is searched for."""
        alias = tensor.detach()
        self._aliases = [*(ref for ref in self._aliases if ref() is not None), weakref.ref(alias)]
        return alias

    def arm(self, tensor: torch.Tensor, survey: Survey) -> bool:
        """Bring `generation` up to date. Return whether the next write will be seen."""
        if self._write_count is not None and private.is_copy_on_write(tensor):
            return True
        armed = not survey.is_exported(tensor, self._aliases) and _make_copy_on_write(
            tensor, survey
        )
        # Some kernels, and torch.save, ask for a writable pointer and only read. Once that may have
        # happened, a digest tells such readers from writers.
        write_count = private.write_count(tensor)
        doubtful = armed and write_count == self._write_count
        digest = _digest(tensor) if doubtful else None
        if digest is None or digest != self._digest:
            self.generation += 1
        self._write_count, self._digest = write_count if armed else None, digest
        return armed


def _make_copy_on_write(tensor: torch.Tensor, survey: Survey) -> bool:
    survey.move_out_of_file(tensor)
    # Counted first, so that no other thread sees a rearmed storage beside the old count.
    Watch.armings += 1
    try:
        private.lazy_copy(tensor)
    except RuntimeError:
        return False
    return True


def _digest(tensor: torch.Tensor) -> bytes:
    size = tensor.untyped_storage().nbytes()
    if not tensor.is_cpu:
        tensor = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).cpu()
    memory = (ctypes.c_char * size).from_address(private.storage_address(tensor))
    return hashlib.sha256(memory).digest()


@dataclass(frozen=True, eq=False)
class _Watched:
    tensor: torch.Tensor
    watch: Watch
    generation: int
    cheap = True

    def holds(self, survey: Survey) -> bool:
        return self.watch.arm(self.tensor, survey) and self.watch.generation == self.generation

    def values(self) -> torch.Tensor:
        # Copying rearms the storage, which would hide a write made since the mark.
        self.watch.arm(self.tensor, Survey())
        return private.lazy_copy(self.tensor)


@dataclass(frozen=True, eq=False)
class _Copied:
    tensor: torch.Tensor
    copy: torch.Tensor
    cheap = False

    def holds(self, survey: Survey) -> bool:
        return torch.equal(_bits(self.tensor), _bits(self.copy))

    def values(self) -> torch.Tensor:
        return private.lazy_copy(self.copy)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """View as integers, so that NaN equals itself and the two zeros differ."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.element_size()])


def mark(tensor: torch.Tensor, survey: Survey) -> Mark:
    """Record the values that a tensor has now."""
    watch = Watch.on(tensor)
    if watch.arm(tensor, survey):
        return _Watched(tensor, watch, watch.generation)
    return _Copied(tensor, tensor.detach().clone())
