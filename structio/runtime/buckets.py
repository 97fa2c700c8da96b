"""Pad a call to one of a few shapes, and trim its outputs back."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from structio import progress
from structio.errors import SignatureError
from structio.ops.hints import tracing
from structio.options import Bucket, Int8
from structio.runtime.engine import Engine
from structio.runtime.rewriting import flatten_result, with_tensors
from structio.runtime.trimming import Trim, learn_trim
from structio.signature.binding import Call
from structio.trace.places import Place
from structio.trace.result import Trace
from structio.tree.structure import Structure

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Sizes = tuple[int, ...]

_UNCHECKED = "its padding has never been checked against eager"


class Padded(NamedTuple):
    call: tuple[Args, Kwargs]
    #: For each `Bucket`, the size given and the size padded to.
    actual: Sizes
    sizes: Sizes
    #: Tells the bucket apart from the same sizes under another signature.
    key: str


class _Dimension(NamedTuple):
    node: int
    dim: int
    pad: float


class Buckets:
    def __init__(
        self, engine: Engine, run: Callable[..., Any], compile_call: Callable[[Args, Kwargs], Any]
    ) -> None:
        self.engine, self.run, self.compile_call = engine, run, compile_call
        self.buckets: Sequence[Bucket] = engine.options.buckets
        #: By bucket, how outputs are trimmed. Each was checked against eager on a real call.
        self.checked: dict[str, list[Trim]] = dict(engine.subject.trims)
        #: The same from `warm_up`, whose made-up calls vouch only for a saved file.
        self.rehearsed: dict[str, list[Trim]] = {}
        self._vet_steps, engine.vet = engine.vet, self._vet

    def _vet(self, trace: Trace, arguments: Structure) -> None:
        self._vet_steps(trace, arguments)
        stored = range(trace.result.ends[1], len(trace.result.nodes))
        edits_arguments = any(not isinstance(target, Place) for target, _ in trace.edits)
        if trace.program.writes or edits_arguments or any(i in trace.leaves for i in stored):
            raise SignatureError(
                "Buckets cannot be used with a model that changes its arguments or stores tensors: "
                "the padding would end up in them."
            )

    def _dimensions(self, call: Call) -> list[list[_Dimension]]:
        structure = call.flat.structure
        tensors = dict(zip(structure.leaves, call.flat.tensors, strict=True))
        nodes = {_plain(structure.node_paths[index]): index for index in structure.leaves}
        found = []
        for bucket in self.buckets:
            dimensions = []
            for path, dim in bucket.dims.items():
                node = nodes.get(_plain(path))
                if node is None or not -tensors[node].dim() <= dim < tensors[node].dim():
                    held = ", ".join(f"{p} {list(tensors[i].shape)}" for p, i in nodes.items())
                    raise SignatureError(
                        f"A Bucket names dimension {dim} of {path}, which this call does not "
                        f"have. Its tensors are: {held}."
                    )
                pad = bucket.pad.get(path, 0) if isinstance(bucket.pad, Mapping) else bucket.pad
                dimensions.append(_Dimension(node, dim, pad))
            if len({tensors[d.node].shape[d.dim] for d in dimensions}) > 1:
                sizes = ", ".join(
                    f"{path} has {tensors[d.node].shape[d.dim]}"
                    for path, d in zip(bucket.dims, dimensions, strict=True)
                )
                raise SignatureError(f"The dimensions of one Bucket must be equal, but {sizes}.")
            found.append(dimensions)
        return found

    def _resized(self, call: Call, sizes: Sizes | None) -> Padded:
        """Pad or cut a call to `sizes`, or else to the smallest bucket that fits."""
        structure = call.flat.structure
        if structure.same:  # A tensor given twice may be padded in two ways.
            leaves = set(structure.leaves)
            yielded = {
                k: v for k, v in structure.same.items() if k not in leaves or _parsed(structure, k)
            }
            structure = Structure(
                structure.nodes, {k: v for k, v in yielded.items() if k in leaves}
            )
            call = call._replace(flat=call.flat._replace(structure=structure))
        tensors = dict(zip(structure.leaves, call.flat.tensors, strict=True))
        groups = self._dimensions(call)
        actual = tuple(tensors[group[0].node].shape[group[0].dim] for group in groups)
        sizes = sizes or tuple(map(_smallest, self.buckets, actual))
        resized: dict[int, torch.Tensor] = {}
        for group, given, size in zip(groups, actual, sizes, strict=True):
            for node, dim, pad in group:
                node = structure.same.get(node, node)
                tensor = resized.get(node, tensors[node]).detach()
                if given != size:
                    after = tensor.dim() - 1 - dim % tensor.dim()
                    tensor = torch.constant_pad_nd(tensor, [0, 0] * after + [0, size - given], pad)
                resized[node] = tensor.contiguous()
        shapes = [tuple(resized.get(structure.same.get(i, i), t).shape) for i, t in tensors.items()]
        constants = [n.meta for n in structure.nodes if isinstance(n.meta, int | float | str)]
        key = repr((sorted(zip(structure.paths, shapes, strict=True)), constants))
        return Padded(with_tensors(call, resized), actual, sizes, key)

    def pad(self, args: Args, kwargs: Kwargs) -> Padded:
        return self._resized(self.engine.subject.bind(args, kwargs), None)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.active:
            return self.run(*args, **kwargs)
        return self._call(args, kwargs, self.checked)

    def _call(self, args: Args, kwargs: Kwargs, trims: dict[str, list[Trim]]) -> Any:
        padded = self.pad(args, kwargs)
        result = self.run(*padded.call[0], **padded.call[1])
        if padded.actual == padded.sizes:
            return result
        flat = flatten_result(result)
        known = (
            t for t in trims.get(padded.key, ()) if t.covers(flat, padded.actual, padded.sizes)
        )
        trim = next(known, None)
        if trim is None:
            subject, precision = self.engine.subject, self.engine.options.precision
            expected: list[Any] = []
            with self.engine.lock:
                subject.trace(subject.bind(args, kwargs), lambda: _UNCHECKED, expected)
            tolerance = 0.25 if isinstance(precision, Int8) else 0.05 if precision else None
            trim = learn_trim(
                flat, flatten_result(expected[0]), padded.actual, padded.sizes, tolerance
            )
            trims.setdefault(padded.key, []).append(trim)
        return flat.structure.unflatten(trim.apply(flat.tensors, padded.actual))["output"]

    def warm_up(self, args: Args, kwargs: Kwargs) -> None:
        """Compile every bucket, from an example that is cut or padded to each."""
        subject = self.engine.subject
        example = subject.bind(args, kwargs)
        every = list(itertools.product(*(bucket.sizes for bucket in self.buckets)))
        for sizes in progress.steps(every, "warming up buckets"):
            self.compile_call(*self._resized(example, sizes).call)
            floors = [
                max((s for s in b.sizes if s < size), default=0)
                for b, size in zip(self.buckets, sizes, strict=True)
            ]
            # Padded and not, since a model may take another path when its mask is full.
            for smaller in (_distinct_below(sizes, floors), sizes):
                with torch.random.fork_rng([]):
                    self._rehearse(example, smaller)

    def _rehearse(self, example: Call, sizes: Sizes) -> None:
        """Make a call of these sizes by repeating the example's own rows."""
        structure = example.flat.structure
        tensors = dict(zip(structure.leaves, example.flat.tensors, strict=True))
        resized: dict[int, torch.Tensor] = {}
        for group, size in zip(self._dimensions(example), sizes, strict=True):
            for node, dim, _ in group:
                node = structure.same.get(node, node)
                tensor = resized.get(node, tensors[node]).detach()
                rows = torch.arange(size, device=tensor.device) % tensor.shape[dim]
                resized[node] = tensor.index_select(dim, rows)
        self._call(*with_tensors(example, resized), self.rehearsed)


def _parsed(structure: Structure, index: int) -> bool:
    """Whether a node repeats a tensor that a parser yielded."""
    first = structure.same[index]
    return structure.node_paths[first] == structure.node_paths[index]


def _distinct_below(sizes: Sizes, floors: Sequence[int]) -> Sizes:
    """Choose sizes inside a bucket that differ from each other, so that outputs tell them apart."""
    chosen: list[int] = []
    for size, floor in zip(sizes, floors, strict=True):
        inside = range(size - 1, floor, -1)
        chosen.append(next((s for s in inside if s not in chosen), max(inside, default=size)))
    return tuple(chosen)


def _plain(path: str) -> str:
    return path.replace('"', "'")


def _smallest(bucket: Bucket, size: int) -> int:
    for candidate in bucket.sizes:
        if size <= candidate:
            return candidate
    path, dim = next(iter(bucket.dims.items()))
    raise SignatureError(
        f"Dimension {dim} of {path} has size {size}, which fits none of its buckets: "
        f"{', '.join(map(str, bucket.sizes))}. Add a larger size to the Bucket, or split the call."
    )
