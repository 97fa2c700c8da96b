"""Make calls wait at the same time, so that a test need not rely on the threads' timing."""

import contextlib
import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import structio
from structio.runtime.merging import waiting
from structio.runtime.merging.batch_program import BatchProgram
from tests.helpers import assert_same


def merging(model, limit=16, **options):
    return structio.inferenceModel(
        model, structio.Options(**{"dynamic": True, "merge_calls": limit, **options})
    )


def lines_of(compiled):
    families = (f for engine in compiled._pipeline.engines() for f in engine.cache.families)
    return [family.merger._line.requests() for family in families if family.merger]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextlib.contextmanager
def busy(compiled):
    """Stand at the front of each of the wrapper's lines, as a long run would."""
    lines, front = lines_of(compiled), waiting.Request(None, ())
    front.thread = None
    for line in lines:
        line.append(front)
    try:
        yield lambda: sum(map(len, lines)) - len(lines)
    finally:
        for line in lines:
            waiting._leave(line, front)


def together(compiled, jobs, meanwhile=lambda: None):
    """Start the jobs in order, each in a thread, and let them run once all of them wait.

    Return what each returned or raised.
    """
    futures = []
    with ThreadPoolExecutor(len(jobs)) as pool:
        with busy(compiled) as waiting_calls:
            for job in jobs:
                futures.append(pool.submit(job))
                until(lambda: waiting_calls() + sum(f.done() for f in futures) >= len(futures))
            meanwhile()
        return [future.exception(120) or future.result() for future in futures]


def calling(function, call):
    """Return a job that makes a call, which is a tuple of arguments or a dict of keywords."""
    call = copy.deepcopy(call)
    return lambda: function(**call) if isinstance(call, dict) else function(*call)


def merged_count(compiled, model, calls, tolerance=1e-4):
    """Hold each of some simultaneous calls to eager on that call alone. Count those merged."""
    with contextlib.suppress(Exception):
        calling(compiled, calls[0])()
    before = compiled.cache_info().merged
    results = together(compiled, [calling(compiled, call) for call in calls])
    for call, result in zip(calls, results, strict=True):
        try:
            with torch.no_grad():
                expected = calling(model, call)()
        except Exception as error:
            assert type(result) is type(error), f"{result!r} in place of {error!r}"
        else:
            if isinstance(result, Exception):
                raise result
            assert_same(result, expected, tolerance)
    return compiled.cache_info().merged - before


@contextlib.contextmanager
def noting_batches():
    """List the shape of the largest input of each batch that runs."""
    shapes, run = [], BatchProgram.run

    def note_and_run(program, batch):
        shapes.append(tuple(max(batch, key=torch.numel).shape))
        return run(program, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchProgram, "run", note_and_run)
        yield shapes
