"""The fused operators give eager's answer, and the careful translation takes what they cannot."""

import collections
import itertools
import math

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import structio
from structio.executors.onnx_runtime import stage
from structio.executors.onnx_runtime.session import runtime_release
from structio.testing.comparison import Deviation
from tests.executors.onnx_runtime.test_rules import Trusted
from tests.program.passes.test_transformer import llama_norm, repeated, rotated
from tests.program.passes.tracing import agree

attend = F.scaled_dot_product_attention
pytestmark = pytest.mark.skipif(
    runtime_release() < stage._FIRST_FUSING_RELEASE, reason="needs the fused operators"
)


@pytest.fixture
def models(monkeypatch):
    """List the operators of each translation. More than one for a stage means a retry."""
    made, translate = [], stage._translate

    def counting(program, options):
        result = translate(program, options)
        nodes = onnx.load_from_string(result.model).graph.node
        made.append(collections.Counter(node.op_type for node in nodes))
        return result

    monkeypatch.setattr(stage, "_translate", counting)
    return made


def wrap(model, **options):
    return structio.inferenceModel(model, structio.Options(Trusted(), **options))


def heads(x, depth=4):
    return x.unflatten(2, (x.shape[2] // depth, depth)).transpose(1, 2)


def masks_of(*shape):
    """Yield masks of each kind, in which the first query sees no key."""
    visible = randn(shape) > 0
    visible[..., 0, :] = False
    yield visible
    for hidden in (-math.inf, torch.finfo().min, -1e4):
        yield randn(shape).round().masked_fill(~visible, hidden)


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize(
    "shape", [(3, 5), (1, 5), (3, 1), (6, 3, 5), (2, 1, 1, 5), (1, 6, 3, 5), (2, 6, 3, 5)], ids=str
)
def test_attention_with_each_kind_of_mask(models, shape, groups, side_by_side):
    def model(*tensors):
        query, key, value = map(heads, tensors[:3]) if side_by_side else tensors[:3]
        return [attend(query, key, value, x, enable_gqa=True).transpose(1, 2) for x in tensors[3:]]

    inputs = randn(2, 3, 24), randn(2, 5, 4 * groups), randn(2, 5, 4 * groups)
    inputs = *(inputs if side_by_side else map(heads, inputs)), *masks_of(*shape)
    torch.testing.assert_close(wrap(model)(*inputs), model(*inputs), rtol=2e-3, atol=2e-3)
    (found,) = models
    assert (found["Attention"], found["Gather"]) == (4, 0)
    assert not (side_by_side and found["Transpose"]) or 6 in shape


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
@pytest.mark.parametrize(("length", "sources"), [(1, 5), (4, 4), (3, 20), (20, 3)])
def test_attention_passes_nan_on(length, sources, masking):
    def model(query, key, value, mask):
        mask = mask if masking == "mask" else None
        return attend(query, key, value, mask, is_causal=masking == "causal", scale=0.3)

    compiled = wrap(model)
    for faulty in (None, 0, 1, 2, 3):
        inputs = randn(2, 3, length, 4), randn(2, 3, sources, 4), randn(2, 3, sources, 4)
        inputs = *inputs, torch.zeros(2, 1, length, sources)
        inputs[3][..., 1] = -math.inf
        if faulty is not None:
            inputs[faulty][0, 0, -1, 1] = math.nan
        torch.testing.assert_close(compiled(*inputs), model(*inputs), equal_nan=True)


def test_attention_at_sizes_that_the_kernel_refuses(models):
    def model(query, key, value, mask):
        operands = (x.unflatten(2, (2, 4)).transpose(1, 2) for x in (query, key, value))
        return attend(*operands, mask[:, None])

    compiled = wrap(model, dynamic=True)

    def call(batch, length, keys, sources, values, mask):
        inputs = randn(batch, length, 8), randn(keys, sources, 8), randn(keys, values, 8)
        agree(compiled, model, *inputs, randn(mask))

    for mask in ((2, 3, 5), (1, 3, 5), (2, 1, 5)):
        call(2, 3, 2, 5, 5, mask)
    assert [found["Attention"] for found in models] == [1]
    call(2, 3, 1, 5, 5, (2, 3, 5))
    call(1, 3, 2, 5, 5, (1, 3, 5))
    call(2, 3, 2, 5, 5, (2, 3, 1))
    call(0, 3, 0, 5, 5, (0, 3, 5))
    call(2, 0, 2, 5, 5, (2, 0, 5))
    call(2, 3, 2, 0, 0, (2, 3, 0))
    call(2, 3, 3, 5, 5, (2, 3, 5))
    call(2, 3, 2, 5, 5, (2, 3, 4))
    call(2, 3, 2, 5, 5, (2, 2, 5))
    call(2, 3, 2, 5, 5, (3, 3, 5))
    with sdpa_kernel(SDPBackend.MATH):  # torch's fast kernel does not count the values.
        compiled = wrap(model, dynamic=True)
        call(2, 3, 2, 5, 5, (2, 3, 5))
        call(2, 3, 2, 5, 4, (2, 3, 5))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 4)] * 3, {}),
        ([(2, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4)], {}),
        ([(2, 1, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)], {}),
        ([(2, 4, 3, 4), (2, 2, 5, 4), (2, 1, 5, 4)], {"enable_gqa": True}),
        ([(2, 2, 3, 4)] * 3, {"scale": 0.0}),
        ([(2, 2, 3, 4)] * 3, {"scale": -1.0}),
    ],
    ids=str,
)
def test_other_attention_is_not_fused(models, shapes, options):
    def model(*tensors):
        return attend(*tensors, **options)

    agree(wrap(model), model, *map(randn, shapes))
    assert not any(found["Attention"] for found in models)


