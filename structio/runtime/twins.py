"""What a model's other methods get as `self`, so that the calls which they make run compiled.

A twin is an instance of a subclass that shares the module's `__dict__`. The module is not changed.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from structio.runtime.parts import Parts
from structio.torch_private.dispatch import SCRIPT_MODULE, has_forward_hooks


class _Twin:
    #: The module that it stands for.
    __real__: Callable[[], Module]

    def __init_subclass__(cls) -> None:
        """Keep the subclass from the model's own `__init_subclass__`, which may fill a registry."""


def real(value: Any) -> Any:
    return type(value).__real__() if issubclass(type(value), _Twin) else value


class Twins:
    def __init__(self, parts: Parts, call: Callable[..., Any]) -> None:
        """`call` is the compiled call of the model itself, whose path is empty."""
        self._parts, self._call = parts, call
        self._made: dict[str, Any] = {}

    def member(self, path: str, value: Any, automatic: bool) -> Any:
        """Return what stands for the attribute at `path`, whose value is `value`."""
        parts = self._parts
        if not isinstance(value, Module) or isinstance(value, SCRIPT_MODULE):
            return parts.method(path, value) if path in parts.named else value
        if automatic or path in parts.named or parts.lie_below(path):
            return self.of(path, real(value))
        return value

    def of(self, path: str, module: Module) -> Any:
        twin = self._made.get(path)
        fresh = twin is not None and real(twin) is module and vars(twin) is vars(module)
        if not fresh or type(twin).__bases__[1] is not type(module):
            twin = self._made[path] = object.__new__(self._class(path, module))
            object.__setattr__(twin, "__dict__", vars(module))
        return twin

    def _class(self, path: str, module: Module) -> type:
        cls, parts, prefix = type(module), self._parts, f"{path}." * bool(path)
        call = functools.partial(parts.call, path, module) if path else self._call

        def __call__(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        @functools.wraps(cls.forward)
        def forward(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
            if has_forward_hooks(module) or cls.__call__ is not Module.__call__:
                return parts.call(f"{prefix}forward", module.forward, *args, **kwargs)
            return call(*args, **kwargs)

        def __getattr__(twin: Any, name: str) -> Any:
            value = cls.__getattr__(twin, name)
            # A class may hand on the attributes of a submodule, which has dealt with them.
            given = issubclass(type(value), _Twin)
            return value if given else self.member(prefix + name, value, parts.automatic)

        def named(name: str) -> property:
            return property(lambda _: self.member(prefix + name, getattr(module, name), False))

        members: dict[str, Any] = {
            "__real__": staticmethod(lambda: module),
            "__module__": cls.__module__,
            "__class__": property(lambda _: cls),
            "__getattr__": __getattr__,
            "__hash__": lambda _: hash(module),
            "__eq__": lambda _, other: module == real(other),
            # Neither a twin nor its class may become a part of the model.
            "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
            "__reduce_ex__": lambda _, protocol: module.__reduce_ex__(protocol),
            "__setattr__": lambda _, name, value: setattr(module, name, real(value)),
            "add_module": lambda _, name, value: module.add_module(name, real(value)),
        }
        if parts.automatic or not path or path in parts.named:
            members |= {"__call__": __call__, "forward": forward}
        for owner, _, name in (each.rpartition(".") for each in parts.named):
            if owner == path and hasattr(cls, name) and name != "forward":
                members[name] = named(name)
        return types.new_class(cls.__name__, (_Twin, cls), {}, lambda space: space.update(members))
