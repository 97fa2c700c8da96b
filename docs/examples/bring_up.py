"""Bring a small network up on an Ethos-U55: quantize, lower, save, compare, and read the cost."""

import torch
from torch import nn

import structio
from structio.testing import Tester

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU6()),
    *(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16), nn.ReLU6()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
)
samples = [torch.rand(4, 3, 48, 48) for _ in range(4)]
options = structio.Options(structio.Simulator("ethos-u55"))

tester = Tester(model, (torch.rand(1, 3, 48, 48),), options=options)
tester.quantize(structio.Int8(samples)).export().lower().check_not(["batch_norm"]).serialize()
tester.run_method_and_compare_outputs(qtol=1, num_runs=3)

print(*tester.comparisons, sep="\n")
print(tester.compiled.report())
