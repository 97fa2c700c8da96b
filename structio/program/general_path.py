"""Make one program serve the calls of several paths.

Models take short cuts: they leave out a mask that hides nothing, or test for a single token. The
*general* path gives the same result as such a *special* one if both apply the same operations to
the caller's values, but for some that change nothing. That may rest on conditions, such as that two
sizes are equal or that a mask is causal. The merged program computes as the general path does, and
checks on each call that either the general path applies, or a special one with all its conditions.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from structio.program import CHECKS, Program, TensorSpec, is_number, origin_of, spec_of
from structio.program.checks import CHECK_THAT
from structio.program.conditions import ConditionWriter, Unprovable
from structio.program.dependence import input_dependent
from structio.program.passes import remove_dead_code
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    is_pure,
    operand_of,
    shape_of,
)
from structio.program.passes.transformer import ATTENTION, group_heads


class Weighted(NamedTuple):
    program: Program
    weights: Sequence[Tensor]


def merge(paths: Sequence[Weighted], known: Collection[int]) -> Iterator[tuple[int, Weighted]]:
    """Yield each program that stands for all the paths, with the number of its general path.

    The paths take the same inputs, and conditions may read those at the positions `known`.
    """
    normal = [Weighted(_normalised(program), weights) for program, weights in paths]
    for by_value, (number, general) in itertools.product((False, True), enumerate(normal)):
        with contextlib.suppress(Unprovable):
            yield number, _merged(general, [p for p in normal if p is not general], known, by_value)


def conditions_for(
    general: Weighted, special: Weighted, known: Collection[int]
) -> tuple[Weighted, list[fx.Node]]:
    """Return the general path with some conditions added, and those, or raise `Unprovable`.

    A call that meets them takes the special path, and gets the same outputs from the general one,
    whatever that one's own checks say.
    """
    program = _normalised(general.program)
    readable = frozenset(program.inputs[n] for n in known)
    own = [node for node in program.operations if node.target in CHECKS]
    writer = ConditionWriter(program, general.weights)
    normal = Weighted(_normalised(special.program), special.weights)
    varied = input_dependent(program, readable)
    checked, assumed = _Comparison(writer, varied, normal, by_value=False).conditions()
    facts = [fact for check in own for fact in _relied_on(writer, check)]
    return Weighted(writer.program(), writer.weights), [*checked, *facts, *assumed]


def _normalised(program: Program) -> Program:
    program = program.copy()
    for node in calls(program, {aten.clone.default}):
        Editor(node).replace(operand_of(node))
    for node in calls(program, {ATTENTION}):
        group_heads(node)
    for node in calls(program, {ATTENTION}):
        _unpack_heads(node)
    remove_dead_code(program)
    return program


def _unpack_heads(node: fx.Node) -> None:
    """Rewrite attention in which the heads that share keys stand as the queries of one head."""
    named, packed = arguments_of(node), operand_of(node)
    if packed.target is not aten.reshape.default or len(shape_of(packed)) != 4:
        return
    query, mask = operand_of(packed), named["attn_mask"]
    batch, groups, count, depth = shape_of(packed)
    same_for_all = not named["is_causal"] and (mask is None or shape_of(mask)[-3:-1] == (1, 1))
    fits = shape_of(query) == (batch, groups * count, 1, depth) and count != 1
    keyed = all(shape_of(named[name])[:2][1:] == (groups,) for name in ("key", "value"))
    if same_for_all and fits and keyed and shape_of(node)[:3] == (batch, groups, count):
        edit, shape = Editor(node), (batch, groups * count, 1, shape_of(node)[3])
        plain = edit.call(ATTENTION, query, *node.args[1:], shape=shape)
        plain.kwargs = {**node.kwargs, "enable_gqa": True}
        users, packed = list(node.users), edit.reshape(plain, shape_of(node))
        edit.replace(packed)
        for user in users:
            if user.target is aten.reshape.default and shape_of(user) == shape:
                Editor(user).replace(plain)


def _merged(
    general: Weighted, others: Sequence[Weighted], known: Collection[int], by_value: bool
) -> Weighted:
    program = general.program.copy()
    own = [node for node in program.operations if node.target in CHECKS]
    readable = frozenset(program.inputs[n] for n in known)
    varied = input_dependent(program, readable)
    writer = ConditionWriter(program, general.weights)
    pairs = [_Comparison(writer, varied, each, by_value).conditions() for each in others]
    # A condition on the caller's values would refuse calls that the special path takes.
    varied = input_dependent(writer.program(), readable)
    _require(varied.isdisjoint(each for _, assumed in pairs for each in assumed))
    needs = [[*checked, *assumed] for checked, assumed in pairs]
    dropped = [check for check in own if any(writer.condition(check) not in n for n in needs)]
    kept = {writer.condition(check) for check in own if check not in dropped}
    facts = [fact for check in dropped for fact in _relied_on(writer, check)]
    alternatives = [
        [*map(writer.condition, dropped)],
        *([each for each in (*found, *facts) if each not in kept] for found in needs),
    ]
    if dropped:
        writer.require_any(alternatives, origin_of(dropped[0]))
    for check in dropped:
        program.graph.erase_node(check)
    merged = writer.program()
    remove_dead_code(merged)
    return Weighted(merged, writer.weights)


def _relied_on(writer: ConditionWriter, check: fx.Node) -> Iterator[fx.Node]:
    """Yield what the tracer has concluded from a check, and used for the sizes in its specs."""
    if check.target is CHECK_THAT:
        test = operand_of(check)
        if test.target is operator.eq or (test.target is operator.lt and test.args[1] == 0):
            yield test
        elif test.target in (operator.ge, operator.gt):
            yield writer.compare(operator.ge, test.args[0], 0)


class _Comparison:
    """Pairs the nodes of the general path with those of a special one, from the outputs back."""

    def __init__(
        self, writer: ConditionWriter, varied: set[fx.Node], special: Weighted, by_value: bool
    ) -> None:
        """`varied` has the general path's nodes that no condition may read.

        With `by_value`, each call computes both paths' masks of attention and compares them.
        """
        self.by_value = by_value
        self.writer, self.varied, self.special = writer, varied, special.program
        #: For a node of the special path, one of the merged program that has the same value.
        self.equal = dict(zip(self.special.inputs, writer.inputs, strict=True))
        self.weights = dict(zip(self.special.weights, special.weights, strict=True))
        self.pending: list[tuple[Any, Any]] = []
        #: Two draws with the same arguments differ, so such nodes pair only in the order they run.
        self.effects = set(
            zip(_with_effects(writer.graph), _with_effects(self.special.graph), strict=False)
        )
        #: Each writes a condition. They wait until the nodes that they read have been paired.
        self.assumed: list[Callable[[], fx.Node | None]] = []

    def conditions(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """Return the conditions on which the special path applies, and gives the same results."""
        self.pending.append((self.writer.ends, ConditionWriter.ends_of(self.special)))
        seen = set()
        while self.pending:
            ours, theirs = pair = self.pending.pop()
            if not _are_tensors(ours, theirs):
                self._compare_arguments(ours, theirs)
            elif pair not in seen:
                seen.add(pair)
                self._compare_tensors(ours, theirs)
        checks = (node for node in self.special.operations if node.target in CHECKS)
        checked = [self.writer.condition(check, self._copy) for check in checks]
        return checked, [*filter(None, (write() for write in self.assumed))]

    def _copy(self, value: Any) -> Any:
        """Return what stands in the merged program for an argument of the special path."""
        return self.writer.copy(value, self.equal, self.weights)

    def _assume_equal(self, ours: Any, theirs: Any) -> None:
        self.assumed.append(lambda: self.writer.equality(ours, self._copy(theirs)))

    def _compare_arguments(self, ours: Any, theirs: Any) -> None:
        if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
            _require(len(ours) == len(theirs))
            self.pending += zip(ours, theirs, strict=True)
        elif isinstance(ours, fx.Node) or isinstance(theirs, fx.Node):
            _require(_kind_of_number(ours) is _kind_of_number(theirs) is not None)
            self._assume_equal(ours, theirs)
        else:
            _require(repr(ours) == repr(theirs))

    def _compare_tensors(self, ours: fx.Node, theirs: fx.Node) -> None:
        if not _looks_like(ours, theirs) and (operand := self._skip(ours, theirs)):
            self.pending.append((operand, theirs))
            return
        if theirs.op == "placeholder":
            _require(self.writer.first_of(ours) is self._copy(theirs))
            return
        _require(ours.target is theirs.target and _form(ours) == _form(theirs))
        _require(is_pure(ours) or (ours, theirs) in self.effects)
        self.equal.setdefault(theirs, ours)
        if ours.target is operator.getitem:
            self.pending.append((ours.args, theirs.args))
            return
        mine, other = arguments_of(ours), arguments_of(theirs)
        if ours.target is ATTENTION:
            self._compare_masking(mine, other)
        elif ours.target in (aten.reshape.default, aten.expand.default):
            name = "shape" if "shape" in mine else "size"
            self._compare_shapes(ours, mine.pop(name), other.pop(name))
        self.pending.append(([*mine.values()], [*other.values()]))

    def _compare_shapes(self, node: fx.Node, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        """Compare the sizes that a reshape or an expansion is given. Some may be -1."""
        for dim, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            if other != -1:
                self._assume_equal(self.writer.size(node, dim) if mine == -1 else mine, other)
            elif mine != -1 and node.target is aten.expand.default:
                kept = self.writer.size(operand_of(node), dim - len(ours))
                self.assumed.append(functools.partial(self.writer.equality, mine, kept))

    def _compare_masking(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        """Compare and take out the arguments that say what each query of an attention sees."""
        causal = ours.pop("is_causal"), theirs.pop("is_causal")
        del ours["enable_gqa"], theirs["enable_gqa"]  # It only allows other numbers of heads.
        write, (query, key, _, mask, *_) = self.writer, ours.values()
        if mask is not None and theirs["attn_mask"] is None and not causal[0]:
            ours["attn_mask"] = None
            if causal[1]:
                _require(spec_of(mask).dtype is torch.bool and mask not in self.varied)
                self.assumed.append(lambda: write.is_causal(mask, query, key))
            else:
                _require(self._assume_all(mask, int(spec_of(mask).dtype is torch.bool)))
        elif self.by_value and mask is not None and (other := theirs["attn_mask"]):
            _require(mask not in self.varied and spec_of(mask).dtype is spec_of(other).dtype)
            _require(not any(causal))
            ours["attn_mask"] = theirs["attn_mask"] = None
            self.assumed.append(lambda: write.are_equal(mask, self._copy(other)))
        elif causal[0] != causal[1]:  # Every query sees a single key, causal or not.
            self.assumed.append(lambda: write.equality(write.size(key, -2), 1))

    def _assume_all(self, operand: Any, value: int) -> bool:
        """Assume that every element has one value, unless that is up to the caller's values."""
        if not isinstance(operand, fx.Node) or operand in self.varied or is_number(operand):
            return False
        self.assumed.append(lambda: self.writer.is_all(operand, value))
        return True

    def _skip(self, node: fx.Node, theirs: fx.Node) -> fx.Node | None:
        """Assume that an operation changes nothing, and return the operand that it passes on."""
        options = [
            (operand, unit)
            for operand, unit in _passed_on(node)
            if isinstance(operand, fx.Node) and _form(operand) == _form(node)
        ]
        for operand, unit in sorted(options, key=lambda each: not _looks_like(each[0], theirs)):
            if unit is None or self._assume_all(*unit):
                for dim in range(len(shape_of(node))):
                    self.assumed.append(
                        functools.partial(self.writer.same_size, node, operand, dim)
                    )
                return operand
        return None


