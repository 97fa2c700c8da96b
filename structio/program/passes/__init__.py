"""Rewrites that any executor can use.

A pass edits a program in place. `simplify` and `apply_passes` work on a copy.
"""

from collections.abc import Callable, Iterable

from structio.program.graph import Program
from structio.program.passes.activations import recognise_activations
from structio.program.passes.batch_norm import expand_batch_norm, fold_batch_norm
from structio.program.passes.layers import recognise_linear
from structio.program.passes.projections import merge_projections
from structio.program.passes.redundancy import (
    detach_factories,
    remove_dead_code,
    share_common_subexpressions,
)
from structio.program.passes.tiling import split_large_batches
from structio.program.passes.transformer import recognise_transformer
from structio.program.passes.used_rows import compute_only_used_rows
from structio.program.passes.views import collapse_views
from structio.program.passes.weight_only import Fold, split_weight_only

Pass = Callable[[Program], None]

#: These leave eager's rounding as it is.
EXACT_PASSES: tuple[Pass, ...] = (remove_dead_code, share_common_subexpressions)


def apply_passes(program: Program, passes: Iterable[Pass]) -> Program:
    """Return a copy after `passes`. If the program is `exact`, only `EXACT_PASSES` of them run."""
    program = program.copy()
    for rewrite in passes:
        if not program.exact or rewrite in EXACT_PASSES:
            rewrite(program)
    return program


def simplify(program: Program) -> Program:
    """Return a copy without dead code, repeated work, chains of views or foldable batch norms."""
    return apply_passes(
        program,
        (remove_dead_code, collapse_views, share_common_subexpressions, fold_batch_norm),
    )


__all__ = [
    "EXACT_PASSES",
    "Fold",
    "Pass",
    "apply_passes",
    "collapse_views",
    "compute_only_used_rows",
    "detach_factories",
    "expand_batch_norm",
    "fold_batch_norm",
    "merge_projections",
    "recognise_activations",
    "recognise_linear",
    "recognise_transformer",
    "remove_dead_code",
    "share_common_subexpressions",
    "simplify",
    "split_large_batches",
    "split_weight_only",
]
