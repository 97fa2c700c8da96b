"""Functional forms of custom operations that write to their arguments.

The form of `library::name` is `functional_library::name`. It runs the operation on copies of the
arguments that it writes, and returns those copies after the operation's own results.
"""

import re
from typing import Any

import torch

from structio.locks import new_lock
from structio.torch_private.operators import Operator, schema_of

_PREFIX = "functional_"
#: The marks of aliasing in a schema, such as the `(a!)` of `Tensor(a!)`.
_ALIAS = re.compile(r"(?:(?<=Tensor)|(?<=[\]?]))\([^()]*\)")
_lock = new_lock()
_forms: dict[Operator, tuple[Operator, torch.library.Library]] = {}


def functional_form(op: Operator) -> Operator:
    with _lock:
        if op not in _forms:
            _forms[op] = _define(op)
    return _forms[op][0]


def is_functional_form(op: Operator) -> bool:
    return op.namespace.startswith(_PREFIX)


def define_if_functional_form(namespace: str, name: str, overload: str) -> None:
    """Make the operation of this name exist, if it is the form of one that does."""
    if namespace.startswith(_PREFIX) and (library := namespace.removeprefix(_PREFIX)) != "aten":
        op = getattr(getattr(getattr(torch.ops, library), name, None), overload, None)
        if isinstance(op, Operator) and schema_of(op).is_mutable:
            functional_form(op)


def _define(op: Operator) -> tuple[Operator, torch.library.Library]:
    schema = schema_of(op)
    written = [(i, a) for i, a in enumerate(schema.arguments) if is_written(a)]
    kept = [i for i, result in enumerate(schema.returns) if not is_written(result)]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        positional, copies = list(args), []
        for position, parameter in written:
            if position < len(args):
                copies.append(_copy(args[position]))
                positional[position] = copies[-1]
            else:
                copies.append(_copy(kwargs.get(parameter.name)))
                kwargs[parameter.name] = copies[-1]
        own = op(*positional, **kwargs)
        returned = own if len(schema.returns) > 1 else [own]
        results = (*(returned[i] for i in kept), *copies)
        return results if len(results) > 1 else results[0]

    # The name and the parameters, with no namespace and no results.
    head = _ALIAS.sub("", str(schema).partition("::")[2]).rpartition(" -> ")[0]
    returns = [*(schema.returns[i].type for i in kept), *(a.type for _, a in written)]
    library = torch.library.Library(_PREFIX + op.namespace, "FRAGMENT")
    tags = [tag for tag in op.tags if tag == torch.Tag.nondeterministic_seeded]
    library.define(f"{head} -> ({', '.join(map(_spell, returns))})", tags=tags)
    library.impl(head.partition("(")[0], kernel, "CompositeExplicitAutograd")
    packet = getattr(getattr(torch.ops, library.ns), op.overloadpacket.__name__)
    return getattr(packet, schema.overload_name or "default"), library


def is_written(argument: torch.Argument) -> bool:
    """Whether a schema says that this parameter or result is written to."""
    return argument.alias_info is not None and argument.alias_info.is_write


def _copy(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _spell(kind: Any) -> str:
    """Write a type as schemas do."""
    if suffix := {"ListType": "[]", "OptionalType": "?"}.get(kind.kind()):
        return _spell(kind.getElementType()) + suffix
    return "Scalar" if kind.kind() == "NumberType" else str(kind)
