"""One stage of a program: its ONNX models, and the sessions that run them."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata, util
from typing import Any

import torch
from torch import fx

from structio.errors import DeviceError, import_extra
from structio.executors.disk_cache import DiskCache
from structio.executors.onnx_runtime.binding import SizesRefused, generate_run
from structio.executors.onnx_runtime.common import (
    Translation,
    TranslationOptions,
    cannot_run,
    fits_any_float,
    narrow_weights,
)
from structio.executors.onnx_runtime.optimizers import disabled_optimizers
from structio.executors.onnx_runtime.session import (
    CPU,
    SessionSettings,
    load_runtime,
    open_session,
    provider_names,
    runtime_release,
)
from structio.executors.onnx_runtime.sharing import Packers, SharingRun, shares
from structio.executors.onnx_runtime.timing import Profiler
from structio.executors.protocol import Run
from structio.executors.staging import Stage
from structio.interrupts import interruptible, is_interrupt, raise_if_interrupted
from structio.locks import new_lock
from structio.ops import per_row
from structio.program import Program, TensorSpec
from structio.program.graph import call_target
from structio.program.operators import MATRIX_PRODUCTS
from structio.program.passes.editing import aten, calls, shape_of
from structio.program.sizes import fixed, product, varies
from structio.state.weights import Weights
from structio.torch_private.storage import address
from structio.verify import find_culprit

#: A stage whose every result is smaller than this gets no thread pool of its own.
_TINY = 4096
#: In earlier releases, the fused kernels get some masks and some rounding to int8 wrong.
_FIRST_FUSING_RELEASE = 1, 26


class CompiledStage:
    """A stage's ONNX models. They hold no weights, so new weights need only a new session."""

    def __init__(
        self, stage: Stage, settings: SessionSettings, cache: DiskCache, packers: Packers | None
    ) -> None:
        self._stage, self._cache, self._packers = stage, cache, packers
        threads = 1 if _is_tiny(stage.program) else settings.threads
        self._settings = settings._replace(
            providers=[*map(_with_torchs_precision, settings.providers)],
            threads=threads,
            dynamic=stage.program.dynamic,
        )
        self._models: dict[TranslationOptions, Translation] = {}
        #: Held while a session opens, so that a fork waits for that. A run may open one too.
        self._lock = new_lock()

    def bind(self, weights: Weights, profiler: Profiler | None = None) -> Run:
        indices, program = self._stage.weights, self._stage.program
        live = tuple(i for i, index in enumerate(indices) if not weights.watchable(index))
        tensors = [
            weights.live(index) if i in live else weights.borrow(index)
            for i, index in enumerate(indices)
        ]
        native_half = provider_names(self._settings.providers) != [CPU]
        narrow = narrow_weights(tensors, live)
        fused = not native_half and runtime_release() >= _FIRST_FUSING_RELEASE
        kernels = ((i, w) for i, w in enumerate(tensors) if w.dim() > 2 and i not in live)
        finite = tuple(i for i, kernel in kernels if fits_any_float(kernel))
        options = TranslationOptions(live, narrow, native_half, program.exact, fused, finite)
        matrices = {
            address(tensor): tensor.nbytes
            for i, (node, tensor) in enumerate(zip(program.weights, tensors, strict=True))
            if i not in live and tensor.dtype is torch.float32 and _is_multiplied(node)
        }
        sharing = self._packers if shares(matrices) and not profiler else None
        # The last argument of `opened` and of `usual` is whether to pack the matrices. The careful
        # session is opened on first need.
        opened = functools.partial(self._open, tensors, profiler)
        careful = functools.cache(lambda: opened(options._replace(careful=True), None, not sharing))
        dynamic = self._settings.dynamic

        def runner(*sizes: tuple[str, int]) -> Run:
            usual = functools.partial(opened, options._replace(sizes=sizes), careful)
            return SharingRun(sharing, matrices, usual, dynamic) if sharing else usual(True)

        run = _for_single_rows(program, runner) if fused else runner()
        return _with_torch_fallback(run, program, tensors)

    @interruptible
    def _open(
        self,
        weights: Sequence[torch.Tensor],
        profiler: Profiler | None,
        options: TranslationOptions,
        careful: Callable[[], Run] | None,
        pack: bool,
    ) -> Run:
        program = self._stage.program
        folder = profiler.new_folder() if profiler else None
        with self._lock:
            if options not in self._models:
                key = ("onnxruntime", translator_version(), program, options)
                data = self._cache.fetch(key, lambda: _translate(program, options).to_bytes())
                self._models[options] = Translation.from_bytes(data)
            names, model = self._models[options]
            baked = {name: weights[int(name[1:])] for name in names}
            settings = self._settings._replace(pack=pack, profile=folder)
            session = self._session(options, model, baked, settings)
        reopened = functools.cache(lambda: self._open(weights, profiler, options, careful, pack))
        run = generate_run(
            session, program, {i: weights[i] for i in options.live}, careful, reopened
        )
        if profiler and folder:
            return profiler.watch_session(run, session, program, folder)
        return run

    def _session(
        self,
        options: TranslationOptions,
        model: bytes,
        weights: Mapping[str, torch.Tensor],
        settings: SessionSettings,
    ) -> Any:
        if not self._stage.program.exact:
            disabled = disabled_optimizers(self._stage.program, list(weights.values()))
            # An optimizer may make a graph that the runtime then refuses.
            with contextlib.suppress(Exception):
                return open_session(model, weights, settings._replace(disabled=disabled))
        try:
            return open_session(model, weights, settings)
        except DeviceError:
            raise
        except Exception as error:
            raise self._blame(options, error) from error

    def _blame(self, options: TranslationOptions, error: Exception) -> DeviceError:
        """Return an error that names the operation which the runtime refuses to load."""
        program = self._stage.program
        weightless = options._replace(live=tuple(range(program.weight_count)))

        def refusal(prefix: Program) -> Exception | None:
            model = _translate(prefix, weightless).model
            try:
                open_session(model, {}, SessionSettings(self._settings.providers))
            except Exception as refused:
                return refused
            return None

        if found := find_culprit(program, refusal):
            return cannot_run(*found)
        return DeviceError(f"ONNX Runtime cannot load the program: {error}")


