"""Real libraries give eager's answers with few traces, and their layers do run compiled."""

import collections
import contextlib
import functools
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from structio import ArchiveError, Error, Options, inferenceModel
from tests.helpers import assert_same, saved_and_loaded, seeded_slice
from tests.libraries import JOBS, Remembering, generating, with_adapters

slow = pytest.mark.slow
#: The most traces that a job may take, where that is not 8.
TRACES = {"looping_experts": 5 + 3 * 9, "mixtral": 60, "faster_rcnn": 12, "retinanet": 20}
TRACES |= {"mask_rcnn": 27}
DETECTORS = {"faster_rcnn", "ssdlite", "retinanet", "mask_rcnn"}
QUICK = {"smollm2", "whisper", "sentence_transformer", "diffusion", "lstm", "einops_attention"}
PRETRAINED = """gpt2 smollm2 continued_generation t5 whisper generation_pipeline
    classification_pipeline sentence_transformer cross_encoder lora""".split()
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.RNNBase)


def layers_run(request):
    """Count the calls of layers whose Python runs. A hook would be a change to the model."""
    found = collections.Counter()

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "forward":
            layer = frame.f_locals.get("self")
            found[id(layer)] += isinstance(layer, _LAYERS)

    sys.setprofile(note)
    try:
        request()
    finally:
        sys.setprofile(None)
    return set(+found)


def serving_from_archive(compiled):
    """Return the wrapped model, whose compiled calls now all go to its archive."""
    loaded, pipeline = saved_and_loaded(compiled), compiled._pipeline

    def replace_forward(module, part, is_split):
        @functools.wraps(own := module.forward)
        def forward(*args, **kwargs):
            # A file lacks the calls that were split, in which only submodules ran compiled.
            with contextlib.suppress(Error) if is_split else contextlib.nullcontext():
                return part(*args, **kwargs)
            return own(*args, **kwargs)

        module.forward = forward

    for path, engine in {"": pipeline.engine, **pipeline.current_parts()}.items():
        if families := engine.cache.families:
            part = loaded.__getattr__(path) if path else loaded
            is_split = any(family.run_split for family in families)
            replace_forward(compiled.model.get_submodule(path), part, is_split)
    return compiled.model


def check(name, executor, pretrained):
    job, wrappers = JOBS[name](pretrained), []

    def wrap(module):
        wrappers.append(inferenceModel(module, Options(executor, dynamic=True)))
        return wrappers[-1]

    def answer(model, number):
        torch.manual_seed(number)
        return job.request(model, number)

    def compare(model, number, expected):
        actual = answer(model, number)
        if name in DETECTORS:  # Rounding may swap or suppress boxes of nearly the same score.
            actual, expected = (found[0]["scores"][:5] for found in (actual, expected))
        assert_same(actual, expected, 2e-2 if name in DETECTORS else 2e-3)

    def assert_no_layer_runs(model):
        eager = layers_run(lambda: compare(model, number, expected))
        assert eager.isdisjoint(id(layer) for each in wrappers for layer in each.model.modules())

    compiled = job.wrapped(job.model, wrap)
    with torch.no_grad():
        for number in range(40 if name in DETECTORS else 12 if name in TRACES else 6):
            compare(compiled, number, expected := answer(job.model, number))
        assert_no_layer_runs(compiled)
        assert sum(each.cache_info().traces for each in wrappers) <= TRACES.get(name, 8)
        if name.endswith("keeping_state"):
            with pytest.raises(ArchiveError, match="tensors of a fixed shape"):
                saved_and_loaded(compiled)
        elif executor == "host":
            served = iter([*map(serving_from_archive, wrappers)])
            assert_no_layer_runs(job.wrapped(job.model, lambda module: next(served)))


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in JOBS])
def test_job_matches_eager(name):
    check(name, "host", pretrained=False)


@pytest.mark.parametrize("name", seeded_slice(JOBS, 3, DETECTORS | TRACES.keys()))
def test_job_matches_eager_on_onnx_runtime(name):
    check(name, "onnxruntime", pretrained=False)


