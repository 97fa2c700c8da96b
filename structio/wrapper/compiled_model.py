"""The object that users hold."""

import copy
import datetime
import functools
import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle
from typing_extensions import ParamSpec, Self

from structio.errors import Error
from structio.options import FIXED_OPTIONS, Options, read_only
from structio.poptorch_names import OMITTED_METHODS, refuse_name
from structio.runtime.builder import Traced, traced_program
from structio.runtime.call_hooks import Hook, Hooks, hooked_arguments, register
from structio.runtime.methods.redirects import unredirected
from structio.runtime.pipeline import Pipeline
from structio.runtime.subject import Args, Kwargs, LiveModel, Subject
from structio.torch_private.dynamo import not_compiled, only_inlined
from structio.wrapper.views import ModuleView, StoredPart, view_of

if TYPE_CHECKING:
    from structio.report.report import Report

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Latency = tuple[float, float, float]


class _CacheCounts(NamedTuple):
    #: Runs that needed no trace.
    hits: int
    traces: int
    compiles: int
    signatures: int
    variants: int


class CacheInfo(_CacheCounts):
    """Counts over a wrapper's life, then what it holds now."""

    #: The calls that ran eagerly, under `Options(fallback="eager")`. It is no item of the tuple.
    fallbacks = 0
    #: The calls that ran with others, under `Options(merge_calls=...)`. Nor is this.
    merged = 0

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, fallbacks={self.fallbacks}, merged={self.merged})"


