"""Pretrained models beside CTranslate2 and llama.cpp, whose layers are written by hand.

    python -m tests.benchmarks.engines [smollm2] [minilm] [whisper] [--executors host auto]

llama.cpp is timed if its `llama-bench` is on the path. Every model is in the dtype in which it
loads, and every engine has as many threads as torch has.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import ctranslate2
import gguf
import torch
import transformers

import structio
from tests.benchmarks.int8_text import SENTENCES
from tests.benchmarks.timing import duration, print_table, side_by_side

THREADS = torch.get_num_threads()
TOKENS = 64
BASELINE = "CTranslate2, int8"


def rivals(name, model, kind, folder, executors):
    """Return the PyTorch models and CTranslate2's, by the label of their row."""
    ours = {"eager": model}
    for executor in executors:
        for precision in (None, "int8"):
            options = structio.Options(executor, precision=precision, dynamic=True)
            ours[f"{executor}, {precision or 'as loaded'}"] = structio.inferenceModel(
                model, options
            )
    path = ctranslate2.converters.TransformersConverter(name).convert(str(folder / "converted"))
    open_as = partial(kind, path, intra_threads=THREADS)
    return ours, {
        f"CTranslate2, {each}": open_as(compute_type=each) for each in ("float32", "int8")
    }


def timed(ours, run_ours, theirs, run_theirs, seconds, warm_ups=1):
    calls = {label: partial(run_ours, model) for label, model in ours.items()}
    calls |= {label: partial(run_theirs, engine) for label, engine in theirs.items()}
    for label, call in calls.items():
        # "auto" holds its race once calls have paid for it.
        for _ in range(warm_ups if "auto" in label else 1):
            call()
    return side_by_side(calls, seconds, 5)


def smollm2(folder, executors):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ours, theirs = rivals(name, model, ctranslate2.Generator, folder, executors)
    text = tokenizer(" ".join(SENTENCES[:20]), return_tensors="pt").input_ids

    def generate(length, count, seconds):
        ids = text[:, :length]
        lengths = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        words = [tokenizer.convert_ids_to_tokens(ids[0])]
        same = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
        return timed(
            ours,
            lambda model: model.generate(ids, **lengths),
            theirs,
            lambda engine: engine.generate_batch(words, **same),
            seconds,
            warm_ups=30,
        )

    tokens = {label: time / TOKENS for label, time in generate(8, TOKENS, 0.5).items()}
    prompt = generate(128, 1, 0.5)
    if shutil.which("llama-bench"):
        label = "llama.cpp, 8 bits"
        prompt[label], tokens[label] = llama_cpp(model, folder / "model.gguf")
    return {"SmolLM2, a token": tokens, "SmolLM2, a prompt of 128": prompt}


def llama_cpp(model, path):
    """Return the seconds of a prompt and of a token. They leave out the choice of the token."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        values = gguf.quants.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    settings = ["-m", path, "-t", THREADS, "-p", 128, "-n", TOKENS, "-r", 3, "-o", "json"]
    run = subprocess.run(["llama-bench", *map(str, settings)], check=True, capture_output=True)
    prompt, tokens = (each["avg_ns"] / 1e9 for each in json.loads(run.stdout))
    return prompt, tokens / TOKENS


def minilm(folder, executors):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ours, theirs = rivals(name, model, ctranslate2.Encoder, folder, executors)
    groups = [SENTENCES[4 * i : 4 * i + 1 + i % 4] for i in range(12)]
    padded = [tokenizer(group, padding=True, return_tensors="pt") for group in groups]
    lists = [tokenizer(group).input_ids for group in groups]
    times = timed(
        ours,
        lambda model: [model(**call) for call in padded],
        theirs,
        lambda engine: [engine.forward_batch(ids) for ids in lists],
        seconds=1,
        warm_ups=300,
    )
    return {"MiniLM, 1 to 4 sentences": {k: time / len(groups) for k, time in times.items()}}


def whisper(folder, executors):
    """The audio is noise, and every engine is made to write the same number of tokens."""
    name = "openai/whisper-base"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    ours, theirs = rivals(name, model, ctranslate2.models.Whisper, folder, executors)
    audio = torch.randn(30 * 16_000).numpy() / 10
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    task = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}

    def run_ours(model):
        assert model.generate(features, language="en", **lengths).size(1) == TOKENS

    def run_theirs(engine):
        stored, end = (
            ctranslate2.StorageView.from_array(features.numpy()),
            [model.config.eos_token_id],
        )
        (result,) = engine.generate(
            stored, [task], beam_size=1, max_length=2 * TOKENS, suppress_tokens=end
        )
        assert len(result.sequences_ids[0]) == TOKENS

    return {"Whisper base, 30 s": timed(ours, run_ours, theirs, run_theirs, 0.1, warm_ups=20)}


JOBS = {job.__name__: job for job in (smollm2, minilm, whisper)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(JOBS)}")
    parser.add_argument("--executors", nargs="+", default=["host", "onnxruntime"])
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for job in given.jobs or JOBS:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            for title, times in JOBS[job](Path(folder), given.executors).items():
                rows = [
                    [
                        label,
                        duration(time),
                        *(f"{times[k] / time:.2f}x" for k in ("eager", BASELINE)),
                    ]
                    for label, time in times.items()
                ]
                print_table([title, "Time", "Against eager", f"Against {BASELINE}"], rows)
                print()


if __name__ == "__main__":
    main()
