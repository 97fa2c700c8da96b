"""Python reads a tensor's value."""

import collections
import copy
import ctypes
import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.utils._python_dispatch import TorchDispatchMode

from structio import Options, TraceError, inferenceModel
from tests.helpers import Fn, assert_matches_eager, assert_same

READS = {
    "if": lambda x: x + 1 if x[0] else x - 1,
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * float(x.float().mean()),
    "tolist": lambda x: x * sum(x.tolist()),
    "equal": lambda x: x * torch.equal(x, x.flip(0)),
    "allclose": lambda x: x * torch.allclose(x.float(), torch.ones(3)),
    "range": lambda x: [x + i for i in range(x[0])],
    "size": lambda x: torch.ones(x[0] + 1),
    "index": lambda x: x[x[0]],
    "in": lambda x: 0 in x,
    "legacy constructor": lambda x: torch.LongTensor([x[0], x[1]]),
    "deque": lambda x: torch.tensor([collections.deque(x)]),
    "text": lambda x: f"{x[0]} of {x}",
    "text as a key": lambda x: {"0": 5, "1": 6, "2": 7}[f"{x[0]}"],
    "torch.cond": lambda x: torch.cond(x[0] > 0, torch.sin, torch.cos, (x,)),
    "array as an index": lambda x: np.array([5, 6, 7])[x.numpy()].tolist(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: len(x.nonzero()),
    "unique": lambda x: x.unique(return_counts=True),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "one_hot": lambda x: nn.functional.one_hot(x).shape,
    "tensor_split": lambda x: torch.arange(4).tensor_split(x[:1]),
    "numpy": lambda x: x * int(x.numpy().sum()),
    "asarray": lambda x: x * int(np.asarray(x)[0]),
}


@pytest.mark.parametrize("name", READS)
def test_each_way_of_reading_finds_its_variant(name, wrap):
    compiled = wrap(READS[name])
    inputs = [torch.tensor(values) for values in ([1, 1, 1], [0, 2, 1], [2, 0, 0])]
    for x in inputs:
        assert_matches_eager(compiled, READS[name], x)
    traces = compiled.cache_info().traces
    for x in inputs * 2:
        assert_matches_eager(compiled, READS[name], x)
    assert compiled.cache_info().traces == traces


def write_row(x, i):
    row = x[..., i]
    before = row * 1
    x[i] = 7
    row += 1
    return before, row * 1, x[None, 1:, i]


@pytest.mark.parametrize(
    "body",
    [lambda x, i: x[i] * 2, lambda x, i: x[:, [i, 0, i - 1]], lambda x, i: x[1, i], write_row],
)
def test_index_in_a_tensor_needs_no_variant(body, wrap):
    compiled = wrap(body)
    for position in (0, 2, -1, 1):
        assert_matches_eager(compiled, body, randn(3, 3), torch.tensor(position))
    assert compiled.cache_info().traces == 1
    with pytest.raises(IndexError):
        compiled(randn(3, 3), torch.tensor(3))


def test_strided_write_to_a_selected_row_follows_the_index():
    def body(x, i):
        x[i].diagonal().zero_()

    compiled = inferenceModel(body)
    for position in (0, 1, 0):
        assert_matches_eager(compiled, body, randn(2, 2, 2), torch.tensor(position))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (y := x * 2, lambda: y)[1],
        lambda x: functools.partial(torch.add, x * 2),
        lambda x: torch.distributions.Normal(x, 1.0).log_prob,
        lambda x: {x.argmax(): 1},
    ],
)
def test_tensor_hidden_in_a_constant_is_refused(body):
    with pytest.raises(TraceError, match="keeps a tensor of the call inside"):
        inferenceModel(body)(randn(2))


def test_python_side_of_a_tensor_argument():
    def body(x):
        return x.requires_grad, isinstance(x, nn.Parameter), getattr(x, "gain", 1)

    compiled = inferenceModel(body)
    for x in (randn(2), randn(2, requires_grad=True), nn.Parameter(randn(2)), randn(2)):
        assert compiled(x) == body(x)
    x.gain = 2
    assert compiled(x) == body(x)


def test_deep_copy_keeps_attributes_and_takes_parts_that_do_not_overlap():
    def body(x):
        y = x + 1
        y.gain = 2
        return copy.deepcopy(y).gain * x, copy.deepcopy(y.chunk(2, 1))

    assert_matches_eager(inferenceModel(body), body, randn(2, 2))


def test_argument_requires_a_gradient_once_the_model_says_so():
    assert inferenceModel(lambda x: (x.requires_grad_() * 2).requires_grad)(randn(2))


def test_float_read_after_folded_layers_is_eagers(wrap):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    layers[1].running_var.uniform_(0.5, 2)
    model = Fn(lambda m, x: m.layers(x).sum().item(), layers=layers)
    assert_matches_eager(wrap(model), model, randn(1, 3, 16, 16))


def test_too_many_values_name_the_line_and_leave_the_wrapper_usable():
    def model(x):
        return x / range(99)[x.max().long()]

    compiled = inferenceModel(model)
    for value in range(1, 17):
        compiled(torch.full((2,), float(value)))
    line = model.__code__.co_firstlineno + 1
    with pytest.raises(
        TraceError, match=rf"(?s)16 times.*test_function_mode.py:{line}.*torch.where"
    ):
        compiled(torch.full((2,), 17.0))
    assert_same(compiled(torch.full((2,), 3.0)), torch.ones(2))


@pytest.mark.parametrize("replaced", [False, True])
def test_printing_a_tensor_is_no_read(replaced, monkeypatch):
    if replaced:  # As Ray does.
        lines, plain = [], print
        monkeypatch.setattr("builtins.print", lambda *values: lines.append(plain(*values, lines)))
    compiled = inferenceModel(lambda x: print(x, f"{x.sum():.2f}") or x + 1)
    for _ in range(3):
        compiled(randn(2))
    assert compiled.cache_info().traces == 1


