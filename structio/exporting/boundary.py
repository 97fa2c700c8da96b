"""The two ends of an exported program: from a call to flat tensors, and from those to a result."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from structio.archive.state import edits_of
from structio.dims import ANY
from structio.errors import SignatureError
from structio.executors.portable.torch_export import plain
from structio.program.layout import overlaps
from structio.program.requirements import split_requirements
from structio.runtime.engine import Engine
from structio.runtime.variant import inputs_of, size_cause
from structio.signature.binding import Call
from structio.signature.compare import Signature
from structio.state.places import Place
from structio.trace.conditions import Conditions
from structio.trace.result import Outside, Returned, Trace
from structio.tree import kinds
from structio.tree.constants import same_constant
from structio.tree.structure import DATA, Structure

#: A value that leaves the program: a node of the trace's result, a node of the arguments, or one
#: of the trace's own outputs, which holds a number.
Slot = tuple[str, int]
RESULT, ARGUMENT, NUMBER = "result", "argument", "number"


class InputFlattener:
    """Checks a call against the exported one, and returns a tensor for each of `sources`."""

    def __init__(
        self, engine: Engine, call: Call, traces: Sequence[Trace], sources: Sequence[Outside]
    ) -> None:
        """`traces` has one for each path of the file."""
        self._engine = engine
        self._with_all_inputs = dataclasses.replace(traces[0], inputs=sources)
        self._conditions = self._conditions_of(call)
        structure, given = call.flat.structure, call.flat.objects
        tops = zip(call.sources, structure.children(0), strict=True)
        left_out = [
            top for source, top in tops if source is None and engine.subject.sees_spelling()
        ]
        #: The numbers that a decorated model filled in itself, so that the program ignores them.
        self._defaults = {
            structure.node_paths[index]: given[index]
            for top in left_out
            for index in range(top, structure.ends[top])
            if structure.nodes[index].meta is ANY
        }
        self._unmet = {trace: split_requirements(trace.program).unmet for trace in traces}

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        call, signature = self._engine.bind(args, kwargs), self._conditions.signature
        structure, actual = signature.structure, call.flat.structure
        if mismatches := [*signature.mismatches(Signature(actual, call.positional))]:
            raise self._refusal("".join(f"\n  {each}" for each in mismatches), mismatches)
        objects = dict(zip(actual.node_paths, call.flat.objects, strict=True))
        paths = structure.node_paths
        for later, first in structure.same.items():
            if objects[paths[later]] is not objects[paths[first]]:
                raise self._refusal(
                    f" There, {paths[later]} was the same object as {paths[first]}. "
                    "To tell them apart, export with separate objects."
                )
        for path, default in self._defaults.items():
            if not same_constant(objects[path], default):
                raise self._refusal(f" There, {path} had its default. Pass it in that call too.")
        with self._engine.lock:
            if changed := next(filter(None, (t.state.rematch() for t in self._unmet)), None):
                raise self._refusal(f" Since then, {changed}. Export it again.")
        repeated = actual.same.keys() - structure.same.keys()
        only_tensors = all(actual.nodes[index].kind is kinds.TENSOR for index in repeated)
        tells = (t.distinct and (t.compares_tensors or not only_tensors) for t in self._unmet)
        if actual.node_keys == structure.node_keys and not any(tells):
            call = call.with_structure(structure)  # One tensor may stand for two.
        fits = call.flat.structure == structure
        failed = [fits and unmet(*inputs_of(trace, call)) for trace, unmet in self._unmet.items()]
        for trace, check in zip(self._unmet, failed, strict=True):
            if not check and (difference := self._difference(trace, call)):
                raise self._refusal(f" For this one, {difference}")
        if failed[0] and all(failed):
            raise self._refusal(f" For this one, {size_cause(failed[0])}.")
        return [plain(x) for x in inputs_of(self._with_all_inputs, call)]

    def _conditions_of(self, call: Call) -> Conditions:
        """A file computes in the modes of the exported call, whatever those of a later one are."""
        found = Conditions.of(call, self._engine.subject.sees_spelling())
        return dataclasses.replace(found, autocast=(), inference_mode=None)

    def _difference(self, trace: Trace, call: Call) -> str | None:
        """A file gets only values, so name anything else that differs, if the model can tell."""
        flat, now = call.flat, self._conditions_of(call)
        if trace.any_strides:
            now = dataclasses.replace(now, layouts=self._conditions.layouts)
        if cause := self._conditions.differ(now, trace.leeway, ()):
            return f"{cause}. {cause.remedy}"
        traits = dataclasses.replace(trace.traits, gradients={})  # They count as a mode.
        if found := traits.difference(flat.objects, flat.structure.node_paths):
            return "{} differs. {}".format(*found)
        if overlaps(inputs_of(trace, call), set(trace.program.writes.values())):
            return "a tensor that the model writes shares memory with another. Pass its clone()."
        return None

    def _refusal(self, detail: str, mismatches: Any = ()) -> SignatureError:
        name = self._engine.subject.parameters.name
        return SignatureError(f"{name} was exported for another call.{detail}", mismatches)


class ResultBuilder:
    """Builds the model's result from a file's outputs, with copies of the arguments in it."""

    def __init__(self, arguments: Structure, trace: Trace) -> None:
        self._arguments, self._result, self._edits = arguments, trace.result, trace.edits
        references = [n.meta for n in trace.result.nodes if n.kind is kinds.REFERENCE]
        targets = [target for target, _ in trace.edits]
        roots = [x for x in (*references, *targets) if isinstance(x, int)]
        inside = {i for root in roots for i in range(root, arguments.ends[root])}
        # An object that stands at several paths is built at the first of them.
        firsts = {arguments.same.get(i, i) for i in inside}
        inside |= {i for first in firsts for i in range(first, arguments.ends[first])}
        #: For each node of the arguments, whether it has to be built.
        self.needed = arguments.holding(inside.__contains__)
        #: The nodes of the result that hold what the call stores in the model.
        self._in_model = {at for target, _, at in edits_of(trace) if isinstance(target, Place)}

    def __call__(self, value_of: Callable[[Slot], Any]) -> tuple[object, Mapping[str, object]]:
        """Return the result, and the arguments that it holds or that the call changes."""

        def argument(index: int, build: object) -> object:
            if not self.needed[index]:
                return None
            return _leaf(self._arguments, index, lambda: value_of((ARGUMENT, index)), build)

        def part(index: int, build: object) -> object:
            node = self._result.nodes[index]
            meta = node.meta
            if index in self._in_model:
                return None
            if node.kind is not kinds.REFERENCE:
                return _leaf(self._result, index, lambda: value_of((RESULT, index)), build)
            if type(meta) is Returned:
                return value_of((NUMBER, meta.output)).item()
            return meta.obj if isinstance(meta, Place) else arguments[meta]

        arguments = self._arguments.rebuild(argument)
        result, *stored = self._result.rebuild(part)[0].values()
        for (target, edit), values in zip(self._edits, stored, strict=True):
            if isinstance(target, int):
                edit.apply(arguments[target], values)
        return result, arguments[0] or {}


def _leaf(structure: Structure, index: int, tensor: Callable[[], Any], other: object) -> object:
    """Return `tensor()` as the tensor, array or number that a node stands for, or else `other`."""
    node = structure.nodes[index]
    if node.kind not in DATA and node.meta is not ANY:
        return other
    if (value := tensor()) is None or node.kind is kinds.TENSOR:
        return value
    return value.numpy(force=True) if node.kind is kinds.ARRAY else value.item()
