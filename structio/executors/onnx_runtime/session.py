"""Open a session, and run it on torch's own memory."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from structio.errors import import_extra
from structio.executors.onnx_runtime.form import ELEMENT_TYPES, SUSPECT
from structio.executors.protocol import Run
from structio.program import Program, TensorSpec, spec_of
from structio.torch_private.storage import address, borrowed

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
#: Stands for the address of a tensor with no elements, since the runtime refuses a null one.
_NOWHERE = 64


@functools.cache
def load_runtime() -> ModuleType:
    # Official builds send usage events to their maker unless this is set when they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnxruntime")


def open_session(
    model: bytes,
    weights: Mapping[str, torch.Tensor],
    providers: Sequence[Any],
    threads: int,
    config: Mapping[str, str],
) -> Any:
    runtime = load_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    # Whatever it would log is also in the exception.
    options.log_severity_level = _FATAL_ONLY
    for key, value in {**_CONFIG, **config}.items():
        options.add_session_config_entry(key, value)
    tensors = {name: _plain(w.cpu()) for name, w in weights.items()}
    lent = _lend(options, tensors) if tensors else None
    # With the fallback, a provider that fails is quietly replaced by the CPU's.
    session = runtime.InferenceSession(model, options, providers, enable_fallback=False)
    session.disable_fallback()
    session.borrowed_weights = tensors, lent
    return session


def _lend(options: Any, tensors: Mapping[str, torch.Tensor]) -> object:
    """Give a session its weights, and return what has to live as long as it does."""
    if hasattr(options, "add_external_initializers_from_files_in_memory"):
        # Each stands in for a file of its own name, which the runtime reads in place.
        files = [borrowed(w).view(-1).view(torch.uint8).numpy() for w in tensors.values()]
        options.add_external_initializers_from_files_in_memory(
            [*tensors], files, [*map(len, files)]
        )
        return files
    # The last release for Python 3.10 lacks that, and copies them. NumPy has no bfloat16.
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    wrap = load_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type
    arrays = [borrowed(w).view(raw[w.element_size()]).numpy() for w in tensors.values()]
    values = [
        wrap(a, ELEMENT_TYPES[w.dtype]) for a, w in zip(arrays, tensors.values(), strict=True)
    ]
    options.add_external_initializers([*tensors], values)
    return arrays, values


def _plain(weight: torch.Tensor) -> torch.Tensor:
    return weight.resolve_neg().contiguous()


def _slot(name: str, spec: TensorSpec) -> tuple[Any, ...]:
    """Return all of a binding's arguments but the address."""
    return name, spec.device.type, spec.device.index or 0, ELEMENT_TYPES[spec.dtype], [*spec.shape]


class Session:
    """A session whose inputs and outputs are bound by address, so that nothing is copied."""

    def __init__(
        self,
        session: Any,
        program: Program,
        live: Mapping[int, torch.Tensor],
        careful: Callable[[], Run] | None,
    ) -> None:
        self._session, self._careful = session, careful
        taken = {value.name for value in session.get_inputs()}
        slots = [_slot(f"x{i}", spec_of(node)) for i, node in enumerate(program.inputs)]
        slots += [_slot(f"w{i}", spec_of(program.weights[i])) for i in live]
        self._inputs = [(i, slot) for i, slot in enumerate(slots) if slot[0] in taken]
        self._live = list(live.values())
        outputs = {f"y{i}": spec_of(node) for i, node in enumerate(program.outputs)}
        self._may_suspect = any(value.name == SUSPECT for value in session.get_outputs())
        if self._may_suspect:
            outputs[SUSPECT] = TensorSpec(torch.bool, (), (), torch.device("cpu"))
        self._outputs = [
            (
                _slot(name, s),
                functools.partial(torch.empty, s.shape, dtype=s.dtype, device=s.device),
            )
            for name, s in outputs.items()
        ]
        specs = map(spec_of, (*program.weights, *program.inputs, *program.outputs))
        self._gpus = {spec.device for spec in specs if spec.device.type == "cuda"}

    def run(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        tensors = [*inputs, *map(_plain, self._live)]
        # A binding of its own for each run, so that threads can share the session.
        binding = self._session.io_binding()
        for position, slot in self._inputs:
            binding.bind_input(*slot, address(tensors[position]))
        outputs = []
        for slot, allocate in self._outputs:
            outputs.append(allocate())
            binding.bind_output(*slot, outputs[-1].data_ptr() or _NOWHERE)
        for device in self._gpus:
            # The session has a stream of its own, which it waits for before it returns.
            torch.cuda.current_stream(device).synchronize()
        self._session.run_with_iobinding(binding)
        if self._may_suspect and outputs.pop() and self._careful:
            return self._careful()(*inputs)
        return outputs
