"""The parts of a model: the methods and submodules that a wrapper compiles beside its call."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from structio.errors import Error, did_you_mean
from structio.options import Int8
from structio.runtime.engine import Engine
from structio.runtime.keep_float import for_part
from structio.runtime.subject import LiveModel, Stage
from structio.torch_private.dynamo import not_compiled


class _Compiled(NamedTuple):
    #: The method or submodule, or None for one of a loaded model.
    callee: Any
    engine: Engine
    answer: Stage


class Parts:
    """Gives each part an engine, by its path, such as "decode" or "model.encoder"."""

    def __init__(self, main: Engine, add_stages: Callable[[Engine, Stage], Stage]) -> None:
        """`add_stages` puts in front of an engine the stages that apply to every part."""
        self._main, self._add_stages = main, add_stages
        options, subject = main.options, main.subject
        self.model = subject.model
        self._stored = {} if isinstance(subject, LiveModel) else subject.parts
        #: The paths that the options name, or that came with a loaded model.
        self.named = frozenset(self._stored or options.methods)
        #: Whether every submodule that one of the model's methods calls is a part.
        self.automatic = options.dynamic is True and isinstance(subject, LiveModel)
        # Buckets, batching and calibration samples describe the model's own call.
        self._options = dataclasses.replace(
            options,
            buckets=(),
            device_iterations=1,
            replication_factor=1,
            precision=None if isinstance(options.precision, Int8) else options.precision,
        )
        self._held: dict[str, _Compiled] = {}
        if isinstance(subject, LiveModel):
            for path in self.named:
                _check_path(subject.model, path)

    def engines(self) -> dict[str, Engine]:
        return {path: part.engine for path, part in list(self._held.items())}

    def current(self) -> dict[str, Engine]:
        """Return the engines of the parts that still stand at their paths."""
        if self._stored:
            return {path: self._part(path, None).engine for path in self._stored}
        held = list(self._held.items())
        return {path: part.engine for path, part in held if self.at(path) == part.callee}

    def at(self, path: str) -> Any:
        """Return the model's attribute at a path, or None if it has none."""
        try:
            return operator.attrgetter(path)(self.model) if path else self.model
        except AttributeError:
            return None

    def destroy(self) -> None:
        self._held = {}

    def lead_through(self, path: str) -> bool:
        """Whether a named part stands at this path or below it."""
        return path in self.named or any(name.startswith(f"{path}.") for name in self.named)

    @not_compiled
    def call(self, path: str, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run `callee`, which stands at `path` now, compiled."""
        return self._part(path, callee).answer(args, kwargs)

    def _part(self, path: str, callee: Any) -> _Compiled:
        part = self._held.get(path)
        if part is None or (part.callee is not callee and part.callee != callee):
            with self._main.lock:
                part = self._held.get(path)
                if part is None or part.callee != callee:
                    subject = self._stored.get(path) or LiveModel(callee, self._options)
                    options = for_part(self._options, path, subject)
                    engine = Engine(subject, options, main=self._main)
                    answer = self._add_stages(engine, engine.answer)
                    part = self._held[path] = _Compiled(callee, engine, answer)
        return part


def _check_path(model: Any, path: str) -> None:
    found = [model]
    for name in path.split("."):
        if not hasattr(found[-1], name):
            known = [name for name in dir(model) if not name.startswith("_")]
            if isinstance(model, torch.nn.Module):
                known += dict(model.named_modules())
            raise Error(
                f"Options(methods=...) names {path!r}, which the model does not have."
                f"{did_you_mean(path, known)}"
            )
        found.append(getattr(found[-1], name))
    owners = found[1:-1]
    if not callable(found[-1]) or not all(isinstance(owner, torch.nn.Module) for owner in owners):
        raise Error(
            f"Options(methods=...) names {path!r}, which is neither a submodule nor a method of "
            "the model or of a submodule."
        )
