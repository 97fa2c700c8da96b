"""NumPy arrays during a trace. Imported only once NumPy is in use.

The model gets a `TracedArray` over a tensor's memory. Its views, copies and arithmetic are recorded
as torch's. Any other read makes the program check the values, or is refused for floats that vary.
"""

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

from structio.errors import TraceError
from structio.program.layout import inverse_order
from structio.state.places import Place
from structio.torch_private.dispatch import unobserved
from structio.trace.python.snapshot import Snapshot
from structio.trace.record.recorder import Recorder
from structio.trace.record.tape import map_arguments
from structio.tree.flatten import array_to_tensor

#: NumPy's functions that torch computes in the same way, once the dtypes agree.
_UFUNCS: dict[Any, Callable[..., torch.Tensor]] = {
    numpy.add: torch.add,
    numpy.subtract: torch.sub,
    numpy.multiply: torch.mul,
    numpy.true_divide: torch.div,
    numpy.negative: torch.neg,
}
_VIEWING = numpy.transpose, numpy.swapaxes, numpy.moveaxis, numpy.squeeze, numpy.flip
_WRITING_METHODS = frozenset("fill sort partition put resize setfield byteswap itemset".split())
_WRITING_FUNCTIONS = frozenset("copyto put place putmask fill_diagonal put_along_axis".split())
#: Attributes that show no values, or give a view.
_VALUE_FREE = frozenset(
    """shape ndim dtype size strides itemsize nbytes flags T mT transpose swapaxes squeeze view
    astype copy reshape ravel flatten""".split()
)
#: Attributes that show no values, but show or use the sizes.
_SIZED = (_VALUE_FREE | {"__array_interface__"}) - {"ndim", "dtype", "itemsize", "astype", "copy"}
#: Modules whose functions never read an array's values.
_NEVER_READING = frozenset(
    """torch builtins sys time math re collections _collections _functools _thread _warnings _abc
    _contextvars""".split()
)
#: A write to an argument or a weight lands in a private copy, which NumPy does not see.
_WRITTEN = "hands NumPy a tensor that it has written. Clone it"
_WRITES = "writes to an array with NumPy. Make it a tensor first"
_MAY_WRITE = (
    "writes to an array with NumPy, unless another thread wrote to that memory during the trace. "
    "The write has been kept. If it was the other thread's, call again"
)
_DENSE_COPY: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}


