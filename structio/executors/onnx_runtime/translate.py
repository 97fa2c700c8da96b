"""Translate a program to an ONNX model, straight from its recorded shapes, with no new trace."""

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnxscript
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript import ir
from torch import fx

from structio.executors.onnx_runtime import operands
from structio.executors.onnx_runtime.form import MARK, SUSPECT, Form, Translation, cannot_run
from structio.executors.onnx_runtime.rules import RULES, int8, library, static
from structio.executors.onnx_runtime.values import (
    Call,
    Unsupported,
    Value,
    cast,
    constant,
    described,
    dtype_of,
    op,
    reshape,
    shape_of,
)
from structio.program import Program, TensorSpec, spec_of
from structio.torch_private.decompositions import Observer, decomposition_of
from structio.torch_private.onnx_export import onnx_input, onnx_recorder
from structio.torch_private.operators import Operator, named_arguments, schema_of

_IR_VERSION = 9
# ONNX Script keeps its evaluator in a global.
_lock = threading.Lock()


def translate(program: Program, form: Form) -> Translation:
    """Return a model with inputs `x0...`, outputs `y0...` and external weights `w0...`."""
    recorder = onnx_recorder(op)
    with _lock, onnxscript.evaluator.default_as(recorder), torch.device("cpu"), torch.no_grad():
        translator = _Translator(form)
        names = [f"w{i}" for i in range(program.weight_count)]
        names += [f"x{i}" for i in range(len(program.inputs))]
        placeholders = dict(zip([*program.weights, *program.inputs], names, strict=True))
        values: dict[fx.Node, Any] = {}
        for position, node in enumerate(program.operations):
            recorded = len(recorder.nodes)
            try:
                for source in node.all_input_nodes:
                    if source not in values:
                        values[source] = _placeholder(placeholders[source], spec_of(source))
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = translator.emit(node.target, args, kwargs, node.meta.get("spec"))
            except Exception as error:
                raise cannot_run(node, error) from error
            _mark(recorder.nodes[recorded:], MARK.format(position))
        results: list[Value] = []
        for number, node in enumerate(program.outputs):
            value, spec = values[node], spec_of(node)
            if (
                value in results
                or value.producer() is None
                or value.producer().op_type == "Constant"
            ):
                value = described(op.Identity(value), spec.dtype, spec.shape)
            results.append(_named(value, f"y{number}"))
        if translator.suspects:
            either = op.Identity(functools.reduce(op.Or, translator.suspects))
            results.append(_named(described(either, torch.bool, ()), SUSPECT))
    fed = [*program.inputs, *(program.weights[i] for i in form.live)]
    baked = [node for i, node in enumerate(program.weights) if i not in form.live]
    inputs, weights = ([values[n] for n in nodes if spec_of(n).numel] for nodes in (fed, baked))
    return _serialize(inputs, weights, results, recorder)


def _mark(nodes: Sequence[Any], mark: str) -> None:
    for number, node in enumerate(nodes):
        node.name = f"{mark}{number}"
        for position, value in enumerate(node.outputs):
            if value.name != "":  # That stands for an output that is left out.
                value.name = f"{node.name}_{position}"


def _named(value: Value, name: str) -> Value:
    value.name = name
    return value


def _placeholder(name: str, spec: TensorSpec) -> Value:
    if not spec.numel:
        return constant(torch.empty(spec.shape, dtype=spec.dtype))
    return described(onnx_input(op, name), spec.dtype, spec.shape)


def _serialize(
    inputs: list[Value], weights: list[Value], outputs: list[Value], recorder: Any
) -> Translation:
    for weight in weights:
        weight.const_value = ir.ExternalTensor(
            weight.name, 0, None, weight.dtype, shape=weight.shape, name=weight.name
        )
    functions = [
        ir.serde.deserialize_function(function.to_function_proto())
        for function in recorder.functions.values()
    ]
    imports = {function.domain: 1 for function in functions} | {"": op.version}
    graph = ir.Graph(
        inputs,
        outputs,
        nodes=recorder.nodes,
        initializers=weights,
        opset_imports=imports,
        name="stage",
    )
    model = ir.Model(graph, ir_version=_IR_VERSION, functions=functions)
    # Unused outputs go too: with its indices, a MaxPool is denied the fast kernel.
    RemoveUnusedNodesPass()(model)
    return Translation(
        tuple(graph.initializers), ir.serde.serialize_model(model).SerializeToString()
    )


class _Translator:
    def __init__(self, form: Form) -> None:
        self._form = form
        self._unsigned = int8.Unsigned()
        self._expanding: list[Operator] = []
        self.suspects: list[Value] = []

    def emit(self, target: Any, args: Sequence[Any], kwargs: Any, spec: Any) -> Any:
        """Record one operation. `spec` describes its result, or each of them."""
        if target is operator.getitem:
            return args[0][args[1]]
        if not isinstance(spec, TensorSpec):
            spec = list(spec)
        target, args = operands.as_aten(target, args)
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
        call = Call(first.shape, first.dtype, dtype, self._form, self.suspects.append)
        result = function(call, target, named)
        if isinstance(spec, TensorSpec):
            return _finish(result, spec, dtype)
        return [_finish(value, s, None) for value, s in zip(result, spec, strict=True)]

    def _decompose(self, target: Operator, args: Any, kwargs: Any, spec: Any) -> Any:
        """Run torch's definition of the operation on tensors without data, recording its steps."""
        values: dict[torch.Tensor, Value] = {}

        def stand_in(item: Any) -> Any:
            if isinstance(item, torch.device):
                return torch.device("meta")
            if not isinstance(item, ir.Value):
                return item
            tensor = torch.empty(shape_of(item), dtype=dtype_of(item), device="meta")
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
            made = self.emit(step, *fx.node.map_aggregate((args, kwargs), value_of), specs)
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
        if isinstance(spec, TensorSpec):
            return _finish(value_of(result), spec, None)
        return [_finish(value_of(t), s, None) for t, s in zip(result, spec, strict=True)]


def _rule_for(target: Operator) -> Any:
    name = operands.name_of(target)
    return RULES.get(f"{name}.{schema_of(target).overload_name or 'default'}") or RULES.get(name)


def _finish(value: Value, spec: TensorSpec | None, computed: torch.dtype | None) -> Value:
    """Give a result the dtype and the shape that eager's had."""
    if spec is None or value is None:
        return None
    if not spec.numel:
        return constant(torch.empty(spec.shape, dtype=spec.dtype))
    if value.shape is not None:
        # Some of torch's decompositions leave a dimension of size 1 too many.
        if [n for n in shape_of(value) if n != 1] != [n for n in spec.shape if n != 1]:
            raise Unsupported(f"its translation has the shape {shape_of(value)}, not {spec.shape}")
        value = reshape(value, spec.shape)
    if value.dtype is not None or not (computed is spec.dtype is torch.float32):
        value = cast(value, spec.dtype)
    return described(value, spec.dtype, spec.shape)
