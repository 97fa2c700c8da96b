"""Every example in the README and the docs runs, and their links and names hold."""

import ast
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

import structio
from structio import poptorch_names
from tests.libraries import JOBS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: What a page says that its code prints.
OUTPUT = re.compile(r"^```output\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


def case(path, code):
    """Code that downloads a model is a slow test."""
    marks = [pytest.mark.slow] if "pretrained(" in code else []
    return pytest.param(path, id=path.name, marks=marks)


@pytest.mark.parametrize(
    "page", [case(p, code) for p in PAGES if (code := "".join(BLOCK.findall(p.read_text())))]
)
def test_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text()
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), vars(module))
    printed = capsys.readouterr().out
    for output in OUTPUT.findall(text):
        assert output in printed


@pytest.mark.parametrize("example", [case(path, path.read_text()) for path in EXAMPLES])
def test_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_service_answers_clients_with_small_models():
    service = runpy.run_path(str(ROOT / "docs" / "examples" / "embedding_service.py"))
    models = [JOBS[name](False).model.eval() for name in ("sentence_transformer", "cross_encoder")]
    counts = service["try_out"](*models)["embed"]
    assert counts["hits"] >= 48 + 24
    assert counts["merged"] > 0


def test_quickstart_is_quiet_without_numpy(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('No numpy', name='numpy')")
    done = subprocess.run(
        [sys.executable, ROOT / "docs" / "examples" / "quickstart.py"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")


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


def test_errors_page_quotes_real_messages():
    trees = (ast.parse(path.read_text("utf-8")) for path in (ROOT / "structio").rglob("*.py"))
    constants = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    texts = "\n".join(value for value in constants if isinstance(value, str))
    cells = re.findall(r"^\| (\*.*?) \|", (ROOT / "docs" / "errors.md").read_text("utf-8"), re.M)
    quotes = [quote for cell in cells for quote in re.findall(r"\*(.+?)\*", cell)]
    assert quotes
    assert [q for q in quotes if not all(part.strip() in texts for part in q.split("…"))] == []


def test_architecture_page_names_real_files():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = [p for top in ("structio", "tests") for p in (ROOT / top).rglob("*")]
    known = [path.as_posix() + "/" * path.is_dir() for path in [*paths, ROOT / "tests"]]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert [name for name in named if not any(k.endswith(f"/{name}") for k in known)] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_migration_page_lists_every_omitted_name():
    text = (ROOT / "docs" / "poptorch.md").read_text()
    omitted = poptorch_names.OMITTED_GLOBALS | poptorch_names.OMITTED_OPTIONS
    assert sorted(n for n in omitted | poptorch_names.OMITTED_METHODS if f"`{n}`" not in text) == []
