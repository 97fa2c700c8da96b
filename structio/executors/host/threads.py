"""Keep runs from other threads as fast as those from the main thread.

Once all of a process's OpenMP teams together outnumber the cores, GNU OpenMP puts its workers to
sleep after each kernel, and waking them takes longer than a short kernel does. So other threads end
their own teams and the main thread's, and hand their runs to *runners*. These are as many threads
of ours as have room for a team each, and they exit when they are idle.

A thread that is the only caller makes its runs itself.
"""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures

import torch
from torch import Tensor

from structio import openmp
from structio.executors.protocol import Run
from structio.locks import new_lock

#: A shorter run does not earn back being handed over. A longer one loses little by sleeping
#: workers, and would hold up the others.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.0003, 0.05
#: A thread counts as the only caller after this many runs in a row.
_STREAK = 3
#: A run that no runner has begun by then is made by its caller after all.
_PATIENCE_SECONDS = 0.25
_IDLE_SECONDS = 0.1

_Outputs = Sequence[Tensor]
_Job = tuple[futures.Future[_Outputs], Callable[[], _Outputs]]


class _Runners:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The system's number for the main thread.
        self.main = os.getpid()
        self._lock = new_lock()
        self._jobs = queue.SimpleQueue[_Job]()
        #: How many runners there are, and how many callers wait for them.
        self._count = self._waiting = 0
        #: The latest caller, and how many runs in a row it has asked for.
        self._caller = self._streak = 0

    def is_only_caller(self) -> bool:
        caller = threading.get_ident()
        self._caller, self._streak = caller, self._streak + 1 if caller == self._caller else 1
        return self._streak > _STREAK and not self._waiting

    def run(self, work: Callable[[], _Outputs]) -> _Outputs:
        openmp.end_team()
        in_callers_mode = torch.inference_mode(torch.is_inference_mode_enabled())(work)
        future = futures.Future[_Outputs]()
        try:
            if not self._submit((future, in_callers_mode)):
                return work()
            if not futures.wait([future], _PATIENCE_SECONDS).done and future.cancel():
                return work()
            return future.result()
        finally:
            del future  # Its exception would keep this frame, and so the inputs, in a cycle.
            with self._lock:
                self._waiting -= 1

    def _submit(self, job: _Job) -> bool:
        """Queue a job, unless there is no runner and the process may start no more threads."""
        with self._lock:
            self._waiting += 1
            room = max(1, len(os.sched_getaffinity(0)) // torch.get_num_threads())
            if self._count < min(room, self._waiting):
                runner = threading.Thread(target=self._serve, name="structio runner", daemon=True)
                with contextlib.suppress(RuntimeError):
                    runner.start()
                    self._count += 1
            if self._count:
                self._jobs.put(job)
            return self._count > 0

    def _serve(self) -> None:
        while True:
            try:
                _finish(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._count -= 1
                        return


def _finish(future: futures.Future[_Outputs], work: Callable[[], _Outputs]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future


_runners = _Runners()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_runners.reset)


def on_any_thread(run: Run, hand_over: bool = True) -> Run:
    """Wrap a run that may use all cores.

    To `hand_over` one, its kernels must be parallel, and it must have no effects but on its inputs.
    """
    if sys.platform != "linux" or not openmp.can_end_teams():
        return run
    # The latest run's time on a core, which leaves out its waits for the GIL and for workers.
    seconds = 0.0

    def timed(inputs: Sequence[Tensor]) -> _Outputs:
        nonlocal seconds
        start = time.thread_time()
        outputs = run(*inputs)
        seconds = time.thread_time() - start
        return outputs

    @functools.wraps(run)
    def run_here_or_hand_over(*inputs: Tensor) -> _Outputs:
        if threading.get_native_id() == _runners.main or torch.get_num_threads() == 1:
            return run(*inputs)
        openmp.end_main_threads_team()
        is_short = seconds < _LONGEST_SECONDS or openmp.taking_turns.get()
        suits = hand_over and is_short and seconds > _SHORTEST_SECONDS
        if suits and not _runners.is_only_caller():
            return _runners.run(functools.partial(timed, inputs))
        return timed(inputs)

    return run_here_or_hand_over
