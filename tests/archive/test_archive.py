import collections
import dataclasses
import enum
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn

import structio
from structio import ArchiveError, Bucket, Options, inferenceModel
from tests.archive.manifests import VERSION_1, rewrite_manifest
from tests.helpers import Fn, assert_matches_eager, assert_same

Pair = collections.namedtuple("Pair", "low high")
UNSET = object()


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Batch:
    data: torch.Tensor
    scale: float


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.structio"


def reloaded(model, path, *args, options=None, **kwargs):
    inferenceModel(model, options).compileAndExport(path, *args, **kwargs)
    return structio.load(path)


def test_structures_constants_and_defaults_survive(path):
    def model(batch, table, bias=torch.ones(2), *, mode=Mode.FAST, flag=UNSET):  # noqa: B008
        total = batch.data * batch.scale + bias + torch.from_numpy(table[1, "b"])
        extras = collections.defaultdict(list, {None: [b"\0", float("nan"), np.float32(2), 1j]})
        return Pair(total.t(), mode), extras, total.max(0), total.shape, flag is UNSET

    def arguments():
        return Batch(randn(3, 2), 0.5), {(1, "b"): np.random.rand(2).astype("f4")}

    assert_matches_eager(reloaded(model, path, *arguments()), model, *arguments())


def test_a_default_that_is_told_by_its_identity_is_never_mistaken(path):
    usual = torch.ones(2)

    def model(x, bias=usual):
        return x if bias is usual else x + bias

    assert_matches_eager(loaded := reloaded(model, path, randn(2)), model, randn(2))
    with pytest.raises(structio.TraceError, match="which of the model's tensors bias is"):
        loaded(randn(2), torch.ones(2))


def test_runs_in_a_new_process_without_the_source(path):
    model = Fn(lambda m, d: {"y": m.layer(d["x"]).relu()}, layer=nn.Linear(3, 2))
    reloaded(model, path, {"x": randn(1, 3)})
    code = (
        "import sys, structio, torch\n"
        "print(structio.load(sys.argv[1])({'x': torch.ones(1, 3)})['y'].tolist())"
    )
    text = subprocess.run(
        [sys.executable, "-c", code, path], capture_output=True, check=True
    ).stdout
    assert_same(torch.tensor(json.loads(text)), model({"x": torch.ones(1, 3)})["y"].detach())


def test_every_signature_and_variant_is_kept_for_any_executor_and_mode(path):
    def model(x):
        return x * 2 if x.sum() > 0 else x - 1

    compiled = inferenceModel(model, Options(max_signatures=2))
    inputs = [torch.ones(2), -torch.ones(2), torch.ones(3) * 2]
    for x in inputs:
        compiled(x)
    compiled.save(path)
    loaded = structio.load(path, Options(executor="simulator"))
    assert loaded.isCompiled()
    with torch.inference_mode():
        for x in inputs:
            assert_matches_eager(loaded, model, x * 3)
    assert loaded.cycleCount() > 0
    loaded.destroy()
    assert_matches_eager(loaded, model, inputs[0])
    with pytest.raises(structio.TraceError, match=r"loaded from a file.*test_archive.py:\d+"):
        loaded(-torch.ones(3))
    with pytest.raises(structio.SignatureError, match=r"(?s)Shape mismatch.*loaded from a file"):
        loaded(torch.ones(4))


def test_effects_and_state_carry_on(path):
    def body(m, x, log):
        m.total += x
        m.last = (m.last[0] + x, m.last[1] * 2)
        log["seen"] = x.mul_(2) + m.total
        return m.last[0] + m.last[1]

    model = Fn(body, total=torch.zeros(2), last=(torch.zeros(2), torch.ones(2)))
    loaded = reloaded(model, path, randn(2), {})
    for _ in range(3):
        assert_matches_eager(loaded, model, randn(2), {})
    loaded.save(path)
    assert_matches_eager(structio.load(path), model, randn(2), {})


def test_python_state_is_refused_by_name(path):
    def body(m, x):
        m.step += 1
        return x * m.step

    with pytest.raises(ArchiveError, match=r"it changes model\.step"):
        reloaded(Fn(body, step=0), path, randn(2))
    assert not list(path.parent.iterdir())


def test_a_model_changed_since_its_trace_is_not_saved_stale(path):
    model = Fn(lambda m, x: m.layer(x) * m.gain, gain=2, layer=nn.Linear(2, 2))
    compiled = inferenceModel(model)
    compiled(randn(2))
    model.layer.weight = nn.Parameter(randn(2, 2))
    compiled.save(path)
    assert_matches_eager(structio.load(path), model, randn(2))
    model.gain = 3
    with pytest.raises(ArchiveError, match=r"model\.gain changed from 2 to 3"):
        compiled.save(path)


