"""A loaded model is a module, which can be a part of another."""

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import structio
from structio import Options, inferenceModel
from tests.helpers import Fn, assert_matches_eager, assert_same, saved_and_loaded
from tests.models import MODELS


def network():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model(randn(8, 4))
    return model.eval()


def loaded_from(model, *calls, **options):
    compiled = inferenceModel(model, Options(**options))
    for x in calls:
        compiled(x)
    return saved_and_loaded(compiled)


def parents(model, *calls, **options):
    """Return a model around the loaded one, and the same around the original."""
    after = nn.Tanh()
    return nn.Sequential(loaded_from(model, *calls, **options), after), nn.Sequential(model, after)


def test_a_parent_reaches_the_weights_under_their_names():
    ours, theirs = parents(network(), randn(2, 4))
    assert ours.eval().to("cpu").float().requires_grad_(False) is ours
    assert_matches_eager(ours, theirs, randn(2, 4))
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()), 0)
    for listing in (nn.Module.named_parameters, nn.Module.named_buffers):
        assert_same(dict(listing(ours)), dict(listing(theirs)), 0)
    other = nn.Sequential(network(), nn.Tanh())
    ours.load_state_dict(other.state_dict())
    assert_matches_eager(ours, other, randn(2, 4))
    keys = ours.load_state_dict({"0.0.bias": randn(3), "0.0.odd": randn(1)}, strict=False)
    assert keys.unexpected_keys == ["0.0.odd"] and "0.0.weight" in keys.missing_keys


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda parent: parent.double(), "Cannot convert 0.weight to torch.float64"),
        (lambda parent: parent.to("meta"), "Cannot convert 0.weight to torch.float32 on meta"),
        (lambda parent: parent.train(), r"Cannot call train\(\)"),
        (lambda parent: parent[0].model.register_forward_hook(print), "Register the hook on"),
    ],
)
def test_a_change_that_the_programs_cannot_follow_is_refused(change, message):
    ours, theirs = parents(network(), randn(2, 4))
    with pytest.raises(structio.Error, match=message):
        change(ours)
    assert_matches_eager(ours, theirs, randn(2, 4))


@pytest.mark.parametrize("source", ["loaded", "another", "itself"])
def test_a_wrapper_is_refused_in_place_of_a_method_and_its_forward_is_taken(source):
    model, x = network(), randn(2, 4)
    other = model if source == "itself" else network()
    wrapper = loaded_from(other, x) if source == "loaded" else inferenceModel(other)
    expected, names = other(x), [name for name, _ in model.named_modules()]
    for _ in range(2):  # The second refusal leaves the assigned `forward` in place.
        before = dict(vars(model))
        with pytest.raises(
            structio.Error, match=r"to Sequential\.forward: .* Assign its \.forward"
        ):
            model.forward = wrapper
        assert vars(model) == before and [name for name, _ in model.named_modules()] == names
        model.forward = wrapper.forward
    assert_same(model(x), expected)
    assert wrapper.isCompiled()
    with pytest.raises(structio.Error, match=r"the old extra_repr"):
        inferenceModel(model).extra_repr = wrapper


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_parent_is_wrapped_saved_and_exported(dynamic):
    ours, theirs = parents(network(), randn(2, 4), dynamic=dynamic)
    compiled = inferenceModel(ours, Options(dynamic=dynamic))
    compiled(randn(2, 4))
    x = randn(5 if dynamic else 2, 4)
    assert_matches_eager(compiled, theirs, x)
    assert_matches_eager(saved_and_loaded(compiled), theirs, x)
    exported = structio.export(compiled, randn(2, 4))
    assert_same(exported.rebuild_outputs(exported.program.module()(x)), theirs(x))
    other = nn.Sequential(network(), nn.Tanh())
    ours.load_state_dict(other.state_dict())
    assert_matches_eager(compiled, other, x)
    assert compiled.cache_info().traces == 1


def test_a_wrapped_parent_follows_branches_writes_and_results():
    def body(m, x):
        m.total += x.sum()
        y = x * 2 if x.sum() > 0 else x - m.total
        return {"y": y.t(), "rows": len(y.shape) * y.shape[0]}

    model, ones = Fn(body, total=torch.zeros(())), torch.ones(2, 3)
    loaded = loaded_from(model, ones, -ones, dynamic=True)
    compiled = inferenceModel(lambda x: loaded(x + 0), Options(dynamic=True))
    for x in (ones, -ones, torch.ones(4, 2), -torch.ones(5, 3)):
        assert_matches_eager(compiled, model, x)
    assert compiled.cache_info().traces == 2


@pytest.mark.parametrize("sizes", [False, {"input": {0: Dim("rows", min=2, max=4)}}])
def test_a_wrapped_parent_keeps_to_the_saved_sizes(sizes):
    ours, theirs = parents(nn.Softmax(0), randn(2, 4), dynamic=sizes)
    compiled = inferenceModel(ours, Options(dynamic=True))
    assert_matches_eager(compiled, theirs, randn(2, 4))
    for shape in ((5, 4), (1, 4), (2, 5)):
        with pytest.raises(structio.SignatureError):
            compiled(randn(shape))


def test_a_wrapped_parent_refuses_state_that_is_replaced():
    model = Fn(lambda m, x: setattr(m, "last", m.last + x), last=torch.zeros(2))
    with pytest.raises(structio.TraceError, match="replaces tensors of its own"):
        inferenceModel(nn.Sequential(loaded_from(model, randn(2))))(randn(2))


def test_a_wrapped_parent_takes_in_a_transformer_at_any_size():
    model, calls = MODELS["minilm"]()
    inner = inferenceModel(model, Options(dynamic=True))
    inner(**calls[-1][1])

    def around(encoder):
        return Fn(lambda m, *args: m.encoder(*args)[0].mean(1), encoder=encoder)

    compiled = inferenceModel(around(saved_and_loaded(inner)), Options(dynamic=True))
    for length in (7, 6, 5):
        ids, mask = (x[:, :length].clone() for x in calls[-1][1].values())
        assert_matches_eager(compiled, around(model), ids, mask)
    assert compiled.cache_info().traces == 1
