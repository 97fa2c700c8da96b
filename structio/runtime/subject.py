"""The subject of an engine: a model that can be traced, or one that was loaded from a file."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from structio.errors import Error, TraceError
from structio.options import Options
from structio.runtime.buckets.trimming import Trim
from structio.runtime.methods.redirects import unredirected
from structio.signature.binding import Call, Parameters
from structio.torch_private.dispatch import has_forward_hooks, hooks_after_forward
from structio.trace.conditions import Conditions
from structio.trace.python.spelling import SpellingWatch, ignores_arguments
from structio.trace.result import Trace
from structio.trace.tracer import trace
from structio.tree.constants import type_name

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Function = Callable[..., Any]
#: Answers a call, which it takes as `args` and `kwargs`: an engine, or what stands in front of one.
Stage = Callable[[Args, Kwargs], Any]

_MAX_ORDERS = 1024


class LiveModel:
    """A module, function or method, with its source."""

    #: The traces that came with it, of which only a loaded model has any.
    stored = ()

    def __init__(self, model: Function, options: Options) -> None:
        self.model: Any = model
        self.options = options
        #: The first order in which each set of keywords went to `**kwargs`.
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}

    def _callee(self) -> Function:
        """Return what a trace calls.

        That is the model, except after `model.forward = inferenceModel(model)`, when calling the
        model would lead back to the wrapper.
        """
        model: Function = self.model
        if not isinstance(model, torch.nn.Module):
            return model
        is_patched = getattr(vars(model).get("forward"), "model", None) is model
        return types.MethodType(model.__class__.forward, model) if is_patched else model

    def _function(self) -> Function:
        """Return the function whose parameters name a call's arguments."""
        callee = self._callee()
        if isinstance(callee, torch.nn.Module):
            callee = unredirected(getattr, callee, "forward")
        return callee

    @property
    def parameters(self) -> Parameters:
        function = self._function()
        owner = getattr(function, "__self__", None)
        name = getattr(function, "__name__", type_name(type(function)))
        if inspect.ismethod(function):
            name = f"{type_name(type(owner))}.{name}"
        return Parameters.of(name, function)

    def sees_spelling(self) -> bool:
        """Whether the model may tell an argument given by position from one given by name."""
        callee, function = self._callee(), self._function()
        if isinstance(callee, torch.nn.Module) and (
            has_forward_hooks(callee) or type(callee).__call__ is not torch.nn.Module.__call__
        ):
            return True
        plain = inspect.isfunction(function) or inspect.ismethod(function)
        return not plain or hasattr(function, "__wrapped__") or hasattr(function, "__signature__")

    def _watch(self, call: Call, parameters: Parameters) -> SpellingWatch | None:
        """Return what finds the other spellings that a trace holds for, if there can be any."""
        callee = self._callee()
        if isinstance(callee, torch.nn.Module):
            hooks = hooks_after_forward(callee)
            is_plain = type(callee).__call__ is torch.nn.Module.__call__
            if not is_plain or hooks is None or not all(map(ignores_arguments, hooks)):
                return None
        is_needed = len(call.extras) > 1 or self.sees_spelling()
        return SpellingWatch(self._function(), parameters, call) if is_needed else None

    def bind(self, args: Args, kwargs: Kwargs) -> Call:
        namespace = self.options.namespace
        return self.parameters.bind(args, kwargs, self.sees_spelling(), namespace, self._arrange)

    def _arrange(self, extras: tuple[str, ...]) -> tuple[str, ...]:
        """Give calls one structure, whatever the order of their keywords."""
        if len(self._orders) < _MAX_ORDERS:
            self._orders.setdefault(frozenset(extras), extras)
        return self._orders.get(frozenset(extras), extras)

    def trace(
        self,
        call: Call,
        why: Callable[[], str],
        keep: list[Any] | None = None,
        varying: bool = False,
    ) -> Trace:
        """Trace a call. What the model returned is appended to `keep`.

        With `varying`, sizes and numbers that vary are followed. `why()` gives the reason for the
        trace, which only a loaded model needs, to refuse it.
        """
        callee, parameters, as_written = self._callee(), self.parameters, self.sees_spelling()
        watch = self._watch(call, parameters)

        def run(values: list[Any]) -> Any:
            args, kwargs = (
                call.respell(values) if as_written else parameters.spell_out(call, values)
            )
            returned = watch.run(callee, args, kwargs) if watch else callee(*args, **kwargs)
            if keep is not None:
                keep.append(returned)
            return returned

        # A method's object is the root, so that its weights have their usual names.
        roots = [getattr(callee, "__self__", callee), callee]
        with watch.watching() if watch else contextlib.nullcontext():
            found = trace(roots, call.flat, run, self.options, varying)
        return dataclasses.replace(found, leeway=watch.leeway(as_written)) if watch else found

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model eagerly, as inside another model's trace."""
        return self._callee()(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model that was loaded from a file. It has the traces that were saved, and no source."""

    #: What stands in for the model, and holds its weights.
    model: Any
    parameters: Parameters
    stored: Sequence[tuple[Conditions, Trace]]
    #: With buckets, how the outputs of each padded call are cut back.
    trims: Mapping[str, list[Trim]]
    #: The options that were saved.
    options: Options
    #: The methods and submodules that were saved with it, by path.
    parts: Mapping[str, "StoredModel"] = dataclasses.field(default_factory=dict)
    #: With buckets, the traces that tell for which unpadded calls a padded one stands.
    paths: Sequence[tuple[Conditions, Trace]] | None = None

    def bind(self, args: Args, kwargs: Kwargs) -> Call:
        namespace = self.options.namespace
        return self.parameters.bind(args, kwargs, self.sees_spelling(), namespace, self._arrange)

    def _arrange(self, extras: tuple[str, ...]) -> tuple[str, ...]:
        """Put keywords in the order of a saved structure, unless only that records their order."""
        orders = []
        for conditions, saved in self.stored:
            order = (conditions.structure.nodes[0].keys or ())[-len(extras) :]
            if {*order} == {*extras}:
                orders.append(order if conditions.spelling or saved.leeway else extras)
        return orders[0] if orders and extras not in orders else extras

    def sees_spelling(self) -> bool:
        return any(conditions.spelling for conditions, _ in self.stored)

    def trace(
        self,
        call: Call,
        why: Callable[[], str],
        keep: list[Any] | None = None,
        varying: bool = False,
    ) -> NoReturn:
        raise TraceError(
            f"{self.parameters.name} was loaded from a file and cannot be traced, but this call "
            f"needs that, because {why()}.\nMake such a call on the original model, and save again."
        )

    def call(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"{self.parameters.name} was loaded from a file, and has no source for torch to trace."
        )

    def __reduce__(self) -> NoReturn:
        raise Error("A loaded model cannot be copied or pickled. Load its file again.")


Subject = LiveModel | StoredModel
