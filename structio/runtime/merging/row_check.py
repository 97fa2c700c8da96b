"""Show that a program keeps the rows of a batch apart, however many there are.

The program is run on one row. Beside each value, the run notes where the rows would lie in it, or
how a number would grow with them. `row_rules.py` has the rules for most operations. Those here are
for the few that may take the number of rows, as the size of their result.
"""

import dataclasses
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from structio.interrupts import unless_it_fails
from structio.program import Program, Shape, Size, is_number, origin_of
from structio.program.dependence import costly, input_dependent, name_of, selects
from structio.program.graph import ancestors, call_target, evaluate, is_random
from structio.program.operators import DISJOINT_VIEWS
from structio.program.passes.editing import is_pure, shape_of
from structio.program.passes.row_rules import Result, rule_for, sources_of
from structio.program.sizes import READ_SIZE
from structio.torch_private.operators import named_arguments

_T = TypeVar("_T")
_ROWS = Size(1, ("rows",))
_FACTORIES = frozenset("empty full new_empty new_full new_ones new_zeros ones zeros".split())
#: For each operation that is given its result's sizes, or factors for them, that parameter.
_SIZED = {"reshape": "shape", "expand": "size", "repeat": "repeats"} | dict.fromkeys(
    _FACTORIES, "size"
)


class Unmergeable(Exception):
    """Calls cannot be merged, or cannot be padded. Its text can follow "because"."""


class Rows(NamedTuple):
    """Where the rows lie in a tensor."""

    dim: int
    #: How often they repeat along it, as when tokens were put first and then flattened with them.
    repeats: int = 1
    #: Whether each holds its own number. That is only good for selecting from the same row.
    numbered: bool = False


@dataclasses.dataclass(slots=True)
class RowValue:
    """What a node gives for one row."""

    value: Any
    rows: Rows | None = None
    #: A number is `value * rows ** power`. With None, it depends on the rows in another way.
    power: int | None = 0

    @property
    def shape(self) -> Shape:
        dim = self.rows.dim if self.rows else None
        return tuple(size * _ROWS if i == dim else size for i, size in enumerate(self.value.shape))

    def __repr__(self) -> str:
        """All that an operation's sizes, and its rule, can depend on."""
        if isinstance(self.value, Tensor):
            return f"{self.value.dtype}{self.value.shape}{self.rows}"
        return f"{self.value!r}*rows**{self.power}"


