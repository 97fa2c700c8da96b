"""Give linear, convolutional and recurrent layers to the host's kernels.

Convolutions give channels-last results, and the operations between them keep them so. Throughout,
`known` holds the nodes that depend on weights alone, which are computed once.
"""

from collections.abc import Container, Sequence

import torch
from torch import fx

from structio.executors.host.kernels.layers import (
    FLOATS,
    ConvolutionWeight,
    LinearWeight,
    is_large,
    packed_convolution,
    packed_linear,
    plain_bias,
    unpacked_linear,
)
from structio.executors.host.kernels.recurrent import RecurrentWeights, recurrent_network
from structio.executors.host.passes.epilogue import bound_layers, epilogue_of
from structio.executors.host.passes.layouts import lone_convolutions
from structio.program import Program, is_number, origin_of, spec_of, varies
from structio.program.operators import ALL_CONVOLUTIONS
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    operand_of,
    shape_of,
    tensor_operands,
)
from structio.program.passes.layers import is_plain_linear
from structio.program.passes.weight_only import ALWAYS_KEPT_BYTES, weight_only_nodes
from structio.program.sizes import fixed, product
from structio.torch_private import onednn
from structio.torch_private.onednn import Geometry

#: Where the rows vary, a layer that would be large with this many chooses its kernel as it runs.
_MANY_ROWS = 2048
#: Below this many multiplications, torch's own kernel for a convolution is the faster.
_SMALLEST_CONVOLUTION = 50_000


def lower_layers(program: Program) -> None:
    """Run convolutions and large linear layers on oneDNN, with weights that are packed once."""
    if not onednn.is_available():
        return
    known = weight_only_nodes(program)
    lone = lone_convolutions(program)
    convolutions = (node for node in calls(program, ALL_CONVOLUTIONS) if node not in lone)
    geometries = {node: geometry for node in convolutions if (geometry := _geometry(node))}
    layers = dict.fromkeys(
        node
        for node in program.operations
        if node in geometries or is_plain_linear(node)
        if node.args[0] not in known and _suits_onednn(node)
    )
    # A bound rules out overflow only within the range of float32, which float16 lacks.
    ranged = {node for node in layers if spec_of(node).dtype != torch.float16}
    bounds = bound_layers(program, ranged, known)
    for node in layers:
        if node not in geometries:
            _lower_linear(node, known, bounds.get(node))
        elif node.args[1] in known:
            _lower_convolution(node, geometries[node], bounds.get(node))


def _suits_onednn(node: fx.Node, dtypes: Container[torch.dtype] = FLOATS) -> bool:
    """Whether the operands are on the CPU, have elements, and share one of the `dtypes`."""
    dtype, specs = spec_of(operand_of(node)).dtype, map(spec_of, tensor_operands(node))
    suits = (s.dtype == dtype and s.device.type == "cpu" and s.numel != 0 for s in specs)
    return dtype in dtypes and all(suits)


def _lower_linear(node: fx.Node, known: set[fx.Node], bound: fx.Node | None) -> None:
    x, weight, bias = arguments_of(node).values()
    rows, size = product(shape_of(x)[:-1]), spec_of(weight).numel
    narrow = spec_of(node).dtype != torch.float32
    if weight in known and (narrow or is_large(_MANY_ROWS if varies(rows) else rows, fixed(size))):
        last, activation, limit = epilogue_of(node, bound)
        edit, parts = Editor(last), _parts(weight)
        packed = edit.compute(LinearWeight, parts, all(map(_is_stored, parts)))
        bias = _bias(edit, bias, widen=is_large(1, fixed(size)))
        arguments = packed, bias, activation, limit, varies(rows)
        _replace(edit, edit.call(packed_linear, x, *arguments, shape=shape_of(node)), node)
    elif _is_stored(weight) and not varies(size) and is_large(1, size):
        last, activation, _ = epilogue_of(node, None)
        edit = Editor(last)
        operands = x, weight, _bias(edit, bias), activation
        _replace(edit, edit.call(unpacked_linear, *operands, shape=shape_of(node)), node)


def _parts(weight: fx.Node) -> list[fx.Node]:
    """Return the weights of the layers that were merged into this one."""
    if weight.target is aten.cat.default and arguments_of(weight)["dim"] == 0:
        parts = arguments_of(weight)["tensors"]
        kinds = {(spec_of(x).dtype, shape_of(x)[1:]) for x in (weight, *parts)}
        if len(kinds) == 1:
            return list(parts)
    return [weight]


def _is_stored(weight: fx.Node) -> bool:
    """Whether a weight is the memory of the model or of an argument."""
    while weight.target in (aten.permute.default, aten.slice.Tensor):
        weight = operand_of(weight)
    return weight.op == "placeholder"


def _bias(edit: Editor, bias: fx.Node | None, widen: bool = True) -> fx.Node | None:
    if bias is None:
        return None
    return edit.call(plain_bias, edit.cast(bias, torch.float32) if widen else bias)


