"""Kinds of model, crossed with dtype, precision, rows, thread and executor, beside eager.

    python -m tests.benchmarks.grid [--models NAME ...] [--executors host auto] [--worst 20]

The worst cells come first. A cell with a precision is also held against the same cell without it.
Eager runs on the same thread as the wrapper, in a process that has run all the cells before it.
"""

import argparse
import copy
import itertools
import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import transformers
from torch import nn, randint, randn

import structio
from tests.benchmarks.timing import duration, print_table, side_by_side


def mlp():
    layers = nn.Linear(320, 1280), nn.SiLU(), nn.Linear(1280, 320), nn.LayerNorm(320)
    return nn.Sequential(*layers), lambda rows: randn(rows, 320)


def classifier():
    layers = nn.Linear(30, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 7)
    return nn.Sequential(*layers), lambda rows: randn(rows, 30)


def transformer(kind, **sizes):
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 2000}
    config = transformers.AutoConfig.for_model(kind, hidden_size=512, use_cache=False, **sizes)
    return transformers.AutoModel.from_config(config), lambda rows: randint(2000, (1, rows))


def images(width, groups, side):
    def block():
        spatial = nn.Conv2d(width, width, 3, padding=1, groups=groups, bias=False)
        return spatial, nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU()

    return nn.Sequential(*block(), *block()), lambda rows: randn(1 + rows // 40, width, side, side)


def shared_memory():
    """Its weights can change unseen, so each call has to read them."""
    return images(256, 1, 7)


def dilated():
    def block(gap):
        spread = nn.Conv1d(128, 128, 3, padding=gap, dilation=gap, groups=128)
        return nn.Conv1d(128, 128, 1), nn.PReLU(), spread

    layers = itertools.chain(*map(block, (1, 16, 128)))
    return nn.Sequential(*layers), lambda rows: randn(1, 128, 200 + 20 * rows)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(24, 48)
        self.register_buffer("state", torch.zeros(1, 1, 48))

    def forward(self, frames):
        outputs, self.state = self.gru(frames, self.state)
        return outputs


MODELS = {
    "mlp": mlp,
    "classifier": classifier,
    "decoder": partial(transformer, "qwen2", intermediate_size=1408, num_key_value_heads=2),
    "encoder": partial(transformer, "bert", intermediate_size=2048),
    "convolutions": partial(images, 48, 1, 32),
    "depthwise": partial(images, 96, 96, 28),
    "shared_memory": shared_memory,
    "dilated": dilated,
    "lstm": lambda: (nn.LSTM(80, 256, 2), lambda rows: randn(rows, 1, 80)),
    "streaming": lambda: (Streaming(), lambda rows: randn(rows, 1, 24)),
}
FLOOR = 0.95
#: Each dtype, with the precisions that apply to it.
DTYPES = {"float32": ["bfloat16", "int8"], "bfloat16": ["int8"], "float16": ["int8"]}


@torch.no_grad()
def settled_times(calls, seconds):
    """Short turns are noisy, so where a cell seems slow, a longer timing replaces them."""
    times = side_by_side(calls, seconds, 5)
    if times["eager"] < FLOOR * max(times.values()):
        return side_by_side(calls, 8 * seconds, 9)
    return times


def cells(name, dtype, given):
    """Yield each cell's description, its seconds, eager's, and those with no precision."""
    model, draw = MODELS[name]()
    model, runs = model.eval().to(getattr(torch, dtype)), {}
    for key in itertools.product(given.executors, [None, *DTYPES[dtype]]):
        twin = copy.deepcopy(model)
        twin = twin.share_memory() if name == "shared_memory" else twin
        options = structio.Options(key[0], precision=key[1], dynamic=True)
        runs[key] = structio.inferenceModel(twin, options)
    for rows in given.rows:
        x = draw(rows)
        x = x.to(getattr(torch, dtype)) if x.is_floating_point() else x
        for run in runs.values():
            run.compile(x)
        calls = {key: partial(run, x) for key, run in {"eager": model, **runs}.items()}
        measure = partial(settled_times, calls, given.seconds)
        for thread in given.threads:
            with ThreadPoolExecutor(1) as pool:
                times = measure() if thread == "main" else pool.submit(measure).result()
            for executor, precision in runs:
                cell = name, dtype, precision or "", rows, thread, executor
                yield cell, times[executor, precision], times["eager"], times[executor, None]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--rows", nargs="+", type=int, default=[9, 1, 150])
    parser.add_argument("--threads", nargs="+", default=["main", "worker"])
    parser.add_argument("--executors", nargs="+", default=["host", "auto"])
    parser.add_argument("--seconds", type=float, default=0.1, help="for each cell")
    parser.add_argument("--worst", type=int, default=20, help="how many cells to print")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    found = [
        (cell, own, eager / own, plain / own)
        for name, dtype in itertools.product(given.models, given.dtypes)
        for cell, own, eager, plain in cells(name, dtype, given)
    ]
    header = "Model", "dtype", "Precision", "Rows", "Thread", "Executor", "Call"
    int8 = [each for each in found if each[0][2] == "int8"]
    for against, chosen, column in (("eager", found, 2), ("no precision", int8, 3)):
        chosen = sorted(chosen, key=lambda each: each[column])
        rows = [[*each[0], duration(each[1]), f"{each[column]:.2f}x"] for each in chosen]
        print_table([*header, f"Against {against}"], rows[: given.worst])
        ratios = [each[column] for each in chosen]
        slow, mean = sum(ratio < FLOOR for ratio in ratios), statistics.geometric_mean(ratios)
        print(f"Of {len(ratios)} cells, {slow} are below {FLOOR}x. Their mean is {mean:.2f}x.\n")


if __name__ == "__main__":
    main()
