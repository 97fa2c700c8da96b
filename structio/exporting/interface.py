"""Give a traced program the inputs and outputs that a caller in another language expects.

The wrapper feeds a program only what it reads, and takes views of what it gives. Here every tensor
of the arguments is an input, and every tensor of the result or of the new state is an output.
"""

import dataclasses
import operator
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.archive.state import (
    OtherChange,
    Replacement,
    edits_of,
    replacements,
    require_plain_state,
)
from structio.dims import ANY, Varying
from structio.errors import ArchiveError, did_you_mean
from structio.executors.portable.torch_export import identifiers, plain
from structio.exporting.boundary import NUMBER, RESULT, Slot
from structio.exporting.feedback import find_paths
from structio.exporting.views import Views
from structio.program import Program, TensorSpec, spec_of
from structio.program.passes import remove_dead_code
from structio.program.requirements import split_requirements
from structio.program.sizes import Size, varies
from structio.runtime.variant import inputs_of, weights_of
from structio.signature.binding import Call
from structio.signature.varying import varying_dimensions
from structio.state.places import Place
from structio.trace.result import Outside, Trace
from structio.tree import kinds


class _Output(NamedTuple):
    path: str
    #: None if the result is not built from it, as for the model's state.
    slot: Slot | None
    #: The path of the tensor that it is the next value of.
    replaces: str | None

    def name(self, input_paths: Container[str]) -> str:
        if self.path == self.replaces:
            return f"new_{self.path}"
        return f"output_{self.path}" if self.path in input_paths else self.path


@dataclasses.dataclass(frozen=True)
class Interface:
    """A program with the inputs and outputs of a file, and what each of those stands for."""

    #: It has no `writes`: new values are ordinary outputs.
    program: Program
    weights: list[Tensor]
    #: The inputs of the exported call.
    examples: list[Tensor]
    #: Where each input comes from, in the arguments or in the model.
    sources: list[Outside]
    input_names: list[str]
    #: For each input, what was declared of the dimensions that vary.
    dims: list[dict[int, Varying]]
    output_names: list[str]
    #: Which output holds each value that the result is built from.
    positions: dict[Slot, int]
    #: By output, the input that it is the next value of.
    updates: dict[str, str]
    #: A change to the arguments that is lost if only `updates` is fed back.
    lost: str | None = None

    def renamed(self, names: Mapping[str, str]) -> "Interface":
        """Give some of the inputs and outputs other names."""
        known = [*self.input_names, *self.output_names]
        if not isinstance(names, Mapping):
            raise ArchiveError(f'names takes a dict, as {{"{known[0]}": "new"}}, not {names!r}.')
        for old, new in names.items():
            if old not in known:
                hint = did_you_mean(str(old), known)
                raise ArchiveError(f"names has {old!r}, which is no input or output.{hint}")
            if not isinstance(new, str) or not new:
                raise ArchiveError(f"The new name of {old} must be text, and is {new!r}.")
        given = {name: names.get(name, name) for name in known}
        if repeated := [name for name, count in Counter(given.values()).items() if count > 1]:
            raise ArchiveError(f"Two inputs or outputs would both be named {repeated[0]!r}.")
        return dataclasses.replace(
            self,
            input_names=[given[name] for name in self.input_names],
            output_names=[given[name] for name in self.output_names],
            updates={given[output]: given[name] for output, name in self.updates.items()},
        )

    def require_feedback(self, outputs: Sequence[Tensor]) -> None:
        """Raise unless the model's state among some outputs fits the inputs that it updates."""
        for output, name in self.updates.items():
            at, value = self.input_names.index(name), outputs[self.output_names.index(output)]
            if isinstance(source := self.sources[at], Place):
                pairs = zip(spec_of(self.program.inputs[at]).shape, value.shape, strict=True)
                if any(not varies(taken) and taken != given for taken, given in pairs):
                    raise ArchiveError(
                        f"At other sizes the call gives {source.path} the shape {[*value.shape]}, "
                        "which the file would not take back. Pass that state as an argument."
                    )

    def size_names(self) -> dict[Size, str]:
        """Name each `Size` of the inputs as it was declared, or else after its first place.

        Sizes that the program checks to be equal get one name.
        """
        names: dict[Size, str] = {}
        for name, node, dims in zip(self.input_names, self.program.inputs, self.dims, strict=True):
            for dim, size in enumerate(spec_of(node).shape):
                if varies(size):
                    given = dims.get(dim, ANY)  # Nothing is declared for the model's own state.
                    names.setdefault(size, repr(given) if given.name else f"{name}_{dim}")
        declared = [repr(size) for dims in self.dims for size in dims.values() if size.name]
        preferred = [*declared, *names.values()]
        for check in split_requirements(self.program).checks:
            test: Any = check.args[0]
            sides = [side.meta["spec"] for side in test.all_input_nodes]
            equal = [names[side] for side in sides if side in names]
            if test.target is operator.eq and len(equal) == 2:
                kept = min(equal, key=preferred.index)
                names = {size: kept if name in equal else name for size, name in names.items()}
        return names


