"""What a model's other methods get as `self`, so that the calls which they make run compiled.

A twin is an instance of a subclass that shares the module's `__dict__`. The module is not changed.
"""

import functools
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch.nn import Module

from structio.runtime.engine import Engine
from structio.runtime.parts import Parts
from structio.runtime.splitting import Splits
from structio.torch_private.dispatch import SCRIPT_MODULE, SUBMODULES, has_forward_hooks

#: These hand out submodules for a model to be searched or rearranged, or else store one.
_ON_THE_MODULE = """add_module register_module set_submodule get_submodule modules named_modules
    apply train to state_dict load_state_dict __setattr__ __delitem__ __reduce_ex__""".split()


class _Twin:
    #: The module that it stands for.
    __real__: Callable[[], Module]

    def __init_subclass__(cls) -> None:
        """Keep the subclass from the model's own `__init_subclass__`, which may fill a registry."""


def real(value: Any) -> Any:
    return type(value).__real__() if issubclass(type(value), _Twin) else value


def _on_the_module(name: str) -> Callable[..., Any]:
    def method(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = {key: real(value) for key, value in kwargs.items()}
        return getattr(real(twin), name)(*map(real, args), **named)

    return method


class _Submodules(MutableMapping[str, Any]):
    """A twin's table of submodules, through which containers such as `ModuleList` read."""

    def __init__(self, table: dict[str, Any], member: Callable[[str, Any], Any]) -> None:
        self._table, self._member = table, member

    def __getitem__(self, name: str) -> Any:
        return self._member(name, self._table[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self._table[name] = real(value)

    def __delitem__(self, name: str) -> None:
        del self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self._table}

    # Unlike a mapping's own views, a dict's can be reversed.
    def keys(self) -> Any:
        return self._table.keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()


class Twins:
    def __init__(self, parts: Parts, call: Callable[..., Any]) -> None:
        """`call` is the compiled call of the model itself, whose path is empty."""
        self._parts, self._call = parts, call
        #: By path, and by whether the twin is split.
        self._made: dict[tuple[str, bool], Any] = {}
        #: By identity, the path at which each module was first met.
        self._paths: dict[int, str] = {}
        self.splits = Splits(self._descend)

    def allow_splits(self, main: Engine) -> None:
        if self._parts.automatic:
            self.splits.watch(main, "", main.subject.model)
            self._parts.on_part = self.splits.watch

    def _descend(self, path: str, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return real(self.of(path, module, split=True)(*args, **kwargs))

    def member(self, path: str, value: Any, automatic: bool) -> Any:
        """Return what stands for the attribute at `path`, whose value is `value`."""
        parts = self._parts
        if not isinstance(value, Module) or isinstance(value, SCRIPT_MODULE):
            return parts.method(path, value) if path in parts.named else value
        module = real(value)
        split = id(module) in self.splits.modules
        if path in parts.named or parts.lie_below(path):
            return self.of(path, module, split)
        if not automatic:
            return value
        # A module that stands at several paths has one twin, as `is` would tell.
        first = self._paths.setdefault(id(module), path)
        shared = real(self._made.get((first, split))) is module
        return self.of(first if shared else path, module, split)

    def of(self, path: str, module: Module, split: bool = False) -> Any:
        """Calling a twin that is `split` runs the module's own Python."""
        twin = self._made.get((path, split))
        fresh = twin is not None and real(twin) is module and vars(twin) is vars(module)
        if not fresh or type(twin).__bases__[1] is not type(module):
            twin = object.__new__(self._class(path, module, split))
            object.__setattr__(twin, "__dict__", vars(module))
            self._made[path, split] = twin
        return twin

    def _class(self, path: str, module: Module, split: bool) -> type:
        cls, parts, prefix = type(module), self._parts, f"{path}." * bool(path)
        call = functools.partial(parts.call, path, module) if path else self._call

        def __call__(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        @functools.wraps(cls.forward)
        def forward(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
            if has_forward_hooks(module) or cls.__call__ is not Module.__call__:
                return parts.call(f"{prefix}forward", module.forward, *args, **kwargs)
            return call(*args, **kwargs)

        def child(name: str, value: Any) -> Any:
            return self.member(prefix + name, value, parts.automatic)

        def __getattr__(twin: Any, name: str) -> Any:
            value = cls.__getattr__(twin, name)
            # A class may hand on the attributes of a submodule, which has dealt with them.
            return value if issubclass(type(value), _Twin) else child(name, value)

        def named(name: str) -> property:
            return property(lambda _: self.member(prefix + name, getattr(module, name), False))

        members: dict[str, Any] = {
            "__real__": staticmethod(lambda: module),
            "__module__": cls.__module__,
            "__class__": property(lambda _: cls),
            "__getattr__": __getattr__,
            "__hash__": lambda _: hash(module),
            "__eq__": lambda _, other: module == real(other),
            SUBMODULES: property(lambda _: _Submodules(vars(module)[SUBMODULES], child)),
            # Neither a twin nor its class may become a part of the model.
            "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
            **{name: _on_the_module(name) for name in _ON_THE_MODULE if hasattr(cls, name)},
        }
        if not split and (parts.automatic or not path or path in parts.named):
            members |= {"__call__": __call__, "forward": forward}
        for owner, _, name in (each.rpartition(".") for each in parts.named):
            if owner == path and hasattr(cls, name) and name != "forward":
                members[name] = named(name)
        return types.new_class(cls.__name__, (_Twin, cls), {}, lambda space: space.update(members))
