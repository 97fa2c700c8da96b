"""Seeing one thread's operations, and running them from inside the dispatcher."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from structio.torch_private.names import fallback, find, private, require, uncaught
from structio.torch_private.operators import Operator, is_dispatched
from structio.torch_private.scripts import optimizer
from structio.torch_private.subclasses import can_flatten, dispatch_to_subclass

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = private(torch.utils)._python_dispatch.TorchDispatchMode

_C, _aten = private(torch._C), private(torch.ops.aten)
_module = private(torch.nn.modules.module)
_Key = _C.DispatchKey
_has_kernel = _C._dispatch_has_kernel_for_dispatch_key
aten: Any = torch.ops.aten
_HIGHER_ORDER: Any = fallback(private(torch)._ops.HigherOrderOperator, ())

Handler = Callable[[Operator, Sequence[Any], Mapping[str, Any]], Any]

autocast_enabled: Callable[[], bool] = fallback(_C._is_any_autocast_enabled, lambda: True)
autocast_disabled: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast
function_modes_off: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
in_jit_trace: Callable[[], bool] = fallback(_C._is_tracing, lambda: False)
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
pop_function_mode: Callable[[], TorchFunctionMode] = _C._pop_torch_function_stack
push_function_mode: Callable[[TorchFunctionMode], None] = _C._push_on_torch_function_stack

#: The code that runs a module's hooks and its `forward`.
MODULE_CALL = private(torch.nn.Module)._call_impl.__code__
#: The hooks that run for every module.
GLOBAL_HOOKS = (_module._global_forward_pre_hooks, _module._global_forward_hooks)
#: A module's tables of hooks, whose keys are only serial numbers.
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
#: The module of the function that `torch.compile` returns.
COMPILE_WRAPPER = "torch._dynamo.eval_frame", "compile_wrapper"
#: Where a module keeps what it offers as attributes.
MODULE_MEMBERS = frozenset({"_modules", "_parameters", "_buffers"})
SUBMODULES = "_modules"
#: A module's own bookkeeping that no forward pass depends on, or that changes only with its hooks.
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())).difference(
    MODULE_MEMBERS, {"training", *HOOK_TABLES}
) | {"_compiled_call_impl"}

torch_assert = private(torch)._assert
to_copy = _aten._to_copy.default
read_scalar = _aten._local_scalar_dense.default
batch_norm_updating = _aten._native_batch_norm_legit.default
#: Views that change what memory means, and not where it is read.
CONJUGATE, NEGATIVE = _aten._conj.default, _aten._neg_view.default
#: The views that mean `reshape`. Each either assumes strides, or is not declared as a view.
RESHAPES = (aten.view.default, _aten._unsafe_view.default, _aten._reshape_alias.default)
#: Composite operations whose kernels read an argument's values behind the dispatcher's back.
DIRECT_READERS = frozenset(
    {_aten._pad_packed_sequence.default, _aten._pack_padded_sequence.default}
    | {getattr(aten, name).data for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
    | {aten.ctc_loss.Tensor}
)
#: The function that `pad_packed_sequence` calls.
PAD_PACKED = private(torch)._pad_packed_sequence
#: Operations that give Python a fact about a tensor's metadata.
METADATA_QUERIES = frozenset(
    {aten.is_same_size.default, aten.is_pinned.default, _aten._fused_sdp_choice.default}
)


class OperationMode(TorchDispatchMode):
    """Sends each ATen operation of the entering thread to `handler`, composite ones whole."""

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        require(*GLOBAL_HOOKS, _Key, _C._pop_torch_dispatch_stack)
        self.handler = handler
        #: If set, subclasses that wrap tensors run their own code, under it and this mode.
        self.function_mode: TorchFunctionMode | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and self.function_mode is not None and all(map(can_flatten, types)):
            # Outside inference mode, autograd takes composite operations apart first.
            if (
                isinstance(func, Operator)
                and is_composite(func)
                and not torch.is_inference_mode_enabled()
            ):
                return self.decompose(func, args, kwargs or {})
            return dispatch_to_subclass((self.function_mode, self), func, types, args, kwargs or {})
        with _C.DisableTorchFunction():
            return self.handler(func, args, kwargs or {})

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # `with self` would also set flags that are shared by all threads.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # A cached cast would hide its weight.
        _C._push_on_torch_dispatch_stack(self)
        try:
            with uncaught(), _C._AutoDispatchBelowADInplaceOrView(), optimizer(False):
                yield
        finally:
            _C._pop_torch_dispatch_stack(None)
            torch.set_autocast_cache_enabled(cached)

    def is_covered(self) -> bool:
        """Whether another mode sees each operation first."""
        count = dispatch_mode_count()
        return count > 1 and _C._get_dispatch_stack_at(count - 1) is not self

    def decompose(self, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """From the handler, run a composite operation as eager does, handling each part."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            with _C._RestorePythonTLSSnapshot(), contextlib.ExitStack() as stack:
                if has_autocast_rule(op, args):
                    stack.enter_context(autocast_disabled())
                return find(op, "_op_dk")(_composite_key(op), *args, **kwargs)
        finally:
            _C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's tensor operations from every mode."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        yield


