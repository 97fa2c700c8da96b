import dataclasses
import json
import pickle
import re

import pytest
import torch

from structio.errors import Error
from structio.executors.simulator import Memory, Profile, Simulator
from structio.executors.simulator.profile_files import shipped_profiles

aten = torch.ops.aten

BOARD = {
    "clock": "400 MHz",
    "memories": {"sram": {"size": "1.5 MiB", "bandwidth": "3.2GB/s"}},
    "weights_in": "sram",
    "activations_in": "sram",
    "host_bandwidth": 1e9,
    "macs_per_cycle": {"float32": {"value": 64, "published": "The data sheet."}},
    "vector_per_cycle": 4,
}


def write(path, values, encoding="utf-8"):
    path.write_text(json.dumps(values, indent=1), encoding=encoding, newline="\r\n")
    return path


def test_the_shipped_profiles():
    assert shipped_profiles() == ["ascend-910b3", "ethos-u55", "ethos-u85", "generic", "ipu-gc200"]


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_shipped_figure_has_a_basis_and_a_source(name):
    profile = Profile.load(name)
    assert profile.name == name
    assert {"clock", "host_bandwidth", "vector_per_cycle"} <= {f.name for f in profile.figures}
    for figure in profile.figures:
        assert figure.basis in ("published", "derived", "assumed")
        assert figure.source, figure


@pytest.mark.parametrize(
    ("name", "dtype", "peak"),
    [
        ("ipu-gc200", torch.float16, 250e12),
        ("ipu-gc200", torch.float32, 62.5e12),
        ("ethos-u55", torch.int8, 0.256e12),
        ("ethos-u85", torch.int8, 4.096e12),
        ("ascend-910b3", torch.float16, 294.9e12),
        ("ascend-910b3", torch.int8, 589.8e12),
    ],
)
def test_rates_give_each_chips_peak(name, dtype, peak):
    profile = Profile.load(name)
    assert 2 * profile.macs_per_cycle[dtype] * profile.clock == pytest.approx(peak, rel=0.005)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spell", [str, lambda path: path])
def test_a_users_file(tmp_path, encoding, spell):
    profile = Simulator(spell(write(tmp_path / "my board.json", BOARD, encoding))).profile
    assert profile.name == "my board"
    assert profile.clock == 400e6
    assert profile.memories == {"sram": Memory(3 << 19, 3.2e9)}
    assert profile.macs_per_cycle == {torch.float32: 64}
    figures = {figure.name: figure[2:] for figure in profile.figures}
    assert figures["macs_per_cycle.float32"] == ("published", "The data sheet.")
    assert figures["clock"] == ("assumed", "")


def test_a_file_extends_a_shipped_profile_or_a_neighbour(tmp_path):
    write(tmp_path / "base.json", {"extends": "ethos-u85", "memories": {"sram": {"size": "1 MiB"}}})
    write(tmp_path / "board.json", {"extends": "base.json", "cache": None})
    profile = Profile.load(tmp_path / "board.json")
    assert profile.memories["sram"] == Memory(1 << 20, 32e9)
    assert profile.cache is None
    assert profile.clock == 1e9


def test_a_changed_figure_loses_its_source_and_its_neighbours_keep_theirs():
    profile = Profile.load("ipu-gc200", clock="1.85 GHz", narrow={"float64": None})
    basis = {figure.name: figure.basis for figure in profile.figures}
    assert (basis["clock"], basis["narrow.int64"]) == ("assumed", "published")
    assert profile.narrow == {torch.int64: torch.int32}


def test_a_profile_is_built_in_python_copied_and_pickled():
    profile = Profile(**BOARD | {"name": "board", "macs_per_cycle": {torch.int8: 64}})
    assert dataclasses.replace(profile, clock="1 GHz").clock == 1e9
    assert pickle.loads(pickle.dumps(Simulator(profile))).profile == profile


def test_operations_are_named_in_any_usual_spelling():
    names = ["relu", "aten::add", "torch.ops.aten.mul.Tensor", "aten.conv*"]
    profile = Profile.load("generic", operations=names, unsupported=["conv3d"])
    for op in (aten.relu.default, aten.add.Scalar, aten.mul.Tensor, aten.conv2d.default):
        assert profile.runs(op)
    for op in (aten.mul.Scalar, aten.addmm.default, aten.conv3d.default):
        assert not profile.runs(op)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clok": 1}, "unknown field 'clok' (did you mean 'clock'?)"),
        ({"clock": None}, "lacks clock"),
        ({"clock": "3 GB"}, "clock takes a number, or text with a unit (Hz, kHz, MHz, GHz, THz)"),
        ({"clock": True}, "clock takes a number"),
        ({"clock": float("nan")}, "clock takes a number"),
        ({"clock": 0}, "clock must be above 0, not 0"),
        ({"clock": {"value": 1, "guessed": "x"}}, "may have one of published, derived, assumed"),
        ({"efficiency": 80}, "efficiency must be at most 1"),
        ({"memories": {"sram": {"size": 1}}}, "memories sram lacks bandwidth"),
        ({"memories": {"sram": {"size": "1,5 MB", "bandwidth": 1}}}, "sram size takes a number"),
        ({"memories": {"sram": {"size": 1, "bandwidth": "1 Gb/s"}}}, "not '1 Gb/s'"),
        ({"weights_in": "flash"}, "weights_in is 'flash', but its memories are sram"),
        ({"dtypes": ["fp16"]}, "dtypes names 'fp16', which is not a dtype"),
        ({"dtypes": "int8"}, "dtypes takes a list"),
        ({"narrow": {"int64": "float32"}}, "another kind of number"),
        ({"tile": [8, 8]}, "tile takes three integers"),
        ({"unsupported": ["softmx"]}, "'softmx', which is not an ATen operation"),
        ({"extends": "board.json"}, "extends itself"),
        ({"extends": "ethos-u65"}, "neither a shipped profile nor a file"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, change, message):
    with pytest.raises(Error, match=re.escape(message)):
        Simulator(write(tmp_path / "board.json", BOARD | change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"extends": "generic",\n}', "cannot be read as JSON.* line [12]"),
        ("", "cannot be read as JSON"),
        ("[]", "must hold one JSON object"),
        ('{"clock": 1, "clock": 2}', "'clock' is given twice"),
    ],
)
def test_a_file_that_is_not_a_profile(tmp_path, text, message):
    (tmp_path / "board.json").write_text(text)
    with pytest.raises(Error, match=message):
        Simulator(tmp_path / "board.json")


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(Error, match=r"Did you mean 'ethos-u55'\? The shipped profiles are ascend"):
        Simulator("Ethos_U55")
    with pytest.raises(Error, match="a name, a Profile or the path of a JSON file, not 3"):
        Simulator(3)
