"""Executors that go wrong."""

import pytest
import torch

import structio
from structio import DeviceError, Options, inferenceModel


class Failing:
    def __init__(self, error, when="run"):
        self.error, self.when = error, when

    def compile(self, program, context):
        return self.fail() if self.when == "compile" else self

    def bind(self, weights):
        return self.fail() if self.when == "bind" else self.fail

    def fail(self, *inputs):
        raise self.error


@pytest.mark.parametrize("when", ["compile", "bind", "run"])
def test_executors_own_exception_is_the_cause_of_a_device_error(when):
    compiled = inferenceModel(torch.neg, Options(Failing(OSError("no such device"), when)))
    for _ in range(2):
        with pytest.raises(DeviceError, match="no such device") as caught:
            compiled(torch.ones(1))
        assert isinstance(caught.value.__cause__, OSError)
        assert caught.value.__cause__.__traceback__


def test_check_that_can_never_pass_names_its_line():
    compiled = inferenceModel(lambda x: bool(x > 0), Options(Failing(structio.CheckFailed())))
    with pytest.raises(DeviceError, match=r"other rounding than eager.*test_failures.py:\d+"):
        compiled(torch.ones(1))
