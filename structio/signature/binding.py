"""Give each argument of a call its name, however the call was spelled."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from structio.errors import SignatureError
from structio.tree import kinds
from structio.tree.flatten import Flat, take_apart
from structio.tree.forms import form_of
from structio.tree.structure import DATA, Arguments, Structure

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class Spelling(NamedTuple):
    """How a call was written: its number of positional arguments, and its keywords in order."""

    positional: int
    keywords: tuple[str, ...]

    def __str__(self) -> str:
        return f"({', '.join(['_'] * self.positional + [f'{key}=_' for key in self.keywords])})"


class Leeway(NamedTuple):
    """The spellings that a model cannot tell from the one that it was traced with."""

    #: The bounds on the number of positional arguments.
    fewest: int
    most: int
    #: The keywords that must be given if the traced call gave them, and otherwise left out.
    keywords: frozenset[str]
    #: By node, the numbers in the defaults that the model filled in itself. These cannot vary.
    numbers: Mapping[int, float]
    #: The keywords that must keep their order.
    ordered: frozenset[str]

    def allows(self, traced: Spelling, now: Spelling) -> bool:
        before, after = ([key for key in s.keywords if key in self.ordered] for s in (traced, now))
        alike = before == after and self.keywords.isdisjoint({*traced.keywords} ^ {*now.keywords})
        return alike and self.fewest <= now.positional <= self.most


class Call(NamedTuple):
    """A call, flattened from a root that holds each argument under its name."""

    flat: Flat
    spelling: Spelling
    #: Where each argument came from: a position, a keyword, or None for a default.
    sources: tuple[int | str | None, ...]
    #: How many arguments fill positional parameters, `*args` included.
    positional: int
    #: The keywords that go to `**kwargs`, in the caller's order.
    extras: tuple[str, ...] = ()

    def node_of(self, name: str) -> int | None:
        """Return the node of the argument with this name."""
        children, names = self.flat.structure.children(0), self.names
        return list(children)[names.index(name)] if name in names else None

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each argument."""
        return self.flat.structure.nodes[0].keys or ()

    def with_structure(self, structure: Structure) -> "Call":
        return Call(Flat(structure, *self.flat[1:]), *self[1:])

    def with_tensors(self, tensors: Mapping[int, torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Write the call again, with `tensors` at these nodes. Only what holds one is copied."""
        structure, objects = self.flat.structure, self.flat.objects
        changed = structure.holding(lambda index: structure.same.get(index, index) in tensors)

        def given(index: int, build: object) -> object:
            kind = structure.nodes[index].kind
            if index in tensors:
                return tensors[index].numpy() if kind is kinds.ARRAY else tensors[index]
            return build if changed[index] and kind not in DATA else objects[index]

        return self.respell(list(structure.rebuild(given)[0].values()))

    def respell(self, values: Sequence[object]) -> tuple[list[Any], dict[str, Any]]:
        """Write the call as its caller did, with `values` for its arguments."""
        given = dict(zip(self.sources, values, strict=True))
        count, keywords = self.spelling
        return [given[i] for i in range(count)], {key: given[key] for key in keywords}


class Parameters:
    """The parameters of a model."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        self.name = name
        self.signature = signature
        every = signature.parameters.values()
        self.positional = [p for p in every if p.kind in _POSITIONAL]
        self._keyword_only = [p for p in every if p.kind is _Parameter.KEYWORD_ONLY]
        #: All but `*args` and `**kwargs`.
        self.named = {p.name: p for p in (*self.positional, *self._keyword_only)}
        self._var_positional = next(
            (p.name for p in every if p.kind is _Parameter.VAR_POSITIONAL), None
        )
        self._takes_any_keyword = any(p.kind is _Parameter.VAR_KEYWORD for p in every)

    @classmethod
    def of(cls, name: str, function: Callable[..., Any]) -> "Parameters":
        try:
            return cls(name, inspect.signature(function))
        except ValueError:  # Many built-in functions do not describe their parameters.
            return cls(name, _ANYTHING)

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loosely: bool = False,
        namespace: str = "",
        arrange: Callable[[tuple[str, ...]], Sequence[str]] = lambda extras: extras,
    ) -> Call:
        """With `loosely`, take a call that does not fit: a hook or decorator may make it fit.

        `arrange` orders the keywords that go to `**kwargs`, for the structure.
        """
        values = Arguments()
        sources: list[int | str | None] = []
        left = dict(kwargs)
        problems = []

        def take(name: str, source: int | str | None, value: object) -> None:
            # A keyword may repeat the name of a positional-only parameter.
            values[f"**{name}" if name in values else name] = value
            sources.append(source)

        def by_name(parameter: inspect.Parameter) -> None:
            name = parameter.name
            if name in left and parameter.kind is not _Parameter.POSITIONAL_ONLY:
                take(name, name, left.pop(name))
            elif parameter.default is not _Parameter.empty:
                take(name, None, parameter.default)
            else:
                problems.append(f"Mandatory parameter {name} missing.")

        for position, parameter in enumerate(self.positional):
            if position >= len(args):
                by_name(parameter)
                continue
            take(parameter.name, position, args[position])
            if parameter.name in left and parameter.kind is not _Parameter.POSITIONAL_ONLY:
                del left[parameter.name]
                problems.append(f"Parameter {parameter.name} was passed twice.")
        named = len(self.positional)
        if len(args) > named and self._var_positional is None:
            problems.append(f"Too many positional arguments: it takes {named}, not {len(args)}.")
        for position in range(named, len(args)):
            take(f"{self._var_positional}[{position - named}]", position, args[position])
        for parameter in self._keyword_only:
            by_name(parameter)
        if left and not self._takes_any_keyword:
            problems.append(f"Unexpected arguments: {', '.join(left)}.")
        if problems and loosely:
            return Parameters(self.name, _ANYTHING).bind(args, kwargs, namespace=namespace)
        if problems:
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise BindingError(f"{self.name} cannot be called with these arguments.{lines}")
        for name in arrange(tuple(left)) if len(left) > 1 else left:
            take(name, name, left[name])
        spelling = Spelling(len(args), tuple(kwargs))
        # A module that is passed in is watched as a part of the model, not copied on each call.
        flatten = functools.partial(take_apart, whole=(torch.nn.Module,), namespace=namespace)
        try:
            flat = flatten(values)
        except SignatureError:
            # Libraries hand things down in `**kwargs` that the model ignores, such as a tokenizer.
            sealed = [value for value in left.values() if _is_opaque(value, flatten)]
            if not sealed:
                raise
            flat = flatten(values, sealed=set(map(id, sealed)))
        return Call(flat, spelling, tuple(sources), max(named, len(args)), tuple(left))

    def spell_out(self, call: Call, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Write a call with nothing left to a default."""
        count, given = call.positional, dict(zip(call.sources, values, strict=True))
        named = {p.name: values[count + i] for i, p in enumerate(self._keyword_only)}
        return list(values[:count]), named | {key: given[key] for key in call.extras}


def _is_opaque(value: object, flatten: Callable[[object], Flat]) -> bool:
    """Whether a value is no container or tensor, and cannot be taken apart."""
    try:
        flatten(value)
    except SignatureError:
        return form_of(value).kind in (kinds.OBJECT, kinds.SEALED)
    return False


class BindingError(SignatureError, TypeError):
    """A call that Python itself would refuse."""
