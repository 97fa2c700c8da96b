"""PopTorch's protocol for taking a user's class apart."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from structio.errors import SignatureError
from structio.tree.constants import type_name


class ICustomArgParser(abc.ABC):
    """Takes the tensors out of an object, and makes a like object around other tensors."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yield the object's tensors, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """Build an object like `original_structure`, taking one tensor for each that it yields."""


PARSERS: dict[type, ICustomArgParser] = {}


def parser_for(cls: type) -> ICustomArgParser | None:
    """Return the parser of the nearest registered base."""
    if PARSERS:
        for base in cls.__mro__:
            if base in PARSERS:
                return PARSERS[base]
    return None


def tensors_of(parser: ICustomArgParser, value: object) -> list[torch.Tensor]:
    name = f"{type_name(type(parser))}.yieldTensors"
    yielded = parser.yieldTensors(value)
    if not isinstance(yielded, Iterable) or isinstance(yielded, torch.Tensor):
        raise SignatureError(f"{name} must yield tensors, but returned {type_name(type(yielded))}.")
    tensors = list(yielded)
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise SignatureError(f"{name} must yield tensors, but gave {type_name(type(tensor))}.")
    return tensors


def reconstruct(parser: ICustomArgParser, like: object, tensors: Sequence[torch.Tensor]) -> Any:
    """Call the parser's `reconstruct`, and hold it to its own count of tensors."""

    def miscount(taken: str) -> SignatureError:
        return SignatureError(
            f"{type_name(type(parser))}.reconstruct took {taken} of the {len(tensors)} tensors "
            f"that its yieldTensors gave for a {type_name(type(like))}. It must take each once."
        )

    remaining = iter(tensors)
    try:
        value = parser.reconstruct(like, remaining)
    except (StopIteration, RuntimeError) as error:
        # Inside a generator expression, Python turns StopIteration into RuntimeError.
        if not isinstance(error, StopIteration) and not isinstance(error.__cause__, StopIteration):
            raise
        raise miscount("more than all") from None
    if left := len([*remaining]):
        raise miscount(f"only {len(tensors) - left}")
    return value
