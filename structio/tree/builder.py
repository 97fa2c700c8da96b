"""Generate the code that rebuilds a tree."""

from collections.abc import Callable

from structio.source import Source, tuple_text
from structio.tree import kinds, weak
from structio.tree.forms import instance_dict
from structio.tree.structure import DATA, Node, Structure


def emit_build(source: Source, structure: Structure, leaf: Callable[[int], str]) -> list[str]:
    """Add lines that build the children of the root, and return an expression for each.

    `leaf(index)` gives the expression for a tensor, an array or a reference.
    """
    names: dict[int, str] = {}
    #: The containers that were created empty, so that a weak reference could point at them.
    empty: set[int] = set()

    def early(index: int) -> str:
        node = structure.nodes[index]
        if index in names or not node.fillable:
            return visit(index)
        if index not in empty:
            empty.add(index)
            source.add(f"r{index} = {source.bind(node)}.create_empty()")
        return f"r{index}"

    def visit(index: int) -> str:
        index = structure.same.get(index, index)
        node, name, bind = structure.nodes[index], f"r{index}", source.bind
        if index in names:
            return names[index]
        if node.kind in (kinds.CONSTANT, kinds.SEALED):
            return bind(node.meta)
        if node.kind in (*DATA, kinds.REFERENCE):
            name = leaf(index)
        elif node.kind is kinds.WEAK:
            target = structure.target(index)
            pointed = "None" if target is None else early(target)
            source.add(f"{name} = {bind(weak.refer)}({bind(node.form.cls)}, {pointed})")
        else:
            children = list(map(visit, structure.children(index)))
            if index in empty:
                layout = f"{bind(node.keys)}, {bind(node.names)}"
                source.add(f"{bind(node.form)}.fill({name}, {layout}, {tuple_text(children)})")
            else:
                _emit_node(source, name, node, children)
        names[index] = name
        return name

    built = list(map(visit, structure.children(0)))
    # `visit` refers to itself, and that cycle would keep `source` past `destroy()`.
    visit = leaf  # type: ignore[assignment]
    return built


def _emit_node(source: Source, name: str, node: Node, children: list[str]) -> None:
    form, bind = node.form, source.bind

    def pairs(keys: tuple[object, ...], values: list[str]) -> str:
        return ", ".join(f"{bind(k)}: {v}" for k, v in zip(keys, values, strict=True))

    if form.cls is tuple and node.kind is kinds.TUPLE:
        source.add(f"{name} = {tuple_text(children)}")
    elif form.cls is list and node.kind is kinds.LIST:
        source.add(f"{name} = [{', '.join(children)}]")
    elif form.cls is dict and node.kind is kinds.DICT:
        source.add(f"{name} = {{{pairs(node.keys or (), children)}}}")
    elif node.kind is kinds.TUPLE and not node.names:
        source.add(f"{name} = {bind(tuple.__new__)}({bind(form.cls)}, {tuple_text(children)})")
    elif node.kind is kinds.OBJECT and form.has_dict and not form.slots:
        source.add(f"{name} = {bind(kinds.nearest_new(form.cls))}({bind(form.cls)})")
        source.add(f"{bind(instance_dict)}({name}).update({{{pairs(node.names, children)}}})")
    else:
        source.add(f"{name} = {bind(node)}.build({tuple_text(children)})")
