"""`Options(precision="int8")`, as its user meets it."""

import concurrent.futures

import pytest
import torch
import transformers
from torch import nn

import structio
from structio import Options
from structio.ops import per_row
from structio.program.passes.weight_only import weight_only_nodes
from structio.quantize import with_int8_rows
from structio.testing import Deviation, Tester
from structio.torch_private import onednn_int8
from structio.torch_private.bindings import CAST

pytestmark = pytest.mark.filterwarnings("error::UserWarning:structio")
on_runtimes = pytest.mark.parametrize("executor", ["host", "onnxruntime"])


def int8(model, executor="host", **options):
    options.setdefault("max_signatures", None)
    return structio.inferenceModel(model, Options(executor, precision="int8", **options))


def assert_near(actual, expected, least=33):
    assert actual.dtype == expected.dtype
    assert least < Deviation.of(actual, expected).snr < 70


def layers_of(model, *args):
    program = Tester(model, args, options=Options(precision="int8")).export().program
    return [node for node in program.operations if node.target is per_row.linear]


class Gated(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.norm, self.down = norm(256), nn.Linear(320, 256, bias=False)
        self.gate, self.up = nn.Linear(256, 320), nn.Linear(256, 320)
        for parameter in self.norm.parameters():
            parameter.data.uniform_(0.5, 2)

    def forward(self, x):
        x = self.norm(x)
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("executor", ["host", "onnxruntime", "simulator"])
@pytest.mark.parametrize("bias", [True, False])
def test_any_number_of_rows(executor, bias):
    model = nn.Linear(260, 259, bias)
    compiled = int8(model, executor)
    for shape in ((260,), (1, 1, 260), (2, 260), (3, 17, 260)):
        x = torch.randn(shape)
        assert_near(compiled(x), model(x))
    x = torch.randn(260, 5).t()
    assert_near(compiled(x), model(x))


@on_runtimes
def test_a_row_does_not_depend_on_the_others(executor):
    model, x = nn.Linear(256, 256, bias=False), torch.randn(6, 256)
    x *= torch.tensor([1, 1e-5, 1e4, 1e20, 1, 1])[:, None]
    x[4] = 0
    x[5] = 3
    compiled = int8(model, executor)
    together = compiled(x)
    assert not together[4].any()
    for row in (0, 1, 2, 3, 5):
        assert_near(together[row], model(x[row]))
        assert Deviation.of(compiled(x[row][None])[0], together[row]).snr > 100


@on_runtimes
@pytest.mark.parametrize("rows", [1, 5])
def test_nan_and_infinity_stay_in_their_row(executor, rows):
    compiled, clean = int8(nn.Linear(260, 256), executor), torch.randn(rows, 260)
    expected = compiled(clean)
    for value in (torch.nan, torch.inf, -torch.inf):
        for column in (0, 100, 259):
            x = clean.clone()
            x[0, column] = value
            result = compiled(x)
            assert not result[0].isfinite().any()
            assert torch.equal(result[1:], expected[1:])


@on_runtimes
@pytest.mark.parametrize("rows", [1, 5])
def test_odd_weights_stay_in_their_channel(executor, rows):
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 4096))
    weight, x = model[1].weight.data, torch.randn(rows, 256)
    weight[1, 7], weight[2, 9], weight[3], weight[:, 11] = torch.nan, torch.inf, 0, 0
    model[0].weight.data[:5] = 0
    result, expected = int8(model, executor)(x), model(x)
    assert torch.equal(result.isfinite(), expected.isfinite())
    assert_near(result[:, 3:], expected[:, 3:])


