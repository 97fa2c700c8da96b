"""Run the steps that make very large temporaries on one part of the batch at a time.

Such a temporary fits no cache, and the system hands out fresh pages for it on every call.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch import fx

from structio.program.graph import Program, TensorSpec, origin_of, spec_of
from structio.program.passes.editing import (
    Editor,
    aten,
    is_pointwise,
    is_tensor,
    operand_of,
    shape_of,
)
from structio.program.passes.rows import sources_of_rows
from structio.program.passes.weight_only import weight_only_nodes
from structio.program.requirements import CHECK_THAT
from structio.program.sizes import READ_SIZE, is_number, varies

LARGEST_BYTES = 16 << 20
_MOST_PARTS = 64


def _size(node: fx.Node) -> int:
    spec = node.meta.get("spec")
    return spec.nbytes if isinstance(spec, TensorSpec) and spec.device.type == "cpu" else 0


def split_large_batches(program: Program) -> None:
    if program.dynamic or all(_size(node) <= LARGEST_BYTES for node in program.operations):
        return
    known = weight_only_nodes(program)
    for stretch in list(
        _stretches([n for n in program.graph.nodes if n.op != "placeholder"], known)
    ):
        if count := _part_count(stretch):
            _split(stretch, count)


def _stretches(nodes: Sequence[fx.Node], known: set[fx.Node]) -> Iterator[list[fx.Node]]:
    """Yield the steps that make large temporaries, and those that follow while one is alive."""
    stretch: dict[fx.Node, None] = {}
    waiting: set[fx.Node] = set()
    for node in (node for node in nodes if node not in known):
        large = _size(node) > LARGEST_BYTES
        # An activation stays with its layer, to be fused.
        if stretch and not waiting and not _continues(node, next(reversed(stretch))):
            yield list(stretch)
            stretch = {}
        if large or any(x in stretch for x in node.all_input_nodes):
            stretch[node] = None
            waiting.discard(node)
            waiting.update(node.users if large else ())


def _continues(node: fx.Node, previous: fx.Node) -> bool:
    return is_pointwise(node) and node.all_input_nodes == [previous]


def _part_count(stretch: Sequence[fx.Node]) -> int | None:
    """Return into how many equal parts the steps can be split along their first dimension."""
    inside = set(stretch)
    for node in stretch:
        if not _size(node) or not shape_of(node) or shape_of(node)[0] != shape_of(stretch[0])[0]:
            return None
        sources = sources_of_rows(node, 0)
        if sources is None or any(
            isinstance(x, fx.Node) and x in inside and sources.get(position) != 0
            for position, x in enumerate(node.args)
        ):
            return None
    fewest = -(-2 * max(map(_size, stretch)) // LARGEST_BYTES)
    batch = shape_of(stretch[0])[0]
    counts = range(min(fewest, batch), min(4 * fewest, _MOST_PARTS) + 1)
    return next((count for count in counts if count > 1 and batch % count == 0), None)


def _split(stretch: Sequence[fx.Node], count: int) -> None:
    edit, inside = Editor(stretch[-1]), set(stretch)
    rows = shape_of(stretch[0])[0] // count
    parts: list[Mapping[fx.Node, fx.Node]] = []
    for start in range(0, count * rows, rows):
        copies: dict[fx.Node, fx.Node] = {}
        for node in stretch:
            args = list(node.args)
            for position, dim in (sources_of_rows(node, 0) or {}).items():
                x = operand_of(node, position)
                args[position] = copies.get(x) or edit.slice(x, dim, start, start + rows)
            spec = spec_of(node)._replace(shape=(rows, *shape_of(node)[1:]))
            if node.target is aten.reshape.default:
                args[1] = list(spec.shape)
            assert callable(node.target)
            copies[node] = edit.compute(node.target, *args, **node.kwargs)
            copies[node].meta.update(spec=spec, origin=origin_of(node))
        parts.append(copies)
    for node in stretch:
        if not inside.issuperset(node.users):
            whole = edit.call(aten.cat.default, [part[node] for part in parts], like=spec_of(node))
            node.replace_all_uses_with(whole)
    for node in reversed(stretch):
        node.graph.erase_node(node)


def samples_are_independent(program: Program) -> bool:
    """Whether a program takes one batch, of any size, and treats each sample by itself."""
    inputs = program.inputs
    if len(inputs) != 1 or program.writes or not varies(batch := shape_of(inputs[0])[:1]):
        return False
    if batch[0] in shape_of(inputs[0])[1:]:
        return False
    known, batched = weight_only_nodes(program), set(inputs)
    for node in (node for node in program.operations if node not in known):
        if node.target is CHECK_THAT:
            continue
        if is_number(node):
            if _reads_batch(node, batched) and not all(_is_led_by(u, node) for u in node.users):
                return False
            if node.target is not READ_SIZE and any(map(is_tensor, node.args)):
                return False
            continue
        spec = node.meta.get("spec")
        if not isinstance(spec, TensorSpec) or spec.shape[:1] != batch:
            return False
        sources = {0: 0} if _expands_samples(node) else sources_of_rows(node, 0)
        if sources is None or {*sources.values()} != {0}:
            return False
        # Each use of the batch must be one of the sources.
        others = [x for position, x in enumerate(node.args) if position not in sources], node.kwargs
        read_whole: list[fx.Node] = []
        fx.node.map_arg(others, read_whole.append)
        if not batched.isdisjoint(read_whole):
            return False
        batched.add(node)
    return batched.issuperset(program.outputs)


def _expands_samples(node: fx.Node) -> bool:
    if node.target is not aten.expand.default:
        return False
    before, after = shape_of(operand_of(node)), shape_of(node)
    return len(before) == len(after) and before[0] == after[0]


def _reads_batch(node: fx.Node, batched: set[fx.Node]) -> bool:
    x, *dims = node.args
    return (
        node.target is READ_SIZE
        and x in batched
        and dims[0] in (0, -len(shape_of(operand_of(node))))
    )


def _is_led_by(user: fx.Node, size: fx.Node) -> bool:
    """Whether a node only gives `size` to its result's first dimension."""
    sizes = user.args[1] if user.target in (aten.reshape.default, aten.expand.default) else None
    return isinstance(sizes, Sequence) and size not in sizes[1:]
