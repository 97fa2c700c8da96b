"""Show that a call computes the same with its padding and without, but for the sizes of tensors.

Two paths are compared operation by operation. What depends on the caller's values must be the same
operations on the same operands. All else follows from the sizes and the weights, so it is computed:
numbers must be equal, and the smaller of two tensors must be the start of the larger.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import origin_of
from structio.program.dependence import name_of
from structio.program.graph import ancestors, evaluate
from structio.program.operators import RESHAPING, overloads
from structio.runtime.buckets.influence.tables import grows_with_sizes, is_extent, starts
from structio.runtime.buckets.paths import Path
from structio.runtime.variant import neutral_modes, weights_of
from structio.signature.binding import Call
from structio.state.places import Place
from structio.torch_private.operators import Operator, named_arguments
from structio.trace.result import Outside, Returned, Viewing
from structio.tree import kinds
from structio.tree.constants import same_constant

#: These only pass values on. Whether a trace has one may depend on a size, so they are skipped.
_COPYING = RESHAPING | overloads("clone expand")
#: For each operation, the value of the other operand with which it changes nothing.
_UNITS = {"add": 0, "mul": 1, "masked_fill": False}

#: An operator, with its positional and keyword arguments.
_Invocation = tuple[object, Sequence[Any], Mapping[str, Any]]


class Difference(NamedTuple):
    """Where two paths first differ."""

    where: str
    #: Whether one path computes there with a number that follows from the size, or returns it.
    uses_size: bool = False

    def __str__(self) -> str:
        if self.uses_size:
            return f"at {self.where}, it uses a number that follows from the size."
        return f"without the padding, the model does something else at {self.where}."


def difference(
    real: tuple[Path, Call], padded: tuple[Path, Call], masks: Collection[int]
) -> Difference | None:
    """Compare the paths of a call and of its padded form, for the call's own sizes.

    A model may skip a mask that hides nothing. The result then holds only for the present values of
    the arguments `masks`.
    """
    (path, call), (padded_path, _) = real, padded
    # Weights are compared by value, and only those of the padded call are watched for changes.
    watched = set(map(id, weights_of(padded_path.trace)))
    for weight in path.trace.weights:
        if isinstance(weight, Place) and id(weight.obj) not in watched:
            return Difference(f"its use of {weight.path}")
    with neutral_modes():
        found = _compare(_PathOnCall(*real), _PathOnCall(*padded))
        if found is None or path is padded_path:
            return found
        # First change the path but not the call, and then the call but not the path.
        found = _compare(_PathOnCall(*real, masks), _PathOnCall(padded_path, call, masks))
        if found is None:
            found = _compare(_PathOnCall(padded_path, call), _PathOnCall(*padded))
        return None if found is None else Difference(found.where)


class _PathOnCall:
    """A path on one call. With `masks`, operations that then change nothing are left out."""

    def __init__(self, path: Path, call: Call, masks: Collection[int] | None = None) -> None:
        self.path, self.trace, self.call = path, path.trace, call
        self.simplifies = masks is not None
        self.dependent = path.dependent(masks or ())
        self._values = path.given(call)
        self.outputs = path.trace.program.outputs
        self.sources = dict(zip(path.trace.program.inputs, path.trace.inputs, strict=True))

    def value(self, node: fx.Node) -> Any:
        evaluate(sorted(ancestors([node], self._values)), self._values)
        return self._values[node]

    def operand(self, given: Any) -> Any:
        """Return the node or the input that an argument comes from, or else its value."""
        given = self.outputs[given.output] if type(given) is Returned else given
        if not isinstance(given, fx.Node):
            return given.obj if isinstance(given, Place) else given
        while given in self.dependent and (inner := self._unchanged(given)) is not None:
            given = inner
        if given not in self.dependent:
            return self.value(given)
        return self._name(self.sources[given]) if given in self.sources else given

    def _name(self, source: Outside) -> str:
        """Name an input in a way that is the same for every path."""
        if isinstance(source, Place):
            return f"the model's tensor {id(source.obj)}"
        return f"the argument {self.call.flat.structure.same.get(source, source)}"

    def _unchanged(self, node: fx.Node) -> Any:
        """Return the operand whose values a node only passes on."""
        name, args = name_of(node), node.args
        if node.target in _COPYING:
            return args[0]
        if self.simplifies and name == "where" and len(args) == 3:
            return next((args[i] for i in (1, 2) if self._is_all(args[0], i == 1)), None)
        if self.simplifies and name in _UNITS and not node.kwargs:
            orders = [args[:2]] if name == "masked_fill" else [args[:2], args[1::-1]]
            return next((x for x, other in orders if self._is_all(other, _UNITS[name])), None)
        return None

    def _is_all(self, given: Any, value: int) -> bool:
        known = isinstance(given, fx.Node) and given not in self.dependent
        return known and bool(torch.as_tensor(self.value(given) == value).all())

    def arguments(
        self, op: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        if not isinstance(op, Operator):
            return {"": args}
        named = named_arguments(op, args, kwargs)
        if self.simplifies and "is_causal" in named:
            named |= {"enable_gqa": False, **_plain_attention(self.operand(named["attn_mask"]))}
        return named

    def ends(self) -> Iterator[Any]:
        """Yield all that the trace returns, stores and checks, apart from its quick checks."""
        result = self.trace.result
        for index, node in enumerate(result.nodes):
            whole = node.kind in (kinds.CONSTANT, kinds.REFERENCE)
            yield [node.kind.name, node.keys, result.same.get(index), node.meta if whole else None]
            if leaf := self.trace.leaves.get(index):
                start = self._name(leaf.outside) if isinstance(leaf.outside, int) else leaf.outside
                views = [viewing for viewing in leaf.viewings if viewing.op not in _COPYING]
                offset = leaf.view.offset if leaf.view else 0
                yield [start if leaf.output is None else self.outputs[leaf.output], offset, views]
        for target, edit in self.trace.edits:
            yield [getattr(target, "path", target), getattr(edit, "set_names", ())]
        yield [check for check in self.path.costly_checks if check in self.dependent]


def _plain_attention(mask: object) -> dict[str, Any]:
    """Return the arguments that say without a mask what this one says, if any do."""
    if not isinstance(mask, Tensor):
        return {}
    seen = mask if mask.dtype is torch.bool else mask == 0
    if seen.all():
        return {"attn_mask": None}
    plain = mask is seen or (seen | (mask <= torch.finfo(mask.dtype).min)).all()
    causal = mask.dim() > 1 and plain and torch.equal(seen, torch.ones_like(seen).tril())
    return {"attn_mask": None, "is_causal": True} if causal else {}


def _compare(a: _PathOnCall, b: _PathOnCall) -> Difference | None:
    try:
        return _PathMatcher(a, b).run()
    except (RuntimeError, IndexError, ArithmeticError):  # A path does not work at these sizes.
        return Difference("a test of the size")


class _PathMatcher:
    def __init__(self, a: _PathOnCall, b: _PathOnCall) -> None:
        self.a, self.b = a, b
        shapes = zip(a.call.flat.tensors, b.call.flat.tensors, strict=True)
        #: Each size of the first call, with that of the second.
        self.sizes = {pair for x, y in shapes for pair in zip(x.shape, y.shape, strict=True)}
        #: Pairs of arguments to compare, each with the node that takes the first.
        self.pending: list[tuple[Any, Any, fx.Node | None]] = [([*a.ends()], [*b.ends()], None)]
        self.seen: set[tuple[fx.Node, fx.Node]] = set()

    def run(self) -> Difference | None:
        while self.pending:
            first, second, user = self.pending.pop()
            x, y = self.a.operand(first), self.b.operand(second)
            if not self._match(x, y, user):
                if user is None:
                    where = origin_of(x) if isinstance(x, fx.Node) else "what it returns or stores"
                    return Difference(str(where), type(first) is Returned)
                pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
                return Difference(str(origin_of(user)), pointwise and isinstance(x, int | float))
        return None

    def _match(self, x: Any, y: Any, user: fx.Node | None) -> bool:
        """Compare one level, and leave the rest pending."""
        if isinstance(x, fx.Node) and isinstance(y, fx.Node):
            if (x, y) in self.seen:
                return True
            self.seen.add((x, y))
            return self._match_calls((x.target, x.args, x.kwargs), (y.target, y.args, y.kwargs), x)
        if type(x) is Viewing and type(y) is Viewing:
            return self._match_calls((x.op, (None, *x.args), {}), (y.op, (None, *y.args), {}), user)
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            self.pending += ((first, second, user) for first, second in zip(x, y, strict=False))
            return len(x) == len(y)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return starts(x, y)
        return same_constant(x, y)

    def _match_calls(self, first: _Invocation, second: _Invocation, user: fx.Node | None) -> bool:
        if first[0] is not second[0]:
            return False
        ours, theirs = self.a.arguments(*first), self.b.arguments(*second)
        if ours.get("is_causal") != theirs.get("is_causal") and self.a.simplifies:
            # A single key is seen by every query, causal or not.
            if self.a.value(ours["key"]).shape[-2] > 1:
                return False
            del ours["is_causal"]
        for name, given in ours.items():
            many = isinstance(given, list | tuple) and len(given) == len(theirs[name] or ())
            pairs = zip(given, theirs[name], strict=True) if many else [(given, theirs[name])]
            for position, (x, y) in enumerate(pairs):
                if not (is_extent(name, position) and self._are_extents(x, y)):
                    self.pending.append((x, y, user))
        return True

    def _are_extents(self, x: Any, y: Any) -> bool:
        """Whether two lengths may differ, since they only grow with the calls' sizes."""
        if type(x) is int and type(y) is int:
            return (x, y) in self.sizes
        return all(map(_follows_sizes, (self.a, self.b), (x, y)))


def _follows_sizes(side: _PathOnCall, given: Any) -> bool:
    node = side.outputs[given.output] if type(given) is Returned else given
    if not isinstance(node, fx.Node):
        return type(node) is int
    return node not in side.dependent and grows_with_sizes(side.trace.program, node)
