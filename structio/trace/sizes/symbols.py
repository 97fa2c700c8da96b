"""Arithmetic and comparisons on the symbols of one trace: its numbers that vary between calls.

An integer symbol is a `Size`, and a float symbol is the `Step` that computes it. The model never
holds either: it gets a *stand-in*, which acts as the number.

Arithmetic records a step, so that the program computes the number anew on each call. A comparison
gives its outcome in the traced call, and records a check that each call has the same outcome. To
*fix* a symbol is to check that it equals its traced value, after which it is a plain number.
"""

import contextlib
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch

from structio.program import Origin, TensorSpec
from structio.program.sizes import READ_NUMBER, READ_SIZE, Size, product
from structio.trace.record.tape import SYMBOLS, Scalar, Step, Tape, example, is_symbol

Function = Callable[..., Any]

_OPPOSITES: dict[Function, Function] = {
    operator.eq: operator.ne,
    operator.lt: operator.ge,
    operator.gt: operator.le,
}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
_COMMUTATIVE = (operator.add, torch.sym_max, torch.sym_min, operator.eq, operator.ne)
_ROUNDING = (math.floor, math.ceil, math.trunc, round)
_SIGN_CHANGING = (operator.neg, operator.abs)
#: A program holds an integer in 64 bits, which is enough for the sum of any two below this.
_LARGEST = 2**62
#: A product of different sizes is taken to be below 2**42, as any tensor's count of elements is.
#: It can then be multiplied by this, and stay below `_LARGEST`.
_LARGEST_SCALE = 2**20
#: These give an integer that fits in 64 bits, if their operands are below `_LARGEST`.
_SLOW_GROWING = {*_ROUNDING, operator.floordiv, operator.add, operator.sub, *_SIGN_CHANGING}
#: These give no negative number if they get none.
_SIGN_KEEPING = (operator.add, operator.floordiv, operator.mod, torch.sym_min, torch.sym_max)


class Birth(NamedTuple):
    """The place where the model got a number. It is the same in each run of one call."""

    file: str
    #: The first line of the function.
    function: int
    instruction: int
    #: Its index among the sizes of a shape, or among the arguments.
    position: int
    #: The number's `repr`, which tells apart the passes through a loop.
    value: str


class _Bound(NamedTuple):
    """A magnitude is at most `scale` times the product of some sizes, each taken as 1 or more."""

    scale: float
    sizes: frozenset[str] = frozenset()

    def times(self, other: "_Bound") -> "_Bound":
        if self.sizes & other.sizes:
            return _UNBOUNDED
        return _Bound(self.scale * other.scale, self.sizes | other.sizes)


_UNBOUNDED = _Bound(math.inf)


class StandInNode(Protocol):
    """The object inside a stand-in. It lasts after the model has dropped the stand-in."""

    site: Birth | None

    def escape(self) -> object: ...


def is_float(number: Scalar) -> bool:
    return isinstance(example(number), float)


def _key(number: Scalar) -> object:
    """Return a dictionary key that tells 1 from 1.0, and 0.0 from -0.0."""
    return number if is_symbol(number) else repr(number)


def _age(number: Scalar) -> int:
    """A key that sorts constants first, and then sizes in the order in which they were made."""
    return max(int(name[1:]) for name in number.symbols) if type(number) is Size else -1


