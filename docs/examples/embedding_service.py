"""Embed sentences of any length, from several threads, with two executables."""

from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModel, AutoTokenizer

import structio

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask[..., None]
        mean = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)
        return torch.nn.functional.normalize(mean)


tokenizer = AutoTokenizer.from_pretrained(NAME)
model = Embedder().eval()
compiled = structio.inferenceModel(model, structio.Options(dynamic=True))


def encode(sentences):
    return tokenizer(
        sentences, padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt"
    )


# transformers takes one path for a batch that has padding, and another for one that has none.
compiled(**encode(["Warm up.", "Warm up with a longer sentence."]))
compiled(**encode(["Warm up."]))
warm = compiled.cache_info().compiles

texts = ["The kettle is on.", "Rain is expected over the hills by the evening. " * 3, "Tea?"]
requests = [encode((texts * 4)[first : first + count]) for first in range(3) for count in (1, 2, 7)]
with ThreadPoolExecutor(4) as pool:
    embeddings = list(pool.map(lambda request: compiled(**request), requests))

for request, embedding in zip(requests, embeddings, strict=True):
    torch.testing.assert_close(embedding, model(**request), rtol=1e-4, atol=1e-4)
assert compiled.cache_info().compiles == warm
print([tuple(embedding.shape) for embedding in embeddings])
print(compiled.cache_info())
