"""Describe an archive from its manifest, as plain data. No class or operation is looked up."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import fx

from structio.archive.container import DIGEST_BYTES, read_manifest
from structio.archive.structures import decode_varying
from structio.dims import Varying
from structio.executors.portable.torch_export import identifiers
from structio.exporting.description import describe_checks
from structio.inspecting.text import description_lines, table, weight_lines
from structio.options import Options
from structio.program import Origin, Size, spec_of, varies
from structio.program.layout import span
from structio.program.serial import decode_argument, decode_spec, item, require, typed
from structio.tree import kinds
from structio.tree.structure import DATA

#: The options that change what a caller passes or gets.
_SHOWN_OPTIONS = ("precision", "device_iterations", "replication_factor", "random_seed")
_DATA = [kind.name for kind in DATA]
_YIELDED = " of its parser"
_Entry = dict[str, Any]


def archive_lines(path: Path, file: BinaryIO) -> Iterator[str]:
    archive = _Archive(read_manifest(path, file), file)
    manifest, defaults = archive.manifest, Options()
    options = [(name, manifest["options"][name]) for name in _SHOWN_OPTIONS]
    options = [(name, value) for name, value in options if value != getattr(defaults, name)]
    buckets = [("bucket", f"{dims} padded to {sizes}") for dims, sizes, _ in manifest["buckets"]]
    yield from table("Options", [*options, *buckets])
    steps = manifest["options"]["device_iterations"] * manifest["options"]["replication_factor"]
    if steps > 1:
        yield from ("", f"A call is divided into {steps} steps. The shapes are those of one step.")
    for part, callee in [(None, manifest), *manifest.get("parts", {}).items()]:
        # Variants that take and return the same are the paths of one signature.
        signatures: dict[str, _Entry] = {}
        for data in callee["variants"]:
            variant = _StoredVariant(archive, data)
            found = variant.signature()
            signature = signatures.setdefault(json.dumps(found), {**found, "paths": []})
            signature["paths"].append({"checks": variant.checks()})
        for number, signature in enumerate(signatures.values(), 1):
            name = callee["name"] if part is None else f"{callee['name']}, the part {part!r}"
            yield from ("", f"== {name}: signature {number} of {len(signatures)}")
            yield from description_lines(signature)
    yield from weight_lines([*map(archive.tensor_entry, range(len(manifest["tensors"])))])


class _Archive:
    def __init__(self, manifest: dict[str, Any], file: BinaryIO) -> None:
        """`file` stands at the end of the manifest."""
        self.manifest, self._file = manifest, file
        self._names = {number: name for name, number in reversed(manifest["names"].items())}
        lengths = (size + DIGEST_BYTES for size in manifest["blocks"])
        self._starts = list(itertools.accumulate(lengths, initial=file.tell()))

    def tensor_entry(self, number: int) -> _Entry:
        spec = item(self.manifest["tensors"], number)
        name = self._names.get(number, f"tensor {number}")
        return {"name": name, **{key: spec[key] for key in ("dtype", "shape", "device")}}

    def small_tensor(self, number: int) -> torch.Tensor | None:
        """Read a tensor, unless it is empty or its elements lie far apart."""
        dtype, shape, stride, _ = decode_spec(item(self.manifest["tensors"], number))
        size = span(shape, stride) * dtype.itemsize
        if not 0 < size <= 1024:
            return None
        self._file.seek(self._starts[number])
        memory = torch.frombuffer(bytearray(self._file.read(size)), dtype=dtype)
        return memory.as_strided(shape, stride)


class _StoredVariant:
    def __init__(self, archive: _Archive, data: dict[str, Any]) -> None:
        self._archive, self._data, program = archive, data, data["program"]
        self._graph = _named_graph(program)
        self._nodes = list(self._graph.nodes)
        self._inputs = self._nodes[program["weight_count"] : len(program["placeholders"])]
        self._declared: dict[str, Varying] = {}
        self._size_names: dict[Size, str] = {}
        # The first node of a structure only holds the others.
        self._arguments = dict([*_paths(data["arguments"]).items()][1:])
        sources = zip(data["inputs"], self._inputs, strict=True)
        self._placeholders = {s["argument"]: node for s, node in sources if "argument" in s}
        for later, first in data["arguments"]["same"]:
            if first in self._placeholders:
                self._placeholders[later] = self._placeholders[first]

    def checks(self) -> list[dict[str, str | None]]:
        sources = dict(zip(self._nodes, self._data["weights"], strict=False))

        def weight(node: fx.Node) -> torch.Tensor | None:
            number = sources.get(node, {}).get("constant")
            return None if number is None else self._archive.small_tensor(number)

        return describe_checks(self._graph, {}, weight)

    def signature(self) -> _Entry:
        """Describe all but the checks."""
        data = self._data
        inputs = {index: self._argument(index) for index in self._arguments}
        nodes, same = data["result"]["nodes"], dict(data["result"]["same"])
        leaves = {index: leaf for index, *leaf in data["leaves"]}
        outputs = []
        # After the result come the values that the call stores in its arguments or the model.
        for index, path in _paths(data["result"]).items():
            entry = self._entry(path, nodes[index]) if path.startswith("output") else None
            if entry and "shape" in entry:
                leaf = leaves[same.get(index, index)]
                entry["shape"] = self._result_shape(entry["shape"], inputs, *leaf)
            outputs.append(entry)
        return {
            "inputs": [*{entry["name"]: entry for entry in inputs.values() if entry}.values()],
            "outputs": [*{entry["name"]: entry for entry in outputs if entry}.values()],
            "changes": [{"name": name, "value": ""} for name in dict.fromkeys(self._changed())],
            "sizes": {n: {"min": v.low, "max": v.high} for n, v in self._declared.items() if n},
            "updates": {},
        }

    def _changed(self) -> Iterator[str]:
        for _, index in self._data["program"]["writes"]:
            yield item(self._inputs, index).meta["name"]
        for edit in self._data["edits"]:
            if "argument" in edit:
                yield self._arguments[edit["argument"]]
            for place in edit.get("rebinds", ()):
                yield self._archive.tensor_entry(place["tensor"])["name"]

    def _argument(self, index: int) -> _Entry | None:
        """Describe an argument. Its sizes that vary get the names that an exported file has."""
        path, arguments = self._arguments[index], self._data["arguments"]
        entry = self._entry(path, arguments["nodes"][index])
        for dim, size in enumerate(entry.get("shape", ()) if entry else ()):
            if entry and isinstance(size, list):
                declared = decode_varying(size)
                self._declared[declared.name] = declared
                name = repr(declared) if declared.name else f"{identifiers([path])[0]}_{dim}"
                if index in self._placeholders:
                    symbol = spec_of(self._placeholders[index]).shape[dim]
                    name = self._size_names.setdefault(symbol, name) if varies(symbol) else name
                entry["shape"][dim] = name
        return entry

    def _result_shape(
        self,
        example: list[int],
        arguments: dict[int, Any],
        output: int | None,
        outside: Any,
        view: object,
        _parameter: bool,
        *viewings: Any,
    ) -> Any:
        """Return the shape that a tensor of the result has in every call, given the traced one."""
        orders = [args[0] for op, args in viewings if op == "aten.permute.default"]
        if viewings and (len(orders) < len(viewings) or output is None):
            return [None] * len(example)
        if view is None and output is not None:
            shape = spec_of(item(self._nodes, self._data["program"]["outputs"][output])).shape
            for order in orders:
                shape = tuple(item(shape, dim % len(shape)) for dim in order)
            return [self._size_names.get(size) if varies(size) else size for size in shape]
        is_argument = view is None and "argument" in outside
        return arguments[outside["argument"]]["shape"] if is_argument else example

    def _entry(self, name: str, node: list[Any]) -> _Entry | None:
        """Describe a node of a structure, unless it is a built-in container with items."""
        kind, *body = node
        if kind in _DATA:
            return {"name": name, "dtype": body[0], "shape": [*body[1]], "device": body[2]}
        if kind == "number":
            value = f"any {body[0]}"
        elif kind == kinds.CONSTANT.name:
            value = f"= {_constant(body[0])}"
        elif kind == kinds.REFERENCE.name:
            ((tag, target),) = body[1].items()
            known = {"default": "its default", "returned": "a number"}
            value = self._arguments[target] if tag == "argument" else known.get(tag, "an object")
        elif body[0][0] != "builtins":
            value = ".".join(body[0])
        elif body[3]:
            return None
        else:
            value = f"an empty {body[0][1]}"
        return {"name": name, "value": value}


def _named_graph(program: Any) -> fx.Graph:
    """Return a stored program as a graph in which each operation is only its name."""
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    for name, spec in program["placeholders"]:
        nodes.append(graph.placeholder(f"value_{len(nodes)}"))
        nodes[-1].meta.update(name=name, spec=decode_spec(spec))
    for name, args, kwargs, spec, origin in program["operations"]:
        given = decode_argument([args, [*kwargs.values()]], "node", lambda n: item(nodes, n))
        named = dict(zip(kwargs, given[1], strict=True))
        nodes.append(graph.create_node("call_method", name, tuple(given[0]), named, "value"))
        nodes[-1].meta.update(spec=decode_spec(spec), origin=Origin(*origin))
    return graph


def _paths(structure: _Entry) -> dict[int, str]:
    """Name each node of a stored structure. What a parser yields is named as its field, if any."""
    nodes, pending, found = structure["nodes"], [""], {}
    for index, (kind, *body) in enumerate(nodes):
        found[index] = path = pending.pop()
        if kind in (*_DATA, "number", kinds.CONSTANT.name, kinds.REFERENCE.name):
            continue
        _, _, keys, size, names = body
        require(0 <= typed(size, int) < len(nodes) - len(pending), "a structure is no tree")
        steps = range(size) if keys is None else keys["tuple"]
        paths = [f"{path}[{_constant(step)}]" if index else str(step) for step in steps]
        if kind == kinds.PARSED.name:  # Its last item is the object itself, with its fields.
            paths = [*(f"{path}[{step}]{_YIELDED}" for step in range(size - 1)), path]
        pending += reversed([*paths, *(f"{path}.{name}" for name in names)])
    for later, first in structure["same"]:
        if found[first].endswith(_YIELDED):
            found[first] = found[later]
    return found


def _constant(data: Any) -> str:
    """Write a stored constant, without building it."""
    if isinstance(data, list):
        return f"({', '.join(map(_constant, data))})"
    if not isinstance(data, dict):
        return repr(data)
    ((tag, body),) = data.items()
    if tag in ("named", "enum"):
        return ".".join(body if tag == "named" else [body[0][1], body[1]])
    if tag in ("float", "complex", "torch"):
        return f"torch.{body}" if tag == "torch" else str(body)
    text = _constant(body if isinstance(body, list) else [body])
    return text if tag == "tuple" else f"{tag}{text}"
