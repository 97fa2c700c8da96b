"""Choose how to translate each operation, and give its result eager's dtype and shape."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from structio.executors.onnx_runtime import complex_numbers, library, numbers, operands
from structio.executors.onnx_runtime.decomposing import decompose
from structio.executors.onnx_runtime.folding import fold
from structio.executors.onnx_runtime.graph import Unsupported, current_graph
from structio.executors.onnx_runtime.numbers import Numeric, is_fixed
from structio.executors.onnx_runtime.rules import int8
from structio.executors.onnx_runtime.rules.table import RULES, OpCall
from structio.executors.onnx_runtime.values import Value, empty, rounded
from structio.program import Size, TensorSpec
from structio.program.sizes import NUMBER_TARGETS, READ_NUMBER, READ_SIZE
from structio.torch_private.decompositions import decomposition_of
from structio.torch_private.operators import Operator, named_arguments, schema_of


def emit(target: Any, args: Any, kwargs: Any, spec: Any, within: Sequence[Operator] = ()) -> Any:
    """Add one operation to the present graph. `spec` describes its result, or each of them.

    `within` lists the operations in whose decompositions this one is a step.
    """
    if target is operator.getitem:
        return args[0][args[1]]
    if target in NUMBER_TARGETS:
        return _number(target, args, spec)
    target, args = operands.as_aten(target, args)
    single = isinstance(spec, TensorSpec)
    if single and spec.dtype is torch.int8 and _moves_activations(target, args, kwargs):
        args, kwargs = fx.node.map_aggregate((args, kwargs), int8.unsigned)
        return int8.signed(emit(target, args, kwargs, spec._replace(dtype=torch.uint8), within))
    if single and _takes_unrounded(target, args, spec.dtype):
        # Attention's mask comes fourth, and is left, since rounding may make its values infinite.
        args = *fx.node.map_aggregate(args[:3], _unrounded), *args[3:]
        if spec.dtype is torch.bfloat16:
            return rounded(emit(target, args, kwargs, spec._replace(dtype=torch.float32), within))
    specs = [spec] if single else spec
    known = [s and s._replace(shape=tuple(map(numbers.resolve, s.shape))) for s in specs]
    reasons: list[Unsupported] = []
    for way in _ways(target, within, complex_numbers.involved(target, args, kwargs, specs)):
        try:
            made = way(target, args, kwargs, known)
            made = [made] if isinstance(made, Value) else made
            results = [_finish(value, each) for value, each in zip(made, known, strict=True)]
        except Unsupported as error:
            reasons += [error] if error.args else []
            continue
        for value, each in zip(results, specs, strict=True):
            if value is not None:
                numbers.learn(each.shape, value.shape)
        return results[0] if single else results
    raise reasons[0] if reasons else Unsupported("it has no translation")


def _number(target: Any, args: Any, example: object) -> Numeric:
    """Translate an operation that gives a Python number. `example` is that node's spec."""
    if target is READ_SIZE:
        number = args[0].shape[args[1]]
    elif target is READ_NUMBER:
        number = args[0].item()
    else:
        number = numbers.compute(target, *args)
    # If the program has a name for this size, its one number is used, and this one is dropped.
    numbers.learn([example], [number])
    return numbers.resolve(example) if isinstance(example, Size) else number


def _moves_activations(target: Operator, args: Any, kwargs: Any) -> bool:
    """Whether an operation only rearranges int8 tensors that were computed in uint8."""
    moves = operands.name_of(target) in operands.ANY_DTYPE
    return moves and all(map(int8.is_activation, operands.tensors_in((args, kwargs))))


def _unrounded(item: Any) -> Any:
    wide = item.output.meta.get("unrounded") if isinstance(item, Value) else None
    return item if wide is None else wide.with_shape(item.shape)


def _takes_unrounded(target: Operator, args: Any, dtype: torch.dtype) -> bool:
    """Whether an operation may read bfloat16 values in float32, as they were computed.

    That spares two casts. It would not do for float16, where rounding can overflow.
    """
    name = operands.name_of(target)
    if dtype is not torch.bfloat16 or current_graph().options.careful:
        return dtype is torch.float32 and name in operands.SCALING
    computed = all("unrounded" in x.output.meta for x in operands.tensors_in(args))
    return name in operands.SMOOTH or (name in operands.ANY_DTYPE and computed)


def _ways(
    target: Operator, within: Sequence[Operator], is_complex: bool
) -> Iterator[Callable[..., Any]]:
    """Yield the ways to translate an operation, the best first."""
    name = operands.name_of(target)
    overload = schema_of(target).overload_name or "default"
    if is_complex:
        yield functools.partial(complex_numbers.translate_call, emit)
    else:
        yield fold
        if own := RULES.get(f"{name}.{overload}", RULES.get(name)):
            yield functools.partial(_apply, own)
        if name in library.VERIFIED:
            yield functools.partial(
                _apply, lambda call, *rest: library.translate_call(target, call.dtype, *rest)
            )
    if decomposition_of(target) and target not in within:
        yield functools.partial(decompose, functools.partial(emit, within=(*within, target)))


def _apply(
    rule: Callable[..., Any], target: Operator, args: Any, kwargs: Any, specs: Sequence[TensorSpec]
) -> Any:
    first = specs[0]
    dtype, named = operands.prepare(target, named_arguments(target, args, kwargs), first.dtype)
    return rule(OpCall(first.shape, first.dtype, dtype, first.stride), *named.values())


def _finish(value: Value | None, spec: TensorSpec | None) -> Value | None:
    """Give a result the dtype and the shape that eager's had."""
    if spec is None or value is None:
        return None
    shape, found = spec.shape, value.known_shape
    if is_fixed(shape) and not spec.numel:
        return empty(shape, spec.dtype)
    if found is not None:
        if is_fixed([*found, *shape]):
            # Some of torch's decompositions leave a dimension of size 1 too many.
            agrees = [n for n in found if n != 1] == [n for n in shape if n != 1]
            value = value.reshape(shape) if agrees else value
        elif agrees := len(found) == len(shape):
            shape = tuple(map(numbers.best_of, shape, found))
        if not agrees:
            raise Unsupported(f"its translation has the shape {found}, not {shape}")
    return value.to(spec.dtype).with_shape(shape)
