"""Generate the fast path: one function that checks a call, runs it and rebuilds the result."""

import collections
import contextlib
import contextvars
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from structio.executors.protocol import Run
from structio.program.layout import View, arrangement, laid_out_as, private_copy
from structio.runtime.variant import Variant
from structio.signature.binding import Call
from structio.signature.fast_check import emit_check, tensor_name
from structio.signature.varying import number_tensor, varying_dimensions
from structio.source import Source, tuple_text
from structio.state.places import Place
from structio.torch_private.autograd import IN_DUAL_LEVEL
from structio.torch_private.bindings import boxed_binding
from structio.torch_private.dispatch import autocast_disabled
from structio.trace.conditions import autocast_state, layouts_of
from structio.trace.result import Outside, Returned
from structio.trace.traits import strides_of
from structio.tree import kinds
from structio.tree.builder import emit_build
from structio.tree.constants import same_constant
from structio.tree.edits import Edit

#: A trace costs at least as much as this many compiled calls save.
_CALLS_PER_TRACE = 10


class Substitute(NamedTuple):
    """What an entry runs in place of its variant's executable, for one call."""

    run_for: Callable[[Variant], Run]
    #: Whether the call still applies its writes and edits, and is counted.
    has_effects: bool

    @classmethod
    def returning(cls, outputs: Sequence[torch.Tensor] | None) -> "Substitute | None":
        """Return the substitute for a run that has been made already, if there are `outputs`."""
        if outputs is None:
            return None
        return cls(lambda variant: lambda *inputs: outputs, has_effects=True)


#: Takes `args`, `kwargs` and a substitute. Returns the result or `MISS`, or raises `Rejected`.
Entry = Callable[[Sequence[Any], Mapping[str, Any], Substitute | None], Any]


@dataclass(slots=True)
class Counts:
    """What a wrapper has done in its life, with all its methods and submodules."""

    runs: int = 0
    #: The runs that needed a trace first.
    misses: int = 0
    traces: int = 0
    compiles: int = 0
    fallbacks: int = 0
    merged: int = 0
    compile_seconds: float = 0.0
    #: Whether the user has been told that tracing costs more than it saves.
    warned: bool = False

    def is_wasteful(self) -> bool:
        """Whether tracing has cost more than the compiled calls can have saved."""
        return self.runs < self.misses * _CALLS_PER_TRACE


class Ran(NamedTuple):
    """A run of a variant, with all the outputs of its program."""

    variant: Variant
    outputs: Sequence[torch.Tensor]


_noted: contextvars.ContextVar[list[Ran] | None] = contextvars.ContextVar("noted", default=None)


@contextlib.contextmanager
def noting_runs() -> Iterator[list[Ran]]:
    """List the runs in the block, of entries that were generated with `noting`."""
    outer, runs = _noted.get(), list[Ran]()
    token = _noted.set(runs)
    try:
        yield runs
    finally:
        _noted.reset(token)
        if outer is not None:
            outer += runs


def _note(variant: Variant, outputs: Sequence[torch.Tensor]) -> None:
    if (runs := _noted.get()) is not None:
        runs.append(Ran(variant, outputs))


def generate_entry(
    variant: Variant,
    call: Call,
    counts: Counts,
    lock: threading.RLock,
    noting: bool,
    run: Run | None = None,
) -> Entry:
    """Return the entry for calls that are spelled and laid out like `call`.

    With `noting` it reports to `noting_runs`, which costs each call a little. It calls `run`, if
    that is given, in place of the variant's own.
    """
    trace = variant.trace
    source = Source({"variant": variant, "state": trace.state, "counts": counts})
    emit_check(source, call, torch.empty(0, device="cpu"), trace.distinct)
    writer = _EntryWriter(source, variant, call)
    writer.check_conditions()
    writer.check_traits()
    writer.run("variant.run" if run is None else source.bind(run, "run"))
    writer.write_back()
    if noting:
        source.add(f"{source.bind(_note, 'note')}(variant, {writer.outputs})")
    writer.rebuild()
    entry = source.define("call", "args, kwargs, substitute")
    if not trace.changes_model:
        return entry

    def one_at_a_time(args: object, kwargs: object, substitute: object) -> Any:
        with lock:
            return entry(args, kwargs, substitute)

    return one_at_a_time


