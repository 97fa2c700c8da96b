"""Seeded random programs, which are valid whatever the sizes of their inputs.

    program = random_program(seed)
    inputs = program.inputs((3, 0, 7))
    assert_agrees(program, compiled, inputs)    # where `compiled` wraps `program.function`

A program is built line by line from the templates below. A line is kept only if it runs, and gives
tame values, at every one of many sizes, so the templates need no shape rules.

Rounding must not look like a fault. Inputs lie on a coarse grid, on which sums and products are
exact, and only exact values reach the operations that jump, such as comparisons and `floor`.
"""

import dataclasses
import itertools
import linecache
import random
import re
from collections.abc import Callable

import torch
from torch.nn import functional

#: Shapes of inputs. The letters stand for the three sizes that a program is called with.
SHAPES = "a,b a,b,4 b,4 a,4,b a,4,b,c a,16,b,c".split() * 2 + "b,c a b 4 4,4 a,1 ,".split()
DTYPES = [torch.float32] * 9 + [torch.float64, torch.int64, torch.int64, torch.int32, torch.bool]
PROBES = [(5, 7, 3), (2, 13, 9), (11, 2, 6), (3, 3, 2), (4, 4, 4), (6, 21, 12)]
PROBES += itertools.product((0, 1, 3), (0, 1, 6), (0, 1, 5))

# In a template, $x, $y and $z are tensors, $d and $e dimensions, $n and $m small integers, $k a
# positive one, $c a float, $s and $t sizes, $b a bool, and $w(...) a weight of that shape.

