"""Record a *composite* operation, which torch defines by calling others, when sizes vary.

Its C++ body reads its operands' sizes and passes them on as plain numbers, so the calls that it
makes hold only for the traced sizes. Those that give views are therefore written again here, with
symbols. Any other stays one step of the program, unless its parts are known to take no sizes. If
neither is possible, its sizes are fixed.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from structio.program import CHECKS
from structio.program.operators import PERMUTING, families, overloads
from structio.program.sizes import Size, product
from structio.torch_private.dispatch import aten, caller_autocasts, to_copy
from structio.torch_private.operators import Operator, named_arguments
from structio.torch_private.tensors import storage_id
from structio.trace.record.aliasing import Derivation
from structio.trace.record.memory import TracedMemory
from structio.trace.record.tape import (
    SYMBOLS,
    Args,
    Kwargs,
    Step,
    examples,
    instances_in,
    tensors_in,
)
from structio.trace.sizes.shapes import as_size, broadcast, whole_shape, with_dimension
from structio.trace.sizes.tracking import SizeTracker

#: These make the same calls whatever the sizes, if their operands have any elements.
SIZE_FREE = families(
    """adjoint atleast_1d atleast_2d atleast_3d concat concatenate conj dropout dropout_ hstack imag
    matrix_H mH moveaxis movedim mT numpy_T positive real resolve_conj resolve_neg swapaxes swapdims
    to type_as vstack"""
)
#: Outside training, these return their operand.
_DROPOUTS = families("alpha_dropout feature_alpha_dropout feature_dropout")
_LAYOUT_KEEPING = None, torch.preserve_format
_ELEMENTWISE = {to_copy, aten.scalar_tensor.default}


class OperationSink(Protocol):
    """The recorder, as it is used by code that rewrites one operation into others."""

    memory: TracedMemory
    sizes: SizeTracker

    def record(self, op: Operator, args: Args, kwargs: Kwargs) -> Any: ...

    def call(self, op: Operator, *args: Any, **kwargs: Any) -> Any: ...

    def decompose(self, op: Operator, args: Args, kwargs: Kwargs) -> Any: ...

    def compute(self, op: Operator, args: Args, kwargs: Kwargs, opaque: bool = False) -> Any: ...


def record(recorder: OperationSink, op: Operator, args: Args, kwargs: Kwargs) -> Any:
    memory, sizes = recorder.memory, recorder.sizes
    varying, numbers = sizes.vary(args, kwargs), instances_in((args, kwargs), SYMBOLS)
    if op in _RULES and (varying or op in _SIZED_BY_VALUES):
        arguments = named_arguments(op, args, kwargs)
        return _RULES[op](recorder, next(iter(arguments.values())), arguments)
    if op in _DROPOUTS and not numbers and not args[2]:
        return recorder.decompose(op, args, kwargs)
    if op in SIZE_FREE and not numbers:
        if named_arguments(op, args, kwargs).get("memory_format") not in _LAYOUT_KEEPING:
            sizes.check_contiguity(args[0])  # That decides whether there is a copy.
        return _in_parts(recorder, op, args, kwargs)

    # Record the body with plain numbers, and judge by its parts how to go on.
    given = tensors_in(args, kwargs)
    roots = [memory.value_of(tensor).root for tensor in given]
    for tensor in given:
        memory.step_of(tensor)
    writes, start = [root.writes for root in roots], len(memory.tape.steps)
    earlier_views = len(memory.views)
    with sizes.symbols.paused():
        result = recorder.decompose(op, args, kwargs)
    parts, views = memory.tape.steps[start:], memory.views[earlier_views:]
    targets = {step.target for step in parts}
    reads_values = not targets.isdisjoint(CHECKS)
    if not varying and not reads_values:
        return result
    # A body that is not torch's own may do anything with the sizes, whatever its parts are now.
    trusted = op.namespace == "aten" and not numbers
    if trusted and not reads_values and _only_reorders(memory, given, result):
        return _in_parts(recorder, op, args, kwargs)
    written = [root for root, count in zip(roots, writes, strict=True) if root.writes != count]
    for root in written:
        memory.check_sharing(root)
    if (
        written  # A step of a program neither writes nor gives a view.
        or not tensors_in(result)
        or not {*map(storage_id, given)}.isdisjoint(map(storage_id, tensors_in(result)))
        or aten.squeeze.default in views  # The rank would vary.
        or op is aten.sum_to_size.default  # It gives a view where there is nothing to sum.
        or (_may_cast(op, parts, given) and caller_autocasts())  # A program runs without autocast.
    ):
        sizes.fix((args, kwargs))
        return result
    memory.tape.retract(start)
    # A body that takes views may be elementwise by chance, as a sum over a size of 1 is.
    if parts and trusted and not views and all(map(_is_elementwise, parts)):
        return _in_parts(recorder, op, args, kwargs)
    return recorder.compute(op, args, kwargs, opaque=reads_values)


def _may_cast(op: Operator, parts: Sequence[Step], given: Sequence[Tensor]) -> bool:
    """Whether autocast could matter. At small sizes it may cast no part of a product."""
    if any(step.target is to_copy for step in parts):
        return True
    # The product of `bilinear` is one kernel, whose result autocast leaves in the operands' dtype.
    multiplies = op is not aten.bilinear.default and not all(map(_is_elementwise, parts))
    return multiplies and sum(x.is_floating_point() for x in given) > 1


def _only_reorders(memory: TracedMemory, given: Sequence[Tensor], result: Any) -> bool:
    """Whether the result is the one operand with its dimensions in another order."""
    if len(given) != 1 or not isinstance(result, Tensor):
        return False
    value, source = memory.value_of(result), memory.value_of(given[0])
    return value.parent is source and bool(value.derivation and value.derivation.op in PERMUTING)


def _is_elementwise(step: Step) -> bool:
    return step.target in _ELEMENTWISE or torch.Tag.pointwise in getattr(step.target, "tags", ())


def _in_parts(recorder: OperationSink, op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Record the calls that the body makes, which must take no sizes."""
    for tensor in tensors_in(args):
        if not tensor.numel():  # Many bodies take another path for an empty tensor.
            recorder.sizes.symbols.fix(product(recorder.sizes.shape(tensor)))
    return recorder.decompose(op, args, kwargs)


