"""Runs from other threads share few OpenMP teams, and give what they give on the main thread."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import structio
from structio import openmp
from structio.executors.host import threads
from tests.executors.host.helpers import needs_onednn
from tests.runtime.merging.together import merged_count, merging

pytestmark = [
    needs_onednn,
    pytest.mark.skipif(sys.platform != "linux" or not openmp.can_end_teams(), reason="for Linux"),
]


@pytest.fixture(autouse=True)
def _hand_every_run_over(monkeypatch):
    monkeypatch.setattr(threads, "_SHORTEST_SECONDS", -1)
    monkeypatch.setattr(threads, "_LONGEST_SECONDS", 60)
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 60)
    monkeypatch.setattr(threads, "_runners", threads._Runners())
    monkeypatch.setattr(torch, "get_num_threads", lambda: len(os.sched_getaffinity(0)) + 1)


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def runners():
    return [thread for thread in threading.enumerate() if thread.name == "structio runner"]


def where(*_):
    return threading.current_thread().name


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(10, 400), nn.Linear(400, 400)

    def forward(self, ids, total):
        total += self.layer(self.table(ids))
        return total.relu()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_of_many_callers_gets_its_own_result_or_error(mode, monkeypatch):
    places, finish = set(), threads._finish
    monkeypatch.setattr(threads, "_finish", lambda *job: (places.add(where()), finish(*job)))
    model = Lookup()
    compiled = structio.inferenceModel(model, structio.Options(dynamic=True))

    def client(number):
        with mode():
            ids, total = torch.full([2 + number % 5], number % 11), torch.ones(2 + number % 5, 400)
            if number % 11 == 10:
                with pytest.raises(IndexError):
                    compiled(ids, total)
                return
            expected = model(ids, written := total.clone())
            result = compiled(ids, total)
            torch.testing.assert_close((result, total), (expected, written), rtol=1e-4, atol=1e-4)
            assert result.is_inference() == expected.is_inference()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(66)))
    assert places == {"structio runner"}


def test_a_batch_of_merged_calls_goes_to_a_runner_however_long_it_takes(monkeypatch):
    monkeypatch.setattr(threads, "_LONGEST_SECONDS", 0)
    places, finish = [], threads._finish
    monkeypatch.setattr(threads, "_finish", lambda *job: (places.append(where()), finish(*job)))
    model, calls = nn.Linear(400, 400), [(torch.randn(2, 400),) for _ in range(3)]
    assert merged_count(merging(model), model, calls) == 3
    assert places == ["structio runner"]


def test_other_threads_use_a_runner_which_exits_and_keeps_nothing():
    run, x = threads.on_any_thread(where), torch.ones(1)
    assert (run(x), on_a_thread(run, x)) == ("MainThread", "structio runner")
    reference = weakref.ref(x)
    del x
    for thread in runners():
        thread.join(30)
    assert not runners() and reference() is None
    assert on_a_thread(run) == "structio runner"


def test_an_error_frees_its_inputs_without_a_collection():
    def fail(x):
        raise KeyError

    def client():
        reference = weakref.ref(x := torch.ones(1))
        try:
            threads.on_any_thread(fail)(x)
        except KeyError:
            del x
        for thread in runners():
            thread.join(30)
        return reference()

    gc.disable()
    try:
        assert on_a_thread(client) is None
    finally:
        gc.enable()


def test_a_run_does_not_wait_long_behind_another(monkeypatch):
    started, finish = threading.Event(), threading.Event()
    slow = threads.on_any_thread(lambda: (started.set(), finish.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(slow)
        started.wait(60)
        monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 0.01)
        name = on_a_thread(threads.on_any_thread(where))
        finish.set()
    assert name != "structio runner"


def test_a_caller_makes_its_run_itself_if_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    with ThreadPoolExecutor(1, "caller") as pool:
        pool.submit(int).result()
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert pool.submit(threads.on_any_thread(where)).result() == "caller_0"


def test_a_lone_caller_makes_its_runs_itself_until_another_comes():
    run = threads.on_any_thread(where)
    with ThreadPoolExecutor(1, "lone") as pool:
        names = [pool.submit(run).result() for _ in range(5)]
        assert names == ["structio runner"] * 3 + ["lone_0"] * 2
        assert on_a_thread(run) == pool.submit(run).result() == "structio runner"


@pytest.mark.parametrize(
    ("model", "shape", "ends"),
    [(nn.GRU(4, 4), (2, 4), True), (nn.Tanh(), (300, 300), True), (nn.Tanh(), (3,), False)],
)
def test_only_a_run_that_may_use_all_cores_ends_the_main_team(model, shape, ends, monkeypatch):
    requests = []
    monkeypatch.setattr(openmp, "end_main_threads_team", lambda: requests.append(where()))
    compiled = structio.inferenceModel(model)
    compiled(torch.ones(shape))
    assert not requests
    on_a_thread(compiled, torch.ones(shape))
    assert bool(requests) == ends


def test_a_custom_operation_runs_on_the_callers_thread():
    seen = []

    @torch.library.custom_op("test_threads::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(where())
        return x.clone()

    layer = nn.Linear(400, 400)
    compiled = structio.inferenceModel(lambda x: note(layer(x)))
    on_a_thread(lambda: [compiled(torch.ones(8, 400)) for _ in range(3)])
    assert len(set(seen)) == 1 and "structio runner" not in seen


def test_a_handler_of_the_users_gets_no_signal():
    received = []
    earlier = signal.signal(signal.SIGURG, lambda *_: received.append(1))
    try:
        on_a_thread(lambda: (time.sleep(0.15), openmp.end_main_threads_team()))
    finally:
        signal.signal(signal.SIGURG, earlier)
    assert not received


def test_no_other_thread_gets_the_signal():
    script = """
        import signal, threading, time
        from structio import openmp

        def wait_for_signals():
            time.sleep(0.2)
            openmp.end_main_threads_team()
            received.append(signal.sigtimedwait([signal.SIGURG], 0))

        received = []
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        (thread := threading.Thread(target=wait_for_signals)).start()
        thread.join()
        assert received == [None]
    """
    command, one = [sys.executable, "-c", textwrap.dedent(script)], {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, timeout=50, env=os.environ | one)


def test_a_refusal_of_openmps_is_not_raised_in_the_main_thread(monkeypatch):
    monkeypatch.setattr(openmp, "_pause", lambda: ctypes.CDLL(None).abs)  # It answers 1.
    monkeypatch.setattr(openmp, "_next_request", 0.0)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(lambda: (time.sleep(0.1), openmp.end_main_threads_team()))
        while not asking.done() or openmp._asked:
            time.sleep(0.01)


def test_a_main_thread_that_waits_ends_its_team_and_a_child_starts_afresh():
    script = """
        import os, threading, time, torch
        from structio.executors.host import threads

        def tasks():
            return set(os.listdir("/proc/self/task"))

        def client():
            deadline = time.monotonic() + 30
            while team & tasks() and time.monotonic() < deadline:
                run()
            left.extend(team & tasks())

        def from_a_thread(target):
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()

        torch.set_num_threads(2)
        threads._SHORTEST_SECONDS, threads._PATIENCE_SECONDS, threads._IDLE_SECONDS = -1, 60, 60
        before, left, run = tasks(), [], threads.on_any_thread(list)
        torch.ones(1 << 20).sum()
        team = tasks() - before
        from_a_thread(lambda: (time.sleep(0.2), client()))
        assert team and not left
        if not os.fork():
            from_a_thread(run)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=50)
