"""Run a session on torch's own memory."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from structio.executors.onnx_runtime.common import ELEMENT_TYPES, INVALID, RETRY
from structio.executors.onnx_runtime.session import load_runtime
from structio.executors.protocol import Run
from structio.interrupts import is_interrupt
from structio.program import Program, TensorSpec, spec_of
from structio.program.sizes import fixed, varies
from structio.source import Source
from structio.torch_private.storage import address

#: Stands for the address of a tensor with no elements, since the runtime refuses a null one.
_NOWHERE = 64
_CPU = torch.device("cpu")
_FLAG = TensorSpec(torch.bool, (), (), _CPU)


class SizesRefused(RuntimeError):
    """The sizes of a run fail a requirement of the translation, so its results may be wrong."""


def generate_run(
    session: Any,
    program: Program,
    live: Mapping[int, torch.Tensor],
    careful: Callable[[], Run] | None,
    reopened: Callable[[], Run],
) -> Run:
    """Return a function that binds a session's inputs and outputs by address, and runs it.

    `live` holds the weights that are fed to each run. `careful()` gives the run to repeat a call
    on, and `reopened()` gives one for a forked child. The function calls the runtime's compiled
    classes, since their Python wrappers would double a small run's time.
    """
    source = Source(
        {"address": address, "flag": ctypes.c_bool, "place": ctypes.addressof, "owner": session}
    )
    add, bind = source.add, source.bind
    native = bind(session._sess, "session")
    taken = {value.name for value in session.get_inputs()}
    flags = [value.name for value in session.get_outputs() if value.name in (RETRY, INVALID)]

    def slot(name: str, spec: TensorSpec) -> str:
        shape = f"{name}.shape" if varies(spec) else bind(list(spec.shape), "shape")
        return f"{name!r}, {bind(_device(spec.device))}, {ELEMENT_TYPES[spec.dtype]}, {shape}"

    inputs = {f"x{i}": spec_of(node) for i, node in enumerate(program.inputs)}
    # A forked child has none of the session's threads, and may find its mutexes held.
    again = f"{bind(reopened, 'reopened')}()({', '.join(inputs)})"
    add(f"if {bind(os.getpid, 'getpid')}() != {os.getpid()}: return {again}")
    # Each run has a binding of its own, so that threads can share the session.
    add(f"binding = {bind(_compiled().SessionIOBinding)}({native})")
    fed = {f"w{i}": spec_of(program.weights[i]) for i in live}
    for i, weight in live.items():
        add(f"w{i} = {bind(weight, 'weight')}.resolve_neg().contiguous()")
    for name, spec in (inputs | fed).items():
        if name in taken:
            add(f"binding.bind_input({slot(name, spec)}, address({name}) or {_NOWHERE})")
    outputs = {f"y{i}": spec_of(node) for i, node in enumerate(program.outputs)}
    # `empty_like` is the quickest way to allocate. The memory of these blanks is never touched.
    blanks = {
        name: torch.empty(0 if varies(s) else fixed(s.shape), dtype=s.dtype, device=s.device)
        for name, s in outputs.items()
    }
    for name, spec in outputs.items():
        if varies(spec):
            add(f"binding.bind_output({name!r}, {bind(_device(_CPU))})")
        else:
            add(f"{name} = {bind(torch.empty_like, 'like')}({bind(blanks[name], 'blank')})")
            add(f"binding.bind_output({slot(name, spec)}, {name}.data_ptr() or {_NOWHERE})")
    for name in flags:
        add(f"{name} = flag()")
        add(f"binding.bind_output({slot(name, _FLAG)}, place({name}))")
    for device in {spec.device for spec in (inputs | fed | outputs).values()}:
        if device.type == "cuda":
            # The session has a stream of its own, which it waits for before it returns.
            add(f"{bind(torch.cuda.current_stream)}({bind(device)}).synchronize()")
    run = f"{native}.run_with_iobinding(binding, None)"
    retries = RETRY in flags and careful
    # A fused kernel raises for some sizes that the careful translation takes.
    add(f"try: {run}" if retries else run)
    if retries:
        add(f"except Exception as error: {RETRY} = {bind(_unless_interrupt)}(error)")
        add(f"if {RETRY}: return {bind(careful, 'careful')}()({', '.join(inputs)})")
    if INVALID in flags:
        add(f"if {INVALID}: raise {bind(SizesRefused)}('An operation does not take these sizes.')")
    if varies([*outputs.values()]):
        add("made = binding.get_outputs()")
    for position, (name, spec) in enumerate(outputs.items()):
        if varies(spec):
            add(f"{name} = {bind(copy_of)}(made[{position}], {bind(blanks[name], 'blank')})")
    add(f"return [{', '.join(outputs)}]")
    return source.define("run_session", ", ".join(inputs))


def _unless_interrupt(error: Exception) -> bool:
    if is_interrupt(error):
        raise error
    return True


def _compiled() -> Any:
    return load_runtime().capi.onnxruntime_pybind11_state


@functools.cache
def _device(device: torch.device) -> Any:
    native = _compiled().OrtDevice
    return native(getattr(native, device.type)(), native.default_memory(), device.index or 0)


def copy_of(value: Any, blank: torch.Tensor) -> torch.Tensor:
    """Copy a result that the runtime allocated. `blank` gives the dtype and the device."""
    tensor = blank.new_empty(value.shape(), device=_CPU)
    if size := tensor.nbytes:
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), size)
    return tensor if blank.is_cpu else tensor.to(blank.device)
