"""Run each operation of the model, and write it on the tape as steps that change no tensor.

`Recorder.record` sorts the operations. A composite one, which torch defines by others, is taken
apart. A view is only noted in `TracedMemory`. A write goes to `mutation.py`. A few have handlers
in `special.py`. Any other operation becomes one step.
"""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from structio.errors import TraceError
from structio.interrupts import raise_if_interrupted
from structio.program import Origin, TensorSpec
from structio.program.graph import draws
from structio.program.layout import memory_order
from structio.program.operators import families, is_view
from structio.torch_private import dispatch
from structio.torch_private.dispatch import DIRECT_READERS, aten
from structio.torch_private.generators import default_generator, forked
from structio.torch_private.operators import (
    Operator,
    argument_named,
    named_arguments,
    parameters_of,
)
from structio.torch_private.tensors import generator_id, storage_id, unsupported_tensor
from structio.trace.record import aliasing, mutation
from structio.trace.record.counterparts import out_of_place, with_generator, written_parameters
from structio.trace.record.history import History
from structio.trace.record.layout_use import LayoutUse
from structio.trace.record.memory import TracedMemory
from structio.trace.record.scripted import ScriptCalls
from structio.trace.record.special import HANDLERS
from structio.trace.record.tape import (
    Args,
    Kwargs,
    Step,
    Tape,
    example,
    examples,
    map_arguments,
    tensors_in,
)
from structio.trace.sizes import composites
from structio.trace.sizes.numbers import SYMBOLIC, number_in
from structio.trace.sizes.shapes import Sizes, confirmed, with_dimension
from structio.trace.sizes.tracking import SizeTracker

T = TypeVar("T")

#: Composite operations that stay whole, because back ends have kernels for them. The last three
#: would compute vectors too under a trace, which takes longer and does not raise where eager does.
_WHOLE = DIRECT_READERS | families(
    """linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d matmul
    scaled_dot_product_attention layer_norm group_norm rms_norm batch_norm softmax log_softmax
    max_pool2d adaptive_avg_pool2d lstm gru rnn_tanh rnn_relu pad one_hot upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d fake_quantize_per_tensor_affine
    fake_quantize_per_channel_affine bilinear linalg_eigvals linalg_eigvalsh linalg_svdvals"""
)
#: torch's constructors of tensors and parameters call these from C++, whatever the sizes.
_UNSIZED = families("alias detach empty lift_fresh") | {dispatch.to_copy}
#: From Python 3.12, removing a hook rewrites the bytecode of every running function, which takes
#: far longer than an operation. So one takes its place that is written in C and does nothing.
_IDLE_HOOK: Any = getattr if sys.version_info >= (3, 12) else None
_NO_HOOKS = None, _IDLE_HOOK


