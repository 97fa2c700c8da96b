"""Run convolutions and large linear layers on oneDNN, with weights packed in advance.

Results are channels-last, and the operations between convolutions keep them so. A linear layer
runs as a 1x1 convolution, whose kernel is the faster of the two.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, fx

from structio.executors.host.bounds import bound_layers
from structio.executors.host.epilogue import Epilogue, convolve_and_clamp, epilogue_of
from structio.executors.host.kernels import allocates
from structio.executors.host.layouts import lone_convolutions
from structio.executors.host.windows import per_side, reads_only_padding
from structio.program import Program, origin_of, spec_of, varies
from structio.program.operators import CONVOLUTIONS
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    shape_of,
    tensor_operands,
)
from structio.program.passes.layers import is_plain_linear
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private import onednn

#: A call to oneDNN costs 45 µs, which a matrix product earns back from this many multiplications.
_SMALLEST_PRODUCT = 6_000_000
#: Where the rows vary, a weight of this many elements is worth a call to oneDNN.
_SMALLEST_WEIGHT = 100_000
#: With fewer rows than this, reading the weights takes the time.
_FEWEST_ROWS = 32
#: From this many rows, torch's own product beats oneDNN's on weights that are not packed.
_MOST_UNPACKED_ROWS = 256
#: torch's own kernel for a small convolution unfolds its input first.
_SMALLEST_CONVOLUTION = 50_000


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
        # A layer that is called at several sizes needs only one copy for each layout.
        copies: dict[object, Tensor] = vars(weight).setdefault("packed", {})
        if (self.geometry, self.layout) not in copies:
            packed = onednn.pack_convolution(weight, *self.geometry, self.input_shape)
            self._layouts[self] = onednn.layout_of(packed)
            copies.setdefault((self.geometry, self.layout), packed)
        return copies[self.geometry, self.layout]

    @property
    def layout(self) -> bytes | None:
        """The layout that oneDNN chooses, once an equal packer has been called."""
        return self._layouts.get(self)


def lower_to_onednn(program: Program) -> None:
    if not onednn.is_available():
        return
    known = weight_only_nodes(program)
    alone = lone_convolutions(program, CONVOLUTIONS)
    candidates = (node for node in calls(program, _LOWERINGS) if node not in alone)
    layers = dict.fromkeys(node for node in candidates if _suits(node, known))
    bounds = bound_layers(program, layers, known)
    for node in layers:
        _LOWERINGS[node.target](node, known, bounds.get(node))


def _suits(node: fx.Node, known: set[fx.Node]) -> bool:
    if node.target in CONVOLUTIONS and varies(spec_of(node)):
        return False
    specs = map(spec_of, (node, *tensor_operands(node)))
    return (
        node.args[0] not in known
        and all(s.dtype == torch.float32 and s.device.type == "cpu" and s.numel for s in specs)
        and (not reads_only_padding(node) if node.target in CONVOLUTIONS else is_plain_linear(node))
    )


def _lower_linear(node: fx.Node, known: set[fx.Node], bound: fx.Node | None) -> None:
    x, weight, bias = arguments_of(node).values()
    rows, (outputs, inputs) = math.prod(shape_of(x)[:-1]), shape_of(weight)
    if varies(shape_of(x)):
        return _lower_linear_of_any_rows(node, known)
    if not _is_large(rows, weight):
        return
    as_stored = weight.op == "placeholder" and spec_of(weight).stride == (inputs, 1)
    if as_stored and (rows == 1 or (weight not in known and rows < _MOST_UNPACKED_ROWS)):
        # One row reads each weight once whatever its layout, so packing would gain nothing.
        epilogue = epilogue_of(node, None)
        edit = Editor(epilogue.last)
        operands = (edit.reshape(x, (rows, inputs)), _dense(edit, weight), _dense(edit, bias))
        result = edit.call(onednn.linear(), *operands, *epilogue.activation, shape=(rows, outputs))
    elif weight in known:
        epilogue = epilogue_of(node, bound)
        edit = Editor(epilogue.last)
        image = edit.permute(edit.reshape(x, (1, rows, 1, inputs)), (0, 3, 1, 2))
        kernel = edit.reshape(weight, (outputs, inputs, 1, 1))
        result = _convolve(
            edit, image, kernel, _dense(edit, bias), Geometry(), epilogue, (1, outputs, rows, 1)
        )
        result = edit.permute(result, (0, 2, 3, 1))
    else:
        return
    _finish(edit, result, node)


def _lower_linear_of_any_rows(node: fx.Node, known: set[fx.Node]) -> None:
    """A convolution's packing depends on the rows, but this one serves them all."""
    x, weight, bias = arguments_of(node).values()
    if weight in known and spec_of(weight).numel >= _SMALLEST_WEIGHT:
        epilogue = epilogue_of(node, None)
        edit = Editor(epilogue.last)
        operands = x, edit.call(onednn.pack_linear, weight), _dense(edit, bias)
        _finish(
            edit, edit.call(_multiply, *operands, *epilogue.activation, like=spec_of(node)), node
        )


