"""The memory that each worker process adds, forked or spawned, once it has served requests.

python -m tests.benchmarks.workers
"""

import multiprocessing
import warnings

import psutil
import torch

import structio
from tests.benchmarks.clients import MODELS, Embedder, requests_for, serve
from tests.benchmarks.timing import print_table

LABEL = "MiniLM-L12"


def warmed_up(executor):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    options = structio.Options(executor, dynamic=True, merge_calls=16)
    compiled = structio.inferenceModel(Embedder(MODELS[LABEL]).eval(), options)
    requests = requests_for(LABEL, "queries")
    serve(compiled, requests, 16, 100)
    return compiled, requests


def work(executor, served, results):
    """Report the memory that no other process shares."""
    serve(*(served or warmed_up(executor)), 16, 400)
    results.put(psutil.Process().memory_full_info().uss)


def measure(executor, method, served):
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    worker = context.Process(target=work, args=(executor, served, results))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    return results.get() >> 20


if __name__ == "__main__":
    rows = []
    for executor in ("host", "onnxruntime"):
        served = warmed_up(executor)
        rows.append([executor, measure(executor, "fork", served), measure(executor, "spawn", None)])
    print_table([f"{LABEL}, MiB of a worker's own", "Forked", "Spawned"], rows)
