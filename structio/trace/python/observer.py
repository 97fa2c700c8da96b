"""The profile function that sees which functions run during a trace, and what they ask for.

Python calls it as each function begins and ends, whether that is written in Python or in C.
"""

import contextlib
import os
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from structio.program import Origin
from structio.state.libraries import is_ours, module_of
from structio.state.readers import objects_near, original_code
from structio.torch_private import attention, dispatch
from structio.torch_private.tensors import unsupported_tensor
from structio.trace.python import ctypes_calls, printing, resources, spelling
from structio.trace.python.bytecode import REFLECTION, Usage, usage_of
from structio.trace.python.call_arguments import attribute_name
from structio.trace.python.collector import collector, enter_for_all_traces, following_the_collector
from structio.trace.python.external_io import ExternalIO
from structio.trace.python.flow import Flow
from structio.trace.python.resources import Resource
from structio.trace.python.settings import AskedSettings, is_main_thread
from structio.trace.python.snapshot import Snapshot
from structio.trace.python.texts import Texts
from structio.trace.recovery import profiling

_RESEEDS = "reseeds a random generator, which a program cannot do. Seed it before the call"
_REFUSED_CALLS = {
    "Generator.manual_seed": _RESEEDS,
    "Generator.set_state": _RESEEDS,
    "Generator.seed": _RESEEDS,
    "_to_dlpack": "exports a tensor through DLPack, where its values cannot be followed",
}
#: Only a function in C with one of these names can be one that prints.
_PRINTING = frozenset({"print", "warn", "write", "writelines", "flush"})
_HASHING = torch.Tensor.__hash__.__code__
#: Stands for code that has not run yet.
_NEW = Usage(frozenset())


