"""The sizes of a trace's tensors, as symbols where they vary."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from structio.dims import Varying
from structio.program import TensorSpec
from structio.program.layout import memory_order
from structio.program.operators import families
from structio.program.sizes import READ_SIZE, Size
from structio.torch_private.dispatch import aten
from structio.torch_private.operators import Operator, named_arguments, schema_of
from structio.trace.record.aliasing import Derivation, TracedValue
from structio.trace.record.memory import TracedMemory
from structio.trace.record.tape import (
    SYMBOLS,
    Args,
    Kwargs,
    Scalar,
    instances_in,
    map_arguments,
)
from structio.trace.sizes.shapes import (
    SEQUENCE_LAYERS,
    Sizes,
    TensorShape,
    as_size,
    final_states,
    rule_for,
    with_dimension,
)
from structio.trace.sizes.strides import StrideTracker
from structio.trace.sizes.symbols import is_float

_RANGES = families("arange")
#: The dtypes whose range a size may well exceed.
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.float16)


class SizeTracker:
    """Answers the recorder's questions about sizes. Numbers here are symbols, not stand-ins."""

    def __init__(self, memory: TracedMemory) -> None:
        self.memory, self.symbols = memory, memory.symbols
        self.layouts = StrideTracker(memory)
        #: The first size that was declared with each name.
        self._named: dict[str, int | Size] = {}

    def add_argument(self, value: TracedValue, dims: Mapping[int, Sequence[Varying]]) -> None:
        """Let these dimensions of an argument vary, within what is declared of them."""
        symbols, step = self.symbols, value.step
        assert step is not None
        shape = list(value.spec.shape)
        for dim, declarations in dims.items():
            size = symbols.new(int(shape[dim]), READ_SIZE, step, dim, natural=True)
            for declared in declarations:
                self._check_declared(size, declared)
            shape[dim] = symbols.resolve(size)
        value.spec = step.spec = value.spec._replace(shape=tuple(shape))

    def _check_declared(self, size: Size, declared: Varying) -> None:
        symbols = self.symbols
        steps = symbols.apply(operator.sub, size, declared.offset)
        symbols.holds(operator.eq, symbols.apply(operator.mod, steps, declared.scale), 0)
        root = symbols.apply(operator.floordiv, steps, declared.scale)
        symbols.holds(operator.ge, root, declared.low)
        if declared.high is not None:
            symbols.holds(operator.le, root, declared.high)
        if declared.name:
            symbols.holds(operator.eq, root, self._named.setdefault(declared.name, root))

    def read_number(self, tensor: torch.Tensor) -> Scalar:
        """Return a symbol for the value of a tensor of one element."""
        self.fix([tensor])
        value = self.memory.current(tensor).item()
        return self.symbols.read_number(value, self.memory.step_of(tensor))

    def can_read(self, tensor: torch.Tensor) -> bool:
        """Whether the values of a tensor can become symbols."""
        plain = tensor.is_complex() or tensor.dtype in (torch.bool, torch.uint64) or tensor.is_meta
        if plain or not self.symbols.enabled or self.memory.inside_kernel:
            return False
        return self.memory.step_of(tensor) not in self.memory.tape.constants

    def shape(self, tensor: torch.Tensor) -> TensorShape:
        if self.symbols.enabled:
            shape = TensorShape(self.symbols.resolve_each(self.memory.value_of(tensor).spec.shape))
        else:
            shape = TensorShape(tensor.shape)
        shape.dtype = tensor.dtype
        return shape

    def vary(self, *arguments: object) -> bool:
        """Whether any number among the arguments, or any size of a tensor there, is a symbol."""
        if not self.symbols.enabled or not self.memory.tape.numbers:
            return False
        shapes = map(self.shape, instances_in(arguments, torch.Tensor))
        return any(Size in map(type, s) for s in shapes) or bool(instances_in(arguments, SYMBOLS))

    def fix(self, arguments: object) -> None:
        """Fix the numbers among the arguments, and the sizes of the tensors there."""
        if self.symbols.enabled:
            shapes = map_arguments(arguments, torch.Tensor, self.shape)
            self.symbols.fix_each(instances_in(shapes, SYMBOLS))

    def same_shape(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        pairs = zip(self.shape(a), self.shape(b), strict=False)
        return a.dim() == b.dim() and all(self.symbols.holds(operator.eq, *pair) for pair in pairs)

    def predict(self, op: Operator, args: Args, kwargs: Kwargs) -> Sizes | None:
        """Return the sizes of an operation's results, if it has a rule for them."""
        if (rule := rule_for(op)) is None:
            return None
        named = self._shapes(op, args, kwargs)
        return rule(self.symbols, next(iter(named.values())), named)

    def predict_each(self, op: Operator, args: Args, kwargs: Kwargs) -> Iterator[Sizes | None]:
        """Do the same for one result after another, since they need not be alike."""
        if op in SEQUENCE_LAYERS:
            return iter([None, *final_states(self.symbols, self._shapes(op, args, kwargs))])
        return itertools.repeat(self.predict(op, args, kwargs))

    def _shapes(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        return map_arguments(named_arguments(op, args, kwargs), torch.Tensor, self.shape)

    def pieces(
        self, op: Operator, arguments: Kwargs, count: int
    ) -> list[tuple[Derivation, list[int | Size]]]:
        """Describe each result of a split as a slice or a selection, with its shape.

        A write to one piece can then be recorded as a write to that part of the whole.
        """
        symbols, shape = self.symbols, self.shape(arguments["self"])
        dim = arguments["dim"] % len(shape)
        size = shape[dim]
        if op is aten.unbind.int:
            symbols.fix(size)
            row = with_dimension(shape, dim)
            return [(Derivation(aten.select.int, (dim, i), {}), row) for i in range(count)]
        if "split_sizes" in arguments:
            lengths = [as_size(symbols, length) for length in arguments["split_sizes"]]
        else:
            each = as_size(symbols, arguments["split_size"])
            if count > 1:
                symbols.holds(operator.gt, size, each * (count - 1))
            symbols.holds(operator.le, size, each * count)
            lengths = [each] * (count - 1) + [symbols.apply(operator.sub, size, each * (count - 1))]
        found, start = [], 0
        for length in lengths:
            end = symbols.apply(operator.add, start, length)
            how = Derivation(aten.slice.Tensor, (dim, start, end), {})
            found.append((how, with_dimension(shape, dim, length)))
            start = end
        if "split_sizes" in arguments:
            symbols.holds(operator.eq, start, size)
        return found

    def check_scalars(self, op: Operator, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> None:
        """Check the scalar arguments that torch refuses for some values, as a runtime may not."""
        if not instances_in((args, kwargs), SYMBOLS):
            return
        symbols, named = self.symbols, named_arguments(op, args, kwargs)
        scalars = [named[a.name] for a in schema_of(op).arguments if "number" in str(a.type)]
        for number in instances_in(scalars, SYMBOLS):
            if op is aten.pow.Tensor_Scalar and not dtype.is_floating_point:
                symbols.holds(operator.ge, number, 0)
            if op in _RANGES and is_float(number) and symbols.is_unbounded(number):
                symbols.holds(operator.lt, symbols.apply(operator.abs, number), math.inf)
            if dtype in _NARROW:
                limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
                too_low = symbols.holds(operator.lt, number, limits.min)
                if too_low or symbols.holds(operator.gt, number, limits.max):
                    symbols.fix(number)

    def check_contiguity(self, tensor: torch.Tensor, layout: object = None) -> None:
        self.layouts.check_contiguity(self.memory.value_of(tensor), layout)

    def order_in_memory(self, tensor: torch.Tensor) -> list[int]:
        """List the dimensions of `empty_like(tensor)`, outermost first, and check what decides."""
        self.check_contiguity(tensor)
        if (order := self.layouts.order_of_result(self.memory.value_of(tensor))) is None:
            order = memory_order(TensorSpec.of(torch.empty_like(tensor, device="meta")))
        assert order is not None
        return order
