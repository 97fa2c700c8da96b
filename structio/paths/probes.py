"""Calls that are like a given one, but for their sizes and masks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from structio.signature.template import CallTemplate

#: By its node in the arguments, the shape of each tensor. An integer counts as a shape of one size.
Shapes = Mapping[int, tuple[int, ...]]


class Probe(NamedTuple):
    shapes: Shapes
    #: For each mask that is not the template's, the value of its last element and of the others.
    masks: frozenset[tuple[int, bool, bool]] = frozenset()

    @classmethod
    def of(cls, template: CallTemplate) -> "Probe":
        integers = {node: (n,) for node, n in template.numbers.items() if type(n) is int}
        return cls({**template.shapes, **integers})

    def with_masks(self, node: int) -> list["Probe"]:
        """Return probes in which a mask is full, lacks its last element, or is the reverse."""
        rest = {state for state in self.masks if state[0] != node}
        states = (True, True), (False, True), (True, False), (False, False)
        return [self._replace(masks=frozenset({*rest, (node, *state)})) for state in states]

    def write(self, template: CallTemplate) -> tuple[list[Any], dict[str, Any]]:
        values = {
            node: template.resized(node, shape) if node in template.shapes else shape[0]
            for node, shape in self.shapes.items()
        }
        for node, last, others in self.masks:
            mask: Any = values[node]
            mask.fill_(others).view(-1)[-1:].fill_(last)
        return template.write(values)


def masks_of(template: CallTemplate) -> set[int]:
    """Return the tensors that hold only zeros and ones."""
    filled = ((node, x) for node, x in template.samples.items() if x.dim() and x.numel())
    return {node for node, x in filled if ((x == 0) | (x == 1)).all()}