def _passed_on(node: fx.Node) -> list[tuple[Any, tuple[Any, int] | None]]:
    """List the operands that a node gives as they are, if its result has their shape.

    Each comes with another operand and the value that this has to be full of, if there is one.
    """
    target, args = node.target, node.args
    if target in (aten.reshape.default, aten.expand.default, aten.slice.Tensor):
        return [(args[0], None)]
    if target is aten.cat.default:
        return [(part, None) for part in reversed(arguments_of(node)["tensors"])]
    if target in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs:
        unit = int(target is aten.mul.Tensor)
        return [(args[0], (args[1], unit)), (args[1], (args[0], unit))]
    if target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        return [(args[0], (args[1], 0))]
    if target in (aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf):
        return [(args[1], (args[0], 1)), (args[2], (args[0], 0))]
    return []


def _with_effects(graph: fx.Graph) -> list[fx.Node]:
    operations = (node for node in graph.nodes if node.op == "call_function")
    return [node for node in operations if not is_pure(node) and node.target not in CHECKS]


def _are_tensors(*values: object) -> bool:
    return all(isinstance(value, fx.Node) and not is_number(value) for value in values)


def _looks_like(ours: fx.Node, theirs: fx.Node) -> bool:
    return ours.target is theirs.target and origin_of(ours) == origin_of(theirs)


def _form(node: fx.Node) -> object:
    spec = node.meta.get("spec")
    return (spec.dtype, len(spec.shape), spec.device) if isinstance(spec, TensorSpec) else None


def _kind_of_number(value: Any) -> type | None:
    if isinstance(value, fx.Node):
        return None if not is_number(value) else float if type(value.meta["spec"]) is float else int
    return type(value) if type(value) in (int, float) else None


def _require(holds: object) -> None:
    if not holds:
        raise Unprovable
