"""Read an archive's contents from its manifest and its tensors."""

import dataclasses
import inspect
import os
from collections.abc import Iterable
from typing import Any

import torch

from structio.archive import container
from structio.archive.consistency import check_contents
from structio.archive.contents import SAVED_OPTIONS, SETTINGS, StoredWeights, stored_place
from structio.archive.state import Rebinding
from structio.archive.structures import decode_form, decode_structure, decode_varying
from structio.archive.values import Decoder
from structio.dims import ANY, Declared
from structio.errors import ArchiveError
from structio.locks import cached_property
from structio.options import Bucket, Options, OutputMode
from structio.program import Origin
from structio.program.layout import View, span
from structio.program.operators import is_view
from structio.program.serial import (
    UnknownOperation,
    decode_argument,
    decode_program,
    decode_spec,
    integers,
    item,
    operator_named,
    require,
    torch_symbol,
    typed,
)
from structio.runtime.buckets.trimming import Cut, Trim
from structio.runtime.subject import StoredModel
from structio.signature.binding import Leeway, Parameters, Spelling
from structio.signature.compare import Signature
from structio.state.objects import State
from structio.state.places import Place
from structio.torch_private.generators import default_generator
from structio.torch_private.operators import Operator, is_dispatched, schema_of
from structio.trace.conditions import Conditions
from structio.trace.result import Leaf, Outside, Returned, Trace, Viewing
from structio.trace.traits import Addresses, ArgumentTraits, Pointer
from structio.tree import kinds
from structio.tree.edits import Edit
from structio.tree.structure import Structure


def read(filename: str | os.PathLike[str], classes: Iterable[object]) -> StoredModel:
    """Read and check an archive. The user supplies classes and allows operations in `classes`."""
    path, decoder = container.resolve(filename, "read"), Decoder(classes)
    try:
        contents = _ManifestReader(*container.read(path), decoder).contents()
        check_contents(contents)
    except ArchiveError:
        raise
    except UnknownOperation as operation:
        raise ArchiveError(
            f"The archive needs the operation {operation}, which is not registered. "
            "Import the library that defines it before load()."
        ) from None
    except Exception as error:
        why = error if type(error) is ValueError else repr(error)
        raise ArchiveError(f"{path} is not a valid archive: {why}.") from error
    return contents


