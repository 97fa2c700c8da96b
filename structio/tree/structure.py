"""A tree without its tensors."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from structio.errors import SignatureError
from structio.tree import kinds
from structio.tree.constants import constant_key, show
from structio.tree.forms import Form
from structio.tree.kinds import Keys, Kind
from structio.tree.parsers import reconstruct


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    device: torch.device


class Node(NamedTuple):
    """One object of a tree. Its children follow it: `size` items, then the attributes."""

    form: Form
    #: A constant's value, a tensor's `TensorType`, a parser, or what `Kind.meta` gave.
    meta: Any = None
    keys: Keys = None
    size: int = 0
    names: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        return self.form.kind

    @property
    def arity(self) -> int:
        return self.size + len(self.names)

    def build(self, children: Sequence[Any]) -> Any:
        if self.kind is kinds.PARSED:
            return reconstruct(self.meta, children[-1], children[:-1])
        if self.kind is kinds.FIELDS:
            return self.meta
        return self.form.build(self.meta, self.keys, self.names, children)

    def steps(self) -> list[str]:
        """Spell the way to each child, as Python would."""
        fields = getattr(self.form.cls, "_fields", None) if self.kind is kinds.TUPLE else None
        if self.kind is kinds.PARSED:
            items = [*(f"<tensor {i}>" for i in range(self.size - 1)), ""]
        elif self.form.cls is Arguments:
            items = list(self.keys or ())
        elif self.keys is not None:
            items = [f"[{show(key)}]" for key in self.keys]
        elif fields and len(fields) == self.size:
            items = [f".{field}" for field in fields]
        else:
            items = [f"[{i}]" for i in range(self.size)]
        return [*items, *(f".{name}" for name in self.names)]


class Arguments(dict[str, Any]):
    """The root of a tree whose keys start each path as they are, with no brackets."""

    __slots__ = ()


DATA = (kinds.TENSOR, kinds.ARRAY)
_BUILD = object()


@dataclass(frozen=True, eq=False)
class Structure:
    """Types, keys, constants and tensor types: all that is needed to rebuild a tree."""

    #: In preorder.
    nodes: tuple[Node, ...]
    #: For a tensor or mutable container that appears again, where it first appeared.
    same: Mapping[int, int]

    @functools.cached_property
    def leaves(self) -> list[int]:
        """The nodes that hold a tensor or an array."""
        return [i for i, node in enumerate(self.nodes) if node.form.kind in DATA]

    @functools.cached_property
    def ends(self) -> list[int]:
        """For each node, the position after its last descendant."""
        ends = [0] * len(self.nodes)
        for index in reversed(range(len(ends))):
            end = index + 1
            for _ in range(self.nodes[index].arity):
                end = ends[end]
            ends[index] = end
        return ends

    def children(self, index: int) -> Iterator[int]:
        child, ends = index + 1, self.ends
        while child < ends[index]:
            yield child
            child = ends[child]

    @functools.cached_property
    def node_paths(self) -> list[str]:
        paths = [""] * len(self.nodes)
        for index, node in enumerate(self.nodes):
            if node.arity:
                for child, step in zip(self.children(index), node.steps(), strict=True):
                    paths[child] = paths[index] + step
        # A tensor that a parser yields is best known by the field that holds it.
        for later, first in self.same.items():
            owner, marker, _ = paths[first].rpartition("<tensor ")
            if marker and paths[later].startswith(owner):
                paths[first] = paths[later]
        return paths

    @property
    def paths(self) -> list[str]:
        """The path of each tensor."""
        return [self.node_paths[i] for i in self.leaves]

    @functools.cached_property
    def node_keys(self) -> tuple[Hashable, ...]:
        return tuple(map(_node_key, self.nodes))

    def __eq__(self, other: object) -> bool:
        """Whether both build the same tree, in the same order and with the same sharing."""
        if not isinstance(other, Structure):
            return NotImplemented
        return self.node_keys == other.node_keys and self.same == other.same

    def __hash__(self) -> int:
        return hash(self.node_keys)

    def __repr__(self) -> str:
        return f"<Structure of {self.nodes[0].form.cls.__name__}, tensors at {show(self.paths)}>"

    def unflatten(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Rebuild the tree around `tensors`, given in the order that `flatten` gave them."""
        tensors = list(tensors)
        if len(tensors) != len(self.leaves):
            raise SignatureError(f"Expected {len(self.leaves)} tensors but got {len(tensors)}.")
        given: dict[int, Any] = dict(zip(self.leaves, tensors, strict=True))
        for index in self.leaves:
            if self.nodes[index].kind is kinds.ARRAY:
                given[index] = given[index].numpy(force=True)
        # Where other tensors now stand at the places of a repeated container, it is two.
        rebuilt = {i for i in self.leaves if i in self.same}
        if any(given[i] is not given[self.same[i]] for i in rebuilt):
            return Structure(self.nodes, {}).rebuild(given.get)[0]
        return self.rebuild(given.get)[0]

    def rebuild(self, given: Callable[[int, Any], Any]) -> list[Any]:
        """Return the object of each node. `given(index, default)` supplies those not to build."""
        objects: list[Any] = [None] * len(self.nodes)
        self._build(0, given, objects)
        return objects

    def _build(self, index: int, given: Callable[[int, Any], Any], objects: list[Any]) -> Any:
        node = self.nodes[index]
        value = objects[self.same[index]] if index in self.same else given(index, _BUILD)
        if value is _BUILD and node.kind in (kinds.CONSTANT, kinds.SEALED):
            value = node.meta
        elif value is _BUILD:
            value = node.build([self._build(c, given, objects) for c in self.children(index)])
        objects[index] = value
        return value


def _node_key(node: Node) -> Hashable:
    form, meta, keys, size, names = node
    if form.kind in DATA:
        return form.kind, meta
    if form.kind in (kinds.SEALED, kinds.FIELDS):
        meta = None
    return form.cls, form.kind, constant_key(meta), constant_key(keys), size, names
