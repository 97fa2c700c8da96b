"""Ways to run a model, and the process in which one of them is measured."""

import contextlib
import gc
import os
import resource
import time
import warnings

import torch
import torch._inductor.config

import structio
import structio.executors.host
import tests.benchmarks.model_cases  # noqa: F401  Imported once, before processes are forked.
from structio.executors.onnx_runtime.session import load_runtime
from tests.benchmarks.timing import once

onnxruntime = load_runtime()  # With its telemetry off.


def auto(model, inputs):
    compiled = structio.inferenceModel(model, structio.Options("auto"))
    compiled.compile(*inputs)
    return compiled


def compile_frozen(model, inputs):
    torch._inductor.config.freezing = True
    return torch.compile(model)


def jit_frozen(model, inputs):
    return torch.jit.optimize_for_inference(torch.jit.trace(model, inputs))


def onnx_runtime(model, inputs, **settings):
    exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False, **settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *xs: session.run(None, {n: x.numpy() for n, x in zip(names, xs, strict=True)})


PEERS = {
    "structio": lambda model, inputs: structio.inferenceModel(model),
    "auto": auto,
    "eager": lambda model, inputs: model,
    "compile": lambda model, inputs: torch.compile(model),
    "compile-frozen": compile_frozen,
    "jit-frozen": jit_frozen,
    "onnxruntime": onnx_runtime,
    "jit.trace": lambda model, inputs: torch.jit.trace(model, inputs),
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
}
#: These only capture the model, so only their first results are of interest.
TIMED_ONCE = {"jit.trace", "export"}


class Trial:
    """One peer on one model."""

    def __init__(self, build, peer, cache):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = str(cache)
        self.peer, self.done = peer, cache / "compiled"
        cache.mkdir(parents=True, exist_ok=True)
        self.baseline = 0
        self.baseline = self.peak()
        torch.manual_seed(0)
        model, self.inputs = build()
        self.model = model.eval()
        for tensor in model.parameters():
            tensor.sum()  # A mapped checkpoint is read now, and not in the first call.

    def start(self):
        def first():
            self.run = PEERS[self.peer](self.model, self.inputs)
            return [self.run(*self.inputs) for _ in range(3)][-1]

        gc.collect()
        try:
            seconds, outputs = once(first)
        except Exception as error:
            if self.peer in ("structio", "eager"):
                raise
            return {"error": f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"}
        for _ in range(0 if self.peer in TIMED_ONCE else 1):
            outputs = self.run(*self.inputs)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        tensors = (*self.model.parameters(), *self.model.buffers())
        figures = {
            "outputs": [torch.as_tensor(output).numpy() for output in outputs],
            "weights": sum(tensor.nbytes for tensor in tensors),
        }
        if not self.done.exists():
            figures["first"] = seconds
        if self.peer.startswith("compile"):
            self.done.touch()
        return figures

    def turn(self, seconds):
        """Return the mean time of the calls made in about `seconds`."""
        run, inputs = self.run, self.inputs
        # The last peer's threads spin for a while, and it has had the processor's caches.
        time.sleep(0.03)
        count = max(1, int(seconds / once(lambda: run(*inputs))[0]))
        start = time.perf_counter()
        for _ in range(count):
            run(*inputs)
        return (time.perf_counter() - start) / count

    def peak(self):
        """The most resident memory that the process has had, beyond that of its imports."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - self.baseline


def serve(connection, *arguments):
    warnings.simplefilter("ignore")
    trial = Trial(*arguments)
    with torch.no_grad(), contextlib.suppress(EOFError):
        while True:
            method, values = connection.recv()
            connection.send(getattr(trial, method)(*values))


class Worker:
    """A `Trial` in another process."""

    def __init__(self, context, *arguments):
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(other_end, *arguments))
        self.process.start()
        other_end.close()

    def ask(self, method, *values):
        self.connection.send((method, values))
        return self.connection.recv()

    def close(self):
        self.connection.close()
        self.process.join()
