"""Give each buffer an offset, so that two share bytes only if they are never live together."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: What torch aligns its own tensors to. Some kernels round differently on other addresses.
ALIGNMENT = 64


class Buffer(NamedTuple):
    """`size` bytes that are live from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int

    def meets(self, other: "Buffer") -> bool:
        return self.first <= other.last and other.first <= self.last


class Plan(NamedTuple):
    offsets: tuple[int, ...]
    size: int


def live_bytes(buffers: Sequence[Buffer], steps: int) -> list[int]:
    """Return the bytes live at each step. No plan can be smaller than the largest."""
    change = [0] * (steps + 1)
    for buffer in buffers:
        change[buffer.first] += buffer.size
        change[buffer.last + 1] -= buffer.size
    return list(itertools.accumulate(change[:steps]))


#: Finding the best plan is NP-hard, and each of these orders beats the others on some network.
_ORDERS: tuple[Callable[[Buffer], tuple[int, int]], ...] = (
    lambda buffer: (-buffer.size, buffer.first),
    lambda buffer: (-buffer.size, -buffer.last),
    lambda buffer: (-buffer.size * (buffer.last - buffer.first + 1), buffer.first),
    lambda buffer: (buffer.first, -buffer.size),
)


def plan(buffers: Sequence[Buffer]) -> Plan:
    """Return the smallest of a few greedy plans."""
    buffers = [buffer._replace(size=_aligned(buffer.size)) for buffer in buffers]
    neighbours = _neighbours(buffers)
    plans = (_place(buffers, neighbours, order) for order in _ORDERS)
    return min(plans, key=lambda candidate: candidate.size)


def pack(sizes: Sequence[int]) -> Plan:
    """Plan buffers that are all live all the time, as weights are."""
    *offsets, size = itertools.accumulate(map(_aligned, sizes), initial=0)
    return Plan(tuple(offsets), size)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _neighbours(buffers: Sequence[Buffer]) -> list[list[int]]:
    """For each buffer, the others that are live at some step of its life."""
    neighbours: list[list[int]] = [[] for _ in buffers]
    live: list[int] = []
    for index in sorted(range(len(buffers)), key=lambda i: buffers[i].first):
        live = [other for other in live if buffers[other].meets(buffers[index])]
        for other in live:
            neighbours[index].append(other)
            neighbours[other].append(index)
        live.append(index)
    return neighbours


def _place(
    buffers: Sequence[Buffer],
    neighbours: Sequence[Sequence[int]],
    order: Callable[[Buffer], tuple[int, int]],
) -> Plan:
    """Put each buffer in turn into the lowest gap between its neighbours that holds it."""
    spans: dict[int, tuple[int, int]] = {}
    for index in sorted(range(len(buffers)), key=lambda i: order(buffers[i])):
        offset, size = 0, buffers[index].size
        for start, end in sorted(spans[other] for other in neighbours[index] if other in spans):
            if offset + size <= start:
                break
            offset = max(offset, end)
        spans[index] = (offset, offset + size)
    offsets = tuple(spans[index][0] for index in range(len(buffers)))
    return Plan(offsets, max((end for _, end in spans.values()), default=0))
