"""Translate a rare operation with ONNX Script's library, which is imported on first need."""

import inspect
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from structio.executors.onnx_runtime.graph import Unsupported, current_graph, element_type
from structio.executors.onnx_runtime.numbers import Number
from structio.executors.onnx_runtime.values import Value, constant, scalar
from structio.locks import new_lock
from structio.torch_private.onnx_export import onnx_input, onnx_recorder
from structio.torch_private.operators import Operator

#: The operations that are left to the library. Its translations of these agree with eager on
#: torch's own test samples, also with NaN, infinities and large integers. Many others do not.
VERIFIED = frozenset(
    """acos acosh asin asinh atanh cosh sinh tan exp2 log2 log10 masked_scatter
    torchvision::roi_align torchvision::deform_conv2d""".split()
)
# ONNX Script keeps its evaluator in a global.
_lock = new_lock()


def translate_call(target: Operator, dtype: torch.dtype, *arguments: Any) -> list[Value]:
    """Translate a call, given every argument of its schema. Its results must be of `dtype`."""
    import onnxscript
    from onnxscript import evaluator
    from onnxscript.function_libs.torch_lib import ops, registration

    del ops  # Importing it fills the registry.
    if target.name() not in registration.default_registry:
        raise Unsupported
    (overload,) = registration.default_registry[target.name()].overloads
    # A function that is not traced would have to be stored in the model.
    function = getattr(overload, "func", None)
    if function is None or len(arguments) > len(inspect.signature(function).parameters):
        raise Unsupported
    nodes, recorder = current_graph().nodes, onnx_recorder(onnxscript.opset18)

    def convert(item: Any) -> Any:
        item = scalar(item) if isinstance(item, Number) else item
        if not isinstance(item, Value):
            return item
        tensor = onnx_input(onnxscript.opset18, "operand")
        tensor.dtype = element_type(item.dtype)
        tensor.shape = item.with_shape(item.shape).output.shape
        nodes.append(ir.Node("", "Identity", [item.output], outputs=[tensor]))
        return tensor

    converted = [fx.node.map_aggregate(argument, convert) for argument in arguments]
    try:
        with _lock, evaluator.default_as(recorder):
            result = function(*(list(x) if isinstance(x, list | tuple) else x for x in converted))
    except Exception as error:
        raise Unsupported(f"ONNX Script says: {error}") from error
    if recorder.functions:
        raise Unsupported
    for node in recorder.nodes:
        _fix_known_sizes(node)
        nodes.append(node)
        current_graph().opset = max(current_graph().opset, node.version or 0)
    return [Value(x, dtype) for x in ([result] if isinstance(result, ir.Value) else result)]


def _fix_known_sizes(node: ir.Node) -> None:
    """Have a node that reads only fixed sizes give a constant.

    The runtime would not if another size varies, and would then cut up an LSTM's weights each run.
    """
    x = node.inputs[0] if node.op_type == "Shape" else None
    if x is None or x.shape is None:
        return
    sizes = x.shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
    if all(isinstance(size, int) for size in sizes):
        node.op_type = "Identity"
        node.attributes.clear()
        node.replace_input_with(0, constant(torch.tensor(sizes, dtype=torch.int64)).output)
