"""A program as plain data, which JSON can hold. Archives store this form, and Ray sends it.

Decoding trusts nothing. Data that is not in this form raises a built-in exception. What the data
says of each operation's result can be tested only by running it, which `run_decoded` does.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from structio.errors import ArchiveError
from structio.interrupts import is_interrupt
from structio.program.functional import define_if_functional_form
from structio.program.graph import (
    Origin,
    Program,
    TensorSpec,
    call_target,
    has_side_effect,
    origin_of,
)
from structio.program.passes.editing import may_raise
from structio.program.sizes import ARITHMETIC, Size, is_number, product
from structio.torch_private.operators import Operator, schema_of

T = TypeVar("T")

#: By their names in a schema. torch takes any int for one of these, and may then crash.
_ENUMS = {"ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format}
_SYMBOLS = tuple(_ENUMS.values())
#: Scalars that are stored as their text, by the name of their class.
_BY_TEXT: dict[str, Callable[[str], object]] = {
    cls.__name__: cls for cls in (float, complex, torch.device)
}
SCALAR_TAGS = frozenset({"torch", *_BY_TEXT})


class UnencodableArgument(Exception):
    """An operation takes something that is neither a tensor, a scalar nor a list of those."""

    def __init__(self, node: fx.Node, value: object) -> None:
        super().__init__(f"{node.target} at {origin_of(node)}: it takes a {type(value).__name__}")


class UnknownOperation(Exception):
    """No library in this process has registered an operation."""

    def __init__(self, name: str, origin: Origin) -> None:
        super().__init__(f"{name}, used at {origin}")


def encode_program(program: Program) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate([*program.weights, *program.inputs])}
    placeholders = [[n.meta.get("name", n.name), encode_spec(n.meta["spec"])] for n in numbers]

    def reference(value: object) -> dict[str, int]:
        if not isinstance(value, fx.Node):
            raise UnencodableArgument(node, value)
        return {"node": numbers[value]}

    operations = []
    for node in program.operations:
        target: Any = node.target
        name = str(target) if isinstance(target, Operator) else target.__name__
        args = encode_argument(node.args, reference)
        kwargs = {key: encode_argument(value, reference) for key, value in node.kwargs.items()}
        spec = encode_spec(node.meta.get("spec"))
        operations.append([name, args, kwargs, spec, [*origin_of(node)]])
        numbers[node] = len(numbers)
    return {
        "placeholders": placeholders,
        "weight_count": program.weight_count,
        "operations": operations,
        "outputs": [numbers[node] for node in program.outputs],
        "writes": [[*pair] for pair in program.writes.items()],
        "exact": program.exact,
    }


def decode_program(
    data: Any, check_operator: Callable[[Operator], None] = lambda op: None
) -> Program:
    """`check_operator` sees each operator, and raises if the program may not have it."""
    graph = fx.Graph()
    nodes = []
    for number, (name, spec) in enumerate(typed(data["placeholders"], list)):
        nodes.append(graph.placeholder(f"value_{number}"))
        nodes[-1].meta.update(name=typed(name, str), spec=decode_spec(spec))

    argument = functools.partial(decode_argument, tag="node", resolve=lambda n: item(nodes, n))
    for name, args, kwargs, spec, (module, file, line) in typed(data["operations"], list):
        origin = Origin(typed(module, str), typed(file, str), typed(line, int))
        given = tuple(argument(typed(args, list)))
        named = {key: argument(value) for key, value in kwargs.items()}
        target: Any = operator.getitem
        if name in ARITHMETIC:
            target = ARITHMETIC[name]
            require(not named and all(map(_is_numeric, given)), f"{name} takes numbers")
        elif name != "getitem":
            target = operator_named(name, origin)
            check_operator(target)
            _check_arguments(target, given, named)
        else:
            source, position = given
            whole = typed(typed(source, fx.Node).meta["spec"], tuple)
            fits = item(whole, position) == decode_spec(spec)
            require(fits and not named, f"a result of {source.target} is described in two ways")
        nodes.append(graph.call_function(target, given, named))
        nodes[-1].meta.update(spec=decode_spec(spec), origin=origin)
    graph.output(tuple(item(nodes, number) for number in typed(data["outputs"], list)))
    writes = {typed(output, int): typed(index, int) for output, index in data["writes"]}
    return Program(graph, typed(data["weight_count"], int), writes, typed(data["exact"], bool))


def encode_argument(value: object, reference: Callable[[object], dict[str, int]]) -> object:
    """Encode an operation's argument. `reference` encodes whatever is no scalar and no list."""
    if isinstance(value, list | tuple):
        return [encode_argument(each, reference) for each in value]
    return encode_scalar(value) if is_scalar(value) else reference(value)


