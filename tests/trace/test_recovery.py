"""Interrupts at any point of a trace."""

import gc
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn

from structio import TraceError, inferenceModel
from structio.ops.hints import tracing
from structio.torch_private.threads import thread_state
from structio.trace.python.collector import collecting_rarely, collector, following_the_collector
from tests.helpers import Fn

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def body(m, x):
    m.log.append(1)
    m.last = x
    with torch.no_grad(), torch.autocast("cpu"):
        y = m.net(x).float()
    with torch.inference_mode():
        m.total.add_(y.flatten())
    return y * y.tolist()[0]


def surroundings():
    collecting = list(gc.callbacks), gc.get_threshold()
    own = tracing.active, sys.getprofile(), collecting, torch.is_inference_mode_enabled()
    return thread_state(), own


def stays_clean(interrupt):
    """Trace once, with `interrupt()` called first. Return whether an interrupt came."""
    model = Fn(body, net=nn.Linear(2, 2), log=[], last=None, total=torch.zeros(2))
    compiled, x, caught = inferenceModel(model), torch.ones(2), None
    before = surroundings()
    try:
        interrupt(lambda: compiled.compile(x))
    except (KeyboardInterrupt, Exception) as error:
        caught = error
    assert surroundings() == before
    came, caught = caught is not None, None  # Dropping the traceback must change nothing either.
    gc.collect(0)
    assert surroundings() == before
    assert (model.log, model.last, model.total.tolist()) == ([], None, [0, 0])
    assert (x + 1).tolist() == [2, 2]
    return came


class AtInstruction:
    """Raises at the `stop`th instruction, of those run inside the tracer."""

    def __init__(self, stop=None):
        self.stop, self.count, self.inside = stop, 0, False

    def __call__(self, work):
        previous = sys.gettrace()
        sys.settrace(self.step)
        try:
            work()
        finally:
            sys.settrace(previous)

    def step(self, frame, event, argument):
        if frame.f_code.co_name == "run_cleanly":
            self.inside = event != "return"
        # Python runs no signal handler between a `with` block's end and its call of `__exit__`.
        if self.inside and event in ("call", "return"):
            self.count += 1
            if self.count == self.stop:
                raise KeyboardInterrupt
        return self.step


@pytest.mark.parametrize("points", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_interrupt_at_a_call_or_return_leaves_all_clean(points):
    for _ in range(2):
        stays_clean(counter := AtInstruction())
    stops = random.Random(0).sample(range(1, counter.count), min(points, counter.count - 1))
    assert sum(stays_clean(AtInstruction(stop)) for stop in stops) > len(stops) * 0.8


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("tries", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_real_signal_leaves_all_clean(tries):
    def timed(work):
        started = time.perf_counter()
        work()
        lengths.append(time.perf_counter() - started)

    def signalled(work):
        try:
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-5, min(lengths)))
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    lengths, draw = [], random.Random(0)
    for _ in range(3):
        stays_clean(timed)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        assert sum(stays_clean(signalled) for _ in range(tries))
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_collector_is_followed_without_python_code_that_could_swallow_an_interrupt():
    during, calls = [], []
    with following_the_collector():
        gc.callbacks.insert(1, probe := lambda phase, info: during.append(bool(collector.running)))
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_globals))
        gc.collect(0)
        sys.setprofile(None)
        gc.callbacks.remove(probe)
        assert during[:2] == [True, True]
        assert not collector.running
    assert not any(variables["__name__"].startswith("structio.trace") for variables in calls)


def test_model_that_leaves_autocast_on_is_refused():
    def leaves(x):
        torch.set_autocast_enabled("cpu", True)
        return x @ x

    with pytest.raises(TraceError, match="leaves autocast"):
        inferenceModel(leaves)(torch.ones(2, 2))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("threshold", [0, 500, 10**6])
def test_collector_runs_rarely_during_a_compile_unless_the_user_has_chosen_less(threshold):
    before = gc.get_threshold()
    try:
        gc.set_threshold(threshold)
        with collecting_rarely():
            during = gc.get_threshold()[0]
        assert during > 10**4 if threshold == 500 else during == threshold
        assert gc.get_threshold() == (threshold, *before[1:])
        with collecting_rarely():
            gc.set_threshold(123)
        assert gc.get_threshold()[0] == 123
    finally:
        gc.set_threshold(*before)
