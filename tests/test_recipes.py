"""Real libraries give eager's answers with few traces, and their layers do run compiled."""

import collections
import functools
import sys

import pytest
import torch
from torch import nn

from structio import Options, inferenceModel
from tests.helpers import assert_same, saved_and_loaded, seeded_slice
from tests.libraries import JOBS, generating, with_adapters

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
    loaded, model, pipeline = saved_and_loaded(compiled), compiled.model, compiled._pipeline
    for path, engine in {"": pipeline.engine, **pipeline.current_parts()}.items():
        families = engine.cache.families
        if families and not any(family.run_split for family in families):
            module = model.get_submodule(path)
            part = loaded.__getattr__(path) if path else loaded.forward
            module.forward = functools.wraps(module.forward)(functools.partial(part))
    return model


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
        if executor == "host":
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
