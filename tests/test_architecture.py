"""The layers of docs/architecture.md, and what `import structio` may load."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "structio"
#: Each row may import only itself and the rows above it.
LAYERS = [
    {"errors", "options", "poptorch_names", "progress", "source", "torch_private"},
    {"tree"},
    {"signature"},
    {"program"},
    {"state"},
    {"ops", "trace"},
    {"quantize", "executors"},
    {"runtime", "archive"},
    {"testing"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FILES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def layer_faults(file, tree):
    own = re.split(r"[/.]", file)[0]
    for name in imports(tree):
        top, _, rest = name.partition(".")
        other = rest.partition(".")[0]
        if not top or (top == "structio" and RANK.get(other, RANK["testing"]) > RANK[own]):
            yield name
        if top == "structio" and own == "executors" and other in ("tree", "signature", "trace"):
            yield name
        if top == "optree" and own != "tree":
            yield name


def private_uses(tree):
    names = [
        *imports(tree),
        *(ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute)),
    ]
    return sorted(
        {name for name in names if re.fullmatch(r"(torch|aten)(\.\w+)*\._[^_]\w*(\.\w+)*", name)}
    )


def test_imports_go_one_way():
    assert {f: found for f, tree in FILES.items() if (found := [*layer_faults(f, tree)])} == {}


def test_private_parts_of_torch_are_reached_through_one_package():
    others = {f: tree for f, tree in FILES.items() if not f.startswith("torch_private/")}
    assert {file: found for file, tree in others.items() if (found := private_uses(tree))} == {}


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("tree/a.py", "from structio.runtime.engine import Engine"),
        ("executors/a.py", "from structio import tree"),
        ("trace/a.py", "import optree"),
        ("trace/a.py", "torch._C.something()"),
    ],
)
def test_the_checks_above_find_faults(file, line):
    assert [*layer_faults(file, ast.parse(line)), *private_uses(ast.parse(line))]


def test_import_loads_no_extra_and_no_executor():
    code = (
        "import sys, torch; before = set(sys.modules); import structio\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = r"\b(onnx\w*|ray|torchao|transformers|sympy|_dynamo|simulator)\b"
    assert "structio.runtime.wrapper" in loaded.stdout
    assert re.findall(heavy, loaded.stdout) == []
