"""Under `dynamic=True`, one trace gives eager's result at every size."""

import collections
import copy
import functools
import gc
import json
import math

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F
from torch.nn.utils import rnn

from structio import Options, inferenceModel
from tests.helpers import Fn, assert_matches_eager, assert_same

SHAPES = [(3, 9), (2, 12), (5, 4), (4, 4), (2, 31), (6, 7)]
EDGES = [(1, 1), (0, 3), (1, 5), (3, 1), (3, 0), (2, 2), (4, 6)]
MODULE = nn.Sequential(nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4), nn.MaxPool1d(2)).eval()


def assign(x):
    y = x.clone()
    y[:, :5] = 1
    y[0] = x[-1:] * 2
    y[:, -1] += x.shape[1]
    y[x > 1] = 0
    y[[0, 1], 1:] = x[:1, 1:]
    y.t()[1:3].zero_()
    return y


def fill_blank(x):
    out = x.new_empty(x.shape[0], 2 * x.shape[1])
    out[:, ::2], out[:, 1::2] = x, -x
    return out, torch.add(x, 1, out=torch.empty(0))


#: Each takes one trace for all of `SHAPES`.
ONE_TRACE = {
    "dropout of channels": lambda x: F.dropout2d(x[..., None, None] * 2, 0.5, False, inplace=True),
    "alpha dropout": lambda x: F.feature_alpha_dropout(F.alpha_dropout(x)) + 1,
    "slices": lambda x: (x[:, :10], x[:, -7:] * 2, x[1:, 1::3], x[..., None, -1], x[:, 20:]),
    "arithmetic": lambda x: x / x.shape[1] ** 0.5 + (x.size(0) * 3 - 1) // 2 - x.numel() % 5,
    "rounding": lambda x: x.new_ones(math.ceil(x.shape[1] / 4), round(x.shape[0] * 1.3)),
    "reflected": lambda x: (2 ** x.shape[0] - x, x.shape[0] / (x + 9), divmod(50, x.shape[1])),
    "reshapes": lambda x: (x.t().reshape(-1), x.flatten().view_as(x), x.view(-1, 1, x.size(1))),
    "unflatten": lambda x: x.repeat(1, 2).unflatten(1, (2, -1)).flatten(0, 1).contiguous() + 1,
    "factories": lambda x: (torch.arange(x.size(1)), torch.eye(x.size(0)), torch.ones(x.shape)),
    "from data": lambda x: (torch.tensor(x.shape), x.new_tensor([[x.size(0), 0.5]])),
    "pieces": lambda x: (*x.chunk(2, 1), *x.split([1, x.size(1) - 1], 1), x.narrow(1, 1, 2)),
    "cuts": lambda x: (*x.tensor_split(3, 1), *x.tensor_split([2, -1, x.size(0), 9], -1)),
    "writes to cuts": lambda x: x.tensor_split(torch.tensor(2))[0].mul_(2),
    "broadcasts": lambda x: (*torch.broadcast_tensors(x[:, :1], x[0]), x[0].expand_as(x) + 1),
    "meshgrid": lambda x: torch.stack(torch.meshgrid(x[0], x[:, 0], indexing="xy")),
    "composites": lambda x: (torch.einsum("ab,cb->ac", x, x), torch.einsum("ab->ba", x), x.diff()),
    "functional": lambda x: (
        F.normalize(x),
        F.layer_norm(x, x.shape[1:]),
        F.pad(x, (1, x.size(0))),
    ),
    "interpolate": lambda x: F.interpolate(x[None], size=x.shape[1] * 2, mode="linear"),
    "layers": lambda x: (y := MODULE(x[:, None])).view(y.size(0), -1),
    "assignments": assign,
    "blank": fill_blank,
    "in place": lambda x: x.mul_(x.shape[0]).add_(x[:1].clone())[1:],
    "numbers out": lambda x: {"n": x.size(1), "shape": x.shape, "half": [x.numel() / 2]},
    "is an int": lambda x: x * isinstance(x.shape[0], int) + isinstance(x.shape[0] / 2, float),
    "copied": lambda x: x * copy.deepcopy([x.shape[0]])[0],
    "asserted": lambda x: torch._assert(x.dim() == 2, f"not {x.shape}") or x + 1,
    "printed": lambda x: print(x.shape, f"{x.size(0):3}") or x + 1,
    "mask": lambda x: (kept := x[x > 0], kept.shape[0], x[torch.where(x[:, 0] > 0)]),
    "unique": lambda x: (x * 2).round().unique(return_counts=True),
    "unique alone": lambda x: (torch.unique(x.sign()), x.sign().unique_consecutive()),
    "repeats": lambda x: x.repeat_interleave((x[:, 0] > 0) + 1, 0),
    "item": lambda x: (x / x.abs().max().item(), x[:, : (x[0] > 0).sum()], (x > 0).sum().item()),
    "tolist": lambda x: torch.zeros(((x[:2, 0] > 0) + 1).tolist()),
    "draws": lambda x: torch.randn_like(x.t()) + torch.rand(x.size(1), 1),
}
#: Each needs the sizes as plain numbers, or branches on them.
SOME_TRACES = {
    "range": lambda x: sum(x[i] for i in range(x.shape[0])) + 0,
    "iteration": lambda x: [row.sum() for row in x],
    "branch": lambda x: x * 2 if x.shape[1] > 10 or x.shape[0] == x.shape[1] else x - 1,
    "min": lambda x: x[:, : min(x.shape)],
    "log": lambda x: x / math.log(1 + x.shape[1] + 1),
    "type": lambda x: x * 2 if type(x.shape[0]) is int else x,
    "json": lambda x: x * len(json.dumps(x.shape[1])),
    "numpy": lambda x: x * np.prod(x.shape) + np.sqrt(x.size(0)),
    "text": lambda x: (f"{x.shape[0]} rows", x + 1),
    "key": lambda x: {x.shape[0]: x + 1},
    "slice out": lambda x: slice(x.shape[0]),
    "table": lambda x: x * collections.defaultdict(lambda: 1, {3: 5})[x.shape[0]],
    "squeeze": lambda x: x.squeeze() + 1,
    "split": lambda x: x.split(3, 1),
    "strides": lambda x: (x.stride(), x[:, :4].is_contiguous(), x.t().is_contiguous()),
    "strided": lambda x: x.as_strided((x.size(0),), (x.size(1),)) + 1,
    "equal": lambda x: torch.equal(x[:, :4], x),
    "shared by chance": lambda x: (x.t().contiguous().add_(1), x[:, :4].reshape(-1).mul_(2), x),
    "diagonal write": lambda x: x.diagonal().zero_(),
}


