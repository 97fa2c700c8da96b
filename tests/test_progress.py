import io
import sys
import time

import pytest
import torch

import structio
from structio import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "shown"),
    [(Terminal, 0.01, True), (Terminal, 60, False), (io.StringIO, 0.01, False)],
)
def test_only_a_slow_compile_on_a_terminal_shows_progress(monkeypatch, stream, delay, shown):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(sys, "stderr", stream())

    def slow(x):
        time.sleep(0.3)
        return x

    structio.inferenceModel(slow)(torch.ones(1))
    assert ("structio: compiling slow" in sys.stderr.getvalue()) == shown
