"""Find the convolutions that oneDNN's channels-last kernels cannot be trusted with."""

from collections.abc import Sequence

from torch import fx

from structio.program.passes.editing import arguments_of, shape_of


def per_side(sizes: int | Sequence[int], sides: int) -> tuple[int, ...]:
    """Spell out a stride, padding or dilation that is given once for all sides."""
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return given * (sides // len(given))


def reads_only_padding(node: fx.Node) -> bool:
    """Whether all taps of a convolution land in the padding, wherever its kernel stands.

    oneDNN reads out of bounds on some of these, which ends the process.
    """
    named = arguments_of(node)
    kernel = shape_of(named["weight"])[2:]
    sides = len(kernel)
    strides, dilations = (per_side(named[name], sides) for name in ("stride", "dilation"))
    if named["padding"] == "same":
        paddings = tuple(d * (k - 1) // 2 for d, k in zip(dilations, kernel, strict=True))
    else:
        paddings = per_side(0 if named["padding"] == "valid" else named["padding"], sides)
    sizes, results = (shape_of(x)[-sides:] for x in (node.all_input_nodes[0], node))
    return any(map(_is_blind, sizes, results, kernel, strides, paddings, dilations))


def _is_blind(size: int, results: int, taps: int, stride: int, padding: int, dilation: int) -> bool:
    starts = range(-padding, results * stride - padding, stride)
    return not any(0 <= start + tap * dilation < size for start in starts for tap in range(taps))