@allocates
def _multiply(x: Tensor, packed: Tensor, *rest: Any) -> Tensor:
    if x.size(-1) != packed.size(1) or not x.numel():  # oneDNN checks for neither.
        return torch.nn.functional.linear(x, packed.to_dense())
    result: Tensor = onednn.linear()(x, packed, *rest)
    return result


def _finish(edit: Editor, result: fx.Node, layer: fx.Node) -> None:
    result.meta["origin"] = origin_of(layer)
    edit.replace(edit.reshape(result, shape_of(edit.node)))


def _is_large(rows: int, weight: fx.Node) -> bool:
    return max(rows, _FEWEST_ROWS) * spec_of(weight).numel >= _SMALLEST_PRODUCT


def _dense(edit: Editor, x: fx.Node | None) -> fx.Node | None:
    """Make an operand fit for oneDNN's kernels, which ignore a bias's strides."""
    return None if x is None else edit.call(aten.contiguous.default, x)


def _geometry(named: dict[str, Any], kernel: Sequence[int]) -> Geometry | None:
    def each(name: str) -> tuple[int, ...]:
        return per_side(named[name], len(kernel))

    if named["padding"] == "same":
        spans = [d * (k - 1) for d, k in zip(each("dilation"), kernel, strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = tuple(span // 2 for span in spans)
    else:
        padding = (0,) * len(kernel) if named["padding"] == "valid" else each("padding")
    return Geometry(padding, each("stride"), each("dilation"), named["groups"])


def _lower_convolution(node: fx.Node, known: set[fx.Node], bound: fx.Node | None) -> None:
    named, shape = arguments_of(node), shape_of(node)
    x, weight, bias = named["input"], named["weight"], named["bias"]
    geometry = _geometry(named, shape_of(weight)[2:])
    if geometry is None or weight not in known or len(shape) != len(shape_of(weight)):
        return
    epilogue = epilogue_of(node, bound)
    rows = spec_of(node).numel // shape[1]
    if geometry == Geometry() and shape_of(weight)[2:] == (1, 1):
        if rows == shape[0] and not _is_large(rows, weight):
            return _as_product(node, x, weight, bias)
    elif geometry.groups == 1 and rows * spec_of(weight).numel < _SMALLEST_CONVOLUTION:
        return
    edit = Editor(epilogue.last)
    if len(shape) == 3:
        x, weight = (edit.reshape(t, (*shape_of(t)[:2], 1, shape_of(t)[2])) for t in (x, weight))
        padding, stride, dilation, groups = geometry
        geometry = Geometry((0, *padding), (1, *stride), (1, *dilation), groups)
        shape = (*shape[:2], 1, shape[2])
    bias = _dense(edit, bias)
    _finish(edit, _convolve(edit, x, weight, bias, geometry, epilogue, shape), node)


def _as_product(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> None:
    """Rewrite a 1x1 convolution of a 1x1 image, as in squeeze-and-excitation, as `linear`."""
    edit = Editor(node)
    x, weight = (edit.reshape(t, shape_of(t)[:2]) for t in (x, weight))
    _finish(edit, edit.call(aten.linear.default, x, weight, bias, shape=shape_of(node)[:2]), node)


def _convolve(
    edit: Editor,
    x: fx.Node,
    weight: fx.Node,
    bias: fx.Node | None,
    geometry: Geometry,
    epilogue: Epilogue,
    shape: Sequence[int],
) -> fx.Node:
    packed = edit.call(Packer(geometry, shape_of(weight), shape_of(x)), weight)
    arguments = x, packed, bias, *geometry, *epilogue.activation
    if epilogue.bound is None:
        return edit.call(onednn.convolution(), *arguments, shape=shape)
    return edit.call(convolve_and_clamp, epilogue.bound, *arguments, like=spec_of(x), shape=shape)


_LOWERINGS: dict[object, Callable[[fx.Node, set[fx.Node], fx.Node | None], None]] = {
    aten.linear.default: _lower_linear,
    **dict.fromkeys(CONVOLUTIONS, _lower_convolution),
}
