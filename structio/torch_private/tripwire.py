"""A flag on a storage, which torch clears when anything asks that storage for a writable pointer.

Every write asks, whether it comes through `.data`, an optimizer, `numpy()` or C++. Before it
answers, `c10::StorageImpl` calls the function in its `materialize_fn_` field, if there is one, and
empties the field. The flag is a function in that field that does nothing. So the memory, its owner
and its allocator stay as they are, and any number of threads may clear the flag at once.

Python has no setter for the field. Its offset is found on import, by seeing what torch itself does
to a scratch storage. A torch that lacks the field has copy-on-write as the flag instead, with no
second copy: clearing that moves no memory either.
"""

# mypy: disable-error-code="attr-defined, no-any-return"

import ctypes
from typing import NamedTuple

import torch

from structio.torch_private.storage import Bytes, bytes_at

_WORD = ctypes.sizeof(ctypes.c_size_t)
#: A `StorageImpl` has at least this many words. It starts with a table of methods, the reference
#: counts and the address of the data. The next two are the data's owner and its deleter.
_WORDS = 11
_COUNTS, _DATA, _REST = 1, 2, 5
#: Any C function will do that has no effect, needs no GIL and is never unloaded.
_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0


class _Layout(NamedTuple):
    #: The words that hold the data's owner and deleter, and the deleter of a slice of a storage.
    owner: int
    deleter: int
    slice_deleter: int
    #: The byte that has torch look at the hook, and the hook's word.
    flag: int
    hook: int | None


def _words(storage: torch.UntypedStorage) -> "ctypes.Array[ctypes.c_size_t]":
    return (ctypes.c_size_t * _WORDS).from_address(storage._cdata)


def _find_layout() -> _Layout | None:
    """Return None if storages are not as described above. No flag is then ever set."""
    scratch = torch.empty(8, dtype=torch.uint8, device="cpu")
    storage = scratch.untyped_storage()
    part = storage[1:]
    data, *pair = _words(part)[_DATA:_REST]
    if data != part.data_ptr() or storage._cdata not in pair:
        return None
    first = pair.index(storage._cdata)
    raw = bytes_at(storage._cdata, _WORDS * _WORD)
    plain = bytes(raw)
    torch._lazy_clone(scratch)
    lazy = bytes(raw)
    storage.data_ptr()
    # Making it copy-on-write sets one byte to 1, and may put the address of a function in a word.
    changed = [i for i in range(_REST * _WORD, len(plain)) if lazy[i] != plain[i]]
    hooks = {i // _WORD for i in changed if lazy[i] > 1}
    flags = [i for i in changed if i // _WORD not in hooks]
    if len(flags) != 1 or len(hooks) > 1 or bytes(raw) != plain:
        return None
    owner, deleter = _DATA + 1 + first, _DATA + 2 - first
    return _Layout(owner, deleter, pair[1 - first], flags[0], min(hooks, default=None))


_LAYOUT = _find_layout()


def _state_size() -> int:
    """The fewest bytes that cover the fields in use, since every call reads them."""
    last = max(_LAYOUT.flag // _WORD, _LAYOUT.hook or 0) if _LAYOUT else _DATA
    return (last + 1 - _DATA) * _WORD


def _is_private_file(storage: torch.UntypedStorage) -> bool:
    """Whether torch mapped this from a file, such that writes stay in this process."""
    try:
        return storage.filename is None and storage._get_shared_fd() == -1
    except RuntimeError:
        return False


class Tripwire:
    """The flag on one storage. Dropping this clears it."""

    #: On the class, since `__del__` also runs after an interrupt has cut `__init__` short.
    _was_set = False

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._words = storage, _words(storage)
        #: Bytes that change when the flag is cleared or the memory moves.
        self.state: Bytes = bytes_at(storage._cdata + _DATA * _WORD, _state_size())
        #: Bytes that change when the storage gains or loses a holder.
        self.holders: Bytes = bytes_at(storage._cdata + _COUNTS * _WORD, _WORD)
        # Another thread may be reading these when the last watch on the storage is dropped.
        self.state.storage = self.holders.storage = storage

    def __del__(self) -> None:
        if self.is_set():
            self._storage.data_ptr()

    def _flag(self, layout: _Layout) -> ctypes.c_bool:
        return ctypes.c_bool.from_address(self._storage._cdata + layout.flag)

    def is_set(self) -> bool:
        if not (self._was_set and _LAYOUT and self._flag(_LAYOUT)):
            return False
        return _LAYOUT.hook is None or self._words[_LAYOUT.hook] == _NOTHING

    def can_be_set(self) -> bool:
        """False for memory that NumPy or another process owns, since they write without asking."""
        layout, words = _LAYOUT, self._words
        if layout is None or self._storage.device.type not in ("cpu", "cuda"):
            return False
        if layout.hook is not None and words[layout.hook] not in (0, _NOTHING):
            return False
        if layout.hook is not None and words[layout.deleter] == layout.slice_deleter:
            # safetensors and `torch.load(mmap=True)` give slices of one mapping.
            return _is_private_file(torch.UntypedStorage._new_with_weak_ptr(words[layout.owner]))
        return words[layout.owner] == words[_DATA]

    def set(self, tensor: torch.Tensor) -> None:
        """Set the flag, given any tensor that uses the storage."""
        assert _LAYOUT is not None
        self._was_set = True
        if _LAYOUT.hook is None:
            torch._lazy_clone(tensor.detach())
        else:
            self._words[_LAYOUT.hook] = _NOTHING
            self._flag(_LAYOUT).value = True
