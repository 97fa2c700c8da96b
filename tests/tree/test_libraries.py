"""The data objects of torch_geometric and tensordict, through those libraries' own modules."""

import copy
import threading

import pytest
import torch
from torch import nn, randn

import structio
from tests.helpers import Fn, assert_same


@pytest.fixture(scope="module")
def pyg():
    if not hasattr(torch.jit, "script"):
        pytest.skip("torch_geometric needs TorchScript, which this torch does not have")
    return pytest.importorskip("torch_geometric")


@pytest.fixture(scope="module")
def td():
    pytest.importorskip("tensordict.nn")
    return pytest.importorskip("tensordict")


@pytest.fixture(
    params=[
        "host",
        *(pytest.param(e, marks=pytest.mark.slow) for e in ("simulator", "onnxruntime")),
    ]
)
def check(request, tmp_path):
    """Compare results, and the arguments afterwards, on new inputs and then from a file."""

    def check(model, make, view=lambda value: value.to_dict(), classes=()):
        def compare(run):
            with torch.random.fork_rng():
                theirs = make()
            ours = make()
            with torch.no_grad():
                actual, expected = run(ours), model(theirs)
            assert type(actual) is type(expected)
            assert (actual is ours) == (expected is theirs)
            for a, b in ((actual, expected), (ours, theirs)):
                assert_same(*((a, b) if isinstance(b, torch.Tensor) else (view(a), view(b))))
            return actual

        options = structio.Options(executor=request.param)
        compiled = structio.inferenceModel(model.eval(), options)
        for _ in range(3):
            compare(compiled)
        assert compiled.cache_info().traces <= 2  # The libraries fill caches on a first call.
        compiled.save(tmp_path / "model")
        return compare(structio.load(tmp_path / "model", options, classes=classes))

    return check


def edges(sources, targets, count):
    """Random edges with no self loops, whose number would decide a shape."""
    first = torch.randint(sources, (count,))
    return torch.stack([first, (first + torch.randint(1, targets, (count,))) % targets])


def graph(pyg, nodes=6):
    return pyg.data.Data(x=randn(nodes, 4), edge_index=edges(nodes, nodes, 10), name="g")


@pytest.mark.parametrize("name", ["GCN", "GAT", "GraphSAGE", "GIN"])
def test_data_through_a_graph_network(name, pyg, check):
    net = getattr(pyg.nn, name)(4, 8, num_layers=2)
    check(Fn(lambda m, data: m.net(data.x, data.edge_index), net=net), lambda: graph(pyg))


@pytest.mark.parametrize("copied", [False, True])
def test_data_is_stored_into_and_returned(copied, pyg, check):
    def body(model, data):
        data = data.clone() if copied else data
        data.x = model.conv(data.x, data.edge_index) / data.num_nodes
        data.degree = pyg.utils.degree(data.edge_index[0], data.num_nodes)
        return data

    result = check(Fn(body, conv=pyg.nn.GCNConv(4, 3)), lambda: graph(pyg))
    assert result._store._parent() is result
    assert result.num_nodes == 6


def test_batch_is_pooled_and_returned(pyg, check):
    def body(model, batch):
        batch = copy.copy(batch)
        batch.x = model.conv(batch.x, batch.edge_index)
        batch.y = pyg.nn.global_mean_pool(batch.x, batch.batch)
        return batch

    def make():
        return pyg.data.Batch.from_data_list([graph(pyg, 6), graph(pyg, 4)])

    result = check(Fn(body, conv=pyg.nn.GATConv(4, 3, heads=2)), make)
    assert [part.num_nodes for part in result.to_data_list()] == [6, 4]


def test_hetero_data(pyg, check):
    likes, back = ("user", "likes", "item"), ("item", "of", "user")

    def make():
        data = pyg.data.HeteroData()
        data["user"].x, data["item"].x = randn(5, 4), randn(5, 3)
        data[likes].edge_index, data[back].edge_index = edges(5, 5, 7), edges(5, 5, 6)
        return data

    def body(model, data):
        result = pyg.data.HeteroData()
        for kind, x in model.conv(data.x_dict, data.edge_index_dict).items():
            data[kind].h, result[kind].x = x, x * data[kind].num_nodes
        return result

    convs = {
        likes: pyg.nn.SAGEConv((4, 3), 2),
        back: pyg.nn.GATConv((3, 4), 2, add_self_loops=False),
    }
    result = check(Fn(body, conv=pyg.nn.HeteroConv(convs)), make)
    assert result["user"]._parent() is result


def table(td):
    return td.TensorDict({"x": randn(3, 4), "more": {"y": randn(3, 2)}}, batch_size=[3])


def described(value):
    return value.to_dict(), value.batch_size, value.is_locked


@pytest.mark.parametrize("inplace", [True, False, "empty"])
def test_tensordict_modules(inplace, td, check):
    first = td.nn.TensorDictModule(nn.Linear(4, 2), ["x"], [("more", "h")])
    second = td.nn.TensorDictModule(torch.add, [("more", "h"), ("more", "y")], ["out"])
    model = td.nn.TensorDictSequential(first, second, inplace=inplace)
    check(model, lambda: table(td), described)


def test_tensordict_module_called_with_tensors(td, check):
    check(td.nn.TensorDictModule(nn.Linear(4, 2), ["x"], ["y"]), lambda: randn(3, 4))


@pytest.mark.parametrize(
    "body",
    [
        lambda value: value[1:],
        lambda value: (value * 2).lock_(),
        lambda value: value.unsqueeze(0).flatten_keys(),
        lambda value: torch.cat([value, value.apply(torch.sin)]),
    ],
)
@pytest.mark.parametrize("locked", [False, True])
def test_tensordict_methods(body, locked, td, check):
    make = (lambda: table(td).lock_()) if locked else (lambda: table(td))
    check(Fn(lambda _, value: body(value)), make, described)


def test_tensorclass(td, check):
    @td.tensorclass
    class Pair:
        x: torch.Tensor
        label: str

    def make():
        return Pair(randn(3, 2), "in", batch_size=[3])

    check(
        Fn(lambda _, pair: Pair(pair.x + 1, pair.label + "!", batch_size=[3])), make, classes=[Pair]
    )


def test_opaque_objects_that_a_container_carries_make_no_signature_for_each_count():
    class Batch(dict):
        pass

    compiled = structio.inferenceModel(lambda batch: batch["x"] + 1)
    for count in (1, 2, 3):
        batch = Batch(x=torch.randn(2))
        batch.notes = [threading.Lock() for _ in range(count)]
        assert torch.equal(compiled(batch), batch["x"] + 1)
    assert compiled.cache_info().traces == 1
