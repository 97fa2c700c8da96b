"""Let `len`, `int`, `float` and their like give a number that varies, and `type(n)` its class.

Python makes a plain number of whatever `__len__`, `__int__` and `__float__` return. So while a
trace runs, the functions that make such calls have code that calls the functions here instead.
Outside a trace, as in another thread, these are the built-in functions. On a Python whose bytecode
is not known, no code is changed, and each such call fixes its number.
"""

import builtins
import contextlib
import dis
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Size, Tensor, nn

from structio.locks import undone_in_a_child
from structio.ops.hints import tracing
from structio.program import CHECKS, Program, origin_of
from structio.program.checks import CHECK_THAT
from structio.program.requirements import fixes_number
from structio.signature.varying import LARGEST_INTEGER
from structio.state.readers import Original, original_code
from structio.torch_private.dispatch import DIRECT_READERS
from structio.trace.python import stack
from structio.trace.python.stack import Body, Chain, body_of
from structio.trace.sizes.numbers import is_varying


def _len(value: Any, /) -> Any:
    own = tracing.active and getattr(type(value), "__len__", None) is Tensor.__len__
    return value.shape[0] if own and value.dim() else len(value)


def _number(value: Any, method: str) -> Any:
    """Return the element of a tensor that `method` would convert, and any other value as it is."""
    own = tracing.active and getattr(type(value), method, None) is getattr(Tensor, method)
    return value.item() if own and not value.is_complex() and value.numel() == 1 else value


def _int(value: Any, /) -> Any:
    value = _number(value, "__int__")
    if not is_varying(value):
        return int(value)
    if isinstance(value, int):
        return value
    return math.trunc(value) if abs(value) < LARGEST_INTEGER else int(value)


def _float(value: Any, /) -> Any:
    value = _number(value, "__float__")
    return value * 1.0 if is_varying(value) else float(value)


def _type(value: Any, /) -> type:
    cls: type = value.__class__ if is_varying(value) else type(value)
    return cls


def _sqrt(value: Any, /) -> Any:
    is_real = is_varying(value) and (value >= 0 if isinstance(value, int) else value > 0)
    return value**0.5 if is_real else math.sqrt(value)


def _pow(base: Any, exponent: Any, /) -> Any:
    are_numbers = all(number.__class__ in (int, float) for number in (base, exponent))
    varies = are_numbers and (is_varying(base) or is_varying(exponent))
    if varies and (exponent.__class__ is int or base >= 0):
        with contextlib.suppress(ArithmeticError):  # `math.pow` has errors of its own.
            return _float(base) ** exponent
    return math.pow(base, exponent)


def _numel(value: Any, /) -> Any:
    """Stand for the method of any object, since that of a shape gives only a plain number."""
    varies = type(value) is Size and any(map(is_varying, value))
    return count if varies and abs(count := math.prod(value)) < LARGEST_INTEGER else value.numel()


def _prod(value: Any, /) -> Any:
    """Stand for `numpy.prod` where `int` or `float` takes its result, which hides NumPy's type."""
    items = value if type(value) in (tuple, list, Size) else ()
    if any(map(is_varying, items)) and all(item.__class__ is int for item in items):
        product = math.prod(items)
        if abs(product) < LARGEST_INTEGER:  # NumPy's would wrap around.
            return product
    return sys.modules["numpy"].prod(value)


#: By name, each function and what is called in its place. NumPy may not be installed.
_CONVERSIONS: dict[str, tuple[object, Callable[..., Any]]] = {
    "len": (len, _len),
    "int": (int, _int),
    "float": (float, _float),
    "type": (type, _type),
    "sqrt": (math.sqrt, _sqrt),
    "pow": (math.pow, _pow),
    "prod": (None, _prod),
}
#: torch's own functions that would fix the batch of packed sequences.
_TORCHS: Any = nn.RNNBase.get_expected_hidden_size, nn.LSTM.get_expected_cell_size


def _sites(code: CodeType) -> Iterator[tuple[Chain, int]]:
    """Yield the steps that load a conversion, and the one that calls it."""
    if not stack.READABLE or _CONVERSIONS.keys().isdisjoint(code.co_names):
        return
    body = body_of(code)
    for at, chain in body.callees.items():
        loads, call = body.steps[chain.first : chain.last + 1], body.steps[at]
        count = 2 if loads[-1].value == "pow" else 1
        plain = call.op in ("CALL", "CALL_FUNCTION", "CALL_METHOD") and call.arguments == count
        named = any(step.op == "KW_NAMES" for step in body.steps[max(at - 2, 0) : at])
        short = len(loads) <= 2 and all((load.instruction.arg or 0) < 256 for load in loads)
        is_global = short and loads[0].op == "LOAD_GLOBAL"
        if is_global and loads[-1].value in _CONVERSIONS and plain and not named:
            yield chain, at


