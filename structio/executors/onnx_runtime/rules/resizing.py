"""Rules for resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import numbers
from structio.executors.onnx_runtime.graph import Unsupported
from structio.executors.onnx_runtime.numbers import Numeric, Shape, is_fixed
from structio.executors.onnx_runtime.rules.layout import gathered, sliced
from structio.executors.onnx_runtime.rules.table import OpCall, rule
from structio.executors.onnx_runtime.values import Value, constant, ints, op, positions, scalar

#: From here on, eager has a kernel of its own for images whose channels lie last.
_MANY_CHANNELS = 4
Scales = Sequence[float | None]


def weighted_mean(x: Value, axis: int, taps: Value, weights: Value, used: Value | None) -> Value:
    """Resample an axis, counted from the end, with a row of `taps` for each new position.

    A tap that is not `used` reads an added zero, since a weight of zero would not hide a NaN.
    """
    if not x.dtype.is_floating_point:
        raise Unsupported("it resamples only floats")
    if used is not None:
        pads = [int(i == axis) for i in range(-2 * x.rank, 0)]
        x = op.Pad(x, pads).with_shape(x.resized(axis, x.shape[axis] + 1))
        taps, weights = op.Where(used, taps, -1), op.Where(used, weights, 0)
    shares = (weights / op.ReduceSum(weights, [1])).to(x.dtype)
    terms = gathered(x, axis, taps) * shares.reshape([*taps.shape, *[1] * (-axis - 1)])
    return op.ReduceSum(terms, [axis], keepdims=0).with_shape(x.resized(axis, taps.shape[0]))


def _geometry(x: Value, sizes: Shape | None, scales: Scales | None) -> tuple[Shape, Scales]:
    """Return the size and the scale of each resized axis, from the one that is given."""
    before = x.shape[2:]
    scales = scales or [None] * len(before)
    if sizes is None:
        pairs: Any = zip(before, scales, strict=True)
        sizes = [
            n * int(s) if s == int(s) else numbers.compute(math.floor, n * s) for n, s in pairs
        ]
    numbers.require_at_least(1, *x.shape[1:], *sizes)
    return sizes, scales


def _follows_sizes(x: Value, sizes: Shape, scales: Scales) -> bool:
    """Whether each scale is the ratio of the sizes, on every call."""
    return all(
        scale is None or (scale == int(scale) and before * int(scale) == after)
        for before, after, scale in zip(x.shape[2:], sizes, scales, strict=True)
    )


def _resize(x: Value, sizes: Shape, **options: str) -> Value:
    shape = [*x.shape[:2], *sizes]
    factors = [
        next((f for f in (1, 2, 4, 8) if before * f == after), None)
        for before, after in zip(x.shape, shape, strict=True)
    ]
    # With constant factors the runtime can stay in its blocked layout.
    how: list[Any] = [None, shape] if None in factors else [constant(torch.tensor(factors).float())]
    return op.Resize(x, None, *how, **options).with_shape(shape)


def _nearest(name: str) -> Callable[..., Value]:
    def nearest(call: OpCall, x: Value, sizes: Shape | None, scales: Scales | None) -> Value:
        sizes, scales = _geometry(x, sizes, scales)
        before = x.shape[2:]
        regular = _follows_sizes(x, sizes, scales) and call.dtype is not torch.float64
        if regular and all(
            b in (a, a * 2, a * 4, a * 8) for a, b in zip(before, sizes, strict=True)
        ):
            corner = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return _resize(x, sizes, mode="nearest", **corner)
        for axis in range(-len(sizes), 0):
            if is_fixed([*before, *sizes]):
                order = _picked_by_eager(name, call, before, sizes, scales, axis)
            elif call.dtype is not torch.float64:
                order = _picked("exact" in name, before[axis], sizes[axis], scales[axis])
            else:
                raise Unsupported("eager's kernels pick other elements for other sizes")
            x = gathered(x, axis, order)
        return x

    return nearest


def _picked_by_eager(
    name: str, call: OpCall, before: Shape, sizes: Shape, scales: Scales, axis: int
) -> Value:
    """Return the positions that eager picks along an axis. They depend on the layout's kernel."""
    rank, dtype = len(sizes), torch.promote_types(call.dtype, torch.float32)
    line = torch.arange(before[axis], dtype=dtype).view(-1, *[1] * (-axis - 1))
    resize = getattr(torch.ops.aten, f"{name}{rank}d").default
    if call.stride[1] == 1 and call.shape[1] != 1:
        channels = call.shape[1] if is_fixed(call.shape[1:2]) else _MANY_CHANNELS
        image = line[..., None].expand(1, *before, min(channels, _MANY_CHANNELS))
        image = image.contiguous().movedim(-1, 1)
    else:
        image = line.expand(1, 1, *before).contiguous()
    picked = resize(image, sizes, *scales)
    return constant(picked.movedim(axis, -1)[(0,) * (rank + 1)].long())


