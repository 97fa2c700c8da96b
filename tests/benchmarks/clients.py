"""Calls from many clients at once, merged by structio, beside other ways to serve them.

python -m tests.benchmarks.clients [MODEL ...] [queries] [prose] [--clients 1 16] [--only NAME ...]

Each client is a thread that sends one tokenized text, waits for the answer, and sends the next.
"""

import argparse
import copy
import itertools
import random
import statistics
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from batched.batch_processor import BatchProcessor
from torch.nn.utils.rnn import pad_sequence

import structio
from tests.benchmarks.int8_text import PARAGRAPHS, SENTENCES
from tests.benchmarks.model_peers import onnx_runtime
from tests.benchmarks.timing import print_table

MODELS = {
    "MiniLM-L12": "sentence-transformers/all-MiniLM-L12-v2",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Embedder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask[..., None]
        mean = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)
        return torch.nn.functional.normalize(mean)


class Reranker(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.scorer = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.scorer(input_ids, attention_mask, token_type_ids).logits


def requests_for(label, workload, count=400):
    """Queries have 3 to 12 words, and prose is a paragraph. A reranker gets a query with each."""
    choose, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(MODELS[label])

    def query():
        return " ".join(choose.choice(SENTENCES).split()[: choose.randint(3, 12)])

    requests, keys = [], ["input_ids", "attention_mask"]
    for _ in range(count):
        texts = [query() if workload == "queries" else choose.choice(PARAGRAPHS)]
        if label == "reranker":
            texts, keys = [query(), *texts], ["input_ids", "attention_mask", "token_type_ids"]
        tokens = tokenizer(*texts, truncation=True, max_length=256, return_tensors="pt")
        requests.append(tuple(tokens[key] for key in keys))
    return requests


def wrapped(**options):
    def build(model, longest):
        compiled = structio.inferenceModel(model, structio.Options(dynamic=True, **options))
        compiled.compile(*longest)
        return compiled

    return build


def bare_session(model, longest):
    """The export is given a mask that hides something, so that the file takes any."""
    example = [torch.cat([x, x]) for x in longest]
    example[1][1, -1] = 0
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("tokens", max=512)}
    run = onnx_runtime(copy.deepcopy(model), tuple(example), dynamic_shapes=[sizes] * len(example))
    return lambda *inputs: torch.from_numpy(run(*inputs)[0])


class Batched:
    """The eager model behind the `batched` library, with its default timeout."""

    def __init__(self, model, longest):
        self.model = model
        self.processor = BatchProcessor(self.answer, batch_size=16)

    @torch.no_grad()
    def answer(self, requests):
        columns = zip(*requests, strict=True)
        inputs = [pad_sequence([x[0] for x in column], batch_first=True) for column in columns]
        return list(self.model(*inputs).split(1))

    def __call__(self, *inputs):
        return self.processor([inputs])[0]

    def rest(self):
        """End its thread, whose idle OpenMP workers would slow the other servers."""
        self.processor.shutdown()
        self.processor = BatchProcessor(self.answer, batch_size=16)


SERVERS = {
    "Eager": lambda model, longest: model,
    "Eager with batched": Batched,
    "Bare session": bare_session,
    "Host, not merged": wrapped(),
    "Host": wrapped(merge_calls=16),
    "Host, int8": wrapped(merge_calls=16, precision="int8"),
    "onnxruntime": wrapped(merge_calls=16, executor="onnxruntime"),
    "onnxruntime, int8": wrapped(merge_calls=16, executor="onnxruntime", precision="int8"),
}


def serve(server, requests, clients, count):
    """Return the answers a second for the first `count` requests, and the latency of each."""
    pending, start = itertools.islice(itertools.cycle(requests), count), threading.Barrier(clients)

    @torch.no_grad()
    def client():
        start.wait()
        spans = []
        for request in pending:
            sent = time.perf_counter()
            server(*request)
            spans.append((sent, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client) for _ in range(clients)]
    if isinstance(server, Batched):
        server.rest()
    spans = [span for future in futures for span in future.result()]
    seconds = max(end for _, end in spans) - min(sent for sent, _ in spans)
    return count / seconds, [end - sent for sent, end in spans]


def compare(label, workload, names, counts, rounds):
    model = (Reranker if label == "reranker" else Embedder)(MODELS[label]).eval()
    requests = requests_for(label, workload, 400 if workload == "queries" else 128)
    longest = max(requests, key=lambda request: request[0].numel())
    servers = {name: SERVERS[name](model, longest) for name in names}
    for name, server in servers.items():
        slack = 0.5 if "int8" in name else 1e-3
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda request, s=server: s(*request), requests))
        serve(server, requests, 1, len(requests) // 4)
        for request, answer in zip(requests[:32], answers, strict=False):
            torch.testing.assert_close(answer.detach(), model(*request), rtol=slack, atol=slack)
    rows = {name: [name] for name in names}
    for clients in counts:
        results, count = {name: [] for name in names}, len(requests) // (4 if clients == 1 else 1)
        for _, name in itertools.product(range(rounds), names):
            results[name].append(serve(servers[name], requests, clients, count))
        for name, runs in results.items():
            cuts = statistics.quantiles([t * 1000 for _, times in runs for t in times], n=100)
            rate = statistics.median(rate for rate, _ in runs)
            rows[name].append(f"{rate:.0f} ({cuts[49]:.0f}, {cuts[98]:.0f})")
    tokens = statistics.mean(request[0].numel() for request in requests)
    print(f"\nAnswers a second (median and 99th percentile in ms), {tokens:.0f} tokens on average")
    print_table([f"{label}, {workload}", *(f"{n} clients" for n in counts)], rows.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--only", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    labels = [each for each in MODELS if each in given.parts] or MODELS
    workloads = [each for each in ("queries", "prose") if each in given.parts] or [
        "queries",
        "prose",
    ]
    with torch.no_grad():
        for case in itertools.product(labels, workloads):
            compare(*case, given.only, given.clients, given.rounds)