#: Takes the first argument, and all arguments by name.
_Rule = Callable[[OperationSink, Any, Kwargs], Any]
_RULES: dict[object, _Rule] = {}
#: The sizes of their results depend on values, so their rules apply to fixed operands too.
_SIZED_BY_VALUES = overloads("nonzero_numpy where argwhere")


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(overloads(names), rule))
        return rule

    return register


def _reshaped(recorder: OperationSink, x: Tensor, shape: Sequence[int | Size]) -> Tensor:
    result: Tensor = aten.reshape.default(x, examples(shape))
    symbols, old = recorder.sizes.symbols, recorder.sizes.shape(x)
    shape = whole_shape(symbols, old, shape)
    if storage_id(result) == storage_id(x):
        recorder.memory.add_view(result, x, Derivation(aten.view.default, (shape,), {}), shape)
    else:
        copy = recorder.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        result = recorder.call(aten.view.default, copy, shape)
    recorder.sizes.layouts.add_reshape(x, result)
    return result


@_rule("reshape reshape_as view_as ravel")
def _reshape(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    shape = recorder.sizes.shape(named["other"]) if "other" in named else named.get("shape", [-1])
    return _reshaped(recorder, x, shape)


@_rule("flatten.using_ints")
def _flatten(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    if aten.flatten.using_ints(x, named["start_dim"], named["end_dim"]) is x:
        return x
    shape = recorder.sizes.shape(x)
    start, end = named["start_dim"] % x.dim(), named["end_dim"] % x.dim() + 1
    return _reshaped(recorder, x, [*shape[:start], product(shape[start:end]), *shape[end:]])


@_rule("unflatten.int")
def _unflatten(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    aten.unflatten.int(x, named["dim"], examples(named["sizes"]))  # For eager's errors.
    symbols, shape, dim = recorder.sizes.symbols, recorder.sizes.shape(x), named["dim"] % x.dim()
    parts = whole_shape(symbols, [shape[dim]], named["sizes"])
    symbols.holds(operator.eq, product(parts), shape[dim])
    return recorder.call(aten.view.default, x, with_dimension(shape, dim, *parts))


@_rule("contiguous")
def _contiguous(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    layout = named["memory_format"]
    layout = layout if isinstance(layout, torch.memory_format) else torch.contiguous_format
    if x.is_contiguous(memory_format=layout):
        return recorder.sizes.layouts.already_contiguous(x, layout)
    result = recorder.call(aten.clone.default, x, memory_format=layout)
    recorder.sizes.layouts.add_contiguous(x, result, layout)
    return result


@_rule("expand_as broadcast_to")
def _expand(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    shape = list(recorder.sizes.shape(named["other"])) if "other" in named else named["size"]
    return recorder.call(aten.expand.default, x, shape)


@_rule("broadcast_tensors")
def _broadcast(recorder: OperationSink, tensors: Sequence[Tensor], named: Kwargs) -> Any:
    aten.broadcast_tensors.default(tensors)  # For eager's errors.
    shape = broadcast(recorder.sizes.symbols, *map(recorder.sizes.shape, tensors))
    return [recorder.call(aten.expand.default, x, shape) for x in tensors]


@_rule("meshgrid meshgrid.indexing")
def _meshgrid(recorder: OperationSink, tensors: Sequence[Tensor], named: Kwargs) -> Any:
    aten.meshgrid.indexing(tensors, indexing=named.get("indexing", "ij"))  # For eager's errors.
    order = list(range(len(tensors)))
    if named.get("indexing") == "xy":
        order[:2] = order[1::-1]
    shape = [product(recorder.sizes.shape(tensors[i])) for i in order]
    lines = (
        recorder.call(aten.view.default, x, [n if i == dim else 1 for i, n in enumerate(shape)])
        for x, dim in zip(tensors, order, strict=True)
    )
    return [recorder.call(aten.expand.default, line, shape) for line in lines]


@_rule("narrow")
def _narrow(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    result = aten.narrow.default(x, named["dim"], *examples([named["start"], named["length"]]))
    symbols, shape, dim = recorder.sizes.symbols, list(recorder.sizes.shape(x)), named["dim"]
    start, length = named["start"], as_size(symbols, named["length"])
    if symbols.holds(operator.lt, start, 0):
        start = as_size(symbols, symbols.apply(operator.add, start, shape[dim]))
    end = symbols.apply(operator.add, start, length)
    symbols.holds(operator.le, end, shape[dim])
    shape[dim] = length
    recorder.memory.add_view(result, x, Derivation(aten.slice.Tensor, (dim, start, end), {}), shape)
    return result


@_rule("chunk unsafe_chunk")
def _chunk(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    count, dim = named["chunks"], named["dim"]
    aten.chunk.default(x, count, dim)  # For eager's errors.
    symbols, size = recorder.sizes.symbols, recorder.sizes.shape(x)[dim]
    if symbols.holds(operator.eq, size, 0):
        return recorder.call(aten.split_with_sizes.default, x, [0] * count, dim)
    each = symbols.apply(operator.floordiv, symbols.apply(operator.add, size, count - 1), count)
    return recorder.call(aten.split.Tensor, x, each, dim)


@_rule("split.sizes")
def _split(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    return recorder.call(aten.split_with_sizes.default, x, named["split_size"], named["dim"])


@_rule("tensor_split.indices tensor_split.sections")
def _split_at(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    symbols, dim, cuts = recorder.sizes.symbols, named["dim"], named.get("indices")
    count = symbols.fix(named["sections"]) if cuts is None else len(cuts) + 1
    aten.tensor_split.sections(x, count, dim)  # For eager's errors.
    if cuts is None:
        # The first parts each take one element of the remainder.
        apply, size = symbols.apply, recorder.sizes.shape(x)[dim]
        each, rest = apply(operator.floordiv, size, count), apply(operator.mod, size, count)
        cuts = [
            apply(operator.add, apply(operator.mul, each, i), apply(torch.sym_min, rest, i))
            for i in range(1, count)
        ]
    ends = itertools.pairwise([0, *cuts, None])
    return [recorder.call(aten.slice.Tensor, x, dim, start, end) for start, end in ends]


@_rule("argwhere")
def _argwhere(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    return recorder.call(aten.nonzero.default, x)


@_rule("nonzero_numpy where")
def _coordinates(recorder: OperationSink, x: Tensor, named: Kwargs) -> Any:
    if not x.dim():
        x = recorder.call(aten.unsqueeze.default, x, 0)
    return recorder.call(aten.unbind.int, recorder.call(aten.nonzero.default, x), 1)