def generate_inlined(variant: Variant, call: Call, run: Run) -> Callable[[Sequence[object]], Any]:
    """Return the end of an entry, which checks nothing, and takes the object at each node.

    It is for a call inside another model's trace, in which it counts as structio's own code.
    """
    source = Source({"variant": variant, "counts": Counts(), "substitute": None})
    source.namespace["__name__"] = __name__
    writer = _EntryWriter(source, variant, call)
    source.add(f"{tuple_text([f'v{i}' for i in range(len(call.flat.objects))])} = objects")
    for index, tensor in zip(call.flat.structure.leaves, call.flat.tensors, strict=True):
        source.add(f"t{index} = {source.bind(tensor)}")
    source.add(f"inputs = {tuple_text([*map(writer.tensor, variant.trace.inputs)])}")
    source.add(f"{writer.outputs} = {source.bind(run, 'run')}(*inputs)")
    writer.write_back()
    writer.rebuild()
    return source.define("call", "objects")


#: The header of the lines that a call without effects leaves out.
_IF_EFFECTS = "if substitute is None or substitute.has_effects:"


class _EntryWriter:
    """Writes the lines that follow the check of the arguments.

    There `v3` is the object at node 3 of the arguments, and `o3` is the program's output 3.
    """

    def __init__(self, source: Source, variant: Variant, call: Call) -> None:
        self.source, self.trace, self.variant = source, variant.trace, variant
        self.call, self.arguments = call, call.flat.structure
        self.outputs = tuple_text([f"o{i}" for i in range(len(self.trace.program.outputs))])
        leaves = zip(self.arguments.leaves, call.flat.tensors, strict=True)
        self.need_gradients = {index for index, tensor in leaves if tensor.requires_grad}
        #: The layouts to which arguments are copied, by node.
        self.copied = variant.needed_layouts(call)
        #: The variables that hold views of outputs already, by the output and the view.
        self.rows: dict[tuple[int | None, View | None], str] = {}

    def object(self, outside: Outside) -> str:
        """Spell an object of the arguments or of the model."""
        if isinstance(outside, Place):
            return f"{self.source.bind(outside, 'place')}.obj"
        return f"v{outside}"

    def tensor(self, outside: Outside) -> str:
        """Spell a tensor of the arguments or of the model, cut off from autograd."""
        if isinstance(outside, Place):
            return f"{self.source.bind(_without_history)}({self.object(outside)})"
        if self.arguments.nodes[outside].kind is kinds.CONSTANT:
            return f"{self.source.bind(number_tensor, 'as_tensor')}(v{outside})"
        name = tensor_name(self.arguments, outside)
        return f"{name}.detach()" if outside in self.need_gradients else name

    def check_conditions(self) -> None:
        """Check the thread's settings, the layouts of tensors, the state and the weights."""
        add, bind, trace = self.source.add, self.source.bind, self.trace
        settings = dict(trace.settings)
        if autocast := self.variant.conditions.autocast:
            settings[autocast_state] = autocast
        for setting, value in settings.items():
            add(f"if {bind(setting, setting.__name__)}() != {bind(value)}: return MISS")
        for index, pinned in trace.pinned.items():
            add(f"if v{index} is not {bind(pinned)}: return MISS")
        if trace.leeway and self.call.spelling != self.variant.conditions.spelling:
            for index, default in trace.leeway.numbers.items():
                add(f"if not {bind(same_constant)}(v{index}, {bind(default)}): return MISS")
        layouts = dict(zip(self.arguments.leaves, layouts_of(self.call), strict=True))
        for index in (i for i, dims in varying_dimensions(self.arguments).items() if dims):
            name, expected = tensor_name(self.arguments, index), layouts[index][0]
            if expected:
                add(f"if {bind(arrangement)}({name}) != {expected}: return MISS")
            else:
                add(f"if not {name}.is_contiguous(): return MISS")
        stale = "not state.unchanged()"
        if trace.weights:
            stale += " or variant.weights.changed()"
        add(f"if ({stale}) and not variant.refresh(): return MISS")
        distinct = (i for i in self.arguments.leaves if i not in self.arguments.same)
        tensors = tuple_text([tensor_name(self.arguments, i) for i in distinct])
        add(f"if {IN_DUAL_LEVEL.format(bind(forward_ad))}: variant.refuse_tangents({tensors})")

    def check_traits(self) -> None:
        """Check what else the model's code learned of tensors, such as identities and strides."""
        add, bind, traits = self.source.add, self.source.bind, self.trace.traits
        name = bind(traits, "traits")
        for index, owner in traits.identities.items():
            add(f"if {name}.owners.get(id(v{index})) != {bind(owner)}: return MISS")
        for outside, offset in traits.offsets.items():
            add(f"if {self.object(outside)}.storage_offset() != {offset}: return MISS")
        if traits.addresses.pointers:
            given = ", ".join(f"{index}: v{index}" for index in set(traits.addresses.arguments))
            expected = bind(traits.addresses.expected)
            add(f"if {name}.addresses.compare({{{given}}}) != {expected}: return MISS")
        for index, strides in traits.strides.items():
            add(f"if {bind(strides_of)}(v{index}) != {bind(strides)}: return MISS")
        for index, attributes in traits.attributes.items():
            some = "" if attributes else f"v{index}.__dict__ and "
            add(f"if {some}{name}.other_attribute({index}, v{index}): return MISS")

    def run(self, function: str) -> None:
        """Make the checks on sizes, and run the program by calling `function`."""
        add, bind, trace = self.source.add, self.source.bind, self.trace
        writes = trace.program.writes
        inputs = [self.tensor(outside) for outside in trace.inputs]
        requirements = self.variant.requirements
        if writes or requirements.checks:
            add(f"inputs = {tuple_text(inputs)}")
            inputs = ["*inputs"]
        if requirements.checks:
            add(f"if {bind(requirements.unmet, 'unmet')}(*inputs) is not None: return MISS")
        if writes:
            add(f"if variant.overlap(*inputs) != {bind(trace.overlap)}: return MISS")
            # An executor may write in place, which must not show through another input.
            inputs = [f"*map({bind(private_copy)}, inputs)" if trace.overlap else "*inputs"]
        if self.copied:
            copy = bind(laid_out_as, "laid_out_as")
            given = ((self.copied.get(outside), self.tensor(outside)) for outside in trace.inputs)
            inputs = [f"{copy}({bind(spec)}, {text})" if spec else text for spec, text in given]
        states = "()"
        if trace.generators:
            states = "draws"
            add(f"draws = {tuple_text([f'{bind(g)}.get_state()' for g in trace.generators])}")
        run = f"({function} if substitute is None else substitute.run_for(variant))"
        guard = f"with {bind(autocast_disabled)}(): " if self.variant.conditions.autocast else ""
        add("try:")
        add(f"    {guard}{self.outputs} = {run}({', '.join(inputs)})")
        add("except Exception as error:")
        add(f"    raise variant.rejection(error, {states})")

    def write_back(self) -> None:
        """Copy what the program wrote into its inputs."""
        add, writes = self.source.add, self.trace.program.writes
        if writes:
            with self.source.block(_IF_EFFECTS):
                for output, index in writes.items():
                    add(f"if o{output} is not inputs[{index}]: inputs[{index}].copy_(o{output})")

    def rebuild(self) -> None:
        """Build the result, and make the model's edits of containers and attributes."""
        add = self.source.add
        self.unbind_rows()
        result, *stored = emit_build(self.source, self.trace.result, self.leaf)
        with self.source.block(_IF_EFFECTS):
            for (target, edit), values in zip(self.trace.edits, stored, strict=True):
                self.edit(self.object(target), edit, values)
            add("variant.used = counts.runs = counts.runs + 1")
        add(f"return {result}")

    def edit(self, target: str, edit: Edit, values: str) -> None:
        """Spell out an edit that only sets attributes, as most do. Have any other apply itself."""
        add, bind = self.source.add, self.source.bind
        if type(edit) is Edit and edit.only_sets_attributes:
            add(f"fields = {bind(object.__getattribute__)}({target}, '__dict__')")
            add(f"{tuple_text([f'fields[{bind(name)}]' for name in edit.set_names])} = {values}")
        else:
            add(f"{bind(edit, 'edit')}.apply({target}, {values})")

    def unbind_rows(self) -> None:
        """Make evenly spaced views of one output together, at a quarter of the cost."""
        groups: dict[tuple[Any, ...], set[int]] = collections.defaultdict(set)
        for output, _, view, *_ in self.trace.leaves.values():
            if output is not None and view is not None and view.reading is None:
                groups[output, view.shape, view.stride].add(view.offset)
        for (output, shape, stride), found in groups.items():
            offsets = sorted(found)
            steps = {later - earlier for earlier, later in itertools.pairwise(offsets)}
            if len(steps) == 1:
                rows = View((len(offsets), *shape), (*steps, *stride), offsets[0])
                names = [f"row{len(self.rows) + i}" for i in range(len(offsets))]
                keys = [(output, View(shape, stride, offset)) for offset in offsets]
                self.rows.update(zip(keys, names, strict=True))
                whole = f"{self.source.bind(rows, 'view')}.of(o{output})"
                self.source.add(f"{tuple_text(names)} = {whole}.unbind()")

    def argument(self, value: Any) -> str:
        """Spell a constant, in which some numbers may be outputs of the program."""
        if type(value) is Returned:
            return f"o{value.output}.item()"
        if isinstance(value, list | tuple):
            return tuple_text([*map(self.argument, value)])
        return self.source.bind(value)

    def is_alone(self, output: int) -> bool:
        """Whether only one tensor of the result lies in an output."""
        return sum(leaf.output == output for leaf in self.trace.leaves.values()) == 1

    def leaf(self, index: int) -> str:
        """Spell the leaf at a node of the result, or of the values that edits store."""
        result, bind = self.trace.result, self.source.bind
        node = result.nodes[index]
        if node.kind is kinds.REFERENCE:
            if type(node.meta) is Returned:
                return self.argument(node.meta)
            return self.object(node.meta)
        output, outside, view, parameter, viewings, trainable = self.trace.leaves[index]
        stored = index >= result.ends[1]
        is_whole = not (view or viewings)
        if isinstance(outside, Place) and is_whole and (stored or not outside.is_tensor):
            return self.object(outside)
        text = f"o{output}" if outside is None else self.tensor(outside)
        if (output, view) in self.rows:
            text = self.rows[output, view]
        elif view is not None:
            text = f"{bind(view, 'view')}.of({text})"
        for op, args in viewings:
            operands = ", ".join([text, *map(self.argument, args)])
            text = f"{bind(boxed_binding(op), 'view')}({operands})"
        if self.copied and output is not None and not is_whole and self.is_alone(output):
            text += ".contiguous()"  # Eager's may be, since it has other strides to start from.
        if parameter:
            text = f"{bind(torch.nn.Parameter)}({text}, {stored and trainable})"
        if node.kind is kinds.ARRAY:
            text += ".numpy()"
        if not text.isidentifier():
            self.source.add(f"r{index} = {text}")
            text = f"r{index}"
        return text


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