class RowCheck:
    """Checks some nodes of a program, and all that they are computed from."""

    def __init__(self, program: Program, ends: Collection[fx.Node]) -> None:
        self._program, self._ends = program, ends
        self._steps = sorted(ancestors(ends, set(program.placeholders)))
        numbers = frozenset(node for node in program.inputs if not shape_of(node))
        self._dependent = input_dependent(program, numbers)
        #: Their values decide no size, so each layer may reuse the results of the first.
        self._reusable = self._dependent & costly(program)

    def run(self, tensors: Sequence[Tensor], joined: Collection[int]) -> dict[fx.Node, RowValue]:
        """Run on the weights and on inputs of one row. Only the shapes of the results are right."""
        results: dict[object, Any] = {}

        def call(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            if node.target is operator.getitem:
                return args[0][args[1]]
            self._refuse_effects(node)
            if node not in self._reusable:
                return _computed(node, args, kwargs)
            key = node.target, f"{args}{kwargs}"
            if key not in results:
                results[key] = _computed(node, args, kwargs)
            return results[key]

        values = dict(zip(self._program.placeholders, map(RowValue, tensors), strict=True))
        for position in joined:
            values[self._program.inputs[position]].rows = Rows(0)
        evaluate(self._steps, values, call, keep=self._ends)
        return {node: values[node] for node in self._ends}

    def _refuse_effects(self, node: fx.Node) -> None:
        if not is_pure(node):
            what = "draws random numbers" if is_random(node) else "may have an effect"
            raise Unmergeable(f"{_describe(node)} {what}")
        if node in self._dependent:
            operands = [x for x in node.all_input_nodes if x in self._dependent]
            if is_number(node) or selects(node, operands):
                raise Unmergeable(f"values decide a size or a number at {origin_of(node)}")


def _describe(node: fx.Node) -> str:
    return f"{name_of(node)} at {origin_of(node)}"


def _items(arguments: Any, kind: type[_T]) -> list[_T]:
    """List all of one kind that stands among some arguments, in their order."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [each for each in found if isinstance(each, kind)]


def _values(arguments: object) -> list[RowValue]:
    return _items(arguments, RowValue)


def _plain(argument: Any) -> Any:
    return fx.node.map_aggregate(argument, lambda x: x.value if isinstance(x, RowValue) else x)


def _as_value(argument: object) -> RowValue:
    return argument if isinstance(argument, RowValue) else RowValue(argument)


def _computed(
    node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> RowValue | list[RowValue]:
    operands = _values((args, kwargs))
    is_known = is_number(node) or name_of(node) in _SIZED or rule_for(node)
    if not is_known and any(x.rows for x in operands):  # It may not even run on a single row.
        raise Unmergeable(f"{_describe(node)} may mix rows")
    result = call_target(node, *_plain((args, kwargs)))
    if is_number(node):
        return RowValue(result, power=_power(node, [*map(_as_value, args)]))
    several = isinstance(result, list | tuple)
    results = list(map(RowValue, result if several else [result]))
    if any(x.rows or x.power != 0 for x in operands):
        for number, each in enumerate(results):
            each.rows = _rows_in(node, args, kwargs, each.value.shape, number)
    return results if several else results[0]


def _power(node: fx.Node, operands: Sequence[RowValue]) -> int | None:
    """Return the power of the number of rows that a computed number is a multiple of."""
    if node.target is READ_SIZE:
        x, dim = operands
        return int(x.rows is not None and x.rows.dim == dim.value % x.value.dim())
    if all(x.power == 0 and x.rows is None for x in operands):
        return 0
    a, b = operands[0], operands[-1]
    if a.power is None or b.power is None or {type(a.value), type(b.value)} != {int}:
        return None
    if node.target is operator.mul:
        return a.power + b.power
    if node.target is operator.floordiv:
        return a.power - b.power if a.power >= b.power and a.value % b.value == 0 else None
    if a.power == b.power and node.target in (operator.add, operator.sub):
        return a.power
    if node.target in (torch.sym_max, torch.sym_min):
        low, high = sorted((a, b), key=lambda x: (x.power, x.value))
        if 0 <= low.value <= high.value:
            return (high if node.target is torch.sym_max else low).power
    return None


def _rows_in(
    node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any], shape: Sequence[int], number: int
) -> Rows | None:
    """Return where the rows lie in one result of a node, or raise."""
    name, named = name_of(node), named_arguments(node.target, args, kwargs)  # type: ignore[arg-type]
    sizes = [*map(_as_value, named.pop(_SIZED[name]))] if name in _SIZED else []
    end = _as_value(named.get("end"))
    if name == "arange" and (end.value, end.power) == (1, 1) and _counts_from_zero(named):
        return Rows(0, numbered=True)
    powers = [size.power for size in sizes if size.power != 0]
    numbered = any(x.rows and x.rows.numbered for x in _values(named))
    moves = node.target in DISJOINT_VIEWS or name in ("expand", "index")
    if powers not in ([], [1]) or any(x.power != 0 for x in _values(named)) or (numbered > moves):
        raise Unmergeable(f"{_describe(node)} uses the number of rows, or a row's position")
    source = RowValue(torch.empty(())) if name in _FACTORIES else _as_value(named.get("self"))
    if name in _FACTORIES and not powers:
        return None
    if name == "reshape":
        rows = _reshaped(source, sizes, shape)
    elif name in _SIZED:
        rows = _repeated(source, sizes, shape, name == "repeat")
    else:
        rows = None
        with unless_it_fails():  # A rule may not expect this overload, or a computed dimension.
            rows = next(_by_rule(node, args, kwargs, shape, number), None)
    if rows is None:
        raise Unmergeable(f"{_describe(node)} may mix rows")
    return rows


def _counts_from_zero(named: Mapping[str, Any]) -> bool:
    return bool((named.get("start", 0), named.get("step", 1)) == (0, 1))


def _reshaped(x: RowValue, sizes: Sequence[RowValue], shape: Sequence[int]) -> Rows | None:
    dims = [d for d, size in enumerate(sizes) if size.power]
    dims = dims or [d for d, size in enumerate(sizes) if size.value == -1]
    if x.rows is None or not dims or not x.value.numel():
        return None
    before = math.prod(x.value.shape[: x.rows.dim]) * x.rows.repeats
    repeats, left = divmod(before, math.prod(shape[: dims[0]]))
    return None if left or shape[dims[0]] % repeats else Rows(dims[0], repeats, x.rows.numbered)


def _repeated(
    x: RowValue, sizes: Sequence[RowValue], shape: Sequence[int], tiles: bool
) -> Rows | None:
    """`expand` and `repeat` keep the rows that there are, or make them as copies."""
    added = len(shape) - x.value.dim()
    dims = [d for d, size in enumerate(sizes) if size.power]
    if x.rows is None:
        return Rows(dims[0]) if tiles or ((1,) * added + x.value.shape)[dims[0]] == 1 else None
    rows = x.rows._replace(dim=x.rows.dim + added)
    size = sizes[rows.dim]
    if tiles:
        return None if dims else rows._replace(repeats=rows.repeats * size.value)
    is_kept = dims == [rows.dim] and size.value == x.value.shape[x.rows.dim]
    return rows if is_kept or (not dims and size.value == -1) else None


def _by_rule(
    node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any], shape: Sequence[int], number: int
) -> Iterator[Rows]:
    """Yield the place of the rows, if a dimension of the result takes those of every operand."""
    given = dict(
        zip(_items((node.args, node.kwargs), fx.Node), _values((args, kwargs)), strict=True)
    )
    if name_of(node) == "index":
        args = _selecting_within_rows(*args)
    operands = [x for x in _values(args) if x.rows]
    layouts = {(x.value.shape[x.rows.dim], *x.rows[1:]) for x in operands if x.rows}
    if len(layouts) != 1 or any(x.rows for x in _values(kwargs)):
        return
    ((size, repeats, numbered),) = layouts
    if numbered and name_of(node) == "index":
        return
    for dim in (dim for dim, found in enumerate(shape) if found == size != 0):
        tried = RowValue(torch.empty(shape, device="meta"), Rows(dim)).shape
        sources = sources_of(Result(node, tried, lambda x: given[x].shape, number), dim)
        if sources is not None and all(_lies(x, sources.get(i)) for i, x in enumerate(args)):
            yield Rows(dim, repeats, numbered)


def _lies(argument: object, dim: Any) -> bool:
    """Whether an argument has its rows along a dimension or, with None, has none."""
    if isinstance(argument, list | tuple):
        return all(map(_lies, argument, dim or [None] * len(argument)))
    rows = _as_value(argument).rows
    return bool((rows.dim if rows else None) == dim)


def _selecting_within_rows(x: RowValue, indices: Sequence[RowValue | None]) -> list[Any]:
    """In `x[arange(rows), i]` each row reads only itself, as if `x` were a table for all."""
    index = indices[x.rows.dim] if x.rows and x.rows.dim < len(indices) else None
    if not (x.rows and index and index.rows and index.rows.numbered and not x.rows.numbered):
        return [x, indices]
    if x.value.shape[x.rows.dim] != 1:
        return [x, indices]
    plain = RowValue(index.value, index.rows._replace(numbered=False))
    return [
        RowValue(x.value),
        [plain if d == x.rows.dim else each for d, each in enumerate(indices)],
    ]
