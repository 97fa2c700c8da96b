"""Functions to call around every compile in the process."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

from torch.utils.hooks import RemovableHandle

from structio.errors import Error

_Hooks = OrderedDict[int, Callable[[], object]]
_before: _Hooks = OrderedDict()
_after: _Hooks = OrderedDict()


class _NotCallable(Error, RuntimeError):
    """PopTorch programs catch RuntimeError here."""


def _register(hooks: _Hooks, hook: Callable[[], object]) -> RemovableHandle:
    if not callable(hook):
        raise _NotCallable(f"A compile hook must be callable, not {hook!r}.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], object]) -> RemovableHandle:
    """Call `hook()` before each trace, until the returned handle's `remove()`."""
    return _register(_before, hook)


def registerPostCompileHook(hook: Callable[[], object]) -> RemovableHandle:
    """Call `hook()` after each trace, failed ones too, until the returned handle's `remove()`."""
    return _register(_after, hook)


@contextlib.contextmanager
def compile_hooks() -> Iterator[None]:
    try:
        for hook in list(_before.values()):
            hook()
        yield
    finally:
        for hook in list(_after.values()):
            hook()
