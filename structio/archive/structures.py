"""Structures as JSON. Containers are rebuilt as ever, without running their classes' code."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch

from structio.archive.consistency import stand_in
from structio.archive.operations import require
from structio.archive.sizes import decode_size, encode_size
from structio.archive.values import Decoder, Unsaveable, class_name, encode
from structio.dims import ANY, Varying
from structio.errors import ArchiveError
from structio.program.serial import integers, symbol_name, torch_symbol, typed
from structio.tree import kinds
from structio.tree.constants import type_name
from structio.tree.flatten import MAX_DEPTH, MAX_NODES
from structio.tree.forms import Form, named_form, own_form, registered_form
from structio.tree.parsers import parser_for
from structio.tree.structure import DATA, Node, Structure, TensorType

#: A `defaultdict` calls its factory, so a file may choose only among these and what is passed in.
_FACTORIES = (None, list, dict, set, tuple, int, float, str, bool, collections.OrderedDict)
#: Stands for an argument that may be any `int`, or any `float`.
_NUMBER = "number"


def encode_structure(structure: Structure, special: Callable[[Node], Any]) -> dict[str, Any]:
    """`special(node)` encodes a reference, and may encode a constant; it returns None if not."""
    nodes: list[list[Any]] = []
    for index, node in enumerate(structure.nodes):
        kind, meta = node.kind, node.meta
        try:
            if kind in DATA:
                dtype = symbol_name(meta.dtype)
                nodes.append([kind.name, dtype, [*map(encode_size, meta.shape)], str(meta.device)])
            elif meta is ANY:
                nodes.append([_NUMBER, node.form.cls.__name__])
            elif (found := special(node)) is not None:
                nodes.append([kinds.REFERENCE.name, kind is kinds.CONSTANT, found])
            elif kind is kinds.CONSTANT:
                nodes.append([kind.name, encode(meta)])
            elif kind is kinds.FIELDS:
                raise Unsaveable(f"a {type_name(node.form.cls)}, which cannot be rebuilt")
            else:
                meta = None if kind in (kinds.PARSED, kinds.SEALED) else encode(meta)
                keys = encode(node.keys)
                nodes.append(
                    [kind.name, class_name(node.form.cls), meta, keys, node.size, node.names]
                )
        except Unsaveable as value:
            raise ArchiveError(
                f"Cannot save {structure.node_paths[index]}: it holds {value}."
            ) from None
    return {"nodes": nodes, "same": list(structure.same.items())}


def decode_structure(data: Any, decoder: Decoder, special: Callable[[Any], Any]) -> Structure:
    nodes = []
    for name, *body in data["nodes"]:
        kind = kinds.BY_NAME.get(name)
        if kind is kinds.TENSOR or kind is kinds.ARRAY:
            cls = torch.Tensor if kind is kinds.TENSOR else decoder.cls(["numpy", "ndarray"])
            dtype, shape = torch_symbol(body[0], torch.dtype), _shape(body[1])
            nodes.append(
                Node(registered_form(cls, kind), TensorType(dtype, shape, torch.device(body[2])))
            )
        elif name == _NUMBER:
            (cls,) = ({"int": int, "float": float}[each] for each in body)
            nodes.append(Node(Form(cls, kinds.CONSTANT), ANY))
        elif kind is kinds.REFERENCE and not body[0]:
            nodes.append(Node(Form(object, kind), special(body[1])))
        elif kind in (kinds.REFERENCE, kinds.CONSTANT):
            value = special(body[1]) if kind is kinds.REFERENCE else decoder.decode(body[0])
            nodes.append(Node(Form(type(value), kinds.CONSTANT), value))
        else:
            nodes.append(_container(name, decoder, *body))
    structure = Structure(tuple(nodes), dict(map(integers, data["same"])))  # type: ignore[arg-type]
    _check_shape(structure)
    return structure


def _shape(data: Any) -> Any:
    sizes: Any = tuple(map(decode_size, typed(data, list)))
    return sizes if Varying in map(type, sizes) else torch.Size(sizes)


def decode_form(decoder: Decoder, kind: str, name: Any) -> Form:
    cls = decoder.cls(name)
    form = named_form(cls, kind, decoder.namespace)
    if form is None:
        raise ArchiveError(
            f"The archive holds {type_name(cls)} as a {kind}, but here it is a "
            f"{own_form(cls).kind.name}. Define and register the class as it was when saving."
        )
    return form


def _container(
    label: str, decoder: Decoder, name: Any, meta: Any, keys: Any, size: Any, names: Any
) -> Node:
    form, meta = decode_form(decoder, label, name), decoder.decode(meta)
    cls, kind = form.cls, form.kind
    if kind is kinds.PARSED and (meta := parser_for(cls)) is None:
        raise ArchiveError(
            f"The archive needs a parser for {type_name(cls)}. "
            "Call registerCustomArgParser before load()."
        )
    if kind is kinds.DEFAULT_DICT and meta not in (*_FACTORIES, *decoder.given):
        raise ArchiveError(
            f"The archive's defaultdict calls {meta!r}. Allow that with load(path, classes=[...])."
        )
    keys, names = decoder.decode(keys), tuple(map(sys.intern, typed(names, list)))
    require(0 <= typed(size, int) <= MAX_NODES, "a container has an impossible size")
    keyed = type(keys) is tuple and len(keys) == size
    if kind.keys:
        require(keyed and len({*keys}) == size, "a mapping's keys do not fit it")
    require(keys is None or keyed, "a container's keys do not fit it")
    require(kind is not kinds.OBJECT or not size, "an object has items")
    require(kind is not kinds.PARSED or (size and not names), "a parsed object has no fields")
    stand_in(node := Node(form, meta, keys, size, names))
    return node


def _check_shape(structure: Structure) -> None:
    """Hold a structure from a file to what flattening could have made."""
    nodes = structure.nodes
    if len(nodes) > MAX_NODES or structure.ends[0] != len(nodes):
        raise ValueError("a structure is not one tree")
    keys = structure.node_keys
    for later, first in structure.same.items():
        apart = first >= 0 and structure.ends[first] <= later
        alike = keys[first : structure.ends[first]] == keys[later : structure.ends[later]]
        require(
            apart and alike and nodes[first].kind is not kinds.CONSTANT, "a repeat is of nothing"
        )
    open_until: list[int] = []
    for index, node in enumerate(nodes):
        open_until = [end for end in open_until if end > index] if node.arity else open_until
        if node.arity:
            open_until.append(structure.ends[index])
        if len(open_until) > MAX_DEPTH + 2:
            raise ValueError("a structure is too deep")
        if node.kind is kinds.WEAK and not 0 <= (structure.target(index) or 0) < len(nodes):
            raise ValueError("a weak reference points outside its structure")
        # Adding to a set would run the `__hash__` of a class that the file chose.
        items = list(structure.children(index))[: node.size] if node.kind is kinds.SET else ()
        if any(nodes[child].kind not in (kinds.CONSTANT, kinds.TUPLE) for child in items):
            raise ValueError("a set holds more than constants")