def test_repeated_heads_are_not_copied(models):
    def model(query, key, value):
        return attend(query, repeated(key, 3), repeated(value, 3))

    agree(wrap(model), model, randn(2, 6, 3, 4), randn(2, 2, 5, 4), randn(2, 2, 5, 7))
    assert [(found["Attention"], found["Expand"]) for found in models] == [(1, 0)]


@pytest.mark.parametrize("odd", [0.0, 1e-30, 1e30, math.inf, math.nan])
def test_a_norm_is_one_operator(models, odd):
    def model(x, weight):
        return llama_norm(x, weight), F.rms_norm(x, [3, 8])

    x = randn(2, 3, 8)
    x[0, 0], x[0, 1, 2] = odd, odd
    agree(wrap(model), model, x, randn(8))
    assert [found["RMSNormalization"] for found in models] == [2]


def tables(*shape):
    angles = randn(*shape, 4).repeat(*[1] * len(shape), 2)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize(
    ("shape", "table", "fused"),
    [
        ((2, 3, 5), (2, 1, 5), 1),
        ((2, 3, 5), (5,), 1),
        ((2, 5, 3), (1, 5, 1), 1),
        ((5, 3), (5, 1), 1),
        ((1, 1, 1), (), 1),
        ((3, 5), (3, 5), 0),
        ((1, 3, 5), (2, 1, 5), 0),
        ((5,), (2, 1, 5), 0),
    ],
    ids=str,
)
def test_a_rotation_is_one_operator(models, shape, table, fused):
    compiled, x = wrap(rotated), randn(*shape, 8)
    x.view(-1)[1] = math.nan
    agree(compiled, rotated, x, *tables(*table))
    assert [found["RotaryEmbedding"] for found in models] == [fused]
    for unequal in range(2):
        both = tables(*table)
        both[unequal][..., 6] += 1
        agree(compiled, rotated, x, *both)


def test_a_rotation_at_sizes_that_broadcast(models):
    def model(x, positions):
        angles = (positions[:, None, :, None] * torch.arange(4)).repeat(1, 1, 1, 2)
        return rotated(x.unflatten(2, (3, 8)).transpose(1, 2), angles.cos(), angles.sin())

    compiled = wrap(model, dynamic=True)
    agree(compiled, model, randn(2, 5, 24), randn(2, 5))
    agree(compiled, model, randn(3, 4, 24), randn(1, 4))
    assert [found["RotaryEmbedding"] for found in models] == [1]
    for x, positions in itertools.product(itertools.product(range(3), repeat=2), repeat=2):
        agree(compiled, model, randn(*x, 24), randn(positions))


