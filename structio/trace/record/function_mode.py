"""The torch function mode of a trace.

The recorder sees operations. This mode sees the calls that learn something of a tensor, or change
it, without running one: `tolist`, `numpy`, `data_ptr`, `requires_grad` and their like.
"""

import copy
import sys
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from structio.errors import TraceError
from structio.state.libraries import models_frame, module_of
from structio.torch_private import autograd, dispatch, subclasses
from structio.trace.python.observer import Observer
from structio.trace.python.patches import unpatched
from structio.trace.record import aliasing, attention, history, indexing
from structio.trace.record.addresses import RAW_MEMORY, TakenAddresses
from structio.trace.record.layout_use import WATCHED_CALLS, spellings
from structio.trace.record.memory import External
from structio.trace.record.overlap import share_elements
from structio.trace.record.recorder import Recorder
from structio.trace.record.tape import Args, Kwargs, instances_in, tensors_in
from structio.trace.sizes import leaks
from structio.trace.sizes.numbers import SYMBOLIC, VaryingFloat, VaryingInt, is_varying
from structio.trace.sizes.queries import QUERIES, SHAPE_QUERIES
from structio.trace.sizes.symbols import Function

if TYPE_CHECKING:
    from structio.trace.record.arrays import Arrays

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
#: The classes of functions and methods that are written in C.
_WRITTEN_IN_C = frozenset(map(type, (len, list.append, list.__len__, [].__len__)))
#: The classes of the arguments that bring no code of the model's with them.
_PLAIN = frozenset(
    {Tensor, torch.nn.Parameter, torch.dtype, torch.device, torch.memory_format}
    | {int, float, bool, str, type(None), type(...), VaryingInt, VaryingFloat}
)
_NOT_PLAIN = object()


class FunctionMode(TorchFunctionMode):
    """Sends the functions in `_HANDLERS` and `QUERIES` to their handlers, and calls all others."""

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
        if type(func) in _WRITTEN_IN_C and (func not in _HANDLERS or func in _INDEXING):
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
        handler = _cond if dispatch.is_cond(func) else _HANDLERS.get(func)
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

    def roll_back(self) -> None:
        if self._arrays is not None:
            self._arrays.roll_back()


# Values that Python or NumPy reads.


def _read(mode: FunctionMode, func: Function, tensor: Tensor) -> object:
    return mode.recorder.privately(lambda: func(mode.recorder.check_value(tensor)))


def _text(mode: FunctionMode, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> object:
    """Serve `repr` and `format`. The values are checked only if the text is more than printed."""
    current = mode.recorder.memory.current
    text = mode.recorder.privately(lambda: func(current(tensor), *args, **kwargs))
    mode.observer.texts.add(tensor.clone(), mode.observer.origin())
    return text


def _from_data(mode: FunctionMode, func: Function, *args: Any, **kwargs: Any) -> object:
    """`torch.tensor([a, n])` would read tensors and symbols unseen. Join them by operations."""
    recorder = mode.recorder
    position = int(func in (Tensor.new_tensor, Tensor.new))
    data = _as_lists(args[position] if len(args) > position else kwargs.get("data"))
    if isinstance(data, list) and recorder.memory.exposed:
        mode.arrays.note_reads(data)
    follows_symbols = (
        recorder.visible_calls and func is not Tensor.new
    )  # `new` may take them as sizes.
    hidden = (Tensor, *SYMBOLIC) if follows_symbols else Tensor
    if isinstance(data, Tensor) or not instances_in(data, hidden):
        return func(*args, **kwargs)
    recorder.privately(recorder.sizes.fix, tensors_in(data))
    with recorder.memory.symbols.paused():
        like = recorder.privately(lambda: func(*args, **kwargs))
    recorder.uses_defaults = True

    def flattened(item: Any) -> Tensor:
        if isinstance(item, list) and item:
            return torch.cat([flattened(inner) for inner in item])
        make: Function = torch.scalar_tensor if isinstance(item, SYMBOLIC) else torch.as_tensor
        return torch.reshape(make(item, dtype=like.dtype, device=like.device), [-1])

    return flattened(data).reshape(like.shape)


def _as_lists(data: object) -> object:
    """Turn nested sequences of any class, such as a `deque`, into lists."""
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | memoryview):
        return [_as_lists(item) for item in data]
    return data


def _index(
    mode: FunctionMode, func: Function, tensor: Tensor, index: object, *value: object
) -> object:
    if indexing.has_hidden_read(index):
        return indexing.subscript(mode.recorder, func, tensor, index, *value)
    return func(tensor, index, *value)


def _cond(
    mode: FunctionMode,
    func: Function,
    flag: object,
    then: Function,
    other: Function,
    operands: Args,
) -> object:
    """Serve `torch.cond` as a Python branch."""
    with mode:
        return (then if flag else other)(*operands)