@on_runtimes
@pytest.mark.parametrize("rows", [1, 2, 7, 130])
def test_the_largest_products_do_not_saturate(executor, rows):
    model, x = nn.Linear(512, 128), torch.ones(rows, 512)
    x[:, 0] = 0
    model.weight.data = torch.randint(-1, 2, (128, 512)).float()
    # Where pairs cancel, single weights reach 127, and other pairings would saturate.
    model.weight.data[:64] = torch.tensor([1.0, -1, -1, 1] * 64 + [1, -1, 1, -1] * 64)
    tester = Tester(model, (x,), options=Options(executor)).quantize("int8").export().lower()
    tester.run_method_and_compare_outputs()


@on_runtimes
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_outliers_after_a_norm_and_a_gate(executor, norm):
    model, x = Gated(norm), torch.randn(2, 9, 256)
    model.norm.weight.data[:3] *= 100
    for layer in (model.gate, model.up):
        layer.weight.data[:, :3] /= 100
    assert_near(int8(model, executor)(x), model(x), 30)
    assert [node.args[4] for node in layers_of(model, x)] == [64, 64]


def test_a_norm_with_other_readers_keeps_its_result():
    norm, layer, x = nn.LayerNorm(256), nn.Linear(256, 256), torch.randn(4, 256)
    norm.weight.data.uniform_(0.1, 3)
    normed, result = int8(lambda x: (y := norm(x), layer(y)))(x)
    torch.testing.assert_close(normed, norm(x))
    assert_near(result, layer(normed))


def test_a_cast_after_a_norm_sees_the_norms_own_result():
    norm, layer, x = nn.LayerNorm(256), nn.Linear(256, 256), torch.randn(4, 256)
    norm.weight.data.uniform_(1, 9)

    def model(x):
        return layer(norm(x).int().float())

    assert_near(int8(model)(x), model(x))


@pytest.mark.parametrize("rows", [1, 3])
def test_weights_that_were_packed_in_one_mode_serve_in_others(rows):
    model, x = nn.Linear(256, 256), torch.randn(rows, 256)
    compiled = int8(model)
    with torch.inference_mode():
        expected = compiled(x)
    assert torch.equal(compiled(x.requires_grad_()), expected)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(compiled, [x] * 16))


def test_what_a_vocabulary_has_in_common_is_exact():
    model, x = nn.Linear(64, 2048, bias=False), torch.randn(4, 64)
    model.weight.data[:, 0], x[:, 0] = 3 + 1e-3 * torch.randn(2048), 200
    assert_near(int8(model)(x).log_softmax(1), model(x).log_softmax(1), 50)


def test_small_and_narrow_layers_stay_in_float():
    sizes = [32, 256, 256, 2048, 40]
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))
    assert len(layers_of(model, torch.randn(2, 32))) == 2
    with pytest.warns(UserWarning, match="found no linear layer with 65,536 weights"):
        torch.testing.assert_close(int8(model[0])(x := torch.randn(2, 32)), model[0](x))


def test_layers_before_a_value_that_python_reads_stay_in_float():
    first, second, x = nn.Linear(256, 256), nn.Linear(256, 256), torch.randn(8, 256)

    def model(x):
        return second(x * first(x).max().item())

    with pytest.warns(UserWarning, match=r"reads a computed value at .*test_per_row.py:\d+"):
        assert_near(int8(model)(x), model(x))


@on_runtimes
def test_a_computed_bias(executor):
    weight, x, bias = torch.randn(256, 256), torch.randn(3, 256), torch.randn(256) * 16

    def model(x, bias):
        return nn.functional.linear(x, weight, bias)

    assert_near(int8(model, executor)(x, bias), model(x, bias))


@on_runtimes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_results_keep_the_models_dtype(executor, dtype):
    model, x = Gated().to(dtype), torch.randn(4, 256, dtype=dtype)
    assert_near(int8(model, executor)(x), model(x), 28)


