"""Write an archive's contents as a manifest and a list of tensors."""

import contextlib
import inspect
import os
from collections.abc import Iterable, Iterator

import torch

from structio.archive import container
from structio.archive.contents import SAVED_OPTIONS, SETTINGS
from structio.archive.state import (
    OtherChange,
    Rebinding,
    Replacement,
    changes_shape,
    edits_of,
    replacements,
    require_plain_state,
)
from structio.archive.structures import encode_size, encode_structure
from structio.archive.values import Unsaveable, class_name, encode
from structio.dims import declared_sizes
from structio.errors import ArchiveError, SignatureError
from structio.program import TensorSpec
from structio.program.serial import (
    UnencodableArgument,
    encode_argument,
    encode_program,
    encode_spec,
)
from structio.runtime.subject import StoredModel
from structio.signature.binding import Leeway
from structio.state.places import Place
from structio.torch_private.subclasses import plain_parts
from structio.trace.conditions import Conditions
from structio.trace.result import Leaf, Outside, Returned, Trace
from structio.trace.traits import Addresses
from structio.tree import kinds
from structio.tree.edits import Edit
from structio.tree.flatten import take_apart
from structio.tree.structure import Arguments, Node, Structure


def write(filename: str | os.PathLike[str], contents: StoredModel) -> None:
    container.write(container.resolve(filename, "write"), *encoded(contents))


def encoded(contents: StoredModel) -> tuple[dict[str, object], list[torch.Tensor]]:
    """Return the manifest and the tensors, or raise for what a file cannot hold."""
    writer = _ManifestWriter(contents)
    try:
        return writer.manifest(), writer.tensors
    except UnencodableArgument as problem:
        raise ArchiveError(f"Cannot save {problem}.") from None
    except Unsaveable as value:
        raise ArchiveError(f"Cannot save {writer.name}: it depends on {value}.") from None
    except OtherChange as changed:
        raise ArchiveError(
            f"Cannot save {writer.name}: it changes {changed}, "
            "and a file keeps only state that lives in tensors of a fixed shape. If only the first "
            "call does that, call the model twice before saving. If the shape stays as it is, "
            "name only the sizes that vary in Options(dynamic={...})."
        ) from None


