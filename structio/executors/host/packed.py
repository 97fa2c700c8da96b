"""A weight in the layouts that oneDNN reads.

oneDNN chooses a layout for each shape of input. Given a weight in another one, it rearranges that
on every call, with a kernel that takes a hundred times as long as the layer.
"""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from structio.torch_private import onednn

#: For how many shapes of input one kind of layer remembers the layout. oneDNN keeps as many.
_MOST_SHAPES = 1024

Shape = tuple[int, ...]


class Geometry(NamedTuple):
    padding: Shape = (0, 0)
    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    groups: int = 1


@functools.lru_cache(maxsize=1024)
def _layouts(weight: Shape, geometry: Geometry) -> dict[tuple[Shape, int], bytes]:
    """What all layers of one kind have learnt, by the input's shape and the number of threads."""
    return {}


class Packed:
    """A convolution's weight, given in `parts` that lie along its outputs.

    It is packed when it is first needed, and once for each layout. The parts are then dropped,
    unless it is told to `keep` them.
    """

    def __init__(self, parts: Sequence[Tensor], geometry: Geometry, keep: bool = False) -> None:
        self.parts, self.geometry, self._keep = parts, geometry, keep
        self.shape = sum(map(len, parts)), *parts[0].shape[1:]
        self.copies: dict[bytes | None, Tensor] = {}
        self._layouts = _layouts(self.shape, geometry)
        self._lock = threading.RLock()

    def ready_for(self, image: Shape) -> Tensor | None:
        """Return the copy for inputs of this shape, if that takes no work."""
        return self.copies.get(self._layouts.get((image, torch.get_num_threads())))

    def held_for(self, image: Shape) -> Tensor | None:
        """Return the copy for inputs of this shape, if there is one."""
        if self.copies and (image, torch.get_num_threads()) not in self._layouts:
            # The only way to ask oneDNN is to have it pack something.
            self._pack(torch.empty(self.shape, dtype=torch.float32, device="cpu"), image)
        return self.ready_for(image)

    def made_for(self, image: Shape) -> Tensor:
        with self._lock:
            packed = self.held_for(image)
            if packed is None:
                packed = self.copies.setdefault(*self._pack(self.dense(), image))
                self.parts = self.parts if self._keep else ()
            return packed

    def dense(self) -> Tensor:
        with self._lock:
            if not self.parts:
                return next(iter(self.copies.values())).to_dense().view(self.shape)
            return torch.cat(list(self.parts)) if len(self.parts) > 1 else self.parts[0]

    def _pack(self, weight: Tensor, image: Shape) -> tuple[bytes, Tensor]:
        packed = onednn.pack_convolution(weight, *self.geometry, image)
        if len(self._layouts) >= _MOST_SHAPES:
            self._layouts.clear()
        layout = self._layouts[image, torch.get_num_threads()] = onednn.layout_of(packed)
        return layout, packed