@slow
@pytest.mark.parametrize("executor", ["host", "onnxruntime"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_job_matches_eager(name, executor):
    check(name, executor, pretrained=True)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@torch.no_grad()
def test_a_stream_of_a_fixed_shape_carries_on_from_an_archive(layer):
    model, frames = Remembering(layer(4, 3)), torch.randn(5, 1, 1, 4)
    model(frames[0])
    compiled = inferenceModel(model)
    compiled(frames[1])
    loaded = saved_and_loaded(compiled)
    for frame in frames[2:]:
        assert_same(loaded(frame), model(frame))


@torch.no_grad()
def test_a_named_method_and_a_decorated_one_run_from_an_archive():
    import diffusers

    vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2).eval()

    class Decoder:
        @inferenceModel
        def decode(self, z):
            return vae.decode(z)

    named, z = (
        inferenceModel(vae, Options(dynamic=True, methods=["decode"])),
        torch.randn(1, 4, 6, 6),
    )
    named.decode(torch.randn(1, 4, 4, 4))
    assert_same(saved_and_loaded(named).decode(z=z.mT), vae.decode(z.mT))
    (decorated := Decoder().decode)(z)
    assert_same(saved_and_loaded(decorated)(z), vae.decode(z))


SERVICE = """
import json, sys, sentence_transformers, structio
kind, method, folder, texts = sys.argv[1:]
model = getattr(sentence_transformers, kind)(folder, device="cpu")
for parameter in model.parameters():
    parameter.detach().zero_()
model.forward = structio.load(f"{folder}/model.structio").forward
print(getattr(model, method)(json.loads(texts)).tolist())
"""


@slow
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("name", ["sentence_transformer", "cross_encoder"])
def test_a_service_starts_from_an_archive_in_another_process(name, pretrained, tmp_path):
    job = JOBS[name](pretrained)
    compiled = inferenceModel(job.model, Options(dynamic=True))
    for number in (0, 1, 0):
        job.request(compiled, number)
    compiled.save(tmp_path / "model.structio")
    compiled.model.save(str(tmp_path))
    texts = ["Tea?", "Turn left at the bridge.", "The kettle"]
    method, texts = ("encode", texts) if "sentence" in name else ("predict", [texts[:2], texts[1:]])
    arguments = type(job.model).__name__, method, tmp_path, json.dumps(texts)
    printed = subprocess.check_output([sys.executable, "-c", SERVICE, *arguments])
    expected = torch.as_tensor(getattr(job.model, method)(texts))
    assert_same(torch.tensor(json.loads(printed)), expected, 1e-3)


def test_saving_a_pipeline_loses_nothing(tmp_path):
    job = JOBS["diffusion"](False)
    pipe = job.wrapped(job.model, lambda module: inferenceModel(module, Options(dynamic=True)))
    pipe.to("cpu").save_pretrained(tmp_path)
    loaded = type(pipe).from_pretrained(tmp_path)
    for name in ("unet", "vae"):
        original = getattr(job.model, name)
        assert type(getattr(loaded, name)) is type(original)
        assert_same(getattr(loaded, name).state_dict(), original.state_dict(), 0)


@pytest.mark.parametrize("count", [2, pytest.param(20, marks=slow)])
def test_adapters_are_switched_disabled_added_and_merged(count):
    model, ids = with_adapters(None, count), torch.randint(3, 90, (2, 5))
    compiled = inferenceModel(model, Options(dynamic=True))

    def compare():
        assert_same(compiled(ids, use_cache=False), model(ids, use_cache=False))

    for number in range(count):
        compiled.set_adapter(f"a{number}")
        compare()
    compiled.add_adapter("late", model.peft_config["a0"])
    compiled.set_adapter("late")
    compare()
    assert compiled.cache_info().compiles == 1
    with compiled.disable_adapter():
        compare()
    compiled.merge_adapter()
    compare()
    compiled.unmerge_adapter()
    compare()
    expected = generating(None, 3)(model, 0)
    merged = compiled.merge_and_unload()
    assert all(type(module) is module.__class__ for module in merged.modules())
    assert_same(generating(None, 3)(merged, 0), expected)
