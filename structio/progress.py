"""Progress on a terminal for work that takes long enough to be noticed."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

DELAY = 1.5


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def steps(items: Iterable[T], label: str) -> Iterable[T]:
    """Count through `items`, with a bar once that has taken `DELAY` seconds."""
    if not _on_terminal():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=f"structio: {label}", delay=DELAY, leave=False)


@contextlib.contextmanager
def waiting(label: str) -> Iterator[None]:
    """Show the time spent in the block once it has taken `DELAY` seconds."""
    if not _on_terminal():
        yield
        return
    done = threading.Event()

    def tick() -> None:
        if done.wait(DELAY):
            return
        from tqdm import tqdm

        layout = "{desc}: {n:.0f} s"
        with tqdm(desc=f"structio: {label}", initial=DELAY, bar_format=layout, leave=False) as bar:
            while not done.wait(0.5):
                bar.update(0.5)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