def _picked(centered: bool, before: Numeric, after: Numeric, scale: float | None) -> Value:
    """Compute those positions in the graph, for sizes that vary."""
    if scale and 1 < scale < 3 and scale != 2 and not centered:
        # Only some of eager's kernels ignore the scale of a side that stays or doubles.
        numbers.require(numbers.choose(before > 1, after - before * int(scale), 1) > 0)
    index = positions(after).to(torch.float32)
    step = 1 / scale if scale else scalar(before, torch.float32) / after
    return op.Min(((index + 0.5 if centered else index) * step).to(torch.int64), before - 1)


def _taps(
    before: Numeric, after: Numeric, step: Value, corners: bool, cubic: bool, smooth: bool
) -> tuple[Value, Value, Value | None]:
    """Return the positions that each new one is interpolated from, their weights, and which count.

    `step` is the distance between new positions, and `smooth` widens the filter to that.
    """
    index = positions(after).to(step.dtype).unsqueeze(1)
    center = (index + 0.5) * step
    source = index * step if corners and not smooth else center - 0.5
    source = source if smooth or cubic else op.Max(source, 0)
    stretch = op.Max(step, 1) if smooth else scalar(1, step.dtype)
    reach, count = stretch * (1 + cubic), 2 + 2 * cubic
    first = op.Floor(source) - int(cubic)
    if smooth:
        # These steps round as eager's do, which decides whether a window takes in a NaN at its end.
        first, end = (op.Floor(x.to(torch.float64) + 0.5) for x in (center - reach, center + reach))
        first, end = op.Max(first, 0).to(step.dtype), op.Min(end, before).to(step.dtype)
        count = numbers.compute(math.ceil, reach.item()) * 2 + 1
    taps = first + positions(count).to(step.dtype)
    gap = abs(taps - source) / stretch
    weights = op.Max(op.Sub(1, gap), 0)
    if cubic:
        slope = -0.5 if smooth else -0.75
        near = (gap * (slope + 2) - (slope + 3)) * gap * gap + 1
        far = op.Where(gap < 2, (((gap - 5) * gap + 8) * gap - 4) * slope, 0)
        weights = op.Where(gap < 1, near, far)
    inside = op.Min(op.Max(taps, 0), before - 1).to(torch.int64)
    return inside, weights, taps < end if smooth else None