def interface_of(trace: Trace, call: Call, namespace: str) -> Interface:
    if trace.overlap:
        raise ArchiveError(
            f"The call changes {trace.changed(call.flat.structure)}, and a tensor that it writes "
            "shares memory with another, which a file's inputs cannot. Give each its own memory."
        )
    references = [node.meta for node in trace.result.nodes if node.kind is kinds.REFERENCE]
    if trace.changes_model and (held := [x for x in references if isinstance(x, Place)]):
        raise ArchiveError(
            f"The model changes its state and passes on {held[0].path}, which a file cannot "
            "rebuild. Return the tensors themselves."
        )
    replaced: list[Replacement] = []
    for target, edit, values in edits_of(trace):
        try:
            if isinstance(target, Place):
                replaced += [*replacements(trace.result, target, edit, values, namespace)]
        except OtherChange as changed:
            if target not in trace.overwritten:  # A file leaves out what the model never reads.
                raise ArchiveError(
                    f"The call changes {changed} in more than the values of its tensors, which a "
                    "file cannot do. If only the first call does, call the model once before you "
                    "export it. Otherwise keep that state in tensors of a fixed shape, or pass it "
                    "as an argument."
                ) from None
    require_plain_state(trace, replaced)
    return _InterfaceBuilder(trace, call, replaced).finish()