class _ManifestReader:
    def __init__(self, manifest: Any, blocks: list[torch.Tensor], decoder: Decoder) -> None:
        self.manifest, self.decoder = manifest, decoder
        self.namespace = decoder.namespace = manifest["options"].get("namespace", "")
        names = {number: name for name, number in reversed(manifest["names"].items())}
        tensors = (_tensor(*pair) for pair in zip(blocks, manifest["tensors"], strict=True))
        self.places = [stored_place(x, name=names.get(i, "")) for i, x in enumerate(tensors)]
        #: By parameter, an object that stands for a default which could not be saved.
        self.markers: dict[str, object] = {}
        self.parts = typed(manifest.get("parts", {}), dict)

    def options(self) -> Options:
        saved = {name: self.manifest["options"][name] for name in (*SAVED_OPTIONS, "precision")}
        saved["keep_float"] = self.manifest["options"].get("keep_float", ())
        saved["output_mode"] = OutputMode(saved["output_mode"])
        buckets = [Bucket(d, s, self.decoder.decode(pad)) for d, s, pad in self.manifest["buckets"]]
        saved["dynamic"] = _dynamic(self.manifest.get("dynamic", False))
        return Options(buckets=buckets, namespace=self.namespace, methods=[*self.parts], **saved)

    def contents(self) -> StoredModel:
        manifest, options, paths = self.manifest, self.options(), self.manifest.get("paths")
        named = {name: item(self.places, number) for name, number in manifest["names"].items()}
        training = typed(manifest["in_training"], bool)
        buffers = _texts(manifest.get("buffers", []))
        weights = StoredWeights(named, training, list(self.parts), buffers, self.places)

        def callee(data: Any) -> StoredModel:
            listed = [self._parameter(*each) for each in typed(data["parameters"], list)]
            parameters = Parameters(typed(data["name"], str), inspect.Signature(listed))
            variants = [*map(self._variant, typed(data["variants"], list))]
            return StoredModel(weights, parameters, variants, {}, options)

        return dataclasses.replace(
            callee(manifest),
            trims={key: [*map(_trim, found)] for key, found in manifest["trims"].items()},
            parts={path: callee(data) for path, data in self.parts.items()},
            paths=None if paths is None else [*map(self._variant, typed(paths, list))],
        )

    def _parameter(self, name: str, kind: str, default: object) -> inspect.Parameter:
        if default is None:
            default = inspect.Parameter.empty
        elif isinstance(default, str):
            default = self.markers.setdefault(default, object())
        else:
            default = self._value(default)
        return inspect.Parameter(name, getattr(inspect.Parameter, kind), default=default)

    def _value(self, data: Any) -> Any:
        structure = decode_structure(data["structure"], self.decoder, self._outside)
        (value,) = structure.unflatten([item(self.places, n).obj for n in data["tensors"]]).values()
        return value

    def _outside(self, data: Any) -> Any:
        """Decode a reference to an argument, a number, a default, or a part of the model."""
        ((tag, body),) = data.items()
        if tag == "argument":
            return typed(body, int)
        if tag == "returned":
            return Returned(typed(body, int))
        if tag == "default":
            return self.markers[body]
        if tag == "value":
            return stored_place(self._value(body), kinds.SEALED)
        place = item(self.places, body)
        return {"tensor": place, "constant": place.obj}[tag]

    def _variant(self, data: Any) -> tuple[Conditions, Trace]:
        decode, spelling = self.decoder.decode, data["spelling"]
        arguments = decode_structure(data["arguments"], self.decoder, self._outside)
        conditions = Conditions(
            Signature(arguments, typed(data["positional"], int)),
            tuple(
                (integers(strides), typed(conj, bool), typed(neg, bool))
                for strides, conj, neg in data["layouts"]
            ),
            decode(data["autocast"]),
            None,
            None if spelling is None else Spelling(typed(spelling[0], int), tuple(spelling[1])),
        )
        leeway, any_strides = data.get("leeway"), data.get("any_strides")
        weights = [self._outside(weight) for weight in data["weights"]]
        # If another variant replaces one of these weights, each call must look for the new one.
        volatile = any(isinstance(w, Place) and w in self._rebound for w in weights)
        return conditions, Trace(
            program=decode_program(data["program"], self._check_allowed),
            weights=weights,
            inputs=[self._outside(outside) for outside in data["inputs"]],
            result=decode_structure(data["result"], self.decoder, self._outside),
            leaves={typed(index, int): self._leaf(*leaf) for index, *leaf in data["leaves"]},
            edits=[self._edit(edit) for edit in data["edits"]],
            state=State([], {}, volatile=volatile),
            settings={SETTINGS[name]: decode(value) for name, value in data["settings"].items()},
            pinned={},
            traits=_traits(data, arguments, self.places),
            leeway=None if leeway is None else self._leeway(leeway, arguments),
            any_strides=None if any_strides is None else typed(any_strides, bool),
            asks_layout=typed(data.get("asks_layout", False), bool),
            label=typed(data["label"], str),
            distinct=typed(data["distinct"], bool),
            overlap=frozenset(map(integers, data["overlap"])),  # type: ignore[arg-type]
            generators=[default_generator(torch.device(device)) for device in data["generators"]],
        )

    def _leeway(self, data: Any, arguments: Structure) -> Leeway:
        fewest, most, keywords, encoded, ordered = typed(data, list)
        numbers = typed(self.decoder.decode(encoded), dict)
        nodes = (item(arguments.nodes, index) for index in numbers)
        require(all(node.meta is ANY for node in nodes), "a default is no number")
        fewest, most = integers([fewest, most])
        return Leeway(fewest, most, _texts(keywords), numbers, _texts(ordered))

    def _check_allowed(self, op: Operator) -> None:
        """Refuse an operation that does more than compute tensors, unless the user has named it."""
        if any(given is op or given is op.overloadpacket for given in self.decoder.given):
            return
        schema = schema_of(op)
        if schema.is_mutable or not is_dispatched(op):
            raise ArchiveError(
                f"The archive calls {op}, which is not a functional tensor operation."
            )
        # Text is how an operation would be told of a file, a process group or code to run.
        texts = [argument.name for argument in schema.arguments if "str" in str(argument.type)]
        if "filename" in texts or (texts and op.namespace not in ("aten", "structio")):
            raise ArchiveError(
                f"The archive calls {op}, which takes text, and so must be allowed by name: "
                "load(path, classes=[the operation])."
            )

    @cached_property
    def _rebound(self) -> set[Place]:
        """The tensors of the model that any variant replaces."""
        variants = (v for data in (self.manifest, *self.parts.values()) for v in data["variants"])
        edits = (edit for variant in variants for edit in variant["edits"])
        return {self._outside(place) for edit in edits for place in edit.get("rebinds", ())}

    def _leaf(
        self, output: object, outside: object, view: Any, parameter: object, *viewings: object
    ) -> Leaf:
        return Leaf(
            None if outside is not None else typed(output, int),
            None if outside is None else self._outside(outside),
            None if view is None else _view(*view),
            typed(parameter, bool),
            tuple(map(_viewing, viewings)),
        )

    def _edit(self, data: Any) -> tuple[Outside, Any]:
        if "rebinds" in data:
            places = [*map(self._outside, data["rebinds"])]
            return stored_place(None, kinds.SEALED), Rebinding(places, self.namespace)
        removed_keys, set_keys, removed_names, set_names, cleared = data["changes"]
        form = decode_form(self.decoder, *data["form"])
        keys = self.decoder.decode(removed_keys), self.decoder.decode(set_keys)
        edit = Edit(form, *keys, tuple(removed_names), tuple(set_names), typed(cleared, bool))
        return typed(data["argument"], int), edit


