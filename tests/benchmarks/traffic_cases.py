"""Models with streams of calls, most of them in a new shape."""

import itertools
import random
import re
from collections.abc import Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import NamedTuple

import timm
import torch
import transformers
from torch import nn

from tests.benchmarks.model_cases import Flat

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Traffic(NamedTuple):
    model: nn.Module
    calls: Sequence[tuple[torch.Tensor, ...]]
    #: For each argument, the names of the dimensions that vary, by position.
    axes: Sequence[dict[int, str]]


def real_sentences():
    """The sentences of Python's language reference, in a fixed random order."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'\"()-]{15,300}\.(?= )", text)
    sentences = list(dict.fromkeys(found))
    random.Random(0).shuffle(sentences)
    return itertools.cycle(sentences)


def sentences(largest, count):
    def call(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    tokenizer, source = transformers.AutoTokenizer.from_pretrained(MINILM), real_sentences()
    # A batch without padding takes another path, which the first call warms up.
    sizes = [1, *(random.randint(1, largest) for _ in range(count - 1))]
    texts = (list(itertools.islice(source, size)) for size in sizes)
    batches = (tokenizer(each, padding=True, return_tensors="pt") for each in texts)
    calls = [(batch["input_ids"], batch["attention_mask"]) for batch in batches]
    axes = {0: "rows", 1: "tokens"} if largest > 1 else {1: "tokens"}
    return Traffic(Flat(transformers.AutoModel.from_pretrained(MINILM), call), calls, [axes] * 2)


def images(name, count):
    sides = partial(random.randint, 160, 320)
    calls = [(torch.randn(1, 3, sides(), sides()),) for _ in range(count)]
    model = Flat(timm.create_model(name, pretrained=True), lambda model, x: model(x))
    return Traffic(model, calls, [{2: "height", 3: "width"}])


def audio():
    """Clips of one to four seconds."""
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    calls = [(torch.randn(1, random.randint(16_000, 64_000)),) for _ in range(13)]
    return Traffic(Flat(model, lambda model, x: model(x).logits), calls, [{1: "samples"}])


def graphs():
    """Random weights, and graphs of 20 to 2,000 nodes with two to eight edges each."""
    from torch_geometric.nn.models import GraphSAGE

    nodes = [round(20 * 100 ** random.random()) for _ in range(300)]
    calls = [(torch.randn(n, 64), torch.randint(n, (2, n * random.randint(2, 8)))) for n in nodes]
    model = Flat(GraphSAGE(64, 128, 3, 16), lambda model, x, edges: model(x, edges))
    return Traffic(model, calls, [{0: "nodes"}, {1: "edges"}])


CASES = {
    "sentence": partial(sentences, 1, 150),
    "sentences": partial(sentences, 16, 45),
    "resnet18": partial(images, "resnet18.a1_in1k", 35),
    "mobilenet_v2": partial(images, "mobilenetv2_100.ra_in1k", 35),
    "audio": audio,
    "graphs": graphs,
}
