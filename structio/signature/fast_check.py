"""Generate the code that checks and flattens one spelling of one structure."""

from typing import Any

import torch

from structio.dims import ANY
from structio.signature.binding import Call
from structio.signature.varying import LARGEST_INTEGER, varying_dimensions
from structio.source import Source, tuple_text
from structio.torch_private.guards import tensor_guard
from structio.tree import kinds, weak
from structio.tree.constants import EXACT, same_constant
from structio.tree.flatten import array_to_tensor, is_plain_array
from structio.tree.forms import readable_fields
from structio.tree.parsers import parser_for
from structio.tree.structure import Node, Structure

#: What generated code returns for a call that it does not take.
MISS: Any = object()


def tensor_name(structure: Structure, index: int) -> str:
    """Name the variable that holds a leaf as a tensor. The object at node `i` is in `v{i}`."""
    return f"t{index}" if structure.nodes[index].kind is kinds.ARRAY else f"v{index}"


def emit_check(source: Source, call: Call, anchor: torch.Tensor, distinct: bool) -> None:
    """Add lines that return `MISS` unless `args` and `kwargs` are laid out just as `call` is.

    `anchor` is any tensor: it lets a call without tensors see the thread's modes. With `distinct`,
    containers that were separate objects must be so again.
    """
    structure = call.flat.structure
    check = _CheckWriter(source, structure)
    source.namespace["MISS"] = MISS
    with source.block("try:"):
        check.arguments(call)
    source.add("except ValueError: return MISS")  # Unpacking is what checks the lengths.

    leaves = zip(structure.leaves, call.flat.tensors, strict=True)
    tensors = {tensor_name(structure, i): t for i, t in leaves if i not in structure.same}
    tensors = tensors or {source.bind(anchor): anchor}
    varying = list(varying_dimensions(structure).values())
    guard = source.bind(tensor_guard(list(tensors.values()), varying), "same_tensors")
    check.reject(f"not {guard}({', '.join(tensors)})")
    if len(separate := check.arrays + (check.containers if distinct else [])) > 1:
        check.reject(f"len({{*map(id, {tuple_text(separate)})}}) != {len(separate)}")