class SymbolTable:
    """What a trace knows about its symbols. Each method takes plain numbers too."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        #: While false, whatever would become a symbol stays a plain number.
        self.enabled = False
        #: Returns the line that a new check is attributed to.
        self.origin: Callable[[], Origin] = Origin
        #: Called with the node of a stand-in that is being turned into text.
        self.on_text: Callable[[StandInNode], object] = lambda node: node.escape()
        #: The stand-ins that the model has been handed, each with its node.
        self.stand_ins: list[tuple[weakref.ref[object], StandInNode]] = []
        #: By the code of a cached function, the nodes of the stand-ins just looked up in its cache.
        self.lookups: dict[CodeType, list[StandInNode]] = {}
        #: The places where the model must get a plain number, each with the line that needs one.
        self.escaped: dict[Birth, Origin] = {}
        #: Whether something was recorded that is right only for the present sizes and strides.
        self.all_fixed = False
        #: What checks have shown each symbol to equal: a plain number, or an older symbol.
        self._known: dict[Scalar, Scalar] = {}
        #: By identity, each symbol and what it resolves to, until `_known` next changes.
        self._resolved: dict[int, tuple[Scalar, Scalar]] = {}
        #: The results of arithmetic, by function and operands, so that none is recorded twice.
        self._results: dict[tuple[object, ...], Scalar] = {}
        #: The comparisons that the program already checks.
        self._checked: set[tuple[object, ...]] = set()
        #: The names of the sizes that are never negative.
        self._natural: set[str] = set()
        #: How large each symbol can be, other than a size that is read from a tensor.
        self._bounds: dict[Scalar, _Bound] = {}
        #: For each size that broadcasting has made, the sizes that it was made from.
        self._broadcasts: dict[int | Size, frozenset[int | Size]] = {}

    def enable(self, origin: Callable[[], Origin]) -> None:
        self.enabled, self.origin = True, origin

    def close(self) -> None:
        """End the trace. A stand-in that something has kept now acts as its traced value."""
        vars(self).clear()
        self.enabled = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Treat every symbol as its traced value while the block runs, and check nothing."""
        before, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = before

    @contextlib.contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        """Attribute the block's checks to another line than the model's present one."""
        before, self.origin = self.origin, lambda: origin
        try:
            yield
        finally:
            self.origin = before

    def new(self, value: float, target: Function, *args: object, natural: bool = False) -> Any:
        """Return a symbol for `target(*args)`, which is `value` in the traced call.

        `natural` says that it is never negative.
        """
        if isinstance(value, float):
            step = self.tape.add(target, args, value)
            self.tape.numbers[step] = step
            return step
        name = f"s{len(self.tape.numbers)}"
        size = self.tape.atoms[name] = Size(value, (name,))
        self.tape.numbers[size] = self.tape.add(target, args, size)
        if natural:
            self._natural.add(name)
        return size

    def read_number(self, value: float, step: Step) -> Scalar:
        """Return a symbol for the one element of the tensor that `step` gives."""
        number: Scalar = self.new(value, READ_NUMBER, step)
        self._bounds[number] = _UNBOUNDED
        return number

    def shaped(
        self, spec: TensorSpec, shape: Iterable[int | Size | None], step: Callable[[], Step]
    ) -> TensorSpec:
        """Give a spec the sizes in `shape`. For None, the program reads the size of `step()`."""
        sizes = [
            self.new(int(spec.shape[dim]), READ_SIZE, step(), dim, natural=True) if n is None else n
            for dim, n in enumerate(shape)
        ]
        return TensorSpec(spec.dtype, tuple(sizes), spec.stride, spec.device)

    def resolve(self, number: Any) -> Any:
        """Return the simplest form of a number, given what checks have established."""
        if type(number) not in SYMBOLS:
            return number
        if not self.enabled:
            return example(number)
        if (found := self._resolved.get(id(number))) is None:
            found = self._resolved[id(number)] = number, self._substituted(number)
        return found[1]

    def resolve_each(self, numbers: Iterable[Any]) -> list[Any]:
        return [n if type(n) is int else self.resolve(n) for n in numbers]

    def _substituted(self, number: Size | Step) -> Any:
        if number in self._known:
            return self.resolve(self._known[number])
        if type(number) is Size:
            atoms = [self.tape.atoms[name] for name in number.symbols]
            if any(atom in self._known for atom in atoms):
                return product([number.scale, *map(self.resolve, atoms)])
        return number

    def _equate(self, number: Scalar, simpler: Scalar) -> None:
        self._known[number] = simpler
        self._resolved.clear()

    def apply(self, function: Function, *operands: Scalar) -> Any:
        """Return `function(*operands)`, for one of `ARITHMETIC` that gives an int or a float."""
        numbers = [self.resolve(operand) for operand in operands]
        if any(map(is_symbol, numbers)):
            self._decide_errors(function, *numbers)
            numbers = [self.resolve(number) for number in numbers]
            if function is operator.pow and is_symbol(numbers[1]) and example(numbers[1]) < 0:
                numbers[0] = self.apply(torch.sym_float, numbers[0])  # As Python does.
        try:
            value = function(*map(example, operands))
        except (OverflowError, ValueError):  # The model may catch it, and go another way.
            self.fix_each(numbers)
            raise
        if not any(map(is_symbol, numbers)):
            return value
        if type(value) is int and not any(map(is_float, numbers)):
            if (simpler := self._simplified(function, *numbers)) is not None:
                if simpler not in numbers and (function is operator.mul or -1 in numbers):
                    self._rule_out_overflow(function, numbers, simpler)
                return simpler
            if function in _COMMUTATIVE:
                numbers.sort(key=_age, reverse=True)
        huge = any(type(n) is int and abs(n) >= _LARGEST for n in (value, *numbers))
        if type(value) not in (int, float) or huge:
            return function(*map(self.fix, numbers))
        key = function, *map(_key, numbers)
        if key not in self._results:
            enough = any if function is torch.sym_max else all
            natural = function in _SIGN_KEEPING and enough(map(self.is_natural, numbers))
            result = self._results[key] = self.new(value, function, *numbers, natural=natural)
            self._bounds[result] = self._bound_of_result(function, *numbers)
            self._rule_out_overflow(function, numbers, result)
        return self.resolve(self._results[key])

    def _decide_errors(self, function: Function, a: Scalar, b: Scalar = 0) -> None:
        """Check what decides whether Python raises, or gives another type.

        The model may catch the error, and not every runtime would raise it.
        """
        if function in (operator.truediv, operator.floordiv, operator.mod):
            self.holds(operator.ne, b, 0)
        elif function in (torch.sym_max, torch.sym_min):
            for number in (a, b):
                if is_float(number) and not self.holds(operator.eq, number, number):
                    self.fix(number)  # With NaN, the result depends on the operands' order.
        elif function is operator.pow:
            if self.holds(operator.lt, b, 0):
                self.holds(operator.ne, a, 0)
            if is_float(b) and self.holds(operator.lt, a, 0):
                self.fix_each([a, b])  # The result may be complex.

    def _rule_out_overflow(self, function: Function, numbers: list[Any], result: Scalar) -> None:
        """Check that a result fits in 64 bits, unless it is bounded. Python's always fits."""
        if not self.is_unbounded(result):
            return
        if is_float(result):
            fits = function is not operator.pow or self._is_below(result, math.inf)
        elif function in (operator.mul, operator.pow):
            estimate = self.apply(function, self.apply(torch.sym_float, numbers[0]), numbers[1])
            fits = self._is_below(estimate, _LARGEST)
        else:
            large = filter(self.is_unbounded, numbers if function in _SLOW_GROWING else ())
            fits = all(self._is_below(number, _LARGEST) for number in large)
        if not fits:
            self.fix_each(numbers)

    def _is_below(self, number: Scalar, limit: float) -> bool:
        """Whether a number's magnitude is below a limit. The program checks the answer."""
        return self.holds(operator.lt, number, limit) and self.holds(operator.gt, number, -limit)

    def _bound(self, number: Scalar) -> _Bound:
        if not isinstance(number, Size):
            return self._bounds[number] if isinstance(number, Step) else _Bound(abs(number))
        bound = _Bound(abs(number.scale))
        for name in number.symbols:
            as_read = _Bound(1, frozenset([name]))
            bound = bound.times(self._bounds.get(self.tape.atoms[name], as_read))
        return bound

    def _bound_of_result(self, function: Function, a: Scalar, b: Scalar = 1) -> _Bound:
        first, second = self._bound(a), self._bound(b)
        if function is operator.mul:
            return first.times(second)
        if function is operator.pow:
            shrinks = isinstance(b, int | float) and b <= 1 and (b >= 0 or not is_float(a))
            return first._replace(scale=first.scale + 1) if shrinks else _UNBOUNDED
        if function in (operator.truediv, operator.floordiv):
            if isinstance(b, int | float):
                return first._replace(scale=first.scale / abs(b) + 1)
            return _UNBOUNDED if is_float(b) else first
        cancels = function is operator.sub and self.is_natural(a) and self.is_natural(b)
        grows = function in (operator.add, operator.sub, *_ROUNDING) and not cancels
        scale = first.scale + second.scale if grows else max(first.scale, second.scale)
        return _Bound(scale, first.sizes | second.sizes)

    def is_unbounded(self, number: Scalar) -> bool:
        """Whether a number may reach `_LARGEST` on some call, though it has not in this one."""
        return is_symbol(number) and not self._bound(number).scale <= _LARGEST_SCALE

    def _simplified(
        self, function: Function, a: int | Size, b: int | Size | None = None
    ) -> int | Size | None:
        """Return the result of integer arithmetic if it takes no new step, or else None."""
        if b is None:  # Rounding leaves an integer as it is.
            return None if function in _SIGN_CHANGING else a
        if function is operator.mul:
            return a * b
        if function is operator.add and 0 in (a, b):
            return b if a == 0 else a
        if function is operator.sub and b in (0, a):
            return a if b == 0 else 0
        if function in (torch.sym_min, torch.sym_max):
            for low, high in ((a, b), (b, a)):
                if low == high or (low == 0 and self.is_natural(high)):
                    return low if function is torch.sym_min else high
        if function in (operator.floordiv, operator.mod) and type(a) is Size:
            names, scale = (b.symbols, b.scale) if isinstance(b, Size) else ((), b)
            left = list(a.symbols)
            if a.scale % scale == 0 and all(a.symbols.count(n) >= names.count(n) for n in names):
                for name in names:
                    left.remove(name)
                factors = [self.tape.atoms[name] for name in left]
                quotient = product([a.scale // scale, *factors])
                return quotient if function is operator.floordiv else 0
        return None

    def is_natural(self, number: Scalar) -> bool:
        """Whether a number is known never to be negative."""
        if isinstance(number, Size):
            return number.scale > 0 and self._natural.issuperset(number.symbols)
        return not isinstance(number, Step) and number >= 0

    def broadcast(self, a: int | Size, b: int | Size) -> int | Size:
        """Return the size that two broadcast to, on calls in which they do."""
        if a is b or a == b or b == 1 or (not is_symbol(a) and a != 1):
            return a
        if a == 1 or not is_symbol(b):
            return b
        sources = [self._broadcasts.get(size, frozenset([size])) for size in (a, b)]
        joined = sources[0] | sources[1]
        if joined in sources:
            return (a, b)[sources.index(joined)]
        key = (joined,)
        if key not in self._results:
            # The larger of the two, unless the smaller is zero.
            present = self.apply(torch.sym_min, self.apply(torch.sym_min, a, b), 1)
            larger = self.apply(torch.sym_max, a, b)
            value = int(larger) * int(present)
            size = self.new(value, operator.mul, larger, present, natural=True)
            self._results[key], self._broadcasts[size] = size, joined
        found: int | Size = self.resolve(self._results[key])
        return found

    def holds(self, test: Function, left: Scalar, right: Scalar) -> bool:
        """Compare two numbers, and make the program check that the outcome stays the same."""
        outcome = bool(test(example(left), example(right)))
        a, b = self.resolve(left), self.resolve(right)
        if not (is_symbol(a) or is_symbol(b)):
            return outcome
        integers = not is_float(a) and not is_float(b)
        if integers and not outcome:
            test = _OPPOSITES[test]
        fact = test, _key(a), _key(b)
        if fact in self._checked or (integers and self._is_evident(test, a, b)):
            return outcome
        self._checked.add(fact)
        self.tape.origin = self.origin()
        if integers or outcome:
            step = self.tape.add(test, (a, b), True)
        else:  # With NaN, no comparison of floats is another's opposite.
            step = self.tape.add(operator.eq, (self.tape.add(test, (a, b), False), False), True)
        self.tape.add(torch.ops.structio.check_that.default, (step,), None)
        if integers:
            self._learn(test, a, b)
        return outcome

    def _is_evident(self, test: Function, a: int | Size, b: int | Size) -> bool:
        """Whether a comparison that is true in the traced call must be true in every call."""
        if a == b:
            return True
        if isinstance(b, Size) or not self.is_natural(a):
            return False
        out_of_reach = b >= _LARGEST and not self.is_unbounded(a)
        return out_of_reach or b < 0 or (b == 0 and test is operator.ge)

    def _learn(self, test: Function, a: int | Size, b: int | Size) -> None:
        """Note what follows from a comparison of integers that the program now checks."""
        if test is operator.eq:
            kept, replaced = sorted((a, b), key=_age)
            assert type(replaced) is Size
            # Replace a size only by older ones, so that `resolve` comes to an end.
            single = replaced.name in self.tape.atoms
            if not is_symbol(kept) or (single and _age(kept) != _age(replaced)):
                self._equate(replaced, kept)
        elif test in (operator.ge, operator.gt) and self.is_natural(b) and type(a) is Size:
            self._natural.add(a.name)  # For a product, this name matches nothing.

    def fix(self, number: Scalar) -> Any:
        """Make the program check that a number has its present value, and return that."""
        number, value = self.resolve(number), example(number)
        if type(number) is Step and (value == 0 or math.isnan(value)):
            # `==` would confuse 0.0 with -0.0, and is never true for NaN.
            self.tape.origin = self.origin()
            expected = torch.tensor(value, dtype=torch.float64, device="cpu")
            self.tape.check_value(self.as_tensor(number), expected)
        else:
            self.holds(operator.eq, number, value)
        if type(number) is Step:
            self._equate(number, value)
        return value

    def fix_each(self, numbers: Iterable[Scalar]) -> None:
        for number in numbers:
            self.fix(number)

    def fix_all(self) -> None:
        """Fix every symbol that the trace has made so far."""
        if self.enabled:
            self.all_fixed = True
            self.fix_each(list(self.tape.numbers))

    def as_tensor(self, number: Scalar) -> Step:
        """Return a step that gives a number as a tensor of no dimensions."""
        dtype = torch.float64 if is_float(number) else torch.int64
        spec = TensorSpec(dtype, (), (), torch.device("cpu"))
        target = torch.ops.aten.scalar_tensor.default
        return self.tape.add(target, (number,), spec, dtype=dtype, device=spec.device)
