"""Each call replaces a part of the model's state, and the user changes that state too."""

import pytest
import torch
from torch import nn

from structio import Options, inferenceModel
from structio.state.objects import State
from tests.helpers import Fn, assert_same


def step(m, x):
    first, second = m.pair
    m.hidden = m.hidden * m.scale + getattr(m, "extra", 0) + x
    m.pair = second + (first is second), first + (m.hidden is m.fixed)
    m.table = {name: value + m.table["a"] for name, value in m.table.items()}
    m.count = m.count + 1
    return m.hidden + m.fixed, m.pair, m.table, m.count


def stream():
    pair, table = (torch.zeros(2), torch.ones(2)), {"a": torch.ones(1), "b": torch.zeros(1)}
    model = Fn(step, hidden=torch.ones(2), fixed=torch.ones(2), pair=pair, table=table, scale=2)
    model.register_buffer("count", torch.tensor(0))
    return model


class Halving(Fn):
    def forward(self, *args, **kwargs):
        return super().forward(args[0] / 2)


CHANGES = {
    "constant": lambda m: setattr(m, "scale", 3),
    "equal constant": lambda m: setattr(m, "scale", 2.0),
    "new attribute": lambda m: setattr(m, "extra", 5),
    "class": lambda m: setattr(m, "__class__", Halving),
    "hook": lambda m: m.register_forward_hook(lambda module, args, result: result[0]),
    "values": lambda m: setattr(m, "hidden", torch.full((2,), 7.0)),
    "shape": lambda m: setattr(m, "hidden", torch.ones(3, 2)),
    "shape in place": lambda m: m.hidden.unsqueeze_(0),
    "dtype": lambda m: setattr(m, "hidden", m.hidden.double()),
    "number for a tensor": lambda m: setattr(m, "hidden", 4),
    "other weight": lambda m: setattr(m, "fixed", torch.zeros(2)),
    "written weight": lambda m: m.fixed.data.add_(1),
    "shared with a weight": lambda m: setattr(m, "hidden", m.fixed),
    "shared with each other": lambda m: setattr(m, "pair", (torch.ones(2),) * 2),
    "swapped": lambda m: setattr(m, "pair", m.pair[::-1]),
    "list for a tuple": lambda m: setattr(m, "pair", [*m.pair]),
    "order of keys": lambda m: setattr(m, "table", dict(reversed(m.table.items()))),
    "new key": lambda m: m.table.update(c=torch.ones(1)),
    "buffer": lambda m: setattr(m, "count", torch.tensor(0.5)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_change_between_steady_calls_is_noticed(name, dynamic):
    model, eager = stream(), stream()
    compiled = inferenceModel(model, Options(dynamic=dynamic))
    for number in range(6):
        for each in (model, eager) if number == 3 else ():
            CHANGES[name](each)
        assert_same(compiled(torch.ones(2)), eager(torch.ones(2)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_steady_calls_never_compare_slowly(dynamic, monkeypatch):
    model, eager = stream(), stream()
    compiled = inferenceModel(model, Options(dynamic=dynamic))
    for number in range(5):
        if number == 2:
            monkeypatch.setattr(State, "rematch", lambda self: pytest.fail("compared slowly"))
        assert_same(compiled(torch.ones(2)), eager(torch.ones(2)))


def test_replaced_weight_on_which_each_call_sets_an_attribute():
    def body(m, x):
        m.weight.mark = x + 1
        m.hidden = m.hidden + m.weight * x
        return m.hidden

    def weight(value):
        made = nn.Parameter(torch.full((2,), value))
        made.note = "from a checkpoint"
        return made

    model, eager = (Fn(body, weight=weight(1.0), hidden=torch.ones(2)) for _ in range(2))
    compiled = inferenceModel(model)
    for number in range(6):
        for each in (model, eager) if number == 3 else ():
            each.weight = weight(5.0)
        with torch.no_grad():
            assert_same(compiled(torch.ones(2)), eager(torch.ones(2)))
