"""Run a program on values and their marks together."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from structio.program import CHECKS, Program
from structio.program.operators import PRODUCTS, REARRANGING, is_view
from structio.runtime.pipeline.influence import elements, mixing
from structio.runtime.pipeline.influence.marks import (
    DIRTY,
    FREE,
    Guard,
    Limits,
    Marked,
    Operation,
    name_of,
    unwrap,
)
from structio.torch_private.operators import Operator

#: Returns the marks of an operation's results, or None to leave them to `mixing.by_trial`.
Rule = Callable[[Operation], Any]

_BY_NAME: dict[str, Rule] = {
    name: rule
    for rule, names in {
        elements.pointwise: "_to_copy clone floor_divide gelu hardswish leaky_relu",
        elements.choice: "where masked_fill",
        elements.like: "empty_like full_like ones_like zeros_like fill",
        elements.first_only: "batch_norm _native_batch_norm_legit_no_training",
        elements.movement: """constant_pad_nd copy diagonal_scatter embedding gather index
            index_copy index_put index_select roll scatter select_scatter slice_scatter tril
            triu""",
        mixing.reduction: """all amax amin aminmax any argmax argmin argsort count_nonzero kthvalue
            linalg_vector_norm logsumexp max mean median min mode nanmedian nansum norm prod sort
            std std_mean sum topk var var_mean""",
        mixing.running: "cummax cummin cumprod cumsum logcumsumexp",
        mixing.normalisation: "layer_norm native_layer_norm rms_norm",
        mixing.softmax: "_log_softmax _safe_softmax _softmax log_softmax softmax",
        mixing.attention: "scaled_dot_product_attention",
        mixing.product: "dot",
        mixing.counting: "masked_select nonzero",
    }.items()
    for name in names.split()
}
#: Views that do not keep elements whole.
_RECASTING = frozenset({"view_as_complex", "view_as_real", "real", "imag"})
#: What may lie between a mask and a branch on whether all or any of it is set.
_MASK_TESTS = frozenset(
    "_to_copy all any bitwise_not constant_pad_nd eq index logical_not ne".split()
)


@functools.cache
def _rule(op: Any) -> Rule:
    name = op.__name__.partition(".")[0]
    if op.namespace != "aten" or name in _RECASTING:
        return mixing.by_trial
    if name in _BY_NAME and op.__name__ not in ("max.other", "min.other"):
        return _BY_NAME[name]
    if op in PRODUCTS:
        return mixing.product
    if "upsample" in name or "adaptive" in name:
        return mixing.resampling
    if op in REARRANGING or is_view(op):
        return elements.movement
    return elements.pointwise if torch.Tag.pointwise in op.tags else mixing.by_trial


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Return these nodes and all that they are computed from."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


class Walk:
    """One run. Only values that are asked for are kept."""

    def __init__(self, program: Program, given: Mapping[fx.Node, Marked], limits: Limits) -> None:
        self.program, self.limits = program, limits
        self.values: dict[fx.Node, Any] = dict(given)
        self.guards: list[Guard] = []
        #: The checks, and the selections by value, that padding can decide.
        self.swayed: list[fx.Node] = []
        #: The share of each node's elements that padding reaches.
        self._shares = {node: _share(marked) for node, marked in given.items()}

    def run(self, wanted: list[fx.Node], checks: bool) -> list[Marked]:
        operations = self.program.operations
        needed = ancestors([*wanted, *(n for n in operations if checks and n.target in CHECKS)])
        operations = [node for node in operations if node in needed]
        uses = collections.Counter([*wanted, *(i for n in operations for i in n.all_input_nodes)])
        for node in operations:
            self.values[node] = self._visit(node)
            self._shares[node] = _share(self.values[node])
            for used in node.all_input_nodes:
                uses[used] -= 1
                if not uses[used]:
                    del self.values[used]
        return [self.values[node] for node in wanted]

    def _visit(self, node: fx.Node) -> Any:
        target: Any = node.target
        if target is operator.getitem:
            whole, position = node.args
            return self.values[whole][position]  # type: ignore[index]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        operands: list[Marked] = []
        unwrap((args, kwargs), operands.append)
        if target in CHECKS:
            if name_of(node) != "check_shape" and any(o.dirty.any() for o in operands):
                self.swayed.append(node)
            return Marked(None)
        result = target(*unwrap(args), **unwrap(kwargs))
        parts = result if isinstance(result, tuple | list) else [result]
        marks: Any = [None] * len(parts)
        if any(operand.marks is not None for operand in operands) and result is not None:
            operation = Operation(node, args, kwargs, operands, result, self.limits, self._guard)
            marks = _marks(operation)
            marks = marks if parts is result else [marks]
            if operation.counts_padding:
                self.swayed.append(node)
        marked = [Marked(part, _kept(part, m)) for part, m in zip(parts, marks, strict=True)]
        return marked if parts is result else marked[0]

    def _guard(self, guard: Guard) -> None:
        """Keep a guard that is cheap to evaluate, and says something new."""
        before = ancestors([guard.node])
        same = (g.node for g in self.guards if g.broken.__code__ is guard.broken.__code__)
        if before.isdisjoint(same) and not any(node.target in PRODUCTS for node in before):
            self.guards.append(guard)

    def culprit(self, node: fx.Node) -> fx.Node:
        """Return the last operation before `node` that spread the padding further."""
        before = ancestors([node])
        for earlier in reversed(self.program.operations):
            if earlier in before and earlier.target not in CHECKS:
                shares = (self._shares[operand] for operand in earlier.all_input_nodes)
                if self._shares[earlier] > max(shares, default=0) + 1e-6:
                    return earlier
        return node


def _marks(operation: Operation) -> Any:
    """A number's marks go to every result, and so do those of a selection that is empty now."""
    numbers = [o for o in operation.operands if not isinstance(o.value, Tensor)]
    empty = [o for o in operation.operands if isinstance(o.value, Tensor) and not o.value.numel()]
    spread = functools.reduce(operator.or_, (int(o.marks or 0) for o in (*numbers, *empty)), 0)
    if not isinstance(operation.op, Operator) or len(numbers) == len(operation.operands):
        return operation.each(lambda part: torch.tensor(spread, dtype=torch.uint8))
    try:
        marks = _rule(operation.op)(operation)
    except RuntimeError:  # The operation has no kernel for marks, or needs its operand's strides.
        marks = None
    marks = mixing.by_trial(operation) if marks is None else marks
    if not spread or _rule(operation.op) is elements.pointwise:
        return marks
    return [m | spread for m in marks] if isinstance(marks, list | tuple) else marks | spread


