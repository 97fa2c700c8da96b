"""Archives and exported files hold the paths that other sizes and masks lead to."""

import contextlib
import copy
import gc
import math
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones, randn, tensor
from torch.export import Dim

import structio
from structio import ArchiveError
from structio.paths import traced
from structio.signature.template import CallTemplate
from tests.exporting.runners import open_file
from tests.helpers import Fn, assert_same

pytestmark = pytest.mark.filterwarnings("error:The file will refuse")


@pytest.fixture(params=[".structio", ".pt2", ".onnx"])
def written(request, tmp_path):
    """Write a file after one call, and return a function that runs it."""
    path = tmp_path / f"model{request.param}"

    def write(model, *args, dynamic=True, **options):
        compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic, **options))
        if request.param == ".structio":
            compiled.compileAndExport(path, *args)
            assert compiled.cache_info().variants == 1
            return structio.load(path)
        exported = structio.export(compiled, *args)
        exported.save(path)
        run = open_file(path)
        return lambda *call: exported.rebuild_outputs(run(exported.flatten_inputs(*call)))

    write.path = path
    return write


def assert_serves(run, model, calls):
    for call in calls:
        with torch.no_grad():
            assert_same(run(*copy.deepcopy(call)), model(*copy.deepcopy(call)))


SIZES = {
    "one": lambda x: x * (2 if len(x) > 1 else 3),
    "the example": lambda x: x + 1 if len(x) == 4 else x.cos(),
    "odd": lambda x: F.pad(x, (0, 0, 0, 1)).view(-1, 6) if len(x) % 2 else x.view(-1, 6),
    "threshold": lambda x: x[-100:] * 2 if len(x) > 100 else x,
    "three ways": lambda x: x.sum() if len(x) > 9 else x.mean() if len(x) > 2 else x.max(),
    "product": lambda x: x.sin() if x.numel() > 250 else x.cos(),
    "computed size": lambda x: -x if len(F.max_pool1d(x.t(), 2, ceil_mode=True).t()) > 8 else x,
    "negative start": lambda x: x[len(x) - 3 :] * 2,
    "returned number": lambda x: (x * 2, len(x) if len(x) != 1 else 1),
}


@pytest.mark.parametrize("model", SIZES.values(), ids=SIZES)
def test_a_file_takes_every_size(written, model):
    run = written(model, randn(4, 3), dynamic={"x": {0: Dim("n", min=1, max=300)}})
    assert_serves(run, model, [(randn(n, 3),) for n in (1, 2, 3, 4, 5, 10, 17, 84, 100, 101, 300)])


def test_the_rank_of_a_result_may_depend_on_the_path(written):
    def model(x):
        return (x * 2).squeeze()

    shapes = (1, 3), (4, 1), (1, 1), (5, 2)
    assert_serves(written(model, randn(2, 3)), model, [(randn(shape),) for shape in shapes])


def test_sizes_that_are_equal_in_the_example_may_differ(written):
    def model(a, b):
        return a + (b if a.shape == b.shape else F.interpolate(b, a.shape[2:]))

    dynamic = {"a": {2: Dim("m", min=1)}, "b": {2: Dim("n", min=1)}}
    run = written(model, randn(1, 2, 4), randn(1, 2, 4), dynamic=dynamic)
    assert_serves(run, model, [(randn(1, 2, m), randn(1, 2, n)) for m, n in ((6, 3), (2, 2))])


