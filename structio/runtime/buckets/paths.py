"""Find the path that the model's Python takes on a call, whatever the call's sizes.

A padded program stands for the model only where Python would do the same without the padding. A
trace in which the buckets' sizes vary holds a check for each thing that Python's path depends on.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from structio.ops.hints import as_if_tracing
from structio.program import CHECKS, CheckFailed
from structio.program.checks import CHECK_THAT
from structio.program.dependence import costly, input_dependent
from structio.program.graph import ancestors, call_target, evaluate
from structio.program.requirements import fixes_number
from structio.program.serial import run_decoded
from structio.program.sizes import READ_SIZE
from structio.runtime.engine import Engine
from structio.runtime.subject import LiveModel
from structio.runtime.variant import Variant, inputs_of, neutral_modes, weights_of
from structio.signature.binding import Call
from structio.trace.conditions import Conditions
from structio.trace.result import Trace
from structio.verify import rehearsal

_MAX_PATHS = 128
#: What a path's program raises on a call that takes another.
_OFF_PATH = (CheckFailed, RuntimeError, IndexError)
_UNSEEN = "it is padded, and the model's Python may take a path on it that was not seen before"


class Path:
    """A trace in which the buckets' sizes vary. It is never compiled."""

    def __init__(self, conditions: Conditions, trace: Trace) -> None:
        self.conditions, self.trace, program = conditions, trace, trace.program
        self.variant = Variant(conditions, trace)
        self._placeholders = program.placeholders
        #: Whether a padded call that takes it has been compared with eager on random values.
        self.probed = False
        checks = [n for n in program.operations if n.target in CHECKS]
        checks = [check for check in checks if check not in self.variant.requirements.checks]
        #: The checks that are made on every call, with all that they need, in order.
        self.quick_steps = self._steps(check for check in checks if check not in costly(program))
        #: The checks that come after a matrix product or a convolution.
        self.costly_checks = [check for check in checks if check in costly(program)]
        read = (x for n in self.quick_steps if n.target is not READ_SIZE for x in n.all_input_nodes)
        sources = dict(zip(program.inputs, trace.inputs, strict=True))
        #: The arguments whose values a quick check reads, as the test for a full mask does.
        self.tested = frozenset(s for s in map(sources.get, read) if isinstance(s, int))

    def _steps(self, checks: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(ancestors(checks, set(self._placeholders)))

    def given(self, call: Call) -> dict[fx.Node, Any]:
        """Return the value of each placeholder."""
        tensors = (*weights_of(self.trace), *inputs_of(self.trace, call))
        return dict(zip(self._placeholders, tensors, strict=True))

    def dependent(self, known: Collection[int] = ()) -> set[fx.Node]:
        """Return the nodes that depend on the values of the arguments, other than those `known`."""
        program = self.trace.program
        inputs = zip(program.inputs, self.trace.inputs, strict=True)
        return input_dependent(program, frozenset(n for n, source in inputs if source in known))

    def passes(self, call: Call, steps: Sequence[fx.Node]) -> bool:
        """Whether a call passes the checks among `steps`."""
        if steps:
            try:
                with neutral_modes():
                    evaluate(steps, self.given(call), _call_directly)
            except _OFF_PATH:
                return False
        return True

    def verify(self, call: Call) -> bool:
        """Run a path from a file once, to test its specs. Return False if the call leaves it."""
        tensors = weights_of(self.trace), inputs_of(self.trace, call)
        with contextlib.suppress(*_OFF_PATH), rehearsal(self.trace.generators):
            run_decoded(self.variant.requirements.rest, *tensors)
            self.variant.is_verified = True
        return self.variant.is_verified

    def takes(self, call: Call) -> bool:
        """Whether a call with the right structure and sizes passes the checks on its values."""
        return self.passes(call, self._steps([*self.quick_steps, *self.costly_checks]))

    def takes_sizes_of(self, call: Call) -> bool:
        """Whether the sizes that the trace has fixed, if any, are those of a call."""
        checks = self.trace.program.graph.find_nodes(op="call_function", target=CHECK_THAT)
        return self.passes(call, self._steps(filter(fixes_number, checks)))


def _call_directly(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Compute a node. A check is quicker without torch's dispatcher."""
    check = CHECKS.get(node.target)
    return check(*args, **kwargs) if check else call_target(node, args, kwargs)


class Paths:
    """The paths that a wrapper has seen."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        saved = () if isinstance(engine.subject, LiveModel) else engine.subject.paths
        #: Whether the model comes from a file that was written before paths were saved.
        self.unrecorded = saved is None
        #: The most recently traced comes first.
        self.known = [Path(*each) for each in saved or ()]
        #: The arguments whose values any path tests.
        self.tested = frozenset(node for path in self.known for node in path.tested)

    def saved(self, quantized: bool) -> list[tuple[Conditions, Trace]] | None:
        """Return the paths that fit the model as it is now."""
        if self.unrecorded:
            return None
        paths = [path for path in self.known if path.variant.state_change() is None]
        traces = _without_weights(paths, self.tested) if quantized else [p.trace for p in paths]
        return [(path.conditions, trace) for path, trace in zip(paths, traces, strict=True)]

    def candidates(self, call: Call, among: Iterable[Path]) -> Iterator[Path]:
        """Yield the paths that a call may take, as far as their quick checks tell."""
        conditions = Conditions.of(call, self._engine.subject.sees_spelling())
        for path in among:
            structure = path.conditions.structure
            if structure != conditions.structure:
                continue
            # The two structures are equal, but the path's has cached more.
            if path.variant.objection(call.with_structure(structure), conditions) is None:
                if not path.trace.state.unchanged():
                    with self._engine.lock:
                        path.trace.state.arm()
                trusted = path.variant.is_verified or path.verify(call)
                if trusted and path.passes(call, path.quick_steps):
                    yield path

    def find(self, call: Call) -> Path:
        """Return the path that a call takes, and trace it if it is new."""
        for path in self.candidates(call, self.known):
            if not path.costly_checks or path.takes(call):
                return path
        subject = self._engine.subject
        with self._engine.lock, as_if_tracing():
            trace = subject.trace(call, lambda: _UNSEEN, varying=True)
            trace.outputs.clear()
            path = Path(Conditions.of(call, subject.sees_spelling()), trace)
            path.variant.is_verified = True
            self.tested |= path.tested
            self.known = [path, *self.known][:_MAX_PATHS]
        return path


def _without_weights(paths: Sequence[Path], tested: Collection[int]) -> list[Trace]:
    """Drop the float weights whose values neither a check nor a comparison of paths reads.

    Each is replaced by a number of its own, so that paths with different weights still differ.
    """
    tensors, needed = {}, set()
    for path in paths:
        program, dependent = path.trace.program, path.dependent(tested)
        computed = (n for n in program.operations if n not in dependent or n.target in CHECKS)
        sizes = {node for node in program.operations if node.target is READ_SIZE}
        before = ancestors(computed, sizes)
        for node, tensor in zip(program.weights, weights_of(path.trace), strict=True):
            tensors[id(tensor)] = tensor
            if node in before or not tensor.is_floating_point():
                needed.add(id(tensor))
    for number, key in enumerate(tensors.keys() - needed):
        tensors[key] = tensors[key].new_full((), number).expand(tensors[key].shape)
    return [
        dataclasses.replace(path.trace, weights=[tensors[id(w)] for w in weights_of(path.trace)])
        for path in paths
    ]
