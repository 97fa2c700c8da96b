"""The ONNX graph that the present translation is building."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from numpy.typing import NDArray

from structio.executors.onnx_runtime.common import ELEMENT_TYPES, TranslationOptions

OPSET = 18
#: The opset of a graph in which a rule has asked for fused operators.
FUSED_OPSET = 23
#: A constant with at most this many elements is stored once, however often it is used.
_SMALL = 8
#: How many outputs the rules need of the operators that have several.
_OUTPUTS = {"RNN": 2, "TopK": 2, "Unique": 4}


class Unsupported(Exception):
    """A rule does not cover these arguments. The next way to translate the operation is tried."""


@dataclass
class OnnxGraph:
    options: TranslationOptions
    #: In an order in which they can run. Those that no output needs are dropped at the end.
    nodes: list[ir.Node] = field(default_factory=list)
    #: Each node by what it computes, so that nothing is computed twice.
    computed: dict[Hashable, ir.Node] = field(default_factory=dict)
    #: The int or the `Number` that each `Size` stands for, by the size's name.
    sizes: dict[str, Any] = field(default_factory=dict)
    #: Bools of shape [1], all of which have to be true for the results to be eager's.
    requirements: list[ir.Value] = field(default_factory=list)
    #: Scalar bools, each true if a file meets values that it cannot take, with their description.
    refusals: dict[ir.Value, str] = field(default_factory=dict)
    #: Scalar bools, any of which asks for the careful translation if it is true.
    retries: list[ir.Value] = field(default_factory=list)
    #: Single rows, by their rank and dtype. A NaN or an infinity in any of them asks for it too.
    finite: dict[Hashable, list[Any]] = field(default_factory=dict)
    #: The program's nodes whose bfloat16 results no reader may take in float32.
    stay_rounded: set[object] = field(default_factory=set)
    opset: int = OPSET


_current = ContextVar[OnnxGraph]("onnx_graph")


def current_graph() -> OnnxGraph:
    return _current.get()


@contextlib.contextmanager
def recording(options: TranslationOptions) -> Iterator[OnnxGraph]:
    """Start a graph, to which `add_node` adds until the block ends."""
    token = _current.set(OnnxGraph(options))
    try:
        with torch.device("cpu"), torch.no_grad():
            yield current_graph()
    finally:
        _current.reset(token)


def element_type(dtype: torch.dtype) -> ir.DataType:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it has no {dtype}")
    return ir.DataType(ELEMENT_TYPES[dtype])


def add_node(operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    """Apply an operator, such as "Add" or "domain::Name", and return its first output."""
    key = operator, inputs, repr(attributes)
    return _outputs(key, operator, inputs, attributes)[0]


def add_constant(array: NDArray[Any]) -> ir.Value:
    key = (array.dtype, array.shape, array.tobytes()) if array.size <= _SMALL else object()
    return _outputs(key, "Constant", (), {"value": ir.Tensor(array)})[0]


def _outputs(
    key: Hashable, operator: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> Sequence[ir.Value]:
    graph = current_graph()
    if key not in graph.computed:
        domain, _, name = operator.rpartition("::")
        settings = ir.convenience.convert_attributes(attributes)
        count = _OUTPUTS.get(name, 1)
        graph.computed[key] = ir.Node(domain, name, inputs, settings, num_outputs=count)
        graph.nodes.append(graph.computed[key])
    return graph.computed[key].outputs
