"""The list of operations that a trace saw, and the `Program` made from it."""

import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from structio.ops.hints import PRINT
from structio.program import CHECKS, Origin, Program, TensorSpec
from structio.program.graph import draws
from structio.program.guards import is_made_up, require_safe
from structio.program.operators import call_may_raise
from structio.program.sizes import NUMBER_TARGETS, Size
from structio.torch_private.operators import Operator, returns_nothing

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
_SEQUENCES = list, tuple
_CONTAINERS = list, tuple, dict
#: Most arguments are of these classes, which no search looks for.
_SCALARS = frozenset({int, float, bool, type(None)})


class Step:
    """One operation, or a placeholder if it has no target. Cheaper to make than a graph node."""

    __slots__ = ("args", "kwargs", "origin", "spec", "target")

    def __init__(self, target: Any, args: Args, kwargs: Kwargs, spec: Any, origin: Origin) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        self.spec, self.origin = spec, origin

    @property
    def operands(self) -> list["Step"]:
        return instances_in((self.args, self.kwargs), Step)

    @property
    def must_run(self) -> bool:
        """Whether it has an effect or may raise, so that it stays even if its result is unused."""
        op = self.target
        if isinstance(op, Operator) and (returns_nothing(op) or draws(op, self.args, self.kwargs)):
            return True
        return call_may_raise(op, self.args, self.spec)


#: A symbol is a number that varies between calls. An integer one is a `Size`. A float one is the
#: `Step` that computes it, whose `spec` is its value in the traced call.
SYMBOLS = (Size, Step)
Scalar = int | float | Size | Step


def is_symbol(number: object) -> bool:
    return type(number) in SYMBOLS


def example(number: Any) -> Any:
    """Return a number's value in the traced call."""
    if type(number) is Size:
        return int(number)
    return number.spec if type(number) is Step else number


def examples(arguments: object) -> Any:
    """Replace each symbol among an operation's arguments by its value in the traced call."""
    return map_arguments(arguments, SYMBOLS, example)


def map_arguments(value: Any, cls: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each instance of `cls` in an operation's arguments."""
    if isinstance(value, cls):
        return function(value)
    if isinstance(value, _SEQUENCES):
        return [x if type(x) in _SCALARS else map_arguments(x, cls, function) for x in value]
    if isinstance(value, dict):
        return {key: map_arguments(x, cls, function) for key, x in value.items()} if value else {}
    return value


def instances_in(arguments: object, cls: type | tuple[type, ...]) -> list[Any]:
    found, pending = [], [arguments]
    while pending:
        if isinstance(value := pending.pop(), cls):
            found.append(value)
        elif isinstance(value, _CONTAINERS):
            pending += value.values() if isinstance(value, dict) else value
    return found[::-1]


def tensors_in(*arguments: object) -> list[torch.Tensor]:
    return instances_in(arguments, torch.Tensor)


class Tape:
    """The steps in the order in which they were recorded. Some will turn out to be unused."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[Step, torch.Tensor] = {}
        #: Where the model is now.
        self.origin = Origin()
        #: The steps whose values the program already checks.
        self.checked: set[Step] = set()
        #: The step that computes each symbol.
        self.numbers: dict[Size | Step, Step] = {}
        #: By name, the sizes that are not products of others.
        self.atoms: dict[str, Size] = {}

    def add(self, target: Any, args: Args, spec: Any, **kwargs: Any) -> Step:
        if self.numbers:
            args, kwargs = map_arguments((args, kwargs), Size, self._size)
        step = Step(target, args, kwargs, spec, self.origin)
        self.steps.append(step)
        return step

    def _size(self, size: Size) -> Step:
        """Return the step that computes a size. A product gets one when it is first used."""
        if size not in self.numbers:
            first, *rest = (self.atoms[name] for name in size.symbols)
            factors = first, math.prod(rest, start=size.scale)
            self.numbers[size] = self.add(operator.mul, factors, size)
        return self.numbers[size]

    def check_value(self, step: Step, expected: torch.Tensor) -> None:
        """Make the program fail unless `step` gives these very values."""
        self.add(torch.ops.structio.check_value.default, (step, self.constant(expected)), None)

    def run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Call a function with the traced call's value for each symbol. Nothing is recorded."""
        if self.numbers:
            args, kwargs = examples((args, kwargs))
        if is_made_up():
            require_safe(function, args, kwargs)
        return function(*args, **kwargs)

    def retract(self, start: int) -> None:
        """Take back the steps from this position on, except for those that compute symbols."""
        parts = self.steps[start:]
        self.checked.difference_update(step.args[0] for step in parts if step.target in CHECKS)
        self.steps[start:] = (step for step in parts if step.target in NUMBER_TARGETS)

    def placeholder(self, spec: TensorSpec) -> Step:
        return Step(None, (), {}, spec, self.origin)

    def constant(self, tensor: torch.Tensor) -> Step:
        with torch.inference_mode(False):
            kept = tensor.detach().resolve_conj().resolve_neg().clone()
        step = self.placeholder(TensorSpec.of(kept))
        self.constants[step] = kept
        return step

    def needed(self, outputs: Sequence[Step]) -> dict[Step, float]:
        """Return the steps that the outputs and side effects depend on, each with its first use.

        That is the position of the step that uses it, plus a fraction that orders the operands.
        """
        live: dict[Step, float] = dict.fromkeys(outputs, len(self.steps))
        for position, step in reversed(list(enumerate(self.steps))):
            if step in live or step.must_run:
                used = step.operands
                live.update({other: position + i / len(used) for i, other in enumerate(used)})
                live.setdefault(step, position)
        return live

    def program(
        self,
        live: Container[Step],
        weights: Mapping[Step, str],
        inputs: Mapping[Step, str],
        outputs: Sequence[Step],
        writes: Mapping[int, int],
    ) -> Program:
        graph = fx.Graph()
        nodes: dict[Step, fx.Node] = {}
        for prefix, placeholders in (("weight", weights), ("input", inputs)):
            for number, (step, name) in enumerate(placeholders.items()):
                node = nodes[step] = graph.placeholder(f"{prefix}_{number}")
                node.meta.update(spec=step.spec, name=name)
        # Prints go last, so that a run whose check fails has printed nothing.
        for step in sorted(filter(live.__contains__, self.steps), key=lambda s: s.target is PRINT):
            args, kwargs = map_arguments((step.args, step.kwargs), Step, nodes.__getitem__)
            node = nodes[step] = graph.call_function(step.target, tuple(args), kwargs)
            node.meta.update(spec=step.spec, origin=step.origin)
        graph.output(tuple(nodes[step] for step in outputs))
        # A float that Python read will only compare equal if it is rounded as eager rounds it.
        reads = graph.find_nodes(op="call_function", target=torch.ops.structio.check_value.default)
        dtypes = (node.args[0].meta["spec"].dtype for node in reads)
        exact = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
        return Program(graph, len(weights), writes, exact)
