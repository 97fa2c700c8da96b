"""What `export` makes of a call: names, state, sizes, checks, masks and refusals."""

import copy
import dataclasses
import json
import math
import os

import numpy as np
import onnx
import pytest
import torch
from torch import nn, ones, randn, tensor
from torch.export import Dim

import structio
from structio import ArchiveError, SignatureError, ops
from structio.exporting import onnx_file
from structio.verify.first_run import verify_file
from tests.exporting.runners import open_file
from tests.helpers import Fn, assert_same, saved_and_loaded

FORMATS = [".pt2", ".onnx", pytest.param(".pte", marks=pytest.mark.slow)]


def export(model, *args, **options):
    return structio.export(structio.inferenceModel(model, structio.Options(**options)), *args)


class Opened:
    """An exported model in a file, which is called as the model is."""

    def __init__(self, path, model, *args, **options):
        self.model, self.exported = model, export(model, *args, **options)
        self.exported.save(path)
        self.run = open_file(path)

    def __call__(self, *args):
        return self.exported.rebuild_outputs(self.run(self.exported.flatten_inputs(*args)))

    def matches_eager(self, *args):
        with torch.no_grad():
            assert_same(self(*args), copy.deepcopy(self.model)(*copy.deepcopy(args)))

    def fails(self, *inputs):
        with pytest.raises(
            Exception, match=r"path|assert|Guard|fail|FAIL|range|zero|INVALID|declared"
        ):
            self.run(inputs)


@pytest.fixture(params=FORMATS)
def opened(request, tmp_path):
    if request.param == ".pte":
        pytest.importorskip("executorch.runtime", exc_type=ImportError)
    return lambda *args, **options: Opened(tmp_path / f"model{request.param}", *args, **options)


@dataclasses.dataclass
class Batch:
    image: torch.Tensor
    extras: dict


def test_names_come_from_paths_and_weights_keep_theirs():
    def body(self, batch):
        hidden = self.layers(batch.image)
        return {"logits": hidden, "parts": [hidden + batch.extras["a b"], None], "kind": "cat"}

    model = Fn(body, layers=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))).eval()
    model.forward = lambda batch: body(model, batch)
    batch = Batch(randn(2, 3), {"a b": randn(4), "a_b": randn(1)})
    exported = export(model, batch)
    assert exported.input_names == ["batch_image", "batch_extras_a_b", "batch_extras_a_b_2"]
    assert exported.output_names == ["logits", "parts_0"]
    program = exported.program
    assert list(program.graph_signature.user_inputs) == exported.input_names
    assert program.state_dict.keys() == model.state_dict().keys() - {"layers.1.num_batches_tracked"}
    assert {node.target.namespace for node in program.graph.nodes if callable(node.target)} == {
        "aten"
    }
    outputs = program.module()(*exported.flatten_inputs(batch))
    assert_same(exported.rebuild_outputs(outputs), model(batch))


def test_every_tensor_of_the_result_is_an_output_in_its_own_shape(opened):
    def body(self, x, gaps, unused):
        y = x @ self.table
        views = y, y[1], y[:, 1], (y * 2).t(), y[0].expand(2, 3), gaps[1:, 0], self.table[1]
        return *views, x, y, y.sum().numpy(), 3

    def arguments():
        return randn(2, 3), randn(3, 8)[:, ::2], randn(0)

    opened(Fn(body, table=randn(3, 3)), *arguments()).matches_eager(*arguments())


def test_a_view_of_the_gaps_in_an_argument_is_refused():
    with pytest.raises(structio.TraceError, match="reaches outside its tensor"):
        export(lambda x: x.as_strided([3], [1]), randn(6)[::2])