class Recorder:
    def __init__(self, memory: TracedMemory, origin: Callable[[], Origin]) -> None:
        self.memory = memory
        self.tape: Tape = memory.tape
        self.mode = dispatch.OperationMode(self._handle)
        self.origin = origin
        #: The first refusal. It stands even if the model catches the exception.
        self.refusal: TraceError | None = None
        #: For each generator that the model drew from, by identity and device, the copy that the
        #: trace draws from.
        self.generators: dict[tuple[int, torch.device], torch.Generator] = {}
        #: Says whether to draw from a generator itself, because the model caches what it draws.
        #: Its second argument is whether the model has drawn from it before in this call.
        self.is_drawn_once: Callable[[torch.Generator, bool], bool] = lambda *_: False
        #: Whether the default dtype or device decided anything.
        self.uses_defaults = False
        self.history = History()
        self.layout_use = LayoutUse(memory)
        self._thread = threading.get_ident()
        self.sizes = SizeTracker(memory)
        #: How many of the calls that the function mode has seen are still running.
        self.visible_calls = 0
        self._scripts = ScriptCalls()
        #: Whether the thread's trace function is ours, and not a debugger's.
        self.monitored = False
        #: How many calls of `aside` are under way.
        self._depth = 0
        memory.on_late_external = lambda external: mutation.catch_up(self, external)

    def refuse(self, problem: object, origin: Origin | None = None) -> TraceError:
        """Note that the trace has to fail, and return the error to raise."""
        origin = origin or self.origin()
        subject = f"At {origin} the model" if origin.line else "The model"
        error = TraceError(f"{subject} {problem}.")
        self.refusal = self.refusal or error
        return error

    def _handle(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        if threading.get_ident() != self._thread:  # torch's thread pools inherit the modes.
            raise self.refuse("hands work to another thread. Do that work in the calling thread")
        raise_if_interrupted()
        if self._depth:
            return self._follow(op, args, kwargs)
        if self.tape.numbers:
            args, kwargs = map_arguments((args, kwargs), SYMBOLIC, number_in)
            if not (self.visible_calls or op in _UNSIZED or self.aside(self._scripts.hides_sizes)):
                # The function mode saw no call, so C++ has made it, and may have read any size.
                self.aside(self.memory.symbols.fix_all)
        return self.aside(self._follow, op, args, kwargs)

    def _follow(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        result = self.record(op, args, kwargs)
        # If a composite operation was taken apart, its parts have been noted already.
        if op in _WHOLE or self.memory.symbols.enabled or not dispatch.is_composite(op):
            self.history.note(op, args, kwargs, result)
        if self._depth == 1:  # The model has called it, and not a composite operation.
            self.layout_use.note_operation(op, args, kwargs, result)
        return result

    def without_hooks(self, function: Callable[..., T], *args: object) -> T:
        """Call a function that runs none of the model's code, with the observer and monitor off.

        Under those, Python runs several times as slowly.
        """
        observer = sys.getprofile()
        monitor = sys.gettrace() if self.monitored else None
        if observer in _NO_HOOKS and monitor in _NO_HOOKS:
            return function(*args)
        sys.setprofile(_IDLE_HOOK)
        if monitor:
            sys.settrace(_IDLE_HOOK)
        try:
            return function(*args)
        finally:
            if monitor:
                sys.settrace(monitor)
            sys.setprofile(observer)

    def aside(self, function: Callable[..., T], *args: object) -> T:
        """Do the recorder's own work, at the model's present line, unseen by the observer."""
        return self.without_hooks(lambda: self._at_present_line(function, args))

    def _at_present_line(self, function: Callable[..., T], args: Args) -> T:
        self._depth += 1
        try:
            self.tape.origin = self.origin()
            return function(*args)
        except TraceError as error:
            if error is self.refusal:
                raise
            raise self.refuse(error) from None
        finally:
            self._depth -= 1

    def privately(self, function: Callable[..., T], *args: object) -> T:
        """Do the same as `aside`, from outside an operation, where the modes have to be hidden."""
        with dispatch.unobserved():
            return self.aside(function, *args)

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """Turn the function mode on again, since torch turns it off while it handles a call."""
        assert self.mode.function_mode is not None
        return self.mode.function_mode

    def record(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run an operation and record it. Numbers that vary are symbols here, not stand-ins."""
        if not isinstance(op, Operator):
            raise TraceError(f"uses {op}, whose inner function cannot be traced")
        if op.namespace in ("profiler", "prim") or op in dispatch.METADATA_QUERIES:
            self.sizes.fix(args)
            return self.tape.run(op, args, kwargs)
        if special := HANDLERS.get(op):
            result = special(self, op, args, kwargs)
            if result is not NotImplemented:
                return result
        if dispatch.is_composite(op) and not _stays_whole(op, args, kwargs):
            if not self.memory.symbols.enabled:
                return self.decompose(op, args, kwargs)
            if op in composites.SIZE_FREE or not (written_parameters(op) and out_of_place(op)):
                return composites.record(self, op, args, kwargs)
        if written_parameters(op):
            return mutation.record(self, op, args, kwargs)
        if is_view(op):
            return self._view(op, args, kwargs)
        return self.compute(op, args, kwargs)

    def call(self, op: Operator, *args: object, **kwargs: object) -> Any:
        return self.record(op, args, kwargs)

    def decompose(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run torch's definition of a composite operation, and record each of its parts."""
        self.memory.inside_kernel += 1
        try:
            if self.tape.numbers:
                args, kwargs = examples((args, kwargs))
            return self.mode.decompose(op, args, kwargs)
        finally:
            self.memory.inside_kernel -= 1

    def _view(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        source = args[0]
        self.memory.value_of(source)  # It may be new to the trace, or be refused.
        sizes = self.sizes
        result = self.tape.run(op, args, kwargs)
        if isinstance(result, list | tuple):
            parts = sizes.pieces(op, named_arguments(op, args, kwargs), len(result))
            for piece, part in zip(result, parts, strict=True):
                self.memory.add_view(piece, source, *part)
        elif problem := unsupported_tensor(result):
            raise TraceError(f"makes {problem}")
        elif storage_id(result) != storage_id(source):
            return self.compute(op, args, kwargs)
        elif op is aten.as_strided.default:
            sizes.fix((args, kwargs))
            self.memory.add_view(result, source, None)
        elif result is not source:
            varying = sizes.vary(args, kwargs)
            shape = confirmed(sizes.predict(op, args, kwargs), result) if varying else None
            how = aliasing.Derivation(op, args[1:], kwargs)
            view = self.memory.add_view(result, source, how, shape)
            if op is aten.view.default and self.memory.symbols.enabled and view.varies():
                sizes.layouts.add_view(self.memory.value_of(source), view)
        return result

    def compute(self, op: Operator, args: Args, kwargs: Kwargs, opaque: bool = False) -> Any:
        """Record an operation as one step. An `opaque` one's sizes may depend on values."""
        memory = self.memory
        given = tensors_in(args, kwargs)
        step_of = self._with_eagers_layout if draws(op, args, kwargs) else memory.step_of
        steps, named = map_arguments((args, kwargs), torch.Tensor, step_of)
        if memory.shadowed:
            current = map_arguments((args, kwargs), torch.Tensor, memory.current)
            sources = {*map(storage_id, tensors_in(current))}
        else:
            current, sources = (args, kwargs), {*map(storage_id, given)}
        try:
            result = self._execute(op, given, *current)
        except TraceError:
            raise
        except Exception:
            # The model may catch this and go another way, which holds only for these values.
            for tensor in given:
                self.check_value(tensor)
            raise
        if _gives_python_values(op, result):
            self.sizes.fix((args, kwargs))
            for tensor in given:
                self.check_value(tensor)
            if not isinstance(result, list | tuple):
                return result
        results = tensors_in(result)
        for tensor in results:
            if problem := unsupported_tensor(tensor):
                raise TraceError(f"makes {problem}")
        if results and not any(t.is_floating_point() for t in given):
            # The default dtype decides what a factory gives, or a division of integers.
            self.uses_defaults |= not given or results[0].is_floating_point()
            if not given and "dtype" in parameters_of(op):
                named["dtype"] = results[0].dtype
        spec = map_arguments(result, torch.Tensor, TensorSpec.of)
        step = self.tape.add(op, steps, tuple(spec) if isinstance(spec, list) else spec, **named)

        # The sizes of the results are checked, or are fixed already, or become symbols.
        by_values = opaque or _shape_depends_on_values(op, args, kwargs)
        if by_values and (memory.inside_kernel or not memory.symbols.enabled):
            return self._adopt(result, step, sources, self._check_shape)
        if not by_values and not self.sizes.vary(args, kwargs):
            return self._adopt(result, step, sources, lambda step, tensor: None)
        if isinstance(result, list):  # How many there are may depend on the sizes.
            self.sizes.fix((args, kwargs))
        if results:
            self.sizes.check_scalars(op, args, kwargs, results[0].dtype)
        shapes = self.sizes.predict_each(op, args, kwargs)
        result = self._adopt(result, step, sources, functools.partial(self._give_shape, shapes))
        self.sizes.layouts.add_results(op, args, kwargs, result)
        return result

    def _with_eagers_layout(self, tensor: torch.Tensor) -> Step:
        """Return the step for an operand of a random operation, which draws in memory order."""
        order, step = self.sizes.order_in_memory(tensor), self.memory.step_of(tensor)
        if order == sorted(order) == memory_order(step.spec):
            return step
        return aliasing.laid_out(self.tape, step, order)

    def _adopt(
        self, result: Any, step: Step, sources: set[int], size: Callable[[Step, torch.Tensor], None]
    ) -> Any:
        """Give each tensor of a result memory of its own, after `size` has dealt with its shape.

        One that lies in any of the storages `sources` is copied first.
        """
        if isinstance(result, list | tuple):
            specs = enumerate(step.spec)
            picks = [self.tape.add(operator.getitem, (step, i), spec) for i, spec in specs]
            items = zip(result, picks, strict=True)
            result = type(result)(self._adopt(item, pick, sources, size) for item, pick in items)
            step.spec = tuple(pick.spec for pick in picks)
        elif isinstance(result, torch.Tensor):
            if storage_id(result) in sources:
                result = result.clone()
            sources.add(storage_id(result))
            size(step, result)
            self.memory.add_root(result, step)
        return result

    def _check_shape(self, step: Step, tensor: torch.Tensor) -> None:
        self.tape.add(torch.ops.structio.check_shape.default, (step, [*tensor.shape]), None)

    def _give_shape(self, shapes: Iterator[Sizes | None], step: Step, tensor: torch.Tensor) -> None:
        shape = confirmed(next(shapes), tensor)
        step.spec = self.memory.symbols.shaped(step.spec, shape, lambda: step)

    def _execute(
        self, op: Operator, given: list[torch.Tensor], args: Args, kwargs: Kwargs
    ) -> object:
        with contextlib.ExitStack() as stack:
            if any(tensor.is_complex() for tensor in given):
                stack.enter_context(dispatch.lazy_conjugation())
            if draws(op, args, kwargs):
                # The program draws again when it runs, so the trace draws from a copy.
                device = given[0].device if given else torch.device(kwargs.get("device") or "cpu")
                generator = self._generator(argument_named(op, args, kwargs, "generator"), device)
                if seeded := with_generator(op):
                    args = args[: parameters_of(seeded)["generator"][0]]
                    op, kwargs = seeded, {**kwargs, "generator": generator}
                else:
                    stack.enter_context(forked(device))
            return self.tape.run(op, args, kwargs)

    def _generator(self, named: torch.Generator | None, device: torch.device) -> torch.Generator:
        source = named or default_generator(device)
        key = generator_id(source), device
        if self.is_drawn_once(source, key in self.generators):
            return source
        if key not in self.generators:
            self.generators[key] = source.clone_state()
        return self.generators[key]

    def select(self, tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
        """Record `tensor.select(dim, index)` for any value of the 0-d `index`."""
        if not tensor.numel():  # The recorded operation would accept an index out of range.
            self.check_value(index)
        memory = self.memory
        position = int(memory.current(index))
        try:
            row = tensor.select(dim, position)
        except IndexError:  # The model may catch this and go another way.
            self.check_value(index)
            raise
        step = aliasing.reshape(self.tape, memory.step_of(index), [1])
        how = aliasing.Derivation(aliasing.DYNAMIC_SELECT, (dim, step, position), {})
        memory.add_view(row, tensor, how, with_dimension(memory.value_of(tensor).spec.shape, dim))
        memory.step_of(row)  # Even if it is never used, an index out of range has to raise.
        return row

    def check_value(self, tensor: torch.Tensor) -> torch.Tensor:
        """Make the program check that a tensor has its present values, and return them."""
        self.sizes.fix([tensor])
        step, values = self.memory.step_of(tensor), self.memory.current(tensor)
        if step not in self.tape.checked and step not in self.tape.constants:
            self.tape.checked.add(step)
            self.tape.check_value(step, values)
        return values


def _stays_whole(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Whether to record a composite operation as one step."""
    if op not in _WHOLE or (op is aten.batch_norm.default and args[5]):  # In training.
        return False
    if op in DIRECT_READERS or not dispatch.caller_autocasts():
        return True
    # If autocast has not cast for the whole operation, it will for the parts.
    return dispatch.has_autocast_rule(op, args)


def _gives_python_values(op: Operator, result: object) -> bool:
    """Whether an operation gives the model anything but tensors, which may depend on values."""
    if isinstance(result, list | tuple):
        return op.namespace != "aten" and any(isinstance(item, int | float) for item in result)
    return result is not None and not tensors_in(result)


def _shape_depends_on_values(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if op is aten.one_hot.default:
        return bool(example(argument_named(op, args, kwargs, "num_classes")) < 0)
    return (
        torch.Tag.dynamic_output_shape in op.tags
        or op in DIRECT_READERS
        or op.namespace not in ("aten", "structio")
    )
