"""What the oneDNN inside torch can do here, and how a convolution is described to it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from structio.torch_private.names import exists, private

_mkldnn = private(torch.ops.mkldnn)

Shape = tuple[int, ...]
_Sizes = int | Sequence[int]


def is_available() -> bool:
    """Whether this is an x86 build with oneDNN, and the user has left it on."""
    vectors = torch.backends.cpu.get_cpu_capability()
    return bool(
        exists(_mkldnn._linear_pointwise)
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and vectors.startswith("AVX")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a linear layer on a matrix of rows, with a contiguous weight that is not packed."""
    result: Tensor = _mkldnn._linear_pointwise.default(x, weight, bias, "none", (), "")
    return result


class Geometry(NamedTuple):
    padding: Shape = (0, 0)
    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    groups: int = 1
    #: None, unless the convolution is transposed.
    output_padding: Shape | None = None

    @classmethod
    def of(
        cls,
        sides: int,
        padding: _Sizes,
        stride: _Sizes,
        dilation: _Sizes,
        groups: int,
        output_padding: _Sizes | None = None,
    ) -> "Geometry":
        """Take the arguments as torch does, which lets one number stand for all sides."""

        def each(sizes: _Sizes) -> Shape:
            given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
            return given * (sides // len(given))

        extras = None if output_padding is None else each(output_padding)
        return cls(each(padding), each(stride), each(dilation), groups, extras)


#: A linear layer is a convolution with no sides, whose image is a matrix of rows.
NO_SIDES = Geometry((), (), ())


class Activation(NamedTuple):
    """An ATen operator's name, or "gelu_tanh", and the operator's arguments after the tensor."""

    name: str
    scalars: tuple[float, ...] = ()


NO_ACTIVATION = Activation("none")


class Dtypes(NamedTuple):
    """A bias is always float32. An int8 weight has no bias, and a scale for each output instead."""

    image: torch.dtype = torch.float32
    weight: torch.dtype = torch.float32
    result: torch.dtype = torch.float32


class Problem(NamedTuple):
    """A convolution, by the shapes of its input and its weight."""

    image: Shape
    weight: Shape
    geometry: Geometry
    biased: bool
    activation: Activation
    dtypes: Dtypes = Dtypes()

    @property
    def result(self) -> Shape:
        sizes, extras = [], self.geometry.output_padding
        sides = zip(self.image[2:], self.weight[2:], *self.geometry[:3], strict=True)
        for side, (size, taps, padding, stride, dilation) in enumerate(sides):
            lost = dilation * (taps - 1) - 2 * padding
            if extras is None:
                sizes.append((size - lost - 1) // stride + 1)
            else:
                sizes.append((size - 1) * stride + lost + 1 + extras[side])
        return self.image[0], self.weight[0], *sizes


def channels_last(shape: Shape) -> Shape:
    """Return the strides of a dense tensor whose second dimension is the innermost."""
    sides = (shape[1] * math.prod(shape[dim + 1 :]) for dim in range(2, len(shape)))
    return math.prod(shape[1:]), 1, *sides
