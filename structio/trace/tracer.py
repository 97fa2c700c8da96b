"""One trace, from start to end."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from structio.errors import SignatureError, TraceError
from structio.ops.hints import tracing
from structio.program import Program, TensorSpec
from structio.torch_private import dispatch
from structio.torch_private.tensors import generator_id
from structio.trace import aliasing
from structio.trace.arguments import TracedArguments
from structio.trace.escapes import Escapes
from structio.trace.layout import overlaps
from structio.trace.memory import Memory
from structio.trace.observer import Observer
from structio.trace.outputs import plan_outputs
from structio.trace.places import Place
from structio.trace.recorder import Recorder, default_generator
from structio.trace.result import Leaf, Outside, Trace
from structio.trace.snapshot import Snapshot
from structio.trace.state import State
from structio.trace.tape import Step, Tape
from structio.tree import kinds
from structio.tree.edits import Edit
from structio.tree.flatten import Flat, take_apart
from structio.tree.structure import DATA, Arguments

_Change = tuple[Outside, Edit, list[Any]]


def trace(roots: Sequence[Any], flat: Flat, call: Callable[[list[Any]], Any]) -> Trace:
    """Trace `call(arguments)`, which runs the model in `roots`. Neither it nor they change."""
    tracer = _Tracer(flat)
    tracing.active = True
    try:
        return tracer.run(roots, call)
    finally:
        tracing.active = False
        tracer.close()


class _Tracer:
    def __init__(self, flat: Flat) -> None:
        self.flat = flat
        self.snapshot = Snapshot()
        self.observer = Observer(self.snapshot)
        self.memory = Memory(Tape(), self.snapshot.locate)
        self.recorder = Recorder(self.memory, self.observer.origin)
        self.escapes = Escapes(self.recorder, self.observer)
        self.arguments = TracedArguments(flat, self.escapes)
        self.observer.refuse = self.recorder.refuse

    def close(self) -> None:
        """Break the cycles between the parts, which would keep the call's tensors alive."""
        self.escapes.close()
        for part in (self.escapes, self.recorder, self.memory, self.observer, self.arguments):
            vars(part).clear()

    def run(self, roots: Sequence[Any], call: Callable[[list[Any]], Any]) -> Trace:
        snapshot, structure = self.snapshot, self.flat.structure
        for root in roots:
            snapshot.add_root(root, "model")
        for hooks in dispatch.GLOBAL_HOOKS:
            snapshot.add_root(hooks, "the table of hooks for all modules")
        for index, node in enumerate(structure.nodes):
            if node.kind in (kinds.CONSTANT, kinds.PARSED):
                snapshot.add_root(node.meta, structure.node_paths[index])
        for cls in {node.form.cls for node in structure.nodes}:
            snapshot.add_root(cls, cls.__qualname__)
        try:
            with self.recorder.mode.active(), self.escapes:
                with self.observer.active(sys._getframe()):
                    returned = call(self.arguments.build())
                with dispatch.function_modes_off():
                    changes: list[_Change] = [*self.arguments.changes()]
                    with dispatch.unobserved():
                        changes += self._own_changes()
                    result = self._flatten(returned, changes)
        except Exception:
            if self.recorder.refusal is None:
                raise
        finally:
            snapshot.roll_back()
            self.arguments.roll_back()
        if refusal := self.recorder.refusal:
            raise refusal from None
        try:
            return self._finish(result, changes)
        except TraceError as error:
            if str(error).endswith("."):
                raise
            raise TraceError(f"In its result, the model {error}.") from None

    def _own_changes(self) -> Iterator[_Change]:
        for change in self.snapshot.changes():
            if id(change[0].obj) not in self.arguments.nodes:
                yield change

    def _flatten(self, returned: Any, changes: Sequence[_Change]) -> Flat:
        def find(value: Any) -> Outside | None:
            return self.arguments.nodes.get(id(value)) or self.snapshot.places.get(id(value))

        def convert(array: Any) -> torch.Tensor:
            from structio.trace.arrays import as_tensor

            return as_tensor(array)

        tree = Arguments(output=returned)
        tree.update((f"stored value {i}", tuple(change[2])) for i, change in enumerate(changes))
        try:
            # What the model stores may be anything, since it is only put back where it was.
            return take_apart(tree, find, convert, lenient=bool)
        except SignatureError as error:
            raise TraceError(f"The model's {error}") from None

    def _finish(self, result: Flat, changes: Sequence[_Change]) -> Trace:
        structure, escapes, snapshot = result.structure, self.escapes, self.snapshot
        texts = [
            n.meta for n in structure.nodes if n.kind is kinds.CONSTANT and type(n.meta) is str
        ]
        for text, tensor in escapes.texts:
            if any(text in constant for constant in texts):
                self.recorder.check_value(tensor)
        leaves: dict[int, Leaf] = {}
        computed = {}
        for index, tensor in zip(structure.leaves, result.tensors, strict=True):
            if place := snapshot.places.get(id(result.objects[index])):
                leaves[index] = Leaf(None, place)
            else:
                computed[index] = tensor
        outputs, planned = plan_outputs(self.memory, computed)
        program, weights, inputs, overlap = self._program(outputs, changes)

        appended = [
            t for t, edit, _ in changes if isinstance(t, Place) and self._only_added(t, edit)
        ]
        places = self._places_without_contents_of(appended)
        self._refuse_iterators(places)
        used = {external.source for external in self.memory.externals.values()}
        seen = [p for p in places if p.is_tensor and (p in used or id(p.obj) in escapes.seen)]
        specs = {place: TensorSpec.of(place.obj) for place in seen}
        settings = set(self.observer.settings)
        if self.recorder.uses_defaults:
            settings |= {torch.get_default_dtype, dispatch.default_device}
        objects = self.flat.objects
        return Trace(
            program=program,
            weights=weights,
            inputs=inputs,
            result=structure,
            leaves=leaves | planned,
            edits=[(target, edit) for target, edit, _ in changes],
            state=State(places, specs, appended, escapes.asked_for_gradients),
            settings={setting: setting() for setting in settings},
            pinned={i: objects[i] for i in self._containers() if id(objects[i]) in snapshot.places},
            distinct=snapshot.compares_identity or any(type(c[0]) is int for c in changes),
            overlap=overlap,
            generators=self._generators(),
        )

    def _containers(self) -> Iterator[int]:
        for index, node in enumerate(self.flat.structure.nodes):
            if node.kind not in DATA and node.kind.mutable and index:
                place = self.snapshot.places.get(id(self.flat.objects[index]))
                if place is not None and index not in self.arguments.lent:
                    self._refuse_shared_change(index, place)
                yield index

    def _refuse_shared_change(self, index: int, place: Place) -> None:
        if any(target in (index, place) for target in self._targets):
            raise TraceError(
                f"The model changes {self.flat.structure.node_paths[index]}, which it also holds "
                f"as {place.path}. Let it reach that object in one way only."
            )

    def _program(
        self, outputs: list[Step], changes: Sequence[_Change]
    ) -> tuple[Program, list[Any], list[Outside], frozenset[tuple[int, int, int]]]:
        tape, externals = self.memory.tape, list(self.memory.externals.values())
        self._targets = [target for target, _, _ in changes]
        written = [external for external in externals if external.shadow is not None]
        first_write = len(outputs)
        outputs = [*outputs, *(aliasing.read(tape, external.value) for external in written)]
        live = {e.placeholder: float(len(tape.steps)) for e in written} | tape.needed(outputs)
        # In the order of use, so that calls whose keys come in another order give one program.
        externals = [external for external in externals if external.placeholder in live]
        externals.sort(key=lambda external: live[external.placeholder])
        # A tensor that each call replaces would have the executor load it anew as a weight.
        replaced = {
            place
            for target, edit, _ in changes
            if isinstance(target, Place)
            for step, link in target.links.items()
            if edit.replaces(step, target.before.keys)
            for place in link.descendants()
        }
        inputs, weights = [], []
        for external in externals:
            varies = type(external.source) is int or external.source in replaced
            (inputs if varies or external.shadow is not None else weights).append(external)
        constants = {step: value for step, value in tape.constants.items() if step in live}
        position = {external: index for index, external in enumerate(inputs)}
        writes = {first_write + i: position[external] for i, external in enumerate(written)}
        names = {external.placeholder: external.name for external in weights}
        names |= {step: f"constant {i}" for i, step in enumerate(constants)}
        program = tape.program(
            live, names, {e.placeholder: e.name for e in inputs}, outputs, writes
        )
        tensors = [external.tensor for external in (*inputs, *weights)] if writes else []
        return (
            program,
            [*(external.source for external in weights), *constants.values()],
            [external.source for external in inputs],
            overlaps(tensors, set(writes.values())),
        )

    def _only_added(self, place: Place, edit: Edit) -> bool:
        """Whether the model appends to a list and never looks at it, as with a log."""
        parent = place.parent
        in_hand = parent is None or parent.wanted is None and not callable(parent.obj)
        hidden = None not in place.via and place.via.isdisjoint(self.snapshot.reads)
        return place.form.cls is list and not edit.cleared and hidden and not in_hand

    def _places_without_contents_of(self, lists: Sequence[Place]) -> list[Place]:
        for place in lists:
            for child in place.links.values():
                child.referrers -= 1
            place.links, place.before = {}, place.before._replace(items=())
        reached = dict.fromkeys(p for p in self.snapshot.every_place() if p.parent is None)
        pending = list(reached)
        while pending:
            fresh = [child for child in pending.pop().links.values() if child not in reached]
            reached.update(dict.fromkeys(fresh))
            pending += fresh
        return list(reached)

    def _refuse_iterators(self, places: Sequence[Place]) -> None:
        for place in places:
            cls = place.form.cls
            if place.form.kind is kinds.SEALED and issubclass(cls, Iterator):
                if not hasattr(cls, "fileno") and not place.via.isdisjoint(self.snapshot.reads):
                    raise TraceError(
                        f"The model uses the iterator {place.path}, whose position a program "
                        "cannot follow. Pass its next value as an argument."
                    )

    def _generators(self) -> list[torch.Generator]:
        held = [p.obj for p in self.snapshot.places.values() if type(p.obj) is torch.Generator]
        known = {generator_id(generator): generator for generator in held}
        found = []
        for identity, device in self.recorder.generators:
            default = default_generator(device)
            if identity != generator_id(default) and identity not in known:
                raise TraceError(
                    "The model draws from a generator that it makes during the call. "
                    "Keep the generator in an attribute, or use torch's default one."
                )
            found.append(known.get(identity, default))
        return found