#: These round nothing while their operands lie on the grid.
EXACT = """
$x + $y; $x - $y; $x * $y; $x + $c; $x * $c; $c - $x; $x * $n; $x / 4; -$x; $x.abs(); $x * 1 + 0
$x.add($y, alpha=$n); $x.relu(); $x.relu().clamp($n, $k); $x.clamp($c, $k).relu(); F.relu6($x)
$x.clamp(min=$n); $x.maximum($y); $x.minimum($y); F.leaky_relu($x, 0.25); $x + $w(4); $x * $w(1)
$x * $w(4, 1, 1); $x + $w(1, 1, 1); $x.square(); $x.double(); $x.float(); $x.clone()
$x.transpose($d, $e); $x.mT; $x.movedim($d, $e).contiguous(); $x.unsqueeze($d); $x.flatten()
$x.flatten(1); $x.flatten(0, 1); $x.reshape(-1, 1); $x.unflatten(-1, (2, 2)); $x.flip($d)
$x.roll($n, $d); $x[..., $n:]; $x[..., :$n]; $x[$n:$m]; $x[:, :$k]; $x[:, 1::$k]; $x[..., $n]
$x[None, ..., ::2]; $x.select($d, $n); $x.narrow($d, 1, 2); $x.chunk(2, $d)[-1]; $x.tril($n)
$x.split([1, 3], $d)[1]; $x.unbind($d)[$n]; $x.triu($n); $x.diagonal($n, $d, $e)
$x.repeat_interleave(2, $d); $x.repeat(2, *[1] * $x.dim()); $x[None].expand($k, *$x.shape)
$x.expand_as($y); torch.cat([$x, $y], $d); torch.cat([$x, $x, $y], $d); torch.stack([$x, $y], $d)
F.pad($x, ($k, 1)); F.pad($x, (0, 1, $k, 0), value=$c); $x.sum($d); $x.sum($d, keepdim=$b)
$x.sum(); $x.sum(($d, $e)); $x.cumsum($d); $x.amax($d); F.pad($x, (1, 0)).amin(-1, $b)
$x @ $y; $x @ $y.mT; $x.mT @ $y; $x.mT @ $x; $x.T @ $y; $y @ $x.T; $x @ $w(4, 4); $x @ $w(4)
$x.mT @ $x.sum(-1); $x.sum(-2) @ $x.mT; ($x * $c) @ $x.mT / 2; $x @ $w(4, 3) + $w(3)
F.linear($x, $w(4, 4), $w(4)); F.linear($x, $w(6, 4)).relu(); torch.addmm($y, $x, $w(4, 4), beta=$n)
torch.einsum('...i,...i->...', $x, $y); torch.outer($x.flatten()[:5], $y.flatten()[:3])
F.conv1d(F.pad($x, (2, 1)), $w(4, 4, 3), $w(4), $k); F.conv2d($x, $w(4, 4, 1, 1), $w(4))
F.conv2d(F.pad($x, (1, 2, 2, 1)), $w(16, 4, 3, 3), $w(16), $k).clamp(0, 6)
F.conv2d(F.pad($x, (1, 1, 1, 1)), $w(16, 1, 2, 2), None, 1, 1, $k, 16) * $w(16, 1, 1)
F.conv2d(F.pad($x, (0, 1, 0, 1)), $w(4, 16, 1, 1), stride=$k) + $w(4, 1, 1)
F.conv_transpose1d(F.pad($x, (1, 1)), $w(4, 2, 3), $w(2), $k, 1)
F.max_pool2d(F.pad($x, (1, 1, 1, 1)), 2, $k, ceil_mode=$b)
F.max_pool2d(F.pad($x, (1, 0, 1, 0)), 3, 2, 1); F.max_pool1d(F.pad($x, (2, 1)), 3, $k)
F.interpolate(F.pad($x, (1, 0, 0, 1)), scale_factor=$k * 1.0)
F.interpolate(F.pad($x, (1, 0, 0, 1)), scale_factor=(1.2, 2.1), mode='nearest')
F.interpolate(F.pad($x, (1, 0, 0, 1)), ($s + 1, 5), mode='nearest-exact')
F.pad(F.pad($x, (2, 1)), (2, 1), 'reflect'); F.pad(F.pad($x, (1, 0)), (1, 2), 'replicate')
F.pad($x, (2, 1)).unfold(-1, 3, $k); torch.zeros_like($x); torch.full_like($x, $n) + $y
written($x, (..., slice($n, None)), $c); written($x, (slice(None, None, 2),), $x[::2] * 2)
written($x, (..., 0), $x[..., -1]); $x.clone().mul_(2).add_($y); $x.index_select($d, steps($x, $d))
$x[steps($x, 0)]; $x.index_add($d, steps($x, $d) // 2, $x); $x[..., steps($x, -1) - $x.shape[-1]]
$x * $s; $x + ($s - $t); $x + torch.arange($x.shape[-1]); $x.new_ones($s, 2); $x[:$s]; $x[..., $s:]
$x[..., -$s:]; $x[: $x.shape[0] // 2]; $x.reshape($x.numel()); $x.reshape($x.shape[::-1])
$x.view(*$x.shape, 1).expand(*$x.shape, $s % 3); torch.arange($n, $s + 3, $k); $x.roll($s, $d)
torch.ones($s, $t).tril(); torch.full(($s,), $t); F.pad($x, (0, -$x.shape[-1] % 4))
$x * 2 if $s > $k else $x - 1; $x + $y if $x.shape == $y.shape else $x; $x.squeeze().flatten()
$x.amax($d) if $x.numel() else $x.sum($d); $x.flip(0) if $s % 2 else $x; $x * min($s, $t)
"""
#: These jump, so their operands have to be exact.
JUMPING = """
$x > $y; $x <= $c; $x == $y; $x != $n; ~($x > 0) & ($y < 1); $x.bool(); $x.long(); $x.int()
$x.floor(); $x.round(); $x.sign(); $x // $k; $x % $k; $x // -$k; $x.fmod($k); $x // ($y.abs() + 1)
$x % ($y.abs() + 1); $x.div(-1 - $y.abs(), rounding_mode='trunc'); $x.long() ^ $y.long()
torch.div(1, $x.long().abs() + 1, rounding_mode='trunc') * $y.long(); $x.long().to(torch.uint8)
torch.where($x > 0, $y, $z); torch.where(~($x > $y), $c, $x); $x.masked_fill($y < 0, $n)
($x > 0).any($d); ($x > -2).all(); F.pad($x, (0, 1)).argmax(-1); F.pad($x, (0, 1)).min(-1)[1]
$x.sort(dim=$d, stable=True, descending=$b)[1]; $x.sort($d)[0]; written($x, $x > 0, $n)
F.embedding($x.long() % 5, $w(5, 4)); F.one_hot($x.long() % 3, 3); $x[$x > 0]; $x.nonzero()
$x.gather($d, $x.long() % max($x.shape[$d], 1)); $x + 1 if $y.sum() > 0 else $x * 2
$x.scatter_add($d, $x.long() % max($x.shape[$d], 1), $x); $x * ($y > 0).sum().item()
"""
#: These round, and magnify no error by much.
SMOOTH = """
$x.tanh(); $x.sigmoid(); $x.sin(); F.gelu($x); F.gelu($x, approximate='tanh'); F.silu($x)
$x * ($x * 1.702).sigmoid(); F.softplus($x); F.hardswish($x); F.elu($x); (-$x.abs()).exp(); $x / 3
($x.abs() + 1).log(); ($x * $x + 1).rsqrt(); 1 / ($x.abs() + 1) * $y; $x / ($y.abs() + 1)
$x.softmax($d); $x.log_softmax($d); F.pad($x, (1, 0)).mean(-1, $b); $x.mean($d); $x.norm(dim=$d)
F.pad($x, (1, 1)).var(-1); F.pad($x, (1, 0)).logsumexp(-1); $x / ($s + 1) ** 0.5; $x.lerp($y, 0.3)
F.layer_norm($x, [4], $w(4), $w(4), 0.1); F.layer_norm($x + $y, [4], $w(4), $w(4), 0.1)
F.layer_norm($x, $x.shape[-2:], eps=0.1); F.rms_norm($x, [4], $w(4), 0.1)
F.group_norm(F.pad($x, (1, 1)), 2, $w(4), $w(4), 0.1); F.normalize($x, dim=$d, eps=0.5)
F.batch_norm($x, $w(4), $w(4).abs(), $w(4), $w(4), eps=0.5)
$x / (($x.abs() ** $k).mean($d, True) + 0.5).sqrt() * $w(4)
($x - $x.mean($d, True)) / ((($x - $x.mean($d, True)) ** 2).mean($e, True) + 0.5).sqrt() * $w(4)
F.avg_pool2d(F.pad($x, (1, 1, 1, 1)), 2, $k, 1, $b, False); F.avg_pool1d(F.pad($x, (2, 1)), 3, $k)
F.adaptive_avg_pool2d(F.pad($x, (1, 0, 1, 0)), $k); F.pad($x, (1, 0, 1, 0)).mean((2, 3))
F.interpolate(F.pad($x, (1, 0, 0, 1)), scale_factor=$k + 0.5, mode='bilinear', align_corners=$b)
F.interpolate(F.pad($x, (1, 0, 0, 1)), (3, $s + 1), mode='bilinear', align_corners=$b)
F.scaled_dot_product_attention($x.tanh(), $y.tanh(), $y, is_causal=$b, scale=0.5)
F.scaled_dot_product_attention($x.tanh(), $x.tanh(), $x, steps($x, -2) % 3 > 0, scale=0.5)
"""
TEMPLATES = [
    (kind, template.strip())
    for kind in (EXACT, JUMPING, SMOOTH)
    for template in re.split("[;\n]", kind.strip())
    # Few operands suit a layer, so layers are drawn more often.
    for _ in range(4 if re.search("conv|pool|interp|_norm|linear|@", template) else 1)
]
#: Runtimes may refuse these in other dtypes.
_FLOAT32_ONLY = re.compile("conv|pool|gelu|linear'")
_SLOT = re.compile(r"\$(w\([\d, ]*\)|[a-z])")


