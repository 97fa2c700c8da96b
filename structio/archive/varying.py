"""Check that what varies in a manifest's signatures, programs and results fits together."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from structio.archive.operations import alike, require
from structio.dims import ANY, Varying, declared_sizes
from structio.program import TensorSpec, spec_of
from structio.program.serial import item
from structio.program.sizes import READ_SIZE, varies
from structio.signature.varying import varying_dimensions
from structio.trace.conditions import Conditions
from structio.trace.result import Leaf, Returned, Trace
from structio.tree.structure import DATA, Structure


def check_signature(conditions: Conditions, dynamic: object) -> None:
    """Only what the options let vary may, and each layout is one that its tensor can have."""
    structure = conditions.structure
    allowed = {ANY} if dynamic is True else set()
    if not isinstance(dynamic, bool):
        allowed = {size for dims in declared_sizes(dynamic).values() for size in dims.values()}
    numbers = any(node.meta is ANY for node in structure.nodes)
    require(dynamic is True or not numbers, "a number varies that the options fix")
    varying = varying_dimensions(structure)
    for index, (layout, *_) in zip(structure.leaves, conditions.layouts, strict=True):
        shape = structure.nodes[index].meta.shape
        sizes = {size for size in shape if type(size) is Varying or dynamic is True}
        require(sizes <= allowed, "a size varies otherwise than the options say")
        if varying[structure.same.get(index, index)]:
            dims, gaps = layout[::2], layout[1::2]
            known = {*dims} <= {*range(len(shape))} and {*gaps} <= {-1, 0, 1}
            require(known and len({*dims}) == len(gaps) == len(dims), "a layout is of no tensor")
        else:
            require(len(layout) == len(shape), "strides do not fit shapes")


def argument_fits(arguments: Structure, index: int, placeholder: fx.Node) -> bool:
    """Whether a program takes every tensor or number that may stand at a node of the arguments."""
    node, spec = arguments.nodes[index], spec_of(placeholder)
    if node.meta is ANY:
        dtype = torch.float64 if node.form.cls is float else torch.int64
        return (spec.dtype, spec.shape, spec.device.type) == (dtype, (), "cpu")
    require(node.kind in DATA, "an input is no tensor")
    dtype, shape, device = node.meta
    # A size that has become a plain number is still read, to be checked.
    read = {user.args[1] for user in placeholder.users if user.target is READ_SIZE}
    return (dtype, len(shape), device) == (spec.dtype, len(spec.shape), spec.device) and all(
        varies(taken) or dim in read if type(given) is Varying else given == taken
        for dim, (given, taken) in enumerate(_paired(arguments, index, spec))
    )


def _paired(arguments: Structure, index: int, spec: TensorSpec) -> Iterator[tuple[Any, int]]:
    """A tensor that stands at several paths varies only where it does at all of them."""
    shape, varying = arguments.nodes[index].meta.shape, varying_dimensions(arguments)[index]
    for dim, (given, taken) in enumerate(zip(shape, spec.shape, strict=True)):
        yield int(taken) if type(given) is Varying and dim not in varying else given, taken


def check_returned(number: Returned, outputs: Sequence[TensorSpec]) -> None:
    spec = item(outputs, number.output)
    require(not spec.shape and spec.dtype in (torch.int64, torch.float64), "a number is a tensor")


def check_viewings(leaf: Leaf, base: TensorSpec, result: Any, trace: Trace) -> None:
    """Apply a leaf's views to a tensor of the traced call's shape, whose memory is not touched."""
    outputs = trace.program.outputs

    def example(value: Any) -> Any:
        if type(value) is not Returned:
            return tuple(map(example, value)) if type(value) is tuple else value
        check_returned(value, [*map(spec_of, outputs)])
        number = outputs[value.output].args[0]
        return number.meta["spec"] if isinstance(number, fx.Node) else number

    require(leaf.view is None, "a result is a view in two ways")
    dtype, shape, stride, device = base.example() if leaf.output is None else base.example().dense()
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    for op, args in leaf.viewings:
        tensor = op(tensor, *example(args))
    require(alike(tensor, result), "a view has another shape than its result")


def changes_shape(trace: Trace, arguments: Structure, top: int) -> bool:
    """Whether any tensor below a node of the result may have another shape in another call."""
    outputs, result = trace.program.outputs, trace.result

    def free(leaf: Leaf) -> bool:
        if leaf.viewings or leaf.view is not None:
            return bool(leaf.viewings)
        if leaf.output is not None:
            return varies(spec_of(outputs[leaf.output]))
        return isinstance(leaf.outside, int) and bool(varying_dimensions(arguments)[leaf.outside])

    below = (result.same.get(index, index) for index in range(top, result.ends[top]))
    return any(free(trace.leaves[index]) for index in below if index in trace.leaves)