def _neighbours_may_differ(before: Numeric, after: Numeric, corners: bool) -> Numeric:
    """Whether the runtime's kernel may read other elements along a side than eager's.

    Where a new position falls on an old one, rounding picks the neighbour that gets no weight.
    """
    if before == 1 or (not corners and after in (before * 2, before * 4, before * 8)):
        return False
    if not corners:
        # That happens if the same power of two divides both sizes.
        powers = (
            n & -n if is_fixed([n]) else op.BitwiseAnd(ints([n]), ints([-n])).item()
            for n in (before, after)
        )
        return numbers.equal(*powers)
    if before == after or not is_fixed([before, after]):
        return True
    index, gaps = torch.arange(after), max(after - 1, 1)
    rounded = index * (torch.tensor(before - 1, dtype=torch.float32) / gaps)
    return not torch.equal(rounded.long(), index * (before - 1) // gaps)


def _refuse_stray_nan(call: OpCall, x: Value, sizes: Shape, corners: bool, cubic: bool) -> None:
    """Refuse NaN at the sizes for which the runtime's kernel would spread it unlike eager's."""
    sides = list(zip(x.shape[2:], sizes, strict=True))
    unsure = sum(numbers.choose(_neighbours_may_differ(*side, corners), 1, 0) for side in sides)
    if not cubic:
        # Both kernels copy an image that keeps its size.
        unsure *= sum(numbers.choose(numbers.equal(*side), 0, 1) for side in sides)
    if unsure != 0:
        # At other sizes the slice is empty, so that the check reads nothing.
        watched = sliced(x, 0, 0, x.shape[0] * unsure)
        call.refuse_unless_finite(watched, "NaN or huge values at these sizes")


def _interpolation(cubic: bool = False, smooth: bool = False) -> Callable[..., Value]:
    def interpolate(call: OpCall, x: Value, sizes: Shape, corners: bool, scales: Scales) -> Value:
        if not call.result.is_floating_point:
            # `Unsupported` would lead to torch's decomposition, which rounds unlike its kernel.
            raise NotImplementedError("it interpolates only floats")
        sizes, scales = _geometry(x, sizes, scales)
        plain = corners or _follows_sizes(x, sizes, scales)
        if plain and not smooth and (cubic or call.dtype is torch.float32):
            _refuse_stray_nan(call, x, sizes, corners, cubic)
        if plain and not smooth and call.dtype is torch.float32:
            mode, placing = "cubic" if cubic else "linear", "half_pixel"
            placing = "align_corners" if corners else placing
            # The kernel would take three dimensions for one volume, and spread NaN between samples.
            image, area = (x.unsqueeze(2), [1, *sizes]) if x.rank == 3 else (x, sizes)
            resized = _resize(image, area, mode=mode, coordinate_transformation_mode=placing)
            return resized.reshape([*x.shape[:2], *sizes])
        if smooth:
            # For a result that is one column, eager's kernel repeats the first row.
            numbers.require(numbers.choose(sizes[0] > 1, sizes[1], 2) > 1)
        dtype = torch.promote_types(call.dtype, torch.float32)
        for axis in range(-len(sizes), 0):
            before, after, scale = x.shape[axis], sizes[axis], scales[axis]
            if corners:
                step = scalar(numbers.choose(after > 1, before - 1, 0), dtype)
                step = step / numbers.larger(after - 1, 1)
            else:
                step = scalar(1 / scale, dtype) if scale else scalar(before, dtype) / after
            # Eager copies a side that keeps its size, whatever the scale, unless it is plain cubic.
            copied = (smooth or not cubic) and numbers.equal(before, after)
            if smooth and scale and not corners:
                # Eager reads outside the image if the scale puts the last position beyond it.
                numbers.require(numbers.choose(copied, after, before * scale) + 0.5 >= after)
            step = op.Where(scalar(copied), scalar(1, dtype), step)
            taps, weights, used = _taps(before, after, step, corners, cubic, smooth)
            if copied is not False:
                used = op.Where(scalar(copied), weights, 1 if used is None else used.to(dtype)) > 0
            x = weighted_mean(x, axis, taps, weights, used)
        if cubic:
            # Rounding decides the sign of a weight near zero, and so that of its infinite product.
            call.refuse(abs(x) >= math.inf, "infinity")
        return x

    return interpolate


def _register(name: str, function: Callable[..., Value], leading: int) -> None:
    """Register both overloads. After the `leading` arguments come a list of scales, or each one."""
    rule(f"{name}.vec")(function)
    rule(f"{name}.default")(lambda *a: function(*a[:leading], a[leading:]))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in ("upsample_nearest", "_upsample_nearest_exact"):
        _register(f"{_name}{_rank}d", _nearest(_name), 3)
    _register(f"upsample_{_linear}{_rank}d", _interpolation(), 4)
_register("upsample_bicubic2d", _interpolation(cubic=True), 4)
_register("_upsample_bilinear2d_aa", _interpolation(smooth=True), 4)
_register("_upsample_bicubic2d_aa", _interpolation(cubic=True, smooth=True), 4)