def _tensor(block: torch.Tensor, data: object) -> torch.Tensor:
    """Return the tensor that `data` describes, in the memory of `block`."""
    dtype, shape, stride, device = decode_spec(data)
    require(span(shape, stride) * dtype.itemsize == len(block), "a tensor does not fill its block")
    flat = torch.empty(0, dtype=dtype, device=device).set_(block.to(device).untyped_storage())
    return flat.as_strided(shape, stride).detach()


def _texts(data: object) -> frozenset[str]:
    return frozenset(typed(text, str) for text in typed(data, list))


def _dynamic(data: Any) -> bool | Declared:
    """Decode `Options.dynamic`."""
    if type(data) is bool:
        return data
    return {
        path: {typed(dim, int): decode_varying(size) for dim, size in dims}
        for path, dims in data.items()
    }


def _trim(data: Any) -> Trim:
    """Decode a trim. Older files leave out whether it is regular."""
    cuts = tuple(Cut(output, dim, bucket, typed(n, int)) for output, dim, bucket, n in data[0])
    return Trim(cuts, integers(data[1]), len(data) == 2 or typed(data[2], bool))


def _view(shape: object, stride: object, offset: object, reading: Any = None) -> View:
    if reading is not None:
        name, conjugate, negative = reading
        torch_symbol(name, torch.dtype)
        reading = name, typed(conjugate, bool), typed(negative, bool)
    return View(integers(shape), integers(stride), typed(offset, int), reading)


def _viewing(data: object) -> Viewing:
    name, args = typed(data, list)
    op = operator_named(name, Origin())
    functional = is_dispatched(op) and not schema_of(op).is_mutable
    require(functional and op.namespace == "aten" and is_view(op), f"{name} gives no view")
    return Viewing(op, tuple(decode_argument(typed(args, list), "returned", Returned)))


def _traits(data: Any, arguments: Structure, places: list[Place]) -> ArgumentTraits:
    """Decode what the model learned of its arguments, beyond their signature and layouts."""
    offsets = {typed(node, int): typed(n, int) for node, n in data.get("offsets", [])}
    strides = {node: tuple(steps) for node, *steps in map(integers, data.get("strides", []))}
    owners = {node: item(places, n) for node, n in map(integers, data.get("identities", []))}
    addresses = _addresses(*data["addresses"]) if data.get("addresses") else Addresses()
    without_attributes = integers(data.get("bare", []))
    for node in (*offsets, *without_attributes, *owners, *addresses.arguments):
        is_tensor = item(arguments.nodes, node).kind is kinds.TENSOR
        require(is_tensor, "only a tensor has an offset, an address, attributes or an owner")
    require(strides.keys() <= set(arguments.leaves), "only a tensor or an array has strides")
    return ArgumentTraits(
        dict(offsets.items()),
        strides,
        {node: {} for node in without_attributes},
        any_name=True,
        identities=owners,
        candidates=[*owners.values()],
        addresses=addresses,
    )


def _addresses(pointers: Any, alignment: int, expected: object) -> Addresses:
    require(typed(alignment, int) > 0, "an alignment is not positive")
    found = [Pointer(node, offset) for node, offset in map(integers, pointers)]
    return Addresses(found, alignment=alignment, expected=integers(expected))
