"""The two device operations beside the PyTorch code that they replace, in eager mode."""

import itertools
from functools import partial

import torch

from structio.ops import batch_matmul, moe_gating_top_k_softmax
from tests.benchmarks.timing import duration, print_table, side_by_side
from tests.ops.test_matmul import PROJECTIONS


def products():
    for left, right in PROJECTIONS:
        a, b = torch.randn(left), torch.randn(right)
        calls = {"theirs": partial(torch.matmul, a, b), "ours": partial(batch_matmul, a, b)}
        theirs, ours = side_by_side(calls, seconds=0.3).values()
        yield (
            f"{list(left)} x {list(right)}",
            duration(theirs),
            duration(ours),
            f"{theirs / ours:.1f}x",
        )


def softmax_then_topk(x, k):
    return x.softmax(-1).topk(k)


def gatings():
    """Each row adds up the times for k = 2, 4, 5 and 9."""
    for rows, experts in itertools.product([10, 430, 520], [200, 1256, 5120]):
        cells = []
        for dtype in (torch.float32, torch.float16):
            x, finished = (torch.rand(rows, experts) * 2 - 1).to(dtype), torch.rand(rows) < 0.5
            theirs = ours = 0
            for k in (2, 4, 5, 9):
                calls = {
                    "theirs": partial(softmax_then_topk, x, k),
                    "ours": partial(moe_gating_top_k_softmax, x, finished, k),
                }
                times = side_by_side(calls, seconds=0.05, rounds=5)
                theirs, ours = theirs + times["theirs"], ours + times["ours"]
            cells += [duration(theirs / 4), f"{ours / theirs:.2f}"]
        yield f"{rows} x {experts}", *cells


def main():
    torch.manual_seed(0)
    print_table(["Shapes", "torch.matmul", "batch_matmul", "Speed-up"], list(products()))
    print()
    header = ["Rows x experts", "float32 softmax, topk", "Ratio", "float16 softmax, topk", "Ratio"]
    print_table(header, list(gatings()))


if __name__ == "__main__":
    main()
