"""Views and writes, for a program in which no step changes a tensor.

A view is remembered as the way to derive it from its parent. A write to a view is carried back to
the root, the tensor that owns the memory, by the inverse of each view operation. The root then has
a new step, and each of its views is derived again when it is next read.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from structio.errors import TraceError
from structio.program import Origin, Size, TensorSpec, varies
from structio.program.layout import View, inverse_order, memory_order, positions, repeats_elements
from structio.torch_private.dispatch import CONJUGATE, NEGATIVE, RESHAPES, aten
from structio.torch_private.operators import Operator, named_arguments
from structio.trace.record.tape import Args, Kwargs, Step, Tape
from structio.trace.sizes.symbols import SymbolTable


class Derivation(NamedTuple):
    """The view operation that made a value from its parent."""

    op: Any
    #: The arguments after the parent.
    args: Args
    kwargs: Kwargs

    def arguments(self) -> Kwargs:
        """Return all arguments by name. The parent is None there."""
        return named_arguments(self.op, (None, *self.args), self.kwargs)


#: `select` at a position that a tensor gives. Its arguments are the dimension, the step that gives
#: the position, and the position in the traced call.
DYNAMIC_SELECT = aten.index.Tensor
_SIGNS = (CONJUGATE, NEGATIVE)


class SharingChoice(NamedTuple):
    """An operation, such as `reshape`, that gave a view or a copy as the layout allowed."""

    source: "TracedValue"
    #: Makes the program check that torch would choose the same.
    check: Callable[[], None]
    origin: Origin


class TracedValue:
    """What a tensor holds. A root owns its memory; any other value is a view of its parent."""

    __slots__ = ("choices", "derivation", "offset", "parent", "seen", "spec", "step", "writes")

    def __init__(
        self,
        spec: TensorSpec,
        step: Step | None,
        parent: "TracedValue | None" = None,
        derivation: Derivation | None = None,
        offset: int = 0,
    ) -> None:
        self.spec, self.step, self.parent = spec, step, parent
        #: None for a view known only by its strides, whose parent is the root.
        self.derivation = derivation
        #: In bytes, from the root's first element.
        self.offset = offset
        #: For a root, how often its memory has been written.
        self.writes = 0
        #: The root's count of writes when `step` was made. After another write, `step` is stale.
        self.seen = 0
        #: For a root, the choices that decide who shares its memory, and that are not checked yet.
        self.choices: tuple[SharingChoice, ...] = ()

    @property
    def root(self) -> "TracedValue":
        value = self
        while value.parent is not None:
            value = value.parent
        return value

    def lineage(self) -> Iterator["TracedValue"]:
        """Yield this value, then its parent, and so on to the root."""
        value: TracedValue | None = self
        while value is not None:
            yield value
            value = value.parent

    def views(self) -> list["TracedValue"]:
        """List the views that lead from the root to this value, in that order."""
        return [value for value in self.lineage() if value.parent][::-1]

    def selections(self) -> Iterator[Derivation]:
        """Yield the dynamic selections that make `offset` hold only for the traced call."""
        derivations = (value.derivation for value in self.lineage())
        return (how for how in derivations if how is not None and how.op is DYNAMIC_SELECT)

    def varies(self) -> bool:
        """Whether its sizes or its place in its root differ between calls."""
        return any(
            varies(value.spec.shape) or (value.derivation and varies(value.derivation.args))
            for value in self.lineage()
        )

    def changes_signs(self) -> bool:
        """Whether a conjugate or negative view lies between this value and its root."""
        return any(v.derivation and v.derivation.op in _SIGNS for v in self.lineage())

    @property
    def view(self) -> View:
        """Where it lies in its root, in the traced call."""
        spec = self.spec
        return View(spec.example_shape, spec.stride, self.offset // spec.dtype.itemsize)


def read(tape: Tape, value: TracedValue) -> Step:
    """Return the step that gives `value` as it is now."""
    writes = value.root.writes
    stale = []
    while value.parent is not None and (value.step is None or value.seen != writes):
        stale.append(value)
        value = value.parent
    step = value.step
    assert step is not None
    for view in reversed(stale):
        step = view.step = _derive(tape, step, view)
        view.seen = writes
    return step


def _derive(tape: Tape, parent: Step, value: TracedValue) -> Step:
    if value.derivation is None:
        return _gather(tape, parent, value)
    op, args, kwargs = value.derivation
    if op is DYNAMIC_SELECT:
        dim, index, _ = args
        shape = (*value.spec.shape[:dim], 1, *value.spec.shape[dim:])
        row = tape.add(op, (parent, [*[None] * dim, index]), value.spec.dense(shape))
        return reshape(tape, row, value.spec.shape)
    if op in RESHAPES:
        return reshape(tape, parent, value.spec.shape)
    lazy = op is aten.view_as_real.default and value.changes_signs()
    if lazy or op in (aten.view.dtype, aten.view_as_complex.default):
        parent = _contiguous(tape, parent)
    return tape.add(op, (parent, *args), value.spec, **kwargs)


def write(symbols: SymbolTable, value: TracedValue, step: Step) -> None:
    """Make `step` the contents of `value`, and carry that through to the memory it views."""
    tape, root = symbols.tape, value.root
    read(tape, value)
    # Inverting a view that repeats elements would need all the repeats to agree, so a write
    # through one goes straight to its positions in the root.
    direct = any(repeats_elements(view.spec) for view in value.lineage())
    while True:
        value.step, value.seen = step, root.writes + 1
        how = None if direct else value.derivation
        parent = value.parent
        if parent is None:
            break
        if how is not None and how.op is DYNAMIC_SELECT:
            step, value = _put_row(tape, read(tape, parent), step, *how.args[:2]), parent
        elif how is not None and (inverse := _INVERSES.get(how.op)):
            assert parent.step is not None
            step, value = inverse(tape, parent.step, step, how.arguments()), parent
        else:
            fix_offset(symbols, value)
            step, value = _scatter(tape, root, value, step), root
    root.writes += 1


def _put_row(tape: Tape, old: Step, row: Step, dim: int, index: Step) -> Step:
    row = reshape(tape, row, (*row.spec.shape[:dim], 1, *row.spec.shape[dim:]))
    return tape.add(aten.index_put.default, (old, [*[None] * dim, index], row), old.spec)


def fix_offset(symbols: SymbolTable, value: TracedValue) -> None:
    """Make the program check the sizes and indices that decide where `value` is in memory."""
    if value.varies():
        symbols.fix_all()
    for _, (_, index, position), _ in value.selections():
        expected = torch.tensor([position], dtype=index.spec.dtype, device=index.spec.device)
        symbols.tape.check_value(index, expected)


def reshape(tape: Tape, step: Step, shape: Sequence[int | Size]) -> Step:
    if step.spec.shape == tuple(shape):
        return step
    return tape.add(aten.reshape.default, (step, list(shape)), step.spec.dense(shape))


def permute(tape: Tape, step: Step, order: Sequence[int]) -> Step:
    if list(order) == sorted(order):
        return step
    shape, stride = (
        tuple(sizes[d] for d in order) for sizes in (step.spec.shape, step.spec.stride)
    )
    spec = step.spec._replace(shape=shape, stride=stride)
    return tape.add(aten.permute.default, (step, list(order)), spec)


def _contiguous(tape: Tape, step: Step) -> Step:
    spec = step.spec.dense()
    return tape.add(aten.clone.default, (step,), spec, memory_format=torch.contiguous_format)


def laid_out(tape: Tape, step: Step, order: Sequence[int]) -> Step:
    """Copy a step's values so that `order` lists their dimensions in memory, outermost first."""
    return permute(tape, _contiguous(tape, permute(tape, step, order)), inverse_order(order))