def _numel_sites(code: CodeType) -> Iterator[int]:
    """Yield each step that loads the method of a call `.numel()`. Python 3.10's is too short."""
    if stack.READABLE and sys.version_info >= (3, 11) and "numel" in code.co_names:
        body = body_of(code)
        for at, step in enumerate(body.steps):
            if step[:2] == ("LOAD_ATTR", "numel") and step.effect == 1:
                is_short = body.steps[at - 1].op != "EXTENDED_ARG"
                if is_short and body.steps[at + 1][:2] in (("PRECALL", 0), ("CALL", 0)):
                    yield at


def _lines(code: CodeType) -> set[tuple[str, int, bool]]:
    """Return the lines that call a conversion, in some code or the functions that it defines.

    Each comes with whether the call is of `numel`.
    """
    calls = [(call, False) for _, call in _sites(code)]
    calls += [(load + 1, True) for load in _numel_sites(code)]
    own = {(code.co_filename, body_of(code).line(at), is_numel) for at, is_numel in calls}
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return own.union(*map(_lines, inner))


def converting(program: Program, functions: Iterable[FunctionType]) -> list[FunctionType]:
    """List the functions that call a conversion, if any such call may have fixed a number.

    That is so if the program has a check from the line of the call, or has packed sequences. For
    `numel` the check must fix a number, since models often test that of a tensor.
    """
    checks = [(origin_of(node), node) for node in program.operations if node.target in CHECKS]
    if not checks:
        return []
    fixing = (at for at, check in checks if check.target is CHECK_THAT and fixes_number(check))
    checked = {(at.file, at.line, False) for at, _ in checks}
    checked |= {(at.file, at.line, True) for at in fixing}
    lines = {each: _lines(original_code(each.__code__)) for each in functions}
    found = [function for function, own in lines.items() if own]
    if any(node.target in DIRECT_READERS for node in program.operations):
        return [*found, *_TORCHS]
    return found if any(checked & lines[function] for function in found) else []


def _conversion(body: Body, chain: Chain, function: FunctionType) -> object:
    """Return what to call in place of a chain, or None if its name means something else here."""
    name, *attribute = (step.value for step in body.steps[chain.first : chain.last + 1])
    meant = function.__globals__.get(name, vars(builtins).get(name))
    if attribute:
        (name,) = attribute
        meant = vars(meant).get(name) if type(meant) is ModuleType else None
    original, conversion = _CONVERSIONS[name]
    original = original or getattr(sys.modules.get("numpy"), name, None)
    return conversion if original and meant is original else None


def _rewritten(code: CodeType, function: FunctionType) -> CodeType:
    """Load each conversion as a constant, in as many bytes, so that no jump or line moves."""
    constants: list[object] = [
        _rewritten(c, function) if isinstance(c, CodeType) else c for c in code.co_consts
    ]
    raw, body = bytearray(code.co_code), body_of(code)

    def replace(first: int, last: int, new: list[tuple[str, int]]) -> None:
        start, end = (body.steps[at].instruction.offset for at in (first, last + 1))
        new += [("NOP", 0)] * ((end - start) // 2 - len(new))
        raw[start:end] = bytes(byte for op, arg in new for byte in (dis.opmap[op], arg))

    for at in _numel_sites(code):
        if len(constants) <= 255:  # The object goes above the function, as `self` does.
            replace(at, at, [("LOAD_CONST", len(constants)), ("SWAP", 2)])
            constants.append(_numel)
    sites = {call: (chain, _conversion(body, chain, function)) for chain, call in _sites(code)}
    for call, ((first, last), conversion) in sites.items():
        loads = body.steps[first : last + 1]
        takers = {sites[at][1] if at in sites else None for at, _ in body.users(call)}
        if conversion is _prod and not takers <= {_int, _float}:
            continue
        if conversion is None or len(constants) > 255:
            continue
        new = [("LOAD_CONST", len(constants))]
        constants.append(conversion)
        if body.steps[call].op == "CALL_METHOD":  # Only Python 3.10 has it.
            raw[body.steps[call].instruction.offset] = dis.opmap["CALL_FUNCTION"]
        elif sum(load.effect for load in loads) == 2:  # They also push the NULL of a plain call.
            new.insert(1 if sys.version_info >= (3, 13) else 0, ("PUSH_NULL", 0))
        replace(first, last, new)
    return code.replace(co_code=bytes(raw), co_consts=(*constants, Original(code)))


@contextlib.contextmanager
def keeping_symbols(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Give these functions their rewritten code while the block runs."""

    def restore(function: FunctionType, code: CodeType) -> None:
        if original_code(function.__code__) is code:
            function.__code__ = code

    with contextlib.ExitStack() as undo, undone_in_a_child(undo.close):
        for function in functions:
            code = original_code(function.__code__)
            undo.callback(restore, function, code)
            function.__code__ = _rewritten(code, function)
        yield