def written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def steps(x, dim):
    """Return the positions along a dimension, from the last to the first."""
    return torch.arange(x.shape[dim]).flip(0)


def _tensor(shape, dtype, generator):
    whole = torch.randint(-8, 9, shape, generator=generator)
    return (whole / 4 if dtype.is_floating_point else whole.relu() - whole % 3).to(dtype)


def _inputs(forms, sizes, seed):
    generator, named = torch.Generator().manual_seed(seed), dict(zip("abc", sizes, strict=True))
    return tuple(
        _tensor([int(named.get(n, n)) for n in shape.split(",") if n], dtype, generator)
        for shape, dtype in forms
    )


@dataclasses.dataclass(frozen=True)
class RandomProgram:
    seed: int
    source: str
    #: Takes `inputs(...)`, and returns a tuple of tensors, the last item of which may be a size.
    function: Callable
    #: Each input's entry in `SHAPES`, and its dtype.
    forms: tuple[tuple[str, torch.dtype], ...]

    def inputs(self, sizes=(3, 5, 2), seed=0):
        """Return arguments in which the sizes `a`, `b` and `c` are these."""
        return _inputs(self.forms, sizes, seed)

    def __str__(self):
        return f"random_program({self.seed}), for {self.forms}:\n{self.source}"


class _Builder:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.forms = tuple(
            (self.random.choice(SHAPES), self.random.choice(DTYPES))
            for _ in range(self.random.randint(1, 3))
        )
        self.names = [f"x{i}" for i in range(len(self.forms))]
        self.exact, self.lines = set(self.names), []
        self.globals = {"torch": torch, "F": functional, "written": written, "steps": steps}
        self.globals["__name__"] = "random_program"
        #: The values so far, at each of `PROBES`.
        self.scopes = [
            dict(zip(self.names, _inputs(self.forms, sizes, i), strict=True))
            for i, sizes in enumerate(PROBES)
        ]

    def fill(self, template, pool):
        """Return a line, and the tensors that it reads."""
        choose, chosen = self.random.choice, {}
        # Chains, on which runtimes' fusions work, come from favouring the latest value.
        chosen["x"] = pool[-1] if self.random.random() < 0.6 else choose(pool)
        first = self.scopes[0][chosen["x"]]

        def slot(match):
            letter = match[1]
            if letter[0] == "w":
                name = f"w{len(self.globals)}"
                shape = [int(n) for n in re.findall(r"\d+", letter)]
                self.globals[name] = _tensor(shape, first.dtype, self.generator)
                return name
            if letter not in chosen:
                chosen[letter] = str(self.pick(letter, pool, first.dim()))
            return chosen[letter]

        return _SLOT.sub(slot, template), {chosen[n] for n in "xyz" if n in chosen}

    def pick(self, letter, pool, rank):
        choose = self.random.choice
        if letter in "st":
            return f"{choose(self.names)}.shape[{choose((0, -1, 1))}]"
        return choose(
            {
                **dict.fromkeys("yz", pool),
                **dict.fromkeys("de", range(-rank, rank) or [0]),
                **dict.fromkeys("nm", range(-3, 4)),
                "k": (1, 2, 2, 3),
                "c": (-1.5, -1.0, 0.0, 0.5, 1.0, 2.0),
                "b": (True, False),
            }[letter]
        )

    def attempt(self, kind, template):
        """Add a line from `template`, if the operands that are drawn suit it at every size."""
        pool = [name for name in self.names if kind is not JUMPING or name in self.exact]
        line, operands = self.fill(template, pool)
        code, values = compile(line, "<line>", "eval"), []
        for scope in self.scopes:
            try:
                values.append(eval(code, self.globals, scope))
            except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
                return False
            last = values[-1]
            if (last.dtype, last.dim()) != (values[0].dtype, values[0].dim()):
                return False
            if last.numel() > 50_000 or last.dim() > 5:
                return False
            if last.dtype is not torch.float32 and _FLOAT32_ONLY.search(template):
                return False
        every = torch.cat([value.flatten() for value in values]).double()
        exact = kind is not SMOOTH and operands <= self.exact and not (every * 64).frac().any()
        if not values[0].numel() or not every.abs().max() <= (2000 if exact else 100):
            return False
        name = f"v{len(self.lines)}"
        for scope, value in zip(self.scopes, values, strict=True):
            scope[name] = value
        self.names.append(name)
        self.lines.append(f"{name} = {line}")
        if exact:
            self.exact.add(name)
        return True


