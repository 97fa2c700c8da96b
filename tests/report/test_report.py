import itertools
import json
from collections import Counter, OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import structio
from structio.executors.simulator import Profile
from tests.executors.simulator.simulating import report_of, simulate


def network():
    body = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
    return nn.Sequential(OrderedDict(body=body, act=nn.ReLU(), head=nn.Linear(64, 2)))


@pytest.fixture(scope="module")
def report():
    return report_of(network(), torch.randn(8, 64))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_tables_add_up_to_the_whole(report):
    for table in (report.by_operation(), report.by_module(), report.by_module(depth=1)):
        cycles = [row.cycles for row in table.values()]
        assert cycles == sorted(cycles, reverse=True)
        assert sum(cycles) == report.cycles
        assert sum(row.flops for row in table.values()) == report.flops
    assert report.by_operation()["aten.linear"].calls == 13
    assert report.by_module()["body.3"].flops == 2 * 8 * 64 * 64
    assert set(report.by_module(depth=1)) == {"body", "act", "head", "(transfers)"}


def test_iterations_follow_one_another_and_replicas_run_side_by_side(report):
    compiled, simulator = simulate(network(), device_iterations=3, replication_factor=2)
    compiled(torch.randn(48, 64))
    assert simulator.cycleCount() == report.cycles
    assert compiled.cycleCount() == 3 * report.cycles
    assert compiled.report().latency == pytest.approx(report.latency)
    assert compiled.report().peak_memory_bytes == report.peak_memory_bytes
    assert str(compiled.report()).startswith("Estimate for generic, 3 steps on each of 2 replicas")


def test_reports_add(report):
    large = report_of(network(), torch.randn(512, 64))
    total = report + large + report
    assert (total.steps, len(total.parts)) == (3, 2)
    assert total.cycles == 2 * report.cycles + large.cycles
    assert total.peak_memory_bytes == large.peak_memory_bytes
    assert total.latency == pytest.approx((report.seconds, large.seconds, total.seconds / 3))
    with pytest.raises(structio.Error, match="different profiles cannot be added"):
        report + report_of(torch.neg, torch.randn(2), profile="ipu-gc200")


def test_the_text_fits_a_terminal_and_is_labelled_an_estimate(report):
    lines = str(report).splitlines()
    assert lines[0] == "Estimate for generic, one step"
    assert f"{report.cycles:,} cycles at 1 GHz" in lines[1]
    assert any(line.startswith("(7 more)") for line in lines)
    assert max(map(len, lines)) <= 100


def test_a_notebook_gets_tables(report):
    page = Page(report._repr_html_())
    assert page.tags["table"] == 2 and not page.tags["html"]
    assert "aten.linear" in page.text


def test_the_page_is_whole_by_itself(report, tmp_path):
    report.save(tmp_path / "new folder" / "report.HTML")
    page = Page((tmp_path / "new folder" / "report.HTML").read_text(encoding="utf-8"))
    assert (page.tags["svg"], page.tags["circle"], page.tags["script"]) == (3, 14, 0)
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
    assert all(f"body.{index}" in page.text for index in range(12))
    assert "not measurements" in page.text and "assumed" in page.text


def test_users_names_stay_text(tmp_path):
    name = '<blink onclick="x">é&amp;'
    memories = {name: {"size": "1 GB", "bandwidth": {"value": 1e6, "assumed": name}}}
    profile = Profile.load("generic", name=name, description=name, memories=memories, cache=name)
    report = report_of(
        nn.Sequential(OrderedDict({name: nn.ReLU()})), torch.ones(4), profile=profile
    )
    report.save(tmp_path / "report.html")
    for text in ((tmp_path / "report.html").read_text(encoding="utf-8"), report._repr_html_()):
        page = Page(text)
        assert name in page.text
        assert not page.tags["blink"] and "onclick" not in dict(page.attributes)


def test_the_trace_has_each_replicas_steps_end_to_end(tmp_path):
    compiled, _ = simulate(network(), "ipu-gc200", device_iterations=3, replication_factor=2)
    compiled(torch.randn(12, 64))
    report = compiled.report()
    report.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for pid in (1, 2):
        slices = [event for event in events if event["ph"] == "X" and event["pid"] == pid]
        assert len(slices) == 3 * 16
        for first, second in itertools.pairwise(slices):
            assert first["ts"] + first["dur"] == pytest.approx(second["ts"])
        assert slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(report.seconds * 1e6, abs=1e-3)
    assert slices[1]["args"]["module"] == "body.0"
    assert max(e["args"]["bytes"] for e in events if e["ph"] == "C") == report.peak_live_bytes


@pytest.mark.parametrize("model", [lambda x: None, lambda x: x, lambda x: x[:0] + 1])
def test_a_program_that_does_nothing_has_every_form(model, tmp_path):
    report = report_of(model, torch.randn(2))
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "trace.json")
    assert "0 FLOP" in str(report)
    assert "No operation does arithmetic" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_path_that_cannot_be_saved_to(report, tmp_path):
    with pytest.raises(structio.Error, match=r"saved as \.html or \.json"):
        report.save(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(structio.Error, match="cannot be written"):
        report.save(tmp_path / "folder.html")
