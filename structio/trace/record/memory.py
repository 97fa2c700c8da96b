"""Which `TracedValue` each tensor of a trace holds, and where the tensors from outside came from.

A *root* is a tensor that owns its memory: an argument, a weight, a constant or a step's result.
Every other tensor is a view of one.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from structio.errors import TraceError
from structio.program import Size, TensorSpec
from structio.program.layout import extent, extents_meet, repeats_elements, same_layout, spanned
from structio.program.operators import overloads
from structio.state.places import Place
from structio.torch_private.dispatch import RESHAPES, lazy_conjugation
from structio.torch_private.storage import write_count
from structio.torch_private.tensors import (
    address,
    storage_id,
    unsupported_tensor,
    with_lazy_signs,
)
from structio.trace.record import aliasing
from structio.trace.record.aliasing import Derivation, SharingChoice, TracedValue
from structio.trace.record.tape import Step, Tape
from structio.trace.sizes.symbols import SymbolTable

#: If one of these views has its parent's shape, it is the same as its parent.
_ORDER_KEEPING = overloads("alias detach expand slice.Tensor") | {*RESHAPES}


@dataclass(eq=False)
class External:
    """A tensor that existed before the call. The trace never writes to it."""

    tensor: torch.Tensor
    #: The argument's node, or the place in the model.
    source: Any
    name: str
    value: TracedValue
    placeholder: Step
    #: A private copy of its memory, which takes the model's writes.
    shadow: torch.UntypedStorage | None = None


class TracedMemory:
    def __init__(self, tape: Tape, locate: Callable[[torch.Tensor, bool], Place | None]) -> None:
        """`locate(tensor, thorough)` finds the model's place for a tensor, or for its storage."""
        self.tape = tape
        self.locate = locate
        self.symbols = SymbolTable(tape)
        #: The identities of the model's tensors whose sizes vary.
        self.growing: Collection[int] = ()
        self.externals: dict[TracedValue, External] = {}
        #: Called for a tensor from outside that is first met after the model has written.
        self.on_late_external: Callable[[External], None] = lambda external: None
        #: The tensors that the model has as NumPy arrays.
        self.exposed: list[torch.Tensor] = []
        #: The identities of those whose arrays have become tensors again.
        self.taken_back: set[int] = set()
        #: The roots in memory that torch has only borrowed, as from NumPy, whose owner may write
        #: to it unseen. Each has its tensor, and a copy of what that held when it was last read.
        self.borrowed: dict[TracedValue, tuple[torch.Tensor, torch.Tensor]] = {}
        #: The roots that `torch.empty` and its like have made. They start as zeros.
        self.blank: set[TracedValue] = set()
        #: How many composite operations are running. A tensor that one makes unseen is a constant.
        self.inside_kernel = 0
        #: The operation of each view, even one that changed nothing at the traced sizes.
        self.views: list[object] = []
        #: The views whose sizes may vary. A view becomes a step only once it is read.
        self.derived: list[TracedValue] = []
        #: Whether any tensor from outside has been written.
        self.shadowed = False
        #: By a tensor's identity, its value and its version counter when it got that value.
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], TracedValue, int]] = {}
        #: By a storage's identity, its root and the address of the root's first element.
        self._roots: dict[int, tuple[StorageWeakRef, TracedValue, int]] = {}
        self._neighbours: dict[int, list[External]] = defaultdict(list)

    def assign(self, tensor: torch.Tensor, value: TracedValue) -> TracedValue:
        self._values[id(tensor)] = weakref.ref(tensor), value, write_count(tensor)
        return value

    def add_root(self, tensor: torch.Tensor, step: Step) -> TracedValue:
        spec = TensorSpec(tensor.dtype, step.spec.shape, tensor.stride(), tensor.device)
        value = TracedValue(spec, step)
        # The weak reference keeps the storage's identity from being reused, but not its data.
        held = StorageWeakRef(tensor.untyped_storage())
        self._roots[storage_id(tensor)] = held, value, address(tensor)
        return self.assign(tensor, value)

    def add_constant(self, tensor: torch.Tensor) -> TracedValue:
        step = self.tape.constant(tensor)
        value = self.add_root(tensor, step)
        if not tensor.untyped_storage().resizable():
            self.borrowed[value] = tensor, self.tape.constants[step]
        return value

    def add_external(self, tensor: torch.Tensor, source: Any, name: str) -> TracedValue:
        if problem := unsupported_tensor(tensor):
            raise TraceError(f"uses {name}, which is {problem}")
        step = self.tape.placeholder(TensorSpec.of(tensor))
        value = self.add_root(tensor, step)
        external = self.externals[value] = External(tensor, source, name, value, step)
        self._neighbours[_neighbourhood(tensor)].append(external)
        if id(tensor) in self.growing:
            unknown = [None] * tensor.dim()
            value.spec = step.spec = self.symbols.shaped(step.spec, unknown, lambda: step)
        if self.shadowed:
            self.on_late_external(external)
        return value

    def add_view(
        self,
        tensor: torch.Tensor,
        of: torch.Tensor,
        how: Derivation | None,
        shape: Sequence[int | Size | None] | None = None,
    ) -> TracedValue:
        """Note that `tensor` is a view of another. With no `how`, only its strides describe it.

        `shape` is needed where sizes vary. The program reads a size that is None from the view.
        """
        self.views.append(how.op if how else None)
        parent = self.value_of(of)
        spec = TensorSpec.of(tensor)
        shift = address(tensor) - address(of)
        lazy = (tensor.is_conj(), tensor.is_neg()) != (of.is_conj(), of.is_neg())
        if how is None and parent.varies():
            self.symbols.fix_all()
        same = not shift and not lazy and same_layout(parent.spec.example(), spec)
        if same and how is not None and shape is not None:
            resolved = self.symbols.resolve_each(parent.spec.shape)
            same = how.op in _ORDER_KEEPING and [*shape] == resolved
        if same:
            return self.assign(tensor, parent)
        if how is None:
            if parent.changes_signs():
                raise TraceError("takes a strided view of a conjugate. Call resolve_conj() first")
            aliasing.fix_offset(self.symbols, parent)
        offset = parent.offset + shift
        value = TracedValue(spec, None, parent if how else parent.root, how, offset)
        if shape is not None:
            self.derived.append(value)
            value.spec = self.symbols.shaped(spec, shape, lambda: aliasing.read(self.tape, value))
            if value.step is not None:
                value.step.spec = value.spec
        return self.assign(tensor, value)

    def known(self, tensor: torch.Tensor) -> TracedValue | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor lies in memory that the call has made."""
        value = self.known(tensor)
        return value is not None and value.root not in self.externals

    def written(self) -> list[External]:
        return [external for external in self.externals.values() if external.shadow is not None]

    def met(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor's sizes may vary: the trace has seen its memory, or it is `growing`."""
        if self.known(tensor) or id(tensor) in self.growing:
            return True
        return not unsupported_tensor(tensor) and storage_id(tensor) in self._roots

    def value_of(self, tensor: torch.Tensor) -> TracedValue:
        """Return a tensor's value. If it is new to the trace, find where it came from, or raise."""
        if value := self.known(tensor):
            return value
        if place := self.locate(tensor, False):
            return self.add_external(tensor, place, place.name)
        if problem := unsupported_tensor(tensor):
            raise TraceError(f"uses {problem}")
        if value := self._over_known_storage(tensor) or self.over_exposed(tensor):
            return value
        if self.inside_kernel:
            return self.add_constant(tensor)
        if place := self.locate(tensor, True):
            if place.obj is tensor:
                return self.add_external(tensor, place, place.name)
            return self.add_view(tensor, place.obj, None)
        raise TraceError(
            "uses a tensor that is not an argument or a part of the model, and that this thread "
            "did not compute. If another thread or an extension made it, pass it as an argument"
        )

    def _over_known_storage(self, tensor: torch.Tensor) -> TracedValue | None:
        """Recognise a view that was made without an operation."""
        if storage_id(tensor) not in self._roots:
            return None
        _, root, start = self._roots[storage_id(tensor)]
        spec, offset = TensorSpec.of(tensor), address(tensor) - start
        alias = not offset and same_layout(spec, root.spec.example())
        if root.varies():
            self.symbols.fix_all()
        return self.assign(tensor, root if alias else TracedValue(spec, None, root, None, offset))

    def over_exposed(self, tensor: torch.Tensor) -> TracedValue | None:
        """Recognise a tensor that came back from NumPy over memory that the trace knows."""
        start, end = extent(tensor)
        around = [t for t in self.exposed if extent(t)[0] <= start < end <= extent(t)[1]]
        self.taken_back.update(map(id, around))
        if len(around) == 1 and _is_alias(tensor, around[0]):
            return self.assign(tensor, self.value_of(around[0]))
        return self.add_view(tensor, around[-1], None) if around else None

    def step_of(self, tensor: torch.Tensor) -> Step:
        """Return the step that gives a tensor's present contents."""
        value = self.value_of(tensor)
        # The trace's own writes leave the version as it is. Other threads may write the model's
        # tensors, and the check of the weights deals with that.
        if write_count(tensor) != self._values[id(tensor)][2] and not value.root.writes:
            external = self.externals.get(value.root)
            if external is None or isinstance(external.source, int):
                raise TraceError(
                    "uses a tensor that another thread wrote to during the call. "
                    "Do that work in the calling thread"
                )
        if self.blank or self.borrowed:
            self._notice_hidden_write(tensor, value)
        return aliasing.read(self.tape, value)

    def _notice_hidden_write(self, tensor: torch.Tensor, value: TracedValue) -> None:
        """Deal with a write that no operation made, to memory that is blank or borrowed."""
        root = value.root
        if root.writes == 0 and root in self.blank and bool(tensor.count_nonzero()):
            if not self.inside_kernel:
                raise TraceError(
                    "uses a tensor that was filled outside torch's operations. Register the "
                    "extension that fills it with torch.library.custom_op"
                )
            aliasing.write(self.symbols, value, self.tape.constant(tensor))
        if root in self.borrowed and not torch.equal(*self.borrowed[root]):
            step = self.tape.constant(self.borrowed[root][0])
            self.borrowed[root] = self.borrowed[root][0], self.tape.constants[step]
            aliasing.write(self.symbols, root, step)

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor with the values that `tensor` would have now in an eager call."""
        value = self.value_of(tensor)
        external = self.externals.get(value.root) if self.shadowed else None
        if external is None or external.shadow is None:
            return tensor
        view = value.view
        now = tensor.new_empty(0).set_(external.shadow, view.offset, view.shape, view.stride)
        return with_lazy_signs(now, tensor.is_conj(), tensor.is_neg())

    def store(self, tensor: torch.Tensor, values: torch.Tensor, step: Step) -> External | None:
        """Write `values`, which `step` gives, to `tensor`. Return the external it changes."""
        value = self.value_of(tensor)
        external = self.externals.get(value.root)
        self.check_sharing(value.root)
        if repeats_elements(value.root.spec):
            raise TraceError(
                f"writes to {external.name if external else 'a tensor'}, whose elements share "
                "memory, as those of expand() do. Use its clone() instead"
            )
        if external is not None and external.shadow is None:
            whole = with_lazy_signs(spanned(external.tensor), False, False)
            external.shadow = whole.clone().untyped_storage()
            self.shadowed = True
        with lazy_conjugation():
            self.current(tensor).copy_(values)
        aliasing.write(self.symbols, value, step)
        if value.root in self.borrowed:
            written = self.borrowed[value.root][0]
            self.borrowed[value.root] = written, written.clone()
        return external

    def note_choice(
        self, source: TracedValue, result: TracedValue, check: Callable[[], None]
    ) -> None:
        """Note that `result` is a view or a copy of `source`. `check` runs if that ever matters."""
        for root in {source.root, result.root}:
            root.choices += (SharingChoice(source, check, self.tape.origin),)

    def check_sharing(self, root: TracedValue) -> None:
        """Check whatever decides which tensors share a root's memory."""
        if self.symbols.enabled:
            choices, root.choices = root.choices, ()
            for choice in choices:
                choice.check()

    def neighbours(self, external: External) -> list[External]:
        """Return the other externals whose memory meets this one's."""
        near = self._neighbours[_neighbourhood(external.tensor)]
        return [e for e in near if e is not external and extents_meet(e.tensor, external.tensor)]


def _is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    return address(a) == address(b) and same_layout(TensorSpec.of(a), TensorSpec.of(b))


def _neighbourhood(tensor: torch.Tensor) -> int:
    """Group the tensors that could overlap. Memory lent to torch may be under several storages."""
    return storage_id(tensor) if tensor.untyped_storage().resizable() else 0
