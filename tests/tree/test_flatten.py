import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from torch import randn

import structio
from structio import SignatureError, TraceError, flatten
from structio.tree import flatten as limits
from tests.helpers import assert_matches_eager, assert_same
from tests.tree.trees import CONTAINERS, Encoding, Plain, grow, plans


@given(plans)
def test_rebuilding_a_flattened_tree_gives_the_tree(plan):
    tree = grow(plan)
    tensors, structure = flatten(tree)
    assert_same(structure.unflatten(tensors), tree, 0)
    assert flatten(grow(plan))[1] == structure


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_goes_in_and_comes_out(name, wrap):
    make = CONTAINERS[name]

    def model(box, x):
        return make(x + 1, [box, make(None, x * 2)])

    compiled = wrap(model)
    for _ in range(3):
        assert_matches_eager(compiled, model, make(randn(2), make(randn(1), 7)), randn(3))
    assert compiled.cache_info()[:3] == (2, 1, 1)


def test_tensors_come_in_order_with_their_paths():
    a, b, c = randn(1), randn(2), randn(3)
    tensors, structure = flatten({"z": [a], "a": Plain(b, CONTAINERS["namedtuple"](0, c))})
    assert [id(t) for t in tensors] == [id(a), id(b), id(c)]
    assert structure.paths == ["['z'][0]", "['a'].first", "['a']._second.high"]
    with pytest.raises(structio.Error, match="Expected 3 tensors but got 2"):
        structure.unflatten([a, b])


def test_a_repeated_tensor_can_be_replaced_by_two():
    a = randn(1)
    shared = [a]
    tensors, structure = flatten((shared, shared))
    first, second = structure.unflatten(tensors)
    assert first is second
    assert structure.unflatten([a, a + 1])[1][0] == a + 1


def test_dict_that_is_its_own_attributes():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    compiled = structio.inferenceModel(lambda d: Attributes(y=d.x * 2))
    for _ in range(2):
        result = compiled(Attributes(x=(x := randn(2))))
        assert result.y is result["y"]
        assert torch.equal(result.y, x * 2)


@pytest.mark.parametrize("value", [threading.Lock(), iter([1]), bytearray(2)], ids=type)
def test_opaque_object_is_refused_with_its_path_and_the_remedy(value):
    with pytest.raises(
        SignatureError, match=r"x\['a'\]\.first is a \w+, .*registerCustomArgParser"
    ):
        structio.inferenceModel(lambda x: x)({"a": Plain(value, 1)})
    with pytest.raises(TraceError, match=r"output\[1\] is a \w+, .*registerCustomArgParser"):
        structio.inferenceModel(lambda x: (x, threading.Lock()))(randn(1))


def test_container_may_carry_an_opaque_attribute_that_the_model_leaves_alone():
    def batch():
        value = Encoding(x=randn(2))
        value.source = threading.Lock()
        return value

    compiled = structio.inferenceModel(lambda b: (b["x"] * 2, b.source))
    for value in (batch(), batch()):
        assert_same(compiled(value), (value["x"] * 2, value.source))
    with pytest.raises(TraceError, match=r"uses b\.source, a lock"):
        structio.inferenceModel(lambda b: b["x"] * b.source.locked())(batch())


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (torch.eye(2).to_sparse(), "layout torch.sparse_coo"),
        (randn(2).as_subclass(type("Odd", (torch.Tensor,), {})), "a subclass of Tensor"),
        (np.array(["a"]), "an array of <U1"),
    ],
    ids=["sparse", "subclass", "text"],
)
def test_unsupported_data_is_named(value, problem):
    with pytest.raises(SignatureError, match=rf"x\[0\] is .*{problem}"):
        structio.inferenceModel(lambda x: x)([value])


def test_cycle_is_reported_with_its_path():
    loop = {"inner": []}
    loop["inner"].append(loop)
    with pytest.raises(SignatureError, match=r"x\['inner'\]\[0\] is x again: a cycle"):
        structio.inferenceModel(lambda x: x)(loop)


def nested(depth):
    tree = randn(1)
    for _ in range(depth):
        tree = [tree]
    return tree


def test_deepest_tree_works_and_a_deeper_one_is_refused():
    compiled = structio.inferenceModel(lambda x: x)
    for _ in range(2):
        assert len(flatten(compiled(nested(limits.MAX_DEPTH)))[0]) == 1
    with pytest.raises(SignatureError, match="Type mismatch"):
        compiled(nested(limits.MAX_DEPTH - 1))
    with pytest.raises(SignatureError, match=r"nested more than 200 deep"):
        compiled(nested(100_000))


def test_too_many_values_are_refused_even_when_shared(monkeypatch):
    with pytest.raises(SignatureError, match="past 1,000,000 values"):
        flatten([0] * (limits.MAX_NODES + 1))
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    tree = []
    for _ in range(60):
        tree = [tree, tree]
    with pytest.raises(SignatureError, match="past 1,000 values"):
        flatten(tree)