class Observer:
    """Passes what one run does in Python on to the snapshot, the flow and the check of I/O."""

    def __init__(self, snapshot: Snapshot, assume_constant: bool = False) -> None:
        self.snapshot = snapshot
        #: Told of something that the model must not do.
        self.refuse: Callable[[str], object] = lambda problem: None
        #: Told of each function of an extension that the model calls.
        self.on_extension: Callable[[types.FrameType, Any], None] | None = None
        #: Told of each tensor that the model loads from a file.
        self.on_loaded: Callable[[torch.Tensor], object] = lambda tensor: None
        #: Told of each result of a function that has an `lru_cache`.
        self.on_cached: Callable[[object], None] = lambda result: None
        #: Told of each tensor that is hashed, as a key is.
        self.on_hashed: Callable[[torch.Tensor], None] = lambda tensor: None
        self._spelling = spelling.current.get()
        self._flow = Flow()
        self.texts = Texts(self._flow)
        self._asked = AskedSettings(self._flow)
        self.settings = self._asked.found
        self.io = ExternalIO(snapshot, self._flow, self.settings, self.origin, assume_constant)
        self._exits = contextlib.ExitStack()
        #: By the `id` of each code object that has run, whose hash is slow. None is for structio's.
        self._usages: dict[int, Usage | None] = {}
        #: Those code objects are kept alive, so that no other gets the same `id`.
        self._codes: list[types.CodeType] = []
        #: By the same key, a callback for the function's result.
        self._on_return: dict[int, Callable[[object], None]] = {}
        #: By the same key, what a library's function uses outside the program.
        self._resources: dict[int, Resource | None] = {}
        #: The same for each function in C that was called, by its module or class and its name.
        self._native_resources: dict[tuple[str | type, str], Resource | None] = {}
        #: The frame of a call that goes unobserved, and the event that began that call.
        self._paused: types.FrameType | None = None
        self._paused_by = ""
        #: While a file of tensors is loaded, the context that hides that from torch's modes.
        self._loading: contextlib.ExitStack | None = None
        self._top: types.FrameType | None = None
        #: The function modes that are off their stack until a function in C returns.
        self._hidden: list[torch.overrides.TorchFunctionMode] = []
        self._hiding = False
        self._module_names: dict[int, str] = {}

    @contextlib.contextmanager
    def active(self, top: types.FrameType) -> Iterator[None]:
        """Observe this thread. Frames from `top` outwards are not the model's."""
        self._top = top
        try:
            with following_the_collector(), self._exits, profiling(self._event):
                yield
                if sys.getprofile() != self._event and self.io.refusal is None:
                    self.refuse("stops the profiler by which a trace finds the state that it reads")
        except Exception:
            if self.io.refusal is None:
                raise
        finally:
            self._top = None
        self._flow.finish()
        if self._flow.compares_with_main_thread:
            self.settings.add(is_main_thread)
        self.io.finish()

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._paused is not None:
            if frame is self._paused and event != "c_call":
                self._resume(frame, event, argument)
            return
        usage = self._usages.get(id(frame.f_code), _NEW)
        if event == "c_return":
            while self._hidden and not collector.running:
                dispatch.push_function_mode(self._hidden.pop())
        elif (usage is None and not self._flow.consumers) or collector.running:
            return
        elif event == "call":
            self._python_call(frame, usage)
        elif usage is _NEW:
            self._enter(frame)
        elif event == "c_call":
            self._native_call(frame, argument, usage)
        elif event == "return" and usage is not None:
            if usage.reflects_anywhere:
                self._reflect(frame, usage)
            if id(frame.f_code) in self._on_return:
                with dispatch.unobserved():
                    self._on_return[id(frame.f_code)](argument)

    def _pause(self, frame: types.FrameType, event: str) -> None:
        """Observe nothing until the end of the call that `event` begins, such as one of `print`."""
        self._paused, self._paused_by = frame, event
        self.io.pause_count()
        self.texts.printing = [*self._flow.given(frame.f_back if event == "call" else frame)]

    def _resume(self, frame: types.FrameType, event: str, result: object) -> None:
        """Take up observing again, if `event` ends the call that goes unobserved."""
        if (event == "return") == (self._paused_by == "call"):
            values, self.texts.printing, self._paused = self.texts.printing, None, None
            self.io.resume_count()
            if values and event == "return" and result is not None:  # `pformat` returns a text.
                for value in values:
                    self._flow.returned(value, frame)
            if self._loading is not None:
                with self._loading:
                    for tensor in objects_near(result, torch.Tensor):
                        if not unsupported_tensor(tensor):
                            self.on_loaded(tensor)
                self._loading = None

    def _load(self, frame: types.FrameType) -> None:
        """Let a function load tensors unobserved. They become constants of the trace."""
        self.io.python_call(frame, resources.READ)
        self._flow.python_call(frame)
        self._pause(frame, "call")
        self._loading = self._exits.enter_context(contextlib.ExitStack())
        self._loading.enter_context(dispatch.unobserved())

    def _python_call(self, frame: types.FrameType, usage: Usage | None) -> None:
        if usage is _NEW:
            module = module_of(frame)
            if printing.code_prints(frame.f_code, module):
                self._pause(frame, "call")
                return
            if (module, frame.f_code.co_name) in resources.TENSOR_LOADERS:
                self._load(frame)
                return
            usage = self._enter(frame)
        if self._flow.consumers:
            self._flow.python_call(frame)
        if frame.f_code is _HASHING:
            self.on_hashed(frame.f_locals["self"])
        resource = self._resources.get(id(frame.f_code))
        if resource is resources.SETTING:
            self._asked.python_call(frame)
        elif resource:
            self.io.python_call(frame, resource)
        if usage is not None and usage.reflects_anywhere:
            self._reflect(frame, usage)
        # This comes last, since reading the frame's variables again would undo what it sets.
        if usage is not None and self._spelling and self._spelling.awaited:
            self._spelling.enter(frame)

    def _enter(self, frame: types.FrameType) -> Usage | None:
        """Find what a function can reach and use, as it runs for the first time."""
        code, module = frame.f_code, module_of(frame)
        self._codes.append(code)
        if is_ours(module) and code is not ctypes_calls.call.__code__:
            self._usages[id(code)] = None
            return None
        usage = self._usages[id(code)] = usage_of(original_code(code), module)
        if (module, code.co_name) == dispatch.COMPILE_WRAPPER:
            enter_for_all_traces(lambda: torch.compiler.set_stance("force_eager"))
        with dispatch.unobserved():
            self.snapshot.enter(code, frame.f_globals, usage)
            self.io.take_in()
            if usage.in_library:
                self._resources[id(code)] = resources.python_resource(module, code.co_name)
                if module == "ctypes":  # It may load a library, or make a class of functions.
                    self._on_return[id(code)] = lambda result: ctypes_calls.make_visible()
                return usage
            self.io.enter(frame, usage)
        if "set_grad_enabled" in code.co_names:  # Whether that changes the mode depends on it.
            self.settings.add(torch.is_grad_enabled)
        if code in self.snapshot.caches:
            self._on_return[id(code)] = self.on_cached
        return usage

    def _reflect(self, frame: types.FrameType, usage: Usage) -> None:
        with dispatch.unobserved():
            self.snapshot.reflect(frame, usage)
            self.io.take_in()

    def _native_call(
        self, frame: types.FrameType, function: types.BuiltinFunctionType, usage: Usage | None
    ) -> None:
        if function.__name__ in _PRINTING and printing.prints(function):
            self._pause(frame, "c_call")
            return
        if self._flow.consumers:
            self._flow.native_call(frame, function)
        if usage is None:
            return
        name = function.__qualname__
        if self._hiding and name.startswith("_has_torch_function"):
            self._hiding = False
            self._hidden = [
                dispatch.pop_function_mode() for _ in range(dispatch.function_mode_count())
            ]
            return
        key = function.__module__ or type(function.__self__), name
        if key not in self._native_resources:
            self._native_resources[key] = resources.native_resource(function)
        resource = self._native_resources[key]
        if resource is resources.SETTING:
            self._asked.native_call(frame, function)
            if function is os.cpu_count:  # The C library reads a file for it, which must not count.
                self._pause(frame, "c_call")
        elif resource:
            self.io.native_call(frame, function, resource)
        elif name in REFLECTION or name.endswith("__reduce_ex__"):
            if name.endswith("attr") and (attribute := attribute_name(frame)):
                with dispatch.unobserved():
                    self.snapshot.look_up(attribute)
                    self.io.take_in()
                    if function is getattr:
                        self.io.look_up(frame, attribute)
            elif usage.reflects_by_call or usage.reflects_anywhere:
                self._reflect(frame, usage)
        elif function is time.sleep:
            self.io.sleep(frame)
        elif name in _REFUSED_CALLS:
            self.refuse(_REFUSED_CALLS[name])
        elif function is torch.overrides.has_torch_function and frame.f_code in attention.CALLERS:
            # It would see the trace's mode and leave eager's fast path, whose results differ.
            self._hidden = [dispatch.pop_function_mode()]
        elif self.on_extension is not None:
            self.on_extension(frame, function)

    def is_observing(self) -> bool:
        return self._paused is None and sys.getprofile() == self._event and not collector.running

    @contextlib.contextmanager
    def hiding_modes_once(self) -> Iterator[None]:
        """Have the next of torch's functions that looks for a function mode find none."""
        self._hiding = True
        try:
            yield
        finally:
            self._hiding = False

    def users_code(self) -> Iterator[types.CodeType]:
        """Yield the code that has run, except that of libraries."""
        return (code for code, usage in self.snapshot.entered if not usage.in_library)

    def native_modules(self) -> set[str]:
        """Name the modules whose functions written in C the model has called."""
        found = set()
        for home, name in self._native_resources:
            if isinstance(home, type):
                methods = (vars(cls).get(name.rpartition(".")[2]) for cls in home.__mro__)
                owners = (getattr(method, "__objclass__", None) for method in methods)
                home = next(filter(None, owners), home).__module__
            found.add(home)
        return found

    def origin(self) -> Origin:
        """Return the innermost module being run, and the innermost line of the user's code."""
        module: str | None = None
        fallback = found = None
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._top and (module is None or found is None):
            code = frame.f_code
            if code is dispatch.MODULE_CALL:
                module = self._name(frame.f_locals["self"]) if module is None else module
            elif found is None and (usage := self._usages.get(id(code))) is not None:
                if not usage.in_library:
                    found = code.co_filename, frame.f_lineno
                elif fallback is None and code.co_name == "forward":
                    fallback = code.co_filename, frame.f_lineno
            frame = frame.f_back
        return Origin(module or "", *(found or fallback or ()))

    def _name(self, module: torch.nn.Module) -> str:
        if id(module) not in self._module_names:
            place = self.snapshot.places.get(id(module))
            self._module_names[id(module)] = place.name if place else type(module).__name__
        return self._module_names[id(module)]
