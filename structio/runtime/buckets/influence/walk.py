"""Run a program on values and their marks together.

Each operation has a rule that gives the marks of its results from those of its operands. The rules
are in `elements.py` and `mixing.py`, and an operation that has none is tried with other values.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.program import CHECKS, Program
from structio.program.checks import CHECK_SHAPE
from structio.program.dependence import input_dependent, name_of
from structio.program.graph import ancestors, call_target, evaluate
from structio.program.operators import (
    MATRIX_PRODUCTS,
    PERMUTING,
    PRODUCTS,
    REARRANGING,
    is_view,
    overloads,
)
from structio.program.passes.editing import may_raise
from structio.program.sizes import READ_SIZE
from structio.runtime.buckets.influence import elements, mixing
from structio.runtime.buckets.influence.extents import Extents, PositionsLost
from structio.runtime.buckets.influence.fills import SOFTMAXES, Masking, masked_scores
from structio.runtime.buckets.influence.marks import (
    DIRTY,
    FREE,
    Assumption,
    Marked,
    Notes,
    Operation,
    marked_in,
    uniform,
    unwrap,
)
from structio.runtime.buckets.influence.regularity import is_regular, stands_for_longer_calls
from structio.torch_private.operators import Operator, named_arguments

#: Returns the marks of an operation's results, or None to leave them to `mixing.by_trial`.
Rule = Callable[[Operation], Tensor | list[Tensor] | None]

#: The operators of each rule. `_rule` finds those of the others by their tags and kinds.
_NAMES: dict[Rule, str] = {
    elements.pointwise: "_to_copy clone floor_divide gelu hardswish leaky_relu",
    elements.choice: "where masked_fill",
    elements.like: "empty_like full_like ones_like zeros_like fill",
    elements.movement: """constant_pad_nd copy diagonal_scatter embedding gather index index_copy
        index_put index_select roll scatter select_scatter slice_scatter tril triu""",
    mixing.reduction: """all amax amin aminmax any argmax argmin argsort count_nonzero kthvalue
        linalg_vector_norm logsumexp max mean median min mode nanmedian nansum norm prod sort std
        std_mean sum topk var var_mean""",
    mixing.running: "cummax cummin cumprod cumsum logcumsumexp",
    mixing.normalisation: "batch_norm layer_norm rms_norm",
    mixing.softmax: " ".join(SOFTMAXES),
    mixing.attention: "scaled_dot_product_attention",
    mixing.product: "dot",
    mixing.counting: "masked_select nonzero",
    # These views split or join elements, so they cannot be applied to marks.
    mixing.by_trial: "imag real view_as_complex view_as_real",
}
_BY_NAME = {name: rule for rule, names in _NAMES.items() for name in names.split()}
#: The rules, and the operators, that give the same values wherever the real elements lie.
_ORDER_FREE = {
    *(elements.pointwise, elements.choice, elements.like),
    *(mixing.normalisation, mixing.running, mixing.softmax),
    *(MATRIX_PRODUCTS | PERMUTING | overloads("embedding expand stack")),
}
#: What may lie between a mask and a branch on whether all or any of it is set.
_MASK_TESTS = frozenset(
    "_to_copy all any arange bitwise_not constant_pad_nd eq index logical_not ne".split()
)


@functools.cache
def _rule(op: Operator) -> Rule:
    name = op.__name__.partition(".")[0]
    if op.namespace != "aten":
        return mixing.by_trial
    if name in _BY_NAME and op.__name__ not in ("max.other", "min.other"):
        return _BY_NAME[name]
    if op in PRODUCTS:
        return mixing.product
    if op in REARRANGING or is_view(op):
        return elements.movement
    return elements.pointwise if torch.Tag.pointwise in op.tags else mixing.by_trial


class MarkedRun:
    """One run of a program with marks. `given` returns the value of a weight or an input."""

    def __init__(self, program: Program, given: Callable[[fx.Node], Marked], notes: Notes) -> None:
        self._program, self._given, self.notes = program, given, notes
        #: Whether what `outputs` found holds for calls with less padding too.
        self.regular = False
        #: The share of each node's elements that padding reaches.
        self._shares: dict[fx.Node, float] = {}
        self._extents: Extents | None = None

    def values(self, nodes: Collection[fx.Node]) -> dict[fx.Node, Marked]:
        """Compute only these nodes, and what they need."""
        values: dict[fx.Node, Marked] = {}
        evaluate(sorted(ancestors(nodes)), values, self._call)
        return values

    def outputs(self, extents: Extents | None) -> list[Marked]:
        """Compute the outputs and what may fail. `extents` marks what the unpadded call lacks."""

        def call(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            result = self._call(node, args, kwargs)
            if extents and isinstance(result, Marked):
                result = self._within(extents, node, result, node in needed)
            self._shares[node] = max(map(_dirty_share, marked_in(result)), default=0.0)
            return result

        self.regular, self._extents = extents is not None, extents
        values: dict[fx.Node, Marked] = {}
        outputs = self._program.outputs
        needed = ancestors(outputs)
        ends = [
            node for node in self._program.operations if node.target in CHECKS or may_raise(node)
        ]
        evaluate(sorted(ancestors([*outputs, *ends])), values, call, keep=outputs)
        # Trimming keeps the first elements, which in a moved output are not the caller's.
        return [
            _all_dirty(values[node]) if extents and node in extents.moved else values[node]
            for node in outputs
        ]

    def _within(self, extents: Extents, node: fx.Node, marked: Marked, is_needed: bool) -> Marked:
        """Mark as dirty the elements that the unpadded call does not have."""
        extents.note(node, marked.value)
        if node.op == "placeholder" or not isinstance(marked.value, Tensor):
            return marked
        try:
            padding = extents.follow(node, _is_order_free(node))
        except PositionsLost:
            self.regular &= not is_needed
            return _all_dirty(marked)
        self.regular = self.regular and is_regular(self._program, node, marked.value, extents)
        if is_needed and self.regular:
            self.regular = stands_for_longer_calls(node, marked, padding)
        if padding is None or marked.marks is None or not marked.value.numel():
            return marked
        return Marked(marked.value, marked.marks | padding.to(marked.marks) * DIRTY)

    def _call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return a `Marked` for a node's result, or a list of them if it has several."""
        if node.op == "placeholder":
            return self._given(node)
        if node.target is operator.getitem:
            return args[0][args[1]]
        operands: list[Marked] = []

        def value_of(operand: Marked) -> object:
            operands.append(operand)
            return operand.value

        plain = unwrap((args, kwargs), value_of)
        if node.target in CHECKS:
            if node.target is not CHECK_SHAPE and any(x.dirty.any() for x in operands):
                self.notes.decided_by_padding.append(node)
            return Marked(None)
        result = call_target(node, *plain)
        if node.target is READ_SIZE and node not in input_dependent(self._program):
            return Marked(result)
        several = isinstance(result, tuple | list)
        results = list(result) if several else [result]
        if result is None or all(operand.marks is None for operand in operands):
            marked = list(map(Marked, results))
        else:
            marks = self._marks(node, args, kwargs, operands, results)
            marked = list(map(_with_marks, results, marks))
        return marked if several else marked[0]

    def _marks(
        self,
        node: fx.Node,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        operands: list[Marked],
        results: list[Any],
    ) -> list[Tensor]:
        # The marks of a number go to every result. So do those of a selection that is empty now.
        tensors = [x for x in operands if isinstance(x.value, Tensor)]
        whole = (x for x in operands if not isinstance(x.value, Tensor) or not x.value.numel())
        shared = functools.reduce(operator.or_, (int(x.marks or 0) for x in whole), 0)
        op = node.target
        if not isinstance(op, Operator) or not tensors:
            return [uniform(shared)] * len(results)
        operation, found = Operation(node, op, args, kwargs, operands, results, self.notes), None
        if mixing.uses_padded_size(operation):
            return [uniform(DIRTY + FREE)] * len(results)
        # The operator may have no kernel for marks, or may need its operand's strides.
        with contextlib.suppress(RuntimeError):
            found = _rule(op)(operation)
        if found is None:
            found = mixing.by_trial(operation)
        marks = found if isinstance(found, list | tuple) else [found] * len(results)
        if op.namespace == "aten" and operation.name in elements.INDEXING:
            self.notes.assumptions += elements.range_assumptions(operation, self._extents)
            if operation.name.startswith("scatter"):
                marks = [marks[0] | elements.scattered_to_by_padding(operation)]
        if shared and _rule(op) is not elements.pointwise:
            return [each | shared for each in marks]
        return marks

    def assumptions(self) -> set[Assumption | Masking]:
        """Return what the rules took for granted, which each call must then test."""
        known = masked_scores(self._program)
        quick = [known[node] for node in self.notes.filled if node in known]
        slow = [Assumption(node, None) for node in self.notes.filled if node not in known]
        # The test of a masking covers its own steps, unless something else reads one too.
        covered = {node for scores in quick for node in scores.nodes if len(node.users) == 1}
        others = [each for each in (*self.notes.assumptions, *slow) if each.node not in covered]
        return {*others, *(scores.masking for scores in quick)}

    def culprit(self, node: fx.Node) -> fx.Node:
        """Return the last operation on the way to `node` that spread the padding further."""
        for earlier in sorted(ancestors([node]), reverse=True):
            before = max((self._shares[x] for x in earlier.all_input_nodes), default=0)
            if earlier.op != "placeholder" and self._shares[earlier] > before + 1e-6:
                return earlier
        return node


