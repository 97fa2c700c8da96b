"""Make a wrapper from a file."""

import dataclasses
import inspect
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from structio.archive import container
from structio.archive.programs import decode_program, decode_spec, integers
from structio.archive.stored import (
    SAVED_OPTIONS,
    SETTINGS,
    Rebinding,
    StoredModel,
    StoredWeights,
)
from structio.archive.structures import decode_form, decode_structure
from structio.archive.values import Decoder
from structio.errors import ArchiveError, Error
from structio.options import Bucket, Int8, Options, OutputMode
from structio.program.layout import View
from structio.runtime.pipeline.stages import Pipeline
from structio.runtime.pipeline.trimming import Cut, Trim
from structio.runtime.variant import neutral_modes
from structio.runtime.wrapper import CompiledModel
from structio.signature.binding import Parameters, Spelling
from structio.signature.compare import Signature
from structio.state.objects import State
from structio.state.places import Place
from structio.trace.conditions import Conditions
from structio.trace.record.recorder import default_generator
from structio.trace.result import Leaf, Trace
from structio.tree import kinds
from structio.tree.edits import Edit
from structio.tree.forms import Form


def load(
    filename: str | os.PathLike[str],
    options: Options | Callable[[Options], object] | None = None,
    *,
    classes: Iterable[Any] = (),
) -> CompiledModel[..., Any]:
    """Return the wrapper that `save` wrote. The model's source is not needed, and no code is run.

    `options` chooses the executor; as in PopTorch, it may be a function that edits the options.
    `classes` supplies containers' classes that are not loaded under the names that they had.
    """
    path = container.resolve(filename)
    if isinstance(classes, type) or not isinstance(classes, Iterable):
        raise Error(f"load takes a list of classes, as classes=[...], not {classes!r}.")
    try:
        with neutral_modes():
            reader = _Reader(*container.read(path), Decoder(classes))
            saved, subject = reader.options(), reader.subject()
    except ArchiveError:
        raise
    except Exception as error:
        raise ArchiveError(f"{path} is not a valid archive: {error!r}.") from error
    pipeline = Pipeline(subject, _merged(saved, options))
    wrapper: CompiledModel[..., Any] = CompiledModel(pipeline)
    pipeline.engine.stock(pipeline.engine.cache)
    return wrapper


def _merged(saved: Options, given: Options | Callable[[Options], object] | None) -> Options:
    if given is None:
        return saved
    if isinstance(given, Options):
        options = given.clone()
    elif callable(given):
        given(options := saved.clone())
    else:
        raise Error(f"load's second argument must be a structio.Options, not {given!r}.")
    if isinstance(options.precision, Int8):
        raise Error("Int8 needs the model to calibrate. Quantize before saving, not when loading.")
    default = Options()
    for name in (*SAVED_OPTIONS, "buckets", "precision", "namespace"):
        ours, theirs = getattr(saved, name), getattr(options, name)
        if theirs == getattr(default, name):
            setattr(options, name, ours)
        elif theirs != ours and name in (
            "device_iterations",
            "replication_factor",
            "buckets",
            "namespace",
        ):
            raise Error(f"The file was compiled with {name}={ours!r}, which load() cannot change.")
    return options


