"""Translate a program to an ONNX model, with no new trace. Sizes that vary become named axes."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import fx

from structio.errors import DeviceError
from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.common import (
    INVALID,
    MARK,
    RETRY,
    Translation,
    TranslationOptions,
    cannot_run,
)
from structio.executors.onnx_runtime.complex_numbers import Complex
from structio.executors.onnx_runtime.emitter import emit
from structio.executors.onnx_runtime.graph import Unsupported, current_graph, recording
from structio.executors.onnx_runtime.values import Value, empty, op
from structio.program import Program, spec_of
from structio.program.passes.rounding import needed_rounded
from structio.program.sizes import READ_SIZE
from structio.program.stages import single_operations

_IR_VERSION = 9


def translate(program: Program, options: TranslationOptions) -> Translation:
    """Return a model with inputs `x0...`, outputs `y0...` and external weights `w0...`.

    The flags `RETRY` and `INVALID` follow the outputs, if the model needs them.
    """
    position = {node: number for number, node in enumerate(program.operations)}

    def emit_and_mark(node: fx.Node, args: Any, kwargs: Any) -> Any:
        before = len(graph.nodes)
        result = emit_node(node, args, kwargs)
        _mark(graph.nodes[before:], MARK.format(position[node]))
        return result

    with recording(options) as graph:
        weights, inputs = declare_placeholders(program)
        results = program.interpret([*weights, *inputs], emit_and_mark)
        outputs = {f"y{number}": value for number, value in enumerate(results)}
        for rows in graph.finite.values():
            total = op.ReduceSum(op.Concat(*rows, axis=-1), keepdims=0)
            graph.retries.append(op.IsNaN(total - total).output)
        if graph.retries:
            flags = (Value(flag, torch.bool, ()) for flag in dict.fromkeys(graph.retries))
            outputs[RETRY] = functools.reduce(operator.or_, flags).with_shape(())
        if graph.requirements:
            outputs[INVALID] = fails_a_requirement()
        inputs += (weights[i] for i in options.live)
        stored = [weight for i, weight in enumerate(weights) if i not in options.live]
        model = build_model(inputs, stored, outputs)
    for name, weight in model.graph.initializers.items():
        # Each is in a file of its own name, for which the session is given the weight's memory.
        place: Any = {"dtype": weight.dtype, "shape": weight.shape, "name": name}
        weight.const_value = ir.ExternalTensor(name, offset=0, length=None, **place)
    return Translation(tuple(model.graph.initializers), ir.to_proto(model).SerializeToString())


def untranslatable(program: Program, asked: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Return those of the `asked` operations that have no translation, each taken alone."""
    # Layers repeat, so each distinct operation is tried once.
    verdicts: dict[str, bool] = {}
    found = set()
    for node, alone in single_operations(program, asked):
        if alone.fingerprint not in verdicts:
            verdicts[alone.fingerprint] = _translates(alone, careful=False)
        if not verdicts[alone.fingerprint]:
            found.add(node)
    return found


def _translates(program: Program, careful: bool) -> bool:
    try:
        with recording(TranslationOptions(careful=careful)) as graph:
            weights, inputs = declare_placeholders(program)
            program.interpret([*weights, *inputs], emit_node)
    except DeviceError:
        return False
    return not (graph.retries or graph.finite) or _translates(program, careful=True)


def declare_placeholders(program: Program) -> tuple[list[Value], list[Value]]:
    """Return a value of the present graph for each weight, and for each input."""
    current_graph().sizes |= current_graph().options.sizes
    current_graph().stay_rounded.update(needed_rounded(program, through_casts=True))
    weights = [_placeholder(node, f"w{i}") for i, node in enumerate(program.weights)]
    # A weight with no elements has no memory to lend to the session.
    weights = [empty(w.shape, w.dtype) if 0 in w.shape else w for w in weights]
    return weights, [_placeholder(node, f"x{i}") for i, node in enumerate(program.inputs)]


def _placeholder(node: fx.Node, name: str) -> Value:
    spec = spec_of(node)
    value = Value(ir.Value(name=name), spec.dtype)
    for axis, size in enumerate(spec.shape):
        if numbers.resolve(size) is None:
            numbers.learn([size], [value.read_size(axis)])
    try:
        return value.with_shape([*map(numbers.resolve, spec.shape)])
    except Unsupported as error:
        raise cannot_run(next(iter(node.users), node), error) from error


def emit_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Add one of a program's operations to the present graph."""
    only_sized = all(user.target is READ_SIZE for user in node.users)
    # The tracer checks that a size of each unused result is not negative, to keep its operation.
    is_token = all(user.target is operator.ge and user.args[1] == 0 for user in node.users)
    if node.target is READ_SIZE and args[0] is None and is_token:
        return 0
    try:
        result = emit(node.target, args, kwargs, node.meta.get("spec"))
        if result is None and not only_sized:
            raise Unsupported("it leaves this result out")
        if isinstance(result, Complex) and any(user.op == "output" for user in node.users):
            raise Unsupported("it gives no complex results")
    except Exception as error:
        raise cannot_run(node, error) from error
    if isinstance(result, Value) and node in current_graph().stay_rounded:
        result.output.meta.pop("unrounded", None)
    if node.users and only_sized and result is not None:
        # Only its sizes are used, and they may be known without it. It is computed all the same,
        # so that the run fails where eager's would. The runtime's `Size` takes no 16-bit floats.
        counted = result.to(torch.float32) if result.dtype.itemsize == 2 else result
        numbers.require(op.Size(counted).item() >= 0)
    return result


def fails_a_requirement() -> Value:
    """Return a scalar that is true if any of the present graph's requirements does not hold."""
    flags = (Value(flag, torch.bool) for flag in dict.fromkeys(current_graph().requirements))
    together = op.Concat(*flags, axis=0).to(torch.int32)
    return (~op.ReduceMin(together, keepdims=0).to(torch.bool)).with_shape(())


def build_model(
    inputs: Sequence[Value], weights: Sequence[Value], outputs: Mapping[str, Value]
) -> ir.Model:
    """Make a model of the nodes that `outputs` need. Its initializers have no data yet."""
    named: list[ir.Value] = []
    for name, value in outputs.items():
        # Each output needs a node of its own, which does not just hold a constant.
        while value.output in named or value.operator in (None, "Constant"):
            value = op.Identity(value).with_shape(value.shape)
        value.output.name = name
        named.append(value.output)
    nodes = current_graph().nodes
    graph = ir.Graph(
        [value.output for value in inputs if value.operator is None],
        named,
        nodes=nodes,
        initializers=[value.output for value in weights if value.operator is None],
        opset_imports={node.domain: 1 for node in nodes} | {"": current_graph().opset},
        name="model",
    )
    follow_opset(graph)
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="structio")
    return RemoveUnusedNodesPass()(model).model


def follow_opset(graph: ir.Graph) -> None:
    """Rules write opset 18. Of their operators, only `GridSample` is spelled otherwise from 20."""
    for node in graph.all_nodes() if graph.opset_imports[""] >= 20 else ():
        if node.op_type == "GridSample":
            mode = node.attributes.get_string("mode", "bilinear")
            node.attributes["mode"] = ir.AttrString("mode", mode.removeprefix("bi"))


def _mark(nodes: Sequence[ir.Node], mark: str) -> None:
    for number, node in enumerate(nodes):
        node.name = f"{mark}{number}"
        for position, value in enumerate(node.outputs):
            if value.name != "":  # That stands for an output that is left out.
                value.name = f"{node.name}_{position}"
