"""Tests of the arguments that torch's kernels take on trust, and would crash the process for.

A model's own Python makes these tests, so a program needs them only where it is interpreted on a
call that was made up, or whose checks have not been looked at yet.
"""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _recurrent(named: dict[str, Any]) -> bool:
    x = named["input"] if "input" in named else named["data"]
    return bool(x.shape[-1] == named["params"][0].shape[1])


#: For each operation, whether its arguments, given by name, are safe.
GUARDS: dict[object, Callable[[dict[str, Any]], bool]] = {
    overload: _recurrent
    for packet in (aten.gru, aten.lstm, aten.rnn_relu, aten.rnn_tanh)
    for overload in (packet.input, packet.data)
}
