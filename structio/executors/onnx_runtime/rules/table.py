"""The table of rules, and what a rule is told of the call that it translates."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from structio.executors.onnx_runtime.common import fits_any_float
from structio.executors.onnx_runtime.graph import FUSED_OPSET, current_graph
from structio.executors.onnx_runtime.numbers import Numeric, require
from structio.executors.onnx_runtime.values import Value, any_true, op, scalar

F = TypeVar("F", bound=Callable[..., Any])


class OpCall(NamedTuple):
    """What a rule knows besides the operation's arguments."""

    #: The shape of the first result. It has None for a size that only the result can tell.
    shape: tuple[Numeric, ...]
    #: The dtype of that result, and the one in which it is computed.
    result: torch.dtype
    dtype: torch.dtype
    #: The strides of eager's result, which tell the kernel that it used.
    stride: tuple[int, ...]

    @property
    def careful(self) -> bool:
        """Whether the rule must give eager's answer itself, and may not call `retry_if`."""
        return current_graph().options.careful

    @property
    def standalone(self) -> bool:
        return current_graph().options.standalone

    def fuse(self) -> bool:
        """Ask to use a fused operator. If that raises, the careful translation is run."""
        graph = current_graph()
        if not graph.options.fused or self.careful or self.dtype is not torch.float32:
            return False
        graph.opset = FUSED_OPSET
        self.retry_if(scalar(False))
        return True

    def retry_if(self, condition: Value) -> None:
        """Have the run repeated on the careful translation if this scalar is true."""
        current_graph().retries.append(condition.output)

    def retry_unless_finite(self, x: Value) -> None:
        # Single rows are small, so they are kept until the end and added up together.
        is_row = x.known_shape is not None and set(x.shape[:-1]) <= {1}
        row = x if is_row else op.ReduceSum(x, keepdims=0).reshape([1])
        current_graph().finite.setdefault((row.rank, row.dtype), []).append(row)

    def refuse(self, flags: Value, values: str) -> None:
        """If any flag is true, a file fails a check that names `values`. An executor uses torch."""
        if self.standalone:
            current_graph().refusals[any_true(flags).output] = values
        else:
            require((~any_true(flags)).item())

    def refuse_unless_finite(self, x: Value, values: str = "NaN or huge values") -> None:
        """Refuse NaN and infinity, for a kernel that would spread them otherwise than eager's."""
        if not _is_finite_weight(x):
            total = op.ReduceSum(x.to(torch.promote_types(x.dtype, torch.float32)), keepdims=0)
            self.refuse(op.IsNaN(total - total), values)

    def scalar(self, number: Numeric) -> Value:
        if self.result is torch.bool:
            return scalar(number, torch.bool, self.dtype)
        return scalar(number, self.dtype)


def _is_finite_weight(x: Value) -> bool:
    """Whether a tensor is a stored weight that is known to be finite, or a cast or view of one."""
    source: Any = x.output
    while (node := source.producer()) and node.op_type in ("Cast", "Reshape", "Unsqueeze"):
        source = node.inputs[0]
    if node is not None:
        return bool(node.op_type == "DequantizeLinear")
    if source.const_value is not None:  # Only the weights of a file hold their data.
        return fits_any_float(source.const_value.raw)
    return source.name in {f"w{i}" for i in current_graph().options.finite}


#: By overload, as "add.Tensor", or for all of an operation's overloads, as "add". A rule takes
#: an `OpCall` and then every argument of the schema, in order.
RULES: dict[str, Callable[..., Any]] = {}


def rule(operations: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(operations.split(), function))
        return function

    return register
