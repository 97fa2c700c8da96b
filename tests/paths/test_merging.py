"""Short cuts merge into one program, which gives eager's answer or fails a check."""

import copy
import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import ones, randint, randn
from torch.export import Dim

import structio
from tests.exporting.runners import open_file
from tests.helpers import assert_same
from tests.models import SMALL, hugging_face

pytestmark = pytest.mark.filterwarnings("error:The file will refuse")
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "language_model"


class OnnxFile:
    def __init__(self, folder, model, *args, dynamic=True):
        compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic))
        self.exported = structio.export(compiled, *args)
        self.exported.save(path := folder / "model.onnx")
        self.run = open_file(path)
        self.programs = len(json.loads(onnx.load(path).metadata_props[0].value)["paths"])

    def __call__(self, *args):
        return self.exported.rebuild_outputs(self.run(self.exported.flatten_inputs(*args)))


def padded(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return randint(3, 90, mask.shape), mask


def _causal(x, mask):
    if mask.all():
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1)
    earlier = ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(x, x, x, earlier & mask.bool()[:, None])


def _not_causal_with_padding(x, mask):
    given = None if mask.all() else mask.bool()[:, None]
    return F.scaled_dot_product_attention(x, x, x, given, is_causal=given is None)


def _filled(x, mask):
    return x.masked_fill(mask[..., None] == 0, -math.inf)


@pytest.mark.parametrize(
    ("model", "merges"),
    [
        (lambda x, m: (x if m.all() else _filled(x, m)).softmax(1), True),
        (lambda x, m: (x if m.all() else x * m[..., None]).sum(1), True),
        (lambda x, m: x if m.all() else x + (1 - m[..., None]) * -1e4, True),
        (lambda x, m: x.exp() if m.all() else x.exp().where(m[..., None] == 1, 0), True),
        (lambda x, m: (x[:, :4] if x.shape[1] > 4 else x).cumsum(1), True),
        (lambda x, m: x * x.shape[1] if x.shape[1] > 1 else x * 1, True),
        (_causal, True),
        (_not_causal_with_padding, False),
        (lambda x, m: x if m.all() else x + m[..., None], False),
        (lambda x, m: x if m.all() else x * (x != 77), False),
        (lambda x, m: x / (x.shape[1] if x.shape[1] > 2 else 2), False),
    ],
)
def test_short_cuts_merge_and_other_branches_do_not(tmp_path, model, merges):
    sizes = {0: Dim("rows", min=1), 1: Dim("tokens", min=1)}
    dynamic = dict.fromkeys(model.__code__.co_varnames[:2], sizes)
    file = OnnxFile(tmp_path, model, randn(2, 3, 4), padded(3, 3)[1], dynamic=dynamic)
    assert (file.programs == 1) == merges
    for lengths in ([1], [2, 2], [7, 7], [5, 1, 3]):
        mask = padded(*lengths)[1]
        x = randn(*mask.shape, 4).index_fill(2, torch.tensor(0), 77)
        assert_same(file(x, mask), model(x, mask), 1e-3)


def test_a_condition_that_fails_on_an_untried_size_is_an_error_and_no_other_answer(tmp_path):
    def model(x, mask):
        return x if mask.all() else x * mask * (torch.arange(len(x)) != 777)

    file = OnnxFile(tmp_path, model, randn(3), ones(3))
    assert file.programs == 1
    x = randn(700)
    assert_same(file(x, ones(700)), x)
    with pytest.raises(Exception, match="another path than the exported one"):
        file(randn(800), ones(800))


def test_two_draws_are_not_taken_for_one():
    def model(x):
        first, second = torch.rand(3), torch.rand(3)
        return torch.where(x > 100, first if len(x) > 2 else second, second)

    compiled = structio.inferenceModel(model, structio.Options(dynamic={"x": {0: Dim("n", min=1)}}))
    module = structio.export(compiled, randn(4, 3)).program.module()
    for x in (torch.full((2, 3), 200.0), torch.full((5, 3), 200.0)):
        torch.manual_seed(0)
        expected = model(x)
        torch.manual_seed(0)
        assert_same(module(x)[0], expected)


def decoder(name, **config):
    torch.manual_seed(0)
    config = SMALL | {"vocab_size": 99, "num_key_value_heads": 1, "initializer_range": 0.3} | config
    return hugging_face(name, None, **config).eval()


def test_one_file_spans_a_window(tmp_path):
    net = decoder("MistralForCausalLM", sliding_window=6)

    def model(ids, mask):
        return net(ids, mask, use_cache=False).logits * mask[..., None]

    file = OnnxFile(tmp_path, model, *padded(4, 4))
    assert file.programs == 1
    for call in (padded(4, 4), padded(5, 2), padded(15, 9, 3), padded(8), padded(1)):
        assert_same(file(*call), model(*call).detach(), 1e-3)


@pytest.mark.parametrize(
    ("name", "config", "programs"),
    [
        ("LlamaForCausalLM", {}, 1),
        pytest.param("MistralForCausalLM", {"sliding_window": 6}, 5, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_step_takes_any_cache_and_any_number_of_tokens(tmp_path, name, config, programs):
    net = decoder(name, **config)

    def step(ids, mask, cache):
        return net(input_ids=ids, attention_mask=mask, past_key_values=cache).logits, cache

    cache = net(padded(3)[0]).past_key_values
    file = OnnxFile(tmp_path, step, padded(2)[0], padded(5)[1], cache)
    assert file.programs <= programs
    for counts in ([1, 1, 3, 1, 1, 2], [9, 1]):
        cache = net(padded(1, 1)[0]).past_key_values
        cache.crop(-1)
        theirs, mask = copy.deepcopy(cache), ones(2, 0, dtype=torch.long)
        for count in counts:
            ids, mask = padded(count, count)[0], F.pad(mask, (0, count), value=1)
            mask[0, 0] = count > 1 and mask.shape[1] == count
            logits, cache = file(ids, mask, cache)
            assert_same(logits[1], step(ids, mask, theirs)[0][1], 1e-3)


def _example(name):
    return runpy.run_path(str(EXAMPLE / name))


def _eager_tokens(model, prompt, count):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def test_the_example_generates_eagers_tokens(tmp_path):
    model, path = decoder("LlamaForCausalLM"), tmp_path / "model.onnx"
    _example("export.py")["export_step"](model, path)
    for prompt in ([5], [7, 8, 9, 10, 11]):
        tokens = _example("generate.py")["generate"](path, prompt, 6)
        assert [*tokens] == _eager_tokens(model, prompt, 6)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [[], ["--precision", "int8"]], ids=["float32", "int8"])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_the_example_runs_pretrained_models_without_torch(tmp_path, name, precision):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    export = [sys.executable, EXAMPLE / "export.py", tmp_path, "--model", name, *precision]
    subprocess.run(export, check=True)
    text = "One, two, three, four,"
    code = (
        "import runpy, sys; sys.modules.update(torch=None, structio=None, transformers=None); "
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", code, EXAMPLE / "generate.py", tmp_path, text, "--tokens=12"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer(text).input_ids
    assert printed == tokenizer.decode(prompt + _eager_tokens(model, prompt, 12)) + "\n"
