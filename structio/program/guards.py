"""Tests of the arguments that torch's kernels take on trust, and would crash the process for.

A model's own Python makes some of these tests, and its callers keep to the rest. So they are needed
only for a call that was made up, or where a program's checks have not been looked at yet.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from structio.torch_private.operators import Operator, named_arguments, parameters_of

_Guard = Callable[[dict[str, Any]], bool]
#: While a made-up call runs, the errors that guards have raised.
_refusals = contextvars.ContextVar[list[RuntimeError] | None]("refusals", default=None)


def _recurrent(named: dict[str, Any]) -> bool:
    x = named["input"] if "input" in named else named["data"]
    if not isinstance(named["params"][0], Tensor):  # Packed weights, whose kernels make tests.
        return True
    rows = x.shape[not named["batch_first"]] if "input" in named else named["batch_sizes"][0]
    states = [named["hx"]] if isinstance(named["hx"], Tensor) else named["hx"]
    layers = named["num_layers"] * (1 + named["bidirectional"])
    first, second, *_ = named["params"]
    shapes = [(layers, rows, width) for width in (second.shape[1], len(second) // 4)]
    states_fit = all(state.shape == shape for state, shape in zip(states, shapes, strict=False))
    # Some kernels broadcast a state, which a real call may rely on.
    return bool(x.shape[-1] == first.shape[1] and (states_fit or not is_made_up()))


def _statistics(named: dict[str, Any]) -> bool:
    vectors = map(named.get, ("weight", "bias", "running_mean", "running_var"))
    channels = named["input"].shape[1:2]  # Eager takes an empty vector, which has none.
    return all(x is None or x.numel() == count for x in vectors for count in channels)


def _attention(named: dict[str, Any]) -> bool:
    key, value = named["key"], named["value"]
    has_heads = not named.get("enable_gqa") or 0 not in (*key.shape[-3:-2], *value.shape[-3:-2])
    return bool(has_heads and key.shape[-2] == value.shape[-2])


def _flash_attention(named: dict[str, Any]) -> bool:
    """Called directly, the kernel broadcasts nothing but the mask, and divides by its sizes."""
    query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    scores = *query.shape[:-1], key.shape[-2]
    sides = zip(reversed(() if mask is None else mask.shape), reversed(scores), strict=False)
    fits = key.shape[:-1] == value.shape[:-1] and all(n in (1, full) for n, full in sides)
    filled = query.numel() and key.numel()
    return bool(fits and filled and len(query) == len(key) and not query.shape[1] % key.shape[1])


def _offsets(named: dict[str, Any]) -> bool:
    if named["offsets"] is None or named["offsets"].is_meta:
        return True
    starts, count = named["offsets"].tolist(), named["indices"].numel()
    is_closed = starts[-1:] == [count] or not named["include_last_offset"]
    return bool(starts[:1] == [0] and is_closed and sorted([*starts, count]) == [*starts, count])


def _segments(named: dict[str, Any]) -> bool:
    x, ends = named["data"], named["offsets"]
    if ends is None or ends.is_meta:
        return True
    fits = ends.shape[:-1] == x.shape[: ends.dim() - 1] and ends.numel() > 0
    return bool(fits and ends.max() <= x.shape[named["axis"]])


def _regions(named: dict[str, Any]) -> bool:
    x, images = named["input"], named["rois"][:, 0]
    return x.is_meta or bool(((images >= 0) & (images < len(x)) & (x.numel() > 0)).all())


#: Each guard, by the parameters that an operation of any library must have for it to apply.
#: The first that matches is used.
_GUARDS: dict[str, _Guard] = {
    "hx params num_layers bidirectional": _recurrent,
    "input running_mean running_var": _statistics,
    "query key value enable_gqa": _attention,
    "query key value attn_mask is_causal": _flash_attention,
    "query key value is_causal": _attention,
    "indices offsets include_last_offset": _offsets,
    "data offsets axis": _segments,
    "input rois": _regions,
}
#: These apply to real calls of ATen too. The others would refuse some that eager answers.
_EXACT = _recurrent, _statistics


@functools.cache
def _guard_of(op: Operator) -> _Guard | None:
    parameters = set(parameters_of(op))
    return next((g for names, g in _GUARDS.items() if parameters.issuperset(names.split())), None)


def require_safe(target: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if an operation's kernel might crash on these arguments."""
    if isinstance(target, Operator) and (is_safe := _guard_of(target)):
        refusals = _refusals.get()
        applies = refusals is not None or (is_safe in _EXACT and target.namespace == "aten")
        if applies and not is_safe(named_arguments(target, args, kwargs)):
            error = RuntimeError(f"The arguments of {target} do not fit one another.")
            if refusals is not None:
                refusals.append(error)
            raise error


def is_made_up() -> bool:
    return _refusals.get() is not None


@contextlib.contextmanager
def made_up_call() -> Iterator[None]:
    """Apply every guard in the block. If one raises, so does the block, whoever catches that."""
    refusals: list[RuntimeError] = []
    token = _refusals.set(refusals)
    try:
        yield
    finally:
        _refusals.reset(token)
    if refusals:
        raise refusals[0]