class Arrays:
    """Follows the arrays that stand for traced tensors."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.exposed = recorder.memory.exposed
        #: The identities of the arguments' containers that hold arrays.
        self.holders: set[int] = set()
        self._given: set[int] = set()
        self._numpy_ran = False
        #: The arrays for arguments and weights, each with a copy of what it held at first.
        self._watched: list[tuple[Any, Any]] = []

    def expose(self, tensor: torch.Tensor, given: bool = False) -> "TracedArray":
        """Give the model an array over a tensor's memory. With `given`, it is an argument."""
        with unobserved():
            if not tensor.numel():  # It has no address by which to recognise it later.
                self.recorder.aside(self.recorder.sizes.fix, [tensor])
            if self.recorder.aside(self.recorder.memory.current, tensor) is not tensor:
                raise self.recorder.refuse(_WRITTEN)
            array: TracedArray = tensor.numpy(force=True).view(TracedArray)
            self.recorder.aside(self.watch, tensor, array)
        self.exposed.append(tensor)
        if given:
            self._given.add(id(tensor))
        array.owner = weakref.ref(self)
        return array

    def watch(self, tensor: torch.Tensor, array: Any) -> bool:
        """Keep an array's values for `roll_back`, if its tensor is from outside. Return whether."""
        memory = self.recorder.memory
        if is_outside := memory.value_of(tensor).root in memory.externals:
            self._watched.append((_plain(array), _plain(array).copy()))
        return is_outside

    def roll_back(self, others_ran: bool) -> None:
        """Refuse the writes that no array reports, such as those of an extension.

        They are undone only if no other thread can have made them.
        """
        for array, before in reversed(self._watched):
            if array.tobytes() != before.tobytes():
                self.recorder.refuse(_MAY_WRITE if others_ran else _WRITES)
                if not others_ran:
                    array[...] = before

    def note_reads(self, arguments: object) -> None:
        map_arguments(arguments, TracedArray, _read)

    def fix_sizes(self) -> None:
        """NumPy gives sizes as plain numbers, so those of all exposed tensors are fixed."""
        self.recorder.privately(self.recorder.sizes.fix, self.exposed)
        self.recorder.privately(self.recorder.layout_use.note_array_use)

    def note_unseen_read(self, tensor: torch.Tensor) -> None:
        """Note that code which the trace cannot follow reads a tensor's values."""
        self.recorder.privately(self.recorder.layout_use.note_array_use)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if is_float and not self.recorder.privately(self._seldom_changes, tensor):
            raise self.recorder.refuse(
                "computes on a tensor's values with NumPy or an extension, where a program cannot "
                "follow. Use torch's operations, or move this step out of the model"
            )
        if self.recorder.privately(self.recorder.check_value, tensor) is not tensor:
            raise self.recorder.refuse(_WRITTEN)

    def _seldom_changes(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is a weight, or one constant number such as `torch.tensor(0.0)`."""
        memory = self.recorder.memory
        if outside := memory.externals.get(memory.value_of(tensor).root):
            return isinstance(outside.source, Place)
        constant = self.recorder.tape.constants.get(memory.step_of(tensor))
        return constant is not None and constant.numel() == 1 and torch.equal(constant, tensor)

    def on_extension(self, frame: types.FrameType, function: Any) -> None:
        """A function written in C could read, unseen, any array that its caller has in hand."""
        owner = getattr(function, "__self__", None)
        module = str(function.__module__ or type(owner).__module__).partition(".")[0]
        self._numpy_ran |= module == "numpy"
        if module in _NEVER_READING or function is numpy.arange or isinstance(owner, numpy.ndarray):
            return
        held = (type(v) is TracedArray or id(v) in self.holders for v in frame.f_locals.values())
        if "numpy" in frame.f_code.co_names or any(held):
            # The recorder keeps the refusal. Raised here, it would end the observation.
            with contextlib.suppress(TraceError):
                for tensor in self.exposed:
                    self.note_unseen_read(tensor)

    def check_unreturned(self, snapshot: Snapshot) -> None:
        """An array that never became a tensor or a result was read unseen, as by `table[array]`."""
        kept = any(isinstance(place.obj, numpy.ndarray) for place in snapshot.places.values())
        for tensor in self.exposed:
            # An argument may simply be unused, if there was no other array to read it.
            suspect = id(tensor) not in self._given or self._numpy_ran or kept
            if suspect and tensor.numel() and id(tensor) not in self.recorder.memory.taken_back:
                self.note_unseen_read(tensor)


class TracedArray(numpy.ndarray[Any, Any]):
    """An array whose values are a traced tensor's. After the trace it acts as any array."""

    owner: Callable[[], Arrays | None] = staticmethod(lambda: None)

    def __array_finalize__(self, source: Any) -> None:
        if type(source) is TracedArray:
            self.owner = source.owner

    def __getattribute__(self, name: str) -> Any:
        if name in _WRITING_METHODS:
            _refuse_write(self)
        elif name not in _VALUE_FREE and name != "owner" and not name.startswith("_"):
            _read(self)
        elif name in _SIZED:
            _measure(self)
        return super().__getattribute__(name)

    def __len__(self) -> int:
        _measure(self)
        return super().__len__()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        arrays = self.owner()
        if "out" in kwargs or method == "at":
            _refuse_write(self)
        result = getattr(ufunc, method)(*_plain(inputs), **kwargs)
        if arrays and ufunc in _UFUNCS and method == "__call__" and not kwargs and result.ndim:
            dtype = array_to_tensor(result[:0]).dtype
            if dtype is not torch.bool:
                operands = (_operand(x).to(dtype) for x in inputs)
                return arrays.expose(_UFUNCS[ufunc](*operands))
        map_arguments(inputs, TracedArray, _read)
        return result

    def __array_function__(self, function: Any, classes: Any, args: Any, kwargs: Any) -> Any:
        if function in _VIEWING:
            _measure(self)
            return super().__array_function__(function, classes, args, kwargs)
        target = args[:1] if function.__name__ in _WRITING_FUNCTIONS else kwargs.get("out")
        map_arguments(target, TracedArray, _refuse_write)
        map_arguments((args, kwargs), TracedArray, _read)
        return function(*_plain(args), **_plain(kwargs))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        result = _plain(self).astype(dtype, *args, **kwargs)
        if not (arrays := self.owner()) or not result.dtype.isnative:
            _read(self)
            return result
        if args or kwargs:  # The strides may decide whether there is a copy.
            arrays.recorder.privately(arrays.recorder.layout_use.note_array_use)
        if numpy.may_share_memory(result, _plain(self)):  # With `copy=False`.
            return self
        # The copy has the order of dimensions in memory that NumPy chose.
        order = sorted(range(result.ndim), key=lambda dim: -result.strides[dim])
        copy = _operand(self).permute(order).to(array_to_tensor(result).dtype, **_DENSE_COPY)
        return arrays.expose(copy.permute(inverse_order(order)))

    def copy(self, order: Any = "C") -> Any:
        return self.astype(self.dtype, order)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        result = _plain(self).reshape(*shape, **kwargs)
        if not (arrays := self.owner()) or kwargs.get("order", "C") != "C":
            _read(self)
            return result
        return arrays.expose(_operand(self).reshape(result.shape))

    def view(self, *args: Any, **kwargs: Any) -> Any:
        if type(result := super().view(*args, **kwargs)) is not TracedArray:
            _read(self)
        return result

    def ravel(self, order: Any = "C") -> Any:
        if order in ("C", None):
            return self.astype(self.dtype, "C", copy=False).reshape(-1)
        _read(self)
        return _plain(self).ravel(order)

    def flatten(self, order: Any = "C") -> Any:
        return self.ravel(order).copy()

    def __getitem__(self, index: Any) -> Any:
        _measure(self)
        result = super().__getitem__(index)
        if isinstance(result, numpy.ndarray) and numpy.may_share_memory(
            _plain(self), _plain(result)
        ):
            return result
        map_arguments((self, index), TracedArray, _read)
        return _plain(result)

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse_write(self)
        super().__setitem__(index, value)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))


