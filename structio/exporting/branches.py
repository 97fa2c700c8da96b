"""What an exported file computes: one program, or a test that chooses between two."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from structio.errors import ArchiveError
from structio.executors.protocol import Run
from structio.exporting.alignment import aligned
from structio.exporting.interface import Interface
from structio.options import Int8
from structio.paths.search import PathSearch
from structio.paths.traced import TracedPath, failed_check
from structio.program import CHECKS, Origin, origin_of
from structio.program.conditions import ConditionWriter
from structio.program.general_path import Weighted, merge
from structio.program.graph import ancestors
from structio.runtime.engine import Engine
from structio.runtime.entry import Substitute
from structio.runtime.subject import Args, Kwargs, StoredModel
from structio.runtime.variant import Variant, inputs_of
from structio.signature.binding import Call
from structio.signature.template import CallTemplate
from structio.trace.result import Trace
from structio.verify import FINE, Sample
from structio.verify.rehearsal import copy_written, rehearsal


class Branch(NamedTuple):
    #: Its one output is a tensor of one bool.
    test: Interface
    #: The model's line that makes the test.
    origin: Origin
    then: "Body"
    otherwise: "Body"


#: All its programs have the same inputs and outputs, and each makes all the checks of its path.
Body = Interface | Branch


def leaves_of(body: Body) -> list[Interface]:
    """List the programs that give results."""
    return (
        [body] if isinstance(body, Interface) else leaves_of(body.then) + leaves_of(body.otherwise)
    )


def programs_of(body: Body) -> list[Interface]:
    """List the tests too."""
    if isinstance(body, Interface):
        return [body]
    return [body.test, *programs_of(body.then), *programs_of(body.otherwise)]


def mapped(body: Body, change: Callable[[Interface], Interface]) -> Body:
    """Return a body in which `change` has replaced each program that gives results."""
    if isinstance(body, Interface):
        return change(body)
    return body._replace(then=mapped(body.then, change), otherwise=mapped(body.otherwise, change))


def leaf_for(body: Body, inputs: Sequence[Tensor]) -> Interface:
    while isinstance(body, Branch):
        (holds,) = Sample.of(body.test.program, body.test.weights, inputs).expected
        body = body.then if holds else body.otherwise
    return body


class ExportedPaths:
    """The paths of the calls that are like the exported one."""

    def __init__(self, engine: Engine, args: Args, kwargs: Kwargs) -> None:
        self._engine, self.call = engine, engine.bind(args, kwargs)
        self._calibrated = isinstance(engine.options.precision, Int8)
        template, namespace = CallTemplate(self.call), engine.options.namespace
        self._numbers = template.numbers.keys()

        def vet(path: TracedPath) -> None:
            _, (_, added) = aligned([self.search.paths[0], path], namespace)
            engine.builder.require_calibration(added.program, added.weights)

        self.search = PathSearch(engine, template, self._trace, vet)
        self.search.add(self._trace(self.call), template, self.call)
        found = aligned(self.search.paths, namespace)
        self.search.explore()
        if len(self.search.paths) > 1:
            found = aligned(self.search.paths, namespace)
        #: Those of the exported call itself.
        self.trace, self.interface = found[0]
        self._interfaces = {p: each for p, (_, each) in zip(self.search.paths, found, strict=True)}
        #: The random generators that any path draws from.
        self.generators = [*{g for path in self.search.paths for g in path.trace.generators}]

    def _trace(self, call: Call) -> Trace:
        engine = self._engine
        if isinstance(engine.subject, StoredModel):
            return _stored_trace(engine, call)
        if self._calibrated and engine.dynamic:
            raise ArchiveError(
                "Int8(samples) quantizes for fixed shapes. Export without Options(dynamic=...), or "
                'with precision="int8".'
            )
        # A trace that follows the numbers read from tensors serves more inputs than a fixed one.
        found = engine.subject.trace(call, lambda: "it is exported", varying=not self._calibrated)
        found.outputs.clear()
        found.state.forget("os.environ")  # The libraries that write a file add variables to it.
        if given := found.traits.addresses.arguments:
            raise ArchiveError(
                f"The model tests the address of {call.flat.structure.node_paths[given[0]]}, which "
                "an exported file cannot do. Pass the outcome as an argument."
            )
        if own := [node for node, owner in found.traits.identities.items() if owner is not None]:
            raise ArchiveError(
                f"The model can tell that {call.flat.structure.node_paths[own[0]]} is a tensor "
                "that it knows, which an exported file cannot do. Pass its clone()."
            )
        return found

    def inputs(self, call: Call) -> list[Tensor]:
        """Return the file's inputs for a call."""
        trace = dataclasses.replace(self.trace, inputs=self.interface.sources)
        return [x.clone(memory_format=torch.contiguous_format) for x in inputs_of(trace, call)]

    def trials(self) -> Iterator[list[Tensor]]:
        """Yield inputs to try a file on: those of each path, and the first's at other sizes."""
        first, *others = self.search.paths
        yield from (self.inputs(path.call) for path in (first, *others))
        yield from map(
            self.inputs, filter(first.runs, self.search.neighbours(first, to_bound=True))
        )

    def body(self, paths: Sequence[TracedPath] | None = None) -> Body:
        """Merge the paths where they can be, and branch where they cannot."""
        paths = paths or self.search.paths
        if len(paths) == 1:
            return self._interfaces[paths[0]]
        if merged := self._merged(paths):
            return merged
        # A path was traced only if its call fails a test of each earlier one.
        first, *later = paths
        failed = {path: first.failure(path.call) for path in later}
        check = min(filter(None, failed.values()))
        then = [first, *(path for path in later if failed[path] is not check)]
        otherwise = [path for path in later if failed[path] is check]
        return Branch(
            self._test(first, check), origin_of(check), self.body(then), self.body(otherwise)
        )

    def only_leaf(self, body: Body, suffix: str) -> Interface:
        """Return the exported call's program, for a format that holds one. Report the others."""
        leaf = leaf_for(body, self.inputs(self.call))
        first, *later = self.search.paths
        for path in later:
            check = first.failure(path.call)
            if check and leaf_for(body, self.inputs(path.call)) is not leaf:
                why = f"{origin_of(check)} leads to two programs, and a {suffix} file holds one."
                for axis in path.via or [None]:
                    self.search.report(axis, f"{why} Use .pt2 or .onnx.")
        return leaf

    def _merged(self, paths: Sequence[TracedPath]) -> Interface | None:
        interfaces = [self._interfaces[path] for path in paths]
        tested = {*self.search.tested_masks, *self._numbers}
        known = [n for n, source in enumerate(self.interface.sources) if source in tested]
        for general, merged in merge([Weighted(x.program, x.weights) for x in interfaces], known):
            if all(self._serves(merged, path) for path in paths):
                program, weights = merged
                return dataclasses.replace(interfaces[general], program=program, weights=[*weights])
        return None

    def _serves(self, merged: Weighted, path: TracedPath) -> bool:
        """Whether the conditions of a merged program let a path's calls pass."""
        program, weights = merged
        checks = [node for node in program.operations if node.target in CHECKS]

        def fails(call: Call) -> bool:
            found = failed_check(program, [*weights, *self.inputs(call)], checks)
            return found is not None and path.runs(call)

        if any(map(fails, (path.call, *self.search.neighbours(path)))):
            return False
        own, generators = self._interfaces[path], path.trace.generators
        try:
            outputs = Sample.of(program, weights, own.examples, generators).expected
        except (RuntimeError, IndexError):  # The general path's operations refuse these sizes.
            return False
        return Sample.of(own.program, own.weights, own.examples, generators).agrees(outputs, FINE)

    def _test(self, path: TracedPath, check: fx.Node) -> Interface:
        """Return a program that gives whether one of a path's checks holds."""
        interface = self._interfaces[path]
        program = interface.program.copy()
        listed = (
            [n for n in p.operations if n.target in CHECKS] for p in (path.trace.program, program)
        )
        writer = ConditionWriter(program, interface.weights)
        holds = writer.all_of([writer.condition(dict(zip(*listed, strict=True))[check])])
        program.graph.output_node().args = ([holds],)
        needed = ancestors([holds])
        weights = [
            x for n, x in zip(program.weights, interface.weights, strict=True) if n in needed
        ]
        for node in reversed([*program.weights, *program.operations]):
            if node not in needed:
                program.graph.erase_node(node)
        program = dataclasses.replace(program, weight_count=len(weights))
        return dataclasses.replace(
            interface, program=program, weights=weights, output_names=["test"]
        )


def _stored_trace(engine: Engine, call: Call) -> Trace:
    """Return the trace that a loaded model runs for a call."""
    tried: list[Trace] = []

    def run_for(variant: Variant) -> Run:
        def run(*inputs: Tensor) -> Sequence[Tensor]:
            with rehearsal(variant.trace.generators):
                return variant.bound(*copy_written(variant.trace.program, inputs))

        tried.append(variant.trace)
        return run

    engine.answer(*call.with_tensors({}), Substitute(run_for, has_effects=False))
    return tried[-1]
