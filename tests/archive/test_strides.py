"""A loaded model takes any strides, unless they could change its answer."""

import contextlib

import pytest
import torch
from torch import nn, randn

import structio
from structio import Options, TraceError, inferenceModel
from tests.archive.manifests import VERSION_1, VERSION_2, rewrite_manifest
from tests.helpers import Fn, assert_matches_eager, assert_same, saved_and_loaded, with_gaps

LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "stepped": lambda x: torch.stack([x, x], -1)[..., 1],
}


def loaded_from(model, layout="contiguous", executor="host", **options):
    compiled = inferenceModel(model, Options(**options))
    compiled(LAYOUTS[layout](randn(3, 4)))
    return saved_and_loaded(compiled, executor=executor)


def assert_takes(loaded, model, layout, rows=3):
    x = randn(rows, 4)
    ours, theirs = LAYOUTS[layout](x), LAYOUTS[layout](x)
    with torch.no_grad():
        actual, expected = loaded(ours), model(theirs)
    assert_same((actual, ours), (expected, theirs))
    return actual, ours


@pytest.mark.parametrize("executor", ["host", "simulator", "onnxruntime"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("saved", ["contiguous", "transposed", "sliced"])
def test_any_strides_give_eagers_values(saved, dynamic, executor):
    model = Fn(lambda m, x: (m.layer(x).relu_(), (x * 2).flatten(), -x), layer=nn.Linear(4, 2))
    loaded = loaded_from(model, saved, executor, dynamic=dynamic)
    for rows in (3, 5, 1) if dynamic else (3, 3):
        for layout in reversed(LAYOUTS):
            result, given = assert_takes(loaded, model, layout, rows)
            assert result[2].is_contiguous() or not (-given).is_contiguous()
    row = randn(4).expand(3, 4)
    assert_same(loaded(row), model(row))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dynamic": True},
        {"precision": structio.Int8([torch.linspace(-3, 3, 96).view(2, 3, 4, 4)])},
        {"device_iterations": 2},
        {"buckets": [structio.Bucket({"input": 0}, [4])]},
    ],
)
@pytest.mark.parametrize("saved", [torch.contiguous_format, torch.channels_last])
def test_images_come_in_either_memory_format_under_any_options(saved, options):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(32, 2))
    compiled, x = inferenceModel(model, Options(**options)), randn(2, 3, 4, 4)
    expected = compiled(x.contiguous(memory_format=saved))
    loaded = saved_and_loaded(compiled)
    for given in (x.contiguous(memory_format=torch.channels_last), x, with_gaps(x)):
        assert_same(loaded(given), expected)


def test_other_strides_stay_on_a_generated_entry(monkeypatch):
    loaded = loaded_from(model := nn.Linear(4, 2))
    for _ in range(2):
        for layout in LAYOUTS:
            assert_takes(loaded, model, layout)
        monkeypatch.setattr(loaded._pipeline.engine, "bind", None)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_reaches_the_callers_tensor_which_is_returned(layout, dynamic):
    def model(x):
        x[0] += 1
        return x.mul_(2)

    result, given = assert_takes(loaded_from(model, dynamic=dynamic), model, layout)
    assert result.data_ptr() == given.data_ptr() and result.stride() == given.stride()


def test_a_write_that_another_argument_would_see_is_refused():
    compiled = inferenceModel(lambda x, y: x.add_(1) + y)
    compiled(randn(3, 3), randn(3, 3))
    with pytest.raises(TraceError, match="the overlap of"):
        saved_and_loaded(compiled)(x := randn(3, 3), x.t())


def tries_a_view(x):
    with contextlib.suppress(RuntimeError):
        return x.view(-1)[:2] * 2
    return x[0, :2] * 3


def writes_what_may_be_a_copy(x):
    y = x + 1
    y.reshape(-1).zero_()
    return y


def has_a_helper_try_a_view(x):
    try:
        return (lambda: x.view(-1)[:2] * 2)()
    except RuntimeError:
        return x[0, :2] * 3


TELLING = [
    lambda x: x * x.stride(0),
    lambda x: x * (x + 1).is_contiguous(),
    lambda x: x * (x.contiguous() is x),
    lambda x: x.as_strided((2, 2), (1, 2)) + 1,
    lambda x: x.contiguous().add_(1) * 2,
    lambda x: x.float(memory_format=torch.contiguous_format).add_(1) * 2,
    lambda x: x.flatten(),
    lambda x: x.contiguous(),
    lambda x: nn.functional.dropout(x),
    lambda x: x * ((lambda: x.contiguous())() is x),
    lambda x: x * torch.ops.aten.is_contiguous(x),
    lambda x: x * torch.ops.aten.sym_stride.int(x, 0),
    lambda x: torch.ops.aten._reshape_alias(x, (12,), (1,)) + 1,
    tries_a_view,
    has_a_helper_try_a_view,
    writes_what_may_be_a_copy,
]


