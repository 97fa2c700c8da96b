"""Run convolutions and large linear layers on oneDNN, with weights packed in advance.

Results are channels-last, and the operations between convolutions keep them so. A linear layer
runs as a 1x1 convolution, whose kernel is the faster of the two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, fx

from structio.executors.host.epilogue import activation_after
from structio.program import Program, spec_of
from structio.program.passes.editing import Editor, arguments_of, aten, calls, shape_of
from structio.program.passes.layers import is_plain_linear
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private import onednn
from structio.torch_private.storage import borrowed

#: A call to oneDNN costs 45 µs, which a matrix product earns back from this many multiplications.
_SMALLEST_PRODUCT = 6_000_000
#: With fewer rows than this, reading the weights takes the time.
_FEWEST_ROWS = 32
#: torch's own kernel for a small convolution unfolds its input first.
_SMALLEST_CONVOLUTION = 200_000


class Geometry(NamedTuple):
    padding: tuple[int, ...] = (0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


@dataclass(frozen=True)
class Packer:
    """Packs one convolution's weight. The text leaves out what need not change the result."""

    geometry: Geometry
    weight_shape: tuple[int, ...]
    input_shape: tuple[int, ...] = field(repr=False)
    _layouts: ClassVar[dict["Packer", bytes]] = {}

    def __call__(self, weight: Tensor) -> Tensor:
        packed = onednn.pack_convolution(weight, *self.geometry, self.input_shape)
        self._layouts[self] = onednn.layout_of(packed)
        return packed

    @property
    def layout(self) -> bytes | None:
        """The layout that oneDNN chooses, once an equal packer has been called."""
        return self._layouts.get(self)


def lower_to_onednn(program: Program) -> None:
    if not onednn.is_available():
        return
    known = weight_only_nodes(program)
    for node in calls(program, _LOWERINGS):
        x, weight, bias = list(arguments_of(node).values())[:3]
        specs = [spec_of(each) for each in (node, x, weight, bias) if each is not None]
        if x not in known and all(
            spec.dtype == torch.float32 and spec.device.type == "cpu" and spec.numel
            for spec in specs
        ):
            _LOWERINGS[node.target](node, known)


def _lower_linear(node: fx.Node, known: set[fx.Node]) -> None:
    x, weight, bias = arguments_of(node).values()
    rows = math.prod(shape_of(x)[:-1])
    if not is_plain_linear(node) or not _is_large(rows, weight):
        return
    activation, last = activation_after(node)
    edit = Editor(last)
    outputs, inputs = shape_of(weight)
    as_stored = weight.op == "placeholder" and spec_of(weight).stride == (inputs, 1)
    if as_stored and (rows == 1 or (weight not in known and rows < 8 * _FEWEST_ROWS)):
        # One row reads each weight once whatever its layout, so packing would gain nothing.
        operands = edit.reshape(x, (rows, inputs)), _lent(edit, weight), bias and _lent(edit, bias)
        result = edit.call(onednn.linear(), *operands, *activation, shape=(rows, outputs))
    elif weight in known:
        image = edit.permute(edit.reshape(x, (1, rows, 1, inputs)), (0, 3, 1, 2))
        kernel = edit.reshape(weight, (outputs, inputs, 1, 1))
        shape = (1, outputs, rows, 1)
        result = _convolve(edit, image, kernel, bias, Geometry(), activation, shape)
        result = edit.permute(result, (0, 2, 3, 1))
    else:
        return
    edit.replace(edit.reshape(result, shape_of(last)))


def _is_large(rows: int, weight: fx.Node) -> bool:
    return max(rows, _FEWEST_ROWS) * spec_of(weight).numel >= _SMALLEST_PRODUCT


def _lent(edit: Editor, x: fx.Node) -> fx.Node:
    """oneDNN's kernels ask for writable pointers, which would look like writes to the weight."""
    return x if x.meta.get("live") or x.op != "placeholder" else edit.call(borrowed, x)


def _geometry(named: dict[str, Any], kernel: Sequence[int]) -> Geometry | None:
    def each(name: str) -> tuple[int, ...]:
        sizes = named[name] if isinstance(named[name], Sequence) else [named[name]]
        return tuple(sizes) * (len(kernel) // len(sizes))

    if named["padding"] == "same":
        spans = [d * (k - 1) for d, k in zip(each("dilation"), kernel, strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = tuple(span // 2 for span in spans)
    else:
        padding = (0,) * len(kernel) if named["padding"] == "valid" else each("padding")
    return Geometry(padding, each("stride"), each("dilation"), named["groups"])


def _lower_convolution(node: fx.Node, known: set[fx.Node]) -> None:
    named = arguments_of(node)
    x, weight, bias = named["input"], named["weight"], named["bias"]
    geometry = _geometry(named, shape_of(weight)[2:])
    if geometry is None or weight not in known or len(shape_of(x)) != len(shape_of(weight)):
        return
    rows = spec_of(node).numel // shape_of(node)[1]
    if geometry == Geometry() and shape_of(weight)[2:] == (1, 1):
        if rows == shape_of(node)[0] and not _is_large(rows, weight):
            return _as_product(node, x, weight, bias)
    elif geometry.groups == 1 and rows * spec_of(weight).numel < _SMALLEST_CONVOLUTION:
        return
    activation, last = activation_after(node)
    edit, shape = Editor(last), shape_of(node)
    if len(shape) == 3:
        x, weight = (edit.reshape(t, (*shape_of(t)[:2], 1, shape_of(t)[2])) for t in (x, weight))
        padding, stride, dilation, groups = geometry
        geometry = Geometry((0, *padding), (1, *stride), (1, *dilation), groups)
        shape = (*shape[:2], 1, shape[2])
    result = _convolve(edit, x, weight, bias, geometry, activation, shape)
    edit.replace(edit.reshape(result, shape_of(last)))


def _as_product(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> None:
    """Rewrite a 1x1 convolution of a 1x1 image, as in squeeze-and-excitation, as `linear`."""
    edit = Editor(node)
    x, weight = (edit.reshape(t, shape_of(t)[:2]) for t in (x, weight))
    result = edit.call(aten.linear.default, x, weight, bias, shape=shape_of(node)[:2])
    edit.replace(edit.reshape(result, shape_of(node)))


def _convolve(
    edit: Editor,
    x: fx.Node,
    weight: fx.Node,
    bias: fx.Node | None,
    geometry: Geometry,
    activation: Sequence[Any],
    shape: Sequence[int],
) -> fx.Node:
    packed = edit.call(Packer(geometry, shape_of(weight), shape_of(x)), weight)
    operands = x, packed, bias and _lent(edit, bias)
    return edit.call(onednn.convolution(), *operands, *geometry, *activation, shape=shape)


_LOWERINGS = {
    aten.linear.default: _lower_linear,
    **dict.fromkeys(
        (
            overload
            for op in (aten.conv1d, aten.conv2d, aten.conv3d)
            for overload in (op.default, op.padding)
        ),
        _lower_convolution,
    ),
}