MASKS = {
    "short cut": lambda x, m: (x if m.all() else x.masked_fill(m == 0, -math.inf)).softmax(-1),
    "other values": lambda x, m: x * 2 if m.all() else x * m,
    "equal on the example": lambda x, m: x.clamp(max=50) if m.all() else x * m,
    "reads the values": lambda x, m: x * (m.bool() if m.all() else m.bool() & (x != 7)),
    "last element": lambda x, m: x * m if m[-1] == 0 else x,
    "any": lambda x, m: x - m if m.any() else -x,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("model", MASKS.values(), ids=MASKS)
def test_a_file_takes_every_mask(written, model, dynamic):
    run = written(model, tensor([0.5, 1.5, 2.5]), tensor([1, 1, dynamic]), dynamic=dynamic)
    masks = [1, 1, 1], [0, 1, 1], [1, 0, 0]
    assert_serves(run, model, [(tensor([7.0, 99, -1]), tensor(mask)) for mask in masks])


def test_both_sides_of_a_branch_share_the_weights(written):
    def body(self, x):
        return self.layer(x).relu() if len(x) > 2 else self.layer(x * 2)

    model = Fn(body, layer=nn.Linear(256, 256))
    assert_serves(written(model, randn(4, 256)), model, [(randn(1, 256),), (randn(5, 256),)])
    assert written.path.stat().st_size < 1.4 * model.layer.weight.nbytes
    run = written(model, randn(4, 256), precision="int8")
    assert written.path.stat().st_size < 0.7 * model.layer.weight.nbytes
    for x in (randn(1, 256), randn(5, 256)):
        assert (run(x) - model(x)).abs().max() < 0.1


@pytest.mark.parametrize("covered", [False, True])
def test_a_mask_that_no_sample_of_int8_covers_is_left_out(written, covered):
    model = Fn(lambda self, x, m: self.layer(x if m.all() else x * m), layer=nn.Linear(3, 3))
    x = torch.linspace(-2, 2, 12).view(4, 3)
    calls = [(x, ones(4, 3)), (x, torch.eye(4, 3))][: 1 + covered]
    warns = pytest.warns(RuntimeWarning, match="refuse some masks.*no sample reaches")
    with contextlib.nullcontext() if covered else warns:
        run = written(model, *calls[0], dynamic=False, precision=structio.Int8(calls))
    for call in calls:
        assert (run(*call) - model(*call)).abs().max() < 0.1


def _refresh(self, x):
    if len(x) > len(self.table):
        self.table = torch.arange(len(x))
    return x + self.table[: len(x)]


GAPS = {
    "fixes it": lambda: lambda x: sum(x),
    "too many paths": lambda: lambda x: torch.cat([part * 2 for part in x.split(2)]),
    "cannot hold": lambda: Fn(_refresh, table=torch.arange(20)),
    "too large to try": lambda: lambda x: x * 2 if len(x) > 50_000 else x,
}


@pytest.mark.parametrize(("text", "build"), GAPS.items(), ids=GAPS)
def test_a_declared_size_that_no_file_could_take_is_refused(written, text, build):
    path = "args[0]" if text == "cannot hold" else "x"
    with pytest.raises(
        ArchiveError, match=rf"declared to vary, but \S*test_search.py:\d+ .*{text}"
    ):
        written(build(), randn(4), dynamic={path: [Dim("n")]})
    assert not written.path.exists()


@pytest.mark.parametrize(("text", "build"), GAPS.items(), ids=GAPS)
def test_without_a_declaration_the_file_is_written_with_a_warning(written, text, build):
    with pytest.warns(RuntimeWarning, match=rf"refuse some sizes in dimension 0 of .*{text}"):
        run = written(build(), randn(4))
    assert_serves(run, build(), [(randn(4),)])


def test_a_size_is_not_tried_if_its_square_is_too_large(written):
    def model(x):
        if len(x) > 8192:
            raise AssertionError("This call would need 16 GiB.")
        return (x[:, None] * x).sum(1)

    with pytest.raises(ArchiveError, match="at size 8193, which is too large to try"):
        written(model, randn(4, 64), dynamic={"x": {0: Dim("n")}})


def _removes_a_key(x, notes):
    del notes["short" if len(x) > 2 else "long"]
    return x * 2, notes


@pytest.mark.parametrize("model", [_removes_a_key, lambda x, notes: (-x, 2**70 * (len(x) > 2))])
def test_one_export_holds_no_paths_whose_results_it_cannot_tell_apart(model):
    compiled = structio.inferenceModel(model, structio.Options(dynamic={"x": [Dim("n", min=1)]}))
    with pytest.raises(ArchiveError, match="returns or changes something of another kind"):
        structio.export(compiled, randn(4), {"short": "a", "long": "b"})


def test_export_names_a_tensor_that_only_one_path_returns_twice():
    def model(x):
        y = x * 2
        return y, y if len(x) > 2 else -y

    compiled = structio.inferenceModel(model, structio.Options(dynamic={"x": [Dim("n", min=1)]}))
    with pytest.raises(ArchiveError, match=r"output\[0\] and output\[1\] are the same object"):
        structio.export(compiled, randn(4))


def test_export_refuses_an_argument_that_the_model_knows():
    known = randn(4)
    compiled = structio.inferenceModel(lambda x: x * 2 if x is known else x + known)
    with pytest.raises(ArchiveError, match=r"x is a tensor that it knows.*clone"):
        structio.export(compiled, known)
    exported, x = structio.export(compiled, known.clone()), randn(4)
    assert_same(exported.program.module()(x)[0], x + known)


def test_sizes_that_the_model_refuses_are_no_gap(written):
    def model(x):
        assert len(x) <= 5000 and x.shape[1] == 3
        return x * 2

    run = written(model, randn(4, 3), dynamic={"x": [Dim("n"), Dim("m")]})
    assert_serves(run, model, [(randn(5000, 3),)])


def test_a_recurrent_layer_is_given_no_input_of_another_width(tmp_path):
    layer = nn.LSTM(4, 3)

    def model(x):
        return layer(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0].data

    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    exported = structio.export(compiled, randn(3, 2, 4))
    assert {x.shape[2] for x, *_ in exported._paths.trials()} == {4}
    exported.save(tmp_path / "m.pt2")
    assert_serves(lambda x: open_file(tmp_path / "m.pt2")([x])[0], model, [(randn(5, 2, 4),)])


def test_a_search_leaves_the_model_and_the_generator_alone(written):
    def body(self, x):
        self.total += x.sum()
        return x * self.total if len(x) > 1 else x

    model, state = Fn(body, total=torch.zeros(())), torch.get_rng_state()
    written(model, ones(3) * 2)
    assert model.total == 0
    assert torch.equal(state, torch.get_rng_state())


def test_a_path_that_reseeds_leaves_the_generator_alone(written):
    def model(x):
        if len(x) == 1:
            torch.manual_seed(3)
        return x * 2

    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="reseeds"):
        written(model, ones(3))
    assert torch.equal(state, torch.get_rng_state())


