"""Rules for pooling and resizing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from structio.executors.onnx_runtime.rules.reductions import mean
from structio.executors.onnx_runtime.values import (
    Call,
    Unsupported,
    Value,
    cast,
    constant,
    described,
    ints,
    op,
    per_axis,
    reshape,
    rule,
    shape_of,
)

Ints = Sequence[int]
#: The longest axis for which `_separable` builds its square matrix.
_LONGEST = 8192


def pool_window(
    shape: Ints, result: Ints, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> dict[str, list[int]]:
    """Describe a pool to ONNX. The end is padded to fit the result, in place of `ceil_mode`."""
    kernel, strides = per_axis(kernel, rank), per_axis(stride or kernel, rank)
    starts, dilations = per_axis(padding, rank), per_axis(dilation, rank)
    ends = []
    for i in range(-rank, 0):
        reach = (result[i] - 1) * strides[i] + dilations[i] * (kernel[i] - 1) + 1
        ends.append(max(reach - shape[i] - starts[i], starts[i]))
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": starts + ends,
        "dilations": dilations,
    }


def batched(x: Value, rank: int) -> Value:
    return reshape(x, [1, *shape_of(x)][-rank - 2 :])


def unbatched(result: Value, shape: Ints, rank: int) -> Value:
    # Even a Reshape that does nothing takes the runtime out of its blocked layout.
    return result if len(shape) == rank + 2 else reshape(result, shape)


def _max_pool(call: Call, rank: int, x: Value, *window: Any) -> Value:
    x = batched(x, rank)
    shape = shape_of(x)
    options = pool_window(shape, call.shape, rank, *window[:4])
    pads = options.pop("pads")
    if not call.dtype.is_floating_point:
        raise Unsupported("it pools only floats")
    fits = all(pad < size for pad, size in zip(pads, options["kernel_shape"] * 2, strict=True))
    if not call.form.careful and fits and call.dtype is torch.float32:
        # A mean is the one reduction that takes the blocked layout in which the runtime convolves.
        call.suspect_unless_finite(op.GlobalAveragePool(x))
        plain = op.MaxPool(x, pads=pads, **options)
        return unbatched(plain[0], call.shape, rank)
    edges = ints([0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    lowest = call.scalar(-math.inf)

    def pooled(values: Value, fill: Value) -> Value:
        return op.MaxPool(op.Pad(values, edges, fill), **options)[0]

    def meets(condition: Value) -> Value:
        return cast(pooled(cast(condition, call.dtype), call.scalar(0)), torch.bool)

    found = op.Where(meets(op.Greater(x, lowest)), pooled(x, lowest), lowest)
    return reshape(op.Where(meets(op.IsNaN(x)), call.scalar(math.nan), found), call.shape)


def _max_pool_positions(call: Call, rank: int, x: Value, *window: Any) -> list[Value]:
    sizes = shape_of(x)[-rank:]
    options = pool_window(sizes, call.shape, rank, *window[:4])
    pads, count = options["pads"], math.prod(sizes)
    sides = [pad for axis in reversed(range(rank)) for pad in (pads[axis], pads[rank + axis])]
    places = functional.pad(torch.arange(count).view(sizes), sides, value=-1)
    for axis in range(rank):
        size, step, gap = (options[k][axis] for k in ("kernel_shape", "strides", "dilations"))
        places = places.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return _window_maxima(call, x, places[tuple(map(slice, call.shape[-rank:]))].flatten(rank))


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Value, counts: Ints) -> list[Value]:
    sizes = shape_of(x)[-len(counts) :]
    numbers = torch.arange(math.prod(sizes)).view(sizes)
    spans = [
        [slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        for size, count in zip(sizes, counts, strict=True)
    ]
    windows = [numbers[span].flatten() for span in itertools.product(*spans)]
    places = torch.nn.utils.rnn.pad_sequence(windows, batch_first=True, padding_value=-1)
    return _window_maxima(call, x, places.view(*counts, -1))


def _window_maxima(call: Call, x: Value, places: torch.Tensor) -> list[Value]:
    """Gather each window's `places`, so that ties and NaN resolve as in eager's scan."""
    rank = places.dim() - 1
    count = math.prod(shape_of(x)[-rank:])
    # Padding repeats the window's first element, which changes neither answer.
    first = places.gather(-1, (places >= 0).int().argmax(-1, keepdim=True))
    index = constant(torch.where(places < 0, first, places))
    shape = [*call.shape, places.shape[-1]]
    values = op.Gather(reshape(x, [*call.shape[:-rank], count]), index, axis=-1)
    chosen = op.ArgMax(values, axis=-1)
    if call.dtype.is_floating_point:
        lost = op.Where(op.IsNaN(values), index, ints(-1))
        any_lost = op.GreaterOrEqual(op.ReduceMax(lost, ints([-1])), ints(0))
        chosen = op.Where(any_lost, op.ArgMax(lost, axis=-1), chosen)
    sources = (values, op.Expand(index, ints(shape)))
    return [reshape(op.GatherElements(s, chosen, axis=-1), call.shape) for s in sources]


def _avg_pool(call: Call, rank: int, x: Value, *window: Any) -> Value:
    kernel, stride, padding, ceil_mode, include_pad, *divisor = window
    x = batched(x, rank)
    options = pool_window(shape_of(x), call.shape, rank, kernel, stride, padding, [1])
    del options["dilations"]
    if not call.dtype.is_floating_point:
        raise Unsupported("it averages only floats")
    result = op.AveragePool(x, count_include_pad=1, **options)
    # Eager's average of ones tells how its divisor differs from the size of the kernel.
    ones = torch.ones(1, 1, *shape_of(x)[2:], dtype=torch.float64)
    eager = getattr(functional, f"avg_pool{rank}d")
    pads = options["pads"]
    sides = [pad for axis in reversed(range(rank)) for pad in (pads[axis], pads[rank + axis])]
    ours = eager(functional.pad(ones, sides), options["kernel_shape"], options["strides"])
    ratio = eager(ones, kernel, stride or kernel, padding, ceil_mode, include_pad, *divisor) / ours
    if not torch.allclose(ratio, torch.ones_like(ratio), rtol=1e-12, atol=0):
        result = op.Mul(result, constant(ratio.to(call.dtype)))
    return unbatched(result, call.shape, rank)


def _separable(call: Call, x: Value, rank: int, resize: Callable[..., torch.Tensor]) -> Value:
    """Resample axis by axis, with the weights that eager's `resize(image, axis)` gives a line."""
    for axis in range(-1, -rank - 1, -1):
        length = shape_of(x)[axis]
        if length > _LONGEST or not call.result.is_floating_point:
            raise Unsupported(f"it resamples only floats, of sizes up to {_LONGEST}")
        lines = torch.eye(length, dtype=torch.promote_types(call.dtype, torch.float32))
        matrix = resize(lines.view(1, length, 1, length), axis).view(length, -1).T
        taps = matrix.abs().topk(int((matrix != 0).sum(1).max())).indices
        weights = matrix.gather(1, taps)
        factors = constant(weights.to(call.dtype).view(*taps.shape, *[1] * (-axis - 1)))
        terms = op.Mul(op.Gather(x, constant(taps), axis=axis), factors)
        if not weights.all():
            # Zero times infinity is not zero.
            terms = op.Where(op.Equal(factors, call.scalar(0)), call.scalar(0), terms)
        shape = list(shape_of(x))
        shape[axis] = call.shape[axis]
        x = described(op.ReduceSum(terms, ints([axis]), keepdims=0), call.dtype, shape)
    return x