def test_state_and_writes_are_inputs_and_outputs(opened):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.hidden = (ones(2), ones(1))

        def forward(self, x, log, notes):
            self.total += x
            self.hidden = (self.hidden[0] * 2, self.hidden[1] + x[0])
            log.mul_(2)
            notes["last"] = notes["last"] + self.total
            return self.total * self.hidden[1]

    model, args = Running(), (randn(3), ones(2), {"last": ones(3)})
    file, eager, theirs = opened(model, *args), Running(), copy.deepcopy(args)
    exported = file.exported
    state = ["log", "notes_last", "total", "hidden_0", "hidden_1"]
    assert exported.updates == {f"new_{name}": name for name in state}
    values = dict(zip(exported.input_names, exported.flatten_inputs(*args), strict=True))
    for _ in range(3):
        outputs = file.run(list(values.values()))
        named = dict(zip(exported.output_names, outputs, strict=True))
        values.update({name: named[output] for output, name in exported.updates.items()})
        assert_same(exported.rebuild_outputs(outputs), eager(*theirs))
    expected = [theirs[1], theirs[2]["last"], eager.total, *eager.hidden]
    assert_same([values[name] for name in state], expected)
    assert_same((vars(model)["hidden"], model.total), (Running().hidden, torch.zeros(3)))
    assert_same(args[1:], (ones(2), {"last": ones(3)}))


def test_a_returned_argument_is_built_anew():
    def step(x, cache):
        cache["keys"].append(x * 2)
        return x + 1, cache

    exported, cache = export(step, ones(2), {"keys": [ones(3)]}), {"keys": [randn(3)]}
    x = randn(2)
    result = exported.rebuild_outputs(exported.program.module()(*exported.flatten_inputs(x, cache)))
    assert len(cache["keys"]) == 1
    assert_same(result, step(x, cache))


def test_an_input_that_fails_a_check_is_an_error(opened):
    def body(self, x, index, divisor, scale):
        assert (x < 100).all()
        y = x.relu() if x.sum() > 0 else -x
        return y * math.copysign(2, scale.tolist()[0]), self.table(index), index // divisor

    good = [ones(3) * 3, tensor([0, 3]), tensor([1, 2]), tensor([0.0])]
    file = opened(Fn(body, table=nn.Embedding(4, 2)), *good)
    file.matches_eager(ones(3) * 2, tensor([2, 1]), tensor([-3, 1]), tensor([0.0]))
    bad = [(0, -ones(3)), (0, ones(3) * 200), (1, tensor([0, 4])), (1, tensor([-1, 0]))]
    for position, value in [*bad, (2, tensor([1, 0])), (3, tensor([-0.0]))]:
        file.fails(*good[:position], value, *good[position + 1 :])


def test_sizes_vary_within_their_bounds_and_checks(opened):
    def function(x, y):
        z = x * (2 + x.shape[0] % 2)
        return z, z[1:].t(), y.sum(), x.shape[0] + 1

    n = Dim("n", min=2, max=10)
    file = opened(function, randn(4, 3), randn(3), dynamic={"x": {0: n + 1}, "y": {0: n}})
    for rows in (4, 5, 10):
        file.matches_eager(randn(rows, 3), randn(rows - 1))
    for rows, count in ((4, 5), (2, 1), (12, 11)):
        file.fails(randn(rows, 3), randn(count))
        with pytest.raises(SignatureError):
            file.exported.flatten_inputs(randn(rows, 3), randn(count))


def test_an_example_of_size_one_does_not_fix_it(opened):
    dims = {0: Dim("batch", max=4), 1: Dim("tokens", max=6)}
    file = opened(
        lambda x, y: x + y.sum(), randn(1, 2), randn(1, 2), dynamic={"x": dims, "y": dims}
    )
    for shape in ((1, 1), (4, 6), (3, 1)):
        file.matches_eager(randn(shape), randn(shape))
    for first, second in (((2, 3), (1, 3)), ((2, 3), (2, 4)), ((1, 7), (1, 7))):
        file.fails(randn(first), randn(second))


def test_examples_of_related_sizes_are_raised_past_one():
    past = Dim("past", max=8)
    dynamic = {"cache": {0: past}, "mask": {0: past + 1}}
    program = export(
        lambda cache, mask: cache * mask[1:], randn(1), randn(2), dynamic=dynamic
    ).program
    assert [len(x) for x in program.example_inputs[0]] == [2, 3]
    assert program.module()(torch.ones(1), torch.ones(2))[0].tolist() == [1]


