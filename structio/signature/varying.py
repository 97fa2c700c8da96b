"""Leave the sizes and numbers that may vary out of a call's signature."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from structio.dims import ANY, Declared, Varying
from structio.errors import Mismatch, SignatureError, did_you_mean
from structio.signature.binding import Call
from structio.tree import kinds
from structio.tree.structure import DATA, Node, Structure

#: A program holds an integer in 64 bits. A larger one stays a constant.
LARGEST_INTEGER = 2**62
#: A tensor's node, one of its dimensions, and the size that varies there.
_Use = tuple[int, int, Varying]
_CPU = torch.device("cpu")


def loosened(call: Call, declared: Declared | None, partial: bool = False) -> Call:
    """Put a `Varying` for each declared size or, with None, for every size and number.

    With `partial`, the declared paths that the call lacks are passed over.
    """
    structure = call.flat.structure
    if declared is None:
        return call.with_structure(
            Structure(tuple(map(_without_sizes, structure.nodes)), structure.same)
        )
    uses = list(_uses(structure, declared, partial))
    if mismatches := list(_unfit_sizes(structure, uses)):
        lines = "".join(f"\n  {mismatch}" for mismatch in mismatches)
        raise SignatureError(f"The sizes do not fit Options(dynamic=...).{lines}", mismatches)
    return with_varying_sizes(call, uses)


def fits_declaration(structure: Structure, shapes: Mapping[int, Sequence[int]]) -> bool:
    """Whether a structure whose sizes vary allows these shapes, which are given by node."""
    nodes, uses = list(structure.nodes), list[_Use]()
    for index in structure.leaves:
        if (shape := shapes.get(structure.same.get(index, index))) is not None:
            sizes = enumerate(nodes[index].meta.shape)
            uses += ((index, dim, n) for dim, n in sizes if type(n) is Varying and n != ANY)
            nodes[index] = nodes[index].with_shape(shape)
    return not any(_unfit_sizes(Structure(tuple(nodes), structure.same), uses))


def with_varying_sizes(call: Call, uses: Iterable[_Use]) -> Call:
    nodes = list(call.flat.structure.nodes)
    for index, dim, size in uses:
        shape = list(nodes[index].meta.shape)
        shape[dim] = size
        nodes[index] = nodes[index].with_shape(tuple(shape))
    return call.with_structure(Structure(tuple(nodes), call.flat.structure.same))


def normalized_path(path: str) -> str:
    """Users may write a key in either kind of quotes."""
    return path.replace('"', "'")


def _without_sizes(node: Node) -> Node:
    if node.kind in DATA:
        return node.with_shape((ANY,) * len(node.meta.shape))
    cls = node.form.cls
    if node.kind is not kinds.CONSTANT or (cls is int and abs(node.meta) >= LARGEST_INTEGER):
        return node
    return node._replace(meta=ANY) if cls in (int, float) else node


def _uses(structure: Structure, declared: Declared, partial: bool) -> Iterator[_Use]:
    """Yield each declared size with its node and dimension. A container stands for all in it."""
    nodes: dict[str, list[int]] = {}
    for index, path in enumerate(structure.node_paths):
        nodes.setdefault(normalized_path(path), []).append(index)
    # An argument that is None may be declared, and so may what would lie inside it.
    absent = [p for p, found in nodes.items() if structure.nodes[found[0]].form.cls is type(None)]
    inside_absent = tuple(path + opening for path in absent for opening in ".[")
    for given, sizes in declared.items():
        path = normalized_path(given)
        optional = partial or path.startswith(inside_absent)
        if path not in nodes and not optional:
            raise SignatureError(
                f"Options(dynamic=...) names {given}, which this call does not have."
                f"{did_you_mean(path, structure.paths)} "
                f"Its tensors are: {', '.join(structure.paths[:20])}."
            )
        below = {i for top in nodes.get(path, ()) for i in range(top, structure.ends[top])}
        for index in sorted(below.intersection(structure.leaves)):
            shape = structure.nodes[index].meta.shape
            for dim, size in sizes.items():
                if not -len(shape) <= dim < len(shape):
                    raise SignatureError(
                        f"Options(dynamic=...) names dimension {dim} of "
                        f"{structure.node_paths[index]}, which has shape {list(shape)}."
                    )
                yield index, dim % len(shape), size


def _unfit_sizes(structure: Structure, uses: list[_Use]) -> Iterator[Mismatch]:
    first: dict[str, tuple[int, str]] = {}
    for index, dim, size in uses:
        path, actual = structure.node_paths[index], structure.nodes[index].meta.shape[dim]
        found = f"dimension {dim} of {path} is {actual}"
        value, left = divmod(actual - size.offset, size.scale)
        other, where = first.setdefault(size.name, (value, found)) if size.name else (value, "")
        name = size.name or "Its size"
        if left:
            problem = f"{size!r} cannot be whole where {found}."
        elif value < size.low:
            problem = f"{name} must be at least {size.low}, but {found}."
        elif size.high is not None and value > size.high:
            problem = f"{name} must be at most {size.high}, but {found}."
        elif value != other:
            problem = f"{name} must be the same everywhere, but {where} and {found}."
        else:
            continue
        yield Mismatch(path, size, actual, problem, structure.node_accessor(index))


def varying_dimensions(structure: Structure) -> dict[int, dict[int, list[Varying]]]:
    """For each distinct tensor, the dimensions that vary at every path at which it stands."""
    shapes: dict[int, list[Any]] = {}
    for index in structure.leaves:
        first = structure.same.get(index, index)
        shapes.setdefault(first, []).append(structure.nodes[index].meta.shape)
    return {
        index: {
            dim: list(sizes)
            for dim, sizes in enumerate(zip(*group, strict=True))
            if all(type(size) is Varying for size in sizes)
        }
        for index, group in shapes.items()
    }


def number_tensor(number: float) -> torch.Tensor:
    """Return the input by which a program gets an argument that is a number."""
    dtype = torch.float64 if type(number) is float else torch.int64
    return torch.scalar_tensor(number, dtype=dtype, device=_CPU)
