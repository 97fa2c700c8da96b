"""Work that another thread does on a tensor of the call."""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import randn

from structio import Options, TraceError, inferenceModel
from tests.helpers import assert_matches_eager


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


WORK = {
    "reads": lambda x: x.sum().item(),
    "computes": lambda x: x * 2,
    "writes": lambda x: x.add_(1) is None,
}


@pytest.mark.parametrize("assume_constant", [False, True])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_pool_made_earlier_is_refused(work, assume_constant, pool):
    def body(x):
        y = x + 1
        return pool.submit(work, y).result() * y

    with pytest.raises(TraceError, match="thread"):
        inferenceModel(body, Options(assume_constant=assume_constant))(randn(3))


@pytest.mark.parametrize("work", [WORK["computes"], WORK["writes"]])
def test_thread_that_is_reached_without_any_lock_is_refused(work):
    jobs, answers, done = collections.deque(), collections.deque(), threading.Event()

    def serve():
        while not done.is_set():
            if jobs:
                answers.append(work(jobs.pop()))
            time.sleep(0.001)

    def body(x):
        jobs.append(y := x + 1)
        while not answers:
            pass
        return answers.pop() * y

    (worker := threading.Thread(target=serve)).start()
    try:
        with pytest.raises(TraceError, match="thread"):
            inferenceModel(body)(randn(3))
    finally:
        done.set()
        worker.join()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.skipif(not hasattr(torch.jit, "fork"), reason="this torch has no TorchScript")
def test_fork_outside_a_script_runs_in_the_calling_thread():
    def body(x):
        return x * torch.jit.wait(torch.jit.fork(lambda: x.sum()))

    compiled = inferenceModel(body)
    for _ in range(2):
        assert_matches_eager(compiled, body, randn(3))
