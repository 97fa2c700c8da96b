"""Lower a program to steps that read and write places in device memory."""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from structio.executors.simulator.planner import Buffer, Plan, pack, plan
from structio.executors.simulator.profile import Profile
from structio.program import Program, TensorSpec, spec_of
from structio.torch_private.operators import Operator, is_view


class Place(NamedTuple):
    """Where a value lies: in the buffer of `owner`, which is the value itself unless it is a view.

    `dtype` is the one stored. `stride` and `offset` count its elements.
    """

    owner: fx.Node
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        """The bytes that reading it touches: a broadcast element counts once."""
        sizes = (n if step else min(n, 1) for n, step in zip(self.shape, self.stride, strict=True))
        return math.prod(sizes) * self.dtype.itemsize


class Step(NamedTuple):
    """One operation, and the results that it stores, each with its path in what it returns."""

    node: fx.Node
    results: tuple[tuple[tuple[int, ...], fx.Node], ...]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A call, in order: `before`, `uploads`, `steps`, `downloads`, `after`."""

    program: Program
    #: What the host computes from the inputs.
    before: list[fx.Node]
    uploads: list[fx.Node]
    steps: list[Step]
    downloads: list[fx.Node]
    #: What the host computes from the downloads.
    after: list[fx.Node]
    places: dict[fx.Node, Place]
    #: Each activation's buffer. Its life is counted in uploads, steps and downloads.
    buffers: dict[fx.Node, Buffer]
    arena: Plan
    #: Each weight's offset in a segment of `weight_bytes`.
    weights: dict[fx.Node, int]
    weight_bytes: int


def lower(program: Program, profile: Profile) -> Schedule:
    before, after = _host_ends(program, profile)
    on_host = {*before, *after}
    on_device = [node for node in program.operations if node not in on_host]
    read_by_device = {source for node in on_device for source in node.all_input_nodes}
    read_by_host = {*program.outputs, *(source for n in after for source in n.all_input_nodes)}

    uploads = [node for node in (*program.inputs, *before) if node in read_by_device]
    places = {node: _own_place(node, profile) for node in (*program.weights, *uploads)}
    offsets, weight_bytes = pack([places[node].nbytes for node in program.weights])
    weights = dict(zip(program.weights, offsets, strict=True))
    steps = []
    for node in on_device:
        if node.target is operator.getitem:
            continue
        results = tuple(_results(node))
        views = _view_places(node, results, places, profile)
        if views is None:
            steps.append(Step(node, results))
            places |= {result: _own_place(result, profile) for _, result in results}
        else:
            places |= views
    downloads = [node for node in (*weights, *on_device) if node in read_by_host]

    touched = [
        *([node] for node in uploads),
        *([*step.node.all_input_nodes, *(result for _, result in step.results)] for step in steps),
        *([node] for node in downloads),
    ]
    buffers: dict[fx.Node, Buffer] = {}
    for time, nodes in enumerate(touched):
        for owner in (places[node].owner for node in nodes):
            if owner not in weights:
                first = buffers[owner].first if owner in buffers else time
                buffers[owner] = Buffer(places[owner].nbytes, first, time)
    arena = plan(list(buffers.values()))
    order = before, uploads, steps, downloads, after
    return Schedule(program, *order, places, buffers, arena, weights, weight_bytes)


def _host_ends(program: Program, profile: Profile) -> tuple[list[fx.Node], list[fx.Node]]:
    """Find the host's operations at the two ends of a program, with the views around them."""
    if not profile.host_operations:
        return [], []

    def rearranges_what_device_lacks(node: fx.Node) -> bool:
        target, spec = node.target, node.meta.get("spec")
        if target is not operator.getitem and not _rearranges(target):
            return False
        specs = [spec] if isinstance(spec, TensorSpec) else spec or ()
        return not all(profile.holds(each.dtype) for each in specs)

    candidates = [
        node
        for node in program.operations
        if profile.leaves_to_host(node.target) or rearranges_what_device_lacks(node)
    ]
    before = dict.fromkeys(program.inputs)
    for node in candidates:
        if all(source in before for source in node.all_input_nodes):
            before[node] = None
    after = {program.graph.output_node()}
    for node in reversed(candidates):
        if node not in before and all(user in after for user in node.users):
            after.add(node)
    return [n for n in candidates if n in before], [n for n in candidates if n in after]


def _rearranges(target: object) -> bool:
    return isinstance(target, Operator) and (is_view(target) or target is _CLONE)


_CLONE = torch.ops.aten.clone.default


def _results(
    node: fx.Node, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], fx.Node]]:
    """List the tensors that an operation gives. Of several, only those that are taken."""
    if isinstance(node.meta.get("spec"), TensorSpec):
        yield path, node
        return
    for user in node.users:
        if user.target is operator.getitem:
            position: Any = user.args[1]
            yield from _results(user, (*path, position))


def pick(result: Any, path: tuple[int, ...]) -> torch.Tensor:
    """Take one tensor from what an operation returned."""
    for position in path:
        result = result[position]
    tensor: torch.Tensor = result
    return tensor


def _own_place(node: fx.Node, profile: Profile) -> Place:
    """Lay a value out as eager did, so that kernels round alike, but without gaps or overlap."""
    spec = spec_of(node)
    stride, size = list(spec.stride), 1
    for dim in sorted(range(len(stride)), key=lambda d: (spec.stride[d] or math.inf, -d)):
        if spec.shape[dim] != 1:
            stride[dim], size = size, size * spec.shape[dim]
    return Place(node, profile.stored(spec.dtype), spec.shape, tuple(stride))


def _view_places(
    node: fx.Node,
    results: tuple[tuple[tuple[int, ...], fx.Node], ...],
    places: dict[fx.Node, Place],
    profile: Profile,
) -> dict[fx.Node, Place] | None:
    """Return where an operation's results lie inside its argument, or None if it must be run."""
    op: Any = node.target
    if op.namespace != "aten" or not is_view(op) or node.all_input_nodes != [node.args[0]]:
        return None
    (source,) = node.all_input_nodes
    place, dtype = places[source], spec_of(source).dtype
    # On a tensor without data, torch works out the view's strides, or shows that it has to copy.
    extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(place.shape, place.stride, strict=True))
    memory = torch.empty(place.offset + extent, dtype=dtype, device="meta")
    returned = op(
        memory.as_strided(place.shape, place.stride, place.offset), *node.args[1:], **node.kwargs
    )
    views = {}
    for path, result in results:
        view = pick(returned, path)
        shares = view.untyped_storage() is memory.untyped_storage()
        # A narrowed value has other bits than the model expects, so they cannot be reinterpreted.
        same_bits = view.dtype == dtype or not {view.dtype, dtype} & profile.narrow.keys()
        if not shares or not same_bits or view.is_conj() or view.is_neg():
            return None
        layout = tuple(view.shape), view.stride(), int(view.storage_offset())
        views[result] = Place(place.owner, profile.stored(view.dtype), *layout)
    return views