def test_logging_a_tensor_is_no_read(caplog):
    def model(x):
        logging.getLogger("user").warning("mean %s, sum %s", x.mean(), f"{x.sum():.2f}")
        return x + 1

    compiled = inferenceModel(model)
    for _ in range(3):
        compiled(randn(2))
    assert (compiled.cache_info().traces, len(caplog.records)) == (1, 1)


def test_errors_that_depend_on_values_are_eagers(wrap):
    def model(ids):
        if ids.sum() == 7:
            raise ValueError("unlucky")
        return nn.functional.embedding(ids, torch.eye(3))

    compiled = wrap(model)
    compiled(torch.tensor([0, 1]))
    with pytest.raises(IndexError, match="index out of range"):
        compiled(torch.tensor([0, 5]))
    with pytest.raises(ValueError, match="unlucky"):
        compiled(torch.tensor([3, 4]))
    assert_matches_eager(compiled, model, torch.tensor([2, 1]))


@pytest.mark.parametrize("order", [(1, -1, 2), (-1, 1, -2)])
def test_model_that_catches_an_operations_error(order):
    def model(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x * 0

    compiled = inferenceModel(model)
    for scale in order:
        assert_matches_eager(compiled, model, torch.eye(2) * scale)


def swallowing(x):
    try:
        return x + torch.from_numpy(np.sin(x.numpy()))
    except Exception:
        return x


def in_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.neg, x).result() + 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x + float(x.numpy().sum()), "with NumPy"),
        (lambda x: torch.from_numpy(np.array(x.numpy())), "with NumPy"),
        (lambda x: x.numpy().__setitem__(0, 1), "writes to an array"),
        (swallowing, "with NumPy"),
        (lambda x: x[0]._base, "a view's base"),
        (lambda x: ctypes.c_float.from_address(x.data_ptr()).value, "raw memory"),
        (lambda x: copy.deepcopy([x, x[0]]), "deep-copies a tensor that shares memory"),
        (lambda x: x._version, "a tensor's version"),
        (in_another_thread, "another thread"),
        (lambda x: torch.autograd.grad(x.requires_grad_().sum(), x), "inference only"),
    ],
)
def test_escape_is_refused_with_the_users_line(body, message):
    with pytest.raises(TraceError, match=rf"test_function_mode.py:\d+ the model .*{message}"):
        inferenceModel(body)(randn(2))


def test_tensor_from_a_cache_is_found():
    @functools.cache
    def ramp(size):
        return torch.arange(size)

    def model(x):
        return x + ramp(len(x))

    compiled = inferenceModel(model)
    for _ in range(2):
        assert_matches_eager(compiled, model, randn(3))
        assert_matches_eager(compiled, model, randn(3))
        compiled.destroy()


def test_code_that_a_call_of_torch_leads_to_is_observed():
    class Position:
        def __index__(self):
            return settings["position"]

    class Scaling(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * settings["gain"]

    def scaled(x):
        with Scaling():
            return x.neg()

    x = torch.arange(4.0)
    for model in (lambda x: x.roll([Position()]), lambda x: x[Position() :], scaled):
        settings, compiled = {"position": 1, "gain": 1}, inferenceModel(model)
        for _ in range(2):
            assert_matches_eager(compiled, model, x)
            settings.update(position=2, gain=2)


WINDOW = {"size": (2,), "stride": (2,), "storage_offset": 3}
STRIDED = {
    "keywords": lambda x: torch.as_strided(input=x, **WINDOW) + 1,
    "in place": lambda x: x[:].as_strided_(*WINDOW.values()) + 1,
    "operator": lambda x: torch.ops.aten.as_strided.default(x, *WINDOW.values()) + 1,
    "copy": lambda x: torch.as_strided_copy(x, *WINDOW.values()),
    "scatter": lambda x: x.as_strided_scatter(x[:2] * 9, *WINDOW.values()),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", STRIDED.values(), ids=STRIDED)
def test_an_offset_counts_from_the_start_of_the_storage(wrap, view, dynamic):
    def model(x):
        return view((x + 1)[1:])

    compiled = wrap(model, dynamic=dynamic)
    for length in (8, 9) if dynamic else (8,):
        assert_matches_eager(compiled, model, randn(length))
    compiled = wrap(view, dynamic=dynamic)
    for start in (0, 1, 2, 0):
        x = randn(12)[start : start + 8]
        assert_same(compiled(x), view(x))
    with pytest.raises(TraceError, match="outside its tensor"):
        compiled(randn(12)[4:])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("odd", [torch.inf, torch.nan])
def test_eigenvalues_come_from_the_routine_that_eager_calls(odd, dynamic):
    def outcome(function, x):
        try:
            return function(x).isfinite().tolist()
        except torch.linalg.LinAlgError as error:
            return str(error)

    compiled = inferenceModel(torch.linalg.eigvalsh, Options(dynamic=dynamic))
    compiled(torch.eye(3))
    for at in range(3):
        x = torch.eye(3)
        x[at, at] = odd
        assert outcome(compiled, x) == outcome(torch.linalg.eigvalsh, x)


@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_a_quantile_outside_its_range_raises_as_in_eager(function):
    def model(x, q):
        return function(x, q)

    compiled, x = inferenceModel(model), torch.randn(9)
    assert_matches_eager(compiled, model, x, torch.tensor([0.0, 0.7]))
    for wrong in (-0.1, 1.01, torch.nan):
        with pytest.raises(RuntimeError, match="must be in the range"):
            compiled(x, torch.tensor([0.5, wrong]))
