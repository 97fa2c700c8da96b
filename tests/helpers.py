"""Comparisons with eager PyTorch that do not go through structio's own flattening."""

import collections
import copy
import enum
import math
import os
import random
import signal
import tempfile
import traceback
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import structio


def assert_same(actual, expected, tolerance=1e-4, path="result"):
    """Compare types, key order, attributes and constants exactly, and tensors within rounding."""
    if isinstance(expected, torch.Tensor | np.ndarray):
        assert isinstance(actual, torch.Tensor) == isinstance(expected, torch.Tensor), path
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text: f"{path}: {text}",
        )
        return
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if actual is expected:
        return
    compound = isinstance(expected, Mapping | list | tuple | collections.deque)
    if isinstance(expected, Mapping):
        assert [(type(k), k) for k in actual] == [(type(k), k) for k in expected], path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif compound:
        assert len(actual) == len(expected), path
        for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
            assert_same(a, b, tolerance, f"{path}[{index}]")
    fields = None if isinstance(expected, enum.Enum) else _attributes(expected)
    if fields:
        assert_same(_attributes(actual), fields, tolerance, f"vars({path})")
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(actual), path
    elif not compound and type(expected).__eq__ is not object.__eq__:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def _attributes(value):
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **found}


def assert_matches_eager(compiled, model, *args, tolerance=1e-4, **kwargs):
    """Call both on their own copies of the arguments; compare results and the arguments after."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    with torch.no_grad():
        actual, expected = compiled(*ours[0], **ours[1]), model(*theirs[0], **theirs[1])
    assert_same(actual, expected, tolerance)
    assert_same(ours, theirs, tolerance, "arguments")
    return actual


def saved_and_loaded(compiled, **options):
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(path := os.path.join(folder, "model.structio"))
        return structio.load(path, structio.Options(**options))


def with_gaps(value):
    """Copy the tensors in a list, tuple or dict to every other element of a larger one."""
    if isinstance(value, torch.Tensor) and value.dim():
        return torch.stack([value, value], -1)[..., 0]
    if type(value) in (list, tuple):
        return type(value)(map(with_gaps, value))
    return {key: with_gaps(item) for key, item in value.items()} if type(value) is dict else value


def assert_archive_matches_eager(compiled, model, calls, tolerance, any_strides=True):
    """Repeat some calls from a file, and the last with other strides and keywords in reverse."""
    loaded = saved_and_loaded(compiled)
    for args, kwargs in calls:
        expected = assert_matches_eager(loaded, model, *args, tolerance=tolerance, **kwargs)
    args, kwargs = with_gaps((args, kwargs)) if any_strides else (args, kwargs)
    with torch.no_grad():
        assert_same(loaded(*args, **dict(reversed(kwargs.items()))), expected, tolerance)


def seeded_slice(names, count, costly=()):
    """Return the names as parameters, of which all are slow but `count` that a seed chooses."""
    quick = random.Random(0).sample([name for name in names if name not in costly], count)
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def in_a_child(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


class Fn(torch.nn.Module):
    """A module whose forward is `body(module, *args)`, with the given attributes."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)
