"""Do the arithmetic round a transformer's layers in fewer steps."""

import torch
from torch import fx

from structio.executors.host.kernels.transformer import rms_norm
from structio.program import Program, fixed, spec_of, varies
from structio.program.passes.editing import (
    Editor,
    are_alike,
    arguments_of,
    aten,
    calls,
    is_cpu_float32,
    is_tensor,
    only_user,
    operand_of,
    shape_of,
    tensor_operands,
)
from structio.program.passes.transformer import ATTENTION, ROTARY, private_operands
from structio.torch_private.bindings import CAST

#: `vector_norm` adds up in one pass, and on longer rows it rounds worse than `mean` does.
_LONGEST_ROW = 1 << 14
_FLOATS = [(dtype, "cpu") for dtype in (torch.float32, torch.bfloat16, torch.float16)]


def shorten_arithmetic(program: Program) -> None:
    for target, rewrite in _REWRITES.items():
        for node in calls(program, {target}):
            rewrite(Editor(node), node)


def _kind(node: fx.Node) -> tuple[torch.dtype, str]:
    return spec_of(node).dtype, spec_of(node).device.type


def _is_uniform(node: fx.Node) -> bool:
    """Whether a node and its operands are on the CPU, and of one dtype of 32 bits or fewer."""
    return _kind(node) in _FLOATS and all(_kind(x) == _kind(node) for x in tensor_operands(node))


def _rms_norm(edit: Editor, node: fx.Node) -> None:
    x, sizes, weight, epsilon = arguments_of(node).values()
    if not _is_uniform(node) or tuple(sizes) != shape_of(x)[-1:] or varies(sizes):
        return
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    if not (isinstance(epsilon, float) and epsilon > 1e-30 and 0 < sizes[0] <= _LONGEST_ROW):
        return
    # The kernel itself makes the casts that a sixteen-bit model writes round its norm.
    user = only_user(node)
    if not weight and user and x.target is user.target is CAST and is_cpu_float32(x):
        narrow = operand_of(x)
        if are_alike(narrow, user) and _kind(narrow) in _FLOATS:
            x, edit = narrow, Editor(user)
    spec = spec_of(x).dense(())._replace(dtype=torch.float32)
    constant = edit.call(aten.full.default, [], epsilon, like=spec, dtype=spec.dtype, device="cpu")
    edit.replace(edit.call(rms_norm, x, weight, constant, like=spec_of(edit.node)))


def _rotary(edit: Editor, node: fx.Node) -> None:
    """Move the sign in `cat((-x2, x1)) * sin` to the sines, which all layers share."""
    x, cos, sin = (operand_of(node, position) for position in range(3))
    spec, last = spec_of(node), len(shape_of(sin)) - 1
    half = fixed(spec.shape[-1]) // 2
    halves = [edit.slice(sin, last, start, start + half) for start in (0, half)]
    halves[0] = edit.call(aten.neg.default, halves[0])
    signed = edit.call(aten.cat.default, halves, last, like=spec_of(sin).dense())
    rolled = edit.call(aten.roll.default, x, [half], [-1])
    pairs = (x, cos), (rolled, signed)
    products = [edit.call(aten.mul.Tensor, *pair, like=spec) for pair in pairs]
    edit.replace(edit.call(aten.add.Tensor, *products))


def _sum_of_products(edit: Editor, node: fx.Node) -> None:
    """Rewrite `a * b + c * d` as a product and an `addcmul`. In float16, `c * d` may overflow."""
    first, second = (private_operands(x, aten.mul.Tensor) for x in node.args)
    if node.kwargs or not (first and second and all(map(is_tensor, second))):
        return
    plain = _is_uniform(node) and _is_uniform(operand_of(node, 1))
    if plain and are_alike(operand_of(node), node) and spec_of(node).dtype is not torch.float16:
        edit.replace(edit.call(aten.addcmul.default, node.args[0], *second, like=spec_of(node)))


def _grouped_attention(edit: Editor, node: fx.Node) -> None:
    """In a step of decoding, make the heads that share their keys into the rows of one head."""
    query, key, value, mask, dropout, causal, scale, grouped = arguments_of(node).values()
    shapes = [shape_of(x) for x in (query, key, value, mask or query)]
    if not grouped or causal or dropout or any(len(shape) != 4 for shape in shapes):
        return
    (batch, heads, length, depth), groups = shapes[0], shapes[1][1]
    if int(length) != 1 or varies([heads, groups]) or groups != shapes[2][1] or not groups:
        return
    count = fixed(heads) // fixed(groups)
    if spec_of(node).device.type != "cpu" or (mask and shape_of(mask)[1] != 1):
        return
    if mask and shape_of(mask)[2] != 1:
        rows, _, _, sources = shape_of(mask)
        shape = rows, 1, length, sources
        mask = edit.call(aten.expand.default, mask, [-1, -1, length, -1], shape=shape)
        shape = rows, 1, length * count, sources
        mask = edit.call(aten.repeat.default, mask, [1, 1, count, 1], shape=shape)
    query = edit.reshape(query, (batch, groups, length * count, depth))
    shape = shape_of(node)[0], groups, length * count, shape_of(node)[3]
    result = edit.call(ATTENTION, query, key, value, mask, shape=shape, scale=edit.argument(scale))
    edit.replace(edit.reshape(result, shape_of(node)))


_REWRITES = {
    aten.rms_norm.default: _rms_norm,
    ROTARY: _rotary,
    aten.add.Tensor: _sum_of_products,
    ATTENTION: _grouped_attention,
}
