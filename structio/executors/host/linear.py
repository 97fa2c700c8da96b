"""Linear layers that are too small to pack."""

import torch

from structio.program import Program, spec_of, varies
from structio.program.passes.editing import Editor, arguments_of, aten, calls, shape_of
from structio.program.passes.layers import is_plain_linear
from structio.program.passes.weight_only import ALWAYS_KEPT_BYTES, weight_only_nodes


def lower_small_linear(program: Program) -> None:
    """Transpose the weight and expand the bias once, not on every call as `linear` does."""
    known = weight_only_nodes(program)
    for node in filter(is_plain_linear, calls(program, {aten.linear.default})):
        x, weight, bias = arguments_of(node).values()
        if weight in known and len(shape_of(x)) == 2 and spec_of(x).dtype == torch.float32:
            edit = Editor(node)
            spec = spec_of(node)
            small = spec.nbytes <= ALWAYS_KEPT_BYTES and not varies(spec)
            if bias in known and spec.device.type == "cpu" and small:
                bias = edit.call(aten.expand.default, bias, list(spec.shape), like=spec)
            product = (aten.mm.default,) if bias is None else (aten.addmm.default, bias)
            edit.replace(edit.call(*product, x, edit.permute(weight, [1, 0]), like=spec))
