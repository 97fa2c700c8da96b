"""Continue a text from the folder that `export.py` wrote. This needs neither torch nor structio.

python generate.py FOLDER "Once upon a time" [--tokens 24]
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def generate(path, prompt, count):
    """Yield the most likely token `count` times."""
    session = onnxruntime.InferenceSession(path)
    cache = {
        each.name: np.zeros([0 if size == "past" else size for size in each.shape], np.float32)
        for each in session.get_inputs()
        if each.name.startswith("past_key_values")
    }
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    new = prompt
    for _ in range(count):
        logits, *tensors = session.run(wanted, {"input_ids": np.array([new], np.int64), **cache})
        cache = dict(zip(cache, tensors, strict=True))
        new = [int(logits[0].argmax())]
        yield new[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=24)
    given = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(given.folder / "tokenizer.json"))
    prompt = tokenizer.encode(given.text).ids
    print(tokenizer.decode([*prompt, *generate(given.folder / "model.onnx", prompt, given.tokens)]))
