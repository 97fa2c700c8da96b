"""Archives of models whose sizes vary, and of their methods and submodules."""

import functools
import re

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import structio
from structio import ArchiveError, Int8, Options, SignatureError, TraceError, inferenceModel
from structio.executors.host import Host
from tests.archive.manifests import VERSION_2, manifest_of, rewrite_manifest
from tests.helpers import Fn, assert_matches_eager, assert_same, seeded_slice
from tests.models import MODELS
from tests.random_programs import assert_agrees, random_program, random_sizes
from tests.test_dynamic_models import MANY_PATHS, resized

EXECUTORS = ["host", "simulator", "onnxruntime"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.structio"


def saved(model, path, *args, **options):
    inferenceModel(model, Options(**options)).compileAndExport(path, *args)
    return path


def mixed(m, x, n, scale):
    y = m.layer(x) * scale
    flat = y.reshape(x.shape[0] * x.shape[1], -1)
    return {"y": y, "head": y[:, :n], "turned": flat.t(), "count": len(x.shape) * x.shape[0] + n}


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_loaded_model_takes_new_sizes_and_numbers(executor, path):
    model = Fn(mixed, layer=nn.Linear(4, 3))
    saved(model, path, randn(2, 5, 4), 2, 0.5, dynamic=True)
    loaded = structio.load(path, Options(executor=executor))
    assert loaded.options.dynamic is True
    for rows, tokens, n in ((2, 5, 2), (3, 7, 9), (4, 2, 1)):
        assert_matches_eager(loaded, model, randn(rows, tokens, 4), n, rows / 3)
    result = loaded(randn(3, 4, 4), 2, 1.5)
    result["head"].zero_()
    assert type(result["count"]) is int and not result["y"][:, :2].any() and result["y"].any()
    loaded.save(path)
    assert_matches_eager(inferenceModel(structio.load(path)), model, randn(6, 3, 4), 1, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "minilm", "distilgpt2", "t5", "packed_rnn"])
def test_real_models_take_sizes_that_were_not_saved(name, path):
    model, calls = MODELS[name]()

    def call(*growth):
        args, kwargs = calls[-1]
        grown = functools.partial(resized, rows=growth[0], length=growth[1], sides=True)
        return [*map(grown, args)], {key: grown(value) for key, value in kwargs.items()}

    compiled = inferenceModel(model.eval(), Options(dynamic=True))
    for args, kwargs in (call(0, 0), call(1, 1)):
        compiled(*args, **kwargs)
    compiled.save(path)
    args, kwargs = call(1, 1) if name in MANY_PATHS else call(2, 3)
    assert_matches_eager(structio.load(path), model, *args, tolerance=2e-3, **kwargs)


@pytest.mark.parametrize("seed", seeded_slice(range(60), 6))
def test_random_programs_survive_at_every_size(seed, path):
    program = random_program(seed)
    compiled = inferenceModel(program.function, Options(dynamic=True))
    calls = [program.inputs(sizes) for sizes in random_sizes(seed, 3)]
    for inputs in calls:
        compiled(*inputs)
    compiled.save(path)
    loaded = structio.load(path)
    for inputs in calls:
        assert_agrees(program, loaded, inputs)


def test_a_size_that_no_path_takes_is_refused(path):
    with pytest.warns(RuntimeWarning, match="will refuse some sizes"):
        loaded = structio.load(saved(lambda x: sum(x), path, randn(3), dynamic=True))
    assert_same(loaded(torch.ones(3)), torch.tensor(3.0))
    with pytest.raises(TraceError, match=r"size or number that is fixed at .*test_dynamic.py"):
        loaded(randn(7))


def test_declared_sizes_are_held_to_their_bounds(path):
    rows = Dim("rows", min=2, max=6)
    dynamic, model = {"x": {0: rows}, "y": {0: 2 * rows}}, lambda x, y: torch.cat([x, y]).t()
    compiled = inferenceModel(model, Options(dynamic=dynamic))
    compiled.compileAndExport(path, randn(3, 2), randn(2, 6).t())
    for loaded in (structio.load(path), structio.load(path, Options(dynamic=dynamic))):
        assert_matches_eager(loaded, model, randn(5, 2), randn(2, 10).t())
        for x, y in ((randn(7, 2), randn(14, 2)), (randn(3, 2), randn(8, 2))):
            with pytest.raises(SignatureError) as original:
                compiled(x, y)
            with pytest.raises(SignatureError, match=re.escape(str(original.value))):
                loaded(x, y)
        with pytest.raises(SignatureError):
            loaded(randn(3, 3), randn(6, 3))
    with pytest.raises(structio.Error, match="compiled with dynamic="):
        structio.load(path, Options(dynamic=True))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_sizes_from_values_under_default_options(executor, path):
    def model(x):
        chosen = x[x > 0]
        return chosen * x.sum().item(), x.relu().nonzero(), chosen.shape[0]

    compiled = inferenceModel(model)
    for count in (2, 3):
        compiled(torch.arange(6.0) - count)
    compiled.save(path)
    loaded = structio.load(path, Options(executor=executor))
    for count in (0, 1, 2, 4, 9):
        assert_matches_eager(loaded, model, torch.arange(6.0) - count)


def test_an_executor_that_refuses_sizes_gets_each_shape(path):
    class Picky(Host):
        def compile(self, program, context):
            if program.dynamic:
                raise structio.DeviceError("no")
            return super().compile(program, context)

    saved(model := nn.Linear(3, 2), path, randn(4, 3), dynamic=True)
    assert_matches_eager(structio.load(path, Options(executor=Picky())), model, randn(7, 3))


