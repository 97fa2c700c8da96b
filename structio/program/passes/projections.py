"""Merge linear layers that read the same input, such as attention's three, into one."""

from collections.abc import Container, Iterable, Sequence

from torch import fx

from structio.program.graph import Program, spec_of
from structio.program.passes.editing import (
    Editor,
    arguments_of,
    aten,
    calls,
    fixed_shape,
    is_pointwise,
    operand_of,
    shape_of,
)
from structio.program.passes.layers import is_plain_linear
from structio.program.passes.weight_only import always_fold, weight_only_nodes
from structio.program.sizes import fixed, varies

#: Merging saves a fixed cost for each layer, and keeps all of the results alive together.
_LARGEST_RESULT_BYTES = 1 << 22


def merge_projections(program: Program) -> None:
    known = weight_only_nodes(program)

    def is_worth_merging(layer: fx.Node) -> bool:
        # A copy of a weight that has other uses would be a second one, and an activation is
        # better fused into its own layer.
        activated = any(is_pointwise(user) and len(user.args) == 1 for user in layer.users)
        return len(operand_of(layer, 1).users) == 1 and not activated

    linear = filter(is_plain_linear, calls(program, {aten.linear.default}))
    for layers in siblings(filter(is_worth_merging, linear), known):
        specs = [spec_of(layer) for layer in layers]
        # Where sizes vary they are always merged, so that all traces share one packed weight.
        if varies(specs) or sum(int(spec.nbytes) for spec in specs) <= _LARGEST_RESULT_BYTES:
            merge_layers(layers)


def siblings(layers: Iterable[fx.Node], known: Container[fx.Node]) -> list[list[fx.Node]]:
    """Return the groups of linear layers that can be merged. `known` holds weight-only nodes."""
    groups: dict[fx.Node, list[fx.Node]] = {}
    for layer in layers:
        x, weight, bias = arguments_of(layer).values()
        # Weights are there from the start, so the merged layer can run where the first did.
        stored = all(w in known and w.op == "placeholder" for w in (weight, bias) if w is not None)
        if stored and x not in known:
            groups.setdefault(x, []).append(layer)
    return [group for group in groups.values() if len(group) > 1]


def merge_layers(layers: Sequence[fx.Node]) -> None:
    edit = Editor(layers[0])
    inputs, weights, biases = zip(*(arguments_of(n).values() for n in layers), strict=True)
    width = sum(fixed_shape(weight)[0] for weight in weights)

    def joined(parts: Sequence[fx.Node]) -> fx.Node:
        first = spec_of(parts[0])
        return edit.call(aten.cat.default, list(parts), like=first, shape=(width, *first.shape[1:]))

    def zeros(weight: fx.Node) -> fx.Node:
        size = [fixed_shape(weight)[0]]
        spec = spec_of(weight).dense(size)
        node = edit.call(aten.zeros.default, size, like=spec, dtype=spec.dtype, device=spec.device)
        always_fold(node)
        return node

    *rows, _ = shape_of(layers[0])
    bias = None
    if any(biases):
        bias = joined([own or zeros(weight) for own, weight in zip(biases, weights, strict=True)])
    merged = edit.call(aten.linear.default, inputs[0], joined(weights), bias, shape=(*rows, width))
    start = 0
    for layer in layers:
        end = start + fixed(shape_of(layer)[-1])
        Editor(layer).replace(Editor(layer).slice(merged, len(rows), start, end))
        start = end