def _to_numpy(
    mode: FunctionMode, func: Function, tensor: Tensor, *args: Any, **kwargs: Any
) -> object:
    mode.recorder.privately(lambda: func(tensor.detach(), *args, **kwargs))  # For eager's errors.
    return mode.arrays.expose(tensor.cpu().resolve_conj().resolve_neg())


def _to_bare_array(
    mode: FunctionMode, func: Function, tensor: Tensor, *args: Any, **kwargs: Any
) -> object:
    """Serve `numpy.asarray(tensor)`, whose result is a plain array that cannot be followed."""
    mode.arrays.note_unseen_read(tensor)
    current = mode.recorder.memory.current
    copy = mode.recorder.privately(lambda: current(tensor).clone())
    array = mode.recorder.privately(lambda: func(copy, *args, **kwargs))
    if mode.recorder.privately(lambda: mode.arrays.watch(tensor, copy.numpy(force=True))):
        mode.arrays.exposed.append(tensor)  # The copy would miss a later write to the tensor.
    return array


# Where a tensor lies in memory.


def _strided(mode: FunctionMode, func: Function, *args: Any, **kwargs: Any) -> object:
    """An offset counts from the start of the storage, which is safe if the model asked for it."""
    tensor = args[0] if args else kwargs.get("input", kwargs.get("self"))
    numbers = [arg for arg in args if not isinstance(arg, Tensor)]
    offset = numbers[2] if len(numbers) > 2 else kwargs.get("storage_offset")
    memory = mode.recorder.memory
    outside = memory.externals.get(mode.recorder.privately(memory.value_of, tensor).root)
    if offset is not None and outside is not None and outside not in mode.offsets:
        raise mode.recorder.refuse("uses a strided view that may reach outside its tensor")
    return func(*args, **kwargs)


def _offset(mode: FunctionMode, func: Function, tensor: Tensor) -> object:
    memory = mode.recorder.memory
    value = mode.recorder.privately(memory.value_of, tensor)
    mode.recorder.privately(aliasing.fix_offset, memory.symbols, value)
    if value.root in memory.externals:
        mode.offsets.add(memory.externals[value.root])
    return func(tensor)


def _address(mode: FunctionMode, func: Function, tensor: Tensor) -> object:
    return mode.recorder.privately(mode.addresses.of, tensor)


def _set_data(mode: FunctionMode, func: Function, tensor: Tensor, data: Tensor) -> None:
    memory = mode.recorder.memory

    def rebind() -> None:
        if memory.value_of(data) is memory.value_of(tensor):
            return  # As `module.to(device)` does, for a module that is already there.
        external = memory.externals.get(memory.value_of(tensor))
        if external is not None and external.tensor is tensor:
            raise TraceError(f"assigns to {external.name}.data. Write it with .copy_() instead")
        func(tensor, data)
        memory.assign(tensor, memory.value_of(data))

    mode.recorder.privately(rebind)


def _copy(mode: FunctionMode, func: Function, tensor: Tensor, memo: dict[int, Any]) -> object:
    """Serve `copy.deepcopy`, which would keep the sharing among the tensors that it copies."""
    earlier = [x for x in memo.get(id(memo), ()) if isinstance(x, Tensor)]
    if mode.recorder.privately(lambda: any(share_elements(tensor, x) for x in earlier)):
        raise mode.recorder.refuse("deep-copies a tensor that shares memory with another. Clone it")
    made = memo[id(tensor)] = tensor.clone()
    vars(made).update(copy.deepcopy(vars(tensor), memo))
    return made


# Autograd, for which a trace builds no graph.


def _gradient(mode: FunctionMode, func: Function, tensor: Tensor) -> object:
    """Serve `grad`. Whether a weight has one is a setting that each call compares."""

    def gradient_is_absent() -> bool:
        return (found := held()) is None or found.grad is None

    if mode.recorder.memory.locate(tensor, False):
        held = weakref.ref(tensor)
        mode.observer.settings.add(gradient_is_absent)
    return func(tensor)


def _requires_grad(mode: FunctionMode, func: Function, tensor: Tensor) -> object:
    asker = module_of(models_frame())
    if asker.startswith(history.DIFFERENTIATORS):
        raise mode.recorder.refuse(history.DERIVATIVES)
    if asker in attention.MODULES:  # It has already asked for grad mode.
        mode.asked_for_gradients = True
    else:
        _rely_on_history(mode, tensor)
    return mode.recorder.history.requires_grad(tensor)


