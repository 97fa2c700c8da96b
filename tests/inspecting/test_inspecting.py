"""`python -m structio inspect`, on good files and bad ones."""

import collections
import json
import os
import random
import re
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn, ones
from torch.export import Dim

import structio
from structio.__main__ import main
from tests.archive.manifests import rewrite_manifest

ARCHIVES = Path(__file__).parent.parent / "archive"
SUFFIXES = [".structio", ".pt2", ".onnx", pytest.param(".pte", marks=pytest.mark.slow)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(1))

    def forward(self, batch):
        x = batch["x"]
        self.total += 1
        y = self.head(x if x.shape[0] % 2 == 0 else None)
        return {"logits": y if x.sum() > 0 else -y}


@pytest.fixture(scope="module", params=SUFFIXES)
def good(request, tmp_path_factory):
    if request.param == ".pte":
        pytest.importorskip("executorch.runtime", exc_type=ImportError)
    options = structio.Options(dynamic={"batch": {0: Dim("rows", min=2, max=8)}})
    compiled, batch = structio.inferenceModel(Tagger(), options), {"x": ones(4, 4) * 2}
    path = tmp_path_factory.mktemp("good") / f"model{request.param}"
    if request.param == ".structio":
        compiled(batch)
        compiled.save(path)
    else:
        structio.export(compiled, batch).save(path)
    return path


