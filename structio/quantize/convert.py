"""Rewrite a float program with int8 operations."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from structio.ops import quantized
from structio.program import Program, origin_of, spec_of
from structio.program.passes import remove_dead_code
from structio.quantize.builder import Builder, Conversion
from structio.quantize.calibration import Calibration
from structio.quantize.diagnostics import diagnose
from structio.quantize.grid import WeightFormat
from structio.quantize.selection import select


def convert(
    program: Program, weights: Sequence[Tensor], calibration: Calibration, form: WeightFormat
) -> tuple[Program, list[Tensor]]:
    """Return the int8 program and its weights, without the float ones that it no longer needs."""
    selection = select(program, calibration.keep)
    program = selection.program
    diagnose(program, selection.groups, "Int8", "operation to quantize")
    conversion = Conversion(program, weights, *calibration.measure(selection), form)
    for node, rewrite in selection.rewrites.items():
        node.meta["origin"] = origin_of(rewrite.node)
        builder, spec = Builder(conversion, rewrite), spec_of(node)
        result = conversion.integers[node] = builder.reshape(rewrite.rule.emit(builder), spec.shape)
        # The node now converts back to float. If only int8 nodes read the value, it is dead code.
        node.target, node.kwargs = quantized.dequantize, {}
        node.args, node.meta["spec"] = (result, *builder.grid, spec.dtype), spec.dense()
    remove_dead_code(program)
    for node in conversion.integers:
        if node.target is quantized.dequantize and node.users:
            min(node.users).prepend(node)  # Until it is read, the value takes less memory in int8.
    kept = []
    for node in program.placeholders:
        if node in conversion.values and node.users:
            kept.append(conversion.values[node])
        elif node in conversion.values:
            program.graph.erase_node(node)
    return dataclasses.replace(program, weight_count=len(kept)), kept