def test_state_is_saved_only_if_its_shape_is_fixed(path):
    def adds(m, x):
        m.kept = m.kept + x.sum(0)
        return m.kept * 2

    def replaces(m, x):
        old, m.kept = m.kept, x * 2
        return old.sum()

    model = Fn(adds, kept=torch.zeros(2))
    loaded = structio.load(saved(model, path, randn(3, 2), dynamic={"args[0]": {0: Dim("n")}}))
    for rows in (5, 2):
        assert_same(loaded(x := randn(rows, 2)), model(x))
    with pytest.raises(ArchiveError, match=r"changes .*kept"):
        saved(Fn(replaces, kept=torch.zeros(2)), path, randn(2), dynamic=True)


@pytest.mark.parametrize("precision", ["int8", "bfloat16", "float16"])
def test_precision_with_sizes_that_vary(precision, path):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    compiled = inferenceModel(model, Options(dynamic=True, precision=precision))
    compiled.compileAndExport(path, randn(2, 3, 256))
    x = randn(5, 4, 256)
    assert_same(result := structio.load(path)(x), compiled(x), 1e-2)
    assert_same(result, model(x), 0.05)
    assert (path.stat().st_size < 200_000) == (precision == "int8")


def test_calibrated_int8_runs_at_any_size_but_is_not_saved(path):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    compiled = inferenceModel(model, Options(dynamic=True, precision=Int8([randn(200, 8)])))
    for rows in (3, 5):
        assert_same(compiled(x := randn(rows, 8).clamp(-2, 2)), model(x), 0.1)
    with pytest.raises(ArchiveError, match=r'Int8\(samples\).*precision="int8"'):
        compiled.save(path)


def test_batching_with_sizes_that_vary(path):
    model = nn.Linear(3, 2)
    saved(model, path, randn(8, 3), dynamic=True, device_iterations=2, replication_factor=2)
    loaded = structio.load(path)
    for rows in (4, 12, 20):
        assert_matches_eager(loaded, model, randn(rows, 3))


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 2)
        self.blocks = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 4)])

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, z, scale=2):
        return self.blocks[1](self.blocks[0](z)) * scale

    def both(self, z):
        return [getattr(self.blocks, name)(z) for name in "01"]

    def unused(self, x):
        return x


def test_parts_are_saved_with_one_copy_of_the_weights(path):
    model, x, z = Codec(), randn(3, 4), randn(3, 2)
    compiled = inferenceModel(model, Options(methods=["decode", "encoder", "blocks.1", "unused"]))
    compiled(x), compiled.decode(z), compiled.encoder(x), getattr(compiled.blocks, "1")(z)
    compiled.save(path)
    assert len(manifest_of(path.read_bytes())["tensors"]) == len(model.state_dict())
    structio.load(path).save(path)
    loaded, model = structio.load(path), Codec()
    loaded.load_state_dict(model.state_dict())
    loaded.destroy()
    assert_same(
        [loaded(x), loaded.decode(z), loaded.encoder(x), loaded.blocks[1](z)],
        [model(x), model.decode(z), model.encoder(x), model.blocks[1](z)],
    )
    with pytest.raises(SignatureError):
        loaded.decode(z, 3)
    with pytest.raises(AttributeError, match=r"no 'unused'.*decode"):
        loaded.unused(x)
    with pytest.raises(structio.Error, match=r"no 'blocks'. It has: blocks.1, decode"):
        loaded.blocks(z)


def test_parts_that_were_compiled_automatically_are_saved_alone(path):
    model = Codec()
    compiled = inferenceModel(model, Options(dynamic=True))
    compiled.both(randn(3, 2))
    model.blocks[0] = nn.Linear(2, 2)
    compiled.save(path)
    loaded = structio.load(path)
    assert_matches_eager(loaded.blocks[1], model.blocks[1], randn(7, 2))
    with pytest.raises(IndexError):
        loaded.blocks[0]
    with pytest.raises(TraceError, match="cannot be traced"):
        loaded(randn(3, 4))


def test_parts_share_the_state_that_they_change(path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(2)

        def forward(self, x):
            return x * self.total

        def add(self, x):
            self.total = self.total + x

    compiled, ones = inferenceModel(Counter(), Options(methods=["add"])), torch.ones(2)
    compiled.add(ones), compiled(ones)
    compiled.save(path)
    loaded = structio.load(path)
    for count in (1, 2, 3):
        assert_same(loaded(ones), ones * count)
        loaded.add(ones)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(dynamic=False),
        lambda m: m["variants"][0]["leaves"][1].append(["aten.neg.default", []]),
        lambda m: m["variants"][0]["leaves"][1].append(["aten.unsqueeze.default", [0]]),
        lambda m: m["variants"][0]["layouts"][0][0].extend([7, 0]),
        lambda m: m["variants"][0]["program"]["placeholders"][2][1].update(shape=[2, 5, 3]),
        lambda m: m["parts"].update({"a..b": m.copy() | {"parts": {}}}),
    ],
)
def test_new_fields_are_checked(edit, path):
    saved(Fn(mixed, layer=nn.Linear(4, 3)), path, randn(2, 5, 4), 2, 0.5, dynamic=True)
    rewrite_manifest(path, edit)
    with pytest.raises(ArchiveError, match="not a valid archive"):
        structio.load(path)


def test_a_file_of_version_2_still_runs():
    loaded, x = structio.load(VERSION_2), torch.arange(6.0).view(3, 2)
    y = x * torch.tensor([2.0, 3.0])
    assert_same(loaded(x, 2), (y, y[:2], 5))
    assert_same(loaded.scale(x[:1]), y[:1])
