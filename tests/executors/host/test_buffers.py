"""Temporaries and written inputs are overwritten only when nothing can tell."""

import inspect
import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from structio.program import CheckFailed
from tests.program.passes.tracing import spied


def largest_allocation(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return max(event.self_cpu_memory_usage for event in profiler.events())


def test_a_chain_of_pointwise_steps_uses_one_temporary():
    compiled, spy = spied(lambda x: (x.sin() * 2).view(4, 2).relu().t().tanh().t())
    x = torch.randn(8)
    torch.testing.assert_close(compiled(x), (x.sin() * 2).view(4, 2).relu().tanh())
    text = inspect.getsource(spy.run)
    assert all(f"{name}__" in text for name in ("mul", "relu", "tanh"))
    assert "sin__" not in text
    assert "clone" not in text


def test_outputs_share_no_memory_and_are_ordinary_tensors():
    weight, x = torch.ones(4), torch.randn(4)
    compiled, spy = spied(lambda x: (x.clone(), x + 1, x + 1, weight * 2, weight.clone()))
    compiled(x)
    outputs = [*spy.run(x), *spy.run(x)]
    addresses = {t.untyped_storage().data_ptr() for t in (*outputs, x, weight)}
    assert len(addresses) == 12
    assert not any(output.is_inference() for output in outputs)


def increment(cache, at, new):
    cache[1, :, 5:7] += new


UPDATES = {
    "increment": increment,
    "index_copy": lambda cache, at, new: cache.index_copy_(2, at, new.expand(2, 4, 1, 16)),
    "index_put": lambda cache, at, new: cache.__setitem__((slice(None), slice(None), at), new),
    "slice": lambda cache, at, new: cache[:, :, 5:6].copy_(new),
    "select": lambda cache, at, new: cache[:, :, 5].copy_(new),
    "layer": lambda cache, at, new: cache[1].index_copy_(1, at, new.expand(4, 1, 16)),
    "nested": lambda cache, at, new: cache[1, :, 5:7].add_(new),
    "pages": lambda cache, at, new: cache.view(-1, 16).index_copy_(0, at, new[None]),
    "transposed": lambda cache, at, new: cache.transpose(0, 2).index_put_((at,), new),
    "scatter": lambda cache, at, new: cache.scatter_(
        2, at.expand(1, 1, 1, 16), new[None, None, None]
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_cache_is_updated_with_no_copy_of_it(name):
    def step(cache, at, new):
        if new.isfinite().all():
            UPDATES[name](cache, at, new * 2)
            UPDATES[name](cache, at + 1, new)
        return cache.sum(2)

    compiled, _ = spied(step)
    ours, theirs = torch.zeros(2, 4, 512, 16), torch.zeros(2, 4, 512, 16)
    for position in range(3):
        arguments = torch.tensor([position]), torch.randn(16)
        version = ours._version
        torch.testing.assert_close(compiled(ours, *arguments), step(theirs, *arguments))
        assert torch.equal(ours, theirs)
        assert ours._version > version
    assert largest_allocation(lambda: compiled(ours, *arguments)) < ours.nbytes / 16


def test_an_input_is_untouched_when_a_later_check_fails():
    def step(cache, x):
        cache[0] = x
        return x + 1 if x.sum() > 0 else x - 1

    compiled, spy = spied(step)
    compiled(torch.zeros(3, 2), torch.ones(2))
    arguments = [torch.zeros_like(x) if x.dim() == 2 else -x for x in spy.inputs]
    with pytest.raises(CheckFailed):
        spy.run(*arguments)
    assert not any(x.any() for x in arguments if x.dim() == 2)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.t() * b,
    lambda a, b: a.sin(),
    lambda a, b: a.clone(),
    lambda a, b: a.t(),
    lambda a, b: a[1].expand(4, 4) - b,
    lambda a, b: a[1].expand(4, 4).tanh(),
    lambda a, b: a.reshape(2, 8).relu().reshape(4, 4),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: (a[1:].copy_(b[:-1].clone()), a)[1],
    lambda a, b: (a[2, 1:3].tanh_(), a)[1],
    lambda a, b: (a[:, 0].add_(b[1].clone()), b)[1],
    lambda a, b: a.index_copy_(0, torch.tensor([3, 0]), b[:2].clone()),
    lambda a, b: a.index_copy(0, torch.tensor([1, 2, 3, 0]), b),
    lambda a, b: torch.slice_scatter(a, b[:2], 0, 1, 3),
    lambda a, b: torch.select_scatter(a, a[2].cos(), 0, 2),
    lambda a, b: torch.cat(a.split(2)[::-1]).neg_(),
    lambda a, b: a.topk(4).values.exp().clamp(max=2),
    lambda a, b: a + 1 if b.isfinite().all() else a,
]


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_with_views_and_writes_agree_with_eager(seed):
    def model(*inputs):
        values = list(inputs)
        for step, i, j in recipe:
            values.append(STEPS[step](values[i], values[j]))
        return [values[i] for i in returned]

    draw = random.Random(seed).randrange
    recipe = [(draw(len(STEPS)), draw(n // 2, n), draw(n)) for n in range(2, 12)]
    returned = [11, draw(12), draw(12)]
    torch.manual_seed(seed)
    compiled, _ = spied(model)
    for _ in range(2):
        ours = [torch.randn(4, 4), torch.randn(4, 4)]
        theirs = [x.clone() for x in ours]
        torch.testing.assert_close(compiled(*ours), model(*theirs))
        torch.testing.assert_close(ours, theirs)