@pytest.mark.parametrize(("kept", "casts"), [([], 0), (["1.norm"], 2)])
def test_a_sixteen_bit_model_stays_in_float32_between_its_layers(kept, casts):
    model, x = nn.Sequential(Gated(), Gated()).bfloat16(), torch.randn(4, 256).bfloat16()
    options = Options(precision="int8", keep_float=kept)
    program = Tester(model, (x,), options=options).export().program
    steps = [node for node in program.operations if node not in weight_only_nodes(program)]
    layers = [i for i, node in enumerate(steps) if node.target is per_row.linear]
    assert sum(node.target is CAST for node in steps[layers[0] : layers[-1]]) == casts
    assert_near(structio.inferenceModel(model, options)(x), model(x), 28)


#: Each is true for some value in every row.
MEETING_THE_MAXIMUM = {
    "difference": lambda y: y - y.amax(-1, True) == 0,
    "threshold": lambda y: y.float() == y.topk(1).values.float(),
    "view": lambda y: y - y.T.amax(0)[:, None] == 0,
    "negation": lambda y: y + (-y).amax(-1, True) == 0,
    "quotient": lambda y: (y.float() / y.float().abs().amax(-1, True)).abs() == 1,
    "cast": lambda y: (z := y.float().exp().bfloat16()) - z.amax(-1, True) == 0,
}


@pytest.mark.parametrize("name", MEETING_THE_MAXIMUM)
def test_a_sixteen_bit_value_equals_what_is_picked_from_it(name):
    layer, x = nn.Linear(256, 256).bfloat16(), torch.randn(32, 256).bfloat16()
    assert int8(lambda x: MEETING_THE_MAXIMUM[name](layer(x)))(x).any(-1).all()


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("name", MEETING_THE_MAXIMUM)
def test_so_it_does_on_onnx_runtime(name, precision):
    layer, x = nn.Linear(256, 256).bfloat16(), torch.randn(32, 256).bfloat16()
    options = Options("onnxruntime", precision=precision)
    compiled = structio.inferenceModel(lambda x: MEETING_THE_MAXIMUM[name](layer(x)), options)
    assert all(compiled(x).any(-1).all() for _ in range(2))


def test_a_sixteen_bit_cache_is_not_widened():
    layer, cache = nn.Linear(256, 256).bfloat16(), torch.randn(9, 256).bfloat16()

    def model(x, cache):
        return torch.cat([cache, layer(x).tanh()])

    program = Tester(model, (cache[:1].clone(), cache), options=Options(precision="int8")).export()
    assert [user.target for user in program.program.inputs[1].users] == [torch.ops.aten.cat.default]


def test_a_merged_layer_is_prepared_once_however_many_zeros_its_bias_needs(monkeypatch):
    monkeypatch.setattr("structio.program.passes.weight_only.ALWAYS_KEPT_BYTES", 0)
    words, values = nn.Linear(256, 256, bias=False), nn.Linear(256, 64)
    compiled = structio.inferenceModel(lambda x: (words(x), values(x)))
    program = with_int8_rows(compiled.program(torch.randn(4, 256))[0])
    (layer,) = (node for node in program.operations if node.target is per_row.linear)
    assert layer.args[3] in weight_only_nodes(program)


def test_under_autocast():
    model, x = Gated(), torch.randn(4, 256)
    with torch.autocast("cpu"):
        assert_near(int8(model)(x), model(x), 28)


@on_runtimes
def test_changed_weights_are_rounded_again(executor):
    model, x = Gated(), torch.randn(4, 256)
    compiled = int8(model, executor)
    for change in (
        lambda: None,
        lambda: model.down.weight.data.mul_(100),
        lambda: model.up.bias.data.add_(1),
        lambda: model.norm.weight.data.neg_(),
        lambda: setattr(model.gate.bias, "data", torch.randn(320)),
        lambda: model.load_state_dict(Gated().state_dict()),
    ):
        change()
        assert_near(compiled(x), model(x), 30)
    assert compiled.cache_info().traces == 1


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=320,
        num_hidden_layers=1,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