def _positions_in_root(tape: Tape, value: TracedValue) -> Step:
    root = value.root.spec
    if root.dtype != value.spec.dtype:
        raise TraceError("uses a strided view of memory that holds another dtype")
    found = positions(root, value.view)
    if bool((found < 0).any()):
        raise TraceError("uses a strided view that reaches outside its tensor")
    return tape.constant(found)


def _gather(tape: Tape, root: Step, value: TracedValue) -> Step:
    """Read a view that is known only by its strides."""
    spec, base = value.spec.example(), value.root.spec.example()
    order, base_order = memory_order(spec), memory_order(base)
    covers_root = (spec.dtype, spec.numel, value.offset) == (base.dtype, base.numel, 0)
    if order and base_order and covers_root:
        step = reshape(tape, permute(tape, root, base_order), [spec.shape[d] for d in order])
        return permute(tape, step, inverse_order(order))
    arguments = (reshape(tape, root, [base.numel]), 0, _positions_in_root(tape, value))
    flat = tape.add(aten.index_select.default, arguments, spec.dense([spec.numel]))
    return reshape(tape, flat, spec.shape)


def _scatter(tape: Tape, root: TracedValue, value: TracedValue, step: Step) -> Step:
    """Return the root's contents once `step` has been written to a view of it."""
    assert root.step is not None
    if value.changes_signs():
        raise TraceError("writes to a strided view of a conjugate. Call resolve_conj() first")
    flat = reshape(tape, root.step, [root.spec.numel])
    arguments = (flat, [_positions_in_root(tape, value)], reshape(tape, step, [value.spec.numel]))
    return reshape(tape, tape.add(aten.index_put.default, arguments, flat.spec), root.spec.shape)


#: Takes a parent's old contents, the view's new contents, and the view's arguments by name. It
#: returns the parent's new contents.
_Inverse = Callable[[Tape, Step, Step, Kwargs], Step]


def _into(op: Operator, *names: str) -> _Inverse:
    return lambda tape, old, new, a: tape.add(op, (old, new, *(a[n] for n in names)), old.spec)


def _undo(op: Operator, *names: str) -> _Inverse:
    return lambda tape, old, new, a: tape.add(op, (new, *(a[n] for n in names)), old.spec)


def _unshape(tape: Tape, old: Step, new: Step, arguments: Kwargs) -> Step:
    return reshape(tape, new, old.spec.shape)


def _unpermute(tape: Tape, old: Step, new: Step, arguments: Kwargs) -> Step:
    dims = [dim % len(old.spec.shape) for dim in arguments["dims"]]
    return permute(tape, new, inverse_order(dims))


_INVERSES: dict[Operator, _Inverse] = {
    **dict.fromkeys((*RESHAPES, aten.unsqueeze.default, aten.squeeze.default), _unshape),
    **dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _unshape),
    CONJUGATE: _undo(aten.conj_physical.default),
    NEGATIVE: _undo(aten.neg.default),
    aten.permute.default: _unpermute,
    aten.t.default: _undo(aten.t.default),
    aten.transpose.int: _undo(aten.transpose.int, "dim0", "dim1"),
    aten.select.int: _into(aten.select_scatter.default, "dim", "index"),
    aten.slice.Tensor: _into(aten.slice_scatter.default, "dim", "start", "end", "step"),
    aten.view_as_complex.default: _undo(aten.view_as_real.default),
    aten.view_as_real.default: lambda tape, old, new, _: tape.add(
        aten.view_as_complex.default, (_contiguous(tape, new),), old.spec
    ),
    aten.view.dtype: lambda tape, old, new, _: tape.add(
        aten.view.dtype, (_contiguous(tape, new), old.spec.dtype), old.spec
    ),
}
