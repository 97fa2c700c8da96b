"""Give the paths of one file the same outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from structio.errors import ArchiveError
from structio.exporting.interface import Interface, interface_of
from structio.paths.traced import TracedPath
from structio.program import TensorSpec, spec_of
from structio.program.passes.editing import Editor, aten
from structio.state.places import Place
from structio.trace.result import Outside, Returned, Trace
from structio.tree import kinds
from structio.tree.forms import Form
from structio.tree.structure import DATA, Node, Structure

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def aligned(paths: Sequence[TracedPath], namespace: str) -> list[tuple[Trace, Interface]]:
    """Return each path's trace and interface, or raise if one file cannot hold them all.

    A number in the result that is not the same constant on every path becomes an output of each.
    """
    traces = [path.trace for path in paths]
    if len(traces) > 1:
        columns = enumerate(zip(*(trace.result.nodes for trace in traces), strict=False))
        numbers = [index for index, nodes in columns if _is_varying_number(nodes)]
        traces = [_returning(trace, numbers) for trace in traces]
    found = [(t, interface_of(t, p.call, namespace)) for t, p in zip(traces, paths, strict=True)]
    for path, (trace, interface) in zip(paths[1:], found[1:], strict=True):
        _require_same_sharing(paths[0].call.flat.structure, path.call.flat.structure, "arguments")
        if _outline(trace, interface) != _outline(*found[0]):
            if trace.result.node_paths == traces[0].result.node_paths:
                _require_same_sharing(traces[0].result, trace.result, "result")
            raise ArchiveError("There the model returns or changes something of another kind.")
    return found


def _require_same_sharing(first: Structure, other: Structure, what: str) -> None:
    if differing := first.same.items() ^ other.same.items():
        later, earlier = (first.node_paths[index] for index in min(differing))
        raise ArchiveError(
            f"In the {what}, {earlier} and {later} are the same object on only one of the paths. "
            "Make one of them a copy."
        )


def _is_varying_number(nodes: Sequence[Node]) -> bool:
    constants = [n.meta for n in nodes if n.kind is kinds.CONSTANT and _fits_tensor(n.meta)]
    computed = [node for node in nodes if type(node.meta) is Returned]
    differ = computed or len(set(map(repr, constants))) > 1
    return bool(differ) and len(constants) + len(computed) == len(nodes)


def _fits_tensor(value: object) -> bool:
    return -(2**63) <= value < 2**63 if type(value) is int else type(value) in _DTYPES


def _returning(trace: Trace, numbers: Sequence[int]) -> Trace:
    """Give each of these nodes of the result an output of its own."""
    program, nodes = trace.program.copy(), list(trace.result.nodes)
    end, outputs = program.graph.output_node(), program.outputs
    for index in numbers:
        if type(number := nodes[index].meta) is Returned:
            outputs.append(outputs[number.output])
        else:
            like = TensorSpec(_DTYPES[type(number)], (), (), torch.device("cpu"))
            options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
            outputs.append(
                Editor(end).call(aten.scalar_tensor.default, number, like=like, **options)
            )
        nodes[index] = Node(Form(object, kinds.REFERENCE), Returned(len(outputs) - 1))
    end.args = (outputs,)
    result = dataclasses.replace(trace.result, nodes=tuple(nodes))
    return dataclasses.replace(trace, program=program, result=result)


def _outline(trace: Trace, interface: Interface) -> object:
    """Describe all that the paths of one file have to agree in."""
    return (
        (interface.input_names, interface.output_names, interface.updates),
        [spec_of(node).dtype for node in interface.program.outputs],
        Structure(tuple(map(_bare, trace.result.nodes)), trace.result.same),
        [(_key(target), edit.set_keys, edit.set_names) for target, edit in trace.edits],
        [(edit.removed_keys, edit.removed_names, edit.cleared) for _, edit in trace.edits],
    )


def _key(source: Outside) -> object:
    return source if isinstance(source, int) else source.path


def _bare(node: Node) -> Node:
    """Leave out a tensor's shape and a number's position, and name a part of the model."""
    if node.kind in DATA or type(node.meta) is Returned:
        return node._replace(meta=None)
    return node._replace(meta=node.meta.path) if isinstance(node.meta, Place) else node
