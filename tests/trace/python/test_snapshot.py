"""Data and settings of libraries, and shared memory, which a model reads and someone changes."""

import builtins
import ctypes
import decimal
import functools
import logging
import math
import multiprocessing
import operator
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch

from structio import inferenceModel
from tests.helpers import Fn, assert_same

X = torch.zeros(1, dtype=torch.float64)
LOGGER = logging.getLogger("tests.libraries")


def assert_follows(read, change, **attributes):
    model = Fn(lambda m, x: x + float(read(m)), **attributes)
    compiled = inferenceModel(model)
    before = model(X)
    assert_same([compiled(X), compiled(X)], [before] * 2)
    assert compiled.cache_info().traces == 1
    change()
    assert model(X) != before
    assert_same(compiled(X), model(X), 0)


def imported(m):
    from math import tau

    return tau


@pytest.mark.parametrize(
    ("read", "module", "name", "old", "new"),
    [
        (lambda m: len(sys.argv), sys, "argv", ["a"], ["a", "b"]),
        (lambda m: torch.user_level, torch, "user_level", 1, 2),
        (lambda m: np.user_table["a"], np, "user_table", {"a": 1}, {"a": 2}),
        (lambda m: USER_GAIN, builtins, "USER_GAIN", 1, 2),  # noqa: F821
        (imported, math, "tau", 6.0, 7.0),
    ],
)
def test_data_that_the_model_names_is_followed(read, module, name, old, new, monkeypatch):
    monkeypatch.setattr(module, name, old, raising=False)
    assert_follows(read, lambda: setattr(module, name, new))


def test_absence_and_contents_are_followed(monkeypatch):
    def add():
        monkeypatch.setattr(sys, "user_flag", 1, raising=False)

    assert_follows(lambda m: getattr(sys, "user_flag", 0), add)
    assert_follows(lambda m: len(sys.path), lambda: monkeypatch.syspath_prepend("none"))


def test_data_that_only_shares_a_name_needs_no_trace(monkeypatch):
    compiled = inferenceModel(Fn(lambda m, x: x + len(m.path) + sys.maxsize % 2, path="ab"))
    compiled(X)
    monkeypatch.syspath_prepend("none")
    compiled(X)
    assert compiled.cache_info().traces == 1


def test_settings_are_followed():
    with decimal.localcontext() as context:
        assert_follows(
            lambda m: m.one / 3, lambda: setattr(context, "prec", 2), one=decimal.Decimal(1)
        )
    with np.errstate(over="warn"):
        assert_follows(lambda m: np.geterr()["over"] == "warn", lambda: np.seterr(over="ignore"))
    LOGGER.setLevel(logging.INFO)
    assert_follows(lambda m: LOGGER.isEnabledFor(10), lambda: LOGGER.setLevel(10))


@pytest.mark.parametrize(
    ("read", "traces"),
    [
        (lambda: threading.get_ident() % 1009, 2),
        (lambda: len(threading.current_thread().name), 2),
        (lambda: LOGGER.debug("%s %s", threading.get_ident(), os.getpid()) or 1, 1),
    ],
)
def test_thread_counts_unless_it_is_only_logged(read, traces):
    compiled = inferenceModel(lambda x: x + read())

    def check():
        assert_same(compiled(X), X + read())

    check()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check).result()
    assert compiled.cache_info().traces == traces


def on_main_thread_by_a_variable():
    thread = threading.current_thread()
    LOGGER.debug("running in %s", thread.name)
    return threading.main_thread() == thread


def either_thread(other=None):
    return threading.current_thread() is (other or threading.main_thread())


@pytest.mark.parametrize(
    "read",
    [
        lambda: 2 if threading.current_thread() is not threading.main_thread() else 1,
        on_main_thread_by_a_variable,
    ],
)
def test_test_for_the_main_thread_takes_two_traces(read):
    compiled, results = inferenceModel(lambda x: x + read()), []
    for _ in range(20):
        thread = threading.Thread(target=lambda: results.append(compiled(X) == X + read()))
        thread.start()
        thread.join()
        results.append(compiled(X) == X + read())
    assert results == [True] * 40
    assert compiled.cache_info().traces == 2


def test_comparison_with_another_thread_is_not_taken_for_that_test():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        chosen = first.submit(threading.current_thread).result()
        compiled = inferenceModel(lambda x: x + either_thread(chosen))
        assert [int(pool.submit(compiled, X).result()) for pool in (first, second)] == [1, 0]


