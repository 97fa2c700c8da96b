"""One trace of a signature, with its executable and loaded weights."""

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import fx

from structio.errors import DeviceError, Error, TraceError
from structio.executors.protocol import Executable, Run
from structio.interrupts import interruptible, is_interrupt
from structio.locks import new_lock
from structio.openmp import end_team_at_forks
from structio.program import CheckFailed, Program, TensorSpec, origin_of, spec_of
from structio.program.layout import laid_out_as, overlaps, repeats_elements
from structio.program.requirements import fixes_number, split_requirements
from structio.signature.binding import Call
from structio.signature.template import CallTemplate
from structio.signature.varying import number_tensor
from structio.state.objects import Changed
from structio.state.places import Place
from structio.state.weights import Weights, WeightStore
from structio.torch_private.autograd import has_tangent
from structio.torch_private.dispatch import autocast_disabled
from structio.trace.conditions import Cause, Conditions, MissKind, layouts_of
from structio.trace.result import Outside, Trace
from structio.tree.constants import same_constant

_STATE_REMEDY = "Keep a value that changes in a tensor, or pass it as a tensor argument."
_FIXED_REMEDY = (
    "range(), a loop over a tensor, a list's index, a cache's key, NumPy, math.log and some "
    "arguments of torch, such as the steps of linspace, need a plain number. Use tensor operations "
    "in their place, such as arange, and compute what is cached each time."
)
_TEST_REMEDY = "Make the choice with torch.where, or outside the wrapped call."
_OLD_FILE = (
    ". The file is too old to say whether the model depends on that. If it does not, load the file "
    "with Options(assume_constant=True)"
)


class Rejected(Exception):
    """A variant's run failed, and has had no effect. `error` says how."""

    def __init__(self, variant: "Variant", error: Exception) -> None:
        self.variant, self.error = variant, error

    def without_frames(self) -> "Rejected":
        """Drop the frames of a failed check, which hold the run's tensors in a cycle."""
        if isinstance(self.error, CheckFailed):
            self.error.__traceback__ = None
        return self.with_traceback(None)


@contextlib.contextmanager
def neutral_modes() -> Iterator[None]:
    """Set aside the caller's modes, for work whose results outlive the call."""
    with autocast_disabled(), torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def executor_work(action: str) -> Iterator[None]:
    """Run an executor's code in neutral modes, and report its exceptions as a `DeviceError`."""
    try:
        with neutral_modes():
            yield
    except Error:
        raise
    except Exception as error:
        raise DeviceError(f"The executor could not {action}: {error!r}") from error


class ExecutorRace(Protocol):
    """Decides which executor a variant uses. As text, it says how the race stands."""

    @property
    def leader(self) -> str:
        """The name of the executor that answers now."""

    def around(self, run: Run) -> Run:
        """Return what calls are to use in place of the executable's own `run`."""

    def decide_now(self, inputs: Sequence[torch.Tensor]) -> None:
        """Decide now, on these inputs."""


