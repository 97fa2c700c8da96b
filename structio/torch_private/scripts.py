"""Looking inside TorchScript, whose interpreter runs out of Python's sight."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import torch

from structio.torch_private.names import private

_C: Any = torch._C
# torch is dropping TorchScript piece by piece.
SCRIPT_MODULE: type = getattr(torch.jit, "ScriptModule", type("Absent", (), {}))
#: A context that turns on or off the optimizer, which fuses operations out of a trace's sight.
optimizer: Any = getattr(torch.jit, "optimized_execution", contextlib.nullcontext)
_FUNCTIONS = tuple(getattr(_C, n) for n in ("ScriptFunction", "ScriptMethod") if hasattr(_C, n))
_UNITS = tuple(getattr(_C, n) for n in ("CompilationUnit",) if hasattr(_C, n))

_TASKS = "hands work to another thread. Call that function directly"
_GRADIENTS = "uses gradients, and structio runs inference only"
#: What the interpreter does by itself, with no operation for a trace to see.
_UNSEEN = {
    "prim::tolist": "reads values with tolist(). Read them with item(), or leave it unscripted",
    "aten::manual_seed": "reseeds a random generator. Seed it before the call",
    "aten::save": "writes a file. Do that after the call",
    "aten::storage_offset": "reads a storage offset. Leave it unscripted",
    **dict.fromkeys(("prim::fork", "prim::rpc_async", "prim::rpc_sync"), _TASKS),
    **dict.fromkeys(("aten::grad", "aten::backward", "prim::grad"), _GRADIENTS),
}
#: These take tensors, and learn nothing of their sizes or values.
_PASSING = frozenset(
    """aten::dim prim::dtype prim::device prim::GetAttr prim::If prim::Loop prim::unchecked_cast
    prim::ListConstruct prim::TupleConstruct prim::TupleUnpack prim::TupleIndex""".split()
)
_PLAIN_TYPES = {f"{name}Type" for name in "Int Float Bool String None DeviceObj".split()}
_TEXTS = ("aten::str", "aten::format", "aten::percentFormat")


def script_attributes(module: Any) -> dict[str, Any]:
    """Return the submodules, tensors and other attributes of a TorchScript module."""
    found = dict(module.named_children())
    for name in private(_C).ConcreteModuleType.from_jit_type(module._c._type()).get_attributes():
        value = module._c.getattr(name)
        if isinstance(value, torch.Tensor | int | float | str | None):
            found[name] = value
        elif isinstance(value, list | tuple | dict):
            # Each reading makes a new container, so its items are listed instead.
            items = dict(value if isinstance(value, dict) else enumerate(value))
            tensors = {k: items.pop(k) for k in list(items) if isinstance(items[k], torch.Tensor)}
            found |= {f"{name}[{key!r}]": tensor for key, tensor in tensors.items()}
            found[f"{name}[:]"] = repr(items)
    return found


def graphs_of(value: Any, names: Container[str]) -> list[Any]:
    """Return the graphs that calling `value`, or its members with these names, would run."""
    cls = type(value)
    if issubclass(cls, SCRIPT_MODULE):
        methods = (name for name in value._c._method_names() if name == "forward" or name in names)
        return [_inlined(value._c._get_method(name)) for name in methods]
    if issubclass(cls, _UNITS):
        return [_inlined(f) for f in value.get_functions() if f.name in names]
    return [_inlined(value)] if issubclass(cls, _FUNCTIONS) else []


def _inlined(function: Any) -> Any:
    """Copy a graph with all that it calls. With the optimizer off, torch inlines one level."""
    graph = function.inlined_graph
    while calls := _calls(graph):
        _C._jit_pass_inline(graph)
        if _calls(graph) == calls:  # A call through an interface stays.
            break
    return graph


def _calls(graph: Any) -> list[str]:
    return [str(node) for node in _nodes(graph) if node.kind().startswith("prim::Call")]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def constant_tensors(graph: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors that freezing or tracing has built into a graph."""
    for node in _nodes(graph):
        if node.kind() == "prim::Constant" and "Tensor" in node.output().type().annotation_str:
            value = node.output().toIValue()
            items = value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, torch.Tensor))


def unseen_work(graph: Any) -> str | None:
    """Say what a graph does that a trace cannot follow."""
    for node in _nodes(graph):
        kind, inputs = node.kind(), list(node.inputs())
        if kind in _UNSEEN:
            return _UNSEEN[kind]
        if kind in _TEXTS and any("Tensor" in v.type().annotation_str for v in inputs):
            if not _only_shown(node.output()):
                return "turns a tensor into text. Read its values with item()"
        elif inputs and inputs[0].node().kind() == "prim::GetAttr" and _edits_container(node):
            return "changes a list or dict of its module. Keep that state in a buffer"
    return None


def reads_sizes(graph: Any) -> bool:
    """Whether the interpreter may learn a size, and does not just hand tensors to operations."""
    return not all(map(_hides_sizes, _nodes(graph)))


def is_function_without_sizes(value: Any) -> bool:
    return type(value) in _FUNCTIONS and not reads_sizes(_inlined(value))


def _hides_sizes(node: Any) -> bool:
    kind, given = node.kind(), [value.type() for value in node.inputs()]
    if kind in ("aten::__is__", "aten::__isnot__"):
        return any(each.kind() == "NoneType" for each in given)
    if kind in _PASSING or (kind != "prim::PythonOp" and all(map(_is_plain, given))):
        return True
    name = node.schema().partition("(")[0]  # It is empty for the interpreter's own statements.
    gives_tensors = all(value.type().kind() == "TensorType" for value in node.outputs())
    return bool(name and gives_tensors and _C._dispatch_has_kernel(name))


def _is_plain(type_: Any) -> bool:
    inner = type_.containedTypes()
    return all(map(_is_plain, inner)) if inner else type_.kind() in _PLAIN_TYPES


def _only_shown(text: Any) -> bool:
    return all(
        use.user.kind() in ("prim::Print", "prim::RaiseException", "aten::warn")
        or (use.user.kind() in (*_TEXTS, "aten::add") and _only_shown(use.user.output()))
        for use in text.uses()
    )


def _edits_container(node: Any) -> bool:
    return node.inputsAt(0).type().kind() in ("ListType", "DictType") and "!" in node.schema()
