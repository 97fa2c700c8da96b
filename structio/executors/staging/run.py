"""Join compiled stages and host nodes into one run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from structio.executors.protocol import Run
from structio.executors.staging.split import Stage, needs_host, number_spec, split
from structio.program import CHECKS, Program, TensorSpec, is_random, spec_of
from structio.program.sizes import is_number, varies
from structio.source import Source
from structio.state.weights import Weights

#: Loads a compiled stage's weights from those of the whole program. What it returns takes
#: contiguous inputs and gives fresh, contiguous outputs.
BindStage = Callable[[Weights], Run]

_fresh = functools.partial(torch.clone, memory_format=torch.contiguous_format)


class Staged:
    """An executable whose stages are compiled by `compile_stage`."""

    def __init__(
        self,
        program: Program,
        compile_stage: Callable[[Stage], BindStage],
        on_host: Callable[[fx.Node], bool] = needs_host,
    ) -> None:
        self._program = program
        self._steps = split(program, on_host)
        self._binders = [compile_stage(step) for step in self._steps if isinstance(step, Stage)]

    @property
    def program(self) -> Program:
        """What runs, after the executor's rewrites."""
        return self._program

    def bind(self, weights: Weights) -> Run:
        return self.link(weights, self._binders)

    def link(
        self,
        weights: Weights,
        stages: Sequence[BindStage],
        watch: Callable[[fx.Node, Callable[..., Any]], Callable[..., Any]] = lambda _, call: call,
    ) -> Run:
        """Join these stages. `watch` may wrap the kernel of each node that runs on the host."""
        source = Source()
        names = {node: f"v{i}" for i, node in enumerate(self._program.graph.nodes)}
        weight_index = {node: i for i, node in enumerate(self._program.weights)}

        def spell(value: Any) -> str:
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(spell, value))}]"
            if not isinstance(value, fx.Node):
                return source.bind(value)
            if value in weight_index:
                return source.bind(weights.live(weight_index[value]), "weight")
            return names[value]

        binders, unclaimed = iter(stages), set[fx.Node]()
        for step in self._steps:
            if isinstance(step, Stage):
                run = source.bind(next(binders)(weights), "stage")
                inputs = ", ".join(_entering(source, node, names[node]) for node in step.inputs)
                source.add(f"{spell(step.outputs)} = {run}({inputs})")
                for node in step.outputs:
                    if is_number(node):
                        source.add(f"{names[node]} = {names[node]}.item()")
                    if "alarm" in node.meta:
                        source.add(f"if {names[node]}: raise {source.bind(node.meta['alarm'])}()")
                unclaimed.update(step.outputs)
            else:
                keywords = [f"{source.bind(k)}: {spell(v)}" for k, v in step.kwargs.items()]
                arguments = [*map(spell, step.args), f"**{{{', '.join(keywords)}}}"]
                kernel = source.bind(watch(step, _kernel(step)), "host")
                source.add(f"{names[step]} = {kernel}({', '.join(arguments)})")
        results = []
        for node in self._program.outputs:
            own = node in unclaimed
            unclaimed.discard(node)
            results.append(names[node] if own else f"{source.bind(_fresh, 'copy')}({spell(node)})")
        source.add(f"return [{', '.join(results)}]")
        # `spell` refers to itself, and that cycle would keep the weights past `destroy()`.
        spell = source.bind
        return source.define("run", ", ".join(names[node] for node in self._program.inputs))


def _entering(source: Source, node: fx.Node, name: str) -> str:
    """Spell a stage's input: a tensor whose memory holds its values, in order."""
    if is_number(node):
        spec = number_spec(node)
        wrap = functools.partial(torch.scalar_tensor, dtype=spec.dtype, device=spec.device)
        return f"{source.bind(wrap, 'tensor')}({name})"
    dtype = spec_of(node).dtype
    lazy = ".resolve_conj()" * dtype.is_complex + ".resolve_neg()" * dtype.is_signed
    return f"{name}{lazy}.contiguous()"


def _kernel(node: fx.Node) -> Callable[..., Any]:
    target: Any = node.target
    if target in CHECKS:
        return CHECKS[target]
    specs = [spec_of(a) if isinstance(a, fx.Node) and not is_number(a) else None for a in node.args]
    return functools.partial(_draw, target, specs) if is_random(node) else target


def _draw(
    target: Callable[..., Any], specs: Sequence[TensorSpec | None], *args: Any, **kwargs: Any
) -> Any:
    """Call a random operation on eager's layouts: it hands out numbers in memory order."""
    return target(*map(_laid_out, args, specs), **kwargs)


def _laid_out(value: Any, spec: TensorSpec | None) -> Any:
    if spec is None or value.stride() == spec.stride:
        return value
    if varies(spec):
        order = sorted(range(value.dim()), key=lambda dim: (-spec.stride[dim], dim))
        if 0 in spec.stride or min(map(int, spec.shape)) < 2:
            # These strides do not tell the order, which is most likely the usual one.
            order.sort()
        return torch.empty_permuted(value.shape, order, dtype=spec.dtype, device=spec.device).copy_(
            value
        )
    return torch.empty_like(
        torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)
    ).copy_(value)
