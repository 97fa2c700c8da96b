"""Observe tensors, and turn their ranges into grids, with torchao's PT2E flow.

Importing this module imports torchao.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from structio.ops.quantized import HIGH, LOW
from structio.program import has_side_effect, is_random
from structio.quantize.grid import Grid
from structio.quantize.plan import Plan

aten = torch.ops.aten


class _Observer(MinMaxObserver):  # type: ignore[misc]
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero = Grid.covering(self.min_val.item(), self.max_val.item())
        return torch.tensor([scale], dtype=torch.float32), torch.tensor([zero])


_ACTIVATION = QuantizationSpec(
    dtype=torch.int8,
    observer_or_fake_quant_ctr=_Observer,
    quant_min=LOW,
    quant_max=HIGH,
    qscheme=torch.per_tensor_affine,
)


class _Quantizer(Quantizer):  # type: ignore[misc]
    """Annotates the input of each probe. Tensors that share a grid share an observer."""

    def __init__(self, probes: Mapping[fx.Node, fx.Node], leaders: Mapping[fx.Node, fx.Node]):
        self._probes, self._leaders = probes, leaders

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        firsts: dict[fx.Node, fx.Node] = {}
        for tensor, probe in self._probes.items():
            # A shared spec has to point backwards.
            lead = firsts.setdefault(self._leaders[tensor], probe)
            spec = _ACTIVATION if lead is probe else SharedQuantizationSpec((lead.args[0], lead))
            probe.meta["quantization_annotation"] = QuantizationAnnotation(
                input_qspec_map={probe.args[0]: spec}
            )
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Any tensor can be observed."""


def _channel_means(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.movedim(dim, 0).reshape(x.shape[dim], -1).mean(1, dtype=torch.float64)


class Observed:
    """A float program with an observer on each tensor that its plan gives an int8 form.

    `module` takes the program's weights and inputs, and returns each layer's mean input.
    """

    def __init__(self, plan: Plan) -> None:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        self._probes: dict[fx.Node, fx.Node] = {}
        for node in plan.program.graph.nodes:
            # Calibration must not print.
            if node.op == "output" or (has_side_effect(node) and not is_random(node)):
                continue
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.target is aten.batch_norm.default:
                # PT2E would fold it, but can do so only where weights are attributes.
                copy.target = torch.batch_norm
            if node in plan.leaders:
                self._probes[node] = graph.call_function(aten.alias.default, (copy,))
        graph.output(
            tuple(
                graph.call_function(_channel_means, (copies[step.operands[0]], step.channels))
                for step in plan.layers
            )
        )
        quantizer = _Quantizer(self._probes, plan.leaders)
        self.module = prepare_pt2e(fx.GraphModule(torch.nn.Module(), graph), quantizer)
        self.observers: dict[fx.Node, Any] = {
            tensor: self.module.get_submodule(probe.all_input_nodes[0].target)
            for tensor, probe in self._probes.items()
        }

    def convert(self) -> dict[fx.Node, Grid]:
        """Return each tensor's grid, read from the dequantize nodes of the converted graph."""
        self.module.graph.output_node().args = (tuple(self._probes.values()),)
        converted = convert_pt2e(self.module, fold_quantize=False)
        probes = converted.graph.output_node().args[0]
        return {
            tensor: Grid(*probe.args[0].args[1:3])
            for tensor, probe in zip(self._probes, probes, strict=True)
        }
