"""Hide from ONNX Runtime the patterns that its default optimizers rewrite wrongly.

A file cannot turn an optimizer off, as the executor does. But they match only neighbouring nodes,
so a barrier between two nodes stops them. That is a `Max` of one operand, which copies it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

#: Optimizers fold these into a constant, or look past them.
_MOVES = frozenset("Identity Reshape Squeeze Unsqueeze Transpose Expand".split())
#: The sign of a zero does not last through these.
_UNSIGNED = frozenset("Conv Gemm MatMul LayerNormalization ReduceMean ReduceSum Exp Shape".split())
#: A larger factor, or its reciprocal, may be what keeps a product within the range of its dtype.
_LARGEST_FACTOR = 1e10


def _origin(value: Any) -> Any:
    while (node := value.producer()) and node.op_type in _MOVES:
        value = node.inputs[0]
    return value


def _made_by(value: ir.Value, operator: str) -> bool:
    node = _origin(value).producer()
    return node is not None and node.op_type == operator


def _floats(value: ir.Value | None) -> NDArray[Any]:
    """Return the elements of a float constant, and none for any other value."""
    tensor = value and ir.convenience.get_const_tensor(_origin(value))
    return tensor.numpy() if tensor and tensor.dtype.is_floating_point() else np.empty(0, "f")


def _scales_far(node: ir.Node | None) -> bool:
    """Whether a node applies a factor that must not be moved into a sum of products, or past it."""
    if node is None or node.op_type not in ("Mul", "Div", "BatchNormalization"):
        return False
    return any(
        not np.isfinite(x).all()
        or (x.size == 1 and not 1 / _LARGEST_FACTOR < abs(x.item()) < _LARGEST_FACTOR)
        for x in map(_floats, node.inputs)
    )


#: Operators, with a test of such a node and one of its operands that asks for a barrier between.
_BARRIERS: list[tuple[str, Callable[[Any, ir.Value], bool]]] = [
    # The fusions of norms overlook the exponent, `keepdims` and the order of a difference.
    ("Div", lambda node, x: x is node.inputs[1] and _made_by(x, "Sqrt")),
    # SkipLayerNormFusion's kernel is slower, and in some releases loses a small variance.
    ("LayerNormalization", lambda node, x: x is node.inputs[0] and _made_by(x, "Add")),
    # FuseReluClip fails the whole session for float64.
    ("Clip", lambda node, x: _floats(node.inputs[1]).itemsize == 8),
    # Pools do not pad with zeros, and take neither wide padding nor an empty image.
    ("MaxPool AveragePool", lambda node, x: _made_by(x, "Pad") and x.dtype != ir.DataType.UINT8),
    # Older releases take the last dimension of the product for the channels.
    ("BatchNormalization", lambda node, x: _made_by(x, "MatMul")),
    # ConvMulFusion, ConvBNFusion and MatMulScaleFusion move a factor.
    ("Mul Div BatchNormalization", lambda node, x: _scales_far(node)),
    ("MatMul", lambda node, x: _scales_far(_origin(x).producer())),
]


def add_barriers(graph: ir.Graph) -> None:
    names = (f"barrier {number}" for number in itertools.count())

    def wrap(node: Any, position: int, operator: str) -> None:
        added = ir.node(operator, [node.inputs[position]], outputs=[ir.Value(name=next(names))])
        node.graph.insert_before(node, added)
        node.replace_input_with(position, added.outputs[0])

    # These values reach a divisor, where the sign of a zero decides that of an infinity.
    sign_shows: set[ir.Value | None] = set()
    for node in reversed(list(graph.all_nodes())):
        signed = not sign_shows.isdisjoint(node.outputs)
        inverts = node.op_type == "Pow" and not (_floats(node.inputs[1]) > 0).any()
        if inverts or (signed and node.op_type not in _UNSIGNED):
            sign_shows.update(node.inputs)
        elif node.op_type in ("Reciprocal", "Div"):
            sign_shows.add(node.inputs[-1])
        if _would_be_dropped(node, signed):
            # The same result is `-a * -b`, `-a / -b` or a `Sum`, which that optimizer leaves.
            for position in {"Add": [], "Sub": [1]}.get(node.op_type, [0, 1]):
                wrap(node, position, "Neg")
            node.op_type = "Sum" if node.op_type in ("Add", "Sub") else node.op_type
        tests = [test for operators, test in _BARRIERS if node.op_type in operators.split()]
        for position, x in enumerate(node.inputs):
            if x and any(test(node, x) for test in tests) and not _floats(x).size:
                wrap(node, position, "Max")


def _would_be_dropped(node: ir.Node, sign_shows: bool) -> bool:
    """Whether NoopElimination mistakes a node for `x + 0` or `x * 1`. No barrier prevents that.

    It compares in float32, and overlooks that adding 0.0 turns -0.0 into 0.0.
    """
    if (neutral := {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(node.op_type)) is None:
        return False
    numbers = (x.item() for x in map(_floats, node.inputs) if x.size == 1)
    return any(
        abs(n) < 2 and np.float32(n) == neutral and (n != neutral or (sign_shows and not neutral))
        for n in numbers
    )
