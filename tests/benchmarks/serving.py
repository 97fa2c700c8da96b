"""Mixed traffic through buckets, text generation and calls from threads, beside eager.

python -m tests.benchmarks.serving [queries] [prose] [generation] [threads] [--no-compile]
"""

import copy
import functools
import itertools
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

import structio
from tests.benchmarks.timing import duration, once, print_table, side_by_side
from tests.helpers import assert_same
from tests.models import MODELS

WORDS = """the a river market small quickly engine writes yesterday orange through committee
temperature of and unexpected garden seven reported island to software in winter""".split()


#: The most words in a sentence, and the buckets for batch size and for tokens.
WORKLOADS = {
    "queries": (14, [2, 4, 7, 10, 13, 16], [13, 16]),
    "prose": (45, [3, 6, 9, 12, 14, 16], [38, 48]),
}


def traffic(tokenizer, longest, sentences=1000):
    """Batches of 1 to 16 sentences of 3 words or more, short ones being the most common."""
    choose, batches = random.Random(0), []
    while sentences:
        size = min(choose.randint(1, 16), sentences)
        lengths = [round(choose.triangular(3, longest, 6)) for _ in range(size)]
        texts = [" ".join(choose.choices(WORDS, k=length)) for length in lengths]
        batches.append(tokenizer(texts, padding=True, return_tensors="pt"))
        sentences -= size
    return batches


def report(title, runs, unit, count, rounds):
    first = {name: once(run) for name, run in runs.items()}
    for _, result in first.values():
        assert_same(result, first["eager"][1], 1e-3)
    times = side_by_side(runs, seconds=0.1, rounds=rounds)
    rows = [
        [name, duration(first[name][0]), f"{count / time:.0f}", f"{times['eager'] / time:.2f}x"]
        for name, time in times.items()
    ]
    print_table([title, "First pass", f"{unit} a second", "Against eager"], rows)


def embeddings(workload, with_compile):
    longest, rows, tokens = WORKLOADS[workload]
    model, _ = MODELS["minilm"](True)
    batches = traffic(transformers.AutoTokenizer.from_pretrained(model.name_or_path), longest)
    names = list(batches[0])
    buckets = [
        structio.Bucket(dict.fromkeys(names, 0), rows),
        structio.Bucket(dict.fromkeys(names, 1), tokens),
    ]
    compiled = structio.inferenceModel(model, structio.Options(buckets=buckets))
    models = {"eager": model, "structio": compiled}
    if with_compile:
        models["torch.compile"] = torch.compile(copy.deepcopy(model), dynamic=True)
    runs = {n: lambda m=m: [m(**b).last_hidden_state for b in batches] for n, m in models.items()}
    report(f"MiniLM, {workload}", runs, "Sentences", 1000, rounds=2)
    shapes = [batch["input_ids"].shape for batch in batches]
    padded = sum(
        min(r for r in rows if r >= b) * min(t for t in tokens if t >= n) for b, n in shapes
    )
    print(f"{compiled.cache_info()}; padding adds {padded / sum(b * n for b, n in shapes) - 1:.0%}")


def generation(with_compile, tokens=64):
    eager, _ = MODELS["distilgpt2"](True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(eager.name_or_path)
    prompt = tokenizer("The history of the compiler begins with", return_tensors="pt")
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 50256}
    static = {**prompt, **settings, "cache_implementation": "static"}
    compiled = structio.inferenceModel(copy.deepcopy(eager), structio.Options(max_signatures=2))
    runs = {
        "eager": lambda: eager.generate(**prompt, **settings),
        "eager, static cache": lambda: eager.generate(**static),
        "structio": lambda: compiled.generate(**static),
    }
    if with_compile:
        peer = copy.deepcopy(eager)
        peer.forward = torch.compile(peer.forward)
        runs["torch.compile"] = lambda: peer.generate(**static)
    report(f"distilgpt2, {tokens} tokens", runs, "Tokens", tokens, rounds=3)
    print(compiled.cache_info())


def threads(_):
    """Short queries, one to a call. The main thread has run torch's kernels before, as usual."""
    name = "sentence-transformers/all-MiniLM-L12-v2"
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer, choose = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    texts = [" ".join(choose.choices(WORDS, k=choose.randint(3, 12))) for _ in range(96)]
    queries = [tokenizer(text, return_tensors="pt") for text in texts]
    models = {"eager": model}
    for executor in ("host", "onnxruntime"):
        models[executor] = structio.inferenceModel(model, structio.Options(executor, dynamic=True))

    def serve(model, clients):
        answer = torch.no_grad()(lambda query: model(**query).last_hidden_state.mean(1))
        if not clients:
            return list(map(answer, queries))
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(answer, queries))

    columns = {"Main thread": 0, "One other thread": 1, "16 threads": 16}
    cells = itertools.product(models, columns.values())
    runs = {(label, n): functools.partial(serve, models[label], n) for label, n in cells}
    times = side_by_side(runs, seconds=0.1, rounds=7)
    rows = [[k, *(f"{len(queries) / times[k, n]:.0f}" for n in columns.values())] for k in models]
    print_table(["Queries a second", *columns], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {name: functools.partial(embeddings, name) for name in WORKLOADS}
    parts |= {"generation": generation, "threads": threads}
    with torch.no_grad():
        for part in [part for part in parts if part in sys.argv] or parts:
            parts[part]("--no-compile" not in sys.argv)
