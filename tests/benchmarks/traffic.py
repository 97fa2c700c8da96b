"""Traffic in which most shapes are new, on `Options(dynamic=True)` and its peers.

    python -m tests.benchmarks.traffic [--cases NAME ...] [--peers NAME ...]

Each peer is warmed up on five calls. The rest are then timed twice: when their shapes are new, and
when they have been seen. The peers take turns, and every output is checked against eager's.
"""

import argparse
import copy
import gc
import random
import time
import warnings

import torch
import transformers

import structio
from tests.benchmarks.model_peers import onnx_runtime
from tests.benchmarks.timing import duration, once, print_table, side_by_side
from tests.benchmarks.traffic_cases import CASES

WARM_UP, TURNS = 5, 5


def dynamic(traffic, executor="host"):
    return structio.inferenceModel(traffic.model, structio.Options(executor, dynamic=True))


def bare_session(traffic):
    varying = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in traffic.axes)
    # The exporter would fix a size of one.
    example = max(traffic.calls[:WARM_UP], key=lambda call: len(call[0]))
    # It also keeps hold of the weights, and the host would then read them unpacked.
    run = onnx_runtime(copy.deepcopy(traffic.model), example, dynamic_shapes=(varying,))
    return lambda *inputs: torch.from_numpy(run(*inputs)[0])


PEERS = {
    "eager": lambda traffic: traffic.model,
    "host": dynamic,
    "structio-ort": lambda traffic: dynamic(traffic, "onnxruntime"),
    "compile": lambda traffic: torch.compile(copy.deepcopy(traffic.model), dynamic=True),
    "onnxruntime": bare_session,
}


def start(peer, traffic):
    run = PEERS[peer](traffic)
    for call in traffic.calls[:WARM_UP]:
        run(*call)
    return run


def one_pass(runs, calls):
    """Return each peer's mean time for a call."""
    totals = dict.fromkeys(runs, 0.0)
    for turn in range(TURNS):
        for peer, run in runs.items():
            time.sleep(0.03)  # The last peer's threads spin for a while.
            seconds, outputs = zip(*(once(run, *call) for call in calls[turn::TURNS]), strict=True)
            totals[peer] += sum(seconds)
            if peer == "eager":
                expected = outputs
            for got, want in zip(outputs, expected, strict=True):
                torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * want.abs().max())
    return {peer: total / len(calls) for peer, total in totals.items()}


def against_fixed(traffic, run):
    """The dynamic wrapper's time over a fixed-shape one's, on a call of middling size."""
    call = sorted(traffic.calls, key=lambda call: call[0].numel())[len(traffic.calls) // 2]
    fixed = structio.inferenceModel(traffic.model)
    times = side_by_side({"dynamic": lambda: run(*call), "fixed": lambda: fixed(*call)}, 0.7)
    return times["dynamic"] / times["fixed"]


def measure(case, peers):
    """Return the cells of the case's rows, and a remark."""
    random.seed(0)
    torch.manual_seed(0)
    traffic = CASES[case]()
    traffic.model.eval()
    runs, starts, remarks = {}, {}, []
    for peer in peers:
        try:
            starts[peer], runs[peer] = once(start, peer, traffic)
        except Exception as error:
            if peer in ("eager", "host"):
                raise
            remarks.append(f"{peer} failed with {type(error).__name__}")
    calls = traffic.calls[WARM_UP:]
    gc.collect()
    rows = [[case, "start", *(duration(starts[p]) if p in runs else "-" for p in peers)]]
    for title in ("new", "seen"):
        times = one_pass(runs, calls)
        cells = {p: f"{duration(t)} {times['eager'] / t:.2f}x" for p, t in times.items()}
        rows.append(["", title, *(cells.get(peer, "-") for peer in peers)])
    if "host" in runs:
        shapes = len({tuple(x.shape for x in call) for call in calls})
        remarks.append(
            f"{shapes} shapes in {len(calls)} calls, {runs['host'].cache_info().traces} traces, "
            f"{against_fixed(traffic, runs['host']):.2f}x the time of a fixed-shape wrapper"
        )
    return rows, f"{case}: {'; '.join(remarks)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["host", "onnxruntime"])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    peers = list(dict.fromkeys(["eager", *options.peers]))
    with torch.no_grad():
        results = [measure(case, peers) for case in options.cases]
    print_table(["", "", *peers], [row for rows, _ in results for row in rows])
    print("", *(remark for _, remark in results), sep="\n")


if __name__ == "__main__":
    main()
