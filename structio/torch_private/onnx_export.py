"""What the translation to ONNX borrows from torch's own exporter."""

import contextlib
import functools
import logging
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from structio.torch_private.names import private

_torch = private(torch)

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: The Python function for each class of sympy's and torch's expressions that has one.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    **dict.fromkeys(("Pow", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


def onnx_recorder(opset: Any) -> Any:
    """Return an ONNX Script evaluator that gathers `nodes`, and the `functions` that they call."""
    return _torch.onnx._internal.exporter._building.OpRecorder(opset, {})


def onnx_input(opset: Any, name: str) -> Any:
    """Return an ONNX value on which Python's operators work, as ONNX Script's library expects."""
    return _torch.onnx._internal.exporter._tensors.SymbolicTensor(opset, name=name)


class SymbolicShapes:
    """Lets torch compute with symbols that have no values, in place of the caller's own numbers.

    `compute(function, *operands)` applies a Python function to such numbers. With `guess`, two
    sizes are taken to be equal wherever torch asks whether they are, and that becomes a condition.
    """

    def __init__(self, compute: Callable[..., Any], guess: bool = False) -> None:
        self._compute, self._guess = compute, guess
        self._shapes = _torch.fx.experimental.symbolic_shapes.ShapeEnv()
        self._mode = _torch._subclasses.fake_tensor.FakeTensorMode(
            shape_env=self._shapes, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        self._symbols: dict[object, Any] = {}
        self._numbers: dict[object, object] = {}
        self._assumed: list[object] = []

    @contextlib.contextmanager
    def fake_tensors(self) -> Iterator[None]:
        """In this block, tensors have no data, and their sizes may be symbols."""
        logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

        def is_from_elsewhere(record: logging.LogRecord) -> bool:
            return record.thread != thread

        # torch logs a traceback when a kernel needs a symbol's value, which callers here expect.
        logger.addFilter(is_from_elsewhere)
        try:
            with self._mode:
                yield
        finally:
            logger.removeFilter(is_from_elsewhere)

    def symbol(self, number: object, kind: type, least: float) -> Any:
        """Return the symbol for a bool, an int or a float that is never below `least`."""
        if number not in self._symbols:
            symbol = getattr(self._shapes, f"create_unbacked_sym{kind.__name__}")()
            self._symbols[number], self._numbers[symbol.node.expr] = symbol, number
        if kind is int and math.isfinite(least):
            _torch._check(self._symbols[number] >= int(least))
        return self._symbols[number]

    def assume_equal(self, error: Exception) -> bool:
        """If `error` is for not knowing whether two sizes are equal, tell torch that they are."""
        question: Any = getattr(error, "cond", None)
        if not (self._guess and getattr(question, "is_Equality", False)):
            return False
        if question in self._assumed or not {0, 1}.isdisjoint(question.args):
            return False
        self._assumed.append(question)
        _torch._check(operator.eq(*map(self._symbolic, question.args)))
        return True

    def _symbolic(self, expression: Any) -> Any:
        return self._shapes.create_symintnode(expression, hint=None)

    def evaluate(self, symbolic: Any) -> Any:
        """Compute what torch has made of the symbols. It raises for an unknown function."""
        return self._evaluate(symbolic.node.expr)

    def conditions(self) -> Iterator[Any]:
        """Yield what torch has demanded of the symbols.

        Where torch cannot tell whether a size is 1, it supposes not, and demands that the size
        equal the other in place of broadcasting it. Eager takes more than that, so this raises,
        unless it may guess.
        """
        yield from map(self._evaluate, self._assumed)
        for checks in self._shapes.deferred_runtime_asserts.values():
            for check in checks:
                guessed = check.expr.is_Equality and self._numbers.keys() & check.expr.args
                if guessed and not self._guess:
                    raise NotImplementedError(f"torch may only have guessed that {check.expr}")
                yield self._evaluate(check.expr)

    def _evaluate(self, expression: Any) -> Any:
        if expression in self._numbers:
            return self._numbers[expression]
        if expression.is_Integer or expression.is_Float:
            return int(expression) if expression.is_Integer else float(expression)
        function = functools.partial(self._compute, _FUNCTIONS[type(expression).__name__])
        operands = [self._evaluate(operand) for operand in expression.args]
        return function(*operands) if len(operands) == 1 else functools.reduce(function, operands)
