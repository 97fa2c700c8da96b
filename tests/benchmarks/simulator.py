"""The simulator on whole models: its plan, its FLOP count, and its time beside eager's.

python -m tests.benchmarks.simulator
"""

from functools import partial

import torch

import structio
from structio.report.units import count_text, size_text
from tests.benchmarks.model_cases import encoder, from_timm
from tests.benchmarks.timing import duration, print_table, side_by_side
from tests.executors.simulator.simulating import torch_flops

MODELS = {
    "MobileNetV2": partial(from_timm, "mobilenetv2_100.ra_in1k", 1),
    "ResNet-18": partial(from_timm, "resnet18.a1_in1k", 1),
    "MiniLM": partial(encoder, "sentence-transformers/all-MiniLM-L6-v2", 1),
}


@torch.no_grad()
def measure(model, args):
    compiled = structio.inferenceModel(model.eval(), structio.Options(executor="simulator"))
    torch.testing.assert_close(compiled(*args), model(*args))
    report = compiled.report()
    times = side_by_side({"eager": partial(model, *args), "ours": partial(compiled, *args)})
    return [
        size_text(report.arena_bytes),
        f"{report.arena_bytes / report.peak_live_bytes - 1:+.1%}",
        count_text(report.flops),
        f"{report.flops / torch_flops(model, *args) - 1:+.2%}",
        duration(times["ours"]),
        f"{times['ours'] / times['eager']:.2f}x",
    ]


def main():
    header = ["Model", "Arena", "Over live bytes", "FLOPs", "Over torch's", "Call", "Over eager"]
    print_table(header, [[name, *measure(*build())] for name, build in MODELS.items()])


if __name__ == "__main__":
    main()