class _Reader:
    def __init__(self, manifest: Any, blocks: list[torch.Tensor], decoder: Decoder) -> None:
        self.manifest, self.decoder = manifest, decoder
        self.namespace = decoder.namespace = manifest["options"].get("namespace", "")
        self.places = []
        for block, spec in zip(blocks, map(decode_spec, manifest["tensors"]), strict=True):
            memory = block.to(spec.device).untyped_storage()
            flat = torch.empty(0, dtype=spec.dtype, device=spec.device).set_(memory)
            tensor = flat.as_strided(spec.shape, spec.stride).detach()
            self.places.append(_place(tensor, kinds.TENSOR))
        self.markers: dict[str, object] = {}

    def options(self) -> Options:
        saved = {name: self.manifest["options"][name] for name in (*SAVED_OPTIONS, "precision")}
        saved["output_mode"] = OutputMode(saved["output_mode"])
        buckets = [Bucket(d, s, self.decoder.decode(pad)) for d, s, pad in self.manifest["buckets"]]
        return Options(buckets=buckets, namespace=self.namespace, **saved)

    def subject(self) -> StoredModel:
        manifest = self.manifest
        signature = inspect.Signature([self._parameter(*p) for p in manifest["parameters"]])
        trims = {
            key: [Trim(tuple(Cut(*cut) for cut in cuts), integers(sizes)) for cuts, sizes in found]
            for key, found in manifest["trims"].items()
        }
        return StoredModel(
            StoredWeights(
                {name: self.places[number] for name, number in manifest["names"].items()},
                bool(manifest["in_training"]),
            ),
            Parameters(str(manifest["name"]), signature),
            [self._variant(data) for data in manifest["variants"]],
            trims,
            self.namespace,
        )

    def _parameter(self, name: str, kind: str, default: Any) -> inspect.Parameter:
        if default is None:
            default = inspect.Parameter.empty
        elif isinstance(default, str):
            default = self.markers.setdefault(default, object())
        else:
            default = self._value(default)
        return inspect.Parameter(name, getattr(inspect.Parameter, kind), default=default)

    def _value(self, data: Any) -> Any:
        structure = decode_structure(data["structure"], self.decoder, self._outside)
        (value,) = structure.unflatten([self.places[n].obj for n in data["tensors"]]).values()
        return value

    def _outside(self, data: Any) -> Any:
        ((tag, body),) = data.items()
        if tag == "argument":
            return operator.index(body)
        if tag == "default":
            return self.markers[body]
        if tag == "value":
            return _place(self._value(body), kinds.SEALED)
        return {"tensor": self.places[body], "constant": self.places[body].obj}[tag]

    def _variant(self, data: Any) -> tuple[Conditions, Trace]:
        decode, spelling = self.decoder.decode, data["spelling"]
        arguments = decode_structure(data["arguments"], self.decoder, self._outside)
        conditions = Conditions(
            Signature(arguments, operator.index(data["positional"])),
            tuple((integers(strides), conj, neg) for strides, conj, neg in data["layouts"]),
            decode(data["autocast"]),
            None,
            spelling and Spelling(spelling[0], tuple(spelling[1])),
        )
        weights = [self._outside(weight) for weight in data["weights"]]
        trace = Trace(
            program=decode_program(data["program"], self.decoder),
            weights=weights,
            inputs=[self._outside(outside) for outside in data["inputs"]],
            result=decode_structure(data["result"], self.decoder, self._outside),
            leaves={operator.index(index): self._leaf(*leaf) for index, *leaf in data["leaves"]},
            edits=[self._edit(edit) for edit in data["edits"]],
            state=State([], {}),
            settings={SETTINGS[name]: decode(value) for name, value in data["settings"].items()},
            pinned={},
            label=str(data["label"]),
            distinct=bool(data["distinct"]),
            overlap=frozenset(map(integers, data["overlap"])),  # type: ignore[arg-type]
            generators=[default_generator(torch.device(device)) for device in data["generators"]],
        )
        if any(isinstance(w, Place) and w in self._rebound() for w in weights):
            # Another signature replaces one of these weights, so each call must look for it.
            trace = dataclasses.replace(trace, state=State([], {}, volatile=True))
        return conditions, trace

    def _rebound(self) -> set[Place]:
        edits = (edit for variant in self.manifest["variants"] for edit in variant["edits"])
        return {self._outside(place) for edit in edits for place in edit.get("rebinds", ())}

    def _leaf(self, output: Any, outside: Any, view: Any, parameter: Any) -> Leaf:
        return Leaf(
            None if outside else operator.index(output),
            outside and self._outside(outside),
            view and View(integers(view[0]), integers(view[1]), operator.index(view[2])),
            bool(parameter),
        )

    def _edit(self, data: Any) -> tuple[Any, Any]:
        if "rebinds" in data:
            return _place(None, kinds.SEALED), Rebinding(
                [*map(self._outside, data["rebinds"])], self.namespace
            )
        removed_keys, set_keys, removed_names, set_names, cleared = data["changes"]
        form = decode_form(self.decoder, *data["form"])
        keys = self.decoder.decode(removed_keys), self.decoder.decode(set_keys)
        edit = Edit(form, *keys, tuple(removed_names), tuple(set_names), bool(cleared))
        return operator.index(data["argument"]), edit


def _place(value: Any, kind: kinds.Kind) -> Place:
    return Place(value, Form(type(value), kind), None, "model")
