"""Generate text with two executables: one for any prompt, one for every later token."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import structio

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
compiled = structio.inferenceModel(model, structio.Options(dynamic=True))

settings = {"max_new_tokens": 16, "pad_token_id": tokenizer.eos_token_id}
for text in ("The history of the compiler", "Once upon a time, in a village by the sea,"):
    prompt = tokenizer(text, return_tensors="pt")
    tokens = compiled.generate(**prompt, **settings)
    assert torch.equal(tokens, model.generate(**prompt, **settings))
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
assert compiled.cache_info().compiles == 2
print(compiled.cache_info())
