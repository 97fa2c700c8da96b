"""PopTorch's operations that leave values as they are, and whether a trace is running."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from structio.errors import Error

#: Runs a body of `cond` on inputs without recording it, and returns its results. It returns None if
#: the body has effects or can raise.
TryBody = Callable[[Callable[..., object], Sequence[torch.Tensor]], object]


class _Tracing(threading.local):
    active = False
    try_body: TryBody | None = None
    #: The getters of the settings that the trace relies on.
    settings: set[Callable[[], object]] | None = None


#: `tracing.active` is true in a thread while it traces a model.
tracing = _Tracing()


@contextlib.contextmanager
def as_if_tracing(try_body: TryBody | None = None) -> Iterator[None]:
    """Have the model take the paths that it is traced on: inner wrappers run it as it is."""
    outer = tracing.active, tracing.try_body
    tracing.active, tracing.try_body = True, try_body
    try:
        yield
    finally:
        tracing.active, tracing.try_body = outer


def isRunningOnIpu() -> bool:
    """Whether the calling code is being traced for an executor, and not run eagerly."""
    return tracing.active


def _print(tensor: torch.Tensor, title: str) -> None:
    if not tracing.active:  # The program prints when it runs.
        print(f"{title}: {tensor}" if title else tensor)


_library = torch.library.Library("structio", "FRAGMENT")
_library.define("print(Tensor tensor, str title) -> ()")
_library.impl("print", _print, "CompositeExplicitAutograd")
PRINT = torch.ops.structio.print.default


def ipu_print_tensor(
    tensor: torch.Tensor, title: str = "", *_: object, **__: object
) -> torch.Tensor:
    """Print a tensor on every call, and return it. PopTorch's formatting arguments are ignored."""
    PRINT(tensor.detach(), title)
    return tensor


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """Return `tensor`. PopTorch's hint has no meaning for structio's executors."""
    if not 0 <= available_memory_proportion <= 1:
        raise Error(f"The memory proportion must be from 0 to 1: {available_memory_proportion}.")
    return tensor
