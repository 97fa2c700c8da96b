"""Change each field of a manifest in turn, under a valid checksum."""

import collections
import copy
import dataclasses
import functools
import operator
import random

import pytest
import torch
from torch import nn

import structio
from structio import Bucket, Options
from tests.archive.manifests import manifest_of, rewrite_manifest, with_manifest
from tests.helpers import Fn, assert_same

Pair = collections.namedtuple("Pair", "low high")
GONE, TWICE = object(), object()


@dataclasses.dataclass
class Batch:
    data: torch.Tensor
    scale: float


def structures():
    def body(m, batch, log, bias=torch.ones(2)):  # noqa: B008
        y = m.layer(batch.data) * batch.scale + bias
        if y.sum() < 1000:
            m.last = m.last + y[0]
        log["seen"] = log.pop("old").add_(1)
        return Pair(y, y[1]), {"top": y.max(0).values, "again": y}, batch

    def arguments():
        return Batch(torch.arange(6.0).view(2, 3), 0.5), {"old": torch.ones(2)}

    return Fn(body, layer=nn.Linear(3, 2), last=torch.zeros(2)), Options(), arguments


def buckets():
    options = Options(buckets=[Bucket({"input": 0}, [4])], device_iterations=2, random_seed=1)
    return nn.Linear(5, 3), options, lambda: (torch.arange(15.0).view(3, 5),)


def varying():
    def body(m, x, n, scale):
        y = m.layer(x).flatten() * scale
        return y.nonzero(), y[1:n], y, x.shape[0] + n, x.t()

    return (
        Fn(body, layer=nn.Linear(3, 2)),
        Options(dynamic=True),
        lambda: (torch.ones(4, 3), 3, 0.5),
    )


def declared():
    options = Options(dynamic={"input": {0: torch.export.Dim("rows", max=9)}})
    return nn.Linear(3, 2), options, lambda: (torch.arange(15.0).view(3, 5).t(),)


def fields(value, path=()):
    if path:
        yield path, value
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from fields(value[key], (*path, key))


def replacements(value):
    found = [
        GONE,
        TWICE,
        None,
        True,
        -1,
        0,
        1,
        2,
        99,
        2**70,
        0.5,
        "",
        "x",
        [],
        [[]],
        {},
        {"node": 0},
    ]
    if type(value) is int:
        found += [value - 1, value + 1] * 4
    if value == "float32":
        found += ["int32", "float64"] * 4
    return [other for other in found if type(other) is not type(value) or other != value]


def mutated(manifest, path, value):
    manifest = copy.deepcopy(manifest)
    parent, key = functools.reduce(operator.getitem, path[:-1], manifest), path[-1]
    if value is TWICE and isinstance(parent, list):
        parent.insert(key, parent[key])
    elif value in (GONE, TWICE):
        del parent[key]
    else:
        parent[key] = value
    return manifest


def only_describes(path):
    """Whether a field restates what others imply. The rest can make another, valid model."""
    return bool({"shape", "dtype", "device", "weight_count", "blocks", "layouts"} & {*path})


@pytest.mark.parametrize("case", [structures, buckets, varying, declared])
@pytest.mark.parametrize("tries", [1, pytest.param(99, marks=pytest.mark.slow)])
def test_no_field_gives_a_raw_error_or_misleads_an_executor(case, tries, tmp_path):
    torch.manual_seed(0)
    model, options, arguments = case()
    path, choose = tmp_path / "model.structio", random.Random(0)
    structio.inferenceModel(model, options).compileAndExport(path, *arguments())
    expected, whole = model(*arguments()), path.read_bytes()
    manifest, faults, outcomes = manifest_of(whole), [], collections.Counter()
    for field, old in fields(manifest):
        others = replacements(old)
        for new in choose.sample(others, min(tries, len(others))):
            path.write_bytes(with_manifest(whole, mutated(manifest, field, new)))
            allowed = structio.ArchiveError
            try:
                loaded = structio.load(path)
                # It may now be compiled for other arguments, or for another path.
                allowed = structio.ArchiveError, structio.SignatureError, structio.TraceError
                results = [loaded(*arguments()) for _ in range(2)]
                if only_describes(field):
                    assert_same(results, [expected] * 2)
                outcomes["ran"] += 1
            except allowed:
                outcomes["refused"] += 1
            except Exception as error:
                faults.append(f"{field}: {old!r:.30} to {new!r:.30}: {error!r:.150}")
    assert not faults, "\n".join(faults)
    assert outcomes["refused"] > 4 * outcomes["ran"] > 0


