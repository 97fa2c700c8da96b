"""Random programs and random simultaneous calls: each answer is eager's on that call alone."""

import linecache
import math
import random

import pytest
import torch
from torch.nn import functional

from tests.random_programs import random_program
from tests.runtime.merging.together import merged_count, merging, noting_batches

pytestmark = pytest.mark.filterwarnings("ignore")

# In a step, x is [rows, tokens, 4], m its mask, n the lengths, and w a weight of 4 by 4.
HARMLESS = """
x @ w; x.tanh(); F.layer_norm(x, [4]); x + x.cumsum(1) / 8; x * m[..., None]; x.flip(-1)
x + table[: x.shape[1]]; x + table[m.cumsum(1)]; x - x[:, :1]; x.reshape(-1, 4).sin().view(x.shape)
x.transpose(0, 1).flatten(0, 1).cos().unflatten(0, (x.shape[1], -1)).transpose(0, 1)
F.scaled_dot_product_attention(x, x, x, m[:, None].bool())
F.scaled_dot_product_attention(x, x, x, None if m.all() else m[:, None].bool())
F.scaled_dot_product_attention(x, x, x, is_causal=True)
(x @ x.mT + (1 - m[:, None]) * -1e9).softmax(-1) @ x
(x @ x.mT).masked_fill(m[:, None] == 0, -math.inf).softmax(-1) @ x
x + (x * m[..., None]).sum(1, True) / m.sum(1)[:, None, None]
x * (torch.arange(x.shape[1]) < n[:, None])[..., None]
x + x[torch.arange(len(x)), n - 1][:, None]; x + w[0].expand(len(x), 1, 4)
F.conv1d(F.pad(x.mT, (2, 0)), kernel).mT; F.conv1d((x * m[..., None]).mT, kernel, padding=1).mT
x if m.all() else x * m[..., None]; torch.cat([x[..., 2:], x[..., :2]], -1)
torch.einsum('btd,de->bte', x, w); x + x.new_ones(x.shape[0], 1, 1)
"""
SEES_PADDING = """
x - x.mean(1, True); x.flip(1); x.roll(1, 1); x / x.shape[1]; x + x[:, -1:]; x.softmax(1)
x + torch.arange(x.shape[1]).flip(0)[:, None]; x + torch.linspace(0, 1, x.shape[1])[:, None]
F.conv1d(x.mT, kernel, padding=1).mT; (x @ x.mT).softmax(-1) @ x; x + x.amax(1, True)
x * 2 if x.shape[1] > 4 else x; x + x.shape[1] % 2; x + 1 if m.all() else x
x / x.norm(dim=-1)[..., None]
x + F.avg_pool1d(x.mT, 2, ceil_mode=True).mT.repeat_interleave(2, 1)[:, : x.shape[1]]
x + x[torch.arange(len(x)), n - 3][:, None]; x + x[:, x.shape[1] // 2, None]
(x @ x.mT + (1 - m[:, None]) * -3.0).softmax(-1) @ x; x.sort(1)[0]
x + (m == 0).sum(1)[:, None, None]; torch.cat([x[:, :3], x[:, 3:6].softmax(1)], 1)
F.pad(x.softmax(1), (0, 0, 2, 0))[:, : x.shape[1]]; (x @ x.mT).softmax(-1).tril(-2) @ x
x + torch.cat([x, x], 1)[torch.arange(len(x)), n][:, None]; x + table[: x.shape[1]][n - 2][:, None]
"""
SEES_ROWS = """
x - x.mean(0); x.flip(0); x.roll(1, 0); x * len(x); x + x[:1]; x.softmax(0); x.cumsum(0)
x / x.max()
x + torch.arange(len(x))[:, None, None]; x * 2 if len(x) > 1 else x; x * 2 if len(x) > 4 else x
x + 1 if x.sum() > 0 else x; x + x[n % len(x)]; x * n.max().item(); x + table[: len(x), None]
x.reshape(x.shape[1], -1, 4).cumsum(0).view(x.shape); x.squeeze().softmax(0).view(x.shape)
x + (x.sum(1) @ x.sum(1).T).sum(1)[:, None, None]; x + min(len(x), 3); x + len(x) // 2
x + x[torch.arange(len(x)) // 2]
F.batch_norm(x.mT.repeat(1, 1, 2), None, None, training=True).mT[:, : x.shape[1]]
"""
ENDS = """
x; x[:, 0]; x[:, -1]; x.flatten(0, 1); x.mT; x.transpose(0, 1).flatten(0, 1) + 1; x.shape[1]; len(x)
(x * m[..., None]).sum(1); x.masked_fill(m[..., None] == 0, -math.inf).amax(1); x.sum(1); x @ x.mT
torch.arange(x.shape[1]); w * 2; x.flatten(1) * 2; x.transpose(0, 1) * 2; bool(m.all())
"""


def choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def sequence_program(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kinds = draw.choices((HARMLESS, SEES_PADDING, SEES_ROWS), (16, 2, 1), k=draw.randint(1, 4))
    lines = [f"    x = {draw.choice(choices(kind))}\n" for kind in kinds]
    results = ", ".join(["x.sum(-1)", *draw.sample(choices(ENDS), draw.randint(0, 2))])
    source = f"def program(x, m, n):\n{''.join(lines)}    return {results},\n"
    shapes = {"w": (4, 4), "table": (70, 4), "kernel": (4, 4, 3)}
    scope = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
    scope |= {"torch": torch, "F": functional, "math": math, "__name__": "sequence_program"}
    filename = f"sequence_program_{seed}.py"
    linecache.cache[filename] = (0, None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), scope)
    return scope["program"], source


def sequence_call(draw):
    rows, tokens = draw.choice((1, 1, 1, 2, 3)), draw.choice((1, 2, 3, 3, 4, 5, 5, 6, 7, 9))
    x = torch.randn(rows, tokens, 4, generator=torch.Generator().manual_seed(draw.getrandbits(30)))
    n = torch.tensor([tokens if draw.random() < 0.7 else draw.randint(1, tokens) for _ in x])
    m = (torch.arange(tokens) < n[:, None]).long()
    if (trouble := draw.random()) < 0.05:
        x[0, 0, 0] = math.nan
    elif trouble < 0.1:
        n[0] = draw.choice((tokens + 1, 0))
    return x, m, n


def check_sequence_program(seed, **options):
    """Return how many calls were merged."""
    (program, source), draw = sequence_program(seed), random.Random(seed)
    compiled = merging(program, draw.choice((4, 16)), **options)
    try:
        rounds = ([sequence_call(draw) for _ in range(10)] for _ in range(3))
        return sum(merged_count(compiled, program, calls, 2e-3) for calls in rounds)
    except Exception as error:
        raise AssertionError(f"With seed {seed}:\n{source}{error!r}") from error


def check_random_program(seed, **options):
    program, draw = random_program(seed, 1 + seed % 3), random.Random(seed)
    compiled = merging(program.function, **options)
    sizes = [
        (draw.choice((1, 1, 2, 3)), draw.choice((3, 4, 4, 6)), draw.choice((2, 2, 5)))
        for _ in range(10)
    ]
    calls = [program.inputs(each, number) for number, each in enumerate(sizes)]
    try:
        return merged_count(compiled, program.function, calls, 2e-3)
    except Exception as error:
        raise AssertionError(f"{program}\n{error!r}") from error


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_programs_on_sequences_give_each_caller_its_own_answer(first):
    with noting_batches() as batches:
        merged = sum(map(check_sequence_program, range(first, first + 10)))
    assert merged > 100
    assert max(rows for rows, *_ in batches) > 6


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_programs_of_any_operations_give_each_caller_its_own_answer(first):
    assert sum(map(check_random_program, range(first, first + 40))) > 20
