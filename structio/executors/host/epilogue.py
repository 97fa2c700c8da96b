"""Find the activation that oneDNN can apply to a layer's result as it is written."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from structio.executors.host.bounds import CLAMPS, SAFE
from structio.executors.host.kernels import allocates
from structio.program.passes.editing import arguments_of, aten, only_user
from structio.torch_private import onednn


class Activation(NamedTuple):
    """As oneDNN's kernels take it."""

    name: str = "none"
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


class Epilogue(NamedTuple):
    #: The last node that the fused layer stands for.
    last: fx.Node
    activation: Activation = Activation()
    #: For a clamp, the node that bounds the layer's result.
    bound: fx.Node | None = None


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
            return Epilogue(user, activation, bound if clamps else None)
    return Epilogue(layer)


@allocates
def convolve_and_clamp(bound: float, *arguments: Any) -> Tensor:
    """Takes the arguments of `onednn.convolution`, whose activation is a ReLU or a hardtanh."""
    convolve: Callable[..., Tensor] = onednn.convolution()
    if bound < SAFE:
        return convolve(*arguments)
    *layer, _, limits, _ = arguments
    result = convolve(*layer, *Activation())
    return result.clamp_(*limits) if limits else result.relu_()