class CompiledModel(Generic[P, R]):
    """A model whose calls run compiled. Other attributes are the model's own."""

    __slots__ = ("__dict__", "__weakref__", "_hooks", "_methods", "_pipeline")
    _hooks: Hooks
    #: By name, what was last given out for each of the model's methods, since that is slow to make.
    _methods: dict[str, Any]
    _pipeline: Pipeline

    def __init__(self, pipeline: Pipeline) -> None:
        object.__setattr__(self, "_pipeline", pipeline)
        object.__setattr__(self, "_hooks", pipeline.hooks)
        object.__setattr__(self, "_methods", {})

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        if self._hooks or is_dynamo_compiling():
            result = self._pipeline.call(self._hooks, *args, **kwargs)
        else:
            result = self._pipeline.answer(args, kwargs)
        return result

    @property
    def model(self) -> Any:
        return self._pipeline.subject.model

    @property
    def options(self) -> Options:
        """The options in force, which cannot be changed. Their `clone()` can."""
        return read_only(self._pipeline.options)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """As on a module, but `hook` is not traced: it runs in Python before each call."""
        return register(self._hooks, Hook(hook, True, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """As on a module, but `hook` is not traced: it runs in Python after each call."""
        return register(self._hooks, Hook(hook, False, with_kwargs, always_call), prepend)

    def compile(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Compile for these arguments, and for every bucket, without making the call."""
        self._pipeline.compile(*self._hooked(args, kwargs))

    def _hooked(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments that the model would get from the wrapper's pre-hooks."""
        return hooked_arguments(self._hooks, self.model, args, kwargs)

    def isCompiled(self) -> bool:
        return bool(self._pipeline.variants())

    def destroy(self) -> None:
        """Release the executables. The next call traces again, and may have another signature."""
        self._pipeline.destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def cache_info(self) -> CacheInfo:
        counts, held = self._pipeline.engine.counts, self._pipeline
        signatures = sum(len(engine.cache.families) for engine in held.engines())
        hits = counts.runs - counts.misses
        info = CacheInfo(hits, counts.traces, counts.compiles, signatures, len(held.variants()))
        info.fallbacks, info.merged = counts.fallbacks, counts.merged
        return info

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Say whether this call would hit the cache, trace or be refused, and why."""
        return self._pipeline.explain(*self._hooked(args, kwargs))

    def program(self, *args: P.args, **kwargs: P.kwargs) -> Traced:
        """Trace this call, and return its `Program` with the weights and inputs that it takes."""
        engine, given = self._pipeline.engine, self._hooked(args, kwargs)
        with engine.lock:
            return traced_program(engine.subject, engine.bind(*given), engine.dynamic)

    def save(
        self,
        filename: str | os.PathLike[str],
        export_model: bool = True,
        save_rng_state: bool = True,
    ) -> None:
        """Write every compiled signature and the weights to one file, for `structio.load`.

        The two flags are PopTorch's, and make no difference.
        """
        from structio.archive.saving import refuse_hiding, save

        refuse_hiding(self.model, filename)
        self._require_compiled("save")
        save(self._pipeline, filename)

    def compileAndExport(
        self, filename: str | os.PathLike[str] | None = None, /, *args: Any, **kwargs: Any
    ) -> None:
        """`compile`, then `save`. If no path comes first, the keyword `filename` gives it."""
        from structio.archive.saving import refuse_other_format, save

        if filename is None and (filename := kwargs.pop("filename", None)) is None:
            raise Error("compileAndExport() needs the path to save to, as its first argument.")
        kwargs.pop("export_model", None)
        refuse_other_format(filename)
        self.compile(*args, **kwargs)
        save(self._pipeline, filename)

    def _require_compiled(self, action: str) -> None:
        if not self.isCompiled():
            raise Error(f"{action}() needs a compiled model. Call the model, or compile(), first.")

    def isAttachedToDevice(self) -> bool:
        return any(variant.loaded for variant in self._pipeline.variants())

    def attachToDevice(self) -> None:
        """Load the weights again after `detachFromDevice`."""
        self._require_compiled("attachToDevice")
        if self.isAttachedToDevice():
            raise Error("The model is already attached to its device.")
        self.copyWeightsToDevice()

    def detachFromDevice(self) -> None:
        """Release the loaded weights and keep the executables. The next call attaches again."""
        self._require_compiled("detachFromDevice")
        if not self.isAttachedToDevice():
            raise Error("The model is not attached to a device.")
        self._pipeline.unload()

    def copyWeightsToDevice(self) -> None:
        """Load changed weights now. Otherwise the next call does."""
        from structio.archive.loading import blaming_invalid_file

        self._require_compiled("copyWeightsToDevice")
        with blaming_invalid_file(self._pipeline.subject):
            for variant in self._pipeline.variants():
                variant.refresh()

    def copyWeightsToHost(self) -> None:
        """Nothing is left to copy: each call writes the buffers that it changes to the model."""
        self._require_compiled("copyWeightsToHost")

    def compilationTime(self) -> datetime.timedelta:
        """The time spent so far in tracing, compiling and first loading weights."""
        self._require_compiled("compilationTime")
        return datetime.timedelta(seconds=self._pipeline.engine.counts.compile_seconds)

    def report(self) -> "Report":
        """The simulator's estimates for the latest call."""
        self._require_compiled("report")
        return self._pipeline.report()

    def cycleCount(self) -> int:
        return self.report().cycles

    def getLatency(self) -> Latency:
        return self._latency("latency")

    def getHostIpuLatency(self) -> Latency:
        return self._latency("host_to_device_latency")

    def getComputeLatency(self) -> Latency:
        return self._latency("compute_latency")

    def getIpuHostLatency(self) -> Latency:
        return self._latency("device_to_host_latency")

    def _latency(self, name: str) -> Latency:
        return getattr(self.report(), name) if self.isCompiled() else (0.0, 0.0, 0.0)

    @only_inlined
    def __getattr__(self, name: str) -> Any:
        # Where `torch.compile` takes the model into its graph, it needs the real attribute.
        if is_dynamo_compiling() and len(self._hooks) == 0 and self._pipeline.joins_graph():
            return getattr(self.model, name)
        return self._look_up(name)

    @not_compiled
    def _look_up(self, name: str) -> Any:
        """Return one of the model's attributes, or what runs it with its calls compiled."""
        if name in CompiledModel.__slots__ or name == "__wrapped__":
            raise AttributeError(name)
        pipeline = self._pipeline
        subject = pipeline.subject
        if name == "__signature__":
            return subject.parameters.signature
        if not isinstance(subject, LiveModel) and pipeline.parts.lead_through(name):
            return StoredPart(pipeline.parts, name)
        if name in OMITTED_METHODS and not hasattr(subject.model, name):
            refuse_name("The wrapper", name, OMITTED_METHODS)
        value = unredirected(getattr, subject.model, name)
        known = self._methods.get(name)
        if known and type(value) is types.MethodType and value == known.__wrapped__:
            return known
        view = view_of(pipeline.router, name, value)
        if view is value or type(view) is ModuleView:
            return view

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = view(*args, **kwargs)
            return self if result is subject.model else result  # As after `eval()`.

        self._methods[name] = method
        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "options":
            raise Error(FIXED_OPTIONS)
        setattr(self.model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.model, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.model)})

    def __repr__(self) -> str:
        return f"structio.inferenceModel({self.model!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), (self._pipeline.subject, self._hooks)

    def __setstate__(self, state: tuple[Subject, Hooks]) -> None:
        subject, hooks = state
        type(self).__init__(self, Pipeline(subject, subject.options))
        self._hooks.update(hooks)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the model. The copy compiles for itself, on the same executor."""
        subject = self._pipeline.subject
        copied = memo[id(self)] = object.__new__(type(self))
        memo[id(subject.options)] = subject.options
        copied.__setstate__(copy.deepcopy((subject, self._hooks), memo))
        return copied

    def _structio_parts(self) -> dict[str, object]:
        """Say what the trace of a model that holds this wrapper relies on."""
        return {"model": self.model, "hooks": self._hooks}
