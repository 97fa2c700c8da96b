"""From a trace to a variant whose executable has been seen to give eager's result."""

import functools
import logging
import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor

from structio.errors import DeviceError, SignatureError
from structio.executors.protocol import Context, Executable, Executor, Run, trait
from structio.lower import Lowered, Lowering
from structio.options import Int8
from structio.program import CHECKS, Program
from structio.program.serial import run_decoded
from structio.runtime.entry import Counts
from structio.runtime.executables import Int8Executable, PerShapeExecutable
from structio.runtime.subject import Subject
from structio.runtime.variant import Variant, executor_work, inputs_of, weights_of
from structio.signature.binding import Call
from structio.signature.template import CallTemplate
from structio.state.weights import Weights
from structio.verify import Sample, rehearsal
from structio.verify.first_run import Load, rounds_to_int8, verify_first_run

logger = logging.getLogger("structio")

#: How much of a traced call's tensors a variant keeps a copy of, along each dimension.
_TEMPLATE_SIDE = 8

#: A program, with the weights and the inputs that it takes.
Traced = tuple[Program, list[Tensor], list[Tensor]]


class VariantBuilder:
    """Lowers, compiles and verifies the programs of one engine."""

    def __init__(
        self, executor: Executor, subject: Subject, counts: Counts, context: Context
    ) -> None:
        self.context = context
        self._executor, self._subject, self._counts = executor, subject, counts
        self._calibrates = isinstance(context.options.precision, Int8)
        # Both of these tell apart programs that the fingerprint does not, by where they come from.
        self._shares = not (self._calibrates or context.options.keep_float)
        #: The variants of all the wrapper's engines. Those with equal programs share an executable.
        self._peers: weakref.WeakSet[Variant]
        shared = context.shared if self._shares else {}
        self._peers = shared.setdefault(VariantBuilder, weakref.WeakSet())

    def compile(self, variant: Variant) -> None:
        """Compile a variant from a file, for which there is no call to `verify` it on yet."""
        self._build(variant, None)
        self._peers.add(variant)

    def verify(self, variant: Variant, call: Call) -> Sequence[Tensor] | None:
        """Compile a variant, and check its result on `call`. Return the outputs, if it has run."""
        outputs = self.verify_on(variant, inputs_of(variant.trace, call))
        operations = variant.trace.program.operations
        if not self._subject.stored and any(node.target in CHECKS for node in operations):
            variant.template = CallTemplate(call, _TEMPLATE_SIDE)
        return outputs

    def verify_on(self, variant: Variant, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """As `verify`, but given the inputs of the variant's program."""
        outputs = self._build(variant, self._sample(variant, inputs))
        self._peers.add(variant)
        variant.used = self._counts.runs
        if self.context.options.executor == "auto":
            from structio.runtime.auto.race import Race

            variant.enter(Race(variant, self.context, self._compile))
        return outputs

    def _sample(self, variant: Variant, inputs: Sequence[Tensor]) -> Sample:
        trace, program = variant.trace, variant.requirements.rest
        weights, expected = weights_of(trace), list(trace.outputs)
        trace.outputs.clear()
        if self._subject.stored:  # A file has no eager model, so the interpreter takes its place.
            try:
                with rehearsal(trace.generators):
                    expected = run_decoded(program, weights, inputs)
            except Exception as error:
                states = [generator.get_state() for generator in trace.generators]
                raise variant.rejection(error, states)  # noqa: B904 (It may be `error` itself.)
        return Sample(program, weights, inputs, expected, trace.generators)

    def _build(self, variant: Variant, sample: Sample | None) -> Sequence[Tensor] | None:
        """If the executor fails on sizes that vary, try again with a program for each shape."""
        try:
            return self._attempt(variant, sample, per_shape=False)
        except DeviceError as error:
            if not variant.requirements.rest.dynamic:
                raise
            logger.info("Compiling for each shape by itself, because: %s", error)
        return self._attempt(variant, sample, per_shape=True)

    def _attempt(
        self, variant: Variant, sample: Sample | None, per_shape: bool
    ) -> Sequence[Tensor] | None:
        def executable_for(program: Program) -> Executable:
            if not per_shape:
                return self._shared_executable(program)
            compile = functools.partial(self._compile, self._executor)
            return PerShapeExecutable(program, compile, self._verify, variant.trace.generators)

        def load(program: Program) -> Run:
            variant.use(program, executable_for(program))
            variant.load()
            return variant.bound

        if sample is not None:
            return self._verify(sample, load)
        program = variant.requirements.rest
        variant.use(program, executable_for(program))
        return None

    def _verify(self, sample: Sample, load: Load) -> Sequence[Tensor] | None:
        """Load a sample's program, and check its first result if that should be eager's."""
        # A program from an int8 file has no `precision`, though executors round it as differently.
        from_int8_file = bool(self._subject.stored) and rounds_to_int8(sample.program)
        low_precision = self.context.options.precision is not None or from_int8_file
        if low_precision or trait(self._executor, "approximate"):
            load(sample.program)
            return None

        def load_prefix(program: Program) -> Run:
            return self._executor.compile(program, self.context).bind(Weights(sample.weights))

        return verify_first_run(sample, type(self._executor).__name__, load, load_prefix)

    def _shared_executable(self, program: Program) -> Executable:
        for peer in self._peers if self._shares else ():
            other = peer.requirements.rest
            # A fingerprint takes time to compute, and most programs differ in their length.
            same_length = len(other.graph.nodes) == len(program.graph.nodes)
            if same_length and other.fingerprint == program.fingerprint:
                return peer.executable
        return self._compile(self._executor, program)

    def _compile(self, executor: Executor, program: Program) -> Executable:
        # `Int8(samples)` quantizes each shape anew.
        if program.dynamic and (self._calibrates or not trait(executor, "takes_sizes")):
            raise DeviceError("it would compile again for each shape")

        def compile(lowered: Program) -> Executable:
            return executor.compile(lowered, self.context)

        with executor_work("compile the program"):
            lowering = self._lowering(executor, program)
            if lowering.program is not None and lowering.keeps_weights:
                executable = compile(lowering.program)
            else:
                executable = Int8Executable(lowering, compile)
        self._counts.compiles += 1
        return executable

    def lower(
        self, program: Program, weights: Weights, executable: Executable | None = None
    ) -> Lowered:
        """Return a program as the executor would get it, for a file to hold.

        If `executable` was compiled from this very program, the file gets the same int8 weights.
        """
        lowering = executable.lowering if isinstance(executable, Int8Executable) else None
        if lowering is None or lowering.source.graph is not program.graph:
            lowering = self._lowering(self._executor, program)
        return lowering.lower(weights)

    def require_calibration(self, program: Program, weights: Sequence[Tensor]) -> None:
        """Raise if the wrapper has `Int8(samples)`, and those do not cover a program."""
        if self._calibrates:
            self.lower(program, Weights(weights))

    def _lowering(self, executor: Executor, program: Program) -> Lowering:
        weight_limit = functools.partial(trait, executor, "int8_weight_limit")
        return Lowering(program, self.context.options, weight_limit, self._trace_sample)

    def _trace_sample(self, number: int, sample: object) -> Traced:
        try:
            if isinstance(sample, Mapping):
                call = self._subject.bind((), sample)
            else:
                call = self._subject.bind(sample if type(sample) is tuple else (sample,), {})
            return traced_program(self._subject, call)
        except Exception as error:
            raise SignatureError(
                f"Number {number} of Int8's samples does not fit the model. {error}\n"
                "A tuple holds positional arguments and a mapping keywords. To pass either whole, "
                "write (sample,)."
            ) from error


def traced_program(subject: Subject, call: Call, varying: bool = False) -> Traced:
    """Trace a call afresh, and keep nothing of it."""
    trace = subject.trace(call, lambda: "its program was asked for", varying=varying)
    return trace.program, weights_of(trace), inputs_of(trace, call)
