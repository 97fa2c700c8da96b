"""Programs as JSON. Only tensor operations can be named."""

import operator
from typing import Any

import torch
from torch import fx

from structio.archive.values import Decoder, Unsaveable, encode, torch_symbol
from structio.errors import ArchiveError
from structio.program import Origin, Program, TensorSpec, origin_of
from structio.torch_private.operators import Operator, is_dispatched, schema_of


def _refusal(op: Operator) -> str | None:
    """Say why an operation does more than compute tensors from tensors."""
    schema = schema_of(op)
    texts = [argument.name for argument in schema.arguments if "str" in str(argument.type)]
    if schema.is_mutable or not is_dispatched(op):
        return "is not a functional tensor operation"
    # Text is how an operation would be told of a file, a process group or code to run.
    if "filename" in texts or (texts and op.namespace not in ("aten", "structio")):
        return "takes text, and so must be allowed by name: load(path, classes=[the operation])"
    return None


def encode_spec(spec: Any) -> Any:
    if isinstance(spec, TensorSpec):
        dtype = str(spec.dtype).removeprefix("torch.")
        return {
            "dtype": dtype,
            "shape": spec.shape,
            "stride": spec.stride,
            "device": str(spec.device),
        }
    return [encode_spec(part) for part in spec] if isinstance(spec, tuple | list) else None


def decode_spec(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode_spec, data))
    return data and TensorSpec(
        torch_symbol(data["dtype"], torch.dtype),
        integers(data["shape"]),
        integers(data["stride"]),
        torch.device(data["device"]),
    )


def integers(data: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, data))


def encode_program(program: Program) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate([*program.weights, *program.inputs])}
    placeholders = [[n.meta.get("name", n.name), encode_spec(n.meta["spec"])] for n in numbers]

    def argument(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return {"node": numbers[value]}
        return [*map(argument, value)] if isinstance(value, list | tuple) else encode(value)

    operations = []
    for node in program.operations:
        try:
            args, kwargs = argument(node.args), {k: argument(v) for k, v in node.kwargs.items()}
        except Unsaveable as value:
            raise ArchiveError(
                f"Cannot save {node.target} at {origin_of(node)}: it takes {value}."
            ) from None
        name = "getitem" if node.target is operator.getitem else str(node.target)
        operations.append([name, args, kwargs, encode_spec(node.meta.get("spec")), origin_of(node)])
        numbers[node] = len(numbers)
    return {
        "placeholders": placeholders,
        "weight_count": program.weight_count,
        "operations": operations,
        "outputs": [numbers[node] for node in program.outputs],
        "writes": list(program.writes.items()),
        "exact": program.exact,
    }


def decode_program(data: dict[str, Any], decoder: Decoder) -> Program:
    graph = fx.Graph()
    nodes = []
    for number, (name, spec) in enumerate(data["placeholders"]):
        nodes.append(graph.placeholder(f"value_{number}"))
        nodes[-1].meta.update(name=str(name), spec=decode_spec(spec))

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(argument, value)]
        if isinstance(value, dict) and "node" in value:
            return nodes[value["node"]]
        if isinstance(value, dict) and not value.keys() <= {"float", "complex", "torch", "device"}:
            raise ValueError(f"an operation cannot take {value}")
        return decoder.decode(value)

    for name, args, kwargs, spec, (module, file, line) in data["operations"]:
        target = operator.getitem if name == "getitem" else _operator(name, kwargs, decoder)
        if name == "getitem" and (kwargs or type(args[1]) is not int or "node" not in args[0]):
            raise ValueError("getitem takes a node and a position")
        named = {key: argument(value) for key, value in kwargs.items()}
        nodes.append(graph.call_function(target, tuple(argument(args)), named))
        origin = Origin(str(module), str(file), operator.index(line))
        nodes[-1].meta.update(spec=decode_spec(spec), origin=origin)
    graph.output(tuple(nodes[number] for number in data["outputs"]))
    writes = dict(map(integers, data["writes"]))  # type: ignore[arg-type,var-annotated]
    return Program(graph, operator.index(data["weight_count"]), writes, bool(data["exact"]))


def _operator(name: str, keywords: Any, decoder: Decoder) -> Any:
    namespace, packet, overload = name.split(".")
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        raise ArchiveError(
            f"The archive needs the operation {name}, which is not registered. "
            "Import the library that defines it before load()."
        ) from None
    if not isinstance(op, Operator):
        raise ValueError(f"{name} is no operation")
    allowed = any(given is op or given is op.overloadpacket for given in decoder.given)
    if not allowed and (problem := _refusal(op)):
        raise ArchiveError(f"The archive calls {name}, which {problem}.")
    if not set(keywords) <= {argument.name for argument in schema_of(op).arguments}:
        raise ValueError(f"{name} does not take {list(keywords)}")
    return op