def test_name_and_attributes_of_the_thread_are_followed(monkeypatch):
    thread = threading.current_thread()
    assert_follows(
        lambda m: len(threading.current_thread().name),
        lambda: monkeypatch.setattr(thread, "name", f"{thread.name}, renamed"),
    )
    assert_follows(
        lambda m: getattr(threading.current_thread(), "user_gain", 1),
        lambda: monkeypatch.setattr(thread, "user_gain", 2, raising=False),
    )


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (threading.Thread(), lambda m: m.held.name),
        (threading.main_thread(), lambda m: threading.main_thread().name),
        (threading.main_thread(), lambda m: threading.enumerate()[0].name),
        (multiprocessing.current_process(), lambda m: multiprocessing.current_process().name),
    ],
)
def test_name_of_any_thread_or_process_is_followed(holder, read, monkeypatch):
    def rename():
        monkeypatch.setattr(holder, "name", f"{holder.name}, renamed")

    assert_follows(lambda m: len(read(m)), rename, held=holder)


@pytest.mark.parametrize(
    "read",
    [
        lambda m: m.limit(),
        lambda m: m.threads(),
        lambda m: next(iter(sys.getrecursionlimit, None)),
        lambda m: next(iter(torch.get_num_threads, None)),
        lambda m: operator.methodcaller("getrecursionlimit")(sys),
    ],
)
def test_setting_that_is_asked_for_with_no_event_is_followed(read):
    def set_both(more):
        sys.setrecursionlimit(limit + more)
        torch.set_num_threads(threads + more)

    getters = {"limit": sys.getrecursionlimit, "threads": torch.get_num_threads}
    limit, threads = (get() for get in getters.values())
    held = {name: functools.partial(get) for name, get in getters.items()}
    try:
        assert_follows(read, lambda: set_both(1), **held)
    finally:
        set_both(0)


@pytest.mark.parametrize("read", [threading.active_count, lambda: len(threading.enumerate())])
def test_number_of_threads_is_followed(read):
    with ThreadPoolExecutor(1) as pool:
        assert_follows(lambda m: read(), lambda: pool.submit(int).result())


def test_shared_memory_is_followed():
    for held in (ctypes.c_int(1), multiprocessing.Value("d", 1)):
        assert_follows(lambda m: m.held.value, lambda h=held: setattr(h, "value", 2), held=held)
    for held in (multiprocessing.RawArray("d", 2), memoryview(bytearray(2))):
        assert_follows(lambda m: m.held[0], lambda h=held: h.__setitem__(0, 2), held=held)
    block = shared_memory.SharedMemory(create=True, size=4)
    try:
        assert_follows(lambda m: m.held.buf[0], lambda: block.buf.__setitem__(0, 2), held=block)
    finally:
        block.close()
        block.unlink()


def test_event_that_was_cleared_is_set_again():
    event = threading.Event()
    compiled = inferenceModel(lambda x: event.set() or x + 1)
    for _ in range(3):
        event.clear()
        compiled(X)
        assert event.is_set()


def test_global_that_is_named_like_a_modules_table_counts_only_if_the_model_names_it():
    registry, x = types.ModuleType("registry"), torch.ones(2)
    registry.gain, registry._modules = 2, {"a"}
    layers = torch.nn.Sequential(torch.nn.Tanh())
    ignoring = inferenceModel(lambda x: layers(x) * registry.gain)

    def count():
        return len(registry._modules)

    reading = inferenceModel(lambda x: layers(x) * registry.gain * count())
    for size in (1, 2):
        torch.testing.assert_close(ignoring(x), x.tanh() * 2)
        torch.testing.assert_close(reading(x), x.tanh() * 2 * size)
        registry._modules.add("b")
    assert ignoring.cache_info().traces == 1


SPECIAL_METHODS = {
    "__mul__": lambda number: number * 1,
    "__rsub__": lambda number: 1 - number,
    "__neg__": lambda number: -number,
    "__lt__": lambda number: number < 1,
    "__index__": lambda number: range(9)[number],
    "__round__": round,
    "__int__": int,
}


@pytest.mark.parametrize("name", SPECIAL_METHODS)
def test_method_behind_an_operator_is_followed_with_its_closure(name):
    settings = {"gain": 1}
    cls = type("Number", (), {name: lambda *operands: settings["gain"]})
    number, use = cls(), SPECIAL_METHODS[name]
    compiled = inferenceModel(lambda x: x + use(number))
    assert compiled(X) == 1
    settings["gain"] = 2
    assert compiled(X) == 2
    setattr(cls, name, lambda *operands: 3)
    assert compiled(X) == 3