@on_runtimes
def test_a_language_model_with_tied_embeddings(executor):
    model, ids = language_model(), torch.randint(4096, (2, 7))
    compiled = int8(model, executor)
    for change in (lambda: None, lambda: model.lm_head.weight.data.normal_(0, 0.02)):
        change()
        assert_near(compiled(ids).logits, model(ids).logits, 30)


@on_runtimes
def test_a_file_holds_each_weight_once_in_int8(executor, tmp_path):
    model, calls = Gated(), [torch.randn(1, 256), torch.randn(5, 256)]
    compiled, file = int8(model, executor), tmp_path / "model.structio"
    results = [compiled(x) for x in calls]
    compiled.save(file)
    assert file.stat().st_size < 1.2 * sum(p.numel() for p in model.parameters())
    for options in (Options(executor), Options(executor, precision="int8")):
        loaded = structio.load(file, options)
        assert all(map(torch.equal, map(loaded, calls), results))


def test_a_float_file_can_be_loaded_in_int8(tmp_path):
    model, x, file = Gated(), torch.randn(4, 256), tmp_path / "model.structio"
    compiled = structio.inferenceModel(model)
    compiled(x)
    compiled.save(file)
    assert torch.equal(structio.load(file, Options(precision="int8"))(x), int8(model)(x))


@on_runtimes
def test_the_tester(executor):
    tester = Tester(Gated(), (torch.randn(4, 256),), options=Options(executor, precision="int8"))
    tester.quantize().export().check_count({"int8_linear_per_row": 2, "round_weight": 0})
    tester.lower().serialize()
    if executor == "host" and onednn_int8.available():
        tester.check_not(["structio."])
    tester.run_method_and_compare_outputs(qtol=1)
    assert 30 < tester.comparisons[0].quantization.snr < 70


def test_the_tester_with_sizes_that_vary():
    options = Options(precision="int8", dynamic=True)
    tester = Tester(Gated(), (torch.randn(4, 256),), options=options).export().lower()
    for rows in (4, 7, 9):
        tester.run_method_and_compare_outputs(qtol=1, inputs=(torch.randn(rows, 256),))
    assert tester.first_divergence(atol=0.05, inputs=(torch.randn(5, 256),)) is None


def test_measuring_names_the_int8_layers():
    assert "int8_linear_per_row" in str(structio.measure(int8(Gated()), torch.randn(4, 256)))


def test_the_rewrite_is_a_program_of_plain_aten():
    model, x = language_model(), torch.randint(4096, (1, 3))
    program, weights, inputs = structio.inferenceModel(lambda x: model(x).logits).program(x)
    plain = structio.ops.decompose(structio.quantize.with_int8_rows(program))
    assert not any("structio" in str(node.target) for node in plain.operations)
    with torch.no_grad():
        assert_near(plain.run(weights, *inputs)[0], model(x).logits, 30)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["inductor", "ray"])
def test_other_executors(executor):
    model = Gated()
    compiled = int8(model, executor, dynamic=True)
    for shape in ((2, 4, 256), (3, 5, 256), (4, 7, 256)):
        x = torch.randn(shape)
        assert_near(compiled(x), model(x), 30)


@pytest.mark.parametrize("executor", ["host", "onnxruntime", "simulator"])
def test_sizes_that_vary(executor, tmp_path):
    model, file = Gated(), tmp_path / "model.structio"
    compiled = int8(model, executor, dynamic=True)
    for shape in ((2, 5), (3, 7), (1, 1), (4, 40), (2, 9)):
        x = torch.randn(*shape, 256)
        assert_near(compiled(x), model(x), 30)
    assert compiled.cache_info().traces <= 3
    assert compiled(x[:0]).shape == (0, 9, 256)
    model.down.weight.data.neg_()
    assert_near(compiled(x), model(x), 30)
    compiled.save(file)
    assert file.stat().st_size < 1.2 * sum(p.numel() for p in model.parameters())
    x = torch.randn(5, 3, 256)
    assert_near(structio.load(file, Options(executor))(x), model(x), 30)
