"""Handlers for the calls that learn something of a tensor, or change it, with no operation."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from structio.errors import TraceError
from structio.state.libraries import models_frame, module_of
from structio.torch_private import autograd, dispatch
from structio.trace.python.observer import Observer
from structio.trace.record import aliasing, attention, history, indexing
from structio.trace.record.addresses import RAW_MEMORY, TakenAddresses
from structio.trace.record.layout_use import spellings
from structio.trace.record.memory import External
from structio.trace.record.overlap import share_elements
from structio.trace.record.recorder import Recorder
from structio.trace.record.tape import Args, instances_in, tensors_in
from structio.trace.sizes.numbers import SYMBOLIC, is_varying
from structio.trace.sizes.symbols import Function

if TYPE_CHECKING:
    from structio.trace.record.arrays import Arrays

SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)


class CallWatcher(Protocol):
    """The function mode, as these handlers use it."""

    recorder: Recorder
    observer: Observer
    asked_for_gradients: bool
    offsets: set[External]
    addresses: TakenAddresses
    fast_paths: attention.FastPaths

    @property
    def arrays(self) -> "Arrays": ...


# Values that Python or NumPy reads.


def _read(mode: CallWatcher, func: Function, tensor: Tensor) -> object:
    return mode.recorder.privately(lambda: func(mode.recorder.check_value(tensor)))


def _text(mode: CallWatcher, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> object:
    """Serve `repr` and `format`. The values are checked only if the text is more than printed."""
    current = mode.recorder.memory.current
    text = mode.recorder.privately(lambda: func(current(tensor), *args, **kwargs))
    mode.observer.texts.add(tensor.clone(), mode.observer.origin())
    return text


def _from_data(mode: CallWatcher, func: Function, *args: Any, **kwargs: Any) -> object:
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
    mode: CallWatcher, func: Function, tensor: Tensor, index: object, *value: object
) -> object:
    if indexing.has_hidden_read(index):
        return indexing.subscript(mode.recorder, func, tensor, index, *value)
    return func(tensor, index, *value)


def cond(
    mode: CallWatcher,
    func: Function,
    flag: object,
    then: Function,
    other: Function,
    operands: Args,
) -> object:
    """Serve `torch.cond` as a Python branch."""
    with mode.recorder.watching():
        return (then if flag else other)(*operands)


def _to_numpy(
    mode: CallWatcher, func: Function, tensor: Tensor, *args: Any, **kwargs: Any
) -> object:
    mode.recorder.privately(lambda: func(tensor.detach(), *args, **kwargs))  # For eager's errors.
    return mode.arrays.expose(tensor.cpu().resolve_conj().resolve_neg())


def _to_bare_array(
    mode: CallWatcher, func: Function, tensor: Tensor, *args: Any, **kwargs: Any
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


def _strided(mode: CallWatcher, func: Function, *args: Any, **kwargs: Any) -> object:
    """An offset counts from the start of the storage, so the model relies on its tensor's own."""
    tensor: Any = args[0] if args else kwargs.get("input", kwargs.get("self"))
    numbers = [arg for arg in args if not isinstance(arg, Tensor)]
    if (numbers[2] if len(numbers) > 2 else kwargs.get("storage_offset")) is not None:
        _offset(mode, Tensor.storage_offset, tensor)
    return func(*args, **kwargs)


def _offset(mode: CallWatcher, func: Function, tensor: Tensor) -> object:
    memory = mode.recorder.memory
    value = mode.recorder.privately(memory.value_of, tensor)
    mode.recorder.privately(aliasing.fix_offset, memory.symbols, value)
    if value.root in memory.externals:
        mode.offsets.add(memory.externals[value.root])
    return func(tensor)


def _address(mode: CallWatcher, func: Function, tensor: Tensor) -> object:
    return mode.recorder.privately(mode.addresses.of, tensor)


def _set_data(mode: CallWatcher, func: Function, tensor: Tensor, data: Tensor) -> None:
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


def _copy(mode: CallWatcher, func: Function, tensor: Tensor, memo: dict[int, Any]) -> object:
    """Serve `copy.deepcopy`, which would keep the sharing among the tensors that it copies."""
    earlier = [x for x in memo.get(id(memo), ()) if isinstance(x, Tensor)]
    if mode.recorder.privately(lambda: any(share_elements(tensor, x) for x in earlier)):
        raise mode.recorder.refuse("deep-copies a tensor that shares memory with another. Clone it")
    made = memo[id(tensor)] = tensor.clone()
    vars(made).update(copy.deepcopy(vars(tensor), memo))
    return made


# Autograd, for which a trace builds no graph.


def _gradient(mode: CallWatcher, func: Function, tensor: Tensor) -> object:
    """Serve `grad`. Whether a weight has one is a setting that each call compares."""

    def gradient_is_absent() -> bool:
        return (found := held()) is None or found.grad is None

    if mode.recorder.memory.locate(tensor, False):
        held = weakref.ref(tensor)
        mode.observer.settings.add(gradient_is_absent)
    return func(tensor)


def _requires_grad(mode: CallWatcher, func: Function, tensor: Tensor) -> object:
    asker = module_of(models_frame())
    if asker.startswith(history.DIFFERENTIATORS):
        raise mode.recorder.refuse(history.DERIVATIVES)
    if asker in attention.MODULES:  # It has already asked for grad mode.
        mode.asked_for_gradients = True
    else:
        _rely_on_history(mode, tensor)
    return mode.recorder.history.requires_grad(tensor)


def _rely_on_history(mode: CallWatcher, tensor: Tensor) -> None:
    """Note that the answer depends on which tensors require gradients, and perhaps on grad mode."""
    mode.asked_for_gradients = True
    memory = mode.recorder.memory
    if (value := memory.known(tensor)) and (value not in memory.externals or value.writes):
        mode.observer.settings.add(torch.is_grad_enabled)


def _graph(mode: CallWatcher, func: Function, tensor: Tensor) -> object:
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
    mode: CallWatcher, func: Function, tensor: Tensor, *hook: Any, **named: Any
) -> object:
    """No gradient ever reaches a tensor of the call, so there is none to retain or to hook."""
    if tensor.requires_grad or not mode.recorder.history.requires_grad(tensor):
        return func(tensor, *hook, **named)
    return RemovableHandle(OrderedDict()) if hook or named else None


# The rest.


def _attend(mode: CallWatcher, func: Function, *args: Any, **kwargs: Any) -> object:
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


def _unfollowed(mode: CallWatcher, func: Function, *args: Any, **kwargs: Any) -> object:
    """Call a function with the mode off. It asks for no size, and torch 2.11 breaks otherwise."""
    return func(*args, **kwargs)


def _refusing(problem: str) -> Function:
    def refuse(mode: CallWatcher, *args: Any, **kwargs: Any) -> None:
        raise mode.recorder.refuse(problem)

    return refuse


def _fast_path(mode: CallWatcher, func: Function, *args: Any, **kwargs: Any) -> object:
    return attention.SUBSTITUTES[func](mode.fast_paths, func, *args, **kwargs)


_RAW = _refusing(RAW_MEMORY)
_STORAGE = _refusing("looks at the storage, or raw memory, of a tensor. Compare data_ptr() instead")
_GRADIENTS = _refusing(history.DERIVATIVES)
_tensor: Any = Tensor
_HANDLED: dict[Function, tuple[object, ...]] = {
    _read: (Tensor.tolist, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__),
    _text: (Tensor.__repr__, Tensor.__format__),
    _from_data: (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new),
    _index: SUBSCRIPTS,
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
HANDLERS = {func: handler for handler, funcs in _HANDLED.items() for func in funcs}