def test_files_describe_their_sizes(tmp_path):
    rows = {0: Dim("rows", min=2, max=9)}
    exported = export(lambda x: {"twice": x * 2}, randn(3, 4), dynamic={"x": rows})
    (x,) = exported.program.graph.find_nodes(op="placeholder")
    bounds = exported.program.range_constraints[x.meta["val"].shape[0].node.expr]
    assert (bounds.lower, bounds.upper) == (2, 9)
    exported.save(tmp_path / "m.onnx"), exported.save(tmp_path / "m.pt2")
    model, extra = onnx.load(tmp_path / "m.onnx"), {"structio.json": ""}
    for end in (model.graph.input[0], model.graph.output[0]):
        assert [d.dim_param or d.dim_value for d in end.type.tensor_type.shape.dim] == ["rows", 4]
    torch.export.load(tmp_path / "m.pt2", extra_files=extra)
    assert extra["structio.json"] == model.metadata_props[0].value
    assert json.loads(extra["structio.json"]) == {
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["rows", 4]}],
        "outputs": [{"name": "twice", "dtype": "float32", "shape": ["rows", 4]}],
        "sizes": {"rows": {"min": 2, "max": 9}},
        "updates": {},
        "paths": [
            {"checks": [{"line": None, "test": f"x.shape[0] {n}"} for n in (">= 2", "<= 9")]}
        ],
        "weights": [],
    }


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_numbers_and_sizes_that_values_give(tmp_path, suffix):
    def function(x, k):
        return x[x > 0] * k, x * x.max().item()

    file = Opened(tmp_path / f"m{suffix}", function, tensor([1.0, -1, 2]), 3, dynamic=True)
    assert file.exported.input_names == ["x", "k"]
    file.matches_eager(tensor([1.0, 4, 2, -3, 5]), 7)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_a_file_may_have_other_names(tmp_path, suffix):
    def body(self, x):
        self.total += x
        return self.total * 2 if len(x) > 1 else x

    exported = export(Fn(body, total=ones(2)), ones(2), dynamic=True)
    names = {"args_0": "in.0", "output": "x", "new_total": "total", "total": "past/total"}
    exported.save(path := tmp_path / f"m{suffix}", names=names)
    if suffix == ".onnx":
        model = onnx.load(path)
        assert [x.name for x in model.graph.input] == ["in.0", "past/total"]
        assert [x.name for x in model.graph.output][:2] == ["x", "total"]
        assert json.loads(model.metadata_props[0].value)["updates"] == {"total": "past/total"}
    else:
        assert torch.export.load(path).graph_signature.user_inputs == ("in_0", "past_total")
    assert_same(open_file(path)([ones(2), ones(2)])[:2], [ones(2) * 4, ones(2) * 2])
    assert exported.input_names == ["args_0", "total"]


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ({"outputs": "y"}, "'outputs', which is no input or output. Did you mean 'output'"),
        ({"output": "x"}, "both be named 'x'"),
        ({"x": ""}, "new name of x must be text"),
        (["y"], "names takes a dict"),
    ],
)
def test_bad_names_are_refused(tmp_path, names, text):
    with pytest.raises(ArchiveError, match=text):
        export(lambda x: x * 2, ones(2)).save(tmp_path / "m.pt2", names=names)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("wrong_at", [1, 4, 7, 40])
def test_a_file_is_tried_at_other_sizes_before_it_replaces_one(
    tmp_path, monkeypatch, suffix, wrong_at
):
    def verify(runtime, sample, names, run):
        verify_file(runtime, sample, names, lambda x: run(x + (len(x) == wrong_at)))

    monkeypatch.setattr("structio.exporting.exported.verify_file", verify)
    (path := tmp_path / f"m{suffix}").write_text("older")
    with pytest.raises(ArchiveError, match=rf"another result than eager on .* x \[{wrong_at}\]"):
        export(lambda x: x * 2, randn(4), dynamic={"x": [Dim("n", max=40)]}).save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["older"]


