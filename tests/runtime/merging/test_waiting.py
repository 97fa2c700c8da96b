"""Whatever happens to one caller, or to the wrapper, nobody is left waiting."""

import gc
import os
import random
import signal
import statistics
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from structio import locks
from structio.runtime.merging.batch_program import BatchProgram
from tests.helpers import assert_same, in_a_child
from tests.runtime.merging.test_answers import bert, tokens
from tests.runtime.merging.together import (
    busy,
    calling,
    lines_of,
    merged_count,
    merging,
    together,
    until,
)

needs_signals = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs signals")


@pytest.fixture
def served():
    model, calls = bert(), tokens(5, 3, 6, 4)
    compiled = merging(model)
    compiled.compile(**calls[2])
    compiled(**calls[2])
    return model, compiled, calls


def answers(model, calls):
    with torch.no_grad():
        return [model(**call) for call in calls]


@pytest.fixture
def on_alarm():
    previous = signal.getsignal(signal.SIGALRM) if hasattr(signal, "SIGALRM") else None
    yield lambda handler: signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def raising(error):
    def handler(number, frame):
        raise error

    return handler


@needs_signals
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_caller_that_is_interrupted_while_it_waits_leaves_the_line(served, on_alarm, error):
    model, compiled, calls = served
    on_alarm(raising(error))

    def wait_and_be_interrupted():
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(error):
            compiled(**calls[0])

    jobs = [calling(compiled, call) for call in calls]
    assert_same(together(compiled, jobs, wait_and_be_interrupted), answers(model, calls))
    assert (compiled.cache_info().merged, lines_of(compiled)) == (4, [[]])


@needs_signals
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_if_the_caller_that_runs_a_batch_is_interrupted_the_others_run_it(
    served, on_alarm, monkeypatch, error
):
    model, compiled, calls = served
    run = BatchProgram.run

    def run_or_interrupt(self, batch):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGALRM)
        return run(self, batch)

    def others():
        with busy(compiled) as waiting:
            held.set()
            until(lambda: waiting() == 1)
            futures = [pool.submit(calling(compiled, call)) for call in calls]
            until(lambda: waiting() == 5)
        return [future.result(60) for future in futures]

    on_alarm(raising(error))
    monkeypatch.setattr(BatchProgram, "run", run_or_interrupt)
    with ThreadPoolExecutor(5) as pool:
        held = threading.Event()
        results = pool.submit(others)
        held.wait()
        with pytest.raises(error):
            compiled(**calls[0])
        assert_same(results.result(), answers(model, calls))
    assert compiled.cache_info().merged == 4


@needs_signals
def test_a_signal_handler_may_call_the_wrapper_that_its_thread_waits_for(served, on_alarm):
    model, compiled, calls = served
    results = []

    def handler(number, frame):
        results.append(compiled(**calls[1]))
        raise TimeoutError

    on_alarm(handler)
    with busy(compiled), pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        compiled(**calls[0])
    assert_same(results, answers(model, calls[1:2]))


@pytest.mark.parametrize("action", ["destroy", "detachFromDevice"])
def test_calls_that_wait_are_answered_after_the_wrapper_lets_go(served, action):
    model, compiled, calls = served
    jobs = [calling(compiled, call) for call in calls]
    assert_same(together(compiled, jobs, getattr(compiled, action)), answers(model, calls))
    assert merged_count(compiled, model, calls) == 4


def test_a_call_that_ends_after_destroy_leaves_nothing_in_the_new_cache(served):
    _, compiled, calls = served
    compiled(calls[0]["input_ids"])  # The entry of the call below is no longer the latest.
    together(compiled, [calling(compiled, calls[0])], compiled.destroy)
    assert compiled._pipeline.engine.cache.fast == ()


def test_destroy_frees_the_program_for_batches_at_once(served):
    _, compiled, _ = served
    (family,) = compiled._pipeline.engine.cache.families
    (plan,) = family.merger.planner._plans.values()
    freed = weakref.ref(plan.program)
    del family, plan
    gc.disable()
    try:
        compiled.destroy()
        assert freed() is None
    finally:
        gc.enable()