@pytest.fixture
def run(capsys):
    def run(path):
        capsys.readouterr()
        status = main(["inspect", str(path)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def shown(run):
    """Return the text for a file, with single spaces between its columns."""

    def shown(path):
        status, out, err = run(path)
        assert (status, err) == (0, "")
        return re.sub(" +", " ", out)

    return shown


@pytest.fixture
def refused(run):
    def refused(path):
        status, out, err = run(path)
        assert (status, out, err.count("\n")) == (1, "", 1)
        return err

    return refused


def test_a_file_is_described_whatever_its_name(good, shown, tmp_path):
    (tmp_path / "renamed.bin").write_bytes(good.read_bytes())
    text = shown(tmp_path / "renamed.bin")
    assert re.search(r"Takes\n batch(\['x'\]|_x) float32\[rows, 4\]\n", text)
    assert re.search(r"Returns\n \S*logits\S* float32\[rows, 3\]\n", text)
    assert "Changes\n total\n" in text or "new_total float32[1], the next total\n" in text
    assert "Sizes\n rows 2 to 8\n" in text
    line = Tagger.forward.__code__.co_firstlineno + 3
    assert re.search(rf"\(batch\S+\.shape\[0\] % 2\) == 0 at \S+test_inspecting.py:{line}\n", text)
    assert re.search(rf"\(sum\(batch\S+\) > 0\) == True at \S+:{line + 1}\n", text)
    assert re.search(r"batch\S+\.shape\[0\] <= 8 declared\n", text)
    assert " head.weight float32[3, 4]\n head.bias float32[3]\n" in text


def test_a_transposed_result_shows_its_sizes(shown, tmp_path):
    compiled = structio.inferenceModel(
        lambda x: (x + 1).movedim(0, 2), structio.Options(dynamic=True)
    )
    compiled(torch.ones(2, 3, 4))
    compiled.save(tmp_path / "m.structio")
    assert " output float32[x_1, x_2, x_0]\n" in shown(tmp_path / "m.structio")


def test_a_negative_base_stands_in_brackets(shown, tmp_path):
    options = structio.Options(dynamic=True)
    compiled = structio.inferenceModel(lambda x: x * (-2) ** len(x), options)
    structio.export(compiled, ones(3)).save(tmp_path / "m.pt2")
    assert "(-2.0) ** x.shape[0]" in str(shown(tmp_path / "m.pt2"))


def test_both_versions_of_archives(shown):
    text = shown(ARCHIVES / "version_1.structio")
    assert "Takes\n batch['x'] float32[2, 2]\n batch['scale'] = 2\n bias float32[2]\n" in text
    assert "(sum(batch['x']) > 0) == True at tiny.py:12\n" in text
    text = shown(ARCHIVES / "version_2.structio")
    assert "Takes\n x float32[x_0, x_1]\n n any int\n" in text
    assert " output[0] float32[x_0, 2]\n output[1] float32[?, ?]\n output[2] a number\n" in text
    assert "n.item() >= 0 at model.py:10\n" in text
    assert "Scaled.scale, the part 'scale'" in text
    assert "Weights: 2 values in 8 bytes\n weight float32[2]\n" in text


def test_an_archives_signatures_paths_and_options(shown, tmp_path):
    def model(x, mode=None):
        return x if mode else x * 2 if x.sum() > 0 else -x

    compiled = structio.inferenceModel(model, structio.Options(dynamic=True, random_seed=7))
    for call in ([ones(2)], [-ones(2)], [ones(2), torch.float16]):
        compiled(*call)
    compiled.save(tmp_path / "model.structio")
    text = shown(tmp_path)
    assert re.findall(r"(?:signature|Path) \d of \d", text) == [
        *("signature 1 of 2", "Path 1 of 2", "Path 2 of 2", "signature 2 of 2", "Path 1 of 1")
    ]
    for expected in ("> 0) == True", "> 0) == False", "mode = torch.float16", "random_seed 7"):
        assert expected in text
    assert text.count("output float32[x_0]") == 2


def test_an_archive_with_batching_says_that_its_shapes_are_a_steps(shown, tmp_path):
    compiled = structio.inferenceModel(nn.Linear(4, 2), structio.Options(device_iterations=2))
    compiled.compileAndExport(tmp_path, ones(6, 4))
    assert re.search(r"(?s)into 2 steps. .* of one step.*input float32\[3, 4\]", shown(tmp_path))


class Reading:
    def __init__(self, values, offset):
        self.values, self.offset = values, offset


class ReadingParser(structio.ICustomArgParser):
    def yieldTensors(self, reading):
        yield reading.values

    def reconstruct(self, reading, tensors):
        return Reading(next(tensors), reading.offset)


def test_a_parsed_object_is_listed_by_its_fields(shown, tmp_path):
    structio.registerCustomArgParser(Reading, ReadingParser())
    try:
        compiled = structio.inferenceModel(lambda r, x: -r.values, structio.Options(dynamic=True))
        compiled.compileAndExport(tmp_path, Reading(x := ones(2), None), x)
    finally:
        structio.registerCustomArgParser(Reading, None)
    fields = "r.values float32[r_values_0]\n r.offset = None\n x float32[r_values_0]"
    assert f"Takes\n r {__name__}.Reading\n {fields}\n\n" in shown(tmp_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="There is no device that is full.")
def test_a_full_disk_gets_one_line(refused, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "Cannot write the description" in refused(ARCHIVES / "version_1.structio")


@pytest.mark.parametrize("count", [2**60, -5])
def test_an_impossible_count_gets_one_line(count, refused, tmp_path):
    def change(manifest):
        manifest["variants"][0]["arguments"]["nodes"][0][4] = count

    path = tmp_path / "model.structio"
    path.write_bytes((ARCHIVES / "version_2.structio").read_bytes())
    rewrite_manifest(path, change)
    assert "a structure is no tree" in refused(path)


def test_an_onnx_file_needs_not_its_external_data(shown, tmp_path):
    path = tmp_path / "model.onnx"
    structio.export(structio.inferenceModel(nn.Linear(64, 64)), ones(1, 64)).save(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
    (tmp_path / "model.data").unlink()
    assert "Weights: 4,160 values" in shown(path)


@torch.library.custom_op("test_inspecting::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


Pair = collections.namedtuple("Pair", "first second")


def test_the_command_needs_no_class_or_operation_of_the_model(tmp_path):
    compiled = structio.inferenceModel(lambda x: {"é": Pair(twice(x), [])})
    compiled.compileAndExport(tmp_path / "model.structio", ones(2))
    done = subprocess.run(
        [sys.executable, "-m", "structio", "inspect", tmp_path / "model.structio"],
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        cwd=ARCHIVES.parent.parent,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"test_inspecting.Pair\n  output\['\\xe9'\]\[0\] +float32\[2\]", done.stdout)


def test_what_is_no_model_gets_one_line(refused, tmp_path):
    assert "No such file" in refused(tmp_path / "missing\n.onnx")
    assert "is a folder" in refused(tmp_path)
    path = tmp_path / "model.onnx"
    huge = struct.pack("<8sIQ32s", b"STRUCTIO", 2, 2**60, b"")
    for data, text in [
        (b"", "is empty"),
        (b"some text", "neither a structio archive nor"),
        (huge, "shorter than its header says"),
        (b"\x08\x0a\x72" + b"\xff" * 8 + b"\x01", "cut short"),
    ]:
        path.write_bytes(data)
        assert text in refused(path)
    torch.save(ones(2), path)
    assert "export() did not write" in refused(path)
    onnx.save(onnx.helper.make_model(onnx.GraphProto()), path)
    assert "export() did not write" in refused(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="There are no named pipes.")
def test_a_pipe_is_not_waited_for(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refused(tmp_path / "pipe")


def test_a_file_that_is_cut_short_says_so(good, refused, tmp_path):
    data = good.read_bytes()
    for length in (10, 60, len(data) // 2, len(data) - 1):
        (tmp_path / "cut").write_bytes(data[:length])
        assert re.search("cut short|shorter than|should have", refused(tmp_path / "cut"))


def test_damage_gives_a_description_or_one_line(good, run, tmp_path):
    choose = random.Random(0)
    for _ in range(60):
        data = bytearray(good.read_bytes())
        for _ in range(8):
            data[choose.randrange(len(data))] = choose.randrange(256)
        (tmp_path / "damaged").write_bytes(data)
        status, out, err = run(tmp_path / "damaged")
        assert (status, bool(out), err.count("\n")) in ((0, True, 0), (1, False, 1))


def _described(path, description):
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("model/extra/structio.json", json.dumps(description))
    return path


def test_a_description_from_an_older_release_is_shown_as_far_as_it_goes(shown, refused, tmp_path):
    tensors = [{"name": "x", "dtype": "float32", "shape": ["rows", None]}]
    sizes = {"rows": {"min": 0, "max": None}}
    old = {"inputs": tensors, "outputs": tensors, "sizes": sizes, "updates": {}}
    text = shown(_described(tmp_path / "old.pt2", old))
    assert "x float32[rows, ?]\n\nSizes\n rows 0 or more\n\nThis file does not list" in text
    for wrong in ([], {**old, "inputs": [3]}, {**old, "weights": tensors}):
        assert "is damaged" in refused(_described(tmp_path / "wrong.pt2", wrong))


def test_text_from_a_file_cannot_steer_the_terminal(shown, tmp_path):
    path = tmp_path / "model.structio"
    path.write_bytes((ARCHIVES / "version_1.structio").read_bytes())
    rewrite_manifest(path, lambda manifest: manifest.update(name="a\x1b[2J\x9b\n\u202e\ud800b"))
    assert r"a\x1b[2J\x9b\n\u202e\ud800b" in shown(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_weights_are_not_read(shown, tmp_path, suffix):
    if suffix == ".pte":
        pytest.importorskip("executorch.runtime", exc_type=ImportError)
    compiled, path = structio.inferenceModel(nn.Linear(1024, 1024)), tmp_path / f"model{suffix}"
    if suffix == ".structio":
        compiled.compileAndExport(path, ones(1, 1024))
    else:
        structio.export(compiled, ones(1, 1024)).save(path)
    tracemalloc.start()
    try:
        assert "Weights: 1,049,600 values in 4,198,400 bytes" in shown(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_each_path_of_an_exported_file_is_listed(suffix, shown, tmp_path):
    options = structio.Options(dynamic={"x": [Dim("rows", min=1)]})
    compiled = structio.inferenceModel(lambda x: x.sum(0) if len(x) > 2 else x * 2, options)
    structio.export(compiled, ones(4)).save(path := tmp_path / f"m{suffix}")
    assert re.search(
        r"(?s)float32\[\.\.\.\].*Path 1 of 2.* > 2 at.*Path 2 of 2.* <= 2 at", shown(path)
    )
