"""The path of one call: try the generated entries, or else bind, find or trace a variant, and run.

An entry checks a call, runs a variant and rebuilds the result. Every call goes through one, the
first included, so there is one code path for results and effects.
"""

import dataclasses
import functools
import logging
import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from structio import progress
from structio.dims import declared_sizes
from structio.errors import Error, SignatureError, TraceError
from structio.executors.protocol import Context, Executor
from structio.executors.registry import resolve_executor
from structio.interrupts import interruptible, raise_if_interrupted
from structio.locks import finished_before_forks, forks, new_lock, wait_for_fork
from structio.ops.hints import tracing
from structio.options import Options
from structio.program import CheckFailed
from structio.runtime import failures
from structio.runtime.builder import VariantBuilder
from structio.runtime.cache import Cache, Family, Lookup
from structio.runtime.call_hooks import compile_hooks
from structio.runtime.entry import Counts, Entry, Substitute, generate_entry
from structio.runtime.inlining import run_inlined
from structio.runtime.subject import Args, Kwargs, Subject
from structio.runtime.variant import Rejected, Variant, inputs_of
from structio.signature.binding import Call
from structio.signature.fast_check import MISS
from structio.signature.varying import loosened
from structio.state.weights import WeightStore
from structio.torch_private.dispatch import (
    dispatch_mode_count,
    foreign_mode,
    function_mode_count,
    in_jit_trace,
    unobserved,
)
from structio.torch_private.dynamo import not_compiled
from structio.trace.conditions import Cause, Conditions, MissKind
from structio.trace.python.collector import collecting_rarely
from structio.trace.result import Trace

if TYPE_CHECKING:
    from structio.runtime.merging.merger import Merger

logger = logging.getLogger("structio")

#: Sees a new trace and its call. It may add outputs, and raises if it cannot serve that trace.
Validator = Callable[[Trace, Call], None]

#: How often a call looks again after another thread has changed the model under it.
_ATTEMPTS = 200
#: Starting up may take this many traces, so fewer give no warning.
_MANY_TRACES = 10


