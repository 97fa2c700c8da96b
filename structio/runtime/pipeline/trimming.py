"""Learn from eager's unpadded result how a padded one is cut back, and whether it is right."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from structio.errors import SignatureError
from structio.signature.compare import Signature
from structio.tree.flatten import Flat
from structio.tree.structure import DATA, Structure

Sizes = tuple[int, ...]


class Cut(NamedTuple):
    output: int
    dim: int
    #: The bucket whose size this dimension has, or None if it is `length` for other reasons.
    bucket: int | None
    length: int


class Trim(NamedTuple):
    cuts: tuple[Cut, ...]
    #: The sizes that it was learned from.
    actual: Sizes

    def covers(self, actual: Sizes) -> bool:
        """What held for a call and for its padded form holds for the sizes between the two."""
        if any(cut.bucket is None for cut in self.cuts):
            return actual == self.actual
        return all(map(operator.ge, actual, self.actual))

    def apply(self, tensors: Sequence[torch.Tensor], actual: Sizes) -> list[torch.Tensor]:
        trimmed = list(tensors)
        for output, dim, bucket, length in self.cuts:
            trimmed[output] = trimmed[output].narrow(
                dim, 0, length if bucket is None else actual[bucket]
            )
        once: dict[int, torch.Tensor] = {}
        for tensor, part in zip(tensors, trimmed, strict=True):
            if id(tensor) not in once:
                once[id(tensor)] = part if part is tensor else part.contiguous()
        return [once[id(tensor)] for tensor in tensors]


def learn_trim(padded: Flat, expected: Flat, actual: Sizes, sizes: Sizes) -> Trim:
    """Return the trim that turns `padded` into `expected`, or refuse the bucket."""

    def refuse(difference: str) -> NoReturn:
        raise SignatureError(
            f"Padding from {list(actual)} to {list(sizes)} changes the model's answer: "
            f"{difference}\nA model with buckets must not mix rows, and must be given a mask that "
            "is padded too. Check the Bucket's `pad` values, or remove this dimension's buckets."
        )

    want, got = (Signature(_without_shapes(flat.structure), 0) for flat in (expected, padded))
    for mismatch in want.mismatches(got):
        refuse(str(mismatch))
    cuts = []
    paths = expected.structure.paths
    for output, (whole, part) in enumerate(zip(padded.tensors, expected.tensors, strict=True)):
        for dim, pair in enumerate(zip(part.shape, whole.shape, strict=True)):
            if pair[0] > pair[1]:
                refuse(f"{paths[output]} shrinks from {part.shape} to {whole.shape}.")
            if pair[0] < pair[1]:
                buckets = [
                    i for i, both in enumerate(zip(actual, sizes, strict=True)) if both == pair
                ]
                cuts.append(Cut(output, dim, buckets[0] if len(buckets) == 1 else None, pair[0]))
    trim = Trim(tuple(cuts), actual)
    for path, ours, eager in zip(
        paths, trim.apply(padded.tensors, actual), expected.tensors, strict=True
    ):
        if not _close(ours.detach(), eager.detach()):
            error = (
                (ours.detach().to(torch.complex128) - eager.detach().to(torch.complex128))
                .abs()
                .max()
            )
            refuse(f"{path} differs from eager's by up to {error:.3g}.")
    return trim


def _without_shapes(structure: Structure) -> Structure:
    nodes = (
        node._replace(meta=node.meta._replace(shape=f"{len(node.meta.shape)} dimensions"))
        if node.kind in DATA
        else node
        for node in structure.nodes
    )
    return Structure(tuple(nodes), {})


def _close(ours: torch.Tensor, eager: torch.Tensor) -> bool:
    """Allow for rounding, in proportion to the output's own scale."""
    if not (eager.is_floating_point() or eager.is_complex()) or not eager.numel():
        return torch.equal(ours, eager)
    tolerance = max(1e-4, 8 * torch.finfo(eager.dtype).eps)
    scale = float(eager.abs().nan_to_num(0, 0).float().mean())
    return torch.allclose(ours, eager, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
