"""Decide which values a program returns, so that the result has eager's layout and aliasing."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from structio.errors import TraceError
from structio.program import fixed, varies
from structio.program.layout import View, inverse_order, memory_order
from structio.state.places import Place
from structio.torch_private.dispatch import RESHAPES, aten
from structio.trace.record import aliasing
from structio.trace.record.aliasing import TracedValue
from structio.trace.record.tape import SYMBOLS, Scalar, Step, example, is_symbol, map_arguments
from structio.trace.result import Leaf, Returned, Viewing
from structio.trace.sizes.tracking import SizeTracker
from structio.tree import kinds
from structio.tree.forms import Form


class Outputs:
    """The program's outputs, as they are asked for."""

    def __init__(self, sizes: SizeTracker) -> None:
        self.sizes, self.memory = sizes, sizes.memory
        self.steps: list[Step] = []
        #: What each step gave in the traced call.
        self.values: list[torch.Tensor] = []
        self._positions: dict[object, int] = {}

    def _add(self, key: object, step: Step, value: torch.Tensor) -> None:
        self._positions[key] = len(self.steps)
        self.steps.append(step)
        self.values.append(value)

    def number(self, number: Scalar) -> Returned:
        key = number if is_symbol(number) else repr(number)
        if key not in self._positions:
            step = self.sizes.symbols.as_tensor(number)
            self._add(key, step, torch.tensor(example(number), dtype=step.spec.dtype, device="cpu"))
        return Returned(self._positions[key])

    def _tensor(self, value: TracedValue, tensor: torch.Tensor) -> int:
        """Programs return contiguous tensors, so a permuted one goes in the order of its memory."""
        if value not in self._positions:
            tape, order = self.memory.tape, self.sizes.layouts.order_of_result(value)
            step = aliasing.permute(tape, aliasing.read(tape, value), order or ())
            self._add(value, step, tensor.permute(order) if order else tensor)
        return self._positions[value]

    def plan(self, tensors: Mapping[int, torch.Tensor]) -> dict[int, Leaf]:
        """Say for each key of `tensors` how to get its tensor from the outputs."""
        memory = self.memory
        sharing: dict[TracedValue, set[TracedValue]] = defaultdict(set)
        for value in map(memory.value_of, tensors.values()):
            sharing[value.root].add(value)
        for root, values in sharing.items():
            for source, check, origin in root.choices:
                # Whether a result is a view or a copy matters only if the caller has both tensors.
                has_both = len(values) > 1 if source.root is root else source.root in sharing
                if has_both or source.root in memory.externals:
                    with memory.symbols.at(origin):
                        check()
        return {
            key: self._leaf(tensor, len(sharing[memory.value_of(tensor).root]) > 1)
            for key, tensor in tensors.items()
        }

    def _leaf(self, tensor: torch.Tensor, shared: bool) -> Leaf:
        """`shared` says whether another result lies in the same memory."""
        memory = self.memory
        value = memory.value_of(tensor)
        root, external = value.root, memory.externals.get(value.root)
        memory.step_of(tensor)
        if external is None and (names := [n for n in vars(tensor) if n[0] != "_"]):
            raise TraceError(
                f"returns a tensor with the attribute {names[0]}. Return that beside it"
            )
        viewable = not any(value.selections())
        if external is not None and viewable:
            return self._viewed(Leaf(None, external.source), value, tensor)
        if tensor.is_meta and not shared and not value.varies():
            # It has no values to compute, as a weight that a hook has offloaded again.
            blank = Place(tensor.detach(), Form(torch.Tensor, kinds.TENSOR), None, "a meta tensor")
            leaf = Leaf(None, blank, View(value.spec.example_shape, value.spec.stride, 0))
        elif shared and viewable and memory_order(root.spec) is not None:
            leaf = self._viewed(self._whole(root, _root_of(tensor, value)), value, tensor)
        else:
            leaf = self._whole(value, memory.current(tensor))
        parameter = type(tensor) is torch.nn.Parameter
        return leaf._replace(parameter=parameter, trainable=parameter and tensor.requires_grad)

    def _whole(self, value: TracedValue, tensor: torch.Tensor) -> Leaf:
        output, order = self._tensor(value, tensor), self.sizes.layouts.order_of_result(value)
        if order is None or order == sorted(order):
            return Leaf(output)
        if not varies(value.spec):
            return Leaf(output, view=View(fixed(value.spec.shape), value.spec.stride, 0))
        return Leaf(output, viewings=(Viewing(aten.permute.default, (inverse_order(order),)),))

    def _viewed(self, leaf: Leaf, value: TracedValue, tensor: torch.Tensor) -> Leaf:
        """Go on from the leaf of a value's root to the value."""
        views = value.views()
        if not views:
            return leaf
        if value.varies() and all(view.derivation and not view.derivation.kwargs for view in views):
            return leaf._replace(viewings=(*leaf.viewings, *map(self._viewing, views)))
        aliasing.fix_offset(self.memory.symbols, value)
        view, signs = value.view, (tensor.is_conj(), tensor.is_neg())
        if value.spec.dtype != value.root.spec.dtype or any(signs) or value.changes_signs():
            name = str(value.spec.dtype).removeprefix("torch.")
            view = view._replace(offset=value.offset, reading=(name, *signs))
        return leaf._replace(view=view, viewings=())

    def _viewing(self, view: TracedValue) -> Viewing:
        assert view.derivation is not None
        op, args, _ = view.derivation
        if op in RESHAPES:
            op, args = aten.reshape.default, (view.spec.shape,)
        return Viewing(op, tuple(map_arguments(args, SYMBOLS, self.number)))


def _root_of(tensor: torch.Tensor, value: TracedValue) -> torch.Tensor:
    """Return the whole of the tensor that this one is a view of."""
    spec = value.root.spec
    start = int(tensor.storage_offset()) * tensor.element_size() - value.offset
    empty = tensor.new_empty(0, dtype=spec.dtype)
    return empty.set_(
        tensor.untyped_storage(), start // spec.dtype.itemsize, spec.example_shape, spec.stride
    )