def compare(compiled, body, x):
    try:
        body(x.clone())
    except (RuntimeError, IndexError, ZeroDivisionError, ValueError) as error:
        with pytest.raises(type(error)):
            compiled(x)
        return
    results = []
    for function in (compiled, body):
        torch.manual_seed(len(x))
        with torch.no_grad():
            results.append((function(given := x.clone()), given))
    assert_same(*results)


@pytest.mark.parametrize("name", ONE_TRACE)
def test_one_trace_serves_every_size(name, wrap):
    compiled = wrap(ONE_TRACE[name], dynamic=True)
    for shape in SHAPES:
        compare(compiled, ONE_TRACE[name], randn(shape))
    assert compiled.cache_info().traces == 1, compiled.explain(randn(7, 8))


@pytest.mark.filterwarnings("ignore:.*has been traced")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", [*ONE_TRACE, *SOME_TRACES])
def test_sizes_of_zero_and_one_and_sizes_that_are_fixed(name, order):
    body = (ONE_TRACE | SOME_TRACES)[name]
    compiled = inferenceModel(body, Options(dynamic=True))
    for shape in [*EDGES, *SHAPES[:3]][::order]:
        compare(compiled, body, randn(shape))


def test_fixed_sides_stay_fixed_through_convolution_and_pooling():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Conv2d(3, 2, 2), nn.MaxPool2d(2, 1))
    compiled = inferenceModel(model, Options(dynamic=True))
    for shape in [(2, 3, 8, 8), (1, 3, 5, 9)]:
        assert_matches_eager(compiled, model, x := randn(shape))
    assert compiled.program(x)[0].outputs[0].meta["spec"].shape[1:] == (2, 2, 2)


def test_numbers_among_the_arguments_vary(wrap):
    def model(x, temperature, window, dim=0):
        return (x / temperature).softmax(dim)[window["start"] :], window["start"] + 1

    compiled = wrap(model, dynamic=True)
    for step in range(8):
        assert_matches_eager(compiled, model, randn(9 + step), 0.5 + step, {"start": step})
    assert compiled.cache_info().traces == 1
    for temperature, start in [(2, -2), (math.inf, 2**70), (-0.5, 1), (math.nan, 3)]:
        assert_matches_eager(compiled, model, randn(5), temperature, {"start": start}, dim=-1)


def test_values_make_no_variants_under_default_options(wrap):
    def model(x):
        kept = x[x > 0]
        return kept / x.max().item(), torch.arange(kept.shape[0])

    compiled = wrap(model)
    for _ in range(40):
        assert_matches_eager(compiled, model, randn(50))
    assert compiled.cache_info().traces == 2


def test_results_are_views_where_eager_gives_views():
    compiled = inferenceModel(
        lambda x: (x[1:, : x.size(0)].t(), y := x + 1, y[0]), Options(dynamic=True)
    )
    for shape in SHAPES:
        view, whole, row = compiled(x := randn(shape))
        assert view.is_set_to(x[1:, : len(x)].t()) and row.is_set_to(whole[0])
    assert compiled.cache_info().traces == 1


def test_layouts_are_kept_at_every_size():
    compiled = inferenceModel(lambda x: x + 1, Options(dynamic=True))
    for shape in SHAPES:
        for x in (randn(shape), randn(shape).t(), randn(shape)[:, ::2]):
            assert compiled(x).stride() == (x + 1).stride()
    assert compiled.cache_info().traces <= 4


