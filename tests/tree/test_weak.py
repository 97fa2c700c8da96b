import copy
import types
import weakref

import pytest
import torch
from torch import randn

import structio
from structio import Bucket, SignatureError, TraceError, flatten, inferenceModel
from tests.helpers import Fn, assert_same
from tests.tree.trees import Box, BoxParser, Plain, Stack, Table, WithTorch


class Graph:
    def __init__(self, x, refer=weakref.ref):
        self.store = Plain(owner := refer(self), [(owner,)])
        self.x = x


def through_owner(graph):
    return Graph(graph.store.first().x * 2)


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, 4), ({"device_iterations": 2}, 4), ({"buckets": [Bucket({"graph.x": 0}, [4])]}, 3)],
)
def test_objects_that_point_at_their_owner_go_in_come_out_and_are_saved(
    options, rows, wrap, tmp_path
):
    def check(compiled):
        for _ in range(3):
            result = compiled(graph := Graph(randn(rows)))
            assert_same(result.x, graph.x * 2)
            assert result.store.first() is result.store._second[0][0]() is result

    check(compiled := wrap(through_owner, **options))
    assert compiled.cache_info().traces == 1
    compiled.save(tmp_path / "model")
    check(structio.load(tmp_path / "model"))


def test_proxies(wrap, tmp_path):
    compiled = wrap(lambda graph: Graph(graph.store.first.x + 1, weakref.proxy))
    for _ in range(3):
        result = compiled(graph := Graph(randn(2), weakref.proxy))
        assert_same(result.store.first.x, graph.x + 1)
    compiled.save(tmp_path / "model")
    result = structio.load(tmp_path / "model")(graph)
    assert result.store.first.x is result.x


@pytest.mark.parametrize("make", [Plain, Stack, Table, WithTorch, lambda a, b: a, lambda a, b: {a}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_target_may_come_before_or_after(make, order):
    if make is WithTorch and order == -1:
        with pytest.raises(SignatureError, match=r"\[0\] is a weak reference to a WithTorch"):
            flatten([weakref.ref(target := make(randn(1), 2)), target])
        return

    def model(x):
        return [target := make(x + 1, 2), weakref.ref(target)][::order]

    compiled = inferenceModel(model)
    tensors, structure = flatten(model(randn(2)))
    for tree in (compiled(randn(2)), compiled(randn(2)), structure.unflatten(tensors)):
        target, reference = tree[::order]
        assert reference() is target
        assert flatten(tree)[1] == structure


def test_another_target_makes_a_variant(wrap):
    compiled = wrap(lambda a, b, ref: a.first * 0 if ref() is None else ref().first + 1)
    for _ in range(2):
        a, b = Plain(randn(2), 0), Plain(randn(2), 0)
        assert_same(compiled(a, b, weakref.ref(a)), a.first + 1)
        assert_same(compiled(a, b, weakref.ref(b)), b.first + 1)
        assert_same(compiled(a, b, weakref.ref(set())), a.first * 0)
    assert compiled.cache_info().traces == 3


def test_an_owner_that_is_not_passed(wrap):
    def parts():
        owner = Plain(randn(2), 0)
        return owner, Plain(randn(2), weakref.ref(owner))

    compiled = wrap(lambda part: part.first + 1)
    for _ in range(2):
        owner, part = parts()
        assert_same(compiled(part), part.first + 1)
    assert compiled.cache_info().traces == 1
    with pytest.raises(TraceError, match=r"follows part._second, .* as an argument too"):
        wrap(lambda part: part._second().first + 1)(part)
    assert_same(wrap(lambda part, _: part._second().first + 1)(part, owner), owner.first + 1)


def test_a_result_may_point_at_an_argument_or_at_the_model(wrap):
    def body(model, graph):
        graph.y = graph.x + 1
        return copy.copy(graph.store), weakref.ref(model), weakref.ref(Plain(0, 0))

    compiled = wrap(model := Fn(body))
    for _ in range(2):
        store, to_model, dead = compiled(graph := Graph(randn(2)))
        assert (store.first(), to_model(), dead()) == (graph, model, None)
        assert_same(graph.y, graph.x + 1)


def test_a_module_behind_a_weak_reference_is_watched(wrap):
    layer, x = torch.nn.Linear(2, 2), randn(2)
    compiled = wrap(lambda ref, x: ref()(x))
    for _ in range(2):
        assert_same(compiled(weakref.ref(layer), x), layer(x))
        layer.bias = torch.nn.Parameter(randn(2))


def test_a_parsed_object_may_point_at_itself(register):
    class Copying(BoxParser):
        def reconstruct(self, box, tensors):
            box.a, box.b = tensors
            return box

    register(Box, Copying())
    compiled = inferenceModel(lambda box: box.scale().a + 1)
    for _ in range(2):
        box = Box(randn(2), randn(2))
        box.scale = weakref.ref(box)
        assert_same(compiled(box), box.a + 1)


@pytest.mark.parametrize(
    "refer",
    [lambda o: weakref.ref(o, print), lambda o: weakref.WeakMethod(types.MethodType(len, o))],
)
def test_references_that_cannot_be_made_again_are_refused(refer):
    with pytest.raises(TraceError, match=r"output.store.* is a weak reference with a callback"):
        inferenceModel(lambda x: Graph(x, refer))(randn(2))