class _ManifestWriter:
    def __init__(self, contents: StoredModel) -> None:
        self.contents = contents
        #: The name of the model or the part that is being written, for errors.
        self.name = contents.parameters.name
        self.namespace = contents.options.namespace
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self._names: dict[str, int] = {}
        #: By id, the parameter of each default that cannot be saved, such as a sentinel.
        self._markers: dict[int, str] = {}

    def tensor(self, tensor: torch.Tensor, name: str | None = None) -> int:
        """Have a tensor written, and return its number in the file."""
        if tensor.is_meta:
            raise ArchiveError(f"Cannot save {name or 'a tensor'}: it is on the meta device.")
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        if name:
            self._names.setdefault(name, self._numbers[id(tensor)])
        return self._numbers[id(tensor)]

    def manifest(self) -> dict[str, object]:
        contents, options = self.contents, self.contents.options
        for name, tensor in contents.model.state_dict().items():
            for path, part in plain_parts(name, tensor):
                self.tensor(part, path)
        main = self._callee(contents)
        # A part names its tensors from its own root, which is not how `state_dict` does.
        named = dict(self._names)
        parts = {path: self._callee(callee) for path, callee in contents.parts.items()}
        paths = None if contents.paths is None else [*self._paths(contents.paths)]
        names = (*SAVED_OPTIONS, "precision", "keep_float", "namespace")
        return {
            **main,
            "parts": parts,
            "dynamic": _dynamic(options.dynamic),
            "options": {name: getattr(options, name) for name in names},
            "buckets": [[b.dims, b.sizes, encode(b.pad)] for b in options.buckets],
            "trims": contents.trims,
            "paths": paths,
            "in_training": contents.model.training,
            "names": named,
            "buffers": [name for name, _ in contents.model.named_buffers(remove_duplicate=False)],
            "tensors": [encode_spec(TensorSpec.of(tensor)) for tensor in self.tensors],
        }

    def _callee(self, callee: StoredModel) -> dict[str, object]:
        self.name, parameters = callee.parameters.name, callee.parameters.signature.parameters
        return {
            "name": self.name,
            "parameters": [*map(self._parameter, parameters.values())],
            "variants": [self._variant(*variant) for variant in callee.stored],
        }

    def _paths(self, paths: Iterable[tuple[Conditions, Trace]]) -> Iterator[dict[str, object]]:
        """Leave out what cannot be saved. The file then refuses the calls that take that path."""
        for path in paths:
            with contextlib.suppress(ArchiveError, OtherChange, UnencodableArgument, Unsaveable):
                yield self._variant(*path)

    def _value(self, value: object, name: str) -> dict[str, object]:
        flat = take_apart(Arguments({name: value}), namespace=self.namespace)
        structure = encode_structure(flat.structure, lambda node: None)
        return {"structure": structure, "tensors": [self.tensor(t) for t in flat.tensors]}

    def _parameter(self, parameter: inspect.Parameter) -> list[object]:
        default: object = None
        if parameter.default is not parameter.empty:
            try:
                default = self._value(parameter.default, parameter.name)
            except (ArchiveError, SignatureError):
                default = self._markers.setdefault(id(parameter.default), parameter.name)
        return [parameter.name, parameter.kind.name, default]

    def _special(self, node: Node) -> object:
        if node.kind is kinds.CONSTANT and id(node.meta) in self._markers:
            return {"default": self._markers[id(node.meta)]}
        return self._outside(node.meta) if node.kind is kinds.REFERENCE else None

    def _outside(self, outside: Outside | Returned | torch.Tensor) -> object:
        if isinstance(outside, Returned):
            return _returned(outside)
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

    def _variant(self, conditions: Conditions, trace: Trace) -> dict[str, object]:
        program, weights = trace.program, trace.weights
        # An overlap numbers the inputs, and then the model's weights.
        overlapping = (index for first, second, _ in trace.overlap for index in (first, second))
        if any(i >= len(trace.inputs) or isinstance(trace.inputs[i], Place) for i in overlapping):
            raise ArchiveError("Cannot save a model that writes to tensors that share memory.")
        for index, node in enumerate(trace.result.nodes):
            if node.kind is kinds.SEALED:
                path = trace.result.node_paths[index]
                raise ArchiveError(
                    f"Cannot save {path}: a {node.form.cls.__name__} cannot be rebuilt."
                )
        if problem := trace.traits.unsaveable():
            raise ArchiveError(f"Cannot save a call with {problem}.")
        replaced: list[Replacement] = []
        edits = [self._edit(trace, conditions.structure, replaced, *e) for e in edits_of(trace)]
        require_plain_state(trace, replaced)
        return {
            "program": encode_program(program),
            "arguments": encode_structure(conditions.structure, self._special),
            "positional": conditions.signature.positional,
            "layouts": conditions.layouts,
            "autocast": encode(conditions.autocast),
            "spelling": conditions.spelling,
            "leeway": _leeway(trace.leeway),
            "any_strides": trace.any_strides,
            "settings": {
                setting.__name__: encode(value)
                for setting, value in trace.settings.items()
                if setting in SETTINGS.values()
            },
            "weights": [self._outside(weight) for weight in weights],
            "inputs": [self._outside(outside) for outside in trace.inputs],
            "edits": edits,
            "result": encode_structure(trace.result, self._special),
            "leaves": [[index, *self._leaf(leaf)] for index, leaf in trace.leaves.items()],
            "offsets": [[at, n] for at, n in trace.traits.offsets.items() if isinstance(at, int)],
            "strides": [[node, *strides] for node, strides in trace.traits.strides.items()],
            "identities": [
                [node, self.tensor(owner.obj)]
                for node, owner in trace.traits.identities.items()
                if isinstance(owner, Place)
            ],
            "addresses": _addresses(trace.traits.addresses),
            "bare": list(trace.traits.attributes),
            "label": trace.label,
            "asks_layout": trace.asks_layout,
            "distinct": trace.distinct,
            "overlap": sorted(trace.overlap),
            "generators": [str(generator.device) for generator in trace.generators],
        }

    def _leaf(self, leaf: Leaf) -> list[object]:
        outside = None if leaf.outside is None else self._outside(leaf.outside)
        viewings = ([str(op), encode_argument(args, _returned)] for op, args in leaf.viewings)
        return [leaf.output, outside, leaf.view, leaf.parameter, *viewings]

    def _edit(
        self,
        trace: Trace,
        arguments: Structure,
        replaced: list[Replacement],
        target: Outside,
        edit: Edit | Rebinding,
        values: int,
    ) -> dict[str, object]:
        """Describe an edit, and add the tensors that it replaces to `replaced`."""
        if isinstance(target, Place):
            if isinstance(edit, Edit) and trace.state.only_appends_to(target):
                return {"rebinds": []}  # A file leaves out a log that the model never reads.
            found = [*replacements(trace.result, target, edit, values, self.namespace)]
            if found and changes_shape(trace, arguments, values):
                raise OtherChange(", ".join(f"model.{each.name}" for each in found))
            replaced += found
            return {"rebinds": [{"tensor": self.tensor(each.old)} for each in found]}
        assert isinstance(edit, Edit)
        keys = encode(edit.removed_keys), encode(edit.set_keys)
        form = [edit.form.kind.name, class_name(edit.form.cls)]
        changes = [*keys, edit.removed_names, edit.set_names, edit.cleared]
        return {"argument": target, "form": form, "changes": changes}


def _returned(number: object) -> dict[str, int]:
    if not isinstance(number, Returned):
        raise Unsaveable(f"a view that takes a {type(number).__name__}")
    return {"returned": number.output}


def _leeway(leeway: Leeway | None) -> list[object] | None:
    if leeway is None:
        return None
    fewest, most, keywords, numbers, ordered = leeway
    return [fewest, most, sorted(keywords), encode(dict(numbers)), sorted(ordered)]


def _dynamic(dynamic: object) -> object:
    """Encode `Options.dynamic`."""
    if isinstance(dynamic, bool):
        return dynamic
    declared = declared_sizes(dynamic).items()
    return {path: [[dim, encode_size(n)] for dim, n in dims.items()] for path, dims in declared}


def _addresses(addresses: Addresses) -> list[object] | None:
    """Encode the model's test of tensors' addresses, unless no argument takes part in it."""
    if not addresses.arguments:
        return None
    return [addresses.pointers, addresses.alignment, addresses.expected]
