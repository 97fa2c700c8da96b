"""One run of the model, under everything that watches it. The run leaves the model as it was."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from structio.errors import SignatureError, TraceError
from structio.ops.hints import tracing
from structio.options import Options
from structio.program import Origin
from structio.state.places import Place
from structio.torch_private import dispatch, scripts
from structio.trace.arguments import TracedArguments
from structio.trace.conditions import autocast_state
from structio.trace.python.caches import CachedDraws, CacheEntries, Fills
from structio.trace.python.changes import Change, ModelChanges
from structio.trace.python.observer import Observer
from structio.trace.python.snapshot import Snapshot
from structio.trace.record import scripted
from structio.trace.record.function_mode import FunctionMode
from structio.trace.record.memory import TracedMemory
from structio.trace.record.outputs import Outputs
from structio.trace.record.recorder import Recorder
from structio.trace.record.tape import Tape
from structio.trace.recovery import run_cleanly
from structio.trace.result import Outside, Returned
from structio.trace.sizes import leaks, monitor
from structio.trace.sizes.numbers import is_varying, number_in
from structio.trace.sizes.symbols import Birth
from structio.tree import kinds
from structio.tree.edits import Edit
from structio.tree.flatten import Flat, take_apart
from structio.tree.structure import Arguments

#: Runs the model on a list of arguments.
ModelCall = Callable[[list[Any]], object]


class Variation(NamedTuple):
    """How a run follows the sizes and numbers that vary."""

    #: The numbers that the model gets plain. A run adds those whose stand-ins escape.
    escaped: dict[Birth, Origin]
    #: The identities of the model's tensors whose sizes vary too.
    growing: Collection[int] = ()


class Outcome(NamedTuple):
    """What a run of the model did."""

    #: What it returned, and then the values that each of `edits` stores.
    result: Flat
    #: Its changes to the arguments and to the model.
    edits: list[tuple[Outside, Edit]]


class Attempt:
    """The parts that watch one run. Call `run` once, and then `close`."""

    def __init__(
        self,
        roots: Sequence[object],
        flat: Flat,
        options: Options,
        varying: Variation | Origin | None = None,
        unaliased: Collection[int] = (),
        fills: Fills | None = None,
    ) -> None:
        """With an `Origin` for `varying`, what would vary is fixed on account of that line."""
        self.roots, self.flat, self.options, self.varying = roots, flat, options, varying

        # These follow the model's Python objects.
        self.snapshot = Snapshot()
        self.observer = Observer(self.snapshot, options.assume_constant)

        # These follow its tensors.
        self.memory = TracedMemory(Tape(), functools.partial(scripted.locate, self.snapshot))
        self.recorder = Recorder(self.memory, self.observer.origin)
        self.function_mode = FunctionMode(self.recorder, self.observer)
        self.outputs = Outputs(self.recorder.sizes)

        # These need both.
        self.monitor = monitor.Monitor(self.memory, self.observer.is_observing)
        self.arguments = TracedArguments(flat, self.function_mode, unaliased, self.monitor.watch)
        self.changes = ModelChanges(self.snapshot, self.memory.met)
        self.draws = CachedDraws(self.snapshot, fills or {})
        self.entries = CacheEntries(self.snapshot, self.memory.is_computed)
        self.recorder.is_drawn_once = self.draws.is_drawn_once
        self.observer.on_cached = self.entries.note
        self.observer.refuse = self.recorder.refuse
        self.observer.on_loaded = self.memory.add_constant

        #: Unless this is set, `close` takes back what the run did to new entries of caches.
        self.keeps_cache_entries = False
        self._is_rolled_back = False
        #: How many numbers had escaped in earlier runs.
        self.earlier_escapes = len(varying.escaped) if isinstance(varying, Variation) else 0

    def run(self, call: ModelCall, again: bool = False) -> Outcome:
        """Run the model, flatten what it returned and stored, and undo what it changed.

        With `again`, this is the second run that tells whether the model uses a resource only once.
        """
        self._add_roots()
        self._add_arguments()
        autocast, tracing.settings = autocast_state(), self.observer.settings
        try:
            with self.recorder.mode.active(), self.function_mode:
                confined = self.function_mode.addresses.confined(self.observer.users_code)
                with confined, self.observer.active(sys._getframe()), self._monitoring():
                    returned = call(self.arguments.build())
                if autocast_state() != autocast:
                    self.recorder.refuse("leaves autocast changed. Use `with torch.autocast(...):`")
                with dispatch.function_modes_off():
                    scripted.refuse_unseen_work(self.snapshot)
                    if self.memory.symbols.enabled:
                        self._require_visible_sizes()
                    outcome = self._outcome(returned)
            if self.recorder.refusal is None:
                self.observer.io.judge(None if again else functools.partial(self._rerun, call))
        except Exception:
            if self.recorder.refusal is None:
                raise
        finally:
            self.roll_back()
        if refusal := self.recorder.refusal:
            raise refusal from None
        return outcome

    def roll_back(self) -> None:
        """Undo the model's changes. This is done once, since the places then pass to the trace."""
        if not self._is_rolled_back:
            self.observer.io.roll_back()
            self.function_mode.roll_back(self.changes.others_ran())
            self.changes.roll_back()
            self.arguments.roll_back()
            self._is_rolled_back = True

    def close(self) -> None:
        """Break the cycles between the parts, which would keep the call's tensors alive."""
        if not self.keeps_cache_entries:
            with dispatch.unobserved():
                self.entries.restore()
        if self.memory.tape.numbers:
            self.purge_caches()
        self.memory.symbols.close()
        parts = self.function_mode, self.recorder, self.memory, self.observer, self.arguments
        for part in (*parts, self.monitor, self.entries):
            vars(part).clear()

    def purge_caches(self) -> bool:
        """Empty each `lru_cache` that has kept a stand-in. Return whether there was one."""
        missed = {code for code, tensors in self.monitor.missed.items() if tensors}
        return leaks.purge_caches(self.snapshot.places.values(), missed)

    def _add_roots(self) -> None:
        add, structure = self.snapshot.add_root, self.flat.structure
        for root in self.roots:
            add(root, "model")
        for hooks in dispatch.GLOBAL_HOOKS:
            add(hooks, "the table of hooks for all modules")
        for index, node in enumerate(structure.nodes):
            if node.kind is kinds.CONSTANT or node.kind.foreign:
                add(node.meta, structure.node_paths[index])
        for cls in {node.form.cls for node in structure.nodes}:
            add(cls, cls.__qualname__)

    def _add_arguments(self) -> None:
        symbols, varying = self.memory.symbols, self.varying
        if isinstance(varying, Origin):
            symbols.enable(lambda: varying)
        elif varying is not None:
            if not monitor.works():
                raise leaks.NeedsNumbers(Origin(file="a Python that structio does not know"))
            symbols.escaped, self.memory.growing = varying
            symbols.enable(self.observer.origin)
        self.arguments.add_tensors()
        if isinstance(varying, Origin):
            symbols.fix_all()
            symbols.enabled = False

    def _monitoring(self) -> contextlib.AbstractContextManager[None]:
        """Watch the model's instructions, if it gets stand-ins that it could look at unseen."""
        sealed = self.arguments.sealed_keywords()
        if sealed and not monitor.works():
            raise TraceError(
                f"{self.flat.structure.node_paths[sealed[0]]} cannot be taken apart, and on this "
                "Python structio cannot tell whether the model uses it. Leave it out."
            )
        self.recorder.monitored = (bool(sealed) or self.varying is not None) and monitor.works()
        return self.monitor.active() if self.recorder.monitored else contextlib.nullcontext()

    def _require_visible_sizes(self) -> None:
        """Give up on varying sizes if some code may have used one unseen."""
        if self.monitor.displaced:
            raise leaks.NeedsNumbers(Origin(file="a call of sys.settrace"))
        script = scripted.first_script(self.snapshot, scripts.reads_sizes)
        if origin := script or leaks.switches_modes_off(self.observer.users_code()):
            raise leaks.NeedsNumbers(origin)

    def _outcome(self, returned: object) -> Outcome:
        def find(value: object) -> Outside | Returned | None:
            if is_varying(value):
                with dispatch.unobserved():
                    return self.outputs.number(number_in(value))
            return self.arguments.nodes.get(id(value)) or self.snapshot.places.get(id(value))

        def convert(array: object) -> torch.Tensor:
            from structio.trace.record.arrays import as_tensor  # It imports NumPy.

            return as_tensor(array)

        changes: list[tuple[Outside, Edit, list[object]]]
        changes = [*self.arguments.changes(), *self._model_changes()]
        tree = Arguments(output=returned)
        tree.update((f"stored value {i}", tuple(values)) for i, (*_, values) in enumerate(changes))
        namespace = self.options.namespace
        try:
            # What the model stores may be anything, since it is only put back where it was.
            result = take_apart(tree, find, convert, lambda at: at > 0, namespace=namespace)
        except SignatureError as error:
            raise TraceError(f"The model's {error}") from None
        return Outcome(result, [(target, edit) for target, edit, _ in changes])

    def _model_changes(self) -> list[Change]:
        with dispatch.unobserved():
            writes = any(isinstance(external.source, Place) for external in self.memory.written())
            changes = self.changes.find(writes)
            found = [change for change in changes if id(change[0].obj) not in self.arguments.nodes]
            # What a model reads once and stores must be read again if it is ever dropped.
            return [*found, self.changes.expiry()] if found and self.observer.io.use else found

    def _rerun(self, call: ModelCall) -> None:
        """Run the model as its next call would: on what the first run has left in it."""
        self.arguments.roll_back()
        second = Attempt(
            self.roots, self.flat, self.options, self.varying, self.arguments.unaliased
        )
        with contextlib.closing(second):
            run_cleanly(functools.partial(second.run, call, again=True), second.roll_back)
