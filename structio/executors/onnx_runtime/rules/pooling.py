"""Rules for pooling."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from structio.executors.onnx_runtime.graph import Unsupported, current_graph
from structio.executors.onnx_runtime.numbers import (
    Numeric,
    Shape,
    is_fixed,
    nonzero,
    require,
    require_at_least,
    require_equal,
)
from structio.executors.onnx_runtime.rules.layout import expand, gathered
from structio.executors.onnx_runtime.rules.reductions import Axes, extreme, mean
from structio.executors.onnx_runtime.rules.resizing import weighted_mean
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, ints, op, positions

Ints = Sequence[int]
#: ONNX's attributes for a window that slides over an image.
Window = dict[str, Any]


def per_axis(sizes: Ints | int, count: int) -> list[int]:
    """Spell out a size, stride or padding that torch lets one give once for all axes."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed


def pool_window(
    rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Window:
    """Describe a pool to ONNX. In place of `ceil_mode`, the end gets more padding."""
    kernel, strides = per_axis(kernel, rank), per_axis(stride or kernel, rank)
    starts, dilations = per_axis(padding, rank), per_axis(dilation, rank)
    ends = [
        # No window starts in the padding at the end.
        min(start + step - 1, gap * (size - 1)) if ceil_mode else start
        for start, step, gap, size in zip(starts, strides, dilations, kernel, strict=True)
    ]
    pads = starts + ends
    return {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations}


def window_counts(sizes: Shape, window: Window) -> list[Numeric]:
    """Count the places of a window along each axis. The runtime would not refuse too few."""
    counts = []
    for axis, size in enumerate(sizes):
        step, gap, taps = (window[key][axis] for key in ("strides", "dilations", "kernel_shape"))
        reach = gap * (taps - 1) + 1 - sum(window["pads"][axis :: len(sizes)])
        require_at_least(max(reach, 1) if is_fixed([reach]) else 1, size)
        require(size >= reach)
        counts.append((size + (step - reach)) // step)
    return counts


def batched(x: Value, rank: int) -> Value:
    return x if x.rank == rank + 2 else x.unsqueeze(0)


def unbatched(result: Value, like: Value) -> Value:
    # Even a Reshape that does nothing takes the runtime out of its blocked layout.
    return result.reshape(result.shape[-like.rank :])


def pooled(result: Value, x: Value, window: Window) -> Value:
    """Describe what a pool gives for `batched(x)`, and return it with the rank of `x`."""
    rank, shape = len(window["strides"]), [1, *x.shape]
    sizes = [*shape[-rank - 2 : -rank], *window_counts(shape[-rank:], window)]
    return unbatched(result.with_shape(sizes), x)


def _suits_the_kernel(call: OpCall, window: Window) -> bool:
    fits = all(map(operator.lt, window["pads"], window["kernel_shape"] * 2))
    # With both, a window may hold only padding, for which the kernel gives a finite number.
    may_be_empty = any(window["pads"]) and max(window["dilations"]) > 1
    return fits and not may_be_empty and call.dtype is torch.float32


def _max_pool(call: OpCall, rank: int, image: Value, *geometry: Any) -> Value:
    x, window = batched(image, rank), pool_window(rank, *geometry)
    if not call.dtype.is_floating_point:
        raise Unsupported("it pools only floats")
    if not _suits_the_kernel(call, window) or (call.careful and not call.standalone):
        return pooled(_exact_max_pool(x, window), image, window)
    # The runtime's pool passes over NaN.
    fast: Any = op.MaxPool(x, **window)
    if call.standalone:
        fast.output.producer().meta["exact"] = lambda x: [_exact_max_pool(x, window)]
    else:
        # A mean is the only reduction that takes the blocked layout in which the runtime convolves.
        call.retry_unless_finite(op.GlobalAveragePool(x))
    return pooled(fast, image, window)


def _exact_max_pool(x: Value, window: Window) -> Value:
    options, rank = dict(window), len(window["strides"])
    pads = options.pop("pads")
    edges = [0, 0, *pads[:rank], 0, 0, *pads[rank:]]
    lowest = -math.inf

    def largest(values: Value, fill: float) -> Value:
        return op.MaxPool(op.Pad(values, edges, fill), **options)

    def meets(condition: Value) -> Value:
        return largest(condition.to(x.dtype), 0).to(torch.bool)

    found = op.Where(meets(x > lowest), largest(x, lowest), lowest)
    return op.Where(meets(op.IsNaN(x)), math.nan, found)


def _max_pool_positions(call: OpCall, rank: int, image: Value, *geometry: Any) -> list[Value]:
    window = pool_window(rank, *geometry)
    if not (call.standalone and _suits_the_kernel(call, window)):
        return _exact_positions(call, image, window)
    node = ir.node("MaxPool", [batched(image, rank).output], window, num_outputs=2)
    current_graph().nodes.append(node)
    unknown = [None] * (rank + 2)
    node.meta["exact"] = lambda x: _exact_positions(call, x.with_shape(unknown), window)
    values, index = (
        pooled(Value(output, dtype), image, window)
        for output, dtype in zip(node.outputs, (call.dtype, torch.int64), strict=True)
    )
    # The kernel counts through the whole batch.
    return [values, op.Mod(index, math.prod(image.shape[-rank:]))]


def _exact_positions(call: OpCall, x: Value, window: Window) -> list[Value]:
    sizes, spans = x.shape[-len(window["strides"]) :], []
    for axis, count in enumerate(window_counts(sizes, window)):
        step, gap, taps = (window[key][axis] for key in ("strides", "dilations", "kernel_shape"))
        starts = positions(count).unsqueeze(1) * step - window["pads"][axis]
        first, last = (
            op.Max(op.Sub(gap - 1, starts) / gap, 0),
            op.Sub(sizes[axis] - 1, starts) / gap,
        )
        spans.append(starts + op.Min(op.Max(positions(taps), first), last) * gap)
    return _window_maxima(call, x, spans)


def _adaptive_spans(size: Numeric, count: Numeric) -> tuple[Value, Value]:
    """Return a row of consecutive positions for each window, and the last one that it covers."""
    require_at_least(1, size)
    require_at_least(0, count)
    index, count = positions(count).unsqueeze(1), nonzero(count)
    width = (size + 2 * count - 2) // count
    return index * size / count + positions(width), ((index + 1) * size - 1) / count


def _even_kernel(x: Value, counts: Shape) -> list[int] | None:
    """Return the size of the windows of an adaptive pool, if they are all alike on every call."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    even = all(is_fixed(pair) and not pair[0] % pair[1] for pair in pairs)
    return [size // count for size, count in pairs] if even else None


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: OpCall, x: Value, counts: Shape) -> list[Value]:
    rank = len(counts)
    spans = [op.Min(*each) for each in map(_adaptive_spans, x.shape[-rank:], counts)]
    # Most models drop the indices, and the values alone can be found faster.
    if all(count == 1 for count in counts):
        values = extreme(op.ReduceMax, x, Axes([*range(x.rank - rank, x.rank)], keep=True))
    elif kernel := _even_kernel(x, counts):
        values = _max_pool(call, rank, x, kernel, kernel, [0], [1], False)
    else:
        values = x
        for axis, span in enumerate(spans, x.rank - rank):
            values = extreme(op.ReduceMax, gathered(values, axis, span), Axes([axis + 1], False))
    return [values, _window_maxima(call, x, spans)[1]]


def _window_maxima(call: OpCall, x: Value, spans: Sequence[Value]) -> list[Value]:
    """Return the largest element of each window, and its index in the flattened image.

    `spans` has, for each axis, a row of the positions that each window covers. A short window
    repeats its first or last position, which changes neither answer. The elements are gathered in
    the order in which eager scans them, so that ties and NaN give eager's index.
    """
    rank = len(spans)
    leading, sizes = x.shape[:-rank], x.shape[-rank:]
    places = ints(0)
    for axis, span in enumerate(spans):
        layout: list[Numeric] = [1] * 2 * rank
        layout[axis], layout[rank + axis] = span.shape
        places = places * sizes[axis] + span.reshape(layout)
    index = places.reshape([*places.shape[:rank], math.prod(places.shape[rank:])])
    shape = [*leading, *index.shape]
    values = op.Gather(x.reshape([*leading, math.prod(sizes)]), index, axis=-1)
    chosen = op.ArgMax(values, axis=-1)
    if call.dtype.is_floating_point:
        # The last NaN wins, and it has the highest index.
        nans = op.Where(op.IsNaN(values), index, -1)
        chosen = op.Where(op.ReduceMax(nans, [-1]) >= 0, op.ArgMax(nans, axis=-1), chosen)
    sources = (values, op.Expand(index, shape))
    return [op.GatherElements(s, chosen, axis=-1).reshape(shape[:-1]) for s in sources]


@rule("max_unpool2d max_unpool3d")
def _max_unpool(call: OpCall, x: Value, index: Value, sizes: Shape, *_: Any) -> Value:
    require_equal(index.shape, x.shape)
    leading = x.shape[: -len(sizes)]
    # The runtime refuses an index that is too large, but wraps a negative one.
    call.refuse(index < 0, "a negative index")
    rows = [*leading, math.prod(x.shape[len(leading) :])]
    zeros = expand(call.scalar(0), [*leading, math.prod(sizes)])
    filled = op.ScatterElements(zeros, index.reshape(rows), x.reshape(rows), axis=-1)
    return filled.reshape([*leading, *sizes])


def _avg_pool(call: OpCall, rank: int, image: Value, *geometry: Any) -> Value:
    kernel, stride, padding, ceil_mode, include_pad, *divisor = geometry
    if not call.dtype.is_floating_point:
        raise Unsupported("it averages only floats")
    x, window = batched(image, rank), pool_window(rank, kernel, stride, padding, [1], ceil_mode)
    if rank == 3:  # There, eager does not let the padding make up for a small volume.
        for size, taps in zip(x.shape[2:], window["kernel_shape"], strict=True):
            require(size >= taps)
    options = {key: window[key] for key in ("kernel_shape", "strides", "pads")}
    starts, ends = window["pads"][:rank], window["pads"][rank:]
    if any(divisor):
        total = op.AveragePool(x, count_include_pad=1, **options)
        result = total * (math.prod(window["kernel_shape"]) / divisor[0])
    elif include_pad and starts != ends:
        # The padding that was asked for counts, and that for `ceil_mode` does not.
        options["pads"] = [0] * rank + [b - a for a, b in zip(starts, ends, strict=True)]
        result = op.AveragePool(op.Pad(x, [0, 0, *starts] * 2), **options)
    else:
        result = op.AveragePool(x, count_include_pad=int(include_pad), **options)
    return pooled(result, image, window)


@rule(
    """adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d
    _adaptive_avg_pool3d"""
)
def _adaptive_avg_pool(call: OpCall, x: Value, counts: Shape) -> Value:
    rank = len(counts)
    if all(count == 1 for count in counts):
        return mean(call, x, range(-rank, 0))
    if call.dtype is not torch.float64 and (kernel := _even_kernel(x, counts)):
        return _avg_pool(call, rank, x, kernel, kernel, [0], False, True)
    for axis, count in enumerate(counts, -rank):
        span, last = _adaptive_spans(x.shape[axis], count)
        x = weighted_mean(x, axis, span, (span <= last).to(call.dtype), span <= last)
    return x


@rule("torchvision::roi_pool")
def _pool_regions(call: OpCall, x: Value, boxes: Value, scale: float, *sizes: int) -> list[Any]:
    """The second result serves for gradients, and is left out."""
    # The kernel passes over NaN, as torchvision's does.
    return [op.MaxRoiPool(x, boxes, pooled_shape=sizes, spatial_scale=float(scale)), None]


def _register(rank: int) -> None:
    rule(f"max_pool{rank}d")(lambda call, *rest: _max_pool(call, rank, *rest))
    rule(f"max_pool{rank}d_with_indices")(
        lambda call, *rest: _max_pool_positions(call, rank, *rest)
    )
    rule(f"avg_pool{rank}d")(lambda call, *rest: _avg_pool(call, rank, *rest))


for _rank in (1, 2, 3):
    _register(_rank)
