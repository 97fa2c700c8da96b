"""The operations that a file may name, and whether they give what it says that they do."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from structio.errors import ArchiveError
from structio.program import CHECKS, Program, TensorSpec, has_side_effect, origin_of, spec_of
from structio.program.operators import DISJOINT_VIEWS, is_view, overloads
from structio.program.serial import item, typed
from structio.program.sizes import READ_NUMBER, READ_SIZE, is_number, varies
from structio.torch_private.operators import Operator, is_dispatched, schema_of

#: The most that an operation may read and write, and still be tried.
_MAX_ELEMENTS = 1 << 16
_FREE_VIEWS = DISJOINT_VIEWS | overloads("expand")
_SINGULAR: type[Exception] = vars(torch.linalg)["LinAlgError"]


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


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
    """Whether two tensors, or descriptions of them, had one dtype, shape and device when traced."""
    first, second = ((x.dtype, [*map(int, x.shape)], x.device) for x in (a, b))
    return first == second


class Rehearsal:
    """Holds the specs in programs to what their operations give, on made-up values.

    Executors plan memory and rewrite operations by those specs, so a false one could change an
    answer. Each distinct operation runs once, at the sizes of the traced call, unless it is so
    large that running it would slow loading down.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def check(self, program: Program, weights: Sequence[torch.Tensor]) -> None:
        """Raise ValueError unless every operation that can be tried fits its spec."""
        known = dict(zip(program.weights, weights, strict=True))
        for node in program.operations:
            if is_number(node):
                _check_number(node)
            elif node.target is torch.ops.structio.check_that.default:
                (test,) = node.all_input_nodes
                require(is_number(test) and not node.kwargs, "a check is of no number")
            elif node.target is operator.getitem:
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
                self._try_once(node, known)

    def _try_once(self, node: fx.Node, known: dict[fx.Node, torch.Tensor]) -> None:
        operands = fx.node.map_arg((node.args, node.kwargs), _example)
        key = f"{node.target}{operands}{_example(node)}{_taken(node)}"
        if key not in self._seen:
            self._seen.add(key)
            _try(node, known)


def _example(node: fx.Node) -> Any:
    """Return a node's spec, or its number, as it was in the traced call."""

    def plain(spec: Any) -> Any:
        if isinstance(spec, TensorSpec):
            return spec.example()
        return (
            tuple(map(plain, spec)) if type(spec) is tuple else int(spec) if varies(spec) else spec
        )

    return plain(node.meta["spec"])


def _check_number(node: fx.Node) -> None:
    number, target = _example(node), node.target
    require(type(number) in (bool, int, float), "a number is described as something else")
    if target is READ_SIZE:
        source, dim = node.args
        found: Any = _operand_spec(source).example().shape[typed(dim, int)]
    elif target is READ_NUMBER:
        (source,) = node.args
        dtype, shape, *_ = _operand_spec(source).example()
        require(math.prod(shape) == 1, "a number is read from several")
        found = (float if dtype.is_floating_point else int)(number)
    else:
        found = node.target(*fx.node.map_arg(node.args, _example))  # type: ignore[operator]
    same = found == number or (found != found and number != number)
    require(same, f"a number at {origin_of(node)} is not what the file says")


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not is_number(source)]


def _is_large(node: fx.Node) -> bool:
    """A view touches no memory. Anything else costs at least what it reads and writes."""
    given = _example(node)
    specs = [*map(_example, _tensors(node)), *(given if type(given) is tuple else [given])]
    elements = sum(spec.numel for spec in specs if isinstance(spec, TensorSpec))
    return elements > _MAX_ELEMENTS and node.target not in _FREE_VIEWS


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
    if op.namespace != "aten" or has_side_effect(node) or _is_large(node):
        return False
    dtypes = {_operand_spec(source).dtype for source in _tensors(node)}
    # How many elements a mask selects decides which shapes fit.
    masked = "index" in str(op) and dtypes & {torch.bool, torch.uint8}
    checked = checked or varies(node.meta["spec"])
    if masked or (torch.Tag.dynamic_output_shape in op.tags and checked):
        return False
    # Elsewhere integers may be lengths or offsets, which a kernel trusts.
    plain = (
        (is_view(op) and len(_tensors(node)) == 1)
        or torch.Tag.core in op.tags
        or torch.Tag.pointwise in op.tags
    )
    return plain or all(dtype.is_floating_point for dtype in dtypes)


def _try(node: fx.Node, known: dict[fx.Node, torch.Tensor]) -> None:
    op: Any = node.target

    def run(fill: int) -> Any:
        def operand(source: fx.Node) -> Any:
            if is_number(source):
                return _example(source)
            if source in known:
                return known[source].detach()
            dtype, shape, _, device = _example(source)
            if node.target in _FREE_VIEWS:
                return torch.empty(shape, dtype=dtype, device=device)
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
    from_integers = not any(spec_of(n).dtype.is_floating_point for n in _tensors(node))
    for tensor, claimed in pairs:
        # Where no operand decides the dtype, this process's default does.
        default = from_integers and tensor.dtype == torch.get_default_dtype()
        if default and claimed.dtype.is_floating_point:
            claimed = claimed._replace(dtype=tensor.dtype)
        if not alike(tensor, claimed):
            raise ValueError(f"{op} at {origin_of(node)} does not give what the file says")