def test_a_path_that_exits_does_not_end_the_process(written):
    def model(x):
        if len(x) == 1:
            sys.exit("too short")
        return x * 2

    assert_serves(written(model, ones(3)), model, [(randn(5),)])


def test_paths_that_calls_have_taken_are_saved_once(tmp_path):
    model = SIZES["three ways"]
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    compiled(randn(4, 3))
    with torch.inference_mode():
        compiled(randn(3, 12).t())
    compiled.save(tmp_path)
    loaded = structio.load(tmp_path)
    assert loaded.cache_info().variants == 3
    assert_serves(loaded, model, [(randn(n, 3),) for n in (1, 5, 20)])


def test_a_model_that_reads_strides_gets_its_paths_in_each_layout(tmp_path):
    def model(x):
        return x * (2 if len(x) > 2 else 3) + x.is_contiguous()

    def calls(rows):
        x = randn(rows, 3, 2, 2)
        return [(x,), (x.contiguous(memory_format=torch.channels_last),)]

    compiled = structio.inferenceModel(model, structio.Options(dynamic={"x": {0: Dim("n", min=2)}}))
    assert_serves(compiled, model, calls(4))
    compiled.save(tmp_path)
    assert_serves(structio.load(tmp_path), model, calls(2) + calls(5))


def test_a_wrapper_keeps_only_the_start_of_a_call(tmp_path):
    compiled = structio.inferenceModel(MASKS["short cut"], structio.Options(dynamic=True))
    x, mask = randn(300, 300), ones(300, 300)
    compiled(x, mask)
    memory = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert memory() is None
    with warnings.catch_warnings(record=True) as caught:
        compiled.save(tmp_path / "m.structio")
    assert not caught
    call = randn(2, 2), torch.eye(2)
    assert_serves(structio.load(tmp_path / "m.structio"), compiled.model, [call])


def test_a_search_stops_early_only_for_sizes_without_a_name(written, monkeypatch):
    def model(x):
        return x * (2 if len(x) > 2 else 3) * (5 if x.shape[1] > 8 else 7)

    monkeypatch.setattr("structio.paths.search.MAX_CALLS", 1)
    calls = [(randn(rows, columns),) for rows in (4, 2) for columns in (3, 9)]
    sizes = {"x": [Dim("rows", min=1), Dim("columns", min=1)]}
    assert_serves(written(model, randn(4, 3), dynamic=sizes), model, calls)
    with pytest.warns(RuntimeWarning, match="may refuse some sizes: .* too many sizes and paths"):
        assert_serves(written(model, randn(4, 3)), model, calls[:1])


class Batch:
    """Its constructor tests its arguments, and derives a field that a parser has to renew."""

    def __init__(self, x, y, mask):
        assert x.shape[0] == y.shape[0] and mask.any()
        self.x, self.y, self.mask, self.total = x, y, mask, x + y


class BatchParser(structio.ICustomArgParser):
    def yieldTensors(self, batch):
        yield from (batch.x, batch.y, batch.mask)

    def reconstruct(self, batch, tensors):
        return type(batch)(*tensors)


@pytest.fixture
def parser():
    structio.registerCustomArgParser(Batch, BatchParser())
    yield
    structio.registerCustomArgParser(Batch, None)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.usefixtures("parser")
def test_paths_are_found_through_a_custom_parser(written, named):
    def model(batch):
        total = batch.total if batch.mask.all() else batch.total * batch.mask
        return total.sum() if len(total) > 2 else total.max()

    sizes = {"batch": [Dim("n", min=1, max=64)]} if named else True
    run = written(model, Batch(randn(4), randn(4), ones(4)), dynamic=sizes)
    masks = ones(1), ones(2), ones(9), tensor([0.0, 1]), tensor([1.0, 1, 0, 0, 1])
    assert_serves(run, model, [(Batch(*map(randn, [len(mask)] * 2), mask),) for mask in masks])


class CopyingBatch(Batch):
    def __init__(self, x, y, mask):
        super().__init__(x, y.clone(), mask)


