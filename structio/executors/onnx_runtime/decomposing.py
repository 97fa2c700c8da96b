"""Translate an operation through torch's decomposition of it into simpler ones.

The decomposition runs on tensors without data, and its steps are then translated one by one. A
size that varies is given to it as a symbol with no value, so the steps hold for every size. If it
needs the value, the operation has no translation.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from structio.executors.onnx_runtime import numbers, operands
from structio.executors.onnx_runtime.graph import Unsupported, current_graph
from structio.executors.onnx_runtime.numbers import Number
from structio.executors.onnx_runtime.rules.layout import expand
from structio.executors.onnx_runtime.values import Value, constant
from structio.program import TensorSpec
from structio.torch_private.decompositions import Interceptor, decomposition_of
from structio.torch_private.onnx_export import SYMBOLIC, SymbolicShapes
from structio.torch_private.operators import Operator, schema_of
from structio.torch_private.tensors import storage_id

#: At some sizes, the decompositions of resizing and of ranges round positions otherwise than eager.
_FIXED_SIZES_ONLY = re.compile("upsample|linspace|logspace")
#: These are not elementwise, but first broadcast their operands.
_BROADCASTING = frozenset("cosine_similarity pairwise_distance dist linalg_vecdot".split())
#: The kernels of these losses skip a margin that is NaN, which their decompositions would keep.
_SKIPPING_NAN = frozenset({"multi_margin_loss", "multilabel_margin_loss_forward"})


def decompose(
    emit: Callable[..., Any], target: Operator, args: Any, kwargs: Any, specs: Sequence[TensorSpec]
) -> Any:
    """`emit(step, args, kwargs, spec)` translates one step."""
    name, standalone = operands.name_of(target), current_graph().options.standalone
    definition: Any = decomposition_of(target)
    if name in _SKIPPING_NAN:
        emit = functools.partial(_clamp_with_fmax, emit)
    if operands.all_fixed(args, kwargs, specs):
        return _Decomposition(None).translate(emit, definition, args, kwargs)
    refusal = Unsupported("it has no translation for sizes that vary")
    # The decomposition of `cumprod` makes a square matrix, so torch's kernel is better.
    if _FIXED_SIZES_ONLY.search(name) or (name == "cumprod" and not standalone):
        raise refusal
    if operands.is_elementwise(target) or name in _BROADCASTING:
        args, kwargs = _broadcast(args, kwargs)
    # Many decompositions ask whether a tensor is empty. The second try requires that none is.
    tries = [(definition, 0, False), (definition, 1, False)]
    if standalone:
        # A file cannot leave the operation to torch. So it may also require sizes to be equal, and
        # tries the definition that eager runs.
        tries += [(definition, 1, True), (target.decompose, 1, True)]
    for definition, least_size, guess in tries:
        try:
            symbolic = _Decomposition(SymbolicShapes(numbers.compute, guess), least_size)
            return symbolic.translate(emit, definition, args, kwargs)
        except Exception as error:
            # torch raises errors of many types for a size that it needs to know.
            refusal.__cause__ = error
    raise refusal


def _clamp_with_fmax(emit: Callable[..., Any], step: Operator, *rest: Any) -> Any:
    return emit(
        torch.ops.aten.fmax.default if step is torch.ops.aten.clamp_min.default else step, *rest
    )


def _broadcast(args: Any, kwargs: Any) -> Any:
    """Expand each size that may or may not be 1, since a decomposition cannot tell which it is."""
    shape = numbers.broadcast(*(x.shape for x in operands.tensors_in((args, kwargs))))

    def expanded(item: Any) -> Any:
        if not isinstance(item, Value):
            return item
        sizes = [1 if n == 1 else shape[axis] for axis, n in enumerate(item.shape, -item.rank)]
        return expand(item, sizes).to(item.dtype)

    return fx.node.map_aggregate((args, kwargs), expanded)


class _Decomposition:
    def __init__(self, symbols: SymbolicShapes | None, least_size: int = 0) -> None:
        self._symbols: Any = symbols
        self._least_size = least_size
        self._values: dict[torch.Tensor, Value] = {}
        self._steps: list[tuple[Operator, Any, Any]] = []

    def translate(self, emit: Callable[..., Any], definition: Any, args: Any, kwargs: Any) -> Any:
        with self._symbols.fake_tensors() if self._symbols else contextlib.nullcontext():
            args, kwargs = fx.node.map_aggregate((args, kwargs), self._to_torch)
            while True:
                try:
                    with Interceptor(self._record):
                        result = definition(*args, **kwargs)
                    break
                except RuntimeError as error:
                    if not (self._symbols and self._symbols.assume_equal(error)):
                        raise
                    self._steps.clear()
        if result is NotImplemented:
            raise Unsupported
        for step, arguments, made in self._steps:
            arguments = fx.node.map_aggregate(arguments, self._to_onnx)
            single = isinstance(made, torch.Tensor)
            tensors = [made] if single else made
            specs = [self._spec(tensor) for tensor in tensors]
            values = emit(step, *arguments, specs[0] if single else specs)
            self._values.update(zip(tensors, [values] if single else values, strict=True))
        for condition in self._symbols.conditions() if self._symbols else ():
            numbers.require(condition)
        return fx.node.map_aggregate(result, self._to_onnx)

    def _record(self, step: Operator, args: Any, kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        if schema_of(step).is_mutable:
            step = self._out_of_place(step, args[0])
        if isinstance(result, torch.Tensor | list | tuple):
            self._steps.append((step, (args, kwargs), result))
        elif step.namespace != "prim":  # Those only ask for a tensor's device or layout.
            raise Unsupported(f"its definition reads a value, with {step}")
        return result

    def _out_of_place(self, step: Operator, written: torch.Tensor) -> Operator:
        """Return the operation that gives what `step` writes, if no other tensor sees the write."""
        made = (x for _, _, result in self._steps for x in operands.leaves(result))
        others: list[Any] = [*self._values, *(x for x in made if x is not written)]
        family = getattr(torch.ops.aten, operands.name_of(step).removesuffix("_"), None)
        found = getattr(family, schema_of(step).overload_name or "default", step)
        shared = not written.is_meta or storage_id(written) in map(storage_id, others)
        if shared or schema_of(found).is_mutable or not operands.is_elementwise(found):
            raise Unsupported(f"its definition writes in place, with {step}")
        return found

    def _spec(self, tensor: torch.Tensor) -> TensorSpec:
        # Rules ask only which strides are 1.
        strides = tuple(0 if isinstance(n, SYMBOLIC) else n for n in tensor.stride())
        shape = tuple(map(self._to_onnx, tensor.shape))
        return TensorSpec(tensor.dtype, shape, strides, tensor.device)

    def _to_torch(self, item: Any) -> Any:
        if isinstance(item, Number):
            return self._symbols.symbol(item, item.kind, item.least)
        if isinstance(item, Value):
            shape = [
                self._symbols.symbol(n, int, max(n.least, self._least_size))
                if isinstance(n, Number)
                else n
                for n in item.shape
            ]
            tensor = torch.empty(shape, dtype=item.dtype, device="meta")
            self._values[tensor] = item
            return tensor
        return torch.device("meta") if isinstance(item, torch.device) else item

    def _to_onnx(self, item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return self._symbols.evaluate(item)
        if not isinstance(item, torch.Tensor):
            return item
        if item not in self._values and item.is_meta:
            raise Unsupported("its definition hides a constant")
        if item in self._values and "tied" in self._values[item].output.meta:
            raise Unsupported("its definition uses the indices of a sort that is not stable")
        return self._values[item] if item in self._values else constant(item)
