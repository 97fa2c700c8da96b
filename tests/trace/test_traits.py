"""An argument's identity, storage offset and Python attributes."""

import pytest
import torch
from torch import nn, randn

import structio
from structio import TraceError, inferenceModel
from tests.helpers import Fn, assert_same

IDENTITIES = {
    "is": lambda m, x: x * (2 if x is m.blank else 3),
    "id": lambda m, x: x * (2 if id(x) == id(m.blank) else 3),
    "key": lambda m, x: x * m.gains.get(x, 3),
    "kept id": lambda m, x: x * m.by_id.get(id(x), 3),
}


@pytest.mark.parametrize("own_first", [False, True])
@pytest.mark.parametrize("body", IDENTITIES.values(), ids=IDENTITIES)
def test_argument_that_is_a_tensor_of_the_model(body, own_first):
    blank = randn(3)
    model = Fn(body, blank=blank, gains={blank: 2}, by_id={id(blank): 2})
    compiled = inferenceModel(model)
    for x in [randn(3), blank, randn(3), blank, blank.clone()][own_first:]:
        assert_same(compiled(x), model(x))
    assert compiled.cache_info().traces == 2
    model.blank = randn(3)
    for x in (blank, model.blank, blank):
        assert_same(compiled(x), model(x))


def test_argument_found_in_a_list():
    model = Fn(lambda m, x: x * (x in m.known), known=[randn(3)])
    assert_same(inferenceModel(model)(model.known[0]), model.known[0])


def test_state_that_is_fed_back_needs_few_traces():
    def step(m, h):
        m.last = h * (2 if h is m.last else 3)
        return m.last

    compiled, h = inferenceModel(Fn(step, last=torch.ones(1))), torch.ones(1)
    for _ in range(20):
        h = compiled(h)
    assert h == 3 * 2**19
    assert compiled.cache_info().traces <= 3


def test_storage_offset(tmp_path):
    def body(x):
        return x + x[1:].storage_offset()

    compiled, rows = inferenceModel(body), randn(3, 2)
    for row in (*rows, *rows):
        assert_same(compiled(row), body(row))
    compiled.save(tmp_path / "model")
    loaded = structio.load(tmp_path / "model")
    for row in rows:
        assert_same(loaded(row), body(row))


def tagged(**attributes):
    tensor = randn(3)
    vars(tensor).update(attributes)
    return tensor


def catching(x):
    try:
        return x * x.gain
    except AttributeError:
        return x


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * getattr(x, "gain", 1),
        lambda x: x * getattr(x, "".join(["ga", "in"]), 1),
        lambda x: x * sum(vars(x).values()),
        catching,
    ],
)
def test_attribute_that_comes_changes_and_goes(body):
    compiled = inferenceModel(body)
    for x in (tagged(), tagged(gain=5), tagged(gain=5), tagged(gain=randn(3)), tagged()):
        assert_same(compiled(x), body(x))
    assert compiled.cache_info().traces == 3


def test_attribute_that_holds_state_is_followed():
    x = tagged(notes={"gain": 2})
    compiled = inferenceModel(lambda x: x * x.notes["gain"])
    for x.notes["gain"] in (2, 3):
        assert_same(compiled(x), x * x.notes["gain"])


def test_setting_an_attribute_is_refused():
    with pytest.raises(TraceError, match="changes the attribute seen of the tensor x"):
        inferenceModel(lambda x: setattr(x, "seen", True))(randn(2))


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    compiled = inferenceModel(catching)
    compiled(tagged())
    compiled.save(tmp_path / "model")
    with pytest.raises(structio.Error, match=r"attribute x\.gain"):
        structio.load(tmp_path / "model")(tagged(gain=2))
    compiled(tagged(gain=2))
    with pytest.raises(structio.ArchiveError, match="attribute gain"):
        compiled.save(tmp_path / "model")


def test_model_that_cannot_tell_has_one_trace_and_no_checks():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    compiled = inferenceModel(model)
    for x in (tagged(gain=1), randn(2, 3)[1], model[0].bias.data, tagged()):
        assert_same(compiled(x), model(x).detach())
    assert compiled.cache_info().traces == 1