CHANGES = {
    "in place": lambda model, other: model.load_state_dict(other.state_dict()),
    "assigned": lambda model, other: model.load_state_dict(other.state_dict(), assign=True),
    "through data": lambda model, other: model.pooler.dense.weight.data.mul_(3),
    "a layer": lambda model, other: setattr(model.pooler, "activation", nn.ReLU()),
}


@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
@pytest.mark.parametrize("change", CHANGES)
def test_batches_follow_a_change_of_the_model(executor, change):
    model, calls = bert(), tokens(5, 3, 6)
    compiled = merging(model, executor=executor)
    assert merged_count(compiled, model, calls) == 3
    CHANGES[change](model, bert())
    assert merged_count(compiled, model, calls) == 3


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_that_comes_after_a_change_does_not_get_the_old_weights(served, change):
    model, compiled, calls = served

    def change_and_call():
        CHANGES[change](model, bert())
        return compiled(**calls[0])

    before = answers(model, calls)
    *waited, last = together(compiled, [*(calling(compiled, c) for c in calls), change_and_call])
    after = answers(model, calls)
    assert_same(last, after[0])
    for result, old, new in zip(waited, before, after, strict=True):
        is_old = torch.allclose(result.pooler_output, old.pooler_output, atol=1e-4)
        assert_same(result, old if is_old else new)


def test_weights_that_make_padding_unsafe_end_the_padding():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return (x + self.shift).sum(1)

    model, calls = Shifted(), [(torch.randn(1, n),) for n in (3, 5, 4)]
    compiled = merging(model)
    assert merged_count(compiled, model, calls) == 3
    model.shift.data.fill_(1)
    assert merged_count(compiled, model, calls) == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_does_not_wait_behind_its_parents_callers(served, monkeypatch):
    model, compiled, calls = served
    monkeypatch.setattr(locks, "FORK_WAIT", 0.1)

    def in_child():
        assert merged_count(compiled, model, calls) == 4

    jobs = [calling(compiled, call) for call in calls]
    assert_same(together(compiled, jobs, lambda: in_a_child(in_child)), answers(model, calls))


def serve_for(seconds, model, vocabulary, on_tick=lambda: None, **options):
    """Have 64 clients send good and bad calls. Return how many of each were answered rightly."""
    compiled, draw, stop = merging(model, **options), random.Random(0), threading.Event()
    good = [call for n in range(200) for call in tokens(draw.randint(2, 24), rows=1 + n % 7 // 6)]
    expected = [answer.pooler_output for answer in answers(model, good)]

    def client(seed):
        draw, counts = random.Random(seed), [0, 0]
        while not stop.is_set():
            call, wanted = draw.choice(list(zip(good, expected, strict=True)))
            if is_bad := draw.random() < 0.03:
                ids = call["input_ids"].clone()
                ids[0, -1] = vocabulary
                with pytest.raises(IndexError):
                    compiled(**call | {"input_ids": ids})
            else:
                torch.testing.assert_close(
                    compiled(**call).pooler_output, wanted, atol=1e-4, rtol=0
                )
            counts[is_bad] += 1
        return counts

    with ThreadPoolExecutor(64) as pool:
        clients = [pool.submit(client, seed) for seed in range(64)]
        for _ in range(20):
            time.sleep(seconds / 20)
            on_tick()
        stop.set()
        counts = [client.result(120) for client in clients]
    assert all(good for good, _ in counts), "a client has starved"
    assert lines_of(compiled) == [[]]
    return *map(sum, zip(*counts, strict=True)), compiled.cache_info().merged


def test_many_clients_with_bad_calls_among_them_are_all_answered():
    good, bad, merged = serve_for(5, bert(), 99)
    assert bad > 0
    assert merged > good / 2


@pytest.mark.slow
def test_memory_stays_flat_over_ten_minutes():
    from tests.models import MODELS

    model, sizes = MODELS["minilm"](True)[0].eval(), []
    counts = serve_for(600, model, 30522, lambda: sizes.append(psutil.Process().memory_info().rss))
    print("Good, bad and merged calls:", counts, "MiB:", [size >> 20 for size in sizes])
    # The allocator and MKL keep memory for each thread, which takes some minutes to level off.
    assert statistics.median(sizes[15:]) < statistics.median(sizes[10:15]) + (20 << 20)
