"""Write an archive's contents as a manifest and a list of tensors."""

import inspect
import os
from typing import Any

import torch

from structio.archive import container
from structio.archive.contents import SAVED_OPTIONS, SETTINGS, Rebinding, Saved
from structio.archive.structures import encode_structure
from structio.archive.values import Unsaveable, class_name, encode
from structio.errors import ArchiveError, SignatureError
from structio.program import TensorSpec
from structio.program.serial import UnencodableArgument, encode_program, encode_spec
from structio.state.places import Place
from structio.torch_private.subclasses import plain_parts
from structio.trace.conditions import Conditions
from structio.trace.result import Outside, Trace
from structio.tree import kinds
from structio.tree.edits import Edit
from structio.tree.flatten import take_apart
from structio.tree.structure import Arguments, Node


def write(filename: str | os.PathLike[str], contents: Saved) -> None:
    path, writer = container.resolve(filename, "write"), _Writer(contents)
    try:
        manifest = writer.manifest()
    except UnencodableArgument as problem:
        raise ArchiveError(f"Cannot save {problem}.") from None
    except Unsaveable as value:
        raise ArchiveError(
            f"Cannot save {contents.parameters.name}: it depends on {value}."
        ) from None
    container.write(path, manifest, writer.tensors)


class _Writer:
    def __init__(self, contents: Saved) -> None:
        self.contents, self.parameters = contents, contents.parameters
        self.namespace = contents.options.namespace
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self._names: dict[str, int] = {}
        #: Defaults that only their identity describes, such as sentinels, by parameter.
        self._markers: dict[int, str] = {}

    def tensor(self, tensor: torch.Tensor, name: str | None = None) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        if name:
            self._names.setdefault(name, self._numbers[id(tensor)])
        return self._numbers[id(tensor)]

    def manifest(self) -> dict[str, Any]:
        contents, options = self.contents, self.contents.options
        parameters = [self._parameter(p) for p in self.parameters.signature.parameters.values()]
        for name, place in contents.weights.items():
            for path, part in plain_parts(name, place.obj):
                self.tensor(part, path)
        variants = [self._variant(*variant) for variant in contents.variants]
        names = (*SAVED_OPTIONS, "precision", "namespace")
        return {
            "name": self.parameters.name,
            "parameters": parameters,
            "options": {name: getattr(options, name) for name in names},
            "buckets": [[b.dims, b.sizes, encode(b.pad)] for b in options.buckets],
            "trims": contents.trims,
            "variants": variants,
            "in_training": contents.in_training,
            "names": self._names,
            "tensors": [encode_spec(TensorSpec.of(tensor)) for tensor in self.tensors],
        }

    def _value(self, value: Any, name: str) -> dict[str, Any]:
        flat = take_apart(Arguments({name: value}), namespace=self.namespace)
        structure = encode_structure(flat.structure, lambda node: None)
        return {"structure": structure, "tensors": [self.tensor(t) for t in flat.tensors]}

    def _parameter(self, parameter: inspect.Parameter) -> list[Any]:
        default: Any = None
        if parameter.default is not parameter.empty:
            try:
                default = self._value(parameter.default, parameter.name)
            except (ArchiveError, SignatureError):
                default = self._markers.setdefault(id(parameter.default), parameter.name)
        return [parameter.name, parameter.kind.name, default]

    def _special(self, node: Node) -> Any:
        if node.kind is kinds.CONSTANT and id(node.meta) in self._markers:
            return {"default": self._markers[id(node.meta)]}
        return self._outside(node.meta) if node.kind is kinds.REFERENCE else None

    def _outside(self, outside: Outside | torch.Tensor) -> Any:
        if isinstance(outside, int):
            return {"argument": outside}
        if isinstance(outside, torch.Tensor):
            return {"constant": self.tensor(outside)}
        if outside.is_tensor:
            return {"tensor": self.tensor(outside.obj, outside.name)}
        try:
            return {"value": self._value(outside.obj, outside.path)}
        except SignatureError as error:
            raise ArchiveError(f"Cannot save what the model returns: {error}") from None

    def _variant(self, conditions: Conditions, trace: Trace) -> dict[str, Any]:
        program, weights = trace.program, trace.weights
        own = len(program.inputs)
        if any(
            i >= own or isinstance(trace.inputs[i], Place) for o in trace.overlap for i in o[:2]
        ):
            raise ArchiveError("Cannot save a model that writes to tensors that share memory.")
        for index, node in enumerate(trace.result.nodes):
            if node.kind is kinds.SEALED:
                path = trace.result.node_paths[index]
                raise ArchiveError(
                    f"Cannot save {path}: a {node.form.cls.__name__} cannot be rebuilt."
                )
        if problem := trace.traits.unsaveable():
            raise ArchiveError(f"Cannot save a call with {problem}.")
        stored = list(trace.result.children(0))[1:]
        edits = [self._edit(trace, *edit, at) for edit, at in zip(trace.edits, stored, strict=True)]
        return {
            "program": encode_program(program),
            "arguments": encode_structure(conditions.structure, self._special),
            "positional": conditions.signature.positional,
            "layouts": conditions.layouts,
            "autocast": encode(conditions.autocast),
            "spelling": conditions.spelling,
            "settings": {
                setting.__name__: encode(value)
                for setting, value in trace.settings.items()
                if setting in SETTINGS.values()
            },
            "weights": [self._outside(weight) for weight in weights],
            "inputs": [self._outside(outside) for outside in trace.inputs],
            "edits": edits,
            "result": encode_structure(trace.result, self._special),
            "leaves": [
                [
                    index,
                    output,
                    None if outside is None else self._outside(outside),
                    view,
                    parameter,
                ]
                for index, (output, outside, view, parameter, _) in trace.leaves.items()
            ],
            "offsets": [[at, n] for at, n in trace.traits.offsets.items() if isinstance(at, int)],
            "identities": [
                [node, self.tensor(owner.obj)]
                for node, owner in trace.traits.identities.items()
                if isinstance(owner, Place)
            ],
            "bare": list(trace.traits.attributes),
            "label": trace.label,
            "distinct": trace.distinct,
            "overlap": sorted(trace.overlap),
            "generators": [str(generator.device) for generator in trace.generators],
        }

    def _edit(self, trace: Trace, target: Outside, edit: Edit | Rebinding, stored: int) -> Any:
        if isinstance(edit, Rebinding):
            return {"rebinds": [self._outside(place) for place in edit.places]}
        if isinstance(target, Place):
            return {"rebinds": self._rebound(trace, target, edit, stored)}
        try:
            keys = [encode(edit.removed_keys), encode(edit.set_keys)]
        except Unsaveable as value:
            raise ArchiveError(f"Cannot save the key {value}.") from None
        form = [edit.form.kind.name, class_name(edit.form.cls)]
        changes = [*keys, edit.removed_names, edit.set_names, edit.cleared]
        return {"argument": target, "form": form, "changes": changes}

    def _rebound(self, trace: Trace, target: Place, edit: Edit, stored: int) -> list[Any]:
        """Return the tensors that an edit of the model replaces, if that is all that it does."""
        if trace.state.only_appends_to(target):
            return []  # A log that the model never reads has no counterpart in a file.
        _, keys, items, attributes = target.form.open(target.obj)
        by_key = dict(zip(keys or (), items, strict=False))
        if set(edit.set_keys) <= by_key.keys() and set(edit.set_names) <= attributes.keys():
            old = [*map(by_key.get, edit.set_keys), *map(attributes.get, edit.set_names)]
            flat = take_apart(
                (*old, *(items if edit.cleared else ())),
                lenient=lambda _: True,
                namespace=self.namespace,
            )
            new = trace.result.node_keys[stored : trace.result.ends[stored]]
            if flat.structure.node_keys == new and not (edit.removed_keys or edit.removed_names):
                return [{"tensor": self.tensor(tensor)} for tensor in flat.tensors]
        names = [*edit.set_names, *edit.removed_names]
        path = target.path_to(names[0]) if names else target.path
        raise ArchiveError(
            f"Cannot save {self.parameters.name}: it changes {path}, "
            "and a file keeps only state that lives in tensors of a fixed shape. If only the first "
            "call does that, call the model twice before saving."
        )