def _replace(edit: Editor, result: fx.Node, layer: fx.Node) -> None:
    """Put a kernel's result in place of a layer and of what was fused into it."""
    result.meta["origin"] = origin_of(layer)
    edit.replace(edit.reshape(result, shape_of(edit.node)))


def _geometry(node: fx.Node) -> Geometry | None:
    """Describe a convolution, unless it is of a kind that is left to torch."""
    named = arguments_of(node)
    weight = shape_of(named["weight"])
    if varies(weight) or any(map(is_number, node.all_input_nodes)):
        return None
    kernel = fixed(weight[2:])
    padding = named["padding"]
    geometry = Geometry.of(len(kernel), 0, named["stride"], named["dilation"], named["groups"])
    if padding == "same":
        spans = [step * (taps - 1) for step, taps in zip(geometry.dilation, kernel, strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    elif padding == "valid":
        padding = 0
    geometry = Geometry.of(len(kernel), padding, *geometry[1:4], named.get("output_padding"))
    if geometry.output_padding is None:
        return geometry
    # oneDNN is trusted with a transposed convolution only if its taps reach every output.
    sides = zip(kernel, *geometry[:3], geometry.output_padding, strict=True)
    reaches_all = all(
        stride <= taps and extra <= padding < taps and dilation == 1
        for taps, padding, stride, dilation, extra in sides
    )
    return geometry if reaches_all and geometry.groups == 1 else None


def _lower_convolution(node: fx.Node, geometry: Geometry, bound: fx.Node | None) -> None:
    x, weight, bias, *_ = arguments_of(node).values()
    shape = shape_of(node)
    if len(shape) != len(shape_of(weight)):
        return
    outputs = shape_of(weight)[0 if geometry.output_padding is None else 1]
    if bias is not None and shape_of(bias) != (outputs,):
        return
    rows, size = product([shape[0], *shape[2:]]), fixed(spec_of(weight).numel)
    if geometry == Geometry() and shape_of(weight)[2:] == (1, 1):
        if shape_of(x)[2:] == (1, 1) and not is_large(1 if varies(rows) else rows, size):
            _as_linear(node, x, weight, bias)
            return
    elif geometry.groups == 1 and not varies(rows) and rows * size < _SMALLEST_CONVOLUTION:
        return
    last, activation, limit = epilogue_of(node, bound)
    edit = Editor(last)
    packed = edit.compute(ConvolutionWeight, weight, geometry, varies(rows))
    arguments = packed, _bias(edit, bias), activation, limit
    _replace(edit, edit.call(packed_convolution, x, *arguments, shape=shape), node)


def _as_linear(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> None:
    """Rewrite a 1x1 convolution of a 1x1 image, as in squeeze-and-excitation, as `linear`."""
    edit, shape = Editor(node), shape_of(node)[:2]
    x, weight = (edit.reshape(t, shape_of(t)[:2]) for t in (x, weight))
    result = edit.call(aten.linear.default, x, weight, bias, shape=shape)
    # The node's spec may have symbols for its two sides, which no earlier node gives.
    edit.replace(edit.call(aten.reshape.default, result, [*shape, 1, 1], like=spec_of(node)))


def lower_small_linear(program: Program) -> None:
    """For layers too small to pack, transpose the weight and expand the bias once, in advance."""
    known = weight_only_nodes(program)
    for node in filter(is_plain_linear, calls(program, {aten.linear.default})):
        x, weight, bias = arguments_of(node).values()
        edit, spec = Editor(node), spec_of(node)
        if weight in known and len(spec.shape) == 2 and spec.dtype == torch.float32:
            small = not varies(spec.nbytes) and spec.nbytes <= ALWAYS_KEPT_BYTES
            if bias in known and spec.device.type == "cpu" and small:
                bias = edit.call(aten.expand.default, bias, list(spec.shape), like=spec)
            multiply = (aten.mm.default,) if bias is None else (aten.addmm.default, bias)
            edit.replace(edit.call(*multiply, x, edit.permute(weight, [1, 0]), like=spec))


def lower_recurrent(program: Program) -> None:
    """Run LSTMs and large GRUs step by step, on the kernels of linear layers."""
    nodes = list(calls(program, {aten.lstm.input, aten.gru.input}))
    if not nodes or not onednn.is_available():
        return
    known = weight_only_nodes(program)
    for node in (node for node in nodes if _suits_onednn(node, [torch.float32])):
        x, state, parameters, *settings = arguments_of(node).values()
        biased, layers, dropout, training, bidirectional, _ = settings
        cells = 2 * layers if bidirectional else layers
        if (
            known.issuperset(parameters)
            and not (dropout and training)
            # Any further parameters are projections, which the kernel lacks.
            and len(parameters) == cells * (4 if biased else 2)
            and len(shape_of(x)) == 3
            # On small weights, torch's GRU takes the same steps with less in between.
            and (node.target is aten.lstm.input or is_large(1, fixed(spec_of(parameters[1]).numel)))
        ):
            weights = Editor(node).compute(
                RecurrentWeights, parameters, settings, varies(spec_of(x))
            )
            node.target, node.kwargs = recurrent_network, {}
            node.args = x, state if isinstance(state, Sequence) else [state], weights