def _all_dirty(marked: Marked) -> Marked:
    return Marked(marked.value, marked.codes.new_full((), DIRTY + FREE))


def _is_order_free(node: fx.Node) -> bool:
    """Whether a node gives the same values wherever the real elements lie in its operands."""
    op = node.target
    if not isinstance(op, Operator):  # Of several results, only an extreme's values qualify.
        return bool(node.args[1] == 0) and name_of(node.all_input_nodes[0]) in ("max", "min")
    if _rule(op) is mixing.attention:
        return not named_arguments(op, node.args, node.kwargs)["is_causal"]
    if _rule(op) is mixing.reduction:
        return "arg" not in name_of(node)
    return _rule(op) in _ORDER_FREE or op in _ORDER_FREE


def _with_marks(value: object, marks: Tensor) -> Marked:
    if isinstance(value, Tensor) and not value.numel():  # Other values may select some elements.
        return Marked(value, uniform(FREE))
    return Marked(value, marks if marks.any() else None)


def _dirty_share(marked: Marked) -> float:
    marks = marked.marks
    return 0.0 if marks is None else int(torch.count_nonzero(marks & DIRTY)) / max(marks.numel(), 1)


def tests_a_mask(check: fx.Node, masks: Collection[fx.Node]) -> bool:
    """Whether a check only asks if all or any of the placeholders `masks` are set."""

    def fits(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node in masks
        name = name_of(node)
        if name in ("eq", "ne") and node.args[1] not in (0, 1):
            return False
        return name in _MASK_TESTS or node.target in REARRANGING or is_view(node.target)

    return check.target in CHECKS and all(map(fits, ancestors(check.all_input_nodes[:1])))