def test_device_operations_become_aten(opened):
    def function(a, b, scores):
        return ops.batch_matmul(a, b), ops.nop(scores), ops.dynamic_slice(a, 2, tensor([1]), 2, 1)

    def arguments(batch):
        return randn(batch, 1, 3, 4), randn(1, 3, 4, 2), randn(batch, 5)

    rows = {0: Dim("rows", min=2, max=8)}
    file = opened(function, *arguments(2), dynamic={"a": rows, "scores": rows})
    file.matches_eager(*arguments(5))


@pytest.mark.parametrize("precision", ["int8", "samples", "float16"])
def test_precision_applies(opened, precision):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 256)
    model, x = nn.Sequential(*layers).eval(), randn(2, 3, 8, 8)
    precision = structio.Int8([x, randn(x.shape)]) if precision == "samples" else precision
    compiled = structio.inferenceModel(model, structio.Options(precision=precision))
    actual, rounded, exact = opened(model, x, precision=precision)(x), compiled(x), model(x)
    # ONNX Runtime's CPU kernels keep float16 in float32.
    slack = 2e-3 if precision == "float16" else (rounded - exact).abs().max() / 2
    assert (actual - rounded).abs().max() <= slack


def test_flatten_inputs_checks_the_call():
    model = Fn(lambda self, x, y=None, flag=False: x * self.gain + y, gain=2)
    compiled = structio.inferenceModel(model)
    x = randn(2)
    exported = structio.export(compiled, x, y=x, flag=True)
    assert not compiled.isCompiled()
    assert_same(exported.flatten_inputs(x, flag=True, y=x), [x])
    with pytest.raises(SignatureError, match=r"(?s)Shape mismatch.*Value mismatch for flag"):
        exported.flatten_inputs(randn(3), y=x, flag=False)
    with pytest.raises(SignatureError, match="y was the same object"):
        exported.flatten_inputs(x, y=x + 1, flag=True)
    with pytest.raises(SignatureError, match="a list of 1 tensors: output"):
        exported.rebuild_outputs(x)
    assert_same(exported.rebuild_outputs([np.ones(2, "f")]), ones(2))
    model.gain = 3
    with pytest.raises(SignatureError, match="gain changed from 2 to 3"):
        exported.flatten_inputs(x, y=x, flag=True)


def _with_scale(x):
    x.scale = 3
    return x


