"""NumPy arrays as arguments and results."""

import threading

import numpy as np
import pytest
import torch

from structio import TraceError, inferenceModel
from tests.helpers import assert_matches_eager
from tests.models import MODELS


@pytest.mark.parametrize(
    "body",
    [
        lambda a: torch.from_numpy(a) * 2,
        lambda a: torch.as_tensor(a, dtype=torch.float32) + a.shape[0],
        lambda a: torch.tensor(a.T[1:]).sum(0),
        lambda a: torch.from_numpy((a.astype(np.float32) / 255 - 0.5).reshape(-1)).exp(),
        lambda a: {"in": a, "out": (torch.from_numpy(a) + 1).numpy(), "own": np.arange(2)},
        lambda a: torch.from_numpy(a).mul_(2) + 1,
    ],
)
def test_numpy_arrays_are_data(body, wrap):
    compiled = wrap(body)
    for _ in range(3):
        assert_matches_eager(compiled, body, np.random.rand(2, 3))
    assert compiled.cache_info().traces == 1


def test_array_argument_of_a_library_model():
    model, _ = MODELS["minilm"]()

    def body(ids):
        return model(torch.from_numpy(ids)).pooler_output.detach().numpy()

    compiled = inferenceModel(body)
    for _ in range(3):
        assert_matches_eager(compiled, body, np.random.randint(3, 90, (1, 5)))
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda a: a.T.copy(),
        lambda a: a.copy("F"),
        lambda a: a.T.astype(np.float32),
        lambda a: a.T.astype(np.float32, order="C"),
        lambda a: a[:, :, ::-1].transpose(2, 0, 1).copy(),
        lambda a: np.flip(a, 1) / 2,
        lambda a: a[::-1].reshape(-1),
        lambda a: a[0, 0, 0, ...].astype(np.float32),
    ],
)
def test_copy_has_the_values_and_the_layout_that_numpy_gives(make):
    def body(a):
        return torch.from_numpy(make(a))

    compiled = inferenceModel(body)
    for a in np.random.rand(3, 2, 3, 4):
        assert assert_matches_eager(compiled, body, a).stride() == body(a).stride()
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("order", [*"CFAK", None])
@pytest.mark.parametrize("method", ["ravel", "flatten"])
def test_an_array_is_flattened_in_any_order(method, order):
    def body(a):
        return torch.from_numpy(getattr(a.T, method)(order)) + 1

    compiled = inferenceModel(body)
    for a in np.random.randint(9, size=(2, 3, 4)):
        assert_matches_eager(compiled, body, a)


def test_astype_that_makes_no_copy_shares_memory():
    def body(a):
        return torch.from_numpy(a.astype(a.dtype, copy=False)).mul_(2) + torch.from_numpy(a)

    assert_matches_eager(inferenceModel(body), body, np.random.rand(3))


@pytest.mark.parametrize("make", [lambda a: a.view(">i4"), lambda a: a.astype(">i4")])
def test_array_that_torch_cannot_view_is_not_taken_for_a_constant(make):
    def body(a):
        return torch.from_numpy(a) + torch.from_numpy(make(a).astype(np.int32)), make(a).tobytes()

    compiled = inferenceModel(body)
    for a in np.arange(6, dtype=np.int32).reshape(2, 3):
        assert_matches_eager(compiled, body, a)


def test_reading_an_argument_after_a_write_through_its_tensor_is_refused():
    def body(a):
        torch.from_numpy(a).add_(2)
        return int(a.sum())

    with pytest.raises(TraceError, match="hands NumPy a tensor that it has written"):
        inferenceModel(body)(np.arange(3))


@pytest.mark.parametrize(
    "write",
    [
        lambda a: a.fill(3),
        lambda a: a[1:].sort(),
        lambda a: np.copyto(a, 3),
        lambda a: np.cumsum([1, 2, 3], out=a),
        lambda a: np.add(a, 1, out=a),
    ],
)
def test_write_by_numpy_is_refused_before_it_happens(write):
    given = np.array([2, 1, 0])
    with pytest.raises(TraceError, match="writes to an array"):
        inferenceModel(lambda a: (write(a), torch.from_numpy(a) + 1))(given)
    assert given.tolist() == [2, 1, 0]


@pytest.mark.parametrize("plain", [lambda a: a.base, lambda a: a.view(np.ndarray)])
def test_plain_array_over_the_same_memory_counts_as_read(plain):
    def body(x):
        a = (x + 1).numpy()
        return torch.from_numpy(a) + int(plain(a).sum())

    compiled = inferenceModel(body)
    for x in torch.arange(6).view(2, 3):
        assert_matches_eager(compiled, body, x)


def test_numpy_may_read_a_weight_and_a_change_of_it_is_followed():
    gates = torch.nn.Parameter(torch.tensor([1.0, 0, 0.5, 0]))

    def model(x):
        return x[:, np.argwhere(gates.data.cpu().numpy())[:, 0]]

    compiled = inferenceModel(model)
    for closed in (1, 1, 2):
        gates.data[closed] = 0
        assert_matches_eager(compiled, model, torch.randn(2, 4))
    assert compiled.cache_info().traces == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda w: np.asarray(w).__imul__(2),
        lambda w: np.asarray(w.numpy()).__imul__(2),
        lambda w: np.median(w.numpy(), overwrite_input=True),
        lambda w: memoryview(w.numpy()).__setitem__(0, 7.0),
        lambda w: w.numpy().flat.__setitem__(0, 7.0),
    ],
)
def test_an_unseen_write_to_a_weight_is_refused_and_undone(write, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # Earlier tests may leave threads.
    weight = torch.tensor([3.0, 1, 2])

    def model(x):
        write(weight)
        return x * weight

    with pytest.raises(TraceError, match="writes to an array"):
        inferenceModel(model)(torch.ones(3))
    assert weight.tolist() == [3, 1, 2]
    assert model(torch.ones(3)).tolist() != [3, 1, 2]


def test_another_threads_write_to_a_weight_that_numpy_holds_is_kept():
    weight, (opened, written) = torch.tensor([3.0, 1, 2]), (threading.Event() for _ in range(2))

    def update():
        opened.wait()
        weight.data.mul_(2)
        written.set()

    def model(x):
        array = weight.numpy()
        opened.set()
        written.wait()
        return x * torch.from_numpy(array)

    compiled, writer = inferenceModel(model), threading.Thread(target=update)
    writer.start()
    with pytest.raises(TraceError, match="The write has been kept"):
        compiled(torch.ones(3))
    writer.join()
    assert compiled(torch.ones(3)).tolist() == weight.tolist() == [6, 2, 4]


def test_a_plain_array_of_a_weight_does_not_go_stale():
    weight = torch.tensor([3.0, 1, 2])

    def read(x):
        return x * float(np.asarray(weight).sum()) + float(np.array(weight).__imul__(2)[0])

    def write(x):
        array = np.asarray(weight)
        weight.add_(x)
        return x * float(array.sum())

    assert_matches_eager(inferenceModel(read), read, torch.ones(3))
    with pytest.raises(TraceError, match="hands NumPy a tensor that it has written"):
        inferenceModel(write)(torch.ones(3))


def test_numpy_may_read_a_constant_number():
    def model(x):
        lowest = float(np.finfo(torch.tensor(0, dtype=x.dtype).numpy().dtype).min)
        return x.masked_fill(x < 0, lowest) * float(np.sqrt(torch.tensor([4.0]).numpy())[0])

    compiled = inferenceModel(model)
    for _ in range(2):
        assert_matches_eager(compiled, model, torch.randn(5))
