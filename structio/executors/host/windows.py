"""Find the convolutions that oneDNN's channels-last kernels cannot be trusted with."""

from collections.abc import Sequence

from torch import fx

from structio.program import is_number, varies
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
    if varies(kernel) or any(map(is_number, node.all_input_nodes)):
        return True
    sides = len(kernel)
    strides, dilations = (per_side(named[name], sides) for name in ("stride", "dilation"))
    if named["padding"] == "same":
        paddings = tuple(d * (k - 1) // 2 for d, k in zip(dilations, kernel, strict=True))
    else:
        paddings = per_side(0 if named["padding"] == "valid" else named["padding"], sides)
    if varies(shape_of(node)[-sides:]):
        return any(map(_may_be_blind, kernel, strides, paddings, dilations))
    sizes, results = (shape_of(x)[-sides:] for x in (node.all_input_nodes[0], node))
    return any(map(_is_blind, sizes, results, kernel, strides, paddings, dilations))


def covers_its_result(node: fx.Node) -> bool:
    """Whether a transposed convolution is of the usual kind, whose taps reach every output."""
    named = arguments_of(node)
    kernel = shape_of(named["weight"])[2:]
    if varies(kernel) or any(map(is_number, node.all_input_nodes)) or named["groups"] != 1:
        return False
    names = "stride", "padding", "output_padding", "dilation"
    sides = zip(kernel, *(per_side(named[name], len(kernel)) for name in names), strict=True)
    return all(
        stride <= taps and extra <= padding < taps and dilation == 1
        for taps, stride, padding, extra, dilation in sides
    )


def _may_be_blind(taps: int, stride: int, padding: int, dilation: int) -> bool:
    """An input that is longer than the padding is always reached, by the first window or a step."""
    for size in range(1, padding + dilation + stride + 1):
        results = (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        if results > 0 and _is_blind(size, results, taps, stride, padding, dilation):
            return True
    return False


def _is_blind(size: int, results: int, taps: int, stride: int, padding: int, dilation: int) -> bool:
    starts = range(-padding, results * stride - padding, stride)
    return not any(0 <= start + tap * dilation < size for start in starts for tap in range(taps))
