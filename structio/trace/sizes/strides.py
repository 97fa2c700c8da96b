"""The strides that eager gives a trace's tensors, at every size.

A program is free to lay out its values as it likes. But strides decide whether eager allows a
`view`, whether `reshape` and `contiguous` share memory, and how a result is laid out. The traced
call's own strides do not settle that: a size of 1, or two equal sizes, can hide a difference.

So strides are followed as products of sizes. Where they cannot be proved, they are assumed to be
like the traced call's. Such an assumption becomes a check only if something comes to depend on it,
since each check may cost another trace. A dimension is *small* if it varies and is 0 or 1 now.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from structio.program import Origin, Size, varies
from structio.program.layout import memory_order
from structio.program.operators import MATRIX_PRODUCTS, PERMUTING, RESHAPING, families, overloads
from structio.program.sizes import product
from structio.torch_private.dispatch import CONJUGATE, NEGATIVE, RESHAPES, aten, to_copy
from structio.torch_private.operators import Operator, named_arguments
from structio.trace.record.aliasing import DYNAMIC_SELECT, Derivation, TracedValue
from structio.trace.record.memory import TracedMemory
from structio.trace.record.tape import Args, Kwargs, example, is_symbol, tensors_in
from structio.trace.sizes.shapes import SEQUENCE_LAYERS, rule_for

#: A number or a product of sizes, or None if it is not known.
_Stride = int | Size | None
Strides = Sequence[_Stride]
_Equal = Callable[[_Stride, _Stride], bool]

#: These give a contiguous result, however their operands are laid out.
_CONTIGUOUS = MATRIX_PRODUCTS | families(
    """all amax amin any argmax argmin conv1d conv_transpose1d cumsum embedding eye gather
    index_select layer_norm log_softmax masked_fill mean new_empty new_full new_ones new_zeros prod
    mvlgamma repeat softmax sum"""
)
_CONTIGUOUS |= overloads("pow.Scalar")
#: These lay out their result as a pointwise operation does.
_KEEPING_ORDER = families("clone empty_like full_like ones_like zeros_like") | {to_copy}
_JOINING = overloads("cat stack")
#: An operation with a rule in `shapes.py` gives a contiguous result from operands whose dimensions
#: are in order, except for these.
_PERMUTING_KERNELS = overloads("nonzero scaled_dot_product_attention")
_SAME_STRIDES = overloads("alias detach") | {CONJUGATE, NEGATIVE}


class _Known(NamedTuple):
    """What is known of one value's strides."""

    strides: Strides
    #: The numbers of the assumptions that the strides rest on.
    assumptions: frozenset[int] = frozenset()
    #: Those of them that decide the order of the dimensions in memory. They are checked if the
    #: value is returned, since the caller then sees that order.
    on_order: frozenset[int] = frozenset()