SQUARE, OTHER = randn(4, 4), randn(4, 4)
#: Each has a model, its exported call, a call that it can tell from that, and the refusal.
TOLD_APART = {
    "offset": (lambda x: x.as_strided((2,), (2,), 5) + 1, [SQUARE], [randn(5, 4)[1:]], "offset"),
    "strides": (lambda x: x.as_strided((3,), (2,)) + 1, [SQUARE], [OTHER.T], "strides of x"),
    "attribute": (
        lambda x: x * getattr(x, "scale", 1),
        [SQUARE],
        [_with_scale(randn(4, 4))],
        "x.scale",
    ),
    "identity": (lambda a, b: a + (a is b), [SQUARE, OTHER], [OTHER] * 2, "the same object"),
    "id": (lambda a, b: a + (id(a) == id(b)), [SQUARE, OTHER], [OTHER] * 2, "the same object"),
    "items": (lambda x: x[0] + (x[0] is x[1]), [[SQUARE, OTHER]], [[OTHER] * 2], "the same object"),
    "an array": (
        lambda a: torch.from_numpy(a) * a.strides[0],
        [SQUARE.numpy()],
        [OTHER.numpy().T],
        "strides of a",
    ),
    "overlap": (lambda a, b: a.add_(1) * b, [SQUARE, OTHER], [OTHER, OTHER[:]], "shares memory"),
    "keys": (
        lambda x: torch.cat([*x.values()]),
        [{"a": SQUARE, "b": OTHER}],
        [{"b": OTHER, "a": SQUARE}],
        "the order of the keys",
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", TOLD_APART)
@pytest.mark.filterwarnings("ignore:The file will refuse some sizes")
def test_flatten_inputs_refuses_what_the_model_can_tell_and_a_file_cannot(name, dynamic):
    model, example, other, words = TOLD_APART[name]
    exported = export(model, *example, dynamic=dynamic)
    outputs = exported.program.module()(*exported.flatten_inputs(*example))
    assert_same(exported.rebuild_outputs(outputs), model(*copy.deepcopy(example)))
    with pytest.raises(SignatureError, match=words):
        exported.flatten_inputs(*other)


@pytest.mark.parametrize("dynamic", [False, True])
def test_flatten_inputs_takes_what_the_model_cannot_tell(dynamic):
    def model(a, **others):
        return a @ others["b"] - others["c"]

    compiled, x = structio.inferenceModel(model, structio.Options(dynamic=dynamic)), randn(5, 8)
    exported = structio.export(compiled, randn(4, 4), b=SQUARE, c=OTHER)
    for a, b, c in ([x[1:, :4].T] * 3, (OTHER.T, x[:4, ::2], x[0, :4].expand(4, 4))):
        with torch.autocast("cpu"), torch.inference_mode():
            inputs = exported.flatten_inputs(c=c, b=b, a=a)
        assert_same(exported.program.module()(*inputs)[0], model(a, b=b, c=c))


def test_flatten_inputs_takes_one_tensor_twice_and_strided_arrays():
    def model(a, b, array, notes):
        notes["last"] = a * 2
        return a - b * (notes is not model) + torch.from_numpy(array * 2)

    exported = export(model, SQUARE, OTHER, randn(4, 4).numpy(), {})
    args = OTHER, OTHER, randn(4, 8).numpy()[:, :4].T, {}
    assert_same(exported.program.module()(*exported.flatten_inputs(*args))[0], model(*args))


def test_flatten_inputs_ignores_variables_that_are_added_to_the_environment(monkeypatch):
    model = Fn(lambda self, x: x * int(os.environ.get("NO_SUCH_GAIN", self.gain)), gain=2)
    exported = export(model, SQUARE)
    monkeypatch.setenv("SET_BY_AN_IMPORT", "1")
    assert_same(exported.flatten_inputs(OTHER), [OTHER])
    model.gain = 3
    with pytest.raises(SignatureError, match="gain changed"):
        exported.flatten_inputs(OTHER)


def test_a_default_that_a_decorated_model_filled_in_cannot_change():
    @torch.no_grad()
    def model(x, scale=2.0):
        return x * scale

    with pytest.raises(SignatureError, match="scale had its default"):
        export(model, ones(2), dynamic=True).flatten_inputs(ones(2), 3.0)
    exported = export(model, ones(2), 2.0, dynamic=True)
    assert_same(exported.program.module()(*exported.flatten_inputs(ones(2), 3.0))[0], ones(2) * 3)


@pytest.mark.parametrize("enabled", [False, True])
def test_autocast_as_a_decorator_is_no_state_of_the_model(enabled):
    @torch.autocast("cpu", enabled=enabled)
    def model(x):
        return x @ x

    exported, x = export(model, SQUARE), OTHER
    assert_same(exported.program.module()(x)[0], model(x))
    compiled = structio.inferenceModel(model)
    for _ in range(3):
        assert_same(compiled(x), model(x))
    assert compiled.cache_info().traces == 1


def _count(self, x):
    self.calls += 1
    return x * self.calls


def _grow(self, x):
    self.seen = torch.cat([self.seen, x])
    return self.seen.sum()


@pytest.mark.parametrize(
    ("model", "options", "text"),
    [
        (Fn(_count, calls=0), {}, "changes model.calls in more than the values"),
        (Fn(_grow, seen=ones(1)), {}, "changes model.seen in more than the values"),
        (torch.exp, {"device_iterations": 2}, "without deviceIterations"),
        (lambda x: sum(x), {"dynamic": {"x": [Dim("n")]}}, r"test_exported.py:\d+ fixes it"),
    ],
)
def test_what_no_file_can_hold_is_refused(model, options, text):
    with pytest.raises(ArchiveError, match=text):
        export(model, ones(2), **options)


def _validate(x):
    assert (x > 0).all()
    return {"valid": True}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_call_that_returns_no_tensor_gives_a_file_that_only_checks(tmp_path, suffix):
    with pytest.warns(RuntimeWarning, match="only makes its checks"):
        nothing = Opened(tmp_path / f"a{suffix}", lambda x: None, ones(2))
        valid = Opened(tmp_path / f"b{suffix}", _validate, ones(2) * 2)
    assert nothing(randn(2)) is None
    assert valid(ones(2) * 3) == {"valid": True}
    with pytest.raises(Exception, match=r"another path|0x12"):
        valid(-ones(2))


@pytest.mark.parametrize("suffix", FORMATS[:2])
def test_paths_that_return_no_tensor_keep_their_checks(tmp_path, suffix):
    def model(x):
        _validate(x.sum(0) if len(x) > 2 else x.cos())

    with pytest.warns(RuntimeWarning, match="only makes its checks"):
        run = Opened(tmp_path / f"m{suffix}", model, ones(3) * 7, dynamic=True)
    assert run(ones(5) * 2) is None and run(-ones(2)) is None
    for x in (-ones(5), ones(2) * 2):
        with pytest.raises(Exception, match="another path"):
            run(x)


@pytest.mark.parametrize(
    ("function", "suffix"),
    [
        (lambda x: x + torch.rand(2), ".onnx"),
        (lambda x: structio.ipu_print_tensor(x) + 1, ".pt2"),
        (lambda x: torch.special.zeta(x, x), ".onnx"),
        pytest.param(lambda x: torch.special.zeta(x, x), ".pte", marks=pytest.mark.slow),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_the_line(tmp_path, function, suffix):
    path = tmp_path / f"m{suffix}"
    path.write_text("the file from before")
    with pytest.raises(ArchiveError, match=r"cannot (hold|run) .* at .*test_exported.py:\d+"):
        export(function, ones(2) + 1).save(path)
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "the file from before")


def test_misuse_is_explained(tmp_path):
    with pytest.raises(structio.Error, match=r"what inferenceModel\(\) returns, not a Linear"):
        structio.export(nn.Linear(1, 1), ones(1))
    with pytest.raises(ArchiveError, match=r"ends in .pt2, .onnx, .pte"):
        export(torch.exp, ones(1)).save(tmp_path / "model.bin")


def test_large_weights_go_beside_an_onnx_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 1000)
    for _ in range(2):
        file = Opened(tmp_path / "m.onnx", nn.Linear(64, 64), randn(2, 64))
        file.matches_eager(randn(2, 64))
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".data", ".onnx"]
    assert (tmp_path / "m.onnx").stat().st_size < 4000
    Opened(tmp_path / "m.onnx", nn.Linear(2, 2), randn(2))
    assert os.listdir(tmp_path) == ["m.onnx"]


def test_a_loaded_model_exports(tmp_path):
    model, x = nn.Linear(3, 2), randn(4, 3)
    structio.inferenceModel(model).compileAndExport(tmp_path / "m.structio", x)
    exported = structio.export(structio.load(tmp_path / "m.structio"), x)
    assert_same(exported.program.module()(*exported.flatten_inputs(x))[0], model(x))


def _stream(self, x):
    y, self.state = self.layer(x, self.state)
    return y


def _total(self, x):
    self.state = self.state + x.sum(0)
    return self.state * 2


STATEFUL = {
    "LSTM": lambda: Fn(_stream, layer=nn.LSTM(4, 5), state=(randn(1, 3, 5), randn(1, 3, 5))),
    "GRU": lambda: Fn(_stream, layer=nn.GRU(4, 5, 2), state=randn(2, 3, 5)),
    "total": lambda: Fn(_total, state=randn(3, 4)),
}
STEPS = {"args[0]": {0: Dim("steps", min=1)}}


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("dynamic", [True, STEPS], ids=["any", "named"])
@pytest.mark.parametrize("name", STATEFUL)
def test_state_is_carried_between_calls_of_other_lengths(tmp_path, name, dynamic, suffix):
    model = STATEFUL[name]()
    file = Opened(tmp_path / f"m{suffix}", model, randn(2, 3, 4), dynamic=dynamic)
    _, *state = file.exported.flatten_inputs(randn(2, 3, 4))
    for length in (5, 1, 2):
        x = randn(length, 3, 4)
        y, *state = file.run([x, *state])[: 1 + len(state)]
        assert_same(y, model(x).detach())


@pytest.mark.parametrize("name", STATEFUL)
def test_an_archive_carries_state_between_calls_of_named_lengths(name):
    model, x = STATEFUL[name]().requires_grad_(False), randn(2, 3, 4)
    compiled = structio.inferenceModel(model, structio.Options(dynamic=STEPS))
    compiled(x)
    loaded = saved_and_loaded(compiled)
    for length in (5, 1, 2):
        x = randn(length, 3, 4)
        assert_same(loaded(x), model(x))


def _delay(self, x):
    old, self.a = self.a, x.sum(0)
    return old


def _queue(self, x):
    self.a, self.b = self.b, x.sum(0)
    return self.a + 1


def _two_buffers(self, x):
    self.a += x.sum(0)
    self.a, self.b = self.b, self.a
    return self.b * 2


def _one_value_twice(self, x):
    self.a = self.b = self.a + self.b + x.sum(0)
    return self.a * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("body", [_delay, _queue, _two_buffers, _one_value_twice])
def test_state_that_the_model_only_passes_on_is_an_input(tmp_path, body, dynamic):
    model, x = Fn(body, a=randn(3), b=randn(3)), randn(2, 3)
    for _ in range(2):  # A call of the model changes which tensors are the same.
        file = Opened(tmp_path / "m.onnx", model, x, dynamic=dynamic)
        exported = file.exported
        values = dict(zip(exported.input_names, exported.flatten_inputs(x), strict=True))
        for _ in range(4):
            outputs = file.run([value.clone() for value in values.values()])
            named = dict(zip(exported.output_names, outputs, strict=False))
            values.update({name: named[output] for output, name in exported.updates.items()})
            assert_same(exported.rebuild_outputs(outputs), model(x))


def _scaled_total(self, x):
    self.a = self.a + x.sum(0)
    return self.a * self.b


def _scaled_tuple(self, x):
    self.a = (self.a[0] + x.sum(0),)
    return self.a[0] * self.b[0]


def _keep_a_view(self, x):
    self.a += x.sum(0)
    y, self.b = self.b * 2, self.a[:]
    return y


def _keep_transposed(self, x):
    y, self.a = x.sum(0) * self.a.is_contiguous(), (self.a + 1).T.contiguous().T
    return y


SHARED_STATE = {
    "other strides": lambda z: Fn(_keep_transposed, a=z.repeat(3, 1)),
    "both states": lambda z: Fn(_stream, layer=nn.LSTM(3, 3), state=(z, z)),
    "a weight": lambda z: Fn(_scaled_total, a=z, b=z),
    "a tuple": lambda z: Fn(_scaled_tuple, **dict.fromkeys("ab", (z,))),
    "a view": lambda z: Fn(_keep_a_view, a=z, b=z + 1),
}


@pytest.mark.parametrize("name", SHARED_STATE)
def test_state_whose_sharing_or_layout_changes_is_refused(tmp_path, name):
    compiled, x = structio.inferenceModel(SHARED_STATE[name](randn(1, 3))), randn(2, 3)
    with pytest.raises(ArchiveError, match=r"The call .* model\.\w.* clone\(\)"):
        structio.export(compiled, x)
    with pytest.raises(ArchiveError, match=r"The call .* model\.\w.* clone\(\)"):
        compiled.compileAndExport(tmp_path / "m.structio", x)


@pytest.mark.parametrize("read", [torch.sum, torch.numel])
def test_state_that_a_file_would_not_take_back_is_refused(tmp_path, read):
    def body(self, x):
        y, self.last = x * read(self.last), x * 2
        return y

    with pytest.raises(ArchiveError, match=r"gives model\.last the shape"):
        export(Fn(body, last=randn(2)), randn(2), dynamic=STEPS).save(tmp_path / "m.pt2")


def _counting(x, cache):
    cache["count"] += len(x)
    cache["a"] = cache["a"] + x.sum(0)
    return cache["a"] * cache["b"] * cache["count"]


@pytest.mark.filterwarnings("error:The call changes")
def test_a_number_in_a_cache_is_fed_back(tmp_path):
    x, cache = randn(2, 3), {"a": randn(3), "b": randn(3), "count": 5}
    file = Opened(tmp_path / "m.onnx", _counting, x, cache, dynamic=True)
    exported = file.exported
    assert exported.updates == {"new_cache_a": "cache_a", "new_cache_count": "cache_count"}
    values = dict(zip(exported.input_names, exported.flatten_inputs(x, cache), strict=True))
    for _ in range(3):
        outputs = file.run(list(values.values()))
        named = dict(zip(exported.output_names, outputs, strict=False))
        values.update({name: named[output] for output, name in exported.updates.items()})
        assert_same(exported.rebuild_outputs(outputs), _counting(x, cache))


@pytest.mark.filterwarnings("error:The call changes")
def test_a_dict_that_only_gains_a_result_is_no_state():
    exported = export(lambda given: given.update(y=-given["x"]) or given, {"x": randn(3)})
    assert exported.updates == {}


def _one_for_both(x, cache):
    cache["a"] = cache["b"] = cache["a"] + cache["b"] + x


def _written_for_both(x, cache):
    cache["b"] = cache["a"].add_(cache["b"])[:]


@pytest.mark.parametrize(
    ("model", "shared", "dynamic", "path"),
    [
        (_counting, False, False, "count"),
        (_counting, True, True, "b"),
        (_one_for_both, False, False, "b"),
        (_written_for_both, False, False, "b"),
        (lambda x, cache: cache.update(count=7) or -x, False, False, "count"),
        (lambda x, cache: cache.update(count=7) or -x, False, True, "count"),
        (lambda x, cache: cache.update(count=cache["count"] / 2), False, True, "count"),
        (lambda x, cache: cache.update(a=cache["a"].double()), False, False, "a"),
    ],
)
def test_a_change_that_cannot_be_fed_back_is_named(model, shared, dynamic, path):
    cache = {"a": (a := randn(3)), "b": a if shared else randn(3), "count": 5}
    with pytest.warns(RuntimeWarning, match=rf"changes cache\['{path}'\] in a way"):
        export(model, randn(3), cache, dynamic=dynamic)


def test_a_loaded_model_exports_its_state_by_name(tmp_path):
    def body(self, x):
        self.total += x
        self.last = self.last * x
        return self.total + self.last

    model, x = Fn(body, total=ones(2), last=ones(2)), randn(2)
    structio.inferenceModel(model).compileAndExport(tmp_path, x)
    exported = structio.export(structio.load(tmp_path), x)
    assert exported.updates == {"new_total": "total", "new_last": "last"}
    outputs = exported.program.module()(*exported.flatten_inputs(x))
    assert_same(list(outputs), [model(x), model.total, model.last])


def test_export_works_in_any_mode():
    model, x = nn.Linear(3, 2), randn(4, 3)
    with torch.inference_mode():
        program = export(model, x * 1).program
    assert_same(program.module()(x)[0], model(x))
    assert model.weight.requires_grad
