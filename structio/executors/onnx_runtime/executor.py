"""Compile each stage of a program to an ONNX Runtime session."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import metadata, util
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import fx

from structio import ops
from structio.errors import DeviceError, Error, import_extra
from structio.executors.disk_cache import DiskCache
from structio.executors.onnx_runtime.binding import generate_run
from structio.executors.onnx_runtime.form import (
    INT8_KERNELS,
    INT8_WEIGHT_LIMIT,
    Form,
    Translation,
    cannot_run,
)
from structio.executors.onnx_runtime.optimizers import disabled_optimizers
from structio.executors.onnx_runtime.session import (
    Settings,
    load_runtime,
    open_session,
    provider_names,
)
from structio.executors.onnx_runtime.timing import Profiler
from structio.executors.protocol import Context, Executable, Run
from structio.executors.staging import Stage, Staged, add_guards, needs_host
from structio.executors.staging.split import single_operations
from structio.executors.timing import Inputs, Timing
from structio.program import Program, has_side_effect, passes, spec_of
from structio.state.weights import Weights
from structio.torch_private.operators import Operator, argument_named, schema_of

_CPU = "CPUExecutionProvider"
#: A stage whose every result is smaller than this gets no thread pool of its own.
_TINY = 4096
#: Unless it is a stable sort, these order equal elements by no rule that another kernel can copy.
_BREAK_TIES = ("aten::topk", "aten::kthvalue", "aten::sort")


@dataclass(frozen=True, eq=False)
class OnnxRuntime:
    """Runs programs on ONNX Runtime."""

    #: Execution providers in order of preference: names, or pairs of a name and its options.
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = (_CPU,)
    _: KW_ONLY
    #: Threads for one run. By default, as many as torch has when the session opens.
    threads: int | None = None
    #: Session configuration entries, such as "session.intra_op.allow_spinning".
    config: Mapping[str, str] = field(default_factory=dict)
    #: Further operations that torch runs between sessions: "namespace::name", or a whole namespace.
    host_operations: Sequence[str] = ()

    int8_weight_limit: ClassVar[int] = INT8_WEIGHT_LIMIT

    def __post_init__(self) -> None:
        for name in ("providers", "host_operations"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        if not self.providers:
            raise Error("OnnxRuntime needs at least one execution provider.")
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise Error(f"threads must be a positive integer, not {self.threads!r}.")

    @property
    def provider_names(self) -> list[str]:
        return provider_names(self.providers)

    def compile(self, program: Program, context: Context) -> Executable:
        available = load_runtime().get_available_providers()
        for name in self.provider_names:
            if name not in available:
                raise DeviceError(
                    f"This build of ONNX Runtime has no {name}. It has: {', '.join(available)}."
                )
        cache = DiskCache.of(context)
        program = add_guards(ops.decompose(program, keep=INT8_KERNELS), self._on_host)
        return _Executable(
            program, lambda stage: _CompiledStage(self, stage, cache).bind, self._on_host
        )

    def _on_host(self, node: fx.Node) -> bool:
        if not isinstance(node.target, Operator):
            return False
        space, name = node.target.namespace, schema_of(node.target).name
        stable = argument_named(node.target, node.args, node.kwargs, "stable")
        chosen = {"torchvision", *self.host_operations}
        if (name in _BREAK_TIES and not stable) or space in chosen or name in chosen:
            return True
        return needs_host(node) if space == "aten" else has_side_effect(node)


class _Executable(Staged):
    @property
    def program(self) -> Program:
        """For inspection. The runtime makes these rewrites itself, and faster, on opening."""
        return passes.simplify(super().program)

    def time_operations(self, weights: Weights, calls: Inputs) -> list[list[Timing]]:
        profiler = Profiler(self._program)
        binders: Any = self._binders
        stages = [functools.partial(bind, profiler=profiler) for bind in binders]
        return profiler.time(lambda: self.link(weights, stages, profiler.watch_host), calls)


class _CompiledStage:
    """A stage's ONNX models. They hold no weights, so new weights need only a new session."""

    def __init__(self, executor: OnnxRuntime, stage: Stage, cache: DiskCache) -> None:
        self._executor, self._stage, self._cache = executor, stage, cache
        self._models: dict[Form, Translation] = {}

    def bind(self, weights: Weights, profiler: Profiler | None = None) -> Run:
        indices = self._stage.weights
        live = tuple(i for i, index in enumerate(indices) if not weights.watchable(index))
        tensors = [
            weights.live(index) if i in live else weights.borrow(index)
            for i, index in enumerate(indices)
        ]
        narrow = tuple(
            i
            for i, tensor in enumerate(tensors)
            if tensor.dtype is torch.int8 and i not in live and _is_narrow(tensor)
        )
        native_half = self._executor.provider_names != [_CPU]
        form = Form(live, narrow, native_half, careful=self._stage.program.exact)
        careful = functools.cache(
            lambda: self._open(form._replace(careful=True), tensors, None, profiler)
        )
        return self._open(form, tensors, careful, profiler)

    def _open(
        self, form: Form, weights: Sequence[torch.Tensor], careful: Any, profiler: Profiler | None
    ) -> Run:
        program, executor = self._stage.program, self._executor
        if form not in self._models:
            key = ("onnxruntime", _translator_version(), program, form)
            data = self._cache.fetch(key, lambda: _translate(program, form).to_bytes())
            self._models[form] = Translation.from_bytes(data)
        names, model = self._models[form]
        baked = {name: weights[int(name[1:])] for name in names}
        settings = Settings(
            executor.providers,
            1 if _is_tiny(program) else executor.threads or torch.get_num_threads(),
            executor.config,
            dynamic=program.dynamic,
            profile=profiler.new_folder() if profiler else None,
        )
        session = None
        if not program.exact:
            disabled = disabled_optimizers(program, list(baked.values()))
            # An optimizer may make a graph that the runtime then refuses.
            with contextlib.suppress(Exception):
                session = open_session(model, baked, settings._replace(disabled=disabled))
        try:
            session = session or open_session(model, baked, settings)
        except DeviceError:
            raise
        except Exception as error:
            raise self._blame(form, error) from error
        run = generate_run(session, program, {i: weights[i] for i in form.live}, careful)
        if profiler and settings.profile:
            return profiler.watch_session(run, session, program, settings.profile)
        return run

    def _blame(self, form: Form, error: Exception) -> DeviceError:
        """Find the operation that the runtime refuses, by offering it each one alone."""
        for node, alone in single_operations(self._stage.program):
            model = _translate(alone, form._replace(live=tuple(range(alone.weight_count)))).model
            try:
                open_session(model, {}, Settings(self._executor.providers))
            except Exception as refusal:
                return cannot_run(node, refusal)
        return DeviceError(f"ONNX Runtime cannot load the program: {error}")


def _translate(program: Program, form: Form) -> Translation:
    # Imported here: it takes longer than all else in a start from a warm cache.
    from structio.executors.onnx_runtime.translate import translate

    return translate(program, form)


def _is_narrow(weight: torch.Tensor) -> bool:
    return not ((weight > INT8_WEIGHT_LIMIT) | (weight < -INT8_WEIGHT_LIMIT)).any()


def _is_tiny(program: Program) -> bool:
    nodes = [*program.weights, *program.inputs, *program.operations]
    tensors = [node for node in nodes if hasattr(node.meta.get("spec"), "numel")]
    return all(spec_of(node).numel < _TINY for node in tensors)


@functools.cache
def _translator_version() -> tuple[str, ...]:
    """Name all the code that a translation depends on, without importing it."""
    if not util.find_spec("onnxscript"):
        import_extra("onnxscript", "onnxruntime")
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    libraries = (torch.__version__, load_runtime().__version__, metadata.version("onnxscript"))
    return (digest.hexdigest(), *map(str, libraries))
