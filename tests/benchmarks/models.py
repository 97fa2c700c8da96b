"""Whole models on structio and its peers: first three results, steady time and peak memory.

    python -m tests.benchmarks.models [--set NAME | --models NAME ...] [--peers NAME ...]
        [--keep FOLDER]

Each peer has a process of its own, and they take turns. Every output is checked against eager's.
With --keep, figures and torch.compile's caches stay in a folder, so that a run can be made in
pieces: a compile that finds its cache there keeps the first-result figure of its cold run.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.model_cases import SETS
from tests.benchmarks.model_peers import PEERS, TIMED_ONCE, Worker
from tests.benchmarks.timing import duration, print_table

CASES = {name: build for cases in SETS.values() for name, build in cases.items()}
ROUNDS = 9
#: The peers that start in seconds. torch.compile takes about half a minute for each model.
QUICK = ["structio", "jit-frozen", "onnxruntime", "jit.trace", "export"]


def measure(case, peers, folder, seconds):
    """Return each peer's figures for one model and batch size."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.benchmarks.model_peers"])
    figures, workers = {}, {}
    for peer in dict.fromkeys(["eager", *peers]):
        worker = Worker(context, CASES[case], peer, folder / "caches" / f"{case}-{peer}")
        figures[peer] = worker.ask("start")
        if "error" in figures[peer]:
            worker.close()
            continue
        outputs = figures[peer].pop("outputs")
        if peer == "eager":
            expected = outputs
        for got, want in zip(outputs, expected, strict=True):
            scale = np.abs(want).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale, err_msg=peer)
        if peer in TIMED_ONCE:
            worker.close()
        else:
            workers[peer] = worker
    turns = [
        {peer: worker.ask("turn", seconds / ROUNDS) for peer, worker in workers.items()}
        for _ in range(ROUNDS)
    ]
    for peer, worker in workers.items():
        figures[peer]["steady"] = statistics.median(turn[peer] for turn in turns)
        figures[peer]["memory"] = worker.ask("peak")
        worker.close()
    return figures


def report(results):
    megabytes = lambda size: f"{size / 2**20:.0f} MiB"  # noqa: E731
    for title, key, spell in (
        ("Steady time", "steady", duration),
        ("First three results", "first", duration),
        ("Peak memory", "memory", megabytes),
    ):
        peers = [p for p in PEERS if any(key in row.get(p, ()) for row in results.values())]
        rows = [
            [case, *(spell(row[p][key]) if key in row.get(p, ()) else "-" for p in peers)]
            for case, row in results.items()
        ]
        if key == "memory":
            peers.append("weights")
            for cells, row in zip(rows, results.values(), strict=True):
                cells.append(megabytes(row["eager"]["weights"]))
        else:
            rows.append(["over structio", *(mean_ratio(results, peer, key) for peer in peers)])
        print(f"\n{title}\n")
        print_table(["", *peers], rows)
    for case, row in results.items():
        for peer, figures in row.items():
            if "error" in figures:
                print(f"\n{peer} failed on {case}: {figures['error']}")


def mean_ratio(results, peer, key):
    """The geometric mean of a peer's figure over structio's."""
    ratios = [
        row[peer][key] / row["structio"][key]
        for row in results.values()
        if key in row.get(peer, ()) and key in row.get("structio", ())
    ]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=CASES, metavar="NAME", help=" ".join(CASES))
    parser.add_argument("--set", choices=SETS, default="main", help="which models to run")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=QUICK)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=1.0, help="steady timing for each peer")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    cases = options.models or list(SETS[options.set])
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        saved = folder / "figures.json"
        results = json.loads(saved.read_text()) if saved.exists() else {}
        # With no peers named there is nothing to measure, and the kept figures are printed.
        for case in cases if options.peers else ():
            row = results.setdefault(case, {})
            for peer, figures in measure(case, options.peers, folder, options.seconds).items():
                row.get(peer, {}).pop("error", None)
                row[peer] = row.get(peer, {}) | figures
            saved.write_text(json.dumps(results, indent=1))
    report({case: results[case] for case in cases if case in results})


if __name__ == "__main__":
    main()