def _rely_on_history(mode: FunctionMode, tensor: Tensor) -> None:
    """Note that the answer depends on which tensors require gradients, and perhaps on grad mode."""
    mode.asked_for_gradients = True
    memory = mode.recorder.memory
    if (value := memory.known(tensor)) and (value not in memory.externals or value.writes):
        mode.observer.settings.add(torch.is_grad_enabled)


def _graph(mode: FunctionMode, func: Function, tensor: Tensor) -> object:
    """Serve `grad_fn` and `is_leaf`, where eager would have no graph to show either."""
    _rely_on_history(mode, tensor)
    past = mode.recorder.history
    if past.has_history(tensor) or (id(tensor) in past.originals and past.requires_grad(tensor)):
        raise mode.recorder.refuse(
            "looks at a tensor's autograd history, which a program does not have. "
            "Call it under torch.no_grad(), with arguments that require no gradient"
        )
    return func(tensor)


def _await_gradient(
    mode: FunctionMode, func: Function, tensor: Tensor, *hook: Any, **named: Any
) -> object:
    """No gradient ever reaches a tensor of the call, so there is none to retain or to hook."""
    if tensor.requires_grad or not mode.recorder.history.requires_grad(tensor):
        return func(tensor, *hook, **named)
    return RemovableHandle(OrderedDict()) if hook or named else None


# The rest.


def _attend(mode: FunctionMode, func: Function, *args: Any, **kwargs: Any) -> object:
    """Multiply the query by a scale that varies, since attention takes only a plain number.

    In sixteen bits the product could overflow, and unless the scale is positive the kernel's causal
    mask gives NaN. Such a scale is fixed.
    """
    scale: Any = kwargs.get("scale")
    query: Any = args[0] if args else kwargs.get("query")
    is_wide = isinstance(query, Tensor) and query.dtype in (torch.float32, torch.float64)
    if is_varying(scale) and is_wide and not dispatch.autocast_enabled() and scale > 0:
        kwargs = {name: value for name, value in kwargs.items() if args or name != "query"}
        args, kwargs["scale"] = (query * scale, *args[1:]), 1.0
    return func(*args, **kwargs)


def _unfollowed(mode: FunctionMode, func: Function, *args: Any, **kwargs: Any) -> object:
    """Call a function with the mode off. It asks for no size, and torch 2.11 breaks otherwise."""
    return func(*args, **kwargs)


def _refusing(problem: str) -> Function:
    def refuse(mode: FunctionMode, *args: Any, **kwargs: Any) -> None:
        raise mode.recorder.refuse(problem)

    return refuse


def _fast_path(mode: FunctionMode, func: Function, *args: Any, **kwargs: Any) -> object:
    return attention.SUBSTITUTES[func](mode.fast_paths, func, *args, **kwargs)


_RAW = _refusing(RAW_MEMORY)
_STORAGE = _refusing("looks at the storage, or raw memory, of a tensor. Compare data_ptr() instead")
_GRADIENTS = _refusing(history.DERIVATIVES)
_tensor: Any = Tensor
_HANDLED: dict[Function, tuple[object, ...]] = {
    _read: (Tensor.tolist, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__),
    _text: (Tensor.__repr__, Tensor.__format__),
    _from_data: (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new),
    _index: _INDEXING,
    _to_numpy: (Tensor.numpy,),
    _to_bare_array: (Tensor.__array__,),
    _strided: spellings("as_strided as_strided_ as_strided_copy as_strided_scatter"),
    _offset: (Tensor.storage_offset,),
    _address: (Tensor.data_ptr,),
    _STORAGE: (Tensor.untyped_storage, Tensor.storage, Tensor.is_set_to),
    _RAW: (Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.apply_, Tensor.map_, Tensor.map2_),
    _refusing("asks for a view's base. Pass that tensor"): autograd.BASE_QUERIES,
    _refusing("asks for a tensor's version. Compare its values"): (autograd.VERSION_QUERY,),
    _set_data: (_tensor.data.__set__,),
    _copy: (Tensor.__deepcopy__,),
    _GRADIENTS: (Tensor.backward, torch.autograd.backward, torch.autograd.grad, autograd.make_dual),
    _gradient: (_tensor.grad.__get__,),
    _requires_grad: (_tensor.requires_grad.__get__,),
    _graph: (_tensor.grad_fn.__get__, _tensor.is_leaf.__get__),
    _await_gradient: (Tensor.retain_grad, Tensor.register_hook),
    _attend: (torch.nn.functional.scaled_dot_product_attention,),
    _unfollowed: (torch.unique, torch.unique_consecutive),
    _fast_path: (*attention.SUBSTITUTES,),
}
#: Each handler takes the mode, the function that the model called, and that function's arguments.
_HANDLERS = {func: handler for handler, funcs in _HANDLED.items() for func in funcs}