def decode_argument(data: object, tag: str, resolve: Callable[[int], object]) -> Any:
    """Decode an operation's argument, in which `{tag: n}` stands for `resolve(n)`."""
    if isinstance(data, list):
        return [decode_argument(each, tag, resolve) for each in data]
    if isinstance(data, dict) and tag in data:
        return resolve(typed(data[tag], int))
    return decode_scalar(data)


def _check_arguments(op: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Refuse unknown keywords, and bools or enums mixed up with ints, which torch may let pass."""
    parameters: dict[str, Any] = {each.name: each for each in schema_of(op).arguments}
    require(kwargs.keys() <= parameters.keys(), f"{op} does not take {list(kwargs)}")
    for name, value in [*zip(parameters, args, strict=False), *kwargs.items()]:
        kind, default = str(parameters[name].type), parameters[name].default_value
        has_bool = bool in map(type, value if isinstance(value, list) else [value])
        require(not (has_bool and "int" in kind), f"{op} takes no bool for {name}")
        is_bool = isinstance(value, bool | fx.Node)
        require(is_bool or kind != "bool", f"{op} takes a bool for {name}")
        real = str(parameters[name].real_type).removeprefix("Optional[").removesuffix("]")
        if (cls := _ENUMS.get(real)) and value not in (None, default):
            require(type(value) is cls, f"{op} takes a {cls.__name__} for {name}")


def _is_numeric(value: object) -> bool:
    return is_number(value) if isinstance(value, fx.Node) else type(value) in (bool, int, float)


def run_decoded(
    program: Program, weights: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Do as `Program.run` does, and raise `ArchiveError` if a result does not fit its spec.

    Executors plan memory and choose kernels by the specs, so a false one could change an answer.
    A failure that the inputs may have caused, such as a `CheckFailed`, is raised as it is.
    """
    sizes: dict[Size, int] = {}
    misfits: list[fx.Node] = []
    # Whether all sizes and numbers so far are the traced call's, for which every operation ran.
    as_traced = True

    def fits(value: object, spec: object) -> bool:
        nonlocal as_traced
        if isinstance(spec, TensorSpec):
            return (
                isinstance(value, torch.Tensor)
                and (value.dtype, value.device) == (spec.dtype, spec.device)
                and value.dim() == len(spec.shape)
                and all(map(fits_size, value.shape, spec.shape))
            )
        if isinstance(spec, Size):
            return isinstance(value, int) and fits_size(value, spec)
        if isinstance(spec, int | float):  # A number's spec is only its traced value.
            as_traced = as_traced and value == spec
        return not isinstance(value, torch.Tensor)

    def fits_size(actual: int, size: int | Size) -> bool:
        nonlocal as_traced
        as_traced = as_traced and actual == int(size)
        return actual == (sizes.setdefault(size, actual) if isinstance(size, Size) else size)

    def call(node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        try:
            result = call_target(node, args, kwargs)
        except Exception as error:
            if is_interrupt(error) or not as_traced or _may_refuse_values(node):
                raise
            raise ArchiveError(
                f"This is not a valid archive, unless the original model fails on this call too: "
                f"{node.target} at {origin_of(node)} cannot run. {error}"
            ) from error
        if not fits(result, node.meta["spec"]):
            misfits.append(node)
        return result

    tensors = [*weights, *inputs]
    for node, tensor in zip(program.placeholders, tensors, strict=True):
        if not fits(tensor, node.meta["spec"]):
            misfits.append(node)
    outputs = program.interpret(tensors, call)
    # A shape may depend on values, so the specs have to hold only now that every check has passed.
    if misfits:
        raise ArchiveError(
            f"This is not a valid archive: {misfits[0].target} at {origin_of(misfits[0])} does "
            "not give what the file says."
        )
    return [output.clone(memory_format=torch.contiguous_format) for output in outputs]


def _may_refuse_values(node: fx.Node) -> bool:
    """Whether an operation can raise for operands that fit their specs."""
    return is_custom(node) or has_side_effect(node) or may_raise(node)


def is_custom(node: fx.Node) -> bool:
    """Whether a node calls an operation that is neither torch's nor structio's."""
    return isinstance(node.target, Operator) and node.target.namespace not in ("aten", "structio")


def operator_named(name: str, origin: Origin) -> Operator:
    namespace, packet, overload = name.split(".")
    define_if_functional_form(namespace, packet, overload)
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        raise UnknownOperation(name, origin) from None
    if not isinstance(op, Operator):
        raise ValueError(f"{name} is no operation")
    return op


def encode_spec(spec: object) -> object:
    """Encode a node's `meta["spec"]`: a `TensorSpec`, a number, a tuple of specs, or None."""
    if isinstance(spec, int | float | Size):
        return {"number": _encode_number(spec)}
    if isinstance(spec, TensorSpec):
        return {
            "dtype": symbol_name(spec.dtype),
            "shape": [*map(_encode_number, spec.shape)],
            "stride": [*spec.stride],
            "device": str(spec.device),
        }
    return [encode_spec(part) for part in spec] if isinstance(spec, tuple | list) else None


def decode_spec(data: Any) -> Any:
    if data is None:
        return None
    if isinstance(data, list):
        return tuple(map(decode_spec, data))
    if "number" in data:
        return _decode_number(data["number"])
    shape, stride = tuple(map(_decode_size, typed(data["shape"], list))), integers(data["stride"])
    if len(shape) != len(stride) or not all(0 <= int(n) < 2**63 for n in (*shape, *stride)):
        raise ValueError(f"no tensor has the shape {shape} and the strides {stride}")
    device = torch.device(typed(data["device"], str))
    return TensorSpec(torch_symbol(data["dtype"], torch.dtype), shape, stride, device)


def _encode_number(number: object) -> object:
    """A `Size` is its example, its scale, its symbols, and then the factors of a product."""
    if type(number) is Size:
        return [int(number), number.scale, [*number.symbols], *map(_encode_number, number.parts)]
    return encode_scalar(number)


def _decode_size(data: object) -> int | Size:
    if type(data) is not list:
        return typed(data, int)
    example, scale, symbols, *parts = data
    names = tuple(typed(name, str) for name in typed(symbols, list))
    size = Size(typed(example, int), names, typed(scale, int), tuple(map(_decode_size, parts)))
    if not names or (parts and (len(parts) != 2 or product(size.parts) != size)):
        raise ValueError(f"{data} is no size")
    return size


def _decode_number(data: object) -> object:
    return _decode_size(data) if type(data) is list else decode_scalar(data)


def is_scalar(value: object) -> bool:
    """Whether a value is of a type that operators take, other than tensors and lists."""
    return value is None or type(value) in (bool, int, str, *_BY_TEXT.values(), *_SYMBOLS)


def encode_scalar(value: object) -> object:
    """What JSON lacks becomes an object whose one key names its type: `{"float": "nan"}`."""
    if isinstance(value, _SYMBOLS):
        return {"torch": symbol_name(value)}
    return {type(value).__name__: str(value)} if type(value) in _BY_TEXT.values() else value


def decode_scalar(data: Any) -> Any:
    if data is None or type(data) in (bool, int, str):
        return data
    ((tag, text),) = data.items()
    return torch_symbol(text) if tag == "torch" else _BY_TEXT[tag](typed(text, str))


def symbol_name(symbol: object) -> str:
    return str(symbol).removeprefix("torch.")


def torch_symbol(name: str, cls: type | tuple[type, ...] = _SYMBOLS) -> Any:
    symbol = vars(torch).get(name)
    if not isinstance(symbol, cls):
        raise ValueError(f"torch has no {name!r}")
    return symbol


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def typed(value: object, cls: type[T]) -> T:
    """Return a value from the data, which must have exactly this type."""
    if type(value) is not cls:
        raise TypeError(f"{value!r:.40} stands where a {cls.__name__} should")
    return value


def integers(data: object) -> tuple[int, ...]:
    return tuple(typed(number, int) for number in typed(data, list))


def item(items: Sequence[T], number: int) -> T:
    """Index a list by a number from the data, which may not count from the end."""
    if not 0 <= number < len(items):
        raise IndexError(f"number {number} of {len(items)} is asked for")
    return items[typed(number, int)]