@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
@pytest.mark.parametrize("rows", [2, 100_000])
def test_a_false_shape_in_mid_program_is_named_by_every_call(executor, rows, tmp_path):
    path, x = tmp_path / "model.structio", torch.ones(rows, 3)
    structio.inferenceModel(lambda x: x.t().sin().sum(0)).compileAndExport(path, x)
    rewrite_manifest(path, lambda m: operations_of(m)[1][3]["shape"].reverse())
    loaded = structio.load(path, Options(executor))
    for use in (loaded, loaded.compile, loaded):
        with pytest.raises(structio.ArchiveError, match=r"consistency.py:\d+ does not give what"):
            use(x)


def operations_of(manifest):
    return manifest["variants"][0]["program"]["operations"]


def test_a_first_call_that_the_model_would_refuse_does_not_blame_the_file(tmp_path):
    def model(x, index):
        return x[index] * 2 if x.sum() > 0 else x

    x, index = torch.ones(3) * 2, torch.tensor([2])
    structio.inferenceModel(model).compileAndExport(tmp_path, x, index)
    loaded = structio.load(tmp_path)
    with pytest.raises(structio.TraceError, match="IndexError"):
        loaded(x, index + 1)
    loaded.compile(-x, index)
    with pytest.raises(structio.TraceError, match="a value or shape that the model reads differs"):
        loaded(-x, index)
    assert_same(loaded(x, index), model(x, index))


@pytest.mark.parametrize(
    "model",
    [
        torch.linalg.inv,
        torch.linalg.cholesky,
        lambda x: nn.functional.cross_entropy(x, x[0].long() - 1),
        lambda x: nn.utils.rnn.pack_padded_sequence(x, x[0].long()).data,
    ],
)
def test_values_that_an_operation_refuses_do_not_blame_the_file(model, tmp_path):
    x = torch.tensor([[2.0, 1], [1, 2]])
    structio.inferenceModel(model, Options(dynamic=True)).compileAndExport(tmp_path, x)
    loaded = structio.load(tmp_path)
    with pytest.raises(structio.TraceError, match="its run failed"):
        loaded(x * 0)
    assert_same(loaded(x), model(x))


def test_the_first_call_draws_and_writes_once(tmp_path):
    def model(x):
        return x.add_(torch.rand(3)) * 2

    structio.inferenceModel(model).compileAndExport(tmp_path, torch.ones(3))
    outcomes = []
    for function in (model, structio.load(tmp_path)):
        torch.manual_seed(0)
        outcomes.append([function(x := torch.ones(3)), x, torch.rand(1)])
    assert_same(*outcomes)


def test_an_executor_is_held_to_the_stored_program(tmp_path):
    class Negating:
        def compile(self, program, context):
            self.program = program
            return self

        def bind(self, weights):
            return lambda *inputs: [-y for y in self.program.run(list(weights), *inputs)]

    structio.inferenceModel(torch.exp).compileAndExport(tmp_path, torch.ones(3))
    with pytest.raises(structio.DeviceError, match="Negating gives another result"):
        structio.load(tmp_path, Options(Negating()))(torch.ones(3))


def test_an_executor_that_refuses_a_valid_file_is_blamed_itself(tmp_path):
    class Refusing:
        def compile(self, program, context):
            raise structio.DeviceError("no kernel")

    structio.inferenceModel(torch.exp).compileAndExport(tmp_path, torch.ones(3))
    with pytest.raises(structio.DeviceError, match="no kernel"):
        structio.load(tmp_path, Options(Refusing()))


@pytest.mark.parametrize("executor", ["simulator", "onnxruntime"])
def test_an_edit_that_an_executor_meets_before_the_first_call_blames_the_file(executor, tmp_path):
    path = tmp_path / "model.structio"
    structio.inferenceModel(lambda x: x.sin().reshape(3, 2)).compileAndExport(path, torch.ones(6))
    rewrite_manifest(path, lambda m: operations_of(m)[1][1][1].append(5))
    with pytest.raises(structio.ArchiveError, match=r"reshape.default at .* cannot run"):
        structio.load(path, Options(executor)).attachToDevice()


