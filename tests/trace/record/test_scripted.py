"""TorchScript inside a model."""

import copy
import io

import pytest
import torch
from torch import nn, randn

from structio import TraceError, inferenceModel
from tests.helpers import assert_matches_eager, assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
]


def scripted(*lines):
    text = "def half(x):\n    return x / 2\ndef f(x):\n" + "".join(f"    {s}\n" for s in lines)
    unit = torch.jit.CompilationUnit(text)
    return lambda x: unit.f(x)


@pytest.mark.parametrize(
    "lines",
    [
        ["return x * x[0].item() + float(x[1]) + int(x[2])"],
        ["return x if x.sum() > 0 else -x"],
        ["assert x.dim() == 1, 'not a vector: {}'.format(x)", "return x + 1"],
        ["x.add_(1)", "return x * float(x[0])"],
    ],
)
def test_values_that_a_script_reads_are_checked(lines):
    body = scripted(*lines)
    compiled = inferenceModel(body)
    for _ in range(4):
        assert_matches_eager(compiled, body, randn(3) * 3)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["values: List[float] = x.tolist()", "return values"], "tolist"),
        (["return x * len(str(x))"], "into text"),
        (["return torch.jit.wait(torch.jit.fork(half, x))"], "another thread"),
    ],
)
def test_what_the_interpreter_does_unseen_is_refused(lines, message):
    with pytest.raises(TraceError, match=message):
        inferenceModel(scripted(*lines))(randn(3))


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m: torch.jit.freeze(torch.jit.script(m)),
        lambda m: reloaded(torch.jit.freeze(torch.jit.script(m))),
        lambda m: nn.Sequential(torch.jit.freeze(torch.jit.trace(m, randn(1, 3, 5, 5)))),
        lambda m: torch.jit.trace(m, randn(1, 3, 5, 5)),
    ],
)
def test_frozen_and_traced_modules(prepare):
    model = prepare(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval())
    compiled = inferenceModel(model)
    for _ in range(4):
        assert_matches_eager(compiled, model, randn(1, 3, 5, 5))
    assert compiled.cache_info().traces == 1


class Counter(nn.Module):
    gains: list[float]

    def __init__(self):
        super().__init__()
        self.calls, self.gains, self.total = 0, [2.0], torch.zeros(2)

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x
        return self.total * self.calls * self.gains[0]


def test_attributes_of_a_nested_script_module_are_followed():
    eager = torch.jit.script(nn.Sequential(Counter()))
    model = copy.deepcopy(eager)
    compiled = inferenceModel(model)
    for step in range(3):
        assert_matches_eager(compiled, eager, randn(2))
        parts = [getattr(whole, "0") for whole in (model, eager)]
        assert_same(*((part.calls, part.total) for part in parts))
        for part in parts:
            part.gains = [step + 3.0]
