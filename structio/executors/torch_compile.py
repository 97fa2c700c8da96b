"""Inductor, and any other back end of `torch.compile`, as an executor."""

import dataclasses
import difflib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from structio import ops
from structio.errors import DeviceError, Error
from structio.executors.disk_cache import DiskCache
from structio.executors.protocol import Context, Executable, Run
from structio.executors.staging import BindStage, Stage, Staged, add_guards
from structio.program import Program, spec_of
from structio.state.weights import Weights

# torch's compilers keep their state in globals.
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class TorchCompile:
    """Runs programs on a back end of `torch.compile`, whose arguments these are."""

    backend: str | Callable[..., Any] = "inductor"
    _: dataclasses.KW_ONLY
    mode: str | None = None
    options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.backend, str) and not callable(self.backend):
            raise Error(f"backend takes a name or a function, not {self.backend!r}.")
        if self.mode is not None and self.options is not None:
            raise Error("TorchCompile takes a mode or options, not both.")

    def compile(self, program: Program, context: Context) -> Executable:
        if isinstance(self.backend, str) and self.backend != "inductor":
            _check_name(self.backend)
        compile_stage = functools.partial(self._compile_stage, DiskCache.of(context))
        return Staged(add_guards(ops.decompose(program)), compile_stage)

    def _compile_stage(self, cache: DiskCache, stage: Stage) -> BindStage:
        build = self._with_inductor if self.backend == "inductor" else self._with_dynamo
        try:
            with _lock, torch.inference_mode(False), torch.no_grad():
                compiled, reuses_memory = build(stage.program, cache)
        except Exception as error:
            raise DeviceError(
                f"The back end {self.backend!r} cannot compile the program: {error}"
            ) from error

        def bind(weights: Weights) -> Run:
            live = [weights.live(index) for index in stage.weights]
            return _owning(compiled, live, reuses_memory)

        return bind

    def _with_inductor(self, program: Program, cache: DiskCache) -> tuple[Run, bool]:
        from structio.torch_private import inductor

        settings = inductor.mode_settings(self.mode) | dict(self.options or {})
        if program.exact:
            settings["emulate_precision_casts"] = True
        reuses_memory = inductor.uses_cuda_graphs(settings)
        if cache.folder is None:
            return inductor.compile_graph(*_traceable(program), settings)[0], reuses_memory
        configuration = repr(sorted(settings.items())), inductor.global_settings()
        key = ("inductor", program, configuration, _machine())
        if (packed := cache.get(key)) is not None:
            return inductor.load_graph(packed, settings), reuses_memory
        compiled, pack = inductor.compile_graph(*_traceable(program), settings)
        try:
            if packed := pack():
                cache.put(key, packed)
        except RuntimeError as error:
            warnings.warn(f"Inductor cannot save this compile: {error}", stacklevel=2)
        return compiled, reuses_memory

    def _with_dynamo(self, program: Program, _: DiskCache) -> tuple[Run, bool]:
        (module, examples), count = _traceable(program), program.weight_count
        compiled = torch.compile(
            module.forward,
            backend=self.backend,
            fullgraph=True,
            dynamic=False,
            mode=self.mode,
            options=None if self.options is None else dict(self.options),
        )

        def run(*tensors: torch.Tensor) -> Any:
            # Dynamo would compile again for each mode that a caller, or an input, is in.
            with torch.inference_mode(False), torch.no_grad():
                inputs = [x.clone() if x.is_inference() else x for x in tensors[count:]]
                return compiled(*tensors[:count], *inputs)

        # The first call compiles.
        run(*examples)
        return run, True


def _check_name(backend: str) -> None:
    known = torch.compiler.list_backends(exclude_tags=())
    if backend not in known:
        close = difflib.get_close_matches(backend, known, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise DeviceError(f"torch.compile has no back end {backend!r}.{hint}")


def _traceable(program: Program) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Return a stage as a module with contiguous outputs, and arguments to trace it with."""
    graph = program.copy().graph
    output = graph.output_node()
    layout: Any = {"memory_format": torch.contiguous_format}
    with graph.inserting_before(output):
        clone = functools.partial(graph.call_function, torch.ops.aten.clone.default, kwargs=layout)
        output.args = (tuple(clone((node,)) for node in output.all_input_nodes),)
    for node in graph.nodes:
        node.meta = {}
    examples = [
        torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device).zero_()
        for spec in map(spec_of, (*program.weights, *program.inputs))
    ]
    return fx.GraphModule(torch.nn.Module(), graph), examples


def _machine() -> tuple[object, ...]:
    """Describe all else that generated code is specific to."""
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return (
        str(torch.__version__),
        sys.version,
        repr(sorted(torch.cpu.get_capabilities().items())),
        gpus,
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
    )


def _owning(compiled: Run, weights: list[torch.Tensor], reuses_memory: bool) -> Run:
    """Return a run whose outputs share no memory. Compilers drop copies that change no value."""
    lent = frozenset(weight.untyped_storage() for weight in weights)

    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        outputs = list(compiled(*weights, *inputs))
        taken = {tensor.untyped_storage() for tensor in inputs}
        for position, output in enumerate(outputs):
            storage = output.untyped_storage()
            if reuses_memory or storage in taken or storage in lent or not output.is_contiguous():
                outputs[position] = output.clone(memory_format=torch.contiguous_format)
            taken.add(storage)
        return outputs

    return run
