"""The description of a file's inputs, outputs, checks and weights, which each format keeps."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from structio.exporting.interface import Interface
from structio.program import origin_of, spec_of
from structio.program.checks import CHECK_SHAPE, CHECK_THAT, CHECK_VALUE
from structio.program.serial import symbol_name
from structio.program.sizes import READ_NUMBER, READ_SIZE, varies
from structio.torch_private.exporting import ASSERTIONS
from structio.torch_private.operators import Operator

#: The name under which a file keeps it.
DESCRIPTION = "structio"

#: How to write an operation, by its name, if not as a call.
_SPELLINGS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "truediv": "{} / {}"},
    **{"floordiv": "{} // {}", "mod": "{} % {}", "pow": "{} ** {}", "neg": "-{}"},
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}"},
    **{"gt": "{} > {}", "ge": "{} >= {}"},
}
_POSTFIXES = {str(READ_SIZE): "{}.shape[{}]", str(READ_NUMBER): "{}.item()", "getitem": "{}[{}]"}
#: How many operations the text of a check shows, and how many of the values that it expects.
_MOST_OPERATIONS, _MOST_VALUES = 8, 8


def describe(paths: Sequence[Interface]) -> str:
    """Describe, in JSON, a file whose paths share their inputs and outputs.

    A size that varies is its name, or else null. So is a shape whose rank depends on the path.
    """
    first = paths[0]
    names = {path.program.graph: path.size_names() for path in paths}

    def entry(name: str, *nodes: fx.Node) -> dict[str, Any]:
        shapes = [
            [names[node.graph].get(size) if varies(size) else size for size in spec_of(node).shape]
            for node in nodes
        ]
        shape = None
        if len(set(map(len, shapes))) == 1:
            shape = [each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True)]
        return {"name": name, "dtype": symbol_name(spec_of(nodes[0]).dtype), "shape": shape}

    def checks(path: Interface) -> list[dict[str, str | None]]:
        program = path.program
        inputs = dict(zip(program.inputs, path.input_names, strict=True))
        weights = dict(zip(program.weights, path.weights, strict=True))
        return describe_checks(program.graph, inputs, weights.get)

    weights = {
        json.dumps(found): found
        for path in paths
        for found in (entry(node.meta["name"], node) for node in path.program.weights)
    }
    declared = (size for dims in first.dims for size in dims.values() if size.name)
    return json.dumps(
        {
            "inputs": [*map(entry, first.input_names, first.program.inputs)],
            "outputs": [*map(entry, first.output_names, *(p.program.outputs for p in paths))],
            "sizes": {size.name: {"min": size.low, "max": size.high} for size in declared},
            "updates": first.updates,
            "paths": [{"checks": checks(path)} for path in paths],
            "weights": [*weights.values()],
        }
    )


def describe_checks(
    graph: fx.Graph, names: Mapping[fx.Node, str], weight: Callable[[fx.Node], Tensor | None]
) -> list[dict[str, str | None]]:
    """List what each check tests, with the model's line, or None if it tests a declared size.

    A node's target may be an operation or its name. `names` renames placeholders. `weight` gives
    the tensor of a placeholder, and is asked only for small ones.
    """

    def expected(node: fx.Node) -> object:
        small = math.prod(spec_of(node).example_shape) <= _MOST_VALUES
        tensor = weight(node) if small else None
        return "the traced values" if tensor is None else tensor.tolist()

    found: dict[tuple[str | None, str], None] = {}
    for node in graph.nodes:
        name = _name(node)
        arguments: Any = node.args
        if name == str(CHECK_VALUE):
            test = f"{_Expression(names).operand(arguments[0])} == {expected(arguments[1])}"
        elif name == str(CHECK_SHAPE):
            test = f"{_Expression(names).operand(arguments[0])}.shape == {list(arguments[1])}"
        elif name in map(str, (CHECK_THAT, *ASSERTIONS)):
            test = _Expression(names).text(arguments[0])
        else:
            continue
        origin = origin_of(node)
        found[str(origin) if origin.line else None, test] = None
    return [{"line": line, "test": test} for line, test in found]


def _name(node: fx.Node) -> str:
    target: Any = node.target
    return str(target if isinstance(target, str | Operator) else target.__name__)


class _Expression:
    """Writes how one value is computed, much as Python would. A long one is cut short."""

    def __init__(self, names: Mapping[fx.Node, str]) -> None:
        self._names, self._left = names, _MOST_OPERATIONS

    def text(self, value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if not isinstance(value, fx.Node):
            return str(value)
        if value.op == "placeholder":
            return str(self._names.get(value, value.meta["name"]))
        name = _name(value)
        self._left -= name not in _POSTFIXES
        if self._left < 0:
            return "..."
        if spelling := _POSTFIXES.get(name) or _spelling(value):
            first, *rest = map(self.operand, value.args)
            binds_tighter = _stem(name) == "pow" and first.startswith("-")
            return spelling.format(f"({first})" if binds_tighter else first, *rest)
        return f"{_stem(name)}({', '.join(map(self.text, value.args))})"

    def operand(self, value: object) -> str:
        text = self.text(value)
        is_infix = isinstance(value, fx.Node) and value.op != "placeholder" and _spelling(value)
        return f"({text})" if is_infix and text != "..." else text


def _stem(name: str) -> str:
    """Shorten `aten.sum.default` to `sum`, and `sym_max` to `max`."""
    return (name.split(".")[1] if "." in name else name).removeprefix("sym_").strip("_")


def _spelling(node: fx.Node) -> str | None:
    found = _SPELLINGS.get(_stem(_name(node)))
    return found if found and found.count("{}") == len(node.args) and not node.kwargs else None