class Engine:
    """Serves the calls of one callable: the model, or one of its methods or submodules."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        validators: Sequence[Validator] = (),
        main: "Engine | None" = None,
    ) -> None:
        """The stages in front of the engine give the `validators`.

        The engine of a method or submodule shares its executor, counts, lock and weights with the
        `main` one, which serves the model itself.
        """
        self.subject, self.options, self.main = subject, options, main
        self.executor: Executor = main.executor if main else resolve_executor(options.executor)
        self.counts: Counts = main.counts if main else Counts()
        #: Held while tracing, and while running a variant that changes the model.
        self.lock: threading.RLock = main.lock if main else new_lock()
        self.dynamic = options.dynamic is not False
        #: Told of each family that has gained a variant. It may split the family.
        self.on_variant: Callable[[Engine, Family], None] | None = main.on_variant if main else None
        self._validators = validators
        self._declared = (
            None if isinstance(options.dynamic, bool) else declared_sizes(options.dynamic)
        )
        #: How many of this engine's traces count towards the warning about too many.
        self._traces = 0
        self.destroy()

    def destroy(self) -> None:
        """Start with nothing compiled. Calls in flight finish with the old cache."""
        limit, main = self.options.max_signatures, self.main
        if limit is not None:  # Padding turns one of the caller's signatures into several.
            limit *= math.prod(len(bucket.sizes) for bucket in self.options.buckets)
        context = Context(self.options, main.builder.context.shared if main else {})
        self.builder: VariantBuilder
        self.builder = VariantBuilder(self.executor, self.subject, self.counts, context)
        self.cache: Cache = Cache(limit, main.cache.store if main else WeightStore())

    @not_compiled
    @finished_before_forks
    def answer(self, args: Args, kwargs: Kwargs, dry_run: Substitute | None = None) -> Any:
        """Return the result of a call. With `dry_run`, it has no effects and is not counted."""
        while forks and not tracing.active and wait_for_fork():
            pass
        if in_jit_trace():  # TorchScript would miss what an executor does outside torch.
            return self.subject.call(*args, **kwargs)
        failed: tuple[Rejected, ...] = ()
        cache = self.cache  # `destroy()` may replace it during the run.
        # An entry notices a dispatch mode by itself, but not a function mode.
        entries = () if function_mode_count() and foreign_mode() is not None else cache.fast
        for entry in entries:
            try:
                result = entry(args, kwargs, dry_run)
            except Rejected as failure:
                failed += (failure.without_frames(),)
                continue
            if result is not MISS:
                if entry is not entries[0]:
                    cache.promote(entry)
                return result
        if tracing.active:  # Another model is being traced, and its program includes this one.
            if self.subject.stored:
                return self._inline(args, kwargs)
            return self.subject.call(*args, **kwargs)
        try:
            result = self._find_and_run(args, kwargs, list(failed), dry_run)
        except (SignatureError, TraceError) as error:
            raise error.with_traceback(None) from error.__cause__
        if type(result) is not Family or result.run_split is None:
            return result
        if dry_run is not None:
            raise Error(
                f"This call of {self.name} is split, so its Python would run on every repeat, with "
                "its effects. Wrap and measure a submodule, or wrap the model without "
                "Options(dynamic=True)."
            )
        return result.run_split(args, kwargs)

    def _inline(self, args: Args, kwargs: Kwargs) -> Any:
        """Run a loaded model's program where another model's trace can see each operation."""
        failed: list[Rejected] = []
        while True:
            with self.lock, unobserved():
                found = self._look_up(self.bind(args, kwargs), failed)
            # A trace cannot take back the random numbers that a failed run has drawn.
            if found.variant is None or any(each.variant.trace.generators for each in failed):
                return self.subject.trace(found.call, functools.partial(failures.why_trace, found))
            try:
                return run_inlined(found.variant, found.call)
            except CheckFailed as error:
                failed.append(Rejected(found.variant, error))

    @interruptible
    def _find_and_run(
        self, args: Args, kwargs: Kwargs, failed: list[Rejected], dry_run: Substitute | None
    ) -> Any:
        """Return the result of a call that no entry took, or its family if that has been split.

        A split call runs the model's own Python, which must not happen under `interruptible`.
        """
        with self.lock:  # The first call imports modules, which a fork must not find half loaded.
            call = self.bind(args, kwargs)
        traced = False
        for _ in range(_ATTEMPTS):
            try:
                with self.lock:
                    found = self._look_up(call, failed)
                    if found.family.run_split:
                        found.cache.remove_from_fast(found.family)
                        return found.family
                    ready = found.variant if found.variant and found.variant.is_verified else None
                    if ready is None:
                        variant, outputs = self._build(found)
                        if found.variant is None and dry_run is None:
                            traced = True
                            self._review(found.family, variant)
                        # Compiling may have made the run already, to check its result.
                        substitute = dry_run or Substitute.returning(outputs)
                        result = self._add_entry(found, variant)(args, kwargs, substitute)
                if ready is not None:  # Outside the lock, so that calls run side by side.
                    result = self._run(found, ready, args, kwargs, dry_run)
            except Rejected as failure:
                failed.append(failure.without_frames())
                continue
            if result is not MISS:
                if traced:
                    self.counts.misses += 1
                return result
        raise Error(
            f"The arguments or the state of {self.name} change each time that they are looked at. "
            "A parser must yield alike tensors for one object every time."
        )

    @property
    def name(self) -> str:
        return self.subject.parameters.name

    def bind(self, args: Args, kwargs: Kwargs) -> Call:
        """Give each argument its name, take it apart, and mark the sizes that may vary."""
        call = self.subject.bind(args, kwargs)
        if not self.dynamic:
            return call
        # `Options.dynamic` names the model's arguments, which a method need not have.
        return loosened(call, self._declared, self.main is not None)

    def _look_up(self, call: Call, failed: Sequence[Rejected] = ()) -> Lookup:
        """Find the variant to try for a call, or raise if there is no room for its signature."""
        if (mode := foreign_mode()) is not None and not tracing.active:
            raise TraceError(
                f"{self.name} is called under the torch mode {type(mode).__name__}, which would "
                "not see the model's operations in a compiled program. Call the model itself."
            )
        cache, conditions = self.cache, Conditions.of(call, self.subject.sees_spelling())
        self.compile_stored(cache)
        family = cache.family_for(conditions.signature)
        if family is None:
            raise failures.signature_error(self.subject, self.options, cache, conditions.signature)
        return Lookup(
            cache, family, call, conditions, failed, *family.find(call, conditions, failed)
        )

    def compile_stored(self, cache: Cache) -> None:
        """Fill a new cache with the traces that came with a loaded model. It takes no others."""
        if self.subject.stored and not cache.families:
            variants = [Variant(*saved, cache.store) for saved in self.subject.stored]
            for variant in variants:
                self.builder.compile(variant)
            cache.fill(variants)

    def _run(
        self, found: Lookup, variant: Variant, args: Args, kwargs: Kwargs, dry: Substitute | None
    ) -> Any:
        for entry in found.cache.entries.get(variant, ()):
            if (result := entry(args, kwargs, dry)) is not MISS:
                found.cache.promote(entry)
                return result
        return self._add_entry(found, variant)(args, kwargs, dry)

    def _add_entry(self, found: Lookup, variant: Variant) -> Entry:
        noting = bool(self._validators)  # The stages that give those ask which variants ran.
        merger = self._merger(found)
        run = functools.partial(merger.run, variant) if merger else None
        entry = generate_entry(variant, found.call, self.counts, self.lock, noting, run)
        # An entry that is made under a dispatch mode would take calls under any other, such as the
        # mode of another model's trace.
        if not dispatch_mode_count():
            found.cache.keep(variant, entry)
        return entry

    def _merger(self, found: Lookup) -> "Merger | None":
        family, limit = found.family, self.options.merge_calls
        if limit > 1 and family.merger is None:
            # This is imported late, so that a program that does not merge does not wait for it.
            from structio.runtime.merging.merger import Merger
            from structio.runtime.merging.planning import Workshop

            with self.lock:
                parts = Workshop(
                    self.subject, self.builder, found.cache.store, self.counts, self.lock
                )
                family.merger = family.merger or Merger(parts, family.variants, limit)
        return family.merger

    def _plan_merging(self, found: Lookup, races: bool) -> list[str]:
        """Do now what merging a call would need. Return a sentence on it, if it applies."""
        family, call = found.family, found.call
        if (merger := self._merger(found)) is None or family.run_split:
            return []
        if self.options.random_seed is not None:
            return ["It would not be merged with other calls, because they share a random_seed."]
        from structio.runtime.merging.explaining import rehearse

        fitting = [v for v in family.variants if v.objection(call, found.conditions) is None]
        return [rehearse(merger.planner, fitting, call, races)] if fitting else []

    def _build(self, found: Lookup) -> tuple[Variant, Sequence[torch.Tensor] | None]:
        """Verify the stored variant that was found, or else trace a new one.

        Return the call's outputs too, if it has been run on the way.
        """
        if found.variant is not None:
            return found.variant, self._verify(found.variant, found.call)
        if self.options.fallback is None:
            return self._add_variant(found)
        with found.cache.remembering_refusals(found.call.flat.structure):
            return self._add_variant(found)

    def _add_variant(self, found: Lookup) -> tuple[Variant, Sequence[torch.Tensor] | None]:
        """Trace a call and compile it."""
        started = time.perf_counter()
        self._check_limit_before_tracing(found)
        with compile_hooks(), progress.waiting(f"compiling {self.name}"), collecting_rarely():
            trace, cause = self._trace(found)
            for validate in self._validators:
                validate(trace, found.call)
            if logger.isEnabledFor(logging.INFO):
                reason = failures.why_trace(found._replace(cause=cause, failed=()))
                logger.info("Traced %s, because %s.", self.name, reason)
            variant = Variant(found.conditions, trace, found.cache.store, cause)
            outputs = self._verify(variant, found.call)
        found.cache.add(found.family, variant)
        self.counts.compile_seconds += time.perf_counter() - started
        return variant, outputs

    def _verify(self, variant: Variant, call: Call) -> Sequence[torch.Tensor] | None:
        outputs = self.builder.verify(variant, variant.laid_out(call))
        variant.refresh()
        raise_if_interrupted()
        variant.is_verified = True
        return outputs

    def _trace(self, found: Lookup) -> tuple[Trace, Cause | None]:
        """Return a new trace, and what sets it apart from the others of its family."""
        family, why = found.family, functools.partial(failures.why_trace, found)
        varying = self.dynamic or family.varying
        # If a run failed because eager fails too, the model's own exception comes from here.
        trace = self.subject.trace(found.call, why, varying=varying)
        self.counts.traces += 1
        if not found.failed:
            if _is_state(found.cause) and not family.has_other_weights(trace):
                family.check_limit(self.name, found.cause, self.dynamic)
            return trace, found.cause
        cause = failures.diagnose(trace, found.failed)
        if isinstance(cause, Rejected):
            return self._retry_exactly(found.cache, trace, cause), cause.variant.cause
        if cause.kind is MissKind.VALUES and not varying:
            # A value that differed once is likely to again, so follow it from now on.
            trace = self.subject.trace(found.call, why, varying=True)
            family.varying = True
        family.check_limit(self.name, cause, self.dynamic)
        return trace, cause

    def _check_limit_before_tracing(self, found: Lookup) -> None:
        """Refuse a call whose cause has cost too many traces, if that is known without one.

        Only a trace shows why a run failed, or that the model's state selects other weights.
        """
        if not found.failed and not _is_state(found.cause):
            found.family.check_limit(self.name, found.cause, self.dynamic)

    def _retry_exactly(self, cache: Cache, trace: Trace, failure: Rejected) -> Trace:
        """Handle a run that failed though eager takes the same path.

        If a check failed, rounding decided it, so the trace is compiled with no optional rewrites.
        """
        # An executor that "auto" chose gives way to the host, however it failed.
        chosen = failure.variant.race and failure.variant.race.leader != "host"
        retry = chosen or isinstance(failure.error, CheckFailed)
        if failure.variant.trace.program.exact or not retry:
            raise failures.device_error(type(self.executor).__name__, failure) from failure.error
        cache.drop(failure.variant)
        return dataclasses.replace(trace, program=dataclasses.replace(trace.program, exact=True))

    def _review(self, family: Family, variant: Variant) -> None:
        """After a call's trace, split the module or warn the user if traces cost too much."""
        if self.on_variant:
            self.on_variant(self, family)
        other_weights = _is_state(variant.cause) and family.has_other_weights(variant.trace)
        if family.run_split or other_weights or self.options.buckets:
            return
        self._traces += 1
        counts = self.counts
        if self._traces >= _MANY_TRACES and counts.is_wasteful() and not counts.warned:
            counts.warned = True
            why = failures.why_latest(self.cache, family, self.dynamic)
            message = (
                f"{self.name} has been traced {counts.traces} times in {counts.runs + 1} calls, "
                f"which took {counts.compile_seconds:.1f} s, more than it has saved. {why}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=6)

    @interruptible
    def prepare(self, args: Args, kwargs: Kwargs) -> Variant:
        """Compile for a call without making it, and decide its race if it has one."""
        with self.lock:
            found = self._look_up(self.bind(args, kwargs))
            variant = found.variant
            try:
                if variant is None or not variant.is_verified:
                    variant, _ = self._build(found)
            except Rejected as failure:  # A stored variant, whose checks these values do not pass.
                return failure.variant
            if not found.cache.entries[variant]:
                self._add_entry(found, variant)
        if variant.race:
            variant.race.decide_now(inputs_of(variant.trace, variant.laid_out(found.call)))
        self._plan_merging(found, races=True)
        return variant

    def explain(self, args: Args, kwargs: Kwargs) -> str:
        """Say what a call would do, or raise the error that it would be refused with."""
        with self.lock:
            found = self._look_up(self.bind(args, kwargs))
            if found.variant is None:
                self._check_limit_before_tracing(found)
            return " ".join([failures.explain(found), *self._plan_merging(found, races=False)])


def _is_state(cause: Cause | None) -> bool:
    return cause is not None and cause.kind is MissKind.STATE
