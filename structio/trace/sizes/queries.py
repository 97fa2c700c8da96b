"""Answer the model's questions about sizes and numbers with stand-ins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from structio.program.sizes import Size, product
from structio.torch_private.dispatch import PAD_PACKED, aten
from structio.trace.record import indexing
from structio.trace.record.layout_use import may_test_identity
from structio.trace.record.recorder import Recorder
from structio.trace.record.tape import Scalar, instances_in, map_arguments
from structio.trace.sizes.numbers import (
    JOINS,
    SYMBOLIC,
    Repeated,
    is_varying,
    node_of,
    number_in,
    stand_in,
)
from structio.trace.sizes.pooling import POOLS
from structio.trace.sizes.symbols import Function

#: `tolist` makes a symbol of each value, for up to this many. A longer list is fixed.
_LONGEST_LIST = 256


def _sizes(recorder: Recorder, tensor: Tensor) -> Sequence[int | Size]:
    sizes = recorder.sizes
    # A tensor that the trace has not met has fixed sizes.
    return recorder.privately(sizes.shape, tensor) if sizes.memory.met(tensor) else tensor.shape


def _number(recorder: Recorder, number: Scalar, position: int = 0) -> Any:
    return stand_in(recorder.sizes.symbols, number, position)


def _shape(recorder: Recorder, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    plain, sizes = func(tensor, *args, **kwargs), _sizes(recorder, tensor)
    if isinstance(plain, int):
        return _number(recorder, sizes[args[0] if args else kwargs["dim"]])
    return torch.Size([_number(recorder, size, dim) for dim, size in enumerate(sizes)])


def _count(recorder: Recorder, func: Function, input: Tensor) -> Any:
    return _number(recorder, product(_sizes(recorder, input)))


def _bytes(recorder: Recorder, func: Function, tensor: Tensor) -> Any:
    return _count(recorder, func, tensor) * tensor.element_size()


def _contiguity(
    recorder: Recorder, func: Function, tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    sizes = recorder.sizes
    if sizes.memory.met(tensor):
        recorder.privately(sizes.check_contiguity, tensor)
        if args or kwargs:  # It asks about another memory format.
            recorder.privately(sizes.fix, [tensor])
    return func(tensor, *args, **kwargs)


def _made_contiguous(
    recorder: Recorder, func: Function, tensor: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Serve `contiguous`, which runs no operation for a tensor that is already laid out so."""
    result, sizes = func(tensor, *args, **kwargs), recorder.sizes
    if not sizes.memory.met(tensor):
        return result
    layout = args[0] if args else kwargs.get("memory_format")
    if recorder.without_hooks(may_test_identity, tensor):
        recorder.privately(sizes.check_contiguity, tensor, layout)
    elif result is tensor:
        result = recorder.privately(sizes.layouts.already_contiguous, tensor, layout)
        recorder.history.note(aten.alias.default, (tensor,), {}, result)
    return result


def _strides(recorder: Recorder, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    memory = recorder.memory
    if memory.met(tensor) and recorder.privately(memory.value_of, tensor).varies():
        recorder.privately(memory.symbols.fix_all)
    return func(tensor, *args, **kwargs)


def _item(recorder: Recorder, func: Function, tensor: Tensor) -> Any:
    sizes = recorder.sizes
    if tensor.numel() != 1 or not recorder.privately(sizes.can_read, tensor):
        return NotImplemented
    return _number(recorder, recorder.privately(sizes.read_number, tensor))


def _list(recorder: Recorder, func: Function, tensor: Tensor) -> Any:
    if tensor.numel() > _LONGEST_LIST or not recorder.privately(recorder.sizes.can_read, tensor):
        return NotImplemented
    if not tensor.dim():
        return _item(recorder, func, tensor)
    return [_list(recorder, func, row) for row in tensor.unbind()]


def _resize(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Serve `interpolate`, whose kernels take only plain numbers as factors."""
    factors = kwargs.get("scale_factor")
    is_recomputed = kwargs.get("recompute_scale_factor") or kwargs.get("mode") == "area"
    if is_recomputed or not instances_in(factors, SYMBOLIC):
        return NotImplemented
    kwargs["scale_factor"] = map_arguments(factors, SYMBOLIC, lambda n: node_of(n).fixed())
    with recorder.watching():
        return func(*args, **kwargs)


def _unpack(recorder: Recorder, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Serve `pad_packed_sequence`, whose kernel takes only a plain number as the length."""
    if kwargs or not is_varying(args[-1]):
        return NotImplemented
    _, steps, batch_first, fill, length = args
    with recorder.watching():
        if length < (longest := steps.size(0)):
            return NotImplemented
        padded, lengths = func(*args[:-1], 0)  # With 0, it pads to the longest sequence.
        if not is_varying(longest) or number_in(length) is not number_in(longest):
            rows = padded.transpose(0, 1) if batch_first else padded
            rest = rows.new_full([length - longest, *rows.shape[1:]], fill)
            rows = torch.cat([rows, rest])
            padded = rows.transpose(0, 1) if batch_first else rows
    return padded, lengths


def _join(
    recorder: Recorder, func: Function, tensors: Any = None, dim: Any = 0, **others: Any
) -> Any:
    """Serve `cat([x] * n)` by `repeat`, if eager's result is contiguous as that of `repeat` is."""
    if type(tensors) is not Repeated:
        return NotImplemented
    with recorder.watching():
        if not others and type(dim) is int:
            once = func(tensors.items, dim)
            whole = recorder.privately(lambda: func(tensors, dim).is_contiguous())
            if whole and once.is_contiguous() and -once.dim() <= dim < once.dim():
                counts = [1] * once.dim()
                counts[dim] = tensors.times
                return once.repeat(counts)
    node_of(tensors.times).fixed()
    return NotImplemented


_tensor: Any = Tensor
SHAPE_QUERIES = frozenset({Tensor.size, _tensor.shape.__get__})
#: Each takes the recorder, the function and its arguments. If it returns `NotImplemented`, the
#: call is handled as in a trace with fixed sizes.
QUERIES: dict[object, Function] = {
    **dict.fromkeys(SHAPE_QUERIES, _shape),
    **POOLS,
    **dict.fromkeys(JOINS, _join),
    Tensor.numel: _count,
    Tensor.nelement: _count,
    torch.numel: _count,
    _tensor.nbytes.__get__: _bytes,
    Tensor.is_contiguous: _contiguity,
    Tensor.contiguous: _made_contiguous,
    Tensor.stride: _strides,
    torch.nn.functional.interpolate: _resize,
    PAD_PACKED: _unpack,
    Tensor.item: _item,
    Tensor.tolist: _list,
    Tensor.__getitem__: indexing.subscript,
    Tensor.__setitem__: indexing.subscript,
}