def random_program(seed, length=8):
    """Return the program of this seed, which has `length` lines."""
    builder = _Builder(seed)
    with torch.no_grad():
        while len(builder.lines) < length:
            choice = builder.random.choice(TEMPLATES)
            # Several tries, or the templates that suit few operands would hardly appear.
            any(builder.attempt(*choice) for _ in range(6))
    count, body = len(builder.forms), "".join(f"    {line}\n" for line in builder.lines)
    results = [n for n in builder.names[count:] if len(re.findall(rf"\b{n}\b", body)) == 1]
    if builder.random.random() < 0.2:
        results.append(f"{builder.names[-1]}.numel()")
    parameters = ", ".join(builder.names[:count])
    source = f"def program({parameters}):\n{body}    return {', '.join(results)},\n"
    filename = f"random_program_{seed}_{length}.py"
    linecache.cache[filename] = (0, None, source.splitlines(keepends=True), filename)
    used = {k: v for k, v in builder.globals.items() if k in source or k == "__name__"}
    exec(compile(source, filename, "exec"), used)
    return RandomProgram(seed, source, used["program"], builder.forms)


def random_sizes(seed, count):
    """Return `count` triples of sizes, in which 0, 1 and equal sizes are common."""
    choose, sizes = random.Random(seed).choice, (0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 9, 14)
    return [tuple(choose(sizes) for _ in "abc") for _ in range(count)]


def assert_agrees(program, compiled, inputs):
    """Hold one call of `compiled` to eager's result. A failure shows the program."""
    with torch.no_grad():
        expected = program.function(*inputs)
    try:
        for got, wanted in zip(compiled(*inputs), expected, strict=True):
            assert type(got) is type(wanted), f"{got!r} is not a {type(wanted)}"
            rounds = isinstance(wanted, torch.Tensor) and wanted.is_floating_point()
            slack = 2e-4 * max(1, wanted.abs().max()) if rounds and wanted.numel() else 0
            torch.testing.assert_close(got, wanted, rtol=0, atol=float(slack), equal_nan=True)
    except Exception as error:
        shapes = [tuple(x.shape) for x in inputs]
        raise AssertionError(f"At {shapes}, {program}\n{type(error).__name__}: {error}") from error
