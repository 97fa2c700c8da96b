"""What any device's compiler does first: move the work on weights alone to load time."""

import torch

from structio.executors.simulator.profile import Profile
from structio.program import Program
from structio.program.passes import Fold, simplify, split_weight_only
from structio.program.passes.weight_only import find_folds, keep_live


def prepare(program: Program, profile: Profile) -> tuple[Program, list[Fold]]:
    """Return the program that the device runs, and how the host computes its weights."""
    program = simplify(program) if profile.fold_batch_norm else program.copy()
    for fold in find_folds(program):
        # A weight that is read as it is will be on the device anyway, and folding a view of it, as
        # tied embeddings have, would store it twice. A value whose shape depends on a weight's
        # values could outgrow its place.
        if not fold.operations or _has_checked_shape(fold):
            keep_live(program, fold.indices)
    program, folds = split_weight_only(program)
    names = (
        fold.sources[0].meta["name"] if fold.sources else "a constant"
        for fold in folds
        for _ in fold.results
    )
    for weight, name in zip(program.weights, names, strict=True):
        weight.meta["name"] = name
    return program, folds


def _has_checked_shape(fold: Fold) -> bool:
    check = torch.ops.structio.check_shape.default
    return any(user.target is check for result in fold.results for user in result.users)
