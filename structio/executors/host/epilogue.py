"""Find the activation that oneDNN can apply to a layer's result as it is written."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from structio.program.passes.editing import arguments_of, aten, only_user


class Activation(NamedTuple):
    """As oneDNN's kernels take it."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


_ACTIVATIONS: dict[object, Callable[[dict[str, Any]], Activation | None]] = {
    aten.gelu.default: lambda a: Activation("gelu", (), a["approximate"]),
    aten.silu.default: lambda _: Activation("swish"),
    aten.sigmoid.default: lambda _: Activation("sigmoid"),
    aten.tanh.default: lambda _: Activation("tanh"),
    aten.hardswish.default: lambda _: Activation("hardswish"),
    aten.leaky_relu.default: lambda a: (
        Activation("leaky_relu", (a["negative_slope"],)) if a["negative_slope"] > 1e-30 else None
    ),
}


def activation_after(layer: fx.Node) -> tuple[Activation, fx.Node]:
    """Return the activation to fuse, and the last node that the fused layer stands for."""
    user = only_user(layer)
    if user is not None and user.target is aten.reshape.default:
        user = only_user(user)
    if user is not None and user.target in _ACTIVATIONS:
        if activation := _ACTIVATIONS[user.target](arguments_of(user)):
            return activation, user
    return Activation(), layer
