"""TorchScript inside a model."""

import copy
import io
import sys

import pytest
import torch
from torch import nn, randn

from structio import Options, TraceError, inferenceModel
from tests.helpers import assert_matches_eager, assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
]


@pytest.fixture(autouse=True)
def unpatched_calls(monkeypatch):
    """torch's test helpers, which other tests import, put a wrapper round each call of a script."""
    if helpers := sys.modules.get("torch.testing._internal.common_utils"):
        monkeypatch.setattr(torch._C.ScriptFunction, "__call__", helpers.func_call)
        monkeypatch.setattr(torch._C.ScriptMethod, "__call__", helpers.meth_call)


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


def test_what_a_script_does_unseen_is_refused_however_deep_it_lies():
    text = "def f0(x):\n    values: List[float] = x.tolist()\n    return x * values[0]\n"
    text += "".join(f"def f{n + 1}(x):\n    return f{n}(x)\n" for n in range(4))
    function = torch.jit.CompilationUnit(text).f4
    with pytest.raises(TraceError, match="tolist"):
        inferenceModel(lambda x: function(x))(randn(3))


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


SHAPES = [(3, 4), (5, 2), (2, 6), (4, 4), (1, 3), (3, 1), (0, 2)]


def named(model):
    """Call the script by a variable, as one that `@torch.jit.script` has made is called."""
    function = model.__closure__[0].cell_contents.f
    return lambda x: function(x)


def traces_for_shapes(model, shapes=SHAPES):
    compiled = inferenceModel(model, Options(dynamic=True))
    for shape in shapes:
        assert_matches_eager(compiled, model, randn(shape))
    return compiled.cache_info().traces


@pytest.mark.parametrize(
    "lines",
    [
        ["return x * torch.tanh(torch.exp(half(x)))"],
        ["y = x + 1", "for i in range(3):", "    y.mul_(i + 0.5)", "return y, y.sum(x.dim() - 1)"],
        ["return torch.cat([x, x.sum(0, keepdim=True).expand_as(x)], 1).flatten().to(x.dtype)"],
        ["return torch.einsum('ab,cb->ac', [x, x]).t().reshape(-1)[1:]"],
    ],
)
def test_a_script_that_reads_no_size_takes_every_size(lines):
    model = named(scripted(*lines))
    for _ in range(3):  # The interpreter optimizes a graph once it has run it twice.
        model(randn(3, 4))
    assert traces_for_shapes(model, SHAPES[:4]) == 1
    traces_for_shapes(model, SHAPES[4:])


def test_a_script_module_that_reads_no_size_takes_every_size():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.GELU(), nn.Dropout()).eval())
    for whole in (model, nn.Sequential(model, nn.ReLU())):
        assert traces_for_shapes(whole, [(2, 4), (5, 4), (1, 4)]) == 1


@pytest.mark.parametrize(
    "line",
    [
        "return x * x.numel()",
        "return x / len(x)",
        "return x.view(x.size(1), x.shape[0])",
        "return x * len(x.unbind(1))",
        "return x * len(x.chunk(3, 1))",
        "return x * int(x.t().is_contiguous())",
        "return x * int(x.t().contiguous() is x)",
        "return x + x.stride(0)",
    ],
)
def test_a_script_that_may_read_a_size_has_all_fixed(line):
    assert traces_for_shapes(named(scripted(line))) == len(SHAPES)


def test_a_script_that_is_made_during_the_call_has_its_sizes_fixed():
    def model(x):
        function = torch.jit.CompilationUnit("def f(x):\n    return x / x.size(1)\n").f
        return function(x)

    assert traces_for_shapes(model, SHAPES[:3]) == 3


def test_a_size_that_is_passed_to_a_script_is_followed_or_fixed():
    unit = torch.jit.CompilationUnit("def f(x, n: int, r: float):\n    return x * (n + 1) / r\n")
    function = unit.f
    assert traces_for_shapes(lambda x: function(x, x.shape[1], x.shape[0] + 0.5)) > 1