def test_a_number_in_place_of_a_bool_is_refused(tmp_path):
    path, x = tmp_path / "model.structio", torch.ones(2, 3)
    structio.inferenceModel(lambda x: x.amax(0, True)).compileAndExport(path, x)
    rewrite_manifest(path, lambda m: operator.setitem(operations_of(m)[0][1], 2, -1))
    with pytest.raises(structio.ArchiveError, match="takes a bool for keepdim"):
        structio.load(path)


@pytest.mark.parametrize("name", ["dtype", "layout", "memory_format"])
@pytest.mark.parametrize("value", [-1, 99, {"node": 0}])
def test_a_number_in_place_of_an_enum_is_refused(name, value, tmp_path):
    path = tmp_path / "model.structio"
    structio.inferenceModel(torch.ones_like).compileAndExport(path, torch.ones(3))
    rewrite_manifest(path, lambda m: operator.setitem(operations_of(m)[0][2], name, value))
    with pytest.raises(structio.ArchiveError, match=f"takes a {name} for {name}"):
        structio.load(path)


def test_a_returned_size_that_is_marked_as_a_constant_is_refused(tmp_path):
    def edit(manifest):
        for node in manifest["variants"][0]["result"]["nodes"]:
            if node[0] == "reference":
                node[1] = True

    path = tmp_path / "model.structio"
    compiled = structio.inferenceModel(lambda x: x.shape, Options(dynamic=True))
    compiled.compileAndExport(path, torch.ones(3))
    rewrite_manifest(path, edit)
    with pytest.raises(structio.ArchiveError, match="a constant lies outside"):
        structio.load(path)


def test_a_path_that_fails_only_in_another_bucket_blames_the_file(tmp_path):
    def edit(manifest):
        for each in manifest["paths"]:
            name, args, *_ = each["program"]["operations"][-1]
            assert name == "aten.add.Tensor"
            args[1] = {"node": 0}  # It is y, which is read first.

    path, example = tmp_path / "model.structio", (torch.ones(3), torch.ones(4))
    options = Options(buckets=[Bucket({"x": 0}, [4, 8])])
    structio.inferenceModel(lambda x, y: (y * 2, x + x), options).compileAndExport(path, *example)
    rewrite_manifest(path, edit)
    loaded = structio.load(path)
    loaded(*example)
    with pytest.raises(structio.ArchiveError, match="a path fails where its variant runs"):
        loaded(torch.ones(7), torch.ones(4))


def test_an_edited_int8_operation_blames_the_file(tmp_path):
    path, x = tmp_path / "model.structio", torch.randn(2, 3)
    options = Options(precision=structio.Int8([x]))
    structio.inferenceModel(nn.Linear(3, 2), options).compileAndExport(path, x)
    rewrite_manifest(path, lambda m: operations_of(m)[-1][1].pop())
    with pytest.raises(structio.ArchiveError, match="not a valid archive"):
        structio.load(path, Options("onnxruntime"))(x)


def test_operations_whose_shapes_depend_on_values_are_not_taken_for_damage(tmp_path):
    def model(x, n):
        chosen = x[x > 0], x.nonzero(), n.unique(), x.flatten().repeat_interleave(n[0]), x[n - 1]
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], [2, 1]).data
        put = x.index_put((x > 0,), x[0]), x.masked_scatter(x > 0, x[0])
        return put, torch.linalg.inv(x), torch.linalg.cholesky(x), 6 // n, n / n, chosen, packed

    arguments, path = (torch.tensor([[2.0, -1], [-1, 2]]), torch.tensor([2, 1])), tmp_path / "a"
    structio.inferenceModel(model).compileAndExport(path, *arguments)
    assert_same(structio.load(path)(*arguments), model(*arguments))


def test_a_program_that_computes_with_numbers_still_loads(tmp_path):
    def model(x):
        return x * x.sum().item()

    compiled = structio.inferenceModel(model)
    for _ in range(3):
        compiled(torch.randn(3))
    compiled.save(tmp_path)
    assert_same(structio.load(tmp_path)(x := torch.randn(3)), model(x))
