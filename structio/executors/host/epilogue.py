"""The activation that oneDNN can apply to a layer's result as it is written."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from structio.executors.host.bounds import CLAMPS, SAFE
from structio.executors.host.kernels import IN_PLACE
from structio.program.passes.editing import arguments_of, aten, only_user
from structio.torch_private.bindings import generated_binding
from structio.torch_private.onednn import Activation


class Epilogue(NamedTuple):
    #: The last node that the fused layer stands for.
    last: fx.Node
    activation: Activation = Activation()
    #: For a clamp, the node that bounds the layer's result. Other activations pass NaN on.
    bound: fx.Node | float = 0.0


def _hardtanh(named: dict[str, Any]) -> Activation | None:
    low, high = named["min_val"], named["max_val"]
    return Activation("hardtanh", (low, high)) if -SAFE < low < high < SAFE else None


def _leaky_relu(named: dict[str, Any]) -> Activation | None:
    # With a slope of zero it is ReLU, which loses NaN.
    slope = named["negative_slope"]
    return Activation("leaky_relu", (slope,)) if 1 / SAFE < slope < SAFE else None


_ACTIVATIONS: dict[object, Callable[[dict[str, Any]], Activation | None]] = {
    aten.gelu.default: lambda named: Activation("gelu", (), named["approximate"]),
    aten.hardswish.default: lambda _: Activation("hardswish"),
    aten.hardtanh.default: _hardtanh,
    aten.leaky_relu.default: _leaky_relu,
    aten.relu.default: lambda _: Activation("relu"),
    aten.sigmoid.default: lambda _: Activation("sigmoid"),
    aten.silu.default: lambda _: Activation("swish"),
    aten.tanh.default: lambda _: Activation("tanh"),
}


def epilogue_of(layer: fx.Node, bound: fx.Node | None) -> Epilogue:
    user = only_user(layer)
    if user is not None and user.target is aten.reshape.default:
        user = only_user(user)
    if user is not None and user.target in _ACTIVATIONS:
        activation, clamps = _ACTIVATIONS[user.target](arguments_of(user)), user.target in CLAMPS
        if activation and (bound or not clamps):
            return Epilogue(user, activation, bound if bound and clamps else 0.0)
    return Epilogue(layer)


_APPLY: dict[str, Callable[..., Tensor]] = {
    "hardswish": generated_binding("hardswish_"),
    "hardtanh": generated_binding("hardtanh_"),
    "leaky_relu": generated_binding("leaky_relu_"),
    "relu": Tensor.relu_,
    "sigmoid": Tensor.sigmoid_,
    "swish": generated_binding("silu_"),
    "tanh": Tensor.tanh_,
}


def activate(x: Tensor, name: str, scalars: tuple[float, ...], algorithm: str) -> Tensor:
    """Apply an `Activation` as a step of its own, in place."""
    if name == "gelu":
        IN_PLACE[aten.gelu.default](x, algorithm)
    elif name != "none":
        _APPLY[name](x, *scalars)
    return x
