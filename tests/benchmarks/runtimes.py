"""The ONNX Runtime, Inductor and Ray executors.

python -m tests.benchmarks.runtimes session [MODEL ...]   structio beside a bare session
python -m tests.benchmarks.runtimes sentences             the same for lengths that vary
python -m tests.benchmarks.runtimes cache [MODEL ...]     first result, cold and warm
python -m tests.benchmarks.runtimes ray                   throughput with one and two workers
"""

import argparse
import functools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import structio
from structio.executors.onnx_runtime.session import load_runtime
from tests.benchmarks.timing import duration, once, print_table

MODELS = {
    "session": ["mobilenet_v2-1", "resnet18-1", "minilm-1", "distilgpt2-1"],
    "sentences": ["1", "4"],
    "cache": ["mobilenet_v2-1", "resnet18-1", "minilm-1", "distilgpt2-1"],
}


def build(name):
    from tests.benchmarks.model_cases import MAIN

    torch.manual_seed(0)
    model, inputs = MAIN[name]()
    return model.eval(), tuple(inputs)


def in_turns(calls, seconds, rounds=25):
    """Return each call's median time. A pause lets the last one's threads stop spinning."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.05)
            count = max(1, int(seconds / rounds / once(call)[0]))
            start = time.perf_counter()
            for _ in range(count):
                call()
            times[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(samples) for name, samples in times.items()}


def open_bare(path):
    options = load_runtime().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return load_runtime().InferenceSession(path, options)


def compared(times):
    return spelled(times) | {"Ratio": f"{times['structio'] / times['Bare session']:.2f}x"}


def bare_session(name, model, inputs, folder):
    """Run torch's own export of the model, on arrays that are ready beforehand."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        torch.onnx.export(model, inputs, path, dynamo=True, verbose=False)
    session = open_bare(path)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return functools.partial(session.run, None, feed)


class Nested(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, request):
        return {"outputs": self.model(*request["tensors"]), "tag": request["tag"]}


def session(name, arguments):
    model, inputs = build(name)
    bare = bare_session(name, model, inputs, arguments.folder)
    compiled = structio.inferenceModel(Nested(model), structio.Options("onnxruntime"))
    wrapped = functools.partial(compiled, {"tensors": list(inputs), "tag": "a"})
    for got, wanted in zip(structio.flatten(wrapped())[0], bare(), strict=True):
        torch.testing.assert_close(got, torch.from_numpy(wanted), rtol=1e-3, atol=1e-3)
    return compared(in_turns({"Bare session": bare, "structio": wrapped}, arguments.seconds))


def batches_of_sentences(name, rows, count=40):
    """Tokenize prose that comes with Python, padded to the longest sentence of each batch."""
    import transformers

    text = " ".join(topics[key] for key in ("objects", "execmodel", "types", "specialnames"))
    found = re.findall(r"[A-Z][a-z][\w ,'()-]{20,300}\.", " ".join(text.split()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(found[i * rows :][:rows], **options)) for i in range(count)]


def sentences(rows, arguments):
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    batches, path = batches_of_sentences(name, int(rows)), arguments.folder / "sentences.onnx"
    if not path.exists():
        example = batches_of_sentences(name, 2)[0]
        axes = {key: {0: "rows", 1: "tokens"} for key in example}
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=axes, verbose=False)
    session = open_bare(path)
    feeds = [{key: x.numpy() for key, x in batch.items()} for batch in batches]
    compiled = structio.inferenceModel(model, structio.Options("onnxruntime", dynamic=True))
    for batch, feed in zip(batches, feeds, strict=True):
        wanted = torch.from_numpy(session.run(None, feed)[0])
        torch.testing.assert_close(compiled(**batch)[0], wanted, rtol=1e-3, atol=1e-3)
    calls = {
        "Bare session": lambda: [session.run(None, feed) for feed in feeds],
        "structio": lambda: [compiled(**batch) for batch in batches],
    }
    times = in_turns(calls, arguments.seconds, rounds=7)
    return compared({label: seconds / len(batches) for label, seconds in times.items()})


def first_result(name, executor, cache_dir):
    model, inputs = build(name)
    with tempfile.TemporaryDirectory() as scratch:
        # Inductor's own cache starts empty each time, as on a machine that has restarted.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = scratch
        options = structio.Options(executor, cache_dir=cache_dir)
        return once(lambda: structio.inferenceModel(model, options)(*inputs))[0]


def cache(name, arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.benchmarks.model_cases"])
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for label in ("Cold", "Warm"):
            with ProcessPoolExecutor(1, context) as pool:
                times[label] = pool.submit(first_result, name, arguments.executor, folder).result()
    return spelled(times) | {"Gain": f"{times['Cold'] / times['Warm']:.1f}x"}


def ray(arguments):
    """Compare at one thread for each replica, over calls of two shares."""
    torch.set_num_threads(1)
    widths = (128, 256, 384, 512, 1024, 2048)
    models = nn.ModuleDict(
        {str(n): nn.Sequential(*(nn.Linear(n, n) for _ in range(4))) for n in widths}
    )
    settings = {
        "In process": structio.Options(max_signatures=None).deviceIterations(2),
        "One worker": structio.Options("ray", None).deviceIterations(2),
        "Two workers": structio.Options("ray", None).replicationFactor(2),
    }
    wrappers = {
        label: structio.inferenceModel(lambda x: models[str(x.shape[1])](x), options)
        for label, options in settings.items()
    }
    rows = []
    for width in widths:
        x = torch.randn(128, width)
        calls = {label: functools.partial(wrapper, x) for label, wrapper in wrappers.items()}
        for call in calls.values():
            torch.testing.assert_close(call(), models[str(width)](x), rtol=1e-4, atol=1e-4)
        times = in_turns(calls, arguments.seconds / 2, rounds=5)
        rates = [f"{len(x) / seconds:,.0f}" for seconds in times.values()]
        gain = times["In process"] / times["Two workers"]
        rows.append([width, duration(times["In process"] / 2), *rates, f"{gain:.2f}x"])
    print_table(["Width", "One share", *(f"{k}, rows/s" for k in settings), "Gain"], rows)


def spelled(times):
    return {label: duration(seconds) for label, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=[*MODELS, "ray"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--executor", default="onnxruntime", help="for the cache benchmark")
    parser.add_argument("--seconds", type=float, default=1.0, help="timing for each rival")
    parser.add_argument("--folder", type=Path, help="keeps the exported models between runs")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if arguments.benchmark == "ray":
            return ray(arguments)
        arguments.folder = arguments.folder or Path(scratch)
        arguments.folder.mkdir(parents=True, exist_ok=True)
        measure = {"session": session, "sentences": sentences, "cache": cache}[arguments.benchmark]
        names = arguments.models or MODELS[arguments.benchmark]
        rows = [{"Model": name} | measure(name, arguments) for name in names]
    print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
