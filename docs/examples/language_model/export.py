"""Write a language model as one ONNX file, which `generate.py` runs without torch.

python export.py FOLDER [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--precision int8]
"""

import argparse
from pathlib import Path

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer

import structio


def export_step(model, path, precision=None):
    """Write one step, which takes any number of new tokens and a cache of any length."""

    def step(input_ids, cache):
        output = model(input_ids, past_key_values=cache, logits_to_keep=1)
        return {"logits": output.logits[:, -1]}

    sizes = {"input_ids": {1: Dim("tokens", min=1)}, "cache": {2: Dim("past")}}
    compiled = structio.inferenceModel(step, structio.Options(dynamic=sizes, precision=precision))
    with torch.no_grad():
        cache = model(torch.tensor([[5, 6, 7]])).past_key_values
    if any(cache.is_sliding):
        raise SystemExit("This model's cache counts its tokens, which generate.py does not do.")
    exported = structio.export(compiled, torch.tensor([[8, 9]]), cache)

    # The step extends its cache, so each of the cache's tensors is an input and an output.
    names = {}
    for layer in range(len(cache.layers)):
        for part in ("key", "value"):
            names[f"cache_layers_{layer}_{part}s"] = f"past_key_values.{layer}.{part}"
            names[f"new_cache_layers_{layer}_{part}s"] = f"present.{layer}.{part}"
    exported.save(path, names=names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["int8"])
    given = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    export_step(model, given.folder / "model.onnx", given.precision)
    AutoTokenizer.from_pretrained(given.model).save_pretrained(given.folder)