@pytest.mark.usefixtures("parser")
def test_export_names_arguments_that_only_one_path_shares():
    def model(batch):
        return batch.x + batch.y if len(batch.x) > 2 else batch.x - batch.y

    batch = CopyingBatch(randn(4), randn(4), ones(4))
    batch.y = batch.x
    compiled = structio.inferenceModel(model, structio.Options(dynamic={"batch": [Dim("n")]}))
    with pytest.raises(ArchiveError, match=r"arguments, batch\.x and batch\.y are the same object"):
        structio.export(compiled, batch)


class SortedBatch(Batch):
    def __init__(self, x, y, mask):
        assert (x.diff() > 0).all()
        super().__init__(x, y, mask)


class BatchOfRows(Batch):
    def __init__(self, x, y, mask):
        self.rows = [x[row] + 1 for row in range(x.shape[0])]
        super().__init__(x, y, mask)


@pytest.mark.parametrize("cls", [SortedBatch, BatchOfRows])
@pytest.mark.usefixtures("parser")
def test_a_file_is_written_though_a_parser_builds_no_like_call(written, cls):
    def model(batch, scale):
        return batch.total * scale.sum() if len(scale) > 2 else batch.total

    def call():
        return cls(torch.rand(12).cumsum(0), randn(12), ones(12)), randn(3)

    assert_serves(written(model, *call()), model, [call()])


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(3, 3), Fn(lambda m, x: SIZES["threshold"](x))

    def encode(self, x, mask):
        return SIZES["one"](self.layer(x if mask.all() else x * mask[:, None]))

    def answer(self, x, mask):
        return self.head(self.encode(x, mask))


def test_each_compiled_method_and_submodule_gets_its_paths(tmp_path):
    model = Coder()
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True, methods=["encode"]))
    compiled.answer(randn(4, 3), ones(4))
    compiled.save(tmp_path)
    loaded = structio.load(tmp_path)
    calls = [(randn(n, 3), mask) for n in (1, 5, 120) for mask in (ones(n), torch.eye(n)[0] - 1)]
    calls = [(x, mask.abs()) for x, mask in calls]
    assert_serves(loaded.encode, model.encode, calls)
    assert_serves(loaded.head, model.head, [call[:1] for call in calls])


def test_a_decorated_method_gets_its_paths(written):
    class Decorated(Coder):
        encode = structio.inferenceModel(Coder.encode, structio.Options(dynamic=True))

    model = Decorated()
    run = written(model.encode, randn(4, 3), ones(4))
    calls = [(randn(n, 3), mask) for n in (1, 5) for mask in (ones(n), 1 - torch.eye(n)[0])]
    assert_serves(run, lambda *call: Coder.encode(model, *call), calls)


def test_each_part_of_a_split_model_gets_its_paths(tmp_path):
    def body(m, x):
        return m.expert(x) * float(str(x.sum().item()))

    expert = Fn(lambda m, x: SIZES["three ways"](m.layer(x)), layer=nn.Linear(3, 3))
    model = Fn(body, expert=expert)
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    assert_serves(compiled, model, [(randn(4, 3),) for _ in range(8)])
    assert "submodules compiled" in compiled.explain(randn(4, 3))
    compiled.save(tmp_path)
    assert_serves(structio.load(tmp_path).expert, expert, [(randn(n, 3),) for n in (1, 5, 20)])


def test_no_large_tensor_is_filled_for_a_call_that_a_known_path_takes(monkeypatch):
    def model(x):
        pooled = F.avg_pool1d(x, 2)
        return pooled * (2 if pooled.shape[2] > 3 else 3)

    filled, resized = [], CallTemplate.resized
    monkeypatch.setattr(CallTemplate, "resized", lambda *a: filled.append(a[2]) or resized(*a))
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))
    assert len(structio.export(compiled, randn(2, 3, 10))._paths.search.paths) == 2
    assert max(map(max, filled)) <= 20


def test_the_shape_of_a_repeated_large_layer_is_not_worked_out_again(monkeypatch):
    def model(x):
        for _ in range(4):
            x = F.avg_pool2d(x, 1)
        return x * (2 if x.shape[3] > 300 else 3)

    shapes, call_target = [], traced.call_target

    def noting(node, args, kwargs):
        if "avg_pool2d" in str(node.target) and args[0].is_meta:
            shapes.append((node.graph, args[0].shape))
        return call_target(node, args, kwargs)

    monkeypatch.setattr(traced, "call_target", noting)
    options = structio.Options(dynamic={"x": {3: Dim("width", max=400)}})
    exported = structio.export(structio.inferenceModel(model, options), randn(1, 1, 200, 100))
    assert len(exported._paths.search.paths) == 2
    # The first layer's operand may have other strides than those of the rest.
    assert 0 < max(map(shapes.count, shapes)) <= 2
