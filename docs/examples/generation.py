"""Generate text with two executables: one for the prompt, one for every later token."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import structio

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(NAME)
compiled = structio.inferenceModel(model, structio.Options(max_signatures=2))

settings = {"max_new_tokens": 16, "pad_token_id": tokenizer.pad_token_id}
for text in ("The history of the compiler", "Once upon a time, in a village by the sea,"):
    # Prompts padded to one length share a signature, and a static cache never changes shape.
    prompt = tokenizer(text, padding="max_length", max_length=16, return_tensors="pt")
    tokens = compiled.generate(**prompt, **settings, cache_implementation="static")
    assert torch.equal(tokens, model.generate(**prompt, **settings))
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
print(compiled.cache_info())