@rule("adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d")
def _adaptive_avg_pool(call: Call, x: Value, sizes: Ints) -> Value:
    rank = len(sizes)
    pairs = list(zip(shape_of(x)[-rank:], sizes, strict=True))
    if all(size == 1 for size in sizes):
        return mean(call, x, range(-rank, 0), True)
    if call.dtype is not torch.float64 and all(before % after == 0 for before, after in pairs):
        kernel = [before // after for before, after in pairs]
        return _avg_pool(call, rank, x, kernel, kernel, [0], False, True)
    return _separable(
        call, x, rank, lambda lines, axis: functional.adaptive_avg_pool2d(lines, (1, sizes[axis]))
    )


def _nearest(name: str) -> Callable[..., Value]:
    def nearest(call: Call, x: Value, _: Any, scales: Sequence[float] | None) -> Value:
        # Eager has several kernels, which pick other elements. So ask the one that it would use.
        rank, before = len(call.shape) - 2, shape_of(x)[2:]
        resize = getattr(torch.ops.aten, f"{name}{rank}d").default
        dtype = torch.promote_types(call.dtype, torch.float32)
        for axis in range(-1, -1 - rank, -1):
            positions = torch.arange(before[axis], dtype=dtype).view(-1, *[1] * (-axis - 1))
            image = positions.expand(1, 1, *before).contiguous()
            picked = resize(image, call.shape[2:], *scales or ()).movedim(axis, -1)
            order = picked[(0,) * (rank + 1)].long()
            shape = list(shape_of(x))
            shape[axis] = call.shape[axis]
            x = described(op.Gather(x, constant(order), axis=axis), call.dtype, shape)
        return x

    def repeat_or_nearest(call: Call, x: Value, size: Any, scales: Sequence[float] | None) -> Value:
        factors = [after / before for before, after in zip(shape_of(x), call.shape, strict=True)]
        if call.dtype is torch.float64 or any(
            f not in (1, 2, 4, 8) for f in [*factors, *filter(None, scales or ())]
        ):
            return nearest(call, x, size, scales)
        scale = constant(torch.tensor(factors, dtype=torch.float32))
        corner = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, scale, mode="nearest", **corner)

    return repeat_or_nearest