def test_a_rotation_overflows_float16_as_in_eager():
    inputs = [torch.full(shape, 300.0).half() for shape in ((2, 8), (1, 8), (1, 8))]
    assert not wrap(rotated)(*inputs).isfinite().any()


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_sampling_beside_a_fused_operator(mode):
    def model(x, grid):
        return F.grid_sample(F.rms_norm(x, [5]), grid, mode, align_corners=False)

    agree(wrap(model), model, randn(1, 2, 5, 5), randn(1, 3, 3, 2))


def test_bfloat16_is_rounded_where_that_can_be_seen(models):
    def model(a, b):
        y = F.silu(a * b + a).t() * b
        return y, y.float(), y == y.float(), y >= y.float().amax(), (a.float() / 3).bfloat16() * 3

    a, b = randn(2, 9, 9).bfloat16()
    y, wide, same, largest, thirds = wrap(model)(a, b)
    torch.testing.assert_close(y, model(a, b)[0], rtol=0.05, atol=0.02)
    assert torch.equal(y.float(), wide)
    assert same.all()
    assert largest.any()
    assert torch.equal(thirds, model(a, b)[4])
    models.clear()
    wrap(lambda a, b: F.silu(a * b + a).t() * b)(a, b)
    assert models[0]["Cast"] == 3


def test_a_mask_that_rounds_to_infinity_hides_its_keys():
    def model(x, hidden):
        return attend(x, x, x, hidden * torch.finfo(torch.float32).min)

    assert not wrap(model)(randn(1, 2, 3, 4).bfloat16(), torch.ones(3, 3).bfloat16()).any()


def test_an_int8_step_has_a_session_for_one_row(models):
    layer = nn.Linear(256, 256)

    def model(x, cache):
        return torch.cat([cache, layer(x.unflatten(1, (1, 256)))], 1)

    compiled = wrap(model, precision="int8", dynamic=True)
    x, cache = randn(3, 256), randn(3, 4, 256)
    alone = compiled(x[:1], cache[:1])
    compiled(x[1:2], cache[1:2, 1:])
    assert [(found["DynamicQuantizeMatMul"], found["Equal"]) for found in models] == [(1, 0)]
    assert Deviation.of(alone, compiled(x, cache)[:1]).snr > 100
    x[0, 7] = math.nan
    assert compiled(x[:1], cache[:1])[0, -1].isnan().all()
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        compiled(x[:1], cache[:1, :0, 1:])


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_language_model_is_fused_in_every_step(models, dtype, precision):
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **layers))
    model = model.to(dtype).eval()
    ids, mask = torch.randint(64, (2, 7)), torch.ones(2, 7, dtype=torch.long)
    mask[0, :2] = 0

    def logits(run):
        first = run(ids[:, :6], attention_mask=mask[:, :6])
        step = run(ids[:, 6:], attention_mask=mask, past_key_values=first.past_key_values)
        return torch.cat([first.logits, step.logits], 1)

    with torch.no_grad():
        actual = logits(wrap(model, precision=precision, dynamic=True))
        least = 100 if (dtype, precision) == (torch.float32, None) else 30
        assert Deviation.of(actual, logits(model)).snr > least
    names = "Attention", "RMSNormalization", "RotaryEmbedding"
    large = [[found[name] for name in names] for found in models if found["Cos"]]
    assert large == [[1, 3, 0 if (dtype, precision) == (torch.float16, None) else 2]] * 2


def test_a_file_has_no_fused_operators(tmp_path):
    def model(x, cos, sin):
        return attend(rotated(F.rms_norm(x, [8]), cos, sin), x, x)

    file = tmp_path / "model.onnx"
    structio.export(structio.inferenceModel(model), randn(2, 3, 5, 8), *tables(5)).save(file)
    assert [(each.domain, each.version) for each in onnx.load(file).opset_import] == [("", 18)]
