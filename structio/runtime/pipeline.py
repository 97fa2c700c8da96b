"""The root object behind a wrapper, and the stages that the options put in front of its engine.

A call passes through these, from the outside in. With none of them it goes straight to the engine.

1. The hooks on the wrapper.
2. The wrapper's own random stream, with `random_seed`.
3. The fallback, which runs the model itself if a later stage refuses the call.
4. Buckets, which pad the call and trim its result.
5. Batching, which splits the call into steps and joins their results.
"""

import collections
import functools
import logging
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from structio.errors import DeviceError, Error, SignatureError, TraceError
from structio.executors.protocol import extras_of
from structio.locks import new_lock
from structio.ops.hints import tracing
from structio.options import Int8, Options
from structio.runtime.batching import Batching, check_steps
from structio.runtime.buckets import bucketing
from structio.runtime.call_hooks import Hooks, call_with_hooks
from structio.runtime.engine import Engine, Validator
from structio.runtime.keep_float import with_every_name
from structio.runtime.methods.parts import Parts
from structio.runtime.methods.redirects import unredirected
from structio.runtime.methods.router import Router
from structio.runtime.subject import Args, Function, Kwargs, LiveModel, Stage, Subject
from structio.runtime.variant import Variant
from structio.torch_private.dynamo import needs_one_graph, not_compiled
from structio.torch_private.generators import default_generators

if TYPE_CHECKING:
    from structio.report.report import Report

logger = logging.getLogger("structio")

#: A fallback logs no more causes than this, since a message may name each new size.
_MAX_CAUSES = 100


