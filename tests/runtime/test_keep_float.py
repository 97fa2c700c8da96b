"""`Options(keep_float=...)` leaves the named submodules exact, and only those."""

import pytest
import torch
from torch import nn

import structio
from structio import Int8, Options, inferenceModel


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.head2 = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.head(x), self.head2(x)

    def again(self, x):
        return self.head(x), self.head2(x)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Branches(), Branches()

    def forward(self, x):
        return *self.left(x), *self.right(x)

    def in_python(self, x):
        return *self.left(x), *self.right(x)


def exact(results, expected):
    """Say for each result whether it has float32's accuracy."""
    errors = [(a - b).abs().max() for a, b in zip(results, expected, strict=True)]
    assert max(errors) < 0.2
    return [bool(error < 1e-5) for error in errors]


@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
@pytest.mark.parametrize("precision", ["int8", "bfloat16", "samples"])
def test_the_named_submodules_alone_stay_exact(precision, executor):
    model, x = Outer(), torch.randn(4, 256)
    precision = Int8([x]) if precision == "samples" else precision
    options = Options(executor, precision=precision, keep_float=["left", "right.head"])
    assert exact(inferenceModel(model, options)(x), model(x)) == [True, True, True, False]


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(["right"], [False, False, True, True]), (["left.head2"], [False, True, False, False])],
)
def test_submodules_that_a_method_calls_are_told_apart(names, wanted):
    model, x = Outer(), torch.randn(4, 256)
    compiled = inferenceModel(model, Options(precision="int8", dynamic=True, keep_float=names))
    assert exact(compiled.in_python(x), model(x)) == wanted


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("when", ["saving", "loading", "both"])
def test_the_names_hold_for_a_file_and_its_parts(precision, when, tmp_path):
    model, x, path = Outer(), torch.randn(4, 256), tmp_path / "model.structio"
    chosen = {"precision": precision, "keep_float": ["left.head", "right.head2"]}
    methods = ["left.again", "right"]
    compiled = inferenceModel(
        model, Options(methods=methods, **{} if when == "loading" else chosen)
    )
    compiled(x), compiled.left.again(x), compiled.right(x)
    compiled.save(path)
    loaded = structio.load(path, Options(**{} if when == "saving" else chosen))
    for results in (loaded(x), (*loaded.left.again(x), *loaded.right(x))):
        assert exact(results, model(x)) == [True, False, False, True]


def test_an_export_keeps_them_too():
    model, x = Branches(), torch.randn(4, 256)
    options = Options(precision="int8", keep_float=["head"])
    program = structio.export(inferenceModel(model, options), x).program
    assert exact(program.module()(x), model(x)) == [True, False]


def test_weights_that_are_used_without_a_call():
    class Borrower(Branches):
        def forward(self, x):
            return x @ self.head.weight.T, self.head2.forward(x)

    model, x = Borrower(), torch.randn(4, 256)
    for name, wanted in (("head", [True, False]), ("head2", [False, True])):
        compiled = inferenceModel(model, Options(precision="int8", keep_float=[name]))
        assert exact(compiled(x), model(x)) == wanted


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("name", ["head", "head2"])
def test_weights_that_are_combined_with_others(name, precision):
    class Joiner(Branches):
        def forward(self, x):
            return [nn.functional.linear(x, torch.cat([self.head.weight, self.head2.weight]))]

    model, x = Joiner(), torch.randn(4, 256)
    compiled = inferenceModel(model, Options(precision=precision, keep_float=[name]))
    assert exact(compiled(x), model(x)) == [True]


def test_a_submodule_may_be_named_by_any_of_its_paths():
    model, x = Outer(), torch.randn(4, 256)
    model.right.head2 = model.left.head
    for name in ("left.head", "right.head2"):
        compiled = inferenceModel(model, Options(precision="int8", keep_float=[name]))
        assert exact(compiled(x), model(x)) == [True, False, False, True]


def test_wrong_names_are_refused(tmp_path):
    with pytest.raises(structio.Error, match=r"names 'left\.haed'.*Did you mean 'left\.head'"):
        inferenceModel(Outer(), Options(precision="int8", keep_float=["left.haed"]))
    with pytest.raises(structio.Error, match="keep_float takes a list of names"):
        Options(keep_float="left")
    with pytest.raises(structio.Error, match="needs a model that is a module"):
        inferenceModel(torch.relu, Options(keep_float=["left"]))
    compiled = inferenceModel(Outer())
    compiled(torch.randn(4, 256))
    compiled.save(tmp_path / "model.structio")
    with pytest.raises(structio.Error, match="names 'middle'"):
        structio.load(tmp_path / "model.structio", Options(keep_float=["middle"]))


def test_a_file_in_int8_takes_no_other_names(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    compiled = structio.inferenceModel(model, structio.Options(precision="int8"))
    compiled.compileAndExport(tmp_path, torch.randn(2, 256))
    with pytest.raises(structio.Error, match="in int8 already"):
        structio.load(tmp_path, structio.Options(keep_float=["0"]))