def test_size_that_is_stored_is_a_plain_int_of_that_call():
    def remember(module, x, state):
        module.length, state["rows"] = x.shape[1], x.shape[0]
        return x + 1

    model = Fn(remember)
    compiled = inferenceModel(model, Options(dynamic=True))
    for shape in SHAPES:
        compiled(randn(shape), state := {})
        assert_same((state["rows"], model.length), shape)
    assert compiled.cache_info().traces == 1


def test_no_symbol_outlives_its_trace():
    same = functools.lru_cache(lambda n: n)
    compiled = inferenceModel(lambda x: x * same(x.shape[0]), Options(dynamic=True))
    for rows in (2, 3, 2):
        assert_same(compiled(torch.ones(rows)), torch.full((rows,), float(rows)))
        assert type(same(rows)) is int
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x).__name__ == "VaryingInt"]


def test_explain_names_the_line_that_fixed_a_size():
    def model(x):
        y = x + 1
        return y * range(99)[len(x)]

    compiled = inferenceModel(model, Options(dynamic=True))
    compiled(randn(3, 2))
    line = f"test_sizes.py:{model.__code__.co_firstlineno + 2}"
    assert "would hit" in (text := compiled.explain(randn(3, 5))) and line in text
    assert "would trace" in (text := compiled.explain(randn(4, 2))) and line in text


def test_script_that_reads_a_size_has_it_fixed():
    unit = torch.jit.CompilationUnit("def rows(x):\n    return x.size(0)\n")
    compiled = inferenceModel(lambda x: x * unit.rows(x), Options(dynamic=True))
    for rows in (2, 3):
        assert_same(compiled(torch.ones(rows)), torch.full((rows,), float(rows)))


def test_a_factor_of_interpolate_fixes_only_what_it_is_made_from():
    def model(x):
        return F.interpolate(x, scale_factor=9 / x.shape[2], mode="linear")

    compiled = inferenceModel(model, Options(dynamic=True))
    for shape in ((2, 3, 4), (5, 2, 4), (3, 3, 6), (4, 5, 6)):
        assert_matches_eager(compiled, model, randn(shape))
    assert compiled.cache_info().traces == 2


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_packed_sequences_take_every_length(batch_first, whole):
    layer = nn.LSTM(4, 3, bidirectional=True).eval()

    def model(x, lengths):
        packed, state = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return *rnn.pad_packed_sequence(packed, batch_first, -1.0, len(x) if whole else None), state

    compiled = inferenceModel(model, Options(dynamic=True))
    for steps, lengths in ((5, [3, 4, 2]), (7, [6, 6, 1, 7]), (4, [2, 2]), (9, [3, 5])):
        assert_matches_eager(compiled, model, randn(steps, len(lengths), 4), torch.tensor(lengths))
    assert compiled.cache_info().traces == 1


def test_failed_call_writes_nothing():
    compiled = inferenceModel(lambda x, y: x.add_(1) @ y, Options(dynamic=True))
    compiled(randn(2, 3), randn(3, 4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled(x := torch.zeros(2, 3), randn(4, 4))
    assert not x.any()


def test_fixed_shape_executor_gets_a_bounded_number_of_fixed_programs():
    class Interpreter:
        def compile(self, program, context):
            assert not program.dynamic
            return Executable(program)

    class Executable:
        def __init__(self, program):
            self.program = program

        def bind(self, weights):
            return functools.partial(self.program.run, list(weights))

    model = nn.Sequential(nn.Linear(3, 2), nn.Flatten(0))
    compiled = inferenceModel(model, Options(Interpreter(), dynamic=True))
    for rows in [*range(60), 59, 58]:
        assert_matches_eager(compiled, model, randn(rows, 3))
    model[0].weight.data.add_(1)
    assert_matches_eager(compiled, model, randn(59, 3))
    gc.collect()
    assert compiled.cache_info()[1:3] == (1, 60)
    assert sum(type(x) is Executable for x in gc.get_objects()) <= 33


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"device_iterations": 2}])
def test_other_options_work_with_sizes_that_vary(options, wrap):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    compiled = wrap(model, dynamic=True, **options)
    for rows in (2, 6, 4):
        assert_matches_eager(compiled, model, randn(rows, rows + 1, 8), tolerance=0.05)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("executor", ["host", "simulator"])
def test_tensor_that_the_model_holds_may_grow(executor):
    def stream(module, chunk):
        seen = module.history.shape[0]
        module.history = torch.cat([module.history, chunk])[-20:]
        return module.history.mean(0) * seen

    model, eager = (Fn(stream, history=torch.zeros(0, 3)) for _ in range(2))
    compiled = inferenceModel(model, Options(executor, dynamic=True))
    for step in range(25):
        assert_same(compiled(chunk := randn(1 + step % 3, 3)), eager(chunk))
    assert_same(model.history, eager.history)
    assert compiled.cache_info().traces == 1
    model.history = eager.history = torch.ones(2, 3).double()
    assert_same(compiled(chunk), eager(chunk))
