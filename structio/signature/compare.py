"""Every difference between two signatures, by path."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from structio.errors import Mismatch
from structio.tree import kinds, weak
from structio.tree.constants import constant_key, same_constant, show, type_name
from structio.tree.structure import DATA, Node, Structure

_TENSOR_ASPECTS = ("Data type", "Shape", "Device")
#: A mismatch, and the node of the expected structure at which it lies.
_Difference = tuple[int, Mismatch]


@dataclass(frozen=True, eq=False)
class Signature:
    """What a caller passed, as far as it decides whether a wrapper takes the call."""

    structure: Structure
    #: How many of the arguments are positional.
    positional: int

    def mismatches(self, actual: "Signature") -> Iterator[Mismatch]:
        """Yield how `actual` differs. The order of keys and shared objects make no difference."""
        for index, mismatch in self._differences(actual):
            yield replace(mismatch, accessor=self.structure.node_accessor(index))

    def _differences(self, actual: "Signature") -> Iterator[_Difference]:
        comparison = _StructureComparison(self.structure, actual.structure)
        want, got = (comparison.entries(s.structure, 0) for s in (self, actual))
        if self.positional != actual.positional:
            message = (
                f"Number of positional arguments mismatch: expected {self.positional} "
                f"arguments but got {actual.positional}."
            )
            yield 0, Mismatch("", self.positional, actual.positional, message)
            shared = min(self.positional, actual.positional)
            for entries, count in ((want, self.positional), (got, actual.positional)):
                for key in list(entries)[shared:count]:
                    del entries[key]
        yield from comparison.keyed(0, want, got)

    def matches(self, actual: "Signature") -> bool:
        return len(self.structure.nodes) == len(actual.structure.nodes) and not any(
            self._differences(actual)
        )


#: A container's children: for each key or name, how it is shown and the child's node.
_Entries = dict[Hashable, tuple[object, int]]


@dataclass
class _StructureComparison:
    expected: Structure
    actual: Structure

    def differ(
        self, aspect: str, index: int, want: object, got: object, say: Callable[[Any], str]
    ) -> _Difference:
        path = self.expected.node_paths[index]
        wanted, found = say(want), say(got)
        found = "another object that prints alike" if found == wanted else found
        message = f"{aspect} mismatch for {path}: expected {wanted} but got {found}."
        return index, Mismatch(path, want, got, message)

    def nodes(self, i: int, j: int) -> Iterator[_Difference]:
        want, got = self.expected.nodes[i], self.actual.nodes[j]
        if want.form.cls is got.form.cls and _is_weak_reference(want) and _is_weak_reference(got):
            return  # Like the sharing of objects, its target tells variants apart, not signatures.
        if want.form.cls is not got.form.cls or want.kind.name != got.kind.name:
            if want.form.cls is got.form.cls:
                yield self.differ("Registration", i, want.kind, got.kind, str)
            else:
                yield self.differ("Type", i, want.form.cls, got.form.cls, type_name)
        elif want.kind in DATA:
            for aspect, a, b in zip(_TENSOR_ASPECTS, want.meta, got.meta, strict=True):
                if a != b:
                    yield self.differ(aspect, i, a, b, str)
        else:
            if _has_value(want) and not same_constant(want.meta, got.meta):
                yield self.differ("Value", i, want.meta, got.meta, show)
            if want.keys is None and want.size != got.size:
                yield self.lengths(i, want, got)
            elif want.arity or got.arity:
                entries = self.entries(self.expected, i), self.entries(self.actual, j)
                yield from self.keyed(i, *entries)

    def lengths(self, index: int, want: Node, got: Node) -> _Difference:
        if want.kind is not kinds.PARSED:
            return self.differ("Length", index, want.size, got.size, str)
        aspect = f"{type_name(type(got.meta))}.yieldTensors count"
        return self.differ(aspect, index, want.size - 1, got.size - 1, "{} tensors".format)

    @staticmethod
    def entries(structure: Structure, index: int) -> _Entries:
        node = structure.nodes[index]
        keys = range(node.size) if node.keys is None else node.keys
        labels = [*((constant_key(k), k) for k in keys), *(((".", n), n) for n in node.names)]
        children = zip(labels, structure.children(index), strict=True)
        return {identity: (label, child) for (identity, label), child in children}

    def keyed(self, index: int, want: _Entries, got: _Entries) -> Iterator[_Difference]:
        if want.keys() != got.keys():
            path = self.expected.node_paths[index]
            message = f"Keys mismatch for {path}:" if path else "Keys mismatch:"
            for word, have, lack in (("Missing", want, got), ("Unexpected", got, want)):
                if odd := [_label(key) for k, (key, _) in have.items() if k not in lack]:
                    message += f" {word} arguments: {', '.join(odd)}."
            wanted, given = ([key for key, _ in entries.values()] for entries in (want, got))
            yield index, Mismatch(path, wanted, given, message)
        for key, (_, child) in want.items():
            if key in got:
                yield from self.nodes(child, got[key][1])


def _is_weak_reference(node: Node) -> bool:
    return node.kind in (kinds.WEAK, kinds.SEALED) and node.form.cls in weak.MAKERS


def _has_value(node: Node) -> bool:
    return node.kind not in (kinds.SEALED, kinds.FIELDS, kinds.PARSED)


def _label(key: object) -> str:
    return key if isinstance(key, str) and key.isidentifier() else show(key)