class Pipeline:
    """All that a wrapper holds: the model's engine, the stages in front of it, and its parts."""

    def __init__(self, subject: Subject, options: Options) -> None:
        options = with_every_name(options, subject)
        # `Options` cannot tell, since a loaded model's `dynamic` comes from its file.
        if options.merge_calls > 1 and options.dynamic is False:
            raise Error(
                "merge_calls needs sizes that vary, since a batch has more rows than a call. "
                "Use Options(dynamic=True, merge_calls=...)."
            )
        self.subject, self.options = subject, options
        self.hooks = Hooks()
        self.engine = engine = Engine(subject, options, _validators(options))
        self.batching, self.buckets, inner = reshaping_stages(engine, engine.answer)
        self._stream = None if options.random_seed is None else _RandomStream(options.random_seed)
        #: Takes a call through every stage but the hooks.
        self.answer = self._outer_stages(engine, inner)
        #: Makes a call without hooks.
        self.forward = functools.partial(self.call, Hooks())
        self.parts = Parts(engine, self._outer_stages)
        self.router = Router(self.parts, functools.partial(self.call, self.hooks), self.forward)
        # Each of these has to see the call as one program.
        whole = self.batching or self.buckets or self._stream or isinstance(options.precision, Int8)
        if self.parts.automatic and not whole:
            engine.on_variant = self.router.consider_split
        self._is_like_model = isinstance(subject, LiveModel) and not (self.batching or self._stream)
        self._compile_stored()

    def _outer_stages(self, engine: Engine, inner: Stage) -> Stage:
        """Add the stages that the calls of methods and submodules pass through too."""
        if self.options.fallback:
            inner = _falling_back(engine, inner)
        return self._stream.around(inner) if self._stream else inner

    def call(self, hooks: Hooks, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call with hooks. `torch.compile` can read this, unlike `answer`."""
        if len(hooks) > 0:  # `torch.compile` of torch 2.13 does not guard a test of truth.
            return call_with_hooks(hooks, self.subject.model, self.forward, args, kwargs)
        if is_dynamo_compiling() and self.joins_graph():
            return self.subject.call(*args, **kwargs)
        return self.answer(args, kwargs)

    def joins_graph(self) -> bool:
        """Whether `torch.compile` is to take in the model, since it may not break its graph."""
        return self._is_like_model and needs_one_graph()

    def engines(self) -> list[Engine]:
        return [self.engine, *self.parts.engines().values()]

    def variants(self) -> list[Variant]:
        return [variant for engine in self.engines() for variant in engine.cache.variants()]

    def current_parts(self) -> dict[str, Engine]:
        """Return the engines of the methods and submodules that the model still has, by path."""
        self._compile_stored()
        return self.parts.current()

    def _compile_stored(self) -> None:
        if not isinstance(self.subject, LiveModel):
            for engine in (self.engine, *self.parts.current().values()):
                engine.compile_stored(engine.cache)

    def _first_step(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return self.batching.split(args, kwargs)[0] if self.batching else (args, kwargs)

    def compile(self, args: Args, kwargs: Kwargs) -> None:
        if self.buckets:
            races = self.options.executor == "auto"
            self.buckets.warm_up(args, kwargs, then=self._prepare if races else None)
        else:
            self._prepare(args, kwargs)

    def _prepare(self, args: Args, kwargs: Kwargs) -> None:
        self.engine.prepare(*self._first_step(args, kwargs))

    def explain(self, args: Args, kwargs: Kwargs) -> str:
        try:
            if self.buckets:
                args, kwargs = self.buckets.padded(args, kwargs)
            return self.engine.explain(*self._first_step(args, kwargs))
        except Error as error:
            return f"This call would be refused. {error}"

    def unload(self) -> None:
        """Release the loaded weights, with the programs for batches, which have their own."""
        for variant in self.variants():
            variant.unload()
        for family in (each for engine in self.engines() for each in engine.cache.families):
            if family.merger:
                family.merger.planner.reset()

    def destroy(self) -> None:
        self.engine.destroy()
        self.parts.destroy()
        self.router.destroy()
        if self.buckets:
            self.buckets.reset()

    def report(self) -> "Report":
        """Add up the reports of the executables that the latest call ran on its first replica."""
        if any(family.run_split for family in self.engine.cache.families):
            raise DeviceError(
                "The model has been split, so no one report covers a call. Wrap it without "
                "Options(dynamic=True), or wrap the submodule that you want a report of."
            )
        latest = max(reversed(self.variants()), key=operator.attrgetter("used"))
        steps = [latest] * self.options.device_iterations
        if self.batching and self.batching.latest:
            steps = [variant() or latest for variant in self.batching.latest]
        reports: list[Report] = []
        counts = collections.Counter(id(variant.executable) for variant in steps)
        for key, executable in {id(v.executable): v.executable for v in steps}.items():
            report = extras_of(executable).report
            if report is None:
                raise DeviceError(
                    f"{type(self.engine.executor).__name__} keeps no cycle counts or latencies. "
                    'Use Options(executor="simulator") or a structio.Simulator(profile).'
                )
            reports.append(report(counts[key], self.options.replication_factor))
        return functools.reduce(operator.add, reports)


def reshaping_stages(
    engine: Engine, inner: Stage
) -> tuple[Batching | None, bucketing.Buckets | None, Stage]:
    """Put batching and buckets in front of `inner`, where the engine's options ask for them.

    Return them, and the stage that then comes first.
    """
    options, batching, buckets = engine.options, None, None
    if options.device_iterations * options.replication_factor > 1:
        batching = Batching(engine.subject, options, inner)
        inner = batching.answer
    if options.buckets:
        buckets = bucketing.Buckets(engine, inner)
        inner = buckets.answer
    return batching, buckets, inner


def _validators(options: Options) -> list[Validator]:
    validators: list[Validator] = []
    if options.device_iterations * options.replication_factor > 1:
        validators.append(functools.partial(check_steps, options))
    if options.buckets:
        validators.append(bucketing.vet)
    return validators


def _falling_back(engine: Engine, inner: Stage) -> Stage:
    """Answer a call that structio refuses by running the model itself."""
    logged: set[str] = set()

    @not_compiled
    def answer(args: Args, kwargs: Kwargs) -> Any:
        try:
            return inner(args, kwargs)
        except (SignatureError, TraceError, DeviceError) as error:
            if tracing.active:
                raise
            # Calls that differ from the compiled one in the same arguments have one cause.
            mismatches = error.mismatches if isinstance(error, SignatureError) else []
            cause = " ".join(mismatch.path for mismatch in mismatches) or str(error)
            if cause not in logged and len(logged) < _MAX_CAUSES:
                logged.add(cause)
                logger.warning("Running %s eagerly. %s", engine.name, error)
        engine.counts.fallbacks += 1
        return unredirected(engine.subject.call, *args, **kwargs)

    return answer


class _RandomStream:
    """Takes the place of the state of torch's default generators during each call."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: dict[torch.Generator, torch.Tensor] = {}
        self._lock = new_lock()

    def around(self, inner: Function) -> Function:
        return functools.partial(self._answer, inner)

    @not_compiled
    def _answer(self, inner: Function, *call: object) -> Any:
        if tracing.active:
            return inner(*call)
        generators = default_generators()
        with self._lock:
            outer = [generator.get_state() for generator in generators]
            for generator in generators:
                if generator in self._states:
                    generator.set_state(self._states[generator])
                else:
                    generator.manual_seed(self._seed)
            try:
                return inner(*call)
            finally:
                for generator, state in zip(generators, outer, strict=True):
                    self._states[generator] = generator.get_state()
                    generator.set_state(state)
