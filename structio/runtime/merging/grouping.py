"""Choose the calls that run with the oldest one, so that little of the batch is padding."""

import itertools
import math
from collections.abc import Sequence

from structio.runtime.merging.joining import Sizes

#: A run by itself costs about as much as this many more positions in a batch do.
RUN_COST = 16


def companions(sizes: Sequence[Sizes], rows: Sequence[int], limit: int) -> list[int]:
    """Return the positions of up to `limit` calls, of which the first call is the first.

    They are neighbours by length, and save the most in runs for what they add in padding.
    """
    columns = {column for column in zip(*sizes, strict=True) if min(column) < max(column)}
    lengths = [math.prod(column[i] for column in columns) for i in range(len(sizes))]
    order = sorted(range(len(sizes)), key=lengths.__getitem__)
    all_rows = [0, *itertools.accumulate(rows[i] for i in order)]
    used = [0, *itertools.accumulate(rows[i] * lengths[i] for i in order)]

    def saving(window: tuple[int, int]) -> int:
        start, end = window
        padded = (all_rows[end] - all_rows[start]) * lengths[order[end - 1]]
        return (end - start) * RUN_COST - padded + used[end] - used[start]

    first = order.index(0)
    starts = range(max(first + 1 - limit, 0), first + 1)
    windows = ((a, b) for a in starts for b in range(first + 1, min(a + limit, len(order)) + 1))
    return sorted(order[slice(*max(windows, key=saving))])
