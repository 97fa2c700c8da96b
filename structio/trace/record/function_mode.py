"""The torch function mode of a trace.

The recorder sees operations. This mode sees the calls that learn something of a tensor, or change
it, without running one: `tolist`, `numpy`, `data_ptr`, `requires_grad` and their like.
"""

import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from structio.torch_private import autograd, dispatch, subclasses
from structio.trace.python.observer import Observer
from structio.trace.python.patches import unpatched
from structio.trace.record import attention, history
from structio.trace.record.addresses import TakenAddresses
from structio.trace.record.calls import HANDLERS, SUBSCRIPTS, cond
from structio.trace.record.layout_use import WATCHED_CALLS
from structio.trace.record.memory import External
from structio.trace.record.recorder import Recorder
from structio.trace.record.tape import Args, Kwargs
from structio.trace.sizes import leaks
from structio.trace.sizes.numbers import VaryingFloat, VaryingInt
from structio.trace.sizes.queries import QUERIES, SHAPE_QUERIES
from structio.trace.sizes.symbols import Function

if TYPE_CHECKING:
    from structio.trace.record.arrays import Arrays

#: The classes of functions and methods that are written in C.
_WRITTEN_IN_C = frozenset(map(type, (len, list.append, list.__len__, [].__len__)))
#: The classes of the arguments that bring no code of the model's with them.
_PLAIN = frozenset(
    {Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.memory_format}
    | {int, float, bool, str, type(None), type(...), VaryingInt, VaryingFloat}
)
_NOT_PLAIN = object()


class FunctionMode(TorchFunctionMode):
    """Sends the functions in `HANDLERS` and `QUERIES` to their handlers, and calls all others."""

    def __init__(self, recorder: Recorder, observer: Observer) -> None:
        super().__init__()
        self.recorder, self.observer = recorder, observer
        #: The identities of the tensors that the model has looked at in any way.
        self.seen: set[int] = set()
        self.asked_for_gradients = False
        #: The tensors from outside whose place in their storage the model has asked for.
        self.offsets: set[External] = set()
        self.addresses = TakenAddresses(recorder)
        self.fast_paths = attention.FastPaths(recorder, self.forward)
        self._arrays: Arrays | None = None
        #: Where sizes may vary, the model's calls of torch, with the numbers that each passed.
        self.calls: list[tuple[Any, ...]] = []
        #: The function of torch's, written in Python, whose own calls are being followed.
        self._inside: object = None
        recorder.mode.function_mode = self
        observer.on_hashed = recorder.layout_use.note_hash
        recorder.memory.symbols.on_text = lambda node: observer.texts.add(node, observer.origin())

    @property
    def arrays(self) -> "Arrays":
        """Made on first use, since NumPy need not be installed."""
        if self._arrays is None:
            from structio.trace.record.arrays import Arrays

            self._arrays = Arrays(self.recorder)
            self.observer.on_extension = self._arrays.on_extension
        return self._arrays

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.seen.update(map(id, args), map(id, kwargs.values()))
        if type(func) in _WRITTEN_IN_C and (func not in HANDLERS or func in SUBSCRIPTS):
            result = self.recorder.without_hooks(self._call_if_plain, func, args, kwargs)
            if result is not _NOT_PLAIN:
                return result
        if types and subclasses.takes_function(types):
            return NotImplemented
        return self._call(unpatched(func, sys._getframe(1)), args, kwargs)

    def _call_if_plain(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a call, unless an argument, a mode or autocast could lead it to the model's code."""
        is_alone = dispatch.dispatch_mode_count() == 1 and not dispatch.function_mode_count()
        is_plain = _PLAIN.issuperset(map(type, leaks.items_in((args, kwargs))))
        if is_alone and is_plain and not dispatch.autocast_enabled():
            return self._call(func, args, kwargs)
        return _NOT_PLAIN

    def _call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        recorder = self.recorder
        if autograd.differentiating():
            raise recorder.refuse(history.DERIVATIVES)
        result = None
        try:
            result = self._answer(func, args, kwargs)
            return result
        finally:
            if func in WATCHED_CALLS or "memory_format" in kwargs:
                recorder.privately(recorder.layout_use.note_call, func, args, kwargs, result)

    def _answer(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        recorder, symbols = self.recorder, self.recorder.memory.symbols
        if not recorder.tape.numbers and not symbols.enabled:
            return self._handle(func, args, kwargs)
        if not recorder.visible_calls and func not in SHAPE_QUERIES:
            self.calls.append((func, *leaks.numbers_in((args, kwargs))))
        if autograd.transforming() or recorder.mode.is_covered():  # These read sizes unseen.
            recorder.privately(symbols.fix_all)
            return self._handle(func, args, kwargs)
        recorder.visible_calls += 1
        try:
            query = QUERIES.get(func) if symbols.enabled else None
            answer = query(recorder, func, *args, **kwargs) if query else NotImplemented
            return self._handle(func, args, kwargs) if answer is NotImplemented else answer
        except Exception as error:
            # The model may catch this and go another way, which holds only for these sizes.
            if not isinstance(error, TypeError):
                recorder.privately(symbols.fix_all)
            raise
        finally:
            recorder.visible_calls -= 1

    def _handle(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        handler = cond if dispatch.is_cond(func) else HANDLERS.get(func)
        if handler is not None:
            return handler(self, func, *args, **kwargs)
        return self.forward(func, args, kwargs)

    def forward(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make an intercepted call. Python code may ask for sizes, so the mode stays on in it."""
        varying = self.recorder.tape.numbers and self.recorder.memory.symbols.enabled
        # If a method calls the one that it overrides, torch reports that under the same function.
        if type(func) is not FunctionType or not varying or func is self._inside:
            return func(*args, **kwargs)
        if not self.observer.is_observing():
            self.recorder.privately(self.recorder.sizes.fix, (args, kwargs))
            return func(*args, **kwargs)
        outer, self._inside = self._inside, func
        try:
            with self, self.observer.hiding_modes_once():
                return func(*args, **kwargs)
        finally:
            self._inside = outer

    def check_unfollowed(self) -> None:
        """Check the values that the model turned into text, or gave to NumPy for good."""
        symbols = self.recorder.memory.symbols
        for subject, origin in self.observer.texts.used():
            self.recorder.tape.origin = origin
            with symbols.at(origin):
                if isinstance(subject, Tensor):
                    self.recorder.check_value(subject)
                else:
                    subject.escape()
        if self._arrays is not None:
            self._arrays.check_unreturned(self.observer.snapshot)

    def roll_back(self, others_ran: bool) -> None:
        if self._arrays is not None:
            self._arrays.roll_back(others_ran)
