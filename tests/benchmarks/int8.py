"""int8 beside the float32 runtimes, and its agreement with float on photographs.

python -m tests.benchmarks.int8 speed [--peers onnxruntime ...]
python -m tests.benchmarks.int8 agreement FOLDER
"""

import argparse
import copy
import pathlib
import warnings
from functools import partial

import timm
import torch
from PIL import Image
from torchvision.transforms import v2

import structio
from structio import Int8, Options
from structio.executors.host import Host
from structio.testing import Deviation
from tests.benchmarks.timing import duration, print_table, side_by_side

MODELS = ["resnet18.a1_in1k", "mobilenetv2_100.ra_in1k"]


def speed(name, peers):
    from tests.benchmarks.model_peers import PEERS

    model, x = timm.create_model(name, pretrained=True).eval(), torch.randn(1, 3, 224, 224)
    floats = {f"float32 {peer}": PEERS[peer](copy.deepcopy(model), (x,)) for peer in peers}
    runs = {"float32 structio host": structio.inferenceModel(model), **floats}
    for executor in ("host", "onnxruntime"):
        options = Options(executor, precision=Int8([x]))
        runs[f"int8 structio {executor}"] = structio.inferenceModel(model, options)
    times = side_by_side({label: partial(run, x) for label, run in runs.items()}, 2, rounds=5)
    best = min(times[label] for label in floats)
    rows = [(label, duration(time), f"{best / time:.2f}x") for label, time in times.items()]
    print_table([name, "Time", "Against the fastest float32 peer"], rows)


def crops(files, count, config):
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224, scale=(0.4, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(config["mean"], config["std"]),
        ]
    )
    images = [Image.open(file).convert("RGB") for file in files]
    return [transform(image)[None] for image in images for _ in range(count)]


def agreement(name, folder):
    """Calibrate on every second photograph, and compare on the others."""
    model = timm.create_model(name, pretrained=True).eval()
    files = sorted(file for file in folder.iterdir() if file.suffix in (".png", ".jpg", ".jpeg"))
    samples = crops(files[1::2], 4, model.pretrained_cfg)
    inputs = crops(files[::2], 25, model.pretrained_cfg)
    expected = torch.cat([model(x) for x in inputs])
    rows = []
    for limit, per_channel in ((127, True), (64, True), (127, False)):
        # Every executor gives the same bits for one limit, and the host is the quickest.
        executor = type("Host", (Host,), {"int8_weight_limit": limit})()
        options = Options(executor, precision=Int8(samples, per_channel))
        actual = torch.cat(list(map(structio.inferenceModel(model, options), inputs)))
        found = actual.topk(5).indices == expected.argmax(1, keepdim=True)
        shares = (f"{hits.float().mean():.1%}" for hits in (found[:, 0], found.any(1)))
        label = f"per {'channel' if per_channel else 'tensor'}, up to {limit}"
        rows.append((label, *shares, f"{Deviation.of(actual, expected).snr:.1f} dB"))
    print(f"{len(samples)} samples, {len(inputs)} other crops")
    print_table([name, "Same class", "In the first five", "SNR of the logits"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "agreement"])
    parser.add_argument("folder", nargs="?", type=pathlib.Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--peers", nargs="+", default=["onnxruntime", "compile-frozen", "jit-frozen"]
    )
    arguments = parser.parse_args()
    if arguments.what == "agreement" and arguments.folder is None:
        parser.error("agreement needs a folder of photographs")
    warnings.simplefilter("ignore")
    for name in arguments.models:
        torch.manual_seed(0)
        with torch.no_grad():
            if arguments.what == "speed":
                speed(name, arguments.peers)
            else:
                agreement(name, arguments.folder)
        print()


if __name__ == "__main__":
    main()
