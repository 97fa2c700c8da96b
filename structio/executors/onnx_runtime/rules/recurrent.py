"""Rules for recurrent layers and their cells."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from structio.executors.onnx_runtime import library
from structio.executors.onnx_runtime.graph import Unsupported, current_graph
from structio.executors.onnx_runtime.numbers import Numeric, require_at_least, require_equal
from structio.executors.onnx_runtime.rules.layout import gathered, permuted, sliced, transpose
from structio.executors.onnx_runtime.rules.padding import constant_pad
from structio.executors.onnx_runtime.rules.products import linear
from structio.executors.onnx_runtime.rules.reductions import Axes, total
from structio.executors.onnx_runtime.rules.table import RULES, OpCall, rule
from structio.executors.onnx_runtime.values import Value, ints, op, positions


def _gates(call: OpCall, x: Value, weights: Sequence[Value], count: int) -> list[Value]:
    weight, bias = weights
    joined, width = linear(call, x, weight, bias), weight.shape[0] // count
    return [sliced(joined, -1, width * i, width * (i + 1)) for i in range(count)]


@rule("gru_cell")
def _gru_cell(call: OpCall, x: Value, state: Value, *weights: Value) -> Value:
    require_equal(x.shape[:-1], state.shape[:-1])
    ours, past = _gates(call, x, weights[::2], 3), _gates(call, state, weights[1::2], 3)
    reset, update = (op.Sigmoid(ours[i] + past[i]) for i in (0, 1))
    new = op.Tanh(ours[2] + reset * past[2])
    return ((state - new) * update + new).with_shape(state.shape)


@rule("lstm_cell")
def _lstm_cell(call: OpCall, x: Value, state: Sequence[Value], *weights: Value) -> list[Value]:
    hidden, cell = state
    require_equal([*x.shape[:-1], *cell.shape], [*hidden.shape[:-1], *hidden.shape])
    ours, past = _gates(call, x, weights[::2], 4), _gates(call, hidden, weights[1::2], 4)
    write, keep, new, show = map(operator.add, ours, past)
    cell = (op.Sigmoid(keep) * cell + op.Sigmoid(write) * op.Tanh(new)).with_shape(hidden.shape)
    return [(op.Sigmoid(show) * op.Tanh(cell)).with_shape(hidden.shape), cell]


def _first_state(x: Value, state: Value, weights: Sequence[Value], *rest: Any) -> Value:
    """Hold a recurrent layer's state to the shape that its input and its weights ask for."""
    _, layers, _, _, both_ways, batch_first = rest
    shape = [layers * (1 + both_ways), x.shape[not batch_first], weights[1].shape[1]]
    require_equal(state.shape, shape)
    return state.reshape(shape)


def _refuse_nan(call: OpCall, *operands: Value) -> None:
    """The runtime's LSTM and GRU clamp their gates, which turns NaN into a number."""
    for x in operands:
        call.refuse_unless_finite(x)


@rule("lstm.input")
def _lstm(call: OpCall, x: Value, state: Sequence[Value], *rest: Any) -> list[Value]:
    gates, width = rest[0][1].shape
    if gates != 4 * width:
        raise Unsupported("its LSTM has no projection")
    state = [_first_state(x, each, *rest) for each in state]
    _refuse_nan(call, x, *state, *rest[0])
    return library.translate_call(torch.ops.aten.lstm.input, call.dtype, x.nonempty(), state, *rest)


@rule("gru.input")
def _gru(call: OpCall, x: Value, state: Value, *rest: Any) -> list[Value]:
    state = _first_state(x, state, *rest)
    _refuse_nan(call, x, state, *rest[0])
    return library.translate_call(torch.ops.aten.gru.input, call.dtype, x.nonempty(), state, *rest)


