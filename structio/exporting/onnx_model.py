"""An ONNX model with the interface's names, in which a failed check is an error."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, fx

from structio.errors import ArchiveError, DeviceError
from structio.executors.onnx_runtime.form import (
    ELEMENT_TYPES,
    INT8_KERNELS,
    INVALID,
    standalone_recipe,
)
from structio.executors.onnx_runtime.translate import translate
from structio.executors.portable import Alarmed, identifiers, with_alarms
from structio.executors.portable.alarms import add_outputs, check_message
from structio.executors.portable.torch_export import first_line
from structio.executors.staging.numbers import decomposed
from structio.executors.staging.split import number_spec
from structio.exporting.interface import Interface
from structio.exporting.refusals import refuse_effects
from structio.program import TensorSpec, spec_of
from structio.program.passes.editing import Editor
from structio.program.requirements import CHECK_THAT, split_requirements
from structio.program.sizes import Size, varies

aten = torch.ops.aten


def standalone_model(interface: Interface) -> tuple[Any, list[Tensor]]:
    """Return the model, whose initializers have no data yet, and the tensor for each."""
    alarmed = with_alarms(decomposed(interface.program, keep=INT8_KERNELS))
    refuse_effects(alarmed.program, ".onnx")
    program, messages = _with_size_alarms(alarmed)
    try:
        model = onnx.load_from_string(
            translate(program, standalone_recipe(interface.weights)).model
        )
    except DeviceError as error:
        raise ArchiveError(
            f"{first_line(error)} Write that step with other operations, or save a .pt2 file."
        ) from error.__cause__
    graph, count = model.graph, len(interface.output_names)
    weights = [int(initializer.name[1:]) for initializer in graph.initializer]
    alarms = {f"y{count + i}": message for i, message in enumerate(messages)}
    if any(output.name == INVALID for output in graph.output):
        alarms[INVALID] = "An operation of the model does not take these sizes."
    gate = _Gate(graph, alarms) if alarms else None
    for i, node in enumerate(interface.program.outputs):
        _pass_on(graph, f"y{i}", f"result{i}", spec_of(node), gate)

    public = [*interface.input_names, *interface.output_names]
    names = {f"result{i}": name for i, name in enumerate(interface.output_names)}
    # The inputs after the interface's own are their twins.
    cycle = zip(range(len(program.inputs)), itertools.cycle(interface.input_names))
    names |= {f"x{i}": name for i, name in cycle}
    for index in weights:
        name = str(program.weights[index].meta["name"])
        taken = {*names.values()}
        names[f"w{index}"] = identifiers([name], taken)[0] if name in taken else name
    _rename(graph, names)
    nodes = [*interface.program.inputs, *interface.program.outputs]
    describe = functools.partial(_value_info, interface.size_names())
    ends = list(map(describe, public, map(spec_of, nodes)))
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(ends[: len(interface.input_names)])
    graph.output.extend(ends[len(interface.input_names) :])
    graph.name, model.producer_name = "model", "structio"
    return model, [interface.weights[index] for index in weights]


def _with_size_alarms(alarmed: Alarmed) -> Alarmed:
    """Turn the checks of sizes into alarms too.

    The translator takes a check's outcome for granted, and would find nothing left to test. So the
    checks on the inputs read twins of those, of whose sizes it knows nothing.
    """
    checks, _, program = split_requirements(alarmed.program)
    graph, symbols = program.graph, itertools.count()
    twins: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(
        program.operations[0] if program.operations else graph.output_node()
    ):
        for node in alarmed.program.inputs if checks else ():
            spec = spec_of(node)
            shape = [Size(int(n), (f"t{next(symbols)}_",)) if varies(n) else n for n in spec.shape]
            twins[node] = graph.placeholder("twin")
            twins[node].meta = {"name": "twin", "spec": spec.dense(shape)}

    def twin(node: fx.Node) -> fx.Node:
        if node not in twins:
            twins[node] = graph.node_copy(node, twin)
            if varies(example := node.meta["spec"]):
                twins[node].meta["spec"] = int(example)
        return twins[node]

    with graph.inserting_before(graph.output_node()):
        for check in checks:
            twin(check)
    alarms = {}
    for check in graph.find_nodes(op="call_function", target=CHECK_THAT):
        editor, truth = Editor(check), check.args[0]
        spec = number_spec(truth)
        place: Any = {"dtype": spec.dtype, "device": spec.device}
        holds = editor.call(aten.scalar_tensor.default, truth, like=spec, **place)
        alarms[editor.call(aten.logical_not.default, holds)] = check_message(check)
        graph.erase_node(check)
    add_outputs(program, [*alarms])
    return Alarmed(program, [*alarmed.messages, *alarms.values()])


class _Gate:
    """Values that can be computed only if no alarm is raised: `[1]` and `[]`, as shapes.

    ONNX has no assertion. Each alarm has one element reshaped into two, which every runtime
    refuses, in a node whose name is the message.
    """

    def __init__(self, graph: Any, alarms: Mapping[str, str]) -> None:
        add = functools.partial(_add, graph)
        one = add("Constant", value=helper.make_tensor("", TensorProto.INT64, [1], [1]))
        self.one = one
        for number, (alarm, message) in enumerate(alarms.items(), 1):
            count = add("Add", one, add("Cast", alarm, to=TensorProto.INT64))
            self.one = add("Mul", self.one, add("Reshape", one, count))
            graph.node[-2].name = f"check {number}: {message}"
        self.none = add("Slice", one, self.one, self.one)


def _pass_on(graph: Any, source: str, name: str, spec: TensorSpec, gate: _Gate | None) -> None:
    """Make an output of a value, which waits for the gate."""
    add = functools.partial(_add, graph)
    if gate is None:
        add("Identity", source)
    elif spec.dtype is torch.bfloat16:  # ONNX Runtime cannot expand it.
        wide = add("Cast", source, to=TensorProto.FLOAT)
        add(
            "Cast",
            add("Expand", wide, gate.one if spec.shape else gate.none),
            to=TensorProto.BFLOAT16,
        )
    else:
        add("Expand", source, gate.one if spec.shape else gate.none)
    graph.node[-1].output[0] = name


def _add(graph: Any, operator: str, *inputs: str, **attributes: Any) -> str:
    name = f"gate{len(graph.node)}"
    graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
    return name


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    """Give values these names. Any other that has one of them already makes way."""
    taken = set(names.values())

    def renamed(old: Sequence[str]) -> list[str]:
        return [names.get(name, f"{name}:inner" if name in taken else name) for name in old]

    for initializer in graph.initializer:
        initializer.name = names.get(initializer.name, initializer.name)
    for node in graph.node:
        node.input[:], node.output[:] = renamed(node.input), renamed(node.output)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _value_info(size_names: Mapping[int, str], name: str, spec: TensorSpec) -> Any:
    if spec.dtype not in ELEMENT_TYPES:
        raise ArchiveError(f"A .onnx file cannot hold {name}, which is of {spec.dtype}.")
    shape = [
        size_names.get(size, f"{name}_{dim}") if varies(size) else size
        for dim, size in enumerate(spec.shape)
    ]
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[spec.dtype], shape)