class Variant:
    """It can run once the builder has given it an executable, and `refresh` has loaded that."""

    executable: Executable
    #: The executable with its weights, and what calls use: the same, unless a `race` is open.
    bound: Run
    run: Run

    def __init__(
        self,
        conditions: Conditions,
        trace: Trace,
        store: WeightStore | None = None,
        cause: Cause | None = None,
    ) -> None:
        """`cause` is what sets it apart from the earlier variants of its signature."""
        self.conditions, self.trace, self.cause = conditions, trace, cause
        self.requirements = split_requirements(trace.program)
        #: The arguments that may have any strides. A live model is traced for each layout, which
        #: saves a copy on every call.
        self.any_strides = _free_of_strides(conditions, trace) if conditions.is_saved else set()
        #: No entry may run it until a call has checked its result.
        self.is_verified = False
        #: When it last ran, by the wrapper's count of runs.
        self.used = 0
        self.race: ExecutorRace | None = None
        #: The traced call in short, from which `save` finds the paths that its checks lead to.
        self.template: CallTemplate | None = None
        #: The weights that `bound` uses, and the tensors that they were read from.
        self.weights = Weights(())
        self._tensors: Sequence[torch.Tensor] | None = None
        self._store, self._lock = store, new_lock()

    @property
    def loaded(self) -> bool:
        return self._tensors is not None

    def weight_tensors(self) -> list[torch.Tensor]:
        return weights_of(self.trace)

    def use(self, program: Program, executable: Executable) -> None:
        """Take the executable of `requirements.rest`, which may have been made `exact`."""
        whole = dataclasses.replace(self.trace.program, exact=program.exact)
        self.trace = dataclasses.replace(self.trace, program=whole)
        self.requirements = self.requirements._replace(rest=program)
        self.executable, self._tensors = executable, None

    def state_change(self) -> Changed | None:
        """Follow harmless changes to the model, such as a replaced weight. Return any other."""
        with self._lock:
            changed = self.trace.state.rematch()
            self.trace.traits.follow()
            return changed

    def refresh(self) -> bool:
        """Follow changes to the model's weights. Return False if its state has left the trace's."""
        with self._lock:
            if self.trace.state.follow() and self.loaded and not self.weights.changed():
                self.trace.traits.follow()
                return True
            if self.state_change() is not None:
                return False
            self.load()
            self.trace.state.arm()
            return True

    def load(self) -> None:
        """Bind the executable to the model's weights, if they have changed since it last was."""
        tensors = self.weight_tensors()
        held = self._tensors
        if held is None or self.weights.changed() or not all(map(operator.is_, tensors, held)):
            self._bind(tensors)

    @interruptible
    def _bind(self, tensors: Sequence[torch.Tensor]) -> None:
        if torch.get_num_threads() > 1:
            end_team_at_forks()
        weights = Weights(tensors, self._store)
        # In this order, so that no thread finds new weights with the old run.
        with executor_work("load the weights"):
            self._serve(self.executable.bind(weights))
        self.weights, self._tensors = weights, tensors

    def _serve(self, run: Run) -> None:
        self.bound, self.run = run, self.race.around(run) if self.race else run

    def unload(self) -> None:
        """Release the weights. The next run loads them again."""
        with self._lock:
            self.bound = self.run = self._load_and_run
            self.weights, self._tensors = Weights(()), None

    def _load_and_run(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        with self._lock:
            self.load()
            run = self.bound
        return run(*inputs)

    def enter(self, race: ExecutorRace) -> None:
        self.race = race
        self._serve(self.bound)

    def sibling(self, executable: Executable) -> "Variant":
        """Return the same trace on another executable, loaded, for `take_over`."""
        other = copy.copy(self)
        other.executable, other.race = executable, None
        other._bind(self.weight_tensors())
        return other

    def take_over(self, sibling: "Variant") -> None:
        """Run on a sibling's executable from now on. Runs in flight finish on the old one."""
        with self._lock:
            self.executable = sibling.executable
            if self.loaded:
                self._serve(sibling.bound)
                self.weights, self._tensors = sibling.weights, sibling._tensors
                self.load()  # A weight may have been replaced since the sibling read it.

    def refuse_tangents(self, arguments: Sequence[torch.Tensor]) -> None:
        """Refuse the tangents of forward-mode autograd, which a program would drop silently."""
        own = (p for p in (*self.trace.weights, *self.trace.inputs) if isinstance(p, Place))
        named = [*(("An argument", t) for t in arguments), *((p.path, p.obj) for p in own)]
        for name, tensor in named:
            if has_tangent(tensor):
                raise TraceError(
                    f"{name} has a forward-mode tangent, and structio runs inference only. "
                    "Call the model itself, or pass forward_ad.unpack_dual(tensor).primal."
                )

    def overlap(self, *inputs: torch.Tensor) -> frozenset[tuple[int, int, int]]:
        """Describe the memory that written inputs share with other inputs or with weights."""
        weights = [w.obj for w in self.trace.weights if isinstance(w, Place)]
        return overlaps([*inputs, *weights], set(self.trace.program.writes.values()))

    def rejection(self, error: Exception, generator_states: Sequence[torch.Tensor]) -> Exception:
        """Rewind the random generators after a failed run, and return the exception to raise."""
        for generator, state in zip(self.trace.generators, generator_states, strict=True):
            generator.set_state(state)
        if not isinstance(error, CheckFailed) and is_interrupt(error):
            return error
        return error if isinstance(error, Error) else Rejected(self, error)

    def needed_layouts(self, call: Call) -> dict[Outside, TensorSpec]:
        """By node, the layout that the executable needs for each argument that has another."""
        if not self.any_strides:
            return {}
        pairs = zip(
            call.flat.structure.leaves, self.conditions.layouts, layouts_of(call), strict=True
        )
        others = {index for index, saved, given in pairs if saved != given}
        inputs = zip(self.trace.inputs, self.trace.program.inputs, strict=True)
        return {source: spec_of(node) for source, node in inputs if source in others}

    def laid_out(self, call: Call) -> Call:
        """Return a call whose tensors have the layouts that the executable needs."""
        specs, flat = self.needed_layouts(call), call.flat
        pairs = zip(flat.structure.leaves, flat.tensors, strict=True)
        tensors = [laid_out_as(specs[i], x.detach()) if i in specs else x for i, x in pairs]
        return call._replace(flat=flat._replace(tensors=tensors))

    def objection(self, call: Call, conditions: Conditions) -> Cause | None:
        """Say why this variant does not serve a call, as far as can be told without running."""
        trace, flat = self.trace, call.flat
        if cause := self.conditions.differ(conditions, trace.leeway, self.any_strides):
            if trace.any_strides is None and cause.kind in (MissKind.STRIDES, MissKind.SPELLING):
                return cause._replace(detail=cause.detail + _OLD_FILE)
            return cause
        for index, default in trace.leeway.numbers.items() if trace.leeway else ():
            if not same_constant(flat.objects[index], default):
                path, detail = flat.structure.node_paths[index], "no longer has its default"
                return Cause(MissKind.SPELLING, path, detail, "Pass it in every call.")
        for setting, value in trace.settings.items():
            if setting() != value:
                subject = f"{setting.__name__}()"
                return Cause(MissKind.SETTINGS, subject, f"is now {setting()}", "Set it once.")
        for index, pinned in trace.pinned.items():
            if flat.objects[index] is not pinned:
                path, detail = flat.structure.node_paths[index], "is no longer a part of the model"
                return Cause(MissKind.ARGUMENTS, path, detail, "Pass a copy of it.")
        if changed := self.state_change():
            return Cause(MissKind.STATE, changed.path, changed.detail, _STATE_REMEDY)
        if found := trace.traits.difference(flat.objects, flat.structure.node_paths):
            return Cause(MissKind.ARGUMENTS, found[0], "differs", found[1])
        if self.requirements.checks and (check := self.requirements.unmet(*inputs_of(trace, call))):
            return size_cause(check)
        if trace.program.writes and self.overlap(*inputs_of(trace, call)) != trace.overlap:
            subject = "the overlap of the tensors that the model writes"
            return Cause(MissKind.OVERLAP, subject, "differs", "Pass tensors that share no memory.")
        return None


def _free_of_strides(conditions: Conditions, trace: Trace) -> set[int]:
    """Return the nodes of the arguments for which a copy in the traced layout can stand."""
    if not trace.any_strides or trace.overlap:
        return set()
    inputs = zip(trace.inputs, trace.program.inputs, strict=True)
    bound = {source for source, node in inputs if repeats_elements(spec_of(node))}
    bound.update(leaf.outside for leaf in trace.leaves.values() if leaf.view and leaf.outside)
    structure = conditions.structure
    return {index for index in structure.leaves if structure.same.get(index, index) not in bound}


def size_cause(check: fx.Node) -> Cause:
    """Describe the failure of a check on sizes or numbers."""
    origin = origin_of(check)
    where = f"{origin.file}:{origin.line}" if origin.line else origin.file
    if fixes_number(check):
        subject = f"the size or number that is fixed at {where}"
        return Cause(MissKind.SIZES, subject, "differs", _FIXED_REMEDY, origin.module)
    subject = f"the test of a size or number at {where}"
    return Cause(MissKind.SIZES, subject, "has another outcome", _TEST_REMEDY, origin.module)


def weights_of(trace: Trace) -> list[torch.Tensor]:
    return [w.obj if isinstance(w, Place) else w for w in trace.weights]


def inputs_of(trace: Trace, call: Call) -> list[torch.Tensor]:
    """Return the inputs that a trace's program takes for a call."""
    tensors = dict(zip(call.flat.structure.leaves, call.flat.tensors, strict=True))

    def tensor(source: Outside) -> torch.Tensor:
        if isinstance(source, Place):
            return source.obj.detach()  # type: ignore[no-any-return]
        if source in tensors:
            return tensors[source].detach()
        return number_tensor(call.flat.objects[source])

    return list(map(tensor, trace.inputs))
