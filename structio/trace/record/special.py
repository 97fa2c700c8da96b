"""Operations that the recorder cannot treat as their schemas say, each with its own handler."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from structio.errors import TraceError
from structio.program import TensorSpec
from structio.program.layout import memory_order, span
from structio.program.operators import families, overloads
from structio.torch_private import dispatch
from structio.torch_private.dispatch import aten
from structio.torch_private.operators import Operator, named_arguments
from structio.trace.record.tape import Args, Kwargs, Tape
from structio.trace.sizes.composites import OperationSink
from structio.trace.sizes.numbers import stand_in

#: Operations whose results are uninitialised.
_BLANKS = families("empty empty_like empty_strided new_empty new_empty_strided empty_permuted")
_BATCH_NORMS = overloads(
    """batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts"""
)


class Sink(OperationSink, Protocol):
    """The recorder, as these handlers use it."""

    tape: Tape
    uses_defaults: bool

    def check_value(self, tensor: torch.Tensor) -> torch.Tensor: ...


def _lift(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """A tensor made from Python data, or over a NumPy array."""
    memory, (tensor,) = recorder.memory, args
    if not memory.known(tensor) and not memory.over_exposed(tensor):
        recorder.uses_defaults = True
        memory.add_constant(tensor)
    return tensor


def _blank(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Unwritten memory reads as zeros, so that every executor agrees and a hidden write shows."""
    result = recorder.tape.run(op, args, kwargs).zero_()
    spec = TensorSpec.of(result)
    if recorder.sizes.vary(args, kwargs):
        shape: Any = recorder.sizes.predict(op, args, kwargs)
        spec = spec._replace(shape=tuple(shape))
    options = {"dtype": spec.dtype, "device": spec.device}
    step = recorder.tape.add(aten.zeros.default, (list(spec.shape),), spec, **options)
    value = recorder.memory.add_root(result, step)
    recorder.memory.blank.add(value)
    if value.varies():
        recorder.sizes.layouts.add_results(op, args, kwargs, result)
    recorder.uses_defaults = True
    return result


# Python reads a number or a truth value. The program checks only that, and not all the operands.


def _scalar(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    if args[0].numel() == 1 and recorder.sizes.can_read(args[0]):
        return stand_in(recorder.memory.symbols, recorder.sizes.read_number(args[0]))
    return op(recorder.check_value(args[0]))


def _truth(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    (tensor,) = args
    if tensor.dtype is not torch.bool and tensor.numel() == 1:
        tensor = recorder.call(aten.ne.Scalar, tensor, 0)
    return op(recorder.check_value(tensor))


def _equal(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    if not recorder.sizes.same_shape(*args) or args[0].device != args[1].device:
        return op(*args)
    same = recorder.call(aten.all.default, recorder.call(aten.eq.Tensor, *args))
    return bool(recorder.check_value(same))


def _close(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    close = recorder.call(aten.all.default, recorder.record(aten.isclose.default, args, kwargs))
    return bool(recorder.check_value(close))


def _split_at(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """`tensor_split` would read a tensor of positions unseen."""
    cuts = recorder.check_value(args[1]).tolist()
    overload = aten.tensor_split.indices if isinstance(cuts, list) else aten.tensor_split.sections
    return recorder.record(overload, (args[0], cuts, *args[2:]), kwargs)


def _quantile(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Under a trace, torch leaves out its test of the fractions."""
    if args[1].is_cpu:
        clamped = recorder.call(aten.clamp.default, args[1], 0, 1)
        if not _equal(recorder, aten.equal.default, (args[1], clamped), {}):
            raise RuntimeError("quantile() q values must be in the range [0, 1]")
    return NotImplemented


def _attention(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Give attention a mask if strides or a switch make eager take its slow kernel.

    A program keeps neither. Without a mask the fast kernel hides NaN that the slow one passes on.
    """
    named = named_arguments(op, args, kwargs)
    query, key, _ = operands = args[:3]
    if named["attn_mask"] is not None or any(x.dim() < 2 or not x.is_cpu for x in operands):
        return NotImplemented
    if torch.backends.cuda.flash_sdp_enabled() and all(x.stride(-1) == 1 for x in operands):
        return NotImplemented
    shape = [recorder.sizes.shape(x)[-2] if named["is_causal"] else 1 for x in (query, key)]
    ones = recorder.call(aten.ones.default, shape, dtype=torch.bool, device=query.device)
    mask = recorder.call(aten.tril.default, ones)
    options = {name: named[name] for name in ("scale", "enable_gqa")}
    return recorder.call(op, *operands, mask, named["dropout_p"], **options)


# These address their operand's memory, which a program lays out as it likes.


def _strided_copy(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    view = recorder.record(aten.as_strided.default, args, kwargs)
    return recorder.call(aten.clone.default, view, memory_format=torch.contiguous_format)


def _strided_scatter(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    recorder.tape.run(op, args, kwargs)  # For eager's errors.
    base, values, *window = args
    view = recorder.record(aten.as_strided.default, (base, *window), kwargs)
    start, size, stride = view.storage_offset() - base.storage_offset(), view.shape, view.stride()
    is_inside = 0 <= start <= base.numel() - span(size, stride)
    if not is_inside or memory_order(TensorSpec.of(base)) is None:
        raise TraceError("uses a strided view that may reach outside its tensor")
    result = recorder.call(aten.clone.default, base)
    part = recorder.call(aten.as_strided.default, result, [*size], [*stride], start)
    recorder.call(aten.copy_.default, part, values)
    return result


def _batch_norm(recorder: Sink, op: Operator, args: Args, kwargs: Kwargs) -> object:
    """In training this updates its running statistics, though its schema does not say so."""
    named = named_arguments(op, args, kwargs)
    if named["running_mean"] is None or not named.get("training", True):
        return NotImplemented
    if op not in (aten.batch_norm.default, aten.native_batch_norm.default):
        raise TraceError(f"calls {op}, which has no functional form. Use batch_norm")
    channels, symbols = recorder.sizes.shape(args[0])[1], recorder.memory.symbols
    for name in ("running_mean", "running_var", "weight", "bias"):
        # `batch_norm` makes this test, and the operation that takes its place does not.
        sizes = [channels] if named[name] is None else recorder.sizes.shape(named[name])
        count = functools.reduce(functools.partial(symbols.apply, operator.mul), sizes, 1)
        if not symbols.holds(operator.eq, count, channels):
            raise RuntimeError(f"{name} should contain {args[0].shape[1]} elements")
    results = recorder.record(dispatch.batch_norm_updating, args[:8], {})
    return results[0] if op is aten.batch_norm.default else results


#: Each may return `NotImplemented` to decline.
HANDLERS: dict[Operator, Callable[[Sink, Operator, Args, Kwargs], object]] = {
    **dict.fromkeys(_BLANKS, _blank),
    aten.lift_fresh.default: _lift,
    aten.item.default: _scalar,
    dispatch.read_scalar: _scalar,
    aten.is_nonzero.default: _truth,
    aten.equal.default: _equal,
    aten.allclose.default: _close,
    aten.tensor_split.tensor_indices_or_sections: _split_at,
    **dict.fromkeys(overloads("quantile nanquantile"), _quantile),
    aten.scaled_dot_product_attention.default: _attention,
    aten.as_strided_copy.default: _strided_copy,
    aten.as_strided_scatter.default: _strided_scatter,
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    # This may return its argument, though its schema does not say so.
    aten.dequantize.self: lambda r, op, args, _: r.call(aten.to.dtype, args[0], torch.float32),
}