def _kept(value: Any, marks: Tensor | None) -> Tensor | None:
    if marks is not None and isinstance(value, Tensor) and not value.numel():
        return torch.tensor(FREE, dtype=torch.uint8)
    return marks if marks is not None and marks.any() else None


def _share(marked: Any) -> float:
    if not isinstance(marked, Marked):
        return max(map(_share, marked), default=0.0)
    marks = marked.marks
    return 0.0 if marks is None else int(torch.count_nonzero(marks & DIRTY)) / max(marks.numel(), 1)


def tests_a_mask(check: fx.Node, is_mask: Callable[[fx.Node], bool]) -> bool:
    """Whether a check only asks if all or any of a mask is set, which a few probes settle."""

    def fits(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return is_mask(node)
        name = name_of(node)
        compared = node.args[1] if name in ("eq", "ne") else 0
        known = name in _MASK_TESTS or node.target in REARRANGING or is_view(node.target)
        return compared in (0, 1) and (known or name == "arange")

    return check.target in CHECKS and all(map(fits, ancestors(check.all_input_nodes[:1])))


def marked_input(padded: Tensor, real: Sequence[int]) -> Marked:
    """Mark a tensor whose first elements, in a block of shape `real`, are the caller's."""
    if not padded.numel():
        return Marked(padded)
    marks = torch.full(padded.shape, DIRTY, dtype=torch.uint8, device=padded.device)
    marks[tuple(map(slice, real))] = FREE
    return Marked(padded, marks)