def caller_autocasts() -> bool:
    """From a handler, whether autocast was on where the operation was called."""
    with _C._RestorePythonTLSSnapshot():
        return autocast_enabled()


@contextlib.contextmanager
def lazy_conjugation() -> Iterator[None]:
    """From a handler, let torch resolve conjugate views again, since kernels rely on that."""
    switch = _C._SetExcludeDispatchKeyGuard
    with switch(_Key.Conjugate, False), switch(_Key.Negative, False):
        yield


@functools.cache
def is_composite(op: Operator) -> bool:
    name = op.name()
    return bool(
        is_dispatched(op)
        and _has_kernel(name, _composite_key(op))
        and not _has_kernel(name, _Key.CPU)
    )


def _composite_key(op: Operator) -> Any:
    """A `_foreach_` operation is a loop over others, but is registered under another key."""
    looped = op.name().startswith("aten::_foreach_")
    return _Key.CompositeExplicitAutograd if looped else _Key.CompositeImplicitAutograd


def has_autocast_rule(op: Operator, args: Sequence[Any]) -> bool:
    """Whether autocast casts for `op` on the device of these arguments."""
    flat = (item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg]))
    devices = {item.device.type for item in flat if isinstance(item, torch.Tensor)}
    # A 0-d tensor on the CPU may join tensors on any device.
    return autocast_rule_exists(op, min(devices - {"cpu"}, default="cpu"))


@functools.cache
def autocast_rule_exists(op: Operator, device_type: str) -> bool:
    renamed = device_type == fallback(_C._get_privateuse1_backend_name, str)()
    key = getattr(_Key, f"Autocast{'PrivateUse1' if renamed else device_type.upper()}", None)
    return key is not None and bool(_has_kernel(op.name(), key))


def default_device() -> torch.device | None:
    """The device set by `torch.set_default_device` or `with torch.device(...)`, if any."""
    for index in reversed(range(_C._len_torch_function_stack())):
        device = getattr(_C._get_function_stack_at(index), "device", None)
        if isinstance(device, torch.device):
            return device
    return None


def foreign_mode() -> object:
    """Return a mode of this thread that may change what operations do, or None if it has none."""
    if dispatch_mode_count():
        return _C._get_dispatch_stack_at(0)
    modes = map(_C._get_function_stack_at, range(function_mode_count()))
    # That module's mode only sets the default device.
    return next((mode for mode in modes if type(mode).__module__ != "torch.utils._device"), None)


def is_cond(function: object) -> bool:
    """Whether `function` is the operator behind `torch.cond`."""
    return isinstance(function, _HIGHER_ORDER) and function.name() == "cond"


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks or any(GLOBAL_HOOKS))


def hooks_after_forward(module: torch.nn.Module) -> list[Callable[..., Any]] | None:
    """List the hooks that follow a module's `forward`. Return None if any come before it."""
    if module._forward_pre_hooks or GLOBAL_HOOKS[0]:
        return None
    return [*GLOBAL_HOOKS[1].values(), *module._forward_hooks.values()]


def hooks_take_kwargs(module: torch.nn.Module) -> bool:
    own = module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs
    return bool(own or any(GLOBAL_HOOKS))
