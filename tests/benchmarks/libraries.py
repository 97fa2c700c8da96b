"""Time the jobs of docs/recipes.md side by side with eager, under `Options(dynamic=True)`.

    python -m tests.benchmarks.libraries [--executors host onnxruntime] [--small] [JOB ...]

Every turn makes the same few requests, which differ from each other in size. Tracing and compiling
come before the timing, and are given apart.
"""

import argparse
import functools
import logging

import torch
import transformers

from structio import Options, inferenceModel
from tests import libraries
from tests.benchmarks.timing import duration, print_table, side_by_side
from tests.helpers import assert_same

#: The requests of each job, by number.
REQUESTS = {
    "gpt2": [0],
    "smollm2": [0],
    "t5": [0],
    "whisper": [0],
    "generation_pipeline": [0, 1],
    "sentence_transformer": range(12),
    "cross_encoder": range(12),
    "faster_rcnn": range(8),
    "looping_experts": range(14),
    "diffusion": range(2),
    "lora": [0],
    "lstm": [0],
    "gru": [0],
    "lstm_keeping_state": [0],
    "gru_keeping_state": [0],
}


def serve(job, model, numbers):
    torch.manual_seed(0)
    return [job.request(model, number) for number in numbers]


def rows(name, executors, pretrained):
    job = libraries.JOBS[name](pretrained)
    models, wrappers = {"eager": job.model}, {executor: [] for executor in executors}

    def wrap(executor, module):
        wrappers[executor].append(inferenceModel(module, Options(executor, dynamic=True)))
        return wrappers[executor][-1]

    models |= {each: job.wrapped(job.model, functools.partial(wrap, each)) for each in executors}
    calls = {key: functools.partial(serve, job, m, REQUESTS[name]) for key, m in models.items()}
    if name != "faster_rcnn":  # Rounding may swap its boxes.
        expected = calls["eager"]()
        for executor in executors:
            assert_same(calls[executor](), expected, 2e-3)
    times = side_by_side(calls, seconds=0.5, rounds=3)
    for executor, held in wrappers.items():
        traces = sum(each.cache_info().traces for each in held)
        start = sum(each.compilationTime().total_seconds() for each in held)
        ratio = f"{times['eager'] / times[executor]:.2f}x"
        spent = map(duration, (times["eager"], times[executor]))
        yield name, executor, *spent, ratio, traces, duration(start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(REQUESTS)}")
    parser.add_argument("--executors", nargs="+", default=["host"])
    parser.add_argument("--small", action="store_true", help="use no pretrained weights")
    given = parser.parse_args()
    logging.getLogger("structio").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    libraries.NEW_TOKENS = 32
    with torch.no_grad():
        names = given.jobs or REQUESTS
        table = [row for name in names for row in rows(name, given.executors, not given.small)]
    print_table(["Job", "Executor", "Eager", "Compiled", "Speed", "Traces", "Compiling"], table)


if __name__ == "__main__":
    main()