class _CheckWriter:
    def __init__(self, source: Source, structure: Structure) -> None:
        self.source, self.structure = source, structure
        #: The variables that hold mutable containers, and those that hold arrays.
        self.containers: list[str] = []
        self.arrays: list[str] = []
        #: Conditions that can be tested only once every object has its name.
        self.last: list[str] = []

    def reject(self, condition: str) -> None:
        self.source.add(f"if {condition}: return MISS")

    def unpack(self, names: list[str], expression: str) -> None:
        self.source.add(f"{tuple_text(names)} = {expression}")

    def differs(self, expression: str, value: object) -> str:
        name = self.source.bind(value)
        if value is None or isinstance(value, bool):
            return f"{expression} is not {name}"
        if type(value) in EXACT:
            cls = self.source.bind(type(value))
            return f"type({expression}) is not {cls} or {expression} != {name}"
        return f"not {self.source.bind(same_constant)}({expression}, {name})"

    def other_keys(self, expression: str, keys: tuple[object, ...]) -> str:
        if all(type(key) is str for key in keys):
            return f"[*{expression}] != {self.source.bind(list(keys))}"
        return self.differs(f"tuple({expression})", keys)

    def arguments(self, call: Call) -> None:
        children = list(zip(call.sources, self.structure.children(0), strict=True))
        names = {origin: f"v{index}" for origin, index in children}
        count, keywords = call.spelling
        self.unpack([names[position] for position in range(count)], "args")
        if keywords:
            self.reject(self.other_keys("kwargs", keywords))
            self.unpack([names[keyword] for keyword in keywords], "kwargs.values()")
        else:
            self.reject("kwargs")
        for origin, index in children:
            if origin is None:  # A default is always the same object, but a container may change.
                self.source.add(f"v{index} = {self.source.bind(call.flat.objects[index])}")
            if origin is not None or self.structure.nodes[index].kind is not kinds.CONSTANT:
                self.visit(index)
        for condition in self.last:
            self.reject(condition)

    def visit(self, index: int) -> None:
        node, name, bind = self.structure.nodes[index], f"v{index}", self.source.bind
        if index in self.structure.same:
            self.reject(f"{name} is not v{self.structure.same[index]}")
        elif node.meta is ANY:
            self.reject(f"type({name}) is not {bind(node.form.cls)}")
            if node.form.cls is int:
                self.reject(f"not {-LARGEST_INTEGER} < {name} < {LARGEST_INTEGER}")
        elif node.kind is kinds.CONSTANT:
            self.reject(self.differs(name, node.meta))
        elif node.kind is kinds.ARRAY:
            self.reject(f"not {bind(is_plain_array)}({name})")
            self.reject(f"{name}.dtype.kind not in 'biufc'")
            self.source.add(f"t{index} = {bind(array_to_tensor)}({name})")
            self.arrays.append(name)
        elif node.kind is kinds.WEAK:
            self.reject(f"type({name}) is not {bind(node.form.cls)}")
            if (target := self.structure.target(index)) is None:
                self.reject(f"{bind(weak.target_of)}({name}) is not None")
            else:
                self.last.append(f"{name} is not {bind(weak.MAKERS[node.form.cls])}(v{target})")
        elif node.kind is not kinds.TENSOR:
            self.reject(f"type({name}) is not {bind(node.form.cls)}")
            children = list(self.structure.children(index))
            self.open(name, node, [f"v{child}" for child in children])
            for child in children:
                self.visit(child)

    def open(self, name: str, node: Node, children: list[str]) -> None:
        form, kind, bind = node.form, node.kind, self.source.bind
        items, attributes = children[: node.size], children[node.size :]
        if kind is kinds.PARSED:
            parser = bind(node.meta, "parser")
            self.reject(f"{bind(parser_for)}({bind(form.cls)}) is not {parser}")
            self.unpack(items[:-1], f"{parser}.yieldTensors({name})")
            self.source.add(f"{items[-1]} = {name}")
            return
        if form.mutable:
            self.containers.append(name)
        if kind.split:
            self.reject(f"{bind(kind.current)}() is not {bind(kind)}")
            self.source.add(f"meta, keys, items = {bind(kind.split)}({name})")
            self.reject(self.differs("meta", node.meta))
            self.reject(self.differs("keys", node.keys))
            self.unpack(items, "items")
            return
        # A plain container can be iterated directly, with no fear that a subclass's code runs.
        own_order = kind is kinds.TUPLE and getattr(form.cls, "__iter__", None) is tuple.__iter__
        plain = form.cls is kind.base or own_order
        if kind.meta is not kinds.OBJECT.meta:
            self.reject(self.differs(f"{bind(kind.meta)}({name})", node.meta))
        if kind.keys:
            keys = name if plain else f"{bind(kind.keys)}({name})"
            self.reject(self.other_keys(keys, node.keys or ()))
        if plain:
            self.unpack(items, f"{name}.values()" if kind.keys else name)
        elif kind.items is not kinds.OBJECT.items:
            self.unpack(items, f"{bind(kind.items)}({name})")
        if kind is kinds.FIELDS:
            self.source.add(f"fields = {bind(readable_fields)}({name})")
        elif kind is kinds.OBJECT and form.has_dict and not form.slots:
            # Only if there are extra attributes is it worth having the form leave out our own.
            self.source.add(f"fields = {bind(object.__getattribute__)}({name}, '__dict__')")
            self.source.add(f"if len(fields) > {len(node.names)}:")
            self.source.add(f"    fields = {bind(form)}.attributes({name})")
        elif form.has_dict or form.slots:
            self.source.add(f"fields = {bind(form)}.attributes({name})")
        else:
            return
        self.reject(self.other_keys("fields", node.names))
        self.unpack(attributes, "fields.values()")
