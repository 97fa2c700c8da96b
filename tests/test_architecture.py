"""The layers of docs/architecture.md, and what `import structio` may load."""

import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "structio"
#: Each row may import only the rows above it. Within a row, no two may import each other.
LAYERS = [
    {"locks"},
    {"dims", "errors", "options", "poptorch_names", "progress", "source", "torch_private"},
    {"interrupts", "openmp"},
    {"tree", "signature"},
    {"program"},
    {"state", "report"},
    {"ops", "trace"},
    {"quantize"},
    {"lower", "verify"},
    {"executors"},
    {"runtime"},
    {"paths"},
    {"archive"},
    {"wrapper"},
    {"exporting", "measuring"},
    {"inspecting"},
    {"__main__", "testing"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FILES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}


def imports(tree):
    """Every import, also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def package_of(file):
    return re.split(r"[/.]", file)[0]


def layer_faults(file, tree):
    own = package_of(file)
    for name in imports(tree):
        top, _, rest = name.partition(".")
        other = package_of(rest)
        if not top or (top == "structio" and RANK.get(other, RANK["testing"]) > RANK[own]):
            yield name
        unseen = ("tree", "signature", "trace", "archive")
        if top == "structio" and own in ("executors", "quantize", "report") and other in unseen:
            yield name
        if top == "optree" and own not in ("tree", "signature", "errors"):
            yield name


def imported_files(files):
    """Map each file to the files of the package that it imports."""

    def defining(name):
        parts = name.split(".")[1:]
        stems = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
        paths = (path for stem in stems for path in (f"{stem}.py", f"{stem}/__init__.py"))
        return next((path for path in paths if path in files), None)

    return {
        file: {defining(n) for n in imports(tree) if n.startswith("structio.")} - {None, file}
        for file, tree in files.items()
    }


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def repeated_classes(files):
    homes = collections.defaultdict(list)
    for file, tree in files.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(file)
    return {name: found for name, found in homes.items() if len(found) > 1}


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


def test_no_files_import_each_other():
    assert cycle_in(imported_files(FILES)) is None


def test_no_packages_import_each_other():
    packages = collections.defaultdict(set)
    for file, others in imported_files(FILES).items():
        packages[package_of(file)] |= set(map(package_of, others)) - {package_of(file)}
    assert cycle_in(packages) is None


def test_a_class_name_means_one_thing():
    assert repeated_classes(FILES) == {}


def test_tests_mirror_the_package():
    tests = Path(__file__).parent
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    assert [folder for folder in folders if not (PACKAGE / folder).is_dir()] == []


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


@pytest.mark.parametrize(
    "back",
    [
        "def f():\n    from structio.a.one import Plan",
        "if TYPE_CHECKING:\n    from structio.a import one",
        "import structio.a.one",
        "from structio.a import Plan",
    ],
)
def test_hidden_cycles_and_repeated_names_are_found(back):
    texts = {
        "a/__init__.py": "from structio.a.one import Plan",
        "a/one.py": "from structio.a.two import B\nclass Plan: ...",
        "a/two.py": f"{back}\nclass Plan: ...",
    }
    files = {file: ast.parse(text) for file, text in texts.items()}
    assert "a/two.py" in cycle_in(imported_files(files))
    assert repeated_classes(files) == {"Plan": ["a/one.py", "a/two.py"]}


def test_import_loads_no_extra_and_no_executor():
    code = (
        "import sys, torch; before = set(sys.modules); import structio\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = r"\b(onnx\w*|optree|ray|torchao|transformers|sympy|_dynamo|simulator)\b"
    assert "structio.wrapper.compiled_model" in loaded.stdout
    assert re.findall(heavy, loaded.stdout) == []
