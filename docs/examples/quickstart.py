"""Wrap a model, call it with nested arguments, and get its own output type back."""

import warnings
from dataclasses import dataclass

with warnings.catch_warnings():
    # torch warns on import if NumPy is not installed. Neither it nor structio needs NumPy.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    import torch

import structio


@dataclass
class Prediction:
    scores: torch.Tensor
    best: torch.Tensor


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(100, 16)
        self.head = torch.nn.Linear(16, 3)

    def forward(self, batch, temperature=1.0):
        pooled = (self.embed(batch["ids"]) * batch["mask"][..., None]).sum(1)
        scores = (self.head(pooled) / temperature).softmax(-1)
        return Prediction(scores, scores.argmax(-1))


model = Classifier().eval()
compiled = structio.inferenceModel(model)

for _ in range(3):
    batch = {"ids": torch.randint(100, (2, 8)), "mask": torch.ones(2, 8)}
    prediction = compiled(batch, temperature=2.0)
    torch.testing.assert_close(prediction.scores, model(batch, 2.0).scores)
print(prediction)
print(compiled.cache_info())

try:
    compiled({"ids": torch.randint(100, (2, 5))}, temperature=2.0)
except structio.SignatureError as error:
    print(f"\nAnother signature is refused, with every difference:\n{error}")
