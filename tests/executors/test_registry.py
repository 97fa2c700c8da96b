import pytest
import torch

import structio
from structio.executors.host import Host
from structio.executors.registry import resolve_executor


class Counting(Host):
    compiles = 0

    def compile(self, program, context):
        Counting.compiles += 1
        return super().compile(program, context)


@pytest.fixture
def name():
    yield "mine"
    structio.register_executor("mine", None)


@pytest.mark.parametrize("factory", [Counting, Counting(), lambda: Counting()])
def test_a_class_an_instance_or_a_function_can_be_registered(name, factory):
    structio.register_executor(name, factory)
    before = Counting.compiles
    compiled = structio.inferenceModel(torch.neg, structio.Options(name))
    assert compiled(torch.ones(1)) == -1
    assert Counting.compiles == before + 1


def test_registering_again_replaces_and_none_removes(name):
    first, second = Host(), Host()
    structio.register_executor(name, first)
    structio.register_executor(name, second)
    assert resolve_executor(name) is second
    structio.register_executor(name, None)
    with pytest.raises(structio.Error, match="Unknown executor 'mine'"):
        resolve_executor(name)


def test_a_shipped_name_can_be_overridden_and_restored():
    structio.register_executor("host", Counting)
    try:
        assert type(resolve_executor("host")) is Counting
    finally:
        structio.register_executor("host", None)
    assert type(resolve_executor("host")) is Host


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("onnx", "onnxruntime"), ("Inductor", "inductor"), ("simulater", "simulator")],
)
def test_an_unknown_name_gets_a_suggestion(typed, meant):
    with pytest.raises(structio.Error, match=f"Did you mean '{meant}'\\? Available: auto, "):
        resolve_executor(typed)


def test_an_installed_package_offers_executors_through_its_entry_points(tmp_path, monkeypatch):
    record = tmp_path / "acme-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[structio.executors]\nacme = structio.executors.host:Host\nbroken = no_such_module:Npu\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert type(resolve_executor("acme")) is Host
    with pytest.raises(structio.Error, match="Did you mean 'acme'"):
        resolve_executor("acne")
    with pytest.raises(structio.Error, match=r"'broken' .* no_such_module:Npu"):
        resolve_executor("broken")


@pytest.mark.parametrize("choice", [Host, 3, None, torch.nn.Linear(1, 1)])
def test_what_is_no_executor_is_refused(choice):
    with pytest.raises(structio.Error, match="is not an executor"):
        resolve_executor(choice)


def test_what_cannot_make_an_executor_is_not_registered(name):
    with pytest.raises(structio.Error, match="takes an executor or its class, not 'host'"):
        structio.register_executor(name, "host")
    with pytest.raises(structio.Error, match="takes a name first"):
        structio.register_executor(Host, name)
