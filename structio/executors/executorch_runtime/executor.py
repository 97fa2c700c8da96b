"""Lower each stage of a program to an ExecuTorch file, and run that."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import metadata

from torch import Tensor, fx

from structio import ops
from structio.errors import DeviceError, Error
from structio.executors.disk_cache import DiskCache
from structio.executors.executorch_runtime.lowering import lower
from structio.executors.executorch_runtime.method import can_run, load_method, load_runtime
from structio.executors.executorch_runtime.nans import with_attention_checks, with_nan_checks
from structio.executors.executorch_runtime.quantized import PATTERNS
from structio.executors.portable.modules import example_of
from structio.executors.protocol import Context, Executable, Run
from structio.executors.staging import BindStage, Stage, Staged, add_guards, needs_host
from structio.program import Program, spec_of
from structio.program.checks import RAISE_IF
from structio.state.weights import Weights
from structio.torch_private.operators import Operator, schema_of

#: Torch runs these. The runtime lacks a kernel for sorting, and its kernels for the others order
#: equal elements differently.
_BREAKS_TIES = [
    f"aten::{name}" for name in ("topk", "kthvalue", "sort", "argsort", "max_pool2d_with_indices")
]


@dataclass(frozen=True, eq=False)
class ExecuTorch:
    """Runs programs on the ExecuTorch runtime."""

    #: Each hands the operations that it can to a back end, and the runtime's portable kernels take
    #: the rest. By default, XNNPACK's.
    partitioners: Sequence[object] | None = None
    _: KW_ONLY
    #: Further operations that torch runs between files: "namespace::name", or a whole namespace.
    host_operations: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = self.host_operations
        object.__setattr__(
            self, "host_operations", (names,) if isinstance(names, str) else (*names,)
        )
        if (given := self.partitioners) is not None:
            given = (*given,) if isinstance(given, list | tuple) else (given,)
            if any(isinstance(x, type | str) or not hasattr(x, "partition") for x in given):
                raise Error(f"partitioners takes a list of ExecuTorch's partitioners: {given!r}.")
            object.__setattr__(self, "partitioners", given)

    def compile(self, program: Program, context: Context) -> Executable:
        load_runtime()
        program = with_attention_checks(ops.decompose(program, keep=PATTERNS))
        compile_stage = functools.partial(self._compile_stage, DiskCache.of(context))
        return Staged(add_guards(program, self._on_host), compile_stage, self._on_host)

    def _on_host(self, node: fx.Node) -> bool:
        if not isinstance(node.target, Operator):
            return False
        chosen = {"torchvision", *_BREAKS_TIES, *self.host_operations}
        names = node.target.namespace, schema_of(node.target).name
        return needs_host(node) or not chosen.isdisjoint(names)

    def _compile_stage(self, cache: DiskCache, stage: Stage) -> BindStage:
        def bind(weights: Weights) -> Run:
            # A file holds its weights, so new ones need a new file.
            tensors = [weights[index] for index in stage.weights]
            portable = functools.cache(lambda: _load(cache, stage.program, tensors, ()))
            if self.partitioners == ():
                return portable()
            if (program := with_nan_checks(stage.program, tensors)) is None:
                return portable()
            # A stage has no other `RAISE_IF`. Its condition becomes the last output.
            checks = program.graph.find_nodes(op="call_function", target=RAISE_IF)
            for check in checks:
                program.graph.output_node().args = ([*program.outputs, check.args[0]],)
                program.graph.erase_node(check)
            run = _load(cache, program, tensors, self.partitioners)

            def run_keeping_nan(*inputs: Tensor) -> Sequence[Tensor]:
                *outputs, nan_may_be_lost = run(*inputs)
                return portable()(*inputs) if nan_may_be_lost else outputs

            return run_keeping_nan if checks else run

        return bind


def _load(
    cache: DiskCache, program: Program, weights: list[Tensor], partitioners: Sequence[object] | None
) -> Run:
    """Lower a program, or find its file in the cache, and load that."""

    def build() -> bytes:
        examples = [example_of(spec_of(node)) for node in program.inputs]
        file = lower(program, weights, examples, partitioners)
        if not can_run(file.backends):
            raise DeviceError(
                f"This build of ExecuTorch cannot run {', '.join(file.backends)}. To get a file "
                'for a device that can, use structio.export(compiled, ...).save("model.pte").'
            )
        return file.data

    version = metadata.version("executorch")
    key = ("executorch", version, program, weights, _described(partitioners, set()))
    return load_method(cache.fetch(key, build))


def _described(value: object, within: set[int]) -> object:
    """Describe a partitioner's settings for a cache key. Their `repr` may hold an address.

    `within` has the ids of the objects that hold `value`, so that a cycle ends.
    """
    if isinstance(value, type):
        return value.__module__, value.__qualname__
    if id(value) in within:
        return None
    inner = functools.partial(_described, within=within | {id(value)})
    if isinstance(value, list | tuple | dict):
        return [*map(inner, value.items() if isinstance(value, dict) else value)]
    plain = repr(value) == object.__repr__(value) and hasattr(value, "__dict__")
    return (inner(type(value)), inner(vars(value))) if plain else repr(value)
