"""The operations that a file may name, and whether they give what it says that they do."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from structio.errors import ArchiveError
from structio.program import CHECKS, Program, TensorSpec, has_side_effect, origin_of, spec_of
from structio.program.operators import is_view
from structio.program.serial import item
from structio.program.sizes import is_number, varies
from structio.torch_private.operators import Operator, is_dispatched, schema_of

_SINGULAR: type[Exception] = vars(torch.linalg)["LinAlgError"]


def vet_operation(allowed: Sequence[Any], op: Operator) -> None:
    """Refuse an operation that does more than compute tensors from tensors."""
    if any(given is op or given is op.overloadpacket for given in allowed):
        return
    schema = schema_of(op)
    texts = [argument.name for argument in schema.arguments if "str" in str(argument.type)]
    if schema.is_mutable or not is_dispatched(op):
        raise ArchiveError(f"The archive calls {op}, which is not a functional tensor operation.")
    # Text is how an operation would be told of a file, a process group or code to run.
    if "filename" in texts or (texts and op.namespace not in ("aten", "structio")):
        raise ArchiveError(
            f"The archive calls {op}, which takes text, and so must be allowed by name: "
            "load(path, classes=[the operation])."
        )


def alike(a: Any, b: Any) -> bool:
    """Whether two tensors, or descriptions of them, have one dtype, shape and device."""
    return bool((a.dtype, tuple(a.shape), a.device) == (b.dtype, tuple(b.shape), b.device))


class Rehearsal:
    """Holds the specs in programs to what their operations give, on made-up values.

    Executors plan memory and rewrite operations by those specs, so a false one could change an
    answer. Each distinct operation runs once, which is far less than the whole of most models.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def check(self, program: Program, weights: Sequence[torch.Tensor]) -> None:
        """Raise ValueError unless every operation that can be tried fits its spec."""
        known = dict(zip(program.weights, weights, strict=True))
        for node in program.operations:
            if any(is_number(n) or varies(n.meta["spec"]) for n in (node, *node.all_input_nodes)):
                continue  # Its spec holds only for the numbers of the traced call.
            if node.target is operator.getitem:
                source: Any = node.args[0]
                if item(source.meta["spec"], node.args[1]) != node.meta["spec"]:
                    raise ValueError(f"a result of {source.target} is described in two ways")
            elif node.target is torch.ops.structio.check_value.default:
                actual, expected = map(_operand_spec, node.args)
                if node.args[1] not in known or actual[:2] != expected[:2]:
                    raise ValueError("a check compares unlike values")
            elif node.target is torch.ops.structio.check_shape.default:
                checked, shape = node.args
                if list(_operand_spec(checked).shape) != shape:
                    raise ValueError("a check compares unlike shapes")
            elif _can_be_tried(node):
                operands = fx.node.map_arg((node.args, node.kwargs), _operand_spec)
                key = f"{node.target}{operands}{node.meta['spec']}{_taken(node)}"
                if key not in self._seen:
                    self._seen.add(key)
                    _try(node, known)


def _operand_spec(node: Any) -> TensorSpec:
    if not isinstance(node.meta["spec"], TensorSpec):
        raise ValueError(f"{node.target} is used as a tensor, but gives none")
    return spec_of(node)


def _taken(node: fx.Node) -> list[Any]:
    return [user.args[1] for user in node.users if user.target is operator.getitem]


def _can_be_tried(node: fx.Node) -> bool:
    """Whether made-up values are safe for an operation, and give the shapes that real ones do."""
    op: Any = node.target
    results = [node, *(user for user in node.users if user.target is operator.getitem)]
    checked = any(user.target in CHECKS for result in results for user in result.users)
    if op.namespace != "aten" or has_side_effect(node):
        return False
    dtypes = {_operand_spec(source).dtype for source in node.all_input_nodes}
    # How many elements a mask selects decides which shapes fit.
    masked = "index" in str(op) and dtypes & {torch.bool, torch.uint8}
    if masked or (torch.Tag.dynamic_output_shape in op.tags and checked):
        return False
    # Elsewhere integers may be lengths or offsets, which a kernel trusts.
    plain = (
        (is_view(op) and len(node.all_input_nodes) == 1)
        or torch.Tag.core in op.tags
        or torch.Tag.pointwise in op.tags
    )
    return plain or all(dtype.is_floating_point for dtype in dtypes)


def _try(node: fx.Node, known: dict[fx.Node, torch.Tensor]) -> None:
    op: Any = node.target

    def run(fill: int) -> Any:
        def operand(source: fx.Node) -> torch.Tensor:
            dtype, shape, _, device = spec_of(source)
            if source in known:
                return known[source].detach()
            return torch.full(shape, fill, dtype=dtype, device=device)

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        return op(*args, **kwargs)

    try:
        try:
            result = run(0)  # Always an index, but never a divisor.
        except RuntimeError:
            result = run(1)
    except (NotImplementedError, _SINGULAR):
        return  # The executor may have a kernel that torch lacks, and real values may be regular.
    except Exception as error:
        raise ValueError(f"{op} at {origin_of(node)} cannot run: {error}") from error
    spec = node.meta["spec"]
    if isinstance(result, torch.Tensor):
        pairs = [(result, spec)]
    else:
        pairs = [(result[position], spec[position]) for position in _taken(node)]
    from_integers = not any(spec_of(n).dtype.is_floating_point for n in node.all_input_nodes)
    for tensor, claimed in pairs:
        # Where no operand decides the dtype, this process's default does.
        default = from_integers and tensor.dtype == torch.get_default_dtype()
        if default and claimed.dtype.is_floating_point:
            claimed = claimed._replace(dtype=tensor.dtype)
        if not alike(tensor, claimed):
            raise ValueError(f"{op} at {origin_of(node)} does not give what the file says")