class _InterfaceBuilder:
    """Adds to a copy of a trace's program the inputs and outputs that it lacks."""

    def __init__(self, trace: Trace, call: Call, replaced: Sequence[Replacement]) -> None:
        self.replaced = replaced
        self.trace, self.call, self.arguments = trace, call, call.flat.structure
        self.program = program = trace.program.copy()
        self.views = Views(program.graph, lambda tensor: self._weight(tensor, "positions"))
        self.weights = dict(zip(program.weights, weights_of(trace), strict=True))
        #: The placeholder for each tensor of the arguments or the model.
        self.outside: dict[Outside, fx.Node] = {
            place: node
            for place, node in zip(trace.weights, program.weights, strict=True)
            if isinstance(place, Place)
        }
        self.outside.update(zip(trace.inputs, program.inputs, strict=True))
        self.written = {trace.inputs[i]: program.outputs[o] for o, i in program.writes.items()}
        self.nodes: dict[Slot, fx.Node] = {}
        self.dims = varying_dimensions(self.arguments)
        numbers = [i for i, node in enumerate(self.arguments.nodes) if type(node.meta) is Varying]
        state = [source for source in trace.inputs if isinstance(source, Place)]
        # A replaced tensor is state too if the model only passes it on, or looks at its shape.
        old = {id(each.old) for each in replaced}
        looked_at = trace.state.tensors
        seen = (*(leaf.outside for leaf in trace.leaves.values()), *looked_at)
        state += (place for place in seen if isinstance(place, Place) and id(place.obj) in old)
        self.sources: list[Outside] = [*sorted([*self.dims, *numbers]), *dict.fromkeys(state)]
        tensors = inputs_of(dataclasses.replace(trace, inputs=self.sources), call)
        self.examples = dict(zip(self.sources, tensors, strict=True))
        for source, tensor in self.examples.items():
            if source not in self.outside:
                is_passed_on = isinstance(source, Place) and source not in looked_at
                any_shape = is_passed_on and any(self.dims.values())
                dims = range(tensor.dim()) if any_shape else self._dims(source)
                shape = [
                    self.views.new_size(n) if d in dims else n for d, n in enumerate(tensor.shape)
                ]
                self.outside[source] = self._placeholder(TensorSpec.of(tensor).dense(shape))

    def _dims(self, source: Any) -> dict[int, Varying]:
        return {dim: sizes[0] for dim, sizes in self.dims.get(source, {}).items()}

    def _path(self, source: Outside) -> str:
        return source.name if isinstance(source, Place) else self.arguments.node_paths[source]

    def _placeholder(self, spec: TensorSpec, name: str = "") -> fx.Node:
        with self.program.graph.inserting_before():
            node = self.program.graph.placeholder("added")
        node.meta.update(name=name, spec=spec)
        return node

    def _weight(self, tensor: Tensor, name: str) -> fx.Node:
        node = self._placeholder(TensorSpec.of(tensor), name)
        self.weights[node] = tensor
        return node

    def _latest(self, source: Any) -> fx.Node:
        """Return the value of a tensor from outside after the call has written to it."""
        if source not in self.outside:
            self.outside[source] = self._weight(source.obj, source.name)
        return self.written.get(source, self.outside[source])

    def _leaf(self, index: int) -> fx.Node:
        """Return the value of one tensor of the trace's result."""
        output, outside, view, _, viewings, _ = self.trace.leaves[index]
        node = self._latest(outside) if output is None else self.program.outputs[output]
        if view is not None:
            layout = spec_of(node).example().dense()
            if output is None:
                source: Any = outside
                given = source in self.examples
                layout = TensorSpec.of(self.examples[source] if given else source.obj)
            node = self.views.of_memory(node, layout, view)
        for viewing in viewings:
            node = self.views.step(node, viewing)
        return node

    def _node(self, slot: Slot) -> fx.Node:
        if slot not in self.nodes:
            kind, index = slot
            if kind == NUMBER:
                self.nodes[slot] = self.program.outputs[index]
            else:
                self.nodes[slot] = self._leaf(index) if kind == RESULT else self._latest(index)
        return self.nodes[slot]

    def finish(self) -> Interface:
        paths = [*map(self._path, self.sources)]
        if len(set(paths)) < len(paths):
            raise ArchiveError("The call changes tensors of a loaded model that have no names.")
        inputs = dict(zip(paths, identifiers(paths), strict=True))
        returned, replacing, lost = find_paths(self.arguments, self.trace, self._node)
        outputs = [_Output(path, slot, replacing.get(slot)) for slot, path in returned.items()]
        outputs += (_Output(p, slot, p) for slot, p in replacing.items() if slot not in returned)
        nodes = [self._node(output.slot) for output in outputs if output.slot]
        held = {id(x.obj): x.name for x in self.sources if isinstance(x, Place)}
        state = {self._path(source): node for source, node in self.written.items()}
        for index, old, name in self.replaced:
            slot = RESULT, self.trace.result.same.get(index, index)
            state[held.get(id(old), name)] = self._node(slot)
        for path, node in state.items():
            if path not in replacing.values():
                outputs.append(_Output(path, None, path))
                nodes.append(node)
        if not nodes:  # No format can do without an output.
            outputs.append(_Output("finished", None, None))
            nodes.append(self._weight(torch.tensor(True, device="cpu"), "always_true"))
        names = identifiers((output.name(inputs) for output in outputs), inputs.values())
        for source, name in zip(self.sources, inputs.values(), strict=True):
            self.outside[source].meta["name"] = name
        dtypes = dict(zip(paths, (x.dtype for x in self.examples.values()), strict=True))
        for (_, _, replaces), node in zip(outputs, nodes, strict=True):
            if replaces in dtypes and dtypes[replaces] != spec_of(node).dtype:
                lost = lost or replaces
        program = self._assemble(nodes)
        remove_dead_code(program)
        return Interface(
            program,
            list(self.weights.values()),
            [*map(plain, self.examples.values())],
            self.sources,
            list(inputs.values()),
            [*map(self._dims, self.sources)],
            names,
            {output.slot: i for i, output in enumerate(outputs) if output.slot},
            {
                name: inputs[output.replaces]
                for name, output in zip(names, outputs, strict=True)
                if output.replaces is not None and output.replaces in inputs
            },
            lost,
        )

    def _assemble(self, outputs: Sequence[fx.Node]) -> Program:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in (*self.weights, *map(self.outside.__getitem__, self.sources)):
            copies[node] = graph.node_copy(node)
        graph.graph_copy(self.program.graph, copies)
        graph.output([copies[node] for node in outputs])
        return Program(graph, len(self.weights), exact=self.program.exact)
