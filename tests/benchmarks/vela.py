"""The simulator's estimates for Ethos-U beside those of Arm's compiler, Vela.

    pip install ethos-u-vela
    python -m tests.benchmarks.vela [--models NAME ...]

Both get the same int8 network, with pretrained weights, and the same system. Neither count has the
transfers to and from the host in it.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import timm
import torch

import structio
from structio.executors.simulator import Simulator
from tests.benchmarks.tflite_writer import to_tflite
from tests.benchmarks.timing import print_table

#: Vela's names for the accelerator, the system and the memory mode that each profile describes.
SYSTEMS = {
    "ethos-u55": ("ethos-u55-256", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u85": ("ethos-u85-2048", "Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
}
#: The profiles' assumed figures were fitted to the first network alone.
MODELS = {
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
}


class Capture:
    """Keeps the quantized program and its weights, as the simulator gets them."""

    def compile(self, program, context):
        self.program, self.context = program, context
        return self

    def bind(self, weights):
        self.weights = list(weights)
        return lambda *inputs: self.program.run(self.weights, *inputs)


def quantize(name):
    torch.manual_seed(0)
    model, image = timm.create_model(name, pretrained=True).eval(), torch.randn(1, 3, 224, 224)
    captured = Capture()
    options = structio.Options(executor=captured, precision=structio.Int8([image]))
    structio.inferenceModel(model, options).compile(image)
    return captured


def our_cycles(captured, profile):
    """Return the cycles of each layer, by name."""
    executable = Simulator(profile).compile(captured.program, captured.context)
    events = executable.estimate.events[len(executable.schedule.uploads) :]
    steps = zip(executable.schedule.steps, events, strict=False)
    return Counter({step.node.name: event.cycles for step, event in steps})


def vela_cycles(captured, profile, folder):
    """Return the cycles of the whole network, and those of each layer."""
    network = Path(folder, "network.tflite")
    network.write_bytes(to_tflite(captured.program, captured.weights))
    accelerator, system, memory = SYSTEMS[profile]
    command = [sys.executable, "-m", "ethosu.vela", network, "--output-dir", folder]
    command += ["--config", "Arm/vela.ini", "--accelerator-config", accelerator]
    command += ["--system-config", system, "--memory-mode", memory, "--verbose-performance"]
    if profile == "ethos-u55":
        # This memory mode sets no limit of its own.
        command += ["--arena-cache-size", str(Simulator(profile).profile.memories["sram"].size)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "CPU operators = 0 " in printed, f"Vela left operations to the CPU:\n{printed}"
    with Path(folder, f"network_summary_{system}.csv").open() as summary:
        (row,) = csv.DictReader(summary)
    layers = Counter()
    with Path(folder, "network_per-layer.csv").open() as table:
        for layer in csv.DictReader(table):
            layers[layer["Name"]] += int(layer["Op Cycles"])
    return float(row["cycles_total"]), layers


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    rows = []
    for model in parser.parse_args().models:
        captured = quantize(MODELS[model])
        for profile in SYSTEMS:
            with tempfile.TemporaryDirectory() as folder:
                total, theirs = vela_cycles(captured, profile, folder)
            ours = our_cycles(captured, profile)
            cycles = (f"{count / 1e6:.2f} M" for count in (ours.total(), total))
            apart = sum(abs(ours[name] - theirs[name]) for name in ours | theirs)
            errors = f"{ours.total() / total - 1:+.0%}", f"{apart / total:.0%}"
            rows.append([model, profile, *cycles, *errors])
    print_table(["Network", "Profile", "Simulator", "Vela", "Error", "By layer"], rows)


if __name__ == "__main__":
    main()