def _for_single_rows(program: Program, runner: Callable[..., Run]) -> Run:
    """Give calls whose int8 layers have one row, as in the traced call, a session of their own.

    That is a step of decoding, which has far fewer operators once some sizes are known: those that
    are 1, and those that a cache must have to be joined to new keys. `runner` takes these sizes.
    """
    rows = {int(product(shape_of(node)[:-1])) for node in calls(program, {per_row.linear})}
    sizes, tests = {}, []
    for position, node in enumerate(program.inputs if rows == {1} else ()):
        joined = [shape_of(user) for user in node.users if user.target is aten.cat.default]
        for axis, size in enumerate(shape_of(node)):
            if varies(size) and (int(size) == 1 or any(not varies(s[axis]) for s in joined)):
                sizes[size.name] = int(size)
                tests.append((position, axis, int(size)))
    first, general = runner(*sizes.items()), functools.cache(runner)

    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        fits = all(inputs[position].size(axis) == size for position, axis, size in tests)
        return (first if fits else general())(*inputs)

    return run if tests else first


def _with_torchs_precision(provider: str | tuple[str, Mapping[str, object]]) -> object:
    """The CUDA provider rounds to TF32 unless told not to, with one switch for all products."""
    name, options = (provider, {}) if isinstance(provider, str) else provider
    if name != "CUDAExecutionProvider":
        return provider
    backends: Any = torch.backends
    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    allowed = all(kind.fp32_precision == "tf32" for kind in kinds)
    return name, {"use_tf32": str(int(allowed)), **options}


def _with_torch_fallback(run: Run, program: Program, weights: Sequence[torch.Tensor]) -> Run:
    """Have torch take the calls whose sizes or values the session does not take.

    Those are the calls that fail a requirement of the translation, and those that fail while some
    tensor has no elements, which many kernels refuse. If eager refuses the call too, torch raises.
    """

    def run_or_fall_back(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        try:
            return run(*inputs)
        except Exception as error:
            if is_interrupt(error):
                raise
            explained = isinstance(error, SizesRefused) or not all(x.numel() for x in inputs)

            def call(node: fx.Node, args: Any, kwargs: Any) -> object:
                nonlocal explained
                result = call_target(node, args, kwargs)
                explained |= isinstance(result, torch.Tensor) and not result.numel()
                return result

            outputs = program.interpret([*weights, *inputs], call)
            if not explained:
                raise
            return [x.clone(memory_format=torch.contiguous_format) for x in outputs]

    return run_or_fall_back


def _translate(program: Program, options: TranslationOptions) -> Translation:
    # This import is slow, and a start from a warm cache does not need it.
    from structio.executors.onnx_runtime.translate import translate

    raise_if_interrupted()
    return translate(program, options)


def _is_multiplied(weight: fx.Node) -> bool:
    users = [*weight.users, *(later for user in weight.users for later in user.users)]
    return any(user.target in MATRIX_PRODUCTS for user in users)


def _is_tiny(program: Program) -> bool:
    specs = [node.meta.get("spec") for node in program.graph.nodes]
    tensors = [spec for spec in specs if isinstance(spec, TensorSpec)]
    if varies(tensors):
        # The sizes are not known, but a stage without weights or floats most likely tests a mask.
        return not program.weights and not any(spec.dtype.is_floating_point for spec in tensors)
    return all(fixed(spec.numel) < _TINY for spec in tensors)


@functools.cache
def translator_version() -> tuple[str, ...]:
    """Return the versions of the libraries that a translation depends on."""
    if not util.find_spec("onnxscript"):
        import_extra("onnxscript", "onnxruntime")
    return load_runtime().__version__, metadata.version("onnxscript")