@pytest.mark.filterwarnings("ignore:The file will refuse")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("model", TELLING)
def test_a_model_that_could_tell_is_refused(model, dynamic):
    # A single row is contiguous, so the path for that size may serve any contiguous call.
    other = "sliced" if dynamic else "contiguous"
    for saved, given in (("contiguous", "transposed"), ("transposed", other)):
        with pytest.raises(TraceError, match="the strides of x differ"):
            assert_takes(loaded_from(model, saved, dynamic=dynamic), model, given)


def test_a_caller_that_compares_other_objects_cannot_tell():
    def model(x):
        return (lambda: (x + 1).contiguous() * 2)() + (x is model)

    assert_takes(loaded_from(model), model, "transposed")


def sets_and_deletes(y):
    z = y.contiguous()
    z.scale = 2
    scale = getattr(y, "scale", 3)
    del z.scale
    return scale


#: Each gives a number by which `y.contiguous()` is `y` or another object.
SAME_OBJECT = {
    "set on it": lambda y: setattr(y.contiguous(), "scale", 2) or getattr(y, "scale", 3),
    "read from it": lambda y: setattr(y, "_scale", 2) or getattr(y.contiguous(), "_scale", 3),
    "deleted": sets_and_deletes,
    "a key": lambda y: {y: 2}.get(y.contiguous(), 3),
    "a caller's is": lambda y: 2 + ((lambda: y.contiguous())() is y),
    "shape": lambda y: y.contiguous().unsqueeze_(0).dim() + y.dim(),
    "data": lambda y: setattr(y.contiguous(), "data", y * 2) or 1,
    "requires_grad": lambda y: y.contiguous().requires_grad_().dim() + y.requires_grad,
}


@pytest.mark.parametrize("tell", SAME_OBJECT.values(), ids=SAME_OBJECT)
def test_a_model_that_tells_one_object_from_two_is_refused(tell):
    def model(x):
        return tell(y := x + 1) * y

    for saved, given in (("contiguous", "transposed"), ("transposed", "contiguous")):
        with pytest.raises(TraceError, match="the strides of x differ"):
            assert_takes(loaded_from(model, saved), model, given)


@pytest.mark.parametrize("lengths", [(1, 3, 1), (3, 1, 4)])
@pytest.mark.parametrize("tell", SAME_OBJECT.values(), ids=SAME_OBJECT)
def test_a_wrapper_follows_whether_a_size_makes_them_one_object(tell, lengths):
    def model(x):
        return tell(y := (x + 1).t()) * y

    compiled = inferenceModel(model, Options(dynamic=True))
    for length in lengths:
        assert_matches_eager(compiled, model, randn(length, 4))


def test_a_view_of_an_argument_is_right_or_refused():
    def model(x):
        return x[1:, 2]

    result, given = assert_takes(loaded_from(model, dynamic=True), model, "transposed")
    assert result.data_ptr() == given[1:, 2].data_ptr()
    with pytest.raises(TraceError, match="the strides of x differ"):
        assert_takes(loaded_from(model), model, "transposed")


def test_a_file_that_is_too_old_to_tell_takes_other_calls_on_the_users_word(tmp_path):
    @torch.no_grad()
    def model(x, y, scale=2, **named):
        return (x - y) * scale + named["a"] - named["b"]

    def forget(manifest):
        for variant in manifest["variants"]:
            del variant["leeway"], variant["any_strides"]

    x, y, path = randn(3, 3), randn(3, 3), tmp_path / "old.structio"
    inferenceModel(model, Options(dynamic=True)).compileAndExport(path, x, y, a=1, b=2)
    rewrite_manifest(path, forget)
    strict, trusting = structio.load(path), structio.load(path, Options(assume_constant=True))
    for args, kwargs in (((x.t(), y), {"a": 1, "b": 5}), ((), {"b": 5, "y": y, "a": 1, "x": x})):
        assert_matches_eager(trusting, model, *args, **kwargs)
        with pytest.raises(TraceError, match=r"too old to say.*assume_constant"):
            strict(*args, **kwargs)
    with pytest.raises(TraceError, match="the order and naming"):
        trusting(x, y, 3, a=1, b=2)


def test_files_of_versions_1_and_2_take_other_strides_on_the_users_word():
    x, options = torch.tensor([[1.0, 3.0], [2.0, 4.0]]).t(), Options(assume_constant=True)
    result = structio.load(VERSION_1, options)(batch={"x": x, "scale": 2})
    assert result[0].tolist() == [[7, 17], [11, 37]]
    assert structio.load(VERSION_2, options)(x, 1)[0].tolist() == [[2, 6], [6, 12]]


def test_strides_that_no_argument_decides_may_be_read():
    def body(m, x):
        y = m.layer(x)
        return y.reshape(-1).mul_(y.stride(0) * m.layer.weight.is_contiguous())

    model = Fn(body, layer=nn.Linear(4, 2))
    assert_takes(loaded_from(model), model, "transposed")