def test_loaded_weights_can_be_replaced(path):
    model, other = (nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval() for _ in range(2))
    loaded = reloaded(model, path, randn(1, 3, 4, 4))
    assert_matches_eager(loaded, model, randn(1, 3, 4, 4))
    assert list(loaded.state_dict()) == list(model.state_dict())
    loaded.load_state_dict(other.state_dict())
    assert_matches_eager(loaded, other, randn(1, 3, 4, 4))
    with pytest.raises(structio.Error, match=r"0\.weight is missing"):
        loaded.load_state_dict({})


def test_loading_weights_reports_keys_as_torch_does(path):
    model = nn.Linear(2, 2)
    loaded, given = reloaded(model, path, randn(2)), {"bias": randn(2), "other": randn(1)}
    ours, theirs = (each.load_state_dict(given, strict=False) for each in (loaded, model))
    assert (ours.missing_keys, ours.unexpected_keys) == tuple(theirs) == (["weight"], ["other"])
    assert_matches_eager(loaded, model, randn(2))
    with pytest.raises(structio.Error, match=r"bias is not a tensor of shape \[2\]"):
        loaded.load_state_dict({"bias": 1}, strict=False)
    loaded.save(path)
    assert list(structio.load(path).state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("name", ["weight", "training", "head"])
def test_a_loaded_model_refuses_changes_that_it_could_not_follow(path, name):
    model = nn.Linear(2, 2)
    loaded = reloaded(model, path, randn(2))
    for target in (loaded, loaded.model):
        with pytest.raises(structio.Error, match=f"Cannot change '{name}'.*load_state_dict"):
            setattr(target, name, nn.ReLU())
        with pytest.raises(structio.Error, match="Cannot change"):
            delattr(target, name)
    assert_matches_eager(loaded, model, randn(2))


def test_the_path_can_be_given_by_name_unless_the_model_takes_that_name(path):
    inferenceModel(nn.ReLU()).compileAndExport(filename=path, input=randn(2), export_model=False)
    assert_matches_eager(structio.load(path), nn.ReLU(), randn(2))
    loaded = reloaded(lambda x, filename: x * len(filename), path, randn(2), filename="abc")
    assert loaded(torch.ones(2), filename="abc").tolist() == [3, 3]


def test_options_can_be_edited_as_in_poptorch(path):
    def edit(options):
        assert options.defaultOutputMode()
        assert not options.outputMode(structio.OutputMode.All).defaultOutputMode()
        options.executor = "simulator"

    reloaded(nn.ReLU(), path, randn(2))
    for loaded in (structio.load(path, edit), structio.load(filename=path, edit_opts_fn=edit)):
        loaded(randn(2))
        assert loaded.cycleCount() > 0
    with pytest.raises(structio.Error, match="either options or edit_opts_fn"):
        structio.load(path, Options(), edit_opts_fn=edit)


@pytest.mark.parametrize(
    "name",
    ["x" * 300, "x" * 300 + "/a", "x/" * 3000, "a\0b", "loop", "loop/a", 3],
    ids=range(7),
)
def test_a_name_that_no_file_can_have_is_an_archive_error(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.symlink("loop/inside", "loop")
    with pytest.raises(ArchiveError, match="Cannot write"):
        reloaded(nn.ReLU(), name, randn(2))
    with pytest.raises(ArchiveError, match="Cannot read"):
        structio.load(name)


def test_a_folder_that_cannot_be_searched_is_an_archive_error(path, monkeypatch):
    compiled = inferenceModel(nn.ReLU())
    compiled.compileAndExport(path, randn(2))

    def refuse(*args, **kwargs):
        raise PermissionError(13, "Permission denied")

    # Permissions do not stop root, so this stands in for a folder of mode 0.
    with monkeypatch.context() as patch:
        for name in ("is_dir", "exists", "mkdir", "unlink"):
            patch.setattr(Path, name, refuse)
        for action in (compiled.save, structio.load):
            with pytest.raises(ArchiveError, match="Permission denied"):
                action(path)


def test_eval_returns_the_wrapper_unless_it_comes_too_late(path):
    loaded = reloaded(nn.Linear(2, 2), path, randn(2))
    assert loaded.eval() is loaded
    with pytest.raises(structio.Error, match="saved in training mode"):
        reloaded(nn.Dropout(), path, randn(2)).eval()


def test_batching_and_buckets_are_kept(path):
    model = nn.Linear(3, 2)
    loaded = reloaded(model, path, randn(4, 3), options=Options().deviceIterations(2))
    assert_matches_eager(loaded, model, randn(4, 3))
    with pytest.raises(structio.Error, match="device_iterations=2"):
        structio.load(path, Options().deviceIterations(4))
    loaded = reloaded(
        model, path, randn(3, 3), options=Options(buckets=[Bucket({"input": 0}, [2, 8])])
    )
    for rows in range(1, 9):
        assert_matches_eager(loaded, model, randn(rows, 3))


def test_missing_class_is_named_and_can_be_passed(path):
    reloaded(lambda x: Pair(x + 1, 2), path, randn(2))
    rewrite_manifest(
        path, lambda m: m["variants"][0]["result"]["nodes"][1][1].__setitem__(0, "this")
    )
    with pytest.raises(ArchiveError, match=r"needs this\.Pair, which is not loaded"):
        structio.load(path)
    assert "this" not in sys.modules
    assert type(structio.load(path, classes=[Pair])(randn(2))) is Pair


@pytest.mark.parametrize(
    ("operation", "kwargs"),
    [
        ("aten.from_file.default", {}),
        ("aten.save.default", {}),
        ("aten.add_.Tensor", {}),
        ("aten.add.Tensor", {"alpha=print(1), other": 1}),
        ("load_library.__call__.__call__", {}),
        ("os.system", {}),
    ],
)
def test_a_file_can_name_only_tensor_operations(path, operation, kwargs):
    reloaded(lambda x: x + 1, path, randn(2))

    def edit(manifest):
        node = manifest["variants"][0]["program"]["operations"][0]
        node[0], node[2] = operation, kwargs

    rewrite_manifest(path, edit)
    with pytest.raises(ArchiveError):
        structio.load(path)


def test_a_file_cannot_create_an_object_with_a_finaliser(path):
    reloaded(lambda x: Batch(x + 1, 2.0), path, randn(2))
    rewrite_manifest(
        path,
        lambda m: m["variants"][0]["result"]["nodes"][1].__setitem__(1, ["subprocess", "Popen"]),
    )
    with pytest.raises(ArchiveError, match="holds Popen as a object"):
        structio.load(path)


def test_any_cut_or_flipped_bit_is_an_archive_error(path):
    reloaded(nn.Linear(2, 2), path, randn(2))
    whole, choose = path.read_bytes(), random.Random(0)
    for position in [*range(60), *range(60, len(whole), 7), len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << choose.randrange(7)
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ArchiveError):
                structio.load(path)


def test_foreign_newer_and_absent_files_are_told_apart(path):
    with pytest.raises(ArchiveError, match="No such file"):
        structio.load(path)
    torch.save({"a": randn(2)}, path)
    with pytest.raises(ArchiveError, match="not a structio archive"):
        structio.load(path)
    path.write_bytes(b"STRUCTIO\3\0\0\0" + VERSION_1.read_bytes()[12:])
    with pytest.raises(ArchiveError, match="format version 3"):
        structio.load(path)


def test_a_file_of_version_1_still_runs():
    loaded = structio.load(VERSION_1)
    batch = {"x": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "scale": 2}
    result = loaded(batch)
    expected = (torch.tensor([[7.0, 17.0], [11.0, 37.0]]), "positive", [torch.tensor([1.0])])
    assert_same(result, expected)
    assert_same(batch["seen"], torch.tensor(10.0))
    assert_same(loaded({"x": -batch["x"], "scale": 2})[1:], ("negative", [torch.tensor([2.0])]))


def test_killing_a_save_leaves_the_earlier_file_whole(path):
    model = nn.Linear(2, 2)
    reloaded(model, path, randn(2))
    code = (
        "import os, sys, time, structio, torch\n"
        "os.fsync = lambda file: time.sleep(60)\n"
        "compiled = structio.inferenceModel(torch.nn.Linear(9, 9))\n"
        "compiled.compileAndExport(sys.argv[1], torch.ones(9))"
    )
    with subprocess.Popen([sys.executable, "-c", code, path]) as process:
        while len(os.listdir(path.parent)) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_matches_eager(structio.load(path), model, randn(2))


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("m.onnx", "structio.export"),
        ("m.PT2", "structio.export"),
        ("m.pte", "structio.export"),
        ("m.pt", "torch.save"),
        ("m.safetensors", "own library"),
    ],
)
def test_an_archive_is_not_written_under_another_formats_name(tmp_path, name, remedy):
    compiled = inferenceModel(nn.ReLU())
    with pytest.raises(ArchiveError, match=remedy):
        compiled.compileAndExport(tmp_path / name, randn(2))
    compiled(randn(2))
    with pytest.raises(ArchiveError, match=remedy):
        compiled.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_save_does_not_hide_a_models_own(tmp_path, path):
    model = Fn(lambda m, x: x * 2, save=lambda folder: (folder / "own").touch())
    compiled = inferenceModel(model)
    compiled(randn(2))
    for name in (tmp_path, tmp_path / "new", tmp_path / "model-1.5"):
        with pytest.raises(ArchiveError, match=r"Fn has a save\(\).*compiled\.model\.save"):
            compiled.save(name)
    compiled.model.save(tmp_path)
    compiled.save(path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.structio", "own"]
    assert_matches_eager(structio.load(path), model, randn(2))


def test_save_makes_folders_and_needs_a_compile(tmp_path):
    compiled = inferenceModel(nn.ReLU())
    with pytest.raises(structio.Error, match="needs a compiled model"):
        compiled.save(tmp_path)
    compiled.compileAndExport(tmp_path / "a" / "b.structio", randn(2))
    compiled.save(tmp_path)
    assert sorted(p.name for p in tmp_path.rglob("*.structio")) == ["b.structio", "model.structio"]
    with pytest.raises(ArchiveError, match="Cannot write"):
        compiled.save(tmp_path / "model.structio" / "inside")
