"""Open a session, which reads its weights where they lie."""

import ctypes
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from structio.errors import DeviceError, import_extra
from structio.executors.onnx_runtime.common import ELEMENT_TYPES
from structio.torch_private.storage import borrowed

CPU = "CPUExecutionProvider"
_CONFIG = {
    # Threads spin within a run and sleep between runs, when torch's need the cores.
    "session.force_spinning_stop": "1",
    # A result of another shape or type than eager's is then refused, not warned of.
    "session.strict_shape_type_inference": "1",
    # Copying and packing the weights is most of the time that a large model takes to open.
    "session.use_external_initializer_file_buffers_directly": "1",
    "session.prepack.enable_parallel": "1",
}
_FATAL_ONLY = 4


@functools.cache
def load_runtime() -> ModuleType:
    # Official builds send usage events to their maker unless this is set when they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnxruntime")


def runtime_release() -> tuple[int, ...]:
    return tuple(map(int, load_runtime().__version__.split(".")[:2]))


class SessionSettings(NamedTuple):
    """How to open a session."""

    providers: Sequence[Any]
    #: None for as many as torch has.
    threads: int | None = 1
    config: Mapping[str, str] = {}
    #: The graph optimizers that must not run, or None if none of them may.
    disabled: frozenset[str] | None = None
    #: Whether sizes vary between runs.
    dynamic: bool = False
    #: Whether the session keeps its own copy of each matrix, laid out for its kernels.
    pack: bool = True
    #: A folder for the profiler's output and the optimized model, if the session is to be timed.
    profile: Path | None = None


def open_session(
    model: bytes | str, weights: Mapping[str, torch.Tensor], settings: SessionSettings
) -> Any:
    """Open a serialized model, or the file of that name."""
    runtime = load_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = settings.threads or torch.get_num_threads()
    # Whatever the runtime would log is also in its exception.
    options.log_severity_level = _FATAL_ONLY
    # The session would keep a memory plan for every shape that it has seen.
    options.enable_mem_pattern = not settings.dynamic
    if settings.disabled is None:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.profile:
        _profile(options, settings.profile, settings.providers)
    packing = {"session.disable_prepacking": str(int(not settings.pack))}
    for key, value in {**_CONFIG, **packing, **settings.config}.items():
        options.add_session_config_entry(key, value)
    tensors = {name: w.cpu().resolve_neg().contiguous() for name, w in weights.items()}
    lent = _lend(options, tensors) if tensors else None
    # With the fallback, a provider that fails is quietly replaced by the CPU's.
    session = runtime.InferenceSession(
        model,
        options,
        settings.providers,
        enable_fallback=False,
        disabled_optimizers=set(settings.disabled or ()),
    )
    weakref.finalize(session, _leak_in_a_child, session._sess, os.getpid())
    session.disable_fallback()
    session.borrowed_weights = tensors, lent
    # Even so, a provider whose library cannot be loaded is left out, with only a line in the log.
    for name in provider_names(settings.providers):
        if name not in session.get_providers():
            raise DeviceError(
                f"ONNX Runtime could not load {name}, and would run without it. Install the "
                "libraries that it needs, or take it out of OnnxRuntime(providers=...)."
            )
    return session


def _leak_in_a_child(native: object, opened_in: int) -> None:
    """A session's destructor waits for its threads, and a forked child has none of them."""
    if os.getpid() != opened_in:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


def _profile(options: Any, folder: Path, providers: Sequence[Any]) -> None:
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    # A provider that compiles parts of the graph cannot save the result.
    if set(provider_names(providers)) <= {CPU, "CUDAExecutionProvider"}:
        options.optimized_model_filepath = str(folder / "optimized.onnx")
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, "weights")


def provider_names(providers: Sequence[Any]) -> list[str]:
    return [choice if isinstance(choice, str) else choice[0] for choice in providers]


def _lend(options: Any, tensors: Mapping[str, torch.Tensor]) -> object:
    """Give a session its weights, and return what has to live as long as it does."""
    if hasattr(options, "add_external_initializers_from_files_in_memory"):
        # Each stands in for a file of its own name, which the runtime reads in place.
        flat = (borrowed(w).as_strided((w.numel(),), (1,)) for w in tensors.values())
        files = [w.view(torch.uint8).numpy() for w in flat]
        options.add_external_initializers_from_files_in_memory(
            [*tensors], files, [*map(len, files)]
        )
        return files
    # The last release for Python 3.10 lacks that method. This one copies the weights.
    values = [ort_value(w) for w in tensors.values()]
    options.add_external_initializers([*tensors], values)
    return values


def ort_value(tensor: torch.Tensor) -> Any:
    """Wrap the memory of a contiguous tensor on the CPU, which must outlive the result."""
    # NumPy has no bfloat16, so it is given integers of the same width.
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    array = borrowed(tensor).view(raw[tensor.element_size()]).numpy()
    wrap = load_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type
    return wrap(array, ELEMENT_TYPES[tensor.dtype])
