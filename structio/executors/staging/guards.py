"""Raise where eager raises: on an index out of range, and on an integer division by zero.

Compiled kernels variously wrap such an index, read past the tensor, or kill the process. So the
operand is made harmless, and an alarm, which the stage returns, says whether that changed it.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.executors.staging.split import needs_host
from structio.program import Program, origin_of, spec_of
from structio.program.operators import DIVISIONS
from structio.program.passes.editing import Editor, packet_of
from structio.program.sizes import READ_SIZE, is_number, varies
from structio.torch_private.decompositions import EMBEDDING_BAGS
from structio.torch_private.operators import named_arguments

aten = torch.ops.aten


class _Range(NamedTuple):
    indices: fx.Node
    #: A node, if it varies.
    size: int | fx.Node
    #: Whether negative indices count from the end.
    wraps: bool = False
    #: A value that is allowed besides.
    ignored: int | None = None


def _number(target: Any, *args: Any, example: int) -> fx.Node:
    number: fx.Node = args[0].graph.call_function(target, args)
    number.meta = {"origin": origin_of(args[0]), "spec": example}
    return number


def _size(node: fx.Node, dim: int) -> Any:
    size = (spec_of(node).shape or (1,))[dim]
    return _number(READ_SIZE, node, dim, example=size) if varies(size) else size


def _along_dim(a: dict[str, Any], wraps: bool = False) -> Iterator[_Range]:
    yield _Range(a["index"], _size(a["self"], a["dim"]), wraps)


def _flat(a: dict[str, Any]) -> Iterator[_Range]:
    shape = spec_of(a["self"]).shape
    count: Any = math.prod(size for size in shape if not varies(size))
    example = count
    for dim, size in enumerate(shape):
        if varies(size):
            example = size * example
            count = _number(operator.mul, _size(a["self"], dim), count, example=example)
    yield _Range(a["index"], count, wraps=True)


def _rows(a: dict[str, Any]) -> Iterator[_Range]:
    yield _Range(a["indices"], _size(a["weight"], 0))


def _classes(a: dict[str, Any]) -> Iterator[_Range]:
    yield _Range(a["self"], a["num_classes"])


def _targets(a: dict[str, Any]) -> Iterator[_Range]:
    classes = _size(a["self"], min(1, len(spec_of(a["self"]).shape) - 1))
    yield _Range(a["target"], classes, ignored=a["ignore_index"])


def _advanced(a: dict[str, Any]) -> Iterator[_Range]:
    dim = 0
    for index in a["indices"]:
        if index is not None and spec_of(index).dtype in (torch.bool, torch.uint8):
            dim += len(spec_of(index).shape)
            continue
        if index is not None:
            yield _Range(index, _size(a["self"], dim), wraps=True)
        dim += 1


_RANGES: dict[object, Callable[[dict[str, Any]], Iterator[_Range]]] = {
    aten.gather: _along_dim,
    aten.index_select: _along_dim,
    aten.index_add: _along_dim,
    aten.index_copy: _along_dim,
    aten.index_reduce: _along_dim,
    aten.index_fill: functools.partial(_along_dim, wraps=True),
    aten.scatter: _along_dim,
    aten.scatter_add: _along_dim,
    aten.scatter_reduce: _along_dim,
    aten.take: _flat,
    aten.put: _flat,
    aten.embedding: _rows,
    **dict.fromkeys(EMBEDDING_BAGS, _rows),
    aten.one_hot: _classes,
    aten.nll_loss_forward: _targets,
    aten.nll_loss2d_forward: _targets,
    aten.index: _advanced,
    aten.index_put: _advanced,
}
#: For each kind of integer division, the overload whose operands are both tensors.
_OF_TENSORS: dict[object, Any] = {
    aten.div: aten.div.Tensor_mode,
    aten.floor_divide: aten.floor_divide.default,
    aten.fmod: aten.fmod.Tensor,
    aten.remainder: aten.remainder.Tensor,
}


def is_guarded(node: fx.Node) -> bool:
    return packet_of(node) in _RANGES or node.target in DIVISIONS


def add_guards(program: Program, on_host: Callable[[fx.Node], bool] = needs_host) -> Program:
    """Return `program`, or a copy whose stages check their indices and divisors."""

    def exposed(candidate: Program) -> list[tuple[fx.Node, Any]]:
        return [
            (node, node.target)
            for node in candidate.operations
            if is_guarded(node) and not on_host(node)
        ]

    if exposed(program):
        program = program.copy()
    for node, target in exposed(program):
        family = target.overloadpacket
        arguments = named_arguments(target, node.args, node.kwargs)
        with program.graph.inserting_before(node):
            if target in DIVISIONS:
                _guard_divisor(node)
            else:
                _guard_indices(node, list(_RANGES[family](arguments)))
    return program


def _guard_indices(node: fx.Node, ranges: list[_Range]) -> None:
    replacements = []
    for indices, size, wraps, ignored in ranges:
        add = functools.partial(_add, node, indices)
        test = functools.partial(add, dtype=torch.bool)
        wide = Editor(node).cast(indices, torch.int64)
        lowest = add(aten.add.Tensor, wide, size, dtype=torch.int64) if wraps else wide
        wrong = test(
            aten.logical_or.default,
            test(aten.lt.Scalar, lowest, 0),
            test(aten.ge.Scalar, wide, size),
        )
        if ignored is not None:
            wrong = test(aten.logical_and.default, wrong, test(aten.ne.Scalar, wide, ignored))
        where = f"a dimension of size {size}" if isinstance(size, int) else "its dimension"
        _alarm(node, wrong, IndexError, f"an index is out of range for {where}")
        replacements.append((indices, add(aten.masked_fill.Scalar, indices, wrong, 0)))

    def replace(argument: fx.Node) -> fx.Node:
        # In order, because `x[i, i]` takes one tensor twice, for dimensions of different sizes.
        found = replacements and replacements[0][0] is argument
        return replacements.pop(0)[1] if found else argument

    # The tensor that is indexed comes first, and may be its own index.
    fixed = 0 if node.target is aten.one_hot.default else 1
    node.args = (*node.args[:fixed], *fx.node.map_arg(node.args[fixed:], replace))


def _guard_divisor(node: fx.Node) -> None:
    """Divide by 1 in place of 0, and in place of -1 where the processor would trap on overflow."""
    spec, (dividend, divisor) = spec_of(node), node.args[:2]
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        return
    if not isinstance(divisor, fx.Node) and divisor != -1:
        return

    def operand(value: Any) -> fx.Node:
        if isinstance(value, fx.Node) and not is_number(value):
            return Editor(node).cast(value, spec.dtype)
        place: dict[str, Any] = {"dtype": spec.dtype, "device": spec.device}
        return Editor(node).call(aten.scalar_tensor.default, value, like=spec.dense(()), **place)

    dividend, divisor = operand(dividend), operand(divisor)
    unsafe = _add(node, divisor, aten.eq.Scalar, divisor, 0, dtype=torch.bool)
    _alarm(node, unsafe, ZeroDivisionError, "an integer is divided by zero")
    safe = _add(node, divisor, aten.masked_fill.Scalar, divisor, unsafe, 1)
    if spec.dtype in (torch.int32, torch.int64):
        lowest = torch.iinfo(spec.dtype).min
        smallest = _add(node, dividend, aten.eq.Scalar, dividend, lowest, dtype=torch.bool)
        negating = _add(node, divisor, aten.eq.Scalar, divisor, -1, dtype=torch.bool)
        unsafe = _add(node, node, aten.logical_and.default, smallest, negating, dtype=torch.bool)
        safe = _add(node, node, aten.where.self, unsafe, operand(1), safe)
    node.target = _OF_TENSORS[packet_of(node)]
    node.args = (dividend, safe, *node.args[2:])


def _alarm(node: fx.Node, wrong: fx.Node, kind: type[Exception], problem: str) -> None:
    alarm = _add(node, wrong, aten.any.default, wrong)
    alarm.meta["spec"] = spec_of(wrong)._replace(shape=(), stride=())
    alarm.meta["alarm"] = functools.partial(
        kind, f"In {node.target} at {origin_of(node)}, {problem}."
    )
    node.meta["alarms"] = (*node.meta.get("alarms", ()), alarm)


def _add(
    node: fx.Node, like: fx.Node, target: Any, *args: Any, dtype: torch.dtype | None = None
) -> fx.Node:
    added = node.graph.call_function(target, args)
    spec = spec_of(like).dense()
    added.meta = {"origin": origin_of(node), "spec": spec._replace(dtype=dtype or spec.dtype)}
    return added
