"""Raise where eager raises: on an index out of range, and on an integer division by zero.

Compiled kernels variously wrap such an index, read past the tensor, or kill the process. So a
`RAISE_IF` tests the operand, and the operand is made harmless for the kernel that runs before that.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.program import Program, TensorSpec, origin_of, spec_of
from structio.program.checks import RAISE_IF
from structio.program.operators import DIVISIONS
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    is_tensor,
    operand_of,
    packet_of,
    shape_of,
)
from structio.program.sizes import Size, product
from structio.program.stages import needs_host
from structio.torch_private.decompositions import EMBEDDING_BAGS
from structio.torch_private.operators import Operator

aten = torch.ops.aten


class _Range(NamedTuple):
    """A tensor of indices, and the values that it may hold."""

    indices: fx.Node
    #: The size of what is indexed.
    size: int | Size
    #: Whether negative indices count from the end.
    wraps: bool = False
    #: A value that is allowed besides.
    ignored: int | None = None


_ALONG_DIM = {
    *(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_select),
    *(aten.index_add, aten.index_copy, aten.index_reduce, aten.index_fill),
}
_FLAT = {aten.take, aten.put}
_EMBEDDINGS = {aten.embedding, aten.embedding_bag, aten.embedding_renorm, *EMBEDDING_BAGS}
_LOSSES = {
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    aten.nll_loss_nd,
    aten.cross_entropy_loss,
}
INDEXING = {*_ALONG_DIM, *_FLAT, *_EMBEDDINGS, *_LOSSES, aten.one_hot, aten.index, aten.index_put}
#: For each kind of integer division, the overload whose operands are both tensors.
_OF_TENSORS: dict[object, Operator] = {
    aten.div: aten.div.Tensor_mode,
    aten.floor_divide: aten.floor_divide.default,
    aten.fmod: aten.fmod.Tensor,
    aten.remainder: aten.remainder.Tensor,
}


def _ranges(node: fx.Node) -> Iterator[_Range]:
    """Yield the range of each tensor of indices that a node in `INDEXING` takes."""
    args, op = arguments_of(node), packet_of(node)
    shape = shape_of(operand_of(node)) or (1,)
    if op in _ALONG_DIM:
        yield _Range(args["index"], shape[args["dim"]], wraps=op is aten.index_fill)
    elif op in _FLAT:
        yield _Range(args["index"], product(shape), wraps=True)
    elif op in _EMBEDDINGS:
        yield _Range(args["indices"], shape[0])
    elif op in _LOSSES:
        if not spec_of(args["target"]).dtype.is_floating_point:
            classes = shape[min(1, len(shape) - 1)]
            yield _Range(args["target"], classes, ignored=args["ignore_index"])
    elif op is aten.one_hot:
        yield _Range(args["self"], args["num_classes"])
    else:
        dim = 0
        for index in args["indices"]:
            is_mask = index is not None and spec_of(index).dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield _Range(index, shape[dim], wraps=True)
            dim += len(shape_of(index)) if is_mask else 1


def is_guarded(node: fx.Node) -> bool:
    """Whether `add_guards` knows how to guard a node."""
    return packet_of(node) in INDEXING or node.target in DIVISIONS


def add_guards(program: Program, on_host: Callable[[fx.Node], bool] = needs_host) -> Program:
    """Return `program`, or a copy whose stages check their indices and divisors."""

    def needs_guard(node: fx.Node) -> bool:
        return is_guarded(node) and not on_host(node)

    if not any(map(needs_guard, program.operations)):
        return program
    program = program.copy()
    for node in list(filter(needs_guard, program.operations)):
        if node.target in DIVISIONS:
            _guard_divisor(node)
        else:
            _guard_indices(node)
    return program


def add_test(editor: Editor, target: Callable[..., Any], tensor: fx.Node, *args: object) -> fx.Node:
    """Add an operation that gives a bool for each element of `tensor`."""
    like = spec_of(tensor).dense()._replace(dtype=torch.bool)
    return editor.call(target, tensor, *args, like=like)


def raise_if_any(editor: Editor, flags: fx.Node, error: Exception) -> fx.Node:
    """Make a run raise an exception like `error` if any flag is true. Return that condition."""
    condition = editor.call(aten.any.default, flags, shape=())
    editor.compute(RAISE_IF, condition, type(error).__name__, str(error))
    return condition


def _replace_if_any(
    node: fx.Node, operand: fx.Node, wrong: fx.Node, harmless: int, error: Exception
) -> fx.Node:
    """Raise `error` if any element of an operand is wrong, and return a harmless operand.

    That operand is computed from the condition, so a stage that uses it also gives the condition.
    """
    editor = Editor(node)
    located = type(error)(f"In {node.target} at {origin_of(node)}, {error}.")
    condition = raise_if_any(editor, wrong, located)
    like = spec_of(operand).dense()
    return editor.call(aten.masked_fill.Scalar, operand, condition, harmless, like=like)


def _guard_indices(node: fx.Node) -> None:
    editor, replacements = Editor(node), []
    test = functools.partial(add_test, editor)
    for indices, size, wraps, ignored in _ranges(node):
        wide = editor.cast(indices, torch.int64)
        lowest = wide
        if wraps:
            lowest = editor.call(aten.add.Tensor, wide, size, like=spec_of(wide).dense())
        below, above = test(aten.lt.Scalar, lowest, 0), test(aten.ge.Scalar, wide, size)
        wrong = test(aten.logical_or.default, below, above)
        if ignored is not None:
            wrong = test(aten.logical_and.default, wrong, test(aten.ne.Scalar, wide, ignored))
        where = f"a dimension of size {size}" if isinstance(size, int) else "its dimension"
        error = IndexError(f"an index is out of range for {where}")
        replacements.append((indices, _replace_if_any(node, indices, wrong, 0, error)))

    def replace(argument: fx.Node) -> fx.Node:
        # In order, because `x[i, i]` takes one tensor twice, for dimensions of different sizes.
        found = replacements and replacements[0][0] is argument
        return replacements.pop(0)[1] if found else argument

    # The tensor that is indexed comes first, and may be its own index.
    fixed = 0 if node.target is aten.one_hot.default else 1
    node.args = (*node.args[:fixed], *fx.node.map_arg(node.args[fixed:], replace))


def as_tensor(editor: Editor, operand: object, like: TensorSpec) -> fx.Node:
    """Return a tensor or a number as a tensor with the dtype of `like`."""
    if is_tensor(operand):
        return editor.cast(operand, like.dtype)
    scalar = like.dense(())
    return editor.call(
        aten.scalar_tensor.default, operand, like=scalar, dtype=like.dtype, device=like.device
    )


def _guard_divisor(node: fx.Node) -> None:
    """Divide by 1 in place of 0, and in place of -1 where the processor would trap on overflow."""
    spec, editor = spec_of(node).dense(), Editor(node)
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        return
    if not isinstance(node.args[1], fx.Node) and node.args[1] != -1:
        return
    dividend, divisor = (as_tensor(editor, operand, spec) for operand in node.args[:2])
    zero = add_test(editor, aten.eq.Scalar, divisor, 0)
    safe = _replace_if_any(
        node, divisor, zero, 1, ZeroDivisionError("an integer is divided by zero")
    )
    if spec.dtype in (torch.int32, torch.int64):
        smallest = add_test(editor, aten.eq.Scalar, dividend, torch.iinfo(spec.dtype).min)
        negating = add_test(editor, aten.eq.Scalar, divisor, -1)
        flags = spec._replace(dtype=torch.bool)
        overflows = editor.call(aten.logical_and.default, smallest, negating, like=flags)
        safe = editor.call(aten.where.self, overflows, as_tensor(editor, 1, spec), safe, like=spec)
    node.target = _OF_TENSORS[packet_of(node)]
    node.args = (dividend, safe, *node.args[2:])
