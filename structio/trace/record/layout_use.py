"""Find out whether the strides of a call's arguments could change what the model computes.

No operation of a program depends on strides. But Python can read them, and they decide whether
`reshape` or `contiguous` shares memory with its operand, which a later write then shows. They also
decide whether `contiguous` returns the very object that it was given.
"""

import itertools
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from structio.program import Origin
from structio.program.operators import families
from structio.state.libraries import is_library, models_frame, module_of, outer_frames
from structio.state.places import Place
from structio.torch_private.operators import Operator
from structio.trace.python import stack
from structio.trace.python.bytecode import caught_by, usage_of
from structio.trace.record.aliasing import TracedValue
from structio.trace.record.memory import TracedMemory
from structio.trace.record.tape import Args, Kwargs, tensors_in


def spellings(names: str) -> tuple[Any, ...]:
    """List the functions, methods and operators by which a model can call these operations."""
    homes = torch, Tensor, torch.ops.aten
    found = (getattr(home, name, None) for name in names.split() for home in homes)
    return *filter(None, found), *families(names)


#: These lay out their result in one way, however their operands are laid out.
_RESETTING = families("addmm bmm embedding layer_norm linear mm")
#: These give a view where the strides allow, and otherwise a copy.
_VIEW_OR_COPY = families("contiguous flatten ravel reshape reshape_as")
#: These address memory by position.
_STRIDED = families("as_strided as_strided_ as_strided_copy as_strided_scatter resize_ resize_as_")
_STRIDED |= families("_reshape_alias _reshape_alias_copy")
#: The functions that tell Python of a tensor's layout, or that hand it to NumPy.
_READERS = {Tensor.data_ptr, Tensor.dim_order, Tensor.numpy, Tensor.__array__}
_READERS |= {*spellings("is_contiguous storage_offset stride sym_storage_offset sym_stride")}
_VIEWS = {Tensor.view, Tensor.view_as, torch.view_as_complex}
_tensor: Any = Tensor
#: These change a tensor object, and not its memory.
_CHANGES = {Tensor.requires_grad_, _tensor.requires_grad.__set__}
_CHANGES |= {_tensor.data.__set__, _tensor.grad.__set__}
#: `LayoutUse.note_call` has to be told of these functions, and of any with a `memory_format`.
WATCHED_CALLS = frozenset({*_READERS, *_VIEWS, *_CHANGES, Tensor.contiguous})
_RUNTIME_ERRORS = frozenset({"RuntimeError", "Exception", "BaseException"})


class SameOrCopy(NamedTuple):
    """A call that gives either the very tensor that it was given, or a copy."""

    #: The `vars` of the operand and of the result, which stand for them without their memory.
    attributes: list[dict[str, object]]
    depends_on_arguments: bool
    #: Whether the model got another object, though at some sizes it may be the same in eager.
    depends_on_sizes: bool
    origin: Origin


class LayoutUse:
    """Follows one run of the model."""

    def __init__(self, memory: TracedMemory) -> None:
        self._memory = memory
        self._is_read = False
        #: Whether the model has asked for the layout of any tensor, also of one of its own.
        self.is_asked = False
        #: The roots that the call has computed, and whose layouts no argument decides.
        self._settled: set[TracedValue] = set()
        #: The operand and the result of each operation that may give a view or a copy, with how
        #: often their memory had been written by then.
        self._choices: list[tuple[TracedValue, TracedValue, int]] = []
        self._pairs: list[SameOrCopy] = []
        #: Those of which the model has since changed one object.
        self._changed: list[SameOrCopy] = []
        #: The `vars` of the tensors that were hashed, by their own identity.
        self._hashed: dict[int, object] = {}

    def _follows_arguments(self, tensor: Tensor) -> bool:
        """Whether the layout of an argument may decide this tensor's."""
        value = self._memory.known(tensor)
        if value is None:  # A weight that no operation has taken yet, or else a hidden view.
            return self._memory.met(tensor)
        external = self._memory.externals.get(root := value.root)
        return root not in self._settled and not (external and isinstance(external.source, Place))

    def note_operation(self, op: Operator, args: Args, kwargs: Kwargs, result: object) -> None:
        operands = tensors_in(args, kwargs)
        self.is_asked |= op in _STRIDED
        if torch.Tag.inplace_view in op.tags:
            self._note_change(operands[0])
        if op in _RESETTING or not any(map(self._follows_arguments, operands)):
            made = filter(None, map(self._memory.known, tensors_in(result)))
            self._settled.update(value.root for value in made)
        elif op in _STRIDED:
            self._is_read = True
        elif op in _VIEW_OR_COPY:
            self._add_choice(operands[0], result)

    def note_array_use(self) -> None:
        """NumPy has done more with an array than the trace follows, and may have used strides."""
        self._is_read |= any(map(self._follows_arguments, self._memory.exposed))
        self.is_asked = True

    def note_hash(self, tensor: Tensor) -> None:
        self._hashed[id(vars(tensor))] = vars(tensor)

    def _note_change(self, tensor: Tensor) -> None:
        self._changed += (p for p in self._pairs if id(vars(tensor)) in map(id, p.attributes))

    def note_call(self, func: object, args: Args, kwargs: Kwargs, result: object) -> None:
        """Note a call of the model's, which need not have run any operation."""
        if not (operands := tensors_in(args, kwargs)):
            return
        operand, follows = operands[0], self._follows_arguments(operands[0])
        self.is_asked |= func in _READERS
        if func in _READERS or (follows and not stack.READABLE):
            self._is_read |= follows
        elif func in _CHANGES:
            self._note_change(operand)
        elif func in _VIEWS:  # The model may go another way if the strides allow no view.
            catches = (_RUNTIME_ERRORS & caught_by(frame.f_code) for frame in _models_frames())
            self._is_read |= follows and any(catches)
        elif func is not Tensor.clone:
            value, attributes = self._memory.known(operand), map(vars, tensors_in(operand, result))
            varies = func is Tensor.contiguous and value is not None and value.varies()
            by_sizes = varies and result is not operand
            self._pairs.append(
                SameOrCopy([*attributes], follows, by_sizes, self._memory.tape.origin)
            )
            if follows:
                self._is_read |= may_test_identity(operand)
                self._add_choice(operand, result)

    def told_apart(self) -> list[SameOrCopy]:
        """List the calls after which the model could tell one object from two."""
        hashed = self._hashed
        marked = (p for p in self._pairs if any(d or id(d) in hashed for d in p.attributes))
        return [*self._changed, *marked]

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
        if any(pair.depends_on_arguments for pair in self.told_apart()):
            return True
        return self._is_read


def may_test_identity(operand: Tensor) -> bool:
    """Whether the function that calls torch, or a caller that holds `operand`, may use `is`.

    An attribute that is set and deleted again tells as much, and leaves no sign.
    """
    return any(
        ((usage := usage_of(frame.f_code, module_of(frame))).compares_identity or usage.deletes)
        and (depth == 0 or any(value is operand for value in frame.f_locals.values()))
        for depth, frame in enumerate(_models_frames())
    )


def _models_frames() -> Iterator[FrameType]:
    """Yield the frame that has called torch, and each of the model's that is waiting for it."""
    yield (frame := models_frame())
    callers = outer_frames(frame.f_back)
    inside = itertools.takewhile(lambda each: module_of(each) != "structio.trace.attempt", callers)
    yield from (each for each in inside if not is_library(module_of(each)))
