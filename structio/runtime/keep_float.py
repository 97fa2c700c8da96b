"""Check the names in `Options.keep_float`, and spell them as each engine's programs do."""

import dataclasses
import itertools

import torch

from structio.errors import Error, did_you_mean
from structio.options import Options
from structio.program.passes.kept import is_within
from structio.runtime.subject import LiveModel, Subject


def with_every_name(options: Options, subject: Subject) -> Options:
    """Refuse a name that the model lacks, and add the other names of a submodule that has several.

    A program knows such a submodule by only one of them.
    """
    names = options.keep_float
    if not names or (not isinstance(subject, LiveModel) and names == subject.options.keep_float):
        return options
    modules = _submodules(subject)
    for name in names:
        if name not in modules:
            raise Error(
                f"Options(keep_float=...) names {name!r}, which is not a submodule of the model."
                f"{did_you_mean(name, modules)}"
            )
    kept = {identity for path, identity in modules.items() if is_within(path, names)}
    others = [path for path in modules if modules[path] in kept and not is_within(path, names)]
    return dataclasses.replace(options, keep_float=[*names, *others])


def _submodules(subject: Subject) -> dict[str, object]:
    """Map each path to what identifies its module. A loaded model knows those with weights."""
    if not isinstance(subject, LiveModel):
        owners = (name.split(".")[:-1] for name in subject.model.state_dict())
        return {p: p for each in owners for p in itertools.accumulate(each, "{}.{}".format)}
    root = getattr(subject.model, "__self__", subject.model)
    if not isinstance(root, torch.nn.Module):
        raise Error("Options(keep_float=...) needs a model that is a module, or a module's method.")
    return {path: id(each) for path, each in root.named_modules(remove_duplicate=False) if path}


def for_part(options: Options, path: str, part: Subject) -> Options:
    """Return the options of a submodule or method, whose programs count names from its module."""
    if isinstance(part, LiveModel):
        is_method = not isinstance(part.model, torch.nn.Module)
    else:
        is_method = part.parameters.name.rpartition(".")[2] == path.rpartition(".")[2]
    root = path.rpartition(".")[0] if is_method else path
    if not root or not options.keep_float:
        return options
    if is_within(root, options.keep_float):
        return dataclasses.replace(options, precision=None)
    below = (name for name in options.keep_float if is_within(name, [root]))
    return dataclasses.replace(options, keep_float=[name[len(root) + 1 :] for name in below])
