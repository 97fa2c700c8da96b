"""Watch the Python that runs during a trace: which functions, and what they ask of torch."""

import builtins
import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from structio.program import Origin
from structio.state.libraries import is_library, is_ours
from structio.torch_private import dispatch
from structio.trace.python.bytecode import REFLECTION, Usage, usage_of
from structio.trace.python.collector import collector, following_the_collector
from structio.trace.python.snapshot import Snapshot
from structio.trace.python.texts import Texts

#: Settings of the thread or process that matter only to a model that asks for them.
SETTINGS: tuple[Callable[[], Any], ...] = (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch.is_inference_mode_enabled,
)
#: These save and restore settings without depending on them.
_SETTING_KEEPERS = ("torch.autograd", "torch.utils", "torch.amp")
_RESEEDS = "reseeds a random generator, which a program cannot do. Seed it before the call"
_REFUSED_CALLS = {
    "Generator.manual_seed": _RESEEDS,
    "Generator.set_state": _RESEEDS,
    "Generator.seed": _RESEEDS,
    "_to_dlpack": "exports a tensor through DLPack, where its values cannot be followed",
}
_PRINTING = ("print", "warn", "write")
_ASIDE = ("importlib._bootstrap", "_frozen_importlib", "logging.", "pprint.")
_ENCODER = torch.nn.TransformerEncoder.forward.__code__


class Observer:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.settings: set[Callable[[], Any]] = set()
        #: Told of something that the model must not do.
        self.refuse: Callable[[str], object] = lambda problem: None
        #: Told of each function of an extension that the model calls.
        self.on_extension: Callable[[types.FrameType, Any], None] | None = None
        self.texts = Texts()
        self._exits = contextlib.ExitStack()
        self._usages: dict[types.CodeType, Usage | None] = {}
        #: The frame of a call that goes unobserved, and the event that began that call.
        self._aside: types.FrameType | None = None
        self._aside_event = ""
        self._top: types.FrameType | None = None
        self._hidden: Any = None
        self._module_names: dict[int, str] = {}

    @contextlib.contextmanager
    def active(self, top: types.FrameType) -> Iterator[None]:
        """Observe this thread. Frames from `top` outwards are not the model's."""
        previous: Any = sys.getprofile()
        gradients = torch.is_grad_enabled()
        self._top = top
        self._exits.enter_context(following_the_collector())
        sys.setprofile(self._event)
        try:
            yield
            if sys.getprofile() != self._event:
                self.refuse("stops the profiler by which a trace finds the state that it reads")
            if torch.is_grad_enabled() != gradients:
                self.refuse("leaves grad mode changed. Use `with torch.no_grad():` instead")
        finally:
            torch.set_grad_enabled(gradients)
            sys.setprofile(previous if callable(previous) else None)
            if previous is not None and not callable(previous):
                previous.enable()  # cProfile installs itself from C.
            self._exits.close()
            self._top = None

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if collector.running:
            return
        if self._aside is not None:
            if frame is self._aside and event in ("return", "c_return", "c_exception"):
                self._step_back(frame, event)
            return
        if (event == "c_call" and argument.__name__ in _PRINTING) or (
            event == "call" and frame.f_code not in self._usages and _is_no_part_of_the_model(frame)
        ):
            self._aside, self._aside_event = frame, event
            return
        code = frame.f_code
        if code not in self._usages:
            self._enter(frame)
        elif event == "c_call":
            self._native_call(frame, argument)
            return
        elif event == "c_return" and self._hidden is not None:
            dispatch.push_function_mode(self._hidden)
            self._hidden = None
        usage = self._usages[code]
        if usage is not None and usage.reflects_anywhere and event in ("call", "return"):
            with dispatch.unobserved():
                self.snapshot.reflect(frame, usage)

    def _step_back(self, frame: types.FrameType, event: str) -> None:
        """Take up observing again, if `event` ends the call that was left aside."""
        if (event == "return") == (self._aside_event == "call"):
            self._aside = None
            if self.texts.unprinted and "importlib" not in str(frame.f_globals.get("__name__")):
                self.texts.printing(frame)

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if (module, code.co_name) == dispatch.COMPILE_WRAPPER:
            self._exits.enter_context(torch.compiler.set_stance("force_eager"))
        if "set_grad_enabled" in code.co_names and not is_library(module):
            self.settings.add(torch.is_grad_enabled)  # What it sets may be a change next time.
        usage = self._usages[code] = None if is_ours(module) else usage_of(code, module)
        if usage is not None:
            with dispatch.unobserved():
                self.snapshot.enter(code, frame.f_globals, usage)

    def _native_call(self, frame: types.FrameType, function: Any) -> None:
        usage = self._usages[frame.f_code]
        if usage is None:
            return
        name = function.__qualname__
        if name in REFLECTION or name.endswith("__reduce_ex__"):
            if usage.reflects_by_call or usage.reflects_anywhere:
                with dispatch.unobserved():
                    self.snapshot.reflect(frame, usage)
        elif name in _REFUSED_CALLS:
            self.refuse(_REFUSED_CALLS[name])
        elif function in SETTINGS:
            if not frame.f_globals.get("__name__", "").startswith(_SETTING_KEEPERS):
                self.settings.add(function)
        elif frame.f_code is _ENCODER and function is torch.overrides.has_torch_function:
            # It would see the trace's mode and leave eager's path, which zeroes padded rows.
            self._hidden = dispatch.pop_function_mode()
        elif self.on_extension is not None:
            self.on_extension(frame, function)

    def origin(self) -> Origin:
        """Return the innermost module being run, and the innermost line of the user's code."""
        module: str | None = None
        fallback = found = None
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._top and (module is None or found is None):
            code = frame.f_code
            if code is dispatch.MODULE_CALL:
                module = self._name(frame.f_locals["self"]) if module is None else module
            elif found is None and self._usages.get(code) is not None:
                if not is_library(frame.f_globals.get("__name__")):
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


def _is_no_part_of_the_model(frame: types.FrameType) -> bool:
    """Whether a function imports, logs, or is someone's replacement for `print`."""
    module = str(frame.f_globals.get("__name__"))
    return f"{module}.".startswith(_ASIDE) or frame.f_code is getattr(
        builtins.print, "__code__", None
    )
