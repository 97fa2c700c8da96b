"""Run LSTMs and GRUs step by step, on the kernels of linear layers.

torch's LSTM packs its weights again on every call, which takes far longer than a few steps do, and
its GRU never packs them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from structio.executors.host.kernels import allocates
from structio.executors.host.layers import Matrix, is_large, packed_linear
from structio.program import Program, spec_of, varies
from structio.program.passes.editing import Editor, arguments_of, aten, calls, tensor_operands
from structio.program.passes.weight_only import weight_only_nodes
from structio.torch_private import onednn

#: torch's LSTM is the faster from this many steps, and one more for each so many weights.
_MOST_STEPS, _WEIGHTS_A_STEP = 4, 30_000

_PLAIN = onednn.Activation(), 0.0
State = Sequence[Tensor]


class Cell:
    """One layer, in one direction. A GRU's state is `(h,)`, and an LSTM's `(h, c)`."""

    def __init__(self, parameters: Sequence[Tensor], varying: bool) -> None:
        self.input, self.hidden = (Matrix([weight], True) for weight in parameters[:2])
        biases: list[Tensor | None] = [bias.resolve_neg().contiguous() for bias in parameters[2:]]
        self.input_bias, self.hidden_bias = biases or [None, None]
        self.varying = varying

    def gates(self, x: Tensor) -> Tensor:
        return packed_linear(x, self.input, self.input_bias, *_PLAIN, self.varying)

    def step(self, gates: Tensor, state: State) -> State:
        h, width = state[0], self.hidden.inputs
        own = packed_linear(h, self.hidden, self.hidden_bias, *_PLAIN, self.varying)
        if len(state) == 1:
            reset, update, _ = torch.add(gates, own).sigmoid_().chunk(3, -1)
            parts = gates.narrow(-1, 2 * width, width), reset, own.narrow(-1, 2 * width, width)
            return (torch.addcmul(*parts).tanh_().lerp_(h, update),)
        enter, stay, _, leave = own.add_(gates).sigmoid().chunk(4, -1)
        c = own.narrow(-1, 2 * width, width).tanh().mul_(enter).addcmul_(stay, state[1])
        return c.tanh().mul_(leave), c

    def run(self, x: Tensor, state: State, backwards: bool) -> tuple[Tensor, State]:
        """Time comes first in `x`, and each part of the state has a first size of one."""
        gates = self.gates(x)
        if len(x) == 1:
            state = self.step(gates, state)
            return state[0], state
        outputs = []
        for each in gates.split(1)[:: -1 if backwards else 1]:
            state = self.step(each, state)
            outputs.append(state[0])
        return torch.cat(outputs[::-1] if backwards else outputs), state


class Network:
    def __init__(self, parameters: list[Tensor], settings: Sequence[Any], varying: bool) -> None:
        self.arguments: tuple[Any, ...] = parameters, *settings
        biased, _, _, _, self.bidirectional, self.batch_first = settings
        count = 4 if biased else 2
        starts = range(0, len(parameters), count)
        self.cells = [Cell(parameters[start : start + count], varying) for start in starts]
        first = self.cells[0]
        self.sizes = len(self.cells), first.input.inputs, first.hidden.inputs
        self.most_steps = _MOST_STEPS + first.hidden.size // _WEIGHTS_A_STEP


@allocates
def recur(x: Tensor, state: State, network: Network) -> tuple[Tensor, ...]:
    """Take and give what `torch.lstm` does, or `torch.gru` if the state has one part."""
    sequence = x.transpose(0, 1) if network.batch_first else x
    (steps, batch, inputs), (count, expected, width) = sequence.shape, network.sizes
    fits = steps and batch and inputs == expected
    fits = fits and state[0].shape == state[-1].shape == (count, batch, width)
    if len(state) == 2 and (not fits or steps > network.most_steps):
        return torch.lstm(x, list(state), *network.arguments)
    if not fits:
        return torch.gru(x, state[0], *network.arguments)
    starts = zip(*(part.split(1) for part in state), strict=True) if count > 1 else [state]
    ends, forwards = [], None
    for cell, start in zip(network.cells, starts, strict=True):
        output, end = cell.run(sequence, start, forwards is not None)
        ends.append(end)
        if forwards is not None:
            sequence, forwards = torch.cat((forwards, output), -1), None
        elif network.bidirectional:
            forwards = output
        else:
            sequence = output
    # After one step the output is a part of the state, which `cat` copies.
    result = sequence.transpose(0, 1) if network.batch_first else sequence
    return result, *map(torch.cat, zip(*ends, strict=True))


def lower_recurrent(program: Program) -> None:
    known = weight_only_nodes(program) if onednn.is_available() else set()
    for node in calls(program, {aten.lstm.input, aten.gru.input}):
        x, state, parameters, *settings = arguments_of(node).values()
        biased, layers, dropout, training, bidirectional, _ = settings
        specs = list(map(spec_of, tensor_operands(node)))
        if (
            known.issuperset(parameters)
            and not (dropout and training)
            # Any more are projections.
            and len(parameters) == layers * (1 + bidirectional) * (4 if biased else 2)
            and len(spec_of(x).shape) == 3
            # On small weights, torch's GRU takes the same steps with less in between.
            and (node.target is aten.lstm.input or is_large(1, spec_of(parameters[1]).numel))
            and all(s.dtype == torch.float32 and s.device.type == "cpu" for s in specs)
            and all(s.numel != 0 for s in specs)
        ):
            network = Editor(node).compute(Network, parameters, settings, varies(spec_of(x)))
            node.target, node.kwargs = recur, {}
            node.args = x, state if isinstance(state, Sequence) else [state], network
