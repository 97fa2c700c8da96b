"""A forked child can use a wrapper, whatever its parent's other threads were doing."""

import gc
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import structio
from structio import locks
from tests.helpers import Fn, in_a_child

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]
EXECUTORS = ["host", "simulator", "onnxruntime"]
#: The operation `pause` stops in any thread but the main one, between these two events.
reached, resume = threading.Event(), threading.Event()
#: Stands for a mutex of a C library.
mutex = threading.Lock()


@torch.library.custom_op("fork_test::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    with mutex:
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            resume.wait(60)
    return x.clone()


@pytest.fixture(autouse=True)
def _two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    reached.clear()
    resume.clear()
    with torch.no_grad():
        yield
    resume.set()
    torch.set_num_threads(threads)


def paused_in(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    assert reached.wait(60)
    return thread


def resume_once_a_fork_waits():
    def watch():
        while not locks.forks and not resume.is_set():
            time.sleep(0.001)
        time.sleep(0.05)
        resume.set()

    threading.Thread(target=watch).start()


@pytest.mark.parametrize(
    "options", [*({"executor": name} for name in [*EXECUTORS, "auto"]), {"replication_factor": 2}]
)
def test_children_of_a_warm_wrapper_call_change_weights_and_destroy(options):
    def agree():
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)

    def work():
        agree()
        in_a_child(agree)
        model.weight.mul_(2)
        agree()
        compiled.destroy()
        gc.collect()
        agree()

    model, x = nn.Linear(512, 512), torch.randn(64, 512)
    compiled = structio.inferenceModel(model, structio.Options(**options))
    compiled.compile(x)
    agree()
    in_a_child(work)
    process = multiprocessing.get_context("fork").Process(target=agree, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    agree()
    assert torch.get_num_threads() == 2


def test_a_child_that_holds_a_session_exits():
    code = """if True:
        import os, signal, sys, torch, structio
        torch.set_num_threads(2)
        run = structio.inferenceModel(torch.nn.Linear(512, 512), structio.Options("onnxruntime"))
        run(torch.ones(64, 512))
        if not os.fork():
            signal.alarm(60)
            sys.exit()
        sys.exit(os.wait()[1])
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("during", ["trace", "call"])
def test_a_fork_waits_for_another_thread(during):
    compiled, x = structio.inferenceModel(lambda x: pause(x) + 1), torch.ones(2)
    if during == "call":
        compiled(x)
    thread = paused_in(compiled, x)
    resume_once_a_fork_waits()
    in_a_child(lambda: torch.testing.assert_close(compiled(x), x + 1))
    thread.join()


def test_a_child_undoes_a_trace_that_its_parent_gave_up_waiting_for(monkeypatch):
    def body(model, x):
        model.last = x
        return pause(model.inner(x)) + 1

    def work():
        mutex.release()
        assert model.last is None
        assert (gc.callbacks, gc.get_threshold()) == collecting
        assert torch._dynamo.eval_frame._stance.stance == "default"
        torch.testing.assert_close(compiled(x), x * 2 + 1)

    monkeypatch.setattr(locks, "FORK_WAIT", 0.05)
    model = Fn(body, last=None, inner=torch.compile(lambda x: x * 2, backend="eager"))
    compiled, x = structio.inferenceModel(model), torch.ones(2)
    collecting = list(gc.callbacks), gc.get_threshold()
    thread = paused_in(compiled, x)
    assert model.last is not None
    in_a_child(work)
    resume.set()
    thread.join()


def test_starting_a_program_or_forking_inside_a_compile_does_not_wait():
    thread = paused_in(structio.inferenceModel(pause), torch.ones(2))
    with mock.patch.object(locks, "_is_call_in_flight", return_value=False) as waited:
        subprocess.run(["true"], preexec_fn=os.getpid, check=True)
        with locks.new_lock():
            in_a_child(int)
    resume.set()
    thread.join()
    assert not waited.called


def test_every_lock_is_one_that_a_fork_knows():
    files = Path(structio.__file__).parent.rglob("*.py")
    unknown = r"\b(R?Lock|Condition|Semaphore)\(|@functools.cached_property"
    found = [path.name for path in files if re.search(unknown, path.read_text(encoding="utf-8"))]
    assert found == ["locks.py"]
