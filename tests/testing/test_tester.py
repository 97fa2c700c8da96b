import math

import pytest
import torch
from torch import nn

import structio
from structio import Options
from structio.ops import quantized
from structio.testing import Deviation, Tester
from structio.testing.comparison import Tolerance

aten = torch.ops.aten


class TwoScales(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.small, self.large = nn.Linear(4, 4), nn.Linear(4, 4)
        self.large.weight.data *= 1000

    def forward(self, batch, *, flip=False):
        hidden = self.small(batch["x"]).tanh()
        return {"small": hidden, "rest": [self.large(hidden), batch["ids"] + flip]}


class Faulty:
    """An executor that gets one operation wrong."""

    def __init__(self, target, spoil):
        self.target, self.spoil = target, spoil

    def compile(self, program, context):
        program = program.copy()
        for node in program.operations:
            if node.target is self.target:
                node.target = lambda *args: self.spoil(self.target(*args), *args)
        return Interpreted(program)


class Interpreted:
    def __init__(self, program):
        self.program = program

    def bind(self, weights):
        return lambda *inputs: self.program.run(list(weights), *inputs)


def make(executor="host", **options):
    model = TwoScales()
    batch = {"x": torch.randn(16, 4), "ids": torch.arange(3)}
    return Tester(model, (batch,), {"flip": True}, Options(executor, **options))


@pytest.mark.parametrize(
    ("done", "stage", "message"),
    [
        ([], "lower", r"lower\(\) cannot come first. What may: quantize\(\) or export\(\)."),
        (["quantize"], "lower", r"cannot follow quantize\(\). What may: export\(\)."),
        (["export"], "quantize", r"cannot follow export\(\). What may: lower\(\)."),
        (["export"], "export", r"cannot follow export\(\)"),
        (["export", "lower", "serialize"], "lower", "What may: only checks."),
        ([], "run_method_and_compare_outputs", r"Call quantize\(\) or export\(\) first."),
    ],
)
def test_a_stage_out_of_order_says_what_may_follow(done, stage, message):
    tester = make()
    for name in done:
        assert getattr(tester, name)() is tester
    with pytest.raises(structio.Error, match=message):
        getattr(tester, stage)()


@pytest.mark.parametrize(
    "name", ["linear", "aten::linear", "torch.ops.aten.linear", aten.linear, aten.linear.default]
)
def test_operations_are_named_by_text_or_by_operator(name):
    tester = make().export().check([name]).check(name).check_count({name: 2, "conv": 0})
    with pytest.raises(AssertionError, match=r"has aten.linear.default from .*\(module small\)"):
        tester.check_not([name])
    with pytest.raises(AssertionError, match=r"has 2 of .*, not 1\. Its operations:\n  2 aten.lin"):
        tester.check_count({name: 1})


def test_a_missing_operation_is_named():
    with pytest.raises(
        AssertionError, match=r"After export\(\), the program has no relu; no small"
    ):
        make().export().check(["tanh", "relu", "small"])


def test_a_failure_names_the_path_its_error_and_the_operation():
    tester = make(Faulty(aten.tanh.default, lambda y, x: y * 1.1)).export()
    tester.run_method_and_compare_outputs(atol=0, rtol=0).lower()
    with pytest.raises(AssertionError) as caught:
        tester.run_method_and_compare_outputs()
    first, small, large, blame = str(caught.value).splitlines()
    assert first == "After lower(), 2 of 3 outputs are beyond atol=0.001, rtol=0.001, qtol=0."
    assert small.startswith("  output['small']: ")
    assert f"largest {tester.comparisons[0].lowering.largest:.3g} at [" in small
    assert small.endswith("SNR 20.0 dB")
    assert large.startswith("  output['rest'][0]: ")
    assert f"diverges is aten.tanh.default at {__file__}:" in blame


def test_a_sound_executor_has_no_divergence():
    assert make().quantize().export().lower().first_divergence(atol=0, rtol=0) is None


def test_the_divergence_of_an_int8_kernel_is_found():
    tester = make(Faulty(quantized.lookup, lambda y, *_: y // 2)).quantize()
    assert tester.first_divergence(qtol=1).operation == "structio.int8_lookup.default"


@pytest.mark.parametrize("iterations", [1, 3])
def test_qtol_counts_each_outputs_own_steps(iterations):
    def off_by(steps):
        executor = Faulty(quantized.dequantize, lambda y, x, scale, *_: y + steps * scale)
        options = Options(executor, device_iterations=iterations)
        batch = {"x": torch.randn(12, 4), "ids": torch.arange(3)}
        return Tester(TwoScales(), (batch,), options=options).quantize().export().lower()

    small, large, ids = off_by(1).run_method_and_compare_outputs(0, 0, qtol=1).comparisons
    assert large.step > 100 * small.step > ids.step == 0
    with pytest.raises(AssertionError, match="2 of 3 outputs"):
        off_by(2).run_method_and_compare_outputs(0, 0, qtol=1)


@pytest.mark.parametrize("precision", ["bfloat16", None])
def test_lowering_and_quantization_errors_are_apart(precision):
    tester = make(Faulty(None, None), precision=precision)
    if precision is None:
        tester.quantize()
    small, *_ = tester.export().lower().run_method_and_compare_outputs(0, 0).comparisons
    assert small.lowering.snr == math.inf
    assert 30 < small.quantization.snr < 70
    assert "lowering error none; quantization error largest" in str(small)


def test_integers_must_be_equal():
    tester = make(Faulty(aten.add.Tensor, lambda y, *_: y + 1)).export().lower()
    with pytest.raises(AssertionError, match=r"output\['rest'\]\[1\]: 3 of 3 elements differ"):
        tester.run_method_and_compare_outputs(atol=10, qtol=10)


def test_a_write_to_an_argument_is_compared():
    options = Options(Faulty(aten.neg.default, lambda y, x: y * 2))
    tester = Tester(
        lambda pair: pair[1].neg_().dim(), ([torch.ones(2), torch.ones(2)],), {}, options
    )
    with pytest.raises(AssertionError, match=r"args\[0\]\[1\]: 2 of 2 elements differ"):
        tester.export().lower().run_method_and_compare_outputs()


def test_a_wrong_dtype_is_named():
    tester = make(Faulty(aten.add.Tensor, lambda y, *_: y.int())).export().lower()
    with pytest.raises(AssertionError, match=r"expected torch.int64 \[3\] but got torch.int32"):
        tester.run_method_and_compare_outputs()


def test_other_inputs_and_more_runs():
    tester = make(Faulty(aten.tanh.default, lambda y, x: y * (x.abs() < 50))).export().lower()
    assert len(tester.run_method_and_compare_outputs(num_runs=3).comparisons) == 9
    batch = {"x": torch.full((16, 4), 1e4), "ids": torch.arange(3)}
    with pytest.raises(AssertionError, match=r"aten\.tanh"):
        tester.run_method_and_compare_outputs(inputs=(batch,))


def test_effects_and_random_numbers_are_alike_in_every_run():
    class Counter(nn.Module):
        def forward(self, x):
            self.count += 1
            return x.add_(self.count) + torch.rand(2)

    model, x = Counter(), torch.zeros(2)
    model.register_buffer("count", torch.zeros(()))
    tester = Tester(model, (x,)).export().lower().run_method_and_compare_outputs(num_runs=2)
    tester.serialize().run_method_and_compare_outputs(num_runs=2)
    assert (model.count, x.tolist(), model.training) == (0, [0, 0], False)


@pytest.mark.parametrize("x", [torch.randn(6, 4).T[::2], torch.randn(3).expand(2, 3)])
def test_strided_inputs_keep_their_strides(x):
    tester = Tester(lambda x: x * x.stride(0), (x,)).export().lower().serialize()
    tester.run_method_and_compare_outputs(num_runs=2)
    assert torch.equal(tester.compiled(x), x * x.stride(0))


def test_serialize_runs_from_the_file(tmp_path):
    tester = make().quantize().export().lower().serialize(tmp_path / "model.structio")
    tester.run_method_and_compare_outputs(atol=0, rtol=0)
    (tmp_path / "model.structio").write_bytes(b"cut short")
    with pytest.raises(structio.ArchiveError):
        tester.run_method_and_compare_outputs()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tester(torch.neg, torch.ones(2)), r"in a tuple, not a Tensor. Write \(x,\)"),
        (
            lambda: (
                Tester(lambda x: len(x), (torch.ones(2),)).export().run_method_and_compare_outputs()
            ),
            "none to compare",
        ),
        (lambda: make(precision="float16").quantize(), "needs an Int8"),
        (lambda: make().export().check([nn.ReLU]), "Name an operation by text"),
        (lambda: make().export().run_method_and_compare_outputs(-1), "atol must be"),
        (lambda: make().export().run_method_and_compare_outputs(num_runs=0), "num_runs must be"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(structio.Error, match=message):
        call()


def test_nan_and_infinity_equal_only_themselves():
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 1])
    assert Tolerance().count_beyond(odd, odd.clone()) == 0
    assert Tolerance(1e9, 1e9).count_beyond(odd, odd.roll(1)) == 4
    assert Deviation.of(odd, odd.roll(1)).largest == math.inf