def _reading(name: str) -> Callable[..., Any]:
    def method(self: TracedArray, *args: Any) -> Any:
        _read(self)
        return getattr(_plain(self), name)(*args)

    return method


for _name in "bool int float complex index contains copy deepcopy reduce_ex dlpack".split():
    setattr(TracedArray, f"__{_name}__", _reading(f"__{_name}__"))


def _plain(value: Any) -> Any:
    plain = map_arguments(value, TracedArray, lambda a: numpy.ndarray.view(a, numpy.ndarray))
    return tuple(plain) if isinstance(value, tuple) else plain


def as_tensor(value: object) -> torch.Tensor:
    """Bring an array into the trace. A view that torch cannot express counts as read."""
    array = numpy.asarray(_plain(value))
    odd_strides = any(step < 0 or step % array.itemsize for step in array.strides)
    if type(value) is TracedArray and (odd_strides or not array.dtype.isnative):
        _read(value)
    return array_to_tensor(array)


def _operand(value: object) -> torch.Tensor:
    """Do the same for an array that is only read, so that a reversed view may become a copy."""
    if type(value) is not TracedArray:
        return as_tensor(value)
    dims = tuple(dim for dim, step in enumerate(_plain(value).strides) if step < 0)
    return as_tensor(numpy.flip(value, dims)).flip(dims) if dims else as_tensor(value)


def _refuse_write(array: TracedArray) -> None:
    if arrays := array.owner():
        raise arrays.recorder.refuse(_WRITES)


def _measure(array: TracedArray) -> None:
    if arrays := array.owner():
        arrays.fix_sizes()


def _read(array: TracedArray) -> None:
    if arrays := array.owner():
        for tensor in arrays.exposed:
            with unobserved():
                shared = numpy.may_share_memory(_plain(array), tensor.numpy(force=True))
            if shared:
                arrays.note_unseen_read(tensor)
