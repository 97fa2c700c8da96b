"""Find out who else can write to a tensor's memory, and move mapped weights out of their file."""

import collections
import ctypes
import functools
import gc
import mmap
import os
import sys
import weakref
from pathlib import Path

import torch

from structio.torch_private import storage as private

_PROCESS = Path("/proc/self")


class Survey:
    """Facts about this process that are slow to find, so are found once for many tensors."""

    def is_exported(self, tensor: torch.Tensor, harmless: list[weakref.ref[torch.Tensor]]) -> bool:
        """Whether a NumPy array or a DLPack export may be looking at the tensor's memory.

        `harmless` lists aliases known not to be an array's. It is kept up to date, so that asking
        again needs no new search.
        """
        storage = tensor.untyped_storage()
        # An export holds a tensor of its own on the storage, or else this one, if it is frozen.
        if not tensor.requires_grad and private.held_outside_python(tensor):
            return True
        known = (x for ref in harmless if (x := ref()) is not None and x is not tensor)
        if private.holders(storage) <= 1 + sum(x.untyped_storage() is storage for x in known):
            return False
        aliases = self._aliases.get(id(storage), [])
        harmless[:] = (ref for ref, visible in aliases if visible and ref() is not tensor)
        return any(not visible for _, visible in aliases)

    @functools.cached_property
    def _aliases(self) -> dict[int, list[tuple[weakref.ref[torch.Tensor], bool]]]:
        """Each storage's tensors, and whether each is harmless. An export hides from `gc`."""
        everything = gc.get_objects()
        tensors = {id(t): t for t in everything if type(t) is torch.Tensor}
        visible = tensors.keys() & map(id, gc.get_referents(*everything))
        visible.update(id(private.base_of(tensor)) for tensor in tensors.values())
        found = collections.defaultdict(list)
        for key, tensor in tensors.items():
            if private.has_storage(tensor):
                storage = tensor.untyped_storage()
                # `numpy()` pins the storage's size for good, and DLPack holds the tensor from C++.
                lent = not storage.resizable() or private.held_outside_python(tensor)
                found[id(storage)].append((weakref.ref(tensor), key in visible or not lent))
        return found

    @functools.cached_property
    def _private_files(self) -> list[range]:
        """The addresses at which torch has mapped files that this process writes only in memory."""
        if sys.platform != "linux" or not private.CAN_EXCHANGE:
            return []
        # Python's `mmap`, and so NumPy's, keeps its file open. Its owner can write at any time.
        still_open = {os.path.realpath(link) for link in (_PROCESS / "fd").iterdir()}
        spans = []
        for line in os.fsdecode((_PROCESS / "maps").read_bytes()).splitlines():
            span, access, _, _, _, *path = line.split(maxsplit=5)
            if access == "rw-p" and path and path[0][0] == "/" and path[0] not in still_open:
                spans.append(range(*(int(end, 16) for end in span.split("-"))))
        return spans

    def move_out_of_file(self, tensor: torch.Tensor) -> None:
        """Give a weight that a loader mapped from its checkpoint ordinary memory instead."""
        storage = tensor.untyped_storage()
        if storage.resizable() or not tensor.is_cpu or private.is_copy_on_write(tensor):
            return
        start = private.storage_address(tensor)
        if not any(start in span for span in self._private_files):
            return
        other = storage.clone()
        private.exchange_memory(storage, other)
        # Another thread may be reading the old memory, so it stays mapped.
        vars(storage)["structio_mapping"] = other
        _release_clean_pages(start, other.nbytes())


def _release_clean_pages(start: int, size: int) -> None:
    """Stop a file's pages from counting as this process's memory, unless one has been written."""
    first, end = -(-start // mmap.PAGESIZE), (start + size) // mmap.PAGESIZE
    if end <= first or not os.access(_PROCESS / "pagemap", os.R_OK):
        return
    with (_PROCESS / "pagemap").open("rb", buffering=0) as pages:
        flags = os.pread(pages.fileno(), 8 * (end - first), 8 * first)[7::8]
    present_or_swapped, from_file = 0xC0, 0x20
    if all(byte & from_file or not byte & present_or_swapped for byte in set(flags)):
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(first * mmap.PAGESIZE),
            ctypes.c_size_t((end - first) * mmap.PAGESIZE),
            mmap.MADV_DONTNEED,
        )
