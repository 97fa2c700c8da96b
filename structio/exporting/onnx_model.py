"""An ONNX model with the interface's names, in which a failed check is an error."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor
from torch import fx

from structio.errors import ArchiveError, DeviceError
from structio.executors.onnx_runtime import numbers, translate
from structio.executors.onnx_runtime.common import INT8_KERNELS, TranslationOptions
from structio.executors.onnx_runtime.conversions import with_conversions
from structio.executors.onnx_runtime.exact_pools import add_exact_pools
from structio.executors.onnx_runtime.graph import add_node, current_graph, recording
from structio.executors.onnx_runtime.numbers import Number
from structio.executors.onnx_runtime.values import Value, ints, op, scalar
from structio.executors.portable.checks import check_message, lower_checks, refuse_effects
from structio.executors.portable.torch_export import first_line, identifiers, plain
from structio.executors.staging.numbers import decomposed
from structio.exporting.interface import Interface
from structio.exporting.onnx_barriers import add_barriers
from structio.program import Program, origin_of, spec_of
from structio.program.checks import CHECK_THAT, RAISE_IF
from structio.program.graph import ancestors, evaluate
from structio.program.passes.editing import Editor, aten, operand_of
from structio.program.requirements import fixes_number, split_requirements
from structio.program.sizes import READ_NUMBER, READ_SIZE, varies

#: The last output of a model that has checks: a bool that is true if they all held.
CHECKS_PASSED = "checks_passed"


def standalone_model(interface: Interface) -> ir.Model:
    program, tensors = with_conversions(interface.program, interface.weights)
    program = lower_checks(decomposed(program, keep=INT8_KERNELS))
    refuse_effects(program, ".onnx")
    _split_complex_weights(program)
    # A file has no second session to retry a run in, so it is translated carefully.
    with recording(TranslationOptions(careful=True, standalone=True)):
        checked = _CheckedProgram()
        try:
            weights, inputs = translate.declare_placeholders(program)
            for value, tensor in zip(weights, tensors, strict=True):
                stored = torch.view_as_real(plain(tensor)) if tensor.is_complex() else plain(tensor)
                value.output.const_value = TorchTensor(stored)
            results = checked.emit(program, weights, inputs)
        except DeviceError as error:
            raise ArchiveError(
                f"{first_line(error)} Write that step with other operations, or save a .pt2 file."
            ) from error.__cause__
        outputs = dict(zip(interface.output_names, results, strict=True))
        taken = {*interface.input_names, *outputs}
        if checked.failures:
            outputs[identifiers([CHECKS_PASSED], taken)[0]] = _all_passed(checked.failures)
            taken.update(outputs)
        for value, name in zip(inputs, interface.input_names, strict=True):
            value.output.name = name
        for value, node in zip(weights, program.weights, strict=True):
            name = str(node.meta["name"])
            value.output.name = name = identifiers([name], taken)[0] if name in taken else name
            taken.add(name)
        names = _size_names(interface, inputs)
        model = translate.build_model(inputs, weights, outputs)
    add_exact_pools(model.graph)
    RemoveUnusedNodesPass()(model)
    add_barriers(model.graph)
    _declare_shapes(model.graph, [*inputs, *outputs.values()], names)
    # The names of the inputs and outputs take precedence over those of inner values.
    return NameFixPass()(model).model


def _split_complex_weights(program: Program) -> None:
    """Have a program take each complex weight as pairs of floats."""
    for weight in program.weights:
        spec, users = spec_of(weight), list(weight.users)
        if spec.dtype.is_complex and users:
            joined = Editor(min(users)).call(aten.view_as_complex.default, weight, like=spec)
            weight.replace_all_uses_with(joined, users.__contains__)
            weight.meta["spec"] = spec._replace(dtype=spec.dtype.to_real()).dense([*spec.shape, 2])


def _size_names(interface: Interface, inputs: Sequence[Value]) -> dict[Number, str]:
    """Name sizes as the interface does, and alike where an operation requires them to be equal."""
    given = interface.size_names()
    names = {
        number: given[size]
        for value, node in zip(inputs, interface.program.inputs, strict=True)
        for number, size in zip(value.shape, spec_of(node).shape, strict=True)
        if varies(size)
    }
    declared = [repr(size) for dims in interface.dims for size in dims.values() if size.name]
    preferred = [*declared, *names.values()]
    for requirement in current_graph().requirements:
        test: Any = requirement.producer()
        sides = [side.meta.get("number") for side in test.inputs if test.op_type == "Equal"]
        if sides and all(side in names for side in sides):
            kept, dropped = sorted(map(names.__getitem__, sides), key=preferred.index)
            names = {size: kept if name == dropped else name for size, name in names.items()}
    return names


def _declare_shapes(graph: ir.Graph, ends: Sequence[Value], names: dict[Number, str]) -> None:
    """Declare the shapes of the inputs and outputs, which are `ends`.

    Convolutions keep theirs too, since the runtime fuses a sum only with one of the same shape.
    """
    for inner in (value for node in graph if node.op_type != "Conv" for value in node.outputs):
        if not inner.is_graph_output():
            inner.shape = inner.type = None
    for value, end in zip([*graph.inputs, *graph.outputs], ends, strict=True):
        value.shape = ir.Shape(
            names.setdefault(size, f"{value.name}_{dim}") if isinstance(size, Number) else size
            for dim, size in enumerate(end.shape)
        )


class _CheckedProgram:
    """Adds a program to the present graph, and gathers the conditions on which it must fail."""

    def __init__(self) -> None:
        #: The message for each bool that is true if a check fails.
        self.failures: dict[ir.Value, str] = {}

    def emit(self, program: Program, weights: list[Value], inputs: list[Value]) -> list[Value]:
        checks, _, rest = split_requirements(program)
        values = dict(zip(program.inputs, inputs, strict=True))
        evaluate(sorted(ancestors(checks, known=values)), values, self._emit_input_check)
        # Past the checks, a size that they hold to one value is that value.
        for test in map(operand_of, filter(fixes_number, checks)):
            if operand_of(test).target is READ_SIZE:
                current_graph().sizes[operand_of(test).meta["spec"].name] = test.args[1]
        shapes = ([*map(numbers.resolve, spec_of(node).shape)] for node in program.inputs)
        inputs = list(map(Value.with_shape, inputs, shapes))
        results: list[Value] = rest.interpret([*weights, *inputs], self._emit_node)
        if current_graph().requirements:
            message = "An operation of the model does not take these sizes."
            self.failures[translate.fails_a_requirement().output] = message
        return results

    def _emit_node(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is RAISE_IF:
            self.failures.setdefault(args[0].output, args[2])
        elif node.target is not CHECK_THAT:
            result = translate.emit_node(node, args, kwargs)
            while current_graph().refusals:
                flag, values = current_graph().refusals.popitem()
                message = f"The file's {node.target} at {origin_of(node)} does not take {values}."
                self.failures.setdefault(flag, message)
            tied = result.output.meta.get("tied") if isinstance(result, Value) else None
            if tied and any(user.target is not READ_SIZE for user in node.users):
                self.failures[tied.output] = (
                    f"Equal values are sorted at {origin_of(node)}, and torch may give other "
                    "indices for them. Use sort(stable=True), and a slice in place of topk."
                )
            return result
        elif args[0] is not True:
            self.failures.setdefault((~scalar(args[0], torch.bool)).output, check_message(node))
        return None

    def _emit_input_check(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Compute from the sizes that the inputs really have.

        The translator takes two sizes of one name to be equal, and would find nothing to test.
        """
        if node.target is READ_SIZE:
            return args[0].read_size(args[1] % args[0].rank)
        if node.target in (READ_NUMBER, CHECK_THAT):
            return self._emit_node(node, args, kwargs)
        function: Any = node.target
        return numbers.compute(function, *args)


def _all_passed(failures: Mapping[ir.Value, str]) -> Value:
    """Return a scalar that says whether none of `failures` is true, and try to fail the run if so.

    ONNX has no assertion. So a true condition has one element reshaped into two, in a node whose
    name is the message. ONNX Runtime refuses that. OpenVINO goes on, and gives the scalar.
    """
    one, passed = ints([1]), []
    for number, (flag, message) in enumerate(failures.items(), 1):
        fails = Value(flag, torch.bool)
        attempt = add_node("Reshape", one.output, (one + fails.to(torch.int64)).output)
        current_graph().nodes[-1].name = f"check {number}: {message}"
        passed.append(~fails & (op.ReduceMax(Value(attempt, torch.int64), keepdims=0) > 0))
    return functools.reduce(operator.and_, passed).reshape([])