@rule("rnn_tanh.input")
def _rnn(call: OpCall, x: Value, state: Value, weights: Sequence[Value], *rest: Any) -> list[Value]:
    has_bias, layers, _, training, both_ways, batch_first = rest
    if training or call.dtype is not torch.float32 or not call.standalone:
        raise Unsupported
    state = _first_state(x, state, weights, *rest)
    x = permuted(x, [1, 0, 2]) if batch_first else x
    (length, batch, _), width = x.shape, state.shape[2]
    x = x.nonempty()
    ways, each, finals = 1 + both_ways, 2 + 2 * has_bias, []
    settings = {"hidden_size": width, "direction": "bidirectional" if both_ways else "forward"}
    for layer in range(layers):
        own = weights[layer * ways * each : (layer + 1) * ways * each]
        parts = [op.Concat(*(w.unsqueeze(0) for w in own[i::each]), axis=0) for i in range(each)]
        bias = op.Concat(*parts[2:], axis=1) if has_bias else None
        first = sliced(state, 0, layer * ways, (layer + 1) * ways)
        steps: Any = op.RNN(x, *parts[:2], bias, None, first, **settings)
        finals.append(Value(steps.output.producer().outputs[1], call.dtype))
        x = op.Transpose(steps, perm=[0, 2, 1, 3]).reshape([length, batch, ways * width])
    x = permuted(x, [1, 0, 2]) if batch_first else x
    return [x, op.Concat(*finals, axis=0).with_shape(state.shape)]


def _covered(call: OpCall, counts: Value, width: Numeric) -> Value:
    """Return a row of `width` bools for each count, of which that many are true.

    The lengths of packed sequences are such counts, and so are the batch sizes of their steps.
    """
    if not call.standalone:
        raise Unsupported
    require_at_least(1, width, *counts.shape)
    call.refuse(sliced(counts, 0, 1) > sliced(counts, 0, 0, -1), "lengths out of order")
    call.refuse((counts < 1) | (counts > width), "lengths out of range")
    return positions(width) < op.Max(counts, 1).unsqueeze(1)


def _packed(x: Value, present: Value) -> Value:
    rows = x.reshape([x.shape[0] * x.shape[1], *x.shape[2:]])
    return op.Compress(rows, present.flatten(), axis=0).with_shape([None, *x.shape[2:]])


def _unpacked(call: OpCall, rows: Value, steps: Value) -> tuple[Value, Value, Value]:
    """Return the rows by step and sequence, which of them are present, and the lengths."""
    present = _covered(call, steps, gathered(steps, 0, ints(0)).item())
    require_equal([op.ReduceSum(steps).item()], rows.shape[:1])
    ones = present.to(torch.int64)
    places = (op.CumSum(ones.flatten(), ints(0)) - 1).reshape(ones.shape)
    return gathered(rows, 0, places), present, total(ones, Axes([0], keep=False))


@rule("_pack_padded_sequence")
def _pack(call: OpCall, x: Value, lengths: Value, batch_first: bool) -> list[Value]:
    x = transpose(call, x, 0, int(batch_first))
    require_equal(lengths.shape, x.shape[1:2])
    require_at_least(1, *x.shape)
    present = permuted(_covered(call, lengths, x.shape[0]), [1, 0])
    steps = total(present.to(torch.int64), Axes([1], keep=False))
    return [_packed(x, present), op.Compress(steps, steps > 0)]


@rule("_pad_packed_sequence")
def _pad_packed(call: OpCall, rows: Value, steps: Value, *rest: Any) -> list[Value]:
    batch_first, fill, length = rest
    x, present, lengths = _unpacked(call, rows, steps)
    x = op.Where(present.reshape([*present.shape, *[1] * (x.rank - 2)]), x, call.scalar(fill))
    if length > 0:
        require_at_least(0, extra := length - x.shape[0])
        x = constant_pad(call, x, [0, 0] * (x.rank - 1) + [0, extra], fill)
    return [transpose(call, x, 0, int(batch_first)), lengths]


def _on_packed(
    layer: Callable[..., list[Value]], call: OpCall, rows: Value, steps: Value, *rest: Any
) -> list[Value]:
    x, present, lengths = _unpacked(call, rows, steps)
    lengths, nodes = lengths.to(torch.int32), current_graph().nodes
    start = len(nodes)
    x, *states = layer(call, x, *rest, False)
    for node in nodes[start:]:
        if node.op_type in ("LSTM", "GRU", "RNN"):
            node.replace_input_with(4, lengths.output)  # That is `sequence_lens`.
    return [_packed(x.with_shape([*present.shape, call.shape[1]]), present), *states]


for _name in ("lstm", "gru", "rnn_tanh"):
    rule(f"{_name}.data")(functools.partial(_on_packed, RULES[f"{_name}.input"]))