class StrideTracker:
    """Follows the strides of values, and has the program check what depends on them."""

    def __init__(self, memory: TracedMemory) -> None:
        self.memory, self.symbols = memory, memory.symbols
        self._layouts: dict[TracedValue, _Known] = {}
        #: By number, each assumption that is not checked yet: what checks it, and its line.
        self._unchecked: dict[int, tuple[Callable[[], object], Origin]] = {}
        self._numbers = itertools.count()
        #: The layouts of earlier results, by all that decides them. A model's layers are alike.
        self._earlier: dict[tuple[object, ...], _Known] = {}

    def _of(self, value: TracedValue) -> _Known:
        if value in self._layouts:
            return self._layouts[value]
        unknown = list(itertools.takewhile(lambda v: v not in self._layouts, value.lineage()))
        for each in reversed(unknown):
            self._layouts[each] = self._derived(each) if each.parent else self._given(each)
        return self._layouts[value]

    def _shape(self, value: TracedValue) -> list[int | Size]:
        return self.symbols.resolve_each(value.spec.shape)

    def _given(self, root: TracedValue) -> _Known:
        """Return the strides of an argument.

        Each call checks the order of its dimensions and whether it has gaps, but not their widths.
        """
        if not varies(root.spec.shape):
            return _Known(root.spec.stride)
        order = memory_order(root.spec)
        return _Known(
            [None] * len(root.spec.shape) if order is None else _dense(root.spec.shape, order)
        )

    def _derived(self, view: TracedValue) -> _Known:
        assert view.parent is not None
        source = self._layouts[view.parent]
        if not view.varies():
            return source._replace(strides=view.spec.stride)
        old, new, strides = self._shape(view.parent), self._shape(view), list(source.strides)
        how = view.derivation or Derivation(None, (), {})
        found: Strides | None = None
        if how.op in _SAME_STRIDES:
            found = strides
        elif how.op is DYNAMIC_SELECT:
            found = strides[: how.args[0]] + strides[how.args[0] + 1 :]
        elif how.op in RESHAPING or how.op in RESHAPES:
            found = _viewed(old, strides, new, same_stride=_never)
        elif how.op is aten.expand.default:
            added = len(new) - len(old)
            found = [*[0] * added, *map(_expanded, strides, old, new[added:])]
        elif how.op is aten.slice.Tensor:
            named = how.arguments()
            strides[named["dim"]] = _times(strides[named["dim"]], named["step"])
            found = strides
        elif (how.op in PERMUTING or how.op is aten.select.int) and (rule := rule_for(how.op)):
            # These move or drop strides just as they do sizes.
            found = rule(self.symbols, strides, how.arguments())
        return source._replace(strides=[None] * len(new) if found is None else found)

    def add_results(self, op: Operator, args: Args, kwargs: Kwargs, results: object) -> None:
        """Work out the layouts of an operation's results."""
        operands = [*map(self.memory.value_of, tensors_in(args, kwargs))]
        named = named_arguments(op, args, kwargs)
        call = op, named.get("memory_format"), named.get("batch_first"), *map(self._facts, operands)
        for position, tensor in enumerate(tensors_in(results)):
            result, unchecked = self.memory.value_of(tensor), len(self._unchecked)
            key = call, position, result.spec.stride, *self._shape(result)
            if (layout := self._earlier.get(key)) is None:
                layout = self._computed(op, named, operands, result, position)
                if len(self._unchecked) == unchecked:  # A new assumption belongs to its own line.
                    self._earlier[key] = layout
            self._layouts[result] = layout

    def _facts(self, operand: TracedValue) -> tuple[object, ...]:
        """Return all that `_computed` can learn of an operand."""
        assumptions = self._of(operand)[1:]
        return assumptions, operand.spec.stride, *self._shape(operand), *self._strides(operand)

    def _computed(
        self,
        op: Operator,
        named: Kwargs,
        operands: Sequence[TracedValue],
        result: TracedValue,
        position: int,
    ) -> _Known:
        shape, spec = self._shape(result), result.spec
        layouts = [self._of(operand) for operand in operands]
        assumptions = frozenset().union(*(layout.assumptions for layout in layouts))
        on_order = frozenset().union(*(layout.on_order for layout in layouts))
        order, rows = memory_order(spec), list(range(len(shape)))
        asked_format = named.get("memory_format")
        if order is None:
            return _Known([None] * len(shape), assumptions, on_order)
        if op in SEQUENCE_LAYERS and len(shape) == 3:
            # The sequence's steps are outermost, whichever dimension they are.
            steps_second = named["batch_first"] and position == 0
            return _Known(_dense(shape, [1, 0, 2] if steps_second else rows))
        if asked_format not in (None, torch.preserve_format):
            return _Known(_dense(shape, _order_in(asked_format, len(shape))))
        if order == rows:
            joins = op in _JOINING and not all(map(self._has_channels_last, operands))
            if op in _CONTIGUOUS or joins:
                return _Known(_dense(shape, rows))
            ordinary = rule_for(op) and op not in _PERMUTING_KERNELS
            if ordinary and all(map(self._is_in_order, operands)):
                return _Known(_dense(shape, rows), assumptions, on_order)
        known = self._known_order(op, operands, result)
        # A dimension of size 1 has the stride of the one that it lies just inside of.
        order = sorted(rows, key=lambda dim: (-spec.stride[dim], int(shape[dim]) < 2))
        ties = [spec.stride[dim] for dim in self._small(result)]
        if known is not None and _agree(known, order, spec.example_shape):
            order = known
        elif len(set(ties)) < len(ties) or self._may_hide_order(operands):
            # The traced strides do not show the order at larger sizes.
            small = [self._shape(v)[dim] for v in (result, *operands) for dim in self._small(v)]
            own = self._assume(functools.partial(self.symbols.fix_each, small))
            assumptions, on_order = assumptions | own, on_order | own
        return _Known(_dense(shape, order), assumptions, on_order)

    def _known_order(
        self, op: Operator, operands: Sequence[TracedValue], result: TracedValue
    ) -> list[int] | None:
        """Return the order of a result's dimensions at sizes above 1, if a rule gives it."""
        rank = len(result.spec.shape)
        if not any(map(self._small, (result, *operands))):
            return None
        if torch.Tag.pointwise not in op.tags and op not in _KEEPING_ORDER:
            return None
        if any(None in self._of(operand).strides for operand in operands):
            return None
        # torch lays out the sum of small tensors that have the operands' orders in the same way.
        total = functools.reduce(torch.add, map(self._miniature, operands)) + 0
        if total.dim() != rank:
            return None
        return sorted(range(rank), key=lambda dim: -total.stride()[dim])

    def _miniature(self, value: TracedValue) -> torch.Tensor:
        """Make a tensor whose dimensions are in a value's order, with sizes of at most 2."""
        shape = [1 if size == 1 else 2 for size in self._shape(value)]
        strides = {dim: 2**depth for depth, dim in enumerate(reversed(self._order(value)))}
        steps = [strides.get(dim, 0) for dim in range(len(shape))]
        return torch.zeros(2 ** len(shape), device="cpu").as_strided(shape, steps)

    def _small(self, value: TracedValue) -> list[int]:
        return [d for d, size in enumerate(self._shape(value)) if varies(size) and int(size) < 2]

    def _order(self, value: TracedValue) -> list[int]:
        """List the dimensions that take up memory, outermost first, for sizes above 1."""

        def stride(dim: int) -> int:
            known = self.symbols.resolve(self._of(value).strides[dim])
            if not is_symbol(known):
                return int(value.spec.stride[dim] if known is None else known)
            atoms = self.symbols.tape.atoms
            factors = [max(int(atoms[name]), 2) for name in known.symbols]
            return math.prod(factors, start=known.scale)

        strides = {dim: stride(dim) for dim, size in enumerate(self._shape(value)) if size != 1}
        return sorted((dim for dim in strides if strides[dim]), key=lambda dim: -strides[dim])

    def _is_in_order(self, value: TracedValue) -> bool:
        """Whether a value is known not to be permuted. It may have gaps."""
        if None in self._of(value).strides and self._small(value):
            return False
        order = self._order(value)
        return order == sorted(order)

    def _has_channels_last(self, value: TracedValue) -> bool:
        return len(value.spec.shape) > 2 and self._order(value)[-1:] == [1]

    def _may_hide_order(self, operands: Sequence[TracedValue]) -> bool:
        """Whether a kernel might lay out its result otherwise once its operands are larger."""
        if all(map(self._is_in_order, operands)):
            return False
        for value in operands:
            small = self._small(value)
            # A batch of one is outermost at any size.
            is_batch = small == [0] and int(value.spec.shape[0]) and 0 not in self._order(value)[1:]
            if small and not is_batch:
                return True
        return False

    def _assume(self, check: Callable[[], object]) -> frozenset[int]:
        """Make an assumption, which `check` turns into checks if anything comes to depend on it."""
        number = next(self._numbers)
        self._unchecked[number] = check, self.symbols.tape.origin
        return frozenset([number])

    def _check(self, assumptions: frozenset[int]) -> None:
        for number in sorted(assumptions):
            if number in self._unchecked:
                check, origin = self._unchecked.pop(number)
                with self.symbols.at(origin):
                    check()

    def order_of_result(self, value: TracedValue) -> list[int] | None:
        """Return the permutation that makes a value contiguous, as `memory_order` does."""
        if (order := memory_order(value.spec)) is None or not self.symbols.enabled:
            return order
        self._check(self._of(value).on_order)
        if not self._small(value):
            return order
        # Dimensions of size 1 keep their places.
        moved = self._order(value)
        following = iter(moved)
        return [next(following) if dim in moved else dim for dim in range(len(order))]

    def _strides(self, value: TracedValue) -> Strides:
        return self.symbols.resolve_each(self._of(value).strides)

    def _only_splits(self, source: TracedValue, shape: Sequence[int | Size]) -> bool:
        """Whether a view joins no dimensions, so that any layout allows it."""
        old, strides = self._shape(source), self._strides(source)
        return _viewed(old, strides, shape, same_stride=_never) is not None

    def _proven(self, source: TracedValue, shape: Sequence[int | Size]) -> Strides | None:
        """Return the strides of a view, if it is possible at every size."""
        return _viewed(self._shape(source), self._strides(source), shape)

    def _equal(self, a: _Stride, b: _Stride) -> bool:
        """Compare two numbers, and check the outcome. One that is not known fixes every size."""
        if a is None or b is None:
            self.symbols.fix_all()
            return False
        return self.symbols.holds(operator.eq, a, b)

    def _decide(
        self, source: TracedValue, shape: Sequence[int | Size], is_view: bool, layout: object = None
    ) -> Strides | None:
        """Check what decides whether `source` can be viewed in a shape. Return the strides.

        Its dimensions are taken in the order of the memory format `layout`.
        """
        old, strides, equal = self._shape(source), self._strides(source), self._equal
        order = _order_in(layout, len(old))
        old, strides = [old[dim] for dim in order], [strides[dim] for dim in order]

        def equal_now(a: _Stride, b: _Stride) -> bool:
            return example(a) == example(b) and equal(a, b)

        # Try first with the fewest checks: only those of counts that are equal in this call.
        if is_view and (found := _viewed(old, strides, shape, same_count=equal_now)):
            return found
        if equal(product(old), 0):
            return None
        return _viewed(old, strides, shape, equal, equal, equal)

    def add_view(self, source: TracedValue, view: TracedValue) -> None:
        """Have the program fail wherever eager would refuse `source.view(shape)`."""
        shape, layout = self._shape(view), self._of(source)
        if view is source or self._only_splits(source, shape):
            return
        self._check(layout.assumptions)
        shape = self._shape(view)  # Those checks may have fixed some sizes.
        strides = self._proven(source, shape)
        if strides is None:
            strides = self._decide(source, shape, is_view=True)
        self._layouts[view] = _Known([None] * len(shape) if strides is None else strides)

    def add_reshape(self, tensor: torch.Tensor, made: torch.Tensor) -> None:
        """Note what `reshape` has made of a tensor, which may be a view or a copy."""
        source, result = self.memory.value_of(tensor), self.memory.value_of(made)
        if result is source or self._only_splits(source, self._shape(result)):
            return
        layout = self._layouts[result] = self._reshaped(source, result)
        self.memory.note_choice(source, result, functools.partial(self._check, layout.assumptions))

    def _reshaped(self, source: TracedValue, result: TracedValue) -> _Known:
        shape, layout = self._shape(result), self._of(source)
        if (strides := self._proven(source, shape)) is not None:
            return layout._replace(strides=strides)
        is_view, rows = result.root is source.root, list(range(len(shape)))
        contiguous = memory_order(result.spec) == rows
        if is_view and contiguous:
            own = self._assume(lambda: self.check_contiguity(source))
        else:
            own = self._assume(lambda: self._decide(source, shape, is_view))
        assumptions = layout.assumptions | own
        if contiguous:  # Where eager copies instead, the copy is contiguous too.
            return _Known(_dense(shape, rows), assumptions)
        return _Known([None] * len(shape), assumptions, assumptions)

    def _is_always_dense(self, value: TracedValue, order: Sequence[int]) -> bool:
        """Whether a value is known to be contiguous at every size, once permuted into `order`."""
        shape, layout = self._shape(value), self._of(value)
        sides = zip(shape, self._strides(value), _dense(shape, order), strict=True)
        alike = all(size == 1 or stride == dense for size, stride, dense in sides)
        return alike and self._unchecked.keys().isdisjoint(layout.assumptions)

    def already_contiguous(self, tensor: torch.Tensor, layout: object) -> torch.Tensor:
        """Serve `contiguous` for a tensor that is so in this call. At other sizes it may copy."""
        source, order = self.memory.value_of(tensor), _order_in(layout, tensor.dim())
        if self._is_always_dense(source, order):
            return tensor
        how = Derivation(aten.view.default, (source.spec.shape,), {})
        alias: torch.Tensor = aten.alias.default(tensor)
        result = self.memory.assign(
            alias, TracedValue(source.spec, None, source, how, source.offset)
        )
        self._layouts[result] = _Known(_dense(self._shape(result), order))
        self.add_contiguous(tensor, alias, layout)
        return alias

    def add_contiguous(self, tensor: torch.Tensor, made: torch.Tensor, layout: object) -> None:
        """Note what `contiguous` has made of a tensor, which may be a view or a copy."""
        source, result = self.memory.value_of(tensor), self.memory.value_of(made)
        self.memory.note_choice(source, result, lambda: self.check_contiguity(source, layout))

    def check_contiguity(self, value: TracedValue, layout: object = None) -> None:
        """Check what decides whether a value is contiguous, in the memory format `layout`."""
        order = _order_in(layout, len(value.spec.shape))
        if not self.symbols.enabled or (value in self.memory.externals and order == sorted(order)):
            return  # The signature covers the contiguity of an argument.
        self._check(self._of(value).assumptions)
        if not self._is_always_dense(value, order):
            # It is contiguous if it can be viewed as one row whose stride is 1.
            row = self._decide(value, [product(self._shape(value))], is_view=False, layout=layout)
            if row is not None:
                self._equal(row[0], 1)


