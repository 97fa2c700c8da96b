"""Every example in the README and the docs runs, and their links and names hold."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

import structio
from structio import poptorch_names

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text()
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), vars(module))


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(
            path, id=path.name, marks=[pytest.mark.slow] * ("from_pretrained" in path.read_text())
        )
        for path in EXAMPLES
    ],
)
def test_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    members = (name for cls in (structio.CompiledModel, structio.Options) for name in vars(cls))
    names = [*structio.__all__, *(name for name in members if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)] == []


def test_migration_page_lists_every_omitted_name():
    text = (ROOT / "docs" / "poptorch.md").read_text()
    omitted = poptorch_names.OMITTED_GLOBALS | poptorch_names.OMITTED_OPTIONS
    assert sorted(n for n in omitted | poptorch_names.OMITTED_METHODS if f"`{n}`" not in text) == []
