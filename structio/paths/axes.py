"""The ways in which a call's sizes may change, since most sizes cannot change alone."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from structio.dims import Varying
from structio.paths.probes import Probe, Shapes
from structio.signature.template import CallTemplate
from structio.signature.varying import varying_dimensions

#: Stands for the declaration of an integer that counts along a dimension of a tensor.
_COUNT = Varying()


class AxisMember(NamedTuple):
    """One dimension of one tensor among the arguments."""

    node: int
    dim: int
    declared: Varying

    def size(self, shapes: Shapes) -> int:
        return shapes[self.node][self.dim]


class Axis(tuple[AxisMember, ...]):
    """Dimensions that grow and shrink together. The axis's size is that of the first."""

    def size(self, shapes: Shapes) -> int:
        return self[0].size(shapes)

    @property
    def nodes(self) -> set[int]:
        return {each.node for each in self}

    @property
    def bounds(self) -> tuple[int, int | None]:
        """The least and the greatest size that were declared."""
        _, low, high, scale, offset = dataclasses.astuple(self[0].declared)
        return low * scale + offset, None if high is None else high * scale + offset

    def counted_on(self, full: Shapes, later: Shapes, masks: Collection[int]) -> Shapes | None:
        """Return `later`, but with the tensors that an integer counts as they are in `full`.

        A cache with a window stops growing, while its count of tokens and its mask go on.
        """
        counts = {each.node for each in self if each.declared is _COUNT}
        stopped = {node: full[node] for node in self.nodes - counts if node not in masks}
        return {**later, **stopped} if counts else None

    def moved(self, shapes: Shapes, size: int) -> Shapes | None:
        """Return the shapes in which the axis has about this size, or None if there are none."""
        steps = -((self.size(shapes) - size) // self[0].declared.scale)
        sizes = {node: list(shape) for node, shape in shapes.items()}
        for node, dim, declared in self:
            sizes[node][dim] += steps * declared.scale
            root = (sizes[node][dim] - declared.offset) // declared.scale
            if root < declared.low or (declared.high is not None and root > declared.high):
                return None
        return {node: tuple(shape) for node, shape in sizes.items()}


def find_axes(
    template: CallTemplate, masks: Collection[int], works: Callable[[Axis], bool]
) -> list[Axis]:
    """Return the axes along which the model takes other sizes, as `works` tells.

    A mask's size changes only with the sizes that it equals, or that it is the sum of.
    """
    shapes, groups = Probe.of(template).shapes, _groups(template)
    of_masks = [group for group in groups if all(each.node in masks for each in group)]
    others = [group for group in groups if group not in of_masks]
    verdicts: dict[frozenset[AxisMember], Axis | None] = {}

    def tried(*members: Axis) -> bool:
        axis = Axis(dict.fromkeys(each for group in members for each in group))
        if frozenset(axis) not in verdicts:
            verdicts[frozenset(axis)] = axis if works(axis) else None
        return verdicts[frozenset(axis)] is not None

    def sums(group: Axis) -> Iterator[Axis]:
        rests = {other.size(shapes) for other in others if other is not group}
        for mask in of_masks if group[0].dim else ():
            if mask[0].dim and mask.size(shapes) - group.size(shapes) in rests:
                yield mask

    for group in (*others, *of_masks):
        moving = {each for axis in verdicts.values() for each in axis or ()}
        if group in of_masks and moving.issuperset(group):
            continue
        equal = [other for other in groups if other.size(shapes) == group.size(shapes)]
        aligned = [other for other in equal if other[0].dim == group[0].dim]
        ties = [other for other in aligned if other in of_masks], aligned
        found = [tried(group, *tie, *sums(group)) or tried(group, *tie) for tie in ties]
        if not any(found):
            tried(group, *equal)
    return [axis for axis in verdicts.values() if axis]


def _groups(template: CallTemplate) -> list[Axis]:
    """Group the dimensions that were given one name, or that differ only in a layer's number.

    An integer goes with each dimension that it equals, of a tensor in the same object.
    """
    paths = template.structure.node_paths
    counts = collections.defaultdict(list)
    for node, number in template.numbers.items():
        if type(number) is int and (owner := paths[node].rpartition(".")[0]):
            counts[owner, number].append(AxisMember(node, 0, _COUNT))
    groups: dict[object, list[AxisMember]] = collections.defaultdict(list)
    for node, dims in varying_dimensions(template.structure).items():
        in_any_layer = re.sub(r"\[\d+\](?=[.\[])", "", paths[node])
        for dim, (declared, *_) in dims.items():
            size = template.shapes[node][dim]
            beside = counts[paths[node].rpartition(".")[0], size] if dim else []
            key = declared.name or (in_any_layer, dim, size)
            groups[key] += AxisMember(node, dim, declared), *beside
    return list(map(Axis, groups.values()))
