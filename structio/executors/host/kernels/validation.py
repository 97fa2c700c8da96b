"""Try each kind of oneDNN kernel once, before it is trusted.

oneDNN picks an implementation by the processor and the sizes, and some are wrong at the edges: they
read other memory for an image with one column of results, or lose NaN in an activation. A `Problem`
with its large sizes cut down stands for its kind, and is quick to compare with torch.
"""

import contextlib
import functools
import itertools
import math

import torch
from torch import Tensor

from structio.executors.host.kernels.operators import activate
from structio.torch_private import onednn_direct
from structio.torch_private.onednn import (
    NO_ACTIVATION,
    NO_SIDES,
    Dtypes,
    Geometry,
    Problem,
    channels_last,
)
from structio.torch_private.onednn_direct import Kernel, NoKernel
from structio.verify import largest_error

SIXTEEN_BITS = torch.bfloat16, torch.float16
#: oneDNN's own cache holds as many.
_MOST_KERNELS = 1024
#: Counts of channels up to the width of a vector each have their own kind.
_VECTOR = 16
#: These are fused only where a bound on the values rules out NaN.
_CLAMPS = "relu", "hardtanh"

_verdicts: dict[tuple[Problem, str, bool, int], bool] = {}


@functools.lru_cache(maxsize=_MOST_KERNELS)
def checked_kernel(problem: Problem, one_layout: bool, threads: int) -> Kernel | None:
    """Return a kernel that is right, if there is one.

    Its own `problem` may lack the activation, and may have float32 in place of sixteen bits.
    """
    if has_padding_only_window(miniature(problem)) or not onednn_direct.is_available():
        return None
    activations = dict.fromkeys((problem.activation, NO_ACTIVATION))
    for dtypes, activation in itertools.product(_ways_to_compute(problem), activations):
        with contextlib.suppress(NoKernel):
            kernel = Kernel(problem._replace(activation=activation, dtypes=dtypes), one_layout)
            small = miniature(kernel.problem)
            kind = small, kernel.name, one_layout, threads
            if kind not in _verdicts:
                _verdicts[kind] = _is_right(_stand_in(kernel, small, one_layout))
            if _verdicts[kind]:
                return kernel
    return None


def _ways_to_compute(problem: Problem) -> list[Dtypes]:
    """List the dtypes that a kernel may have, the best first.

    Without instructions for sixteen bits, it computes in float32. A linear layer's time often
    goes into reading its weight, which it then widens as it reads.
    """
    dtypes = problem.dtypes
    if dtypes.weight not in SIXTEEN_BITS:
        return [dtypes]
    native = [dtypes] if onednn_direct.multiplies_natively(dtypes.weight) else []
    if problem.geometry == NO_SIDES:
        return [*native, Dtypes(weight=dtypes.weight), Dtypes()]
    # Those instructions take channels in pairs. A convolution completes an odd count with the next
    # pixel's first channel times zero, which spreads NaN. A depthwise one pairs nothing.
    outputs, inputs = problem.weight[:2]
    is_depthwise = inputs == 1 and outputs == problem.geometry.groups > 1
    return [*native, Dtypes()] if inputs % 2 == 0 or is_depthwise else [Dtypes()]


def _stand_in(kernel: Kernel, small: Problem, one_layout: bool) -> Kernel:
    """Return the same implementation for the small problem, or else the kernel itself."""
    with contextlib.suppress(NoKernel):
        if (trial := Kernel(small, one_layout)).name == kernel.name:
            return trial
    return kernel


def has_padding_only_window(problem: Problem) -> bool:
    """Whether some position of a convolution's window has all of its taps in the padding.

    oneDNN reads out of bounds on some of these, which ends the process, so they cannot be tried.
    """
    padding, stride, dilation, _, output_padding = problem.geometry
    sides = problem.image[2:], problem.result[2:], problem.weight[2:], stride, padding, dilation
    return output_padding is None and any(map(_misses_image, *sides))


def _misses_image(size: int, results: int, taps: int, stride: int, pad: int, dilation: int) -> bool:
    starts = range(-pad, results * stride - pad, stride)
    return not all(any(0 <= at + tap * dilation < size for tap in range(taps)) for at in starts)


def miniature(problem: Problem) -> Problem:
    """Cut down the sizes that are large, keeping their remainders."""
    (batch, _, *sides), (outputs, inputs, *taps), geometry = problem[:3]

    def fewer(channels: int) -> int:
        return channels if channels <= _VECTOR else 2 * _VECTOR + min(channels % _VECTOR, 1)

    def shorter(side: int, taps: int, stride: int, dilation: int) -> int:
        least = dilation * (taps - 1) + 2 * stride + 1
        return side if side <= least else least + (side - least) % stride

    groups = fewer(geometry.groups)
    # A matrix product cuts long rows into blocks, and may be wrong only from the second.
    outputs, inputs = fewer(outputs // geometry.groups), fewer(inputs) if sides else inputs
    short = map(shorter, sides, taps, geometry.stride, geometry.dilation)
    return problem._replace(
        image=(min(batch, 2), groups * inputs, *short),
        weight=(groups * outputs, inputs, *taps),
        geometry=geometry._replace(groups=groups),
    )


def _is_right(kernel: Kernel) -> bool:
    problem, generator = kernel.problem, torch.Generator().manual_seed(0)
    # In float64 torch does without oneDNN, but is slow.
    dtype = torch.float64 if problem == miniature(problem) else torch.float32

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1

    weight = draw(*problem.weight) * (3 / math.prod(problem.weight[1:]) ** 0.5)
    image, vector = draw(*problem.image), draw(problem.weight[0])
    if is_int8 := problem.dtypes.weight == torch.int8:
        # Two products of such values still add up in 16 bits, as they must without VNNI.
        weight, image = draw(*problem.weight) * 64, image.abs() * 255
    weight, bias = weight.to(problem.dtypes.weight), vector if problem.biased else None
    packed, count = kernel.pack(weight), math.prod(problem.image)
    # A kernel that reads past either end of a float image finds NaN.
    memory = image.new_full([3 * count], 255 if is_int8 else math.nan, dtype=problem.dtypes.image)
    x = memory.as_strided(problem.image, channels_last(problem.image), count).copy_(image)

    def agrees() -> bool:
        actual = kernel(x, packed, vector if is_int8 else bias)
        wide = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        expected = activate(convolve(*wide, problem.geometry).float(), *problem.activation)
        error = largest_error(actual.float(), expected * vector if is_int8 else expected)
        return error < max(1e-3, torch.finfo(actual.dtype).eps)

    if not agrees():
        return False
    if problem.activation.name in ("none", *_CLAMPS):
        return True
    memory[2 * count - 1] = math.inf
    takes_infinity = agrees()
    x[0, 0] = math.nan
    return takes_infinity and agrees()


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Convolve as eager does with contiguous tensors, which keeps off the channels-last kernels."""
    if geometry == NO_SIDES:
        return torch.nn.functional.linear(x, weight, bias)
    padding, stride, dilation, groups, output_padding = geometry
    transposed = output_padding is not None
    weight = weight.transpose(0, 1) if transposed else weight
    # `contiguous` alone would keep the strides of a size of one, from which torch reads a layout.
    x, weight = (t.contiguous().view(-1).view(t.shape) for t in (x, weight))
    extras = output_padding or [0] * len(stride)
    return torch.convolution(x, weight, bias, stride, padding, dilation, transposed, extras, groups)
