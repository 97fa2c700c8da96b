"""The model changes between calls."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn

from structio import TraceError, inferenceModel
from structio.state.objects import State
from tests.helpers import Fn, assert_matches_eager, assert_same
from tests.models import MODELS

GAIN = 2
TABLE = {"gain": 2}
unrelated = 0
settings = types.ModuleType("user_settings")
LEVEL = contextvars.ContextVar("level", default=2)


@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 2


class Scaled(nn.Module):
    factor = 2

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Dropout(1.0)).eval()
        self.config, self.sizes, self.tags = Config(), [1, 2], {"a"}
        self.array, self.local = np.ones(2, "f4"), threading.local()
        self.act = functools.partial(torch.mul, other=3)
        self.left = 1

    @property
    def doubled(self):
        return self.left * 2

    def offset(self, amount=1):
        return amount

    def forward(self, x):
        x = self.layers(x) * self.factor * GAIN * TABLE["gain"] * self.config.gain * settings.gain
        x = self.act(x) + sum(self.sizes) + len(self.tags) + torch.from_numpy(self.array)
        x = x + getattr(self, "optional", 0) + getattr(self.local, "n", 0) + LEVEL.get()
        return x + self.doubled + self.offset() + len(os.environ.get("USER_GAIN", ""))


def patch(target, name, value):
    return lambda model, mp: mp.setattr(target(model), name, value, raising=False)


THIS = sys.modules[__name__]
CHANGES = {
    "train": lambda m, _: m.train(),
    "submodule replaced": lambda m, _: m.layers.__setitem__(1, nn.ReLU()),
    "submodule added": lambda m, _: m.layers.append(nn.Sigmoid()),
    "bias removed": patch(lambda m: m.layers[0], "bias", None),
    "hook": lambda m, _: m.layers[0].register_forward_pre_hook(lambda _m, args: args[0] * 3),
    "forward replaced": patch(lambda m: m.layers[1], "forward", torch.sin),
    "parametrized": lambda m, _: nn.utils.parametrize.register_parametrization(
        m.layers[0], "weight", nn.Tanh()
    ),
    "class attribute": patch(lambda _: Scaled, "factor", 5),
    "class attribute shadowed": patch(lambda m: m, "factor", 5),
    "method patched": patch(lambda _: Scaled, "offset", lambda self: 9),
    "library method patched": patch(lambda _: nn.Tanh, "forward", lambda self, x: x),
    "default changed": patch(lambda _: Scaled.offset, "__defaults__", (4,)),
    "global": patch(lambda _: THIS, "GAIN", 7),
    "global's item": lambda _, mp: mp.setitem(TABLE, "gain", 3),
    "another module's global": patch(lambda _: settings, "gain", 3),
    "slot": patch(lambda m: m.config, "gain", 3),
    "config replaced": patch(lambda m: m, "config", Config(4)),
    "list item": lambda m, _: m.sizes.__setitem__(0, 9),
    "list grown": lambda m, _: m.sizes.append(9),
    "set": lambda m, _: m.tags.add("b"),
    "array": lambda m, _: m.array.fill(4),
    "partial": lambda m, _: m.act.keywords.update(other=5),
    "new attribute": patch(lambda m: m, "optional", 3),
    "behind a property": patch(lambda m: m, "left", 3),
    "environment": lambda _, mp: mp.setenv("USER_GAIN", "high"),
    "thread-local": patch(lambda m: m.local, "n", 3),
    "context variable": lambda *_: LEVEL.set(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_of_state_is_a_variant(change, monkeypatch):
    def check():
        settings.gain = 2
        model, x = Scaled(), randn(2)
        compiled = inferenceModel(model)
        before = [assert_matches_eager(compiled, model, x) for _ in range(2)]
        CHANGES[change](model, monkeypatch)
        assert not torch.equal(assert_matches_eager(compiled, model, x), before[0])
        assert compiled.cache_info().traces == 2

    contextvars.copy_context().run(check)


def held(value, read, change):
    return lambda: (value(), read, change)


def cached_settings():
    settings = functools.lru_cache(lambda: {"gain": 2})
    settings()
    return settings


def noted_weight():
    weight = nn.Parameter(randn(1))
    weight.gain = 2
    return weight


HOLDERS = {
    "lru_cache": held(cached_settings, lambda h: h()["gain"], lambda h: h().update(gain=3)),
    "event": held(threading.Event, lambda h: h.is_set(), lambda h: h.set()),
    "dict view": held(
        lambda: {"a": [2]}.values(), lambda h: sum(*h), lambda h: next(iter(h)).append(1)
    ),
    "weak dict": held(
        lambda: weakref.WeakKeyDictionary({Config: 2}),
        lambda h: h[Config],
        lambda h: h.update({Config: 3}),
    ),
    "tensor's attribute": held(noted_weight, lambda h: h.gain, lambda h: setattr(h, "gain", 3)),
    "key's attribute": held(
        lambda: {Fn(None, gain=2): 0},
        lambda h: next(iter(h)).gain,
        lambda h: setattr(next(iter(h)), "gain", 3),
    ),
    "function's attribute": held(
        lambda: lambda: 0, lambda h: getattr(h, "gain", 2), lambda h: setattr(h, "gain", 3)
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_state_inside_other_holders(name):
    holder, read, change = HOLDERS[name]()
    compiled = inferenceModel(lambda x: x + read(holder))
    before = [compiled(torch.tensor(0)) for _ in range(2)]
    change(holder)
    assert before[0] != compiled(torch.tensor(0)) == read(holder)
    assert compiled.cache_info().traces == 2


def test_module_as_an_argument_is_a_part_of_the_model():
    rnn = nn.LSTM(2, 2)
    compiled = inferenceModel(lambda x, rnn=rnn: rnn(x)[0])
    for _ in range(2):
        assert_same(compiled(x := randn(3, 2), rnn), rnn(x)[0].detach())
        rnn.reset_parameters()
    assert compiled.cache_info().traces == 1


def test_namespaces_compared_whole():
    a, b = types.SimpleNamespace(unspelled=1), types.SimpleNamespace(unspelled=1)
    compiled = inferenceModel(lambda x: x + (a == b))
    assert compiled(torch.tensor(0)) == 1
    a.unspelled = 2
    assert compiled(torch.tensor(0)) == 0


def test_model_that_leaves_grad_mode_changed_is_refused():
    def model(x):
        torch.set_grad_enabled(False)
        return x + 1

    compiled = inferenceModel(model)
    with torch.no_grad():
        assert compiled(torch.tensor(0)) == 1
    with pytest.raises(TraceError, match="leaves grad mode changed"):
        compiled(torch.tensor(0))
    assert torch.is_grad_enabled()


def test_equal_object_is_another_key():
    first, second = Fn(None, gain=1), Fn(None, gain=1)
    model = Fn(lambda m, x: x * m.table[m.chosen], table={first: 2, second: 3}, chosen=first)
    compiled = inferenceModel(model)
    compiled(randn(1))
    model.chosen = second
    assert_matches_eager(compiled, model, randn(1))


def test_cache_filled_by_the_first_call_is_not_filled_again():
    projection = functools.lru_cache(lambda size: randn(size))
    compiled = inferenceModel(lambda x: x * projection(len(x)))
    assert_same([compiled(torch.ones(2)) for _ in range(2)], [projection(2)] * 2)
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("by_item", [False, True])
def test_another_threads_change_during_a_trace_stays_its_own(by_item):
    inside, release = threading.Event(), threading.Event()

    def body(m, x):
        result = x * m.gain * m.table["gain"]
        inside.set()
        release.wait(30)
        return result

    model = Fn(body, gain=1, table={"gain": 1})
    compiled = inferenceModel(model)
    change = (
        (lambda n: model.table.update(gain=n))
        if by_item
        else functools.partial(setattr, model, "gain")
    )
    (thread := threading.Thread(target=compiled.compile, args=[randn(1)])).start()
    inside.wait(30)
    change(2)
    release.set()
    thread.join()
    assert compiled(torch.ones(1)) == 2
    change(1)
    assert [compiled(torch.ones(1)), compiled(torch.ones(1))] == [1, 1]


def test_hook_added_around_each_call_and_lists_by_name():
    model, seen = nn.Linear(2, 2), {"out": []}
    compiled = inferenceModel(lambda x: model.to(x.device)(x))

    def hook(_module, _args, out):
        seen["out"].append(out)

    for _ in range(20):
        with model.register_forward_hook(hook):
            assert_same(compiled(randn(2)), seen["out"][-1])
    assert (len(seen["out"]), compiled.cache_info().traces) == (20, 1)


def test_part_that_torch_compiled():
    model = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager"))
    compiled = inferenceModel(model)
    for _ in range(2):
        assert_matches_eager(compiled, model, randn(2))


def test_global_hook_is_seen():
    model = nn.Linear(2, 2)
    compiled = inferenceModel(model)
    compiled(randn(2))
    with nn.modules.module.register_module_forward_hook(lambda _m, _i, out: out * 5):
        assert_matches_eager(compiled, model, randn(2))
    assert_matches_eager(compiled, model, randn(2))
    assert compiled.cache_info().traces == 2


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * getattr(m, f"slot_{len(x)}"),
        lambda m, x: x * getattr(m.inner, "slot_" + str(len(x))),
        lambda m, x: x * vars(m)["slot_%d" % len(x)],  # noqa: UP031
        lambda m, x: x * m.__dict__[f"slot_{len(x)}"],
    ],
)
def test_attribute_whose_name_is_computed(body):
    model = Fn(body, inner=types.SimpleNamespace())
    compiled = inferenceModel(model)
    for value in (2, 3):
        model.slot_1 = model.inner.slot_1 = value
        assert_matches_eager(compiled, model, randn(1))


def test_closure_value_and_function_given_as_an_argument():
    gain, weight = 2, randn(2)

    def scale(x):
        return x * gain + weight

    compiled = inferenceModel(lambda f, x: f(x))
    assert_matches_eager(compiled, lambda f, x: f(x), scale, randn(2))
    weight = randn(2)
    assert_matches_eager(compiled, lambda f, x: f(x), scale, randn(2))
    assert compiled.cache_info().traces == 1
    gain = 3
    assert_matches_eager(compiled, lambda f, x: f(x), scale, randn(2))


def test_what_the_model_does_not_read_needs_no_trace(monkeypatch):
    model = Fn(
        lambda m, x: x * GAIN * getattr(m, "gain", 1) + m.config.gain, gain=2.5, config=Config()
    )
    compiled = inferenceModel(model)
    for number in range(20):
        model.requests, model.gain, model.config = number, float("2.5"), Config()
        monkeypatch.setattr(THIS, "unrelated", number)
        assert_matches_eager(compiled, model, randn(2))
    assert compiled.cache_info().traces == 1


def test_what_the_garbage_collector_runs_is_not_the_models_state():
    def count(phase, info):
        global unrelated
        unrelated += 1

    compiled = inferenceModel(lambda x: (gc.collect(0), x + 1)[1])
    gc.callbacks.append(count)
    try:
        compiled(randn(1)), compiled(randn(1))
    finally:
        gc.callbacks.remove(count)
    assert compiled.cache_info().traces == 1


def test_a_collection_at_any_moment_hides_no_state(monkeypatch):
    monkeypatch.setattr("structio.trace.python.collector._RARE_THRESHOLD", 0)
    model, thresholds = Fn(lambda m, x: x * m.gain, gain=0), gc.get_threshold()
    try:
        for threshold in range(1, 40):
            compiled = inferenceModel(model)
            gc.set_threshold(threshold, 10**6, 10**6)
            compiled(randn(1))
            model.gain += 1
            assert_matches_eager(compiled, model, randn(1))
    finally:
        gc.set_threshold(*thresholds)


def optimizer_step(model):
    model(randn(2, 3, 8, 8)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def convolution():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict(convolution().state_dict()),
        lambda m: m.load_state_dict(convolution().state_dict(), assign=True),
        lambda m: setattr(m[0], "weight", nn.Parameter(randn(8, 3, 3, 3))),
        lambda m: setattr(m[0].weight, "data", randn(8, 3, 3, 3)),
        lambda m: m[1].running_mean.data.add_(1),
        lambda m: m.__setitem__(0, nn.Conv2d(3, 8, 3).eval()),
        lambda m: m.requires_grad_(False),
        optimizer_step,
    ],
)
def test_changed_weights_need_no_trace(change, wrap):
    model = convolution()
    compiled = wrap(model)
    for _ in range(2):
        assert_matches_eager(compiled, model, randn(2, 3, 8, 8))
    change(model)
    for _ in range(2):
        assert_matches_eager(compiled, model, randn(2, 3, 8, 8))
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_write_through_a_view_that_was_exported_earlier(frozen, wrap):
    model = nn.Linear(512, 512).requires_grad_(not frozen)
    compiled, view = (
        wrap(model),
        torch.from_dlpack(model.weight if frozen else model.weight.detach()),
    )
    for _ in range(3):
        assert_matches_eager(compiled, model, randn(64, 512))
        view *= 2


def test_weights_of_another_dtype_or_no_longer_tied_are_a_variant(wrap):
    model = Fn(lambda m, ids: m.a(ids) * m.b(ids), a=nn.Embedding(3, 2), b=nn.Embedding(3, 2))
    model.b.weight = model.a.weight
    compiled, ids = wrap(model), torch.tensor([0, 2])
    assert_matches_eager(compiled, model, ids)
    model.b.weight = nn.Parameter(randn(3, 2))
    assert_matches_eager(compiled, model, ids)
    model.double()
    assert_matches_eager(compiled, model, ids)


def test_counter_works_until_it_is_named():
    def body(m, x):
        m.inner.step += 1
        return x * m.inner.step

    model = Fn(body, inner=Fn(None, step=0))
    compiled = inferenceModel(model)
    assert [int(compiled(torch.tensor(1))) for _ in range(16)] == list(range(1, 17))
    with pytest.raises(TraceError, match=r"(?s)model\.inner\.step changed.*in a tensor"):
        compiled(torch.tensor(1))
    assert model.inner.step == 16


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x: x * next(m.counter), "iterator model.counter"),
        (lambda m, x: m.array.fill(1), "writes to the array model.array"),
        (lambda m, x: m.lazy(x), "lazy module"),
    ],
)
def test_state_that_cannot_be_followed_is_refused(body, message):
    model = Fn(body, counter=itertools.count(), array=np.zeros(2), lazy=nn.LazyLinear(2))
    with pytest.raises(TraceError, match=message):
        inferenceModel(model)(randn(2))
    assert not model.array.any()


def test_sentinel_arguments_keep_their_identity():
    class Marker:
        pass

    unset = Marker()
    compiled = inferenceModel(lambda x, flag=unset: x + (flag is unset))
    assert [compiled(torch.tensor(0), *rest) for rest in ((), (Marker(),), ())] == [1, 0, 1]


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        torch.inference_mode,
        torch.enable_grad,
    ],
)
def test_threads_modes_are_variants(mode, wrap):
    def body(m, x):
        with torch.autocast("cpu", enabled=False):
            exact = m.layer(x)
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return exact.detach(), torch.einsum("ab,cb->ac", m.layer(x), x).detach(), flags

    model, x = Fn(body, layer=nn.Linear(4, 4)), randn(2, 4)
    compiled = wrap(model)
    for context in (torch.no_grad, mode) * 2:
        with torch.no_grad(), context():
            expected = model(x)
            assert_same(compiled(x), expected, 0.02)
    assert compiled.cache_info().traces == 2


def test_default_dtype_is_a_variant():
    compiled = inferenceModel(lambda x: (x / 2, torch.ones(1)))
    compiled(torch.tensor(1))
    torch.set_default_dtype(torch.float64)
    try:
        assert [t.dtype for t in compiled(torch.tensor(1))] == [torch.float64] * 2
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_submodule():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0))))
    compiled = inferenceModel(model)
    assert_matches_eager(compiled, model, randn(2))
    assert_matches_eager(compiled, model.eval(), randn(2))


@pytest.mark.parametrize("make", [lambda: Fn(None), lambda: types.SimpleNamespace(), Scaled])
def test_replaced_namespace_is_followed(make):
    class Slotted(Config):
        pass

    holder, slotted = make(), Slotted()
    holder.gain = slotted.extra = 2
    compiled = inferenceModel(lambda x: x * holder.gain * slotted.extra)
    assert [compiled(torch.tensor(1)) for _ in range(2)] == [4, 4]
    slotted.__dict__ = {"extra": 5}
    assert compiled(torch.tensor(1)) == 10
    if not isinstance(holder, types.SimpleNamespace):
        holder.__dict__ = {**vars(holder), "gain": 3}
        assert compiled(torch.tensor(1)) == 15


def test_model_that_replaces_its_own_namespace():
    def body(m, x):
        m.__dict__ = {**vars(m), "last": x + 1}
        return x

    model = Fn(body, last=torch.tensor(0))
    compiled = inferenceModel(model)
    for value in (1, 2, 3):
        compiled(torch.tensor(value))
        assert model.last == value + 1


def test_empty_dict_filled_by_update():
    def body(m, x):
        m.seen.update({"last": x + 1})
        return x * m.settings.get("gain", 1)

    model = Fn(body, seen={}, settings={})
    compiled = inferenceModel(model)
    for gain in (1, 2, 3):
        model.seen.clear()
        assert (compiled(torch.tensor(gain)), model.seen) == (gain * gain, {"last": gain + 1})
        model.settings.clear()
        model.settings.update({"gain": gain + 1})


@pytest.mark.parametrize("count", [2, 30])
def test_item_moved_between_lists(count):
    lists = [[1, 1] for _ in range(count)]
    compiled = inferenceModel(lambda x: x + len(lists[0]))
    assert [compiled(torch.tensor(0)) for _ in range(2)] == [2, 2]
    lists[1].append(lists[0].pop())
    assert compiled(torch.tensor(0)) == 1


class Copying:
    """Looking its slot up gives a new object each time."""

    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 2.5

    def __getattribute__(self, name):
        return object.__getattribute__(self, name) + 0 if name == "gain" else None


def filled_cache(size):
    cache = functools.lru_cache(size)(lambda n: n + 1000)
    cache(1), cache(2)
    return cache


STEADY = {
    **{name: lambda make=make: make()[:2] for name, make in HOLDERS.items()},
    "layers": lambda: (Scaled(), lambda h: h(torch.ones(2)).sum()),
    "cache with entries": lambda: (filled_cache(128), lambda h: h(1)),
    "unbounded cache": lambda: (filled_cache(None), lambda h: h(1)),
    "values made anew": lambda: (Copying(), lambda h: h.gain),
    "proxy of a mapping": lambda: (types.MappingProxyType({"a": 1}), lambda h: h["a"]),
    "ordered dict": lambda: (collections.OrderedDict(a=1, b=2), lambda h: next(iter(h.values()))),
    "deque": lambda: (collections.deque([1, 2]), lambda h: h[0]),
    "many sets and lists": lambda: ([[{n, -1}] for n in range(20)], len),
}


@pytest.mark.parametrize("name", STEADY)
def test_steady_calls_never_compare_slowly(name, monkeypatch):
    settings.gain = 2
    holder, read = STEADY[name]()
    compiled = inferenceModel(lambda x: x + read(holder))
    for _ in range(2):
        compiled(torch.tensor(0))
    monkeypatch.setattr(State, "rematch", lambda self: pytest.fail("compared slowly"))
    for _ in range(3):
        assert_same(compiled(torch.tensor(0)), (torch.tensor(0) + read(holder)).detach())


def test_steady_calls_of_a_real_model_never_compare_slowly(monkeypatch):
    pytest.importorskip("transformers").logging.get_logger().warning_once("Its cache has an entry.")
    model, [(_, inputs), *_] = MODELS["minilm"]()
    compiled = inferenceModel(model)
    for _ in range(2):
        compiled(**inputs)
    monkeypatch.setattr(State, "rematch", lambda self: pytest.fail("compared slowly"))
    for _ in range(2):
        assert_matches_eager(compiled, model, **inputs)


def test_reordered_ordered_dict_is_a_variant():
    table = collections.OrderedDict(a=1, b=2)
    compiled = inferenceModel(lambda x: x + next(iter(table.values())))
    assert [compiled(torch.tensor(0)) for _ in range(2)] == [1, 1]
    table.move_to_end("a")
    assert compiled(torch.tensor(0)) == 2


def test_state_that_each_call_replaces_is_followed_beside_other_changes():
    def body(m, x):
        m.state = (m.layer(m.state[0]) + x, [m.state[1][0] * m.scale])
        return m.state

    def build():
        torch.manual_seed(0)
        start = torch.ones(2), [torch.ones(1)]
        return Fn(body, layer=torch.nn.Linear(2, 2), scale=2, state=start)

    changes = {
        2: lambda m: setattr(m, "scale", 3),
        4: lambda m: setattr(m.layer, "bias", torch.nn.Parameter(torch.ones(2))),
        6: lambda m: m.state[1].insert(0, torch.zeros(1)),
        8: lambda m: m.state[0].unsqueeze_(0),
        10: lambda m: setattr(m.layer, "bias", None),
    }
    model, eager = build(), build()
    compiled = inferenceModel(model)
    for step in range(12):
        for each in (model, eager) if step in changes else ():
            changes[step](each)
        with torch.no_grad():
            assert_same(compiled(torch.ones(2)), eager(torch.ones(2)))
    assert compiled.cache_info().traces == 5


def test_global_whose_name_is_computed(monkeypatch):
    def model(x):
        return x * globals()[f"late_{len(x)}"]

    compiled = inferenceModel(model)
    for gain in (2, 3):
        monkeypatch.setattr(THIS, "late_1", gain, raising=False)
        assert_matches_eager(compiled, model, randn(1))


def test_parts_that_become_one_are_a_variant():
    model = Fn(lambda m, x: x + (m.a is m.b) + m.a.gain + m.b.gain, a=Config(), b=Config())
    compiled = inferenceModel(model)
    assert_matches_eager(compiled, model, randn(1))
    model.b = model.a
    assert_matches_eager(compiled, model, randn(1))


def test_context_variable_and_thread_local_are_set_by_each_call():
    def model(x):
        LEVEL.set(5)
        local.last = x + 1
        return x

    def check():
        for value in (1, 2):
            LEVEL.set(2)
            compiled(torch.tensor(value))
            assert (LEVEL.get(), local.last) == (5, value + 1)

    local, compiled = threading.local(), inferenceModel(model)
    contextvars.copy_context().run(check)


def test_no_object_of_the_model_gains_a_key():
    model = Fn(lambda m, x: m.layer(x) * m.inner.gain, layer=nn.Linear(2, 2))
    model.inner = types.SimpleNamespace(gain=2)
    parts = model, model.layer, model.layer.weight, model.inner
    before = [list(vars(part)) for part in parts]
    compiled = inferenceModel(model)
    for model.inner.gain in (2, 2, 3):
        assert_matches_eager(compiled, model, randn(2))
    assert [list(vars(part)) for part in parts] == before
