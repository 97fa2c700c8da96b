"""Find out whether the strides of a call's arguments could change what the model computes.

No operation of a program depends on strides. But Python can read them, and they decide whether
`reshape` or `contiguous` shares memory with its operand, which a later write then shows.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from structio.program.operators import families
from structio.state.libraries import is_library, models_frame, module_of, outer_frames
from structio.state.places import Place
from structio.torch_private.operators import Operator
from structio.trace.python import stack
from structio.trace.python.bytecode import caught_by, usage_of
from structio.trace.record.aliasing import TracedValue
from structio.trace.record.memory import TracedMemory
from structio.trace.record.tape import Args, Kwargs, tensors_in

#: These lay out their result in one way, however their operands are laid out.
_RESETTING = families("addmm bmm embedding layer_norm linear mm")
#: These give a view where the strides allow, and otherwise a copy.
_VIEW_OR_COPY = families("contiguous flatten ravel reshape reshape_as")
#: These address memory by position.
_STRIDED = families("as_strided as_strided_ as_strided_copy as_strided_scatter resize_ resize_as_")
_STRIDED |= families("_reshape_alias _reshape_alias_copy")
#: The functions that tell Python of a tensor's layout, or that hand it to NumPy.
_READERS = {Tensor.stride, Tensor.is_contiguous, Tensor.dim_order, Tensor.storage_offset}
_READERS |= {Tensor.data_ptr, Tensor.numpy, Tensor.__array__}
for _name in "is_contiguous storage_offset stride sym_storage_offset sym_stride".split():
    _packet = getattr(torch.ops.aten, _name)
    _READERS |= {_packet, *(getattr(_packet, overload) for overload in _packet.overloads())}
_VIEWS = {Tensor.view, Tensor.view_as, torch.view_as_complex}
#: `LayoutUse.note_call` has to be told of these functions, and of any with a `memory_format`.
WATCHED_CALLS = frozenset({*_READERS, *_VIEWS, Tensor.contiguous})
_RUNTIME_ERRORS = frozenset({"RuntimeError", "Exception", "BaseException"})


class LayoutUse:
    """Follows one run of the model."""

    def __init__(self, memory: TracedMemory) -> None:
        self._memory = memory
        self._is_read = False
        #: The roots that the call has computed, and whose layouts no argument decides.
        self._settled: set[TracedValue] = set()
        #: The operand and the result of each operation that may give a view or a copy, with how
        #: often their memory had been written by then.
        self._choices: list[tuple[TracedValue, TracedValue, int]] = []
        #: The operands and results of calls that give either the very same tensor or a copy.
        self._same_or_copy: list[weakref.ref[Tensor]] = []

    def _follows_arguments(self, tensor: Tensor) -> bool:
        """Whether the layout of an argument may decide this tensor's."""
        value = self._memory.known(tensor)
        if value is None:  # A weight that no operation has taken yet, or else a hidden view.
            return self._memory.met(tensor)
        external = self._memory.externals.get(root := value.root)
        return root not in self._settled and not (external and isinstance(external.source, Place))

    def note_operation(self, op: Operator, args: Args, kwargs: Kwargs, result: object) -> None:
        operands = tensors_in(args, kwargs)
        if op in _RESETTING or not any(map(self._follows_arguments, operands)):
            made = filter(None, map(self._memory.known, tensors_in(result)))
            self._settled.update(value.root for value in made)
        elif op in _STRIDED:
            self._is_read = True
        elif op in _VIEW_OR_COPY:
            self._add_choice(operands[0], result)
        elif torch.Tag.inplace_view in op.tags:
            self._is_read |= any(each() is operands[0] for each in self._same_or_copy)

    def note_call(self, func: object, args: Args, kwargs: Kwargs, result: object) -> None:
        """Note a call of the model's, which need not have run any operation."""
        operands = tensors_in(args, kwargs)
        if not operands or not self._follows_arguments(operands[0]):
            return
        if func in _READERS or not stack.READABLE:
            self._is_read = True
        elif func in _VIEWS:  # The model may go another way if the strides allow no view.
            self._is_read |= any(_RUNTIME_ERRORS & caught_by(f.f_code) for f in _models_frames())
        elif func is not Tensor.clone:
            self._is_read |= _may_test_identity(operands[0])
            self._same_or_copy += map(weakref.ref, tensors_in(operands[0], result))
            self._add_choice(operands[0], result)

    def _add_choice(self, operand: Tensor, result: Any) -> None:
        source, made = self._memory.known(operand), self._memory.known(result)
        if source is None or made is None:
            self._is_read = True
        else:
            self._choices.append((source, made, source.root.writes + made.root.writes))

    def matters(self, results: Iterable[Tensor]) -> bool:
        """Whether other strides could give other values, or other sharing among `results`."""
        memory = self._memory
        returned: dict[TracedValue, set[int]] = {}
        for tensor in results:
            if value := memory.known(tensor):
                returned.setdefault(value.root, set()).add(id(tensor))
        for source, made, writes in self._choices:
            roots = source.root, made.root
            if sum(root.writes for root in roots) != writes:
                return True
            held = {each for root in roots for each in returned.get(root, ())}
            if roots[1] in returned and (len(held) > 1 or roots[0] in memory.externals):
                return True
        return self._is_read or any(map(self._follows_arguments, memory.exposed))


def _may_test_identity(operand: Tensor) -> bool:
    """Whether the function that calls torch, or a caller that holds `operand`, may use `is`."""
    return any(
        usage_of(frame.f_code, module_of(frame)).compares_identity
        and (depth == 0 or any(value is operand for value in frame.f_locals.values()))
        for depth, frame in enumerate(_models_frames())
    )


def _models_frames() -> Iterator[FrameType]:
    """Yield the frame that has called torch, and each of the model's that is waiting for it."""
    yield (frame := models_frame())
    callers = outer_frames(frame.f_back)
    inside = itertools.takewhile(lambda each: module_of(each) != "structio.trace.attempt", callers)
    yield from (each for each in inside if not is_library(module_of(each)))