def _order_in(memory_format: object, rank: int) -> list[int]:
    """List the dimensions as a memory format lays them out, outermost first."""
    if memory_format in (torch.channels_last, torch.channels_last_3d) and rank > 1:
        return [0, *range(2, rank), 1]
    return list(range(rank))


def _agree(a: Sequence[int], b: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether two orders of dimensions give one layout at these sizes."""
    return 0 in shape or [d for d in a if shape[d] > 1] == [d for d in b if shape[d] > 1]


def _always(a: object, b: object) -> bool:
    """Whether two numbers are equal on every call."""
    return a is not None and a == b


def _never(a: object, b: object) -> bool:
    return False


def _times(stride: _Stride, size: int | Size) -> _Stride:
    return None if stride is None else stride * size


def _expanded(stride: _Stride, old: int | Size, new: int | Size) -> _Stride:
    if old == new:
        return stride
    return 0 if old == 1 else None


def _dense(shape: Sequence[int | Size], order: Sequence[int]) -> Strides:
    """Return the strides of a tensor without gaps, whose outermost dimension is `order[0]`."""
    strides: list[int | Size] = [1] * len(shape)
    for inner, outer in itertools.pairwise(reversed(order)):
        strides[outer] = strides[inner] * (1 if shape[inner] == 0 else shape[inner])
    return strides


def _viewed(
    old: Sequence[int | Size],
    strides: Strides,
    new: Sequence[int | Size],
    same_size: _Equal = _always,
    same_stride: _Equal = _always,
    same_count: _Equal = _always,
) -> Strides | None:
    """Return the strides of a view, or None if the three tests of equality do not allow one.

    Dimensions that follow each other in memory form a run, and a view may only divide each run.
    The tests say whether a size is 1, whether a stride continues a run, and whether some new sizes
    have as many elements as a run.
    """
    runs: list[tuple[int | Size, _Stride]] = []  # Each count and stride, innermost first.
    for size, stride in zip(reversed(old), reversed(strides), strict=True):
        if same_size(size, 1):
            continue
        if runs and same_stride(stride, _times(runs[-1][1], runs[-1][0])):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    *inner, (_, outermost) = runs or [(1, 1)]
    found: list[_Stride] = []
    left = list(new)
    for count, stride in inner:
        taken: int | Size = 1
        while taken == 1 or not same_count(taken, count):
            if not left:
                return None
            found.append(_times(stride, taken))
            taken *= left.pop()
    # The operation itself checks that what is left has as many elements as the last run.
    for size in reversed(left):
        found.append(outermost)
        outermost = _times(outermost, size)
    return found[::-1]
