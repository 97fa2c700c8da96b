"""Record a global pool as a reduction, since a pool takes only plain numbers for its window.

Models write one as `avg_pool2d(x, x.shape[2:])`, which would otherwise fix those sizes.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from structio.torch_private.dispatch import autocast_enabled
from structio.trace.record.recorder import Recorder
from structio.trace.sizes.numbers import is_varying
from structio.trace.sizes.symbols import Function

_COMMON = ("input", "kernel_size", "stride", "padding")
_PARAMETERS: dict[Function, tuple[str, ...]] = {
    torch.mean: (*_COMMON, "ceil_mode", "count_include_pad", "divisor_override"),
    torch.amax: (*_COMMON, "dilation", "ceil_mode"),
}
#: With other values than these, a window is more than a slice of the input.
_DEFAULTS = {"padding": 0, "dilation": 1, "ceil_mode": False, "divisor_override": None}


def _pool(
    reduce: Function, sides: int, recorder: Recorder, func: Function, /, *args: Any, **kwargs: Any
) -> Any:
    named = dict(zip(_PARAMETERS[reduce], args, strict=False)) | kwargs

    def by_side(name: str, default: object = None) -> list[Any]:
        value = named.get(name, default)
        values = [*value] if isinstance(value, list | tuple) else [value]
        return values * sides if len(values) == 1 else values

    x, window, strides = named["input"], by_side("kernel_size"), by_side("stride")
    if not any(map(is_varying, window)) or autocast_enabled() or not x.is_floating_point():
        return NotImplemented
    strides = strides if strides and strides[0] is not None else window
    is_valid = len(window) == len(strides) == sides and x.dim() - sides in (1, 2)
    if not is_valid or any(by_side(name, n) != [n] * sides for name, n in _DEFAULTS.items()):
        return NotImplemented
    with recorder.watching():
        channels, *sizes = x.shape[-sides - 1 :]
        steps = zip(sizes, window, strides, strict=True)
        if not (channels and all(0 < k <= n and n - k < stride for n, k, stride in steps)):
            return NotImplemented
        first: Tensor = x[(..., *(slice(k) for k in window))]
        return reduce(first, [*range(-sides, 0)], keepdim=True)


#: Each takes the recorder, the function and its arguments. It gives `NotImplemented` unless the
#: window varies, and fits into the input just once.
POOLS: dict[object, Function] = {
    getattr(holder, f"{name}{sides}d"): functools.partial(_pool, reduce, sides)
    for holder, name, reduce in (
        (nn.functional, "avg_pool", torch.mean),
        (torch, "max_pool", torch.amax),
    )
    for sides in (1, 2, 3)
}
