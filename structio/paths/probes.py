"""Calls that are like a given one, but for their sizes and masks."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch

from structio.signature.template import CallTemplate

#: By its node in the arguments, the shape of each tensor. An integer counts as a shape of one size.
Shapes = Mapping[int, tuple[int, ...]]
#: Each takes the positions of a mask's elements and their count, and says which are set.
_PATTERNS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "all": lambda at, count: at >= 0,
    "all but the last": lambda at, count: at < count - 1,
    "all but the first": lambda at, count: at > 0,
    "all but the middle": lambda at, count: at != count // 2,
    "only the last": lambda at, count: at == count - 1,
    "only the first": lambda at, count: at == 0,
    "none": lambda at, count: at < 0,
}


class Probe(NamedTuple):
    shapes: Shapes
    #: Each mask that is not the template's, with the name of its pattern.
    masks: frozenset[tuple[int, str]] = frozenset()

    @classmethod
    def of(cls, template: CallTemplate) -> "Probe":
        integers = {node: (n,) for node, n in template.numbers.items() if type(n) is int}
        return cls({**template.shapes, **integers})

    def with_masks(self, node: int) -> list["Probe"]:
        """Return a probe for each pattern of one mask."""
        rest = {state for state in self.masks if state[0] != node}
        return [self._replace(masks=frozenset({*rest, (node, name)})) for name in _PATTERNS]

    def write(
        self, template: CallTemplate, hollow: Container[int] = ()
    ) -> tuple[list[Any], dict[str, Any]]:
        """The tensors at the `hollow` nodes repeat one zero, and so take no time to make."""

        def made(node: int, shape: tuple[int, ...]) -> Any:
            if node in hollow:
                return template.samples[node].new_zeros(()).expand(shape)
            return template.resized(node, shape) if node in template.shapes else shape[0]

        values = {node: made(node, shape) for node, shape in self.shapes.items()}
        for node, spanned in template.spans.items():
            length = self.shapes[spanned][0]
            values[node].clamp_(max=length)[1:][-1:] = length
        for node, name in self.masks:
            mask = values[node]
            count = mask.numel()
            mask.copy_(_PATTERNS[name](torch.arange(count, device="cpu"), count).view(mask.shape))
        return template.write(values)


def masks_of(template: CallTemplate) -> set[int]:
    """Return the tensors that hold only zeros and ones."""
    filled = ((node, x) for node, x in template.samples.items() if x.dim() and x.numel())
    return {node for node, x in filled if ((x == 0) | (x == 1)).all()}
