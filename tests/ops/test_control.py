import pytest
import torch
from torch import nn

import structio
from structio import cond, for_loop, nop

YES, NO = torch.tensor(True), torch.tensor(False)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_for_loop_runs_count_times_on_copies(count):
    def model(a, b):
        return for_loop(count, lambda a, b: (b, a.add_(b)), [a, b])

    fibonacci = [0, 1, 1, 2, 3, 5, 8]
    for run in (model, structio.inferenceModel(model)):
        a, b = torch.tensor(0), torch.tensor(1)
        assert run(a, b) == fibonacci[count : count + 2]
        assert (a, b) == (0, 1)


def test_a_body_may_return_one_bare_tensor():
    assert for_loop(3, lambda x: x * 2, [torch.tensor(1)]) == [8]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Dropout())
        self.shift = nn.Parameter(torch.randn(3))

    def right(self, x):
        return torch.log(x[:, :1] + self.shift).softmax(-1)

    def forward(self, flags, x):
        for flag in flags:
            (x,) = cond(flag, self.left, [x], self.right, [x])
            (x,) = cond(x.sum() > 1, lambda a: a - self.shift * 2, [x], lambda: self.left(x), [])  # noqa: B023
        return x


def test_one_trace_serves_every_condition_of_harmless_bodies():
    torch.manual_seed(0)
    model = Gate().eval()
    compiled = structio.inferenceModel(model)
    for number in range(32):
        flags, x = torch.tensor([number >> bit & 1 for bit in range(5)]), torch.randn(2, 3)
        torch.testing.assert_close(compiled(flags, x), model(flags, x), equal_nan=True)
    assert compiled.cache_info().traces == 1


class Risky(nn.Module):
    """Each method has an effect or an error that only a true condition may bring about."""

    def __init__(self, name):
        super().__init__()
        self.name, self.log, self.calls = name, [], 0
        self.numbers = iter([1, 2, 3])
        self.register_buffer("total", torch.zeros(2))
        self.norm, self.hooked = nn.BatchNorm1d(1), nn.Identity()
        self.hooked.register_forward_hook(lambda *_: self.log.append("hook"))

    def appends(self, x):
        self.log.append("ran")
        return x

    def appends_through_an_alias(self, x):
        log = self.log
        log += ["ran"]
        return x

    def counts(self, x):
        self.calls += 1
        return x

    def accumulates(self, x):
        total = self.total
        total += x
        return x

    def writes_out(self, x):
        return torch.add(x, 1, out=self.total)

    def calls_a_hook(self, x):
        return self.hooked(x)

    def trains(self, x):
        return self.norm(x.view(2, 1)).view(2)

    def draws(self, x):
        return nn.functional.dropout(x)

    def prints(self, x):
        print("ran")
        return x

    def advances(self, x):
        for _ in self.numbers:
            break
        return x

    def never_ends(self, x):
        while x.sum() >= 0:
            x = x + 1
        return x

    def recurses(self, x):
        return self(x.sum() >= 0, x)[0]

    def changes_shape(self, x):
        return x.sum()

    def raises(self, x):
        raise KeyError("ran")

    def mismatches(self, x):
        return x @ self.total.view(1, 2)

    def indexes(self, x):
        return x[x.long() * 100]

    def divides(self, x):
        return x.long() // (x > 100).long()

    def forward(self, flag, x):
        return cond(flag, getattr(self, self.name), [x], lambda x: -x, [x])

    def effects(self):
        tensors = self.total.tolist(), self.norm.running_mean.tolist()
        return self.log, self.calls, tensors, self.numbers.__length_hint__()


EFFECTS = [
    *("appends", "appends_through_an_alias", "counts", "accumulates", "writes_out"),
    *("calls_a_hook", "trains", "draws", "changes_shape"),
]
ERRORS = ["raises", "mismatches", "indexes", "divides"]


@pytest.mark.parametrize(
    "name", [*EFFECTS, *ERRORS, "prints", "advances", "never_ends", "recurses"]
)
def test_the_untaken_body_has_no_effect(name, capsys):
    model = Risky(name)
    compiled, random_state = structio.inferenceModel(model), torch.get_rng_state()
    for size in range(20):
        x = torch.full((2,), float(size))
        assert torch.equal(compiled(NO, x)[0], -x)
    assert model.effects() == Risky(name).effects()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capsys.readouterr().out == ""
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("name", EFFECTS)
def test_the_taken_body_has_its_effect(name):
    eager, model, x = Risky(name), Risky(name), torch.tensor([1.0, 3.0])
    compiled = structio.inferenceModel(model)
    for flag in (NO, YES, NO, YES):
        torch.manual_seed(0)
        expected = eager(flag, x)
        torch.manual_seed(0)
        torch.testing.assert_close(compiled(flag, x), expected)
    assert model.effects() == eager.effects()


@pytest.mark.parametrize("name", ERRORS)
def test_the_taken_body_raises(name):
    compiled, x = structio.inferenceModel(Risky(name)), torch.ones(2)
    compiled(NO, x)
    with pytest.raises((KeyError, IndexError, RuntimeError)):
        compiled(YES, x)


def test_the_untaken_body_leaves_the_variables_of_its_caller_alone():
    def model(flag, x):
        seen, count, y = [], 0, x + 1

        def counts(a):
            nonlocal count
            count += 1
            return a

        for body in (counts, lambda a: seen.append(1) or a, lambda a: a + y.mul_(2)):
            (x,) = cond(flag, body, [x], torch.neg, [x])
        return x + y + count + len(seen)

    compiled = structio.inferenceModel(model)
    for flag in (NO, YES, NO):
        assert torch.equal(compiled(flag, torch.ones(2)), model(flag, torch.ones(2)))


def test_bodies_get_copies():
    x = torch.ones(2)
    assert cond(YES, torch.Tensor.neg_, [x], torch.abs, [x])[0].tolist() == [-1, -1]
    assert x.tolist() == [1, 1]


def test_nop_is_one_node_and_passes_gradients():
    x = torch.randn(3, requires_grad=True)
    nop(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
    compiled = structio.inferenceModel(nop)
    assert torch.equal(compiled(x), x)
    assert [str(node.target) for node in compiled.program(x)[0].operations] == [
        "structio.nop.default"
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: for_loop(1, abs, YES), "inputs as a list of tensors, not Tensor"),
        (lambda: for_loop(1, abs, [YES, 2]), r"inputs\[1\] is int"),
        (lambda: for_loop(-1, abs, [YES]), "count of 0 or more"),
        (lambda: for_loop(1, lambda x: (x, x), [YES]), "took 1 and returned 2"),
        (lambda: for_loop(1, lambda x: None, [YES]), "must return tensors, but returned NoneType"),
        (lambda: cond(YES, abs, [YES], abs, (YES,)), "else_inps as a list"),
        (lambda: cond(torch.ones(2), abs, [YES], abs, [YES]), r"not of shape \[2\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(structio.Error, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError)
