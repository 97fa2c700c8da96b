"""The stage of a call that pads it and trims its result, and what it requires of a trace."""

import itertools
from typing import Any

from structio import progress
from structio.errors import Error, SignatureError
from structio.interrupts import interruptible, is_interrupt
from structio.ops.hints import tracing
from structio.runtime.buckets.padding import BucketedCall, repeat
from structio.runtime.buckets.trimming import Sizes, Trim
from structio.runtime.engine import Engine
from structio.runtime.entry import noting_runs
from structio.runtime.subject import Args, Kwargs, Stage
from structio.runtime.variant import inputs_of, weights_of
from structio.signature.binding import Call
from structio.state.places import Place
from structio.torch_private.dynamo import not_compiled
from structio.trace.conditions import Conditions
from structio.trace.result import Trace
from structio.tree.flatten import flatten_result
from structio.verify import rehearsal


class Buckets:
    """Pads each call to its bucket, has `run` answer that, and trims the result."""

    def __init__(self, engine: Engine, run: Stage) -> None:
        self.engine, self.run = engine, run
        self.buckets = engine.options.buckets
        self.reset()

    def reset(self) -> None:
        # This is imported late, so that a program without buckets does not wait for it.
        from structio.runtime.buckets.padding_check import PaddingCheck

        self._check = PaddingCheck(self.engine)

    def saved_trims(self) -> dict[str, list[Trim]]:
        return self._check.trims()

    def saved_paths(self, quantized: bool) -> list[tuple[Conditions, Trace]] | None:
        return self._check.paths.saved(quantized)

    def padded(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        call = BucketedCall(self.engine, args, kwargs)
        return call.call.with_tensors(call.padded_tensors)

    @not_compiled
    def answer(self, args: Args, kwargs: Kwargs) -> Any:
        if tracing.active:  # Inside another model's trace, nothing is padded.
            return self.run(args, kwargs)
        call = BucketedCall(self.engine, args, kwargs)
        padded = call.call.with_tensors(call.padded_tensors)
        strided = [node for node in call.padded_tensors if not call.tensors[node].is_contiguous()]
        if call.actual == call.sizes and not strided:
            return self.run(*padded)
        try:
            with noting_runs() as runs:
                result = self.run(*padded)
        except Error:
            raise
        except Exception as error:
            if is_interrupt(error):
                raise
            self._check.run_in_trace(args, kwargs)  # This raises if the unpadded call fails too.
            raise SignatureError(
                f"The model fails once {list(call.actual)} is padded to {list(call.sizes)}: "
                f"{error!r}\nCheck that each Bucket names the right dimension of every argument "
                "that has it."
            ) from error
        if strided and any(run.variant.trace.reads_strides for run in runs):
            path = call.call.flat.structure.node_paths[strided[0]]
            raise SignatureError(
                f"The model may depend on the strides of {path}, and a Bucket gives it a "
                "contiguous copy. Pass it as .contiguous()."
            )
        if call.actual == call.sizes:
            return result
        flat = flatten_result(result, self.engine.options.namespace)
        trim = self._check.trim(call, runs, flat)
        return flat.structure.unflatten(trim.apply(flat.tensors, call.actual))["output"]

    @interruptible
    def warm_up(self, args: Args, kwargs: Kwargs, then: Stage | None = None) -> None:
        """Compile every bucket, on calls made by repeating or cutting an example.

        `then` is given each call that was answered, in its padded form.
        """
        example = BucketedCall(self.engine, args, kwargs)

        def call_at(sizes: Sizes) -> None:
            resized = example.call.with_tensors(example.resized_tensors(sizes, repeat))
            self.answer(*resized)
            if then:
                then(*self.padded(*resized))

        every = list(itertools.product(*(bucket.sizes for bucket in self.buckets)))
        for sizes in progress.steps(every, "warming up buckets"):
            # With padding and without, since a model may take another path when its mask is full.
            call_at(sizes)
            for actual in self._most_padded(sizes):
                try:
                    call_at(actual)
                except Error:
                    raise
                except Exception:  # Too small for the model, or for the example's indices.
                    if sizes == example.sizes:
                        call_at(example.actual)

    def _most_padded(self, sizes: Sizes) -> list[Sizes]:
        """Return the smallest sizes that are padded to `sizes`.

        Where two buckets then have the same size, a trim cannot tell which of them a dimension of
        the result follows. So sizes in which each of those is larger by one are returned too.
        """
        pairs = zip(self.buckets, sizes, strict=True)
        least = [1 + max((s for s in b.sizes if s < size), default=0) for b, size in pairs]
        ranges = list(zip(least, sizes, strict=True))
        alike = [i for i, (low, high) in enumerate(ranges) if ranges.count((low, high)) > 1]
        grown = ([*least[:i], min(least[i] + 1, sizes[i]), *least[i + 1 :]] for i in alike)
        return [tuple(actual) for actual in (least, *grown)]


def vet(trace: Trace, call: Call) -> None:
    """Refuse what padding cannot be checked for, and have the program return what checks need."""
    from structio.runtime.buckets.influence.extents import call_unchecked
    from structio.runtime.buckets.influence.fills import return_magnitudes

    arguments = call.flat.structure
    stores_tensors = max(trace.leaves, default=0) >= trace.result.ends[1]
    edits_arguments = any(not isinstance(target, Place) for target, _ in trace.edits)
    if trace.program.writes or edits_arguments or stores_tensors:
        raise SignatureError(
            f"Buckets cannot be used with a model that changes {trace.changed(arguments)}: the "
            "padding would end up in it. If that is a batch norm's, call eval() on the model."
        )
    if trace.generators:
        raise SignatureError(
            "Buckets cannot be used with a model that draws random numbers, since its padding "
            "cannot be checked. If that is dropout, call eval() on the model."
        )
    if given := trace.traits.addresses.arguments:
        raise SignatureError(
            f"Buckets cannot be used with a model that tests the address of "
            f"{arguments.node_paths[given[0]]}, since padding makes a copy. "
            "Pass the outcome as an argument."
        )
    return_magnitudes(trace.program)
    if added := trace.program.outputs[len(trace.outputs) :]:
        tensors = [*weights_of(trace), *inputs_of(trace, call)]
        with rehearsal():  # Eager has just passed the checks.
            outputs = trace.program.interpret(tensors, call_unchecked)
        trace.outputs.extend(outputs[-len(added) :])
