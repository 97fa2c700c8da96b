"""Find a scale for each int8 tensor, since a quantized program holds only their ratios."""

import math

from torch import fx

#: The scale of a tensor that nothing ties to a float.
_FREE_SCALE = 2.0**-4


class ScaleSolver:
    """Groups of tensors within which the ratios of scales are known. `None` has the scale 1."""

    def __init__(self) -> None:
        self._links: dict[fx.Node, tuple[fx.Node | None, float]] = {}

    def _find(self, node: fx.Node | None) -> tuple[fx.Node | None, float]:
        """Return the root of a node's group, and the node's scale over the root's."""
        ratio = 1.0
        while node is not None and node in self._links:
            node, step = self._links[node]
            ratio *= step
        return node, ratio

    def tie(self, node: fx.Node, ratio: float, other: fx.Node | None) -> bool:
        """Have `node`'s scale be `ratio` times `other`'s. Return whether that is possible."""
        (first, a), (second, b) = self._find(node), self._find(other)
        if first is second or not ratio > 0:
            return math.isclose(a, ratio * b, rel_tol=1e-7)
        if first is not None:
            self._links[first] = second, ratio * b / a
        elif second is not None:
            self._links[second] = first, a / (ratio * b)
        return True

    def __getitem__(self, node: fx.Node) -> float:
        root, ratio = self._find(node)
        return ratio if root is None else ratio * _FREE_SCALE
