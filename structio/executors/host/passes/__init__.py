"""The host's rewrites of a program, in order."""

from dataclasses import replace

from structio.executors.host.passes.arithmetic import shorten_arithmetic
from structio.executors.host.passes.attention import fuse_attention
from structio.executors.host.passes.int8 import lower_int8
from structio.executors.host.passes.layers import lower_layers, lower_recurrent, lower_small_linear
from structio.executors.host.passes.layouts import drop_copies, pin_convolutions, pin_layouts
from structio.executors.host.passes.widening import undo_needless_precision, widen_products
from structio.program import Program, passes
from structio.torch_private.bindings import LAZY_VIEWS

_PASSES: tuple[passes.Pass, ...] = (
    passes.remove_dead_code,
    passes.detach_factories,
    undo_needless_precision,
    pin_layouts,
    drop_copies,
    passes.collapse_views,
    passes.share_common_subexpressions,
    passes.recognise_activations,
    fuse_attention,
    passes.recognise_linear,
    passes.fold_batch_norm,
    passes.expand_batch_norm,
    passes.compute_only_used_rows,
    passes.recognise_transformer,
    shorten_arithmetic,
    passes.merge_projections,
    passes.split_large_batches,
    lower_recurrent,
    lower_layers,
    widen_products,
    pin_convolutions,
    passes.remove_dead_code,
    lower_small_linear,
    passes.collapse_views,
    passes.share_common_subexpressions,
)


def optimise(program: Program) -> Program:
    """Return a copy of a program that calls the host's kernels."""
    # Copies cannot be dropped or added freely where torch tracks a lazy conjugate or negation.
    if any(program.graph.find_nodes(op="call_function", target=op) for op in LAZY_VIEWS):
        program = replace(program, exact=True)
    program = passes.apply_passes(program, _PASSES)
    # Unlike the passes above, this one applies to an `exact` program too.
    lower_int8(program)
    return program
