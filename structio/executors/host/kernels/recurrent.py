"""Run LSTMs and GRUs step by step, on the kernels of linear layers.

torch's LSTM packs its weights again on every call, which takes far longer than a few steps do, and
its GRU never packs them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from structio.executors.host.kernels.layers import LinearWeight, packed_linear, plain_bias
from structio.executors.host.kernels.operators import allocates
from structio.torch_private.onednn import NO_ACTIVATION

#: torch's LSTM may be the faster after this many steps, and one more for each so many weights.
_MOST_STEPS, _WEIGHTS_A_STEP = 2, 60_000

_State = Sequence[Tensor]


class _RecurrentCell:
    """One layer, in one direction. A GRU's state is `(h,)`, and an LSTM's `(h, c)`."""

    def __init__(self, parameters: Sequence[Tensor], varying: bool) -> None:
        self.input, self.hidden = (LinearWeight([weight], True) for weight in parameters[:2])
        biases: list[Tensor | None] = [plain_bias(bias) for bias in parameters[2:]]
        self.input_bias, self.hidden_bias = biases or [None, None]
        self.varying = varying

    def step(self, gates: Tensor, state: _State) -> _State:
        """Return the next state. `gates` is the input's contribution to each gate."""
        h, width = state[0], self.hidden.inputs
        own = packed_linear(h, self.hidden, self.hidden_bias, NO_ACTIVATION, 0.0, self.varying)
        if len(state) == 1:
            reset, update, _ = torch.add(gates, own).sigmoid_().chunk(3, -1)
            parts = gates.narrow(-1, 2 * width, width), reset, own.narrow(-1, 2 * width, width)
            return (torch.addcmul(*parts).tanh_().lerp_(h, update),)
        input_gate, forget_gate, _, output_gate = own.add_(gates).sigmoid().chunk(4, -1)
        c = own.narrow(-1, 2 * width, width).tanh().mul_(input_gate).addcmul_(forget_gate, state[1])
        return c.tanh().mul_(output_gate), c

    def run(self, x: Tensor, state: _State, backwards: bool) -> tuple[Tensor, _State]:
        """Time comes first in `x`, and each part of the state has a first size of one."""
        gates = packed_linear(x, self.input, self.input_bias, NO_ACTIVATION, 0.0, self.varying)
        if len(x) == 1:
            state = self.step(gates, state)
            return state[0], state
        outputs = []
        for each in gates.split(1)[:: -1 if backwards else 1]:
            state = self.step(each, state)
            outputs.append(state[0])
        return torch.cat(outputs[::-1] if backwards else outputs), state


class RecurrentWeights:
    """All layers of an LSTM or a GRU. `settings` are the arguments of `torch.lstm` after these."""

    def __init__(self, parameters: list[Tensor], settings: Sequence[Any], varying: bool) -> None:
        self.arguments: tuple[Any, ...] = parameters, *settings
        biased, _, _, _, self.bidirectional, self.batch_first = settings
        count = 4 if biased else 2
        starts = range(0, len(parameters), count)
        self.cells = [
            _RecurrentCell(parameters[start : start + count], varying) for start in starts
        ]
        first = self.cells[0]
        self.sizes = len(self.cells), first.input.inputs, first.hidden.inputs
        self.most_steps = _MOST_STEPS + first.hidden.size // _WEIGHTS_A_STEP


@allocates
def recurrent_network(x: Tensor, state: _State, network: RecurrentWeights) -> tuple[Tensor, ...]:
    """Take and give what `torch.lstm` does, or `torch.gru` if the state has one part."""
    sequence = x.transpose(0, 1) if network.batch_first else x
    (steps, batch, inputs), (count, expected, width) = sequence.shape, network.sizes
    # Empty and mismatched sizes are left to torch, which raises its own errors for them.
    fits = steps > 0 and batch > 0 and inputs == expected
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
