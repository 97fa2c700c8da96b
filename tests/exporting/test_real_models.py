"""Each file of real architectures, on its own runtime, in a process that has no structio."""

import copy

import pytest
import torch
from torch.export import Dim

import structio
from tests.exporting.runners import in_another_process
from tests.helpers import assert_same
from tests.models import MODELS, SMALL, hugging_face

SLOW = pytest.mark.slow


def mobilenet_v2():
    model, calls = MODELS["mobilenet_v2"]()
    return model, False, [{"x": args[0]} for args, _ in calls], []


def _mask(batch, length, padding):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :padding] = 0
    return mask


def minilm(pretrained=False, shortest=1):
    def call(batch, length, padding):
        mask = _mask(batch, length, padding).flip(1)
        return {"input_ids": torch.randint(3, 90, mask.shape), "attention_mask": mask}

    dims = {0: Dim("batch", max=8), 1: Dim("tokens", min=shortest, max=64)}
    calls = [call(1, 7, 0), call(3, 11, 4), call(8, 64, 0), call(2, shortest, 0)]
    ids, mask = calls[0].values()
    refused = [[*call(1, 65, 0).values()], [ids - 100, mask], [ids, mask.repeat(2, 1)]]
    return MODELS["minilm"](pretrained)[0], dict.fromkeys(calls[0], dims), calls, refused


def pretrained_minilm():
    # Its .pte file refuses a single token.
    return minilm(pretrained=True, shortest=2)


def decoder_step():
    config = SMALL | {"vocab_size": 99, "num_key_value_heads": 1}
    model = hugging_face("LlamaForCausalLM", None, **config).eval()

    def call(past, padding):
        with torch.no_grad():
            cache = model(torch.randint(99, (2, past))).past_key_values
        ids, mask = torch.randint(99, (2, 1)), _mask(2, past + 1, padding)
        return {"input_ids": ids, "attention_mask": mask, "past_key_values": cache}

    past = Dim("past", max=32)
    dynamic = {"past_key_values": {2: past}, "attention_mask": {1: past + 1}}
    return model, dynamic, [call(5, 0), call(9, 2), call(1, 0), call(32, 0)], []


def _check(tmp_path, cases, suffixes):
    if ".pte" in suffixes:
        pytest.importorskip("executorch.runtime", exc_type=ImportError)
    jobs, expectations = {}, {}
    for case in cases:
        model, dynamic, calls, refused = case()
        compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic))
        exported = structio.export(compiled, **calls[0])
        with torch.no_grad():
            expected = [model(**copy.deepcopy(call)) for call in calls]
        for suffix in suffixes:
            exported.save(path := tmp_path / f"{case.__name__}{suffix}")
            jobs[path] = [*(exported.flatten_inputs(**call) for call in calls), *refused]
            expectations[path] = exported, expected
    for path, outcomes in in_another_process(tmp_path, jobs).items():
        exported, expected = expectations[path]
        errors = [isinstance(outcome, str) for outcome in outcomes]
        assert errors == [i >= len(expected) for i in range(len(outcomes))], (path, outcomes)
        for outputs, result in zip(outcomes, expected, strict=False):
            assert_same(exported.rebuild_outputs(outputs), result, 1e-3, path.name)


def test_pt2_and_onnx_files(tmp_path):
    _check(tmp_path, [minilm, decoder_step], [".pt2", ".onnx"])


@SLOW
@pytest.mark.parametrize("case", [mobilenet_v2, pretrained_minilm, decoder_step])
def test_all_three_files(tmp_path, case):
    _check(tmp_path, [case], [".pt2", ".onnx", ".pte"])


@SLOW
def test_aot_inductor_compiles_the_program_and_keeps_its_checks_of_values(tmp_path):
    model, dynamic, calls, refused = minilm()
    compiled = structio.inferenceModel(model, structio.Options(dynamic=dynamic))
    exported = structio.export(compiled, **calls[0])
    exported.save(tmp_path / "model.pt2")
    package = torch._inductor.aoti_compile_and_package(
        torch.export.load(tmp_path / "model.pt2"), package_path=str(tmp_path / "compiled.pt2")
    )
    run = torch._inductor.aoti_load_package(package)
    for call in calls:
        with torch.no_grad():
            outputs = run(*exported.flatten_inputs(**call))
            assert_same(exported.rebuild_outputs(outputs), model(**call), 1e-3)
    # It does not check the sizes of its inputs, so only the call with bad tokens is refused.
    with pytest.raises(RuntimeError):
        run(*refused[1])
