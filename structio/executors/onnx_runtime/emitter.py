"""Choose how to translate each operation, and give its result eager's dtype and shape."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from onnxscript import ir
from torch import fx

from structio.executors.onnx_runtime import operands
from structio.executors.onnx_runtime.form import Recipe
from structio.executors.onnx_runtime.rules import RULES, int8, library, static
from structio.executors.onnx_runtime.rules.layout import expand
from structio.executors.onnx_runtime.symbols import Symbols, best_of
from structio.executors.onnx_runtime.values import (
    Site,
    Unsupported,
    Value,
    broadcast,
    cast,
    constant,
    described,
    dtype_of,
    is_fixed,
    names,
    reshape,
    shape_of,
    unsqueeze,
)
from structio.program import TensorSpec
from structio.program.sizes import ARITHMETIC, READ_NUMBER, READ_SIZE
from structio.torch_private.decompositions import Observer, decomposition_of
from structio.torch_private.operators import Operator, named_arguments, schema_of

_NUMBERS = {READ_SIZE, READ_NUMBER, *ARITHMETIC.values()}
#: Steps of a pointwise definition, besides pointwise ones, that hold no size.
_SIZELESS = names("_to_copy prims::convert_element_type zeros_like ones_like full_like")


class Emitter:
    """Records operations in the present graph."""

    def __init__(self, form: Recipe) -> None:
        self._form = form
        self._unsigned = int8.Unsigned()
        self._expanding: list[Operator] = []
        self.symbols = Symbols()
        self.suspects: list[Value] = []

    def emit(self, target: Any, args: Sequence[Any], kwargs: Any, spec: Any) -> Any:
        """Record one operation. `spec` describes its result, or each of them."""
        if target is operator.getitem:
            return args[0][args[1]]
        if target in _NUMBERS:
            return self.symbols.compute(target, args, spec)
        target, args = operands.as_aten(target, args)
        single = isinstance(spec, TensorSpec)
        specs = [spec] if single else spec
        known = [s and s._replace(shape=self.symbols.resolve(s.shape)) for s in specs]
        if single and None in known[0].shape and operands.is_elementwise(target):
            shapes = map(shape_of, operands.tensors_in((args, kwargs)))
            known = [spec._replace(shape=tuple(map(best_of, known[0].shape, broadcast(*shapes))))]
        result = self._first_way(target, args, kwargs, known[0] if single else known)
        for value, each in zip([result] if single else result, specs, strict=True):
            if value is not None:
                self.symbols.learn(each.shape, shape_of(value))
        return result

    def _first_way(self, target: Operator, args: Any, kwargs: Any, spec: Any) -> Any:
        reason = Unsupported("it has no translation")
        for way in self._ways(target):
            try:
                return way(target, args, kwargs, spec)
            except Unsupported as error:
                reason = error if error.args else reason
        raise reason

    def _ways(self, target: Operator) -> Iterator[Callable[..., Any]]:
        name = operands.name_of(target)
        if target in int8.KERNELS:
            yield functools.partial(self._unsigned.kernel, self._form)
        yield static.fold
        if name in operands.ANY_DTYPE:
            yield functools.partial(self._unsigned.move, self._apply_rule)
        if _rule_for(target):
            yield self._apply_rule
        if library.covers(target):
            yield functools.partial(self._apply, library.call)
        if name in static.MOVES:
            yield static.gather
        if decomposition_of(target) and target not in self._expanding:
            yield self._decompose

    def _apply_rule(self, target: Operator, args: Any, kwargs: Any, spec: Any) -> Any:
        chosen = _rule_for(target)
        return self._apply(
            lambda call, _, named: chosen(call, *named.values()), target, args, kwargs, spec
        )

    def _apply(
        self, function: Callable[..., Any], target: Operator, args: Any, kwargs: Any, spec: Any
    ) -> Any:
        first = spec if isinstance(spec, TensorSpec) else spec[0]
        named = named_arguments(target, args, kwargs)
        dtype, named = operands.prepare(target, named, first.dtype, self._form)
        call = Site(first.shape, first.dtype, dtype, self._form, self.suspects.append, first.stride)
        result = function(call, target, named)
        if isinstance(spec, TensorSpec):
            return _finish(result, spec, dtype)
        return [_finish(value, s, None) for value, s in zip(result, spec, strict=True)]

    def _decompose(self, target: Operator, args: Any, kwargs: Any, spec: Any) -> Any:
        """Run torch's definition of the operation on tensors without data, recording its steps.

        The steps hold the sizes that they were run at. A pointwise definition is the same at all
        sizes, so where those vary it runs on single elements.
        """
        values: dict[torch.Tensor, Value] = {}
        sizeless = not static.all_fixed(args, kwargs, spec)
        if sizeless and (
            operands.numbers_in((args, kwargs)) or not operands.is_elementwise(target)
        ):
            raise Unsupported("it has no translation for sizes that vary")

        def stand_in(item: Any) -> Any:
            if isinstance(item, torch.device):
                return torch.device("meta")
            if not isinstance(item, ir.Value):
                return item
            shape = [1] * len(item.shape or ()) if sizeless else shape_of(item)
            tensor = torch.empty(shape, dtype=dtype_of(item), device="meta")
            values[tensor] = item
            return tensor

        def value_of(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            if item not in values and item.is_meta:
                raise Unsupported("its definition hides a constant")
            return values[item] if item in values else constant(item)

        def record(step: Operator, args: Any, kwargs: Any) -> Any:
            if schema_of(step).is_mutable:
                raise Unsupported(f"its definition writes in place, with {step}")
            result = step(*args, **kwargs)
            tensors = [result] if isinstance(result, torch.Tensor) else result
            specs = [*map(TensorSpec.of, tensors)] if tensors is result else TensorSpec.of(result)
            emit = self._emit_sizeless if sizeless else self.emit
            made = emit(step, *fx.node.map_aggregate((args, kwargs), value_of), specs)
            values.update(zip(tensors, made if tensors is result else [made], strict=True))
            return result

        definition: Any = decomposition_of(target)
        args, kwargs = fx.node.map_aggregate((args, kwargs), stand_in)
        self._expanding.append(target)
        try:
            with Observer(record):
                result = definition(*args, **kwargs)
        finally:
            self._expanding.pop()
        if result is NotImplemented:
            raise Unsupported
        if not isinstance(spec, TensorSpec):
            return [_finish(value_of(t), s, None) for t, s in zip(result, spec, strict=True)]
        value = value_of(result)
        return _finish(expand(value, spec.shape) if sizeless else value, spec, None)

    def _emit_sizeless(self, step: Operator, args: Any, kwargs: Any, spec: Any) -> Value:
        """Record a step that was run on single elements, for operands of any size."""
        step, args = operands.as_aten(step, args)
        name = operands.name_of(step)
        if name in ("expand", "prims::broadcast_in_dim"):
            value = args[0]
            while len(shape_of(value)) < len(spec.shape):
                value = unsqueeze(value, 0)
            return value
        if not operands.tensors_in((args, kwargs)):
            return self.emit(step, args, kwargs, spec)
        if not isinstance(spec, TensorSpec) or not (
            name in _SIZELESS or operands.is_elementwise(step)
        ):
            raise Unsupported(f"its definition holds a size, in {step}")
        unknown: Any = (None,) * len(spec.shape)
        return self.emit(step, args, kwargs, spec._replace(shape=unknown))


def _rule_for(target: Operator) -> Any:
    name = operands.name_of(target)
    return RULES.get(f"{name}.{schema_of(target).overload_name or 'default'}") or RULES.get(name)


def _finish(value: Value, spec: TensorSpec | None, computed: torch.dtype | None) -> Value:
    """Give a result the dtype and the shape that eager's had."""
    if spec is None or value is None:
        return None
    shape = spec.shape
    if is_fixed(shape) and not spec.numel:
        return constant(torch.empty(shape, dtype=spec.dtype))
    if value.shape is not None:
        found = shape_of(value)
        if is_fixed([*found, *shape]):
            # Some of torch's decompositions leave a dimension of size 1 too many.
            agrees = [n for n in found if n != 1] == [n for n in shape if n != 1]
            value = reshape(value, shape) if agrees else value
        elif agrees := len(found) == len(shape):
            shape = tuple(map(best_of, shape, found))
        if not agrees:
            raise Unsupported(f"its translation has the shape {found}, not {shape}")
    if value.dtype is not None or not (computed is spec.dtype is torch.float32):
        value = cast(value, spec.dtype)
    return described(value, spec.dtype, shape)
