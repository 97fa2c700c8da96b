"""Compile each stage of a program to an ONNX Runtime session."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from torch import fx

from structio.errors import DeviceError, Error
from structio.executors.disk_cache import DiskCache
from structio.executors.onnx_runtime.common import INT8_KERNELS, INT8_WEIGHT_LIMIT
from structio.executors.onnx_runtime.session import (
    CPU,
    SessionSettings,
    load_runtime,
    provider_names,
)
from structio.executors.onnx_runtime.sharing import Packers
from structio.executors.onnx_runtime.stage import CompiledStage, translator_version
from structio.executors.onnx_runtime.timing import Profiler
from structio.executors.protocol import Context, Executable
from structio.executors.staging import Staged, add_guards, needs_host
from structio.executors.staging.numbers import decomposed, involves_sizes, reads_values
from structio.executors.timing import Inputs, Timing
from structio.program import Program, has_side_effect, passes
from structio.program.checks import CHECK_THAT
from structio.state.weights import Weights
from structio.torch_private.operators import Operator, argument_named, schema_of

#: torch runs these, since no other kernel orders equal elements alike. A stable sort is exempt.
_BREAK_TIES = ("aten::topk", "aten::kthvalue", "aten::sort")
#: Marks a node that has no translation for sizes that vary.
_ON_HOST = "untranslatable"


@dataclass(frozen=True, eq=False)
class OnnxRuntime:
    """Runs programs on ONNX Runtime."""

    #: Execution providers in order of preference: names, or pairs of a name and its options.
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] = (CPU,)
    _: KW_ONLY
    #: Threads for one run. By default, as many as torch has when the session opens.
    threads: int | None = None
    #: Session configuration entries, such as "session.intra_op.allow_spinning".
    config: Mapping[str, str] = field(default_factory=dict)
    #: Further operations that torch runs between sessions: "namespace::name", or a whole namespace.
    host_operations: Sequence[str] = ()
    #: Whether sessions with the same large matrices keep one packed copy of them, not one each.
    share_weights: bool = True

    int8_weight_limit: ClassVar[int] = INT8_WEIGHT_LIMIT
    takes_sizes: ClassVar[bool] = True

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
        program = decomposed(program, keep=INT8_KERNELS)
        program = passes.apply_passes(program, [passes.recognise_transformer])
        if program.dynamic:
            key = ("onnxruntime hosts", translator_version(), program, self.host_operations)
            listed = cache.fetch(key, lambda: _untranslatable(program, self._on_host))
            operations = program.operations
            for position in json.loads(listed):
                operations[position].meta[_ON_HOST] = True
        settings = SessionSettings(self.providers, self.threads, self.config)
        packers = context.shared.setdefault(Packers, Packers()) if self.share_weights else None
        return _OnnxExecutable(
            add_guards(program, self._on_host),
            lambda stage: CompiledStage(stage, settings, cache, packers).bind,
            self._on_host,
        )

    def _on_host(self, node: fx.Node) -> bool:
        if _ON_HOST in node.meta or not isinstance(node.target, Operator):
            return _ON_HOST in node.meta
        if node.target is CHECK_THAT:
            # A check of a tensor's value often fails, and what follows may be invalid if it does.
            # So it ends a stage, where a check of sizes can wait until the stage has run.
            return reads_values(node)
        space, name = node.target.namespace, schema_of(node.target).name
        stable = argument_named(node.target, node.args, node.kwargs, "stable")
        chosen = {"torchvision", *self.host_operations}
        if (name in _BREAK_TIES and not stable) or space in chosen or name in chosen:
            return True
        return needs_host(node) if space == "aten" else has_side_effect(node)


class _OnnxExecutable(Staged):
    @property
    def program(self) -> Program:
        """The program for users to inspect, simplified as the runtime does when it opens it."""
        return passes.simplify(super().program)

    def time_operations(self, weights: Weights, calls: Inputs) -> list[list[Timing]]:
        profiler = Profiler(self._program)
        binders: Any = self._binders
        stages = [functools.partial(bind, profiler=profiler) for bind in binders]
        return profiler.time(lambda: self.link(weights, stages, profiler.watch_host), calls)


def _untranslatable(program: Program, on_host: Callable[[fx.Node], bool]) -> bytes:
    """List, by position, the operations that have no translation for sizes that vary."""
    from structio.executors.onnx_runtime.translate import untranslatable

    def asked(node: fx.Node) -> bool:
        # The operation of another library is refused at any size, so that the user hears of it.
        own = getattr(node.target, "namespace", "aten") in ("aten", "structio")
        return own and involves_sizes(node) and not has_side_effect(node) and not on_host(node)

    found = untranslatable(program, asked)
    return json.dumps([i for i, node in enumerate(program.operations) if node in found]).encode()