def _interpolation(name: str, linear: bool = False) -> Callable[..., Value]:
    resize = getattr(torch.ops.aten, name).default

    def interpolate(call: Call, x: Value, _: Any, corners: bool, scales: Any) -> Value:
        if not call.result.is_floating_point:
            # Not `Unsupported`, for torch's decomposition also rounds otherwise than its kernel.
            raise NotImplementedError("it interpolates only floats")
        rank = len(call.shape) - 2
        sizes = zip(shape_of(x)[2:], call.shape[2:], scales or [None] * rank, strict=True)
        plain = all(min(a, b) > 1 and (s is None or a * s == b) for a, b, s in sizes)
        if linear and plain and call.dtype is torch.float32:
            mode = "align_corners" if corners else "half_pixel"
            size = ints(call.shape)
            return op.Resize(
                x, None, None, size, mode="linear", coordinate_transformation_mode=mode
            )

        def along(lines: torch.Tensor, axis: int) -> Any:
            return resize(lines, [1, call.shape[axis]], corners, None, scales and scales[axis])

        return _separable(call, x, rank, along)

    return interpolate


def _register_resize(name: str, function: Callable[..., Value], leading: int) -> None:
    """Register both overloads: one takes its scales as a list, and the other one by one."""
    rule(f"{name}.vec")(function)
    rule(f"{name}.default")(lambda *a: function(*a[:leading], a[leading:]))


def _register(rank: int, linear: str) -> None:
    rule(f"max_pool{rank}d")(lambda call, *rest: _max_pool(call, rank, *rest))
    rule(f"max_pool{rank}d_with_indices")(
        lambda call, *rest: _max_pool_positions(call, rank, *rest)
    )
    rule(f"avg_pool{rank}d")(lambda call, *rest: _avg_pool(call, rank, *rest))
    for name in ("upsample_nearest", "_upsample_nearest_exact"):
        _register_resize(f"{name}{rank}d", _nearest(name), 3)
    _register_resize(f"upsample_{linear}{rank}d", _interpolation("upsample_bilinear2d", True), 4)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(_rank, _linear)
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _register_resize(_name, _interpolation(_name), 4)
