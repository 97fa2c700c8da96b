"""What an ONNX file adds to the executor's translation: names, and checks that fail the run."""

import onnx
import onnxruntime
import pytest
import torch
from torch import randn, tensor
from torch.export import Dim

import structio
from structio.archive import container
from structio.exporting import onnx_file
from tests.exporting.runners import open_file
from tests.helpers import Fn, assert_same

PASSED = tensor(True)


def saved(path, model, *args, **options):
    structio.export(structio.inferenceModel(model, structio.Options(**options)), *args).save(path)
    run = open_file(path)
    return lambda *inputs: run(inputs)


def shapes(path):
    graph = onnx.load(path).graph
    return {
        end.name: [d.dim_param or d.dim_value for d in end.type.tensor_type.shape.dim]
        for end in (*graph.input, *graph.output)
    }


def test_inputs_may_have_the_names_of_weights_and_of_inner_values(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(randn(3))

        def forward(self, gain, val_0, w0, x0):
            return (gain * self.gain + 1 - val_0) * w0[x0]

    model, args = Model(), (randn(3), randn(3), randn(4), tensor([0, 3, 1]))
    run = saved(tmp_path / "m.onnx", model, *args)
    names = [value.name for value in onnx.load(tmp_path / "m.onnx").graph.input]
    assert names == ["gain", "val_0", "w0", "x0"]
    assert_same(run(*args), [model(*args).detach(), PASSED], 1e-6)


def test_sizes_of_one_name_must_be_equal_although_they_would_broadcast(tmp_path):
    rows = Dim("rows", max=9)
    dynamic = {"a": [rows], "b": [rows]}
    run = saved(tmp_path / "m.onnx", lambda a, b: a + b, randn(3), randn(3), dynamic=dynamic)
    a, b = randn(2, 5)
    assert_same(run(a, b), [a + b, PASSED], 1e-6)
    for lengths in [(5, 1), (1, 5), (10, 10)]:
        with pytest.raises(Exception, match="The sizes of the inputs are not as"):
            run(*map(randn, lengths))


def test_an_index_is_checked_and_a_scalar_result_stays_one(tmp_path):
    run = saved(tmp_path / "m.onnx", lambda x, i: (x[i], x.sum()), randn(3), tensor([1]))
    x = randn(3)
    assert_same(run(x, tensor([-1])), [x[-1:], x.sum(), PASSED], 1e-6)
    with pytest.raises(Exception, match="an index is out of range"):
        run(x, tensor([3]))


def test_inputs_weights_and_results_may_have_no_elements(tmp_path):
    model = Fn(lambda m, x, none: (torch.cat([x, none, m.none]), none), none=randn(0, 2))
    args = randn(3, 2), randn(0, 2)
    assert_same(saved(tmp_path / "m.onnx", model, *args)(*args), list(model(*args)), 0)


def test_only_a_file_with_checks_has_a_last_output_for_them(tmp_path):
    exported = structio.export(structio.inferenceModel(lambda x, i: x[i]), randn(3), tensor([1]))
    exported.save(tmp_path / "m.onnx")
    assert exported.output_names == ["output"]
    assert shapes(tmp_path / "m.onnx") == {"x": [3], "i": [1], "output": [1], "checks_passed": []}
    with pytest.raises(Exception, match="an index is out of range"):
        feeds = {"x": randn(3).numpy(), "i": tensor([-4]).numpy()}
        onnxruntime.InferenceSession(tmp_path / "m.onnx").run(exported.output_names, feeds)
    y = randn(1)
    for outputs in ([y], [y, PASSED], [y.numpy(), PASSED.numpy()]):
        assert_same(exported.rebuild_outputs(outputs), y)
    with pytest.raises(structio.SignatureError, match="fail one of its checks"):
        exported.rebuild_outputs([y, ~PASSED])
    with pytest.raises(structio.SignatureError, match="a list of 1 tensors"):
        exported.rebuild_outputs([y, y])

    saved(tmp_path / "m.onnx", lambda checks_passed, i: checks_passed[i], randn(3), tensor([1]))
    assert [*shapes(tmp_path / "m.onnx")][-1] == "checks_passed_2"
    saved(tmp_path / "m.onnx", lambda x: x + 1, randn(3))
    assert [*shapes(tmp_path / "m.onnx")] == ["x", "output"]


def test_equal_sizes_have_one_name(tmp_path):
    kernel = randn(2, 2, 3)

    def model(a, b, c):
        assert a.shape[2] == b.shape[0]
        same, short = (torch.conv1d(a, kernel, padding=padding) for padding in (1, 0))
        return same, short, short * 2, torch.cat([b, c], 1)

    saved(tmp_path / "m.onnx", model, randn(3, 2, 5), randn(5, 4), randn(5, 6), dynamic=True)
    assert shapes(tmp_path / "m.onnx") == {
        "a": ["a_0", "a_1", "a_2"],
        "b": ["a_2", "b_1"],
        "c": ["a_2", "c_1"],
        "output_0": ["a_0", 2, "a_2"],
        "output_1": ["a_0", 2, "output_1_2"],
        "output_2": ["a_0", 2, "output_1_2"],
        "output_3": ["a_2", "output_3_1"],
        "checks_passed": [],
    }


def test_a_size_that_a_check_fixes_is_still_checked(tmp_path):
    def model(x):
        return sum(x.unbind(1)) * 2

    with pytest.warns(RuntimeWarning, match="refuse some sizes in dimension 1"):
        run = saved(tmp_path / "m.onnx", model, randn(3, 1), dynamic=True)
    x = randn(5, 1)
    assert_same(run(x), [x[:, 0] * 2, PASSED])
    with pytest.raises(Exception, match=r"another path|queeze|Split|INVALID"):
        run(randn(5, 2))


def test_the_trial_run_opens_a_file_that_is_closed(tmp_path, monkeypatch):
    files, closed, trial = [], [], onnx_file._runner

    def remembering(path, mode):
        files.append(path.open(mode))
        return files[-1]

    monkeypatch.setattr(container, "open", remembering, raising=False)
    monkeypatch.setattr(
        onnx_file, "_runner", lambda *a: closed.append(files[0].closed) or trial(*a)
    )
    saved(tmp_path / "m.onnx", lambda x: x + 1, randn(3))
    assert closed == [True]
