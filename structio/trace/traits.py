"""What a model can tell about an argument beyond its values and layout.

These traits are its class, whether it requires a gradient, its identity, its address, its place in
its storage and its Python attributes. A trace holds only those that its model could see, so that a
call checks no others.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from structio.state.places import Place, same_value
from structio.torch_private.tensors import address

#: What an identity belongs to: one of the model's tensors, or a number that the model has kept.
Owner = Place | int


class Pointer(NamedTuple):
    """An address that the model took in a tensor from outside."""

    #: The tensor's node in the arguments, or its place in the model.
    source: int | Place
    #: In bytes from the tensor's first element.
    offset: int


@dataclass(frozen=True)
class Addresses:
    """All that the model could tell from the addresses that it took."""

    pointers: Sequence[Pointer] = ()
    #: Plain numbers that they could have been compared with.
    numbers: Sequence[int] = (0,)
    alignment: int = 1
    #: What `compare` gave in the traced call.
    expected: tuple[int, ...] = ()

    @property
    def arguments(self) -> list[int]:
        return [source for source, _ in self.pointers if isinstance(source, int)]

    def compare(self, objects: Sequence[Any] | Mapping[int, Any]) -> tuple[int, ...]:
        """Say which addresses are equal and how each is aligned. `objects` is by node."""
        groups = {number: group for group, number in enumerate(self.numbers)}
        found = []
        for source, offset in self.pointers:
            tensor = source.obj if isinstance(source, Place) else objects[source]
            start = address(tensor) + offset
            found += [groups.setdefault(start, len(groups)), start % self.alignment]
        return tuple(found)


@dataclass(eq=False)
class ArgumentTraits:
    #: The storage offsets that the model asked for, by node or by place.
    offsets: Mapping[int | Place, int] = field(default_factory=dict)
    #: By node, the strides that the trace relied on, where the signature leaves them open.
    strides: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    #: By node, the attributes that matter, for each argument on which the model may look for any.
    attributes: Mapping[int, Mapping[str, object]] = field(default_factory=dict)
    #: The attributes that the model's code spells. With `any_name`, every public one matters too.
    names: Collection[str] = ()
    any_name: bool = False
    #: By node, what the argument is the same object as, if the model compares identities.
    identities: Mapping[int, Owner | None] = field(default_factory=dict)
    #: All that an argument could be the same object as.
    candidates: Sequence[Owner] = ()
    #: The candidates by identity.
    owners: dict[int, Owner] = field(default_factory=dict)
    addresses: Addresses = Addresses()
    #: By node, the class and the `requires_grad` of each tensor, if the model could tell.
    classes: Mapping[int, type] = field(default_factory=dict)
    gradients: Mapping[int, bool] = field(default_factory=dict)

    def follow(self) -> None:
        """Take note of the tensors that now stand at the model's places."""
        if self.candidates:
            self.owners = {identity_of(owner): owner for owner in self.candidates}

    def attributes_of(self, tensor: torch.Tensor) -> dict[str, object]:
        return {
            name: value
            for name, value in vars(tensor).items()
            if name in self.names or (self.any_name and not name.startswith("_"))
        }

    def other_attribute(self, node: int, tensor: torch.Tensor) -> str | None:
        """Name an attribute that is not as it was in the trace."""
        old, new = self.attributes[node], self.attributes_of(tensor)
        changed = (name for name in old if name in new and not same_value(old[name], new[name]))
        return min(old.keys() ^ new.keys(), default=None) or next(changed, None)

    def difference(self, objects: Sequence[Any], paths: Sequence[str]) -> tuple[str, str] | None:
        """Name a trait in which a call differs from the trace's, and say how to avoid that."""
        for node, cls in self.classes.items():
            gradient = objects[node].requires_grad
            if type(objects[node]) is not cls or self.gradients.get(node, gradient) != gradient:
                return f"the class or requires_grad of {paths[node]}", "Pass it as .detach()."
        for node, owner in self.identities.items():
            if self.owners.get(id(objects[node])) != owner:
                return f"which of the model's tensors {paths[node]} is", "Pass its clone()."
        for at, offset in self.offsets.items():
            tensor, path = (at.obj, at.path) if isinstance(at, Place) else (objects[at], paths[at])
            if tensor.storage_offset() != offset:
                return f"the storage offset of {path}", "Use its clone()."
        if self.addresses.compare(objects) != self.addresses.expected:
            subject = "the sharing or alignment of the tensors whose data_ptr() the model takes"
            return subject, "Pass tensors that share memory in the same way each time."
        for node, strides in self.strides.items():
            if strides_of(objects[node]) != strides:
                return f"a stride of {paths[node]}", "Pass a contiguous copy."
        for node in self.attributes:
            if name := self.other_attribute(node, objects[node]):
                return f"the attribute {paths[node]}.{name}", "Pass it as an argument of its own."
        return None

    def unsaveable(self) -> str | None:
        """Say what the trace relied on that a file has no counterpart for."""
        if any(isinstance(owner, int) for owner in self.identities.values()):
            return "an argument whose id() the model has kept. Pass its clone()"
        given, numbers = self.addresses.arguments, self.addresses.numbers
        if given and (len(given) < len(self.addresses.pointers) or any(numbers)):
            return "an argument whose address is compared with the model's own. Leave that test out"
        for name in (name for attributes in self.attributes.values() for name in attributes):
            return f"a tensor with the attribute {name}. Pass that as an argument of its own"
        return None


def strides_of(argument: Any) -> tuple[int, ...]:
    """Return the strides of a tensor or a NumPy array."""
    return tuple(argument.stride() if isinstance(argument, torch.Tensor) else argument.strides)


def identity_of(owner: Owner) -> int:
    return owner if isinstance(owner, int) else id(owner.obj)
